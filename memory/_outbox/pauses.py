"""When memory was off. A host's transcript goes on recording then, and that part must not be stored later."""

import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from afterword._scope import Scope
from afterword._system.sqlite import Database

_OF_THIS_CONFIG = "scope IS NULL AND coalesce(config, ?1) = ?1"  # Format 1 did not record the file.


class OffTimes(NamedTuple):
    """Spans of time, in seconds since the epoch."""

    spans: list[tuple[float, float]]

    def cover(self, at: datetime | None) -> bool:
        return any(at and since <= at.timestamp() < until for since, until in self.spans)


class Pauses:
    def __init__(self, database: Database, config: Path) -> None:
        self._db, self._config = database, str(config)

    def begin(self, since: float) -> None:
        """The config file has turned memory off. This does nothing if that is known already."""
        if not self._is_open():
            self._db.rows("INSERT INTO pauses (config, since) VALUES (?, ?)", self._config, since)

    def end(self, until: float) -> None:
        if self._is_open():
            query = f"UPDATE pauses SET until = max(since, ?2) WHERE until IS NULL AND {_OF_THIS_CONFIG}"
            self._db.rows(query, self._config, until)

    def last_end(self) -> float:
        return float(self._db.value(f"SELECT max(until) FROM pauses WHERE {_OF_THIS_CONFIG}", self._config) or 0)

    def extend(self, scope: Scope, since: float, session: str | None = None, *, until: float = 0) -> None:
        """One process, or one session, has been off from `since` to `until`, which by default is now.

        Such a pause is never left open, because its process may be killed and nothing else would end it.
        """
        with self._db.transaction() as db:
            pause = scope.id, session, since
            db.execute("DELETE FROM pauses WHERE scope = ? AND session IS ? AND since = ?", pause)
            query = "INSERT INTO pauses (scope, session, since, until) VALUES (?, ?, ?, ?)"
            db.execute(query, (*pause, until or time.time()))

    def of_session(self, scope: Scope, session: str) -> OffTimes:
        rows = self._db.rows(
            f"SELECT since, coalesce(until, ?4) FROM pauses WHERE ({_OF_THIS_CONFIG})"
            " OR (scope = ?2 AND coalesce(session, ?3) = ?3)"
            " UNION ALL SELECT off_since, ?4 FROM sessions WHERE scope = ?2 AND id = ?3 AND off_since > 0",
            self._config,
            scope.id,
            session,
            time.time(),
        )
        return OffTimes([(since, until) for since, until in rows])

    def _is_open(self) -> bool:
        return bool(self._db.value(f"SELECT 1 FROM pauses WHERE until IS NULL AND {_OF_THIS_CONFIG}", self._config))
