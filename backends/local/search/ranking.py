"""Measure each candidate on the ranking signals, combine those into a score, and decide which are relevant.

docs/benchmarks.md says what each signal is for. The weights are rounded from a fit, which `benchmarks/ablation.py`
repeats.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from afterword.backends.local.search.candidates import Choice, Match
from afterword.backends.local.search.index import NOWHERE, Floats, Index, Mask, Positions, Role

_EITHER_WAY = {
    "outcome": 1.5,
    "turn_before": 1.5,
    "speaker": 2.4,
    "early_in_session": 0.7,
    "depth": -0.7,
    "interim": -1.0,
    "narration": -2.5,
    "commit": -0.7,
    "action": -2.0,
    # These two are set by hand, since the labelled questions name no hash and were not asked before.
    "exact": 20.0,
    "echo": -14.0,
}
WITH_EMBEDDINGS = {
    "tokens": 10.5,
    "tokens_nearby": 4.4,
    "tokens_in_session": 5.5,
    "keywords": 0.4,
    "keywords_nearby": 1.8,
    "keywords_in_session": 1.1,
    "question_before": 1.6,
    "time": 4.5,
    "asks": -0.4,
    **_EITHER_WAY,
}
KEYWORDS_ONLY = {
    "keywords": 4.2,
    "keywords_nearby": 3.6,
    "keywords_in_session": 2.7,
    "question_before": 3.4,
    "time": 3.8,
    "length": 0.8,
    **_EITHER_WAY,
}
# What a hit loses for each better hit from its session. If those are wrong, one more from there is likely wrong too.
_SAME_SESSION_COST = 0.2


@dataclass(frozen=True)
class Candidates:
    """The passages that may be hits, with each one's place in the store and its value of each signal."""

    ids: Positions
    records: Positions
    turns: Positions
    sessions: Positions
    roles: NDArray[np.int8]
    signals: dict[str, Floats]
    store_size: int
    match: Match
    positions: Positions


def measure(match: Match, choice: Choice, signs_of: Callable[[Sequence[int]], list[bytes]]) -> Candidates:
    index, positions = match.index, choice.positions
    before, after = index["before"][positions], index["after"][positions]
    # Each column holds five positions: a candidate in row 2, and the two passages on each side of it.
    window = np.array([index.step("before", before), before, positions, after, index.step("after", after)])
    answers = (before != NOWHERE) & index["asks"][before] & (index["role"][positions] != Role.NARRATION)
    both = match.meaning(np.concatenate([positions, before[answers]]))
    meaning, meaning_before = both[: len(positions)], np.zeros(len(positions), np.float32)
    meaning_before[answers] = both[len(positions) :]
    signals = {
        "keywords": match.keywords[positions],
        "meaning": meaning,
        **_coverage(match.postings, window, index),
        **_place_in_the_work(choice, index),
        "beats_context": match.keywords[positions] + meaning > choice.best_in_context,
        "question_before": (match.keywords[before] + meaning_before) * answers,
        "speaker": match.speaker[positions],
        "time": match.time[positions],
        "asks": index["asks"][positions],
        "early_in_session": (window[0] == NOWHERE) & (index["role"][positions] != Role.COMMIT),
        "depth": np.log1p(index["start"][positions] / 600),
        "length": np.log1p(np.minimum(index["size"][positions], 40)),
    }
    signals["exact"] = sum(
        (np.isin(positions, each) / len(match.exact) for each in match.exact), np.zeros(len(positions))
    )
    signals["echo"] = _echo(signals, index["role"][positions])
    ids, sessions = index["id"][positions], index["session"][positions]
    if match.embedding:
        closest = match.embedding.token_matches(signs_of(ids.tolist()))
        has_no_vector = ~index["embedded"][positions]
        closest[has_no_vector] = 0.15 + 0.5 * signals["keywords"][has_no_vector, None]
        signals |= _token_signals(closest, window, sessions)
    floats = dict(zip(signals, np.array(list(signals.values()), np.float32), strict=True))
    records, turns, roles = (index[column][positions] for column in ("record", "turn", "role"))
    return Candidates(ids, records, turns, sessions, roles, floats, index.count, match, positions)


def _place_in_the_work(choice: Choice, index: Index) -> dict[str, NDArray[Any]]:
    """The words of a problem are in the request and the search for its cause. The answer is in what came of them."""
    positions = choice.positions
    role, turn = index["role"][positions], index["turn"][positions]
    has_work, last_reply, earlier = index["has_work"][turn], index["last_reply"][turn], index["before"][turn]
    is_interim = (role == Role.REPLY) & (index["record"][positions] != index["record"][last_reply])
    is_outcome = (has_work & (positions == last_reply)) | (role == Role.COMMIT) | (role == Role.NOTE)
    follows_a_turn = (earlier != NOWHERE) & (has_work | (role == Role.REPLY))
    return {
        "outcome": choice.turn_scores[turn] * (is_outcome & (index["start"][positions] == 0)),
        "turn_before": choice.turn_scores[index["turn"][earlier]] * follows_a_turn,
        "interim": is_interim,
        "narration": role == Role.NARRATION,
        "request": (role == Role.SAID) & has_work,
        "commit": role == Role.COMMIT,
        "action": role == Role.ACTION,
    }


