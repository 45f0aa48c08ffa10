"""Share a note: as a file under `.afterword/notes/`, or as a line of an instruction file. Nothing is committed."""

import difflib
import os
import re
from collections.abc import Callable
from pathlib import Path

from afterword._engine import recall, team_files
from afterword._engine.engine import Engine
from afterword._engine.handle import Handle, log
from afterword._engine.reviews import Review
from afterword._engine.team import Team
from afterword._errors import InputError
from afterword._records import TEAM, is_note
from afterword._repo import Repository
from afterword._scope import find_repository
from afterword._system import limits
from afterword._system.files import decode, encoding_of, storage_errors, write_atomically
from afterword._text.sanitize import now
from afterword._text.strings import one_line, printable, shorten, slug
from afterword._types import Entry

_HEADING = "## Notes from past sessions"
_PATH_START = r"(?:file:///??|(?<![\w./-])|(?<=\s-[A-Za-z]))"  # The last is as in `-I/home/me/include`.
_HOME = r"(?:(?:/mnt/[a-z]|/var)?/(?:Users|home)|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s`'\",;:)]*[^\\/\s`'\",;:).]"


def as_file(engine: Engine, handle: Handle, id: str, reason: str | None) -> Path:
    """Sharing the same text again gives the same file."""
    team = Team(engine.store, handle)
    top, entry = team.require_checkout(), _shareable(engine, handle, id)
    if entry.kind == TEAM:
        raise InputError(f"{entry.id} is a team note already, in {entry.ref}.")
    if not team_files.is_in_place(top):
        raise InputError(f"{top / team_files.FOLDER} is reached through a link. Make it an ordinary folder.")
    repository, text, at = Repository(top, seconds=5), _for_others(handle, top, entry.text), now()
    why = one_line(_for_others(handle, top, reason or ""))
    author = one_line(_for_others(handle, top, repository.git("config", "user.name") or "")) or "unknown"
    # The random part keeps two people's files apart, even for the same note on the same day.
    path = top / team_files.FOLDER / f"{at:%Y-%m-%d}-{slug(shorten(text, 40))}-{os.urandom(5).hex()}.md"
    data = team_files.render(text, author, at, why or _usual_reason(entry)).encode()
    try:
        file = team_files.parse(path, data, handle.sanitizer)
    except InputError as error:
        raise InputError(f"The note cannot be shared. {error}") from None
    assert file
    same = next((each for each in team.files if one_line(each.note.text) == one_line(file.note.text)), None)
    if same:
        file = same
        if why and why != same.note.reason:
            log.warning("It is shared already, so its reason stays. To change that, edit %s.", same.note.path)
    elif len(team.inputs()) > limits.TEAM_NOTES:
        raise InputError(f"{team_files.FOLDER} is at its limit of {limits.TEAM_NOTES} files. Delete or merge some.")
    else:
        _create(path, data)
    engine.store.reviews.save(handle.scope, file.content, Review(True, entry.id))
    engine.store.briefings.drop(handle.scope)
    if repository.git("ls-files", "--others", "--ignored", "--exclude-standard", "--", str(file.note.path)):
        log.warning("git ignores %s, so it will not reach the team. Take it out of .gitignore.", team_files.FOLDER)
    return file.note.path


def as_instruction(engine: Engine, handle: Handle, id: str, name: str, approve: Callable[[str], bool]) -> Path | None:
    """Only bytes are added. Those that the file has stay as they are."""
    top, entry = Team(engine.store, handle).require_checkout(), _shareable(engine, handle, id)
    path, text = _instruction_file(top, name), _for_others(handle, top, entry.text)
    old = _read(path)
    if re.search(rf"(?:^|[-*+.:] ){re.escape(one_line(text))}(?: |$)", _unwrapped(decode(old)), re.M):
        return path
    new = _with_item(old, text, path.name)
    before, after = (printable(decode(each)).splitlines() for each in (old, new))
    shown = path.relative_to(top).as_posix()
    if approve("\n".join(difflib.unified_diff(before, after, f"a/{shown}", f"b/{shown}", lineterm=""))) is not True:
        return None
    if _read(path) != old:
        raise InputError(f"{path} has changed since the diff was made, so nothing was written. Share it again.")
    if path.exists():
        write_atomically(path, new)
    else:
        _create(path, new)
    return path


