"""What came of the earlier work that matches a task: the last reply of each turn, commits, notes and settling words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from afterword._system.cached import cached_property
from afterword._text.sentences import overlap
from afterword._text.terms import terms
from afterword.backends.local.search import ranking, wording
from afterword.backends.local.search.candidates import keyword_scores
from afterword.backends.local.search.index import NOWHERE, Mask, Positions, Role
from afterword.backends.local.search.ranking import Candidates
from afterword.backends.local.store.passages import Passage

_MOST_TURNS, _MOST_OPEN_REQUESTS = 48, 5
_MOST_WORDS = 24
_TURNS_AHEAD = 10  # how far a subject is followed through its session
_FEWEST_TERMS = 5  # A reply with fewer, such as "Done, thanks for checking.", concludes nothing.
_LONGEST_SETTLEMENT = 700
_SAME_SUBJECT = 0.15  # the share of a turn's terms that the turns before it have
_STILL_RELATED = 0.7  # as a share of the first turn's evidence
_SCORE_WEIGHT, _SCORE_RANGE = 0.04, 6
_REPEATS = 0.7  # the share of a reply's terms that are in its prompt
_NEARLY = 0.15  # in strength


@dataclass(frozen=True)
class Outcome:
    """A whole message. `strength` is how well it and its turn match the task. `paths` are the files that it changed."""

    passage: Passage
    role: int
    turn: int
    session: int
    strength: float
    paths: frozenset[str]

    @property
    def order(self) -> tuple[float, int]:
        return self.passage.record.at.timestamp(), self.passage.seq

    @cached_property
    def terms(self) -> frozenset[str]:
        return frozenset(terms(self.passage.text))

    @property
    def key(self) -> str:
        return self.passage.key


@dataclass(frozen=True)
class _Turn:
    """`said` has its prompt if a person typed that, its last reply and its commits. `evidence` is its best match."""

    prompt: Outcome | None
    said: list[Outcome]
    outcomes: list[Outcome]
    evidence: float
    did_work: bool

    @property
    def request(self) -> str:
        return self.prompt.passage.text if self.prompt else ""

    @property
    def strength(self) -> float:
        return max((each.strength for each in self.outcomes), default=self.prompt.strength if self.prompt else 0)

    def is_turned_down_by(self, next_prompt: str) -> bool:
        """The more that was done, the plainer the words must be."""
        if any(each.role == Role.COMMIT for each in self.outcomes):
            return wording.undoes(next_prompt)
        return wording.refuses(next_prompt) if self.did_work else wording.objects(next_prompt)

    @property
    def is_long(self) -> bool:
        """If so it has words in common with any turn, unless it says that it settles something."""
        texts = [each.passage.text for each in self.outcomes]
        return any(len(text) > _LONGEST_SETTLEMENT and not wording.settles(text) for text in texts)

    @property
    def terms(self) -> frozenset[str]:
        return frozenset().union(*(each.terms for each in self.said))


class Past:
    """The turns that a search found, and those that followed them. Hold the index's lock while using it."""

    def __init__(self, candidates: Candidates, eligible: Mask) -> None:
        self._index, self._eligible = candidates.match.index, eligible
        # A command or a file name is short, and so matches easily. An earlier copy of the question says nothing.
        counts = (candidates.roles != Role.ACTION) * (1 - candidates.signals["echo"] / 2)
        self._evidence = np.zeros(self._index.count, np.float32)
        self._evidence[candidates.positions] = ranking.evidence(candidates) * counts
        # The search's own score also knows how well the passages around one match, and the rest of its session.
        scores = ranking.scores(candidates)
        self._behind = np.full(self._index.count, _SCORE_RANGE, np.float32)
        self._behind[candidates.positions] = np.minimum(scores.max() - scores, _SCORE_RANGE)
        self._turns: dict[int, _Turn] = {}
        best_first = candidates.turns[np.argsort(-self._evidence[candidates.positions], kind="stable")]
        self._found = list(dict.fromkeys(best_first.tolist()))[:_MOST_TURNS]

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """Strongest first, and each commit once. A request that was only settled later stands for its `ending`."""
        self._read(self._found)
        turns = [self._turns[turn] for turn in self._found]
        requests = [turn.prompt for turn in turns[:_MOST_OPEN_REQUESTS] if turn.prompt and not turn.outcomes]
        found = [*(each for turn in turns for each in turn.outcomes), *filter(self.ending, requests)]
        found.sort(key=_by_strength)
        merged: dict[str, Outcome] = {}
        for each in found:
            first = merged.setdefault(each.key, each)
            if each.role == Role.COMMIT and first is not each:
                # The repository knows which files a commit changed, and the session what led to it.
                in_git, made = (each, first) if each.session == NOWHERE else (first, each)
                merged[each.key] = replace(in_git, turn=made.turn, session=made.session, strength=first.strength)
        return list(merged.values())

    def ending(self, outcome: Outcome) -> list[Outcome]:
        """How the talk ended that this is a part of. That may be the outcome itself, or nothing."""
        turn = self._turns[outcome.turn]
        last = _follow(turn, self._turns_after(outcome))
        if last is turn:
            return [outcome] if turn.outcomes else []
        best = sorted(last.outcomes, key=_by_strength) if last else []
        chosen = [each for each in best if each is best[0] or Role.SAID in (each.role, best[0].role)]
        return [replace(each, strength=outcome.strength) for each in chosen[:2]]

    def going_on_from(self, decision: Outcome, words: list[str]) -> list[Outcome]:
        """The later turns that have most of a decision's own words. They may have none of the task's."""
        index = self._index
        scores = keyword_scores(words[:_MOST_WORDS], index)
        is_later = self._eligible & (index["epoch"] > decision.order[0]) & (index["role"] != Role.ACTION)
        found = np.flatnonzero(is_later & (scores >= _SAME_SUBJECT))
        best_first = index["turn"][found[np.argsort(-scores[found], kind="stable")]]
        self._read(turns := list(dict.fromkeys(best_first.tolist()))[:_MOST_OPEN_REQUESTS])
        return [
            each for turn in map(self._turns.__getitem__, turns) for each in (*turn.outcomes, turn.prompt)[:1] if each
        ]

    def was_taken_up(self, turn: int) -> bool:
        """Whether the agent answered the prompt of a turn with something of its own, or with a question."""
        self._read([turn])
        last_reply = self._index["last_reply"][turn]
        asks_back = last_reply != NOWHERE and self._index["asks"][last_reply]
        return bool(asks_back) or any(each.role != Role.SAID for each in self._turns[turn].outcomes)

    def request_for(self, outcome: Outcome) -> str:
        """What the user typed to bring it about, unless that is long."""
        request = self._turns[outcome.turn].request
        return request if len(request) <= _LONGEST_SETTLEMENT else ""

    def of_turn(self, turn: int) -> list[Outcome]:
        self._read([turn])
        return self._turns[turn].outcomes

    def _turns_after(self, outcome: Outcome) -> list[_Turn]:
        """One more than are followed, if the session has that many."""
        if outcome.session == NOWHERE:
            return []
        index = self._index
        turns = np.unique(index["turn"][(index["session"] == outcome.session) & self._eligible])
        later = turns[turns > outcome.turn][: _TURNS_AHEAD + 1].tolist()
        self._read(later)
        return [self._turns[each] for each in later]

    def _read(self, turns: list[int]) -> None:
        index, store = self._index, self._index.store.passages
        if not (turns := [each for each in turns if each not in self._turns]):
            return
        members = np.flatnonzero(np.isin(index["turn"], turns, kind="table") & self._eligible)
        role, record = index["role"][members], index["record"][members]
        last_reply = index["last_reply"][index["turn"][members]]
        is_final = (last_reply != NOWHERE) & (record == index["record"][last_reply])
        is_read = is_final | np.isin(role, (Role.SAID, Role.NOTE, Role.COMMIT))
        messages = list(self._messages(members[is_read]))
        passages = store.whole_messages([index["id"][each].tolist() for each in messages])
        changed = store.changed_paths(record[role >= Role.COMMIT].tolist())
        for turn in turns:
            own = members[index["turn"][members] == turn]
            penalty = _SCORE_WEIGHT * float(self._behind[own].min(initial=_SCORE_RANGE))
            evidence = float(self._evidence[own].max(initial=0))
            paths = frozenset(path for seq in index["record"][own].tolist() for path in changed.get(seq, ()))
            said = [
                Outcome(
                    passage,
                    int(index["role"][places[0]]),
                    turn,
                    int(index["session"][turn]),
                    (float(self._evidence[places].max()) + evidence) / 2 - penalty,
                    paths,
                )
                for places, passage in zip(messages, passages, strict=True)
                if passage and index["turn"][places[0]] == turn
            ]
            prompt = next((each for each in said if each.role == Role.SAID), None)
            last_call = index["epoch"][own[index["role"][own] >= Role.COMMIT]].max(initial=0)
            outcomes = [each for each in said if each.role != Role.SAID and _concludes(each, prompt, last_call)]
            did_work = bool(paths) or any(each.role == Role.COMMIT for each in said)
            was_nodded_at = not outcomes and any(each.role == Role.REPLY for each in said)
            if prompt and _settles(prompt, is_answer=index["before"][turn] != NOWHERE, is_alone=was_nodded_at):
                outcomes.append(prompt)
            self._turns[turn] = _Turn(prompt, said, outcomes, evidence, did_work)

    def _messages(self, positions: Positions) -> Iterator[Positions]:
        """The passages of each message. One tool call may have made several commits."""
        record, start = self._index["record"][positions], self._index["start"][positions]
        starts = np.flatnonzero((record[1:] != record[:-1]) | (start[1:] == 0)) + 1
        return (each for each in np.split(positions, starts) if each.size)


