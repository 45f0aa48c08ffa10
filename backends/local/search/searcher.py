"""From a query to hits: rank the candidates, drop near-copies, put newer statements first, and fit the budget."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from afterword._records import Query, Record, has_metadata
from afterword._text.sanitize import now
from afterword._text.strings import estimate_tokens, shorten_middle
from afterword._types import Hit
from afterword.backends.local.models.embedder_loader import EmbedderLoader
from afterword.backends.local.prose import split
from afterword.backends.local.search import automatic, ranking
from afterword.backends.local.search.automatic import Prompt
from afterword.backends.local.search.by_time import latest_session_span, passages_of_the_time
from afterword.backends.local.search.candidates import Match, choose, eligible_for
from afterword.backends.local.search.changes import Successors, is_newer_on_same_subject, is_statement
from afterword.backends.local.search.embedding import EmbeddingBacklog
from afterword.backends.local.search.excerpt import with_context
from afterword.backends.local.search.index import NOWHERE, Floats, Index, Positions, Role, byte_scale
from afterword.backends.local.search.plain_text import plain_text
from afterword.backends.local.search.question import Question, understand
from afterword.backends.local.search.signals import Candidates, measure
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import Passage
from afterword.backends.local.words import STOP_WORDS, overlap, whole_terms

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedder

# A search first embeds the new passages if there are no more than this. Automatic recall has the lower limit, because a
# turn is waiting for it.
_MOST_EMBEDDED_FOR_A_TURN, _MOST_EMBEDDED_FOR_A_SEARCH = 32, 200
_QUERY_CHARS = 2000
_LOOKED_AT_FOR_A_TURN = 8
_NEAR_COPY_OVERLAP = 0.85
# A hit is compared with this many of the best hits, if their scores are close, to find a newer one on its subject.
_COMPARED_HITS, _CLOSE_SCORE = 20, 4.5
_LONGEST_CHAIN = 20
# `similar_notes` needs at least this cosine similarity, or this share of terms in common.
_CLOSE_MEANING, _CLOSE_WORDING = 0.25, 0.25


@dataclass
class _Found:
    passage: Passage
    score: float
    superseded: bool = False
    place: int = NOWHERE  # among the candidates

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(map(str.lower, self.passage.words))


class Searcher:
    def __init__(self, store: Store, loader: EmbedderLoader, backlog: EmbeddingBacklog, profile: str) -> None:
        self._store, self._loader, self._backlog = store, loader, backlog
        self._is_assistant = profile == "assistant"
        self._index = Index(store, loader.name)

    def search(self, query: Query) -> list[Hit]:
        query = replace(query, text=shorten_middle(query.text, _QUERY_CHARS))
        question = self._understand(query)
        if not question:
            return []
        found = self._ranked(query, question) if question.has_topic else self._of_the_time(query, question)
        return _within_budget(found[: query.limit], query.max_tokens)

    def candidates(self, query: Query, question: Question | None = None) -> Candidates | None:
        index = self._index
        if not (question := question or self._understand(query)):
            return None
        embedder = self._embedder_for(query)
        embedding = embedder.embed([plain_text(question.subject)])[0] if embedder else None
        with index.lock:
            if embedder:
                index.refresh(with_vectors=True)
            eligible = eligible_for(query, index)
            if question.names_latest_session and not question.spans:
                question = replace(question, spans=latest_session_span(query, index, eligible))
            match = Match.of(question, embedding if index.has_vectors else None, index)
            choice = choose(query, match, eligible)
            return measure(match, choice, self._token_signs) if choice.positions.size else None

    def similar_notes(self, text: str, count: int) -> list[Hit]:
        """The current notes that are most like a text. They need not be as close to it as a search requires."""
        stored = self._store.notes.all()
        notes = [note for note in stored if not (note.superseded_by or note.merged_into or note.hidden)]
        words = whole_terms(text)
        shared = {note.id: overlap(words, whole_terms(note.text)) for note in notes}
        closeness = {id: share for id, share in shared.items() if share >= _CLOSE_WORDING}
        if notes and (embedder := self._loader.get(download=False)):
            self._backlog.embed_if_few(embedder, _MOST_EMBEDDED_FOR_A_TURN)
            vector = embedder.embed([text[:_QUERY_CHARS]])[0].vector
            for id, packed in self._store.passages.note_vectors(self._loader.name).items():
                similarity = float(np.frombuffer(packed, np.int8) @ vector) / byte_scale(len(vector))
                if similarity >= _CLOSE_MEANING:
                    closeness[id] = closeness.get(id, 0) + similarity
        closest = sorted((note for note in notes if note.id in closeness), key=lambda note: -closeness[note.id])
        return [note.to_record().as_hit(round(closeness[note.id], 3)) for note in closest[:count]]

    def _token_signs(self, passages: Sequence[int]) -> list[bytes]:
        return self._store.passages.token_signs(passages, self._loader.name)

    def _understand(self, query: Query) -> Question | None:
        """None if there is nothing to search."""
        with self._index.lock:
            self._index.refresh(with_vectors=False)
            return understand(query.text, self._index.speakers, now()) if self._index.count else None

    def _embedder_for(self, query: Query) -> Embedder | None:
        """None after a backfill, until most of it is embedded: a few vectors would only favour the oldest passages."""
        if query.budget == "low" or self._loader.is_disabled:
            return None
        most = _MOST_EMBEDDED_FOR_A_TURN if query.automatic else _MOST_EMBEDDED_FOR_A_SEARCH
        if self._backlog.exceeds(max(most, self._index.count // 3)):
            return None
        if embedder := self._loader.get(download=not query.automatic):
            self._backlog.embed_if_few(embedder, most)
        return embedder

    def _of_the_time(self, query: Query, question: Question) -> list[_Found]:
        index = self._index
        if query.automatic:
            if not automatic.asks_what_happened(query.text):
                return []
            query = replace(query, limit=min(query.limit, automatic.most_hits(Prompt.ABOUT_THE_PAST)))
        with index.lock:
            ids = index["id"][passages_of_the_time(query, question, index, eligible_for(query, index))][
                : query.limit
            ].tolist()
        passages, successors = self._store.passages.by_id(ids), Successors(self._store)
        shown = [with_context(passages[id]) for id in ids if id in passages]
        return [_Found(each, len(shown) - rank, bool(successors.id_for(each))) for rank, each in enumerate(shown)]

    def _ranked(self, query: Query, question: Question) -> list[_Found]:
        candidates = self.candidates(query, question)
        if not candidates:
            return []
        places, scores = ranking.in_order(candidates, ranking.relevant(candidates))
        if not query.automatic:
            found = _without_near_copies(self._read(candidates, places, scores, query.limit + 2), query.limit)
            return self._newer_first(found, query)
        prompt = Prompt.ABOUT_THE_PAST if self._is_assistant else automatic.kind_of(query.text)
        found = _without_near_copies(self._worth_injecting(prompt, candidates, places, scores), query.limit)
        return self._newer_first(found, query)[: automatic.most_hits(prompt)]

    def _worth_injecting(
        self, prompt: Prompt, candidates: Candidates, places: Positions, scores: Floats
    ) -> Iterator[_Found]:
        """Only the best few are looked at, and any note, since messages on its subject may outrank it."""
        is_looked_at = (np.arange(len(places)) < _LOOKED_AT_FOR_A_TURN) | (candidates.roles[places] == Role.NOTE)
        for found in self._read(candidates, places[is_looked_at], scores[is_looked_at], len(places)):
            if automatic.is_worth_injecting(prompt, found.passage, candidates, found.place):
                yield found

    def _read(self, candidates: Candidates, places: Positions, scores: Floats, page_size: int) -> Iterator[_Found]:
        for start in range(0, len(places), max(page_size, 1)):
            page = places[start : start + page_size]
            ids = candidates.ids[page].tolist()
            passages = self._store.passages.by_id(ids)
            for id, place, score in zip(ids, page.tolist(), scores[start:].tolist(), strict=False):
                if id in passages:
                    yield _Found(with_context(passages[id]), score, place=place)

    def _newer_first(self, found: list[_Found], query: Query) -> list[_Found]:
        """Put whatever updates a hit just before that hit, even if the query did not find the update."""
        ordered: dict[Passage, _Found] = {}
        successors = Successors(self._store)
        for hit in found:
            hit.superseded = bool(successors.id_for(hit.passage))
            successor = self._latest_successor(hit.passage, successors) if hit.superseded else None
            for each in [*_updates_of(hit, successor, found, query), hit]:
                if each.passage not in ordered:
                    each.score = max(each.score, hit.score)
                    ordered[each.passage] = each
        return list(ordered.values())

    def _latest_successor(self, passage: Passage, successors: Successors) -> Passage | None:
        """The last note in a chain of replacements. Imported notes could form a loop, so the chain is bounded."""
        latest = None
        for _ in range(_LONGEST_CHAIN):
            id = successors.id_for(latest or passage)
            successor = self._store.passages.whole_record(id) if id else None
            if not successor:
                break
            latest = successor
        return latest


def _updates_of(hit: _Found, successor: Passage | None, found: list[_Found], query: Query) -> list[_Found]:
    """The note that supersedes the hit, or else the other hits that say something newer on its subject."""
    if successor and _is_wanted(successor.record, query):
        return [other for other in found if other.passage.seq == successor.seq] or [_Found(successor, hit.score)]
    close = [other for other in found[:_COMPARED_HITS] if other.score > hit.score - _CLOSE_SCORE]
    newer = [other for other in close if is_newer_on_same_subject(other.passage, hit.passage)]
    return sorted(newer, key=lambda other: (other.passage.record.at, other.passage.seq), reverse=True)


def _is_wanted(record: Record, query: Query) -> bool:
    return not (query.until and record.at >= query.until) and has_metadata(record.metadata, query.where)


def _without_near_copies(ranked: Iterable[_Found], limit: int) -> list[_Found]:
    found: list[_Found] = []
    for new in ranked:
        if not any(_is_near_copy(new, other) for other in found):
            found.append(new)
        if len(found) == limit:
            break
    return found


def _is_near_copy(one: _Found, other: _Found) -> bool:
    """Two passages that differ in a number, a negation or the thing that they name state different facts."""
    if one.words == other.words:
        return bool(one.words) or one.passage.text == other.passage.text
    if len(one.words & other.words) < _NEAR_COPY_OVERLAP * len(one.words | other.words):
        return False
    # "t" is what remains of "n't" after tokenising.
    if any(word[-1].isdigit() or word in ("not", "never", "t") for word in one.words ^ other.words):
        return False
    both_have_unique_words = one.words - other.words - STOP_WORDS and other.words - one.words - STOP_WORDS
    return not (both_have_unique_words and is_statement(one.passage.record) and is_statement(other.passage.record))


def _within_budget(found: Sequence[_Found], max_tokens: int) -> list[Hit]:
    """The best hit is cut to fit if it must be. A later one that does not fit is skipped."""
    hits: list[Hit] = []
    for each in found:
        text = each.passage.text
        size = estimate_tokens(text)
        if size > max_tokens and not hits:
            text, size = split(text, max(max_tokens - 3, 1), estimate_tokens)[0].rstrip() + "…", max_tokens
        if size <= max_tokens:
            max_tokens -= size
            hit = each.passage.record.as_hit(round(each.score, 3))
            hits.append(replace(hit, text=text, superseded=each.superseded))
    return hits
