"""What one session's model is told: a system prompt that stays the same, and context for single turns."""

import time
from collections import deque
from contextlib import suppress

from afterword._backend.handle import BackendHandle
from afterword._errors import StorageError
from afterword._outbox.state import SessionState
from afterword._runtime.runtime import Runtime
from afterword._session.capture import TurnCapture
from afterword._session.recall import AutoRecall, Recalled, compose_query
from afterword._system import deadline, limits
from afterword._text.injected import is_own_request, typed_by_user
from afterword._text.render import bullets, fenced
from afterword._text.strings import one_line, shorten_middle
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

    def for_turn(self, handle: BackendHandle, prompt: str, state: SessionState) -> Turn:
        self._turn_number += 1
        turn_number = self._turn_number
        self.refresh(handle, state)
        self._current_prompt = shorten_middle(prompt, limits.ITEM_CHARS)
        if self.text is None:
            return self._first_turn(handle, state)
        turn = self.context(handle, self._current_prompt if handle.settings.memory.recall_every_turn else "", state)
        return turn if turn_number == self._turn_number else Turn(turn.system_prompt)

    def context(self, handle: BackendHandle, prompt: str, state: SessionState) -> Turn:
        """Recall for the prompt, and whatever the system prompt had to go without."""
        told, sections, hits = self.text or "", [], []
        if self._is_incomplete:
            late = self._fetch_first(handle, self._first_prompt or self._current_prompt, state)
            if not late.is_complete:
                return Turn(told, degraded=True)
            sections, hits = _first_sections(late, told), late.hits
            self._is_incomplete = False
            with self._runtime.catch_faults(), self._capture.changing_state() as saved:
                saved.is_prompt_incomplete = False
        recalled = self._new_hits(handle, prompt, state)
        known = one_line(told + fenced(*sections))
        sections.append(("Recalled for this prompt", _unknown(recalled.hits, known)))
        hits += [hit for hit in recalled.hits if hit not in hits]
        return Turn(told, fenced(*sections), degraded=not recalled.is_complete, hits=hits)

    def for_compaction(self, handle: BackendHandle, focus: str | None, state: SessionState) -> str:
        self.refresh(handle, state)
        last_turn = self._recent_turns[-1] if self._recent_turns else ""
        return fenced(
            ("Recalled", bullets(self._new_hits(handle, focus or self._current_prompt or last_turn, state).hits))
        )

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

    def _first_turn(self, handle: BackendHandle, state: SessionState) -> Turn:
        runtime, turn_number = self._runtime, self._turn_number
        with runtime.catch_faults(within=deadline.time_left() / 2):  # The other half is for the recall.
            # A session that was killed, or is open elsewhere, may hold just the turns that this one needs.
            if runtime.outbox.release(handle.scope, except_sessions=[self._session]):
                runtime.wake_delivery()
        with suppress(StorageError), deadline.within(_OPTIONAL_WRITE_SECONDS):  # A later turn can do this.
            runtime.shared.drop_prompts(idle_for=_LIFETIME_SECONDS)
        self._first_prompt = self._current_prompt
        recalled = self._fetch_first(handle, self._first_prompt, state)
        runtime.maintenance.request_once(handle)
        if turn_number != self._turn_number or handle.generation != runtime.handle.generation:
            return Turn(self.text or "")
        if (
            runtime.forgets.latest(runtime.scope) != self._latest_forget
        ):  # What was recalled may have been forgotten since.
            recalled = Recalled()
        text = fenced(*_first_sections(recalled, ""))
        self.text, self._is_incomplete, self._is_saved = text, not recalled.is_complete, False
        with runtime.catch_faults():
            try:
                self._is_saved = self._save(handle, text)
            except StorageError:
                if deadline.time_left() or recalled.is_complete:  # A late recall left no time, and is the real fault.
                    raise
        return Turn(text, degraded=self._is_incomplete, hits=recalled.hits)

    def _save(self, handle: BackendHandle, text: str) -> bool:
        """False if something was forgotten while the system prompt was being made."""
        with self._runtime.database.transaction():
            if self._runtime.forgets.latest(self._runtime.scope) != self._latest_forget:
                return False
            with self._capture.changing_state() as saved:
                saved.system_prompt, saved.is_prompt_incomplete = text, self._is_incomplete
                saved.system_prompt_destination = handle.destination.key
        return True

    def _fetch_first(self, handle: BackendHandle, prompt: str, state: SessionState) -> Recalled:
        return self._recall.fetch(
            handle,
            self._query(handle, prompt),
            briefing=True,
            wanted=lambda hit: not self._is_from_before_reset(hit, state),
            key=(self._session, self._latest_forget, state.reset_at),
        )

    def _new_hits(self, handle: BackendHandle, prompt: str, state: SessionState) -> Recalled:
        """Hits for the prompt, without those that the model can still see in this conversation."""

        def is_new(hit: Hit) -> bool:
            is_in_context = hit.session == self._session and hit.at and hit.at.timestamp() > state.compacted_at
            return not (is_in_context or self._is_from_before_reset(hit, state))

        return self._recall.fetch(handle, self._query(handle, prompt), briefing=False, wanted=is_new)

    def _query(self, handle: BackendHandle, prompt: str) -> str:
        settings = handle.settings.memory
        if not settings.auto_recall or is_own_request(prompt):
            return ""
        count = settings.recall_context_turns - 1  # The prompt itself counts as one turn.
        earlier = list(self._recent_turns)[-count:] if count > 0 else []
        query = compose_query(handle.sanitizer.clean(typed_by_user(prompt)), earlier, settings.recall_max_query_chars)
        return shorten_middle(query, limits.QUERY_CHARS)

    def _is_from_before_reset(self, hit: Hit, state: SessionState) -> bool:
        """A saved note has no speaker, and does not count: it was meant to last."""
        return bool(hit.session == self._session and hit.speaker and hit.at and hit.at.timestamp() <= state.reset_at)


def _first_sections(recalled: Recalled, told: str) -> list[tuple[str, str]]:
    """The sections of a system prompt, without what the model has been `told` already."""
    briefing = "" if "\n## Briefing\n" in told else recalled.briefing
    return [
        ("Briefing", briefing),
        ("Recalled for the first prompt", _unknown(recalled.hits, one_line(told + briefing))),
    ]


def _unknown(hits: list[Hit], known: str) -> str:
    return bullets([hit for hit in hits if one_line(hit.text) not in known])
