"""Records the lines of each edition of MEMORY.md, so that a person's edits can be told apart from our own."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

from afterword._scope import Scope, of_user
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


@dataclass(frozen=True)
class PublishedLine:
    """`is_removed` means that a person took the line out of this project's file, and has not put it back."""

    note: str
    is_removed: bool


class Editions(Tables):
    def latest(self) -> Edition:
        rows = self.db.rows("SELECT number, content, made_from, warning FROM editions WHERE scope = ?", self.scope)
        return Edition(*rows[0]) if rows else Edition()

    def lines_of(self, number: int) -> dict[str, PublishedLine]:
        """The lines that were written in that edition or typed into it, by their hashes."""
        query = "SELECT line, id, removed FROM published WHERE scope = ? AND ? BETWEEN first AND last ORDER BY typed"
        return {line: PublishedLine(id, bool(removed)) for line, id, removed in self.db.rows(query, self.scope, number)}

    def note_of_line(self, line: str) -> str | None:
        """The id of the note that a line with this hash last stood for, in any edition."""
        query = "SELECT id FROM published WHERE scope = ? AND line = ? ORDER BY last DESC, typed DESC"
        id: str | None = self.db.value(query, self.scope, line)
        return id

    def add_typed_line(self, number: int, line: str, id: str) -> None:
        """The person's editor now has this line in that edition, so a later save without it is a deletion."""
        self.db.rows("REPLACE INTO published VALUES (?1, ?2, ?3, ?4, ?4, 1, 0)", self.scope, line, id, number)

    def set_removed(self, notes: Iterable[str], is_removed: bool) -> None:
        """This marks the notes' lines in every edition, since an editor's undo can go back to any of them."""
        self.db.rows(
            "UPDATE published SET removed = ?3 WHERE scope = ?1 AND line IN"
            " (SELECT line FROM published WHERE scope = ?1 AND id IN (SELECT value FROM json_each(?2)))",
            self.scope,
            json.dumps(list(notes)),
            is_removed,
        )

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
            rows = [(self.scope, line, id, edition.number) for line, id in lines.items()]
            db.executemany(
                "UPDATE published SET id = ?3, last = ?4"
                " WHERE scope = ?1 AND line = ?2 AND last = ?4 - 1 AND NOT (typed OR removed)",
                rows,
            )
            db.executemany(
                "REPLACE INTO published SELECT ?1, ?2, ?3, ?4, ?4, 0, 0 WHERE NOT EXISTS"
                " (SELECT 1 FROM published WHERE scope = ?1 AND line = ?2 AND last = ?4 AND NOT typed)",
                rows,
            )
            db.execute(
                "REPLACE INTO editions VALUES (:scope, :project, :number, :content, :made_from, :warning)",
                asdict(edition) | {"scope": self.scope, "project": json.dumps(asdict(self.project))},
            )

    def invalidate(self) -> None:
        self.db.rows("UPDATE editions SET made_from = '' WHERE scope = ?", self.scope)

    def other_projects(self) -> list[Scope]:
        """This user's other projects that have a MEMORY.md."""
        rows = self.db.rows(f"SELECT project FROM editions WHERE {of_user(self.project)} AND scope != ?", self.scope)
        return [Scope(**json.loads(description)) for (description,) in rows]
