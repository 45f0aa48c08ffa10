"""Records the lines of each edition of MEMORY.md, so that a person's edits can be told apart from our own."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from afterword._scope import Scope
from afterword.backends.local.store.tables import Tables


@dataclass(frozen=True)
class Edition:
    """`content` is a hash of the file, and `made_from` is a hash of what it was written from.

    `warning` says what was wrong with the person's last edit, if anything was.
    """

    number: int = 0
    content: str = ""
    made_from: str = ""
    warning: str = ""


class Editions(Tables):
    def latest(self) -> Edition:
        rows = self.db.rows("SELECT number, content, made_from, warning FROM editions WHERE scope = ?", self.scope)
        return Edition(*rows[0]) if rows else Edition()

    def lines_of(self, number: int) -> dict[str, str]:
        """Map the hash of each line in that edition to the id of its note."""
        query = "SELECT line, id FROM published WHERE scope = ? AND ? BETWEEN first AND last"
        return dict(self.db.rows(query, self.scope, number))

    def note_of_line(self, line: str) -> str | None:
        """The id of the note that a line with this hash stood for, in any edition."""
        id: str | None = self.db.value("SELECT id FROM published WHERE scope = ? AND line = ?", self.scope, line)
        return id

    def add_typed_line(self, number: int, line: str, id: str) -> None:
        """The person's editor now has this line in that edition, so a later save without it is a deletion."""
        self.db.rows("REPLACE INTO published VALUES (?1, ?2, ?3, ?4, ?4)", self.scope, line, id, number)

    def set_warning(self, warning: str) -> None:
        self.db.rows(
            "INSERT INTO editions VALUES (?1, ?2, 0, '', '', ?3)"
            " ON CONFLICT DO UPDATE SET warning = ?3, made_from = ''",
            self.scope,
            json.dumps(asdict(self.project)),
            warning,
        )

    def add(self, edition: Edition, lines: Mapping[str, str]) -> None:
        with self.db.transaction() as db:
            db.executemany(
                "INSERT INTO published VALUES (?1, ?2, ?3, ?4, ?4) ON CONFLICT DO UPDATE"
                " SET id = ?3, first = iif(last = ?4 - 1, first, ?4), last = ?4",
                [(self.scope, line, id, edition.number) for line, id in lines.items()],
            )
            db.execute(
                "REPLACE INTO editions VALUES (:scope, :project, :number, :content, :made_from, :warning)",
                asdict(edition) | {"scope": self.scope, "project": json.dumps(asdict(self.project))},
            )

    def invalidate(self) -> None:
        self.db.rows("UPDATE editions SET made_from = '' WHERE scope = ?", self.scope)

    def other_projects(self) -> list[Scope]:
        """This user's other projects that have a MEMORY.md."""
        rows = self.db.rows("SELECT project FROM editions WHERE scope != ?", self.scope)
        projects = (Scope(**json.loads(description)) for (description,) in rows)
        return [project for project in projects if project.user == self.project.user]
