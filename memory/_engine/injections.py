"""The text that memory gave to sessions. Each line is stored once, however many sessions were given it.

`sessions.py` records who was given which lines. A line is deleted as soon as it may repeat what has been forgotten.
"""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._text.strings import fingerprint

KEPT_SECONDS = 90 * 24 * 3600  # A session may be resumed long after, with all that it was told.


class InjectedLine(NamedTuple):
    """A line of a briefing under its `heading`, or a hit from a `session`, with the `reason` why it was given."""

    text: str
    ids: Sequence[str] = ()
    heading: str = ""
    session: str | None = None
    reason: str = ""


class InjectedLines:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, scope: Scope, lines: Iterable[InjectedLine]) -> list[int]:
        """Returns the number of each line."""
        numbers, now = [], time.time()
        with self._db.transaction() as db:
            for line in lines:
                values = line.text, json.dumps(line.ids), line.heading, line.session, line.reason
                key = scope.id, fingerprint(*values)
                query = "UPDATE injected_lines SET given_at = ? WHERE scope = ? AND key = ? RETURNING seq"
                found = db.execute(query, (now, *key)).fetchall()
                query = "INSERT INTO injected_lines VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING seq"
                numbers.append((found or db.execute(query, (*key, now, *values)).fetchall())[0][0])
        return numbers

    def get(self, numbers: Sequence[int]) -> list[InjectedLine]:
        """Those that are left, in the same order."""
        found = self._select("seq IN (SELECT value FROM json_each(?))", json.dumps(numbers))
        return [found[number] for number in numbers if number in found]

    def all(self, scope: Scope, *, in_all_projects: bool = False) -> dict[int, InjectedLine]:
        return self._select(of_user(scope)) if in_all_projects else self._select("scope = ?", scope.id)

    def drop(self, numbers: Iterable[int]) -> None:
        query = "DELETE FROM injected_lines WHERE seq IN (SELECT value FROM json_each(?))"
        self._db.rows(query, json.dumps(list(numbers)))

    def citing(self, scope: Scope, ids: Iterable[str]) -> list[int]:
        """In all of the user's projects, since a global note may be among the ids, and for all of a project's users."""
        theirs = of_user(scope) if scope.user else f"({of_user(scope)} OR scope GLOB '*/{scope.key}')"
        cites = "EXISTS (SELECT 1 FROM json_each(ids) WHERE value IN (SELECT value FROM json_each(?)))"
        return list(self._select(f"{theirs} AND {cites}", json.dumps(list(ids))))

    def drop_unused(self, scope: Scope) -> None:
        """Delete the lines that no session of the project is on record as having been given."""
        used = "SELECT value FROM injections, json_each(lines) WHERE scope = ?1"
        self._db.rows(f"DELETE FROM injected_lines WHERE scope = ?1 AND seq NOT IN ({used})", scope.id)

    def redact_again(self, redacted: Callable[[str], str]) -> None:
        """The key is a hash of the old text, so it goes too."""
        with self._db.transaction() as db:
            for number, line in self._select("TRUE").items():
                old = [line.text, line.heading, line.reason]
                if (new := list(map(redacted, old))) != old:
                    query = "UPDATE injected_lines SET key = '', text = ?, heading = ?, reason = ? WHERE seq = ?"
                    db.execute(query, (*new, number))

    def _select(self, condition: str, *parameters: object) -> dict[int, InjectedLine]:
        query = f"SELECT seq, text, ids, heading, session, reason FROM injected_lines WHERE {condition}"
        return {
            number: InjectedLine(text, json.loads(ids), *rest)
            for number, text, ids, *rest in self._db.rows(query, *parameters)
        }
