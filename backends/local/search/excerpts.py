"""The few sentences of a long message that tell a task what was decided, and why."""

import re
from collections.abc import Mapping

from afterword._text.sentences import sentences
from afterword._text.strings import one_line, shorten
from afterword._text.terms import terms
from afterword.backends.local.search import wording

_CHARS, _SENTENCE_CHARS = 700, 350
_FEWEST_WORDS = 4
_CODE_BLOCK = re.compile(r"^ *```.*?(?:^ *```|\Z)", re.M | re.S)
_LINK = re.compile(r"\[([^\[\]\n]+)\]\([^()\s]+\)")
_MARKUP = re.compile(r"^ *(?:#+|[-*>]|\d+\.) +|\*\*", re.M)
_WRAPPED = re.compile(r"(?<=\S)\n *(?![-*\s]|\d+\.)")


def excerpt(message: str, weights: Mapping[str, float], *, is_commit: bool) -> str:
    """`weights` says how much each of the task's terms counts. A commit always keeps its subject."""
    if len(message) <= _CHARS:
        return message
    if is_commit:
        message = _WRAPPED.sub(" ", message)
    plain = _MARKUP.sub("", _LINK.sub(r"\1", _CODE_BLOCK.sub("", message)))
    parts = [shorten(one_line(each), _SENTENCE_CHARS) for line in plain.splitlines() for each in sentences(line)]
    matches = [sum(weights.get(term, 0) for term in set(terms(each))) for each in parts]
    best = max(matches, default=0) or 1

    def worth(place: int) -> float:
        text, before = parts[place], matches[place - 1] if place else 0
        if is_commit and not place:
            return 10
        if len(text.split()) < _FEWEST_WORDS or wording.is_routine(text):
            return 0
        # A message starts with its point, and a reason follows the words that name the problem.
        return (matches[place] + 0.3 * before) / best + 0.4 * wording.gives_a_reason(text) + 0.8 / (1 + place / 3)

    chosen, room = list[int](), _CHARS
    for place in sorted(filter(worth, range(len(parts))), key=worth, reverse=True):
        if len(parts[place]) < room:
            chosen.append(place)
            room -= len(parts[place]) + 1
    pieces = (
        parts[each] if each - 1 in chosen or each == min(chosen) else f"… {parts[each]}" for each in sorted(chosen)
    )
    return "\n".join(pieces) or shorten(message, _CHARS)
