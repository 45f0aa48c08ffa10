"""Find transcripts: in folders that the user names, or where each agent keeps them."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from afterword._errors import InputError
from afterword._system.files import decode
from afterword.transcripts import cursor, opencode_database
from afterword.transcripts.compressed import open_decompressed
from afterword.transcripts.folders import ProjectFinder

_SUFFIXES = (".jsonl", ".json", ".jsonl.zst")
_NEVER_TRANSCRIPTS = {".git", ".venv", "node_modules", "__pycache__"}
_RECORDED_CWD = re.compile(r'"cwd": ?"((?:[^"\\]|\\.)+)"|<cwd>([^<]+)</cwd>')


def expand(paths: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            files += _files(path)
        elif path.is_file() or opencode_database.is_session(path):
            files.append(path)
        else:
            raise InputError(f"There is no file or folder at {path}. Check the path.")
    return list(dict.fromkeys(each.absolute() for file in files for each in _transcripts_in(file)))


def discover(finder: ProjectFinder) -> list[Path]:
    """The sessions that were recorded in the current repository, its subfolders or its worktrees."""
    found = []
    for file in _usual_files():
        recorded = _recorded_folder(file, finder)
        if recorded and finder.is_current(recorded, file):
            found.append(file)
    for project in sorted((_folder("CURSOR_DATA_DIR", ".cursor") / "projects").glob("*")):
        files = [file for file in _files(project / "agent-transcripts") if file.suffix == ".jsonl"]
        if files and (recorded := cursor.workspace(project) or finder.cursor_folder(project)):
            found += [file for file in files if finder.is_current(recorded, file)]
    for database in _opencode_databases():
        try:
            sessions = opencode_database.sessions(database)
        except InputError:  # Reading it will tell the user why it cannot be read.
            found.append(database)
        else:
            found += [
                path for path, folder in sessions.items() if finder.is_current(Path(folder.replace("\0", "")), path)
            ]
    return found


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).expanduser()


def _usual_files() -> Iterator[Path]:
    places = [
        _folder("PI_CODING_AGENT_DIR", ".omp/agent") / "sessions",
        _folder("XDG_DATA_HOME", ".local/share") / "omp/sessions",
        Path.home() / ".pi/agent/sessions",
        _folder("CLAUDE_CONFIG_DIR", ".claude") / "projects",
        _folder("CODEX_HOME", ".codex") / "sessions",
        _folder("CODEX_HOME", ".codex") / "archived_sessions",
        *(_folder("GEMINI_CLI_HOME", "") / ".gemini/tmp").glob("*/chats"),
    ]
    for place in dict.fromkeys(places):
        yield from (file for file in _files(place) if file.name.endswith(_SUFFIXES))
    yield from sorted((_folder("COPILOT_HOME", ".copilot") / "session-state").glob("*/events.jsonl"))


def _opencode_databases() -> list[Path]:
    """Each release channel has a database of its own."""
    folder = _folder("XDG_DATA_HOME", ".local/share") / "opencode"
    databases = sorted(folder.glob("opencode*.db"))
    if chosen := os.environ.get("OPENCODE_DB"):
        databases.append(folder / chosen)
    return [database for database in dict.fromkeys(databases) if database.is_file()]


def _transcripts_in(file: Path) -> list[Path]:
    """A database holds many. One that cannot be listed is returned itself, so that the reason is reported."""
    if opencode_database.is_database(file):
        with suppress(InputError):
            return list(opencode_database.sessions(file))
    return [file]


def _files(folder: Path) -> Iterator[Path]:
    """Every file that is not hidden. Transcripts are recognised by their content, not by their names."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - _NEVER_TRANSCRIPTS)
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.is_file())


def _recorded_folder(file: Path, finder: ProjectFinder) -> Path | None:
    """The working directory that is recorded near the start of the file.

    Agents also encode it in the name of the transcript's folder, but that name cannot be decoded reliably.
    """
    if file.parent.name == "chats":
        return finder.gemini_folder(file, file.parent.parent.name)
    try:
        with open_decompressed(file) as binary:
            found = _RECORDED_CWD.search(decode(binary.read(1 << 18)))
    except (OSError, InputError):
        return None
    if not found:
        return None
    try:
        return Path(json.loads(f'"{found[1] or found[2]}"').replace("\0", ""))
    except ValueError:
        return None
