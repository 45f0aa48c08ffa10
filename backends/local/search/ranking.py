"""Combine the signals into a score, and decide which candidates are relevant enough to return.

The weights are rounded from a fit, which `benchmarks/ablation.py` repeats and docs/benchmarks.md describes.
"""

import math

import numpy as np
from numpy.typing import NDArray

from afterword.backends.local.search.index import Floats
from afterword.backends.local.search.signals import Candidates

WITH_EMBEDDINGS = {
    "tokens": 8.0,
    "tokens_nearby": 7.5,
    "keywords": 0.4,
    "keywords_nearby": 1.5,
    "keywords_in_session": 2.0,
    "question_before": 1.3,
    "speaker": 2.3,
    "time": 4.4,
    "asks": -0.4,
    "early_in_session": 0.7,
}
KEYWORDS_ONLY = {
    "keywords": 4.0,
    "keywords_nearby": 3.8,
    "keywords_in_session": 3.0,
    "question_before": 3.2,
    "speaker": 2.4,
    "time": 4.0,
    "length": 0.8,
    "early_in_session": 0.7,
    "opens_message": 0.5,
}


def scores(candidates: Candidates) -> Floats:
    signals = candidates.signals
    weights = WITH_EMBEDDINGS if "tokens" in signals else KEYWORDS_ONLY
    return np.asarray(sum(weight * signals[name] for name, weight in weights.items()))


def relevant(candidates: Candidates) -> NDArray[np.bool_]:
    """A mask of the candidates that may be returned.

    None may, unless at least one is convincing, which means that it matches better than would be expected by chance in
    a store of this size. If one is, then weaker matches and the messages around a keyword match are allowed too.
    """
    # Chance matches get better as a store grows, so the thresholds rise with the logarithm of its size.
    signals, log_size = candidates.signals, math.log(candidates.store_size)
    keywords, speaker_or_time = signals["keywords"], np.maximum(signals["speaker"], signals["time"] > 0.9)
    if candidates.by_time_alone:
        return np.asarray(signals["time"] == 1)
    convincing = signals["quoted"] >= 0.4
    if "tokens" in signals:
        evidence, threshold = (
            signals["tokens"] + signals["meaning"] + 0.3 * keywords + 0.2 * speaker_or_time,
            0.42 + 0.04 * log_size,
        )
        convincing |= (evidence >= threshold) | (keywords >= 0.2 + 0.045 * log_size)
        plausible = evidence >= max(0.7 * threshold, 0.5 * evidence.max())
    else:
        convincing |= (keywords > 0) & (keywords + 0.3 * speaker_or_time >= min(0.05 * log_size, 0.33))
        plausible = convincing
    return np.asarray((plausible | (signals["keywords_nearby"] > 0)) & convincing.any())
