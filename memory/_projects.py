"""Which project is in which folder, now and in the past. docs/projects.md states the rules.

A project keeps its first key and name wherever its repository goes, so a move changes only projects.json. A
repository is recognised by an id in its git dir, which a move takes along and a clone does not.
"""

import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from afterword._errors import ConfigError, InputError, StorageError
from afterword._scope import Scope, find_repository, origin_address, path_key, remote_address, scope_of
from afterword._settings.exclude import Exclusion, entry_for, exclusion_of
from afterword._settings.load import ConfigFile
from afterword._system import deadline
from afterword._system.cached import cached_property
from afterword._system.files import file_lock, storage_errors, write_atomically
from afterword._text.strings import fingerprint, printable
from afterword._types import Project

log = logging.getLogger("afterword")

_ID_FILE = "afterword-id"
_LOCK_SECONDS = 10
_NANOSECONDS = 1_000_000_000


class Identity(NamedTuple):
    """What a repository is recognised by. Copies share the `id`, so the `inode` tells the original from them."""

    inode: int
    id: int
    origin: str  # a hash of the remote's address

    @classmethod
    def read(cls, git_dir: Path) -> "Identity":
        """Until the id has been written, it is the time when the repository was made, or 0 if that is unknown."""
        inode, number, origin = 0, _created_at(git_dir), origin_address(git_dir)
        with suppress(OSError, ValueError):
            inode = git_dir.stat().st_ino
            number = int((git_dir / _ID_FILE).read_bytes())
        return cls(inode, number, fingerprint(origin) if origin else "")

    def is_original(self, other: "Identity | None") -> bool:
        return bool(other and self.id and (self.id, self.inode) == (other.id, other.inode))


class FormerFolder(NamedTuple):
    """A folder that a project has left. `path` is empty once the project is forgotten; `path_key` still matches it."""

    path_key: str
    path: str
    until: float
    is_repository: bool


class KnownProject(NamedTuple):
    """One line of projects.json. A plain folder has no `identity`.

    `folder` is empty once something else has taken the project's place. `since` is when the project was first seen
    there, or 0 if the folder is known only from transcripts. A plain folder's `inode` is only a clue to where it went,
    since the number of a deleted folder is soon given to another.
    """

    key: str
    name: str
    folder: str = ""
    since: float = 0
    identity: Identity | None = None
    former: tuple[FormerFolder, ...] = ()
    inode: int = 0

    @property
    def paths(self) -> list[Path]:
        """Every folder that it is known to have been in, the latest first."""
        return [Path(path) for path in (self.folder, *(each.path for each in reversed(self.former))) if path]

    def accepts(self, found: Identity | None) -> bool:
        """Whether what is in its folder now is still this project: unchanged, restored, cloned again or initialised."""
        known = self.identity
        if not (known and found):
            return not known
        return known.id in (0, found.id) or bool(known.origin and known.origin == found.origin)

    def is_in_place(self) -> bool:
        """Whether its folder is there, and has not been taken by another project."""
        folder = Path(self.folder)
        checkout, git_dir = find_repository(folder)
        return checkout == folder and exists(folder) and self.accepts(Identity.read(git_dir) if git_dir else None)

    def renamed_to(self) -> Path | None:
        """Look for its repository in the parent of its last folder, which finds one that was only renamed."""
        if not (self.identity and self.paths):
            return None
        with suppress(OSError):
            siblings = (each for each in self.paths[0].parent.iterdir() if not each.is_symlink())
            return next((each for each in siblings if self.identity.is_original(Identity.read(each / ".git"))), None)
        return None

    def present_folder(self) -> Path | None:
        """Where it is now, or None if it is gone."""
        return Path(self.folder) if self.is_in_place() else self.renamed_to()

    def moved_to(self, checkout: Path, identity: Identity | None) -> "KnownProject":
        moved = self if self.folder == str(checkout) else self.without_folder()._replace(since=time.time())
        return moved._replace(folder=str(checkout), identity=identity, inode=0 if identity else _inode(checkout))

    def without_folder(self) -> "KnownProject":
        """The project after leaving its folder. It keeps its identity, since its repository may turn up elsewhere."""
        if not self.folder:
            return self
        folder = Path(self.folder)
        # A move is noticed late. If another repository has been made in its place, it had left by then.
        replaced_at = _created_at(folder / ".git") / _NANOSECONDS
        until = replaced_at if replaced_at > self.since else time.time()
        former = FormerFolder(path_key(folder), self.folder, until, is_repository=bool(self.identity))
        others = (each for each in self.former if each.path_key != former.path_key)  # It may go back and forth.
        return self._replace(folder="", former=(*others, former))


