"""From a query to hits."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from afterword._backend.contract import Query
from afterword._text.sanitize import now
from afterword._text.strings import estimate_tokens, shorten_middle
from afterword._types import Hit
from afterword.backends.local.models.optional import OptionalModel
from afterword.backends.local.prose import split
from afterword.backends.local.search import ranking
from afterword.backends.local.search.changes import is_newer_on_same_subject, is_statement, successor_id
from afterword.backends.local.search.index import Floats, Index, Positions, byte_scale
from afterword.backends.local.search.signals import Candidates, gather, understand
from afterword.backends.local.search.vectors import Vectors
from afterword.backends.local.store import Store
from afterword.backends.local.store.records import to_record
from afterword.backends.local.words import STOP_WORDS, overlap, tokens, whole_terms

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedder
    from afterword.backends.local.models.reranker import Reranker

_EMBEDDED_ON_THE_SPOT = {True: 32, False: 512}  # by whether a turn is waiting
_QUERY_CHARS = 2000
_NEAR_COPY = 0.85
_CLOSE_SCORE = 3
_COMPARED, _LONGEST_CHAIN = 20, 20
_CLOSE_MEANING, _CLOSE_WORDING = 0.25, 0.25


@dataclass
class _Found:
    row: sqlite3.Row
    text: str
    score: float
    question: str = ""
    superseded: bool = False

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(tokens(self.text.lower()))


class Searcher:
    def __init__(
        self, store: Store, vectors: Vectors, embedding: OptionalModel[Embedder], reranking: OptionalModel[Reranker]
    ) -> None:
        self._store, self._vectors, self._embedding, self._reranking = store, vectors, embedding, reranking
        self._index = Index(store, embedding.name)

    def search(self, query: Query) -> list[Hit]:
        query = replace(query, text=shorten_middle(query.text, _QUERY_CHARS))
        candidates = self.candidates(query)
        if not candidates or not (eligible := np.flatnonzero(ranking.relevant(candidates))).size:
            return []
        reranker = self._reranking.get(download=not query.automatic) if query.budget == "high" else None
        scores = ranking.scores(candidates)
        order = eligible[np.lexsort((-candidates.ids[eligible], -scores[eligible]))]  # Of equals, the newer first.
        found = self._distinct(candidates, scores, order, max(query.limit, ranking.RERANKED if reranker else 0))
        if reranker and found:
            _rerank(reranker, query.text, found)
        return _within_budget(self._newer_first(found[: query.limit], query)[: query.limit], query.max_tokens)

    def candidates(self, query: Query) -> Candidates | None:
        index = self._index
        with index.lock:
            index.refresh(with_vectors=False)
        if not index.count:
            return None
        embedder = self._embedding.get(download=not query.automatic) if query.budget != "low" else None
        if embedder:
            self._vectors.embed_if_few_wait(embedder, _EMBEDDED_ON_THE_SPOT[query.automatic])
        question = understand(query, dict(index.speakers), embedder, now())
        with index.lock:
            if embedder:
                index.refresh(with_vectors=True)
            candidates = gather(query, question, index, self._vectors.signs)
        return candidates if candidates.ids.size else None

    def closest_notes(self, text: str, count: int) -> list[Hit]:
        """The current notes that are most like a text. Unlike a search, this does not ask them to be relevant."""
        notes = [
            note for note in self._store.notes.all() if not (note.superseded_by or note.merged_into or note.hidden)
        ]
        words = whole_terms(text)
        closeness = {
            note.id: shared for note in notes if (shared := overlap(words, whole_terms(note.text))) >= _CLOSE_WORDING
        }
        if notes and (embedder := self._embedding.get(download=False)):
            self._vectors.embed_if_few_wait(embedder, _EMBEDDED_ON_THE_SPOT[True])
            vector = embedder.embed([text[:_QUERY_CHARS]])[0].vector
            for id, packed in self._vectors.of_notes():
                similarity = float(np.frombuffer(packed, np.int8) @ vector) / byte_scale(len(vector))
                if similarity >= _CLOSE_MEANING:
                    closeness[id] = closeness.get(id, 0) + similarity
        closest = sorted((note for note in notes if note.id in closeness), key=lambda note: -closeness[note.id])
        return [note.to_record().as_hit(round(closeness[note.id], 3)) for note in closest[:count]]

    def _distinct(self, candidates: Candidates, scores: Floats, order: Positions, wanted: int) -> list[_Found]:
        """The best passages that are not near-copies of better ones."""
        found: list[_Found] = []
        for start in range(0, len(order), wanted + 4):
            page = order[start : start + wanted + 4]
            rows = self._passages([*candidates.ids[page].tolist(), *candidates.context[page].tolist()])
            for place in page:
                if row := rows.get(candidates.ids[place]):
                    question = rows.get(candidates.context[place])
                    entry = _Found(
                        row, row["passage"].strip(), float(scores[place]), question["passage"] if question else ""
                    )
                    if not any(_is_near_copy(entry, other) for other in found):
                        found.append(entry)
                if len(found) == wanted:
                    return found
        return found

    def _passages(self, ids: list[int]) -> dict[int, sqlite3.Row]:
        query = (
            "SELECT p.id AS passage_id, substr(text, start + 1, stop - start) AS passage, r.* FROM json_each(?) j"
            " CROSS JOIN passages p ON p.id = j.value CROSS JOIN records r ON r.seq = p.record"
            " WHERE NOT EXISTS (SELECT 1 FROM notes n WHERE n.record = r.seq AND merged_into IS NOT NULL)"
        )
        return {row["passage_id"]: row for row in self._store.db.rows(query, json.dumps(ids))}

    def _newer_first(self, found: list[_Found], query: Query) -> list[_Found]:
        """What supersedes a hit goes just before it, even if the query did not find it."""
        ordered: list[_Found] = []
        for entry in found:
            entry.superseded = bool(successor_id(self._store, entry.row))
            successor = self._latest_successor(entry.row) if entry.superseded else None
            if successor and not (query.until and successor["epoch"] >= query.until.timestamp()):
                ahead = [other for other in found if other.row["seq"] == successor["seq"]]
                ahead = ahead or [_Found(successor, successor["text"], entry.score)]
            else:
                close = (other for other in found[:_COMPARED] if other.score > entry.score - _CLOSE_SCORE)
                ahead = [other for other in close if is_newer_on_same_subject(other.row, entry.row)]
                ahead.sort(key=lambda other: (-other.row["epoch"], -other.row["seq"]))
            for each in (*ahead, entry):
                if not any(other.row["seq"] == each.row["seq"] and other.text == each.text for other in ordered):
                    each.score = max(each.score, entry.score)
                    ordered.append(each)
        return ordered

    def _latest_successor(self, row: sqlite3.Row) -> sqlite3.Row | None:
        """The last note in a chain of replacements. Imported notes could form a loop, so the chain is bounded."""
        latest = None
        for _ in range(_LONGEST_CHAIN):
            id = successor_id(self._store, latest or row)
            query = "SELECT * FROM records WHERE scope IN (?, ?) AND id = ?"
            if not id or not (rows := self._store.db.rows(query, *self._store.scopes, id)):
                break
            latest = rows[0]
        return latest


def _rerank(reranker: Reranker, query: str, found: list[_Found]) -> None:
    """The cross-encoder reads each passage with its speaker's name and the question that it answers."""
    head = found[: ranking.RERANKED]
    texts = []
    for entry in head:
        name = f"{entry.row['speaker']}: " if entry.row["speaker"] not in (None, "user", "assistant", "tool") else ""
        texts.append(f"{entry.question[-160:]} {name}{entry.text}".strip())
    logits = reranker.scores(query, texts)
    for entry, logit in zip(head, logits - logits.min(), strict=True):
        entry.score += ranking.RERANKER_WEIGHT * float(logit)
    found.sort(key=lambda entry: -entry.score)


def _is_near_copy(one: _Found, other: _Found) -> bool:
    """A different number, or a different answer to the same question, makes a different fact."""
    if one.words == other.words:
        return bool(one.words) or one.text == other.text
    if len(one.words & other.words) < _NEAR_COPY * len(one.words | other.words):
        return False
    differs = one.words ^ other.words
    if any(word[-1].isdigit() or word in ("not", "never", "t") for word in differs):
        return False
    each_has_its_own = one.words - other.words - STOP_WORDS and other.words - one.words - STOP_WORDS
    return not (each_has_its_own and is_statement(one.row) and is_statement(other.row))


def _within_budget(found: Sequence[_Found], max_tokens: int) -> list[Hit]:
    """The best hit is cut to fit if it must be. A later one that does not fit is passed over."""
    hits: list[Hit] = []
    for entry in found:
        text, size = entry.text, estimate_tokens(entry.text)
        if size > max_tokens and not hits:
            text, size = split(text, max(max_tokens - 3, 1), estimate_tokens)[0].rstrip() + "…", max_tokens
        if size <= max_tokens:
            max_tokens -= size
            hits.append(
                replace(to_record(entry.row).as_hit(round(entry.score, 3)), text=text, superseded=entry.superseded)
            )
    return hits
