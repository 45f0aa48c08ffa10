"""Combine the signals into a score, and decide which candidates are relevant enough to return.

The weights are rounded from a fit, which `benchmarks/ablation.py` repeats and docs/benchmarks.md describes.
"""

import math
from collections.abc import Mapping

import numpy as np

from afterword.backends.local.search.index import NOWHERE, Floats, Mask, Positions
from afterword.backends.local.search.signals import Candidates

_EITHER_WAY = {
    "outcome": 1.5,
    "turn_before": 1.5,
    "speaker": 2.4,
    "early_in_session": 0.7,
    "depth": -0.7,
    "interim": -1.0,
    "narration": -2.5,
    "request": -0.5,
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


def scores(candidates: Candidates, weights: Mapping[str, float] | None = None) -> Floats:
    signals = candidates.signals
    weights = weights or (WITH_EMBEDDINGS if "tokens" in signals else KEYWORDS_ONLY)
    return np.array(list(weights.values()), np.float32) @ np.stack([signals[name] for name in weights])


def in_order(
    candidates: Candidates, allowed: Mask, weights: Mapping[str, float] | None = None
) -> tuple[Positions, Floats]:
    """The best candidate of each message, best first, with their scores. In a tie, the newer is first."""
    score, places = scores(candidates, weights), np.flatnonzero(allowed)
    places = places[np.lexsort((-candidates.ids[places], -score[places]))]
    places = places[np.sort(np.unique(candidates.records[places], return_index=True)[1])]
    sessions = candidates.sessions[places]
    better_in_session = np.tril(sessions[:, None] == sessions, -1).sum(axis=1) * (sessions != NOWHERE)
    score = score[places] - _SAME_SESSION_COST * better_in_session.astype(np.float32)
    order = np.argsort(-score, kind="stable")
    return places[order], score[order]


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
