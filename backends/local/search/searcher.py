"""From a query to hits: rank the candidates, drop near-copies, put newer statements first, and fit the budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from afterword._records import Query, Record, has_metadata
from afterword._text.sanitize import now
from afterword._text.strings import estimate_tokens, shorten_middle
from afterword._types import Hit
from afterword.backends.local.models.embedder_loader import EmbedderLoader
from afterword.backends.local.prose import split
from afterword.backends.local.search import ranking
from afterword.backends.local.search.changes import Successors, is_newer_on_same_subject, is_statement
from afterword.backends.local.search.embedding import EmbeddingBacklog
from afterword.backends.local.search.index import Floats, Index, Positions, byte_scale
from afterword.backends.local.search.signals import Candidates, gather, understand
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import Passage
from afterword.backends.local.words import STOP_WORDS, overlap, tokens, whole_terms

# A search first embeds the new passages if there are no more than this. Automatic recall has the lower limit, because a
# turn is waiting for it.
_MOST_EMBEDDED_FOR_A_TURN, _MOST_EMBEDDED_FOR_A_SEARCH = 32, 512
_QUERY_CHARS = 2000
_NEAR_COPY_OVERLAP = 0.85
# A hit is compared with this many of the best hits, if their scores are close, to find a newer one on its subject.
_COMPARED_HITS, _CLOSE_SCORE = 20, 3
_LONGEST_CHAIN = 20
# `similar_notes` needs at least this cosine similarity, or this share of terms in common.
_CLOSE_MEANING, _CLOSE_WORDING = 0.25, 0.25


@dataclass
class _Found:
    passage: Passage
    score: float
    superseded: bool = False

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(tokens(self.passage.text.lower()))


class Searcher:
    def __init__(self, store: Store, loader: EmbedderLoader, backlog: EmbeddingBacklog) -> None:
        self._store, self._loader, self._backlog = store, loader, backlog
        self._index = Index(store, loader.name)

    def search(self, query: Query) -> list[Hit]:
        query = replace(query, text=shorten_middle(query.text, _QUERY_CHARS))
        candidates = self.candidates(query)
        if not candidates:
            return []
        relevant, scores = np.flatnonzero(ranking.relevant(candidates)), ranking.scores(candidates)
        order = relevant[np.lexsort((-candidates.ids[relevant], -scores[relevant]))]  # In a tie, the newer is first.
        found = self._without_near_copies(candidates, scores, order, query.limit)
        return _within_budget(self._newer_first(found, query)[: query.limit], query.max_tokens)

    def candidates(self, query: Query) -> Candidates | None:
        index = self._index
        with index.lock:
            index.refresh(with_vectors=False)
        if not index.count:
            return None
        embedder = self._loader.get(download=not query.automatic) if query.budget != "low" else None
        if embedder:
            most = _MOST_EMBEDDED_FOR_A_TURN if query.automatic else _MOST_EMBEDDED_FOR_A_SEARCH
            self._backlog.embed_if_few(embedder, most)
        question = understand(query, dict(index.speakers), embedder, now())
        with index.lock:
            if embedder:
                index.refresh(with_vectors=True)
            candidates = gather(query, question, index, self._token_signs)
        return candidates if candidates.ids.size else None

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

    def _without_near_copies(
        self, candidates: Candidates, scores: Floats, order: Positions, limit: int
    ) -> list[_Found]:
        """The best passages that are not near-copies of better ones."""
        found: list[_Found] = []
        page_size = limit + 4  # A few more than are wanted, so that one page is usually enough.
        for start in range(0, len(order), page_size):
            page = order[start : start + page_size]
            passages = self._store.passages.by_id(candidates.ids[page].tolist())
            for place in page:
                if passage := passages.get(candidates.ids[place]):
                    new = _Found(passage, float(scores[place]))
                    if not any(_is_near_copy(new, other) for other in found):
                        found.append(new)
                if len(found) == limit:
                    return found
        return found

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
