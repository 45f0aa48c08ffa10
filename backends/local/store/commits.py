"""The repository's commits: where each stands now, and which tool calls made them. Their text is in `records`."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from afterword._backend.commits import (
    CommitChanges,
    KnownCommit,
    is_distinctive,
    line_key,
    message_key,
    subject_key,
    subject_of,
)
from afterword._records import Record
from afterword._scope import Scope
from afterword._system.sqlite import Database
from afterword.backends.local.store.records import CUT, Records
from afterword.backends.local.store.tables import CALL_COLUMNS, Tables, call_in

_COLUMNS = list(KnownCommit.__annotations__)
_LISTS = ("branches", "reverts")
_BEST_FIRST = "state = 'merged' DESC, state = 'unmerged' DESC, committed_at DESC"
_RECORDS = (
    f"SELECT r.*, {CALL_COLUMNS} FROM records r INDEXED BY {{index}} CROSS JOIN tool_calls c ON c.record = r.seq"
    " WHERE r.scope = :own"
)
_CALL_SECONDS = 3600  # between a call and its commit, with the hooks that git runs first


class StoredCommit(NamedTuple):
    id: str
    hash: str
    subject: str
    at: datetime
    paths: Sequence[str]


class Commits(Tables):
    def __init__(self, db: Database, project: Scope) -> None:
        super().__init__(db, project)
        self._records = Records(db, project)

    def latest(self, count: int, branch: str | None = None) -> list[StoredCommit]:
        """The newest commits of the trunk, and of `branch`."""
        is_wanted = "state = 'merged' OR :branch IN (SELECT value FROM json_each(branches))"
        newest = (
            f"SELECT id FROM commits WHERE scope = :own AND is_kept AND ({is_wanted})"
            " GROUP BY id ORDER BY max(authored_at) DESC, min(rowid) LIMIT :count"
        )
        ids = [id for (id,) in self.named_rows(newest, branch=branch, count=count)]
        records = self.records(ids)
        return [
            StoredCommit(each.id, each.ref or "", each.text.partition("\n")[0], each.at, each.details["paths"])
            for each in filter(None, map(records.get, ids))
        ]

    def known(self) -> list[KnownCommit]:
        return self._select("TRUE")

    def versions(self, id: str) -> list[KnownCommit]:
        """The commits that share a record, such as one before and after a rebase. The most current comes first."""
        return self._select(f"id = :id ORDER BY {_BEST_FIRST}", "commits_id", id=id)

    def reverts(self) -> list[KnownCommit]:
        return self._select("reverts != '[]' AND state != 'gone'", "commits_reverts")

    def ids_with_hash(self, start: str) -> dict[str, datetime]:
        """The records of the commits whose hashes begin so, or did before a rebase."""
        query = (
            "SELECT id, at FROM commits c CROSS JOIN records r USING (scope, id)"
            " WHERE scope = :own AND hash >= :start AND hash < :start || 'g'"
        )
        return {id: datetime.fromisoformat(at) for id, at in self.named_rows(query, start=start)}

    def records(self, ids: Iterable[str]) -> dict[str, Record]:
        """Those of the ids that are a commit, or a tool call that made one, with the call as their details."""
        calls = "SELECT 1 FROM records INDEXED BY records_kind WHERE scope = ? AND kind IN ('tool', 'commit') LIMIT 1"
        if not self.db.value(calls, self.scope):  # An assistant has none, and every search asks.
            return {}
        query = _RECORDS.format(index="sqlite_autoindex_records_1")
        query += " AND r.id IN (SELECT value FROM json_each(:ids)) AND commits != '[]'"
        return {row["id"]: self._with_call(row) for row in self.named_rows(query, ids=json.dumps(list(ids)))}

    def made_by(self, call: Record, message: str) -> KnownCommit | None:
        """The commit that a tool call made with this message. A call does not record the hash."""
        at = call.at.timestamp()
        found = self._select("subject = :subject", "commits_subject", subject=subject_key(message))
        if not is_distinctive(subject_of(message)):
            found = [each for each in found if abs(each.authored_at - at) < _CALL_SECONDS]
        return min(found, key=lambda each: (each.state == "gone", abs(each.authored_at - at)), default=None)

    def makers(self) -> dict[str, set[str]]:
        """The sessions that are known to have made a commit, by the key of its subject."""
        sessions = defaultdict(set)
        for call in self._all("tool"):
            for message in call.details["commits"]:
                sessions[subject_key(message)].add(call.session or "")
        return dict(sessions)

    def save(self, changes: CommitChanges) -> list[str]:
        """Returns the ids of the stored commits and calls that may no longer be current."""
        with self.db.transaction() as db:
            rows = [
                vars(each) | {name: json.dumps(getattr(each, name)) for name in _LISTS} | {"scope": self.scope}
                for each in changes.commits
            ]
            db.executemany(f"REPLACE INTO commits VALUES (:scope, :{', :'.join(_COLUMNS)})", rows)
            outdated = self._withhold(changes.refused)
            times = {each.hash: each.committed_at for each in changes.commits}
            for record in changes.records:
                self._insert(record, self._withheld(record, times[record.ref or ""]))
                # Amending may change the files and leave the message.
                own = "SELECT seq FROM records WHERE scope = ? AND id = ?"
                query = f"UPDATE tool_calls SET paths = ? WHERE record = ({own})"
                db.execute(query, (json.dumps(record.details["paths"]), self.scope, record.id))
            for id in {each.id for each in changes.commits}:
                if (best := self.versions(id)[0]).state == "gone":
                    self._records.delete([id])
                db.execute("UPDATE records SET ref = ? WHERE scope = ? AND id = ?", (best.hash, self.scope, id))
            return outdated + self._affected(changes.commits)

    def forget(self, ids: Iterable[str]) -> list[Record]:
        """Keep the words of these commits and calls out for good. Returns their copies, to delete."""
        if not (forgotten := list(self.records(ids).values())):
            return []
        commits = {each.id for each in forgotten if each.kind == "commit"}
        copies = [call for call in self._all("tool") if not commits.isdisjoint(self._ids_made_by(call))]
        commits |= {id for each in forgotten if each.kind == "tool" for id in self._ids_made_by(each)}
        stored = self.records(commits)
        query = (
            "UPDATE commits SET is_kept = 0, branches = '[]' WHERE scope = ? AND id IN (SELECT value FROM json_each(?))"
        )
        self.db.rows(query, self.scope, json.dumps(list(commits)))
        # The transcript of the call that made one may not have been read yet.
        self._records.mark_forgotten(message_key(each.text) for each in stored.values() if is_distinctive(each.text))
        self._withhold([*forgotten, *stored.values()])
        return [*stored.values(), *copies]

    def clear(self) -> bool:
        """Delete the stored commits, so that they may be read again. Returns whether there were any."""
        with self.db.transaction() as db:
            db.execute("DELETE FROM commits WHERE scope = ? AND is_kept", (self.scope,))
            return bool(db.execute("DELETE FROM records WHERE scope = ? AND kind = 'commit'", (self.scope,)).rowcount)

    def _affected(self, changed: Sequence[KnownCommit]) -> list[str]:
        """The commits that have gone or were reverted, and the calls that made them."""
        targets = {target for each in changed for target in each.reverts}
        affected = [each for each in changed if each.state == "gone"]
        affected += [each for each in self.known() if targets & {each.hash, each.subject}] if targets else []
        ids = {each.id for each in affected}
        return [*ids, *(call.id for call in (self._all("tool") if ids else ()) if ids & self._ids_made_by(call))]

    def _ids_made_by(self, call: Record) -> set[str]:
        return {commit.id for message in call.details["commits"] if (commit := self.made_by(call, message))}

    def _withhold(self, records: Sequence[Record]) -> list[str]:
        """Note the hashes of their lines, and cut those from the later commits that quote them. Returns those."""
        times: dict[str, float] = {}
        for record in sorted(records, key=lambda each: each.at, reverse=True):
            lines = (line for message in record.details["commits"] for line in message.split("\n"))
            times |= dict.fromkeys(filter(None, map(line_key, lines)), record.at.timestamp() // 1)
        if not times:
            return []
        query = "INSERT INTO withheld_lines SELECT ?, key, value FROM json_each(?) WHERE TRUE"
        self.db.rows(f"{query} ON CONFLICT DO UPDATE SET at = min(at, excluded.at)", self.scope, json.dumps(times))
        own, subjects, cut = {each.id for each in records}, {each.text.partition("\n")[0] for each in records}, []
        for stored in self._all("commit", since=min(times.values())):
            keys = {key for key in _line_keys(stored) if times.get(key, float("inf")) <= stored.at.timestamp()}
            if (subject := stored.text.partition("\n")[0]) in subjects:  # It is no quotation, only the same again.
                keys.discard(line_key(subject) or "")
            if keys and stored.id not in own:
                self._records.delete([stored.id])
                self._insert(stored, keys)
                cut.append(stored.id)
        return cut

    def _withheld(self, record: Record, committed_at: float) -> set[str]:
        query = "SELECT line FROM json_each(?2) CROSS JOIN withheld_lines ON scope = ?1 AND line = value AND at <= ?3"
        return {key for (key,) in self.db.rows(query, self.scope, json.dumps(_line_keys(record)), committed_at)}

    def _insert(self, record: Record, withheld: set[str]) -> None:
        text = "\n".join(CUT if withheld and line_key(line) in withheld else line for line in record.text.split("\n"))
        if text.replace(CUT, "").strip():
            self._records.insert(replace(record, text=text, details={**record.details, "commits": [text]}))

    def _all(self, kind: str, since: float = 0) -> list[Record]:
        query = _RECORDS.format(index="records_kind") + " AND r.kind = :kind AND commits != '[]' AND epoch >= :since"
        return list(map(self._with_call, self.named_rows(query, kind=kind, since=since)))

    def _with_call(self, row: sqlite3.Row) -> Record:
        call = call_in(row)
        return replace(self.record_from(row), details=call.to_json() if call else {})

    def _select(self, condition: str, index: str = "sqlite_autoindex_commits_1", **values: object) -> list[KnownCommit]:
        query = f"SELECT {', '.join(_COLUMNS)} FROM commits INDEXED BY {index} WHERE scope = :own AND {condition}"
        return [_known(dict(row)) for row in self.named_rows(query, **values)]


def _known(fields: dict[str, Any]) -> KnownCommit:
    fields.update({name: tuple(json.loads(fields[name])) for name in _LISTS})
    return KnownCommit(**fields)


def _line_keys(record: Record) -> list[str]:
    return list(filter(None, map(line_key, record.text.split("\n"))))
