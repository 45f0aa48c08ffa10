"""The briefing that a model wrote, kept as lines with their sources, so that reading it calls no model."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from afterword.backends.local.store.tables import Tables


@dataclass(frozen=True)
class Line:
    """`sources` are the ids of the notes and tool calls that the line was written from."""

    kind: str
    text: str
    sources: tuple[str, ...]


@dataclass(frozen=True)
class BriefingState:
    made_from: str | None = None
    is_due: bool = False
    failures: int = 0
    retry_at: float = 0
    reason: str | None = None


class StoredBriefing(Tables):
    def lines(self) -> list[Line]:
        rows = self.db.rows("SELECT kind, text, sources FROM briefing_lines WHERE scope = ? ORDER BY rowid", self.scope)
        return [Line(kind, text, tuple(json.loads(sources))) for kind, text, sources in rows]

    def replace(self, lines: Sequence[Line], made_from: str) -> None:
        with self.db.transaction() as db:
            db.execute("DELETE FROM briefing_lines WHERE scope = ?", (self.scope,))
            db.executemany(
                "INSERT INTO briefing_lines VALUES (?, ?, ?, ?)",
                [(self.scope, line.kind, line.text, json.dumps(line.sources)) for line in lines],
            )
            self.update(made_from=made_from)

    def add_unless_cited(self, line: Line) -> None:
        """Add a line to the briefing, if a model has written one and it has nothing from the same sources."""
        made_from, lines = self.state().made_from, self.lines()
        if made_from is not None and not any(id in each.sources for each in lines for id in line.sources):
            self.replace([*lines, line], made_from)

    def drop_lines_from(self, ids: Iterable[str]) -> None:
        """Delete the lines that cite any of these ids.

        All cached replies are deleted too, since they may hold the same text.
        """
        with self.db.transaction() as db:
            db.execute(
                "DELETE FROM briefing_lines WHERE scope = ? AND EXISTS"
                " (SELECT 1 FROM json_each(sources) WHERE value IN (SELECT value FROM json_each(?)))",
                (self.scope, json.dumps(list(ids))),
            )
            self.keep_only_replies([])

    def state(self) -> BriefingState:
        query = "SELECT made_from, is_due, failures, retry_at, reason FROM briefings WHERE scope = ?"
        return next((BriefingState(*row) for row in self.db.rows(query, self.scope)), BriefingState())

    def update(self, **columns: object) -> None:
        with self.db.transaction() as db:
            # A model may still be at work when its user is erased, and must not put their id back.
            db.execute(
                "INSERT OR IGNORE INTO briefings (scope) SELECT ?1 FROM records WHERE scope IN (?1, ?2) LIMIT 1",
                self.scopes,
            )
            assignments = ", ".join(f"{name} = ?" for name in columns)
            db.execute(f"UPDATE briefings SET {assignments} WHERE scope = ?", (*columns.values(), self.scope))

    def cached_reply(self, request: str) -> list[Line] | None:
        reply = self.db.value("SELECT reply FROM replies WHERE scope = ? AND request = ?", self.scope, request)
        return [Line(kind, text, tuple(sources)) for kind, text, sources in json.loads(reply)] if reply else None

    def cache_reply(self, request: str, lines: Sequence[Line]) -> None:
        reply = json.dumps([(line.kind, line.text, line.sources) for line in lines])
        self.db.rows("REPLACE INTO replies VALUES (?, ?, ?)", self.scope, request, reply)

    def keep_only_replies(self, requests: Iterable[str]) -> None:
        query = "DELETE FROM replies WHERE scope = ? AND request NOT IN (SELECT value FROM json_each(?))"
        self.db.rows(query, self.scope, json.dumps(list(requests)))
