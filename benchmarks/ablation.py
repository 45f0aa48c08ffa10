"""What each ranking signal is worth, and the fit that its weight comes from.

This benchmark uses private members, since a signal cannot be turned off through the public interface. It scores only
the order of the candidates, before irrelevant hits and near-copies are removed.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from corpora import coding_sessions, holds, locomo
from harness import afterword, report, scratch

from afterword import Item, Memory, Query
from afterword.backends.local.search import ranking

GROUPS = ("first five", "last five", "coding")
_CODING_WEIGHT = 4  # Coding questions count this many times in the fit, because there are few of them.
_RIDGE = 10


@dataclass
class Case:
    group: str
    signals: dict[str, Any]
    gain: Any  # what each candidate adds to the question's score


def ablate(data: Path) -> None:
    cases = _cases(data)
    for budget, weights in (("mid", ranking.WITH_EMBEDDINGS), ("low", ranking.KEYWORDS_ONLY)):
        report(f"{budget}: all signals", _scores(cases[budget], weights))
        for name in weights:
            report(f"{budget}: without {name}", _scores(cases[budget], weights | {name: 0}))
        report(
            f"{budget}: fitted weights",
            str(_fit([case for case in cases[budget] if case.group != "last five"], list(weights))),
        )


def _cases(data: Path) -> dict[str, list[Case]]:
    cases: dict[str, list[Case]] = {"mid": [], "low": []}

    def add(memory: Memory, group: str, question: str, gain: Any) -> None:
        searcher = memory._runtime.handle.backend._searcher
        for budget, listed in cases.items():
            candidates = searcher.candidates(Query(text=question, budget=budget))
            rows = searcher._store.passages.by_id(candidates.ids.tolist())
            listed.append(
                Case(group, candidates.signals, np.array([gain(rows[each]) for each in candidates.ids], float))
            )

    for number, conversation in enumerate(locomo(data)):
        with scratch(), Memory.open() as memory:
            memory.retain_many(Item(**turn) for turn in conversation.turns)
            memory.flush(600)
            for text, evidence in conversation.questions:
                add(
                    memory,
                    "first five" if number < 5 else "last five",
                    text,
                    lambda passage, evidence=evidence: (passage.record.ref in evidence) / len(evidence),
                )
    for path, facts in coding_sessions(data):
        with scratch(), Memory.open() as memory:
            afterword("--project", ".", "consolidate", path)
            memory.flush(600)
            for fact in facts:
                add(memory, "coding", fact["question"], lambda passage, fact=fact: holds(fact, [passage.text]))
    return cases


def _scores(cases: list[Case], weights: dict[str, float]) -> str:
    def score(case: Case) -> float:
        order = np.argsort(-sum(weight * case.signals[name] for name, weight in weights.items()))
        return min(case.gain[order[:10]].sum(), 1)

    return " | ".join(f"{np.mean([score(case) for case in cases if case.group == group]):.3f}" for group in GROUPS)


def _fit(cases: list[Case], names: list[str]) -> dict[str, float]:
    """Softmax regression over each question's candidates, by damped Newton steps."""
    rows = [
        (
            np.stack([case.signals[name] for name in names], 1),
            case.gain / max(case.gain.sum(), 1),
            case.group == "coding",
        )
        for case in cases
    ]
    ridge = _RIDGE * np.concatenate([signals - signals.mean(0) for signals, _, _ in rows]).var(0)
    weights = np.zeros(len(names))
    for _ in range(16):
        slope, curve = ridge * weights, np.diag(ridge).astype(float)
        for signals, gain, is_coding in rows:
            scores = signals @ weights
            odds = np.exp(scores - scores.max())
            odds /= odds.sum()
            expected, importance = odds @ signals, _CODING_WEIGHT if is_coding else 1
            slope += importance * (gain.sum() * expected - gain @ signals)
            curve += importance * gain.sum() * ((signals.T * odds) @ signals - np.outer(expected, expected))
        weights -= 0.5 * np.linalg.solve(curve, slope)
    return dict(zip(names, weights.round(1).tolist(), strict=True))
