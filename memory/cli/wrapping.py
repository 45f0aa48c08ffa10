"""Fit text to a terminal's width. Prose is broken between words, and code keeps its lines and its indentation."""

import re
from collections.abc import Iterator

from rich.cells import cell_len, chop_cells

_FENCE = re.compile(r"\s*(```|~~~)")
_CODE = re.compile(r" {4}|\s*[|│┌├└]")  # an indented line, or a row of a table
_LIST_MARKER = re.compile(r"\s*(?:[-*+•]|\d{1,3}[.)]|\[\d{1,3}\]) +|\s*")
# A word, with the spaces before it. Text in backticks counts as one word, so that a command can be copied.
_WORD = re.compile(r" *(?:`[^`]{1,200}`|[^ ])+")
_PLAIN_WORD = re.compile(r" *[^ ]+")
_PATH_OR_COMMAND = re.compile(r"[/\\`]")
_NARROWEST = 20


def wrap(text: str, width: int, *, keep_long_words: bool = False) -> Iterator[str]:
    """The lines to print. With `keep_long_words`, a long path or command is left for the terminal to fold."""
    width, in_fence = max(width, _NARROWEST), False
    for line in text.expandtabs(4).split("\n"):
        line = line.rstrip()
        if _FENCE.match(line):
            in_fence = not in_fence
        marker = _LIST_MARKER.match(line)
        lead = marker[0] if marker else ""
        is_code = in_fence or (_CODE.match(line) and not lead.strip())
        if cell_len(line) <= width:
            yield line
        elif is_code or len(lead) > width // 2:
            yield from chop_cells(line, width)
        else:
            lines = _fill(line.removeprefix(lead), width - len(lead), keep_long_words)
            yield lead + next(lines)
            yield from (" " * len(lead) + each for each in lines)


def clip(text: str, width: int) -> str:
    """One line of at most `width` columns."""
    if cell_len(text) <= width:
        return text
    return chop_cells(text, max(width - 1, 2))[0].rstrip() + "…"


def _fill(text: str, width: int, keep_long_words: bool) -> Iterator[str]:
    line = ""
    for word in _words(text, width, keep_long_words):
        if line and cell_len(line + word) > width:
            yield line
            line = ""
        line += word if line else word.lstrip(" ")
    yield line


def _words(text: str, width: int, keep_long_words: bool) -> Iterator[str]:
    for word in _WORD.findall(text):
        if (keep_long_words and _PATH_OR_COMMAND.search(word)) or cell_len(word.lstrip()) <= width:
            yield word
            continue
        for part in _PLAIN_WORD.findall(word):
            yield from [part] if cell_len(part.lstrip()) <= width else chop_cells(part, width)