def _shareable(engine: Engine, handle: Handle, id: str) -> Entry:
    entry = recall.find_entry(engine, handle, id, 0)
    if not entry:
        raise InputError(f"No memory has the id {id}. `afterword show --ids` and `afterword list` show ids.")
    # A lesson or a command is made from tool calls. The briefing's other lines of their own quote sessions.
    is_quoting = entry.kind == "line" and {source.kind for source in entry.sources} != {"tool"}
    if is_quoting or not is_note(entry):
        raise InputError(
            f"{id} is part of a conversation or of the history, and only notes are shared. "
            "Save what the team should know with `afterword retain TEXT`, and share that."
        )
    if entry.superseded:
        raise InputError(f"{id} has been replaced by a later note. Share that one.")
    return entry


def _usual_reason(entry: Entry) -> str:
    if entry.kind == "line":
        return "It was learned from commands that were run in this repository."
    if entry.kind in ("note", "global"):
        return f"It was saved as a note on {entry.at.date()}."
    return f"It was noted from a session on {entry.at.date()}."


def _for_others(handle: Handle, top: Path, text: str) -> str:
    """Without secrets, and with paths that are the same on every machine."""
    text, home = printable(handle.sanitizer.clean(text)), Path.home()
    places = {top: ".", find_repository(top)[0]: ".", home.resolve(): "~", home: "~"}
    for folder in sorted((each for each in places if each.name), key=lambda each: -len(each.parts)):
        text = re.sub(rf"{_PATH_START}{re.escape(str(folder))}(?![\w-]|\.\w)", places[folder], text)
    return re.sub(_PATH_START + _HOME, "~", text)


def _instruction_file(top: Path, name: str) -> Path:
    """A link within the checkout is followed, since AGENTS.md and CLAUDE.md are often one file."""
    path = Path(os.path.realpath(top / name)) if name.isprintable() else top
    if not path.is_relative_to(top) or ".git" in path.relative_to(top).parts:
        raise InputError("That file is outside the repository. Name one from its top, such as AGENTS.md.")
    if path.suffix.lower() not in (".md", ".mdc") or (path.exists() and not path.is_file()):
        raise InputError("A note can be added only to a Markdown file, such as AGENTS.md.")
    return path


def _read(path: Path) -> bytes:
    with storage_errors(path):
        if path.exists() and path.stat().st_size > limits.INSTRUCTION_BYTES:
            raise InputError(f"{path} is over {limits.INSTRUCTION_BYTES:,} bytes. Add the note by hand.")
        return path.read_bytes() if path.exists() else b""


def _create(path: Path, data: bytes) -> None:
    """With the permissions of any other file in the checkout."""
    with storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(data)


def _unwrapped(text: str) -> str:
    return "\n".join(map(one_line, re.split(r"\n(?=\s*(?:[-*+#]|\n))", printable(text))))


def _with_item(data: bytes, note: str, name: str) -> bytes:
    """Add the note at the end of our section, or in a new one at the end of the file."""
    codec = _codec(data)
    try:
        text = data.decode(codec)
        newline = match[0] if (match := re.search(r"\r\n|\r|\n", text)) else "\n"
        section = re.search(rf"(?s)(?<![^\r\n\ufeff]){_HEADING}.*?(?=\s*(?:[\r\n]#{{1,6}} |\Z))", text)
        item = "- " + "\n".join(f"  {line}".rstrip() for line in note.splitlines()).lstrip().removeprefix("- ")
        if section:
            end, added = section.end(), f"\n{item}"
        else:
            gap = 2 - (len(text) - len(text.rstrip("\r\n"))) // len(newline) if text.strip("\ufeff") else 0
            end, added = len(text), "\n" * gap + f"{_HEADING}\n\n{item}\n"
        return (text[:end] + added.replace("\n", newline) + text[end:]).encode(codec)
    except UnicodeError:
        raise InputError(f"The note cannot be written in the encoding of {name}. Save that file as UTF-8.") from None


def _codec(data: bytes) -> str:
    """One that gives the same bytes back, the byte order mark among them."""
    codec = encoding_of(data).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        return f"{codec}-le" if data[0] == 0xFF else f"{codec}-be"
    return "cp1252" if codec == "utf-8" and data.decode(errors="ignore").encode() != data else codec
