"""What one session's model is told: a system prompt that stays the same, and context for single turns."""

import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

from afterword._backend.handle import BackendHandle
from afterword._errors import StorageError
from afterword._outbox.injections import Injection, Injections
from afterword._outbox.state import SessionState
from afterword._records import Query
from afterword._runtime.runtime import Runtime
from afterword._session.capture import TurnCapture
from afterword._session.injector import Fit, Injector
from afterword._session.recall import AutoRecall, Recalled, compose_query
from afterword._session.repeats import Told
from afterword._system import deadline, limits
from afterword._text.injected import is_own_request, typed_by_user
from afterword._text.render import BRIEFING_TITLE, bullets, fenced, has_briefing
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import shorten_middle
from afterword._types import Hit, Turn

# No provider keeps a prompt cache this long, so after such a pause a new system prompt costs nothing extra.
_LIFETIME_SECONDS = 6 * 3600
_RECENT_TURNS = 100
_OPTIONAL_WRITE_SECONDS = 0.2


class SessionPrompt:
    """The system prompt is saved in the session's state. That is how a forget in another process can withdraw it."""

    def __init__(self, runtime: Runtime, recall: AutoRecall, capture: TurnCapture, session: str) -> None:
        self._runtime, self._recall, self._capture, self._session = runtime, recall, capture, session
        self.text: str | None = None
        self._is_saved = self._is_incomplete = False
        self._generation = runtime.handle.generation
        self._latest_forget: int | None = None
        self._turn_number = 0  # A reset counts too. A recall that ends after the number has changed is dropped.
        self._recent_turns: deque[str] = deque(maxlen=_RECENT_TURNS)
        self._first_prompt = self._current_prompt = ""

    def for_turn(self, handle: BackendHandle, prompt: str, state: SessionState, *, keeps_context: bool) -> Turn:
        self._turn_number += 1
        self.refresh(handle, state)
        self._current_prompt = shorten_middle(prompt, limits.ITEM_CHARS)
        if self.text is None:
            return self._first_turn(handle, state)
        query = self._query(handle, self._current_prompt) if handle.settings.memory.recall_every_turn else ""
        return self._context(handle, query, state, is_kept=keeps_context)

    def context_for(
        self, handle: BackendHandle, prompt: str, state: SessionState, *, briefing: bool, fit: Fit | None
    ) -> str:
        """Context alone. This recalls for each prompt, unless the user has said that only the first should."""
        self.refresh(handle, state)
        if briefing:
            self._make_briefing_due(handle)
        only_once = _recalls_only_once(handle)
        query = "" if only_once and state.has_recalled else self._query(handle, prompt)
        turn = self._context(handle, query, state, fit=fit)
        if only_once and query and not turn.degraded:
            with self._runtime.catch_faults(), self._capture.changing_state() as saved:
                saved.has_recalled = True
        return turn.context

    def for_compaction(self, handle: BackendHandle, focus: str | None, state: SessionState) -> str:
        """What was injected is not left out here, since the compaction is about to drop it."""
        self.refresh(handle, state)
        last_turn = self._recent_turns[-1] if self._recent_turns else ""
        subjects = (self._query(handle, text) for text in (focus or "", self._current_prompt, last_turn))
        recalled = self._fetch(handle, next(filter(None, subjects), ""), state, Told())
        return fenced(("Recalled", bullets(recalled.hits)))

    def add_turn(self, text: str) -> None:
        if self._latest_forget is None:
            self._latest_forget = self._runtime.forgets.latest(self._runtime.scope)
        self._recent_turns.append(shorten_middle(text, limits.QUERY_CHARS // _RECENT_TURNS))

    def reset(self) -> None:
        self._turn_number += 1
        self.text = None
        self._drop_earlier_turns()

    def reload(self) -> None:
        self.text = None
        with self._capture.changing_state() as state:
            state.system_prompt = None

    def refresh(self, handle: BackendHandle, state: SessionState) -> None:
        """Catch up with swaps, and with forgets by any process."""
        latest_forget = self._runtime.forgets.latest(self._runtime.scope)
        if self._latest_forget not in (None, latest_forget):
            self._drop_earlier_turns()  # They may hold what was forgotten, and would be sent as a query.
            if not self._is_saved:
                self.text = None
        self._latest_forget = latest_forget
        if self._generation != handle.generation:
            self._generation, self.text = handle.generation, None
            self._drop_earlier_turns()  # What was said to one backend is not sent to another as a query.
        elif self.text is None:
            is_fresh = time.time() - state.active_at < _LIFETIME_SECONDS
            if is_fresh and state.system_prompt_destination == handle.destination.key:
                self.text, self._is_saved, self._is_incomplete = state.system_prompt, True, state.is_prompt_incomplete
        elif self._is_saved and state.system_prompt != self.text:
            self.text = None
        if self.text is None:
            self._is_incomplete = False

    def _drop_earlier_turns(self) -> None:
        self._recent_turns.clear()
        self._first_prompt = self._current_prompt = ""

    def _context(
        self, handle: BackendHandle, query: str, state: SessionState, *, is_kept: bool = True, fit: Fit | None = None
    ) -> Turn:
        """Recall for the query, and whatever the system prompt had to go without."""
        system_prompt, turn_number, was_incomplete = self.text or "", self._turn_number, self._is_incomplete
        if not (query or was_incomplete):
            return Turn(system_prompt)
        late = Recalled(is_complete=True)
        if was_incomplete:
            late = self._fetch_first(handle, self._first_prompt or self._current_prompt, state)
        if not late.is_complete:
            return Turn(system_prompt, degraded=True)
        injector = Injector(self._runtime, self._session, system_prompt, is_kept=is_kept, fit=fit)
        recalled = self._fetch(handle, query, state, injector.told())
        if self._is_outdated(handle, turn_number):
            return Turn(system_prompt)
        if self._has_missed_a_forget():
            return Turn(system_prompt, degraded=True)
        if was_incomplete:
            self._is_incomplete = False
            with self._runtime.catch_faults(), self._capture.changing_state() as saved:
                saved.is_prompt_incomplete = False
        briefing = "" if has_briefing(system_prompt) else late.briefing
        context = injector.inject(briefing, [*late.hits, *recalled.hits], self._latest_forget)
        return Turn(system_prompt, context.text, degraded=not recalled.is_complete, hits=context.hits)

    def _first_turn(self, handle: BackendHandle, state: SessionState) -> Turn:
        runtime, turn_number = self._runtime, self._turn_number
        self._begin_session(handle)
        self._first_prompt = self._current_prompt
        recalled = self._fetch_first(handle, self._first_prompt, state)
        runtime.maintenance.request_once(handle)
        if self._is_outdated(handle, turn_number):
            return Turn(self.text or "")
        if self._has_missed_a_forget():
            recalled = Recalled()
        hits = Told(system_prompt=recalled.briefing).take_new(recalled.hits)
        text = fenced((BRIEFING_TITLE, recalled.briefing), ("Recalled for the first prompt", bullets(hits)))
        injections = [Injection(None)] if has_briefing(text) else []
        injections += [Injection(hit.id) for hit in hits]
        self.text, self._is_incomplete, self._is_saved = text, not recalled.is_complete, False
        with runtime.catch_faults():
            try:
                self._is_saved = self._save(handle, text, injections)
            except StorageError:
                if deadline.time_left() or recalled.is_complete:  # A late recall left no time, and is the real fault.
                    raise
        return Turn(text, degraded=self._is_incomplete, hits=recalled.hits)

    def _make_briefing_due(self, handle: BackendHandle) -> None:
        """The system prompt is left empty, so the briefing comes as context, just as one that was late does."""
        self._begin_session(handle)
        self._runtime.maintenance.request_once(handle)
        self.text, self._is_incomplete, self._is_saved = "", True, False
        with self._runtime.catch_faults(within=deadline.time_left() / 2):
            self._is_saved = self._save(handle, "", [])

    def _begin_session(self, handle: BackendHandle) -> None:
        runtime = self._runtime
        with runtime.catch_faults(within=deadline.time_left() / 2):  # The other half is for the recall.
            # A session that was killed, or is open elsewhere, may hold just the turns that this one needs.
            if runtime.outbox.release(handle.scope, except_sessions=[self._session]):
                runtime.wake_delivery()
        with suppress(StorageError), deadline.within(_OPTIONAL_WRITE_SECONDS):  # A later turn can do this.
            runtime.shared.drop_prompts(idle_for=_LIFETIME_SECONDS)

    def _save(self, handle: BackendHandle, text: str, injections: list[Injection]) -> bool:
        """False if something was forgotten while the system prompt was being made."""
        database = self._runtime.database
        with database.transaction():
            if self._has_missed_a_forget():
                return False
            with self._capture.changing_state() as saved:
                saved.system_prompt, saved.is_prompt_incomplete = text, self._is_incomplete
                saved.system_prompt_destination = handle.destination.key
            if injections:
                Injections(database).add(self._runtime.scope, self._session, injections, is_in_history=False)
        return True

    def _is_outdated(self, handle: BackendHandle, turn_number: int) -> bool:
        """Whether another turn, a reset or a swap came while this turn was waiting for its recall."""
        return turn_number != self._turn_number or handle.generation != self._runtime.handle.generation

    def _has_missed_a_forget(self) -> bool:
        """If so, what was just recalled may have been forgotten since."""
        return self._runtime.forgets.latest(self._runtime.scope) != self._latest_forget

    def _fetch_first(self, handle: BackendHandle, prompt: str, state: SessionState) -> Recalled:
        return self._recall.fetch(
            handle,
            Query(text=self._query(handle, prompt), session=self._session),
            briefing=True,
            wanted=lambda hit: not self._is_from_before_reset(hit, state),
            key=(self._session, self._latest_forget, state.reset_at),
        )

    def _fetch(self, handle: BackendHandle, query: str, state: SessionState, told: Told) -> Recalled:
        """Hits for the query, without those that the model can still see in this conversation."""

        def is_new(hit: Hit) -> bool:
            is_in_context = hit.session == self._session and hit.at and hit.at.timestamp() > state.compacted_at
            return not (is_in_context or self._is_from_before_reset(hit, state)) and told.is_new(hit)

        in_context_since = datetime.fromtimestamp(state.compacted_at, UTC)
        request = Query(text=query, session=self._session, in_context_since=in_context_since)
        return self._recall.fetch(handle, request, briefing=False, wanted=is_new)

    def _query(self, handle: BackendHandle, prompt: str) -> str:
        """This is empty if nothing should be recalled."""
        settings, typed = handle.settings.memory, typed_by_user(prompt)
        if not settings.auto_recall or is_own_request(prompt) or is_small_talk(typed):
            return ""
        count = settings.recall_context_turns - 1  # The prompt itself counts as one turn.
        earlier = list(self._recent_turns)[-count:] if count > 0 else []
        query = compose_query(handle.sanitizer.clean(typed), earlier, settings.recall_max_query_chars)
        return shorten_middle(query, limits.QUERY_CHARS)

    def _is_from_before_reset(self, hit: Hit, state: SessionState) -> bool:
        """A saved note has no speaker, and does not count: it was meant to last."""
        return bool(hit.session == self._session and hit.speaker and hit.at and hit.at.timestamp() <= state.reset_at)


def _recalls_only_once(handle: BackendHandle) -> bool:
    """`recallEveryTurn` is false by default too, so what counts is that the user wrote it."""
    settings = handle.settings
    is_set = any(f"{section}.recallEveryTurn" in settings.origins for section in ("memory", settings.backend_section))
    return is_set and not settings.memory.recall_every_turn
