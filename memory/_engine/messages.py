"""Which message is which, however often and by whichever way it arrives.

A message of a transcript is known by its place there: the host's id for it, and its time. A fork repeats both. One
that came another way, from `after_turn`, an import or a copy with new times, has no place yet. Its words serve once, to
find that place when its transcript is read. The table `messages` has ids, hashes and times, and no text.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from afterword._records import Record, is_prompt
from afterword._scope import Scope
from afterword._system.sqlite import Database
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import fingerprint, one_line
from afterword._types import Entry
from afterword.migrations.message_ids import FormerId, former_ids

_UNIQUE_REF_CHARS = 16


@dataclass
class Sighting:
    """One message in one session. All the sightings of a message have its `id`, and its `home`.

    The message is stored once, under the session `home`.
    """

    session: str
    key: str  # its place, or until that is known any other unique value
    id: str
    home: str
    words: str
    at: float
    is_read: bool = False  # The session's own transcript has shown it.
    is_live: bool = False  # A hook or a caller has handed over its text.
    is_copy: bool = False  # It is known to have been said in another session.


class Line(NamedTuple):
    """A message as a transcript has it. `time` is worked out if it has none, and `text` has been cleaned."""

    role: str
    text: str
    raw_text: str
    ref: str | None
    time: float
    has_time: bool
    copied_from: str | None
    words: str  # `words_of` its text, or "" for a tool call


@dataclass
class Identity:
    """What is known of a line. `owners` are the sessions in which it may have been said."""

    id: str
    home: str
    owners: set[str] = field(default_factory=set)
    aliases: tuple[str, ...] = ()
    is_new: bool = False  # Its present text has not been seen before.
    is_live: bool = False
    is_shared: bool = False
    is_withheld: bool = False
    # It was first seen in a copy, and may have been stored before the rules of this session could be applied.
    is_second_hand: bool = False
    duplicate: str | None = None  # another id under which a copy was stored, before the two were known to be one


def words_of(role: str, text: str) -> str:
    return fingerprint("assistant" if role == "assistant" else "user", one_line(text))


def repeating_replies(prompt: Record | Entry, later: Iterable[Record | Entry]) -> list[str]:
    """The ids of the replies to a prompt, among the later messages. A mere "ok" cannot repeat it, and is left out."""
    if prompt.kind != "turn" or not is_prompt(prompt.speaker):
        return []
    turn = takewhile(lambda message: not is_prompt(message.speaker), later)
    return [each.id for each in turn if each.speaker == "assistant" and not is_small_talk(each.text)]


class Messages:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add_live(self, scope: Scope, record: Record, at: float, *, read_since: float | None = None) -> str | None:
        """Note a message that did not come from a transcript. Returns its id, or None if it has been noted already.

        With `read_since`, its transcript may have been read first. If so it has an id already, and that is returned.
        """
        session, words = record.session or "", words_of(record.speaker or "", record.text)
        if self._select(scope, "id = ?", record.id, index="messages_id"):
            return None
        condition = "session = ? AND words = ? AND NOT is_live AND at >= ?"
        earlier = [] if read_since is None else self._select(scope, condition, session, words, read_since)
        found = max(
            earlier, key=lambda each: each.at, default=Sighting(session, record.id, record.id, session, words, at)
        )
        found.is_live = True
        self._save(scope, found)
        return found.id

    def was_read(self, scope: Scope, session: str, line: Line) -> bool:
        """Whether a reading of the session's transcript has had this line as its own, and no earlier format has."""
        seen = self._select(scope, "session = ? AND key = ? AND is_read AND NOT is_copy", session, *_keys([line]))
        return bool(seen) and not former_ids(self._db, scope.id, session, [line])[0].id

    def identify(
        self,
        scope: Scope,
        session: str,
        lines: Sequence[Line],
        formers: Sequence[FormerId],
        *,
        may_be_live: Callable[[int], bool],
    ) -> list[Identity]:
        """Give each line its id, and note that the session has it. Call it in a transaction.

        `may_be_live` is false for the index of a line that the gate would have refused when it was said.
        """
        keys, before = _keys(lines), self._select(scope, "session = ?", session)
        own = _match(lines, keys, before, may_be_live)
        originals = self._find_originals(scope, session, lines, keys)
        taken = {each.id: each for each in before}
        identities = []
        for index, former in enumerate(formers):
            # An imported message has the id that its place gave it in the agent dir that it came from.
            line, known = lines[index], own.get(index) or taken.get(fingerprint(session, keys[index]))
            former = former._replace(id=None, own_id=None) if {former.id, former.own_id} & taken.keys() else former
            original = None if known and known.is_read else originals.get(index)
            seen = Sighting(session, keys[index], "", "", line.words, line.time, is_read=True)
            seen.is_live, seen.is_copy = bool(known and known.is_live), line.copied_from is not None
            identity = _identity(seen, line, known, original, former)
            identities.append(identity)
            seen.id, seen.home = identity.id, identity.home
            if seen != known:
                self._replace(scope, known, seen, identity.duplicate)
            is_first_copy = not (known and known.is_read) and not (original and original.session == line.copied_from)
            if line.copied_from and is_first_copy:  # When the origin's transcript is read, it must find this id.
                self._save(scope, Sighting(line.copied_from, seen.id, seen.id, seen.home, line.words, line.time))
        self._add_owners(scope, session, identities)
        return identities

    def shared_ids(self, scope: Scope, sessions: Collection[str]) -> set[str]:
        """The ids of the messages that may have been said in these sessions, but are stored under another."""
        condition = "session IN (SELECT value FROM json_each(?)) AND NOT is_copy"
        seen = self._select(scope, condition, json.dumps(list(sessions)))
        owners = self._owners(scope, {each.id for each in seen if each.home not in sessions})
        return {id for id, (owned_by, _) in owners.items() if not owned_by.isdisjoint(sessions)}

    def missing_ids(self, scope: Scope, session: str, present: set[str], *, before: float) -> list[str]:
        """The ids of the messages that only this session has had, and that its transcript no longer has."""
        seen = self._select(scope, "session = ?2 AND home = ?2 AND is_read AND at < ?3", session, before)
        owners = self._owners(scope, {each.id for each in seen} - present)
        return [id for id, (_, holders) in owners.items() if holders == {session}]

    def _find_originals(
        self, scope: Scope, session: str, lines: Sequence[Line], keys: Sequence[str]
    ) -> dict[int, Sighting]:
        """By index, the sightings in other sessions of the lines that are copies."""
        originals: dict[int, Sighting] = {}
        for origin in {line.copied_from for line in lines if line.copied_from}:
            indexes = [index for index, line in enumerate(lines) if line.copied_from == origin]
            theirs = self._select(scope, "session = ?", origin)
            found = _match([lines[index] for index in indexes], [keys[index] for index in indexes], theirs, None)
            originals |= {indexes[position]: each for position, each in found.items()}
        # A file need not say that it starts with copies. The host's ids show it.
        condition = "key IN (SELECT value FROM json_each(?)) AND session != ?"
        same_place = self._select(scope, condition, json.dumps(keys), session, index="messages_key")
        elsewhere = {(each.key, each.words): each for each in same_place}
        for index, (line, key) in enumerate(zip(lines, keys, strict=True)):
            if (line.ref or line.copied_from is not None) and (key, line.words) in elsewhere:
                originals.setdefault(index, elsewhere[key, line.words])
            elif line.ref and line.copied_from is None and len(line.ref) < _UNIQUE_REF_CHARS:
                break  # A short id may be unique only in its file, so it counts only in a run from the start.
        return originals

    def _add_owners(self, scope: Scope, session: str, identities: Sequence[Identity]) -> None:
        owners = self._owners(scope, {each.id for each in identities})
        for identity in identities:
            identity.owners, holders = owners.get(identity.id, ({session}, {session}))
            identity.is_shared = holders != {session}
            if identity.home not in holders:  # Only an earlier format has seen it there.
                identity.owners = identity.owners | {identity.home}

    def _owners(self, scope: Scope, ids: Collection[str]) -> dict[str, tuple[set[str], set[str]]]:
        """By id, the sessions in which the message may have been said, and all that hold it.

        Two transcripts may share their start with nothing to show which was the fork. Then both own it.
        """
        rows = self._db.rows(
            "SELECT m.id, m.session, NOT is_copy, is_original FROM json_each(?2) j"
            " CROSS JOIN messages m INDEXED BY messages_id ON m.scope = ?1 AND m.id = j.value"
            " LEFT JOIN sessions s ON s.scope = ?1 AND s.id = m.session",
            scope.id,
            json.dumps(list(ids)),
        )
        holders, claimants, sure = (defaultdict[str, set[str]](set) for _ in range(3))
        for id, session, claims, is_original in rows:
            holders[id].add(session)
            if claims:
                (sure if is_original else claimants)[id].add(session)
        return {id: (sure[id] or claimants[id], holders[id]) for id in holders}

    def _select(self, scope: Scope, condition: str, *parameters: object, index: str = "") -> list[Sighting]:
        """Unless it is given the `index`, SQLite goes through all of the scope by the primary key."""
        columns = "session, key, id, home, words, at, is_read, is_live, is_copy"
        table = f"messages INDEXED BY {index}" if index else "messages"
        rows = self._db.rows(f"SELECT {columns} FROM {table} WHERE scope = ? AND {condition}", scope.id, *parameters)
        return [Sighting(*row) for row in rows]

    def _save(self, scope: Scope, sighting: Sighting) -> None:
        self._db.rows("REPLACE INTO messages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", scope.id, *vars(sighting).values())

    def _replace(self, scope: Scope, old: Sighting | None, new: Sighting, duplicate: str | None) -> None:
        if old:
            self._db.rows(
                "DELETE FROM messages WHERE scope = ? AND session = ? AND key = ?", scope.id, old.session, old.key
            )
        if duplicate:
            query = "UPDATE messages INDEXED BY messages_id SET id = ?, home = ? WHERE scope = ? AND id = ?"
            self._db.rows(query, new.id, new.home, scope.id, duplicate)
        self._save(scope, new)


