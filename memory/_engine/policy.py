"""The gate. Off, exclude, forget and erase each add rows to the table `rules`, and `Policy.admit` reads them.

A host's transcript goes on recording while memory is off, and still holds what was forgotten. These rows keep that out.
They have ids, times and paths, and no text. A rule covers an id, or else a span of time for one of these: a session,
a scope, a user, or all who follow a config file.
"""

import json
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from afterword._records import GROUP_PREFIX, Filter, Selector
from afterword._scope import Scope, of_user
from afterword._settings.exclude import Exclusion, exclusion_of
from afterword._system.sqlite import Database
from afterword._text.strings import fingerprint

# `manual` is the time while `memory.autoRetain` was false, which only `consolidate` may read. `clear` is the forgetting
# of a whole project, which holds for one backend, and so does not stop a carry from another.
RuleKind = Literal["off", "manual", "exclude", "forget", "clear", "erase"]
# Why a candidate may not be stored. `removed` means that its own id was forgotten.
Verdict = RuleKind | Literal["removed", "orphan"] | None

_LONGEST_TURN_SECONDS = 3600


class Candidate(NamedTuple):
    """A message or a tool call. `sessions` are the one that holds it, and those that this descends from or copied."""

    at: float
    sessions: Collection[str]
    ids: Collection[str] = ()
    is_orphan: bool = False  # It is a copy from an unknown session, so the rule of any session or folder may be its.


class CommitCandidate(NamedTuple):
    """A commit. Its `times` are whole seconds, and its `folders` are those that it was made in or changed."""

    id: str
    times: Sequence[float]
    folders: Collection[Path]
    may_be_a_sessions: bool  # False if it is a teammate's, or the session that made it is known to be stored.


class Visit(NamedTuple):
    """A time for which a session was in a folder."""

    folder: Path
    since: float = -math.inf
    until: float = math.inf


class Source(NamedTuple):
    """Where candidates come from. `config` is the settings file, whose choice of backend may have been overridden."""

    scope: Scope
    config: Path | None = None
    follows_config: bool = True
    is_automatic: bool = True  # False if the user asked for it to be read.
    visits: Sequence[Visit] = ()
    exclusions: Sequence[Exclusion] = ()  # those in effect now, which hold for all time


class Span(NamedTuple):
    kind: RuleKind
    session: str
    since: float
    until: float

    def covers(self, at: float, turn: Sequence[Candidate]) -> bool:
        if self.kind == "exclude":  # Any later part of the turn may repeat what the agent saw there.
            return self.since <= turn[-1].at and turn[0].at < self.until
        return self.since <= at < self.until or self.since <= turn[0].at < self.until

    def has_second(self, start: float) -> bool:
        """Whether it covers any part of the second that begins then."""
        return self.since < start + 1 and start < self.until


