"""One conversation's view of memory.

    before_turn → (call_tool …) → after_turn → … → before_compaction | reset | close

None of these calls raises on a fault of the backend or the disk; it shows in `Memory.status()` instead.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, InputError
from afterword._outbox.state import SessionState
from afterword._records import Record
from afterword._runtime.runtime import Runtime
from afterword._session.capture import TurnCapture
from afterword._session.commands import run_command
from afterword._session.recall import AutoRecall, compose_query
from afterword._session.tools import run_tool
from afterword._settings.load import StrPath
from afterword._system import limits
from afterword._text.injected import is_own_request, typed_by_user
from afterword._text.render import OFF_NOTICE, bullets, fenced
from afterword._text.sanitize import now
from afterword._text.strings import fingerprint, one_line, shorten_middle
from afterword._text.tool_schemas import memory_tools
from afterword._types import Hit, Tool, Turn

if TYPE_CHECKING:
    from afterword._memory import Memory

# No provider keeps a prompt cache this long, so after such a pause a new system prompt costs nothing extra.
_SYSTEM_PROMPT_LIFETIME_SECONDS = 6 * 3600
_RECENT_TURNS = 100


class Session:
    """Get one from `Memory.session`."""

    def __init__(self, memory: Memory, runtime: Runtime, recall: AutoRecall, id: str, *, subagent: bool) -> None:
        self.id = id
        self._memory, self._runtime, self._recall = memory, runtime, recall
        self._subagent, self._capture = subagent, TurnCapture(runtime, id)
        self._system_prompt: str | None = None
        self._generation = runtime.handle.generation
        self._turn_number = 0  # A reset counts too. A recall that ends after the number has changed is dropped.
        self._recent_turns: deque[str] = deque(maxlen=_RECENT_TURNS)
        self._current_prompt = ""
        self._asked_while_off: deque[str] = deque(maxlen=_RECENT_TURNS)
        self._closed = False

    def before_turn(self, prompt: str) -> Turn:
        """What to add to the model's request. The system prompt is made on the first turn, and then stays the same."""
        self._runtime.follow_config()
        prompt = _as_text(prompt)
        handle = self._runtime.handle
        if not handle.is_on or self._runtime.closed:
            self._asked_while_off.append(fingerprint(prompt))
            return Turn()
        self._asked_while_off.clear()
        if not self._subagent:
            with self._runtime.catch_faults():
                system_prompt, context = self._recall_for_turn(handle, prompt)
                if self._is_live(handle):  # After a swap, what the old backend recalled must not be used.
                    return Turn(system_prompt, context, memory_tools())
        return Turn(tools=self.tools())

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
            self._recent_turns.append(shorten_middle(f"{prompt}\n{reply}".strip(), limits.QUERY_CHARS // _RECENT_TURNS))
            self._runtime.open_sessions.add(self.id)
            self._capture.add_turn(prompt, reply, self._tool_records(handle, tool_calls))

    def tools(self) -> list[Tool]:
        """The tools to offer the model, as in `before_turn`. There are none while memory is off."""
        self._runtime.follow_config()
        return memory_tools() if self._runtime.handle.is_on else []

    def call_tool(self, name: str, arguments: Mapping[str, Any] | str) -> str:
        """Run `retain`, `recall` or `reflect` for the model. `arguments` may still be JSON text."""
        handle = self._runtime.handle
        if not handle.is_on:
            return OFF_NOTICE
        try:
            return run_tool(self._memory, self._runtime, name, arguments, session=self.id)
        except InputError as error:
            return f"Error: {handle.explain(error)}"
        except AfterwordError as error:
            self._runtime.record_fault(error)
            return f"Error: memory is unavailable, so go on without it. {handle.explain(error)}"

    def context_for(self, prompt: str) -> str:
        """What `Turn.context` would hold with `memory.recallEveryTurn` set. It leaves the system prompt alone."""
        with self._runtime.catch_faults():
            handle = self._runtime.handle
            if handle.is_on and not self._subagent:
                self._runtime.open_sessions.add(self.id)
                return self._context(handle, shorten_middle(_as_text(prompt), limits.ITEM_CHARS))
        return ""

    def read_tool_calls(self, transcript: StrPath) -> None:
        """Take this session's tool calls from the host's transcript, where `after_turn` cannot be given them."""
        with self._runtime.catch_faults():
            if self._runtime.handle.is_on:
                from afterword._session.transcript_calls import queue_new_tool_calls

                queue_new_tool_calls(self._runtime, self.id, Path(transcript))

    def before_compaction(self, focus: str | None = None, guidance: str | None = None) -> str:
        """Retain the conversation so far, and return memories for the host's summariser, or "".

        `focus` is what the user asked the summary to keep, and steers the recall. `guidance` is the host's private
        instruction to its summariser. It is accepted so that it need not be mixed into `focus`, and is never used.
        """
        with self._runtime.catch_faults():
            handle = self._runtime.handle
            if not handle.is_on or self._subagent:
                return ""
            state = self._capture.state()
            with self._runtime.catch_faults():
                self._capture.end(compacting=True)
            last_turn = self._recent_turns[-1] if self._recent_turns else ""
            hits = self._new_hits(handle, focus or self._current_prompt or last_turn, state)
            if self._is_live(handle):
                return fenced(("Recalled", bullets(hits)))
        return ""

    def reset(self) -> None:
        """Retain what was said, and start afresh: it enters no later summary, query or compaction context."""
        self._turn_number += 1
        self._system_prompt, self._current_prompt = None, ""
        self._recent_turns.clear()
        if not self._subagent:
            with self._runtime.catch_faults():
                self._capture.mark_reset()

    def command(self, line: str) -> str:
        """Run a `/memory` command for the user, and return what to show them."""
        self._runtime.follow_config()
        is_current = self._generation == self._runtime.handle.generation
        try:
            return run_command(line, self._memory, self._system_prompt if is_current else None, self._reload)
        except AfterwordError as error:
            return f"Error: {self._runtime.handle.explain(error)}"

    def close(self) -> None:
        """End the session, and release the turns that were held. Delivery goes on in the background."""
        runtime, was_closed = self._runtime, self._closed
        self._closed = True
        if self._subagent or runtime.closed:
            return
        with runtime.catch_faults():
            # The turns may have been captured by another process, as they are when each hook is a process.
            has_earlier_turns = not was_closed and runtime.handle.is_on and self._capture.state().last_message
            if self.id in runtime.open_sessions or has_earlier_turns:
                runtime.open_sessions.discard(self.id)
                self._capture.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_live(self, handle: BackendHandle) -> bool:
        return handle.generation == self._runtime.handle.generation

    def _tool_records(self, handle: BackendHandle, tool_calls: Iterable[Mapping[str, Any]]) -> list[Record]:
        """A malformed call shows in `status`, and the turn is stored without its calls."""
        with self._runtime.catch_faults():
            if tool_calls and "tool" in handle.backend.record_kinds:
                from afterword.transcripts.ingest import Ingester
                from afterword.transcripts.tool_calls import from_runtime

                ingester = Ingester(handle.sanitizer, self.id, str(self._runtime.cwd.absolute()))
                return ingester.records(from_runtime(tool_calls), now()).records
        return []

    def _recall_for_turn(self, handle: BackendHandle, prompt: str) -> tuple[str, str]:
        """The system prompt and the context."""
        self._turn_number += 1
        turn_number = self._turn_number
        self._runtime.open_sessions.add(self.id)
        self._current_prompt = shorten_middle(prompt, limits.ITEM_CHARS)
        state = self._capture.state()
        if self._generation != handle.generation:
            self._generation, self._system_prompt = handle.generation, None
            self._recent_turns.clear()  # What was said to one backend is not sent to another as a query.
        elif self._system_prompt is None and state.system_prompt_destination == handle.destination.key:
            is_fresh = time.time() - state.active_at < _SYSTEM_PROMPT_LIFETIME_SECONDS
            self._system_prompt = state.system_prompt if is_fresh else None

        system_prompt = self._system_prompt
        if system_prompt is not None:
            context = self._context(handle, self._current_prompt) if handle.settings.memory.recall_every_turn else ""
            return system_prompt, context if turn_number == self._turn_number else ""
        system_prompt = self._new_system_prompt(handle, state)
        if turn_number == self._turn_number and self._is_live(handle):
            self._system_prompt = system_prompt
            with self._runtime.catch_faults():
                self._capture.save_system_prompt(system_prompt, handle)
        return self._system_prompt or "", ""

    def _new_system_prompt(self, handle: BackendHandle, state: SessionState) -> str:
        runtime = self._runtime
        # A session that was killed, or is open elsewhere, may hold just the turns that this one needs.
        if runtime.outbox.release(handle.scope, except_sessions=[self.id]):
            runtime.wake_delivery()
        runtime.shared.drop_prompts(idle_for=_SYSTEM_PROMPT_LIFETIME_SECONDS)
        query = self._query(handle, self._current_prompt)
        briefing, hits = self._recall.fetch(
            handle, query, briefing=True, wanted=lambda hit: not self._is_from_before_reset(hit, state)
        )
        runtime.maintenance.request_once(handle)
        briefed = one_line(briefing)
        news = [hit for hit in hits if one_line(hit.text) not in briefed]
        return fenced(("Briefing", briefing), ("Recalled for the first prompt", bullets(news)))

    def _context(self, handle: BackendHandle, prompt: str) -> str:
        state = self._capture.state()
        hits = self._new_hits(handle, prompt, state)
        news = [hit for hit in hits if one_line(hit.text) not in (state.system_prompt or "")]
        return fenced(("Recalled for this prompt", bullets(news)))

    def _new_hits(self, handle: BackendHandle, prompt: str, state: SessionState) -> list[Hit]:
        """Hits for the prompt, without those that the model can still see in this conversation."""

        def is_new(hit: Hit) -> bool:
            is_in_context = hit.session == self.id and hit.at and hit.at.timestamp() > state.compacted_at
            return not (is_in_context or self._is_from_before_reset(hit, state))

        return self._recall.fetch(handle, self._query(handle, prompt), briefing=False, wanted=is_new)[1]

    def _query(self, handle: BackendHandle, prompt: str) -> str:
        settings = handle.settings.memory
        if not settings.auto_recall or is_own_request(prompt):
            return ""
        count = settings.recall_context_turns - 1  # The prompt itself counts as one turn.
        earlier = list(self._recent_turns)[-count:] if count > 0 else []
        query = compose_query(handle.sanitizer.clean(typed_by_user(prompt)), earlier, settings.recall_max_query_chars)
        return shorten_middle(query, limits.QUERY_CHARS)

    def _is_from_before_reset(self, hit: Hit, state: SessionState) -> bool:
        """This is false for a saved note, which has no speaker: it was meant to last, so a reset does not hide it."""
        return bool(hit.session == self.id and hit.speaker and hit.at and hit.at.timestamp() <= state.reset_at)

    def _reload(self) -> None:
        self._system_prompt = None
        with self._runtime.catch_faults():
            self._capture.save_system_prompt(None, self._runtime.handle)


def _as_text(content: object) -> str:
    """A host may pass None, or a message's content blocks, and must not lose the turn for it."""
    if isinstance(content, str):
        return content
    from afterword.transcripts.model import text_of

    return text_of(content)
