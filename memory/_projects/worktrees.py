"""Which repository a removed worktree belonged to. Agents make a worktree for one task, and remove it afterwards."""

import os
from contextlib import suppress
from pathlib import Path

from afterword._errors import StorageError
from afterword._system.files import decode, write_atomically
from afterword._text.strings import fingerprint


def remember(home: Path, folder: Path, checkout: Path) -> None:
    """Note the main checkout of a folder. One inside the checkout needs no note, since its path will still tell."""
    if Path(os.path.realpath(folder)).is_relative_to(checkout) or remembered(home, folder) == checkout:
        return
    with suppress(StorageError):  # The note is only a fallback.
        write_atomically(_note(home, folder), os.fsencode(checkout))


def remembered(home: Path, folder: Path) -> Path | None:
    try:
        return Path(os.fsdecode(_note(home, folder).read_bytes()))
    except OSError:
        return None


def listed(git_dir: Path) -> list[Path]:
    """Git goes on listing a worktree that was deleted by hand, until it is pruned."""
    found = []
    for link in git_dir.glob("worktrees/*/gitdir"):
        with suppress(OSError, ValueError):
            found.append((link.parent / decode(link.read_bytes()).strip()).resolve().parent)
    return found


def _note(home: Path, folder: Path) -> Path:
    return home / "worktrees" / fingerprint(os.path.realpath(folder))
