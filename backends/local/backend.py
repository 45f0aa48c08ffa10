"""The local backend. Only the modules that bring in numpy, pydantic or httpx are imported on first use."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._backend.commits import CommitChanges, KnownCommit
from afterword._backend.contract import Backend, BackendContext, HostView, MaintenanceRun, ParsedTranscript
from afterword._errors import AfterwordError
from afterword._records import Listing, Query, Record, Selector, replaced_by
from afterword._system.cached import cached_property
from afterword._system.sqlite import Database
from afterword._system.sqlite_repair import check_database
from afterword._text.strings import plural
from afterword._types import (
    Answer,
    BriefingLine,
    Change,
    Check,
    ConsolidationReport,
    CostEstimate,
    Entry,
    Hit,
    Project,
    SessionInfo,
)
from afterword.backends.local.history import History
from afterword.backends.local.models.llm import BudgetedModel, LanguageModel
from afterword.backends.local.reflection import reflect
from afterword.backends.local.search.embedding import EmbedderLoader, EmbeddingBacklog
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store, bulk
from afterword.backends.local.store.passages import NO_MODEL
from afterword.backends.local.store.transcripts import find_transcript, save_transcript
from afterword.backends.local.summary import lessons, schedule
from afterword.backends.local.summary.changes import newest_changes
from afterword.backends.local.summary.digests import list_sessions
from afterword.backends.local.summary.memory_file import SECONDS_FOR_GIT_IN_A_TURN, MemoryFiles
from afterword.migrations.local import DERIVED_TABLES, LOCAL_SCHEMA

if TYPE_CHECKING:
    from afterword.backends.local.search.searcher import Searcher

_SHORTEST_HASH, _WHOLE_HASH = 7, 40


class LocalBackend(Backend):
    """One project of one user, kept in `local.db` and shown in Markdown files."""

    settings_class = LocalSettings
    settings_section = "memories"
    runs_in_process = True
    record_kinds = frozenset({"note", "turn", "tool", "reset", "session", "commit"})
    tracks_replacements = True
    filters_by_metadata = True
    query_filters = frozenset({"file", "branch", "speaker"})
    needs_maintenance = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._settings: LocalSettings = context.settings
        self._db = Database.shared(context.home / "local.db", LOCAL_SCHEMA, lock_timeout=20)
        self._db.refuse_if_newer()
        self._db.hold(self)
        self._store = Store(self._db, context.scope)
        self._files = MemoryFiles(self._store, context)
        self._model = _named_model(context)
        self._embedder = EmbedderLoader.shared(context.home, self._settings.embedding_model)
        self._connection_number = 0
        self._digested: set[str] = set()  # for `_remedies`, which comes just before the summaries that report on them

    def retain(self, records: Sequence[Record]) -> None:
        self._store.add(records)
        for record in records:
            self._files.remove_lines(replaced_by(record), in_favour_of=record.id)

    def recall(self, query: Query) -> list[Hit]:
        self._drop_stale_caches()
        self._files.follow_edits()
        return self._history().search(query, self._searcher.search)

    def forget(self, selector: Selector) -> list[str]:
        return self._forget_many([selector])

    def _forget_many(self, selectors: Sequence[Selector]) -> list[str]:
        ids = self._files.forget([replace(each, id=self._id_of(each.id)) if each.id else each for each in selectors])
        if ids:
            self._store.passages.scrub()
        return ids

    def _unsupported(self, lines: Mapping[int, tuple[str, Sequence[str]]]) -> list[int]:
        return self._files.current_briefing().unsupported(lines)

    def _follow_edits(self) -> None:
        self._files.follow_edits()

    def _hidden(self) -> dict[str, float]:
        return {note.id: note.edited_at or 0 for note in self._store.notes.edited() if note.hidden}

    def _commits(self) -> list[KnownCommit] | None:
        """An assistant's talk is not about the repository that its program happens to run in."""
        return None if self._settings.profile == "assistant" else self._store.commits.known()

    def _save_commits(self, changes: CommitChanges) -> list[str]:
        return self._store.commits.save(changes)

    def _drop_commits(self) -> bool:
        if had_any := self._store.commits.clear():
            self._store.passages.scrub()
        return had_any

    def _commit_makers(self) -> dict[str, set[str]]:
        return self._store.commits.makers()

    def _users(self) -> list[str]:
        known = bulk.all_projects(self._db) if self._db.path.exists() else []
        return [each.user for each in known if each.user and each.key == self.context.scope.key]

    def erase_user(self) -> None:
        if self._db.path.exists() or self._files.folder.exists():
            self._files.erase_user()
            self._store.passages.scrub(is_thorough=True)

    def list_projects(self) -> list[Project]:
        return bulk.project_sizes(self._store) if self._db.path.exists() else []

    def erase_project(self) -> None:
        self._files.erase_project()
        self._store.passages.scrub()

    def export(self) -> Iterator[Record]:
        self._files.follow_edits()
        return bulk.export(self._store)

    def reflect(self, query: Query) -> Answer:
        return reflect(query.text, self.recall(query), self._for_a_direct_call(self._model) if self._model else None)

    def briefing(self) -> str:
        return self._files.briefing()[0]

    def _briefing_with_sources(self) -> tuple[str, dict[str, list[str]]]:
        return self._files.briefing()

    def _briefing_lines(self, host: HostView | None) -> list[BriefingLine]:
        self._files.follow_edits()
        return self._files.current_briefing(host).lines()

    def _objections(self, texts: Mapping[str, datetime | None], host: HostView | None) -> dict[str, str]:
        checkout = self._files.checkout(host, SECONDS_FOR_GIT_IN_A_TURN)
        return {
            text: checkout.objection(text, checkout.gone(text, at.timestamp() if at else 0))
            for text, at in texts.items()
        }

    def _changes(self, listing: Listing) -> list[Change]:
        self._files.follow_edits()
        self._files.digests.update()
        return newest_changes(self._store, listing)

    def _briefing_files(self) -> list[Path]:
        return self._files.briefing_inputs()

    def _remedies(self) -> dict[str, list[Hit]]:
        self._digested |= self._files.digests.update()
        return lessons.by_cue(self._store)

    def _file_notes(self, query: Query) -> dict[str, list[Hit]]:
        history, found = self._history(), self._searcher.file_notes(query)
        return {path: kept for path, hits in found.items() if (kept := history.labelled(hits, only_current=True))}

    def briefing_sources(self) -> dict[str, list[str]]:
        self._files.follow_edits()
        return self._files.current_briefing().sources()

    def list_entries(self, listing: Listing) -> list[Entry]:
        if listing.session:  # One conversation is not worth rewriting the files for.
            self._files.follow_edits()
            self._files.digests.update()
        else:
            self._files.publish()
        return self._store.entries(listing)

    def get_entry(self, id: str, context: int) -> Entry | None:
        self._files.follow_edits()
        stored = self._store.entry(id, context) or self._history().entry(self._id_of(id))
        return stored or self._files.current_briefing().entries().get(id)

    def list_sessions(self, listing: Listing) -> list[SessionInfo]:
        self._files.follow_edits()
        self._files.digests.update()
        return list_sessions(self._store, listing)

    def find_ids(self, start: str) -> dict[str, datetime]:
        self._files.follow_edits()
        lines = {id: each.at for id, each in self._files.current_briefing().entries().items() if id.startswith(start)}
        return self._store.records.ids_starting(start) | lines | self._commits_by_hash(start)

    def find_session_ids(self, start: str) -> dict[str, datetime]:
        return self._store.records.session_ids_starting(start)

    def similar_notes(self, text: str, count: int) -> list[Hit]:
        self._drop_stale_caches()
        return self._searcher.similar_notes(text, count)

    def status(self) -> dict[str, str]:
        self._files.follow_edits()
        records, summary = self._store.records, self._files.summary_path
        details = {
            "stored": f"{plural(records.count('note'), 'note')}, {plural(records.count('turn'), 'message')}",
            "summary": str(summary) if summary.exists() else "none yet",
            "engine": self._model.name if self._model else "extractive",
            "search": self._describe_search(),
        }
        if commits := records.count("commit"):
            details["stored"] += f", {plural(commits, 'commit')}"
        if self._history().is_unreadable():
            details["commits"] = "not read, since git is missing or refuses this repository"
        if warning := self._store.editions.latest().warning:
            details["MEMORY.md"] = warning
        if self._model:
            details |= schedule.model_status(self._store, self._model, self._settings)
        return details

    def check_health(self, repair: bool) -> list[Check]:
        checks = check_database(self._db, repair=repair, derived_tables=DERIVED_TABLES)
        embedder = self._embedder
        works = embedder.is_disabled or embedder.get(retry=True) is not None
        checks.append(Check("embedding model", "ok" if works else "fault", embedder.fault or embedder.name))
        checks.append(self._check_language_model())
        if repair:
            checks += self._repair()
        if self._db.path.exists() and checks[0].verdict != "fault":
            self._files.follow_edits()
            if warning := self._store.editions.latest().warning:
                checks.append(Check("MEMORY.md", "warning", warning))
        return checks

    def close(self) -> None:
        self._db.release(self)

    def save_transcript(self, transcript: ParsedTranscript) -> bool:
        self._files.follow_edits()
        save_transcript(self._store, transcript)
        return True

    def find_transcript(self, path: Path, signature: str) -> ParsedTranscript | None:
        return find_transcript(self._store, path, signature)

    def estimate_cost(self, records: Sequence[Record]) -> CostEstimate | None:
        if not self._model:
            return None
        from afterword.backends.local.summary.model_run import estimate

        self._model.check_installed()
        return estimate(self._store, self._model, self._settings)

    def update_summaries(self, run: MaintenanceRun, sessions: Sequence[str]) -> ConsolidationReport:
        files, store, model = self._files, self._store, self._model
        report = ConsolidationReport()
        changed, self._digested = files.publish() | self._digested, set()
        if run.is_explicit:
            files.digests.restore_missing()
        if run.is_explicit and not run.use_model:
            store.sessions.mark_declined(sessions)
        if model and run.use_model and self._settings.max_calls_per_run:
            read = self._run_model(model, run)
            changed |= read or set()
            if read is None:
                report.problems.append("Another run is asking the model about this project. Try again when it ends.")
            if problem := store.briefing.state().reason:
                report.problems.append(problem)
        if files.summary_path.exists():
            report.summaries.append(files.summary_path)
        for session in sessions:
            path = files.digests.path(session)
            row = store.sessions.get(session)
            report.sessions.append(schedule.session_result(row, session, path, model, session in changed))
        return report

    def update_index(self, run: MaintenanceRun) -> bool:
        self._drop_stale_caches()
        if not self._embedding_backlog.embed_all(run):
            return False
        has_vectors = not (self._embedder.is_disabled or self._embedding_backlog.exceeds(0))
        model = self._embedder.name if has_vectors else NO_MODEL
        while self._store.passages.can_fill_a_page(model):
            from afterword.backends.local.search.pages import pack_next

            if run.must_stop or not pack_next(self._store, model):
                return False
        return True

    def _history(self) -> History:
        return History(self._store, self.context._folder, self.context._sanitizer)

    def _commits_by_hash(self, start: str) -> dict[str, datetime]:
        return self._store.commits.ids_with_hash(start) if len(start) >= _SHORTEST_HASH else {}

    def _id_of(self, name: str) -> str:
        """A commit's whole hash stands for its record."""
        return next(iter(self._commits_by_hash(name)), name) if len(name) >= _WHOLE_HASH else name

    def _repair(self) -> list[Check]:
        self._files.follow_edits()
        changed = bulk.redact_again(self._db, self.context._sanitizer.redacted)
        self._store.invalidate_derived_data()
        self._files.rewrite()
        if changed:
            for project in bulk.all_projects(self._db):
                self._files.of_project(project).rewrite()
        self._store.passages.scrub()
        self.update_index(MaintenanceRun(is_explicit=True))
        return [
            Check("redaction", "ok", f"Removed secrets from {plural(changed, 'stored text')}."),
            Check("repair", "ok", "Rebuilt the search index, the digests and the summaries."),
        ]

    def _drop_stale_caches(self) -> None:
        """If the database was deleted or repaired while it was open, the search index in memory is of the old one."""
        number = self._db.connection_number()
        if number != self._connection_number:
            self._connection_number = number
            for name in ("_searcher", "_embedding_backlog"):
                vars(self).pop(name, None)

    def _run_model(self, model: LanguageModel, run: MaintenanceRun) -> set[str] | None:
        """Return the sessions that the model read, or None if another run kept the project."""
        read: set[str] | None = set()
        if run.is_explicit or schedule.has_work(self._store, model):
            from afterword.backends.local.summary.model_run import run_model

            try:
                read = run_model(self._store, self._files, self._settings, model, run)
            finally:
                self._files.publish()
        was_cut_short = (read is None or run.must_stop) and schedule.has_work(self._store, model)
        run.next_work_at = time.time() if was_cut_short else schedule.next_work_at(self._store, model)
        return read

    def _for_a_direct_call(self, model: LanguageModel) -> BudgetedModel:
        """The model without the limits of a maintenance run, for a call that a user is waiting for.

        The daily limit and any pause still apply, and so does turning memory off.
        """
        unlimited = replace(self._settings, max_calls_per_run=sys.maxsize, max_seconds_per_run=sys.maxsize)
        run = MaintenanceRun(is_cancelled=lambda: not self.context.is_on())
        return BudgetedModel(model, self._store.usage, run, unlimited)

    def _check_language_model(self) -> Check:
        if not self._model:
            return Check("language model", "ok", "none, so the briefing has only what is known for sure")
        try:
            self._store.usage.resume(self._model.name)
            self._for_a_direct_call(self._model).check()
        except AfterwordError as error:
            return Check("language model", "fault", str(error))
        return Check("language model", "ok", f"{self._model.name}. {self._model.who_pays()}")

    def _describe_search(self) -> str:
        if self._embedder.is_disabled:
            return "keywords only"
        waiting = self._embedding_backlog.count()
        backlog = f", {plural(waiting, 'passage')} to embed" if waiting else ""
        return self._embedder.fault or f"keywords and {self._embedder.name}{backlog}"

    @cached_property
    def _embedding_backlog(self) -> EmbeddingBacklog:
        return EmbeddingBacklog(self._store, self._embedder)

    @cached_property
    def _searcher(self) -> Searcher:
        from afterword.backends.local.search.searcher import Searcher

        store, folder, sanitizer = self._store, self.context._folder, self.context._sanitizer

        def is_reverted(record: Record, text: str) -> bool:
            return History(store, folder, sanitizer).is_reverted(record, text)

        return Searcher(store, self._embedder, self._embedding_backlog, self._settings.profile, folder, is_reverted)


def _named_model(context: BackendContext) -> LanguageModel | None:
    if not context.model and context.settings.model.lower() in ("extractive", "none"):
        return None
    from afterword.backends.local.models.engines import language_model  # It stands in front of httpx and llama.cpp.

    return language_model(context)
