"""One conversation's view of memory.

    before_turn → (call_tool …) → after_turn → … → before_compaction | reset | close

None of these calls raises on a fault of the backend or the disk; it shows in `Memory.status()` instead.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, InputError
from afterword._records import Record
from afterword._runtime.runtime import Runtime
from afterword._session.capture import TurnCapture
from afterword._session.prompt import SessionPrompt
from afterword._session.recall import AutoRecall
from afterword._session.turns import TurnWriter
from afterword._settings.load import StrPath
from afterword._system import limits
from afterword._text.injected import origin_of, typed_by_user
from afterword._text.render import OFF_NOTICE
from afterword._text.sanitize import now
from afterword._text.strings import fingerprint, one_line, shorten_middle
from afterword._text.tool_schemas import memory_tools
from afterword._types import Metadata, Origin, Tool, Turn

if TYPE_CHECKING:
    from afterword._memory import Memory

_MOST_OFF_PROMPTS = 100
_MOST_TURNS_AT_ONCE = 16
_SHORTEST_WRITE_SECONDS = 0.5  # However short a deadline is set, a write may wait this long for another's to end.


class Session:
    """Get one from `Memory.session`."""

    def __init__(
        self, memory: Memory, runtime: Runtime, recall: AutoRecall, writer: TurnWriter, id: str, *, subagent: bool
    ) -> None:
        self.id = id
        self._memory, self._runtime, self._subagent = memory, runtime, subagent
        self._capture = TurnCapture(runtime, writer, id)
        self._prompt = SessionPrompt(runtime, recall, self._capture, id)
        self._asked_while_off: deque[str] = deque(maxlen=_MOST_OFF_PROMPTS)  # hashes of prompts
        self._prompt_times: dict[str, float] = {}  # when the prompts that await their replies came, by their hashes
        self._closed = False

    def before_turn(self, prompt: str, *, keeps_context: bool = True) -> Turn:
        """What to add to the model's request. The system prompt is made on the first turn, and then stays the same.

        What one turn's `context` held is not in a later turn's. If you do not keep `context` in the conversation's
        history, pass `keeps_context=False`, and it comes again whenever it is relevant.
        """
        prompt = _as_text(prompt)
        with self._guarded():
            handle = self._runtime.handle_if_on()
            if not handle:
                self._said_while_off(prompt, awaits_reply=True)
                return Turn()
            self._asked_while_off.clear()
            self._await_reply(prompt)
            if self._subagent:
                return Turn(tools=memory_tools())
            self._runtime.open_sessions.add(self.id)
            if prompt:
                self._runtime.erased_sessions.begin_turn(self._runtime.scope, self.id)
            state = self._capture.state()
            if prompt and state.off_since:
                self._capture.mark_on(handle)
            turn = self._prompt.for_turn(handle, prompt, state, keeps_context=keeps_context)
            if self._is_live(handle):  # After a swap, what the old backend recalled must not be used.
                return replace(turn, tools=memory_tools())
        return Turn(tools=self.tools(), degraded=self._runtime.handle.is_on)

    def after_turn(
        self,
        prompt: str,
        reply: str,
        *,
        tool_calls: Iterable[Mapping[str, Any]] = (),
        origin: Origin = "user",
        metadata: Metadata | None = None,
    ) -> None:
        """Put the turn on disk. Either half may be empty. A turn that began while memory was off is dropped.

        Each of `tool_calls` has a `name` and `arguments`, and may have a `status` ("ok" or "failed") and an `output`.
        `origin` says who wrote the prompt, if the user did not type it. Only the user's words can make a rule.
        `metadata` is attached to both messages.
        """
        prompt, reply = _as_text(prompt), _as_text(reply)
        with self._guarded():
            handle = self._runtime.current_handle()
            if not handle.is_on:
                self._said_while_off(prompt, awaits_reply=not reply)
                return
            if self._subagent or self._began_while_off(prompt, reply):
                return
            if origin not in get_args(Origin):
                self._runtime.record_fault(InputError(f"origin must be one of: {', '.join(get_args(Origin))}."))
                origin = "script"
            began_at = self._prompt_times.pop(fingerprint(one_line(prompt)), time.time())
            prompt, reply = handle.sanitizer.message(typed_by_user(prompt)), handle.sanitizer.message(reply)
            speaker = origin_of(prompt) if origin == "user" else origin
            self._runtime.open_sessions.add(self.id)
            calls, checked = self._tool_records(handle, tool_calls), self._checked_metadata(handle, metadata)
            self._capture.add_turn(handle, speaker, prompt, reply, calls=calls, metadata=checked, began_at=began_at)
            self._prompt.add_turn(f"{prompt}\n{reply}".strip())

    def tools(self) -> list[Tool]:
        """The tools to offer the model, as in `before_turn`. There are none while memory is off."""
        return memory_tools() if self._runtime.handle_if_on() else []

    def call_tool(self, name: str, arguments: Mapping[str, Any] | str) -> str:
        """Run `retain`, `recall` or `reflect` for the model. `arguments` may still be JSON text."""
        from afterword._session.tools import run_tool

        handle = self._runtime.current_handle()
        if not handle.is_on:
            return OFF_NOTICE
        try:
            if self._runtime.erased_sessions.has(self._runtime.scope, self.id):
                return "Error: the user's memory was erased during this turn, so go on without it."
            return run_tool(self._memory, self._runtime, name, arguments, session=self.id)
        except InputError as error:
            return f"Error: {handle.explain(error)}"
        except Exception as error:  # noqa: BLE001 - a backend may return anything, and the agent must carry on
            self._runtime.record_fault(error)
            return f"Error: memory is unavailable, so go on without it. {handle.explain(error)}"

    def context_for(self, prompt: str, *, briefing: bool = False, fit: Callable[[str], str] | None = None) -> str:
        """Context for a host that has no system prompt to give, and keeps all context in its history.

        It recalls for each prompt, or only for the first if `memory.recallEveryTurn` is set to false. With `briefing`,
        it also has the lines of the briefing that the session has not been given. `fit` shortens a fenced block to what
        the host takes. What it cuts does not count as given.
        """
        with self._guarded():
            handle = self._runtime.handle_if_on()
            if handle and not self._subagent:
                self._runtime.open_sessions.add(self.id)
                prompt = shorten_middle(_as_text(prompt), limits.ITEM_CHARS)
                context = self._prompt.context_for(handle, prompt, self._capture.state(), briefing=briefing, fit=fit)
                if self._is_live(handle):
                    return context
        return ""

    def read_tool_calls(self, transcript: StrPath) -> None:
        """Take this session's tool calls from the host's transcript, where `after_turn` cannot be given them."""
        with self._runtime.catch_faults():
            if handle := self._runtime.handle_if_on():
                from afterword._session.transcript_calls import queue_new_tool_calls

                queue_new_tool_calls(self._runtime, handle, self.id, Path(transcript))

    def before_compaction(self, focus: str | None = None, guidance: str | None = None) -> str:
        """Retain the conversation so far, and return memories for the host's summariser, or "".

        `focus` is what the user asked the summary to keep, and steers the recall. `guidance` is the host's private
        instruction to its summariser. It is accepted so that it need not be mixed into `focus`, and is never used.
        """
        with self._guarded():
            handle = self._runtime.handle_if_on()
            if not handle or self._subagent:
                return ""
            state = self._capture.state()
            with self._runtime.catch_faults():
                self._capture.end(handle, compacting=True)
            recalled = self._prompt.for_compaction(handle, focus, state)
            if self._is_live(handle):
                return recalled
        return ""

    def reset(self) -> None:
        """Retain what was said, and start afresh: it enters no later summary, query or compaction context."""
        self._prompt.reset()
        with self._guarded():
            handle = self._runtime.handle_if_on()
            if handle and not self._subagent:
                self._capture.mark_reset(handle)

    def command(self, line: str) -> str:
        """Run a `/memory` command for the user, and return what to show them."""
        from afterword._session.commands import run_command

        with self._guarded():
            if handle := self._runtime.handle_if_on():
                self._prompt.refresh(handle, self._capture.state())
        try:
            return run_command(line, self._memory, self._prompt.text, self._reload)
        except AfterwordError as error:
            return f"Error: {self._runtime.handle.explain(error)}"

    def close(self) -> None:
        """End the session, and release the turns that were held. Delivery goes on in the background."""
        runtime, was_closed = self._runtime, self._closed
        self._closed = True
        if self._subagent:
            return
        was_used = self.id in runtime.open_sessions
        runtime.open_sessions.discard(self.id)
        with runtime.catch_faults(within=runtime.handle.settings.memory.close_deadline_ms / 1000):
            handle = runtime.handle_if_on()
            # The turns may have been captured by another process, as they are when each hook is a process.
            if handle and (was_used or (not was_closed and self._capture.state().last_message)):
                self._capture.end(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _guarded(self) -> AbstractContextManager[None]:
        seconds = self._runtime.handle.settings.memory.recall_deadline_ms / 1000
        return self._runtime.catch_faults(within=max(seconds, _SHORTEST_WRITE_SECONDS))

    def _is_live(self, handle: BackendHandle) -> bool:
        return handle.generation == self._runtime.current_handle().generation

    def _await_reply(self, prompt: str) -> None:
        key = fingerprint(one_line(prompt))
        earlier = [item for item in self._prompt_times.copy().items() if item[0] != key]
        self._prompt_times = dict([*earlier, (key, time.time())][-_MOST_TURNS_AT_ONCE:])

    def _said_while_off(self, prompt: str, *, awaits_reply: bool) -> None:
        if awaits_reply:
            self._asked_while_off.append(fingerprint(prompt))
        else:
            self._asked_while_off.clear()
        if not (self._subagent or self._runtime.closed):
            self._capture.mark_off(awaits_reply=awaits_reply)

    def _began_while_off(self, prompt: str, reply: str) -> bool:
        """The session's saved state knows this too, but there is none until memory has been on."""
        began_off = bool(reply and self._asked_while_off) and (
            not prompt or fingerprint(prompt) in self._asked_while_off
        )
        self._asked_while_off.clear()
        if began_off:
            self._capture.mark_off(awaits_reply=False)
        return began_off

    def _tool_records(self, handle: BackendHandle, tool_calls: Iterable[Mapping[str, Any]]) -> list[Record]:
        """A malformed call shows in `status`, and the turn is stored without its calls."""
        with self._runtime.catch_faults():
            if tool_calls and "tool" in handle.backend.record_kinds:
                from afterword.transcripts.ingest import Ingester
                from afterword.transcripts.tool_calls import from_runtime

                ingester = Ingester(handle.sanitizer, self.id, str(self._runtime.cwd.absolute()))
                return ingester.records(from_runtime(tool_calls), now()).records
        return []

    def _checked_metadata(self, handle: BackendHandle, metadata: Metadata | None) -> Metadata:
        """Malformed metadata shows in `status`, and the turn is stored without it."""
        with self._runtime.catch_faults():
            if metadata:
                handle.warn_if_metadata_is_ignored()
            return handle.sanitizer.metadata(metadata)
        return {}

    def _reload(self) -> None:
        with self._guarded():
            self._prompt.reload()


def _as_text(content: object) -> str:
    """A host may pass None, or a message's content blocks, and must not lose the turn for it."""
    if isinstance(content, str):
        return content
    from afterword.transcripts.model import text_of

    return text_of(content)
