"""One SQLite file, shared safely by threads and processes."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from afterword._errors import StorageError
from afterword._system import deadline
from afterword._system.files import private_file, storage_errors
from afterword._system.threads import ForkAware

_OLDEST_VERSION = (3, 35)  # for RETURNING, DROP COLUMN, and ON CONFLICT without a target
_BUSY_SECONDS = 0.05  # SQLite itself waits only this long, so that other threads get a turn between tries.
_CACHE_KILOBYTES = 32_000  # at most. With SQLite's 2,000, each search reads most of its pages from the file again.


class Schema(NamedTuple):
    """`steps` lead a database from one format to the next. `create`, if given, makes a new one in their place."""

    create: Callable[[sqlite3.Connection], None] | None
    steps: Sequence[Callable[[sqlite3.Connection], None]]


class Database(ForkAware):
    """It connects on first use, so creating one makes no file. If the file is deleted, it starts a new one."""

    def __init__(self, path: Path, schema: Schema, *, lock_timeout: float) -> None:
        self.path, self.schema = path, schema
        self._lock_timeout = lock_timeout
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._connections_made = 0
        self.is_in_memory = False
        self._holders: weakref.WeakSet[object] = weakref.WeakSet()
        super().__init__()

    @classmethod
    def shared(cls, path: Path, schema: Schema, *, lock_timeout: float) -> "Database":
        """The one object, and so the one connection, that this process uses for the file."""
        return _shared.get(path) or _shared.setdefault(path, cls(path, schema, lock_timeout=lock_timeout))

    def keep_in_memory(self) -> None:
        """From now on, work on a copy of the file, if there is one, and write nothing to disk."""
        with self._lock, storage_errors(self.path):
            if self.is_in_memory:
                return
            self.close()
            copy = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            if os.path.exists(self.path):  # noqa: PTH110 - Path's own raises if the folder cannot be searched
                # SQLite would want to create a log beside it. If there is none, nobody is writing.
                mode = "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
                with closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?{mode}", uri=True)) as file:
                    file.backup(copy)
            copy.execute("PRAGMA temp_store = MEMORY")
            self._prepare(copy)
            self.is_in_memory = True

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
    def transaction(self, *, write: bool = True, commit: bool = True) -> Iterator[sqlite3.Connection]:
        """A transaction. One that is opened inside another becomes part of the outer one."""
        with storage_errors(self.path):
            deadline.acquire(self._lock)
            try:
                if self._connection and self._connection.in_transaction:
                    yield self._connection
                    return
            finally:
                self._lock.release()
            connection = self._lock_and_execute("BEGIN IMMEDIATE" if write else "BEGIN", ()).connection
            try:
                yield connection
                if commit:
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

    def version(self) -> tuple[int, ...] | None:
        """A value that changes with every write, by any process. None in a transaction, which may be rolled back."""
        with storage_errors(self.path):
            cursor = self._lock_and_execute("PRAGMA data_version", ())
            try:
                connection, by_others = cursor.connection, cursor.fetchall()[0][0]
                return (
                    None if connection.in_transaction else (self._connections_made, by_others, connection.total_changes)
                )
            finally:
                self._lock.release()

    def refuse_if_newer(self) -> None:
        """Other faults show on first use, but a swap to a store that can never be opened must fail at once."""
        _require_recent_sqlite()
        is_open = self._connection and self._inode == _inode_of(self.path)
        if _inode_of(self.path) and not is_open:
            with suppress(sqlite3.Error), closing(sqlite3.connect(self.path, timeout=0.1)) as connection:
                self._refuse_newer(connection)

    def scrub(self, *, is_thorough: bool = False) -> None:
        """Remove the bytes of deleted rows from the file and its write-ahead log.

        SQLite overwrites a deleted row, but not a copy that it left behind when it moved the row between pages. Only
        writing the file anew removes those. If it `is_thorough`, a step that fails raises.
        """
        with suppress(*() if is_thorough else [StorageError]):  # It needs room, and a forget must work on a full disk.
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
            if self._connection and not self.is_in_memory:
                self._connection.close()
                self._connection = None

    def before_fork(self) -> None:
        """With an inherited connection, SQLite would take the parent's file locks for the child's, and lose writes."""
        self._lock.acquire()
        self.close()

    def after_fork(self, *, in_child: bool) -> None:
        self._lock.release()

    def _lock_and_execute(self, sql: str, parameters: Sequence[object] | Mapping[str, object]) -> sqlite3.Cursor:
        """Wait for other processes' locks, and return with this object's lock held."""
        give_up = time.monotonic() + self._lock_timeout
        while True:
            deadline.acquire(self._lock)
            try:
                return self._connect().execute(sql, parameters)
            except BaseException as error:
                is_in_transaction = self._connection and self._connection.in_transaction
                self._lock.release()
                is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
                if not is_busy or is_in_transaction or time.monotonic() > give_up or not deadline.time_left():
                    raise
            time.sleep(0.002)

    def _connect(self) -> sqlite3.Connection:
        if self._connection and (
            self.is_in_memory or self._connection.in_transaction or self._inode == _inode_of(self.path)
        ):
            return self._connection
        self.close()
        _require_recent_sqlite()
        connection = sqlite3.connect(
            private_file(self.path), timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._inode = _inode_of(self.path)
        return self._prepare(connection)

    def _prepare(self, connection: sqlite3.Connection) -> sqlite3.Connection:
        try:
            self._refuse_newer(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON")
            connection.execute(f"PRAGMA cache_size = -{_CACHE_KILOBYTES}")
            self._migrate(connection)
        except (sqlite3.Error, StorageError):
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        self._connection = connection
        self._connections_made += 1
        return connection

    def _refuse_newer(self, connection: sqlite3.Connection) -> None:
        if (found := format_of(connection)) > (latest := len(self.schema.steps)):
            raise StorageError(
                f"{self.path} has format {found}, from a newer Afterword; this one reads up to {latest}. "
                "Upgrade Afterword. The file was not changed."
            )

    def _migrate(self, connection: sqlite3.Connection) -> None:
        create, steps = self.schema
        if format_of(connection) == len(steps):
            return
        with connection:
            connection.execute("BEGIN IMMEDIATE")  # Another process may be migrating, so read the format again.
            found = format_of(connection)
            if create and not found:
                create(connection)
            else:
                for step in steps[found:]:
                    step(connection)
            connection.execute(f"PRAGMA user_version = {len(steps)}")


def run_script(connection: sqlite3.Connection, script: str) -> None:
    """Run the statements one by one, because `executescript` would commit, and so release the lock."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            connection.execute(statement)
            statement = ""


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_VERSION:
        raise StorageError(
            f"Afterword needs SQLite {'.'.join(map(str, _OLDEST_VERSION))} or later, and this Python has "
            f"{sqlite3.sqlite_version}. Install Afterword with a Python that brings its own, as uv's and conda's do."
        )


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


_shared: "weakref.WeakValueDictionary[Path, Database]" = weakref.WeakValueDictionary()
