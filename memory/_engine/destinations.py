"""The table of destinations: where each scope's memory has gone, how that went, and which removals it has heard of."""

import json
import random
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

from afterword._backend.shared import Removal
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._text.strings import fingerprint

ShownUntil = Literal["call", "recall"]

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 600

# Conditions on the table of jobs, which say what a destination has queued.
QUEUED = "kind IN ('write', 'read', 'forget', 'erase')"
REMOVAL = "kind IN ('forget', 'erase')"
SIGNAL = "\n"  # how its id starts, as no other can
IS_COUNTED = f"{QUEUED} AND id NOT GLOB '{SIGNAL}*'"

OF_PROJECT = "(scope = ?1 OR scope GLOB '*/' || ?1)"  # with its users
_IS_USED = f"(last_success IS NOT NULL OR EXISTS (SELECT 1 FROM jobs WHERE destination = key AND {QUEUED}))"
_USER, BACKEND = "json_extract(description, '$.scope.user')", "json_extract(description, '$.backend')"


class Destination(NamedTuple):
    """Where a job must go, described well enough for another process to take it there."""

    key: str
    backend: str
    address: Mapping[str, Any]
    scope: Scope

    @classmethod
    def of(cls, backend: str, address: Mapping[str, Any], scope: Scope) -> Self:
        return cls(fingerprint(backend, json.dumps(address, sort_keys=True), scope.id), backend, address, scope)

    @classmethod
    def from_json(cls, description: str) -> Self:
        fields = json.loads(description)
        return cls(**fields | {"scope": Scope(**fields["scope"])})

    def to_json(self) -> str:
        return json.dumps(self._asdict() | {"scope": vars(self.scope)})


class Fault(NamedTuple):
    """That of an automatic recall is `shown_until` a later call or recall works. Any other stays until the next."""

    at: float
    message: str
    shown_until: ShownUntil | None = None

    def is_over(self, last_success: float | None) -> bool:
        return self.shown_until == "call" and self.at < (last_success or 0)


