"""Make a stored session agree with its transcript, whether it was read before, captured live, or both."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from afterword._backend.arguments import ParsedTranscript
from afterword._records import Record
from afterword._scope import Scope
from afterword._text.sanitize import with_metadata
from afterword._text.secrets import MASK, redact
from afterword._text.strings import fingerprint
from afterword.backends.local.store import Store
from afterword.backends.local.store.records import Message

_FEWEST_UNMASKED_CHARS = 12  # With fewer, a masked message could be taken for any other.
# The first release also masked harmless values near these.
_MASKED_BY_FORMAT_1 = re.compile(r"pass|pwd|secret|token|credential|key|auth|bearer|cookie|://\S{0,512}@", re.I)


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
        if transcript.parent:
            _add_inherited(store, transcript.parent, transcript.inherited)
        _replace_conversation(store, transcript)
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


def _add_inherited(store: Store, parent: str, records: Sequence[Record]) -> None:
    """Store the history that a fork copied under the parent session, so that several forks do not duplicate it."""
    row = store.sessions.get(parent)
    if row and row.has_file:
        return
    forgotten = store.records.forgotten()
    added = []
    for record in records:
        if record.id not in forgotten and store.records.insert(record, from_file=True):
            added.append(record)
    if added:
        store.sessions.touch(parent, added[-1].at)


def _replace_conversation(store: Store, transcript: ParsedTranscript) -> None:
    forgotten, stored = store.records.forgotten(), store.records.conversation(transcript.session)
    by_id = {message.id: message for message in stored}
    records = [each for each in transcript.records if not (each.ref and _copy_id(each) in forgotten)]
    records = _under_stored_ids(_without_copies(store, records), stored)
    if forgotten:
        lost = [each for each in _masked_by_format_1(store, transcript.session, records) if each.id not in by_id]
        lost_ids = {id for each in lost for id in (each.id, _copy_id(each))}
        store.records.mark_forgotten(lost_ids)
        forgotten |= lost_ids
    wanted = [
        _merged(record, by_id[record.id]) if record.kind == "turn" and record.id in by_id else record
        for record in records
        if record.id not in forgotten
    ]
    in_file = {record.id for record in wanted}
    # A transcript can lag behind what was captured live, and that must not be lost.
    live_only = [message.to_record() for message in stored if message.id not in in_file and not message.from_file]
    merged = sorted(wanted + live_only, key=lambda record: record.at) if live_only else wanted
    unchanged = _common_prefix_length(stored, merged)
    if unchanged == len(stored) == len(merged):
        return
    if unchanged < len(stored):
        gone = [message.id for message in stored if message.from_file and message.id not in in_file]
        store.delete(gone, keep_corrections=True)
        relabelled = [each.id for each in wanted if each.id in by_id and each.speaker != by_id[each.id].speaker]
        # These were taken for the user's words until now, so a rule that was made from one has no ground.
        store.delete(
            [note.id for note in store.notes.made_from(relabelled) if note.kind == "rule" and not note.is_saved]
        )
        # These messages are inserted again below, so the notes made from them are kept.
        store.records.delete(message.id for message in stored[unchanged:])
        store.sessions.invalidate(transcript.session)
    for record in merged[unchanged:]:
        was_live = record.id in by_id and not by_id[record.id].from_file
        store.records.insert(record, from_file=record.id in in_file and not was_live)
    store.sessions.touch(transcript.session, max((record.at for record in merged), default=None))


def _masked_by_format_1(store: Store, session: str, records: Sequence[Record]) -> list[Record]:
    """The messages that the first release read and may have masked. Those that are not stored were forgotten.

    It made their ids from its own redaction, so its list of forgotten ids does not match the ids that they have now.
    """
    row = store.sessions.get(session)
    read_until = row.read_by_format_1 if row else 0
    was_read = (each for each in records if each.kind == "turn" and each.at.timestamp() <= read_until)
    return [each for each in was_read if MASK in each.text or _MASKED_BY_FORMAT_1.search(each.text)]


def _copy_id(record: Record) -> str:
    """The same for a message and its copy in a resumed session."""
    return fingerprint(record.ref, record.at.timestamp()) if record.ref else record.id


def _under_stored_ids(records: Sequence[Record], stored: Sequence[Message]) -> list[Record]:
    """An id is made from the redacted text, so it changes when a new release redacts a message differently.

    Such a message keeps the id that it has, and so its notes, and is not stored a second time.
    """
    ids, stored_ids = {record.id for record in records}, {message.id for message in stored}
    new_ids: dict[str, str] = {}
    for message in stored:
        text = "" if message.id in ids or message.call else redact(message.text)
        if MASK not in text:
            continue
        for record in records:
            is_unmatched = record.kind == "turn" and record.id not in stored_ids and record.id not in new_ids
            if is_unmatched and _fits_around_masks(record.text, text):
                new_ids[record.id] = message.id
                break
    return [replace(record, id=new_ids[record.id]) if record.id in new_ids else record for record in records]


def _fits_around_masks(text: str, masked: str) -> bool:
    first, *middle, last = masked.split(MASK)
    has_words = len(masked.replace(MASK, "")) >= _FEWEST_UNMASKED_CHARS
    fits = text.startswith(first) and text.endswith(last) and all(part in text for part in middle)
    return text == masked or (has_words and fits)


def _merged(record: Record, stored: Message) -> Record:
    """The stored text is kept, since a forgotten sentence may have been cut from it.

    A hook and a transcript have different clues to a prompt's origin. It is the user's only if both say so.
    """
    speaker = stored.speaker if record.speaker == "user" else record.speaker
    return with_metadata(replace(record, text=stored.text, speaker=speaker), stored.metadata)


def _common_prefix_length(stored: Sequence[Message], merged: Sequence[Record]) -> int:
    for count, (message, record) in enumerate(zip(stored, merged, strict=False)):
        has_changed = message.speaker != record.speaker or (message.call and message.call.to_json() != record.details)
        if message.id != record.id or has_changed or (record.ref and not message.ref):
            return count
    return min(len(stored), len(merged))


def _without_copies(store: Store, records: Sequence[Record]) -> Sequence[Record]:
    """Drop the messages and tool calls that a resumed transcript copied from another session to its start."""
    has_copies = False
    for index, record in enumerate(records):
        if record.kind != "turn":
            continue
        if not (record.ref and store.records.is_copy(record)):
            return records[index:] if has_copies else records
        has_copies = True
    return [] if has_copies else records
