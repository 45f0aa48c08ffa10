"""Split text into sentences and passages, and compare texts by their terms."""

import re
from collections.abc import Callable, Iterator

from afterword._text.terms import whole_terms

_SAME_WORDING, _SAME_SUBJECT = 0.85, 0.6

# A full-width stop always ends a sentence. An ASCII one must be followed by white space, and must not belong to an
# ellipsis, a common abbreviation or a list number. Closing quotes and brackets stay with their sentence.
_SENTENCE_END = re.compile(
    r"""[.!?。！？](?: (?<=[。！？])
      | (?<![.!?]{2}) (?<!\be\.g\.) (?<!\bi\.e\.) (?<!\bvs\.) (?<!\betc\.) (?<!^\d\.) (?!\.\.\))
        [.!?]*+ ["')*]*+ \s++ (?=\S))""",
    re.X,
)
_LINE_END = re.compile(r"\n")
_BOUNDARIES = (re.compile(r"\n\s*\n"), _LINE_END, _SENTENCE_END, re.compile(r"\s+"))


def overlap(part: frozenset[str], whole: frozenset[str]) -> float:
    """The share of `part` that `whole` holds."""
    return len(part & whole) / len(part) if part else 0.0


def is_copy(text: str, edited: str, correction: str | None = None) -> bool:
    """Tell whether a text says the same as a note that the user deleted from MEMORY.md, or corrected there.

    With a `correction`, a text in other words counts too, if it is on the same subject and has what was wrong.
    """
    if same_text(text, edited):
        return True
    own, old = whole_terms(text), whole_terms(edited)
    if correction is None:
        has_same_numbers = not any(term[0].isdigit() for term in own ^ old)
        return has_same_numbers and min(overlap(own, old), overlap(old, own)) >= _SAME_WORDING
    new, emphasis = whole_terms(correction), whole_terms("always never remember please must going forward future")
    wrong, right = old - new, new - old
    if not wrong or not wrong <= own or right & own:
        return False
    own_subject, subject = own - wrong - emphasis, (old & new) - emphasis
    return max(overlap(own_subject, subject), overlap(subject, own_subject)) >= _SAME_SUBJECT


def same_text(one: str, other: str) -> bool:
    return one.casefold().rstrip(".! ").split() == other.casefold().rstrip(".! ").split()


def any_of(phrases: str) -> str:
    """Build a regex that matches any of several patterns, which are given one to a line or separated by " | "."""
    return "(?:" + "|".join(re.split(r" \| |\s*\n\s*", phrases.strip())) + ")"


def sentences(line: str) -> list[str]:
    return [sentence for sentence in map(str.strip, _cut_after(line, _SENTENCE_END)) if sentence]


def all_sentences(text: str) -> list[str]:
    return [sentence for line in text.splitlines() for sentence in sentences(line)]


def sentence_starts(text: str, start: int, stop: int) -> list[int]:
    """Where a sentence or a line begins, between two places in the text."""
    return [match.end() for boundary in (_LINE_END, _SENTENCE_END) for match in boundary.finditer(text, start, stop)]


def split(text: str, limit: int, size: Callable[[str], int] = len, level: int = 0) -> list[str]:
    """Split `text` into pieces whose `size` is within `limit`, and which join back to `text`.

    Larger boundaries are preferred. `level` is the index in `_BOUNDARIES` of the largest one that is still to be tried.
    """
    # `size` may be slow, so it is not called on text that is plainly too long.
    if len(text) <= 1 or (len(text) <= limit * 16 and size(text) <= limit):
        return [text]
    if level == len(_BOUNDARIES):
        middle = len(text) // 2
        return split(text[:middle], limit, size, level) + split(text[middle:], limit, size, level)
    pieces: list[str] = []
    # Starting over the limit makes the first part begin a new piece.
    used = limit + 1
    for part in _cut_after(text, _BOUNDARIES[level]):
        for piece in split(part, limit, size, level + 1):
            cost = size(piece)
            if used + cost <= limit:
                pieces[-1] += piece
                used += cost
            else:
                pieces.append(piece)
                used = cost
    return pieces


def _cut_after(text: str, boundary: re.Pattern[str]) -> Iterator[str]:
    start = 0
    for match in boundary.finditer(text):
        yield text[start : match.end()]
        start = match.end()
    if start < len(text):
        yield text[start:]
