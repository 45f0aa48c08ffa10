"""One run of the model over a project: map the sessions that are ready, then reduce.

Sessions are leased, so that several workers can share a backlog. Each reply is stored as it comes, so that a run which
is interrupted or out of budget resumes where it stopped.
"""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from afterword._backend.arguments import MaintenanceRun
from afterword._errors import UnavailableError
from afterword._system.locks import file_lock
from afterword._system.threads import BackgroundCall
from afterword._text.strings import fingerprint
from afterword._types import CostEstimate
from afterword.backends.local.models.budget import OUT_OF_BUDGET, BudgetedModel, StoppedError
from afterword.backends.local.models.llm import LanguageModel
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.summary import prompts
from afterword.backends.local.summary.briefing import Briefing
from afterword.backends.local.summary.current import CurrentNote, current_notes
from afterword.backends.local.summary.digests import Digests
from afterword.backends.local.summary.map import SessionMap, mapper_name
from afterword.backends.local.summary.merge import merge_notes
from afterword.backends.local.summary.profiles import PROFILES
from afterword.backends.local.summary.schedule import is_ready, is_reduce_ready, retry_time
from afterword.backends.local.summary.write import BriefingWriter, items_from

_REDUCE_CALLS = 2  # one to merge and one to write, if all the notes fit the context window
_SHARE_OF_TIME_FOR_MAPS = 0.8
_DROPPED_NOTES_TOLERATED = 4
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


