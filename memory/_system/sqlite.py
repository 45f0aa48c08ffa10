"""One SQLite file, shared safely by threads and processes."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from afterword._errors import StorageError
from afterword._system.files import private_file, storage_errors
from afterword.migrations.runner import Migration, migrate, refuse_newer


class Database:
    """It connects on first use, so creating one makes no file."""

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
        """A transaction. One that is opened inside another becomes part of the outer one."""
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
        """Other faults show on first use, but a swap to a store from a newer release must fail at once."""
        if self.path.exists():
            with suppress(sqlite3.Error), closing(sqlite3.connect(self.path, timeout=0.1)) as connection:
                refuse_newer(connection, self.migrations, self.path)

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
            refuse_newer(connection, self.migrations, self.path)
            self._use_write_ahead_log(connection)
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON")
            migrate(connection, self.migrations)
        except (sqlite3.Error, StorageError):
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        self._connection = connection
        return connection

    def _use_write_ahead_log(self, connection: sqlite3.Connection) -> None:
        # SQLite's own timeout does not apply to this lock, and two processes may create the file at the same time.
        give_up = time.monotonic() + self._lock_timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)
