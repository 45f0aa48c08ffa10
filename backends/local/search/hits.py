"""From ranked passages to hits: drop near-copies, put newer statements first, and fit the budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from afterword._records import Query, Record, has_metadata
from afterword._text.strings import estimate_tokens
from afterword._types import Hit
from afterword.backends.local.prose import split
from afterword.backends.local.search.changes import (
    Successors,
    is_statement,
    may_update,
    tells_of_a_change,
)
from afterword.backends.local.search.index import NOWHERE
from afterword.backends.local.store.passages import Passage
from afterword.backends.local.words import STOP_WORDS

_NEAR_COPY_OVERLAP = 0.85
# A hit is compared with this many of the best hits, if their scores are close, to find a newer one on its subject.
_COMPARED_HITS, _CLOSE_SCORE = 20, 4.5


@dataclass
class Found:
    passage: Passage
    score: float
    superseded: bool = False
    place: int = NOWHERE  # among the candidates

    @cached_property
    def order(self) -> tuple[float, int]:
        """In time, and then in the store."""
        return self.passage.record.at.timestamp(), self.passage.seq

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(map(str.lower, self.passage.words))


def newer_first(found: Sequence[Found], ranked: Sequence[Found], query: Query, successors: Successors) -> list[Found]:
    """Put whatever updates a hit just before that hit: one of `ranked`, or a note that the query did not even find."""
    ordered: dict[Passage, Found] = {}
    for hit in found:
        hit.superseded = bool(successors.id_for(hit.passage))
        successor = successors.latest(hit.passage) if hit.superseded else None
        for each in [*_updates_of(hit, successor, ranked, query), hit]:
            if each.passage not in ordered:
                each.score = max(each.score, hit.score)
                ordered[each.passage] = each
    return list(ordered.values())


def _updates_of(hit: Found, successor: Passage | None, ranked: Sequence[Found], query: Query) -> list[Found]:
    """The note that supersedes the hit, or else the other hits that say something newer on its subject."""
    if successor and _is_wanted(successor.record, query):
        return [other for other in ranked if other.passage.seq == successor.seq] or [Found(successor, hit.score)]
    later = (other for other in ranked[:_COMPARED_HITS] if other.order > hit.order)
    newer = [other for other in later if may_update(other.passage, hit.passage)]
    close = [other for other in newer if other.score > hit.score - _allowance(other.passage)]
    return sorted(close, key=lambda other: other.order, reverse=True)


def _allowance(newer: Passage) -> float:
    """A statement that tells of a change often leaves out some of the subject's words, and so scores lower."""
    return 2 * _CLOSE_SCORE if tells_of_a_change(newer) else _CLOSE_SCORE


def _is_wanted(record: Record, query: Query) -> bool:
    return not (query.until and record.at >= query.until) and has_metadata(record.metadata, query.where)


def without_near_copies(ranked: Iterable[Found], limit: int) -> list[Found]:
    found: list[Found] = []
    for new in ranked:
        if not any(_is_near_copy(new, other) for other in found):
            found.append(new)
        if len(found) == limit:
            break
    return found


def _is_near_copy(one: Found, other: Found) -> bool:
    """Two passages that differ in a number, a negation or the thing that they name state different facts."""
    shared = len(one.words & other.words)
    if shared < _NEAR_COPY_OVERLAP * (len(one.words) + len(other.words) - shared):
        return False
    if one.words == other.words:
        return bool(one.words) or one.passage.text == other.passage.text
    # "t" is what remains of "n't" after tokenising.
    if any(word[-1].isdigit() or word in ("not", "never", "t") for word in one.words ^ other.words):
        return False
    both_have_unique_words = one.words - other.words - STOP_WORDS and other.words - one.words - STOP_WORDS
    return not (both_have_unique_words and is_statement(one.passage.record) and is_statement(other.passage.record))


def within_budget(found: Sequence[Found], max_tokens: int) -> list[Hit]:
    """The best hit is cut to fit if it must be. A later one that does not fit is skipped."""
    hits: list[Hit] = []
    all_fit = 2 * sum(len(each.passage.text.encode()) for each in found) < max_tokens  # This spares estimating.
    for each in found:
        text = each.passage.text
        size = 0 if all_fit else estimate_tokens(text)
        if size > max_tokens and not hits:
            text, size = split(text, max(max_tokens - 3, 1), estimate_tokens)[0].rstrip() + "…", max_tokens
        if size <= max_tokens:
            max_tokens -= size
            hit = each.passage.record.as_hit(round(each.score, 3))
            hits.append(replace(hit, text=text, superseded=each.superseded))
    return hits
