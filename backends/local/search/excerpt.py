"""What a hit shows of a long message: the passage that matched, and as many sentences around it as fit."""

from dataclasses import replace

from afterword.backends.local.prose import sentence_starts
from afterword.backends.local.store.passages import PASSAGE_CHARS, Passage


def with_context(passage: Passage) -> Passage:
    """What follows is added first, since an explanation comes after the words that name the problem."""
    message = passage.record.text
    if passage.source != "text" or len(message) <= PASSAGE_CHARS:
        return passage
    start = message.find(passage.text, passage.start)
    stop = max(
        _boundaries(message, start + len(passage.text), start + PASSAGE_CHARS), default=start + len(passage.text)
    )
    start = min(_boundaries(message, stop - PASSAGE_CHARS, start), default=start)
    return replace(passage, text=message[start:stop].strip(), start=start)


def _boundaries(message: str, start: int, stop: int) -> list[int]:
    ends = [place for place in (0, len(message)) if start <= place <= stop]
    return ends + sentence_starts(message, max(start, 0), stop)
