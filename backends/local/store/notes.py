"""Notes: who wrote each, what it came from, and which later note repeats or replaces it."""

import json
import sqlite3
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from afterword._records import SUMMARISER, Record
from afterword._text.sentences import is_copy, same_text
from afterword._text.strings import fingerprint
from afterword._types import Metadata, local_time
from afterword.backends.local.store.passages import NewPassages
from afterword.backends.local.store.records import Records
from afterword.backends.local.store.tables import Tables, metadata_in

# A note is saved by the `user` or by an `agent` with the retain tool, or written by the summariser's `model`.
# An `extracted` note is a sentence of the user's, found without a model. Only these notes can be made again from the
# messages.
Author = Literal["user", "agent", "model", "extracted"]

_SELECT = (
    "SELECT r.*, author, n.kind AS note_kind, quote, by_user, superseded_by, merged_into, hidden, compared,"
    " edited_at, (SELECT json_group_array(message) FROM note_sources WHERE note = r.seq) AS sources"
    " FROM records r JOIN notes n ON n.record = r.seq WHERE r.kind = 'note' AND r.scope IN (:own, :global)"
)
_SEQ_OF_ID = "SELECT seq FROM records WHERE scope IN (:own, :global) AND id = :id"
_ALL_SEQS = "SELECT seq FROM records WHERE scope IN (:own, :global) AND kind = 'note'"
_WITH_ITS_REPEATS = f"record IN ({_SEQ_OF_ID}) OR (merged_into = :id AND record IN ({_ALL_SEQS}))"


@dataclass(frozen=True, kw_only=True)
class Note:
    """One lasting fact.

    `sources` are the ids of the messages that it came from, and `quote` is their words that support it.

    A note is `hidden` when its line was deleted from MEMORY.md. It is kept so that it is not made again, and so that
    the edit can be undone. `edited_at` is when it was hidden, or superseded by a correction of its line. A
    correction that was undone is both hidden and superseded, by the wording that came back.
    """

    id: str
    text: str
    at: datetime
    author: Author
    kind: str | None = None
    session: str | None = None
    speaker: str | None = None
    ref: str | None = None
    everywhere: bool = False
    quote: str | None = None
    by_user: bool = True
    sources: tuple[str, ...] = ()
    superseded_by: str | None = None
    merged_into: str | None = None
    hidden: bool = False
    compared: bool = False
    edited_at: float | None = None
    metadata: Metadata = field(default_factory=dict, hash=False)

    @property
    def is_saved(self) -> bool:
        return self.author in ("user", "agent")

    @property
    def is_current(self) -> bool:
        return not (self.hidden or self.superseded_by)

    @property
    def is_searchable(self) -> bool:
        """An extracted note is found through its message. So is a request, which as a note would pass for a rule."""
        return self.is_saved or not (self.author == "extracted" or self.kind == "request")

    @classmethod
    def from_record(cls, record: Record) -> "Note":
        details = record.details
        author: Author = details.get("author") or ("model" if record.speaker == SUMMARISER else "user")
        return cls(
            id=record.id,
            text=record.text,
            at=record.at,
            author=author,
            kind=details.get("kind"),
            session=record.session,
            speaker=record.speaker,
            ref=record.ref,
            everywhere=record.everywhere,
            quote=details.get("quote"),
            by_user=author != "model" or bool(details.get("by_user")),
            sources=tuple(details.get("sources", ())),
            superseded_by=details.get("superseded_by"),
            merged_into=details.get("merged_into"),
            hidden=bool(details.get("hidden")),
            metadata=record.metadata,
        )

    def to_record(self) -> Record:
        """The record's `details` hold only the fields that differ from those of a plain saved note."""
        details = {
            "author": self.author if self.author != "user" else None,
            "kind": self.kind,
            "quote": self.quote,
            "by_user": self.by_user and self.author == "model",
            "sources": list(self.sources),
            "superseded_by": self.superseded_by,
            "merged_into": self.merged_into,
            "hidden": self.hidden,
            "metadata": self.metadata,
        }
        return Record(
            id=self.id,
            text=self.text,
            at=self.at,
            speaker=self.speaker,
            session=self.session,
            ref=self.ref,
            everywhere=self.everywhere,
            details={name: value for name, value in details.items() if value},
        )


