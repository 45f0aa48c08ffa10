"""Make a stored session agree with its transcript, whether it was read before, captured live, or both."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import dropwhile
from pathlib import Path

from afterword._contract import Record
from afterword._scope import Scope
from afterword._summarising import Reading
from afterword._text import fingerprint
from afterword.backends.local.store import Store, to_record


def known_file(store: Store, path: Path, signature: str) -> tuple[Scope, list[str]] | None:
    query = "SELECT project, session, parent FROM files WHERE path = ? AND user = ? AND signature = ?"
    for project, *sessions in store.db.rows(query, fingerprint(path), store.project.user_key, signature):
        return Scope(**json.loads(project)), [session for session in sessions if session]
    return None


def absorb(store: Store, reading: Reading) -> None:
    with store.db.transaction() as db:
        if reading.parent and not _has_own_file(store, reading.parent):
            # Copied history is filed under the session that it came from, so it is there once however many forks exist.
            known = {row["id"] for row in store.conversation(reading.parent)} | store.forgotten()
            _append(store, reading.parent, [record for record in reading.inherited if record.id not in known])
        _replace_conversation(store, reading)
        if reading.reset_at:
            store.touch_session(reading.session, reset_at=reading.reset_at.timestamp() - 0.001)
        db.execute(
            "INSERT INTO sessions (scope, id, has_file) VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET has_file = 1",
            (store.scope, reading.session),
        )
        db.execute(
            "REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)",
            (
                *(fingerprint(reading.path), store.project.user_key, reading.signature),
                *(json.dumps(asdict(store.project)), reading.session, reading.parent),
            ),
        )


def _replace_conversation(store: Store, reading: Reading) -> None:
    forgotten, stored = store.forgotten(), store.conversation(reading.session)
    by_id = {row["id"]: row for row in stored}
    # The stored text wins, since a forgotten sentence may have been cut from it.
    wanted = [
        replace(record, text=by_id[record.id]["text"]) if record.id in by_id else record
        for record in dropwhile(lambda record: _is_replay(store, record), reading.records)
        if record.id not in forgotten
    ]
    in_file = {record.id for record in wanted}
    # A transcript can lag behind what was captured live, and that must not be lost.
    live_only = [to_record(row) for row in stored if row["id"] not in in_file and not row["from_file"]]
    merged = sorted(wanted + live_only, key=lambda record: record.at) if live_only else wanted
    same = _common_start(stored, merged)
    if same == len(stored) == len(merged):
        return
    store.delete(stored[same:])
    for record in merged[same:]:
        was_live = record.id in by_id and not by_id[record.id]["from_file"]
        store.insert(record, from_file=record.id in in_file and not was_live)
    store.touch_session(reading.session, max((record.at for record in merged), default=None))


def _common_start(stored: Sequence[sqlite3.Row], merged: Sequence[Record]) -> int:
    pairs = enumerate(zip(stored, merged, strict=False))
    return next((count for count, (row, record) in pairs if row["id"] != record.id), min(len(stored), len(merged)))


def _append(store: Store, session: str, records: Sequence[Record]) -> None:
    for record in records:
        store.insert(record, from_file=True)
    if records:
        store.touch_session(session, records[-1].at)


def _has_own_file(store: Store, session: str) -> bool:
    return bool(store.db.value("SELECT has_file FROM sessions WHERE scope = ? AND id = ?", store.scope, session))


def _is_replay(store: Store, record: Record) -> bool:
    """A resumed file starts with copies of earlier records, which keep their ids and times."""
    if record.ref:
        query = "SELECT 1 FROM records WHERE scope = ? AND ref = ? AND epoch = ? AND text = ? AND session != ?"
        return bool(store.db.value(query, store.scope, record.ref, record.at.timestamp(), record.text, record.session))
    return record.kind == "tool"
