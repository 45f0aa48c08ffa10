"""What processes share besides the queue: the state of sessions, and how far carries and transcripts have got."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from afterword._records import Record
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._text.strings import fingerprint


@dataclass
class SessionState:
    """The fields are in the order of the table's columns."""

    held_turns: int = 0
    last_message: str | None = None  # its `message_key`
    reset_at: float = 0
    compacted_at: float = 0
    system_prompt: str | None = None
    system_prompt_destination: str | None = None
    active_at: float = 0
    in_own_request: bool = False  # The last prompt came from Afterword's summariser, so its reply is not stored.
    is_prompt_incomplete: bool = False  # The system prompt was made without the briefing or the hits.
    off_since: float = 0  # Set while the session's latest prompt is one that came while memory was off.
    turn_began_off: bool = False
    has_recalled: bool = False  # `context_for` has had the one recall that `recallEveryTurn: false` allows.


class SavedPrompt(NamedTuple):
    scope: str
    session: str
    text: str


class SharedState:
    def __init__(self, database: Database) -> None:
        self._db = database

    def session(self, scope: Scope, session: str) -> SessionState:
        rows = self._db.rows("SELECT * FROM sessions WHERE scope = ? AND id = ?", scope.id, session)
        return SessionState(*rows[0][2:]) if rows else SessionState()

    def save_session(self, scope: Scope, session: str, state: SessionState) -> None:
        state.active_at = time.time()
        values = scope.id, session, *astuple(state)
        placeholders = ", ".join("?" * len(values))
        self._db.rows(f"REPLACE INTO sessions VALUES ({placeholders})", *values)

    def drop_prompts(self, idle_for: float) -> None:
        """A saved system prompt holds recalled text, so it is deleted once its session has long been idle."""
        stale, before = "prompt IS NOT NULL AND active_at <= ?", time.time() - idle_for
        # Reading first spares most calls the write lock.
        if self._db.value(f"SELECT 1 FROM sessions WHERE {stale} LIMIT 1", before):
            self._db.rows(f"UPDATE sessions SET prompt = NULL WHERE {stale}", before)

    def take_prompts(self, scope: Scope | None = None) -> list[SavedPrompt]:
        """Delete the saved system prompts of this scope's user, or else everyone's, and return them."""
        chosen = f"prompt IS NOT NULL AND {of_user(scope) if scope else 'TRUE'}"
        rows = self._db.rows(f"SELECT scope, id, prompt FROM sessions WHERE {chosen}")
        self._db.rows(f"UPDATE sessions SET prompt = NULL WHERE {chosen}")
        return [SavedPrompt(*row) for row in rows]

    def put_back_prompts(self, prompts: Iterable[SavedPrompt]) -> None:
        with self._db.transaction() as db:
            query = "UPDATE sessions SET prompt = :text WHERE scope = :scope AND id = :session AND prompt IS NULL"
            db.executemany(query, [prompt._asdict() for prompt in prompts])

    def count_occurrence(self, scope: Scope, key: str) -> int:
        """Count one more message with this `message_key`, and return the new count."""
        query = "INSERT INTO said VALUES (?, 1, ?) ON CONFLICT DO UPDATE SET times = times + 1 RETURNING times"
        return int(self._db.value(query, fingerprint(scope.id, key), scope.user_hash))

    def occurrences(self, scope: Scope, key: str) -> int:
        return int(self._db.value("SELECT times FROM said WHERE words = ?", fingerprint(scope.id, key)) or 0)

    def raise_occurrences(self, scope: Scope, counts: Mapping[str, int]) -> None:
        """A session that is resumed after its transcript was read must go on counting from these numbers."""
        with self._db.transaction() as db:
            db.executemany(
                "INSERT INTO said VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET times = max(times, ?2)",
                [(fingerprint(scope.id, key), times, scope.user_hash) for key, times in counts.items()],
            )

    def bytes_read(self, file: str) -> int:
        return int(self._db.value("SELECT bytes_read FROM transcripts WHERE file = ?", file) or 0)

    def set_bytes_read(self, file: str, count: int) -> None:
        self._db.rows("REPLACE INTO transcripts VALUES (?, ?)", file, count)

    def record_replacements(self, scope: Scope, records: Iterable[Record]) -> None:
        """Record which notes replace which. A replaced note that is saved again is current again."""
        with self._db.transaction() as db:
            for record in records:
                if record.kind != "note":
                    continue
                db.execute("DELETE FROM replaced WHERE scope = ? AND old = ?", (scope.id, record.id))
                pairs = [(record.details.get("replaces"), record.id), (record.id, record.details.get("superseded_by"))]
                for old, new in pairs:
                    if old and new and old != new:
                        db.execute("REPLACE INTO replaced VALUES (?, ?, ?)", (scope.id, old, new))

    def replaced(self, scope: Scope, ids: Iterable[str]) -> set[str]:
        query = "SELECT old FROM replaced WHERE scope = ? AND old IN (SELECT value FROM json_each(?))"
        return {row[0] for row in self._db.rows(query, scope.id, json.dumps(list(ids)))}

    def carried(self, route: str) -> set[str]:
        return {row[0] for row in self._db.rows("SELECT id FROM carried WHERE route = ?", route)}

    def mark_carried(self, route: str, ids: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.executemany("REPLACE INTO carried VALUES (?, ?)", ((route, each) for each in ids))

    def finish_carry(self, route: str) -> None:
        self._db.rows("DELETE FROM carried WHERE route = ?", route)

    def claim_import_id(self, scope: Scope, id: str, text: str) -> bool:
        """False if an earlier import used this id for another text."""
        query = "INSERT INTO imported VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET id = id RETURNING text_hash"
        return bool(self._db.value(query, scope.id, id, fingerprint(text)) == fingerprint(text))

    def set_unknown_shapes(self, path: Path, host: str, counts: Mapping[str, int], reader_version: int) -> None:
        """Only a part of the file may have been read, so a count is never lowered."""
        with self._db.transaction() as db:
            db.execute("DELETE FROM unknown_shapes WHERE reader_version < ?", (reader_version,))
            db.executemany(
                "INSERT INTO unknown_shapes VALUES (?1, ?2, ?3, ?4, ?5)"
                " ON CONFLICT DO UPDATE SET count = max(count, ?4)",
                [(fingerprint(path), shape, host, count, reader_version) for shape, count in counts.items()],
            )

    def unknown_shapes(self) -> list[tuple[str, str, int]]:
        """Each host and shape with its count, the commonest first."""
        query = "SELECT host, shape, sum(count) AS total FROM unknown_shapes GROUP BY host, shape ORDER BY total DESC"
        return [(host, shape, total) for host, shape, total in self._db.rows(query)]