def _follow(first: _Turn, later: list[_Turn]) -> _Turn | None:
    """The last turn that concludes something on the first one's subject. None if that was turned down for nothing.

    Talk is open until work is done. Work stands unless the user has it undone.
    """
    last = before = first
    subject, is_turned_down = first.terms, False
    # A short talk with no work in it is about one thing, whichever words it ends in.
    is_talk = len(later) <= _TURNS_AHEAD and not any(each.did_work for each in (first, *later))
    for each in later[:_TURNS_AHEAD]:
        is_turned_down |= before is last and last.is_turned_down_by(each.request)
        before, shared = each, overlap(each.terms, subject)
        if not is_talk or (each.is_long and each.evidence < _STILL_RELATED * first.evidence):
            goes_on = not last.did_work and shared >= _SAME_SUBJECT and each.strength >= first.strength - _NEARLY
            goes_on |= wording.undoes(each.request) and overlap(each.terms, last.terms) >= 2 * _SAME_SUBJECT
        elif wording.asks(each.request):
            goes_on = shared >= _SAME_SUBJECT
        else:
            goes_on = shared > 0 or any(wording.settles(said.passage.text) for said in each.outcomes)
            subject |= each.terms
        if each.outcomes and (is_turned_down or goes_on):
            last, subject, is_turned_down = each, subject | each.terms, False
    return None if is_turned_down else last


def _by_strength(outcome: Outcome) -> tuple[float, float]:
    return -outcome.strength, -outcome.order[0]


def _concludes(outcome: Outcome, prompt: Outcome | None, last_call: float) -> bool:
    """A reply that only repeats what the user stated would outlive a correction of that."""
    if outcome.role != Role.REPLY or len(outcome.passage.text) > _LONGEST_SETTLEMENT:
        return True
    if outcome.order[0] < last_call:  # The turn was cut off, and this only announced its next step.
        return False
    repeats = prompt and overlap(outcome.terms, prompt.terms) >= _REPEATS and wording.states_a_fact(prompt.passage.text)
    if repeats and not outcome.paths:
        return False
    return len(terms(wording.without_routine(outcome.passage.text))) >= _FEWEST_TERMS


def _settles(prompt: Outcome, *, is_answer: bool, is_alone: bool) -> bool:
    """Whether the user's words decide something: they say so, or they answer the agent, who only nods."""
    text = prompt.passage.text
    if len(text) > _LONGEST_SETTLEMENT or len(prompt.terms) < _FEWEST_TERMS or wording.is_question(text):
        return False
    return wording.settles(text) or (is_answer and is_alone and not wording.asks(text) and wording.states_a_fact(text))
