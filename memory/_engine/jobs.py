"""The table of jobs: all that is still to be done, and for which destination.

A write is acknowledged once it is here, and leaves only when its backend has stored it.
"""

import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from afterword._engine.briefings import versions_of
from afterword._engine.destinations import (
    BACKEND,
    IS_COUNTED,
    OF_PROJECT,
    QUEUED,
    REMOVAL,
    SIGNAL,
    Destination,
    Destinations,
    Fault,
)
from afterword._engine.messages import repeating_replies
from afterword._records import Filter, Record, Selector, record_from_json, record_to_json
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._text.sanitize import now

# The first four change what a destination holds, and make up the queue. `read` takes a turn from its transcript.
# The next two are maintenance: `summarise` follows a write, and `index` finishes what an earlier process left.
# `history` is never done. It says what the repository was like when its commits were last read.
Kind = Literal["write", "read", "forget", "erase", "summarise", "index", "history"]
Signal = Literal["release", "masked"]

# A turn is held until its session has enough turns to send. The session may be killed first, so there is a limit.
HOLD_SECONDS = 600
# Maintenance starts once there has been no write for a moment, so that it does not compete with a burst of turns.
QUIET_SECONDS, _LONGEST_DELAY_SECONDS = 1.0, 60.0
LONGEST_SLEEP_SECONDS = 60  # Timers stop while a laptop sleeps, so a long one would end much too late.
_BATCH_CHARS = 2_000_000

_MAINTENANCE = "kind IN ('summarise', 'index')"
_IN_SCOPE = "destination IN (SELECT key FROM destinations WHERE scope = ?)"
_MOMENT = 1e-6  # seconds


class Job(NamedTuple):
    seq: int
    kind: Kind
    payload: dict[str, Any]
    asked_at: float


class Backlog(NamedTuple):
    """A destination whose queue is not empty. Times are in seconds since the epoch, and 0 means at once."""

    destination: Destination
    settings: str | None  # a hash of the settings that its jobs were made under
    has_writes: bool
    held_until: float
    retry_at: float  # the end of our own backoff, which `flush` may cut short
    server_retry_at: float  # the server's Retry-After, which is always obeyed
    needs_fix: bool
    last_error: str | None
    last_error_at: float | None

    @property
    def is_due(self) -> bool:
        return max(self.held_until, self.retry_at) <= time.time()


