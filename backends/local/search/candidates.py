"""Choose the passages that are worth measuring on every signal, by scores that are cheap to compute for all."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from afterword._records import Query
from afterword.backends.local.search.filters import matching_passages
from afterword.backends.local.search.index import NOWHERE, Floats, Index, Mask, Positions, Role
from afterword.backends.local.search.wording import Question, Span

if TYPE_CHECKING:
    from afterword.backends.local.search.embedder import Embedding

# How many passages are compared exactly with the query, and how many of those are measured on every signal.
_SHORTLIST, _SEEDS = 600, 40
_HIGH_BUDGET_FACTOR = 4
# An agent's work says the same things many times over, so the one that answers lies further down.
_AGENT_WORK_FACTOR = 2
_ACTION_DISCOUNT = 0.6  # An action is short, so one word in common gives it a high keyword score.
_DAY = 86_400
_CODE = re.compile(r"(?=.*\d)[0-9a-f]{7,}")


@dataclass(frozen=True)
class Match:
    """How every passage matches a question. `postings` has each term's share of the query, and where it occurs.

    `specificity` is how much the question's terms narrow the store down. A term that is in no passage adds 1.
    `exact` has where each of its hashes and long numbers occurs, since an embedding cannot tell those apart.
    """

    index: Index
    embedding: Embedding | None
    keywords: Floats
    terms: list[str]
    postings: list[tuple[float, Positions]]
    specificity: float
    exact: list[Positions]
    speaker: Mask
    time: Floats

    @classmethod
    def of(cls, question: Question, embedding: Embedding | None, index: Index) -> Match:
        speaker = np.zeros(index.count, np.bool_)
        for number in question.speakers:
            speaker |= index["speaker"] == number
        found = [index.containing(term) for term in question.terms]
        postings, specificity = _weighted(found, index)
        time = _timeliness(question.spans, index)
        exact = [each for term, each in zip(question.terms, found, strict=True) if _CODE.fullmatch(term)]
        keywords = _keyword_scores(postings, index)
        return cls(index, embedding, keywords, question.terms, postings, specificity, exact, speaker, time)

    def meaning(self, positions: Positions) -> Floats:
        """Similarity to the query. For a passage with no vector, it is estimated from the keyword score."""
        if not self.embedding:
            return np.zeros(len(positions), np.float32)
        similarity = self.index.similarity(self.embedding.vector, positions)
        return np.where(self.index["embedded"][positions], similarity, 0.7 * self.keywords[positions])

    def cheap_scores(self, positions: Positions) -> Floats:
        return self.keywords[positions] + self.meaning(positions)


@dataclass(frozen=True)
class Choice:
    """The candidates, in order. `turn_scores` has, at each turn's position, the best cheap score in it from 0 to 1.

    `best_in_context` is the best cheap score of a reply that the model can still see.
    """

    positions: Positions
    turn_scores: Floats
    best_in_context: float


def eligible_for(query: Query, index: Index) -> Mask:
    eligible = index["alive"]
    if query.since:
        eligible = eligible & (index["epoch"] >= query.since.timestamp())
    if query.until:
        eligible = eligible & (index["epoch"] < query.until.timestamp())
    if query.where:
        eligible = eligible & index.has_metadata(query.where)
    if (allowed := matching_passages(index.store, query)) is not None:
        eligible = eligible & np.isin(index["id"], allowed)
    return eligible


def in_context(query: Query, index: Index) -> Mask:
    """The passages that the model can still see."""
    if not (query.session in index.sessions and query.in_context_since):
        return np.zeros(index.count, np.bool_)
    is_own: Mask = index["session"] == index.sessions[query.session]
    return is_own & (index["epoch"] > query.in_context_since.timestamp())


def choose(query: Query, match: Match, eligible: Mask) -> Choice:
    """Choose the passages that are worth measuring on every signal.

    A rough scan makes a shortlist, exact similarity picks the best of those, and then their context is added.
    """
    index = match.index
    seen = eligible & in_context(query, index)
    eligible = eligible & ~seen
    factor = _HIGH_BUDGET_FACTOR if query.budget == "high" else 1
    wanted = factor * max(_SEEDS, 2 * query.limit)
    who_and_when = np.float32(0.15) * match.speaker + np.float32(0.3) * match.time
    rough = match.keywords + who_and_when
    if match.embedding:
        rough += np.where(index["embedded"], index.rough_similarity(match.embedding.vector), 0.7 * match.keywords)
    rough[index.overview.actions] *= _ACTION_DISCOUNT
    rough[~eligible] = -np.inf
    history, is_history = index.overview.history, np.zeros(index.count, np.bool_)
    is_history[history] = True
    # The repository's commits may be thousands. They have places of their own, and take none from a conversation.
    best_commits = history[_best(rough[history], max(factor * _SHORTLIST // 4, wanted))]
    rough[history] = -np.inf
    shortlist = _best(rough, max(factor * _SHORTLIST, wanted))
    shortlist = np.concatenate([shortlist[~is_history[shortlist]], best_commits])
    shortlist = _without_repeated_actions(shortlist.compress(eligible[shortlist]), index)

    scores = match.cheap_scores(shortlist)
    scores[index["role"][shortlist] == Role.ACTION] *= _ACTION_DISCOUNT
    # The same question, asked before, would match so well that no other turn seemed to.
    best = scores.compress(~index["asks"][shortlist]).max(initial=1e-6)
    turn_scores = np.zeros(index.count, np.float32)
    np.maximum.at(turn_scores, index["turn"][shortlist], np.minimum(scores / best, 1))

    ranked = shortlist[np.argsort(-(scores + who_and_when[shortlist]), kind="stable")]
    # For a task, a commit that matches only fairly well may still explain a file.
    commits = ranked[is_history[ranked]][: max(wanted // (1 if query.automatic else 2), query.limit)]
    ranked = ranked[~is_history[ranked]]
    is_agent_work = index["has_work"][index["turn"][ranked[:wanted]]].any()
    seeds = ranked[: wanted * (_AGENT_WORK_FACTOR if is_agent_work else 1)]
    context = _context_of(ranked[: len(seeds) // 3], index)
    positions = np.unique(np.concatenate([seeds, context, commits]))
    seen_replies = np.flatnonzero(seen & (index["role"] == Role.REPLY))
    best_in_context = match.cheap_scores(seen_replies).max() if seen_replies.size else -np.inf
    return Choice(positions.compress(eligible[positions] & (positions != NOWHERE)), turn_scores, float(best_in_context))


def _context_of(seeds: Positions, index: Index) -> Positions:
    """The two passages on each side of each seed, and what came of its turn: the final reply and the commits."""
    before, after = index.step("before", seeds), index.step("after", seeds)
    turns = index["turn"][seeds]
    commits = index.overview.session_commits
    commits = commits[(index["turn"][commits, None] == turns).any(axis=1)]
    further = index.step("before", before), index.step("after", after)
    return np.concatenate([before, after, *further, index["last_reply"][turns], commits[-len(seeds) :]])


def _without_repeated_actions(shortlist: Positions, index: Index) -> Positions:
    """A command that every session runs would take every place. Its latest run is kept."""
    is_action = index["role"][shortlist] == Role.ACTION
    if not is_action.any():
        return shortlist
    actions = shortlist[is_action]
    newest_first = actions[np.argsort(-index["epoch"][actions], kind="stable")]
    latest = newest_first[np.unique(index["action"][newest_first], return_index=True)[1]]
    return np.concatenate([shortlist[~is_action], latest])


def _best(scores: Floats, count: int) -> Positions:
    """The positions of the `count` highest scores, highest first.

    A cut-off is estimated from a sample, because `np.partition` is slow when many scores are equal.
    """
    if len(scores) <= count:
        return (-scores).argsort(kind="stable")
    sample = np.sort(scores[:: max(len(scores) // (count * 8), 1)])
    floor = sample[-count] if len(sample) > count else -np.inf
    above = np.flatnonzero(scores > floor)
    chosen = above
    if len(above) < count:
        missing = count - len(above)
        chosen = np.concatenate([above, np.flatnonzero(scores == floor)[-missing:]])
    return chosen[np.argsort(-scores[chosen], kind="stable")[:count]]


def keyword_scores(terms: Sequence[str], index: Index) -> Floats:
    return _keyword_scores(_weighted([index.containing(term) for term in terms], index)[0], index)


def _weighted(found: Sequence[Positions], index: Index) -> tuple[list[tuple[float, Positions]], float]:
    """The `postings` and the `specificity` of some terms."""
    rarities = [_rarity(len(each), index) for each in found]
    total = sum(rarities)
    return [(rarity / total, each) for rarity, each in zip(rarities, found, strict=True)], total / _rarity(0, index)


def _rarity(occurrences: int, index: Index) -> float:
    return math.log(1 + (index.count + 20 - occurrences + 0.5) / (occurrences + 0.5))


def _keyword_scores(postings: Sequence[tuple[float, Positions]], index: Index) -> Floats:
    """BM25, as a share of the most that this query could score, so that it means the same in any store."""
    scores = np.zeros(index.count, np.float32)
    for share, positions in postings:
        scores[positions] += share
    return scores * index.overview.length_factors


def _timeliness(spans: Sequence[Span], index: Index) -> Floats:
    """How close each passage is to a named span of time: 1 inside the span, falling towards 0 outside it.

    People describe events after they happen, so the value falls four times more slowly after the span than before.
    """
    closeness = np.zeros(index.count, np.float32)
    for start, end in spans:
        early, late = start.timestamp() - index["epoch"], index["epoch"] - end.timestamp()
        days = np.maximum(np.maximum(early * 4, late), 0).astype(np.float32) / _DAY
        closeness = np.maximum(closeness, 1 / (1 + (days / 5) ** 2))
    return closeness
