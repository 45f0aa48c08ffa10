"""The bar for a hit that nobody asked for. Most prompts are about the work at hand, and need no past.

How high the bar is depends on the kind of prompt. Those are told by English wording, so in other languages a prompt is
a question if it ends with a question mark, and is otherwise held to the highest bar.
"""

import math
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from afterword.backends.local.prose import all_sentences, any_of
from afterword.backends.local.search import ranking
from afterword.backends.local.search.index import Role
from afterword.backends.local.search.signals import Candidates
from afterword.backends.local.store.passages import Passage


def _pattern(phrases: str, start: str = r"\b") -> re.Pattern[str]:
    return re.compile(rf"{start}{any_of(phrases)}\b", re.I)


_ASKS = _pattern("what | why | how | which | when | where | who | whose | did | do(?:es)? (?:i|we|the)", start="^")
_ASKS_TO_REMEMBER = _pattern("""
    remind me | (?:do|can) you (?:remember|recall) | (?:remember|recall) (?:when|what|how|why|that time)
    last time | the other day | (?:previous|earlier|last|another) (?:session|conversation)
""")
_ASKS_TO_CATCH_UP = _pattern("(?:leave|left) off | catch me up | recap | summari[sz]e")
_PAST_TENSE = _pattern(
    "did(?:n['’]t)? | was(?:n['’]t)? | were(?:n['’]t)? | had | have(?:n['’]t)? we | (?:what|who) \\w+ed"
)
# These point at something that is in the conversation already.
_CONTINUES = _pattern(
    "ok(?:ay)? | y(?:es|eah|ep) | no | but | and | so | also | then | wait | hm+ | sorry | (?:what|how) about",
    start="^",
)
_POINTS_AT_THE_PRESENT = _pattern("""
    this | these | here | now | just | above | (?:did|do|have|are|were) you
    ^\\w+ (?:did|does|is|was|would|about) (?:it|that|they|those)
""")
_ASKS_FOR_WORK = _pattern("""
    (?:can|could|would|will) you | (?:can|should|shall) we | let['’]?s | please | i (?:want|need|would|['’]d)
    we (?:should|need|want|could)
""")
_TROUBLE = _pattern("""
    fail(?:s|ed|ing|ure)? | errors? | exception | panics? | crash(?:es|ed|ing)? | broken? | flaky | hang(?:s|ing)?
    time[sd]? ?out | (?:not|n['’]t) work(?:ing)?
""")
_EXPLAINS = _pattern("""
    because | caus(?:e[ds]?|ing) | fix(?:e[ds])? | instead | need(?:s|ed) | must | (?:re)?solved | unless | without
""")
_ABOUT_ONESELF = _pattern("i | my | we | our | always | never")
_LONGEST_STATEMENT = 300
_FEWEST_TERMS = 4  # A reply with fewer, such as "Noted.", says nothing unless it answers a question.
_SMALL_STORE, _LARGE_STORE = 20, 200  # in passages
_PASTED_BACK = 0.5  # the share of a long passage's terms that a prompt has if it only quotes the passage


class Prompt(Enum):
    ABOUT_THE_PAST = auto()
    QUESTION = auto()
    TROUBLE = auto()
    OTHER = auto()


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
    Prompt.OTHER: _Bar(2, 1.35, 0.7, most_hits=2),
}


def kind_of(prompt: str) -> Prompt:
    """Earlier turns may come before the prompt, and so may a pasted log, so the last line is what counts."""
    line = prompt.strip().rpartition("\n")[2].strip()
    if _ASKS_TO_REMEMBER.search(line):
        return Prompt.ABOUT_THE_PAST
    stands_alone = not (_CONTINUES.search(line) or _POINTS_AT_THE_PRESENT.search(line) or _ASKS_FOR_WORK.search(line))
    if stands_alone and is_question(line):
        return Prompt.ABOUT_THE_PAST if _PAST_TENSE.search(line) else Prompt.QUESTION
    return Prompt.TROUBLE if _TROUBLE.search(prompt) else Prompt.OTHER


def is_question(text: str) -> bool:
    return text.rstrip().endswith(("?", "？")) or bool(_ASKS.search(text.strip()))


def asks_what_happened(prompt: str) -> bool:
    """For a prompt that names a time and no topic. "Commit the latest changes" is one, but asks nothing."""
    return is_question(prompt) or bool(_ASKS_TO_REMEMBER.search(prompt) or _ASKS_TO_CATCH_UP.search(prompt))


def most_hits(prompt: Prompt) -> int:
    return _BARS[prompt].most_hits


def is_worth_injecting(prompt: Prompt, passage: Passage, candidates: Candidates, place: int) -> bool:
    role, evidence, size = candidates.roles[place], ranking.evidence(candidates), candidates.store_size
    signals = {name: float(values[place]) for name, values in candidates.signals.items()}
    bar, least = _BARS[prompt], 0.35 + 0.085 * math.log(size)  # The best chance match gets better as a store grows.
    # In a small store, what matches is seldom just one more time that the same thing was said.
    strictness = min(max(math.log(size / _SMALL_STORE) / math.log(_LARGE_STORE / _SMALL_STORE), 0), 1)
    is_remark = role == Role.SAID and not signals["request"] and len(passage.record.text) <= _LONGEST_STATEMENT
    is_echo = signals["quoted"] >= 1 and prompt not in _QUESTIONS
    is_fact = is_remark and not is_echo and states_a_fact(passage, of_oneself=strictness == 1)
    if role == Role.NOTE or is_fact:
        return bool(evidence[place] >= least * min(bar.evidence, 1))
    if not (signals["beats_context"] and _may_answer(prompt, passage, role, signals)):
        return False
    # An answer need not repeat the words of its question. But what was done for a like request does not help.
    best = evidence[place] if prompt is Prompt.OTHER else evidence[candidates.turns == candidates.turns[place]].max()
    return bool(
        best >= least * min(bar.evidence, 1 + strictness * (bar.evidence - 1))
        and signals["keywords_nearby"] >= strictness * bar.keywords_nearby
        and candidates.specificity >= strictness * bar.specificity
    )


def _may_answer(prompt: Prompt, passage: Passage, role: int, signals: Mapping[str, float]) -> bool:
    if role in (Role.SAID, Role.RELAYED):
        return prompt in _QUESTIONS and not _CONTINUES.search(passage.text) and states_a_fact(passage)
    if len(passage.terms) < _FEWEST_TERMS and not (signals["question_before"] or signals["keywords"]):
        return False
    if prompt is Prompt.ABOUT_THE_PAST:
        return role in (Role.REPLY, Role.COMMIT)
    is_pasted_back = signals["quoted"] >= _PASTED_BACK and len(passage.text) > _LONGEST_STATEMENT
    if role not in (Role.REPLY, Role.COMMIT) or signals["interim"] or is_pasted_back:
        return False
    return prompt is not Prompt.TROUBLE or bool(_EXPLAINS.search(passage.text))


def states_a_fact(passage: Passage, *, of_oneself: bool = False) -> bool:
    """Whether it has a sentence that is no question, request or bare complaint.

    With `of_oneself`, that must be like "I am allergic to nuts", and not an order or a remark on the work at hand.
    """
    for sentence in all_sentences(passage.text):
        if _asks(sentence) or (_TROUBLE.search(sentence) and not _EXPLAINS.search(sentence)):
            continue
        if not of_oneself or (_ABOUT_ONESELF.search(sentence) and not _CONTINUES.search(sentence)):
            return True
    return False


def _asks(text: str) -> bool:
    return is_question(text) or bool(_ASKS_FOR_WORK.search(text))