Projects = dict[str, KnownProject]  # by key


class ProjectsFile:
    """The agent dir's projects.json."""

    def __init__(self, home: Path) -> None:
        self.path, self._lock = home / "projects.json", home / "run" / "projects.lock"

    def read(self) -> Projects:
        """A damaged file counts as empty, so projects are then known by their paths alone."""
        return _parse(self._bytes()) or {}

    @contextmanager
    def editing(self) -> Iterator[Projects]:
        """Yield the projects under a lock, and save them if they were changed."""
        with file_lock(self._lock, wait=deadline.time_left(_LOCK_SECONDS)) as is_locked:
            if not is_locked:
                raise StorageError(f"Another program is changing {self.path}. Try again.")
            data = self._bytes()
            projects = _parse(data)
            if projects is None:
                copy = self.path.with_name("projects.json.bak")
                write_atomically(copy, data)
                log.warning("%s was damaged, and is kept as %s. Check `afterword projects`.", self.path, copy.name)
                projects = {}
            yield projects
            text = "[\n" + ",\n".join(map(_to_json, projects.values())) + "\n]\n"
            if text.encode() != data:
                write_atomically(self.path, text)

    def _bytes(self) -> bytes:
        with storage_errors(self.path), suppress(FileNotFoundError, NotADirectoryError):
            return self.path.read_bytes()
        return b"[]"


def _parse(data: bytes) -> Projects | None:
    try:
        return {project.key: project for project in map(_from_json, json.loads(data))}
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _from_json(fields: dict[str, Any]) -> KnownProject:
    identity = Identity(*fields["marks"][:3]) if fields["marks"] else None
    former = tuple(FormerFolder(*each) for each in fields["former"])
    return KnownProject(
        fields["key"], fields["name"], fields["folder"], fields["since"], identity, former, fields.get("inode", 0)
    )


def _to_json(project: KnownProject) -> str:
    fields = project._asdict()
    fields["marks"] = fields.pop("identity")
    return json.dumps(fields)


def identify(projects: Projects, folder: Path) -> KnownProject:
    """Return the project that `folder` belongs to, and update `projects` with any move that this reveals."""
    checkout, git_dir = find_repository(folder)
    occupant = next((each for each in projects.values() if each.folder == str(checkout)), None)
    if not exists(checkout):  # Work that was asked for there may be done after the folder has gone.
        stays = _stays_in(projects, checkout)
        return occupant or (stays[-1][1] if stays else _new_project(projects, checkout))
    found = Identity.read(git_dir) if git_dir else None
    if occupant and occupant.identity == found and (found or occupant.inode):
        return occupant
    project = _moved_here(projects, found, occupant) if found else None
    if occupant and occupant is not project:
        if (elsewhere := occupant.renamed_to()) and elsewhere != checkout:
            projects[occupant.key] = occupant.moved_to(elsewhere, occupant.identity)
        elif not project and occupant.accepts(found):
            project = occupant
        else:
            projects[occupant.key] = occupant.without_folder()
    project = project or _new_project(projects, checkout)
    projects[project.key] = project.moved_to(checkout, found)
    return projects[project.key]


def _moved_here(projects: Projects, found: Identity, occupant: KnownProject | None) -> KnownProject | None:
    """The project whose repository this is. A copy counts as a move to another disk once the original is gone."""
    same_id = [each for each in projects.values() if each.identity and each.identity.id == found.id]
    if original := next((each for each in same_id if found.is_original(each.identity)), None):
        return original
    # An archive keeps whole seconds, and may give one time to many repositories.
    if occupant in same_id or found.id % _NANOSECONDS == 0:
        return None
    missing = [each for each in same_id if not each.present_folder()]
    return missing[0] if len(missing) == 1 else None


def _new_project(projects: Projects, checkout: Path) -> KnownProject:
    """It gets the path's own key, unless a project that was there earlier has that."""
    keys = (path_key(checkout, number) for number in count(1))
    return KnownProject(next(key for key in keys if key not in projects), scope_of(checkout, None).name)


def _stays_in(projects: Projects, folder: Path) -> list[tuple[FormerFolder, KnownProject]]:
    """The projects that have left this folder, the earliest first."""
    stays = [(former, project) for project in projects.values() for former in project.former]
    return sorted((stay for stay in stays if stay[0].path_key == path_key(folder)), key=lambda stay: stay[0].until)


def _created_at(git_dir: Path) -> int:
    """When `git init` or `git clone` ran, in nanoseconds, or 0. Git never writes this file again."""
    with suppress(OSError):
        return (git_dir / "description").stat().st_mtime_ns
    return 0


