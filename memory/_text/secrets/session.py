"""The secrets that only the rest of a conversation shows: a value that was masked before, and an answer to a request.

A value is remembered by its length and 20 bits of its hash. That is enough to know it again in one conversation, and
too little to work it out from, unless it is weak enough to be guessed.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self

from afterword._text.secrets.labelled import passphrase_at
from afterword._text.secrets.labels import (
    COMMON_WORDS,
    Kind,
    Label,
    find_label_words,
    find_labels,
    is_label_word,
    is_property,
)
from afterword._text.secrets.patterns import MASK, Span, regex
from afterword._text.secrets.values import Link, is_unlike_a_word, secret_in_cell
from afterword._text.small_talk import is_small_talk

_MOST_VALUES, _LONGEST_VALUE, _LONGEST_PHRASE = 200, 256, 64
_LONGEST_ANSWER, _END_OF_REPLY = 200, 600
# Passwords of local servers, which are also the subject of the talk.
_USUAL_DEFAULTS = "postgres mariadb mongodb rabbitmq elastic docker example testing develop development localhost"
_WORD = r"""[^\s"'`,;()<>]+"""
_NO_ADDRESS = r"[^./:\\]{8,}"
_ASKING_VERB = r"what(?:'s|[ ]is) | send | give | share | paste | provide | enter | need | tell | type | supply | have"
_REQUEST = rf"(?i) [?？:] \W*$ | \b (?:{_ASKING_VERB}) \b"
_REQUEST_FOR_THE_VALUE = rf"(?i) \b (?:{_ASKING_VERB}) (?:[ ]me)? [ ] (?:the|your|its|an?) [ ] (?: [\w-]+[ ] ){{0,3}} $"
_NAMES_A_THING = r"(?i) \b (?: the | your | which | an? (?![ ]\w+[ ]one) | I[ ](?!enter|type|use|put) ) \b"


class SessionSecrets:
    """`asked` is what the last reply asked for: a `Kind`'s name, with "!" after it if it plainly wants the value."""

    def __init__(self) -> None:
        self._marks: dict[str, None] = {}
        self.asked = ""

    def load(self, saved: str | None, *, with_request: bool = True) -> Self:
        """Add what `dump` gave."""
        if saved:
            asked, *marks = saved.split(" ")
            self._add(marks)
            self.asked = asked if with_request else self.asked
        return self

    def dump(self) -> str | None:
        return " ".join([self.asked, *self._marks]) or None

    def remember(self, value: str) -> None:
        """Remember a value that is being masked, and those of its words that could stand for it."""
        value = regex(r"(?i) </?private>").sub("", value[: 10 * _LONGEST_VALUE]).strip()
        words = [word.rpartition("=")[2].rstrip(".:") for word in regex(_WORD).findall(value)]
        values = [value, *(word for word in words if regex(_NO_ADDRESS).fullmatch(word) and is_unlike_a_word(word))]
        self._add(_mark(each) for each in values if _is_distinctive(each))

    def find_repeats(self, text: str) -> Iterable[Span]:
        if not self._marks:
            return ()
        shapes = {mark.partition(":")[0] for mark in self._marks}
        places = [_runs(text, {int(shape) for shape in shapes if shape.isdigit()})]
        for length in (shape.removesuffix("s") for shape in shapes if not shape.isdigit()):
            phrases = regex(rf"(?<![A-Za-z0-9]) (?= (\S.{{{int(length) - 2}}}\S) (?![A-Za-z0-9]) )").finditer(text)
            places.append(each.span(1) for each in phrases)
        return ((start, end) for start, end in chain(*places) if _mark(text[start:end]) in self._marks)

    def find_answers(self, prompt: str) -> Iterator[Span]:
        if not self.asked or len(prompt) > _LONGEST_ANSWER or is_small_talk(prompt):
            return
        label = Label(Kind[self.asked.rstrip("!")], word="", name="", before="", end=0)
        words = list(regex(r"""[^\s"'`]+""").finditer(prompt))
        link = Link.SAID if self.asked.endswith("!") else Link.BESIDE
        if link is Link.SAID and label.kind is Kind.PASSWORD:
            link = Link.LISTED if len(words) == 1 else link
            yield from filter(None, [passphrase_at(prompt, 0)])
        for word in words:
            if regex(r"= \w | :// | \\").search(word[0]):  # A setting or a URL is judged by its own label.
                continue
            if span := secret_in_cell(word[0], word.start(), label, link):
                yield span

    def note_request(self, reply: str) -> None:
        """The last request counts. If it names nothing, as "What should I enter?" does, the sentence before it does."""
        self.asked, end = "", reply[-_END_OF_REPLY:]
        if not find_label_words(end):
            return
        said = [each for each in regex(r"(?<=[.!?？。]) \s | \n").split(end) if each.strip()]
        for index in reversed(range(len(said))):
            if regex(_REQUEST).search(said[index]):
                names_nothing = not (_requested(said[index]) or regex(_NAMES_A_THING).search(said[index]))
                self.asked = _requested(said[max(index - names_nothing, 0)], is_plain=names_nothing)
                if self.asked or regex(_NAMES_A_THING).search(said[index]):
                    return

    def _add(self, marks: Iterable[str]) -> None:
        self._marks = dict.fromkeys([*self._marks, *marks][-_MOST_VALUES:])


def _requested(sentence: str, *, is_plain: bool = False) -> str:
    """The value for `SessionSecrets.asked`. A password comes first, since it is the kind that most values can be."""
    for label in sorted(find_labels(sentence), key=lambda label: label.kind.value):
        if not any(map(is_property, sentence[label.end :].lower().strip(" ?.").split()[:1])):
            is_wanted = regex(rf"(?i) \b (?:{_ASKING_VERB}) [ ] it \b").search(sentence, label.end)
            if is_plain or is_wanted or regex(_REQUEST_FOR_THE_VALUE).search(label.before.replace("’", "'")):
                return f"{(Kind.SECRET if label.kind is Kind.KEY else label.kind).name}!"
            return label.kind.name
    return ""


def _runs(text: str, lengths: set[int]) -> Iterator[Span]:
    """Each stretch of one of these lengths that has no space in it, and does not start or end inside a word."""
    for run in regex(rf"(?<!\S) \S{{{min(lengths)},}}+").finditer(text) if lengths else ():
        marks = [each.start() for each in regex("[^A-Za-z0-9]").finditer(text, *run.span())]
        ends = {*marks, run.end()}
        for start in (run.start(), *(mark + 1 for mark in marks)):
            yield from ((start, start + length) for length in lengths if start + length in ends)


def _is_distinctive(value: str) -> bool:
    """Whether masking it everywhere would leave ordinary text alone."""
    if not 4 <= len(value) <= (_LONGEST_PHRASE if " " in value else _LONGEST_VALUE) or "\n" in value or MASK in value:
        return False
    word = value.lower()
    is_common = word in COMMON_WORDS or is_label_word(word) or word in _USUAL_DEFAULTS.split()
    return is_unlike_a_word(value) or (len(value) >= 6 and not is_common)


def _mark(value: str) -> str:
    digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()
    return f"{len(value)}{'s' if ' ' in value else ''}:{digest[:5]}"
