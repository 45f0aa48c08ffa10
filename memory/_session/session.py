"""One conversation's view of memory.

    before_turn → (call_tool …) → after_turn → … → before_compaction | reset | close

None of these calls raises on a fault of the backend or the disk; it shows in `Memory.status()` instead.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

from afterword._backend.contract import Record
from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, InputError
from afterword._operations import Operations
from afterword._outbox.state import SessionState
from afterword._session import tools
from afterword._session.capture import TurnCapture
from afterword._session.recall import AutoRecall, compose_query
from afterword._system import limits
from afterword._text.injected import OWN_REQUEST, typed_by_user
from afterword._text.render import bullets, fenced
from afterword._text.sanitize import now
from afterword._text.strings import fingerprint, one_line, shorten_middle
from afterword._types import Hit, Tool, Turn

# Longer than any provider keeps a prompt cache, so a fresh prompt costs nothing after this.
_PROMPT_LIFETIME_SECONDS = 6 * 3600
_RECENT_TURNS = 100
OFF_NOTICE = "Memory is off. The user can turn it on with `afterword use local`."


class Session:
    """Get one from `Memory.session`."""

    def __init__(self, operations: Operations, recall: AutoRecall, id: str, *, subagent: bool) -> None:
        self.id = id
        self._operations, self._runtime, self._recall = operations, operations.runtime, recall
        self._subagent, self._capture = subagent, TurnCapture(self._runtime, id)
        self._prompt: str | None = None
        self._generation = self._runtime.handle.generation
        self._serial = 0  # goes up with each prompt and reset, so that a late recall knows it is stale
        self._recent: deque[str] = deque(maxlen=_RECENT_TURNS)
        self._current = ""
        self._asked_while_off: deque[str] = deque(maxlen=_RECENT_TURNS)
        self._closed = False

    def before_turn(self, prompt: str) -> Turn:
        """What to add to the model's request. The system prompt is made on the first turn, then keeps its bytes."""
        self._runtime.follow_config()
        prompt = _as_text(prompt)
        handle = self._runtime.handle
        if not handle.is_on or self._runtime.closed:
            self._asked_while_off.append(fingerprint(prompt))
            return Turn()
        with self._runtime.catch_faults():
            turn = self._prepare(handle, prompt)
            if handle.generation == self._runtime.handle.generation:  # or else it is what the old backend recalled
                return turn
        return Turn(tools=self._tools())

    def after_turn(self, prompt: str, reply: str, *, tool_calls: Iterable[Mapping[str, Any]] = ()) -> None:
        """Put the turn on disk. Either half may be empty. A turn that began while memory was off is dropped.

        Each of `tool_calls` has a `name` and `arguments`, and may have a `status` ("ok" or "failed") and an `output`.
        """
        prompt, reply = _as_text(prompt), _as_text(reply)
        if self._asked_while_off and fingerprint(prompt) in self._asked_while_off:
            self._asked_while_off.clear()
            return
        with self._runtime.catch_faults():
            handle = self._runtime.handle
            if self._subagent or not handle.is_on:
                return
            prompt, reply = handle.sanitizer.message(typed_by_user(prompt)), handle.sanitizer.message(reply)
            self._recent.append(shorten_middle(f"{prompt}\n{reply}".strip(), limits.QUERY_CHARS // _RECENT_TURNS))
            self._runtime.open_sessions.add(self.id)
            self._capture.record(prompt, reply, self._tool_records(handle, tool_calls))

    def call_tool(self, name: str, arguments: Mapping[str, Any] | str) -> str:
        """Run `retain`, `recall` or `reflect` for the model. `arguments` may still be JSON text."""
        handle = self._runtime.handle
        if not handle.is_on:
            return OFF_NOTICE
        try:
            return tools.call(self._operations, name, arguments, session=self.id)
        except InputError as error:
            return f"Error: {handle.explain(error)}"
        except AfterwordError as error:
            self._runtime.record_fault(error)
            return f"Error: memory is unavailable, so go on without it. {handle.explain(error)}"

    def before_compaction(self, focus: str | None = None, guidance: str | None = None) -> str:
        """Retain the conversation so far, and return memories for the host's summariser, or "".

        `focus` is what the user asked the summary to keep, and steers the recall. `guidance` is the host's private
        instruction to its summariser: it is taken so that it need not be mixed into `focus`, and goes nowhere.
        """
        with self._runtime.catch_faults():
            handle = self._runtime.handle
            if not handle.is_on or self._subagent:
                return ""
            state = self._capture.state()
            self._retain_now(compacting=True)
            query = self._query(handle, focus or self._current or (self._recent[-1] if self._recent else ""))
            hits = self._recall.fetch(handle, query, briefing=False, wanted=lambda hit: self._is_news(hit, state))[1]
            return fenced(("Recalled", bullets(hits))) if handle is self._runtime.handle else ""
        return ""

    def reset(self) -> None:
        """Retain what was said, and start afresh: it enters no later summary, query or compaction context."""
        self._serial += 1
        self._prompt, self._current = None, ""
        self._recent.clear()
        if not self._subagent:
            with self._runtime.catch_faults():
                self._capture.mark_reset()

    def command(self, line: str) -> str:
        """Run `/memory …` for the user, and return what to show them."""
        from afterword._session.commands import run_command

        return run_command(self, line)

    def close(self) -> None:
        """Retain the turns that were waiting. Delivery goes on in the background."""
        self._closed = True
        if self.id in self._runtime.open_sessions and not self._subagent:
            self._retain_now()
            self._runtime.open_sessions.discard(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _tools(self) -> list[Tool]:
        return tools.definitions() if self._runtime.handle.is_on else []

    def _tool_records(self, handle: BackendHandle, tool_calls: Iterable[Mapping[str, Any]]) -> list[Record]:
        """A malformed call shows in `status`, and must not cost the turn."""
        with self._runtime.catch_faults():
            if tool_calls and "tool" in handle.backend._kinds:
                from afterword.transcripts.ingest import Ingester
                from afterword.transcripts.tool_calls import from_runtime

                ingester = Ingester(handle.sanitizer, self.id, str(self._runtime.cwd.absolute()))
                return ingester.records(from_runtime(tool_calls), now()).records
        return []

    def _prepare(self, handle: BackendHandle, prompt: str) -> Turn:
        self._asked_while_off.clear()
        if self._subagent:
            return Turn(tools=self._tools())
        serial = self._serial = self._serial + 1
        self._runtime.open_sessions.add(self.id)
        state = self._capture.state()
        if self._generation != handle.generation:
            self._generation, self._prompt = handle.generation, None
            self._recent.clear()  # What was said to one backend is not sent to another as a query.
        elif self._prompt is None and state.prompt_for == handle.destination.key:
            self._prompt = state.prompt if time.time() - state.active_at < _PROMPT_LIFETIME_SECONDS else None
        self._current = shorten_middle(prompt, limits.ITEM_CHARS)

        if (system_prompt := self._prompt) is not None:
            context = self._context(handle, self._current) if handle.lifecycle.recall_every_turn else ""
            return Turn(system_prompt, context if serial == self._serial else "", self._tools())
        system_prompt = self._first_prompt(handle, self._query(handle, self._current), state)
        if serial == self._serial and handle.generation == self._runtime.handle.generation:
            self._prompt = system_prompt
            with self._runtime.catch_faults():
                self._capture.keep_prompt(system_prompt, handle)
        return Turn(self._prompt or "", "", self._tools())

    def _first_prompt(self, handle: BackendHandle, query: str, state: SessionState) -> str:
        # A session that was killed, or is open elsewhere, may hold just what this one needs.
        if self._runtime.outbox.release(handle.scope, except_sessions=[self.id]):
            self._runtime.wake()
        self._runtime.shared.drop_prompts(idle_for=_PROMPT_LIFETIME_SECONDS)
        briefing, hits = self._recall.fetch(
            handle, query, briefing=True, wanted=lambda hit: self._since_reset(hit, state)
        )
        briefed = one_line(briefing)
        news = [hit for hit in hits if one_line(hit.text) not in briefed]
        return fenced(("Briefing", briefing), ("Recalled for the first prompt", bullets(news)))

    def _recall_for(self, prompt: str) -> str:
        """For a host that has no system prompt to give, and so takes recall with every prompt."""
        with self._runtime.catch_faults():
            self._runtime.open_sessions.add(self.id)
            return self._context(self._runtime.handle, shorten_middle(prompt, limits.ITEM_CHARS))
        return ""

    def _context(self, handle: BackendHandle, prompt: str) -> str:
        state = self._capture.state()
        query = self._query(handle, prompt)
        hits = self._recall.fetch(handle, query, briefing=False, wanted=lambda hit: self._is_news(hit, state))[1]
        news = [hit for hit in hits if one_line(hit.text) not in (state.prompt or "")]
        return fenced(("Recalled for this prompt", bullets(news)))

    def _query(self, handle: BackendHandle, prompt: str) -> str:
        lifecycle = handle.lifecycle
        if not lifecycle.auto_recall or OWN_REQUEST in prompt[:200]:
            return ""
        earlier = list(self._recent)[1 - lifecycle.recall_context_turns :] if lifecycle.recall_context_turns > 1 else []
        query = compose_query(handle.sanitizer.clean(typed_by_user(prompt)), earlier, lifecycle.recall_max_query_chars)
        return shorten_middle(query, limits.QUERY_CHARS)

    def _is_news(self, hit: Hit, state: SessionState) -> bool:
        """What this session said since it was last compacted is still before the model."""
        still_in_context = hit.session == self.id and hit.at and hit.at.timestamp() > state.compacted_at
        return self._since_reset(hit, state) and not still_in_context

    def _since_reset(self, hit: Hit, state: SessionState) -> bool:
        """A note that was saved on purpose has no speaker, and outlives a reset."""
        return not (hit.session == self.id and hit.speaker and hit.at and hit.at.timestamp() <= state.reset_at)

    def _retain_now(self, *, compacting: bool = False) -> None:
        with self._runtime.catch_faults():
            self._capture.release(compacting=compacting)

    def _reload(self) -> None:
        self._prompt = None
        with self._runtime.catch_faults():
            self._capture.keep_prompt(None, self._runtime.handle)


def _as_text(content: object) -> str:
    """A host may pass None, or a message's content blocks, and must not lose the turn for it."""
    if isinstance(content, str):
        return content
    from afterword.transcripts.model import text_of

    return text_of(content)
