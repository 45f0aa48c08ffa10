"""One SQLite file, shared safely by threads and processes."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from afterword._errors import StorageError
from afterword._system import deadline, locks
from afterword._system.files import private_file, storage_errors
from afterword.migrations.runner import Migration, migrate, refuse_newer

_BUSY_SECONDS = 0.05  # SQLite itself waits only this long, so that other threads get a turn between tries.
_FREE_SHARE_TO_COMPACT = 0.25
_QUICK_TO_REWRITE_BYTES = 100_000_000


class Database:
    """It connects on first use, so creating one makes no file. If the file is deleted, it starts a new one."""

    def __init__(self, path: Path, migrations: Sequence[Migration], *, lock_timeout: float) -> None:
        self.path, self.migrations = path, migrations
        self._lock_timeout = lock_timeout
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._connections_made = 0
        self._holders: weakref.WeakSet[object] = weakref.WeakSet()
        _databases.add(self)

    @classmethod
    def shared(cls, path: Path, migrations: Sequence[Migration], *, lock_timeout: float) -> "Database":
        """The one object, and so the one connection, that this process uses for the file."""
        return _shared.get(path) or _shared.setdefault(path, cls(path, migrations, lock_timeout=lock_timeout))

    def hold(self, holder: object) -> None:
        """Keep the connection open until every holder has called `release`."""
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders:
            self.close()

    def rows(self, sql: str, /, *parameters: object, **named: object) -> list[Any]:
        with storage_errors(self.path):
            cursor = self._lock_and_execute(sql, named or parameters)
            try:
                return cursor.fetchall()
            finally:
                self._lock.release()

    def value(self, sql: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        """A transaction. One that is opened inside another becomes part of the outer one."""
        with storage_errors(self.path):
            with deadline.holding(self._lock):
                if self._connection and self._connection.in_transaction:
                    yield self._connection
                    return
            connection = self._lock_and_execute("BEGIN IMMEDIATE" if write else "BEGIN", ()).connection
            try:
                yield connection
                connection.commit()
            finally:
                try:
                    connection.rollback()
                finally:
                    self._lock.release()

    def tables_with_column(self, column: str) -> list[str]:
        query = "SELECT t.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' AND c.name = ?"
        return [name for (name,) in self.rows(query, column)]

    def connection_number(self) -> int:
        """When this changes the file may be a different one, so anything that was cached from it must be dropped."""
        self.rows("SELECT 1")
        return self._connections_made

    def refuse_if_newer(self) -> None:
        """Other faults show on first use, but a swap to a store from a newer release must fail at once."""
        is_open = self._connection and self._inode == _inode_of(self.path)
        if self.path.exists() and not is_open:
            with suppress(sqlite3.Error), closing(sqlite3.connect(self.path, timeout=0.1)) as connection:
                refuse_newer(connection, self.migrations, self.path)

    def scrub(self, *, is_thorough: bool = False) -> None:
        """Remove the bytes of deleted rows from the file and its write-ahead log.

        SQLite overwrites a deleted row, but not a copy that it left behind when it moved the row between pages. Only
        writing the file anew removes those, and that keeps all others waiting, so a large file is usually spared.
        If it `is_thorough`, no file is spared, and a step that fails raises.
        """
        pages, free_pages = self.value("PRAGMA page_count"), self.value("PRAGMA freelist_count")
        is_small = pages * self.value("PRAGMA page_size") <= _QUICK_TO_REWRITE_BYTES
        if is_thorough:
            self.rows("VACUUM")
        elif is_small or free_pages > _FREE_SHARE_TO_COMPACT * pages:
            with suppress(StorageError):  # It needs room for a copy, and a forget must work on a full disk too.
                self.rows("VACUUM")
        give_up = time.monotonic() + deadline.time_left(self._lock_timeout)
        while self.value("PRAGMA wal_checkpoint(TRUNCATE)"):  # Another process is in the middle of a read.
            if time.monotonic() < give_up:
                time.sleep(_BUSY_SECONDS)
            elif is_thorough:
                raise StorageError(f"Another program is reading {self.path}, so its log was not emptied. Try again.")
            else:
                return

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _lock_and_execute(self, sql: str, parameters: Sequence[object] | Mapping[str, object]) -> sqlite3.Cursor:
        """Wait for other processes' locks, and return with this object's lock held."""
        give_up = time.monotonic() + deadline.time_left(self._lock_timeout)
        while True:
            deadline.acquire(self._lock)
            try:
                return self._connect().execute(sql, parameters)
            except BaseException as error:
                is_in_transaction = self._connection and self._connection.in_transaction
                self._lock.release()
                is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
                if not is_busy or is_in_transaction or time.monotonic() > give_up:
                    raise
            time.sleep(0.002)

    def _connect(self) -> sqlite3.Connection:
        if self._connection and (self._connection.in_transaction or self._inode == _inode_of(self.path)):
            return self._connection
        self.close()
        connection = sqlite3.connect(
            private_file(self.path), timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._inode = _inode_of(self.path)
        try:
            refuse_newer(connection, self.migrations, self.path)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON")
            migrate(connection, self.migrations)
        except (sqlite3.Error, StorageError):
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        self._connection = connection
        self._connections_made += 1
        return connection


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


# A child process must not inherit a connection: SQLite would take the parent's file locks for its own, and the child's
# writes could be lost. So every connection is closed before a fork, and each process opens its own afterwards.
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_shared: "weakref.WeakValueDictionary[Path, Database]" = weakref.WeakValueDictionary()
_locked_for_fork: list[Database] = []
_fork_lock = threading.Lock()


def _close_before_fork() -> None:
    _fork_lock.acquire()
    for database in list(_databases):
        database._lock.acquire()
        _locked_for_fork.append(database)
        database.close()
    locks.pause_for_fork()  # This comes last, because a thread that holds a database's lock may be waiting for it.


def _release_in_child() -> None:
    locks.drop_inherited_locks()
    _release_after_fork()


def _release_after_fork() -> None:
    locks.resume_after_fork()
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork, after_in_parent=_release_after_fork, after_in_child=_release_in_child
    )
