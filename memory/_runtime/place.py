"""The folder that a memory was opened in: which project is there, and whether `memory.exclude` covers it."""

from collections.abc import Sequence
from pathlib import Path

from afterword._projects import worktrees
from afterword._projects.known import KnownProject, ProjectsFile
from afterword._projects.locate import exists, locate, save_location
from afterword._scope import Scope, find_repository
from afterword._settings.exclude import Exclusion, exclusion_of


class Place:
    """`given` is the scope that the caller named, or else the one that the folder's path gives."""

    def __init__(self, home: Path, folder: Path, given: Scope) -> None:
        self._home, self._folder, self._given = home, folder.absolute(), given
        self._location = None if given.is_named else locate(home, folder, given)
        self.scope = self._location.applied_to(given) if self._location else given

    def exclusion(self, exclusions: Sequence[Exclusion]) -> Exclusion | None:
        found = exclusion_of(self._folder, exclusions)
        if found or not (exclusions and self._location):
            return found
        project = self._location.project
        if not exists(self._folder):  # It has been moved since this memory was opened.
            project = ProjectsFile(self._home).read().get(project.key, project)
        return exclusion_of_project(project, exclusions)

    def save(self, *, is_excluded: bool) -> None:
        """Note where the project is, so that it is found after a move. An excluded one is followed, but not added."""
        location = self._location
        if is_excluded and exists(self._folder):  # If this is a worktree, its transcripts may outlast it.
            worktrees.remember(self._home, self._folder, find_repository(self._folder)[0])
        if location and not location.is_saved and not (is_excluded and location.is_new):
            save_location(self._home, self._folder, self._given)
            self._location = location._replace(is_saved=True)


def exclusion_of_project(project: KnownProject, exclusions: Sequence[Exclusion]) -> Exclusion | None:
    """By its latest folder. A repository that is excluded by its own path also stays so when it is moved."""
    if not project.paths:
        return None
    latest, *earlier = project.paths
    by_own_path = (each for each in exclusions for folder in earlier if each.is_exactly(folder))
    return exclusion_of(latest, exclusions) or next(by_own_path, None)
