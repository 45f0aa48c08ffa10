"""Decide which project is in a folder. A project keeps its first key and name, wherever its repository is moved.

So a move changes nothing in any backend or in the queue. docs/projects.md states the rules.
"""

import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from afterword._projects.known import FormerFolder, KnownProject, ProjectsFile
from afterword._projects.marks import Marks, created_at, find_beside, folder_identity
from afterword._scope import Scope, find_repository, path_key

Projects = dict[str, KnownProject]  # by key


class Location(NamedTuple):
    """`is_saved` is false if projects.json does not say this yet, and `is_new` if it lacks the project altogether."""

    project: KnownProject
    is_saved: bool
    is_new: bool = False

    def applied_to(self, scope: Scope) -> Scope:
        return replace(scope, name=self.project.name, key=self.project.key)


def locate(home: Path, folder: Path, by_path: Scope) -> Location:
    """This writes nothing. `by_path` is the scope that the folder's path gives, which a new project takes."""
    file = ProjectsFile(home)
    checkout, git_dir = find_repository(folder)
    known = file.at(checkout)
    if known and _looks_unchanged(known, git_dir):
        return Location(known, is_saved=True)
    projects = file.read()
    keys = set(projects)
    project = settle(projects, checkout, git_dir, by_path)
    return Location(project, is_saved=not checkout.is_dir(), is_new=project.key not in keys)


def save_location(home: Path, folder: Path, by_path: Scope) -> None:
    checkout, git_dir = find_repository(folder)
    with ProjectsFile(home).editing() as projects:
        project = settle(projects, checkout, git_dir, by_path)
        if project.key not in projects:  # Its transcripts were read after its folder had gone.
            projects[project.key] = project._replace(folder=str(checkout))


def settle(projects: Projects, checkout: Path, git_dir: Path | None, by_path: Scope) -> KnownProject:
    """The project that is in `checkout`. `projects` is changed to say so."""
    occupant = next((each for each in projects.values() if each.folder == str(checkout)), None)
    if not checkout.is_dir():  # Work that was asked for there may be done after the folder has gone.
        return occupant or _last_to_leave(projects, checkout) or KnownProject(by_path.key, by_path.name)
    marks = Marks.read(checkout, git_dir) if git_dir else None
    project = _moved_here(projects, checkout, marks) if marks else None
    if occupant and occupant is not project:
        renamed_to = find_beside(checkout, occupant.marks) if occupant.marks else None
        if renamed_to and renamed_to != checkout:
            projects[occupant.key] = moved(occupant, renamed_to, occupant.marks)
        elif not project and _carries_on(occupant, checkout, marks):
            project = occupant
        else:
            projects[occupant.key] = without_folder(occupant)
    project = project or KnownProject(_free_key(projects, checkout, by_path), by_path.name)
    projects[project.key] = moved(project, checkout, marks)
    return projects[project.key]


def moved(project: KnownProject, checkout: Path, marks: Marks | None) -> KnownProject:
    if project.folder == str(checkout):
        return project._replace(marks=marks)
    return without_folder(project)._replace(folder=str(checkout), since=time.time(), marks=marks)


def without_folder(project: KnownProject) -> KnownProject:
    """It keeps its marks, since its repository may turn up elsewhere."""
    if not project.folder:
        return project
    folder = Path(project.folder)
    # A move is noticed late. If another folder has been made in its place, it had left by then.
    replaced_at = created_at(folder) / 1e9
    until = replaced_at if replaced_at > project.since else time.time()
    former = FormerFolder(path_key(folder), project.folder, until, is_repository=bool(project.marks))
    others = (each for each in project.former if each.path_key != former.path_key)  # It may go back and forth.
    return project._replace(folder="", former=(*others, former))


def is_in_place(project: KnownProject) -> bool:
    """Whether its folder is there, and has not been replaced by another project's."""
    folder = Path(project.folder)
    checkout, git_dir = find_repository(folder)
    if not (project.folder and exists(folder) and checkout == folder):
        return False
    return _carries_on(project, folder, Marks.read(folder, git_dir) if git_dir else None)


def exists(folder: Path) -> bool:
    try:
        return folder.is_dir()
    except OSError:  # It may not be looked at.
        return False


def _looks_unchanged(project: KnownProject, git_dir: Path | None) -> bool:
    if project.marks and git_dir:
        return project.marks.looks_unchanged(git_dir)
    return not (project.marks or git_dir)


def _moved_here(projects: Projects, checkout: Path, marks: Marks) -> KnownProject | None:
    """The project whose repository this is. A copy counts only if the original cannot be found."""
    repositories = [(project, project.marks) for project in projects.values() if project.marks]
    for project, known in repositories:
        if known.is_same_git_dir(marks):
            return project
    copied = [(project, known) for project, known in repositories if known.is_exact_copy(marks)]
    if any(project.folder == str(checkout) for project, _ in copied):
        return None
    missing = [project for project, known in copied if not _is_still_there(project, known)]
    return missing[0] if len(missing) == 1 else None


def _is_still_there(project: KnownProject, marks: Marks) -> bool:
    folder = project.paths[0]
    checkout, git_dir = find_repository(folder)
    if project.folder and git_dir and checkout == folder and marks.is_exact_copy(Marks.quick(git_dir)):
        return True
    return find_beside(folder, marks) is not None


def _carries_on(project: KnownProject, checkout: Path, marks: Marks | None) -> bool:
    """Whether what is in the project's folder now is still that project."""
    known = project.marks
    if not known:  # A plain folder is known by its path alone, also after `git init`.
        return True
    if not marks:  # Either `.git` was deleted, or this is another folder.
        return known.checkout == folder_identity(checkout)
    is_unchanged = known.inode == marks.inode and known.stamp == marks.stamp
    return is_unchanged or known.is_exact_copy(marks) or known.can_replace(marks)


def _last_to_leave(projects: Projects, folder: Path) -> KnownProject | None:
    departures = [
        (former.until, project.key)
        for project in projects.values()
        for former in project.former
        if former.path == str(folder)
    ]
    return projects[max(departures)[1]] if departures else None


def _free_key(projects: Projects, checkout: Path, by_path: Scope) -> str:
    """The path's own key, unless a project that was there earlier has it."""
    if by_path.key not in projects:
        return by_path.key
    keys = (path_key(checkout, number) for number in count(2))
    return next(key for key in keys if key not in projects)
