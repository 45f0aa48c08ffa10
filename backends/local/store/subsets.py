"""Which records are about a file, belong to a branch, or are by a speaker. Each answer is a set of their `seq`."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from afterword._records import NOT_PROMPTS, Query
from afterword._system.cached import cached_property
from afterword.backends.local.store.tables import HAS_METADATA, Tables

_SEQS = "(SELECT value FROM json_each(:seqs))"


@dataclass(frozen=True)
class FileName:
    """A file or a folder, by its `paths` from the top of the checkout: the present one, and those that it had before.

    If it `is_partial`, a path may begin in any folder.
    """

    paths: Sequence[str]
    is_partial: bool = False

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(path.rpartition("/")[2] for path in self.paths))

    def covers(self, path: str) -> bool:
        if self.is_partial:
            return any(f"/{each}/" in f"/{path}/" for each in self.paths)
        return any(f"{path}/".startswith(f"{each}/") for each in self.paths)

    def is_named_in(self, text: str) -> bool:
        """By its path, or by the end of that. A name such as "docs" is also a word, so it needs a slash beside it."""
        for written in self._mention.findall(text):
            written = written.removeprefix("./")
            is_like_a_path = "/" in written or "." in written or written.endswith("file") or written.isupper()
            is_its_end = any(f"/{each}".endswith(f"/{written.rstrip('/')}") for each in self.paths)
            is_absolute = written.startswith(("/", "~")) and any(f"/{each}/" in f"{written}/" for each in self.paths)
            if is_like_a_path and (is_its_end or is_absolute or self.covers(written)):
                return True
        return False

    @cached_property
    def _mention(self) -> re.Pattern[str]:
        names = "|".join(map(re.escape, self.names))
        return re.compile(rf"(?<![\w./~-])(?:[\w./~-]{{0,400}}/)?(?:{names})(?:/|(?![\w-]|\.\w))", re.A)


class Subsets(Tables):
    def about_file(self, file: FileName) -> set[int]:
        """The commits that changed it, the turns that edited it, and all that names it."""
        has_name = "EXISTS (SELECT 1 FROM json_each(:names) WHERE instr({}, value))".format
        query = (
            f"SELECT seq, text FROM records WHERE scope IN (:own, :global) AND kind != 'tool' AND {has_name('text')}"
        )
        rows = self.named_rows(query, names=json.dumps(file.names))
        return {seq for seq, text in rows if file.is_named_in(text)} | self.changing(file)

    def changing(self, file: FileName, *, with_turns: bool = True) -> set[int]:
        rows = self.named_rows(
            "SELECT seq, session, paths FROM records r INDEXED BY records_kind CROSS JOIN tool_calls c ON record = seq"
            " WHERE scope = :own AND r.kind IN ('commit', :calls)"
            " AND (r.kind = 'commit' OR c.kind = 'edit' AND status != 'failed')"
            " AND EXISTS (SELECT 1 FROM json_each(:names) WHERE instr(paths, value))",
            calls="tool" if with_turns else "commit",
            names=json.dumps([json.dumps(name)[1:-1] for name in file.names]),
        )
        changes = {seq: session for seq, session, paths in rows if any(map(file.covers, json.loads(paths)))}
        sessions = set(filter(None, changes.values()))
        return set(changes).union(*(self._turns_with(changes, session) for session in sessions))

    def on_branch(self, branch: str) -> set[int]:
        """The commits that are on it or were merged from it, and all of the sessions that worked on it."""
        query = (
            "SELECT seq FROM sessions s CROSS JOIN records r ON r.scope = s.scope AND r.session = s.id"
            " WHERE s.scope = :own AND branch = :branch"
            " UNION SELECT seq FROM commits c CROSS JOIN records r USING (scope, id)"
            " WHERE scope = :own AND :branch IN (SELECT value FROM json_each(branches))"
        )
        return {seq for (seq,) in self.named_rows(query, branch=branch)}

    def speakers(self) -> list[str]:
        query = "SELECT DISTINCT speaker FROM records WHERE scope IN (:own, :global) AND speaker IS NOT NULL"
        return [name for (name,) in self.named_rows(query)]

    def by_speakers(self, names: Sequence[str]) -> set[int]:
        is_by_one = "speaker IN (SELECT value FROM json_each(:names))"
        query = f"SELECT seq FROM records WHERE scope IN (:own, :global) AND {is_by_one}"
        return {seq for (seq,) in self.named_rows(query, names=json.dumps(names))}

    def with_ids(self, ids: Iterable[str]) -> set[int]:
        query = "SELECT seq FROM records WHERE scope = :own AND id IN (SELECT value FROM json_each(:ids))"
        return {seq for (seq,) in self.named_rows(query, ids=json.dumps(list(ids)))}

    def ids(self, seqs: Iterable[int]) -> dict[int, str]:
        rows = self.named_rows(f"SELECT seq, id FROM records WHERE seq IN {_SEQS}", seqs=json.dumps(list(seqs)))
        return {row["seq"]: row["id"] for row in rows}

    def passages(self, seqs: Iterable[int]) -> list[int]:
        rows = self.named_rows(f"SELECT id FROM passages WHERE record IN {_SEQS}", seqs=json.dumps(list(seqs)))
        return [id for (id,) in rows]

    def newest_passages(self, seqs: Iterable[int], query: Query, mention: str) -> list[int]:
        """One for each record, within the query's times, metadata and limit. Actions and narration come last."""
        has_mention = "p.text IS NULL AND instr(substr(r.text, start + 1, stop - start), :mention)"
        rows = self.named_rows(
            f"SELECT coalesce(min(p.id) FILTER (WHERE {has_mention}), min(p.id))"
            f" FROM records r CROSS JOIN passages p ON p.record = r.seq WHERE r.seq IN {_SEQS}"
            f" AND epoch >= :since AND epoch < :until AND {HAS_METADATA}"
            " AND NOT EXISTS (SELECT 1 FROM notes n WHERE n.record = r.seq AND merged_into IS NOT NULL)"
            " GROUP BY r.seq ORDER BY max(needs_vector) DESC, epoch DESC, iif(kind = 'commit', -r.seq, r.seq) DESC"
            " LIMIT :limit",
            seqs=json.dumps(list(seqs)),
            mention=mention,
            since=query.since.timestamp() if query.since else float("-inf"),
            until=query.until.timestamp() if query.until else float("inf"),
            where=json.dumps(query.where),
            limit=query.limit,
        )
        return [id for (id,) in rows]

    def _turns_with(self, calls: Collection[int], session: str) -> set[int]:
        """The messages of the turns that made these calls."""
        query = "SELECT seq, kind, speaker FROM records INDEXED BY records_session WHERE scope = ? AND session = ?"
        turns: list[dict[int, str]] = [{}]
        for seq, kind, speaker in self.db.rows(f"{query} ORDER BY seq", self.scope, session):
            if kind == "turn" and speaker not in NOT_PROMPTS:
                turns.append({})
            turns[-1][seq] = kind
        edited = (turn for turn in turns if any(seq in calls for seq in turn))
        return {seq for turn in edited for seq, kind in turn.items() if kind == "turn"}
