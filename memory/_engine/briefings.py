"""Briefings that were made ahead of a session, so that the hook at its start need not open a backend.

One is dropped by every write and forget, and is out of date once any file that the backend named has changed.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from afterword._scope import Scope, of_user
from afterword._system.files import file_version
from afterword._system.sqlite import Database

Versions = dict[str, list[int]]  # by path


class Briefed(NamedTuple):
    """A briefing, the ids that each of its lines was made from, and what to tell the user along with it."""

    text: str = ""
    sources: Mapping[str, Sequence[str]] = {}
    notice: str = ""


def versions_of(paths: Iterable[Path | str]) -> Versions:
    return {str(path): list(file_version(Path(path))) for path in paths}


class Briefings:
    """A `key` stands for the settings that a briefing was made under."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, key: str) -> Briefed | None:
        for text, files in self._db.rows("SELECT text, files FROM briefings WHERE key = ? AND files NOT NULL", key):
            if (versions := json.loads(files)) == versions_of(versions):
                return Briefed(*json.loads(text))
        return None

    def prepare(self, key: str, scope: Scope, files: Sequence[Path], make: Callable[[], Briefed]) -> None:
        """The row is added first, so that a write or a forget during `make` drops it, and nothing is saved."""
        claim, versions = os.urandom(8).hex(), json.dumps(versions_of(files))
        self._db.rows("REPLACE INTO briefings (key, scope, claim) VALUES (?, ?, ?)", key, scope.id, claim)
        self._db.rows("UPDATE briefings SET text = ?, files = ? WHERE claim = ?", json.dumps(make()), versions, claim)

    def drop(self, scope: Scope | None = None, *, in_all_projects: bool = False) -> None:
        """With no scope, everyone's."""
        if scope and not in_all_projects:
            self._db.rows("DELETE FROM briefings WHERE scope = ?", scope.id)
        else:
            self._db.rows(f"DELETE FROM briefings WHERE {of_user(scope) if scope else 'TRUE'}")
