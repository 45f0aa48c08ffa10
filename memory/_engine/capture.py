"""Take in a turn as it happens, from a hook or a `Session`: pass it through the gate, and queue it.

If the host keeps a transcript, that is the session's writer, and the job says only to read it. Otherwise the turn's own
texts are written. Either way turns are held, and released `memory.retainEveryNTurns` at a time.

If the database is locked, a turn waits in a file of its own, which any process may pick up. If the disk refuses that
too, it waits in memory. Either way it keeps the route that it was given when it happened.
"""

import json
import math
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from afterword._backend.shared import UNFINISHED
from afterword._engine.destinations import Destination
from afterword._engine.messages import words_of
from afterword._engine.policy import Candidate, Source, Verdict
from afterword._engine.sessions import SessionState
from afterword._engine.store import Store
from afterword._errors import StorageError
from afterword._records import RETRY_SECONDS, Record, record_from_json, record_to_json
from afterword._scope import Scope
from afterword._system.files import write_atomically
from afterword._text.injected import is_own_request
from afterword._text.sanitize import Clean, now, session_record, with_metadata
from afterword._text.secrets import SessionSecrets
from afterword._text.strings import fingerprint
from afterword._types import Metadata

# A host may stamp a message in its transcript a little before it tells us, or a little after.
TRANSCRIPT_LEAD_SECONDS, _TRANSCRIPT_LAG_SECONDS = 5, 1
_MOST_IN_MEMORY = 1000

# `manual` means that memory is on, and `memory.autoRetain` is false. `unknown` means that the settings do not load,
# though their privacy settings are understood. Then nothing is captured, and the transcript may be read later.
Mode = Literal["on", "manual", "off", "excluded", "unknown"]


class Route(NamedTuple):
    """Where the turns of a session go, and the settings that they are taken under."""

    destination: Destination
    turns_to_hold: int = 1
    mode: Mode = "on"
    settings: str | None = None  # a hash of them all
    config: str = ""
    follows_config: bool = True
    tracks_sessions: bool = True  # The backend wants to know when a session ends.
    is_roaming: bool = False  # The session's next turn may go to another machine, and this one's disk may not last.

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"destination": self.destination.to_json()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        known = {name: fields[name] for name in cls._fields if name in fields}
        known["destination"] = Destination.from_json(fields["destination"])
        return cls(**known)


class LiveTurn(NamedTuple):
    """A turn, or the half of one that a hook sees, which only `opens` it with a prompt or `closes` it with a reply.

    A reply that was cut short does not close its turn.
    """

    route: Route
    session: str
    name: str  # unique, and in order of time
    at: datetime
    opens: bool = True
    closes: bool = True
    began_at: float = 0  # when its prompt came, if the caller knows
    speaker: str = "user"
    prompt: Clean = Clean("")
    reply: Clean = Clean("")
    calls: Sequence[Record] = ()
    metadata: Metadata | None = None
    masked: str | None = None  # `Sanitizer.masked`, once the texts had been cleaned
    transcript: str = ""
    may_go_on: bool = False  # The host may report more replies to the same prompt.
    is_held: bool = False  # What is read from the transcript for this turn waits for more turns.

    @classmethod
    def now(cls, route: Route, session: str, **fields: Any) -> Self:
        return cls(route, session, f"{time.time_ns():020}-{os.urandom(4).hex()}", now(), **fields)

    def message_id(self, speaker: str) -> str:
        return fingerprint(self.session, self.name, speaker == "assistant")

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict() | {"at": self.at.isoformat(), "calls": list(map(record_to_json, self.calls))}
        del fields["route"]
        return self.route.to_json() | fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        known = {name: fields[name] for name in cls._fields if name in fields}
        known |= {"at": datetime.fromisoformat(fields["at"]), "calls": list(map(record_from_json, fields["calls"]))}
        return cls(Route.from_json(fields), **known)


