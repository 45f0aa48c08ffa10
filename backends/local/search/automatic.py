"""The bar for a hit that nobody asked for. Most prompts are about the work at hand, and need no past.

How high the bar is depends on the kind of prompt. Those are told by English wording, so in other languages a prompt is
a question if it ends with a question mark, and is otherwise held to the highest bar.
"""

import math
import re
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
_EXPLAINS = _pattern("because | caus(?:e[ds]?|ing) | fix(?:e[ds])? | instead | need(?:s|ed) | must | resolved | solved")
_ABOUT_ONESELF = _pattern("i | my | we | our")
_LONGEST_STATEMENT = 300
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


_BARS = {
    Prompt.ABOUT_THE_PAST: _Bar(1.2, 0.75, 0, most_hits=4),
    Prompt.QUESTION: _Bar(1.2, 1.0, 0.6, most_hits=3),
    Prompt.TROUBLE: _Bar(1.2, 1.1, 0.7, most_hits=2),
    Prompt.OTHER: _Bar(2, 1.35, 0.7, most_hits=1),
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
    role, evidence = candidates.roles[place], ranking.evidence(candidates)
    signals = {name: values[place] for name, values in candidates.signals.items()}
    bar = _BARS[prompt]
    least = 0.35 + 0.085 * math.log(candidates.store_size)  # The best chance match gets better as a store grows.
    if role == Role.NOTE or (role == Role.SAID and not signals["request"] and _states_a_fact(passage.record.text)):
        return bool(evidence[place] >= least * min(bar.evidence, 1))
    is_pasted_back = signals["quoted"] >= _PASTED_BACK and len(passage.text) > _LONGEST_STATEMENT
    is_conclusion = role in (Role.REPLY, Role.COMMIT) and not (signals["interim"] or is_pasted_back)
    if prompt is Prompt.ABOUT_THE_PAST:
        is_answer = role in (Role.REPLY, Role.COMMIT, Role.RELAYED) or (role == Role.SAID and not _asks(passage.text))
    elif prompt is Prompt.TROUBLE:
        is_answer = is_conclusion and bool(_EXPLAINS.search(passage.text))
    else:
        is_answer = is_conclusion
    # An answer need not repeat the words of its question. But what was done for a like request does not help.
    best = evidence[place] if prompt is Prompt.OTHER else evidence[candidates.turns == candidates.turns[place]].max()
    is_close = best >= least * bar.evidence and signals["keywords_nearby"] >= bar.keywords_nearby
    return bool(is_answer and is_close and signals["beats_context"] and candidates.specificity >= bar.specificity)


def _states_a_fact(message: str) -> bool:
    """As in "I am allergic to nuts", and unlike a request, a complaint, or a remark on the work of the moment."""
    return len(message) <= _LONGEST_STATEMENT and any(map(_is_statement, all_sentences(message)))


def _is_statement(sentence: str) -> bool:
    is_of_the_moment = any(each.search(sentence) for each in (_CONTINUES, _POINTS_AT_THE_PRESENT, _TROUBLE))
    return bool(_ABOUT_ONESELF.search(sentence)) and not (is_of_the_moment or _asks(sentence))


def _asks(text: str) -> bool:
    return is_question(text) or bool(_ASKS_FOR_WORK.search(text))
