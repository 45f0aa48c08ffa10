"""Find transcript files: in folders that the user names, or where each agent keeps them."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from afterword._errors import InputError
from afterword._scope import find_repository
from afterword._system.files import decode
from afterword.transcripts.model import Transcript

_SUFFIXES = (".jsonl", ".json")
_NEVER_TRANSCRIPTS = {".git", ".venv", "node_modules", "__pycache__"}
_RECORDED_CWD = re.compile(r'"cwd": ?"((?:[^"\\]|\\.)+)"|<cwd>([^<]+)</cwd>')


def expand(paths: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            files += _files(path)
        elif path.is_file():
            files.append(path)
        else:
            raise InputError(f"There is no file or folder at {path}. Check the path.")
    return list(dict.fromkeys(file.absolute() for file in files))


def discover(cwd: Path) -> list[Path]:
    """The sessions that were recorded in this repository, its subfolders or its worktrees."""
    root = find_repository(cwd)[0]
    found = []
    for folder in usual_places():
        for file in _files(folder):
            if file.suffix not in _SUFFIXES:
                continue
            recorded = _recorded_folder(file, cwd)
            if recorded and find_repository(recorded)[0] == root:
                found.append(file)
    return found


def usual_places() -> list[Path]:
    def folder(variable: str, default: str) -> Path:
        return Path(os.environ.get(variable) or Path.home() / default).expanduser()

    places = [
        folder("PI_CODING_AGENT_DIR", ".omp/agent") / "sessions",
        Path.home() / ".pi/agent/sessions",
        folder("CLAUDE_CONFIG_DIR", ".claude") / "projects",
        folder("CODEX_HOME", ".codex") / "sessions",
        folder("CODEX_HOME", ".codex") / "archived_sessions",
        *(Path.home() / ".gemini/tmp").glob("*/chats"),
    ]
    return list(dict.fromkeys(places))


def folder_of(transcript: Transcript, file: Path, cwd: Path) -> Path:
    """The folder that a session ran in. One that records none belongs to the current project."""
    if transcript.cwd and "\0" not in transcript.cwd:
        return Path(transcript.cwd)
    if transcript.cwd_hash:
        unknown = Path(os.sep, "gemini-" + re.sub(r"\W", "", transcript.cwd_hash)[:8])
        return _gemini_folder(file, transcript.cwd_hash, cwd) or unknown
    return cwd


def _files(folder: Path) -> Iterator[Path]:
    """Every file that is not hidden. Transcripts are recognised by their content, not by their names."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - _NEVER_TRANSCRIPTS)
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.is_file())


def _recorded_folder(file: Path, cwd: Path) -> Path | None:
    """The working directory that is recorded near the start of the file.

    Agents also encode it in the name of the transcript's folder, but that name cannot be decoded reliably.
    """
    if file.parent.name == "chats":
        return _gemini_folder(file, file.parent.parent.name, cwd)
    try:
        with file.open("rb") as binary:
            found = _RECORDED_CWD.search(decode(binary.read(1 << 18)))
    except OSError:
        return None
    if not found:
        return None
    try:
        return Path(json.loads(f'"{found[1] or found[2]}"').replace("\0", ""))
    except ValueError:
        return None


def _gemini_folder(file: Path, cwd_hash: str, cwd: Path) -> Path | None:
    marker = file.parent.parent / ".project_root"
    if marker.is_file():
        return Path(decode(marker.read_bytes()).strip())
    candidates = (cwd, cwd.resolve(), find_repository(cwd)[0])
    return next((path for path in candidates if hashlib.sha256(os.fsencode(path)).hexdigest() == cwd_hash), None)
