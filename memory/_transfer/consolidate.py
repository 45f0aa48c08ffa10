"""Read transcript files into the projects that they were recorded in, and have them digested."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from afterword._backend.handle import BackendHandle
from afterword._backend.summaries import CostEstimate, ParsedTranscript, Progress, SummarisingBackend
from afterword._errors import InputError
from afterword._maintenance import new_run
from afterword._runtime.runtime import Runtime
from afterword._scope import Scope, scope_of
from afterword._text.strings import fingerprint, plural
from afterword.transcripts import READER_VERSION, read_transcript
from afterword.transcripts.discovery import folder_of
from afterword.transcripts.ingest import Ingested, Ingester
from afterword.transcripts.model import Message, Transcript

_DELIVERY_SECONDS = 600


@dataclass
class Outcome:
    """What became of one file: digested, unchanged, empty, pending, retained or skipped."""

    source: Path
    status: str = "unchanged"
    digest: Path | None = None
    project: str | None = None
    engine: str | None = None
    detail: str = ""
    sessions: list[str] = field(default_factory=list)  # its own, then the one that it was forked from


@dataclass
class Report:
    """`problems` say why a model could not rewrite a briefing."""

    outcomes: list[Outcome]
    summaries: list[Path]
    model_calls: int = 0
    problems: list[str] = field(default_factory=list)
    has_model: bool = False


def consolidate(
    runtime: Runtime,
    files: Sequence[Path],
    *,
    one_project: bool,
    progress: Progress,
    approve: Callable[[CostEstimate], bool] = lambda estimate: True,
) -> Report:
    """`approve` is told what the model would be sent, before any of it is. If it declines, no model runs."""
    run = _Run(runtime, one_project)
    try:
        outcomes = []
        # A session is older than any that repeats it, and must be known by the time its copy is read.
        for done, file in enumerate(sorted(files, key=_modified)):
            progress("Reading", done, len(files))
            outcomes.append(run.read(file))
        order = {file: position for position, file in enumerate(files)}
        estimate = run.estimate()
        use_model = bool(estimate and approve(estimate))
        report = run.digest(sorted(outcomes, key=lambda outcome: order[outcome.source]), progress, use_model=use_model)
        return replace(report, has_model=bool(estimate))
    finally:
        run.close()


def _modified(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except OSError:
        return 0


class _Run:
    def __init__(self, runtime: Runtime, one_project: bool) -> None:
        self._runtime, self._one_project = runtime, one_project
        self._handles = {runtime.scope.key: runtime.handle}
        self._pauses = runtime.shared.pauses()
        self._deliver_queue(runtime.handle)

    def read(self, file: Path) -> Outcome:
        try:
            status = file.stat()
        except OSError as error:
            return Outcome(file, "skipped", detail=f"cannot be read: {error.strerror}")
        project = self._one_project and self._runtime.scope.id
        signature = fingerprint(status.st_size, status.st_mtime_ns, project, READER_VERSION)
        with self._runtime.handle.use() as backend:
            if isinstance(backend, SummarisingBackend) and (known := backend.known_file(file, signature)):
                return Outcome(file, project=self._handle_for(known[0]).scope.key, sessions=known[1])
        try:
            transcript = read_transcript(file)
        except InputError as error:
            return Outcome(file, "skipped", detail=str(error))
        return self._store(file, signature, transcript)

    def estimate(self) -> CostEstimate | None:
        """For all the projects of this run together."""
        found = []
        for handle in self._handles.values():
            with handle.use() as backend:
                if isinstance(backend, SummarisingBackend) and (estimate := backend.estimate()):
                    found.append(estimate)
        if not found:
            return None
        return replace(
            found[0],
            sessions=sum(each.sessions for each in found),
            calls=sum(each.calls for each in found),
            characters=sum(each.characters for each in found),
        )

    def digest(self, outcomes: list[Outcome], progress: Progress, *, use_model: bool) -> Report:
        report = Report(outcomes, [])
        work = new_run(self._runtime.handle, use_model=use_model)
        work.progress, work.is_explicit = progress, True
        for key, handle in self._handles.items():
            with handle.use() as backend:
                if not isinstance(backend, SummarisingBackend):
                    self._runtime.delivery.drain(handle, _DELIVERY_SECONDS, patient=False)
                    continue
                result = backend.consolidate(work)
                report.summaries += [result.summary] if result.summary else []
                report.problems += [result.problem] if result.problem else []
                for outcome in (outcome for outcome in outcomes if outcome.project == key):
                    _describe(outcome, backend, result.digested)
        report.model_calls = work.spent
        return report

    def close(self) -> None:
        for handle in self._handles.values():
            if handle is not self._runtime.handle:
                handle.close_when_idle()

    def _store(self, file: Path, signature: str, transcript: Transcript) -> Outcome:
        runtime = self._runtime
        folder = runtime.cwd if self._one_project else folder_of(transcript, file, runtime.cwd)
        handle = self._handle_for(scope_of(folder, runtime.scope.user))
        session = handle.sanitizer.label((transcript.session or "")[:200], "session") or fingerprint(
            file.resolve(), length=12
        )
        parent = handle.sanitizer.label((transcript.parent or "")[:200], "session")
        saved_at = datetime.fromtimestamp(_modified(file), UTC)

        while_on = [message for message in transcript.messages if not self._pauses.cover(message.at)]
        ingester = Ingester(handle.sanitizer, session, transcript.cwd)
        own = self._ingest(handle, ingester, [m for m in while_on if not m.inherited], saved_at)
        inherited = []
        if parent:
            copied = [m for m in while_on if m.inherited]
            inherited = self._ingest(handle, replace(ingester, session=parent), copied, saved_at).records
        while_off = len(transcript.messages) - len(while_on)
        remarks = [f"skipped {plural(transcript.skipped, 'torn or unknown record')}"] if transcript.skipped else []
        remarks += [f"skipped {plural(while_off, 'message')} from while memory was off"] if while_off else []
        detail = "; ".join(remarks)
        outcome = Outcome(
            file, project=handle.scope.key, detail=detail, sessions=[session, *([parent] if parent else [])]
        )
        with handle.use() as backend:
            if isinstance(backend, SummarisingBackend):
                facts = ingester.facts(transcript, hide_title=own.is_partial or bool(while_off))
                reading = ParsedTranscript(
                    path=file,
                    signature=signature,
                    session=session,
                    records=own.records,
                    facts=facts if own.records else {},
                    reset_at=transcript.reset_at,
                    parent=parent,
                    inherited=inherited,
                )
                backend.save_transcript(reading)
            else:
                turns = [record for record in (*inherited, *own.records) if record.kind == "turn"]
                runtime.outbox.add(handle.destination, turns)
                outcome.status = "retained" if turns else "empty"
        return outcome

    def _ingest(
        self, handle: BackendHandle, ingester: Ingester, messages: Sequence[Message], saved_at: datetime
    ) -> Ingested:
        ingested = ingester.records(messages, saved_at, self._runtime.shared.forgotten(handle.scope))
        self._runtime.shared.raise_occurrences(handle.scope, ingested.said)
        return ingested

    def _handle_for(self, scope: Scope) -> BackendHandle:
        if scope.key not in self._handles:
            self._handles[scope.key] = BackendHandle(self._runtime.home, self._runtime.handle.settings, scope)
            self._deliver_queue(self._handles[scope.key])
        return self._handles[scope.key]

    def _deliver_queue(self, handle: BackendHandle) -> None:
        self._runtime.outbox.release(handle.scope)
        self._runtime.delivery.deliver_in_process(handle, _DELIVERY_SECONDS)


def _describe(outcome: Outcome, backend: SummarisingBackend, digested: set[str]) -> None:
    """A fork that added nothing of its own is represented by the history that it copied."""
    digests = {session: backend.digest_of(session) for session in outcome.sessions}
    session = next((name for name, digest in digests.items() if digest.path or digest.waiting), outcome.sessions[0])
    digest = digests[session]
    outcome.digest, outcome.engine = digest.path, digest.engine
    if digest.waiting:
        outcome.status, outcome.detail = "pending", "; ".join(filter(None, [digest.waiting, outcome.detail]))
    elif not digest.path:
        outcome.status, outcome.detail = "empty", outcome.detail or "nothing worth remembering"
    elif session in digested:
        outcome.status = "digested"
