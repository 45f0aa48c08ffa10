"""Find transcripts, in folders that the user names or where each agent keeps them, and tell which project each is of.

A session keeps its project even if its folder has been moved or its worktree removed.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from afterword._errors import InputError
from afterword._projects import Filing, FolderHistory
from afterword._scope import find_repository
from afterword._system.cached import cached_property
from afterword._system.files import decode, walk, why_unreadable
from afterword.transcripts.cursor import encoded, find_folder, project_folder, workspace
from afterword.transcripts.model import Transcript
from afterword.transcripts.opencode import is_database, is_session, sessions_in
from afterword.transcripts.reading import NotATranscriptError, read_header, read_transcript, size_and_time

_SUFFIXES = (".jsonl", ".json", ".jsonl.zst")
_NEVER_TRANSCRIPTS = {".git", ".venv", "node_modules", "__pycache__"}
_FILE_NAME = re.compile(r".+\.\w{1,5}")

Problems = dict[Path, str]  # what was passed over, and why


class _Place(NamedTuple):
    """Where a host keeps its sessions. If it is `by_project`, each folder in it has the sessions of one folder.

    `sessions` matches the end of the path of a file that should be a transcript. Hosts keep other files there too.
    """

    folder: Path
    sessions: str
    by_project: bool = True
    ignored: tuple[str, ...] = ()
    subfolders: str = ""  # If given, only these of each project's folder hold transcripts.


class ProjectFinder(FolderHistory):
    """Files transcripts under their projects. `cwd` is in the current project, and `home` is the agent dir."""

    def filing_of(self, transcript: Transcript, file: Path) -> Filing:
        """Where a transcript belongs. One that records no folder belongs to the current project."""
        recorded = self._recorded_folder(transcript, file)
        return self.filing(recorded, lambda: _began_at(transcript, file), lambda: transcript.remote)

    def is_current(self, recorded: Path, file: Path) -> bool:
        """Whether a session that began in this folder is the current project's. Its file is read only if need be."""
        try:
            filing = self.filing(
                recorded, lambda: _began_at(read_transcript(file), file), lambda: read_header(file).remote
            )
        except InputError:
            return find_repository(recorded)[0] == self._root
        return filing.project.key == self.current.key

    def folder_of(self, file: Path) -> Path | None:
        """The folder where a session ran. None if nothing was said in it. Raises `InputError` if it cannot be told."""
        if file.parent.name == "chats" and (folder := self._gemini_folder(file, file.parent.parent.name)):
            return folder
        if project := project_folder(file):
            return self._cursor_folders(project)
        transcript = read_header(file)
        if not (transcript.cwd or transcript.cwd_hash):
            transcript = read_transcript(file)
        if transcript.cwd or transcript.cwd_hash:
            return self._recorded_folder(transcript, file)
        if transcript.messages or transcript.skipped:
            raise InputError("it does not say which folder it ran in. If it is this project's, name it to read it")
        return None

    def is_named_for_current(self, folder: Path) -> bool:
        """Whether a host's folder seems to be the current project's. Its name is too lossy to file a session by."""
        if gemini := self._gemini_folder(folder / "chats" / "file", folder.name):
            return find_repository(gemini)[0] == self._root
        name, roots = encoded(folder.name).lower(), [self._root, *self.current.paths]
        spellings = [
            *roots,
            self.cwd,
            *(each.relative_to(Path.home()) for each in roots if Path.home() in each.parents),
        ]
        return any(
            name == start
            or (name.startswith(f"{start}-") and find_folder(self._root, encoded(folder.name)[len(start) + 1 :]))
            for start in (encoded(each).lower() for each in spellings)
        )

    def _gemini_folder(self, file: Path, cwd_hash: str) -> Path | None:
        for folder in file.absolute().parents[1:3]:  # A subagent's transcript is one level deeper.
            with suppress(OSError):
                return Path(decode((folder / ".project_root").read_bytes()).strip().replace("\0", ""))
        return self._folders_by_hash.get(cwd_hash)

    @cached_property
    def _folders_by_hash(self) -> dict[str, Path]:
        folders = (self.cwd, self.cwd.resolve(), self._root, *self._other_folders())
        return {hashlib.sha256(os.fsencode(folder)).hexdigest(): folder for folder in folders}

    def _other_folders(self) -> Iterable[Path]:
        """Some hosts record only a hash or an encoding of the folder, which can be compared with these."""
        for exclusion in self._exclusions:
            yield from exclusion.folders()
        for project in self.projects.values():
            yield from project.paths

    def _recorded_folder(self, transcript: Transcript, file: Path) -> Path:
        """A folder that cannot be found gets a made-up name, so that its sessions stay out of the current project."""
        if transcript.cwd:
            return Path(transcript.cwd.replace("\0", ""))
        if transcript.cwd_hash:
            unknown = Path(os.sep, "gemini-" + re.sub(r"\W", "", transcript.cwd_hash)[:8])
            return self._gemini_folder(file, transcript.cwd_hash) or unknown
        if transcript.format == "cursor" and (project := project_folder(file)):
            if f"-{encoded(self._root)}".endswith(f"-{project.name}"):
                return self.cwd
            return self._cursor_folders(project) or Path(os.sep, f"cursor-{project.name}")
        return self.cwd

    @cached_property
    def _cursor_folders(self) -> Callable[[Path], Path | None]:
        """Finds a workspace on the disk, or else among the folders that are known to have been there."""
        known = {encoded(folder): folder for folder in self._other_folders()}
        return cache(lambda project: workspace(project) or known.get(project.name))


