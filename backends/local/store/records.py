"""Records: the text of every message, tool call and note."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from afterword._backend.commits import message_key
from afterword._backend.tool_call import ToolCall
from afterword._records import NOT_PROMPTS, Listing, Record, Selector, is_prompt
from afterword._text.sanitize import with_metadata
from afterword._types import Metadata, local_time
from afterword.backends.local.store.passages import NewPassages
from afterword.backends.local.store.tables import CALL_COLUMNS, HAS_METADATA, Tables, call_in, metadata_in

CUT = "…"
_PAGE = 1000
# A range uses the index, and unlike LIKE it gives no meaning to "%" and "_".
_STARTS_WITH = "{0} >= :start AND {0} < :start || char(1114111)"
_MOST_IDS = 100
_MESSAGES = (
    f"SELECT r.*, {CALL_COLUMNS}"
    " FROM records r INDEXED BY {index} LEFT JOIN tool_calls c ON c.record = r.seq WHERE r.kind IN ('turn', 'tool')"
)
# An entry's kind, as `record_to_entry` gives it.
_ENTRY_KIND = (
    "CASE WHEN r.scope = :global THEN 'global' WHEN author IN ('model', 'extracted') THEN coalesce(n.kind, 'note')"
    " ELSE r.kind END"
)


@dataclass(frozen=True, kw_only=True)
class Message:
    """Something said in a session, or a tool call. `from_file` is false if it was captured live."""

    seq: int
    id: str
    session: str
    speaker: str | None
    text: str
    at: datetime
    ref: str | None = None
    call: ToolCall | None = None
    from_file: bool = False
    metadata: Metadata = field(default_factory=dict, hash=False)

    @property
    def is_prompt(self) -> bool:
        return is_prompt(self.speaker)

    @property
    def by_person(self) -> bool:
        """Whether a person typed it. The speaker of any other prompt is its origin."""
        return self.is_prompt and self.speaker not in ("pasted", "host", "agent", "script")

    def to_record(self) -> Record:
        record = Record(
            id=self.id,
            text=self.text,
            at=self.at,
            kind="tool" if self.call else "turn",
            speaker=self.speaker,
            session=self.session,
            ref=self.ref,
            details=self.call.to_json() if self.call else {},
        )
        return with_metadata(record, self.metadata)


@dataclass(frozen=True)
class SessionSize:
    id: str
    started_at: datetime
    last_at: datetime
    messages: int


class Records(Tables):
    def insert(
        self, record: Record, *, from_file: bool = False, searchable: bool = True, batch: NewPassages | None = None
    ) -> int | None:
        """Store and index a record. Return the new row's `seq`, or None if the id is taken.

        With a `batch`, it is indexed when the caller saves that.
        """
        if record.kind == "tool" and any(map(self.is_forgotten, map(message_key, record.details.get("commits", ())))):
            return None
        scope = self.global_scope if record.everywhere else self.scope
        metadata = json.dumps(record.metadata) if record.details.get("metadata") else None
        row = scope, record.id, record.kind, record.text, record.at.isoformat(), record.at.timestamp()
        with self.db.transaction() as db:
            added = db.execute(
                "INSERT OR IGNORE INTO records"
                " (scope, id, kind, text, at, epoch, speaker, session, ref, from_file, metadata)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*row, record.speaker, record.session, record.ref, from_file, metadata),
            )
            seq = added.lastrowid
            if not added.rowcount or not seq:
                return None
            passages = batch or NewPassages(self.db)
            if record.kind in ("tool", "commit"):
                call = ToolCall.from_json(record.details)
                lists = list(map(vars, call.commands)), call.paths, call.commits
                db.execute(
                    "INSERT INTO tool_calls VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    (seq, call.kind, call.status, call.error, call.pull_request, *map(_json_list, lists)),
                )
                passages.add_call(seq, scope, record.session, call, record.text)
            elif searchable:
                passages.add(seq, scope, record.text)
            if not batch:
                passages.save()
        return seq

    def replace_text(self, message: Message, text: str) -> None:
        with self.db.transaction() as db:
            db.execute("UPDATE records SET text = ? WHERE seq = ?", (text, message.seq))
            if db.execute("DELETE FROM passages WHERE record = ?", (message.seq,)).rowcount:
                NewPassages(self.db).add(message.seq, self.scope, text).save()

    def delete(self, ids: Iterable[str]) -> None:
        query = "DELETE FROM records WHERE scope IN (?, ?) AND id IN (SELECT value FROM json_each(?))"
        self.db.rows(query, *self.scopes, json.dumps(list(ids)))

    def conversation(self, session: str, *, after_seq: int = 0) -> list[Message]:
        """A session's messages and tool calls, in the order in which they were stored."""
        query = _MESSAGES.format(index="records_session") + " AND scope = ? AND session = ? AND seq > ? ORDER BY seq"
        return [_message(row) for row in self.db.rows(query, self.scope, session, after_seq)]

    def message(self, id: str) -> Message | None:
        query = _MESSAGES.format(index="sqlite_autoindex_records_1") + " AND scope = ? AND id = ?"
        return next(map(_message, self.db.rows(query, self.scope, id)), None)

    def rest_of_turn(self, id: str) -> list[Message]:
        """Return the replies and tool calls that follow a prompt. They may repeat its words."""
        prompt = self.message(id)
        if not (prompt and prompt.is_prompt and prompt.session):
            return []
        later = "scope = :own AND session = :session AND seq > :seq"
        prompts = "kind = 'turn' AND coalesce(speaker, '') NOT IN (SELECT value FROM json_each(:others))"
        next_prompt = f"SELECT seq FROM records INDEXED BY records_session WHERE {later} AND {prompts} ORDER BY seq"
        query = _MESSAGES.format(index="records_session")
        query += f" AND {later} AND seq < coalesce(({next_prompt} LIMIT 1), 1 << 62) ORDER BY seq"
        rows = self.named_rows(query, session=prompt.session, seq=prompt.seq, others=json.dumps(NOT_PROMPTS))
        return list(map(_message, rows))

    def selected(self, selector: Selector) -> list[Record]:
        if selector.id:
            rows = self.db.rows("SELECT * FROM records WHERE scope IN (?, ?) AND id = ?", *self.scopes, selector.id)
        elif selector.session:
            query = "SELECT * FROM records WHERE scope IN (?, ?) AND session = ?"
            rows = self.db.rows(query, *self.scopes, selector.session)
        else:
            rows = self.db.rows("SELECT * FROM records WHERE scope = ?", self.scope)
        return [self.record_from(row) for row in rows]

    def turns_and_notes(self) -> Iterator[Record]:
        """Yield the messages and notes in the order in which they were stored, reading a page at a time."""
        query = "SELECT seq FROM records WHERE scope IN (?, ?) AND kind IN ('note', 'turn') ORDER BY seq"
        seqs = [seq for (seq,) in self.db.rows(query, *self.scopes)]
        for start in range(0, len(seqs), _PAGE):
            query = "SELECT * FROM records WHERE seq IN (SELECT value FROM json_each(?)) ORDER BY seq"
            yield from map(self.record_from, self.db.rows(query, json.dumps(seqs[start : start + _PAGE])))

    def listed(self, listing: Listing) -> list[Record]:
        """Return one page of messages and notes, or of commits, without hidden notes and repeats of others."""
        direction = "DESC" if listing.newest_first else "ASC"
        index = "INDEXED BY records_session" if listing.session else ""
        rows = self.named_rows(
            f"SELECT r.* FROM records r {index} LEFT JOIN notes n ON n.record = r.seq"
            " WHERE r.scope IN (:own, :global) AND r.kind IN ('note', :turns, :commits) AND merged_into IS NULL"
            f" AND hidden IS NOT 1 AND (:kind IS NULL OR :kind IN (r.kind, {_ENTRY_KIND}))"
            f" AND {'session = :session' if listing.session else 'TRUE'} AND (:since IS NULL OR epoch >= :since)"
            f" AND (:where = '{{}}' OR {HAS_METADATA})"
            f" ORDER BY epoch {direction}, seq {direction} LIMIT coalesce(:limit, -1) OFFSET :offset",
            kind=listing.kind,
            turns="turn" if listing.kind in (None, "turn") else None,
            commits="commit" if listing.kind == "commit" else None,
            session=listing.session,
            since=listing.since.timestamp() if listing.since else None,
            where=json.dumps(listing.where),
            limit=listing.limit,
            offset=listing.offset,
        )
        return list(map(self.record_from, rows))

    def ids_starting(self, start: str) -> dict[str, datetime]:
        rows = self.named_rows(
            "SELECT id, at FROM records r LEFT JOIN notes n ON n.record = r.seq WHERE scope IN (:own, :global)"
            f" AND {_STARTS_WITH.format('id')} AND hidden IS NOT 1 ORDER BY id LIMIT {_MOST_IDS}",
            start=start,
        )
        return {id: datetime.fromisoformat(at) for id, at in rows}

    def session_ids_starting(self, start: str) -> dict[str, datetime]:
        """Find sessions by the start of their ids. One that only saved a note counts, since it can be forgotten."""
        rows = self.named_rows(
            "SELECT session, at, max(epoch) FROM records WHERE scope IN (:own, :global)"
            f" AND {_STARTS_WITH.format('session')} GROUP BY session",
            start=start,
        )
        return {session: datetime.fromisoformat(at) for session, at, _ in rows}

    def session_sizes(self, listing: Listing) -> list[SessionSize]:
        """Measure sessions, newest first. Beside a lone min() or max(), SQLite takes other columns from that row."""
        messages = "FROM records INDEXED BY records_session WHERE scope = :own AND kind = 'turn'"
        # No message is later than its session's `last_at`. So only sessions that reach the earliest end among the
        # first few, by `last_at`, can be on the page.
        first = "SELECT id FROM sessions WHERE scope = :own ORDER BY last_at DESC LIMIT :offset + :limit"
        earliest = f"SELECT min(coalesce((SELECT max(epoch) {messages} AND session = s.id), -9e999)) FROM ({first}) s"
        chosen = f"session IN (SELECT id FROM sessions WHERE scope = :own AND last_at >= ({earliest}))"
        if listing.session or listing.limit is None:
            chosen = "session = :session" if listing.session else "session IS NOT NULL"
        rows = self.named_rows(
            f"SELECT session, count(*), at, max(epoch) AS last {messages} AND {chosen} GROUP BY session"
            " HAVING :since IS NULL OR last >= :since ORDER BY last DESC, session"
            " LIMIT coalesce(:limit, -1) OFFSET :offset",
            session=listing.session,
            since=listing.since.timestamp() if listing.since else None,
            limit=listing.limit,
            offset=listing.offset,
        )
        sizes = []
        for session, count, last, _ in rows:
            start = self.named_rows(f"SELECT at, min(epoch) {messages} AND session = :session", session=session)[0][0]
            sizes.append(SessionSize(session, datetime.fromisoformat(start), datetime.fromisoformat(last), count))
        return sizes

    def surviving(self, ids: Iterable[str]) -> dict[str, str | None]:
        """Those of the ids that are stored, each with its text if anything has been forgotten from its session."""
        query = (
            "SELECT r.id, iif(hide_title, text, NULL) FROM records r"
            " LEFT JOIN sessions s ON s.scope = r.scope AND s.id = session"
            " WHERE r.scope IN (?, ?) AND r.id IN (SELECT value FROM json_each(?))"
        )
        return dict(self.db.rows(query, *self.scopes, json.dumps(list(ids))))

    def all_exist(self, ids: Iterable[str]) -> bool:
        query = (
            "SELECT 1 FROM json_each(?)"
            " WHERE NOT EXISTS (SELECT 1 FROM records r WHERE scope IN (?, ?) AND r.id = value)"
        )
        return not self.db.value(query, json.dumps(list(ids)), *self.scopes)

    def settled(self, ids: Iterable[str]) -> set[str]:
        """Those of the ids that are stored, but for tool calls whose outcome is not known."""
        query = (
            "SELECT r.id FROM json_each(?2) CROSS JOIN records r ON scope = ?1 AND r.id = value"
            " LEFT JOIN tool_calls c ON c.record = r.seq WHERE r.kind != 'tool' OR status IN ('ok', 'failed')"
        )
        return {id for (id,) in self.db.rows(query, self.scope, json.dumps(list(ids)))}

    def is_copy(self, record: Record) -> bool:
        """Whether another session has the same message. A resumed transcript starts with such copies."""
        query = "SELECT text FROM records WHERE scope = ? AND ref = ? AND epoch = ? AND session != ?"
        rows = self.db.rows(query, self.scope, record.ref, record.at.timestamp(), record.session)
        return any(text == record.text or _is_cut_from(text, record.text) for (text,) in rows)

    def count(self, kind: str) -> int:
        return int(self.db.value("SELECT count(*) FROM records WHERE scope IN (?, ?) AND kind = ?", *self.scopes, kind))

    def count_global(self) -> int:
        return int(self.db.value("SELECT count(*) FROM records WHERE scope = ?", self.global_scope))

    def forgotten(self) -> set[str]:
        return {row[0] for row in self.db.rows("SELECT id FROM forgotten WHERE scope = ?", self.scope)}

    def is_forgotten(self, id: str) -> bool:
        return bool(self.db.value("SELECT 1 FROM forgotten WHERE scope = ? AND id = ?", self.scope, id))

    def replaced_lines(self) -> dict[str, str]:
        """For the id of each line, that of the latest note which replaces it."""
        query = "SELECT line, id FROM replaced_lines CROSS JOIN records ON seq = note WHERE scope IN (:own, :global)"
        return {row["line"]: row["id"] for row in self.named_rows(f"{query} ORDER BY note")}

    def mark_replaced(self, lines: Iterable[str], note: str) -> None:
        self.named_rows(
            "INSERT OR IGNORE INTO replaced_lines SELECT seq, value FROM records r, json_each(:lines)"
            " WHERE scope IN (:own, :global) AND r.id = :note",
            lines=json.dumps(list(lines)),
            note=note,
        )

    def mark_forgotten(self, ids: Iterable[str]) -> None:
        query = "INSERT OR IGNORE INTO forgotten SELECT ?, value FROM json_each(?)"
        self.db.rows(query, self.scope, json.dumps(list(ids)))


def _json_list(values: Sequence[object]) -> str:
    return json.dumps(values) if values else "[]"


def _is_cut_from(stored: str, whole: str) -> bool:
    """Forgetting a note puts `CUT` in place of its sentences in the stored message."""
    return CUT in stored and all(part in whole for part in stored.split(CUT))


def _message(row: sqlite3.Row) -> Message:
    return Message(
        seq=row["seq"],
        id=row["id"],
        session=row["session"],
        speaker=row["speaker"],
        text=row["text"],
        at=local_time(datetime.fromisoformat(row["at"])),
        ref=row["ref"],
        call=call_in(row),
        from_file=bool(row["from_file"]),
        metadata=metadata_in(row),
    )