class Destinations:
    def __init__(self, database: Database) -> None:
        self._db = database

    def register(self, destination: Destination, settings: str | None = None) -> None:
        self._db.rows(
            "INSERT INTO destinations (key, scope, description, settings) VALUES (?1, ?2, ?3, ?4)"
            " ON CONFLICT DO UPDATE SET settings = ?4 WHERE ?4 IS NOT NULL AND settings IS NOT ?4",
            destination.key,
            destination.scope.id,
            destination.to_json(),
            settings,
        )

    def is_known(self, destination: Destination) -> bool:
        return bool(self._db.value("SELECT 1 FROM destinations WHERE key = ?", destination.key))

    def mark_used(self, destination: Destination) -> None:
        """The destination holds memories that did not go through the queue, so a forget must reach it too."""
        with self._db.transaction() as db:
            self.register(destination)
            query = "UPDATE destinations SET last_success = coalesce(last_success, ?) WHERE key = ?"
            db.execute(query, (time.time(), destination.key))

    def drop(self, condition: str, *parameters: object) -> None:
        """Delete those that meet an SQL condition, unless they have a queue."""
        idle = f"({condition}) AND NOT EXISTS (SELECT 1 FROM jobs WHERE destination = key AND {QUEUED})"
        with self._db.transaction() as db:
            db.execute(f"DELETE FROM jobs WHERE destination IN (SELECT key FROM destinations WHERE {idle})", parameters)
            db.execute(f"DELETE FROM destinations WHERE {idle}", parameters)

    # Who has used which

    def used(self, scope: Scope) -> list[Destination]:
        """Those of any of this user's projects that have taken writes, or are about to. The last used comes first."""
        chosen = f"{of_user(scope)} AND {_IS_USED}"
        query = f"SELECT description FROM destinations WHERE {chosen} ORDER BY last_success DESC NULLS FIRST"
        return [Destination.from_json(description) for (description,) in self._db.rows(query)]

    def of_project(self, key: str) -> list[Destination]:
        """Those of all its users."""
        query = f"SELECT description FROM destinations WHERE {OF_PROJECT}"
        return [Destination.from_json(description) for (description,) in self._db.rows(query, key)]

    def users(self, key: str, backend: str, *, only_queued: bool = False) -> list[str]:
        """Those of a project whose writes have gone to the backend, or are about to."""
        queued = f"EXISTS (SELECT 1 FROM jobs WHERE destination = key AND {IS_COUNTED} AND NOT {REMOVAL})"
        chosen = f"scope GLOB '*/' || ?1 AND {BACKEND} = ?2 AND (last_success IS NOT NULL AND NOT ?3 OR {queued})"
        query = f"SELECT {_USER} FROM destinations WHERE {chosen}"
        return [user for (user,) in self._db.rows(query, key, backend, only_queued)]

    def projects_with_users(self) -> list[Scope]:
        query = "SELECT description FROM destinations WHERE instr(scope, '/') GROUP BY substr(scope, instr(scope, '/'))"
        return [replace(Destination.from_json(each).scope, user=None) for (each,) in self._db.rows(query)]

    def written_since(self, backend: str, since: float) -> set[Scope]:
        """The scopes that the backend has taken writes for since then, or has yet to."""
        queued = "SELECT destination FROM jobs WHERE kind IN ('write', 'read') AND refusal IS NULL"
        query = f"SELECT description FROM destinations WHERE (last_success >= ? OR key IN ({queued})) AND {BACKEND} = ?"
        return {Destination.from_json(each).scope for (each,) in self._db.rows(query, since, backend)}

    def knows_user(self, scope: Scope) -> bool:
        return bool(self._db.value(f"SELECT 1 FROM destinations WHERE {of_user(scope)} LIMIT 1"))

    def count_users(self, project: Scope) -> tuple[int, int]:
        """How many users the project has, and how many of their jobs are queued or were set aside."""
        queued = f"SELECT count(*) FROM jobs WHERE destination = key AND {IS_COUNTED}"
        query = f"SELECT count(DISTINCT scope), total(({queued})) FROM destinations WHERE scope GLOB ?"
        users, waiting = self._db.rows(query, f"*/{project.key}")[0]
        return users, int(waiting)

    def last_write(self, scope: Scope) -> float:
        return float(self._db.value("SELECT max(last_success) FROM destinations WHERE scope = ?", scope.id) or 0)

    # Successes and faults

    def record_success(self, destination: Destination) -> None:
        with self._db.transaction() as db:
            self.register(destination)
            db.execute(
                "UPDATE destinations SET failures = 0, retry_at = 0, server_retry_at = 0, needs_fix = 0,"
                " recall_retry_at = 0, last_success = ? WHERE key = ?",
                (time.time(), destination.key),
            )

    def back_off(self, destination: Destination, reason: str, *, retry_after: float | None, needs_fix: bool) -> None:
        with self._db.transaction() as db:
            failures = self._db.value("SELECT failures FROM destinations WHERE key = ?", destination.key) or 0
            pause = min(_FIRST_RETRY_SECONDS * 2 ** min(failures, 20), _LONGEST_RETRY_SECONDS)
            server_retry_at = time.time() + (retry_after or 0)
            retry_at = max(time.time() + pause * random.uniform(0.8, 1.2), server_retry_at)
            db.execute(
                "UPDATE destinations SET failures = ?, retry_at = ?, server_retry_at = ?, needs_fix = ? WHERE key = ?",
                (failures + 1, retry_at, server_retry_at, needs_fix, destination.key),
            )
            self.record_fault(destination, Fault(time.time(), reason))

    def record_fault(self, destination: Destination, fault: Fault, *, recall_retry_at: float = 0) -> None:
        with self._db.transaction() as db:
            self.register(destination)
            db.execute(
                "UPDATE destinations SET last_error_at = ?, last_error = ?, error_shown_until = ?,"
                " recall_retry_at = max(recall_retry_at, ?) WHERE key = ?",
                (*fault, recall_retry_at, destination.key),
            )

    def clear_fault(self, destination: Destination, fault: Fault) -> None:
        """A fault that has come since this one stays."""
        query = "UPDATE destinations SET last_error = NULL, last_error_at = NULL, recall_retry_at = 0"
        self._db.rows(f"{query} WHERE key = ? AND last_error_at = ?", destination.key, fault.at)

    def server_retry_at(self, destination: Destination) -> float:
        return float(self._db.value("SELECT server_retry_at FROM destinations WHERE key = ?", destination.key) or 0)

    def is_recall_paused(self, destination: Destination) -> bool:
        query = "SELECT recall_retry_at > ? FROM destinations WHERE key = ?"
        return bool(self._db.value(query, time.time(), destination.key))

    def history(self, destination: Destination) -> tuple[float | None, Fault | None]:
        """The time of the last success, and the last fault."""
        query = "SELECT last_success, last_error_at, last_error, error_shown_until FROM destinations WHERE key = ?"
        success, *fault = next(iter(self._db.rows(query, destination.key)), (None, None))
        return success, Fault(*fault) if fault[0] else None

    # The removals of a shared backend

    def new_removals(self, destination: Destination, removals: Iterable[Removal]) -> list[Removal]:
        applied = {id for (id,) in self._db.rows("SELECT id FROM removals WHERE destination = ?", destination.key)}
        return [each for each in removals if each.id not in applied]

    def mark_applied(self, destination: Destination, removal: Removal) -> None:
        self._db.rows("INSERT OR IGNORE INTO removals VALUES (?, ?, ?)", destination.key, removal.id, removal.at)

    def users_followed_at(self, project: Destination) -> float | None:
        """When their removals were last looked for, or else when one was first served. None if none has been."""
        first = "SELECT min(coalesce(last_success, ?3)) FROM destinations WHERE scope GLOB '*/' || ?2"
        query = f"SELECT coalesce((SELECT at FROM removals WHERE destination = 'users' AND id = ?1), ({first}))"
        at: float | None = self._db.value(query, project.key, project.scope.key, time.time())
        return at

    def save_users_followed_at(self, project: Destination, at: float) -> None:
        self._db.rows("REPLACE INTO removals VALUES ('users', ?, ?)", project.key, at)
