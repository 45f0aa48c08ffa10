"""What the core must remember between processes, besides the queue: cadence, prompts, and what was forgotten."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from datetime import datetime

from afterword._backend.contract import Record
from afterword._scope import Scope
from afterword._system.sqlite import Database
from afterword._text.strings import fingerprint


@dataclass
class SessionState:
    held_turns: int = 0
    last_message: str | None = None
    reset_at: float = 0
    compacted_at: float = 0
    prompt: str | None = None
    prompt_for: str | None = None
    active_at: float = 0


@dataclass(frozen=True)
class Pauses:
    """The spans of time, in epoch seconds, during which memory was off."""

    spans: list[tuple[float, float]]

    def cover(self, at: datetime | None) -> bool:
        return any(at and since <= at.timestamp() < until for since, until in self.spans)


class SharedState:
    def __init__(self, database: Database) -> None:
        self._db = database

    def session(self, scope: Scope, session: str) -> SessionState:
        rows = self._db.rows("SELECT * FROM sessions WHERE scope = ? AND id = ?", scope.id, session)
        return SessionState(*rows[0][2:]) if rows else SessionState()

    def save_session(self, scope: Scope, session: str, state: SessionState) -> None:
        state.active_at = time.time()
        self._db.rows("REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", scope.id, session, *astuple(state))

    def drop_prompts(self, idle_for: float = 0) -> None:
        """A saved prompt holds recalled text, so it must not outlive a forget, nor its own use."""
        stale, before = "prompt IS NOT NULL AND active_at <= ?", time.time() - idle_for
        if self._db.value(f"SELECT 1 FROM sessions WHERE {stale}", before):  # A read never waits for a lock.
            self._db.rows(f"UPDATE sessions SET prompt = NULL WHERE {stale}", before)

    def count_occurrence(self, scope: Scope, words: str) -> int:
        """How many times these words have now been said in their session."""
        query = "INSERT INTO said VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1 RETURNING times"
        return int(self._db.value(query, fingerprint(scope.id, words)))

    def occurrences(self, scope: Scope, words: str) -> int:
        return int(self._db.value("SELECT times FROM said WHERE words = ?", fingerprint(scope.id, words)) or 0)

    def bytes_read(self, file: str) -> int:
        return int(self._db.value("SELECT bytes_read FROM transcripts WHERE file = ?", file) or 0)

    def set_bytes_read(self, file: str, count: int) -> None:
        self._db.rows("REPLACE INTO transcripts VALUES (?, ?)", file, count)

    def record_replacements(self, scope: Scope, records: Iterable[Record]) -> None:
        """A note that is saved again is current again."""
        with self._db.transaction() as db:
            for record in (record for record in records if record.kind == "note"):
                db.execute("DELETE FROM replaced WHERE scope = ? AND old = ?", (scope.id, record.id))
                pairs = [(record.details.get("replaces"), record.id), (record.id, record.details.get("superseded_by"))]
                for old, new in pairs:
                    if old and new and old != new:
                        db.execute("REPLACE INTO replaced VALUES (?, ?, ?)", (scope.id, old, new))

    def replaced(self, scope: Scope, ids: Iterable[str]) -> set[str]:
        query = "SELECT old FROM replaced WHERE scope = ? AND old IN (SELECT value FROM json_each(?))"
        return {row[0] for row in self._db.rows(query, scope.id, json.dumps(list(ids)))}

    def raise_occurrences(self, scope: Scope, counts: Mapping[str, int]) -> None:
        """After a transcript was read, a resumed session must go on counting from there."""
        with self._db.transaction() as db:
            db.executemany(
                "INSERT INTO said VALUES (?1, ?2) ON CONFLICT DO UPDATE SET times = max(times, ?2)",
                [(fingerprint(scope.id, words), times) for words, times in counts.items()],
            )

    def mark_forgotten(self, scope: Scope, ids: Iterable[str], *, by_name: bool) -> None:
        with self._db.transaction() as db:
            db.executemany("REPLACE INTO forgotten VALUES (?, ?, ?)", ((scope.id, each, by_name) for each in ids))
            db.execute(
                "DELETE FROM replaced WHERE scope = ?1 AND new IN (SELECT id FROM forgotten WHERE scope = ?1)",
                (scope.id,),
            )
            db.execute("DELETE FROM carried")
            self.drop_prompts()

    def unmark_forgotten(self, scope: Scope, ids: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.executemany("DELETE FROM forgotten WHERE scope = ? AND id = ?", ((scope.id, each) for each in ids))

    def forgotten(self, scope: Scope, *, by_name_only: bool = False) -> set[str]:
        query = "SELECT id FROM forgotten WHERE scope = ? AND by_name >= ?"
        return {row[0] for row in self._db.rows(query, scope.id, by_name_only)}

    def carried(self, route: str) -> set[str]:
        return {row[0] for row in self._db.rows("SELECT id FROM carried WHERE route = ?", route)}

    def mark_carried(self, route: str, ids: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.executemany("REPLACE INTO carried VALUES (?, ?)", ((route, each) for each in ids))

    def finish_carry(self, route: str) -> None:
        self._db.rows("DELETE FROM carried WHERE route = ?", route)

    def pause(self) -> None:
        """Memory was turned off. Transcripts go on recording, and what they record now must not be stored later."""
        self._db.rows(
            "INSERT INTO pauses SELECT ?, NULL WHERE NOT EXISTS (SELECT 1 FROM pauses WHERE until IS NULL)", time.time()
        )

    def resume(self) -> None:
        if self._db.value("SELECT 1 FROM pauses WHERE until IS NULL"):
            self._db.rows("UPDATE pauses SET until = ? WHERE until IS NULL", time.time())

    def pauses(self) -> Pauses:
        rows = self._db.rows("SELECT since, coalesce(until, ?) FROM pauses", time.time())
        return Pauses([(since, until) for since, until in rows])
