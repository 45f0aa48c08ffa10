"""Split text into terms: stemmed words without stop words.

Terms are part of the local backend's format: a change to them needs a migration that builds its index again.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

import Stemmer

_STOP_WORDS = """a about above after again against all also am an and any are aren as at be because been before being
    below between both but by can cannot could couldn d did didn do does doesn doing don down during each few for from
    further had hadn has hasn have haven having he her here hers herself him himself his how i if in into is isn it its
    itself just let ll m me more most my myself no nor not now of off on once only or other our ours out over own re s
    same she should shouldn so some such t than that the their theirs them themselves then there these they this those
    through to too under until up us ve very was wasn we were weren what when where which while who whom why will with
    won would wouldn you your yours yourself"""
STOP_WORDS = frozenset(_STOP_WORDS.split())

# Scripts that put no space between words, or glue particles to them: kana, Han, Hangul, Thai.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\u0e00-\u0e7f"
_LETTER = f"(?:[^\\W_{_UNSPACED}]|[\u0900-\u0dff])"
# These two patterns are slow to compile, so they stay as strings until non-ASCII text needs them.
_TOKEN = f"[{_UNSPACED}]+|{_LETTER}+(?:(?:[_./\\\\-]{{1,2}}|::){_LETTER}+)*|[\u2600-\u27bf\U0001f300-\U0001faff]"
_UNSPACED_START = f"[{_UNSPACED}]"
_ASCII_TOKEN = re.compile(r"[A-Za-z0-9]+(?:(?:[_./\\-]{1,2}|::)[A-Za-z0-9]+)*")
# Anything but ASCII and the dashes, curly quotes and arrows that English text often has.
_NOT_PLAIN = re.compile("[^\x00-\x7f\u2013\u2014\u2018-\u201f\u2190-\u2194]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_STROKED = str.maketrans("øØłŁđĐ", "oOlLdD")
# Where an identifier splits into parts: at punctuation, and at the changes of case in `loadUser` and `HTTPServer`.
_PART_BOUNDARY = re.compile(r"[_./\\:-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_LONGEST_TERM = 80

# Irregular English forms, which the stemmer cannot reduce to their base form.
_IRREGULAR = dict(
    pair.split(":")
    for pair in """went:go gone:go made:make took:take taken:take got:get gotten:get gave:give given:give ran:run
    wrote:write written:write broke:break broken:break built:build chose:choose chosen:choose bought:buy began:begin
    begun:begin came:come found:find kept:keep lost:lose met:meet paid:pay said:say saw:see seen:see sent:send sold:sell
    spent:spend taught:teach told:tell thought:think threw:throw thrown:throw felt:feel knew:know known:know grew:grow
    drew:draw drove:drive ate:eat flew:fly hung:hang held:hold caught:catch brought:bring children:child""".split()  # noqa: SIM905
)


def tokens(text: str) -> list[str]:
    """Words, whole identifiers and runs of unspaced script, without accents."""
    if text.isascii() or not _NOT_PLAIN.search(text):
        return _ASCII_TOKEN.findall(text)
    plain = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    return re.findall(_TOKEN, plain.translate(_STROKED))


def terms(text: str) -> list[str]:
    return list(chain.from_iterable(map(terms_of_token, tokens(text))))


def share_of_terms(query: str, text: str) -> float:
    """How many of the query's terms are in the text, from 0 to 1."""
    wanted = set(terms(query))
    return len(wanted.intersection(terms(text))) / max(len(wanted), 1)


def whole_terms(text: str) -> frozenset[str]:
    """The terms of a text, where an identifier counts as one term and is not split into its parts."""
    return whole_terms_of(tokens(text))


def whole_terms_of(words: Iterable[str]) -> frozenset[str]:
    """`whole_terms`, for a text that is already split into `tokens`."""
    return frozenset([found[0] for found in map(terms_of_token, set(words) - STOP_WORDS) if found])


@lru_cache(maxsize=65_536)
def terms_of_token(token: str) -> tuple[str, ...]:
    """Return the terms of one token.

    An identifier gives a term for the whole and then one for each part.

    `load_user` and `loadUser` give the same terms. Text in an unspaced script gives each pair of characters and each
    single character.
    """
    if not token.isascii() and re.match(_UNSPACED_START, token):
        return (*(token[start : start + 2] for start in range(len(token) - 1)), *token)
    parts = _PART_BOUNDARY.split(token)
    stems = [_stem(word) for word in map(str.casefold, parts) if word not in STOP_WORDS]
    if len(parts) == 1:
        return tuple(stems)
    components = re.split(r"[/\\]", token)
    names = dict.fromkeys([token, *components, *(name for component in components for name in component.split("."))])
    joined = (_stem("".join(pieces).casefold()) for pieces in map(_PART_BOUNDARY.split, names) if len(pieces) > 1)
    return (*joined, *stems)


def _stem(word: str) -> str:
    # A stemmer must not be shared between threads, and is cheap to make.
    return str(Stemmer.Stemmer("english", 0).stemWord(_IRREGULAR.get(word, word[:_LONGEST_TERM])))