class Capture:
    def __init__(self, store: Store) -> None:
        self._store, self._folder = store, store.home / "waiting"
        self._in_memory: deque[LiveTurn] = deque(maxlen=_MOST_IN_MEMORY)

    def add(self, turn: LiveTurn) -> bool:
        """Returns whether anything is due now. If this raises `StorageError`, the turn is waiting and is not lost."""
        if turn.route.mode != "on":
            if turn.route.mode == "unknown" or not self._store.exists:
                return False
            transcript = "" if turn.route.mode == "excluded" else turn.transcript
            turn = turn._replace(prompt=Clean(""), reply=Clean(""), calls=(), metadata=None, masked=None)
            turn = turn._replace(transcript=transcript)
        try:
            return bool(self.add_waiting()) | self._take_in(turn)
        except StorageError:
            try:
                write_atomically(self._folder / f"{turn.name}.json", json.dumps(turn.to_json()))
            except StorageError:
                self._in_memory.append(turn)
            raise

    def add_waiting(self) -> list[Destination]:
        """Take in the turns that the database refused earlier, in their order. Returns where they went."""
        waiting = list(self._in_memory)
        for path in self._folder.glob("*.json") if os.access(self._folder, os.F_OK) else ():
            with suppress(OSError, ValueError):  # Another process may have just taken it.
                waiting.append(LiveTurn.from_json(json.loads(path.read_bytes())))
        for turn in sorted(waiting, key=lambda turn: turn.name):
            self._take_in(turn)
            with suppress(ValueError):
                self._in_memory.remove(turn)
            (self._folder / f"{turn.name}.json").unlink(missing_ok=True)
        return [turn.route.destination for turn in waiting]

    def end(self, route: Route, session: str, *, transcript: str = "", compacting: bool = False) -> None:
        """The session has ended or is being compacted: release its turns, and tell the backend so."""
        store, scope = self._store, route.destination.scope
        self.add_waiting()
        if not (compacting or store.sessions.get(scope, session).active_at):
            return  # Saving it now could put back the id of a user who was erased.
        with store.sessions.changing(scope, session) as state:
            if compacting:
                state.compacted_at = time.time()
                store.sessions.clear_history(scope, session)
            if transcript and route.mode == "on":
                self._queue_read(LiveTurn.now(route, session, opens=False, transcript=transcript), is_due=True)
            if state.last_message and route.tracks_sessions:
                store.jobs.add_writes(route.destination, [session_record(session, {"has_ended": True})], route.settings)
            store.jobs.release(scope, session=session)
            state.held_turns = 0

    def reset(self, route: Route, session: str) -> None:
        """What the session has said so far is to enter no later summary, query or compaction context."""
        store, scope = self._store, route.destination.scope
        self.add_waiting()
        with store.sessions.changing(scope, session) as state:
            marker = Record(id=fingerprint(session, time.time_ns()), text="", at=now(), kind="reset", session=session)
            state.reset_at, state.held_turns, state.has_recalled = marker.at.timestamp(), 0, False
            state.prompt = state.prompt_sources = None
            store.sessions.clear_history(scope, session)
            store.cues.end_task(scope, session)
            store.jobs.add_writes(route.destination, [marker], route.settings)
            store.jobs.release(scope, session=session)

    def skip_turn(self, scope: Scope, session: str) -> None:
        """Keep out the turn that the session has under way, whichever process reports it."""
        with self._store.sessions.changing(scope, session) as state:
            state.turn_began_at = time.time()
            self._store.policy.pause("off", scope, session, state.turn_began_at, math.inf)

    def retract(self, route: Route, session: str, ids: Sequence[str]) -> None:
        """Remove the messages of an unfinished turn. If its prompt comes again, it is new."""
        with self._store.sessions.changing(route.destination.scope, session) as state:
            state.last_message = None
            self._store.drop_duplicates(route.destination.scope, ids, [route.destination])

    def write(self, turn: LiveTurn, *, hold: bool) -> None:
        """Queue the turn's own texts, if the gate admits them. Call it in a transaction."""
        if not self._verdict(turn):
            self._write(turn, self._store.sessions.get(turn.route.destination.scope, turn.session), hold=hold)

    def _write(self, turn: LiveTurn, state: SessionState, *, hold: bool) -> None:
        store, route, scope = self._store, turn.route, turn.route.destination.scope
        read_since = turn.began_at - TRANSCRIPT_LEAD_SECONDS if state.transcript else None

        def message(speaker: str, text: str, at: float) -> list[Record]:
            id = turn.message_id(speaker)
            record = Record(id=id, text=text, at=turn.at, kind="turn", speaker=speaker, session=turn.session)
            known_id = store.messages.add_live(scope, record, at, read_since=read_since) if text else None
            if not known_id:
                return []
            return [with_metadata(record if known_id == id else replace(record, id=known_id), turn.metadata or {})]

        prompt = message(turn.speaker, turn.prompt, turn.began_at)
        reply = message("assistant", turn.reply, turn.at.timestamp())
        removed = store.policy.removed(scope, [each.id for each in prompt + reply])
        records = [each for each in (*prompt, *turn.calls, *reply) if each.id not in removed]
        # A microsecond apart, so that a backend which orders records by time keeps their order.
        records = [replace(each, at=turn.at + timedelta(microseconds=step)) for step, each in enumerate(records)]
        if route.is_roaming and not turn.closes:
            records = [replace(each, details={**each.details, UNFINISHED: True}) for each in records]
        # The reply may repeat what the turn was given when it began, so a removal since then takes it too.
        store.jobs.add_writes(route.destination, records, route.settings, hold=hold, asked_at=turn.began_at)

    def _take_in(self, turn: LiveTurn) -> bool:
        store, scope, at = self._store, turn.route.destination.scope, turn.at.timestamp()
        with store.db.transaction():
            state = store.sessions.get(scope, turn.session)
            if turn.closes:  # Files that are opened in later turns are for other steps than the task's first.
                store.cues.end_task(scope, turn.session)
            is_new_turn = not turn.closes or (turn.opens and not state.turn_began_at)
            if is_new_turn and turn.route.mode == "on" and store.policy.is_paused(scope, turn.session):
                # A pause lasts until the next prompt. That may be in the transcript already, and what was said before
                # it may have got there late.
                until = max(at - TRANSCRIPT_LEAD_SECONDS, state.active_at + _TRANSCRIPT_LAG_SECONDS)
                store.policy.resume(scope, turn.session, min(until, at), even_if_erased=not turn.closes)
            turn = turn._replace(began_at=turn.began_at or (at if turn.opens else state.turn_began_at or at))
            verdict = self._verdict(turn)
            if verdict == "erase":
                return False
            is_due = False
            if turn.route.mode != "on":
                kind: Literal["manual", "off"] = "manual" if turn.route.mode == "manual" else "off"
                since = min(max(at - TRANSCRIPT_LEAD_SECONDS, state.active_at), at)
                store.policy.pause(kind, scope, turn.session, since, math.inf)
            if verdict or turn.route.mode != "on":
                state.is_unread |= bool(turn.transcript)
            else:
                is_due = self._queue(turn, state)
            state.transcript = state.transcript or (turn.transcript if state.is_unread else None)
            state.turn_began_at, state.active_at = turn.began_at if turn.may_go_on or not turn.closes else 0, at
            state.follows_config = turn.route.follows_config
            store.sessions.save(scope, turn.session, state)
        return is_due

    def _queue(self, turn: LiveTurn, state: SessionState) -> bool:
        secrets = SessionSecrets().load(state.masked, with_request=not turn.reply).load(turn.masked)
        route, is_roaming = turn.route, turn.route.is_roaming and not turn.transcript
        if is_roaming and secrets.dump() != state.masked:
            self._store.jobs.add_signal(route.destination, turn.session, "masked", secrets.dump() or "")
        state.masked = secrets.dump()
        if not is_roaming and self._is_retry(turn, state):  # Otherwise only the backend sees every attempt.
            turn = turn._replace(prompt=Clean(""))
        if turn.prompt:
            state.in_own_request = is_own_request(turn.prompt)
            state.held_turns += 1
            state.last_message = words_of("user", turn.prompt)
        if state.in_own_request:
            return False
        if turn.reply:
            # Until the turn is closed, `last_message` lists its prompt and each reply that was cut short.
            before, words = (state.last_message or "").split(), words_of("assistant", turn.reply)
            state.last_message = words if turn.closes else " ".join(dict.fromkeys([*before, words]))
            if words in before:  # A host may report a reply twice, and a retry may be cut at the same place.
                turn = turn._replace(reply=Clean(""))
        if is_roaming:  # The server holds its turns instead, and is told when they would have been released here.
            self._write(turn, state, hold=False)
            if route.turns_to_hold > 1:
                self._store.jobs.add_signal(route.destination, turn.session, "release", route.turns_to_hold, hold=True)
            return True
        is_full = state.held_turns - (not turn.closes) >= turn.route.turns_to_hold
        if turn.transcript:
            self._queue_read(turn._replace(is_held=not is_full), is_due=turn.closes)
        else:
            self._write(turn, state, hold=True)
        if is_full:
            self._store.jobs.release(turn.route.destination.scope, session=turn.session, reads=False)
            state.held_turns = 0
        return is_full or bool(turn.transcript and turn.closes)

    def _is_retry(self, turn: LiveTurn, state: SessionState) -> bool:
        """Whether the prompt is stored already, by an attempt that gave no whole reply. A transcript knows better."""
        if turn.transcript or not (
            turn.prompt and (state.last_message or "").startswith(words_of("user", turn.prompt))
        ):
            return False
        forgets = (at for at, _, _ in self._store.policy.forgets(turn.route.destination.scope))
        return state.turn_began_at > max(turn.began_at - RETRY_SECONDS, state.reset_at, *forgets)

    def _queue_read(self, turn: LiveTurn, *, is_due: bool) -> None:
        """The job keeps the turn's texts, in case the transcript never gets them."""
        route = turn.route
        self._store.jobs.add(
            route.destination,
            "read",
            {turn.name: turn.to_json()},
            settings=route.settings,
            hold=not is_due,
        )

    def _verdict(self, turn: LiveTurn) -> Verdict:
        route = turn.route
        source = Source(route.destination.scope, Path(route.config), route.follows_config)
        moments = [Candidate(at, [turn.session]) for at in (turn.began_at, turn.at.timestamp())]
        return self._store.policy.admit(source, [moments])[0][-1]
