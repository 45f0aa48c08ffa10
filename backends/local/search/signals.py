"""Pick the candidates for a query, and measure each on every ranking signal."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, get_args

import numpy as np
from numpy.typing import NDArray

from afterword._records import SUMMARISER, Query
from afterword._types import Origin
from afterword.backends.local.search.index import NOWHERE, Floats, Index, Positions
from afterword.backends.local.search.when import Span, spans_named
from afterword.backends.local.words import terms, whole_terms

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedder, Embedding

# How many passages are compared exactly with the query, and how many of those are measured on every signal.
_SHORTLIST, _SEEDS = 600, 40
_HIGH_BUDGET_FACTOR = 4
_BLOCK_ROWS = 32
_MOST_TERMS = 96
_ROLES = frozenset({*get_args(Origin), "assistant", "system", SUMMARISER})
_DAY = 86_400
# A query that has only these words asks what happened at some time, and has no topic.
_TIME_AND_ACTIVITY = whole_terms("""
    today yesterday night morning day week month year last past ago couple one two three four five six
    monday tuesday wednesday thursday friday saturday sunday spring summer autumn winter
    january february march april may june july august september october november december
    happen work talk discuss say tell decide change session anything everything
""")


@dataclass(frozen=True)
class Question:
    """What was parsed from a query: its terms, the speakers and times that it names, and its embedding."""

    terms: list[str]
    speakers: list[int]
    spans: list[Span]
    embedding: Embedding | None

    @property
    def names_only_a_time(self) -> bool:
        """As in "what did we do yesterday?", which no passage can match by its words."""
        return bool(self.spans) and all(term in _TIME_AND_ACTIVITY or term[0].isdigit() for term in self.terms)


@dataclass(frozen=True)
class Candidates:
    """The ids of the passages that may be hits, and each signal's value for each of them."""

    ids: Positions
    signals: dict[str, Floats]
    store_size: int
    by_time_alone: bool = False