def derived_note_id(session: str, text: str) -> str:
    """Return the id of a note made from a session. It is part of the format: a forgotten note is known by it."""
    return fingerprint("digest", session, text)


class Notes(Tables):
    def insert(self, note: Note) -> bool:
        """Store a note, or return False if its id is taken.

        A note that was made from a session takes on any edit that the user has made to another copy of it.
        """
        with self.db.transaction() as db:
            if not (note.is_saved or note.hidden or note.superseded_by):
                note = self._with_earlier_edit(note)
            searchable = note.is_searchable and not note.hidden
            seq = Records(self.db, self.project).insert(note.to_record(), searchable=searchable)
            if seq:
                db.execute(
                    "INSERT INTO notes VALUES (:seq, :author, :kind, :quote, :by_user, :superseded_by, :merged_into,"
                    " :hidden, :compared, :edited_at)",
                    vars(note) | {"seq": seq},
                )
                db.executemany("INSERT OR IGNORE INTO note_sources VALUES (?, ?)", [(seq, id) for id in note.sources])
        return bool(seq)

    def save(self, note: Note) -> bool:
        """Insert a note.

        A note that is saved again takes the new time and becomes current, even if it was superseded.
        """
        with self.db.transaction():
            old = self.get(note.id)
            if old and old.is_saved and old.at < note.at and (old.hidden or not old.ref):
                Records(self.db, self.project).delete([old.id])
                note = replace(note, kind=note.kind or old.kind)
            elif old and note.hidden and old.is_current:
                self.set_edit(old, at=time.time(), hidden=True)
            elif old and note.superseded_by:
                self.supersede(old.id, by=note.superseded_by)
            return self.insert(note)

    def get(self, id: str) -> Note | None:
        return next(iter(self._select("AND r.id = :id", id=id)), None)

    def all(self) -> list[Note]:
        """Return every note, oldest first, superseded ones included."""
        return self._select("ORDER BY epoch, seq")

    def with_ids(self, ids: Iterable[str]) -> list[Note]:
        return self._select("AND r.id IN (SELECT value FROM json_each(:ids))", ids=json.dumps(list(ids)))

    def of_session(self, session: str) -> list[Note]:
        """The notes that were made from a session, without those that were merely saved during it."""
        # The plus sign stops SQLite from using the index on `session`, which would scan all the session's messages.
        chosen = "AND +session = :session AND author IN ('model', 'extracted')"
        return self._select(f"{chosen} ORDER BY epoch, seq", session=session)

    def recent(self, *, sessions: int, saved: int | None = None) -> list[Note]:
        """Return, oldest first, the newest saved notes and those made from the latest sessions since their reset."""
        made = self._select(
            "AND author IN ('model', 'extracted') AND NOT hidden"
            " AND coalesce(session, '') NOT IN"
            " (SELECT id FROM sessions WHERE scope = :own ORDER BY last_at DESC LIMIT -1 OFFSET :n)"
            " AND NOT EXISTS (SELECT 1 FROM sessions s WHERE s.scope = :own AND s.id = session AND epoch <= reset_at)"
            " ORDER BY epoch, seq",
            n=sessions,
        )
        newest = self._select(
            "AND author IN ('user', 'agent') AND NOT hidden ORDER BY epoch DESC, seq DESC LIMIT coalesce(:n, -1)",
            n=saved,
        )
        return sorted([*made, *reversed(newest)], key=lambda note: note.at)

    def changes(self, kind: str | None, since: float | None, limit: int | None) -> list[tuple[str, float, Note]]:
        """When notes were "learned", "replaced" and "dropped", newest first. A repeat or a request is not news."""
        notes = (
            "FROM records r INDEXED BY records_kind JOIN notes n ON n.record = r.seq"
            " WHERE scope IN (:own, :global) AND r.kind = 'note' AND merged_into IS NULL"
            " AND (n.kind IS NOT 'request' OR author IN ('user', 'agent'))"
        )
        successor = "SELECT epoch FROM records WHERE scope IN (:own, :global) AND id = superseded_by"
        rows = self.named_rows(
            f"SELECT * FROM (SELECT 'learned' AS change, epoch AS at, id {notes} AND NOT hidden"
            f" UNION ALL SELECT iif(hidden, 'dropped', 'replaced'), coalesce(edited_at, ({successor}), epoch), id"
            f" {notes} AND (hidden OR superseded_by IS NOT NULL))"
            " WHERE change = coalesce(:kind, change) AND at >= coalesce(:since, at)"
            " ORDER BY at DESC, change, id LIMIT coalesce(:limit, -1)",
            kind=kind,
            since=since,
            limit=limit,
        )
        found = {note.id: note for note in self.with_ids(id for _, _, id in rows)}
        return [(change, at, found[id]) for change, at, id in rows]

    def made_from(self, messages: Iterable[str]) -> list[Note]:
        cited = "SELECT note FROM note_sources WHERE message IN (SELECT value FROM json_each(:ids))"
        return self._select(f"AND r.seq IN ({cited})", ids=json.dumps(list(messages)))

    def repeats_of(self, id: str) -> list[Note]:
        return self._select("AND merged_into = :id", id=id)

    def supersede(self, id: str, *, by: str) -> None:
        """The note's repeats are superseded with it."""
        self.named_rows(f"UPDATE notes SET superseded_by = :by WHERE {_WITH_ITS_REPEATS}", id=id, by=by)

    def merge(self, id: str, *, into: str) -> None:
        self.named_rows(f"UPDATE notes SET merged_into = :into WHERE {_WITH_ITS_REPEATS}", id=id, into=into)

    def edited(self) -> list[Note]:
        """The notes whose lines were deleted from MEMORY.md or corrected there, in the order of those edits."""
        # There are usually none, and the index shows that without reading every note.
        if not self.db.value("SELECT 1 FROM notes INDEXED BY notes_edited WHERE hidden OR edited_at LIMIT 1"):
            return []
        return self._select("AND (hidden OR edited_at) ORDER BY edited_at")

    def in_force(self, note: Note) -> Note:
        """Return the wording that has taken the note's place in MEMORY.md, or the note itself."""
        seen = {note.id}
        while note.edited_at and note.superseded_by not in seen and (later := self.get(note.superseded_by or "")):
            seen.add((note := later).id)
        return note

    def copies(self, note: Note, correction: Note | None = None) -> list[Note]:
        """Return the note, the other current notes that say the same, and the repeats merged into any of them."""

        def says_the_same(other: Note) -> bool:
            if other.is_saved:  # Someone chose these words, so only the very same line counts.
                return other.everywhere == note.everywhere and same_text(other.text, note.text)
            return is_copy(other.text, note.text, correction.text if correction else None)

        others = [
            each for each in self.all() if each.is_current and each.id not in (note.id, correction and correction.id)
        ]
        ids = {note.id} | {each.id for each in others if says_the_same(each)}
        return [note, *(each for each in others if each.id in ids or each.merged_into in ids)]

    def set_edit(self, note: Note, *, at: float | None, hidden: bool = False, by: str | None = None) -> None:
        """Record that the note's line was deleted or corrected `at` that time, or with None that it is back."""
        with self.db.transaction() as db:
            seq = self.named_rows(_SEQ_OF_ID, id=note.id)[0][0]
            query = "UPDATE notes SET edited_at = ?, hidden = ?, superseded_by = ? WHERE record = ?"
            db.execute(query, (at, hidden, by, seq))
            if by:  # The earlier wordings lead straight to the new one, since a hidden note would break their chain.
                earlier = f"superseded_by = :id AND edited_at AND record IN ({_ALL_SEQS})"
                self.named_rows(f"UPDATE notes SET superseded_by = :by WHERE {earlier}", id=note.id, by=by)
            if hidden:
                db.execute("DELETE FROM passages WHERE record = ?", (seq,))
            elif note.hidden and note.is_searchable:
                NewPassages(self.db).add(seq, self.global_scope if note.everywhere else self.scope, note.text).save()

    def any_is_superseded(self) -> bool:
        """Tell whether any project has a superseded note. The index shows that without reading every note."""
        return bool(
            self.db.value("SELECT 1 FROM notes INDEXED BY notes_superseded WHERE superseded_by IS NOT NULL LIMIT 1")
        )

    def mark_compared(self, ids: Iterable[str]) -> None:
        chosen = f"{_ALL_SEQS} AND id IN (SELECT value FROM json_each(:ids))"
        self.named_rows(f"UPDATE notes SET compared = 1 WHERE record IN ({chosen})", ids=json.dumps(list(ids)))

    def delete(self, ids: Iterable[str]) -> None:
        """Delete notes.

        A note that a deleted one had superseded becomes current again, unless the deleted note has a successor, which
        then supersedes it.
        """
        with self.db.transaction():
            ids = set(ids)
            referred_to = self.named_rows(
                f"SELECT superseded_by FROM notes WHERE record IN ({_ALL_SEQS})"
                f" UNION SELECT merged_into FROM notes WHERE record IN ({_ALL_SEQS})"
            )
            for id in ids & {row[0] for row in referred_to}:
                note = self.get(id)
                successor = None
                if note:
                    successor = note.superseded_by or note.merged_into
                ours = f"record IN ({_ALL_SEQS})"
                self.named_rows(
                    f"UPDATE notes SET superseded_by = :successor WHERE superseded_by = :id AND {ours}",
                    id=id,
                    successor=successor,
                )
                self.named_rows(
                    f"UPDATE notes SET merged_into = NULL, compared = 0 WHERE merged_into = :id AND {ours}", id=id
                )
            Records(self.db, self.project).delete(ids)

    def version(self) -> str:
        """A hash that changes whenever the list of current notes may have changed."""
        row = self.named_rows(
            "SELECT count(*), max(record), total(iif(superseded_by IS NULL, 0, record)), count(merged_into),"
            " total(hidden * record)"
            f" FROM notes WHERE record IN ({_ALL_SEQS})"
        )[0]
        return fingerprint(*row)

    def restore_missing(self) -> None:
        """Recreate missing rows of `notes`.

        After a damaged database is salvaged, a note may have only its row in `records`.
        """
        self.db.rows(
            "INSERT OR IGNORE INTO notes (record, author, by_user)"
            " SELECT seq, iif(speaker = ?1, 'model', 'user'), speaker IS NOT ?1 FROM records WHERE kind = 'note'",
            SUMMARISER,
        )

    def _with_earlier_edit(self, note: Note) -> Note:
        for edited in reversed(self.edited()):
            is_said_again = note.by_user and note.at.timestamp() > (edited.edited_at or edited.at.timestamp())
            correction = self.get(edited.superseded_by) if edited.superseded_by and not edited.hidden else None
            if not is_said_again and is_copy(note.text, edited.text, correction.text if correction else None):
                return replace(
                    note, hidden=edited.hidden, superseded_by=edited.superseded_by, edited_at=edited.edited_at
                )
        return note

    def _select(self, condition: str, **parameters: object) -> list[Note]:
        return [_note(row, self.global_scope) for row in self.named_rows(f"{_SELECT} {condition}", **parameters)]


def _note(row: sqlite3.Row, global_scope: str) -> Note:
    return Note(
        id=row["id"],
        text=row["text"],
        at=local_time(datetime.fromisoformat(row["at"])),
        author=row["author"],
        kind=row["note_kind"],
        session=row["session"],
        speaker=row["speaker"],
        ref=row["ref"],
        everywhere=row["scope"] == global_scope,
        quote=row["quote"],
        by_user=bool(row["by_user"]),
        sources=tuple(json.loads(row["sources"])),
        superseded_by=row["superseded_by"],
        merged_into=row["merged_into"],
        hidden=bool(row["hidden"]),
        compared=bool(row["compared"]),
        edited_at=row["edited_at"],
        metadata=metadata_in(row),
    )
