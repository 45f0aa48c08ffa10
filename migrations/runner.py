"""Apply a database's migrations. Its format is its `user_version`, which counts the migrations that it has had."""

import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from afterword._errors import StorageError

Migration = Callable[[sqlite3.Connection], None]


def run_script(connection: sqlite3.Connection, script: str) -> None:
    """Run a migration's statements one by one, because `executescript` would commit and release the lock."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            connection.execute(statement)
            statement = ""


def refuse_newer(connection: sqlite3.Connection, migrations: Sequence[Migration], path: Path) -> None:
    if (version := _version(connection)) > len(migrations):
        raise StorageError(
            f"{path} has format {version}, from a newer Afterword; this one reads up to {len(migrations)}. "
            "Upgrade Afterword. The file was not changed."
        )


def migrate(connection: sqlite3.Connection, migrations: Sequence[Migration]) -> None:
    if _version(connection) == len(migrations):
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")  # Another process may be migrating, so read the version again.
        for version in range(_version(connection), len(migrations)):
            migrations[version](connection)
            connection.execute(f"PRAGMA user_version = {version + 1}")


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
