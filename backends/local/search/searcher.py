"""From a query to hits: by ranking if it has a topic, and from the sessions of a time if it names only that."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from afterword._records import Query, Record
from afterword._text.sanitize import now
from afterword._text.sentences import overlap
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import shorten_middle
from afterword._text.terms import whole_terms
from afterword._types import Hit
from afterword.backends.local.search import automatic, ranking, wording
from afterword.backends.local.search.branches import Branches
from afterword.backends.local.search.candidates import Match, choose, eligible_for, in_context
from afterword.backends.local.search.decisions import Task
from afterword.backends.local.search.embedding import EmbedderLoader, EmbeddingBacklog, plain_text
from afterword.backends.local.search.hits import (
    Found,
    Successors,
    newer_first,
    with_context,
    within_budget,
    without_near_copies,
)
from afterword.backends.local.search.index import NOWHERE, Floats, Index, Mask, Positions, Role, byte_scale
from afterword.backends.local.search.ranking import Candidates, measure
from afterword.backends.local.search.wording import Prompt, Question, Span, understand
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import Passage

if TYPE_CHECKING:
    from afterword.backends.local.search.embedder import Embedder

# A search first embeds the new passages if there are no more than this. Automatic recall has the lower limit, because a
# turn is waiting for it.
_MOST_EMBEDDED_FOR_A_TURN, _MOST_EMBEDDED_FOR_A_SEARCH = 32, 200
_QUERY_CHARS = 2000
_LONGEST_FILLER = 30
# `similar_notes` needs at least this cosine similarity, or this share of terms in common.
_CLOSE_MEANING, _CLOSE_WORDING = 0.25, 0.25

_LATEST_SESSIONS = 3
_MOST_OF_THE_LATEST = 4  # passages from each of those
_FEWEST_TERMS = 3  # A message with fewer, such as "go on", does not say what the work was.
# A session that ends with a prompt this new is waiting for its reply, so it is the one that is asking.
_WAITING_SECONDS = 300


class Searcher:
    def __init__(
        self,
        store: Store,
        loader: EmbedderLoader,
        backlog: EmbeddingBacklog,
        profile: str,
        folder: Path | None,
        is_reverted: Callable[[Record, str], bool],
    ) -> None:
        self._store, self._loader, self._backlog = store, loader, backlog
        self._folder, self._is_reverted = folder, is_reverted
        self._is_assistant = profile == "assistant"
        self._index = Index(store, loader.name)
        self._latest = threading.local()  # `file_notes` goes on from the search that its thread has just made.

    def search(self, query: Query) -> list[Hit]:
        query = replace(query, text=shorten_middle(query.text, _QUERY_CHARS))
        vars(self._latest).clear()
        question = self._understand(query)
        if not question:
            return []
        branches = Branches(self._store, self._folder)
        found = (self._ranked if question.has_topic else self._of_the_time)(query, question, branches)[: query.limit]
        return within_budget(branches.labelled(found) if query.automatic else found, query.max_tokens)

    def file_notes(self, query: Query) -> dict[str, list[Hit]]:
        """The notes and commit reasons that bear on the task that was just searched for, by their files."""
        task, branches, given = vars(self._latest).pop("task", (None, None, ()))
        if not task or task.query.session != query.session:
            return {}
        with self._index.lock:
            notes = task.file_notes({each.key for each in given}, branches.files)
        return {path: within_budget(branches.labelled(found), query.max_tokens) for path, found in notes.items()}

    def candidates(self, query: Query, question: Question | None = None) -> Candidates | None:
        index = self._index
        if not (question := question or self._understand(query)):
            return None
        embedder = self._embedder_for(query)
        embedding = embedder.embed([plain_text(question.subject.rstrip("? ") or "?")])[0] if embedder else None
        with index.lock:
            if embedder and index.waiting().size:
                index.refresh(with_vectors=True)
            eligible = eligible_for(query, index)
            if question.names_latest_session and not question.spans:
                question = replace(question, spans=latest_session_span(query, index, eligible))
            match = Match.of(question, embedding if index.has_vectors else None, index)
            choice = choose(query, match, eligible)
            return measure(match, choice, self._token_signs) if choice.positions.size else None

    def similar_notes(self, text: str, count: int) -> list[Hit]:
        """The current notes that are most like a text. They need not be as close to it as a search requires."""
        stored = self._store.notes.all()
        notes = [note for note in stored if not (note.superseded_by or note.merged_into or note.hidden)]
        words = whole_terms(text)
        shared = {note.id: overlap(words, whole_terms(note.text)) for note in notes}
        closeness = {id: share for id, share in shared.items() if share >= _CLOSE_WORDING}
        if notes and (embedder := self._loader.get(download=False)):
            self._backlog.embed_if_few(embedder, _MOST_EMBEDDED_FOR_A_TURN)
            vector = embedder.embed([plain_text(text[:_QUERY_CHARS])])[0].vector
            for id, packed in self._store.passages.note_vectors(self._loader.name).items():
                similarity = float(np.frombuffer(packed, np.int8) @ vector) / byte_scale(len(vector))
                if similarity >= _CLOSE_MEANING:
                    closeness[id] = closeness.get(id, 0) + similarity
        closest = sorted((note for note in notes if note.id in closeness), key=lambda note: -closeness[note.id])
        return [note.to_record().as_hit(round(closeness[note.id], 3)) for note in closest[:count]]

    def _token_signs(self, passages: Sequence[int]) -> list[bytes]:
        return self._store.passages.token_signs(passages, self._loader.name)

    def _understand(self, query: Query) -> Question | None:
        """None if there is nothing to search."""
        with self._index.lock:
            self._index.refresh(with_vectors=False)
            return understand(query.text, self._index.speakers, now()) if self._index.count else None

    def _embedder_for(self, query: Query) -> Embedder | None:
        """None after a backfill, until most of it is embedded: a few vectors would only favour the oldest passages."""
        if query.budget == "low" or self._loader.is_disabled:
            return None
        with self._index.lock:
            is_complete = not self._index.waiting().size
        if is_complete:
            return self._loader.get(download=not query.automatic)
        most = _MOST_EMBEDDED_FOR_A_TURN if query.automatic else _MOST_EMBEDDED_FOR_A_SEARCH
        if self._backlog.exceeds(max(most, self._index.count // 3)):
            return None
        if embedder := self._loader.get(download=not query.automatic):
            self._backlog.embed_if_few(embedder, most)
        return embedder

    def _of_the_time(self, query: Query, question: Question, branches: Branches) -> list[Found]:
        index = self._index
        if query.automatic:
            if not wording.asks_what_happened(query.text):
                return []
            query = replace(query, limit=min(query.limit, automatic.most_hits(Prompt.ABOUT_THE_PAST)))
        with index.lock:
            eligible = eligible_for(query, index)
            positions = passages_of_the_time(query, question, index, eligible, self._only_asked, branches)
            ids = index["id"][positions[: query.limit]].tolist()
        passages, successors = self._store.passages.by_id(ids), Successors(self._store)
        shown = [with_context(passages[id]) for id in ids if id in passages]
        return [Found(each, len(shown) - rank, bool(successors.id_for(each))) for rank, each in enumerate(shown)]

    def _only_asked(self, session: Positions) -> bool:
        """Whether all that happened in a session is that the user asked where work had stopped."""
        index = self._index
        prompts = session[np.isin(index["role"][session], (Role.SAID, Role.RELAYED))]
        if not prompts.size or _last_words(session, index) or (index["role"][session] == Role.COMMIT).any():
            return False
        texts = (each.text for each in self._store.passages.by_id(index["id"][prompts].tolist()).values())
        return all(
            understand(text, {}, now()).names_latest_session and wording.asks_what_happened(text) for text in texts
        )

    def _ranked(self, query: Query, question: Question, branches: Branches) -> list[Found]:
        candidates = self.candidates(query, question)
        if not candidates:
            return []
        allowed = ranking.relevant(candidates)
        if query.automatic and allowed.any():  # A correction may have few of the prompt's words.
            allowed |= candidates.roles == Role.SAID
        places, scores = ranking.in_order(candidates, allowed)
        if query.automatic:
            return self._worth_injecting(query, candidates, places, scores, branches)
        found = without_near_copies(self._read(candidates, places, scores, query.limit + 2), query.limit)
        return newer_first(found, found, query, Successors(self._store))

    def _worth_injecting(
        self, query: Query, candidates: Candidates, places: Positions, scores: Floats, branches: Branches
    ) -> list[Found]:
        """Only the best few are read, and any note or remark by the user, since one of those may correct them."""
        prompt = Prompt.ABOUT_THE_PAST if self._is_assistant else wording.kind_of(query.text)
        is_among_the_best = np.cumsum(candidates.signals["echo"][places] == 0) <= automatic.LOOKED_AT
        is_looked_at = is_among_the_best | np.isin(candidates.roles[places], (Role.NOTE, Role.SAID))
        ranked = list(self._read(candidates, places[is_looked_at], scores[is_looked_at], len(places)))
        successors = Successors(self._store)
        with self._index.lock:
            task = None if self._is_assistant else Task(query, candidates, successors, self._is_reverted)
            found = automatic.worth_injecting(query, prompt, ranked, candidates, successors, task)
        self._latest.task = task, branches, found
        return found

    def _read(self, candidates: Candidates, places: Positions, scores: Floats, page_size: int) -> Iterator[Found]:
        for start in range(0, len(places), max(page_size, 1)):
            page = places[start : start + page_size]
            ids = candidates.ids[page].tolist()
            passages = self._store.passages.by_id(ids)
            for id, place, score in zip(ids, page.tolist(), scores[start:].tolist(), strict=False):
                if id in passages and not _is_filler(passages[id], candidates, place):
                    yield Found(with_context(passages[id]), score, place=place)


def _is_filler(passage: Passage, candidates: Candidates, place: int) -> bool:
    """Such as "Noted.", which is a candidate only because of its neighbours. A yes or a no is an answer, though."""
    if candidates.signals["keywords"][place] or len(passage.text) > _LONGEST_FILLER:
        return False
    is_answer = candidates.signals["question_before"][place] and passage.text.lower().startswith(("yes", "no,", "no."))
    return is_small_talk(passage.text) and not is_answer


def passages_of_the_time(
    query: Query,
    question: Question,
    index: Index,
    eligible: Mask,
    only_asked: Callable[[Positions], bool],
    branches: Branches,
) -> list[int]:
    """The positions of the passages that best say what was done, newest session first."""
    wanted = eligible & ~in_context(query, index) & (index["start"] == 0) & (index["role"] != Role.ACTION)
    if question.speakers:
        wanted &= np.isin(index["speaker"], question.speakers)
    if question.names_latest_session:
        names = list(index.sessions)
        by_name = {names[index["session"][each[0]]]: each for each in _earlier_sessions(query, index, wanted)}
        earlier = (by_name[name] for name in branches.this_one_first(list(by_name)) if not only_asked(by_name[name]))
        sessions = islice(earlier, 1 if query.automatic else _LATEST_SESSIONS)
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
    requests, replies, commits = _parts(session, index)
    requests = requests or session[index["role"][session] == Role.SAID].tolist()
    parts = [*(_last_words(session, index) or replies[-1:]), *requests[:1], *requests[-1:], *commits[-1:]]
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