class Policy:
    def __init__(self, database: Database) -> None:
        self._db = database

    def admit(self, source: Source, turns: Sequence[Sequence[Candidate]]) -> list[list[Verdict]]:
        """For each candidate, why it may not be stored, or None if it may. Call it in the transaction that queues.

        A turn that began under a rule is refused whole, even if its reply came later.
        """
        candidates = [each for turn in turns for each in turn]
        spans = self._spans(source, {session for each in candidates for session in each.sessions})
        removed = self.removed(source.scope, [id for each in candidates for id in each.ids])
        if not (spans or removed or any(each.is_orphan for each in candidates)):
            return [[None] * len(turn) for turn in turns]

        def verdict(candidate: Candidate, turn: Sequence[Candidate]) -> Verdict:
            if not removed.isdisjoint(candidate.ids):
                return "removed"
            own = (span for span in spans if not span.session or span.session in candidate.sessions)
            kind = next((span.kind for span in own if span.covers(candidate.at, turn)), None)
            return kind or ("orphan" if candidate.is_orphan and self._is_any_rule_for(source, candidate.at) else None)

        return [[verdict(each, turn) for each in turn] for turn in turns]

    def admit_commits(self, source: Source, commits: Sequence[CommitCandidate]) -> list[Verdict]:
        """The same for commits. One names no session, so it is judged for each that was at work when it was made."""
        explicit, removed = (
            source._replace(is_automatic=False),
            self.removed(source.scope, [each.id for each in commits]),
        )
        spans_in = cache(lambda folder: self._spans(explicit._replace(visits=[Visit(folder)]), ()))
        of_sessions = [
            each for each in self.sessions_kept_out(source.scope) if source.is_automatic or each.kind != "manual"
        ]

        def verdict(commit: CommitCandidate) -> Verdict:
            spans = [span for folder in commit.folders for span in spans_in(folder)]
            spans += of_sessions if commit.may_be_a_sessions else []
            kinds = (span.kind for span in spans if any(map(span.has_second, commit.times)))
            return "removed" if commit.id in removed else next(kinds, None)

        return list(map(verdict, commits))

    def sessions_kept_out(self, scope: Scope) -> list[Span]:
        """The times for which a session was at work under a rule of its own. Those of the kind `manual` come last."""
        query = (
            "SELECT kind, session, since, until, coalesce(active_at, 0), turn_began_at >= active_at FROM rules r"
            " LEFT JOIN sessions s ON s.scope = r.scope AND s.id = session"
            " WHERE r.scope = ? AND r.id = '' AND session != '' ORDER BY kind = 'manual', seq"
        )
        spans = []
        for kind, session, since, until, active_at, is_in_a_turn in self._db.rows(query, scope.id):
            end = active_at + (_LONGEST_TURN_SECONDS if is_in_a_turn else 0)
            at_work = [(since, end)]
            if kind == "forget":  # Its rule covers all earlier time, so its messages must tell when it was at work.
                said = "SELECT at FROM messages WHERE scope = ? AND session = ? AND NOT is_copy ORDER BY at"
                times = [at for (at,) in self._db.rows(said, scope.id, session)]
                at_work = _stretches([*times, *([active_at, end] if is_in_a_turn and active_at else [])])
            spans += [Span(kind, session, start, min(stop, until)) for start, stop in at_work if start < until]
        return [span for span in spans if span.since < span.until]

    def removed(self, scope: Scope, ids: Collection[str], *, by_name_only: bool = False) -> set[str]:
        """Those of the ids that were forgotten. `by_name_only` leaves out those that went with their whole project."""
        query = (
            "SELECT r.id FROM json_each(?2) CROSS JOIN rules r ON scope = ?1 AND r.id = value"
            " WHERE kind = 'forget' OR NOT ?3"
        )
        return {id for (id,) in self._db.rows(query, scope.id, json.dumps(list(ids)), by_name_only)} if ids else set()

    # Off and exclude

    def follow_config(
        self, config: Path, *, is_on: bool | None, patterns: Collection[str] | None, changed_at: float
    ) -> None:
        """Record what the file says since it was changed. `is_on` is None if it names no backend, or is not understood.

        That counts as off once the file has chosen. Until then it is only a default, and that time may be read.
        Without `patterns`, the exclusions stay as they were.
        """
        scope = _of_config(config)

        def find_changes() -> tuple[set[str | None], set[str | None], bool]:
            query = "SELECT pattern, max(until) = ? FROM rules WHERE scope = ? GROUP BY pattern"
            is_open = dict(self._db.rows(query, math.inf, scope))  # The rule for off has no pattern.
            is_off = is_on is False or (is_on is None and None in is_open)
            current = {pattern for pattern, still in is_open.items() if still}
            wanted = {*(current - {None} if patterns is None else patterns), *([None] if is_off else [])}
            return wanted - current, current - wanted, bool(is_on) and None not in is_open

        if not any(find_changes()):
            return
        with self._db.transaction() as db:
            begun, ended, is_first_choice = find_changes()
            for pattern in begun:
                self._add("exclude" if pattern else "off", scope, changed_at, math.inf, pattern=pattern)
            query = "UPDATE rules SET until = max(since, ?) WHERE scope = ? AND pattern IS ? AND until = ?"
            db.executemany(query, [(changed_at, scope, pattern, math.inf) for pattern in ended])
            if is_first_choice:  # It covers no time, and shows that the file has chosen.
                self._add("off", scope, changed_at, changed_at)

    def pause(self, kind: RuleKind, scope: Scope, session: str, since: float, until: float) -> None:
        """Add a span for a session, or with "" for a whole scope. It joins an earlier one that reaches `since`."""
        with self._db.transaction() as db:
            query = (
                "UPDATE rules SET until = ?5 WHERE seq = (SELECT max(seq) FROM rules"
                " WHERE scope = ?1 AND id = '' AND session = ?2 AND kind = ?3 AND since <= ?4 AND until >= ?4)"
            )
            if not db.execute(query, (scope.id, session, kind, since, until)).rowcount:
                self._add(kind, scope.id, since, until, session=session)

    def is_paused(self, scope: Scope, session: str, kind: RuleKind | None = None) -> bool:
        """Whether the turn that the session has under way is covered by a rule of its own."""
        query = f"SELECT 1 FROM rules WHERE {_OPEN_FOR_SESSION} AND kind = coalesce(?6, kind)"
        return bool(self._db.value(query, *_open_for_session(scope, session), kind))

    def resume(self, scope: Scope, session: str, at: float, *, even_if_erased: bool) -> None:
        query = f"UPDATE rules SET until = ?6 WHERE {_OPEN_FOR_SESSION} AND (?7 OR kind != 'erase')"
        self._db.rows(query, *_open_for_session(scope, session), at, even_if_erased)

    # Forget and erase

    def forget(self, scope: Scope, selector: Selector, at: float = math.inf) -> int:
        """Cover a session or the project up to now, or up to `at`. Returns the request's number, for `remove_ids`."""
        kind: RuleKind = "clear" if selector.project else "forget"
        until = 0 if selector.id else min(at, time.time())
        if isinstance(selector, Filter):  # A transcript has no metadata.
            until = 0 if selector.where else min(until, selector.before or 0)
        return self._add(kind, scope.id, 0, until, session=selector.session or "", user_hash=scope.user_hash)

    def remove_ids(self, scope: Scope, ids: Iterable[str], request: int, *, by_name: bool) -> None:
        ids = list(ids)
        with self._db.transaction() as db:
            self.restore_ids(scope, ids)
            rows = [("forget" if by_name else "clear", scope.id, id, request, time.time()) for id in set(ids)]
            db.executemany("INSERT INTO rules (kind, scope, id, request, since) VALUES (?, ?, ?, ?, ?)", rows)

    def forgotten(self, scope: Scope) -> dict[str, float]:
        """The ids that were forgotten by name, each with the time of that."""
        query = "SELECT id, since FROM rules WHERE scope = ? AND id != '' AND kind = 'forget' ORDER BY id"
        return dict(self._db.rows(query, scope.id))

    def forgets(self, scope: Scope) -> list[tuple[float, int, str]]:
        """For each call of `forget` that removed anything: its time, how many ids went, and one of them."""
        chosen = f"scope = ? AND id > '' AND request IS NOT NULL AND id NOT GLOB '{GROUP_PREFIX}*'"
        return self._db.rows(
            f"SELECT min(since), count(*), min(id) FROM rules WHERE {chosen} GROUP BY request", scope.id
        )

    def date_forgotten(self, scope: Scope, times: Mapping[str, float]) -> None:
        """Note that these ids were forgotten at these times, in another agent dir."""
        with self._db.transaction() as db:
            self.restore_ids(scope, times)
            rows = [(scope.id, *each) for each in times.items()]
            db.executemany("INSERT INTO rules (kind, scope, id, since) VALUES ('forget', ?, ?, ?)", rows)

    def restore_ids(self, scope: Scope, ids: Iterable[str]) -> None:
        """For what a caller asks to have kept, though it was once forgotten."""
        query = "DELETE FROM rules WHERE scope = ? AND id IN (SELECT value FROM json_each(?) WHERE value != '')"
        self._db.rows(query, scope.id, json.dumps(list(ids)))

    def ids_removed_after(self, scope: Scope, request: int) -> set[str]:
        query = "SELECT id FROM rules WHERE scope = ? AND request > ?"
        return {id for (id,) in self._db.rows(query, scope.id, request)}

    def erase(self, scope: Scope, sessions: Iterable[tuple[str, str]]) -> None:
        """Cover all of the user up to now, and the turns that these scopes and sessions may have under way.

        Only hashes are kept, so nothing of the user's id is left.
        """
        user, now = _of_user(scope), time.time()
        with self._db.transaction() as db:
            db.execute(f"DELETE FROM rules WHERE {of_user(scope)} OR (scope = ? AND until < ?)", (user, now))
            self._add("erase", user, 0, now, user_hash=scope.user_hash)
            for session in sessions:
                self._add("erase", user, 0, now + _LONGEST_TURN_SECONDS, session=fingerprint(*session))

    def erase_in_project(self, scope: Scope, at: float) -> None:
        """Another machine has erased the user from this project, which may have seen more of them since."""
        with self._db.transaction() as db:
            db.execute("DELETE FROM rules WHERE scope = ? AND max(since, until) <= ?", (scope.id, at))
            self._add("erase", _of_user_in_project(scope), 0, min(at, time.time()), user_hash=scope.user_hash)

    def latest_forget(self, scope: Scope) -> int:
        """A number that goes up with every forget that may concern the scope, by any process.

        That is one in any of the user's projects, or of no user, which may take a note that is for all users.
        """
        latest = "SELECT max(seq) AS seq FROM rules WHERE user_hash = "
        return int(self._db.value(f"SELECT max(seq) FROM ({latest} ? UNION ALL {latest} '')", scope.user_hash) or 0)

    def hand_over(self, source: Scope, target: Scope, *, target_last_used: float) -> None:
        """The source's transcripts will be filed under the target from now on."""
        # If the source was cleared, that must not reach back into the time when the target was in use.
        self._db.rows(
            "INSERT INTO rules (kind, scope, id, session, since, until)"
            " SELECT kind, ?2, id, session, iif(kind = 'clear', ?3, since), until FROM rules WHERE scope = ?1",
            source.id,
            target.id,
            target_last_used,
        )

    def _is_any_rule_for(self, source: Source, at: float) -> bool:
        query = (
            "SELECT 1 FROM rules WHERE id = '' AND since <= ?1 AND ?1 < until"
            " AND (kind IN ('forget', 'clear', 'exclude') OR kind = 'off' AND session != '')"
        )
        return bool(source.exclusions or self._db.value(query, at))

    def _spans(self, source: Source, sessions: Collection[str]) -> list[Span]:
        scope = source.scope
        names = {
            "": "",
            **{name: name for name in sessions},
            **{fingerprint(scope.id, name): name for name in sessions},
        }
        rows = self._db.rows(
            "SELECT kind, scope, session, pattern, since, until FROM rules WHERE scope IN (?, ?, ?, ?) AND id = ''"
            " AND session IN (SELECT value FROM json_each(?)) AND since < until"
            " ORDER BY kind != 'erase', kind = 'manual'",
            scope.id,
            _of_user(scope),
            _of_user_in_project(scope),
            _of_config(source.config),
            json.dumps(list(names)),
        )
        spans, excluded = [], [(each, -math.inf, math.inf) for each in source.exclusions]
        for kind, subject, session, pattern, since, until in rows:
            if kind == "exclude" and pattern:
                excluded.append((Exclusion(pattern, "", pattern), since, until))
            elif _applies(kind, subject, session, source):
                spans.append(Span(kind, names[session], since, until))
        if not excluded:
            return spans
        is_excluded = cache(lambda folder, exclusion: bool(exclusion_of(folder, [exclusion])))
        for visit in source.visits:
            for exclusion, since, until in excluded:
                since, until = max(since, visit.since), min(until, visit.until)
                if since <= until and is_excluded(visit.folder, exclusion):
                    spans.insert(0, Span("exclude", "", since, until))
        return spans

    def _add(
        self,
        kind: RuleKind,
        scope: str,
        since: float,
        until: float,
        *,
        session: str = "",
        pattern: str | None = None,
        user_hash: str | None = None,
    ) -> int:
        with self._db.transaction() as db:
            added = db.execute(
                "INSERT INTO rules (kind, scope, session, pattern, since, until, user_hash)"
                " VALUES (?, ?, ?, ?, ?, ?, ?)",
                (kind, scope, session, pattern, since, until, user_hash),
            )
            return added.lastrowid or 0


