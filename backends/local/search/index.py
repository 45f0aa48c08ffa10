"""One project's passages as arrays in memory, kept in step with the database by reading only what is new."""

import math
import threading
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from afterword._system.cached import cached_property
from afterword._types import Metadata
from afterword.backends.local.search import pages
from afterword.backends.local.search.pages import NOWHERE as NOWHERE
from afterword.backends.local.search.pages import Role as Role
from afterword.backends.local.search.pages import sign_words
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import INDEX_PAGE, NO_MODEL, LatestChanges

Floats = NDArray[np.float32]
Positions = NDArray[np.intp]
Mask = NDArray[np.bool_]

_CACHED_TERMS = 4096
_SMALL_SHARE = 50  # All users share the keyword index. With under a fiftieth of it, reading one's own rows is quicker.
# A process that has asked for this many vectors is no hook. It will search again, so it reads them all.
_MOST_VECTORS_ON_DEMAND = 2500
_COLUMNS: dict[str, Any] = {
    **dict.fromkeys(("id", "record", "start", "before", "after", "session", "speaker"), np.intp),
    **dict.fromkeys(("turn", "last_reply", "action", "slot"), np.intp),
    **dict.fromkeys(("alive", "embedded", "needs_vector", "asks", "has_work"), np.bool_),
    "role": np.int8,
    "size": np.float32,
    "epoch": np.float64,
}


class Overview(NamedTuple):
    """What every search needs to know of all the passages. The first three are positions."""

    actions: Positions
    history: Positions  # the repository's commits
    session_commits: Positions  # the first passage of each
    length_factors: Floats  # BM25's, with k1 = 1.2, b = 0.3 and a term frequency of 1


