"""What every part of the store shares: the database, and the project whose rows it may touch."""

import sqlite3
from datetime import datetime

from afterword._records import Record
from afterword._scope import Scope
from afterword._system.sqlite import Database


class Tables:
    """Each row has a `scope`, which says whose it is: one project's, or all the projects' of one user."""

    def __init__(self, db: Database, project: Scope) -> None:
        self.db, self.project = db, project
        self.scope = project.id
        self.global_scope = f"{project.user_key}*"
        self.scopes = self.scope, self.global_scope

    def record_from(self, row: sqlite3.Row) -> Record:
        """The record in a row of the table `records`."""
        return Record(
            id=row["id"],
            text=row["text"],
            at=datetime.fromisoformat(row["at"]),
            kind=row["kind"],
            speaker=row["speaker"],
            session=row["session"],
            ref=row["ref"],
            everywhere=row["scope"] == self.global_scope,
        )