def _echo(signals: dict[str, NDArray[Any]], roles: NDArray[np.int8]) -> NDArray[Any]:
    """From 0 to 1, how nearly a person's question is the query itself. Hooks store every question that is asked."""
    same_words = np.minimum(signals["quoted"], signals["keywords"])
    likeness = np.maximum(same_words, signals["meaning"])
    return np.asarray(np.clip((likeness - 0.6) / 0.3, 0, 1) * signals["asks"] * (roles == Role.SAID))


def _coverage(postings: Sequence[tuple[float, Positions]], window: Positions, index: Index) -> dict[str, Floats]:
    """Three signals from keyword matches.

    `keywords_nearby` is the share of the query that occurs in a candidate or its neighbours, and `keywords_in_session`
    is the share that occurs in its session. `quoted` is the share of the candidate's terms that are in the query.
    """
    positions = window[2]
    sessions = index["session"][positions]
    # The last column of each table stays false, and is where `NOWHERE` points.
    in_passage = np.zeros((len(postings), index.count + 1), np.bool_)
    in_session = np.zeros((len(postings), index.session_count + 1), np.bool_)
    for row, (_, found) in enumerate(postings):
        in_passage[row, found] = True
        in_session[row, index["session"][found]] = True
    shares, has = np.array([share for share, _ in postings], np.float32), in_passage[:, window]
    shared = has[:, 2].sum(axis=0)
    return {
        "keywords_nearby": shares @ has.any(axis=1),
        "keywords_in_session": shares @ np.where(sessions == NOWHERE, has[:, 2], in_session[:, sessions]),
        "quoted": np.where(shared >= 2, shared / np.maximum(index["size"][positions], 1), 0),
    }


def _token_signals(closest: Floats, window: Positions, sessions: Positions) -> dict[str, Floats]:
    """Each query token's best match in the candidate, within two passages of it, and among its session's candidates."""
    positions = window[2]
    slots = np.minimum(np.searchsorted(positions, window), len(positions) - 1)
    nearby = np.where((positions[slots] == window)[:, :, None], closest[slots], 0).max(axis=0)
    order = np.argsort(sessions, kind="stable")
    numbers, starts = np.unique(sessions[order], return_index=True)
    in_session = np.maximum.reduceat(closest[order], starts)[np.searchsorted(numbers, sessions)]
    in_session[sessions == NOWHERE] = closest[sessions == NOWHERE]
    # Tokens that tell candidates apart count for more.
    spread = closest.std(axis=0) + 1e-6
    spread /= spread.sum()
    return {"tokens": closest.mean(axis=1), "tokens_nearby": nearby @ spread, "tokens_in_session": in_session @ spread}


def scores(candidates: Candidates, weights: Mapping[str, float] | None = None) -> Floats:
    signals = candidates.signals
    weights = weights or (WITH_EMBEDDINGS if "tokens" in signals else KEYWORDS_ONLY)
    table: Floats = np.array([signals[name] for name in weights])
    return np.array(list(weights.values()), np.float32) @ table


def in_order(
    candidates: Candidates, allowed: Mask, weights: Mapping[str, float] | None = None
) -> tuple[Positions, Floats]:
    """The best candidate of each message, best first, with their scores. In a tie, the newer is first."""
    score, places = scores(candidates, weights), np.flatnonzero(allowed)
    places = places[np.lexsort((-candidates.ids[places], -score[places]))]
    places = places[_earlier_equals(candidates.records[places]) == 0]
    sessions = candidates.sessions[places]
    better_in_session = _earlier_equals(sessions) * (sessions != NOWHERE)
    score = score[places] - _SAME_SESSION_COST * better_in_session.astype(np.float32)
    order = np.argsort(-score, kind="stable")
    return places[order], score[order]


def _earlier_equals(values: Positions) -> Positions:
    """For each value, how many before it are the same."""
    order = values.argsort(kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - values[order].searchsorted(values[order])
    return counts


def evidence(candidates: Candidates) -> Floats:
    """How well each candidate's own words match. Unlike a score, this means about the same from query to query."""
    signals = candidates.signals
    if "tokens" not in signals:
        return 0.15 + 1.5 * signals["keywords"]  # the same as for a passage that has no vector
    return signals["tokens"] + signals["meaning"] + 0.3 * signals["keywords"]


def relevant(candidates: Candidates) -> Mask:
    """A mask of the candidates that may be returned.

    None may, unless at least one is convincing, which means that it matches better than would be expected by chance in
    a store of this size. If one is, then weaker matches and the messages around a keyword match are allowed too.
    """
    # Chance matches get better as a store grows, so the thresholds rise with the logarithm of its size.
    signals, log_size = candidates.signals, math.log(candidates.store_size)
    keywords, speaker_or_time = signals["keywords"], np.maximum(signals["speaker"], signals["time"] > 0.9)
    convincing = signals["quoted"] >= 0.4
    if "tokens" in signals:
        strength, threshold = evidence(candidates) + 0.2 * speaker_or_time, 0.42 + 0.04 * log_size
        convincing |= (strength >= threshold) | (keywords >= 0.2 + 0.045 * log_size)
        plausible = strength >= max(0.7 * threshold, 0.5 * strength.max(initial=0, where=signals["echo"] == 0))
    else:
        convincing |= (keywords > 0) & (keywords + 0.3 * speaker_or_time >= min(0.05 * log_size, 0.33))
        plausible = convincing
    return np.asarray((plausible | (signals["keywords_nearby"] > 0)) & convincing.any())
