"""Work on whole projects, users or the whole database: listing, deleting, exporting and redacting again."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from afterword._records import Record, record_to_json
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._types import Project
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note
from afterword.backends.local.store.sessions import SessionRow

# Each table's columns that hold outside text. Names and ids are left alone, since other rows refer to them.
_TEXT_COLUMNS = {
    "records": ("text",),
    "notes": ("quote",),
    "tool_calls": ("error", "pull_request"),
    "sessions": ("title", "branch", "reason"),
    "briefing_lines": ("text",),
}
_JSON_COLUMNS = {
    "records": ("metadata",),
    "tool_calls": ("commands", "paths", "commits"),
    "commits": ("branches",),
    "replies": ("reply",),
}


def project_sizes(store: Store) -> list[Project]:
    """Count what each of the user's projects holds. Global notes and hidden notes do not count."""
    theirs = of_user(store.project)
    rows = store.db.rows(
        "SELECT scope, count(*) FILTER (WHERE r.kind = 'turn'), count(*) FILTER (WHERE NOT hidden), max(epoch)"
        f" FROM records r LEFT JOIN notes ON record = seq WHERE {theirs} AND scope != ? GROUP BY scope",
        store.global_scope,
    )
    described = store.db.rows(f"SELECT scope, project FROM editions WHERE {theirs}")
    names = {scope: json.loads(description)["name"] for scope, description in described}
    projects = []
    for scope, messages, notes, latest in rows:
        key = scope.rpartition("/")[2]
        if not key.endswith("*"):  # another user's global notes
            name, last_used = names.get(scope, key.rpartition("-")[0]), datetime.fromtimestamp(latest, UTC)
            projects.append(Project(key=key, name=name, messages=messages, notes=notes, last_used=last_used))
    return projects


def other_projects(store: Store) -> list[Scope]:
    """Return this user's other projects that have a MEMORY.md."""
    rows = store.db.rows(f"SELECT project FROM editions WHERE {of_user(store.project)} AND scope != ?", store.scope)
    return [Scope(**json.loads(description)) for (description,) in rows]


def projects_of_user(store: Store) -> list[Scope]:
    """Return the user's projects that may have files. Only their keys and their user are known here."""
    theirs = of_user(store.project)
    query = f"SELECT scope FROM sessions WHERE {theirs} UNION SELECT scope FROM editions WHERE {theirs}"
    keys = {scope.partition("/")[2] for (scope,) in store.db.rows(query)} | {store.project.key}
    return [Scope(key, key, user=store.project.user) for key in sorted(keys)]


def delete_project(store: Store) -> None:
    """Delete the project's rows from every table that has a `scope`, so that one added later cannot be missed."""
    with store.db.transaction() as db:
        for table in store.db.tables_with_column("scope"):
            db.execute(f"DELETE FROM {table} WHERE scope = ?", (store.scope,))
        query = "DELETE FROM files WHERE user = ? AND json_extract(project, '$.key') = ?"
        db.execute(query, (store.project.user_key, store.project.key))


def delete_user(store: Store) -> None:
    """Delete the rows of all the user's projects, and their global notes."""
    with store.db.transaction() as db:
        for table in store.db.tables_with_column("scope"):
            db.execute(f"DELETE FROM {table} WHERE {of_user(store.project)} OR scope = ?", (store.global_scope,))
        db.execute("DELETE FROM files WHERE user = ?", (store.project.user_key,))


def export(store: Store) -> Iterator[Record]:
    """Yield the messages and notes as records, for an export or a carry.

    Every backend can keep those two kinds, so all else about a session travels in the `details` of its messages.
    A model's notes come last, so that whoever reads them already has the messages that they cite.
    """
    notes = {note.id: note for note in store.notes.all()}
    details = {id: each for row in store.sessions.latest() for id, each in _details_by_message(store, row).items()}
    for record in store.records.turns_and_notes():
        if not (note := notes.get(record.id)):
            yield replace(record, details={**record.details, **details.get(record.id, {})})
        elif note.is_saved and not note.hidden:
            yield note.to_record()
    yield from (note.to_record() for note in notes.values() if note.author == "model" and not note.hidden)


def _details_by_message(store: Store, row: SessionRow) -> dict[str, dict[str, Any]]:
    """The `details` to export with each message of a session, by message id.

    A tool call is attached to the message before it. Facts about the whole session are attached to its first message.
    """
    conversation = store.records.conversation(row.id)
    first = next((message for message in conversation if not message.call), None)
    if not first:
        return {}
    attached = defaultdict(list, {first.id: _session_records(row, first.at)})
    last = first.id
    for message in conversation:
        if not (call := message.call):
            last = message.id
        elif call.kind in ("command", "edit") or call.pull_request or call.status == "failed":
            attached[last].append(message.to_record())
    attached[first.id] += [note.to_record() for note in store.notes.of_session(row.id) if _must_be_attached(note)]

    details: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for id, records in attached.items():
        if records:
            details[id]["attached"] = list(map(record_to_json, records))
    for id, mapped_by in store.sessions.wholly_mapped(row.id).items():
        details[id]["mapped_by"] = mapped_by
    return details


def _session_records(row: SessionRow, at: datetime) -> list[Record]:
    records = []
    facts = {name: getattr(row, name) for name in ("title", "host", "branch")}
    facts |= {"scripted": bool(row.scripted), "hide_title": bool(row.hide_title)}
    if facts := {name: value for name, value in facts.items() if value}:
        records.append(Record(id="session", text="", at=at, kind="session", session=row.id, details=facts))
    if row.reset_at:
        reset_at = datetime.fromtimestamp(row.reset_at, UTC)
        records.append(Record(id="reset", text="", at=reset_at, kind="reset", session=row.id))
    return records


def _must_be_attached(note: Note) -> bool:
    """Whether the note records a removal or a replacement.

    Without it, the importing store would make the note again and treat it as current.
    """
    return note.hidden or (note.author == "extracted" and bool(note.superseded_by or note.merged_into))


def redact_again(database: Database, redacted: Callable[[Any], Any]) -> int:
    """Apply today's redaction rules to the rows of every project and user, and return how many values changed.

    The caller must then rebuild the search index, the digests and the files.
    """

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
            db.execute("DELETE FROM failures")
            db.execute("UPDATE editions SET made_from = ''")
    return changed


def all_projects(database: Database) -> list[Scope]:
    """Every project that has files, of any user."""
    return [Scope(**json.loads(description)) for (description,) in database.rows("SELECT project FROM editions")]
