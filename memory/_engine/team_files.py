"""The files of team notes: Markdown under `.afterword/notes/`, with the Open Knowledge Format's front matter.

Anyone who can commit can write one, so each is read as a stranger's text.
"""

import os
import re
import stat
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from afterword._errors import InputError
from afterword._system import limits
from afterword._system.files import decode, file_version
from afterword._text.ids import team_id
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import fingerprint, one_line, parse_time, printable, shorten
from afterword._types import TeamNote

FOLDER = Path(".afterword", "notes")
_NOT_NOTES = ("readme.md", "index.md", "log.md")  # The format reserves the last two.
_FRONT_MATTER = re.compile(r"---\n(.*?)^(?:---|\.\.\.)$", re.S | re.M)
_AUTHOR_CHARS = 80


class NoteFile(NamedTuple):
    """`content` is a hash of all that the note says, which is the same however the file was saved or named."""

    content: str
    note: TeamNote


def paths_in(top: Path) -> list[Path]:
    """The folder of notes, and then its folders and files. It stops just past the limit, and follows no link."""
    found = [top / FOLDER]
    for folder in found if is_in_place(top) else ():
        if not folder.is_symlink():
            with suppress(OSError), os.scandir(folder) as entries:
                names = (each.name for each in entries if not _is_ignored(each.name))
                found += sorted(folder / name for name in islice(names, limits.TEAM_NOTES + 2 - len(found)))
    return found


def is_in_place(top: Path) -> bool:
    """Whether no link leads the folder of notes elsewhere."""
    return Path(os.path.realpath(top / FOLDER)) == top / FOLDER


def read_all(top: Path, sanitizer: Sanitizer) -> list[NoteFile]:
    """Each note is "waiting" or "invalid"."""
    folder, *paths = paths_in(top)
    if not is_in_place(top) and os.path.lexists(folder):
        return [_invalid(folder, "It is reached through a link. Make it an ordinary folder.")]
    if len(paths) > limits.TEAM_NOTES:
        return [_invalid(folder, f"It has over {limits.TEAM_NOTES} files, so none is read. Delete or merge some.")]
    read = (_read(path, path.is_symlink(), file_version(path), sanitizer) for path in paths)
    return [each for each in read if each]


def render(text: str, author: str, at: datetime, reason: str) -> str:
    import yaml

    generated = {"by": f"human:{author}", "at": at.isoformat(timespec="seconds")}
    fields = {"type": "Note", "generated": generated, "reason": reason}
    return f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1000)}---\n\n{text}\n"


def parse(path: Path, data: bytes, sanitizer: Sanitizer) -> NoteFile | None:
    """None if it is marked as deprecated. Raises `InputError` with what is wrong."""
    if len(data) > limits.TEAM_NOTE_BYTES:
        raise InputError(f"It is over {limits.TEAM_NOTE_BYTES:,} bytes. Shorten or split it.")
    if "\0" in (text := decode(data)):
        raise InputError("It is not text. Save it as UTF-8.")
    text = "\n".join(map(str.rstrip, unicodedata.normalize("NFC", printable(text)).strip().split("\n")))
    if re.search(r"^(?:<{7}|>{7})(?: |$)", text, re.M):
        raise InputError("It has a merge conflict. Resolve that.")
    fields, body = _split(text)
    if _field(fields, "status").lower() == "deprecated":
        return None
    body = body.strip() or _field(fields, "description", "title")
    generated = fields.get("generated")
    fields |= generated if isinstance(generated, dict) else {}
    author, date = (
        _field(fields, "by", "author").removeprefix("human:").strip(),
        _field(fields, "at", "timestamp", "date"),
    )
    reason, at = _field(fields, "reason"), parse_time(date, is_local=True)
    if date and not at:
        raise InputError("Its date cannot be read in just one way. Write it year first, as in 2026-03-01.")
    if not (cleaned := sanitizer.clean(body)):
        raise InputError("It has no text. Write the note, or delete the file.")
    content = fingerprint(one_line(body), author, date, reason, length=64)
    author, reason = shorten(sanitizer.clean(author), _AUTHOR_CHARS), sanitizer.clean(reason)
    return NoteFile(content, TeamNote(team_id(content), path, cleaned, author or None, at, reason or None, "waiting"))


@lru_cache(maxsize=2 * limits.TEAM_NOTES)
def _read(path: Path, is_link: bool, version: tuple[int, ...], sanitizer: Sanitizer) -> NoteFile | None:
    try:
        mode = path.lstat().st_mode
        if stat.S_ISDIR(mode):
            return None
        if not stat.S_ISREG(mode):  # Even a link within the repository could lead to its `.env`.
            raise InputError(f"It is {'a link' if is_link else 'not an ordinary file'}. Put the note itself there.")
        if path.suffix.lower() not in (".md", ".markdown"):
            raise InputError("Its name does not end in .md. Rename it, or move it away.")
        with path.open("rb") as file:
            return parse(path, file.read(limits.TEAM_NOTE_BYTES + 1), sanitizer)
    except OSError as error:
        return _invalid(path, f"It cannot be read: {error.strerror}.")
    except InputError as error:
        return _invalid(path, str(error))


def _split(text: str) -> tuple[dict[str, object], str]:
    """The front matter, in which every value is text, and the rest. No error quotes the file."""
    if not text.startswith("---\n"):
        return {}, text
    if not (match := _FRONT_MATTER.match(text)):
        raise InputError("Its front matter does not end. Close it with a line of ---.")
    if len(match[1]) > limits.FRONT_MATTER_CHARS:
        raise InputError(f"Its front matter is over {limits.FRONT_MATTER_CHARS:,} characters. Shorten it.")
    if sum(map(match[1].count, "[{")) > limits.CONFIG_DEPTH:  # YAML takes over a second for a few thousand.
        raise InputError(f"Its front matter has over {limits.CONFIG_DEPTH} opening brackets. Make it simpler.")
    import yaml

    try:
        fields = yaml.load(match[1].expandtabs(2), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        line = f" near line {mark.line + 2}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"Its front matter is not valid YAML{line}. Put quotes around a value with a colon.") from None
    if not isinstance(fields, dict):
        raise InputError("Its front matter must have lines such as `type: Note`.")
    return {name.lower(): value for name, value in fields.items()}, text[match.end() :]


def _field(fields: Mapping[str, object], *names: str) -> str:
    """The first of these that is given as text. A YAML escape may have made any character."""
    given = (one_line(printable(value)) for name in names if isinstance(value := fields.get(name), str))
    return next(filter(None, given), "")


def _is_ignored(name: str) -> bool:
    """What an editor or a file manager leaves behind, and what describes the folder."""
    return name.startswith((".", "#")) or name.endswith("~") or name.lower() in (*_NOT_NOTES, "thumbs.db")


def _invalid(path: Path, problem: str) -> NoteFile:
    content = fingerprint("invalid", path, length=64)
    return NoteFile(content, TeamNote(team_id(content), path, "", None, None, None, "invalid", problem))


def with_state(file: NoteFile, is_accepted: bool | None) -> NoteFile:
    if is_accepted is None or file.note.state == "invalid":
        return file
    return file._replace(note=replace(file.note, state="accepted" if is_accepted else "rejected"))
