"""One project's records in the local database, with the passages and claims that are derived from each."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from afterword._contract import Record, Selector
from afterword._database import Database
from afterword._scope import Scope
from afterword.backends.local.claims import claims_in
from afterword.backends.local.prose import all_sentences, split
from afterword.backends.local.words import overlap, terms, wholes

PASSAGE_CHARS = 600
_PAGE = 1000
_LONGEST_CLAIM = 400


def to_record(row: sqlite3.Row) -> Record:
    return Record(
        id=row["id"],
        text=row["text"],
        at=datetime.fromisoformat(row["at"]),
        kind="note" if row["kind"] == "digest" else row["kind"],
        speaker=row["speaker"],
        session=row["session"],
        ref=row["ref"],
        everywhere=row["scope"].endswith("*"),
    )


def claim_key(row: sqlite3.Row, key: str) -> str:
    """What Ana says of herself does not supersede what Ben says. The user speaks for the project."""
    return key if row["speaker"] in (None, "user") else f"{row['speaker']}: {key}"


def makes_claims(row: sqlite3.Row) -> bool:
    """An assistant's working remarks and long messages overturn nothing."""
    return row["kind"] in ("note", "turn") and row["speaker"] != "assistant" and len(row["text"]) <= _LONGEST_CLAIM


@dataclass(frozen=True)
class Store:
    db: Database
    project: Scope

    @property
    def scope(self) -> str:
        return self.project.id

    @property
    def scopes(self) -> tuple[str, str]:
        """The project's own, and the one for the user's global notes."""
        return self.scope, f"{self.project.user_key}*"

    def add(self, records: Iterable[Record]) -> None:
        with self.db.transaction():
            for record in records:
                if record.kind == "reset":
                    self.touch_session(record.session, record.at, reset_at=record.at.timestamp())
                elif self.insert(record):
                    if record.kind == "turn":
                        self.touch_session(record.session, record.at)
                elif record.kind == "note":
                    self._renew(record)

    def insert(self, record: Record, *, searchable: bool = True, **columns: Any) -> bool:
        """False if the id is taken. `columns` are those that only the local store has."""
        values = {
            "scope": self.scopes[record.everywhere],
            **{name: getattr(record, name) for name in ("id", "kind", "text", "speaker", "session", "ref")},
            "at": record.at.isoformat(),
            "epoch": record.at.timestamp(),
            **columns,
        }
        query = (
            f"INSERT OR IGNORE INTO records ({', '.join(values)}) VALUES ({', '.join('?' * len(values))}) RETURNING *"
        )
        rows = self.db.rows(query, *values.values())
        if rows and searchable:
            self.derive(rows[0])
        return bool(rows)

    def derive(self, row: sqlite3.Row) -> None:
        """Tool calls give the summariser its bearings, but in search they would crowd out what was said."""
        if row["kind"] == "tool" and "→ failed" not in row["text"]:
            return
        passages, start = [], 0
        for piece in split(row["text"], PASSAGE_CHARS):
            found = terms(piece)
            if piece.strip():
                asks = piece.rstrip().endswith(("?", "？")) or "? " in piece[-120:]
                passages.append(
                    (row["seq"], row["scope"], start, start + len(piece), " ".join(set(found)), len(found), asks)
                )
            start += len(piece)
        with self.db.transaction() as db:
            db.executemany(
                "INSERT INTO passages (record, scope, start, stop, terms, size, asks) VALUES (?, ?, ?, ?, ?, ?, ?)",
                passages,
            )
            if makes_claims(row):
                keys = {claim_key(row, key) for claim in claims_in(row["text"]) for key in claim.keys_offered()}
                db.executemany("INSERT INTO claims VALUES (?, ?)", [(key, row["seq"]) for key in keys])

    def touch_session(self, session: str | None, at: datetime | None = None, *, reset_at: float | None = None) -> None:
        """Note that a session has changed, which makes its digest due."""
        if session:
            self.db.rows(
                "INSERT INTO sessions (scope, id, last_at, reset_at, revision) VALUES (?1, ?2, ?3, ?4, 1)"
                " ON CONFLICT DO UPDATE SET revision = revision + 1, last_at = max(last_at, ?3),"
                " reset_at = coalesce(max(reset_at, ?4), ?4, reset_at)",
                *(self.scope, session, at.timestamp() if at else 0, reset_at),
            )

    def conversation(self, session: str) -> list[sqlite3.Row]:
        query = (
            "SELECT * FROM records INDEXED BY records_session WHERE scope = ? AND session = ?"
            " AND kind IN ('turn', 'tool')"
        )
        return self.db.rows(f"{query} ORDER BY seq", self.scope, session)

    def notes(self, kind: str, *, after: int = 0) -> list[sqlite3.Row]:
        query = (
            "SELECT * FROM records INDEXED BY records_kind WHERE scope IN (?, ?) AND kind = ? AND seq > ?"
            " ORDER BY epoch, seq"
        )
        return self.db.rows(query, *self.scopes, kind, after)

    def export(self) -> Iterator[Record]:
        query = (
            "SELECT * FROM records NOT INDEXED WHERE seq > ? AND scope IN (?, ?) AND kind IN ('note', 'turn')"
            " ORDER BY seq LIMIT ?"
        )
        last = 0
        while rows := self.db.rows(query, last, *self.scopes, _PAGE):
            yield from map(to_record, rows)
            last = rows[-1]["seq"]

    def count(self, kind: str) -> int:
        return int(self.db.value("SELECT count(*) FROM records WHERE scope IN (?, ?) AND kind = ?", *self.scopes, kind))

    def count_global(self) -> int:
        return int(self.db.value("SELECT count(*) FROM records WHERE scope = ?", self.scopes[1]))

    def forgotten(self) -> set[str]:
        return {row[0] for row in self.db.rows("SELECT id FROM forgotten WHERE scope = ?", self.scope)}

    def remove(self, selector: Selector) -> tuple[list[str], set[str]]:
        """Delete records with all that was made from them, for good. Returns their ids, and the sessions affected."""
        with self.db.transaction() as db:
            rows = self._selected(selector)
            for row in rows:
                if row["kind"] == "digest" and selector.id:
                    self._cut_from_source(row)
                self.delete(self._cited_by(row))
            self.delete(rows)
            ids = [row["id"] for row in rows if row["kind"] != "digest" or selector.id]
            db.executemany("INSERT OR IGNORE INTO forgotten VALUES (?, ?)", [(self.scope, each) for each in ids])
            sessions = {row["session"] for row in rows if row["kind"] != "note" and row["session"]}
            for session in sessions:
                db.execute("DELETE FROM replies WHERE scope = ? AND session = ?", (self.scope, session))
                self.touch_session(session)
        return ids, sessions

    def delete(self, rows: Sequence[sqlite3.Row]) -> None:
        with self.db.transaction() as db:
            db.executemany("DELETE FROM records WHERE seq = ?", [(row["seq"],) for row in rows])

    def scrub(self) -> None:
        """FTS5 only marks a deleted term until its segments are merged."""
        self.db.rows("INSERT INTO postings (postings) VALUES ('optimize')")
        self.db.scrub()

    def rederive(self) -> None:
        """For every project, since they share one keyword index."""
        with self.db.transaction() as db:
            db.execute("INSERT INTO postings (postings) VALUES ('rebuild')")
            db.execute("DELETE FROM passages")
            db.execute("DELETE FROM claims")
            for row in db.execute("SELECT * FROM records WHERE kind != 'digest' OR speaker IS NULL ORDER BY seq"):
                self.derive(row)

    def _selected(self, selector: Selector) -> list[sqlite3.Row]:
        if selector.id:
            return self.db.rows("SELECT * FROM records WHERE scope IN (?, ?) AND id = ?", *self.scopes, selector.id)
        if selector.session:
            return self.db.rows(
                "SELECT * FROM records WHERE scope IN (?, ?) AND session = ?", *self.scopes, selector.session
            )
        return self.db.rows("SELECT * FROM records WHERE scope = ?", self.scope)

    def _cited_by(self, turn: sqlite3.Row) -> list[sqlite3.Row]:
        return self.db.rows("SELECT * FROM records WHERE scope = ? AND source = ?", self.scope, turn["id"])

    def _renew(self, note: Record) -> None:
        """A note that is said again is the newest word on its subject."""
        query = "SELECT * FROM records WHERE scope = ? AND id = ? AND epoch < ? AND ref IS NULL"
        if rows := self.db.rows(query, self.scopes[note.everywhere], note.id, note.at.timestamp()):
            self.delete(rows)
            self.insert(note, topic=rows[0]["topic"])

    def _cut_from_source(self, note: sqlite3.Row) -> None:
        """A forgotten note would still be found in the turn that it came from, so its sentences go too."""
        said = wholes(note["text"])
        for turn in self.db.rows("SELECT * FROM records WHERE scope = ? AND id = ?", self.scope, note["source"]):
            text = turn["text"]
            for sentence in all_sentences(text):
                words = wholes(sentence)
                if overlap(words, said) >= 0.6 or overlap(said, words) >= 0.5:
                    text = text.replace(sentence, "…")
            self.delete([other for other in self._cited_by(turn) if overlap(said, wholes(other["text"])) >= 0.5])
            with self.db.transaction() as db:
                db.execute("DELETE FROM passages WHERE record = ?", (turn["seq"],))
                db.execute("DELETE FROM claims WHERE record = ?", (turn["seq"],))
                self.derive(self.db.rows("UPDATE records SET text = ? WHERE seq = ? RETURNING *", text, turn["seq"])[0])
