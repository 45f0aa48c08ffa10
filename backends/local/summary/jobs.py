"""Digest the sessions that changed: leased, so that workers share a backlog, and cached, so that a run resumes."""

import json
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from afterword._errors import UnavailableError
from afterword._files import file_lock
from afterword._settings.schema import LocalSettings
from afterword._summarising import Allowance
from afterword._text import fingerprint
from afterword.backends.local.models.language import LanguageModel, Schema
from afterword.backends.local.store import Store
from afterword.backends.local.summary.digests import Digests, note_from_row
from afterword.backends.local.summary.engines import Engine, ModelEngine

_FAILURES_IN_A_ROW = 3
_ACROSS_SESSIONS = ""
OUT_OF_BUDGET = "the run's budget ran out (memories.maxCallsPerRun, memories.maxSecondsPerRun)"


class Run:
    """One worker's pass over one project."""

    def __init__(
        self, store: Store, digests: Digests, settings: LocalSettings, model: LanguageModel | None, allowance: Allowance
    ) -> None:
        self._store, self._db, self._digests = store, store.db, digests
        self._settings, self._model, self._allowance = settings, model, allowance
        self._token = os.urandom(8).hex()
        self._recipe = (
            f"{settings.digest_max_chars} {f'{model.name} {settings.context_window}' if model else 'extractive'}"
        )
        self._failures: list[str] = []
        self._unfinished: str | None = None
        self._requests: set[str] = set()

    def digest_changed_sessions(self) -> set[str]:
        due = self._due()
        if not due:
            return set()
        try:
            with file_lock(self._sign_of_life(self._token), wait=0):
                digested = set()
                for done, session in enumerate(due):
                    self._allowance.report("Digesting", done, len(due))
                    if self._allowance.cancelled():
                        break
                    if (job := self._lease(session)) and self._digest(job):
                        digested.add(session)
                if digested:
                    self._review_across_sessions()
                return digested
        finally:
            with suppress(OSError):
                self._sign_of_life(self._token).unlink()

    def _due(self, session: str | None = None) -> list[str]:
        """A digest that a model wrote is not redone merely because this run has no model."""
        query = (
            f"SELECT id FROM sessions WHERE scope = ?1 AND {'id = ?5' if session else '?5 IS NULL'}"
            " AND (revision > digested OR (recipe != ?2 AND (?3 OR recipe LIKE '% extractive')))"
            " AND (due <= ?4 OR lease IS NOT NULL) ORDER BY last_at DESC"
        )
        now = float("inf") if self._allowance.retry_now else time.time()
        return [
            row[0] for row in self._db.rows(query, self._store.scope, self._recipe, bool(self._model), now, session)
        ]

    def _lease(self, session: str) -> sqlite3.Row | None:
        with self._db.transaction():
            if not self._due(session):
                return None
            job: sqlite3.Row = self._db.rows(
                "SELECT * FROM sessions WHERE scope = ? AND id = ?", self._store.scope, session
            )[0]
            if job["lease"] and job["due"] > time.time() and self._is_alive(job["lease"]):
                return None
            self._db.rows(
                "UPDATE sessions SET lease = ?, due = ?, reason = 'another run is digesting it'"
                " WHERE scope = ? AND id = ?",
                *(self._token, time.time() + self._settings.stage1_lease_seconds, self._store.scope, session),
            )
        return job

    def _digest(self, job: sqlite3.Row) -> bool:
        """When the model cannot finish, a digest is still written from what there is, and the job stays due."""
        session = job["id"]
        engine = self._engine(session)
        if time.monotonic() > self._allowance.deadline:
            self._unfinished, notes = OUT_OF_BUDGET, None
        else:
            notes = self._digests.summarise(session, job["reset_at"], engine)
        retry_at = time.time() + self._settings.stage1_retry_delay_seconds if self._unfinished and self._failures else 0
        with self._db.transaction():
            if (
                not self._db.rows(
                    "UPDATE sessions SET lease = NULL, due = ?, reason = ? WHERE scope = ? AND id = ?"
                    " AND lease = ? RETURNING 1",
                    *(retry_at, self._unfinished, self._store.scope, session, self._token),
                )
                or notes is None
            ):
                return False
            self._db.rows(
                "UPDATE sessions SET digested = ?, recipe = ?, written_by = ? WHERE scope = ? AND id = ?",
                *(job["revision"] - bool(self._unfinished), self._recipe, engine.credit, self._store.scope, session),
            )
            self._digests.save(session, notes)
            self._drop_unused_replies(session)
        return True

    def _review_across_sessions(self) -> None:
        rows = self._digests.recent_notes() if self._model else []
        if len({row["session"] for row in rows}) > 1:
            notes = {note_from_row(row): row["seq"] for row in rows}
            outdated = self._engine(_ACROSS_SESSIONS).outdated(list(notes), self._settings.digest_max_chars)
            with self._db.transaction() as db:
                db.executemany("UPDATE records SET outdated = 1 WHERE seq = ?", [(notes[note],) for note in outdated])
                self._drop_unused_replies(_ACROSS_SESSIONS)

    def _engine(self, session: str) -> Engine:
        self._unfinished, self._requests = None, set()
        if not (model := self._model):
            return Engine()
        return ModelEngine(
            model,
            lambda prompt, schema, sift: self._ask(model, session, prompt, schema, sift),
            lambda done, total: self._allowance.report("Chunks of this session", done, total),
        )

    def _ask(
        self, model: LanguageModel, session: str, prompt: str, schema: Schema, sift: Callable[[str], dict[str, Any]]
    ) -> dict[str, Any] | None:
        allowance, key = self._allowance, (self._store.scope, session, fingerprint(model.name, prompt, length=32))
        self._requests.add(key[2])
        if cached := self._db.value("SELECT reply FROM replies WHERE scope = ? AND session = ? AND request = ?", *key):
            return dict(json.loads(cached))
        if len(self._failures) >= _FAILURES_IN_A_ROW:
            self._unfinished = self._failures[-1]
        elif allowance.spent >= allowance.calls or time.monotonic() > allowance.deadline or allowance.cancelled():
            self._unfinished = OUT_OF_BUDGET
        else:
            allowance.spent += 1
            forgotten = self._forgotten_count()
            try:
                result = sift(model.ask(prompt, schema))
            except UnavailableError as error:
                self._failures.append(str(error))
                self._unfinished = str(error)
                return None
            self._failures.clear()
            with self._db.transaction() as db:
                if forgotten == self._forgotten_count():  # or the cache could bring back what was just forgotten
                    db.execute("REPLACE INTO replies VALUES (?, ?, ?, ?)", (*key, json.dumps(result)))
                db.execute(
                    "UPDATE sessions SET due = ? WHERE lease = ?",
                    (time.time() + self._settings.stage1_lease_seconds, self._token),
                )
            return result
        return None

    def _forgotten_count(self) -> int:
        return int(self._db.value("SELECT count(*) FROM forgotten WHERE scope = ?", self._store.scope))

    def _drop_unused_replies(self, session: str) -> None:
        if self._model and not self._unfinished:
            self._db.rows(
                "DELETE FROM replies WHERE scope = ? AND session = ? AND request NOT IN (SELECT value"
                " FROM json_each(?))",
                *(self._store.scope, session, json.dumps(list(self._requests))),
            )

    def _sign_of_life(self, token: str) -> Path:
        return self._db.path.parent / "run" / f"worker-{token}.lock"

    def _is_alive(self, token: str) -> bool:
        """A killed worker's lock dies with it, so its job need not wait for the lease to end."""
        with file_lock(self._sign_of_life(token), wait=0) as won:
            pass
        if won:
            self._sign_of_life(token).unlink(missing_ok=True)
        return not won