def _identity(
    seen: Sighting, line: Line, known: Sighting | None, original: Sighting | None, former: FormerId
) -> Identity:
    """`known` is this session's earlier sighting of the line, and `original` is another session's."""
    own = other = None
    if known:
        own = known.id, known.home
    elif former.own_id:
        own = former.own_id, seen.session
    if original:
        other = original.id, original.home
    elif former.id and former.session and not known:
        other = former.id, former.session
    if found := [each for each in ((other, own) if seen.is_copy else (own, other)) if each]:
        (id, home), (last_id, _) = found[0], found[-1]
        identity = Identity(id, home, duplicate=last_id if last_id != id else None)
        identity.is_new = bool(known and known.is_read and known.words != line.words)
        was_seen_here = (known.is_read or known.is_live) if known else not original and home == seen.session
        identity.is_second_hand = not was_seen_here
    else:
        identity = Identity(fingerprint(seen.session, seen.key), line.copied_from or seen.session, is_new=True)
    identity.aliases, identity.is_withheld, identity.is_live = former.aliases, former.is_withheld, seen.is_live
    return identity


def _keys(lines: Sequence[Line]) -> list[str]:
    """Where each line stands. Lines that no id or time tells apart have only their words and their order."""
    places = [(line.role, line.ref, line.time if line.has_time else None) for line in lines]
    sharing, numbers, keys = Counter(places), Counter[str](), []
    for line, place in zip(lines, places, strict=True):
        key = fingerprint(*place)
        if sharing[place] > 1 or not (line.ref or line.has_time):
            key = fingerprint(key, line.words)
            numbers[key] += 1
            key = fingerprint(key, numbers[key])
        keys.append(key)
    return keys


def _match(
    lines: Sequence[Line], keys: Sequence[str], sightings: Iterable[Sighting], may_be_live: Callable[[int], bool] | None
) -> dict[int, Sighting]:
    """By index, the sighting that each line has: by its place, or else the nearest in time with its words.

    `may_be_live` is None if the lines are copies of these sightings, and so may stand anywhere.
    """
    by_key = {each.key: each for each in sightings}
    matched = {index: by_key.pop(key) for index, key in enumerate(keys) if key in by_key}
    unmatched: defaultdict[str, list[int]] = defaultdict(list)
    for index, line in enumerate(lines):
        if index not in matched:
            unmatched[line.words].append(index)
    for sighting in sorted(by_key.values(), key=lambda each: each.at):
        choices = unmatched.get(sighting.words, [])
        if may_be_live and sighting.is_read:
            choices = [index for index in choices if lines[index].time == sighting.at]
        elif may_be_live and sighting.is_live:
            choices = list(filter(may_be_live, choices))
        if choices:
            nearest = min(choices, key=lambda index: abs(lines[index].time - sighting.at))
            unmatched[sighting.words].remove(nearest)
            matched[nearest] = sighting
    return matched
