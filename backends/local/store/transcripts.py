"""Make a stored session agree with its transcript, whether it was read before, captured live, or both."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from afterword._backend.contract import Record
from afterword._backend.summaries import ParsedTranscript
from afterword._scope import Scope
from afterword._text.strings import fingerprint
from afterword.backends.local.store import Store
from afterword.backends.local.store.records import Message


def known_file(store: Store, path: Path, signature: str) -> tuple[Scope, list[str]] | None:
    query = "SELECT project, session, parent FROM files WHERE path = ? AND user = ? AND signature = ?"
    for project, *sessions in store.db.rows(query, fingerprint(path), store.project.user_key, signature):
        return Scope(**json.loads(project)), [session for session in sessions if session]
    return None


def save_transcript(store: Store, reading: ParsedTranscript) -> None:
    with store.db.transaction() as db:
        if reading.parent:
            _add_inherited(store, reading.parent, reading.inherited)
        _replace_conversation(store, reading)
        if reading.reset_at:
            store.sessions.reset(reading.session, reading.reset_at.timestamp() - 0.001)
        store.sessions.describe(reading.session, reading.facts)
        store.sessions.update(reading.session, has_file=True)
        db.execute(
            "REPLACE INTO files VALUES (:path, :user, :signature, :project, :session, :parent)",
            {
                "path": fingerprint(reading.path),
                "user": store.project.user_key,
                "signature": reading.signature,
                "project": json.dumps(asdict(store.project)),
                "session": reading.session,
                "parent": reading.parent,
            },
        )


def _add_inherited(store: Store, parent: str, records: Sequence[Record]) -> None:
    """Copied history is filed under the session that it came from, so it is there once however many forks exist."""
    row = store.sessions.get(parent)
    if row and row.has_file:
        return
    forgotten = store.records.forgotten()
    added = [
        record for record in records if record.id not in forgotten and store.records.insert(record, from_file=True)
    ]
    if added:
        store.sessions.touch(parent, added[-1].at)


def _replace_conversation(store: Store, reading: ParsedTranscript) -> None:
    forgotten, stored = store.records.forgotten(), store.records.conversation(reading.session)
    by_id = {message.id: message for message in stored}
    # A message's stored text wins, since a forgotten sentence may have been cut from it.
    wanted = [
        replace(record, text=by_id[record.id].text) if record.kind == "turn" and record.id in by_id else record
        for record in _without_copies(store, reading.records)
        if record.id not in forgotten
    ]
    in_file = {record.id for record in wanted}
    # A transcript can lag behind what was captured live, and that must not be lost.
    live_only = [message.to_record() for message in stored if message.id not in in_file and not message.from_file]
    merged = sorted(wanted + live_only, key=lambda record: record.at) if live_only else wanted
    same = _common_start(stored, merged)
    if same == len(stored) == len(merged):
        return
    if same < len(stored):
        store.delete([message.id for message in stored if message.from_file and message.id not in in_file])
        store.records.delete(message.id for message in stored[same:])  # These come back below, so their notes stay.
        store.sessions.invalidate(reading.session)
    for record in merged[same:]:
        was_live = record.id in by_id and not by_id[record.id].from_file
        store.records.insert(record, from_file=record.id in in_file and not was_live)
    store.sessions.touch(reading.session, max((record.at for record in merged), default=None))


def _common_start(stored: Sequence[Message], merged: Sequence[Record]) -> int:
    for count, (message, record) in enumerate(zip(stored, merged, strict=False)):
        if message.id != record.id or (message.call and message.call.to_json() != record.details):
            return count
    return min(len(stored), len(merged))


def _without_copies(store: Store, records: Sequence[Record]) -> Sequence[Record]:
    """A resumed file starts with copies of another session's messages, and of the tool calls among them."""
    start = 0
    for index, record in enumerate(records):
        if record.kind == "turn" and not (record.ref and store.records.is_copy(record)):
            return records[index if start else 0 :]
        if record.kind == "turn":
            start = index + 1
    return [] if start else records
