"""Split text at natural boundaries: paragraphs, lines, sentences and words."""

import re
from collections.abc import Callable, Iterator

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