class Index:
    """One project's passages as arrays.

    A passage's position is its row in every array. `before` and `after` link it to its neighbours in a session.

    A turn is a prompt and all that follows it until the next, and `turn` is the position of its first passage. At that
    position, `last_reply` is where the turn's final reply starts, and `has_work` says whether the agent did more than
    reply once. Equal actions have the same number in `action`.

    Packed pages give only the signs of each vector. The vector itself is read when it is needed, into the row `slot`.

    Hold `lock` from `refresh` until the arrays have been read.
    """

    def __init__(self, store: Store, model: str) -> None:
        self.lock = threading.RLock()
        self.count = 0
        self.speakers: dict[str, int] = {}
        self.store, self._model = store, model
        self._columns = {name: np.zeros(0, kind) for name, kind in _COLUMNS.items()}
        self._vectors = np.zeros((0, 0), np.int8)
        self._vector_count = self._read_on_demand = 0
        self._signs = np.zeros((0, 0), np.uint64)
        self.sessions: dict[str, int] = {}
        self._session_ends: dict[int, int] = {}
        self._postings: LRUCache[str, tuple[int, Positions]] = LRUCache(_CACHED_TERMS)
        self._seen, self._views = LatestChanges(), self._columns.copy()

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._views[column]

    @cached_property
    def overview(self) -> Overview:
        is_commit, in_session, size = self["role"] == Role.COMMIT, self["session"] != NOWHERE, self["size"]
        return Overview(
            actions=np.flatnonzero(self["role"] == Role.ACTION),
            history=np.flatnonzero(is_commit & ~in_session),
            session_commits=np.flatnonzero(is_commit & in_session & (self["start"] == 0)),
            length_factors=2.2 / (1 + 1.2 * (0.7 + 0.3 * size / max(size.mean(), 1))),
        )

    @property
    def has_vectors(self) -> bool:
        return self._signs.size > 0

    @property
    def session_count(self) -> int:
        return len(self.sessions)

    def refresh(self, *, with_vectors: bool) -> None:
        """Read what has changed in the database, by this process or by another."""
        with self.store.transaction(write=False):
            latest, seen = self.store.passages.latest_changes(), self._seen
            if latest.removed > seen.removed:
                self._drop_removed(seen.removed)
            if latest.passages > seen.passages:
                self._add_passages(seen.passages)
            self._seen = replace(latest, vectors=seen.vectors)
            if with_vectors and latest.vectors > seen.vectors:
                self._read_vectors(self.waiting())
                self._seen = latest

    def waiting(self) -> Positions:
        """The passages that are not known to have a vector yet."""
        return np.flatnonzero(self["alive"] & self["needs_vector"] & ~self["embedded"])

    def step(self, direction: Literal["before", "after"], positions: Positions) -> Positions:
        return np.where(positions == NOWHERE, NOWHERE, self[direction][positions])

    def rough_similarity(self, vector: Floats) -> Floats:
        """Estimate every passage's cosine similarity to a vector from the number of signs that differ.

        This is fast because it reads only one bit for each dimension, which is 48 bytes with the default model.
        """
        differing = np.zeros(self.count, np.uint16)
        for column, word in zip(self._signs[: self.count].T, sign_words(vector[None])[0], strict=True):
            differing += np.bitwise_count(column ^ word)
        angles: Floats = differing * np.float32(np.pi / len(vector))
        np.cos(angles, out=angles)
        return angles

    def similarity(self, vector: Floats, positions: Positions) -> Floats:
        """The cosine similarity, which means nothing for a passage that is not `embedded`."""
        unread = positions[(self["slot"][positions] == NOWHERE) & self["embedded"][positions]]
        if unread.size:
            self._read_on_demand += len(unread)
            if self._read_on_demand > _MOST_VECTORS_ON_DEMAND:
                unread = np.flatnonzero((self["slot"] == NOWHERE) & self["embedded"])
            self._read_vectors(np.unique(unread))
        if not self._vector_count:
            return np.zeros(len(positions), np.float32)
        # A row at a time. For a whole matrix, BLAS would start threads that busy-wait and slow down the embedder.
        products: Floats = np.vecdot(self._vectors.take(self["slot"][positions], axis=0).astype(np.float32), vector)
        return products / np.float32(byte_scale(len(vector)))

    def containing(self, term: str) -> Positions:
        """The positions of the passages that contain a term.

        FTS5 only lists them, because scoring them with numpy is much faster than its `bm25()`.
        """
        known_up_to, positions = self._postings.get(term, (0, np.zeros(0, np.intp)))
        if known_up_to < self._seen.passages:
            passages = self.store.passages
            is_small_share = self.count * _SMALL_SHARE < self._seen.passages - known_up_to
            ids_with_term = passages.own_ids_with_term if is_small_share else passages.ids_with_term
            listed = ids_with_term(term, after=known_up_to, up_to=self._seen.passages)
            if listed:
                positions = np.concatenate([positions, self._locate(np.fromstring(listed, np.intp, sep=","))[0]])
        self._postings[term] = self._seen.passages, positions
        return positions.compress(self["alive"][positions])

    def has_metadata(self, where: Metadata) -> Mask:
        """A mask of the passages whose records have all of this metadata."""
        return np.isin(self["id"], self.store.passages.ids_with_metadata(where))

    def _locate(self, ids: Positions) -> tuple[Positions, Mask]:
        """The positions of those ids that are in this index, and a mask over `ids` that marks them."""
        positions = np.minimum(np.searchsorted(self["id"], ids), self.count - 1)
        found = self["id"][positions] == ids if self.count else np.zeros(len(ids), np.bool_)
        return positions[found], found

    def _add_passages(self, after: int) -> None:
        passages, batches, own_after = self.store.passages, list[pages.Batch](), after
        if not after:
            for page in passages.pages(max(self._model, NO_MODEL, key=passages.packed_up_to)):
                batches.append(pages.unpack(page))
                own_after = page.last
        for scope, last in zip(self.store.scopes, (own_after, after), strict=True):
            while rows := passages.added_after(last, scope):
                batches.append(pages.of_rows(rows))
                last = rows[-1].id
        if batches:
            self._append(batches)

    def _append(self, batches: list[pages.Batch]) -> None:
        start, ids = self.count, np.concatenate([batch.facts["id"] for batch in batches])
        self._grow(start + len(ids))
        self["id"][start:] = np.sort(ids, kind="stable")  # Global notes lie between the project's own passages.
        self["alive"][start:], self["slot"][start:] = True, NOWHERE
        for facts, speakers, sessions, signs in batches:
            positions = np.searchsorted(self["id"], facts["id"])
            for name in pages.FACTS.names or ():
                self[name][positions] = facts[name]
            for name, names, known in (("speaker", speakers, self.speakers), ("session", sessions, self.sessions)):
                numbers = np.array([*(known.setdefault(each, len(known)) for each in names), NOWHERE])
                self[name][positions] = numbers[facts[name]]
            if signs.size:
                self._set_signs(positions[facts["needs_vector"]], signs)
        by_session = start + np.argsort(self["session"][start:], kind="stable")
        self._link(by_session)
        self._group_into_turns(by_session)

    def _link(self, new: Positions) -> None:
        """An action knows what came before it, but is nobody's neighbour: a run of them would part an exchange."""
        sessions = self["session"][new]
        is_linked = (sessions != NOWHERE) & (self["role"][new] != Role.ACTION)
        numbers, starts, counts = np.unique(sessions, return_index=True, return_counts=True)
        earlier_ends = np.repeat([self._session_ends.get(each, NOWHERE) for each in numbers.tolist()], counts)
        ends = _latest(new, is_linked, sessions, otherwise=earlier_ends)
        before = np.roll(ends, 1)
        before[starts] = earlier_ends[starts]
        self._session_ends.update(zip(numbers.tolist(), ends[starts + counts - 1].tolist(), strict=True))
        self["before"][new], self["after"][new] = before, NOWHERE
        is_linked &= before != NOWHERE
        self["after"][before[is_linked]] = new[is_linked]

    def _group_into_turns(self, new: Positions) -> None:
        role, record, turn, last_reply = self["role"], self["record"], self["turn"], self["last_reply"]
        before, has_work = self["before"][new], self["has_work"]
        opens_message = record[new] != record[before]
        is_prompt, follows_prompt = ((role[each] == Role.SAID) | (role[each] == Role.RELAYED) for each in (new, before))
        # What a person pastes along with their own words is part of the same prompt.
        continues_prompt = follows_prompt & (role[new] != role[before])
        opens_turn = (before == NOWHERE) | (is_prompt & opens_message & ~continues_prompt)
        sessions = self["session"][new]
        opens_turn[1:] &= (sessions[1:] != NOWHERE) | (record[new[1:]] != record[new[:-1]])  # a long note or commit
        # A session's first new passage may go on with a turn that was read earlier.
        is_first = np.diff(sessions, prepend=NOWHERE - 1) != 0
        turn[new] = _latest(np.where(opens_turn, new, turn[before]), opens_turn | is_first, sessions, otherwise=new)
        last_reply[new], has_work[new] = NOWHERE, False
        replies = new[(role[new] == Role.REPLY) & (opens_message | opens_turn)]
        turns, earlier = turn[replies], last_reply[turn[replies]]
        np.maximum.at(last_reply, turns, replies)
        has_work[turns[(last_reply[turns] != replies) | ((earlier != NOWHERE) & self["alive"][earlier])]] = True
        has_work[turn[new[role[new] >= Role.NARRATION]]] = True

    def _drop_removed(self, after: int) -> None:
        if not self.count:
            return
        ids = np.array(self.store.passages.removed_after(after), np.intp)
        for position in self._locate(ids)[0]:
            self["alive"][position] = False
            if self["role"][position] == Role.ACTION:
                continue
            earlier, later = self["before"][position], self["after"][position]
            if earlier != NOWHERE:
                self["after"][earlier] = later
            if later != NOWHERE:
                self["before"][later] = earlier
            elif self["session"][position] != NOWHERE:
                self._session_ends[int(self["session"][position])] = int(earlier)

    def _read_vectors(self, positions: Positions) -> None:
        for start in range(0, len(positions), INDEX_PAGE):
            page = positions[start : start + INDEX_PAGE]
            self["embedded"][page] = False  # One may have been forgotten since the last refresh.
            if not (found := self.store.passages.vectors(self["id"][page].tolist(), self._model)):
                continue
            vectors = np.frombuffer(b"".join(found.values()), np.int8).reshape(len(found), -1)
            used, needed = self._vector_count, self._vector_count + len(found)
            if needed > len(self._vectors):
                capacity = needed + max(len(positions) - start, needed // 2)
                self._vectors = _enlarged(self._vectors if used else vectors, capacity, used)
            self._vectors[used:needed], self._vector_count = vectors, needed
            read = np.searchsorted(self["id"], list(found))
            self["slot"][read] = np.arange(used, needed)
            self._set_signs(read, sign_words(vectors))

    def _set_signs(self, positions: Positions, signs: NDArray[np.uint64]) -> None:
        if not self._signs.size:
            self._signs = np.zeros((len(self._columns["id"]), signs.shape[1]), np.uint64, order="F")
        self._signs[positions], self["embedded"][positions] = signs, True

    def _grow(self, count: int) -> None:
        if count > len(self._columns["id"]):
            capacity = count + count // 2 + 64  # Spare capacity uses no memory until it is written to.
            for name, column in self._columns.items():
                self._columns[name] = _enlarged(column, capacity, self.count)
            self._signs = _enlarged(self._signs, capacity, self.count, order="F")
        self.count, self._views = count, {name: column[:count] for name, column in self._columns.items()}
        vars(self).pop("overview", None)


def _latest(values: Positions, counts: Mask, sessions: Positions, *, otherwise: Positions) -> Positions:
    """At each place, the last value up to there that `counts` in the same session. `sessions` is sorted."""
    places = np.maximum.accumulate(np.where(counts, np.arange(len(values)), NOWHERE))
    return np.where((places != NOWHERE) & (sessions[places] == sessions), values[places], otherwise)


def byte_scale(dimensions: int) -> float:
    """The factor that scales five standard deviations of a unit vector's components to the range of a signed byte."""
    return 127 / 5 * math.sqrt(dimensions)


def _enlarged(array: NDArray[Any], capacity: int, used: int, order: Literal["C", "F"] = "C") -> NDArray[Any]:
    larger = np.zeros((capacity, *array.shape[1:]), array.dtype, order)
    larger[:used] = array[:used]
    return larger
