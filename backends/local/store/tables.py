"""What every part of the store shares: the database, and the project whose rows it may touch."""

from afterword._scope import Scope
from afterword._system.sqlite import Database


class Tables:
    def __init__(self, db: Database, project: Scope) -> None:
        self.db, self.project = db, project

    @property
    def scope(self) -> str:
        return self.project.id

    @property
    def scopes(self) -> tuple[str, str]:
        """The project's own scope, and the one for the user's global notes."""
        return self.scope, f"{self.project.user_key}*"
