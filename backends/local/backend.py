"""The local backend: a store, with a summariser and a search that load only when they are used.

A capturing hook needs neither, and must not pay for their imports.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._backend.contract import BackendContext, Query, Record, Selector
from afterword._backend.summaries import (
    Consolidation,
    CostEstimate,
    Digest,
    MaintenanceRun,
    ParsedTranscript,
    SummarisingBackend,
)
from afterword._errors import AfterwordError
from afterword._scope import Scope
from afterword._system.sqlite import Database
from afterword._text.injected import OWN_REQUEST
from afterword._text.render import short_session
from afterword._text.strings import plural
from afterword._types import Answer, Hit
from afterword.backends.local.models.optional import embedding_model, reranking_model
from afterword.backends.local.models.spec import language_model
from afterword.migrations.database import LOCAL_MIGRATIONS

if TYPE_CHECKING:
    from afterword.backends.local.models.budget import BudgetedModel
    from afterword.backends.local.models.llm import LanguageModel
    from afterword.backends.local.search.searcher import Searcher
    from afterword.backends.local.search.vectors import Vectors
    from afterword.backends.local.store import Store
    from afterword.backends.local.summary.memory_file import MemoryFiles

_SESSIONS_SHOWN = 5


class LocalBackend(SummarisingBackend):
    _runs_in_process = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._settings = context._settings.memories
        self._db = Database(context.home / "local.db", LOCAL_MIGRATIONS, lock_timeout=20)
        self._db.refuse_if_newer()
        self._model = language_model(context)
        self._embedding = embedding_model(context.home, self._settings.embedding_model)
        self._reranking = reranking_model(context.home, self._settings.rerank_model)
        self._consolidating = threading.Lock()

    def retain(self, records: Sequence[Record]) -> None:
        self._store.add(records)

    def recall(self, query: Query) -> list[Hit]:
        self._files.follow_edits()
        return self._searcher.search(query)

    def reflect(self, query: Query) -> Answer:
        from afterword.backends.local.reflection import reflect

        return reflect(query.text, self.recall(query), self._for_a_direct_call(self._model) if self._model else None)

    def forget(self, selector: Selector) -> list[str]:
        records = self._store.records
        global_before = records.count_global()
        ids = self._files.forget(selector)
        if records.count_global() < global_before:
            for files in self._files.of_other_projects():
                files.publish()
        if ids:
            records.scrub()
        return ids

    def export(self) -> Iterator[Record]:
        from afterword.backends.local.store.export import export

        self._files.follow_edits()
        return export(self._store)

    def briefing(self) -> str:
        return self._files.briefing()

    def status(self) -> dict[str, str]:
        records, waiting = self._store.records, self._vectors.waiting()
        embedding = self._embedding.name + (f", {plural(waiting, 'passage')} to embed" if waiting else "")
        details = {
            "stored": f"{plural(records.count('note'), 'note')}, {plural(records.count('turn'), 'message')}",
            "summary": str(self._files.summary_path) if self._files.summary_path.exists() else "none yet",
            "engine": self._model.name if self._model else "extractive",
            "search": self._embedding.fault
            or ("keywords only" if self._embedding.is_disabled else f"keywords and {embedding}"),
            "reranking": self._reranking.fault,
            **(self._model_status(self._model) if self._model else {}),
        }
        return {label: value for label, value in details.items() if value}

    def _warm_up(self) -> None:
        _ = self._store

    def _interrupt(self) -> None:
        if self._model:
            self._model.interrupt()

    def close(self) -> None:
        self._db.close()

    def known_file(self, path: Path, signature: str) -> tuple[Scope, list[str]] | None:
        from afterword.backends.local.store.transcripts import known_file

        return known_file(self._store, path, signature)

    def save_transcript(self, reading: ParsedTranscript) -> None:
        from afterword.backends.local.store.transcripts import save_transcript

        self._files.follow_edits()
        save_transcript(self._store, reading)

    def estimate(self) -> CostEstimate | None:
        if not self._model:
            return None
        from afterword.backends.local.summary.model_run import estimate

        self._model.check_installed()
        return estimate(self._store, self._model, self._settings)

    def consolidate(self, run: MaintenanceRun) -> Consolidation:
        from afterword.backends.local.summary import schedule

        files, store, model = self._files, self._store, self._model
        result = Consolidation(files.publish())
        if run.is_explicit:
            files.digests.restore_missing()
        if model and run.calls:
            with self._consolidating:  # so that a flush waits for the run that is under way
                if run.is_explicit or schedule.has_work(store, model):
                    from afterword.backends.local.summary.model_run import ModelRun

                    try:
                        result.digested |= ModelRun(store, files.digests, self._settings, model, run).run()
                    finally:
                        files.publish()
            result.next_at, result.problem = schedule.next_work_at(store, model), store.briefing.state().reason
        result.summary = files.summary_path if files.summary_path.exists() else None
        return result

    def digest_of(self, session: str) -> Digest:
        from afterword.backends.local.summary.digests import engine_of
        from afterword.backends.local.summary.schedule import why_waiting

        path, row = self._files.digests.path(session), self._store.sessions.get(session)
        if not row or not path.exists():
            return Digest(None)
        is_waiting = row.revision > row.mapped_revision or row.reason
        return Digest(path, engine_of(row), why_waiting(row, self._model) if self._model and is_waiting else None)

    def record(self, id: str) -> Record | None:
        self._files.follow_edits()
        return next(iter(self._store.records.selected(Selector(id=id))), None)

    def closest_notes(self, text: str, count: int) -> list[Hit]:
        return self._searcher.closest_notes(text, count)

    def index(self, run: MaintenanceRun) -> bool:
        total = self._vectors.waiting() if run.progress else 0

        def keep_going(done: int) -> bool:
            if total:
                run.report("Embedding", done, total)
            return time.monotonic() < run.deadline and not run.cancelled()

        return self._vectors.catch_up(self._embedding.get, keep_going)

    def listing(self) -> list[tuple[str, Hit]]:
        self._files.publish()
        return self._store.listing()

    def check_models(self) -> dict[str, tuple[bool, str]]:
        from afterword.backends.local.store.usage import ModelUsage

        embedding = self._embedding
        works = embedding.is_disabled or embedding.get(retry=True) is not None
        checks = {"embedding model": (works, embedding.fault or embedding.name)}
        if not self._model:
            return checks | {"language model": (True, "none, so the briefing has only what is known for sure")}
        try:
            ModelUsage(self._db).resume(self._model.name)
            self._for_a_direct_call(self._model).ask(f"{OWN_REQUEST}\nReply with one word: ready", None, str)
        except AfterwordError as error:
            return checks | {"language model": (False, str(error))}
        return checks | {"language model": (True, f"{self._model.name}. {self._model.who_pays()}")}

    def rebuild(self) -> None:
        self._files.follow_edits()
        self._store.invalidate_derived_data()

    def _for_a_direct_call(self, model: LanguageModel) -> BudgetedModel:
        """Someone is waiting for the answer, so only the daily cap and a pause apply."""
        from afterword.backends.local.models.budget import BudgetedModel
        from afterword.backends.local.store.usage import ModelUsage

        unlimited = MaintenanceRun(calls=sys.maxsize, deadline=math.inf)
        return BudgetedModel(model, ModelUsage(self._db), unlimited, self._settings.max_calls_per_day)

    def _model_status(self, model: LanguageModel) -> dict[str, str | None]:
        from afterword.backends.local.models.budget import describe_pause
        from afterword.backends.local.store.usage import ModelUsage
        from afterword.backends.local.summary.schedule import why_waiting

        usage, waiting = ModelUsage(self._db), self._store.sessions.unmapped()
        pause, calls = usage.current_pause(model.name), usage.calls_today(model.name)
        lines = [f"{short_session(row.id)}: {why_waiting(row, model)}" for row in waiting[:_SESSIONS_SHOWN]]
        if len(waiting) > _SESSIONS_SHOWN:
            lines.append(f"and {len(waiting) - _SESSIONS_SHOWN} more")
        return {
            "calls today": f"{calls} of {self._settings.max_calls_per_day}" if model.is_metered else None,
            "model paused": describe_pause(pause) if pause else None,
            "not digested": "\n".join(lines),
            "briefing not rewritten": self._store.briefing.state().reason,
        }

    @cached_property
    def _store(self) -> Store:
        from afterword.backends.local.store import Store

        return Store(self._db, self.context.scope)

    @cached_property
    def _files(self) -> MemoryFiles:
        from afterword.backends.local.summary.memory_file import MemoryFiles

        return MemoryFiles(self.context.home, self._store, self.context._settings)

    @cached_property
    def _vectors(self) -> Vectors:
        from afterword.backends.local.search.vectors import Vectors

        return Vectors(self._store, self._embedding.name)

    @cached_property
    def _searcher(self) -> Searcher:
        from afterword.backends.local.search.searcher import Searcher

        return Searcher(self._store, self._vectors, self._embedding, self._reranking)
