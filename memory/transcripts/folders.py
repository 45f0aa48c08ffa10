"""Tell which project a recorded session belongs to, even if the worktree that it ran in has been removed."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from afterword._errors import InputError
from afterword._scope import find_repository, origin_address, remote_address
from afterword._system.files import decode
from afterword.transcripts import cursor, read_header, worktrees
from afterword.transcripts.model import Transcript


class ProjectFinder:
    """`cwd` is in the current project, and `home` is the agent dir."""

    def __init__(self, cwd: Path, home: Path) -> None:
        self.cwd, self._home = cwd, home
        self._root, git_dir = find_repository(cwd)
        self._worktrees = worktrees.listed(git_dir) if git_dir else []
        self._origin = origin_address(git_dir) if git_dir else None

    def folder_of(self, transcript: Transcript, file: Path) -> Path:
        """A folder of the session's project. A session that records none belongs to the current project."""
        folder = self._recorded_folder(transcript, file)
        if _exists(folder):
            worktrees.remember(self._home, folder, find_repository(folder)[0])
            return folder
        return self._known_checkout(folder) or (self._root if self._has_our_origin(transcript) else folder)

    def is_current(self, folder: Path, file: Path | None = None) -> bool:
        """Whether a session that began in `folder` is the current project's. Its `file` is read only if need be."""
        if not _exists(folder):
            if checkout := self._known_checkout(folder):
                return checkout == self._root
            with suppress(InputError):
                if file and self._origin and self._has_our_origin(read_header(file)):
                    return True
        return find_repository(folder)[0] == self._root

    def _known_checkout(self, removed: Path) -> Path | None:
        if any(Path(os.path.realpath(removed)).is_relative_to(worktree) for worktree in self._worktrees):
            return self._root
        return worktrees.remembered(self._home, removed)

    def _has_our_origin(self, transcript: Transcript) -> bool:
        """This counts only for a folder that is gone, because two clones of one remote are separate projects."""
        return bool(transcript.remote and remote_address(transcript.remote) == self._origin)

    def _recorded_folder(self, transcript: Transcript, file: Path) -> Path:
        """A folder that cannot be found gets a made-up name, so that its sessions stay out of the current project."""
        if transcript.cwd and "\0" not in transcript.cwd:
            return Path(transcript.cwd)
        if transcript.cwd_hash:
            unknown = Path(os.sep, "gemini-" + re.sub(r"\W", "", transcript.cwd_hash)[:8])
            return gemini_folder(file, transcript.cwd_hash, self.cwd) or unknown
        if transcript.format == "cursor" and (project := cursor.project_folder(file)):
            is_current = f"-{cursor.encoded(self._root)}".endswith(f"-{project.name}")
            return self.cwd if is_current else Path(os.sep, f"cursor-{project.name}")
        return self.cwd


def _exists(folder: Path) -> bool:
    return os.path.isdir(folder)  # noqa: PTH112 - Path.is_dir raises if the folder may not be looked at


def gemini_folder(file: Path, cwd_hash: str, cwd: Path) -> Path | None:
    marker = file.parent.parent / ".project_root"
    if marker.is_file():
        return Path(decode(marker.read_bytes()).strip())
    candidates = (cwd, cwd.resolve(), find_repository(cwd)[0])
    return next((path for path in candidates if hashlib.sha256(os.fsencode(path)).hexdigest() == cwd_hash), None)
