"""Which project was in a folder at an earlier time, for transcripts that were recorded before a move."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from afterword._projects.known import FormerFolder, KnownProject
from afterword._projects.locate import exists
from afterword._scope import path_key


class PastFolders:
    def __init__(self, projects: Iterable[KnownProject]) -> None:
        self._now_in: dict[str, KnownProject] = {}
        self._once_in: defaultdict[str, list[tuple[FormerFolder, KnownProject]]] = defaultdict(list)
        for project in projects:
            self._now_in[project.folder] = project
            for former in project.former:
                self._once_in[former.path_key].append((former, project))

    def owner(self, folder: Path, when: Callable[[], float]) -> KnownProject | None:
        """None if the folder is there and tells that itself, or if no project is known to have had it.

        `when` may have to read a transcript, so it is called only for a folder that a project has left.
        """
        folder = Path(os.path.realpath(folder))
        for candidate in (folder, *folder.parents):
            is_subfolder = candidate != folder  # Only a repository's subfolders are part of it.
            stays = [each for each in self._stays_in(candidate) if each[0].is_repository or not is_subfolder]
            if stays:
                at = when()
                if owner := next((project for former, project in stays if at < former.until), None):
                    return owner
            if exists(candidate):
                if os.path.lexists(candidate / ".git"):
                    return None
            elif (last := self._now_in.get(str(candidate))) and (last.marks or (last.since and not is_subfolder)):
                return last
            elif stays:
                return stays[-1][1]
        return None

    def _stays_in(self, folder: Path) -> list[tuple[FormerFolder, KnownProject]]:
        """The earliest first."""
        if not self._once_in:
            return []
        return sorted(self._once_in.get(path_key(folder), ()), key=lambda stay: stay[0].until)
