"""Where text may be cut without cutting a thought."""

import re
from collections.abc import Callable, Iterator

_SENTENCE_END = re.compile(
    r"""[.!?。！？](?: (?<=[。！？])
      | (?<![.!?]{2}) (?<!\be\.g\.) (?<!\bi\.e\.) (?<!\bvs\.) (?<!\betc\.) (?<!^\d\.) (?!\.\.\))
        [.!?]*+ ["')*]*+ \s++ (?=\S))""",
    re.X,
)
_BOUNDARIES = (re.compile(r"\n\s*\n"), re.compile(r"\n"), _SENTENCE_END, re.compile(r"\s+"))


def any_of(phrases: str) -> str:
    """A pattern from a readable list of patterns, set apart by line breaks and by bars with spaces around them."""
    return "(?:" + "|".join(re.split(r" \| |\s*\n\s*", phrases.strip())) + ")"


def sentences(line: str) -> list[str]:
    return [sentence for piece in _cut_after(line, _SENTENCE_END) if (sentence := piece.strip())]


def all_sentences(text: str) -> list[str]:
    return [sentence for line in text.splitlines() for sentence in sentences(line)]


def split(text: str, limit: int, size: Callable[[str], int] = len, level: int = 0) -> list[str]:
    """Pieces within `limit` that join back to `text`, cut at the largest boundary that will do."""
    if len(text) <= 1 or (len(text) <= limit * 16 and size(text) <= limit):
        return [text]
    if level == len(_BOUNDARIES):
        middle = len(text) // 2
        return split(text[:middle], limit, size, level) + split(text[middle:], limit, size, level)
    pieces: list[str] = []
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
