"""Whole projects: how much each of a user's holds, and deleting one."""

import json
from datetime import UTC, datetime

from afterword._scope import of_user
from afterword._types import Project
from afterword.backends.local.store.tables import Tables


class Projects(Tables):
    def sizes(self) -> list[Project]:
        """Global notes are no project's. Nor does a note count once its line was deleted from MEMORY.md."""
        theirs = of_user(self.project)
        rows = self.db.rows(
            "SELECT scope, count(*) FILTER (WHERE r.kind = 'turn'), count(*) FILTER (WHERE NOT hidden), max(epoch)"
            f" FROM records r LEFT JOIN notes ON record = seq WHERE {theirs} AND scope != ? GROUP BY scope",
            self.global_scope,
        )
        described = self.db.rows(f"SELECT scope, project FROM editions WHERE {theirs}")
        names = {scope: json.loads(description)["name"] for scope, description in described}
        projects = []
        for scope, messages, notes, latest in rows:
            key = scope.rpartition("/")[2]
            if not key.endswith("*"):  # another user's global notes
                name, last_used = names.get(scope, key.rpartition("-")[0]), datetime.fromtimestamp(latest, UTC)
                projects.append(Project(key=key, name=name, messages=messages, notes=notes, last_used=last_used))
        return projects

    def delete(self) -> None:
        """Every table that has a `scope` is covered, so that one which is added later cannot be missed."""
        with self.db.transaction() as db:
            for table in self.db.tables_with_column("scope"):
                db.execute(f"DELETE FROM {table} WHERE scope = ?", (self.scope,))
            query = "DELETE FROM files WHERE user = ? AND json_extract(project, '$.key') = ?"
            db.execute(query, (self.project.user_key, self.project.key))
