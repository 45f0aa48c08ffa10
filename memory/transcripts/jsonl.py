"""Read JSON values one at a time, in bounded memory, from files that are not always well formed.

JSON Lines, pretty-printed values and several values on one line are all accepted. A top-level list, or the list under a
top-level `messages` key, is yielded member by member, so that one huge document is streamed too.

A "torn" record is one that was only partly written, because its writer died.
"""

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

from afterword._system import limits

# A long line is read in pieces of this many characters.
_PIECE = 1 << 20
_SMALL_DOCUMENT = 1 << 22
_MOST_LEADING_BAD_LINES = 100  # After this many bad lines and no good one, the file is taken not to be JSON.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_STRING_BODY = re.compile(r'(?:[^"\\\n]++|\\.)*+')
# Text up to the next quote or bracket. `_SKIPPED_RUN` is the same, but also passes over complete strings.
_PLAIN_RUN = re.compile(r'[^"\[\]{}]*')
_SKIPPED_RUN = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\\n]++|\\.)*+")*+')
_RECORD_START = re.compile(r'\{\s*"')
# An incomplete Unicode escape at the end of a string that was cut short.
_CUT_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*+)\\u[0-9a-fA-F]{0,3}$")
_DECODER = json.JSONDecoder(strict=False)
_UNREADABLE = (ValueError, RecursionError)


