"""A lock that holds between threads and between processes."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from afterword._system.files import private_file, storage_errors

_LONGEST_POLL_SECONDS = 0.05
_connections: set[sqlite3.Connection] = set()
_sqlite_call = threading.RLock()  # A fork waits for this, so that the child can safely close what it inherits.


@contextmanager
def file_lock(path: Path, *, wait: float) -> Iterator[bool]:
    """Yield whether the lock was acquired within `wait` seconds.

    SQLite's lock is used because it works the same on every system, and is released if its holder dies.
    """
    with storage_errors(path), _sqlite_call:
        connection = sqlite3.connect(private_file(path), timeout=0, isolation_level=None, check_same_thread=False)
        _connections.add(connection)
    try:
        give_up, pause = time.monotonic() + wait, 0.001
        while not (acquired := _try_to_lock(connection, path)) and time.monotonic() < give_up:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        yield acquired
    finally:
        with _sqlite_call:
            _connections.discard(connection)
            connection.close()


def _try_to_lock(connection: sqlite3.Connection, path: Path) -> bool:
    with storage_errors(path), _sqlite_call:
        try:
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY":
                raise
            return False
    return True


def pause_for_fork() -> None:
    _sqlite_call.acquire()


def resume_after_fork() -> None:
    _sqlite_call.release()


def drop_inherited_locks() -> None:
    """Otherwise SQLite would believe for ever that a child process holds the locks that its parent's threads held."""
    while _connections:
        _connections.pop().close()