def _inode(folder: Path) -> int:
    with suppress(OSError):
        return folder.stat().st_ino
    return 0


def _lacks_id(git_dir: Path | None) -> bool:
    return bool(git_dir and not os.path.lexists(git_dir / _ID_FILE))


def _save_project(projects: Projects, folder: Path) -> KnownProject:
    """Like `identify`, and also give the repository its id. One that is read-only does without."""
    checkout, git_dir = find_repository(folder)
    if git_dir:
        with suppress(OSError), (git_dir / _ID_FILE).open("x", encoding="ascii") as file:
            file.write(f"{_created_at(git_dir) or time.time_ns() | 1}\n")
    project = identify(projects, folder)
    return projects.setdefault(project.key, project._replace(folder=str(checkout)))


def exists(folder: Path) -> bool:
    """Whether the folder is there. One that may not be looked at is not."""
    return os.path.isdir(folder)  # noqa: PTH112 - Path's own raises for that


def exclusion_of_project(project: KnownProject, exclusions: Sequence[Exclusion]) -> Exclusion | None:
    """The entry that covers the project's latest folder, or that names one of its earlier folders exactly."""
    if not project.paths:
        return None
    latest, *earlier = project.paths
    by_own_path = (each for each in exclusions for folder in earlier if each.is_exactly(folder))
    return exclusion_of(latest, exclusions) or next(by_own_path, None)


def folder_to_exclude(given: Path) -> Path:
    """If the home folder is a repository, as it may be for dotfiles, excluding that would exclude everything."""
    checkout = find_repository(given)[0]
    return given.resolve() if Path.home().resolve().is_relative_to(checkout) else checkout


def set_excluded(config: ConfigFile, given: Path, excluded: bool, open_briefly: Callable[[], None]) -> bool:
    """Add the project's entry to `memory.exclude`, or take its own entries out. Returns whether the file changed.

    Opening memory there notes where the repository is, so that it stays excluded if it is moved, and since when.
    """
    folder, settings = folder_to_exclude(given), config.load(backend="off")
    names, entry = (
        [folder, given.resolve(), *identify(ProjectsFile(config.home).read(), folder).paths],
        entry_for(folder),
    )

    def is_own(exclusion: Exclusion) -> bool:
        return exclusion.origin.startswith(str(config.path)) and any(map(exclusion.is_exactly, names))

    if excluded and (printable(entry) != entry or "\n" in entry):
        raise InputError("This folder's name has a control character. Add a glob for it to memory.exclude by hand.")
    if not excluded and (wider := exclusion_of(given, [each for each in settings.exclusions if not is_own(each)])):
        raise ConfigError(f"{folder} stays excluded, because {wider}. Change that entry. Nothing was changed.")
    if not (excluded or any(map(is_own, settings.exclusions))):
        return False
    open_briefly()
    if excluded and exclusion_of(folder, settings.in_file.exclusions):
        return False
    added = [entry] if excluded else []
    config.save_exclusions(lambda old: [*(each.written for each in old if excluded or not is_own(each)), *added])
    open_briefly()
    return True


class Place:
    """The folder that a memory was opened in: which project is there, and whether `memory.exclude` covers it.

    `given` is the scope that the caller named, or else the one that the folder's path gives. Only `save` writes.
    """

    def __init__(self, home: Path, folder: Path, given: Scope) -> None:
        self._home, self._folder, self._file = home, folder.absolute(), ProjectsFile(home)
        self.scope, self.project = given, None
        self._is_new, self._is_saved = False, True
        if not given.is_named:
            saved = self._file.read()
            self.project = project = identify(dict(saved), folder)
            self.scope = replace(given, name=project.name, key=project.key)
            checkout, git_dir = find_repository(folder)
            self._is_new = project.key not in saved
            self._is_saved = not exists(checkout) or (saved.get(project.key) == project and not _lacks_id(git_dir))

    def exclusion(self, exclusions: Sequence[Exclusion]) -> Exclusion | None:
        """The entry that keeps this folder or its project out of memory."""
        found, project = exclusion_of(self._folder, exclusions), self.project
        if found or not (exclusions and project):
            return found
        if not exists(self._folder):  # It has been moved since this memory was opened.
            project = self._file.read().get(project.key, project)
        return exclusion_of_project(project, exclusions)

    def possible_origins(self, exclusions: Sequence[Exclusion]) -> list[KnownProject]:
        """The projects whose plain folders are gone, and may have become this one. The likeliest comes first."""
        if not (here := self.project) or here.former or not exists(folder := Path(here.folder)):
            return []
        known, inode, likeness = self._file.read().values(), _inode(folder), {}
        inodes = Counter(each.inode for each in known if each.inode)
        for other in known:
            if other.folder and not other.identity and other.since < here.since:
                old = Path(other.folder)
                # One whose inode another project has is more likely to have become that one.
                is_beside = old.parent == folder.parent and not here.identity and inodes[other.inode] < 2
                clues = other.inode == inode != 0, old.name == folder.name, is_beside
                if any(clues) and not exists(old) and not exclusion_of_project(other, exclusions):
                    likeness[other] = (*clues, other.since)
        return sorted(likeness, key=likeness.__getitem__, reverse=True)

    def save(self, *, is_excluded: bool) -> None:
        """Note where the project is, so that it is found after a move. An excluded one is followed, but not added."""
        if is_excluded and exists(self._folder):  # If this is a worktree, its transcripts may outlast it.
            remember_worktree(self._home, self._folder, find_repository(self._folder)[0])
        if not (self._is_saved or (is_excluded and self._is_new)):
            with self._file.editing() as projects:
                _save_project(projects, self._folder)
            self._is_saved = True


