"""The local backend: a store, with a summariser and a search that load only when they are used.

A capturing hook needs neither, and must not pay for their imports.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._contract import BackendContext, Query, Record, Selector
from afterword._database import Database
from afterword._errors import AfterwordError
from afterword._harness import OWN_REQUEST
from afterword._prompt import short_session
from afterword._scope import Scope
from afterword._summarising import Allowance, Consolidation, Digest, Reading, SummarisingBackend
from afterword._text import plural
from afterword._types import Answer, Hit
from afterword.backends.local.models.language import language_model
from afterword.backends.local.models.optional import embedding_model, reranking_model
from afterword.migrations.database import LOCAL_MIGRATIONS

if TYPE_CHECKING:
    from afterword.backends.local.search.searcher import Searcher
    from afterword.backends.local.search.vectors import Vectors
    from afterword.backends.local.store import Store
    from afterword.backends.local.summary.memory_file import Notebook

_SESSIONS_SHOWN = 5


class LocalBackend(SummarisingBackend):
    _nearby = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._settings = context._settings.memories
        self._db = Database(context.home / "local.db", LOCAL_MIGRATIONS, patience=20)
        self._db.refuse_if_newer()
        self._model = language_model(context)
        self._embedding = embedding_model(context.home, self._settings.embedding_model)
        self._reranking = reranking_model(context.home, self._settings.rerank_model)
        self._consolidating = threading.Lock()

    def retain(self, records: Sequence[Record]) -> None:
        self._store.add(records)
        for session in {record.session for record in records if record.kind == "reset" and record.session}:
            if self._notebook.digests.path(session).exists():  # The very next turn is briefed, so this cannot wait.
                self._notebook.digests.save(session, [])
                self._notebook.publish()

    def recall(self, query: Query) -> list[Hit]:
        self._notebook.follow_edits()
        return self._searcher.search(query)

    def reflect(self, query: Query) -> Answer:
        from afterword.backends.local.reflection import reflect

        return reflect(query.text, self.recall(query), self._model)

    def forget(self, selector: Selector) -> list[str]:
        shared_before = self._store.count_global()
        ids = self._notebook.remove(selector)
        for notebook in self._notebook.others() if self._store.count_global() < shared_before else ():
            notebook.publish()
        if ids:
            self._store.scrub()
        return ids

    def export(self) -> Iterator[Record]:
        self._notebook.follow_edits()
        return self._store.export()

    def briefing(self) -> str:
        return self._notebook.briefing()

    def status(self) -> dict[str, str]:
        store, waiting = self._store, self._vectors.waiting()
        embedding = self._embedding.name + (f", {plural(waiting, 'passage')} to embed" if waiting else "")
        pending = [
            row[0]
            for row in self._db.rows("SELECT id FROM sessions WHERE scope = ? AND revision > digested", store.scope)
        ]
        details = {
            "stored": f"{plural(store.count('note'), 'note')}, {plural(store.count('turn'), 'message')}",
            "summary": str(self._notebook.summary_path) if self._notebook.summary_path.exists() else "none yet",
            "engine": self._model.name if self._model else "extractive",
            "search": self._embedding.fault
            or ("keywords only" if self._embedding.is_disabled else f"keywords and {embedding}"),
            "reranking": self._reranking.fault,
            "not digested": "\n".join(
                f"{short_session(name)}: {self.digest_of(name).waiting}" for name in pending[:_SESSIONS_SHOWN]
            )
            + (f"\nand {len(pending) - _SESSIONS_SHOWN} more" if len(pending) > _SESSIONS_SHOWN else ""),
        }
        return {label: value for label, value in details.items() if value}

    def _warm_up(self) -> None:
        _ = self._store

    def close(self) -> None:
        self._db.close()

    def known_file(self, path: Path, signature: str) -> tuple[Scope, list[str]] | None:
        from afterword.backends.local.absorption import known_file

        return known_file(self._store, path, signature)

    def absorb(self, reading: Reading) -> None:
        from afterword.backends.local.absorption import absorb

        absorb(self._store, reading)

    def consolidate(self, allowance: Allowance) -> Consolidation:
        from afterword.backends.local.summary.jobs import Run

        with self._consolidating:  # so that a flush waits for the run that is under way
            notebook = self._notebook
            notebook.follow_edits()
            digested = Run(
                self._store, notebook.digests, self._settings, self._model, allowance
            ).digest_changed_sessions()
            notebook.digests.restore_missing()
            notebook.publish()
        return Consolidation(digested, notebook.summary_path if notebook.summary_path.exists() else None)

    def digest_of(self, session: str) -> Digest:
        path = self._notebook.digests.path(session)
        for job in self._db.rows("SELECT * FROM sessions WHERE scope = ? AND id = ?", self._store.scope, session):
            waits = job["due"] > time.time() and not job["lease"]
            due = (
                f"after {datetime.fromtimestamp(job['due'], UTC).astimezone():%H:%M:%S}" if waits else "at the next run"
            )
            waiting = (
                f"{(job['reason'] or 'it has new turns').rstrip('.')}; due {due}"
                if job["revision"] > job["digested"]
                else None
            )
            return Digest(path if path.exists() else None, job["written_by"], waiting)
        return Digest(None)

    def index(self, allowance: Allowance) -> bool:
        total = self._vectors.waiting() if allowance.progress else 0

        def keep_going(done: int) -> bool:
            if total:
                allowance.report("Embedding", done, total)
            return time.monotonic() < allowance.deadline and not allowance.cancelled()

        return self._vectors.catch_up(self._embedding.get, keep_going)

    def listing(self) -> list[tuple[str, Hit]]:
        from afterword.backends.local.supersession import listing

        self._notebook.follow_edits()
        return listing(self._store)

    def check_models(self) -> dict[str, tuple[bool, str]]:
        embedding = self._embedding
        works = embedding.is_disabled or embedding.get(retry=True) is not None
        checks = {"embedding model": (works, embedding.fault or embedding.name)}
        try:
            if self._model:
                self._model.ask(f"{OWN_REQUEST}\nReply with one word: ready")
            checks["language model"] = True, self._model.name if self._model else "none; summaries are extractive"
        except AfterwordError as error:
            checks["language model"] = False, str(error)
        return checks

    def rebuild(self) -> None:
        with self._db.transaction() as db:
            self._store.rederive()
            db.execute("DELETE FROM replies WHERE scope = ? AND reply = '{}'", (self._store.scope,))
            db.execute(
                "UPDATE sessions SET revision = revision + 1, lease = NULL, due = 0 WHERE scope = ?",
                (self._store.scope,),
            )
            db.execute("UPDATE editions SET made_from = '' WHERE scope = ?", (self._store.scope,))

    @cached_property
    def _store(self) -> Store:
        from afterword.backends.local.store import Store

        return Store(self._db, self.context.scope)

    @cached_property
    def _notebook(self) -> Notebook:
        from afterword.backends.local.summary.memory_file import Notebook

        return Notebook(self.context.home, self._store, self.context._settings)

    @cached_property
    def _vectors(self) -> Vectors:
        from afterword.backends.local.search.vectors import Vectors

        return Vectors(self._store, self._embedding.name)

    @cached_property
    def _searcher(self) -> Searcher:
        from afterword.backends.local.search.searcher import Searcher

        return Searcher(self._store, self._vectors, self._embedding, self._reranking)