class JsonStream:
    """Iterate once. `bad_lines` then holds the first line of each value that could not be read.

    In a line too long to parse whole, containers under a key in `unwanted` are passed over, and a string is cut
    soon after `string_limit` characters.
    """

    def __init__(self, text: TextIO, *, string_limit: int, unwanted: frozenset[str] = frozenset()) -> None:
        self.line = 0
        self.bad_lines: list[int] = []
        self._text, self._read_ahead = text, io.StringIO()
        self._unwanted = {f'"{key}"' for key in unwanted}
        self._string_limit = string_limit
        self._piece, self._position, self._starts_line, self._seen_value = "\n", 0, True, False

    def keep(self, key: str) -> None:
        """Take a key out of `unwanted`, once the file has shown that it is needed."""
        self._unwanted.discard(f'"{key}"')

    def __iter__(self) -> Iterator[Any]:
        while self._advance() and (self._seen_value or len(self.bad_lines) < _MOST_LEADING_BAD_LINES):
            try:
                value = self._whole_value()
            except _UNREADABLE:
                yield from self._scan_line()
            else:
                self._seen_value = True
                yield from _members(value)

    def _advance(self) -> bool:
        """Take the next line, or the next piece of a long one."""
        self._starts_line = self._piece.endswith("\n")
        self._piece = self._read_ahead.readline(_PIECE) or self._text.readline(_PIECE)
        self._position = 0
        if self._starts_line:
            self.line += 1
        return bool(self._piece)

    def _whole_value(self) -> Any:
        """The fast path: one value on one line, or a small pretty-printed file."""
        if len(self._piece) == _PIECE:
            raise ValueError("too long to parse whole")
        if self.line > 1 or self._piece.strip() not in ("{", "["):
            return _DECODER.decode(self._piece)
        rest = self._text.read(_SMALL_DOCUMENT)
        self._read_ahead = io.StringIO(rest)
        value = _DECODER.decode(self._piece + rest)
        self._read_ahead = io.StringIO()
        return value

    def _scan_line(self) -> Iterator[Any]:
        """The slow path: find where each value on this line ends, reading on if it spans lines."""
        while self._skip(_BETWEEN_VALUES):
            line, piece, start = self.line, self._piece, self._position
            try:
                yield from self._scan_value(top=True)
                self._seen_value = True
            except _UNREADABLE:
                self.bad_lines.append(line)
                at_new_line = self._piece is not piece and self._starts_line and self._position == 0
                last_line_of_value = self.line - 1 if at_new_line else self.line
                if last_line_of_value == line:
                    yield from _value_after_tear(piece, start)
                if not (at_new_line and self._piece.startswith("{")):
                    while not self._piece.endswith("\n") and self._advance():
                        pass
                    return

    def _scan_value(self, *, top: bool) -> Iterator[Any]:
        if self._piece[self._position] == "[" and top:
            yield from self._scan_members()
            return
        if self._piece[self._position] not in "{[":
            raise ValueError("not a container")
        kept: list[str] = []
        depth = size = 0
        key = ""
        while True:
            start = self._position
            more = self._skip(_PLAIN_RUN)
            text = self._piece[start : self._position]
            if not more:
                self._continue_value()
            elif (mark := self._piece[self._position]) == '"':
                key = self._scan_string(self._string_limit)
                text += key
            elif mark in "[{" and key in self._unwanted and ":" in text:
                self._pass_over_container()
                text += "null"
            elif mark == "[" and top and depth == 1 and key == '"messages"':
                yield _DECODER.decode("".join(kept) + text + "[]}")
                yield from self._scan_members()
                kept, text = [], '{"messages":[]'
            else:
                depth += 1 if mark in "[{" else -1
                text += mark
                self._position += 1
            kept.append(text)
            size += len(text) + 16  # Many tiny values cost more than their characters.
            if depth > limits.JSON_DEPTH or size > limits.JSON_RECORD_CHARS:
                raise ValueError("past a limit")
            if not depth:
                yield _DECODER.decode("".join(kept))
                return

    def _scan_members(self) -> Iterator[Any]:
        self._position += 1
        while True:
            while not self._skip(_BETWEEN_VALUES):
                if not self._advance():
                    raise ValueError("the list never ends")
            if self._piece[self._position] == "]":
                self._position += 1
                return
            try:
                member, self._position = _DECODER.raw_decode(self._piece, self._position)
            except _UNREADABLE:
                yield from self._scan_value(top=False)
            else:
                yield member

    def _scan_string(self, limit: int) -> str:
        kept, size = ['"'], 0
        self._position += 1
        while True:
            start = self._position
            more = self._skip(_STRING_BODY)
            if size < limit:
                kept.append(self._piece[start : self._position])
            size += self._position - start
            rest = self._piece[self._position : self._position + 2]
            if more and rest[0] == '"':
                self._position += 1
                body = "".join(kept)
                return (body if size < len(body) else _CUT_ESCAPE.sub(r"\1", body)) + '"'
            if rest not in ("", "\\") or not self._advance():
                raise ValueError("the string never ends")
            self._piece = rest + self._piece

    def _pass_over_container(self) -> None:
        depth = 0
        while True:
            if not self._skip(_SKIPPED_RUN):
                self._continue_value()
            elif (mark := self._piece[self._position]) == '"':
                self._scan_string(0)
            else:
                depth += 1 if mark in "[{" else -1
                self._position += 1
                if not depth:
                    return

    def _continue_value(self) -> None:
        """Read the next piece of an unfinished value.

        A brace in the first column starts the next record, which means that the current one is torn.
        """
        in_list = self._piece.rstrip().endswith(("[", "},")) and not self._seen_value
        if not self._advance():
            raise ValueError("the value never ends")
        if self._starts_line and self._piece.startswith("{") and not in_list:
            raise ValueError("torn")

    def _skip(self, pattern: re.Pattern[str]) -> bool:
        """Move past a match, and say whether any of the piece is left."""
        match = pattern.match(self._piece, self._position)
        self._position = match.end() if match else self._position
        return self._position < len(self._piece)


def _members(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and isinstance(value.get("messages"), list):
        yield value | {"messages": []}
        value = value["messages"]
    if isinstance(value, list):
        yield from value
    else:
        yield value


def _value_after_tear(line: str, start: int) -> Iterator[Any]:
    """Recover a complete record that was appended to the same line as a torn one."""
    for candidate in islice(_RECORD_START.finditer(line, start + 1), 50):
        try:
            value, end = _DECODER.raw_decode(line, candidate.start())
        except _UNREADABLE:
            continue
        if not line[end:].strip():
            yield value
            return
