"""Answer a question that names a time and no topic, from the sessions of that time."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import zip_longest

import numpy as np

from afterword._records import Query
from afterword.backends.local.search.candidates import in_context
from afterword.backends.local.search.index import NOWHERE, Index, Mask, Positions, Role
from afterword.backends.local.search.question import Question
from afterword.backends.local.search.when import Span

_LATEST_SESSIONS = 3
_MOST_OF_THE_LATEST = 4  # passages from each of those
_FEWEST_TERMS = 3  # A message with fewer, such as "go on", does not say what the work was.
# A session that ends with a prompt this new is waiting for its reply, so it is the one that is asking.
_WAITING_SECONDS = 300


def passages_of_the_time(query: Query, question: Question, index: Index, eligible: Mask) -> list[int]:
    """The positions of the passages that best say what was done, newest session first."""
    wanted = eligible & ~in_context(query, index) & (index["start"] == 0) & (index["role"] != Role.ACTION)
    if question.speakers:
        wanted &= np.isin(index["speaker"], question.speakers)
    if question.names_latest_session:
        sessions = _earlier_sessions(query, index, wanted)
        sessions = [each for each in sessions if _last_words(each, index)] or sessions
        sessions = sessions[: 1 if query.automatic else _LATEST_SESSIONS]
        return [each for session in sessions for each in _where_it_stopped(session, index)[:_MOST_OF_THE_LATEST]]
    wanted &= _is_within(question.spans, index)
    notes = [np.array([each]) for each in np.flatnonzero(wanted & (index["session"] == NOWHERE))[-query.limit :]]
    groups = sorted(_by_session(wanted, index) + notes, key=len, reverse=True)[: query.limit]
    groups.sort(key=lambda group: index["epoch"][group[-1]], reverse=True)
    return _fair_shares([_what_it_did(group, index) for group in groups], query.limit)


def latest_session_span(query: Query, index: Index, eligible: Mask) -> list[Span]:
    sessions = _earlier_sessions(query, index, eligible & (index["role"] != Role.ACTION))
    if not sessions:
        return []
    times = index["epoch"][sessions[0]]
    return [(datetime.fromtimestamp(times.min(), UTC), datetime.fromtimestamp(times.max(), UTC))]


def _earlier_sessions(query: Query, index: Index, wanted: Mask) -> list[Positions]:
    """Newest first, without the session that is asking."""
    asking = index.sessions.get(query.session or "", NOWHERE)
    sessions = [each for each in _by_session(wanted, index) if index["session"][each[0]] != asking]
    sessions.sort(key=lambda session: index["epoch"][session[-1]], reverse=True)
    if len(sessions) > 1 and asking == NOWHERE:
        last = sessions[0][-1]
        is_unanswered = index["speaker"][last] == index.speakers.get("user")
        if is_unanswered and time.time() - index["epoch"][last] < _WAITING_SECONDS:
            return sessions[1:]
    return sessions


def _by_session(wanted: Mask, index: Index) -> list[Positions]:
    positions = np.flatnonzero(wanted & (index["session"] != NOWHERE))
    positions = positions[np.argsort(index["session"][positions], kind="stable")]
    starts = np.flatnonzero(np.diff(index["session"][positions])) + 1
    return np.split(positions, starts) if positions.size else []


def _is_within(spans: Sequence[Span], index: Index) -> Mask:
    """Of several spans, such as every March, the latest that has any passage."""
    within = np.zeros(index.count, np.bool_)
    for start, end in spans:
        within = index["alive"] & (index["epoch"] >= start.timestamp()) & (index["epoch"] < end.timestamp())
        if within.any():
            break
    return within


def _where_it_stopped(session: Positions, index: Index) -> list[int]:
    requests, _, commits = _parts(session, index)
    parts = [*_last_words(session, index), *requests[:1], *requests[-1:], *commits[-1:]]
    return _distinct(parts or session[-1:].tolist())


def _last_words(session: Positions, index: Index) -> list[int]:
    """The last thing of substance that the agent said. In a session that was cut off, that is narration."""
    is_by_agent = np.isin(index["role"][session], (Role.REPLY, Role.NARRATION))
    return list(session[is_by_agent & (index["size"][session] >= _FEWEST_TERMS)][-1:].tolist())


def _what_it_did(session: Positions, index: Index) -> list[int]:
    """What tells most comes first. A commit says what was done, and a request only what was wanted."""
    requests, replies, commits = _parts(session, index)
    first = [*commits[-1:], *requests[:1], *replies[-1:]]
    return _distinct([*first, *commits[::-1], *requests] or session[:1].tolist())


def _parts(session: Positions, index: Index) -> tuple[list[int], list[int], list[int]]:
    """The requests, final replies and commits."""
    role, says_enough = index["role"][session], index["size"][session] >= _FEWEST_TERMS
    requests = session[says_enough & (role == Role.SAID)]
    if not requests.size:
        requests = session[says_enough & (role == Role.RELAYED)]
    replies = session[index["last_reply"][index["turn"][session]] == session]
    return requests.tolist(), replies.tolist(), session[role == Role.COMMIT].tolist()


def _fair_shares(groups: Sequence[list[int]], limit: int) -> list[int]:
    """Each group gives one in turn, until there are enough. A group's passages stay together."""
    in_turn = [each for one_of_each in zip_longest(*groups) for each in one_of_each if each is not None]
    chosen = set(in_turn[:limit])
    return [each for group in groups for each in group if each in chosen]


def _distinct(positions: list[int]) -> list[int]:
    return list(dict.fromkeys(positions))
