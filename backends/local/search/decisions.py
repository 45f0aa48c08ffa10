"""What a new task is told of the past: how the talk on its subject ended, and why its files are as they are.

In one project everything is somewhat like everything else. So an outcome is judged by its lead over the background,
which is how well the outcomes far down the list match.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from afterword._records import Query, Record
from afterword._system.cached import cached_property
from afterword._text.sentences import overlap
from afterword._text.terms import terms
from afterword.backends.local.search import wording
from afterword.backends.local.search.candidates import eligible_for, in_context
from afterword.backends.local.search.excerpts import excerpt
from afterword.backends.local.search.hits import Found, Successors
from afterword.backends.local.search.index import NOWHERE, Role
from afterword.backends.local.search.outcomes import Outcome, Past
from afterword.backends.local.search.ranking import Candidates

MOST_HITS, _MOST_FILE_NOTES = 3, 6
_WEIGHED, _BACKGROUND_RANK, _FEWEST_FOR_A_BACKGROUND = 24, 16, 6
_LEAST_BACKGROUND, _LEAST_BACKGROUND_BY_KEYWORDS = 0.5, 0.3
_RARE_WORDS_WEIGHT, _COMMIT_BONUS = 0.5, 0.1
_LEAST_RARITY = 4  # A prompt with fewer rare words than this finds them all in some message by chance.


class _Bar(NamedTuple):
    """The lead that the best outcome needs, and that any other needs: in itself, and as a share of the best one's."""

    best: float
    other: float
    share: float
    shared_terms: int  # With no embedding to confirm it, one rare word may be chance.


_WITH_THE_PROMPT, _WITH_A_FILE = _Bar(0.42, 0.35, 0.7, shared_terms=2), _Bar(0.18, 0.18, 0.33, shared_terms=1)
_FULL_BACKGROUND, _LEAST_SCALE = 0.7, 0.5
_MORE_FOR_A_LATER_PROMPT = 0.4  # It mostly goes on with the work at hand.
_MORE_FOR_A_LONG_PROMPT = 0.5  # Parts of a plan, or of a pasted log, are like much else.
_LONG_PROMPT_CHARS, _PLAIN_BACKGROUND = 600, 0.45
_FEWEST_TERMS, _FEWEST_TERMS_LATER = 2, 4
_NEW_SUBJECT = 0.15  # how much better than the session's own work the past must match a later prompt

_AMENDS = 0.25  # how alike in their terms a decision and its amendment are
_MOST_FILES = 15  # A change to more is no reason for any one of them.
_FEWEST_REASON_TERMS = 6
_PASTED_BACK = 0.9  # the share of an excerpt's terms that are in the prompt
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./-]*\w\.[A-Za-z]\w{0,7}\b")


