"""What processes share about each session: its family, its transcript, its turn, and what its model has been told."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import NamedTuple

from afterword._engine.injections import KEPT_SECONDS, InjectedLine, InjectedLines
from afterword._records import Filter, Selector
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._types import Trigger

_UNDER_WAY_SECONDS = 6 * 3600
# The session ?2, and its subagents, which a hook records under "SESSION/HASH".
_WITH_SUBAGENTS = (
    f"session BETWEEN ?2 AND ?2 || '0' AND (session = ?2 OR substr(session, length(?2) + 1) GLOB '/{'[0-9a-f]' * 8}')"
)


@dataclass
class SessionState:
    """One row of the table `sessions`. Times are in seconds since the epoch."""

    parent: str | None = None  # the session that started this subagent
    is_original: bool = False  # A hook saw it start empty, so none of its messages is a copy.
    follows_config: bool = True  # False if an argument or a variable chose its backend.

    # Where it ran on this machine. `branch` is set only for a backend that keeps none.
    transcript: str | None = None
    is_unread: bool = False  # Its transcript grew while nothing was captured, so its messages are not yet known.
    folder: str | None = None
    host: str | None = None
    branch: str | None = None
    hide_branch: bool = False

    active_at: float = 0  # when a hook or a `Session` last reported on it
    turn_began_at: float = 0
    held_turns: int = 0
    last_message: str | None = None  # a hash of its words
    in_own_request: bool = False  # The last prompt came from Afterword's summariser, so its reply is not stored.
    masked: str | None = None  # `SessionSecrets.dump`
    reset_at: float = 0
    compacted_at: float = 0

    has_recalled: bool = False  # It has had the one recall that `recallEveryTurn: false` allows.
    prompt: str | None = None  # the system prompt
    prompt_destination: str | None = None
    prompt_sources: str | None = None  # `PromptSources`, as JSON
    is_prompt_incomplete: bool = False  # The system prompt was made without the briefing or the hits.


_COLUMNS = ", ".join(field.name for field in fields(SessionState))


class PromptSources(NamedTuple):
    """What a system prompt was made from: the briefing, and the text of each hit by its id."""

    briefing: str
    hits: dict[str, str]
    notes_for_all: str = ""  # `AllUsers.version`


class SavedPrompt(NamedTuple):
    scope: str
    session: str
    text: str
    sources: PromptSources


class InjectionRow(NamedTuple):
    """A hit with its `id`, or a briefing, which has none. `hashes` are those of its lines and sentences."""

    id: str | None
    hashes: frozenset[str] = frozenset()
    trigger: Trigger = "start"
    lines: Sequence[InjectedLine] = ()


class Sessions:
    def __init__(self, database: Database) -> None:
        self._db, self._lines = database, InjectedLines(database)

    def get(self, scope: Scope, session: str) -> SessionState:
        rows = self._db.rows(f"SELECT {_COLUMNS} FROM sessions WHERE scope = ? AND id = ?", scope.id, session)
        return SessionState(*rows[0]) if rows else SessionState()

    def save(self, scope: Scope, session: str, state: SessionState) -> None:
        values = vars(state).values()
        query = f"REPLACE INTO sessions (scope, id, {_COLUMNS}) VALUES (?, ?{', ?' * len(values)})"
        self._db.rows(query, scope.id, session, *values)

    @contextmanager
    def changing(self, scope: Scope, session: str) -> Iterator[SessionState]:
        """The session's state in a transaction, at whose end it is saved, as active now."""
        with self._db.transaction():
            state = self.get(scope, session)
            yield state
            state.active_at = time.time()
            self.save(scope, session, state)

    def masked_lately(self, scope: Scope) -> list[str]:
        """What was masked in the sessions that may be under way. A tool's server does not know which one calls it."""
        query = "SELECT masked FROM sessions WHERE scope = ? AND masked IS NOT NULL AND active_at > ?"
        return [masked for (masked,) in self._db.rows(query, scope.id, time.time() - _UNDER_WAY_SECONDS)]

    def with_transcripts(self, scope: Scope, *, unread_only: bool = False) -> dict[str, SessionState]:
        chosen = "scope = ? AND transcript IS NOT NULL AND (is_unread OR NOT ?)"
        rows = self._db.rows(f"SELECT id, {_COLUMNS} FROM sessions WHERE {chosen}", scope.id, unread_only)
        return {id: SessionState(*columns) for id, *columns in rows}

    def with_prompts_of_user(self, scope: Scope) -> list[tuple[str, str]]:
        """The scope and id of each. A session that has never asked for a prompt does not say when its turns begin."""
        query = f"SELECT scope, id FROM sessions WHERE {of_user(scope)} AND prompt_destination IS NOT NULL"
        return [(scope_id, id) for scope_id, id in self._db.rows(query)]

    def ancestors(self, scope: Scope, session: str) -> list[str]:
        """The session itself, its parent, and so on."""
        return self._family(scope, session, "SELECT parent FROM sessions s, family f WHERE s.id = f.id")

    def descendants(self, scope: Scope, session: str) -> list[str]:
        """The session itself, its subagents, and so on."""
        return self._family(scope, session, "SELECT s.id FROM sessions s, family f WHERE parent = f.id")

    def parents(self, scope: Scope) -> dict[str, str]:
        return dict(self._db.rows("SELECT id, parent FROM sessions WHERE scope = ? AND parent IS NOT NULL", scope.id))

    def add_parents(self, scope: Scope, parents: Mapping[str, str]) -> None:
        for session, parent in parents.items():
            with self.changing(scope, session) as state:
                state.parent = state.parent or parent

    def forget(self, scope: Scope, selector: Selector) -> None:
        with self._db.transaction() as db:
            # All of the user's hashes go, because any of them may be of a quotation of what is forgotten.
            db.execute(f"UPDATE injections SET hashes = '' WHERE hashes != '' AND {of_user(scope)}")
            if isinstance(selector, Filter):
                if selector.before and not selector.where:
                    db.execute("DELETE FROM injections WHERE scope = ? AND at < ?", (scope.id, selector.before))
                    self._lines.drop_unused(scope)
                return
            if selector.id:
                # A branch is named after the work, so it may repeat what is forgotten. If only a server knows which
                # session the id is from, every branch goes.
                db.execute(
                    "UPDATE sessions SET branch = NULL, hide_branch = 1 WHERE scope = ?1 AND transcript IS NOT NULL"
                    " AND id = coalesce((SELECT home FROM messages m INDEXED BY messages_id"
                    " WHERE m.scope = ?1 AND m.id = ?2), id)",
                    (scope.id, selector.id),
                )
                return
            chosen = scope.id, selector.session
            db.execute(f"DELETE FROM injections WHERE scope = ?1 AND (?2 IS NULL OR {_WITH_SUBAGENTS})", chosen)
            db.execute("DELETE FROM injected_lines WHERE scope = ? AND session = ?", chosen)
            self._lines.drop_unused(scope)
            db.execute(
                "UPDATE sessions SET transcript = NULL, folder = NULL, host = NULL, branch = NULL, masked = NULL"
                " WHERE scope = ? AND id = coalesce(?, id)",
                chosen,
            )

    def redact_again(self, redacted: Callable[[str], str]) -> None:
        with self._db.transaction() as db:
            for column in ("transcript", "folder", "branch"):
                for (old,) in self._db.rows(f"SELECT DISTINCT {column} FROM sessions WHERE {column} != ''"):
                    if (new := redacted(old)) != old:
                        db.execute(f"UPDATE sessions SET {column} = ? WHERE {column} = ?", (new, old))

    # System prompts

    def drop_prompts(self, idle_for: float) -> None:
        """A saved system prompt holds recalled text, so it is deleted once its session has long been idle."""
        stale, before = "prompt IS NOT NULL AND active_at <= ?", time.time() - idle_for
        # Reading first spares most calls the write lock.
        if self._db.value(f"SELECT 1 FROM sessions WHERE {stale} LIMIT 1", before):
            self._db.rows(f"UPDATE sessions SET prompt = NULL, prompt_sources = NULL WHERE {stale}", before)

    def take_prompts(self, scope: Scope | None = None) -> list[SavedPrompt]:
        """Delete the saved system prompts of this scope's user, or else everyone's, and return them."""
        chosen = f"prompt IS NOT NULL AND {of_user(scope) if scope else 'TRUE'}"
        rows = self._db.rows(f"SELECT scope, id, prompt, prompt_sources FROM sessions WHERE {chosen}")
        self._db.rows(f"UPDATE sessions SET prompt = NULL, prompt_sources = NULL WHERE {chosen}")
        return [SavedPrompt(owner, id, text, PromptSources(*json.loads(sources))) for owner, id, text, sources in rows]

    def drop_prompts_of_users(self, project: Scope) -> None:
        chosen = "prompt IS NOT NULL AND scope GLOB '*/' || ?"
        self._db.rows(f"UPDATE sessions SET prompt = NULL, prompt_sources = NULL WHERE {chosen}", project.key)

    def put_back_prompts(self, prompts: Iterable[SavedPrompt]) -> None:
        with self._db.transaction() as db:
            db.executemany(
                "UPDATE sessions SET prompt = ?3, prompt_sources = ?4 WHERE scope = ?1 AND id = ?2 AND prompt IS NULL",
                [(*prompt[:3], json.dumps(prompt.sources)) for prompt in prompts],
            )

    # What memory has added to each conversation. Its text is in `InjectedLines`.

    def add_injections(self, scope: Scope, session: str, rows: Iterable[InjectionRow], *, in_history: bool) -> None:
        """What does not stay in the conversation's history is recorded only so that the user can see it."""
        now = time.time()
        with self._db.transaction() as db:
            expired = scope.id, now - KEPT_SECONDS
            if db.execute("DELETE FROM injections WHERE scope = ? AND at < ?", expired).rowcount:
                db.execute("DELETE FROM injected_lines WHERE scope = ? AND given_at < ?", expired)
            for row in rows:
                hashes, lines = " ".join(row.hashes) if in_history else "", self._lines.add(scope, row.lines)
                values = scope.id, session, now, row.id, hashes, in_history, row.trigger, json.dumps(lines)
                db.execute("INSERT INTO injections VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)

    def injections(
        self, scope: Scope, session: str, offset: int, limit: int | None
    ) -> list[tuple[str, float, Trigger, str]]:
        """Who was given each that has any text left, when and why, and the numbers of its lines as JSON."""
        return self._db.rows(
            "SELECT session, at, cause, lines FROM injections INDEXED BY injections_session"
            f" WHERE scope = ?1 AND {_WITH_SUBAGENTS} AND at >= ?3"
            " AND EXISTS (SELECT 1 FROM json_each(lines) CROSS JOIN injected_lines ON seq = value)"
            " ORDER BY at, rowid LIMIT coalesce(?4, -1) OFFSET ?5",
            *(scope.id, session, time.time() - KEPT_SECONDS, limit, offset),
        )

    def injections_in_history(self, scope: Scope, session: str) -> list[InjectionRow]:
        """All that the session's model can still see."""
        query = "SELECT id, hashes FROM injections WHERE scope = ? AND session = ? AND is_in_history = 1"
        return [InjectionRow(id, frozenset(hashes.split())) for id, hashes in self._db.rows(query, scope.id, session)]

    def clear_history(self, scope: Scope, session: str) -> None:
        """The model no longer has the conversation so far, so any of it may be injected again."""
        chosen = "scope = ? AND session = ? AND is_in_history = 1"
        self._db.rows(f"UPDATE injections SET is_in_history = 0, hashes = '' WHERE {chosen}", scope.id, session)

    def latest_injections(self, scope: Scope) -> tuple[str, float, list[str | None]] | None:
        """The session that was last given anything, when that was, and the ids that it has had, the latest first."""
        latest = self._db.rows("SELECT session, at FROM injections WHERE scope = ? ORDER BY at DESC LIMIT 1", scope.id)
        if not latest:
            return None
        session, at = latest[0]
        query = "SELECT id FROM injections WHERE scope = ? AND session = ? GROUP BY id ORDER BY max(rowid) DESC"
        return session, at, [id for (id,) in self._db.rows(query, scope.id, session)]

    def forget_injections(self, scope: Scope, ids: Iterable[str]) -> None:
        """A global note may have been injected in any of the user's projects."""
        query = f"DELETE FROM injections WHERE {of_user(scope)} AND id IN (SELECT value FROM json_each(?))"
        self._db.rows(query, json.dumps(list(ids)))

    def _family(self, scope: Scope, session: str, step: str) -> list[str]:
        query = f"WITH RECURSIVE family (id) AS (SELECT ?2 UNION {step} AND scope = ?1) SELECT id FROM family"
        return [id for (id,) in self._db.rows(query, scope.id, session) if id]
