"""Cut a conversation into requests that fit a model's window, in order, with nothing left out.

Chunks fill from the start, so adding a turn changes only the last of them, and the others stay cached.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from afterword._text import shorten
from afterword.backends.local.prose import split
from afterword.backends.local.summary.notes import Said

Count = Callable[[str], int]
_LABEL_TOKENS = 100


@dataclass(frozen=True)
class Piece:
    """A message, or a part of a long one."""

    source: Said
    text: str

    def render(self) -> str:
        return f"[turn {self.source.turn}] {shorten(self.source.speaker, 16)}: {self.text}\n"


def render(chunk: Sequence[Piece]) -> str:
    return "".join(piece.render() for piece in chunk)


def chunks(conversation: Sequence[Said], limit: int, count: Count) -> Iterator[list[Piece]]:
    chunk: list[Piece] = []
    used = 0
    for said in conversation:
        for text in split(said.text, max(limit - _LABEL_TOKENS, 1), count):
            piece = Piece(said, text)
            size = count(piece.render())
            if chunk and used + size > limit:
                yield from _verified(chunk, limit, count)
                chunk, used = [], 0
            chunk.append(piece)
            used += size
    if chunk:
        yield from _verified(chunk, limit, count)


def _verified(chunk: list[Piece], limit: int, count: Count) -> Iterator[list[Piece]]:
    """Token counts do not quite add up across a join, so count the whole, and halve it if need be."""
    if count(render(chunk)) <= limit or (len(chunk) == 1 and len(chunk[0].text) <= 1):
        yield chunk
        return
    if len(chunk) == 1:
        source, text = chunk[0].source, chunk[0].text
        chunk = [Piece(source, text[: len(text) // 2]), Piece(source, text[len(text) // 2 :])]
    yield from _verified(chunk[: len(chunk) // 2], limit, count)
    yield from _verified(chunk[len(chunk) // 2 :], limit, count)
