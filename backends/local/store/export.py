"""The store as records, for an export or a carry.

Only messages and notes are records of their own, since every backend can keep those. All else that a session needs
to be summarised the same way elsewhere travels in the `details` of its messages.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from afterword._records import Record, record_to_json
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note
from afterword.backends.local.store.sessions import SessionRow


def export(store: Store) -> Iterator[Record]:
    """A model's notes come last, so that whoever reads them already has the messages that they cite."""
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
