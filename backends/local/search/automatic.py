"""The bar for a hit that nobody asked for. Most prompts are about the work at hand, and need no past."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from afterword._records import Query
from afterword._text.sentences import overlap
from afterword.backends.local.search import ranking, wording
from afterword.backends.local.search.decisions import MOST_HITS, Task
from afterword.backends.local.search.hits import (
    Found,
    Successors,
    is_reported_change,
    is_statement,
    may_update,
    newer_first,
    without_near_copies,
)
from afterword.backends.local.search.index import NOWHERE, Role
from afterword.backends.local.search.ranking import Candidates
from afterword.backends.local.search.wording import Prompt
from afterword.backends.local.store.passages import Passage

_LONGEST_STATEMENT = 300
_FEWEST_TERMS = 4  # A reply with fewer, such as "Noted.", says nothing unless it answers a question.
_SMALL_STORE, _LARGE_STORE = 20, 200  # in passages
_PASTED_BACK = 0.5  # the share of a long passage's terms that a prompt has if it only quotes the passage
LOOKED_AT = 8  # Only this many of the best may be given, and any note.
_FAR_BELOW_THE_BEST = 8  # in score
_RELATED_MEANING = 0.25  # how like the prompt a reported change must be, if it shares no word with a hit


class _Bar(NamedTuple):
    """What an agent's words need: how specific the prompt is, their evidence over a note's, and keywords near them."""

    specificity: float
    evidence: float
    keywords_nearby: float
    most_hits: int


_QUESTIONS = (Prompt.ABOUT_THE_PAST, Prompt.QUESTION)
_BARS = {
    Prompt.ABOUT_THE_PAST: _Bar(1.2, 0.75, 0, most_hits=4),
    Prompt.QUESTION: _Bar(1.2, 1.0, 0.6, most_hits=3),
    Prompt.TROUBLE: _Bar(1.2, 1.1, 0.7, most_hits=2),
    Prompt.OTHER: _Bar(0, 1.0, 0, most_hits=2),  # Only notes and facts are held to it.
}


def most_hits(prompt: Prompt) -> int:
    return _BARS[prompt].most_hits


def worth_injecting(
    query: Query,
    prompt: Prompt,
    ranked: Sequence[Found],
    candidates: Candidates,
    successors: Successors,
    task: Task | None,
) -> list[Found]:
    """The task's decisions, and those of `ranked` that clear the bar, each after whatever updates it."""
    best_few = [each for each in ranked if not candidates.signals["echo"][each.place]][:LOOKED_AT]
    notes = [each for each in ranked if candidates.roles[each.place] == Role.NOTE and each not in best_few]
    worthy = [each for each in best_few + notes if _clears_the_bar(prompt, each.passage, candidates, each.place)]
    least = max((each.score for each in worthy), default=0) - _FAR_BELOW_THE_BEST
    worthy = [each for each in worthy if each.score > least or candidates.roles[each.place] == Role.NOTE]
    worthy = [each for each in worthy if not _only_acknowledges(each, ranked, candidates)]
    if task:
        worthy = _with_decisions(prompt, worthy, candidates, task)
    changes = [each for each in ranked if any(_may_change(each, hit, candidates) for hit in worthy)]
    changes.sort(key=lambda change: change.order, reverse=True)
    facts = [each for each in best_few + notes if wording.states_a_fact(each.passage.text)]
    facts = [each for each in facts if not task or candidates.roles[each.place] < Role.REPLY or each in worthy]
    found = newer_first(without_near_copies([*changes, *worthy], query.limit), facts, query, successors)
    if prompt is not Prompt.ABOUT_THE_PAST:
        found = [each for each in found if not (each.superseded or _is_outdated(each, changes))]
    return found[: max(most_hits(prompt), MOST_HITS if task and task.decisions else 0)]


def _with_decisions(prompt: Prompt, worthy: list[Found], candidates: Candidates, task: Task) -> list[Found]:
    """A question about the past may be about any part of it. All else is told only how things ended."""
    if prompt is Prompt.ABOUT_THE_PAST:
        endings = [end for each in worthy[:1] for end in task.ending_of(each)]
        return _each_once([*endings, *worthy, *task.decisions], kept=worthy)
    facts = [each for each in worthy if candidates.roles[each.place] < Role.REPLY]
    answers = [each for each in worthy if each not in facts]
    ended = [end for each in answers for end in task.ending_of(each)]
    if prompt is not Prompt.QUESTION:
        remarks = [each for each in facts if candidates.roles[each.place] == Role.SAID]
        requests = [
            each for each in remarks if not wording.is_about_oneself(each.passage.text) and task.was_a_request(each)
        ]
        facts, ended = [each for each in facts if each not in requests], [] if task.decisions else ended
    return _each_once([*facts, *task.decisions, *ended], kept=worthy)


