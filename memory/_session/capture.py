"""Queues a session's turns in the outbox. They are held there, and released `memory.retainEveryNTurns` at a time."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from afterword._backend.handle import BackendHandle
from afterword._outbox.state import SessionState
from afterword._records import Record
from afterword._runtime.runtime import Runtime
from afterword._text.injected import is_own_request
from afterword._text.sanitize import message_key, now, session_record, turn_id
from afterword._text.strings import fingerprint

_MOST_UNSAVED = 1000


class TurnCapture:
    """Each change is one transaction, during which the backend cannot be swapped. While off, nothing is written."""

    def __init__(self, runtime: Runtime, session: str) -> None:
        self._runtime, self._session = runtime, session
        self._unsaved: deque[tuple[str, str, Sequence[Record]]] = deque(maxlen=_MOST_UNSAVED)
        self._has_released = False

    def state(self) -> SessionState:
        return self._runtime.shared.session(self._runtime.scope, self._session)

    def add_turn(self, prompt: str, reply: str, calls: Sequence[Record] = ()) -> None:
        """If the disk refuses the turn, it is kept in memory and tried again with the next call."""
        self._unsaved.append((prompt, reply, calls))
        self._save_turns()

    def end(self, *, compacting: bool = False) -> None:
        """The session has ended or is being compacted: release its turns, and tell the backend so."""
        self._save_turns()
        with self._changing_state() as (handle, state):
            if not handle.is_on:
                return
            if compacting:
                state.compacted_at = time.time()
            if state.last_message and "session" in handle.backend.record_kinds:
                self._runtime.outbox.add(handle.destination, [session_record(self._session, {"has_ended": True})])
            self._release(state)

    def mark_reset(self) -> None:
        self._save_turns()
        with self._changing_state() as (handle, state):
            if handle.is_on:
                id = fingerprint(self._session, time.time_ns())
                marker = Record(id=id, text="", at=now(), kind="reset", session=self._session)
                state.reset_at, state.system_prompt = marker.at.timestamp(), None
                self._runtime.outbox.add(handle.destination, [marker])
                self._release(state)

    def save_system_prompt(self, text: str | None, handle: BackendHandle) -> None:
        with self._changing_state() as (_, state):
            state.system_prompt, state.system_prompt_destination = text, handle.destination.key

    def _save_turns(self) -> None:
        with self._runtime.lock:
            while self._unsaved:
                with self._changing_state() as (handle, state):
                    if handle.is_on and handle.settings.memory.auto_retain:
                        self._queue_turn(handle, state, *self._unsaved[0])
                self._unsaved.popleft()

    def _queue_turn(
        self, handle: BackendHandle, state: SessionState, prompt: str, reply: str, calls: Sequence[Record]
    ) -> None:
        if prompt:
            state.in_own_request = is_own_request(prompt)
        if state.in_own_request:
            return
        records = [self._message("user", prompt, state)] if prompt else []
        records += [replace(call, at=now()) for call in calls]
        # A host that reports replies on their own may report the same one twice.
        if reply and message_key(self._session, "assistant", reply) != state.last_message:
            records.append(self._message("assistant", reply, state))
        self._runtime.outbox.add(handle.destination, records, hold=True)
        if prompt:
            state.held_turns += 1
        complete_turns = state.held_turns if reply else state.held_turns - 1
        if complete_turns >= handle.settings.memory.retain_every_n_turns:
            self._release(state)

    def _message(self, speaker: str, text: str, state: SessionState) -> Record:
        key = state.last_message = message_key(self._session, speaker, text)
        id = turn_id(key, self._runtime.shared.count_occurrence(self._runtime.scope, key))
        return Record(id=id, text=text, at=now(), kind="turn", speaker=speaker, session=self._session)

    def _release(self, state: SessionState) -> None:
        self._runtime.outbox.release(self._runtime.scope, session=self._session)
        state.held_turns, self._has_released = 0, True

    @contextmanager
    def _changing_state(self) -> Iterator[tuple[BackendHandle, SessionState]]:
        runtime = self._runtime
        with runtime.lock:
            if not runtime.handle.is_on:
                yield runtime.handle, SessionState()
                return
            with runtime.database.transaction():
                state = self.state()
                yield runtime.handle, state
                runtime.shared.save_session(runtime.scope, self._session, state)
            if self._has_released:  # The worker is woken after the commit, or it would not see the turns.
                self._has_released = False
                runtime.wake_delivery()
