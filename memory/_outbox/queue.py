"""The queue of writes. A write is acknowledged once it is here, and leaves only when its backend has stored it."""

import json
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from afterword._backend.handle import Destination
from afterword._records import Record, Selector, record_from_json, record_to_json
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database

# A turn is held until its session has enough turns to send. The session may be killed first, so there is a limit.
HOLD_SECONDS = 600
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 600
_BATCH_CHARS = 2_000_000
_IN_SCOPE = "destination IN (SELECT key FROM destinations WHERE scope = ?)"


class Queued(NamedTuple):
    seq: int
    record: Record


class Backlog(NamedTuple):
    """A destination that has writes or forgets waiting. Times are in seconds since the epoch, and 0 means at once."""

    destination: Destination
    has_writes: bool
    held_until: float
    retry_at: float  # the end of our own backoff, which `flush` may cut short
    not_before: float  # the server's Retry-After, which is always obeyed
    needs_fix: bool
    last_error: str | None
    last_error_at: float | None


class Outbox:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, destination: Destination, records: Iterable[Record], *, hold: bool = False) -> None:
        due = time.time() + HOLD_SECONDS if hold else 0
        rows = [(destination.key, each.id, each.session, json.dumps(record_to_json(each)), due) for each in records]
        with self._db.transaction() as db:
            self.register(destination)
            db.executemany("REPLACE INTO outbox (destination, id, session, record, due) VALUES (?, ?, ?, ?, ?)", rows)

    def release(self, scope: Scope, *, session: str | None = None, except_sessions: Collection[str] = ()) -> bool:
        """Make held turns due: those of one `session`, or else all but some sessions'. True if there were any."""
        chosen = (
            f"due > 0 AND refusal IS NULL AND {_IN_SCOPE} AND session = coalesce(?, session)"
            " AND session NOT IN (SELECT value FROM json_each(?))"
        )
        parameters = scope.id, session, json.dumps(list(except_sessions))
        if not self._db.value(f"SELECT 1 FROM outbox INDEXED BY outbox_due WHERE {chosen} LIMIT 1", *parameters):
            return False
        self._db.rows(f"UPDATE outbox INDEXED BY outbox_due SET due = 0 WHERE {chosen}", *parameters)
        return True

    def backlogs(self, scope: Scope | None = None) -> list[Backlog]:
        """Those of one project and user, or else everyone's."""
        everyone = "key IN (SELECT destination FROM outbox UNION SELECT destination FROM pending_forgets)"
        rows = self._db.rows(
            "SELECT description, due IS NOT NULL, iif(has_forgets, 0, due),"
            " retry_at, not_before, needs_fix, last_error, last_error_at FROM ("
            "  SELECT *, (SELECT min(due) FROM outbox WHERE destination = key AND refusal IS NULL) AS due,"
            "  EXISTS (SELECT 1 FROM pending_forgets WHERE destination = key) AS has_forgets"
            f"  FROM destinations WHERE {'scope = ?' if scope else everyone}"
            " ) WHERE due IS NOT NULL OR has_forgets",
            *([scope.id] if scope else []),
        )
        return [Backlog(Destination.from_json(description), *others) for description, *others in rows]

    def has_backlog(self) -> bool:
        query = "SELECT 1 FROM outbox WHERE refusal IS NULL UNION ALL SELECT 1 FROM pending_forgets LIMIT 1"
        return bool(self._db.value(query))

    def next_batch(self, destination: Destination, size: int) -> list[Queued]:
        """The oldest writes that are due, including turns that have been held for too long."""
        waiting = "destination = ? AND refusal IS NULL"
        held_too_long = f"{waiting} AND due BETWEEN 1 AND ?"
        if self._db.value(f"SELECT 1 FROM outbox WHERE {held_too_long}", destination.key, time.time()):
            self._db.rows(f"UPDATE outbox SET due = 0 WHERE {held_too_long}", destination.key, time.time())
        batch, characters = [], 0
        query = f"SELECT seq, record FROM outbox WHERE {waiting} AND due = 0 ORDER BY seq LIMIT ?"
        for seq, record in self._db.rows(query, destination.key, size):
            batch.append(Queued(seq, record_from_json(json.loads(record))))
            characters += len(record)
            if characters > _BATCH_CHARS:
                break
        return batch

    def delivered(self, destination: Destination, batch: Sequence[Queued]) -> None:
        with self._db.transaction() as db:
            db.executemany("DELETE FROM outbox WHERE seq = ?", [(queued.seq,) for queued in batch])
            self.register(destination)
            db.execute(
                "UPDATE destinations SET failures = 0, retry_at = 0, not_before = 0, needs_fix = 0, rest_until = 0,"
                " last_success = ? WHERE key = ?",
                (time.time(), destination.key),
            )

    def mark_used(self, destination: Destination) -> None:
        """The destination holds memories that did not go through the queue, so a forget must reach it too."""
        with self._db.transaction() as db:
            self.register(destination)
            query = "UPDATE destinations SET last_success = coalesce(last_success, ?) WHERE key = ?"
            db.execute(query, (time.time(), destination.key))

    def used_destinations(self, scope: Scope) -> list[Destination]:
        """Those of any of this user's projects that have taken writes, or may be taking their first right now."""
        query = (
            f"SELECT description FROM destinations WHERE {of_user(scope)} AND (last_success IS NOT NULL"
            " OR EXISTS (SELECT 1 FROM outbox WHERE destination = key)"
            " OR EXISTS (SELECT 1 FROM pending_forgets WHERE destination = key))"
        )
        return [Destination.from_json(description) for (description,) in self._db.rows(query)]

    def knows_user(self, scope: Scope) -> bool:
        return bool(self._db.value(f"SELECT 1 FROM destinations WHERE {of_user(scope)} LIMIT 1"))

    def count_users(self, project: Scope) -> tuple[int, int]:
        """How many users the project has, and how many of their writes and forgets wait or were set aside."""
        query = (
            "SELECT count(DISTINCT scope), total((SELECT count(*) FROM outbox WHERE destination = key)"
            " + (SELECT count(*) FROM pending_forgets WHERE destination = key)) FROM destinations WHERE scope GLOB ?"
        )
        users, waiting = self._db.rows(query, f"*/{project.key}")[0]
        return users, int(waiting)

    def set_aside(self, destination: Destination, queued: Queued, reason: str) -> None:
        with self._db.transaction() as db:
            db.execute("UPDATE outbox SET refusal = ? WHERE seq = ?", (reason, queued.seq))
            self.record_error(destination, reason)

    def back_off(self, destination: Destination, reason: str, *, retry_after: float | None, needs_fix: bool) -> None:
        import random  # Few hooks get here, and it is slow to import.

        with self._db.transaction() as db:
            failures = self._db.value("SELECT failures FROM destinations WHERE key = ?", destination.key) or 0
            pause = min(_FIRST_RETRY_SECONDS * 2 ** min(failures, 20), _LONGEST_RETRY_SECONDS)
            not_before = time.time() + (retry_after or 0)
            retry_at = max(time.time() + pause * random.uniform(0.8, 1.2), not_before)
            db.execute(
                "UPDATE destinations SET failures = ?, retry_at = ?, not_before = ?, needs_fix = ? WHERE key = ?",
                (failures + 1, retry_at, not_before, needs_fix, destination.key),
            )
            self.record_error(destination, reason)

    def record_error(self, destination: Destination, reason: str, *, pause_recall_until: float = 0) -> None:
        with self._db.transaction() as db:
            self.register(destination)
            db.execute(
                "UPDATE destinations SET last_error = ?, last_error_at = ?, rest_until = max(rest_until, ?)"
                " WHERE key = ?",
                (reason, time.time(), pause_recall_until, destination.key),
            )

    def is_recall_paused(self, destination: Destination) -> bool:
        query = "SELECT rest_until > ? FROM destinations WHERE key = ?"
        return bool(self._db.value(query, time.time(), destination.key))

    def history(self, destination: Destination) -> tuple[float | None, str | None, float | None]:
        """The time of the last success, the last error, and the time of that error."""
        query = "SELECT last_success, last_error, last_error_at FROM destinations WHERE key = ?"
        rows = self._db.rows(query, destination.key)
        return tuple(rows[0]) if rows else (None, None, None)

    def counts(self, scope: Scope) -> tuple[int, int]:
        """How many writes and forgets wait, and how many of those are held."""
        query = f"SELECT count(*), count(*) FILTER (WHERE due > 0) FROM outbox WHERE refusal IS NULL AND {_IN_SCOPE}"
        queued, held = self._db.rows(query, scope.id)[0]
        return queued + self._db.value(f"SELECT count(*) FROM pending_forgets WHERE {_IN_SCOPE}", scope.id), held

    def refusals(self, scope: Scope) -> list[str]:
        query = f"SELECT id, refusal FROM outbox WHERE refusal IS NOT NULL AND {_IN_SCOPE} ORDER BY seq"
        return [f"{id}: {refusal}" for id, refusal in self._db.rows(query, scope.id)]

    def retry_refused(self, scope: Scope) -> None:
        self._db.rows(f"UPDATE outbox SET refusal = NULL WHERE refusal IS NOT NULL AND {_IN_SCOPE}", scope.id)

    def redirect(self, destination: Destination) -> None:
        """Readdress all that this project has queued, as is needed after a mistyped URL was corrected."""
        with self._db.transaction() as db:
            self.register(destination)
            query = f"UPDATE OR REPLACE outbox SET destination = ?, refusal = NULL WHERE {_IN_SCOPE}"
            db.execute(query, (destination.key, destination.scope.id))
            # A forget was meant for what the earlier destination held, so it is dropped and not readdressed.
            query = f"DELETE FROM pending_forgets WHERE destination != ? AND {_IN_SCOPE}"
            db.execute(query, (destination.key, destination.scope.id))

    def rewrite(self, change: Callable[[Record], Record], scope: Scope | None = None) -> int:
        """Apply a change to the queued records of a scope, or to all, and return how many it altered."""
        altered = 0
        with self._db.transaction() as db:
            query = f"SELECT seq, record FROM outbox WHERE ?1 IS NULL OR {_IN_SCOPE.replace('?', '?1')}"
            for seq, old in self._db.rows(query, scope.id if scope else None):
                record = record_from_json(json.loads(old))
                changed = change(record)
                if changed != record:
                    db.execute("UPDATE outbox SET record = ? WHERE seq = ?", (json.dumps(record_to_json(changed)), seq))
                    altered += 1
        return altered

    def withdraw(self, scope: Scope, selector: Selector) -> list[str]:
        """Take writes out of the queue, whichever backend they were for, and return their ids."""
        with self._db.transaction() as db:
            rows = db.execute(f"SELECT seq, record FROM outbox WHERE {_IN_SCOPE} ORDER BY seq", (scope.id,)).fetchall()
            queued = [Queued(seq, record_from_json(json.loads(record))) for seq, record in rows]
            chosen = [entry for entry in queued if selector.matches(entry.record)]
            derived = _derived_from(selector.id, queued) if selector.id else []
            db.executemany("DELETE FROM outbox WHERE seq = ?", [(entry.seq,) for entry in chosen + derived])
        return [entry.record.id for entry in chosen if entry.record.kind in ("note", "turn", "tool")]

    def register(self, destination: Destination) -> None:
        query = "INSERT OR IGNORE INTO destinations (key, scope, description) VALUES (?, ?, ?)"
        self._db.rows(query, destination.key, destination.scope.id, destination.to_json())


def _derived_from(id: str, queued: Sequence[Queued]) -> list[Queued]:
    """The notes that were made from a message, and the tool calls of its turn if it is a prompt."""
    derived = [entry for entry in queued if id in entry.record.details.get("sources", ())]
    for index, prompt in enumerate(entry.record for entry in queued):
        if prompt.id == id and prompt.kind == "turn" and prompt.speaker != "assistant":
            later = (entry for entry in queued[index + 1 :] if entry.record.session == prompt.session)
            turn = takewhile(lambda entry: entry.record.kind != "turn" or entry.record.speaker == "assistant", later)
            derived += [entry for entry in turn if entry.record.kind == "tool"]
    return derived