def _each_once(found: Sequence[Found], *, kept: Sequence[Found]) -> list[Found]:
    """One for each message or commit, in the place of the first. The passage that matched is better than an excerpt."""
    matched = {each.key: each for each in reversed(kept)}
    return [matched.get(key, each) for key, each in {each.key: each for each in found}.items()]


def _may_change(later: Found, hit: Found, candidates: Candidates) -> bool:
    """A wrong line is worse than one too many, so a reported change needs only a weak link to the hit."""
    if not (later.order > hit.order and is_reported_change(later.passage)):
        return False
    meaning, shares_a_term = candidates.signals["meaning"][later.place], bool(later.passage.terms & hit.passage.terms)
    is_by_a_person = hit.passage.source == "text" and is_statement(hit.passage.record)
    is_fact = is_by_a_person and wording.only_states_facts(hit.passage.text)
    if is_fact and not candidates.signals["request"][later.place]:
        return shares_a_term or bool(meaning >= _RELATED_MEANING)
    if hit.place == NOWHERE:  # A decision is long, and has a few words in common with any remark.
        return overlap(later.passage.terms, hit.passage.terms) >= 0.5
    # An agent's reply has words in common with much, so the change must be about the prompt itself.
    is_about_the_prompt = candidates.signals["keywords"][later.place] >= 0.6 or meaning >= 2 * _RELATED_MEANING
    return bool(is_about_the_prompt) and may_update(later.passage, hit.passage)


def _is_outdated(hit: Found, changes: Sequence[Found]) -> bool:
    """Only a change that has half of the hit's terms keeps the hit out."""
    later = (change for change in changes if change.order > hit.order)
    return any(overlap(hit.passage.terms, change.passage.terms) >= 0.5 for change in later)


def _only_acknowledges(reply: Found, ranked: Sequence[Found], candidates: Candidates) -> bool:
    """As "Understood, Redis for the queue" does. It adds nothing, and would outlive a correction of what it repeats."""
    turn, roles = candidates.turns[reply.place], candidates.roles
    if roles[reply.place] != Role.REPLY or candidates.signals["question_before"][reply.place]:
        return False
    said = (each.passage for each in ranked if roles[each.place] == Role.SAID and candidates.turns[each.place] == turn)
    return any(overlap(reply.passage.terms, each.terms) >= 0.6 and wording.states_a_fact(each.text) for each in said)


def _clears_the_bar(prompt: Prompt, passage: Passage, candidates: Candidates, place: int) -> bool:
    role, evidence, size = candidates.roles[place], ranking.evidence(candidates), candidates.store_size
    signals = {name: float(values[place]) for name, values in candidates.signals.items()}
    bar, least = _BARS[prompt], 0.35 + 0.085 * math.log(size)  # The best chance match gets better as a store grows.
    # In a small store, what matches is seldom just one more time that the same thing was said.
    strictness = min(max(math.log(size / _SMALL_STORE) / math.log(_LARGE_STORE / _SMALL_STORE), 0), 1)
    is_remark = role == Role.SAID and not signals["request"] and len(passage.record.text) <= _LONGEST_STATEMENT
    is_echo = signals["quoted"] >= 1 and prompt not in _QUESTIONS
    may_be_an_old_order = strictness == 1 or (strictness > 0 and prompt not in _QUESTIONS)
    states_a_fact = wording.is_about_oneself if may_be_an_old_order else wording.states_a_fact
    is_fact = is_remark and not is_echo and states_a_fact(passage.text)
    if role == Role.NOTE or is_fact:
        return bool(evidence[place] >= least * min(bar.evidence, 1))
    if not (signals["beats_context"] and _may_answer(prompt, passage, role, signals)):
        return False
    # An answer need not repeat the words of its question.
    best = evidence[candidates.turns == candidates.turns[place]].max()
    return bool(
        best >= least * min(bar.evidence, 1 + strictness * (bar.evidence - 1))
        and signals["keywords_nearby"] >= strictness * bar.keywords_nearby
        and candidates.match.specificity >= strictness * bar.specificity
    )


def _may_answer(prompt: Prompt, passage: Passage, role: int, signals: Mapping[str, float]) -> bool:
    if role in (Role.SAID, Role.RELAYED):
        is_fact = wording.opens_with_a_fact if role == Role.SAID else wording.states_a_fact
        return prompt in _QUESTIONS and is_fact(passage.text)
    if len(passage.terms) < _FEWEST_TERMS and not (signals["question_before"] or signals["keywords"]):
        return False
    if prompt is Prompt.ABOUT_THE_PAST:
        return role in (Role.REPLY, Role.COMMIT)
    is_pasted_back = signals["quoted"] >= _PASTED_BACK and len(passage.text) > _LONGEST_STATEMENT
    if prompt is Prompt.OTHER or role not in (Role.REPLY, Role.COMMIT) or signals["interim"] or is_pasted_back:
        return False
    return prompt is not Prompt.TROUBLE or wording.explains(passage.text)
