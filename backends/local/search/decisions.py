"""What a new task is told of the past: how the talk on its subject ended, and why its files are as they are."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from afterword._records import Query
from afterword.backends.local.search import ranking, wording
from afterword.backends.local.search.candidates import eligible_for, in_context
from afterword.backends.local.search.excerpts import excerpt
from afterword.backends.local.search.hits import Found, Successors, tells_of_a_change
from afterword.backends.local.search.index import NOWHERE, Role
from afterword.backends.local.search.outcomes import Outcome, Past
from afterword.backends.local.search.ranking import Candidates
from afterword.backends.local.text import overlap, terms

_MOST_HITS, _MOST_FILE_NOTES = 3, 6
# What matches a task this far down the list is like it by chance, or by being from the same project.
_BACKGROUND_RANK, _FEWEST_FOR_A_BACKGROUND = 15, 6
_LEAST_BACKGROUND, _LEAST_BACKGROUND_BY_KEYWORDS = 0.47, 0.24
_LONG_PROMPT_TERMS = 80
_FILE_ALLOWANCE = 0.15  # how much less of a match it takes if the agent opens a file that the outcome changed
_NEW_SUBJECT = 0.15  # how much better than the session's own replies the past must match a later prompt
_MOST_FILES = 15  # A change to more is no reason for any one of them.
_FEWEST_REASON_TERMS = 6
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./-]*\w\.[A-Za-z]\w{0,7}\b")


class Task:
    """One prompt, and the past that matches it. Hold the index's lock while using it."""

    def __init__(self, query: Query, candidates: Candidates, successors: Successors) -> None:
        self._query, self._candidates, self._successors = query, candidates, successors
        self._index = index = candidates.match.index
        self._own = np.flatnonzero(index["session"] == index.sessions.get(query.session or "", NOWHERE - 1))
        eligible = eligible_for(query, index) & ~in_context(query, index)
        self._past = Past(candidates, eligible)

    def decisions(self) -> list[Found]:
        """Newest first, so that an amendment comes before what it amends."""
        chosen: list[Outcome] = []
        for each in self._endings(self._strong(allowance=0, share_of_the_lead=0.6)):
            if not any(_says_the_same(each, other) for other in chosen):
                chosen.append(each)
            if len(chosen) == _MOST_HITS:
                break
        amendment = self._amendment_of(chosen[0]) if chosen else None
        if amendment and not any(_says_the_same(amendment, other) for other in chosen):
            chosen.append(amendment)
        return [self._found(each) for each in sorted(chosen, key=lambda each: each.order, reverse=True)]

    def file_notes(self, given: Collection[str], tracked: Callable[[], Collection[str]]) -> dict[str, list[Found]]:
        """`given` has the keys of what the prompt got. `tracked` lists the repository's files."""
        notes: dict[str, list[Found]] = {}
        kept: set[str] = set()
        for outcome in self._strong(allowance=_FILE_ALLOWANCE, share_of_the_lead=0.3):
            if len(kept) >= _MOST_FILE_NOTES:
                break
            if outcome.key in given or len(outcome.paths) > _MOST_FILES or not _has_a_reason(outcome):
                continue
            paths = outcome.paths or _files_named(outcome.passage.text, tracked)
            for each in self._endings([outcome] if paths else []):
                if each.key not in given and each.key not in kept:
                    kept.add(each.key)
                    found = self._found(each)
                    for path in paths:
                        notes.setdefault(path, []).append(found)
        return notes

    def _strong(self, *, allowance: float, share_of_the_lead: float) -> Iterator[Outcome]:
        """The outcomes that clear the bar, if the best does, and have this share of its lead over the background."""
        if not (self._is_opened and self._outcomes):
            return
        best, background = self._outcomes[0].strength, self._background
        bar = self._bar - allowance * min(background, 1)
        least = max(background + share_of_the_lead * (best - background), bar - (bar - background) / 3)
        for each in self._outcomes if best >= bar else ():
            if each.strength >= least and len(self._subject & self._past.terms_of_turn(each)) >= self._fewest_shared:
                yield each

    @property
    def _fewest_shared(self) -> int:
        return 1 if self._candidates.match.embedding else 2

    @cached_property
    def _subject(self) -> frozenset[str]:
        return wording.subject_terms(self._query.text)

    @cached_property
    def _is_opened(self) -> bool:
        """Whether the prompt opens a task: it has a subject, and the session has not been at work on that."""
        index, match, candidates = self._index, self._candidates.match, self._candidates
        if len(self._subject) < 2:
            return False
        own = self._own[index["role"][self._own] >= Role.REPLY]
        own = own[eligible_for(self._query, index)[own]]
        if not own.size:
            return True
        if len(self._subject) < 4 or wording.continues(self._query.text):
            return False
        earlier = candidates.positions[np.isin(candidates.roles, (Role.NOTE, Role.REPLY, Role.COMMIT))]
        return bool(match.cheap_scores(earlier).max(initial=0) >= match.cheap_scores(own).max() + _NEW_SUBJECT)

    @cached_property
    def _background(self) -> float:
        least = _LEAST_BACKGROUND if self._candidates.match.embedding else _LEAST_BACKGROUND_BY_KEYWORDS
        outcomes = self._outcomes[: _BACKGROUND_RANK + 1]
        return max(outcomes[-1].strength if len(outcomes) >= _FEWEST_FOR_A_BACKGROUND else 0, least)

    @property
    def _bar(self) -> float:
        """The best outcome must stand out. It needs less of a lead if a subject has been much discussed."""
        is_long = len(self._candidates.match.terms) > _LONG_PROMPT_TERMS  # Parts of it are like much else.
        return min(1.5 * self._background, 0.64 + 0.1 * is_long + 0.6 * self._background)

    @cached_property
    def _outcomes(self) -> list[Outcome]:
        """A commit that was made since the session began is the work at hand."""
        began = self._index["epoch"][self._own].min(initial=math.inf)
        return [
            each
            for each in self._past.outcomes
            if not (each.role == Role.COMMIT and each.session == NOWHERE and each.order[0] >= began)
        ]

    def _endings(self, outcomes) -> Iterator[Outcome]:
        for outcome in outcomes:
            yield from (each for each in self._past.ending(outcome) if not self._successors.id_for(each.passage))

    def _amendment_of(self, decision: Outcome) -> Outcome | None:
        """A later talk may change a decision without the words of the task, but it has those of the decision."""
        later = [each for each in self._outcomes if each.order > decision.order and each.session != decision.session]
        alike = [each for each in later if _likeness(each, decision) >= 0.3]
        changes = [each for each in self._endings(alike[:4]) if tells_of_a_change(each.passage)]
        return max(changes, key=lambda each: each.order, default=None)

    def _found(self, outcome: Outcome) -> Found:
        match = self._candidates.match
        weights = {term: share for term, (share, _) in zip(match.terms, match.postings, strict=True)}
        text = excerpt(outcome.passage.text, weights, is_commit=outcome.role == Role.COMMIT)
        return Found(replace(outcome.passage, text=text), outcome.strength)


def _says_the_same(one: Outcome, other: Outcome) -> bool:
    """As a turn's commit and its last reply do."""
    return one.key == other.key or (one.turn == other.turn and Role.SAID not in (one.role, other.role))


def _likeness(one: Outcome, other: Outcome) -> float:
    return len(one.terms & other.terms) / max(math.sqrt(len(one.terms) * len(other.terms)), 1)


def _has_a_reason(outcome: Outcome) -> bool:
    """A commit's subject says what was done, which the file shows too."""
    if outcome.role != Role.COMMIT:
        return True
    body = outcome.passage.text.partition("\n")[2]
    return len(terms(body)) >= _FEWEST_REASON_TERMS or wording.explains(outcome.passage.text)


def _files_named(text: str, tracked: Callable[[], Collection[str]]) -> frozenset[str]:
    """A name stands for a file if it is the end of just one file's path."""
    named = set()
    for name in list(dict.fromkeys(_FILE_NAME.findall(text)))[:_MOST_FILES]:
        paths = [path for path in tracked() if f"/{path}".endswith(f"/{name}") or name.endswith(f"/{path}")]
        if len(paths) == 1:
            named.add(paths[0])
    return frozenset(named)
