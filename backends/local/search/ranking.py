"""How signals become a score, and when the best score is still not good enough.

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
    """Nothing, unless some candidate matches better than chance would in a store of this size.

    Once one does, weaker ones may follow it, and so may the turns around it.
    """
    signals, chance = candidates.signals, math.log(candidates.store_size)
    keywords, named = signals["keywords"], np.maximum(signals["speaker"], signals["time"] > 0.9)
    if candidates.by_time_alone:
        return np.asarray(signals["time"] == 1)
    convincing = signals["quoted"] >= 0.4
    if "tokens" in signals:
        evidence, bar = signals["tokens"] + signals["meaning"] + 0.3 * keywords + 0.2 * named, 0.42 + 0.04 * chance
        convincing |= (evidence >= bar) | (keywords >= 0.2 + 0.045 * chance)
        plausible = evidence >= max(0.7 * bar, 0.5 * evidence.max())
    else:
        convincing |= (keywords > 0) & (keywords + 0.3 * named >= min(0.05 * chance, 0.33))
        plausible = convincing
    return np.asarray((plausible | (signals["keywords_nearby"] > 0)) & convincing.any())
