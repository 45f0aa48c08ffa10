"""Apply today's redaction rules to everything in the database, for every project and user."""

import json
from collections.abc import Callable
from typing import Any

from afterword._scope import Scope
from afterword._system.sqlite import Database

# Each table's columns that hold outside text. Names and ids are left alone, since other rows refer to them.
_TEXT_COLUMNS = {
    "records": ("text",),
    "notes": ("quote",),
    "tool_calls": ("error", "pull_request"),
    "sessions": ("title", "branch", "reason"),
    "briefing_lines": ("text",),
}
_JSON_COLUMNS = {"records": ("metadata",), "tool_calls": ("commands", "paths", "commits"), "replies": ("reply",)}


def redact_again(database: Database, redacted: Callable[[Any], Any]) -> int:
    """Returns how many values changed. The caller must then rebuild the search index, the digests and the files."""

    def redacted_json(text: str) -> str:
        value = json.loads(text)
        cleaned = redacted(value)
        return text if cleaned == value else json.dumps(cleaned)

    changed = 0
    with database.transaction() as db:
        for tables, change in ((_TEXT_COLUMNS, redacted), (_JSON_COLUMNS, redacted_json)):
            for table, columns in tables.items():
                for column in columns:
                    rows = db.execute(f"SELECT rowid, {column} FROM {table} WHERE {column} != ''")
                    updates = [(new, rowid) for rowid, old in rows if (new := change(old)) != old]
                    db.executemany(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", updates)
                    changed += len(updates)
        if changed:
            db.execute("UPDATE sessions SET evidence = NULL, profile = NULL")
            db.execute("UPDATE editions SET made_from = ''")
    return changed


def all_projects(database: Database) -> list[Scope]:
    """Every project that has files, of any user."""
    return [Scope(**json.loads(description)) for (description,) in database.rows("SELECT project FROM editions")]
