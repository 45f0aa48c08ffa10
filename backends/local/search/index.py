"""One project's passages as arrays in memory, kept in step with the database by reading only what is new."""

import math
import threading
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from afterword._types import Metadata
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import LatestChanges, PassageFacts

Floats = NDArray[np.float32]
Positions = NDArray[np.intp]
Mask = NDArray[np.bool_]

NOWHERE = -1
_NOT_A_PERSON = frozenset({"pasted", "host", "agent", "script", "tool", "system"})
_CACHED_TERMS = 4096
_SMALL_SHARE = 50  # All users share the keyword index. With under a fiftieth of it, reading one's own rows is quicker.
_COLUMNS: dict[str, Any] = {
    **dict.fromkeys(("id", "record", "start", "before", "after", "session", "speaker"), np.intp),
    **dict.fromkeys(("turn", "last_reply", "action"), np.intp),
    **dict.fromkeys(("alive", "embedded", "needs_vector", "asks", "has_work"), np.bool_),
    "role": np.int8,
    "size": np.float32,
    "epoch": np.float64,
}
_READ_COLUMNS = ("id", "record", "size", "asks", "start", "epoch", "needs_vector")  # the first fields of `PassageFacts`


class Role:
    """The part that a passage plays.

    A person's words are `SAID`, and any other prompt is `RELAYED`. `NARRATION` is a short reply before a tool call.
    """

    NOTE, SAID, RELAYED, REPLY, NARRATION, COMMIT, ACTION = range(7)