class ModelRun:
    def __init__(
        self, store: Store, digests: Digests, settings: LocalSettings, model: LanguageModel, run: MaintenanceRun
    ) -> None:
        self._store, self._digests, self._settings, self._run = store, digests, settings, run
        self._profile, self._model = PROFILES[settings.profile], model
        self._mapped_by = mapper_name(model, self._profile)
        self._budget = BudgetedModel(model, store.usage, run, settings)
        version = store.user.forget_version()
        self.is_outdated = self._budget.is_outdated = lambda: store.user.forget_version() != version
        self._token = os.urandom(8).hex()
        # A long backlog leaves calls and time for the reduce, so that the newest sessions reach the briefing.
        self._spare_calls = _REDUCE_CALLS if self._budget.calls_left >= 5 * _REDUCE_CALLS else 0
        self._maps_end = time.monotonic() + (self._budget.deadline - time.monotonic()) * _SHARE_OF_TIME_FOR_MAPS
        self._mapped: set[str] = set()
        # Empty until mapping stops for this run. It then holds the `reason` and `retry_at` for the remaining sessions.
        self._stopped: dict[str, object] = {}

    def run(self) -> set[str]:
        """Returns the sessions that the model read, wholly or in part."""
        rows = self._store.sessions.unmapped(self._mapped_by if self._run.is_explicit else None)
        if ready := [row.id for row in rows if self._is_ready(row)]:
            with self._holding_worker_lock():
                self._map_all(ready)
        self._reduce()
        return self._mapped

    def _is_ready(self, row: SessionRow) -> bool:
        return self._run.is_explicit or is_ready(row, self._model)

    def _map_all(self, sessions: Sequence[str]) -> None:
        """Map the first session before starting others, so that a failed login or a limit costs one request."""
        waiting = deque(sessions)

        def work() -> None:
            while not self._run.is_cancelled():
                try:
                    session = waiting.popleft()
                except IndexError:
                    return
                self._run.progress("Asking the model", len(sessions) - len(waiting) - 1, len(sessions))
                self._map_if_free(session)

        self._run.progress("Asking the model", 0, len(sessions))
        self._map_if_free(waiting.popleft())
        helpers = [BackgroundCall(work) for _ in range(min(self._model.concurrency, len(waiting)) - 1)]
        work()
        for helper in helpers:
            helper.result(None)

    def _map_if_free(self, session: str) -> None:
        if not (row := self._lease(session)):
            return
        outcome: dict[str, object] = {"retry_at": 0, "reason": None, **self._stopped}
        try:
            if not self._stopped:
                self._map(row)
                outcome |= {"mapped_revision": row.revision, "failures": 0}
                # An automatic run skips what another model or prompt has read, so it must not claim the whole session.
                if self._run.is_explicit:
                    outcome["mapped_by"] = self._mapped_by
        except StoppedError as error:
            retry_at = time.time() + error.retry_after if error.retry_after else 0
            self._stopped = {"reason": str(error), "retry_at": retry_at}
            outcome |= self._stopped
        except UnavailableError as error:
            retry_at = retry_time(self._settings, row.failures)
            outcome |= {"retry_at": retry_at, "reason": str(error), "failures": row.failures + 1}
        finally:
            self._release(row, outcome)

    def _map(self, row: SessionRow) -> None:
        session_map = SessionMap(self._store, row, self._model, self._profile, redo=self._run.is_explicit)
        for request in session_map.requests():
            if time.monotonic() > self._maps_end:
                raise StoppedError(OUT_OF_BUDGET)
            self._store.sessions.update(row.id, lease_until=time.time() + self._settings.stage1_lease_seconds)
            session_map.ask(request, self._budget, spare=self._spare_calls)
            self._mapped.add(row.id)

    def _lease(self, session: str) -> SessionRow | None:
        with self._store.transaction():
            row = self._store.sessions.get(session)
            needs_redo = row and self._run.is_explicit and row.mapped_by != self._mapped_by
            if not row or (row.mapped_revision == row.revision and not needs_redo):
                return None
            if row.lease and row.lease_until > time.time() and self._is_alive(row.lease):
                return None
            until = time.time() + self._settings.stage1_lease_seconds
            self._store.sessions.update(session, lease=self._token, lease_until=until, retry_at=0, reason=None)
        return row

    def _release(self, leased: SessionRow, outcome: dict[str, object]) -> None:
        with self._store.transaction():
            row = self._store.sessions.get(leased.id)
            if row and row.lease == self._token:
                self._store.sessions.update(row.id, lease=None, **outcome)
        if leased.id in self._mapped:
            self._digests.write(leased.id)

    def _reduce(self) -> None:
        stored, state = self._store.briefing, self._store.briefing.state()
        if not (self._run.is_explicit or is_reduce_ready(state)):
            return
        lock = self._run_folder() / f"reduce-{fingerprint(self._store.scope)}.lock"
        with file_lock(lock, wait=0) as acquired:
            if not acquired:  # Another worker is reducing. If it misses our notes, the briefing stays marked as due.
                return
            stored.update(is_due=False)
            outcome: dict[str, object] = {"is_due": True}
            try:
                self._run.progress("Writing the briefing", 0, 0)
                self._require_a_reliable_model()
                merge_notes(self._store, self._budget, self._current_notes)
                self._write_briefing()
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
        sessions = self._settings.max_raw_memories_for_global
        return current_notes(self._store.notes.recent(sessions=sessions, saved=_SAVED_COMPARED))

    def _write_briefing(self) -> None:
        store, notes = self._store, self._current_notes()
        if not any(each.note.author == "model" for each in notes):
            store.briefing.replace([], "")
            return
        briefing = Briefing(store, self._settings)
        made_from = fingerprint(
            self._model.name,
            prompts.template(f"brief-{self._profile.name}"),
            self._settings.summary_injection_token_limit,
            *(each.note.id for each in notes if not each.note.is_saved),
        )
        if made_from == store.briefing.state().made_from:
            return
        writer = BriefingWriter(store, self._budget, self._profile)
        lines = writer.write(items_from(notes, briefing.commands(), self._profile), briefing.room_for_lines())
        if not lines and store.briefing.lines():
            raise UnavailableError("The model wrote an empty briefing, so the last one is kept.")
        with store.transaction():
            # A note may have been forgotten while the model worked.
            store.briefing.replace([line for line in lines if store.records.all_exist(line.sources)], made_from)
            store.briefing.keep_only_replies(writer.requests)

    @contextmanager
    def _holding_worker_lock(self) -> Iterator[None]:
        """Hold a lock that shows that this worker is alive.

        If the worker is killed, the lock is released, and others can take its sessions before their leases end.
        """
        try:
            with file_lock(self._worker_lock(self._token), wait=0):
                yield
        finally:
            with suppress(OSError):
                self._worker_lock(self._token).unlink()

    def _is_alive(self, token: str) -> bool:
        with file_lock(self._worker_lock(token), wait=0) as acquired:
            pass
        if acquired:
            self._worker_lock(token).unlink(missing_ok=True)
        return not acquired

    def _worker_lock(self, token: str) -> Path:
        return self._run_folder() / f"worker-{token}.lock"

    def _run_folder(self) -> Path:
        return self._store.db.path.parent / "run"
