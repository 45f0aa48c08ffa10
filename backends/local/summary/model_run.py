"""One run of the model over a project: map the sessions that are ready, then reduce.

One run at a time has a project, so no two pay for the same session. Each reply is stored as it comes, so a run that is
stopped or out of budget resumes where it stopped.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from afterword._backend.contract import MaintenanceRun
from afterword._errors import UnavailableError
from afterword._system.files import file_lock
from afterword._text.strings import fingerprint
from afterword._types import CostEstimate
from afterword.backends.local.models.llm import OUT_OF_BUDGET, BudgetedModel, LanguageModel, RefusedError, StoppedError
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.summary import prompts
from afterword.backends.local.summary.branches import Branches
from afterword.backends.local.summary.briefing import Briefing
from afterword.backends.local.summary.map import Request, SessionMap, mapper_name
from afterword.backends.local.summary.markdown import PROFILES, CurrentNote, current_notes
from afterword.backends.local.summary.memory_file import MemoryFiles
from afterword.backends.local.summary.merge import merge_notes
from afterword.backends.local.summary.schedule import LONGEST_RETRY_SECONDS, is_ready, is_reduce_ready, retry_time
from afterword.backends.local.summary.writer import BriefingWriter, command_items, items_from

_REDUCE_CALLS = 2  # one to merge and one to write, if all the notes fit the context window
_SHARE_OF_TIME_FOR_MAPS = 0.8
_DROPPED_NOTES_TOLERATED = 4
_LOCK_POLL_SECONDS = 0.2
_SAVED_COMPARED = 2000  # Older saved notes are listed and searched, but not compared with new ones.


def estimate(store: Store, model: LanguageModel, settings: LocalSettings) -> CostEstimate:
    """What `consolidate` would send. This assumes that each step of the reduce fits in one call."""
    profile = PROFILES[settings.profile]
    rows = store.sessions.unmapped(mapper_name(model, profile))
    requests_by_session = (SessionMap(store, row, model, profile, redo=True).requests() for row in rows)
    sessions = [requests for requests in requests_by_session if requests]
    sizes = [len(request.prompt) for requests in sessions for request in requests]
    return CostEstimate(
        model=model.name,
        who_pays=model.who_pays,
        sessions=len(sessions),
        calls=len(sizes) + _REDUCE_CALLS if sizes else 0,
        characters=sum(sizes),
        may_cost_money=model.is_metered,
        daily_limit=settings.max_calls_per_day if model.is_metered else None,
    )


def run_model(
    store: Store, files: MemoryFiles, settings: LocalSettings, model: LanguageModel, run: MaintenanceRun
) -> set[str] | None:
    """Do the model's work that is due, and return the sessions that it read. None means that another run has it.

    Another run is waited for, up to `memories.stage1LeaseSeconds`, so that a flush sees the work that is under way.
    """
    lock = store.db.path.parent / "run" / f"model-{fingerprint(store.scope)}.lock"
    give_up = time.monotonic() + settings.stage1_lease_seconds
    while True:
        with file_lock(lock, wait=_LOCK_POLL_SECONDS) as acquired:
            if acquired:
                read: set[str] = set()
                while True:  # A forget stops a run, because its remaining prompts may hold the forgotten text.
                    model_run = _ModelRun(store, files, settings, model, run)
                    read |= model_run.run()
                    if not model_run.is_outdated():
                        return read
        if run.must_stop or time.monotonic() > give_up:
            return None
        run.progress("Waiting for another run", 0, 0)


class _ModelRun:
    def __init__(
        self, store: Store, files: MemoryFiles, settings: LocalSettings, model: LanguageModel, run: MaintenanceRun
    ) -> None:
        self._store, self._files, self._settings, self._run = store, files, settings, run
        self._profile, self._model = PROFILES[settings.profile], model
        self._mapped_by = mapper_name(model, self._profile)
        self._budget = BudgetedModel(model, store.usage, run, settings)
        version = store.forget_version()
        self.is_outdated = self._budget.is_outdated = lambda: store.forget_version() != version
        # A long backlog leaves calls and time for the reduce, so that the newest sessions reach the briefing.
        self._spare_calls = _REDUCE_CALLS if self._budget.calls_left >= 5 * _REDUCE_CALLS else 0
        self._maps_end = time.monotonic() + (self._budget.deadline - time.monotonic()) * _SHARE_OF_TIME_FOR_MAPS
        self._mapped: set[str] = set()
        # Empty until mapping stops for this run. It then holds the `reason` and `retry_at` for the remaining sessions.
        self._stopped: dict[str, object] = {}

    def run(self) -> set[str]:
        """Map what is ready, reduce, and return the sessions that the model read, wholly or in part."""
        rows = self._store.sessions.unmapped(self._mapped_by if self._run.is_explicit else None)
        if ready := [row for row in rows if self._run.is_explicit or is_ready(row, self._model)]:
            # Those that failed before go last, so that they cannot stop every run before it gets to the others.
            self._map_all(sorted(ready, key=lambda row: row.failures))
        self._reduce()
        return self._mapped

    def _map_all(self, rows: Sequence[SessionRow]) -> None:
        """Map the first session before starting others, so that a failed login or a limit costs one request."""

        def work(number: int) -> None:
            if not self._run.is_cancelled():
                self._run.progress("Asking the model", number, len(rows))
                self._map_and_record(rows[number].id)

        alone = len(rows) if self._model.concurrency == 1 else 1
        for number in range(alone):
            work(number)
        if alone < len(rows) and not self._run.is_cancelled():
            with ThreadPoolExecutor(self._model.concurrency, "afterword-model") as threads:
                list(threads.map(work, range(alone, len(rows))))

    def _map_and_record(self, session: str) -> None:
        if not (row := self._store.sessions.get(session)):
            return
        outcome: dict[str, object] = {"retry_at": 0, "reason": None, **self._stopped}
        try:
            if not self._stopped:
                self._budget.fitted(lambda: self._map(row))
                outcome |= {"mapped_revision": row.revision, "failures": 0}
                # An automatic run skips what another model or prompt has read, so it must not claim the whole session.
                if self._run.is_explicit:
                    outcome["mapped_by"] = self._mapped_by
        except StoppedError as error:
            retry_at = time.time() + error.retry_after if error.retry_after else 0
            self._stopped = {"reason": str(error), "retry_at": retry_at}
            outcome |= self._stopped
        except UnavailableError as error:
            is_lasting = isinstance(error, RefusedError)
            retry_at = time.time() + LONGEST_RETRY_SECONDS if is_lasting else retry_time(self._settings, row.failures)
            outcome |= {"retry_at": retry_at, "reason": str(error), "failures": row.failures + 1}
        finally:
            self._store.sessions.update(session, **outcome)
            if session in self._mapped:
                self._files.digests.write(session)

    def _map(self, row: SessionRow) -> None:
        session_map = SessionMap(self._store, row, self._model, self._profile, redo=self._run.is_explicit)

        def ask(request: Request) -> None:
            if time.monotonic() > self._maps_end:
                raise StoppedError(OUT_OF_BUDGET)
            session_map.ask(request, self._budget, spare=self._spare_calls)

        try:
            session_map.read(ask)
        finally:
            if session_map.has_saved:
                self._mapped.add(row.id)

    def _reduce(self) -> None:
        stored, state = self._store.briefing, self._store.briefing.state()
        if not (self._run.is_explicit or is_reduce_ready(state)):
            return
        stored.update(is_due=False)  # Now, so that a note which arrives meanwhile makes it due again.
        outcome: dict[str, object] = {"is_due": True}
        try:
            self._run.progress("Writing the briefing", 0, 0)
            self._require_a_reliable_model()
            branches = Branches(self._store, self._files.checkout().repository, into_trunk=True)
            self._budget.fitted(lambda: merge_notes(self._store, self._budget, self._current_notes, branches))
            self._budget.fitted(lambda: self._write_briefing(branches))
            outcome = {"failures": 0, "retry_at": 0, "reason": None}
        except StoppedError as error:
            outcome["reason"] = str(error)
        except UnavailableError as error:
            retry_at = retry_time(self._settings, state.failures)
            outcome |= {"reason": str(error), "failures": state.failures + 1, "retry_at": retry_at}
        finally:
            stored.update(**outcome)

    def _require_a_reliable_model(self) -> None:
        """Do not let a model write the briefing if most of its notes fail the check.

        The check cannot catch every error, so the notes that passed are suspect too.
        """
        rows = [row for row in self._store.sessions.latest() if row.written_by == self._model.name]
        kept, dropped = sum(row.notes_kept for row in rows), sum(row.notes_dropped for row in rows)
        if dropped > max(kept, _DROPPED_NOTES_TOLERATED):
            raise StoppedError(
                f"{dropped} of the {kept + dropped} notes from {self._model.name} failed the check, so it is not "
                "trusted with the briefing. Choose a larger model"
            )

    def _current_notes(self) -> list[CurrentNote]:
        """Without a model's notes of a kind that is never briefed, since another note could be merged into those."""
        notes = self._store.notes.recent(sessions=self._settings.max_raw_memories_for_global, saved=_SAVED_COMPARED)
        kinds = {*self._profile.note_kinds, *self._profile.shares}
        return current_notes([note for note in notes if note.author != "model" or note.kind in kinds])

    def _write_briefing(self, branches: Branches) -> None:
        store, notes = self._store, self._current_notes()
        if not any(each.note.author == "model" and not each.is_one_off for each in notes):
            store.briefing.replace([], "")
            return
        checkout = self._files.checkout()
        briefing, evidence = Briefing(store, self._settings, checkout), self._files.evidence(checkout)
        made_from = fingerprint(
            self._model.name,
            prompts.template(f"brief-{self._profile.name}"),
            self._settings.summary_injection_token_limit,
            *evidence.instructions.values(),
            *(each.note.id for each in notes if not (each.note.is_saved or each.is_one_off)),
        )
        if made_from == store.briefing.state().made_from:
            return
        writer = BriefingWriter(store, self._budget, self._profile, evidence, [each.text for each in briefing.lessons])
        items = items_from(notes, self._profile, branches, checkout, evidence) + command_items(briefing.commands())
        lines = writer.write(items, briefing.room_for_lines())
        if not lines and store.briefing.lines():
            store.briefing.keep_only_replies([])  # Otherwise the next try would get the same empty reply.
            raise UnavailableError("The model wrote an empty briefing, so the last one is kept.")
        with store.transaction():
            # A note may have been forgotten while the model worked.
            store.briefing.replace([line for line in lines if store.records.all_exist(line.sources)], made_from)
            store.briefing.keep_only_replies(writer.requests)