class Index:
    """One project's passages as arrays.

    A passage's position is its row in every array. `before` and `after` link it to its neighbours in a session.

    A turn is a prompt and all that follows it until the next, and `turn` is the position of its first passage. At that
    position, `last_reply` is where the turn's final reply starts, and `has_work` says whether the agent did more than
    reply once. Equal actions have the same number in `action`.

    Hold `lock` from `refresh` until the arrays have been read.
    """

    def __init__(self, store: Store, model: str) -> None:
        self.lock = threading.RLock()
        self.count = 0
        self.speakers: dict[str, int] = {}
        self.store, self._model = store, model
        self._columns = {name: np.zeros(0, kind) for name, kind in _COLUMNS.items()}
        self._vectors = np.zeros((0, 0), np.int8)
        self._signs = np.zeros((0, 0), np.uint64)
        self.sessions: dict[str, int] = {}
        self._session_ends: dict[int, int] = {}
        self._postings: LRUCache[str, tuple[int, Positions]] = LRUCache(_CACHED_TERMS)
        self._seen = LatestChanges()

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._columns[column][: self.count]

    @property
    def has_vectors(self) -> bool:
        return self._vectors.size > 0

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
                self._add_vectors(seen.vectors)
                self._seen = latest

    def waiting(self) -> Positions:
        """The ids of the passages whose vectors have not been read, and may not exist yet."""
        return self["id"].compress(self["alive"] & self["needs_vector"] & ~self["embedded"])

    def step(self, direction: Literal["before", "after"], positions: Positions) -> Positions:
        return np.where(positions == NOWHERE, NOWHERE, self[direction][positions])

    def rough_similarity(self, vector: Floats) -> Floats:
        """Estimate every passage's cosine similarity to a vector from the number of signs that differ.

        This is fast because it reads only one bit for each dimension, which is 48 bytes with the default model.
        """
        differing = np.zeros(self.count, np.uint16)
        for column, word in zip(self._signs[: self.count].T, _sign_words(vector[None])[0], strict=True):
            differing += np.bitwise_count(column ^ word)
        angles: Floats = differing * np.float32(np.pi / len(vector))
        np.cos(angles, out=angles)
        return angles

    def similarity(self, vector: Floats, positions: Positions) -> Floats:
        # einsum runs on this thread. BLAS would start threads that busy-wait and slow down the embedder.
        products: Floats = np.einsum("ij,j->i", self._vectors[positions].astype(np.float32), vector)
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
        while rows := self.store.passages.added_after(after):
            start = self.count
            self._grow(start + len(rows))
            numbers = zip(*rows, strict=True)
            for name, values in zip(_READ_COLUMNS, numbers, strict=False):
                self[name][start:] = values
            self["alive"][start:] = True
            self["role"][start:] = list(map(_role_of, rows))
            self["action"][start:] = [hash(row.action) if row.action else 0 for row in rows]
            self["speaker"][start:] = [_number_of(row.speaker, self.speakers) for row in rows]
            self["session"][start:] = [_number_of(row.session, self.sessions) for row in rows]
            self._link(start)
            self._group_into_turns(start)
            after = rows[-1].id

    def _link(self, start: int) -> None:
        """An action knows what came before it, but is nobody's neighbour: a run of them would part an exchange."""
        before = []
        is_linked = (self["session"][start:] != NOWHERE) & (self["role"][start:] != Role.ACTION)
        for offset, (session, links) in enumerate(
            zip(self["session"][start:].tolist(), is_linked.tolist(), strict=True)
        ):
            before.append(self._session_ends.get(session, NOWHERE))
            if links:
                self._session_ends[session] = start + offset
        self["before"][start:], self["after"][start:] = before, NOWHERE
        linked = start + np.flatnonzero(is_linked & (self["before"][start:] != NOWHERE))
        self["after"][self["before"][linked]] = linked

    def _group_into_turns(self, start: int) -> None:
        role, record, turn, last_reply = self["role"], self["record"], self["turn"], self["last_reply"]
        new, before = np.arange(start, self.count), self["before"][start:]
        opens_message = record[new] != record[before]
        is_prompt, follows_prompt = (np.isin(role[each], (Role.SAID, Role.RELAYED)) for each in (new, before))
        # What a person pastes along with their own words is part of the same prompt.
        continues_prompt = follows_prompt & (role[new] != role[before])
        opens_turn = (before == NOWHERE) | (is_prompt & opens_message & ~continues_prompt)
        turn[start:], last_reply[start:], self["has_work"][start:] = new, NOWHERE, False
        for position in new[~opens_turn].tolist():
            turn[position] = turn[before[position - start]]
        replies = new[(role[new] == Role.REPLY) & (opens_message | opens_turn)]
        for position, its_turn in zip(replies.tolist(), turn[replies].tolist(), strict=True):
            if last_reply[its_turn] != NOWHERE and self["alive"][last_reply[its_turn]]:
                self["has_work"][its_turn] = True
            last_reply[its_turn] = position
        self["has_work"][turn[new[np.isin(role[new], (Role.NARRATION, Role.COMMIT, Role.ACTION))]]] = True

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

    def _add_vectors(self, after: int) -> None:
        waiting = self.waiting()
        if not waiting.size:
            return
        first = int(waiting[0])
        while page := self.store.passages.vectors_after(after, self._model, from_passage=first):
            vectors = np.frombuffer(b"".join(page.vectors), np.int8).reshape(len(page.vectors), -1)
            if not self._vectors.size:
                self._vectors = np.zeros((len(self._columns["id"]), vectors.shape[1]), np.int8)
                self._signs = np.zeros((len(self._vectors), _sign_words(vectors[:1]).shape[1]), np.uint64, order="F")
            positions, found = self._locate(np.array(page.passage_ids, np.intp))
            self._vectors[positions], self._signs[positions] = vectors[found], _sign_words(vectors)[found]
            self["embedded"][positions] = True
            first = page.passage_ids[-1] + 1

    def _grow(self, count: int) -> None:
        if count > len(self._columns["id"]):
            capacity = count + count // 2 + 64  # Spare capacity uses no memory until it is written to.
            for name, column in self._columns.items():
                self._columns[name] = _enlarged(column, capacity, self.count)
            self._vectors = _enlarged(self._vectors, capacity, self.count)
            self._signs = _enlarged(self._signs, capacity, self.count, order="F")
        self.count = count


def _role_of(passage: PassageFacts) -> int:
    if passage.source != "text":
        return Role.COMMIT if passage.source == "commit" else Role.ACTION
    if passage.is_note:
        return Role.NOTE
    if passage.speaker == "assistant":
        return Role.REPLY if passage.needs_vector else Role.NARRATION
    return Role.RELAYED if passage.speaker in _NOT_A_PERSON else Role.SAID


def _number_of(name: str | None, numbers: dict[str, int]) -> int:
    return numbers.setdefault(name, len(numbers)) if name else NOWHERE


def byte_scale(dimensions: int) -> float:
    """The factor that scales five standard deviations of a unit vector's components to the range of a signed byte."""
    return 127 / 5 * math.sqrt(dimensions)


def _sign_words(vectors: NDArray[Any]) -> NDArray[np.uint64]:
    """The signs of each vector's components, packed into 64-bit words."""
    dimensions = vectors.shape[1]
    packed = np.zeros((len(vectors), math.ceil(dimensions / 64) * 8), np.uint8)
    packed[:, : math.ceil(dimensions / 8)] = np.packbits(vectors > 0, axis=1)
    return packed.view(np.uint64)


def _enlarged(array: NDArray[Any], capacity: int, used: int, order: Literal["C", "F"] = "C") -> NDArray[Any]:
    larger = np.zeros((capacity, *array.shape[1:]), array.dtype, order)
    larger[:used] = array[:used]
    return larger
