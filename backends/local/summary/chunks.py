"""Turn a conversation into text for a model to read, and split all of it into chunks that fit the context window."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from afterword._backend.tool_call import ToolCall
from afterword._text.strings import one_line, shorten
from afterword.backends.local.prose import split
from afterword.backends.local.store.records import Message
from afterword.backends.local.summary.commands import family, spelling

Count = Callable[[str], int]
_LABEL_TOKENS = 30
_SPELLINGS_SHOWN = 2  # For each command family and outcome, show only this many variants. More would add nothing.


@dataclass(frozen=True)
class Piece:
    """A message, a part of a long message, or a description of a tool call.

    `end` is the offset, in the whole text, at which this piece ends.
    """

    message: Message
    text: str
    end: int

    def render(self) -> str:
        return f"[{shorten(self.message.speaker or 'user', 16)}] {self.text}\n"


def render(chunk: Sequence[Piece]) -> str:
    return "".join(piece.render() for piece in chunk)


def in_order(conversation: Sequence[Message]) -> list[Message]:
    """Keep the stored order, but place by their times the tool calls that the hooks' worker stored separately."""
    timed, latest = [], float("-inf")
    for message in conversation:
        if message.call and not message.from_file:
            timed.append((message.at.timestamp(), message))
        else:
            latest = max(latest, message.at.timestamp())
            timed.append((latest, message))
    return [message for _, message in sorted(timed, key=lambda entry: entry[0])]


def whole_pieces(conversation: Sequence[Message]) -> list[Piece]:
    """Every message in full, and those tool calls that show something: a new command, a failure or a commit."""
    shown: dict[tuple[object, ...], set[str]] = {}
    errors: set[str] = set()
    pieces = []
    for message in conversation:
        text = "\n".join(_describe_call(message.call, shown, errors)) if message.call else message.text
        if text:
            pieces.append(Piece(message, text, len(text)))
    return pieces


def unread(pieces: Sequence[Piece], mapped: Mapping[str, int]) -> list[Piece]:
    """The pieces that a model has not read yet. `mapped` gives how many characters of each message it has read.

    A turn counts as read if its first and last messages are. Hooks capture only those two, and the messages between
    them, which the transcript adds later, are not worth another call.
    """
    turns: list[list[Piece]] = []
    for piece in pieces:
        # Tool calls with nothing said before them belong to the first turn.
        if not turns or (piece.message.is_prompt and not all(each.message.call for each in turns[-1])):
            turns.append([])
        turns[-1].append(piece)
    found = []
    for turn in turns:
        ends = [piece for piece in turn if not piece.message.call]
        if any(mapped.get(piece.message.id, 0) < piece.end for piece in ends[:1] + ends[-1:]):
            starts = ((piece, mapped.get(piece.message.id, 0)) for piece in turn)
            found += [
                Piece(piece.message, piece.text[start:], piece.end) for piece, start in starts if start < piece.end
            ]
    return found


def chunks(pieces: Sequence[Piece], limit: int, count: Count) -> Iterator[list[Piece]]:
    """Group the pieces, in order, into as few chunks of at most `limit` tokens as possible."""
    chunk: list[Piece] = []
    used = 0
    for whole in pieces:
        end = whole.end - len(whole.text)
        # A message that needs several chunks is cut small, so that its parts fill them.
        fits = len(whole.text) <= limit * 16 and count(whole.render()) <= limit
        texts = [whole.text] if fits else split(whole.text, max(limit // 4 - _LABEL_TOKENS, 8), count)
        for text in texts:
            end += len(text)
            piece = Piece(whole.message, text, end)
            size = count(piece.render())
            if chunk and used + size > limit:
                yield from _split_to_fit(chunk, limit, count)
                chunk, used = [], 0
            if chunk and chunk[-1].message is piece.message:
                piece = Piece(piece.message, chunk.pop().text + text, end)
            chunk.append(piece)
            used += size
    if chunk:
        yield from _split_to_fit(chunk, limit, count)


def _describe_call(call: ToolCall, shown: dict[tuple[object, ...], set[str]], errors: set[str]) -> Iterator[str]:
    for command in call.commands:
        if command.status != "failed" and (text := spelling(command)):
            seen = shown.setdefault((family(text), command.status), set())
            if text not in seen and len(seen) < _SPELLINGS_SHOWN:
                seen.add(text)
                yield f"{'worked' if command.status == 'ok' else 'result unknown'}: {text}"
    # Ignore failures of commands such as grep, which fails whenever it finds nothing.
    relevant = [each for each in call.commands if spelling(each) or each.text.startswith(("git ", "gh "))]
    if call.status == "failed" and relevant and call.error not in errors:
        errors.add(call.error)
        yield f"failed: {shorten(one_line(' && '.join(each.text for each in relevant)), 120)} → {call.error}"
    yield from (f"committed: {message}" for message in call.commits)
    if call.pull_request:
        yield f"pull request: {call.pull_request}"


def _split_to_fit(chunk: list[Piece], limit: int, count: Count) -> Iterator[list[Piece]]:
    """Count the chunk as a whole, and halve it until it fits.

    Joined text can have more tokens than the sum of its pieces.
    """
    if count(render(chunk)) <= limit or (len(chunk) == 1 and len(chunk[0].text) <= 1):
        yield chunk
        return
    if len(chunk) == 1:
        (piece,) = chunk
        first, second = piece.text[: len(piece.text) // 2], piece.text[len(piece.text) // 2 :]
        chunk = [Piece(piece.message, first, piece.end - len(second)), Piece(piece.message, second, piece.end)]
    yield from _split_to_fit(chunk[: len(chunk) // 2], limit, count)
    yield from _split_to_fit(chunk[len(chunk) // 2 :], limit, count)
