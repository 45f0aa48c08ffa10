"""One conversation's view of memory.

    before_turn → (call_tool | after_tool …) → after_turn → … → before_compaction | reset | close

None of these calls raises on a fault of the backend or the disk; it shows in `Memory.status()` instead.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, get_args

from afterword._backend.tool_call import ToolStatus
from afterword._engine.capture import LiveTurn, Route
from afterword._engine.engine import WAIT_SECONDS, Engine
from afterword._engine.handle import Handle
from afterword._engine.ingest import open_ingest, to_records
from afterword._engine.recall import AutoRecall
from afterword._errors import AfterwordError, InputError, StorageError
from afterword._records import Record
from afterword._scope import Scope
from afterword._session import MemoryCalls
from afterword._session.after_tool import ToolUse
from afterword._session.commands import run_command
from afterword._session.context import Context, Delivery
from afterword._session.prompt import SessionPrompt
from afterword._session.tools import run_tool
from afterword._settings.load import StrPath
from afterword._system import limits
from afterword._text.injected import origin_of, typed_by_user
from afterword._text.render import OFF_NOTICE, ToolFailure
from afterword._text.sanitize import Sanitizer
from afterword._text.secrets import SessionSecrets
from afterword._text.strings import fingerprint, one_line, shorten_middle
from afterword._text.tool_schemas import memory_tools
from afterword._types import Metadata, Origin, Tool, Turn
from afterword.transcripts.model import text_of
from afterword.transcripts.tool_calls import from_runtime

_MOST_TURNS_AT_ONCE = 16
_MOST_SHOWN_IDS = 200
_HAS_FORGOTTEN = -1.0  # In place of a prompt's time, once the `forget` tool has worked in its turn.
_SHORTEST_WRITE_SECONDS = 0.5  # However short a deadline is set, a write may wait this long for another's to end.


class Session:
    """Get one from `Memory.session`."""

    def __init__(self, memory: MemoryCalls, engine: Engine, recall: AutoRecall, id: str, *, subagent: bool) -> None:
        self.id = id
        self._memory, self._engine, self._scope, self._subagent = memory, engine, memory.scope, subagent
        self._prompt = SessionPrompt(self._engine, recall, self._scope, id)
        # When the prompts that await their replies came, by their hashes. None means while memory was off.
        self._prompt_times: dict[str, float | None] = {}
        self._secrets = SessionSecrets()
        self._shown_ids: deque[str] = deque(maxlen=_MOST_SHOWN_IDS)
        self._unfinished: tuple[str, list[str]] = "", []  # a hash of that turn's prompt, and its messages' ids
        self._closed = False

    @property
    def scope(self) -> Scope:
        """The project and the user."""
        return self._scope

    def before_turn(self, prompt: str, *, keeps_context: bool = True) -> Turn:
        """What to add to the model's request. The system prompt is made on the first turn, and then stays the same.

        What one turn's `context` held is not in a later turn's. If you do not keep `context` in the conversation's
        history, pass `keeps_context=False`, and it comes again whenever it is relevant.
        """
        engine, scope, prompt = self._engine, self._scope, text_of(prompt)
        with self._guarded():
            handle = engine.handle(scope)
            is_on = handle.is_on and not engine.closed
            if not (self._subagent or engine.closed) and (prompt or not is_on):
                # While memory is on, a prompt need be reported only to end a pause.
                if not is_on or engine.store.policy.is_paused(scope, self.id):
                    self._await_reply(prompt, None)
                    engine.add_turn(LiveTurn.now(self._route(handle), self.id, closes=False))
                self._await_reply(prompt, time.time() if is_on else None)
            if not is_on:
                return Turn()
            if self._subagent:
                return Turn(tools=self._definitions())
            engine.mark_open(scope, self.id)
            if self._prompt.follow(handle) and engine.follower.take_masked(handle, self.id) is not None:
                self._secrets.asked = ""  # The saved state has what was last asked for, if anything was.
            turn = self._prompt.for_turn(handle, self._query(handle, prompt), keeps_context=keeps_context)
            if self._is_live(handle):  # After a swap, what the old backend recalled must not be used.
                self._shown_ids.extend(hit.id for hit in turn.hits)
                return replace(turn, tools=self._definitions())
        return Turn(tools=self.tools(), degraded=engine.tenant(scope).handle.is_on)

    def after_turn(
        self,
        prompt: str,
        reply: str,
        *,
        tool_calls: Iterable[Mapping[str, Any]] = (),
        origin: Origin = "user",
        metadata: Metadata | None = None,
        is_cut: bool = False,
    ) -> None:
        """Put the turn on disk. Either half may be empty.

        A turn is dropped if it began while memory was off, or if the `forget` tool removed something in it. A prompt
        that got no whole reply and comes again within ten minutes is a retry, and is stored once.
        Each of `tool_calls` has a `name` and `arguments`, and may have a `status` ("ok" or "failed") and an `output`.
        `origin` says who wrote the prompt, if the user did not type it. Only the user's words can make a rule.
        `metadata` is attached to both messages. `is_cut` says that `reply` is what was shown before a stream stopped.
        """
        engine, prompt, reply = self._engine, text_of(prompt), text_of(reply)
        with self._guarded():
            handle = engine.handle(self._scope)
            if self._subagent:
                return
            began_at, closes = self._take_prompt_time(prompt, reply), (bool(reply) or not prompt) and not is_cut
            turn = LiveTurn.now(self._route(handle), self.id, opens=bool(prompt), closes=closes)
            self._track_unfinished(turn, prompt)
            if not handle.is_on or began_at is None:
                if not reply:
                    self._await_reply(prompt, None)
                engine.add_turn(turn._replace(route=turn.route._replace(mode="off")))
                return
            if began_at == _HAS_FORGOTTEN:
                engine.add_turn(turn._replace(opens=False, closes=True))
                return
            if origin not in get_args(Origin):
                engine.record_fault(self._scope, InputError(f"origin must be one of: {', '.join(get_args(Origin))}."))
                origin = "script"
            sanitizer = self._sanitizer(handle)
            typed = sanitizer.prompt(typed_by_user(prompt))
            calls = self._tool_records(handle, sanitizer, tool_calls) if tool_calls else []
            answer = sanitizer.reply(reply)
            checked = {} if metadata is None else self._checked_metadata(handle, metadata)
            engine.mark_open(self._scope, self.id)
            if handle.settings.memory.auto_retain:
                speaker = origin_of(typed) if origin == "user" else origin
                with handle.timed("write", automatic=True) as outcome:
                    outcome.count = bool(typed) + bool(answer) + len(calls)
                    turn = turn._replace(began_at=began_at, speaker=speaker, prompt=typed, reply=answer)
                    engine.add_turn(turn._replace(calls=calls, metadata=checked, masked=sanitizer.masked))
            self._prompt.add_turn(f"{typed}\n{answer}".strip())

    def retract_turn(self) -> None:
        """Remove the last turn that this object stored, if it got no whole reply, as for a retry in a new session."""
        (_, ids), self._unfinished = self._unfinished, ("", [])
        with self._guarded():
            if ids and (handle := self._live_handle()):
                self._engine.capture.retract(self._route(handle), self.id, ids)
                self._engine.runner.wake(handle.destination)

    def after_tool(
        self, name: str, arguments: Mapping[str, Any] | str, output: str = "", status: ToolStatus = "unknown"
    ) -> str:
        """Text to add to the result of one of your own tools, which is usually "". It calls no model or server.

        A known error gets its remedy, and a file gets what bears on the task, each once in a session. Nothing of the
        call is stored: lessons are learned from the `tool_calls` of `after_turn`. The arguments and the output decide,
        whatever the tool's `name` and `status`, since a pipe can hide a failure.
        """
        with self._guarded():
            handle = self._live_handle()
            if handle and handle.settings.memory.auto_recall:
                return self._prompt.after_tool(handle, ToolUse(arguments, text_of(output), self._engine.options.cwd))
        return ""

    def tools(self) -> list[Tool]:
        """The tools to offer the model, as in `before_turn`. There are none while memory is off."""
        return self._definitions() if self._live_handle() else []

    def call_tool(self, name: str, arguments: Mapping[str, Any] | str, *, metadata: Metadata | None = None) -> str:
        """Run one of `tools` for the model. `arguments` may still be JSON text.

        `metadata` is attached to the note that `retain` saves.
        """
        engine = self._engine
        handle = engine.handle(self._scope)
        if not handle.is_on:
            return OFF_NOTICE
        try:
            if engine.store.policy.is_paused(self._scope, self.id, "erase"):
                return ToolFailure("Error: the user's memory was erased during this turn, so go on without it.")
            sanitizer = handle.sanitizer.for_session(self._secrets.dump())
            sanitizer.add_masked(engine.store.sessions.masked_lately(self._scope))
            checked = self._checked_metadata(handle, metadata) if name == "retain" and metadata is not None else {}
            result = run_tool(
                self._memory,
                engine,
                sanitizer,
                name,
                arguments,
                session=self.id,
                metadata=checked,
                shown=self._shown_ids,
            )
            if name == "forget" and not isinstance(result, ToolFailure):
                self._skip_turn()
            return result
        except InputError as error:
            return ToolFailure(f"Error: {handle.sanitizer.error(error)}")
        except Exception as error:  # noqa: BLE001 - a backend may return anything, and the agent must carry on
            engine.record_fault(self._scope, error)
            return ToolFailure(f"Error: memory is unavailable, so go on without it. {handle.sanitizer.error(error)}")

    def context_for(self, prompt: str, *, briefing: bool = False, fit: Callable[[str], str] | None = None) -> str:
        """Context for a host that has no system prompt to give, and keeps all context in its history.

        It recalls for each prompt, or only for the first if `memory.recallEveryTurn` is set to false. With `briefing`,
        it also has the lines of the briefing that the session has not been given. `fit` shortens a fenced block to what
        the host takes. What it cuts does not count as given.
        """
        return self._context_for(prompt, Delivery(cut=fit) if fit else Delivery(), briefing=briefing).text

    def read_tool_calls(self, transcript: StrPath) -> None:
        """Take the rest of the stored turns from the host's transcript: their tool calls, and the remarks between."""
        engine = self._engine
        with engine.catch_faults(self._scope):
            handle = self._live_handle()
            if not (handle and handle.settings.memory.auto_retain):
                return
            engine.store.jobs.release(self._scope, session=self.id)
            if handle.is_in_process:
                engine.deliverer.run_due(handle, WAIT_SECONDS)
            source, path = engine.source(handle), Path(transcript)
            if ingest := open_ingest(engine.store, handle.sanitizer, source, path, self.id, since=time.time()):
                with engine.deliverer.lock(handle.destination, WAIT_SECONDS if handle.takes_transcripts else 0):
                    engine.deliverer.store_transcript(handle, ingest, only_live=True)
                engine.runner.wake(handle.destination)

    def before_compaction(self, focus: str | None = None, guidance: str | None = None) -> str:
        """Retain the conversation so far, and return memories for the host's summariser, or "".

        `focus` is what the user asked the summary to keep, and steers the recall. `guidance` is the host's private
        instruction to its summariser. It is accepted so that it need not be mixed into `focus`, and is never used.
        """
        with self._guarded():
            handle = self._live_handle()
            if not handle or self._subagent:
                return ""
            self._prompt.follow(handle)
            state = self._prompt.refresh(handle)
            with self._engine.catch_faults(self._scope):
                self._end(handle, compacting=True)
            recalled = self._prompt.for_compaction(handle, focus, state)
            if self._is_live(handle):
                return recalled
        return ""

    def reset(self) -> None:
        """Retain what was said, and start afresh: it enters no later summary, query or compaction context."""
        self._prompt.reset()
        with self._guarded():
            handle = self._live_handle()
            if handle and not self._subagent:
                self._engine.capture.reset(self._route(handle), self.id)
                self._engine.runner.wake(handle.destination)

    def command(self, line: str) -> str:
        """Run a `/memory` command for the user, and return what to show them."""
        with self._guarded():
            if handle := self._live_handle():
                self._prompt.follow(handle)
                self._prompt.refresh(handle)
        try:
            return run_command(line, self._memory, self._prompt.text, self._reload)
        except AfterwordError as error:
            return f"Error: {self._engine.tenant(self._scope).handle.sanitizer.error(error)}"

    def close(self) -> None:
        """End the session, and release the turns that were held. Delivery goes on in the background."""
        engine, was_closed, self._closed = self._engine, self._closed, True
        if self._subagent:
            return
        with engine.catch_faults(self._scope, engine.settings.memory.close_deadline_ms / 1000):
            was_used = engine.tenant(self._scope).open_sessions.pop(self.id, False) is None
            handle = self._live_handle()
            # The turns may have been captured by another process.
            if handle and (
                was_used or (not was_closed and engine.store.sessions.get(self._scope, self.id).last_message)
            ):
                self._end(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _context_for(self, prompt: str, how: Delivery, *, briefing: bool) -> Context:
        """`context_for`, with what the text holds. The hooks use this."""
        with self._guarded():
            handle = self._live_handle()
            if handle and not self._subagent:
                self._engine.mark_open(self._scope, self.id)
                prompt = self._query(handle, text_of(prompt))
                context = self._prompt.context_for(handle, prompt, how, briefing=briefing)
                if self._is_live(handle):
                    return context
        return Context()

    def _definitions(self) -> list[Tool]:
        return memory_tools(has_user=bool(self._scope.user))

    def _track_unfinished(self, turn: LiveTurn, prompt: str) -> None:
        earlier, ids = self._unfinished
        key = fingerprint(one_line(prompt)) if prompt else earlier
        ids = [*(ids if key == earlier else ()), turn.message_id("user"), turn.message_id("assistant")]
        self._unfinished = ("", []) if turn.closes else (key, ids)

    def _skip_turn(self) -> None:
        """The request to forget a fact repeats it, and so may the reply."""
        self._prompt_times = {key: at and _HAS_FORGOTTEN for key, at in self._prompt_times.copy().items()}
        if not self._subagent:
            with self._guarded():
                self._engine.capture.skip_turn(self._scope, self.id)

    def _sanitizer(self, handle: Handle) -> Sanitizer:
        """It knows what was masked in this session, by any process."""
        with suppress(StorageError):
            self._secrets.load(self._engine.store.sessions.get(self._scope, self.id).masked)
        return Sanitizer(handle.sanitizer.secrets, self._secrets)

    def _query(self, handle: Handle, prompt: str) -> str:
        """A prompt may go to a server as a query, and the agent may repeat its secrets before the turn is stored."""
        return self._sanitizer(handle).prompt(typed_by_user(shorten_middle(prompt, limits.ITEM_CHARS)))

    def _guarded(self) -> AbstractContextManager[None]:
        seconds = self._engine.settings.memory.recall_deadline_ms / 1000
        return self._engine.catch_faults(self._scope, max(seconds, _SHORTEST_WRITE_SECONDS))

    def _live_handle(self) -> Handle | None:
        return self._engine.live_handle(self._scope)

    def _is_live(self, handle: Handle) -> bool:
        return handle.generation == self._engine.handle(self._scope).generation

    def _route(self, handle: Handle) -> Route:
        """With `autoRetain: false` no turn is reported, and no transcript is read unasked, so there is no pause."""
        route = self._engine.route(handle)
        return route._replace(mode="on") if route.mode == "manual" else route

    def _end(self, handle: Handle, *, compacting: bool = False) -> None:
        self._engine.capture.end(self._route(handle), self.id, compacting=compacting)
        self._engine.runner.wake(handle.destination)

    def _await_reply(self, prompt: str, at: float | None) -> None:
        key = fingerprint(one_line(prompt))
        earlier = [
            (other, time) for other, time in self._prompt_times.copy().items() if other != key and (time or not at)
        ]
        self._prompt_times = dict([*earlier, (key, at)][-_MOST_TURNS_AT_ONCE:])

    def _take_prompt_time(self, prompt: str, reply: str) -> float | None:
        """When the turn began, or 0 if that is not known. None means while memory was off.

        The gate knows that too, but it has no rules until memory has been on.
        """
        times, key = self._prompt_times, fingerprint(one_line(prompt))
        self._prompt_times = {other: at for other, at in times.copy().items() if at and other != key}
        if not reply:
            return times.get(key) or 0
        return times.get(key, 0) if prompt else None if None in times.values() else 0

    def _tool_records(
        self, handle: Handle, sanitizer: Sanitizer, tool_calls: Iterable[Mapping[str, Any]]
    ) -> list[Record]:
        """A malformed call shows in `status`, and the turn is stored without its calls."""
        with self._engine.catch_faults(self._scope):
            if "tool" in handle.backend_class.record_kinds:
                cwd = str(self._engine.options.cwd.absolute())
                calls = from_runtime(tool_calls, sanitizer)
                return [each for each in to_records(calls, sanitizer, self.id, cwd) if each.text]
        return []

    def _checked_metadata(self, handle: Handle, metadata: Metadata) -> Metadata:
        """Malformed metadata shows in `status`, and the turn or the note is stored without it."""
        with self._engine.catch_faults(self._scope):
            if metadata:
                handle.warn_if_metadata_is_ignored()
            return handle.sanitizer.metadata(metadata)
        return {}

    def _reload(self) -> None:
        with self._guarded():
            if self._live_handle():
                self._prompt.reload()
