"""What every part of the store shares: the database, and the project whose rows it may touch."""

import json
import sqlite3
from datetime import datetime

from afterword._backend.tool_call import Command, ToolCall
from afterword._records import Record
from afterword._scope import Scope
from afterword._system.sqlite import Database
from afterword._text.sanitize import with_metadata
from afterword._types import Metadata

# Whether the record `r` has all the metadata in the JSON object `:where`.
HAS_METADATA = (
    "NOT EXISTS (SELECT key, type, atom FROM json_each(:where)"
    " EXCEPT SELECT key, type, atom FROM json_each(r.metadata))"
)
# What `call_in` needs from the table `tool_calls`, as `c`.
CALL_COLUMNS = "c.kind AS call_kind, status, error, pull_request, commands, paths, commits"


class Tables:
    """The base of each group of tables. A row's `scope` says whose it is: one project's, or all of one user's."""

    def __init__(self, db: Database, project: Scope) -> None:
        self.db, self.project = db, project
        self.scope = project.id
        self.global_scope = f"{project.user_key}*"
        self.scopes = self.scope, self.global_scope

    def record_from(self, row: sqlite3.Row) -> Record:
        """The record in a row of the table `records`."""
        record = Record(
            id=row["id"],
            text=row["text"],
            at=datetime.fromisoformat(row["at"]),
            kind=row["kind"],
            speaker=row["speaker"],
            session=row["session"],
            ref=row["ref"],
            everywhere=row["scope"] == self.global_scope,
        )
        return with_metadata(record, metadata_in(row))

    def named_rows(self, query: str, **parameters: object) -> list[sqlite3.Row]:
        """Run a statement with named parameters. `:own` and `:global` are the two scopes."""
        return self.db.rows(query, **{"own": self.scope, "global": self.global_scope}, **parameters)


def metadata_in(row: sqlite3.Row) -> Metadata:
    return dict(json.loads(row["metadata"])) if row["metadata"] else {}


def call_in(row: sqlite3.Row) -> ToolCall | None:
    if row["kind"] not in ("tool", "commit"):
        return None
    commands, paths, commits = json.loads(f"[{row['commands'] or []}, {row['paths'] or []}, {row['commits'] or []}]")
    return ToolCall(
        kind=row["call_kind"] or "other",
        status=row["status"] or "unknown",
        error=row["error"] or "",
        commands=tuple(Command(**command) for command in commands),
        paths=tuple(paths),
        commits=tuple(commits),
        pull_request=row["pull_request"] or "",
    )
