"""One SQLite file, shared safely by threads and processes."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from afterword._errors import StorageError
from afterword._system.files import private_file, storage_errors

Migration = Callable[[sqlite3.Connection], None]


class Database:
    """Connects on first use, so that merely holding one creates nothing on disk."""

    def __init__(self, path: Path, migrations: Sequence[Migration], *, lock_timeout: float) -> None:
        self.path = path
        self.migrations = migrations
        self._lock_timeout = lock_timeout
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock, storage_errors(self.path):
            return self._connect().execute(sql, parameters).fetchall()

    def value(self, sql: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        """All or nothing, on one snapshot. A nested use joins the outer one."""
        with self._lock, storage_errors(self.path):
            connection = self._connect()
            if connection.in_transaction:
                yield connection
                return
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield connection
                connection.commit()
            finally:
                connection.rollback()

    def refuse_if_newer(self) -> None:
        """Other faults can wait for first use, but a swap to a store of a later release must fail at once."""
        if self.path.exists():
            with suppress(sqlite3.Error), closing(sqlite3.connect(self.path, timeout=0.1)) as connection:
                _refuse_newer(connection, self.migrations, self.path)

    def scrub(self) -> None:
        """Empty the write-ahead log, which still holds the bytes of deleted rows."""
        self.rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection:
            return self._connection
        connection = sqlite3.connect(
            private_file(self.path), timeout=self._lock_timeout, isolation_level=None, check_same_thread=False
        )
        try:
            _refuse_newer(connection, self.migrations, self.path)
            self._use_write_ahead_log(connection)
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON")
            _migrate(connection, self.migrations)
        except (sqlite3.Error, StorageError):
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        self._connection = connection
        return connection

    def _use_write_ahead_log(self, connection: sqlite3.Connection) -> None:
        # SQLite does not wait for this lock by itself, and two first launches can meet here.
        give_up = time.monotonic() + self._lock_timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)


def run_script(connection: sqlite3.Connection, script: str) -> None:
    """Run a migration's statements one by one, because `executescript` would commit and release the lock."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            connection.execute(statement)
            statement = ""


def _refuse_newer(connection: sqlite3.Connection, migrations: Sequence[Migration], path: Path) -> None:
    if (version := _version(connection)) > len(migrations):
        raise StorageError(
            f"{path} has format {version}, from a newer Afterword; this one reads up to {len(migrations)}. "
            "Upgrade Afterword. The file was not changed."
        )


def _migrate(connection: sqlite3.Connection, migrations: Sequence[Migration]) -> None:
    if _version(connection) == len(migrations):
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")  # Another process may be migrating, so read the version again.
        for version in range(_version(connection), len(migrations)):
            migrations[version](connection)
            connection.execute(f"PRAGMA user_version = {version + 1}")


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