class Jobs:
    def __init__(self, database: Database, destinations: Destinations) -> None:
        self._db, self._destinations = database, destinations

    # Adding

    def add(
        self,
        destination: Destination,
        kind: Kind,
        payloads: Mapping[str, Mapping[str, Any]],
        *,
        settings: str | None = None,
        hold: bool = False,
        asked_at: Mapping[str, float] = {},
    ) -> None:
        """Queue a job for each payload, by id. It takes the place of a waiting job with the same id."""
        due = time.time() + HOLD_SECONDS if hold else 0
        with self._db.transaction() as db:
            self._destinations.register(destination, settings)
            date = 0 if asked_at else self._date(destination, time.time())
            db.executemany(
                "REPLACE INTO jobs (destination, kind, id, session, payload, due, asked_at)"
                " VALUES (?, ?, ?, ?, ?, ?, ?)",
                [
                    (destination.key, kind, id, each.get("session"), json.dumps(each), due, asked_at.get(id, date))
                    for id, each in payloads.items()
                ],
            )

    def add_writes(
        self,
        destination: Destination,
        records: Sequence[Record],
        settings: str | None = None,
        *,
        hold: bool = False,
        asked_at: float = 0,
    ) -> None:
        """Without `asked_at`, each counts as asked for when it was said."""
        date, latest = asked_at and self._date(destination, asked_at), time.time()
        times = {each.id: date or min(each.at.timestamp(), latest) for each in records}
        payloads = {each.id: record_to_json(each) for each in records}
        self.add(destination, "write", payloads, settings=settings, hold=hold, asked_at=times)

    def add_signal(
        self, destination: Destination, session: str, name: Signal, value: object, *, hold: bool = False
    ) -> None:
        """Queue word of a session for a shared backend. It goes with the writes, and is not counted among them."""
        record = Record(
            id=f"{SIGNAL}{name} {session}", text="", at=now(), kind="session", session=session, details={name: value}
        )
        self.add_writes(destination, [record], hold=hold, asked_at=time.time())

    def open_sessions(self, destination: Destination) -> dict[str, int]:
        """Those whose signal `release` is held, each with the number of turns that may gather."""
        chosen = "destination = ? AND kind = 'write' AND id GLOB ? AND due > 0"
        query = f"SELECT session, json_extract(payload, '$.details.release') FROM jobs WHERE {chosen}"
        return dict(self._db.rows(query, destination.key, f"{SIGNAL}release *"))

    def add_summarise(self, destination: Destination) -> None:
        """Each write puts this job off a little, up to a limit that is counted from the first."""
        payload = {"latest": time.time() + _LONGEST_DELAY_SECONDS}
        self._add_maintenance(destination, "summarise", payload, time.time() + QUIET_SECONDS)

    def add_index(self, destination: Destination, due: float) -> None:
        self._add_maintenance(destination, "index", {}, due)

    def save_history(self, destination: Destination, state: Mapping[str, Any]) -> None:
        self.add(destination, "history", {"": state})

    def release(
        self, scope: Scope, *, session: str | None = None, except_sessions: Collection[str] = (), reads: bool = True
    ) -> bool:
        """Make held turns due: those of one `session`, or else all but some sessions'. True if there were any."""
        kinds = "'write', 'read'" if reads else "'write'"
        chosen = (
            f"{_IN_SCOPE} AND kind IN ({kinds}) AND due > 0 AND refusal IS NULL AND session = coalesce(?, session)"
            " AND session NOT IN (SELECT value FROM json_each(?))"
        )
        parameters = scope.id, session, json.dumps(list(except_sessions))
        # Reading first spares most calls the write lock.
        if not self._db.value(f"SELECT 1 FROM jobs INDEXED BY jobs_due WHERE {chosen} LIMIT 1", *parameters):
            return False
        self._db.rows(f"UPDATE jobs INDEXED BY jobs_due SET due = 0 WHERE {chosen}", *parameters)
        return True

    # Taking

    def is_due(self, destination: Destination, *kinds: Kind, by: float = 0) -> bool:
        query = (
            "SELECT 1 FROM jobs INDEXED BY jobs_due WHERE destination = ? AND refusal IS NULL AND due <= ?"
            f" AND kind IN ({', '.join('?' * len(kinds))}) LIMIT 1"
        )
        return bool(self._db.value(query, destination.key, by or time.time(), *kinds))

    def last_seq(self) -> int:
        return int(self._db.value("SELECT coalesce(max(seq), 0) FROM jobs"))

    def is_due_up_to(self, destination: Destination, seq: int) -> bool:
        query = f"SELECT 1 FROM jobs WHERE destination = ? AND refusal IS NULL AND {QUEUED} AND due <= ? AND seq <= ?"
        return bool(self._db.value(f"{query} LIMIT 1", destination.key, time.time(), seq))

    def has_work(self, destination: Destination) -> bool:
        """Whether a worker would find anything to do for the destination's scope."""
        soon = time.time() + QUIET_SECONDS
        if self.is_due(destination, "read") or self.is_due(destination, "summarise", "index", by=soon):
            return True
        return any(each.is_due for each in self.backlogs(destination.scope)) or self.has_new_history(destination)

    def last_history(self, destination: Destination) -> dict[str, Any]:
        return next((job.payload for job in self._select("destination = ? AND kind = 'history'", destination.key)), {})

    def has_new_history(self, destination: Destination) -> bool:
        """Whether the repository has changed since its commits were last read. This starts no process."""
        versions: dict[str, list[int]] = self.last_history(destination).get("files", {})
        return versions != versions_of(versions)

    def next_writes(self, destination: Destination, size: int) -> list[Job]:
        """The oldest writes that are due, including turns that have been held for too long."""
        waiting = "destination = ? AND kind = 'write' AND refusal IS NULL"
        held_too_long = f"{waiting} AND due BETWEEN 1 AND ?"
        if self._db.value(f"SELECT 1 FROM jobs WHERE {held_too_long}", destination.key, time.time()):
            self._db.rows(f"UPDATE jobs SET due = 0 WHERE {held_too_long}", destination.key, time.time())
        batch, characters = [], 0
        query = f"SELECT seq, payload, asked_at FROM jobs WHERE {waiting} AND due = 0 ORDER BY seq LIMIT ?"
        for seq, payload, asked_at in self._db.rows(query, destination.key, size):
            batch.append(Job(seq, "write", json.loads(payload), asked_at))
            characters += len(payload)
            if characters > _BATCH_CHARS:
                break
        return batch

    def next_reads(self, destination: Destination) -> list[Job]:
        """The reads of one session, up to the last that is due. One reading of its transcript serves them all."""
        waiting = "destination = ?1 AND kind = 'read' AND refusal IS NULL"
        oldest = f"SELECT session FROM jobs WHERE {waiting} AND due <= ?2 ORDER BY seq LIMIT 1"
        own = f"{waiting} AND session = ({oldest})"
        last = f"SELECT max(seq) FROM jobs WHERE {own} AND due <= ?2"
        return self._select(f"{own} AND seq <= ({last})", destination.key, time.time())

    def exists(self, job: Job) -> bool:
        return bool(self._db.value("SELECT 1 FROM jobs WHERE seq = ?", job.seq))

    def refusal(self, destination: Destination, request: int) -> str | None:
        query = (
            f"SELECT refusal FROM jobs WHERE destination = ? AND {REMOVAL} AND json_extract(payload, '$.request') = ?"
        )
        reason: str | None = self._db.value(query, destination.key, request)
        return reason

    def removals(self, destination: Destination) -> list[Job]:
        return self._select(f"destination = ? AND {REMOVAL} AND refusal IS NULL", destination.key)

    def maintenance_due(self, destination: Destination) -> float | None:
        query = f"SELECT min(due) FROM jobs WHERE destination = ? AND {_MAINTENANCE}"
        due: float | None = self._db.value(query, destination.key)
        return due

    def take_maintenance(self, destination: Destination, kind: Kind) -> bool:
        """Remove the job, and return whether it was there. It goes first, since a write meanwhile needs another."""
        chosen = "destination = ? AND kind = ?"
        if not self._db.value(f"SELECT 1 FROM jobs WHERE {chosen}", destination.key, kind):
            return False
        self._db.rows(f"DELETE FROM jobs WHERE {chosen}", destination.key, kind)
        return True

    # Finishing

    def remove(self, jobs: Iterable[Job]) -> None:
        seqs = json.dumps([job.seq for job in jobs])
        self._db.rows("DELETE FROM jobs WHERE seq IN (SELECT value FROM json_each(?))", seqs)

    def set_aside(self, destination: Destination, job: Job, reason: str) -> None:
        """The backend will never take this job, and it must not block the others."""
        with self._db.transaction() as db:
            db.execute("UPDATE jobs SET refusal = ? WHERE seq = ?", (reason, job.seq))
            self._destinations.record_fault(destination, Fault(time.time(), reason))

    # Changing what is queued

    def retry_refused(self, scope: Scope) -> None:
        self._db.rows(f"UPDATE jobs SET refusal = NULL WHERE refusal IS NOT NULL AND {_with_users(scope)}", scope.id)

    def redirect(self, destination: Destination) -> None:
        """Readdress all that this project has queued, as is needed after a mistyped URL was corrected."""
        with self._db.transaction() as db:
            self._destinations.register(destination)
            moved = f"kind IN ('write', 'read') AND {_IN_SCOPE}"
            parameters = destination.key, destination.scope.id
            db.execute(f"UPDATE OR REPLACE jobs SET destination = ?, refusal = NULL WHERE {moved}", parameters)
            # A forget was meant for what the earlier destination held, so it is dropped and not readdressed.
            db.execute(f"DELETE FROM jobs WHERE destination != ? AND {_IN_SCOPE}", parameters)

    def rewrite(self, change: Callable[[Record], Record], scope: Scope | None = None) -> int:
        """Apply a change to the queued records of a scope, or to all, and return how many it altered."""
        altered = 0
        with self._db.transaction() as db:
            chosen = f"kind = 'write' AND {_IN_SCOPE if scope else 'TRUE'}"
            for job in self._select(chosen, *([scope.id] if scope else [])):
                record = record_from_json(job.payload)
                if (changed := change(record)) != record:
                    db.execute(
                        "UPDATE jobs SET payload = ? WHERE seq = ?", (json.dumps(record_to_json(changed)), job.seq)
                    )
                    altered += 1
        return altered

    def withdraw(self, scope: Scope, selectors: Sequence[Selector]) -> list[str]:
        """Take writes and reads out of the queue, whichever backend they were for, and return the writes' ids."""
        with self._db.transaction() as db:
            queued = {
                job.seq: record_from_json(job.payload)
                for job in self._select(f"kind = 'write' AND {_IN_SCOPE}", scope.id)
            }
            chosen = [seq for seq, record in queued.items() if any(each.matches(record) for each in selectors)]
            derived = [seq for each in selectors if each.id for seq in _derived_from(each.id, queued)]
            db.executemany("DELETE FROM jobs WHERE seq = ?", [(seq,) for seq in chosen + derived])
            db.executemany(
                f"DELETE FROM jobs WHERE kind = 'read' AND {_IN_SCOPE} AND session = coalesce(?, session)",
                [(scope.id, each.session) for each in selectors if not (each.id or isinstance(each, Filter))],
            )
        return [queued[seq].id for seq in chosen if queued[seq].kind in ("note", "turn", "tool")]

    def queued_record(self, destination: Destination, id: str) -> Record | None:
        jobs = self._select("destination = ? AND kind = 'write' AND id = ?", destination.key, id)
        return record_from_json(jobs[0].payload) if jobs else None

    def queued_replies(self, scope: Scope, prompt: str | None) -> list[str]:
        """The ids of the queued replies that may repeat a queued prompt."""
        queued = [record_from_json(job.payload) for job in self._select(f"kind = 'write' AND {_IN_SCOPE}", scope.id)]
        for index, record in enumerate(queued):
            if record.id == prompt:
                later = (each for each in queued[index + 1 :] if (each.kind, each.session) == ("turn", record.session))
                return repeating_replies(record, later)
        return []

    def withdraw_user(self, scope: Scope, spared: Iterable[Destination]) -> None:
        theirs = f"SELECT key FROM destinations WHERE {of_user(scope)} AND key NOT IN (SELECT value FROM json_each(?))"
        self._db.rows(f"DELETE FROM jobs WHERE destination IN ({theirs})", json.dumps([each.key for each in spared]))

    def withdraw_until(self, destination: Destination, time: float) -> bool:
        """Take out the writes and reads that were asked for by then, and return whether there were any."""
        query = "DELETE FROM jobs WHERE destination = ? AND kind IN ('write', 'read') AND asked_at <= ? RETURNING 1"
        return bool(self._db.rows(query, destination.key, time))

    # Reports

    def backlogs(self, scope: Scope | None = None) -> list[Backlog]:
        """Those of one project and user, or else everyone's."""
        waiting = "SELECT min(due) FROM jobs WHERE destination = key AND refusal IS NULL AND"
        rows = self._db.rows(
            "SELECT description, settings, writes IS NOT NULL, coalesce(removals, writes), retry_at, server_retry_at,"
            " needs_fix, last_error, last_error_at FROM ("
            f"  SELECT *, ({waiting} kind IN ('write', 'read')) AS writes, ({waiting} {REMOVAL}) AS removals"
            f"  FROM destinations WHERE {'scope = ?' if scope else 'key IN (SELECT destination FROM jobs)'}"
            " ) WHERE writes IS NOT NULL OR removals IS NOT NULL",
            *([scope.id] if scope else []),
        )
        return [Backlog(Destination.from_json(description), *others) for description, *others in rows]

    def awaiting_maintenance(self, backend: str, *, before: float) -> list[Destination]:
        query = (
            f"SELECT description FROM destinations WHERE {BACKEND} = ?"
            f" AND key IN (SELECT destination FROM jobs WHERE {_MAINTENANCE} AND due <= ?)"
        )
        return [Destination.from_json(description) for (description,) in self._db.rows(query, backend, before)]

    def counts(self, scope: Scope) -> tuple[int, int]:
        """How many jobs of the scope and of its users are queued, and how many of those are held."""
        chosen = f"refusal IS NULL AND {IS_COUNTED} AND {_with_users(scope)}"
        query = f"SELECT count(*), total(due > 0) FROM jobs WHERE {chosen}"
        queued, held = self._db.rows(query, scope.id)[0]
        return queued, int(held)

    def refusals(self, scope: Scope) -> list[str]:
        query = f"SELECT kind, id, refusal FROM jobs WHERE refusal IS NOT NULL AND {_with_users(scope)} ORDER BY seq"
        return [f"{id if kind == 'write' else f'a {kind}'}: {why}" for kind, id, why in self._db.rows(query, scope.id)]

    def _date(self, destination: Destination, at: float) -> float:
        """That time, but after every removal that is known here, whatever clock dated that."""
        known = "SELECT at FROM removals WHERE destination = ?1"
        queued = f"SELECT asked_at FROM jobs WHERE destination = ?1 AND {REMOVAL}"
        return max(
            at,
            float(self._db.value(f"SELECT max(at) FROM ({known} UNION ALL {queued})", destination.key) or 0) + _MOMENT,
        )

    def _select(self, condition: str, *parameters: object) -> list[Job]:
        rows = self._db.rows(
            f"SELECT seq, kind, payload, asked_at FROM jobs WHERE {condition} ORDER BY seq", *parameters
        )
        return [Job(seq, kind, json.loads(payload), asked_at) for seq, kind, payload, asked_at in rows]

    def _add_maintenance(self, destination: Destination, kind: Kind, payload: Mapping[str, float], due: float) -> None:
        """A destination that is not known has nothing to maintain. Adding it could put back an erased user's id."""
        self._db.rows(
            "INSERT INTO jobs (destination, kind, id, payload, due) SELECT key, ?2, '', ?3, ?4 FROM destinations"
            " WHERE key = ?1 ON CONFLICT DO UPDATE SET"
            " due = min(?4, iif(kind = 'index', due, json_extract(payload, '$.latest')))",
            destination.key,
            kind,
            json.dumps(payload),
            due,
        )


def _with_users(scope: Scope) -> str:
    """An SQL condition on jobs, whose one parameter is the scope's id."""
    return _IN_SCOPE if scope.user else f"EXISTS (SELECT 1 FROM destinations WHERE key = destination AND {OF_PROJECT})"


def _derived_from(id: str, queued: Mapping[int, Record]) -> list[int]:
    """The notes that were made from a message, and the tool calls of its turn if it is a prompt."""
    derived = [seq for seq, record in queued.items() if id in record.details.get("sources", ())]
    for start, prompt in queued.items():
        if prompt.id == id and prompt.kind == "turn" and prompt.speaker != "assistant":
            later = (seq for seq, record in queued.items() if seq > start and record.session == prompt.session)
            turn = takewhile(lambda seq: queued[seq].kind != "turn" or queued[seq].speaker == "assistant", later)
            derived += [seq for seq in turn if queued[seq].kind == "tool"]
    return derived
