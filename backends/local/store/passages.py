"""Passages: the pieces of each record that search finds, with their keyword index and their vectors.

All of this is derived from the records, and can be made again.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from afterword._backend.commits import is_distinctive, subject_of, without_trailers
from afterword._backend.tool_call import ToolCall
from afterword._records import Record
from afterword._system.cached import cached_property
from afterword._system.sqlite import Database
from afterword._text.sentences import split
from afterword._text.strings import shorten
from afterword._text.terms import terms, tokens, whole_terms_of
from afterword._types import Metadata
from afterword.backends.local.store.tables import CALL_COLUMNS, HAS_METADATA, Tables, call_in

# Where a passage's words come from. `text` is a message or a note. An `action` is the rest of a tool call.
Source = Literal["text", "commit", "action"]

# Commands that only look around are most of an agent's calls, and say nothing about the project.
_LOOKS_AROUND = re.compile(
    r"""(?: \[+ | awk | cat | cd | cut | date | diff | echo | false | fd | file | find | grep | head | jq | ls | nl
          | printf | pwd | rg | sed | sleep | sort | stat | tail | tee | test | tr | tree | true | uniq | wc | which
          | xargs
          | git [ ] (?: add | blame | branch | commit | diff | grep | log | ls-files | rev-parse | show | status )
        ) (?:[ ]|$)""",
    re.X,
)
_COMMIT_START = "Commit: "
_ACTION_CHARS = 400

PASSAGE_CHARS = 600
INDEX_PAGE = 2048  # in passages
NO_MODEL = ""  # the model of the index pages that have no vectors
_NARRATION_CHARS = 300
_ASKS = re.compile(r"(?:what|why|how|which|where|who) (?:is|are|was|were|do|does|did)\b[^.!\n]{0,200}$", re.I)
_TEXT = "coalesce(p.text, substr(r.text, start + 1, stop - start))"
_LACKS_VECTOR = "needs_vector AND NOT EXISTS (SELECT 1 FROM vectors WHERE passage = p.id AND model = :model)"
_BY_SCOPE = "passages p INDEXED BY passages_scope"
_PACKED_UP_TO = "(SELECT coalesce(max(last), 0) FROM index_pages WHERE scope = :own AND model = :model)"
# Whatever is packed under a model has been embedded by it, so it need not be looked at.
_WAITING = (
    f"SELECT {{0}} AND p.scope = :own AND p.id > max(:id, {_PACKED_UP_TO}) AND {_LACKS_VECTOR}"
    f" UNION ALL SELECT {{0}} AND p.scope = :global AND p.id > :id AND {_LACKS_VECTOR}"
)


class ToolText(NamedTuple):
    source: Source
    text: str


def searchable_texts(call: ToolCall, label: str) -> list[ToolText]:
    """What search can find of a tool call: its commits, its failure, its commands or the files that it changed.

    `label` is the text of the call's record, which ends with the error if the call failed.
    """
    if call.commits:
        return [ToolText("commit", f"{_COMMIT_START}{without_trailers(message)}") for message in call.commits]
    action = label if call.status == "failed" else _what_was_done(call)
    return [ToolText("action", shorten(action, _ACTION_CHARS))] if action else []


def _what_was_done(call: ToolCall) -> str:
    if call.pull_request:
        return f"Opened pull request {call.pull_request}"
    if call.kind == "edit" and call.paths:
        return f"Edited {', '.join(call.paths)}"
    commands = [command for command in call.commands if not _LOOKS_AROUND.match(command.text)]
    return "\n".join(f"Ran {each.text}{' (failed)' if each.status == 'failed' else ''}" for each in commands)


_ROWS_PER_STATEMENT = 256


@dataclass(frozen=True)
class Passage:
    """A piece of a record that search can find.

    `seq` is the sequence number of its record. Records that are stored later have higher numbers.

    If its `source` is "text", it is the part of the record's text that begins at `start`.
    """

    text: str
    record: Record = field(hash=False)  # `seq` stands for it
    seq: int
    source: Source = "text"
    start: int = 0

    @property
    def key(self) -> str:
        """The same for all parts and copies of a message, and for a commit in a session and in the repository."""
        subject = subject_of(self.text) if self.source == "commit" and not self.start else ""
        return subject if is_distinctive(subject.removeprefix(_COMMIT_START)) else self.record.text + subject

    @cached_property
    def words(self) -> list[str]:
        return tokens(self.text)

    @cached_property
    def terms(self) -> frozenset[str]:
        return whole_terms_of(self.words)


class PassageFacts(NamedTuple):
    """What the search index keeps of a passage. It is a tuple, so that a page of them is quick to turn into columns."""

    id: int
    record: int
    term_count: int
    is_question: bool
    start: int
    epoch: float
    needs_vector: bool
    source: Source
    is_note: bool
    action: str | None  # its text, if it is one
    speaker: str | None
    session: str | None  # None for a note, which has no place in a conversation


@dataclass(frozen=True)
class LatestChanges:
    """The highest id that each table has assigned. An index that has read up to these ids is up to date."""

    passages: int = 0
    vectors: int = 0
    removed: int = 0


class IndexPage(NamedTuple):
    """Passages up to the id `last`, as `search/pages.py` packs them."""

    last: int
    names: str
    facts: bytes
    signs: bytes


class NewPassages:
    """Passages that are yet to be saved. FTS5 writes a segment after each statement, so many are saved in one."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._rows: list[tuple[object, ...]] = []
        self._calls: list[tuple[object, ...]] = []

    def add(self, seq: int, scope: str, text: str, source: Source = "text") -> Self:
        """Split a text of the record with this `seq`."""
        start = 0
        for piece in split(text, PASSAGE_CHARS):
            if piece.strip():
                found = terms(piece)
                is_question = piece.rstrip().endswith(("?", "？")) or "? " in piece[-120:] or bool(_ASKS.match(piece))
                place = seq, scope, start, start + len(piece)
                own_text = None if source == "text" else piece
                self._rows.append(
                    (*place, " ".join(set(found)), len(found), is_question, source, own_text, source != "action")
                )
            start += len(piece)
        return self

    def add_call(self, seq: int, scope: str, session: str | None, call: ToolCall, label: str) -> None:
        self._calls.append((scope, session, seq, _NARRATION_CHARS))
        for source, text in searchable_texts(call, label):
            self.add(seq, scope, text, source)

    def save(self) -> None:
        """A short reply just before a tool call mostly announces it. Such replies are many, so they are not embedded.

        But a reply that was captured live ends its turn, though the turn's calls may be stored after it.
        """
        previous = "SELECT * FROM records WHERE scope = ? AND session = ? AND seq < ? ORDER BY seq DESC LIMIT 1"
        narration = f"SELECT seq FROM ({previous}) WHERE speaker = 'assistant' AND from_file AND length(text) < ?"
        with self._db.transaction() as db:
            for start in range(0, len(self._rows), _ROWS_PER_STATEMENT):
                rows = self._rows[start : start + _ROWS_PER_STATEMENT]
                db.execute(
                    "INSERT INTO passages (record, scope, start, stop, terms, size, asks, source, text, needs_vector)"
                    f" VALUES {', '.join(['(?, ?, ?, ?, ?, ?, ?, ?, ?, ?)'] * len(rows))}",
                    [value for row in rows for value in row],
                )
            db.executemany(f"UPDATE passages SET needs_vector = 0 WHERE record = ({narration})", self._calls)
        self._rows, self._calls = [], []


class Passages(Tables):
    def rebuild(self) -> None:
        """Rebuild the passages of every project, since all projects share one keyword index."""
        with self.db.transaction() as db:
            db.execute("INSERT INTO postings (postings) VALUES ('rebuild')")
            db.execute("DELETE FROM passages")
            for row in db.execute(
                f"SELECT r.*, {CALL_COLUMNS} FROM records r"
                " LEFT JOIN notes n ON n.record = seq LEFT JOIN tool_calls c ON c.record = seq"
                " WHERE author IS NOT 'extracted' AND (author IS NOT 'model' OR n.kind IS NOT 'request')"
                " AND hidden IS NOT 1 ORDER BY seq"
            ):
                new = NewPassages(self.db)
                if call := call_in(row):
                    new.add_call(row["seq"], row["scope"], row["session"], call, row["text"])
                else:
                    new.add(row["seq"], row["scope"], row["text"])
                new.save()

    def scrub(self, *, is_thorough: bool = False) -> None:
        """Remove deleted words from the files. FTS5 only marks a term as deleted until its segments are merged."""
        self.db.rows("INSERT INTO postings (postings) VALUES ('optimize')")
        self.db.scrub(is_thorough=is_thorough)

    def by_id(self, ids: Iterable[int]) -> dict[int, Passage]:
        """Return the passages with these ids, except those of a note that was merged into another."""
        query = (
            f"SELECT p.id AS passage_id, {_TEXT} AS passage, source, start, r.* FROM json_each(?) j"
            " CROSS JOIN passages p ON p.id = j.value CROSS JOIN records r ON r.seq = p.record"
            " WHERE NOT EXISTS (SELECT 1 FROM notes n WHERE n.record = r.seq AND merged_into IS NOT NULL)"
        )
        rows = self.db.rows(query, json.dumps(list(ids)))
        return {
            row["passage_id"]: Passage(
                row["passage"].strip(), self.record_from(row), row["seq"], row["source"], row["start"]
            )
            for row in rows
        }

    def whole_messages(self, messages: Sequence[Sequence[int]]) -> list[Passage | None]:
        """Each list of ids as one passage. A commit's text is only in its passages, and any other in its record."""
        firsts = self.by_id(ids[0] for ids in messages)
        query = "SELECT p.id, text FROM json_each(?) CROSS JOIN passages p ON p.id = value WHERE text IS NOT NULL"
        pieces = dict(self.db.rows(query, json.dumps([id for ids in messages for id in ids])))
        return [
            replace(first, text="".join(pieces.get(id, "") for id in ids) or first.record.text, start=0)
            if (first := firsts.get(ids[0]))
            else None
            for ids in messages
        ]

    def changed_paths(self, records: Iterable[int]) -> dict[int, list[str]]:
        """The files that each of these calls or commits changed, by its `seq`."""
        query = "SELECT record, paths FROM json_each(?) CROSS JOIN tool_calls ON record = value WHERE kind != 'read'"
        return {seq: json.loads(paths) for seq, paths in self.db.rows(query, json.dumps(list(records)))}

    def commit_messages(self, session: str) -> list[str]:
        query = (
            "SELECT value FROM records r INDEXED BY records_session CROSS JOIN tool_calls c ON c.record = r.seq,"
            " json_each(c.commits) WHERE scope = ? AND session = ?"
        )
        return [message for (message,) in self.db.rows(query, self.scope, session)]

    def whole_record(self, id: str) -> Passage | None:
        """Return a record's whole text as one passage, or None if it is gone or hidden."""
        is_hidden = "EXISTS (SELECT 1 FROM notes WHERE record = seq AND hidden)"
        query = f"SELECT * FROM records WHERE scope IN (?, ?) AND id = ? AND NOT {is_hidden}"
        rows = self.db.rows(query, *self.scopes, id)
        return Passage(rows[0]["text"], self.record_from(rows[0]), rows[0]["seq"]) if rows else None

    def ids_with_metadata(self, where: Metadata) -> list[int]:
        query = (
            "SELECT p.id FROM records r INDEXED BY records_metadata CROSS JOIN passages p ON p.record = r.seq"
            f" WHERE r.scope IN (:own, :global) AND r.metadata IS NOT NULL AND {HAS_METADATA}"
        )
        return [id for (id,) in self.named_rows(query, where=json.dumps(where))]

    # What has changed, for keeping an index in memory up to date

    def latest_changes(self) -> LatestChanges:
        query = "SELECT name, seq FROM sqlite_sequence WHERE name IN ('passages', 'vectors', 'removed')"
        return LatestChanges(**dict(self.db.rows(query)))

    def added_after(self, id: int, scope: str) -> list[PassageFacts]:
        """One page of a scope's passages whose ids are greater than `id`."""
        query = (
            "SELECT p.id, record, size, asks, start, epoch, needs_vector, source, kind = 'note',"
            " iif(source = 'action', p.text, NULL), iif(source = 'commit' AND session IS NULL, NULL, speaker),"
            " iif(kind IN ('turn', 'tool'), session, NULL)"
            f" FROM {_BY_SCOPE} CROSS JOIN records r ON r.seq = p.record WHERE p.scope = ? AND p.id > ?"
            " ORDER BY p.id LIMIT ?"
        )
        return list(map(PassageFacts._make, self.db.rows(query, scope, id, INDEX_PAGE)))

    def pages(self, model: str) -> list[IndexPage]:
        query = "SELECT last, names, facts, signs FROM index_pages WHERE scope = ? AND model = ? ORDER BY last"
        return list(map(IndexPage._make, self.db.rows(query, self.scope, model)))

    def packed_up_to(self, model: str) -> int:
        return int(self.named_rows(f"SELECT {_PACKED_UP_TO}", model=model)[0][0])

    def can_fill_a_page(self, model: str) -> bool:
        query = f"SELECT 1 FROM {_BY_SCOPE} WHERE scope = :own AND id > {_PACKED_UP_TO} LIMIT 1 OFFSET :others"
        return bool(self.named_rows(query, model=model, others=INDEX_PAGE - 1))

    def add_page(self, model: str, page: IndexPage) -> None:
        self.db.rows("INSERT INTO index_pages VALUES (?, ?, ?, ?, ?, ?)", self.scope, model, *page)

    def removed_after(self, seq: int) -> list[int]:
        return [id for (id,) in self.db.rows("SELECT passage FROM removed WHERE seq > ?", seq)]

    def ids_with_term(self, term: str, *, after: int, up_to: int) -> str:
        """List any project's passages that have a term, as ids joined by commas, which numpy parses quickly."""
        query = "SELECT group_concat(rowid) FROM postings WHERE postings MATCH ? AND rowid > ? AND rowid <= ?"
        return self.db.value(query, f'"{term}"', after, up_to) or ""

    def own_ids_with_term(self, term: str, *, after: int, up_to: int) -> str:
        """List this project's passages that have a term. It reads them all, so it is quick only if they are few."""
        query = (
            f"SELECT group_concat(id) FROM {_BY_SCOPE}"
            " WHERE scope IN (?, ?) AND id > ? AND id <= ? AND instr(' ' || terms || ' ', ?)"
        )
        return self.db.value(query, *self.scopes, after, up_to, f" {term} ") or ""

    # Vectors. Each is stored under the name of its model, so that two models are never mixed.

    def vectors(self, passages: Sequence[int], model: str) -> dict[int, bytes]:
        """The vectors of those passages that have one."""
        query = "SELECT passage, vector FROM json_each(?) CROSS JOIN vectors ON passage = value AND model = ?"
        return dict(self.db.rows(query, json.dumps(passages), model))

    def count_without_vector(self, model: str, *, after: int, most: int = -1) -> int:
        """Count the passages that wait to be embedded, up to `most` if that is given."""
        waiting = _WAITING.format(f"1 FROM {_BY_SCOPE} WHERE TRUE")
        query = f"SELECT count(*) FROM ({waiting} LIMIT :most)"
        return int(self.named_rows(query, model=model, id=after, most=most)[0][0])

    def texts_without_vector(self, model: str, *, after: int, limit: int) -> dict[int, str]:
        """Return the first texts that wait to be embedded, by passage id."""
        waiting = _WAITING.format(f"p.id, {_TEXT} FROM {_BY_SCOPE} CROSS JOIN records r WHERE r.seq = p.record")
        rows = self.named_rows(f"{waiting} ORDER BY 1 LIMIT :limit", id=after, model=model, limit=limit)
        return {row[0]: row[1] for row in rows}

    def add_vector(self, passage: int, model: str, vector: bytes, token_signs: bytes) -> None:
        """Store a passage's vectors, unless it was forgotten while it was being embedded."""
        with self.db.transaction() as db:
            query = "INSERT OR IGNORE INTO vectors (passage, model, vector) SELECT id, ?, ? FROM passages WHERE id = ?"
            added = db.execute(query, (model, vector, passage))
            if added.rowcount:
                db.execute("INSERT INTO token_vectors VALUES (?, ?)", (added.lastrowid, token_signs))

    def token_signs(self, passages: Sequence[int], model: str) -> list[bytes]:
        """Return the packed token vectors of each passage, which are empty if it is not embedded yet."""
        query = (
            "SELECT passage, signs FROM json_each(?) CROSS JOIN vectors v ON passage = value AND model = ?"
            " CROSS JOIN token_vectors t ON t.vector = v.seq"
        )
        found = dict(self.db.rows(query, json.dumps(passages), model))
        return [found.get(passage, b"") for passage in passages]

    def note_vectors(self, model: str) -> dict[str, bytes]:
        """Return the vector of each note's first passage, by note id."""
        query = (
            "SELECT r.id, v.vector FROM records r INDEXED BY records_kind CROSS JOIN passages p ON p.record = r.seq"
            " CROSS JOIN vectors v ON v.passage = p.id"
            " WHERE r.scope IN (?, ?) AND r.kind = 'note' AND p.start = 0 AND v.model = ?"
        )
        return dict(self.db.rows(query, *self.scopes, model))
