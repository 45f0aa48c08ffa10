"""Divides a session's new messages into parts, and chooses the earlier messages that each part quotes.

A part fits in one of the server's chunks, so it costs one call to its model, and so does any later change to it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from afterword._records import Record
from afterword.backends.hindsight.framing import frame

# Each message adds a row to the metadata that is copied to every fact.
_MOST_MESSAGES = 20
_QUOTED_CHARS = 500


def split_into_parts(messages: Iterable[Record], chunk_chars: int) -> list[list[Record]]:
    """A message that is longer than a chunk is a part of its own, which the server divides."""
    parts: list[list[Record]] = []
    for message in messages:
        if parts and can_be_one_part([*parts[-1], message], chunk_chars):
            parts[-1].append(message)
        else:
            parts.append([message])
    return parts


def can_be_one_part(messages: Sequence[Record], chunk_chars: int) -> bool:
    """A document has one date, by which the extractor reads "yesterday", and one set of tags for `where`."""
    first = messages[0]
    return (
        len(messages) <= _MOST_MESSAGES
        and all(each.at.date() == first.at.date() and same_metadata(each, first) for each in messages)
        and len(frame(messages)) <= chunk_chars
    )


def same_metadata(one: Record, other: Record) -> bool:
    """Python takes True for 1, and `where` does not."""
    return repr(sorted(one.metadata.items())) == repr(sorted(other.metadata.items()))


def last_turns(messages: Sequence[Record], count: int) -> list[Record]:
    """The prompt and the final reply of each of the last `count` turns."""
    chosen: list[Record] = []
    prompts = 0
    for message in reversed(messages):
        if prompts == count:
            break
        if message.speaker != "assistant":
            chosen.append(message)
            prompts += 1
        elif not chosen or chosen[-1].speaker != "assistant":
            chosen.append(message)
    return chosen[::-1]


def excerpt(message: Record) -> Record:
    """The end of a message, which is where a question usually is."""
    if len(message.text) <= _QUOTED_CHARS:
        return message
    return replace(message, text=f"…{message.text[1 - _QUOTED_CHARS :]}")
