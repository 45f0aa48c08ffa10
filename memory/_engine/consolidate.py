"""Read transcript files into the projects that they were recorded in, with those projects' commits, and summarise."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from afterword._backend.contract import ParsedTranscript
from afterword._engine.engine import Engine
from afterword._engine.handle import Handle, log
from afterword._engine.ingest import Admitted, Ingest, TranscriptFile, survey
from afterword._engine.policy import Visit
from afterword._errors import InputError, UnavailableError
from afterword._projects import exclusion_of_project
from afterword._records import Record
from afterword._scope import Scope
from afterword._settings.exclude import Exclusion, exclusion_of
from afterword._settings.load import StrPath
from afterword._text.strings import fingerprint, plural
from afterword._types import ConsolidationReport, CostEstimate, SessionResult
from afterword.transcripts import READER_VERSION, read_transcript, size_and_time
from afterword.transcripts.codex_files import listing_once
from afterword.transcripts.discovery import Problems, ProjectFinder, discover, expand

_DELIVERY_SECONDS = 600
_MOST_COPIES_IN_MEMORY = 50  # Any others are read again when their turn comes.


def consolidate(
    engine: Engine,
    scope: Scope,
    paths: StrPath | Iterable[StrPath] | None,
    *,
    one_project: bool,
    approve: Callable[[CostEstimate], bool] | None,
) -> ConsolidationReport:
    if inspect.iscoroutinefunction(approve):
        raise InputError("approve must be an ordinary function, not an async one. It is called on a thread.")
    handle = engine.open_or_raise(scope)
    if engine.exclusion:
        log.warning("This project is excluded, so no transcript was read: %s.", engine.exclusion)
        named = [] if paths is None else expand(_checked_paths(paths), {})
        return ConsolidationReport(sessions=[_excluded(file, engine.exclusion) for file in named])
    if not handle.is_on:
        log.warning("Memory is off, so no transcript was read. Open it with backend='local'.")
        return ConsolidationReport()
    finder = ProjectFinder(engine.options.cwd, engine.home, handle.settings.exclusions)
    problems: Problems = {}
    with ExitStack() as handles, listing_once():
        files = discover(finder, problems) if paths is None else expand(_checked_paths(paths), problems)
        # What an earlier release did not know is counted again as the files are read.
        engine.store.set_unknown_shapes(engine.home, "", {}, READER_VERSION)
        consolidation = _Consolidation(engine, handle, finder, handles, one_project=one_project)
        consolidation.read_all(files)
        consolidation.read_commits(of_own_project=paths is None)
        estimate = consolidation.estimate_cost()
        is_declined = estimate and approve and not approve(estimate)
        consolidation.queue_records(is_approved=not is_declined)
        report = consolidation.summarise(use_model=not is_declined)
    report.model = estimate.model if estimate else None
    report.sessions = [consolidation.results[file] for file in files]
    report.sessions += [SessionResult(source=path, status="skipped", detail=why) for path, why in problems.items()]
    return report


class _Unsent(NamedTuple):
    """A transcript that its backend did not take whole. It waits here until the cost of its records is approved."""

    file: Path
    handle: Handle
    ingest: Ingest
    records: Sequence[Record]


class _Consolidation:
    def __init__(
        self, engine: Engine, live: Handle, finder: ProjectFinder, handles: ExitStack, *, one_project: bool
    ) -> None:
        self.results: dict[Path, SessionResult] = {}
        self._engine, self._live, self._finder, self._one_project = engine, live, finder, one_project
        self._exclusions, self._exit_stack = live.settings.exclusions, handles
        self._handles = {live.scope.key: live}
        self._saved: list[ParsedTranscript] = []
        self._unsent: list[_Unsent] = []
        self._prepare(live)

    def read_all(self, files: Sequence[Path]) -> None:
        """Originals go before their copies, so that shared history is filed under the session that had it first."""
        copies: list[tuple[float, Path]] = []
        kept: dict[Path, TranscriptFile] = {}
        for path in sorted(files, key=_modified):
            self._engine.options.progress("Reading", len(self.results), len(files))
            self._stop_if_settings_changed("read")
            if file := self._open(path):
                messages = file.transcript.messages
                if any(message.copied_from is not None for message in messages):
                    began = next((each.at for each in messages if each.copied_from is None and each.at), None)
                    copies.append((began.timestamp() if began else _modified(path), path))
                    if len(kept) < _MOST_COPIES_IN_MEMORY:
                        kept[path] = file
                else:
                    self.results[path] = self._store(file)
        for _, path in sorted(copies):
            self._engine.options.progress("Reading", len(self.results), len(files))
            self._stop_if_settings_changed("read")
            if file := kept.pop(path, None) or self._open(path):
                self.results[path] = self._store(file)

    def read_commits(self, *, of_own_project: bool) -> None:
        """After the transcripts, which tell the gate when their sessions were at work."""
        filed_under, maintenance = {result.project for result in self.results.values()}, self._engine.maintenance
        for key, handle in self._handles.items():
            if key in filed_under or (of_own_project and handle is self._live):
                run = maintenance.new_run(self._live)
                run.progress = self._engine.options.progress
                maintenance.read_history(handle, run=run)

    def estimate_cost(self) -> CostEstimate | None:
        """The sum over all the projects of this run."""
        estimates = []
        for handle in self._handles.values():
            records = [record for unsent in self._unsent if unsent.handle is handle for record in unsent.records]
            with handle.use() as backend:
                if estimate := backend.estimate_cost(records):
                    estimates.append(estimate)
        if not estimates:
            return None
        return replace(
            estimates[0],
            sessions=sum(each.sessions for each in estimates),
            calls=sum(each.calls for each in estimates),
            characters=sum(each.characters for each in estimates),
        )

    def queue_records(self, *, is_approved: bool) -> None:
        engine = self._engine
        for file, handle, ingest, records in self._unsent:
            if records and not is_approved:
                self.results[file] = replace(self.results[file], status="pending", detail="not approved")
                continue
            self._stop_if_settings_changed("sent")
            with engine.store.db.transaction():  # Through the gate again, since it may have changed meanwhile.
                admitted = ingest.admit(keeps_branch="session" in handle.backend_class.record_kinds)
                engine.store.jobs.add_writes(handle.destination, _records_for(handle, admitted), engine.settings_hash)

    def summarise(self, *, use_model: bool) -> ConsolidationReport:
        total, maintenance = ConsolidationReport(), self._engine.maintenance
        run = maintenance.new_run(self._live, use_model=use_model)
        run.is_explicit, run.progress = True, self._engine.options.progress
        for key, handle in self._handles.items():
            if any(result.status == "retained" for result in self.results.values()):
                self._engine.runner.drain(handle, _DELIVERY_SECONDS)
            saved = [transcript for transcript in self._saved if transcript.scope.key == key]
            self._engine.store.jobs.take_maintenance(handle.destination, "summarise")
            report = maintenance.update_summaries(handle, run, [name for each in saved for name in _sessions_of(each)])
            total.summaries += report.summaries
            total.problems += report.problems
            by_session = {result.session: result for result in report.sessions}
            for transcript in saved:
                self._add_outcome(transcript, by_session)
        total.model_calls = run.model_calls
        return total

    def _open(self, path: Path) -> TranscriptFile | None:
        """None if the file is unchanged or cannot be read. Its result is then recorded."""
        try:
            project = self._one_project and self._live.scope.id
            patterns = (each.pattern for each in self._exclusions)  # With others, other parts of the file are left out.
            signature = fingerprint(*size_and_time(path), project, READER_VERSION, *patterns)
            with self._live.use() as backend:
                known = backend.find_transcript(path, signature)
            filed_under = self._finder.projects.get(known.scope.key) if known else None
            if not known or (filed_under and exclusion_of_project(filed_under, self._exclusions)):
                sanitizer = self._live.sanitizer.for_session()
                return TranscriptFile(path, read_transcript(path, sanitizer), signature, masked=sanitizer.masked)
        except InputError as error:
            self.results[path] = SessionResult(source=path, status="skipped", detail=str(error))
        else:
            self._saved.append(known)
            self.results[path] = _result(known, self._handle_for(known.scope))
        return None

    def _store(self, file: TranscriptFile) -> SessionResult:
        engine, filing = self._engine, self._finder.filing_of(file.transcript, file.path)
        folders = [filing.recorded, filing.folder, *filing.project.paths[:1]]
        by_folder = (exclusion_of(folder, self._exclusions) for folder in folders)
        if exclusion := next(filter(None, by_folder), None) or exclusion_of_project(filing.project, self._exclusions):
            return _excluded(file.path, exclusion)
        scope = self._live.scope
        if not self._one_project:
            self._finder.remember(filing)
            scope = Scope(filing.project.name, filing.project.key, filing.remote, scope.user)
        handle = self._handle_for(scope)
        source = engine.source(handle)._replace(is_automatic=False, visits=list(map(Visit, dict.fromkeys(folders))))
        ingest, is_saved = Ingest(engine.store, handle.sanitizer, source, file), False
        if handle.takes_transcripts:
            # The lock keeps a forget from being carried out between the gate and the write.
            with engine.deliverer.lock(handle.destination, _DELIVERY_SECONDS), handle.use() as backend:
                admitted = ingest.admit(keeps_branch="session" in handle.backend_class.record_kinds)
                is_saved = backend.save_transcript(admitted.parsed)
            engine.deliverer.run_removals(handle, _DELIVERY_SECONDS)
        else:
            with engine.store.db.transaction(commit=False):  # It counts as read only once it is approved.
                admitted = ingest.admit()
        result = replace(_result(admitted.parsed, handle), detail=_remarks(file, admitted))
        if is_saved:
            self._saved.append(replace(admitted.parsed, records=(), inherited=()))
            return result
        self._unsent.append(_Unsent(file.path, handle, ingest, _records_for(handle, admitted)))
        return replace(result, status="retained" if self._unsent[-1].records else "empty")

    def _stop_if_settings_changed(self, verb: str) -> None:
        if not (live := self._engine.live_handle(self._live.scope)):
            raise UnavailableError(f"Memory was turned off, so the remaining transcripts were not {verb}.")
        if live.settings.memory.exclude != self._live.settings.memory.exclude:
            raise UnavailableError("memory.exclude was changed, so consolidating stopped. Run it again.")

    def _add_outcome(self, transcript: ParsedTranscript, by_session: Mapping[str | None, SessionResult]) -> None:
        """A fork that added nothing of its own is reported by the session that it copied."""
        result = self.results[transcript.path]
        outcomes = [by_session[name] for name in _sessions_of(transcript) if name in by_session]
        outcome = next((each for each in outcomes if each.status != "empty"), None)
        if outcome:
            detail = "; ".join(filter(None, [outcome.detail, result.detail]))
            result = replace(result, status=outcome.status, digest=outcome.digest, engine=outcome.engine, detail=detail)
        elif outcomes:
            result = replace(result, status="empty", detail=result.detail or "nothing worth remembering")
        self.results[transcript.path] = result

    def _handle_for(self, scope: Scope) -> Handle:
        if scope.key not in self._handles:
            handle = self._exit_stack.enter_context(closing(self._engine.open_handle(self._live.settings, scope)))
            self._handles[scope.key] = handle
            self._prepare(handle)
        return self._handles[scope.key]

    def _prepare(self, handle: Handle) -> None:
        engine = self._engine
        engine.capture.add_waiting()
        engine.store.destinations.mark_used(handle.destination)
        engine.store.jobs.release(handle.scope)
        survey(engine.store, handle.sanitizer, engine.source(handle))
        if handle.is_in_process:
            engine.deliverer.run_due(handle, _DELIVERY_SECONDS)


def _checked_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not all(path and isinstance(path, str | os.PathLike) for path in listed):
        raise InputError("paths must be a file or a folder, or a list of them. None finds this project's transcripts.")
    return [Path(path).expanduser() for path in listed]


def _records_for(handle: Handle, admitted: Admitted) -> list[Record]:
    records = (*admitted.parsed.inherited, *admitted.parsed.records)
    return [each for each in records if each.kind in handle.backend_class.record_kinds]


def _remarks(file: TranscriptFile, admitted: Admitted) -> str:
    refused = admitted.refused
    skipped = [
        (file.transcript.skipped, "torn or unknown record", ""),
        (refused["exclude"], "message", " from while their folder was excluded"),
        (refused["off"], "message", " from while memory was off"),
        (refused["orphan"], "message", " copied from an unknown session, which may be one that is kept out"),
        (refused.total() - refused["exclude"] - refused["off"] - refused["orphan"], "forgotten message", ""),
    ]
    return "; ".join(f"skipped {plural(count, noun)}{reason}" for count, noun, reason in skipped if count)


def _excluded(file: Path, exclusion: Exclusion) -> SessionResult:
    return SessionResult(source=file, status="skipped", detail=f"excluded: {exclusion}")


def _result(transcript: ParsedTranscript, handle: Handle) -> SessionResult:
    return SessionResult(
        source=transcript.path, status="unchanged", session=transcript.session, project=handle.scope.key
    )


def _sessions_of(transcript: ParsedTranscript) -> list[str]:
    return [transcript.session, transcript.parent] if transcript.parent else [transcript.session]


def _modified(file: Path) -> float:
    try:
        return size_and_time(file)[1] / 1e9
    except InputError:
        return 0