def identifying_files(home: Path, folder: Path) -> list[Path]:
    """While none of these changes, the same project is in the folder."""
    git_dir = find_repository(folder)[1]
    return [ProjectsFile(home).path, *([git_dir / _ID_FILE, git_dir / "description"] if git_dir else [])]


def remember_worktree(home: Path, folder: Path, checkout: Path) -> None:
    """Note the main checkout of a worktree. Agents make one for a task and remove it, and its transcripts stay."""
    if not Path(os.path.realpath(folder)).is_relative_to(checkout) and _remembered_checkout(home, folder) != checkout:
        with suppress(StorageError):  # The note is only a fallback.
            write_atomically(_worktree_note(home, folder), os.fsencode(checkout))


def _remembered_checkout(home: Path, folder: Path) -> Path | None:
    with suppress(OSError):
        return Path(os.fsdecode(_worktree_note(home, folder).read_bytes()))
    return None


def _worktree_note(home: Path, folder: Path) -> Path:
    return home / "worktrees" / fingerprint(os.path.realpath(folder))


class Filing(NamedTuple):
    """Where a session belongs. It ran in `recorded`; `folder` is that, or the main checkout of a removed worktree."""

    recorded: Path
    folder: Path
    project: KnownProject
    remote: str | None


class FolderHistory:
    """Tells which project a folder belonged to when a session ran there. `cwd` is in the current project."""

    def __init__(self, cwd: Path, home: Path, exclusions: Sequence[Exclusion] = ()) -> None:
        self.cwd, self._home, self._exclusions, self._root = cwd, home, exclusions, find_repository(cwd)[0]
        self._saved = ProjectsFile(home).read()
        self.projects = dict(self._saved)  # This also has the moves that were noticed since.
        self._project_in = cache(lambda folder: identify(self.projects, folder))
        self.current = self._project_in(self._root)

    def filing(self, recorded: Path, began_at: Callable[[], float], origin: Callable[[], str | None]) -> Filing:
        """File a session. Its time and its remote's URL may take reading, so they are asked for only if they decide."""
        folder = recorded if exists(recorded) else self._checkout_of_worktree(recorded) or recorded
        self._project_in(folder)  # Another repository may have taken the folder, unnoticed so far.
        if owner := self._past_owner(Path(os.path.realpath(folder)), began_at):
            remote = scope_of(Path(owner.folder), None).remote if owner.is_in_place() else None
            return Filing(recorded, folder, owner, remote)
        # The remote counts only for a folder that is gone, because two clones of it are separate projects.
        if not exists(folder) and self._checkouts_by_origin and (url := origin()):
            folder = self._checkouts_by_origin.get(remote_address(url), folder)
        return Filing(recorded, folder, self._project_in(folder), scope_of(folder, None).remote)

    def remember(self, filing: Filing) -> None:
        """Note where the session's project and its worktree are, since they may be moved or removed."""
        if exists(filing.recorded):
            remember_worktree(self._home, filing.recorded, find_repository(filing.recorded)[0])
        if self._saved.get(filing.project.key) != filing.project:
            self._saved[filing.project.key] = filing.project
            with ProjectsFile(self._home).editing() as projects:
                _save_project(projects, filing.folder)

    def _past_owner(self, folder: Path, began_at: Callable[[], float]) -> KnownProject | None:
        """The project that had the folder then. None if the folder itself still tells that, or nothing does."""
        for candidate in (folder, *folder.parents):
            is_subfolder = candidate != folder  # Only a repository's subfolders are part of it.
            stays = [each for each in _stays_in(self.projects, candidate) if each[0].is_repository or not is_subfolder]
            at = began_at() if stays else 0
            if owner := next((project for former, project in stays if at < former.until), None):
                return owner
            if os.path.lexists(candidate / ".git"):
                return None
            if exists(candidate):
                continue
            last = next((each for each in self.projects.values() if each.folder == str(candidate)), None)
            if last and (last.identity or (last.since and not is_subfolder)):
                return last
            if stays:
                return stays[-1][1]
        return None

    def _checkout_of_worktree(self, removed: Path) -> Path | None:
        real = Path(os.path.realpath(removed))
        listed = (checkout for worktree, checkout in self._listed_worktrees.items() if real.is_relative_to(worktree))
        return next(listed, None) or _remembered_checkout(self._home, removed)

    @cached_property
    def _listed_worktrees(self) -> dict[Path, Path]:
        """The checkout of each worktree that git lists. One that was deleted by hand is listed until it is pruned."""
        checkouts = {}
        for checkout, git_dir in self._git_dirs.items():
            for link in git_dir.glob("worktrees/*/gitdir"):
                with suppress(OSError, ValueError):
                    checkouts[(link.parent / os.fsdecode(link.read_bytes()).strip()).resolve().parent] = checkout
        return checkouts

    @cached_property
    def _checkouts_by_origin(self) -> dict[str, Path]:
        return {origin: checkout for checkout, git_dir in self._git_dirs.items() if (origin := origin_address(git_dir))}

    @cached_property
    def _git_dirs(self) -> dict[Path, Path]:
        """By checkout: the excluded repositories, whose worktrees must be known anywhere, and last the current one."""
        named = [folder for exclusion in self._exclusions for folder in exclusion.folders()]
        inside = [git_dir.parent for folder in named for git_dir in folder.glob("*/.git")]
        known = [Path(each.folder) for each in self._saved.values() if each.folder]
        excluded = [*named, *inside, *(folder for folder in known if exclusion_of(folder, self._exclusions))]
        repositories = map(find_repository, [*(each for each in excluded if exists(each / ".git")), self._root])
        return {checkout: git_dir for checkout, git_dir in repositories if git_dir}


