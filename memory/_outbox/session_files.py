"""Where each session ran on this machine, and where its transcript is.

The core keeps this, because it is true only here, whichever backend has the session's messages.
"""

from collections.abc import Callable
from dataclasses import dataclass

from afterword._records import Selector
from afterword._scope import Scope
from afterword._system.sqlite import Database


@dataclass(frozen=True)
class SessionFile:
    """`branch` is set only for a backend that keeps none."""

    transcript: str
    folder: str | None
    host: str | None
    branch: str | None


class SessionFiles:
    def __init__(self, database: Database) -> None:
        self._db = database

    def save(self, scope: Scope, session: str, file: SessionFile) -> None:
        self._db.rows(
            "INSERT INTO session_files (scope, session, transcript, folder, host, branch)"
            " VALUES (:scope, :session, :transcript, :folder, :host, :branch) ON CONFLICT DO UPDATE SET"
            " transcript = :transcript, folder = coalesce(:folder, folder), host = :host,"
            " branch = iif(hide_branch, NULL, coalesce(:branch, branch))",
            scope=scope.id,
            session=session,
            **vars(file),
        )

    def of_project(self, scope: Scope) -> dict[str, SessionFile]:
        query = "SELECT session, transcript, folder, host, branch FROM session_files WHERE scope = ?"
        return {session: SessionFile(*fields) for session, *fields in self._db.rows(query, scope.id)}

    def forget(self, scope: Scope, selector: Selector) -> None:
        if not selector.id:
            query = "DELETE FROM session_files WHERE scope = ? AND session = coalesce(?, session)"
            self._db.rows(query, scope.id, selector.session)
            return
        # A branch is named after the work, so it may repeat what is forgotten. If only a server knows which session
        # the id is from, every branch goes.
        self._db.rows(
            "UPDATE session_files SET branch = NULL, hide_branch = 1 WHERE scope = ?1"
            " AND session = coalesce((SELECT session FROM originals WHERE scope = ?1 AND id = ?2), session)",
            scope.id,
            selector.id,
        )

    def redact_again(self, redacted: Callable[[str], str]) -> None:
        with self._db.transaction() as db:
            for column in ("transcript", "folder", "branch"):
                for (old,) in self._db.rows(f"SELECT DISTINCT {column} FROM session_files WHERE {column} != ''"):
                    if (new := redacted(old)) != old:
                        db.execute(f"UPDATE session_files SET {column} = ? WHERE {column} = ?", (new, old))
