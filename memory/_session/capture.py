"""Puts one session's turns in the outbox, and keeps its cadence and its state on disk."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from afterword._backend.contract import Record
from afterword._backend.handle import BackendHandle
from afterword._outbox.state import SessionState
from afterword._runtime.runtime import Runtime
from afterword._text.injected import OWN_REQUEST
from afterword._text.sanitize import message_key, now, session_record, turn_id
from afterword._text.strings import fingerprint

_MOST_UNSAVED = 1000


class TurnCapture:
    """Each call is one transaction, during which the live backend cannot change. Off, it does nothing."""

    def __init__(self, runtime: Runtime, session: str) -> None:
        self._runtime, self._session = runtime, session
        self._unsaved: deque[tuple[str, str, Sequence[Record]]] = deque(maxlen=_MOST_UNSAVED)
        self._released = False

    def state(self) -> SessionState:
        return self._runtime.shared.session(self._runtime.scope, self._session)

    def record(self, prompt: str, reply: str, calls: Sequence[Record] = ()) -> None:
        """A turn that the disk refuses stays here, and is tried again with the next call."""
        self._unsaved.append((prompt, reply, calls))
        self._save_turns()

    def release(self, *, compacting: bool = False) -> None:
        """The session has ended or is being compacted: send on its waiting turns, and let a model read them."""
        self._save_turns()
        with self._changing() as (handle, state):
            if handle.is_on:
                state.compacted_at = time.time() if compacting else state.compacted_at
                if state.last_message and "session" in handle.backend._kinds:
                    self._runtime.outbox.add(handle.destination, [session_record(self._session, {"has_ended": True})])
                self._release(state)

    def mark_reset(self) -> None:
        self._save_turns()
        with self._changing() as (handle, state):
            if handle.is_on:
                identity = fingerprint(self._session, time.time_ns())
                marker = Record(id=identity, text="", at=now(), kind="reset", session=self._session)
                state.reset_at, state.prompt = marker.at.timestamp(), None
                self._runtime.outbox.add(handle.destination, [marker])
                self._release(state)

    def keep_prompt(self, prompt: str | None, handle: BackendHandle) -> None:
        with self._changing() as (_, state):
            state.prompt, state.prompt_for = prompt, handle.destination.key

    def _save_turns(self) -> None:
        with self._runtime.lock:
            while self._unsaved:
                with self._changing() as (handle, state):
                    if handle.is_on and handle.lifecycle.auto_retain:
                        self._queue(handle, state, *self._unsaved[0])
                self._unsaved.popleft()

    def _queue(
        self, handle: BackendHandle, state: SessionState, prompt: str, reply: str, calls: Sequence[Record]
    ) -> None:
        if OWN_REQUEST in prompt[:200] or (not prompt and state.last_message == OWN_REQUEST):
            state.last_message = OWN_REQUEST  # The summariser's request, made through the host, and then its reply.
            return
        records = []
        for speaker, text in (("user", prompt), ("assistant", reply)):
            if speaker == "assistant":
                records += [replace(call, at=now()) for call in calls]
            words = message_key(self._session, speaker, text)
            if text and (prompt or words != state.last_message):  # A host may report one reply twice.
                identity = turn_id(words, self._runtime.shared.count_occurrence(handle.scope, words))
                records.append(
                    Record(id=identity, text=text, at=now(), kind="turn", speaker=speaker, session=self._session)
                )
                state.last_message = words
        self._runtime.outbox.add(handle.destination, records, hold=True)
        state.held_turns += bool(prompt)
        # A prompt reported without its reply waits for that reply.
        if state.held_turns - (not reply) >= handle.lifecycle.retain_every_n_turns:
            self._release(state)

    def _release(self, state: SessionState) -> None:
        self._runtime.outbox.release(self._runtime.scope, session=self._session)
        state.held_turns, self._released = 0, True

    @contextmanager
    def _changing(self) -> Iterator[tuple[BackendHandle, SessionState]]:
        runtime = self._runtime
        with runtime.lock:
            if not runtime.handle.is_on:
                yield runtime.handle, SessionState()
                return
            with runtime.database.transaction():
                state = self.state()
                yield runtime.handle, state
                runtime.shared.save_session(runtime.scope, self._session, state)
            if self._released:  # only now, when the worker can see it
                self._released = False
                runtime.wake()