def _began_at(transcript: Transcript, file: Path) -> float:
    first = next((message.at for message in transcript.messages if message.at and message.copied_from is None), None)
    return first.timestamp() if first else size_and_time(file)[1] / 1e9


def expand(paths: Iterable[Path], problems: Problems) -> list[Path]:
    """Every file at these paths, once. Transcripts are recognised by their content, not by their names."""
    files: list[Path] = []
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112 - Path's own may raise
            files += walk(path.absolute(), problems, ignored=_NEVER_TRANSCRIPTS)
        elif os.path.isfile(path) or is_session(path):  # noqa: PTH113
            files.append(path.absolute())
        else:
            raise InputError(f"There is no file or folder at {path}. Check the path.")
    return _once(each for file in files for each in _transcripts_in(file))


def discover(finder: ProjectFinder, problems: Problems | None = None) -> list[Path]:
    """The sessions that were recorded in the current repository, its subfolders or its worktrees.

    `problems` gains what may hold such a session, but cannot be read or placed.
    """
    problems = {} if problems is None else problems
    found = [file for place in _usual_places() for file in _search(place, finder, problems)]
    for database in _opencode_databases(problems):
        try:
            sessions = sessions_in(database)
        except InputError as error:
            problems[database] = str(error)
        else:
            found += [
                path for path, folder in sessions.items() if finder.is_current(Path(folder.replace("\0", "")), path)
            ]
    return _once(found)


def _search(place: _Place, finder: ProjectFinder, problems: Problems) -> list[Path]:
    found: list[Path] = []
    failed: Problems = {}
    is_ours: dict[Path, bool] = {}  # by project folder, as far as its readable sessions show

    def is_expected(path: Path) -> bool:
        return bool(re.fullmatch(place.sessions, path.relative_to(place.folder).as_posix(), re.I))

    for file in _files_of(place, failed):
        try:
            recorded = finder.folder_of(file)
        except InputError as error:
            if is_expected(file) and (not isinstance(error, NotATranscriptError) or error.may_have_words):
                failed[file] = str(error)
            continue
        if recorded:
            is_current, project = finder.is_current(recorded, file), _project_of(file, place)
            is_ours[project] = is_ours.get(project) or is_current
            found += [file] if is_current else []
    for path, reason in failed.items():
        if place.folder in path.parents:
            project = _project_of(path, place)
            is_other_file = _FILE_NAME.fullmatch(path.name) and not is_expected(path)
            if is_other_file or (
                place.by_project and not (is_ours.get(project) or finder.is_named_for_current(project))
            ):
                continue
        problems[path] = reason
    return found


