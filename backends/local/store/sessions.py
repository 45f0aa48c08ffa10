"""One row for each session: what is known about it, and how much of it has been summarised.

To "map" a session is to have a language model read it and write notes. See `summary/map.py`.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from afterword.backends.local.store.tables import Tables


@dataclass(frozen=True, kw_only=True)
class SessionRow:
    """What is known about a session. `revision` goes up with every change to it.

    `digested` is the revision that the digest was made from, and `mapped_revision` is the last one that a model read.
    """

    id: str
    title: str | None
    hide_title: bool
    host: str | None
    branch: str | None
    scripted: bool
    ended_revision: int  # the revision when it last ended or was compacted
    last_at: float
    reset_at: float | None
    revision: int
    digested: int
    evidence: str | None  # JSON, which covers the records up to `evidence_seq`
    evidence_seq: int
    profile: str | None  # the value of `memories.profile` when the evidence was gathered
    mapped_revision: int
    declined_revision: int  # the revision when the user chose not to send it to a model
    mapped_by: str | None  # a hash of the model and prompt that `consolidate` last used for the whole session
    written_by: str | None
    notes_kept: int
    notes_dropped: int
    retry_at: float  # when to try again after a failure
    reason: str | None
    failures: int


class Failure(NamedTuple):
    """A command that failed in a tool `call`. Failures of one kind have the same `lesson`, even if none is given."""

    lesson: str
    at: float
    call: str
    command: str
    error: str


class Sessions(Tables):
    def get(self, session: str) -> SessionRow | None:
        return next(iter(self._select("id = ?", session)), None)

    def latest(self, count: int | None = None) -> list[SessionRow]:
        """Return the sessions, newest first."""
        return self._select("TRUE ORDER BY last_at DESC, rowid DESC LIMIT coalesce(?, -1)", count)

    def undigested(self, profile: str) -> list[SessionRow]:
        stale = "SELECT rowid FROM sessions INDEXED BY sessions_digested WHERE scope = ?1"
        stale += " AND (revision > digested OR profile IS NOT ?2)"
        if not self.db.value(f"{stale} LIMIT 1", self.scope, profile):
            return []
        return self._select(f"rowid IN ({stale}) ORDER BY last_at DESC, id", profile)

    def unmapped(self, mapped_by: str | None = None) -> list[SessionRow]:
        """Return the sessions that a model has yet to read, newest first. With `mapped_by`, only that one counts."""
        return self._select(
            "last_at != 0 AND (revision > mapped_revision OR mapped_by IS NOT coalesce(?, mapped_by))"
            " ORDER BY last_at DESC",
            mapped_by,
        )

    def revisions(self, since: float) -> list[list[Any]]:
        """The `revisions` in the evidence of every session in which a person has spoken since that time."""
        query = (
            "SELECT json_extract(evidence, '$.revisions') FROM sessions"
            " WHERE scope = ? AND last_at >= ? AND NOT scripted"
        )
        return [each for (listed,) in self.db.rows(query, self.scope, since) for each in json.loads(listed or "[]")]

    def with_forgets(self, sessions: Iterable[str]) -> dict[str, bool]:
        """For each of these that is a session, whether anything has been forgotten from it."""
        query = "SELECT id, hide_title FROM sessions WHERE scope = ? AND id IN (SELECT value FROM json_each(?))"
        return dict(self.db.rows(query, self.scope, json.dumps(list(sessions))))

    def save_failures(self, session: str, failures: Iterable[Failure]) -> None:
        with self.db.transaction() as db:
            db.execute("DELETE FROM failures WHERE scope = ? AND session = ?", (self.scope, session))
            rows = [(self.scope, session, *each) for each in failures]
            db.executemany("INSERT INTO failures VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def repeated_failures(self, since: float | None, limit: int | None) -> list[tuple[float, str, str, str, str]]:
        """The time, call, command, error and session of each that an earlier session had met, newest first."""
        return self.named_rows(  # type: ignore[return-value]
            "SELECT at, call, command, error, session FROM failures f WHERE scope = :own AND at >= coalesce(:since, 0)"
            " AND EXISTS (SELECT 1 FROM failures WHERE scope = :own AND lesson = f.lesson AND at < f.at)"
            " AND NOT EXISTS (SELECT 1 FROM forgotten WHERE scope = :own AND id = lesson)"
            " ORDER BY at DESC, rowid DESC LIMIT coalesce(:limit, -1)",
            since=since,
            limit=limit,
        )

    def touch(self, session: str, at: datetime | None = None) -> None:
        """Record that the session has new messages."""
        self.db.rows(
            "INSERT INTO sessions (scope, id, last_at, revision) VALUES (?1, ?2, ?3, 1)"
            " ON CONFLICT DO UPDATE SET revision = revision + 1, last_at = max(last_at, ?3)",
            self.scope,
            session,
            at.timestamp() if at else 0,
        )

    def invalidate(self, session: str) -> None:
        """Record that messages were changed or removed, so that the evidence must be gathered from the start."""
        self.touch(session)
        self.update(session, evidence=None, profile=None)
        self.save_failures(session, [])

    def reset(self, session: str, at: float) -> None:
        row = self.get(session)
        if not row or at > (row.reset_at or 0):
            self.invalidate(session)
            self.update(session, reset_at=at)

    def describe(self, session: str, facts: Mapping[str, Any]) -> None:
        """Store the facts from a `session` record. `hide_title` also hides the branch, and is never unset."""
        row = self.get(session)
        names = ("title", "hide_title", "host", "branch", "scripted")
        given = {name: facts[name] for name in names if facts.get(name)}
        if given.get("hide_title") or (row and row.hide_title):
            given |= {"title": None, "branch": None}
        if row and given.get("scripted") and not row.scripted:  # Until now, its prompts were treated as a person's.
            self.invalidate(session)
        if not row or any(getattr(row, name) != value for name, value in given.items()):
            self.touch(session)
        self.update(session, **given)
        if facts.get("has_ended"):
            self.db.rows(
                "UPDATE sessions SET ended_revision = revision WHERE scope = ? AND id = ?", self.scope, session
            )

    def update(self, session: str, **columns: object) -> None:
        if columns:
            assignments = ", ".join(f"{name} = ?" for name in columns)
            query = f"UPDATE sessions SET {assignments} WHERE scope = ? AND id = ?"
            self.db.rows(query, *columns.values(), self.scope, session)

    def mark_declined(self, sessions: Iterable[str]) -> None:
        chosen = "scope = ? AND id IN (SELECT value FROM json_each(?))"
        query = f"UPDATE sessions SET declined_revision = revision WHERE {chosen}"
        self.db.rows(query, self.scope, json.dumps(list(sessions)))

    def invalidate_all(self) -> None:
        query = "UPDATE sessions SET profile = NULL, retry_at = 0 WHERE scope = ?"
        self.db.rows(query, self.scope)

    def mapped(self, session: str, mapped_by: str | None = None) -> dict[str, int]:
        """Return how many characters of each message a model has read. With `mapped_by`, only that one counts."""
        query = (
            "SELECT m.id, characters FROM records r INDEXED BY records_session JOIN mapped m USING (scope, id)"
            " WHERE scope = ?1 AND session = ?2 AND (?3 IS NULL OR mapped_by = ?3)"
        )
        return dict(self.db.rows(query, self.scope, session, mapped_by))

    def mark_mapped(self, characters: Mapping[str, int], mapped_by: str) -> None:
        query = "REPLACE INTO mapped SELECT ?, key, value, ? FROM json_each(?)"
        self.db.rows(query, self.scope, mapped_by, json.dumps(characters))

    def unmark_mapped(self, ids: Iterable[str]) -> None:
        query = "DELETE FROM mapped WHERE scope = ? AND id IN (SELECT value FROM json_each(?))"
        self.db.rows(query, self.scope, json.dumps(list(ids)))

    def wholly_mapped(self, session: str) -> dict[str, str]:
        """For each message that a model has read to the end, map its id to the hash of that model and prompt."""
        query = (
            "SELECT m.id, mapped_by FROM records r INDEXED BY records_session JOIN mapped m USING (scope, id)"
            " WHERE scope = ? AND session = ? AND kind = 'turn' AND characters >= length(text)"
        )
        return dict(self.db.rows(query, self.scope, session))

    def _select(self, condition: str, *parameters: object) -> list[SessionRow]:
        columns = ", ".join(SessionRow.__annotations__)
        rows = self.db.rows(f"SELECT {columns} FROM sessions WHERE scope = ? AND {condition}", self.scope, *parameters)
        return [SessionRow(**row) for row in rows]
