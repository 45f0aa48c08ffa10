"""What outbox.db has of one project as a whole: deleting it, and handing it over to another project."""

from afterword._backend.handle import Destination
from afterword._scope import Scope
from afterword._system.sqlite import Database

# These keep what was forgotten, or said while memory was off, from being read out of a transcript later.
_GUARDS = ("forgotten", "originals", "sessions", "replaced", "imported", "pauses")
_ABOUT_SESSIONS = ("session_files", "injections")


class ProjectRows:
    def __init__(self, database: Database) -> None:
        self._db = database

    def last_write(self, scope: Scope) -> float:
        return float(self._db.value("SELECT max(last_success) FROM destinations WHERE scope = ?", scope.id) or 0)

    def destinations_of_all_users(self, key: str) -> list[Destination]:
        query = "SELECT description FROM destinations WHERE scope = ?1 OR substr(scope, instr(scope, '/') + 1) = ?1"
        return [Destination.from_json(description) for (description,) in self._db.rows(query, key)]

    def delete(self, scope: Scope, cleared: Destination) -> None:
        """The project was forgotten up to now. That time and the forgotten ids stay, to keep its transcripts out."""
        with self._db.transaction() as db:
            for table in set(self._db.tables_with_column("scope")) - {"destinations", "forgets", "forgotten"}:
                db.execute(f"DELETE FROM {table} WHERE scope = ?", (scope.id,))
            db.execute(
                "DELETE FROM destinations WHERE scope = ? AND (key = ? OR last_success IS NULL)"
                " AND NOT EXISTS (SELECT 1 FROM outbox WHERE destination = key)"
                " AND NOT EXISTS (SELECT 1 FROM pending_forgets WHERE destination = key)",
                (scope.id, cleared.key),
            )

    def hand_over_guards(self, source: Scope, target: Scope) -> None:
        """The source's transcripts will be filed under the target from now on."""
        with self._db.transaction() as db:
            for table in _GUARDS + _ABOUT_SESSIONS:
                db.execute(f"UPDATE OR IGNORE {table} SET scope = ? WHERE scope = ?", (target.id, source.id))
            db.execute("UPDATE forgets SET scope = ? WHERE scope = ? AND NOT project", (target.id, source.id))
            # A saved system prompt lacks the target's briefing.
            db.execute("UPDATE sessions SET prompt = NULL WHERE scope = ?", (target.id,))
            # If the source was cleared, that must not reach back into the time when the target was in use.
            if cleared_at := self._db.value("SELECT max(at) FROM forgets WHERE scope = ? AND project", source.id):
                pause = target.id, self.last_write(target), cleared_at
                db.execute("INSERT INTO pauses (scope, since, until) VALUES (?, ?, ?)", pause)
