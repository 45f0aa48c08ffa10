"""One digest a session: its notes in the database, and the file that shows them."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._contract import Record
from afterword._files import storage_errors, write_atomically
from afterword._settings.schema import LocalSettings
from afterword._text import fingerprint, shorten, slug
from afterword.backends.local.store import Store
from afterword.backends.local.summary.notes import EVERYWHERE, SAVED, Note, Said, by_topic, line_of, note_id

if TYPE_CHECKING:
    from afterword.backends.local.summary.engines import Engine

_HEADING_CHARS = 400  # the title, the credit and the six headings
_OPENING_BONUS = 100  # how a stored weight marks a session's opening problem statement


def note_from_row(row: sqlite3.Row) -> Note:
    """A stored note. One that a person or a model wrote has no speaker, and speaks with the user's authority."""
    at = datetime.fromisoformat(row["at"])
    source = Said(row["source"] or row["id"], row["session"] or "", row["turn"] or 0, row["speaker"] or "user", "", at)
    weight = row["weight"] or 1.0
    return Note(
        row["text"], row["topic"] or "", source, weight % _OPENING_BONUS, opens=weight > _OPENING_BONUS, id=row["id"]
    )


def saved_notes(store: Store, *, after: int = 0) -> list[Note]:
    return [
        replace(
            note_from_row(row), topic=EVERYWHERE if row["scope"] != store.scope else row["topic"] or SAVED, weight=3
        )
        for row in store.notes("note", after=after)
    ]


class Digests:
    def __init__(self, store: Store, folder: Path, settings: LocalSettings) -> None:
        self._store, self._folder, self._settings = store, folder, settings

    def path(self, session: str) -> Path:
        return self._folder / f"{slug(session)}-{fingerprint(session, length=8)}.md"

    def summarise(self, session: str, reset_at: float | None, engine: Engine) -> list[Note]:
        conversation, turn = [], 0
        for row in self._store.conversation(session):
            if row["epoch"] > (reset_at or float("-inf")):
                speaker = row["speaker"] or "user"
                turn += speaker not in ("assistant", "tool") or not turn
                conversation.append(
                    Said(row["id"], session, turn, speaker, row["text"], datetime.fromisoformat(row["at"]))
                )
        forgotten = self._store.forgotten()
        notes = [note for note in engine.map(conversation) if note_id(session, note.text) not in forgotten]
        return engine.reduce(
            notes, self._settings.digest_max_chars - _HEADING_CHARS, lambda note: len(line_of(note)) + 1
        )

    def save(self, session: str, notes: Sequence[Note]) -> None:
        """Replace the session's notes, leaving alone those that stay, since they may be embedded already."""
        store = self._store
        with store.db.transaction():
            # Something may have been forgotten while a slow model worked.
            forgotten, sources = store.forgotten(), {row["id"]: row["text"] for row in store.conversation(session)}
            wanted = {
                identity: note
                for note in notes
                if (identity := note_id(session, note.text)) not in forgotten
                and note.source.text in sources.get(note.source.id, "\0")
            }
            stored = self._rows(session)
            store.delete(
                [row for row in stored if row["id"] not in wanted or row["turn"] != wanted[row["id"]].source.turn]
            )
            for identity, note in wanted.items():
                speaker = None if note.by_model else note.source.speaker
                record = Record(id=identity, text=note.text, at=note.source.at, speaker=speaker, session=session)
                # An extracted note is found through its turn; only a model's adds words of its own to search.
                store.insert(
                    record,
                    searchable=note.by_model,
                    kind="digest",
                    topic=note.topic,
                    turn=note.source.turn,
                    source=note.source.id,
                    weight=note.weight + _OPENING_BONUS * note.opens,
                )
            self.write(session)

    def write(self, session: str) -> None:
        notes = [note_from_row(row) for row in self._rows(session)]
        if not notes:
            with storage_errors(self.path(session)):
                self.path(session).unlink(missing_ok=True)
            return
        credit = self._store.db.value(
            "SELECT written_by FROM sessions WHERE scope = ? AND id = ?", self._store.scope, session
        )
        title = f"# Session {shorten(session, 80)}\n\nEngine: {shorten(credit or 'extractive', 200)}\n"
        write_atomically(self.path(session), title + by_topic(notes))

    def restore_missing(self) -> None:
        query = "SELECT DISTINCT session FROM records INDEXED BY records_kind WHERE scope = ? AND kind = 'digest'"
        for (session,) in self._store.db.rows(query, self._store.scope):
            if not self.path(session).exists():
                with self._store.db.transaction():
                    self.write(session)

    def recent_notes(self) -> list[sqlite3.Row]:
        """The current notes of the sessions that feed MEMORY.md, oldest first."""
        return self._store.db.rows(
            "SELECT * FROM records INDEXED BY records_kind WHERE scope = ?1 AND kind = 'digest'"
            " AND NOT outdated AND session IN"
            " (SELECT id FROM sessions WHERE scope = ?1 ORDER BY last_at DESC LIMIT ?2) ORDER BY epoch, turn, seq",
            *(self._store.scope, self._settings.max_raw_memories_for_global),
        )

    def _rows(self, session: str) -> list[sqlite3.Row]:
        query = "SELECT * FROM records INDEXED BY records_session WHERE scope = ? AND session = ? AND kind = 'digest'"
        return self._store.db.rows(f"{query} ORDER BY turn, epoch, seq", self._store.scope, session)
