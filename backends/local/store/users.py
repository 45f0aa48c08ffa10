"""All that the database holds of one user, across their projects."""

from afterword._scope import Scope, of_user
from afterword.backends.local.store.tables import Tables


class UserData(Tables):
    def projects(self) -> list[Scope]:
        """Those that may have files. Only their keys and their user are known here."""
        theirs = of_user(self.project)
        query = f"SELECT scope FROM sessions WHERE {theirs} UNION SELECT scope FROM editions WHERE {theirs}"
        keys = {scope.partition("/")[2] for (scope,) in self.db.rows(query)} | {self.project.key}
        return [Scope(key, key, user=self.project.user) for key in sorted(keys)]

    def forget_version(self) -> tuple[int, int | None]:
        """A value that changes when anything of the user's is forgotten, or they are erased.

        It covers all their projects, since a global note may be forgotten from any of them.
        """
        forgotten = self.db.value(f"SELECT count(*) FROM forgotten WHERE {of_user(self.project)}")
        return forgotten, self.db.value("SELECT min(seq) FROM records WHERE scope = ? AND kind = 'turn'", self.scope)

    def delete(self) -> None:
        """Every table that has a `scope` is covered, so that one which is added later cannot be missed."""
        with self.db.transaction() as db:
            for table in self.db.tables_with_column("scope"):
                db.execute(f"DELETE FROM {table} WHERE {of_user(self.project)} OR scope = ?", (self.global_scope,))
            db.execute("DELETE FROM files WHERE user = ?", (self.project.user_key,))