_OPEN_FOR_SESSION = "scope IN (?1, ?2) AND id = '' AND session IN (?3, ?4) AND until > ?5"


def _open_for_session(scope: Scope, session: str) -> tuple[str, str, str, str, float]:
    return scope.id, _of_user(scope), session, fingerprint(scope.id, session), time.time()


def _applies(kind: RuleKind, subject: str, session: str, source: Source) -> bool:
    if kind == "manual":
        return source.is_automatic
    if kind != "off" or session:
        return True
    # One program may switch a scope off while the hooks or another program go on capturing for it.
    return not source.is_automatic if subject == source.scope.id else source.follows_config


def _stretches(times: Iterable[float]) -> list[tuple[float, float]]:
    """From each time to the next, unless they are further apart than a turn can last."""
    stretches: list[tuple[float, float]] = []
    for start, stop in pairwise(sorted(times)):
        if stop <= start + _LONGEST_TURN_SECONDS:
            stretches.append((stretches.pop()[0] if stretches and stretches[-1][1] == start else start, stop))
    return stretches


def _of_config(config: Path | None) -> str:
    return f"config:{config}"


def _of_user(scope: Scope) -> str:
    return f"user:{scope.user_hash}"


def _of_user_in_project(scope: Scope) -> str:
    return f"user:{fingerprint(scope.id)}"
