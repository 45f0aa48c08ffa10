"""How a repository is recognised in another place. Nothing is written to it, and git is never run."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from afterword._scope import origin_address
from afterword._text.strings import fingerprint

_NANOSECONDS = 1_000_000_000


class Marks(NamedTuple):
    """What a git dir keeps when it is moved. All but the last two are quick to read.

    An inode's number is used again after a deletion, so it proves nothing without the time when it was created.
    """

    inode: int
    stamp: int  # when `git init` or `git clone` wrote the file `description`, in nanoseconds
    origin: str  # a hash of the remote's address
    history: str  # a hash of the first line of the reflog, which names the first commit that was checked out
    created: int = 0
    checkout: str = ""  # the inode and creation time of the folder that holds the git dir

    @classmethod
    def quick(cls, git_dir: Path) -> "Marks":
        stamp, first_line, origin = 0, b"", origin_address(git_dir)
        with suppress(OSError):
            stamp = (git_dir / "description").stat().st_mtime_ns
        with suppress(OSError), (git_dir / "logs" / "HEAD").open("rb") as reflog:
            first_line = reflog.readline(1024)
        return cls(_inode(git_dir), stamp, _hash(origin), _hash(first_line))

    @classmethod
    def read(cls, checkout: Path, git_dir: Path) -> "Marks":
        return cls.quick(git_dir)._replace(created=created_at(git_dir), checkout=folder_identity(checkout))

    def looks_unchanged(self, git_dir: Path) -> bool:
        return Marks.quick(git_dir) == self._replace(created=0, checkout="")

    def is_same_git_dir(self, other: "Marks") -> bool:
        """It was renamed, or moved within one disk."""
        if not self.inode or self.inode != other.inode:
            return False
        if self.created and other.created:
            return self.created == other.created and self.stamp == other.stamp
        return bool(self.stamp) and self.stamp == other.stamp

    def is_exact_copy(self, other: "Marks") -> bool:
        """As made by a move to another disk. An archive gives many files one time, but in whole seconds."""
        is_precise = self.stamp % _NANOSECONDS != 0
        return is_precise and self.stamp == other.stamp and self.origin == other.origin

    def can_replace(self, other: "Marks") -> bool:
        """Whether it is the same project if it is in the same place: cloned again, restored, or initialised again."""
        pairs = [(self.origin, other.origin), (self.history, other.history), (self.checkout, other.checkout)]
        return any(ours and ours == theirs for ours, theirs in pairs)


def find_beside(folder: Path, marks: Marks) -> Path | None:
    """Where a repository is now, if it was only renamed."""
    with suppress(OSError):
        for sibling in folder.parent.iterdir():
            git_dir = sibling / ".git"
            is_candidate = _inode(git_dir) == marks.inode and not sibling.is_symlink()
            if is_candidate and marks.is_same_git_dir(Marks.read(sibling, git_dir)):
                return sibling
    return None


def folder_identity(folder: Path) -> str:
    """Empty if the file system cannot tell the folder from a later one."""
    created = created_at(folder)
    return f"{_inode(folder)}:{created}" if created else ""


def created_at(path: Path) -> int:
    """In nanoseconds since the epoch, or 0 if the file system does not say."""
    if sys.platform == "linux":
        return _created_at_on_linux(path)
    try:
        status = path.stat()
    except OSError:
        return 0
    seconds = getattr(status, "st_birthtime", status.st_ctime if os.name == "nt" else 0)
    return int(seconds * _NANOSECONDS)


def _created_at_on_linux(path: Path) -> int:
    """Only the system call `statx` gives this, and Python does not offer it."""
    import ctypes
    import struct

    current_folder, birth_time, birth_time_offset = -100, 0x800, 80  # AT_FDCWD, STATX_BTIME and stx_btime
    statx, result = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if not statx or statx(current_folder, bytes(path), 0, birth_time, result) != 0:
        return 0
    (fields_filled,) = struct.unpack_from("I", result, 0)
    seconds, nanoseconds = struct.unpack_from("qI", result, birth_time_offset)
    return int(seconds * _NANOSECONDS + nanoseconds) if fields_filled & birth_time else 0


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        return 0


def _hash(value: str | bytes | None) -> str:
    return fingerprint(value) if value else ""
