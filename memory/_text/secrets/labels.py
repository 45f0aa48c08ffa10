"""Find the names that announce a secret, such as `DB_PW`, "API key" or "Passwort", and say how strongly they do."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from afterword._text.secrets import vocabulary
from afterword._text.secrets.patterns import UNSPACED_SCRIPTS, regex


class Kind(Enum):
    PASSWORD = auto()  # A person chose it, so it may be any word.
    SECRET = auto()  # "secret" and "API key" mean little else.
    TOKEN = auto()  # Also a word of parsers, themes and language models.
    KEY = auto()  # Mostly the key of a map, so the value itself has to look like a secret.


class Label(NamedTuple):
    """`name` is the whole identifier around `word`, and `before` is what stands before it on its line."""

    kind: Kind
    word: str
    name: str
    before: str
    end: int

    @property
    def start(self) -> int:
        return self.end - len(self.name)


_LONG_WORDS = {
    **dict.fromkeys(vocabulary.PASSWORD_WORDS, Kind.PASSWORD),
    **dict.fromkeys(vocabulary.SECRET_WORDS, Kind.SECRET),
    **dict.fromkeys(vocabulary.TOKEN_WORDS, Kind.TOKEN),
    **dict.fromkeys(vocabulary.KEY_WORDS, Kind.KEY),
}
_WORDS = {
    **_LONG_WORDS,
    **dict.fromkeys(vocabulary.SHORT_PASSWORD_WORDS, Kind.PASSWORD),
    **dict.fromkeys(vocabulary.SHORT_SECRET_WORDS, Kind.SECRET),
    **dict.fromkeys(vocabulary.SHORT_KEY_WORDS, Kind.KEY),
}
_ASCII_WORDS = [word for word in _WORDS if word.isascii()]

_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
_CONTEXT_CHARS = 100
_FOREIGN_LETTER = r"[^\x00-\xbf\u2000-\u27ff]"  # Not a dash, an arrow or a curly quote.
_SUFFIX = r"[A-Za-z0-9]{0,40}+ (?: [_-]{1,2} [A-Za-z0-9]{1,24}+ ){0,4}+"
# In a script with no spaces, the Latin letters after a label are its value, unless another value follows.
_SUFFIX_BEFORE_SIGN = rf"{_SUFFIX} (?= [ ]?[:：=是为為は] )"
_UNSPACED = rf"[{UNSPACED_SCRIPTS}]"
_PART = r"[A-Z]?[a-z]+ | [A-Z]+(?![a-z]) | \d+"


def find_labels(text: str) -> Iterator[Label]:
    """The labels in the order of the text."""
    # The dotted capital I is the one letter that gets longer in lower case, which would shift every position.
    lowered = text.replace("İ", "I").lower()
    has_plain_letters = text.isascii() or not regex(_FOREIGN_LETTER).search(text)
    words = _ASCII_WORDS if has_plain_letters else _WORDS
    places = []
    for word in filter(lowered.__contains__, words):
        start = lowered.find(word)
        while start >= 0:
            places.append((start, word))
            start = lowered.find(word, start + 1)
    for start, word in sorted(places):
        if label := _label_at(text, start, word):
            yield label


def name_parts(name: str) -> list[str]:
    """Split an identifier at its marks, capitals and digits: `dbPass_2` has the parts db, Pass and 2."""
    return regex(_PART).findall(name)


def is_label_word(word: str) -> bool:
    return word.lower().removesuffix("s") in _WORDS or word.lower() in _WORDS


def is_property(word: str) -> bool:
    return word in vocabulary.PROPERTIES or word.removesuffix("s") in vocabulary.PROPERTIES


def _label_at(text: str, start: int, word: str) -> Label | None:
    end = start + len(word)
    if word not in _LONG_WORDS and not _is_own_word(text, start, word):
        return None
    line = text[max(start - _CONTEXT_CHARS, 0) : start].rpartition("\n")[2]
    before = line.rstrip(_NAME_CHARACTERS)
    is_unspaced = not word.isascii() and regex(_UNSPACED).match(word)
    ending = regex(_SUFFIX_BEFORE_SIGN if is_unspaced else _SUFFIX).match(text, end)
    suffix = ending[0] if ending else ""
    name = line[len(before) :] + text[start:end] + suffix
    kind = _kind(word, name, line, suffix)
    return Label(kind, word, name, before, end + len(suffix)) if kind else None


def _is_own_word(text: str, start: int, word: str) -> bool:
    end = start + len(word)
    if not _is_edge(text, end):
        return False
    if word in ("pass", "pwd"):
        return not text[max(end - 8, 0) : end].lower().endswith(vocabulary.NOT_PASSWORDS)
    return _is_edge(text, start)


def _is_edge(text: str, position: int) -> bool:
    left, right = text[max(position - 1, 0) : position], text[position : position + 1]
    if not (left + right).isascii():
        return not (left.islower() and right.islower())
    return not (left.isalpha() and right.isalpha()) or (left.islower() and right.isupper())


def _kind(word: str, name: str, line: str, suffix: str) -> Kind | None:
    """The word's own kind, as changed by the words around it. `line` ends where the word starts."""
    kind = _WORDS[word]
    if kind is Kind.KEY:
        leading = line.lower().rstrip(" _-")
        previous = name_parts(line[-16:])[-1:]
        if leading.endswith(tuple(vocabulary.SECRET_KEY_KINDS)) or suffix.lower() == "_api":
            kind = Kind.SECRET
        elif previous and previous[0].lower() in vocabulary.PLAIN_KEY_KINDS:
            return None
    elif word == "pass" and name.isupper() and name != "PASS":
        kind = Kind.PASSWORD

    added = [part.lower() for part in name_parts(suffix) if not part.isdigit()]
    if any(map(is_property, added)):
        return None
    if suffix[:1].islower() and added[0] not in vocabulary.VARIANTS:
        # Only the start of another English word, such as "tokenizer". Other languages inflect their labels.
        return None if word.isascii() else kind
    if added[:1] == ["s"] and word != "credential":
        return Kind.KEY  # A plural is mostly a count or a list.
    if not vocabulary.VARIANTS.issuperset(added):
        return Kind.TOKEN if name.isupper() and kind is not Kind.KEY else Kind.KEY
    return kind
