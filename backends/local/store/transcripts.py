"""Merge a transcript into its stored session, which may have been read before, captured live, or both."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from afterword._backend.contract import ParsedTranscript
from afterword._records import Record
from afterword._scope import Scope
from afterword._text.sanitize import with_metadata
from afterword._text.secrets import MASK
from afterword._text.strings import fingerprint
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import NewPassages
from afterword.backends.local.store.records import CUT, Message


def find_transcript(store: Store, path: Path, signature: str) -> ParsedTranscript | None:
    query = "SELECT project, session, parent FROM files WHERE path = ? AND user = ? AND signature = ?"
    rows = store.db.rows(query, fingerprint(path), store.project.user_key, signature)
    if not rows:
        return None
    project, session, parent = rows[0]
    scope = Scope(**json.loads(project))
    return ParsedTranscript(path=path, signature=signature, scope=scope, session=session, parent=parent)


def save_transcript(store: Store, transcript: ParsedTranscript) -> None:
    with store.db.transaction() as db:
        settled = store.records.settled(record.id for record in transcript.inherited)
        store.add(record for record in transcript.inherited if record.id not in settled)
        _merge_conversation(store, transcript)
        if transcript.reset_at:
            # A millisecond earlier, since the first message after a reset may have the same time as the reset.
            store.sessions.reset(transcript.session, transcript.reset_at.timestamp() - 0.001)
        store.sessions.describe(transcript.session, transcript.facts)
        store.sessions.update(transcript.session, has_file=True)
        db.execute(
            "REPLACE INTO files VALUES (:path, :user, :signature, :project, :session, :parent)",
            {
                "path": fingerprint(transcript.path),
                "user": store.project.user_key,
                "signature": transcript.signature,
                "project": json.dumps(asdict(store.project)),
                "session": transcript.session,
                "parent": transcript.parent,
            },
        )


def _merge_conversation(store: Store, transcript: ParsedTranscript) -> None:
    """Only what the user undid is removed. A transcript can lag, or lose its start, and that must cost nothing."""
    forgotten, stored = store.records.forgotten(), store.records.conversation(transcript.session)
    by_id = {message.id: message for message in stored}
    wanted = {
        record.id: _merged(record, by_id[record.id]) if record.kind == "turn" and record.id in by_id else record
        for record in transcript.records
        if record.id not in forgotten  # A call that went with a note, of which the engine knows nothing.
    }
    others = [message for message in stored if message.id not in wanted]
    gone = {each.id for each in others if each.id in transcript.withdrawn or _is_superseded(each, transcript)}
    kept = [message.to_record() for message in others if message.id not in gone]
    merged = sorted([*wanted.values(), *kept], key=lambda record: record.at) if kept else list(wanted.values())
    unchanged = _common_prefix_length(stored, merged)
    if unchanged == len(stored) == len(merged):
        return
    if unchanged < len(stored):
        store.delete(list(gone), keep_corrections=True)
        relabelled = [id for id, record in wanted.items() if id in by_id and record.speaker != by_id[id].speaker]
        # These were taken for the user's words until now, so a rule that was made from one has no ground.
        store.delete(
            [note.id for note in store.notes.made_from(relabelled) if note.kind == "rule" and not note.is_saved]
        )
        # These messages are inserted again below, so the notes made from them are kept.
        store.records.delete(message.id for message in stored[unchanged:])
        store.sessions.invalidate(transcript.session)
    is_backfill = bool(transcript.signature)  # What is read for a hook counts as captured.
    batch = NewPassages(store.db)
    for record in merged[unchanged:]:
        from_file = by_id[record.id].from_file if record.id in by_id else is_backfill
        store.records.insert(record, from_file=from_file, batch=batch)
    batch.save()
    store.sessions.touch(transcript.session, max((record.at for record in merged), default=None))


def _is_superseded(stored: Message, transcript: ParsedTranscript) -> bool:
    """Whether an earlier backfill stored it, and the user has since cleared it, or it is a call now known better."""
    records, reset_at = transcript.records, transcript.reset_at
    is_bare_call = stored.call and stored.call.kind == "other"
    is_read_again = is_bare_call and records and records[0].at <= stored.at <= records[-1].at
    return stored.from_file and bool(is_read_again or (reset_at and stored.at <= reset_at))


def _merged(record: Record, stored: Message) -> Record:
    """A host may edit a message. But if something was cut or masked in the stored text, that must not come back.

    A hook and a transcript have different clues to a prompt's origin. It is the user's only if both say so.
    """
    has_lost_words = (CUT in stored.text or MASK in stored.text) and not record.text.startswith(stored.text)
    text = stored.text if has_lost_words else record.text
    speaker = stored.speaker if record.speaker == "user" else record.speaker
    return with_metadata(replace(record, text=text, speaker=speaker), stored.metadata)


def _common_prefix_length(stored: Sequence[Message], merged: Sequence[Record]) -> int:
    for count, (message, record) in enumerate(zip(stored, merged, strict=False)):
        has_changed = message.call.to_json() != record.details if message.call else message.text != record.text
        if (
            (message.id, message.speaker) != (record.id, record.speaker)
            or has_changed
            or (record.ref and not message.ref)
        ):
            return count
    return min(len(stored), len(merged))