def understand(query: Query, known_speakers: Mapping[str, int], embedder: Embedder | None, now: datetime) -> Question:
    """Parse a query.

    A speaker's name is taken out of the text and matched against who spoke. As a keyword, it would find the messages
    that address that person instead.
    """
    text, speakers = query.text, []
    lowered = text.lower()
    for name, number in known_speakers.items():
        if name.lower() in lowered and name.lower() not in _ROLES:
            # Match the name, or its possessive, unless it is part of a path or an identifier.
            text, found = re.subn(rf"(?<![\w/.-]){re.escape(name)}(?:['’]s)?(?![\w/-]|\.\w)", "", text, flags=re.I)
            if found:
                speakers.append(number)
    words = list(dict.fromkeys(terms(text) or terms(query.text)))
    if len(words) > _MOST_TERMS:
        words = words[: _MOST_TERMS // 2] + words[-_MOST_TERMS // 2 :]
    embedding = embedder.embed([text if terms(text) else query.text])[0] if embedder else None
    return Question(words, speakers, spans_named(query.text, now), embedding)


def gather(
    query: Query, question: Question, index: Index, signs_of: Callable[[Sequence[int]], list[bytes]]
) -> Candidates:
    """Score all passages on the cheap signals, then compute the costly ones for the best few and their neighbours."""
    keywords, matches = _keywords(question.terms, index)
    embedding = question.embedding if index.has_vectors else None

    def meaning(positions: Positions) -> Floats:
        """Similarity to the query. For a passage that is not embedded yet, it is estimated from the keyword score."""
        if not embedding:
            return np.zeros(len(positions), np.float32)
        return np.where(
            index["embedded"][positions], index.similarity(embedding.vector, positions), 0.7 * keywords[positions]
        )

    speaker = np.zeros(index.count, np.bool_)
    for number in question.speakers:
        speaker |= index["speaker"] == number
    timely = _timeliness(question.spans, index)
    lexical = keywords + np.float32(0.15) * speaker + np.float32(0.3) * timely
    positions = _pick(query, index, lexical, embedding, meaning)
    if not len(positions):
        return Candidates(positions, {}, index.count)

    before, after = index["before"][positions], index["after"][positions]
    # Each column holds five positions: a candidate in row 2, and the two passages on each side of it.
    window = np.stack([_step(index, "before", before), before, positions, after, _step(index, "after", after)])
    answers = (before != NOWHERE) & index["asks"][before]
    signals = {
        "keywords": keywords[positions],
        "meaning": meaning(positions),
        **_coverage(matches, window, index),
        "question_before": (keywords[before] + meaning(before)) * answers,
        "speaker": speaker[positions],
        "time": timely[positions],
        "asks": index["asks"][positions],
        "early_in_session": window[0] == NOWHERE,
        "opens_message": index["opens"][positions],
        "length": np.log1p(np.minimum(index["size"][positions], 40)),
    }
    if embedding:
        closest = _token_matches(embedding, signs_of(index["id"][positions].tolist()))
        # A passage that is not embedded yet gets an estimate from its keyword score.
        closest[~index["embedded"][positions]] = 0.15 + 0.5 * signals["keywords"][~index["embedded"][positions], None]
        signals |= {"tokens": closest.mean(axis=1), "tokens_nearby": _best_nearby(closest, window)}
    floats = {name: values.astype(np.float32) for name, values in signals.items()}
    return Candidates(index["id"][positions], floats, index.count, question.names_only_a_time)


def _pick(
    query: Query, index: Index, lexical: Floats, embedding: Embedding | None, meaning: Callable[[Positions], Floats]
) -> Positions:
    """Choose the candidates.

    A rough scan makes a shortlist, exact similarity picks the best of those (the seeds), and then the seeds' neighbours
    are added.
    """
    factor = _HIGH_BUDGET_FACTOR if query.budget == "high" else 1
    eligible, wanted = _eligible(query, index), factor * max(_SEEDS, 2 * query.limit)
    lexical[~eligible] = -np.inf
    rough = lexical + index.rough_similarity(embedding.vector) if embedding else lexical
    shortlist = _best(rough, max(factor * _SHORTLIST, wanted))
    positions = _with_neighbours(shortlist[_best(lexical[shortlist] + meaning(shortlist), wanted)], index)
    return positions.compress(eligible[positions])


def _eligible(query: Query, index: Index) -> NDArray[np.bool_]:
    eligible = index["alive"]
    if query.since:
        eligible = eligible & (index["epoch"] >= query.since.timestamp())
    if query.until:
        eligible = eligible & (index["epoch"] < query.until.timestamp())
    if query.where:
        eligible = eligible & index.has_metadata(query.where)
    return eligible


def _with_neighbours(seeds: Positions, index: Index) -> Positions:
    """The seeds, and the two passages on each side of the better half of them, in order of position."""
    near = [_step(index, direction, seeds[: len(seeds) // 2]) for direction in ("before", "after")]
    found = np.concatenate([seeds, *near, _step(index, "before", near[0]), _step(index, "after", near[1])])
    return np.array(sorted(set(found.tolist()) - {NOWHERE}), np.intp)


def _coverage(matches: Sequence[tuple[float, Positions]], window: Positions, index: Index) -> dict[str, Floats]:
    """Three signals from keyword matches.

    `keywords_nearby` is the share of the query that occurs in a candidate or its neighbours, and `keywords_in_session`
    is the share that occurs in its session. `quoted` is the share of the candidate's terms that are in the query.
    """
    positions = window[2]
    sessions = index["session"][positions]
    nearby, in_session, shared = (np.zeros(len(positions), np.float32) for _ in range(3))
    for share, found in matches:
        if len(found):
            has = found[np.minimum(np.searchsorted(found, window), len(found) - 1)] == window
            session_has = np.zeros(index.session_count + 1, np.bool_)
            session_has[index["session"][found]] = True
            nearby += share * has.any(axis=0)
            in_session += share * np.where(sessions == NOWHERE, has[2], session_has[sessions])
            shared += has[2]
    quoted = np.where(shared >= 2, shared / np.maximum(index["size"][positions], 1), 0)
    return {"keywords_nearby": nearby, "keywords_in_session": in_session, "quoted": quoted}


def _best_nearby(closest: Floats, window: Positions) -> Floats:
    """Each query token's best match within two messages. Tokens that tell candidates apart count for more."""
    positions = window[2]
    slots = np.minimum(np.searchsorted(positions, window), len(positions) - 1)
    best = np.where((positions[slots] == window)[:, :, None], closest[slots], 0).max(axis=0)
    spread = closest.std(axis=0) + 1e-6
    return np.asarray(best @ (spread / spread.sum()))


def _step(index: Index, direction: str, positions: Positions) -> Positions:
    return np.where(positions == NOWHERE, NOWHERE, index[direction][positions])


def _best(scores: Floats, count: int) -> Positions:
    """The positions of the `count` highest scores, highest first.

    A cut-off is estimated from a sample, because `np.partition` is slow when many scores are equal.
    """
    sample = np.sort(scores[:: max(len(scores) // (count * 8), 1)])
    floor = sample[-count] if len(sample) > count else -np.inf
    above = np.flatnonzero(scores > floor)
    chosen = above
    if len(above) < count:
        missing = count - len(above)
        chosen = np.concatenate([above, np.flatnonzero(scores == floor)[-missing:]])
    return chosen[np.argsort(-scores[chosen], kind="stable")[:count]]


def _keywords(words: Sequence[str], index: Index) -> tuple[Floats, list[tuple[float, Positions]]]:
    """BM25, as a share of the most that this query could score, so that it means the same in any store."""
    found = [index.containing(term) for term in words]
    total = index.count + 20
    rarity = np.array([np.log(1 + (total - len(each) + 0.5) / (len(each) + 0.5)) for each in found], np.float32)
    shares = rarity / max(rarity.sum(), 1e-6)
    scores = np.zeros(index.count, np.float32)
    for share, positions in zip(shares, found, strict=True):
        scores[positions] += share
    hit = np.flatnonzero(scores)
    # BM25's length normalisation, with k1 = 1.2, b = 0.3 and a term frequency of 1.
    scores[hit] *= 2.2 / (1 + 1.2 * (0.7 + 0.3 * index["size"][hit] / max(index["size"].mean(), 1)))
    return scores, list(zip(shares.tolist(), found, strict=True))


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


def _token_matches(query: Embedding, signs: Sequence[bytes]) -> Floats:
    """For each passage and query token, the similarity of the passage's closest token."""
    width = (query.tokens.shape[1] + 7) // 8
    blobs = [blob or bytes(width) for blob in signs]
    packed = np.frombuffer(b"".join(blobs), np.uint8).reshape(-1, width)
    # Multiply in small blocks, because BLAS would start other threads for a large matrix.
    padded = np.concatenate([packed, np.zeros((-len(packed) % _BLOCK_ROWS, width), np.uint8)])
    bits = np.unpackbits(padded, axis=1, count=query.tokens.shape[1]).reshape(-1, _BLOCK_ROWS, query.tokens.shape[1])
    tokens = (query.tokens / np.abs(query.tokens).sum(axis=1, keepdims=True)).T.copy()
    agreement = np.concatenate([block.astype(np.float32) @ tokens for block in bits])[: len(packed)]
    starts = np.cumsum([0, *(len(blob) // width for blob in blobs[:-1])])
    return np.asarray(2 * np.maximum.reduceat(agreement, starts, axis=0) - tokens.sum(axis=0))