def with_folder(stored: Project, known: Projects, exclusions: Sequence[Exclusion]) -> Project:
    """Add to a backend's project where it is or last was, and whether it is gone, excluded or named."""
    project = known.get(stored.key, KnownProject(stored.key, stored.name))
    present = project.present_folder()
    return replace(
        stored,
        folder=present or next(iter(project.paths), None),
        is_gone=bool(project.paths) and not present,
        is_excluded=bool(exclusion_of_project(project, exclusions)),
        is_named=Scope(stored.name, stored.key).is_named,
    )


def matching(projects: Sequence[Project], text: str) -> list[Project]:
    """The projects that `text` names: by key, name, folder, the folder's name, or the start of a key."""
    folder = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111 - Path's own raises for an unknown user
    is_path = os.sep in text or text.startswith((".", "~"))
    return (
        [each for each in projects if each.key == text]
        or [each for each in projects if each.name == text]
        or [each for each in projects if is_path and each.folder == folder]
        or [each for each in projects if is_path and each.key == path_key(folder)]
        or [each for each in projects if each.folder and each.folder.name == text]
        or [each for each in projects if each.key.startswith(text) and len(text) > each.key.rindex("-") + 1]
    )


def attach_folder(home: Path, folder: Path, project: Project) -> None:
    """Record that `project` has moved to `folder`, in place of the other project that is there."""
    with ProjectsFile(home).editing() as projects:
        here = _save_project(projects, folder)
        # The key of a project that was never noted was made from its path, and so matches its old transcripts.
        first_folder = FormerFolder(project.key, "", time.time(), is_repository=bool(here.identity))
        known = projects.get(project.key, KnownProject(project.key, project.name, former=(first_folder,)))
        projects[here.key] = KnownProject(here.key, here.name)  # Its key stays taken, as a server may still hold it.
        known = known._replace(former=known.former + here.former)
        projects[project.key] = known.moved_to(Path(here.folder), here.identity)


def forget_folder(home: Path, key: str) -> None:
    """Drop the paths of a forgotten project that is gone. Their hashes stay, so its transcripts stay forgotten."""
    with ProjectsFile(home).editing() as projects:
        project = projects.get(key)
        if project and not project.present_folder():
            former = tuple(each._replace(path="") for each in project.without_folder().former)
            projects[key] = KnownProject(key, project.name, former=former)
