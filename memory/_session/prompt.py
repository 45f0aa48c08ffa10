"""What one session's model is told: a system prompt that stays the same, and context for single turns."""

import json
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from afterword._engine.briefings import Briefed
from afterword._engine.engine import Engine
from afterword._engine.handle import Handle
from afterword._engine.recall import AutoRecall, Followed, Recalled
from afterword._engine.sessions import InjectionRow, PromptSources, SessionState
from afterword._errors import StorageError
from afterword._records import Query
from afterword._scope import Scope
from afterword._session.after_tool import ToolUse, cued_hits
from afterword._session.context import Context, Delivery, Injector, Seen, of_briefing, of_hit
from afterword._system import deadline, limits
from afterword._text.injected import is_own_request, typed_by_user
from afterword._text.render import BRIEFING_TITLE, bullets, fenced
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import shorten_middle
from afterword._types import Hit, Turn

# No provider keeps a prompt cache this long, so after such a pause a new system prompt costs nothing extra.
_LIFETIME_SECONDS = 6 * 3600
_RECENT_TURNS = 100
_OPTIONAL_WRITE_SECONDS = 0.2


class SessionPrompt:
    """The system prompt is saved in the session's state. That is how a forget in another process can withdraw it."""

    def __init__(self, engine: Engine, recall: AutoRecall, scope: Scope, session: str) -> None:
        self._engine, self._store, self._recall = engine, engine.store, recall
        self._scope, self._session = scope, session
        self.text: str | None = None
        self._sources: PromptSources | None = None
        self._is_saved = self._is_incomplete = False
        self._follow_error: str | None = None  # why the server could not say what other machines have forgotten
        self._notes_for_all: str | None = None  # their version at this turn, if it is known
        self._generation = engine.tenant(scope).handle.generation
        self._latest_forget: int | None = None
        self._turn_number = 0  # A reset counts too. A recall that ends after the number has changed is dropped.
        self._recent_turns: deque[str] = deque(maxlen=_RECENT_TURNS)
        self._first_prompt = self._current_prompt = ""

    def for_turn(self, handle: Handle, prompt: str, *, keeps_context: bool) -> Turn:
        self._turn_number += 1
        is_every_turn = handle.settings.memory.recall_every_turn
        state = self.refresh(handle)
        self._current_prompt = shorten_middle(prompt, limits.ITEM_CHARS)
        # Nobody in the conversation knows that the project has changed its notes, so the agent would obey the old ones.
        if self._sources and not self._is_incomplete and self._notes_for_all not in (None, self._sources.notes_for_all):
            self.text = None
        if self.text is None:
            return self._first_turn(handle, state)
        # After a greeting, the one recall is still to come. If its context is not kept, it must come again.
        query = self._query(handle, self._current_prompt) if is_every_turn or not state.has_recalled else ""
        text, context = self.text, self._context(handle, query, state, Delivery(is_kept=keeps_context))
        if query and keeps_context and not (is_every_turn or context.is_degraded):
            self._save_has_recalled()
        if self._follow_error and self._scope.user:  # They may have had it forgotten on another machine.
            text = ""
        return Turn(text, context.text, degraded=context.is_degraded, hits=list(context.hits))

    def context_for(self, handle: Handle, prompt: str, how: Delivery, *, briefing: bool) -> Context:
        """Context alone. This recalls for each prompt, unless the user has said that only the first should."""
        if briefing or self._is_incomplete or self._query(handle, prompt):
            self.follow(handle)
        state = self.refresh(handle)
        if briefing:
            self._make_briefing_due(handle)
        # `recallEveryTurn` is false by default too, so what counts is that the user wrote it.
        only_once = handle.is_set("recallEveryTurn") and not handle.settings.memory.recall_every_turn
        query = "" if only_once and state.has_recalled else self._query(handle, prompt)
        context = self._context(handle, query, state, how)
        if only_once and query and not context.is_degraded:
            self._save_has_recalled()
        return context

    def after_tool(self, handle: Handle, use: ToolUse) -> str:
        remedies, notes = cued_hits(self._store, handle.destination, self._session, use)
        injector = Injector(self._store, self._scope, self._session, self._sources, Delivery())
        return injector.after_tool(remedies, notes, self._engine.catch_faults(self._scope)).text

    def for_compaction(self, handle: Handle, focus: str | None, state: SessionState) -> str:
        """What was injected is not left out here, since the compaction is about to drop it."""
        last_turn = self._recent_turns[-1] if self._recent_turns else ""
        subjects = (self._query(handle, text) for text in (focus or "", self._current_prompt, last_turn))
        recalled = self._fetch(handle, next(filter(None, subjects), ""), state, Seen())
        return fenced(("Recalled", bullets(recalled.hits)))

    def add_turn(self, text: str) -> None:
        if self._latest_forget is None:
            self._latest_forget = self._store.policy.latest_forget(self._scope)
        self._recent_turns.append(shorten_middle(text, limits.QUERY_CHARS // _RECENT_TURNS))

    def reset(self) -> None:
        self._turn_number += 1
        self.text = None
        self._drop_earlier_turns()

    def reload(self) -> None:
        self.text = None
        with self._store.sessions.changing(self._scope, self._session) as state:
            state.prompt = state.prompt_sources = None

    def follow(self, handle: Handle) -> bool:
        """Before a recall, learn what other machines and the user's project have changed. True if a server answered."""
        followed = Followed()
        if handle.is_shared or self._scope.user:
            saved = self._store.sessions.get(self._scope, self._session).prompt
            if (prompt := self.text or saved) is not None or handle.is_shared:
                followed = self._recall.follow(handle, prompt=prompt)
        self._follow_error, self._notes_for_all = followed.error if handle.is_shared else None, followed.notes_for_all
        return handle.is_shared and not self._follow_error

    def refresh(self, handle: Handle) -> SessionState:
        """Catch up with swaps, and with forgets by any process. Returns the session's saved state."""
        state = self._store.sessions.get(self._scope, self._session)
        latest_forget = self._store.policy.latest_forget(self._scope)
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
            if is_fresh and state.prompt_sources and state.prompt_destination == handle.destination.key:
                self.text, self._is_saved, self._is_incomplete = state.prompt, True, state.is_prompt_incomplete
                self._sources = PromptSources(*json.loads(state.prompt_sources))
        elif self._is_saved and state.prompt != self.text:
            self.text = None
        if self.text is None:
            self._sources, self._is_incomplete = None, False
        return state

    def _save_has_recalled(self) -> None:
        with self._engine.catch_faults(self._scope), self._store.sessions.changing(self._scope, self._session) as saved:
            saved.has_recalled = True

    def _drop_earlier_turns(self) -> None:
        self._recent_turns.clear()
        self._first_prompt = self._current_prompt = ""

    def _context(self, handle: Handle, query: str, state: SessionState, how: Delivery) -> Context:
        """Recall for the query, and whatever the system prompt had to go without."""
        sources, turn_number, was_incomplete = self._sources, self._turn_number, self._is_incomplete
        if self._follow_error or not (query or was_incomplete):
            return Context(is_degraded=bool(self._follow_error))
        late = Recalled(is_complete=True)
        if was_incomplete:
            late = self._fetch_first(handle, self._first_prompt or self._current_prompt, state)
        if not late.is_complete:
            return Context(is_degraded=True)
        injector = Injector(self._store, self._scope, self._session, sources, how, query)
        recalled = self._fetch(handle, query, state, injector.seen())
        if self._is_outdated(handle, turn_number):
            return Context()
        if self._has_missed_a_forget():
            return Context(is_degraded=True)
        if was_incomplete:
            self._is_incomplete = False
            with (
                self._engine.catch_faults(self._scope),
                self._store.sessions.changing(self._scope, self._session) as saved,
            ):
                saved.is_prompt_incomplete = False
        briefing = Briefed() if sources and sources.briefing else late.briefing
        hits, catch_faults = [*late.hits, *recalled.hits], self._engine.catch_faults(self._scope)
        context = injector.inject(briefing, hits, self._latest_forget, catch_faults)
        return context._replace(is_degraded=not recalled.is_complete)

    def _first_turn(self, handle: Handle, state: SessionState) -> Turn:
        turn_number = self._turn_number
        self._begin_session(handle)
        self._first_prompt = self._current_prompt
        recalled = self._fetch_first(handle, self._first_prompt, state)
        if self._is_outdated(handle, turn_number):
            return Turn(self.text or "")
        if self._has_missed_a_forget():
            recalled = Recalled()
        briefing = recalled.briefing.text
        hits = Seen(system_prompt=PromptSources(briefing, {})).take_new(recalled.hits)
        text = fenced((BRIEFING_TITLE, briefing), ("Recalled for the first prompt", bullets(hits)))
        self.text = text
        self._sources = PromptSources(briefing, {hit.id: hit.text for hit in hits}, recalled.notes_for_all)
        self._is_incomplete, self._is_saved = not recalled.is_complete, False
        with self._engine.catch_faults(self._scope):
            try:
                given = [of_briefing(briefing, recalled.briefing.sources)] if briefing else []
                given += [of_hit(hit, "prompt", self._first_prompt) for hit in hits]
                self._is_saved = self._save(handle, given, has_recalled=bool(self._query(handle, self._first_prompt)))
            except StorageError:
                if deadline.time_left() or recalled.is_complete:  # A late recall left no time, and is the real fault.
                    raise
        return Turn(text, degraded=self._is_incomplete, hits=recalled.hits)

    def _make_briefing_due(self, handle: Handle) -> None:
        """The system prompt is left empty, so the briefing comes as context, just as one that was late does."""
        self._begin_session(handle)
        self.text, self._sources, self._is_incomplete, self._is_saved = "", PromptSources("", {}), True, False
        with self._engine.catch_faults(self._scope, deadline.time_left() / 2):
            self._is_saved = self._save(handle, [])

    def _begin_session(self, handle: Handle) -> None:
        with self._engine.catch_faults(self._scope, deadline.time_left() / 2):  # The other half is for the recall.
            # A session that was killed, or is open elsewhere, may hold just the turns that this one needs.
            if self._store.jobs.release(self._scope, except_sessions=[self._session]):
                self._engine.runner.wake(handle.destination)
            self._engine.check_index(handle)
        with suppress(StorageError), deadline.within(_OPTIONAL_WRITE_SECONDS):  # A later turn can do this.
            self._store.sessions.drop_prompts(idle_for=_LIFETIME_SECONDS)

    def _save(self, handle: Handle, injected: Sequence[InjectionRow], *, has_recalled: bool = False) -> bool:
        """False if something was forgotten while the system prompt was being made."""
        sessions = self._store.sessions
        with self._store.db.transaction():
            if self._has_missed_a_forget():
                return False
            with sessions.changing(self._scope, self._session) as saved:
                saved.prompt, saved.prompt_sources = self.text, json.dumps(self._sources)
                saved.prompt_destination, saved.is_prompt_incomplete = handle.destination.key, self._is_incomplete
                saved.has_recalled |= has_recalled
            if handle.is_shared:  # If another machine erases the user, this one must know that it holds their text.
                self._store.destinations.register(handle.destination)
            if injected:
                sessions.add_injections(self._scope, self._session, injected, in_history=False)
        return True

    def _is_outdated(self, handle: Handle, turn_number: int) -> bool:
        """Whether another turn, a reset or a swap came while this turn was waiting for its recall."""
        return (
            turn_number != self._turn_number or handle.generation != self._engine.tenant(self._scope).handle.generation
        )

    def _has_missed_a_forget(self) -> bool:
        """If so, what was just recalled may have been forgotten since."""
        return self._store.policy.latest_forget(self._scope) != self._latest_forget

    def _fetch_first(self, handle: Handle, prompt: str, state: SessionState) -> Recalled:
        query = Query(text=self._query(handle, prompt), session=self._session)
        key = self._session, self._latest_forget, state.reset_at
        if self._follow_error == TimeoutError.__name__:
            self._recall.fetch_for_later(handle, query, key)
        if self._follow_error:
            return Recalled()
        return self._recall.fetch(
            handle, query, briefing=True, wanted=lambda hit: not self._is_from_before_reset(hit, state), key=key
        )

    def _fetch(self, handle: Handle, query: str, state: SessionState, seen: Seen) -> Recalled:
        """Hits for the query, without those that the model can still see in this conversation."""

        def is_new(hit: Hit) -> bool:
            is_in_context = hit.session == self._session and hit.at and hit.at.timestamp() > state.compacted_at
            return not (is_in_context or self._is_from_before_reset(hit, state)) and seen.is_new(hit)

        if self._follow_error:
            return Recalled()
        in_context_since = datetime.fromtimestamp(state.compacted_at, UTC)
        request = Query(text=query, session=self._session, in_context_since=in_context_since)
        return self._recall.fetch(handle, request, briefing=False, wanted=is_new)

    def _query(self, handle: Handle, prompt: str) -> str:
        """The prompt, after as many earlier turns as fit. This is empty if nothing should be recalled."""
        settings, typed = handle.settings.memory, typed_by_user(prompt)
        if not settings.auto_recall or is_own_request(prompt) or is_small_talk(typed):
            return ""
        limit = settings.recall_max_query_chars or limits.QUERY_CHARS
        query = shorten_middle(handle.sanitizer.clean(typed), limit)
        count = settings.recall_context_turns - 1  # The prompt itself counts as one turn.
        for text in reversed(list(self._recent_turns)[-count:] if query and count > 0 else []):
            room = limit - len(query) - 1
            if room < min(len(text), 40):
                break
            query = f"{shorten_middle(text, room)}\n{query}"
        return shorten_middle(query, limits.QUERY_CHARS)

    def _is_from_before_reset(self, hit: Hit, state: SessionState) -> bool:
        """A saved note has no speaker, and does not count: it was meant to last."""
        return bool(hit.session == self._session and hit.speaker and hit.at and hit.at.timestamp() <= state.reset_at)
