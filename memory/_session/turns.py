"""Puts finished turns in the outbox. They are held there, and released `memory.retainEveryNTurns` at a time.

If the database is locked, a turn waits in a file of its own, which any process may pick up. If the disk refuses that
too, it waits in memory. Either way it keeps the destination that was live when it was made.
"""

import json
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from afterword._backend.handle import Destination
from afterword._errors import StorageError
from afterword._outbox.queue import HOLD_SECONDS
from afterword._outbox.state import SessionState
from afterword._records import Record, record_from_json, record_to_json
from afterword._runtime.runtime import Runtime
from afterword._system.files import write_atomically
from afterword._text.injected import is_own_request
from afterword._text.sanitize import message_key, turn_id, with_metadata
from afterword._types import Metadata

TRANSCRIPT_LEAD_SECONDS = 5  # A host may write a message to its transcript a little before it tells us.
_TRANSCRIPT_LAG_SECONDS = 1
_MOST_IN_MEMORY = 1000
_LONGEST_TURN_SECONDS = 3600


class FinishedTurn(NamedTuple):
    """Its texts are redacted already. Either of them may be empty."""

    name: str  # unique, and in order of time
    destination: Destination
    session: str
    at: datetime
    began_at: float
    speaker: str
    prompt: str
    reply: str
    calls: Sequence[Record]
    turns_to_hold: int
    metadata: Metadata

    def to_json(self) -> str:
        calls = list(map(record_to_json, self.calls))
        return json.dumps(
            self._asdict() | {"destination": self.destination.to_json(), "at": self.at.isoformat(), "calls": calls}
        )

    @classmethod
    def from_json(cls, text: bytes) -> "FinishedTurn":
        fields = json.loads(text)
        fields["destination"] = Destination.from_json(fields["destination"])
        fields["at"] = datetime.fromisoformat(fields["at"])
        fields["calls"] = list(map(record_from_json, fields["calls"]))
        return cls(**fields)


def new_turn_name() -> str:
    return f"{time.time_ns():020}-{os.urandom(4).hex()}"


class TurnWriter:
    """One for each `Memory`, so that a refused turn outlives its `Session` object.

    A user's `Memory` may be dropped at any time too, so its refused turns are kept by the `root` writer.
    """

    def __init__(self, runtime: Runtime, root: "TurnWriter | None" = None) -> None:
        self._runtime, self._folder = runtime, runtime.home / "waiting"
        self._in_memory: deque[FinishedTurn] = root._in_memory if root else deque(maxlen=_MOST_IN_MEMORY)

    def write(self, turn: FinishedTurn) -> None:
        try:
            self.write_waiting()
            self._queue(turn, has_waited=False)
        except StorageError:
            try:
                write_atomically(self._folder / f"{turn.name}.json", turn.to_json())
            except StorageError:
                self._in_memory.append(turn)
            raise

    def write_waiting(self) -> None:
        """Queue the turns that were refused earlier, in their order."""
        waiting = list(self._in_memory)
        for path in self._folder.glob("*.json"):
            with suppress(OSError, ValueError):  # Another process may have just taken it.
                waiting.append(FinishedTurn.from_json(path.read_bytes()))
        for turn in sorted(waiting, key=lambda turn: turn.name):
            self._queue(turn, has_waited=True)
            with suppress(ValueError):
                self._in_memory.remove(turn)
            (self._folder / f"{turn.name}.json").unlink(missing_ok=True)

    def _queue(self, turn: FinishedTurn, *, has_waited: bool) -> None:
        runtime, scope = self._runtime, turn.destination.scope
        with runtime.database.transaction():
            # Another thread or process may have queued a waiting turn first.
            is_repeat = has_waited and runtime.shared.count_occurrence(scope, turn.name) > 1
            if is_repeat or turn.began_at <= runtime.forgets.until(scope, turn.session):
                return
            if turn.prompt and not turn.reply:  # This is how a host with hooks begins a turn.
                runtime.erased_sessions.begin_turn(scope, turn.session)
            if runtime.erased_sessions.has(scope, turn.session):
                return
            state = runtime.shared.session(scope, turn.session)
            is_released = self._is_storable(turn, state) and self._add_records(turn, state)
            runtime.shared.save_session(scope, turn.session, state)
        # The worker is woken after the commit, or it would not see the turns.
        runtime.wake_delivery(scope, after=0 if is_released else HOLD_SECONDS)

    def _is_storable(self, turn: FinishedTurn, state: SessionState) -> bool:
        """False for any part of a turn that began while memory was off, and for our own summariser's requests."""
        if not turn.prompt and not state.active_at and self._has_just_come_on():
            state.off_since = time.time() - _LONGEST_TURN_SECONDS  # A hook's reply, whose prompt left no trace.
        if state.off_since and (not turn.prompt or (turn.reply and state.turn_began_off)):
            state.turn_began_off = False
            return False
        if turn.prompt:
            end_pause(self._runtime, turn.destination, turn.session, state)
            state.in_own_request = is_own_request(turn.prompt)
        return not state.in_own_request

    def _has_just_come_on(self) -> bool:
        runtime = self._runtime
        return not runtime.background and time.time() - runtime.off.pauses.last_end() < _LONGEST_TURN_SECONDS

    def _add_records(self, turn: FinishedTurn, state: SessionState) -> bool:
        """Returns whether the session's held turns were released."""
        records = [self._message(turn, "user", turn.prompt, state)] if turn.prompt else []
        records += turn.calls
        # A host that reports replies on their own may report the same one twice.
        if turn.reply and message_key(turn.session, "assistant", turn.reply) != state.last_message:
            records.append(self._message(turn, "assistant", turn.reply, state))
        # A microsecond apart, so that a backend which orders records by time keeps their order.
        records = [replace(each, at=turn.at + timedelta(microseconds=step)) for step, each in enumerate(records)]
        self._runtime.outbox.add(turn.destination, records, hold=True)
        if turn.prompt:
            state.held_turns += 1
        complete_turns = state.held_turns if turn.reply else state.held_turns - 1
        if complete_turns < turn.turns_to_hold:
            return False
        self._runtime.outbox.release(turn.destination.scope, session=turn.session)
        state.held_turns = 0
        return True

    def _message(self, turn: FinishedTurn, role: str, text: str, state: SessionState) -> Record:
        key = state.last_message = message_key(turn.session, role, text)
        id = turn_id(key, self._runtime.shared.count_occurrence(turn.destination.scope, key))
        speaker = turn.speaker if role == "user" else role
        record = Record(id=id, text=text, at=turn.at, kind="turn", speaker=speaker, session=turn.session)
        return with_metadata(record, turn.metadata)


def end_pause(runtime: Runtime, destination: Destination, session: str, state: SessionState) -> None:
    """A new prompt has come while memory is on."""
    if state.off_since:
        # The new prompt may be in the transcript already, and the last one from while off may have got there late.
        until = max(time.time() - TRANSCRIPT_LEAD_SECONDS, state.active_at + _TRANSCRIPT_LAG_SECONDS)
        runtime.off.pauses.extend(destination.scope, state.off_since, session, until=min(until, time.time()))
        state.off_since, state.turn_began_off = 0, False
