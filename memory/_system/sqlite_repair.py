"""Check a database, and salvage a damaged one into a new file."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from afterword._system.files import storage_errors
from afterword._system.sqlite import Database
from afterword.migrations.database import DERIVED_TABLES, Migration

_BAD_ROWS_IN_A_ROW = 20_000


def damage(path: Path) -> str | None:
    """What is wrong with the file, if it is damaged. Raises `StorageError` if it cannot be examined."""
    if not path.exists():
        return None
    with storage_errors(path), closing(sqlite3.connect(path)) as connection:
        try:
            verdict = str(connection.execute("PRAGMA quick_check(1)").fetchone()[0])
        except sqlite3.DatabaseError as error:
            if not error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise
            verdict = str(error)
    return None if verdict == "ok" else verdict.splitlines()[-1]


def salvage(path: Path, migrations: Sequence[Migration]) -> tuple[Path, int]:
    """Copy every readable row to a new database. Returns the damaged file's new name, and the count of rows."""
    kept = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    with storage_errors(path):
        for suffix in ("", "-wal", "-shm"):
            if (part := Path(f"{path}{suffix}")).exists():
                part.rename(f"{kept}{suffix}")
    saved = 0
    with closing(sqlite3.connect(f"{kept.as_uri()}?mode=ro", uri=True)) as old:
        version = 0
        with suppress(sqlite3.DatabaseError):
            old.execute("PRAGMA writable_schema = ON")  # makes SQLite read a file that is shorter than its header says
            version = old.execute("PRAGMA user_version").fetchone()[0]
        # The copy has the old file's format, so that its rows fit. It is migrated when it is next opened.
        same_format = migrations[:version] if version > 0 else migrations
        with closing(Database(path, same_format, lock_timeout=5)) as fresh, fresh.transaction() as db:
            for (table,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY rowid").fetchall():
                for row in () if table.startswith(("sqlite_", *DERIVED_TABLES)) else _readable_rows(old, table):
                    with suppress(sqlite3.IntegrityError):
                        saved += db.execute(
                            f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row
                        ).rowcount
    return kept, saved


def _readable_rows(connection: sqlite3.Connection, table: str) -> Iterator[Any]:
    """A scan stops at the first bad page, so then try row by row."""
    with suppress(sqlite3.DatabaseError):
        yield from connection.execute(f"SELECT * FROM {table}")
        return
    rowid = misses = 0
    while misses < _BAD_ROWS_IN_A_ROW:
        try:
            row = connection.execute(f"SELECT rowid, * FROM {table} WHERE rowid > ? LIMIT 1", (rowid,)).fetchall()
        except sqlite3.DatabaseError:
            rowid, misses = rowid + 1, misses + 1
            continue
        if not row:
            return
        rowid, misses = max(row[0][0], rowid + 1), 0
        yield row[0][1:]
