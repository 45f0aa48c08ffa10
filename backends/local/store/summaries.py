"""The summariser's own tables: the briefing's lines, the editions of MEMORY.md, and the use of each model."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from afterword._system.sqlite import Database
from afterword.backends.local.store.tables import Tables


@dataclass(frozen=True)
class Line:
    """A line of the briefing. `sources` are the ids of the notes and tool calls that it was written from.

    `known_from` names an instruction file of the repository that says the same.
    """

    kind: str
    text: str
    sources: tuple[str, ...]
    known_from: str = ""


@dataclass(frozen=True)
class BriefingState:
    made_from: str | None = None
    is_due: bool = False
    failures: int = 0
    retry_at: float = 0
    reason: str | None = None


class StoredBriefing(Tables):
    """The briefing that a model wrote, kept as lines with their sources, so that reading it calls no model."""

    def lines(self) -> list[Line]:
        query = "SELECT kind, text, sources, known_from FROM briefing_lines WHERE scope = ? ORDER BY rowid"
        return [
            Line(kind, text, tuple(json.loads(ids)), known)
            for kind, text, ids, known in self.db.rows(query, self.scope)
        ]

    def replace(self, lines: Sequence[Line], made_from: str) -> None:
        with self.db.transaction() as db:
            db.execute("DELETE FROM briefing_lines WHERE scope = ?", (self.scope,))
            db.executemany(
                "INSERT INTO briefing_lines VALUES (?, ?, ?, ?, ?)",
                [(self.scope, line.kind, line.text, json.dumps(line.sources), line.known_from) for line in lines],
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
        return [Line(kind, text, tuple(ids), *rest) for kind, text, ids, *rest in json.loads(reply)] if reply else None

    def cache_reply(self, request: str, lines: Sequence[Line]) -> None:
        reply = json.dumps([(line.kind, line.text, line.sources, line.known_from) for line in lines])
        self.db.rows("REPLACE INTO replies VALUES (?, ?, ?)", self.scope, request, reply)

    def keep_only_replies(self, requests: Iterable[str]) -> None:
        query = "DELETE FROM replies WHERE scope = ? AND request NOT IN (SELECT value FROM json_each(?))"
        self.db.rows(query, self.scope, json.dumps(list(requests)))


@dataclass(frozen=True)
class Edition:
    """One writing of the file. `content` is its hash, and `made_from` a hash of what it was written from."""

    number: int = 0
    content: str = ""
    made_from: str = ""
    warning: str = ""  # what was wrong with the person's last save


@dataclass(frozen=True)
class KnownLine:
    """A line that stands for `note`, and is in the editions `first` to `last`. `last` is 0 once it is taken out."""

    note: str
    first: int
    last: int


class Editions(Tables):
    """What was written to MEMORY.md, and in which editions, so that a person's edits can be told from our own."""

    def latest(self) -> Edition:
        rows = self.db.rows("SELECT number, content, made_from, warning FROM editions WHERE scope = ?", self.scope)
        return Edition(*rows[0]) if rows else Edition()

    def save(self, edition: Edition) -> None:
        query = "REPLACE INTO editions VALUES (:own, :project, :number, :content, :made_from, :warning)"
        self.named_rows(query, project=json.dumps(asdict(self.project)), **asdict(edition))

    def lines(self) -> dict[str, KnownLine]:
        """Return every line that was ever written or typed, by its hash."""
        rows = self.db.rows("SELECT line, id, first, last FROM memory_lines WHERE scope = ?", self.scope)
        return {line: KnownLine(*rest) for line, *rest in rows}

    def add_lines(self, notes: Mapping[str, str], *, first: int, last: int) -> None:
        """Record that these lines, each with its note's id, are in the editions `first` to `last`."""
        self.named_rows(
            "INSERT INTO memory_lines SELECT :own, key, value, :first, :last FROM json_each(:notes) WHERE TRUE"
            " ON CONFLICT DO UPDATE SET id = excluded.id, last = :last,"
            " first = iif(last >= :first - 1, min(first, :first), :first)",
            notes=json.dumps(notes),
            first=first,
            last=last,
        )

    def take_out(self, notes: Iterable[str]) -> None:
        query = "UPDATE memory_lines SET last = 0 WHERE scope = ? AND id IN (SELECT value FROM json_each(?))"
        self.db.rows(query, self.scope, json.dumps(list(notes)))


@dataclass(frozen=True)
class Pause:
    """A time in which a model is not called. With `needs_fix`, the user must act, for example by logging in."""

    until: float
    reason: str
    needs_fix: bool


@dataclass(frozen=True)
class ModelUsage:
    """How often each language model was called today, and whether it is paused. All projects and users share this."""

    db: Database

    def calls_today(self, model: str) -> int:
        return int(self.db.value("SELECT calls FROM model_usage WHERE model = ? AND day = ?", model, _today()) or 0)

    def count_call(self, model: str, daily_limit: int) -> bool:
        """Count one call. If today's limit is already reached, count nothing and return False."""
        with self.db.transaction() as db:
            calls = self.calls_today(model)
            if calls >= daily_limit:
                return False
            db.execute(
                "INSERT INTO model_usage (model, day, calls) VALUES (?1, ?2, ?3)"
                " ON CONFLICT DO UPDATE SET day = ?2, calls = ?3",
                (model, _today(), calls + 1),
            )
        return True

    def current_pause(self, model: str) -> Pause | None:
        query = "SELECT paused_until, reason, needs_fix FROM model_usage WHERE model = ? AND paused_until > ?"
        return next((Pause(*row) for row in self.db.rows(query, model, time.time())), None)

    def pause(self, model: str, pause: Pause) -> None:
        self.db.rows(
            "INSERT INTO model_usage (model, paused_until, reason, needs_fix) VALUES (?1, ?2, ?3, ?4)"
            " ON CONFLICT DO UPDATE SET paused_until = ?2, reason = ?3, needs_fix = ?4",
            model,
            pause.until,
            pause.reason,
            pause.needs_fix,
        )

    def resume(self, model: str) -> None:
        self.db.rows("UPDATE model_usage SET paused_until = 0, reason = NULL WHERE model = ?", model)


def _today() -> str:
    return time.strftime("%Y-%m-%d")
