"""Measure each candidate on every ranking signal. docs/search.md says what each one is for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from afterword.backends.local.search.candidates import Choice, Match
from afterword.backends.local.search.index import NOWHERE, Floats, Index, Positions, Role

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedding

_BLOCK_ROWS = 32
_BLOCKS_AT_ONCE = 4  # As floats, this many stay in the processor's cache.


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
    specificity: float


def measure(match: Match, choice: Choice, signs_of: Callable[[Sequence[int]], list[bytes]]) -> Candidates:
    index, positions = match.index, choice.positions
    before, after = index["before"][positions], index["after"][positions]
    # Each column holds five positions: a candidate in row 2, and the two passages on each side of it.
    window = np.stack([index.step("before", before), before, positions, after, index.step("after", after)])
    meaning, meaning_before = match.meaning(positions), np.zeros(len(positions), np.float32)
    answers = (before != NOWHERE) & index["asks"][before] & (index["role"][positions] != Role.NARRATION)
    meaning_before[answers] = match.meaning(before[answers])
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
        "early_in_session": window[0] == NOWHERE,
        "depth": np.log1p(index["start"][positions] / 600),
        "length": np.log1p(np.minimum(index["size"][positions], 40)),
    }
    signals["exact"] = sum(
        (np.isin(positions, each) / len(match.exact) for each in match.exact), np.zeros(len(positions))
    )
    signals["echo"] = _echo(signals, index["role"][positions])
    ids, sessions = index["id"][positions], index["session"][positions]
    if match.embedding:
        closest = _token_matches(match.embedding, signs_of(ids.tolist()))
        has_no_vector = ~index["embedded"][positions]
        closest[has_no_vector] = 0.15 + 0.5 * signals["keywords"][has_no_vector, None]
        signals |= _token_signals(closest, window, sessions)
    floats = {name: values.astype(np.float32) for name, values in signals.items()}
    records, turns, roles = (index[column][positions] for column in ("record", "turn", "role"))
    return Candidates(ids, records, turns, sessions, roles, floats, index.count, match.specificity)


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


def _token_matches(query: Embedding, signs: Sequence[bytes]) -> Floats:
    """For each passage and query token, the similarity of the passage's closest token."""
    width = (query.tokens.shape[1] + 7) // 8
    blobs = [blob or bytes(width) for blob in signs]
    packed = np.frombuffer(b"".join(blobs), np.uint8).reshape(-1, width)
    # Multiply in small blocks, because BLAS would start other threads for a large matrix.
    padded = np.concatenate([packed, np.zeros((-len(packed) % _BLOCK_ROWS, width), np.uint8)])
    bits = np.unpackbits(padded).reshape(-1, _BLOCK_ROWS, 8 * width)[:, :, : query.tokens.shape[1]]
    tokens = (query.tokens / np.abs(query.tokens).sum(axis=1, keepdims=True)).T.copy()
    parts = (bits[start : start + _BLOCKS_AT_ONCE] for start in range(0, len(bits), _BLOCKS_AT_ONCE))
    agreement = np.concatenate([part.astype(np.float32) @ tokens for part in parts]).reshape(len(padded), -1)
    starts = np.cumsum([0, *(len(blob) // width for blob in blobs[:-1])])
    return np.asarray(2 * np.maximum.reduceat(agreement[: len(packed)], starts, axis=0) - tokens.sum(axis=0))
