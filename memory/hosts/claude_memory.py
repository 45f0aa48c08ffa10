"""Claude Code's own memory files, as notes to import. They are only ever read.

Each file becomes one note by a model, of a kind that no briefing has a section for. So it is found by a search, and is
never taken for the user's rule. Nor is Claude Code, which loads the index of these files, told the same twice.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import yaml

from afterword._errors import InputError
from afterword._hosts.claude_code import HOST
from afterword._memory import Memory
from afterword._records import SUMMARISER, Record, record_to_json
from afterword._scope import find_repository, find_worktree
from afterword._system.files import decode, walk, why_unreadable
from afterword._text.sanitize import Sanitizer, now
from afterword._text.strings import fingerprint, one_line, parse_time, printable

KIND = "claude-code"
_INDEX = "MEMORY.md"
_MOST_FILES, _MOST_BYTES = 1_000, 100_000
_LONGEST_SLUG = 200
# An id is a hash of the note's text and then one of its file's name, so it tells both even after it is forgotten.
_HALF = 8
_FRONT_MATTER = re.compile(r"\A-{3,}\n(\s*[\w-]+ *:.*?)\n-{3,}$", re.S | re.M)
_INDEX_LINE = re.compile(r"^ *(?:[-*+]|\d+\.) +\**\[[^\n]{0,300}?\]\([^\n)]{1,300}\.md\).*\n?", re.M | re.I)
_HEADING = re.compile(r"^#+ .*", re.M)


def find_folder(cwd: Path) -> Path | None:
    """Where Claude Code keeps this project's memory, if it has any. Subfolders and worktrees share the repository's."""
    root, top = find_repository(cwd)[0], find_worktree(cwd) or cwd
    files = [HOST.hooks_file]
    # Settings that came with a clone could point anywhere.
    if any(_setting(HOST.mcp_file, "projects", each.as_posix(), "hasTrustDialogAccepted") for each in (top, root)):
        files = [top / ".claude/settings.local.json", top / ".claude/settings.json", *files]
    for file in files:
        moved = _setting(file, "autoMemoryDirectory")
        if isinstance(moved, str) and (moved.startswith("~/") or Path(moved).is_absolute()):
            return _only([Path.home() / moved.removeprefix("~/")])
    # Claude Code counts in UTF-16, where an emoji is two characters.
    slug = re.sub(r"[^A-Za-z0-9]", lambda mark: "-" * (1 + (ord(mark[0]) > 0xFFFF)), str(root))
    pattern = slug if len(slug) <= _LONGEST_SLUG else f"{slug[:_LONGEST_SLUG]}-*"  # It adds a hash of its own.
    return _only(list((HOST.folder / "projects").glob(f"{pattern}/memory")))


def _only(folders: Sequence[Path]) -> Path | None:
    with suppress(OSError):
        return folders[0] if len(folders) == 1 and folders[0].is_dir() else None
    return None


def _setting(file: Path, *keys: str) -> object:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        value = json.loads(decode(file.read_bytes()))
        for key in keys:
            value = value[key]
        return value
    return None


def read_notes(folder: Path, sanitizer: Sanitizer, problems: dict[Path, str]) -> list[Record]:
    """A redacted note for each file that says something. `problems` gains what was passed over, with the reason."""
    files = list(islice(walk(folder, problems), _MOST_FILES + 1))
    if len(files) > _MOST_FILES:
        raise InputError(f"{folder} has over {_MOST_FILES:,} files. Check that it is Claude Code's memory folder.")
    if folder.resolve().name != "memory" and folder / _INDEX not in files:
        raise InputError(f"{folder} has no {_INDEX}. Give an export, or a folder like ~/.claude/projects/NAME/memory.")
    notes: list[Record] = []
    for file in (each for each in files if each.suffix.lower() == ".md"):
        try:
            notes += _note(file, file.relative_to(folder).as_posix(), sanitizer)
        except OSError as error:
            problems[file] = why_unreadable(file, error)
        except (InputError, UnicodeError) as error:
            problems[file] = str(error)
    return notes


def _note(file: Path, name: str, sanitizer: Sanitizer) -> Iterator[Record]:
    status = file.stat()
    if status.st_size > _MOST_BYTES:
        raise InputError(f"it is over {_MOST_BYTES:,} bytes. To import it, split it")
    if "\0" in (content := decode(file.read_bytes())):
        raise InputError("it is not text")
    lines = unicodedata.normalize("NFC", printable(content)).expandtabs(4).strip().splitlines()
    content = "\n".join(map(str.rstrip, lines))
    front, body = (match[1], content[match.end() :]) if (match := _FRONT_MATTER.match(content)) else ("", content)
    if name == _INDEX:  # Older releases wrote facts into it too.
        body = _INDEX_LINE.sub("", body)
    description = _field(front, "description")
    if not (description or _HEADING.sub("", body).strip()):
        return
    text = body if description.rstrip(".").lower() in one_line(body).lower() else f"{description}\n\n{body}"
    if text := sanitizer.clean(re.sub(r"\n{3,}", "\n\n", text)):
        at = parse_time(_field(front, "modified"), is_local=True) or parse_time(status.st_mtime) or now()
        yield Record(
            id=fingerprint(one_line(text), length=_HALF) + fingerprint(KIND, name, length=_HALF),
            text=text,
            at=min(at, now()),
            speaker=SUMMARISER,
            ref=sanitizer.label(name, "Its name"),
            details={"author": "model", "kind": KIND},
        )


def _field(front_matter: str, name: str) -> str:
    """Each field is read by itself, since a model's YAML is often invalid, as with a colon in a description."""
    match = re.search(rf"^( *){name} *:(.*(?:\n\1 .*)*)", front_matter, re.M | re.I)
    value = match[2].strip() if match else ""
    if value.startswith(('"', "'", ">", "|")):
        with suppress(yaml.YAMLError, RecursionError):
            value = parsed if isinstance(parsed := yaml.load(value, yaml.BaseLoader), str) else value
    return one_line(value)


def new_notes(memory: Memory, notes: Sequence[Record]) -> list[Record]:
    """Those that memory has never had. A file that has been edited replaces its earlier note.

    A file whose note was forgotten or corrected stays out, even if it has been edited or renamed since.
    """
    forgotten = json.loads(memory.export(notes_only=True)[0]).get("forgotten", {})
    stored = memory.list(kind=KIND)
    current = {each.id[_HALF:]: each.id for each in stored if not each.superseded}
    corrected = [each.id for each in stored if each.id[_HALF:] not in current]
    closed_files = {id[_HALF:] for id in (*forgotten, *corrected)}
    known_texts = {id[:_HALF] for id in (*forgotten, *(each.id for each in stored))}
    new = []
    for note in notes:
        text, file = note.id[:_HALF], note.id[_HALF:]
        if text not in known_texts and file not in closed_files:
            known_texts.add(text)
            new.append(replace(note, details={**note.details, "replaces": current.get(file)}))
    return new


def as_export(notes: Sequence[Record]) -> list[str]:
    return [json.dumps(record_to_json(note)) for note in notes]
