"""What memory would say if an agent met a certain error or opened a certain file.

It is worked out beforehand, so that the look-up after each tool call needs no backend and no model. Remedies are
renewed with the summaries. What bears on a file depends on the task, and is found when a prompt is searched for.
"""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from afterword._engine.destinations import Destination
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._types import Hit

ANY_SESSION = ""
_TASK_SECONDS = 24 * 3600

Cued = Mapping[str, Sequence[Hit]]  # by a path, or by the cue of an error


class Cues:
    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, destination: Destination, session: str) -> Cued:
        query = "SELECT cue, id, text, speaker, at FROM cues WHERE destination = ? AND session = ? ORDER BY rowid"
        cued: dict[str, list[Hit]] = {}
        for cue, id, text, speaker, at in self._db.rows(query, destination.key, session):
            said_at = datetime.fromtimestamp(at, UTC) if at else None
            cued.setdefault(cue, []).append(Hit(id=id, text=text, speaker=speaker, at=said_at))
        return cued

    def save(self, destination: Destination, session: str, cued: Cued) -> None:
        """They take the place of the session's earlier ones, which were for another task."""
        place, now = (destination.key, destination.scope.id, session), time.time()
        rows = [
            (*place, cue, hit.id, hit.text, hit.speaker, hit.at.timestamp() if hit.at else None, now)
            for cue, hits in cued.items()
            for hit in hits
        ]
        with self._db.transaction() as db:
            query = "DELETE FROM cues WHERE destination = ? AND (session = ? OR session != '' AND saved_at < ?)"
            db.execute(query, (destination.key, session, now - _TASK_SECONDS))
            db.executemany("REPLACE INTO cues VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def end_task(self, scope: Scope, session: str) -> None:
        self._db.rows("DELETE FROM cues WHERE scope = ? AND session = ?", scope.id, session)

    def drop_ids(self, ids: Sequence[str]) -> None:
        with self._db.transaction() as db:
            db.executemany("DELETE FROM cues WHERE id = ?", [(id,) for id in ids])

    def drop(self, scope: Scope | None = None) -> None:
        """Those of all the user's projects, since a global note may be among them. With no scope, everyone's."""
        self._db.rows(f"DELETE FROM cues WHERE {of_user(scope) if scope else 'TRUE'}")
