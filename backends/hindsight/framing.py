"""Several messages as one text, with a label before each, and the way back.

A line of a message that looks like a label gets a backslash in front, so no text can pass for another speaker's.
"""

import re
from collections.abc import Iterable

from afterword._records import Record
from afterword._text.strings import one_line, shorten

_LABEL = re.compile(r"(?:\A|\n)\[[^\]\n]*\]: ")
_LOOKALIKE = re.compile(r"^(?=\\*\[[^\]\n]*\]: )", re.M)
_ESCAPE = re.compile(r"^\\(?=\\*\[[^\]\n]*\]: )", re.M)
_SPEAKER_CHARS = 64


def frame(messages: Iterable[Record]) -> str:
    return "\n".join(_label(message) + _LOOKALIKE.sub(r"\\", message.text) for message in messages)


def unframe(text: str) -> list[str]:
    """The text of each message. Whatever comes before the first label is left out."""
    return [_ESCAPE.sub("", piece) for piece in _LABEL.split(text)[1:]]


def speakers_in(text: str) -> list[str]:
    return [label.strip()[1:-2] for label in _LABEL.findall(text)]


def without_labels(text: str) -> str:
    """For a fragment, which may start in the middle of a message."""
    return "\n".join(_ESCAPE.sub("", piece) for piece in _LABEL.split(text) if piece)


def _label(message: Record) -> str:
    speaker = shorten(one_line(message.speaker or "unknown"), _SPEAKER_CHARS)
    return f"[{speaker.replace('[', '(').replace(']', ')')}]: "
