"""Records what happens in one session: its turns, its end, a reset, and when memory was off."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from afterword._backend.handle import BackendHandle
from afterword._outbox.injections import Injections
from afterword._outbox.state import SessionState
from afterword._records import Record
from afterword._runtime.runtime import Runtime
from afterword._session.turns import TRANSCRIPT_LEAD_SECONDS, FinishedTurn, TurnWriter, end_pause, new_turn_name
from afterword._text.sanitize import now, session_record
from afterword._text.strings import fingerprint
from afterword._types import Metadata


class TurnCapture:
    def __init__(self, runtime: Runtime, writer: TurnWriter, session: str) -> None:
        self._runtime, self._writer, self._session = runtime, writer, session

    def state(self) -> SessionState:
        return self._runtime.shared.session(self._runtime.scope, self._session)

    def add_turn(
        self,
        handle: BackendHandle,
        speaker: str,
        prompt: str,
        reply: str,
        *,
        calls: Sequence[Record],
        metadata: Metadata,
        began_at: float,
    ) -> None:
        """If the session was forgotten after `began_at`, the turn is part of what was forgotten, and is dropped."""
        settings = handle.settings.memory
        if settings.auto_retain:
            turn = FinishedTurn(
                name=new_turn_name(),
                destination=handle.destination,
                session=self._session,
                at=now(),
                began_at=began_at,
                speaker=speaker,
                prompt=prompt,
                reply=reply,
                calls=calls,
                turns_to_hold=settings.retain_every_n_turns,
                metadata=metadata,
            )
            with handle.events.timed("write", automatic=True) as outcome:
                outcome.count = len([text for text in (prompt, reply) if text]) + len(calls)
                self._writer.write(turn)

    def end(self, handle: BackendHandle, *, compacting: bool = False) -> None:
        """The session has ended or is being compacted: release its turns, and tell the backend so."""
        self._writer.write_waiting()
        if not (compacting or self.state().active_at):  # Saving it now could put back the id of a user who was erased.
            return
        with self._releasing() as state:
            if compacting:
                state.compacted_at = time.time()
                Injections(self._runtime.database).clear_history(self._runtime.scope, self._session)
            if state.last_message and "session" in handle.backend.record_kinds:
                self._runtime.outbox.add(handle.destination, [session_record(self._session, {"has_ended": True})])

    def mark_reset(self, handle: BackendHandle) -> None:
        self._writer.write_waiting()
        with self._releasing() as state:
            id = fingerprint(self._session, time.time_ns())
            marker = Record(id=id, text="", at=now(), kind="reset", session=self._session)
            state.reset_at, state.system_prompt, state.has_recalled = marker.at.timestamp(), None, False
            Injections(self._runtime.database).clear_history(self._runtime.scope, self._session)
            self._runtime.outbox.add(handle.destination, [marker])

    def mark_off(self, *, awaits_reply: bool) -> None:
        """Something was said while memory is off. Only the time is kept."""
        if self._runtime.off.can_record:
            self._runtime.off.still_off()
            with self.changing_state() as state:
                state.off_since = state.off_since or max(time.time() - TRANSCRIPT_LEAD_SECONDS, state.active_at)
                state.turn_began_off = awaits_reply
            self._runtime.database.close()  # Memory that is off keeps no file open.

    def mark_on(self, handle: BackendHandle) -> None:
        with self.changing_state() as state:
            end_pause(self._runtime, handle.destination, self._session, state)

    @contextmanager
    def changing_state(self) -> Iterator[SessionState]:
        with self._runtime.database.transaction():
            state = self.state()
            yield state
            self._runtime.shared.save_session(self._runtime.scope, self._session, state)

    @contextmanager
    def _releasing(self) -> Iterator[SessionState]:
        with self.changing_state() as state:
            yield state
            self._runtime.outbox.release(self._runtime.scope, session=self._session)
            state.held_turns = 0
        self._runtime.wake_delivery()