def _project_of(path: Path, place: _Place) -> Path:
    return place.folder / path.relative_to(place.folder).parts[0]


def _files_of(place: _Place, problems: Problems) -> list[Path]:
    projects = _entries(place.folder, problems)
    roots = [each / place.subfolders for each in projects] if place.subfolders else [place.folder]
    return [
        file
        for root in roots
        if projects and _entries(root, problems)
        for file in walk(root, problems, ignored={*_NEVER_TRANSCRIPTS, *place.ignored})
        if file.name.lower().endswith(_SUFFIXES)
    ]


def _entries(folder: Path, problems: Problems) -> list[Path]:
    """A folder that is not there is no problem, unless a link should lead to it."""
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        links = (each for each in (folder, *folder.parents) if os.path.islink(each))  # noqa: PTH114 - Path's may raise
        broken = next((each for each in links if not os.path.exists(each)), None)  # noqa: PTH110
        if broken or not isinstance(error, FileNotFoundError | NotADirectoryError):
            problems[broken or folder] = why_unreadable(broken or folder, error)
        return []


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).expanduser().absolute()


def _usual_places() -> Iterable[_Place]:
    codex, lines = _folder("CODEX_HOME", ".codex"), r"\.jsonl(?:\.zst)?"
    places = [
        _Place(_folder("PI_CODING_AGENT_DIR", ".omp/agent") / "sessions", f".+{lines}"),
        _Place(_folder("XDG_DATA_HOME", ".local/share") / "omp/sessions", f".+{lines}"),
        _Place(Path.home() / ".pi/agent/sessions", f".+{lines}"),
        _Place(
            _folder("CLAUDE_CONFIG_DIR", ".claude") / "projects",
            f"(?:[^/]+/|.+/agent-)[^/]+{lines}",
            ignored=("memory", "tool-results"),
        ),
        _Place(codex / "sessions", f".+{lines}", by_project=False),
        _Place(codex / "archived_sessions", f".+{lines}", by_project=False),
        _Place(_folder("GEMINI_CLI_HOME", "") / ".gemini/tmp", r".+\.jsonl?", subfolders="chats"),
        _Place(
            _folder("COPILOT_HOME", ".copilot") / "session-state",
            r"[^/]+/events\.jsonl",
            by_project=False,
            ignored=("files", "checkpoints", "research", "rewind-snapshots"),
        ),
        _Place(_folder("CURSOR_DATA_DIR", ".cursor") / "projects", f".+{lines}", subfolders="agent-transcripts"),
    ]
    return dict.fromkeys(places)


def _opencode_databases(problems: Problems) -> list[Path]:
    """Each release channel has a database of its own."""
    folder = _folder("XDG_DATA_HOME", ".local/share") / "opencode"
    databases = [each for each in _entries(folder, problems) if re.fullmatch(r"(?i)opencode.*\.db", each.name)]
    if (chosen := os.environ.get("OPENCODE_DB")) and os.path.lexists(folder / chosen):
        databases.append(folder / chosen)
    return _once(databases)


def _transcripts_in(file: Path) -> list[Path]:
    """A database holds many. One that cannot be listed is returned itself, so that the reason is reported."""
    if is_database(file):
        with suppress(InputError):
            return list(sessions_in(file))
    return [file]


def _once(files: Iterable[Path]) -> list[Path]:
    """Each file by the first path that leads to it."""
    first: dict[str, Path] = {}
    for file in files:
        first.setdefault(os.path.realpath(file), file)
    return list(first.values())
