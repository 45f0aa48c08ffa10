"""What kind of thing a prompt or a message is, going by its wording.

The wording is English. In other languages a prompt is a question if it ends with a question mark.
"""

import re
from enum import Enum, auto

from afterword.backends.local.prose import all_sentences, any_of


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
    this | these | here | now | then | just | above | (?:did|do|have|are|were) you
    ^\\w+ (?:did|does|is|was|would|about) (?:it|that|they|those)
""")
_POINTS_AT_A_THING = _pattern("this is | these are | here")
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
_LONGEST_REMARK = 200


class Prompt(Enum):
    ABOUT_THE_PAST = auto()
    QUESTION = auto()
    TROUBLE = auto()
    OTHER = auto()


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


def explains(text: str) -> bool:
    """Whether it gives a cause or a fix."""
    return bool(_EXPLAINS.search(text))


def states_a_fact(text: str) -> bool:
    """Whether it has a sentence that is no question, request or bare complaint."""
    return any(map(_is_statement, all_sentences(text)))


def only_states_facts(text: str) -> bool:
    """Whether it is a few such sentences on one line, and nothing else."""
    is_short = len(text) <= _LONGEST_REMARK and "\n" not in text
    return is_short and all(map(_is_statement, all_sentences(text)))


def is_about_oneself(text: str) -> bool:
    """As "I am allergic to nuts" is, and an order or a remark on the work at hand is not."""
    is_of_the_moment = _CONTINUES.search(text) or _POINTS_AT_A_THING.search(text)
    return only_states_facts(text) and bool(_ABOUT_ONESELF.search(text)) and not is_of_the_moment


def opens_with_a_fact(text: str) -> bool:
    """A message that opens with a request is a request, whatever else it states."""
    return not _CONTINUES.search(text) and any(map(_is_statement, all_sentences(text)[:1]))


def _is_statement(sentence: str) -> bool:
    return not _asks(sentence) and (explains(sentence) or not _TROUBLE.search(sentence))


def _asks(text: str) -> bool:
    return is_question(text) or bool(_ASKS_FOR_WORK.search(text))
