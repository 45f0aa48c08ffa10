"""Files that are private, replaced atomically, and found and readable however they were saved."""

import codecs
import errno
import io
import json
import os
import sqlite3
import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from afterword._errors import StorageError


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 nearly always come from a Windows editor's "ANSI"."""
    assert isinstance(error, UnicodeDecodeError)
    return bytes(error.object[error.start : error.end]).decode("cp1252", "replace"), error.end


codecs.register_error("afterword-1252", _as_windows_1252)


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, as the byte order mark or the zero bytes at the start of a text show."""
    return json.detect_encoding(start[:4])


def decode(data: bytes) -> str:
    return data.decode(encoding_of(data), "afterword-1252")


def text_stream(binary: BinaryIO) -> io.TextIOWrapper:
    """Decode a stream. The encoding is told from its content, never from the locale."""
    buffered = io.BufferedReader(binary, 1 << 16)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, encoding_of(buffered.peek(4)), "afterword-1252")


def walk(root: Path, problems: dict[Path, str], *, ignored: Collection[str] = ()) -> Iterator[Path]:
    """The files in a folder and below it, but for hidden ones. Links are followed, and no folder is entered twice.

    `problems` gains each folder that cannot be listed and each link that leads nowhere, with the reason.
    """
    top = Path(os.path.realpath(root))
    entered = {os.fspath(each) for each in (top, *top.parents)}  # A link to a folder above this one is a loop too.

    def note(error: OSError) -> None:
        problems[Path(error.filename)] = why_unreadable(Path(error.filename), error)

    for parent, folders, names in os.walk(root, onerror=note, followlinks=True):
        # A folder's own name goes before that of a link to it.
        paths = sorted((Path(parent, name) for name in folders if name not in ignored), key=os.path.islink)
        folders.clear()
        for path in paths:
            if (real := os.path.realpath(path)) not in entered:
                entered.add(real)
                folders.append(path.name)
        folders.sort()
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "." and name not in ignored):
            try:
                if stat.S_ISREG(path.stat().st_mode):
                    yield path
            except OSError as error:
                note(error)


def why_unreadable(path: Path, error: OSError) -> str:
    if os.path.islink(path) and error.errno in (errno.ENOENT, errno.ELOOP):  # noqa: PTH114 - Path's own may raise
        return f"it is a link to {path.readlink()}, which leads nowhere. Mend the link, or mount its disk"
    return f"cannot be read: {error.strerror}"


def file_version(path: Path) -> tuple[int, ...]:
    """A value that changes whenever the file does. It is empty if there is no file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
    return ()


def private_folder(path: Path) -> Path:
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def is_writable(folder: Path) -> bool:
    """It is created if need be."""
    with suppress(OSError):
        return os.access(private_folder(folder), os.W_OK)
    return False


def private_file(path: Path) -> Path:
    if not path.exists():  # Closing any descriptor of a database would drop this process's locks on it.
        private_folder(path.parent)
        path.touch(mode=0o600)
    return path


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file, or the file that a link points to. A new file is private; an old one keeps its mode."""
    target = path.resolve()
    with storage_errors(target):
        # Not `tempfile`, which is slow to import, and most hooks write a file.
        scratch = private_folder(target.parent) / f".{target.name}.{os.urandom(6).hex()}"
        descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                scratch.chmod(target.stat().st_mode)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def file_lock(path: Path, *, wait: float) -> Iterator[bool]:
    """Yield whether the lock was acquired within `wait` seconds."""
    from filelock import FileLock, Timeout  # It takes 20 ms to import, and most hooks lock nothing.

    with ExitStack() as held:
        with storage_errors(path):
            private_folder(path.parent)
            try:
                held.enter_context(FileLock(path, mode=0o600).acquire(timeout=max(wait, 0), poll_interval=0.005))
                is_acquired = True
            except Timeout:
                is_acquired = False
        yield is_acquired


_FIXES = {
    "SQLITE_BUSY": "Another program has it locked. Close that program, or try again.",
    "SQLITE_FULL": "Free some disk space and try again.",
    "SQLITE_IOERR": "Check that the disk works and has free space, then try again.",
    "SQLITE_CORRUPT": "It is damaged. Run `afterword doctor --repair`, which keeps a copy.",
    "SQLITE_NOTADB": "It is damaged. Run `afterword doctor --repair`, which keeps a copy.",
    "ENOSPC": "Free some disk space and try again.",
    "EFBIG": "Free some disk space and try again.",
}


class storage_errors:
    """Turn a fault of the disk or of SQLite into an error that says what to do."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            cause, name = error.strerror, errno.errorcode.get(error.errno or 0, "")
        elif isinstance(error, sqlite3.DatabaseError):
            cause, name = str(error), "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        else:
            return
        fix = _FIXES.get(name, "Check that you can write there, or set AFTERWORD_HOME to a folder where you can.")
        raise StorageError(f"Cannot use {self._path}: {cause}. {fix}") from error