class Task:
    """One prompt, and the past that matches it. Hold the index's lock while using it."""

    def __init__(
        self, query: Query, candidates: Candidates, successors: Successors, is_reverted: Callable[[Record, str], bool]
    ) -> None:
        self.query, self._candidates, self._match = query, candidates, candidates.match
        self._successors, self._is_reverted = successors, is_reverted
        self._index = index = candidates.match.index
        eligible = eligible_for(query, index)
        is_own = eligible & (index["session"] == index.sessions.get(query.session or "", NOWHERE - 1))
        self._own_work = np.flatnonzero(is_own & (index["role"] >= Role.REPLY))
        # A commit that was made since the session began is the work at hand.
        began = index["epoch"][is_own].min(initial=math.inf)
        is_at_hand = (index["role"] == Role.COMMIT) & (index["session"] == NOWHERE) & (index["epoch"] >= began)
        self._past = Past(candidates, eligible & ~in_context(query, index) & ~is_at_hand)
        self._excerpts: dict[str, str] = {}

    @cached_property
    def decisions(self) -> list[Found]:
        """Newest first, so that an amendment comes before what it amends."""
        chosen: list[Outcome] = []
        for each in filter(self._has_news, self._endings(self._leading(_WITH_THE_PROMPT))):
            is_first = not chosen
            for new in (each, *(self._amendments_of(each) if is_first else ())):
                if len(chosen) < MOST_HITS and not any(_says_the_same(new, other) for other in chosen):
                    chosen.append(new)
            if len(chosen) == MOST_HITS:
                break
        return [self._found(each) for each in sorted(chosen, key=lambda each: each.order, reverse=True)]

    def ending_of(self, hit: Found) -> list[Found]:
        """How the talk ended that a candidate is a part of. That may be the hit itself, or nothing."""
        outcomes = self._past.of_turn(int(self._candidates.turns[hit.place]))
        if hit.passage.record.kind == "note" or not outcomes:
            return [hit]
        ending = list(self._endings(outcomes[:1]))
        return [hit] if ending == outcomes[:1] else list(map(self._found, ending))

    def was_a_request(self, remark: Found) -> bool:
        """Such as an earlier report of the same fault, which reads like a fact. The agent did more than nod at it."""
        turn = int(self._candidates.turns[remark.place])
        is_like_the_task = overlap(remark.passage.terms, frozenset(self._match.terms)) >= 0.5
        return (is_like_the_task or self._index["before"][turn] == NOWHERE) and self._past.was_taken_up(turn)

    def file_notes(self, given: Collection[str], tracked: Callable[[], Collection[str]]) -> dict[str, list[Found]]:
        """`given` has the keys of what the prompt got. `tracked` lists the repository's files."""
        notes: dict[str, list[Found]] = {}
        kept: set[str] = set()
        for outcome in self._leading(_WITH_A_FILE):
            if len(kept) >= _MOST_FILE_NOTES:
                break
            paths = outcome.paths if outcome.role > Role.SAID else _files_named(outcome.passage.text, tracked)
            if not (0 < len(paths) <= _MOST_FILES and _has_a_reason(outcome)):
                continue
            for each in self._endings([outcome]):
                if not (each.key in given or each.key in kept or self._successors.id_for(each.passage)):
                    kept.add(each.key)
                    for path in paths:
                        notes.setdefault(path, []).append(self._found(each))
        return notes

    def _leading(self, bar: _Bar) -> list[Outcome]:
        if not (self._is_opened and self._weighed):
            return []
        # Where little is like the task, a smaller lead is as telling.
        text, more, scale = self.query.text, 0.0, min(max(self._background / _FULL_BACKGROUND, _LEAST_SCALE), 1)
        if self._own_work.size or wording.asks_for_a_review(text):
            more, bar = _MORE_FOR_A_LATER_PROMPT, _WITH_THE_PROMPT  # Its files are opened for the work at hand.
        elif wording.is_a_plan(text):
            more, scale = _MORE_FOR_A_LONG_PROMPT, 1
        elif len(text) > _LONG_PROMPT_CHARS or wording.has_a_pasted_command(text):
            more = min(max(self._background - _PLAIN_BACKGROUND, 0), _MORE_FOR_A_LONG_PROMPT)
        lead = self._weighed[0].strength - self._background
        least = self._background + max(scale * bar.other + more, bar.share * lead)
        found = [each for each in self._weighed if each.strength >= least] if lead >= scale * bar.best + more else []
        return [each for each in found if self._match.embedding or self._shared_terms(each) >= bar.shared_terms]

    def _has_news(self, outcome: Outcome) -> bool:
        """A commit must say why, and a reply must not be what the user has just pasted."""
        if outcome.role == Role.COMMIT:
            return _has_a_reason(outcome)
        return overlap(frozenset(terms(self._excerpt(outcome))), self._prompt_terms) < _PASTED_BACK

    @cached_property
    def _prompt_terms(self) -> frozenset[str]:
        return frozenset(terms(self.query.text))

    def _shared_terms(self, outcome: Outcome) -> int:
        return len(self._rarities.keys() & {*outcome.terms, *terms(self._past.request_for(outcome))})

    @cached_property
    def _is_opened(self) -> bool:
        """Whether the prompt opens a task: it has a subject, and the session has not been at work on that."""
        if not self._own_work.size:
            return len(self._rarities) >= _FEWEST_TERMS
        if len(self._rarities) < _FEWEST_TERMS_LATER or wording.continues(self.query.text):
            return False
        is_outcome = np.isin(self._candidates.roles, (Role.NOTE, Role.REPLY, Role.COMMIT))
        past, own = map(self._match.cheap_scores, (self._candidates.positions[is_outcome], self._own_work))
        return bool(past.max(initial=0) >= own.max() + _NEW_SUBJECT)

    @cached_property
    def _rarities(self) -> dict[str, float]:
        """From 0 to 1, for each term that says what the task is about."""
        subject, match = wording.subject_terms(self.query.text), self._match
        shares = zip(match.terms, match.postings, strict=True)
        return {term: share * match.specificity for term, (share, _) in shares if term in subject}

    @cached_property
    def _weighed(self) -> list[Outcome]:
        """Best first. An embedding rewards the project's everyday words, so the task's rare words count extra."""
        whole, weighed = math.sqrt(max(sum(self._rarities.values()), _LEAST_RARITY)), []
        for each in self._past.outcomes[:_WEIGHED]:
            shown = set(terms(self._excerpt(each)))
            asked = set(terms(self._past.request_for(each))) - shown
            shared = sum(rarity * ((term in shown) + (term in asked) / 2) for term, rarity in self._rarities.items())
            extra = _RARE_WORDS_WEIGHT * shared / whole + _COMMIT_BONUS * (each.role == Role.COMMIT and shared > 0)
            weighed.append(replace(each, strength=each.strength + extra))
        return sorted(weighed, key=lambda each: -each.strength)

    @cached_property
    def _background(self) -> float:
        least = _LEAST_BACKGROUND if self._match.embedding else _LEAST_BACKGROUND_BY_KEYWORDS
        best = self._weighed[:_BACKGROUND_RANK]
        return max(best[-1].strength if len(best) >= _FEWEST_FOR_A_BACKGROUND else 0, least)

    def _endings(self, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        """Without the commits that were reverted, and the replies that tell of them."""
        for ending in (each for outcome in outcomes for each in self._past.ending(outcome)):
            made = [ending] if ending.role == Role.COMMIT else self._past.of_turn(ending.turn)
            commits = (each.passage for each in made if each.role == Role.COMMIT)
            if not any(self._is_reverted(each.record, each.text) for each in commits):
                yield ending

    def _amendments_of(self, decision: Outcome) -> list[Outcome]:
        """The latest, if any. It matches the task too, or else it says outright that it replaces something."""
        text = self._excerpt(decision)
        later = [each for each in self._leading(_WITH_A_FILE) if each.order > decision.order]
        later = [each for each in later if len(each.paths) <= _MOST_FILES or wording.removes(each.passage.text)]
        alike = [each for each in later if _likeness(self._excerpt(each), text) >= _AMENDS]
        changes = [each for each in self._endings(alike[:MOST_HITS]) if wording.amends(self._excerpt(each))]
        if not decision.paths:  # What became of work is in the code.
            going_on = self._endings(self._past.going_on_from(decision, list(dict.fromkeys(terms(text)))))
            changes += [each for each in going_on if wording.replaces(self._excerpt(each))]
        return sorted((each for each in changes if each.turn != decision.turn), key=lambda each: each.order)[-1:]

    def _excerpt(self, outcome: Outcome) -> str:
        text = outcome.passage.text
        if text not in self._excerpts:
            self._excerpts[text] = excerpt(text, self._rarities, is_commit=outcome.role == Role.COMMIT)
        return self._excerpts[text]

    def _found(self, outcome: Outcome) -> Found:
        return Found(replace(outcome.passage, text=self._excerpt(outcome)), outcome.strength)


def _says_the_same(one: Outcome, other: Outcome) -> bool:
    """As a turn's commit and its last reply do."""
    return one.key == other.key or (one.turn == other.turn and Role.SAID not in (one.role, other.role))


def _likeness(one: str, other: str) -> float:
    first, second = set(terms(one)), set(terms(other))
    return len(first & second) / max(math.sqrt(len(first) * len(second)), 1)


def _has_a_reason(outcome: Outcome) -> bool:
    """A commit's subject mostly says only what was done, which the file shows too."""
    text = outcome.passage.text
    if outcome.role == Role.COMMIT:
        reason = text if wording.gives_a_reason(text) else text.partition("\n")[2]
        return len(terms(reason)) >= _FEWEST_REASON_TERMS
    return outcome.role != Role.REPLY or wording.gives_a_reason(text)


def _files_named(text: str, tracked: Callable[[], Collection[str]]) -> frozenset[str]:
    """A name stands for a file if it is the end of just one file's path. Outside a repository, it is the path."""
    named = set()
    for name in list(dict.fromkeys(_FILE_NAME.findall(text)))[:_MOST_FILES]:
        name = name.removeprefix("./")
        paths = [path for path in tracked() or [name] if f"/{path}".endswith(f"/{name}")]
        if name in paths or len(paths) == 1:
            named.add(name if name in paths else paths[0])
    return frozenset(named)
