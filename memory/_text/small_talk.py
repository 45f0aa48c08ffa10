"""Tell small talk, such as "ok, go ahead", from a prompt that has a subject and so is worth a search.

A prompt is small talk if it is short and made wholly of one language's words in small_talk_words.py. One other word
is enough to have it searched. Every hook runs this, so it uses no model and no large pattern.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from afterword._text import small_talk_words

_MOST_CHARS = 120
_LONGEST_PHRASE = 10  # in words, or in characters of a script that has no spaces
_SLASH_COMMAND = r"^/[a-z][\w:-]*(?!\S)"
# A pick from a list that the agent offered: "2", "1a", "1+3". A longer number may be that of an issue or a port.
_CHOICE = r"\+?\d[a-e]?(?:[-+&/]\d[a-e]?)*"
_SEPARATORS = str.maketrans(',;!?()"*', " " * 8)
_ASKS_THE_AGENT = (" can you ", " could you ", " would you ", " will you ", " did you ", " can u ", " please ")
_ASKS_ABOUT_HABITS = (" do we ", " do i ", " did we ", " did i ", " should we ", " should i ")


def is_small_talk(prompt: str) -> bool:
    """`prompt` is what the user typed, without what a host put around it."""
    text = prompt.strip()
    if len(text) > _MOST_CHARS:
        return False
    text = _plain(re.sub(_SLASH_COMMAND, "", text) if text.startswith("/") else text)
    parts = text.replace("..", " ").translate(_SEPARATORS).split()
    words = [part.strip(".:") for part in parts if any(map(str.isalnum, part))]
    return any(_is_made_of(words, vocabulary) for vocabulary in _vocabularies(_is_real_question(text, words)))


def _is_real_question(text: str, words: Sequence[str]) -> bool:
    """Memory may know the answer to "do we squash?". "Can you squash?" only tells the agent what to do."""
    spaced = f" {' '.join(words)} "
    if any(phrase in spaced for phrase in _ASKS_ABOUT_HABITS):
        return True
    return "?" in text and not any(phrase in spaced for phrase in _ASKS_THE_AGENT)


def _vocabularies(is_question: bool) -> Iterator[frozenset[str]]:
    shared = small_talk_words.SHARED_REPLIES
    english = small_talk_words.ENGLISH_REPLIES
    if not is_question:
        shared += small_talk_words.SHARED_ORDERS
        english += small_talk_words.ENGLISH_ORDERS
    for language in (english, *small_talk_words.OTHER_LANGUAGES):
        yield _vocabulary(shared + language)


@cache
def _vocabulary(listing: str) -> frozenset[str]:
    entries = _plain("|".join(listing.split())).replace("_", " ").split("|")
    return frozenset(" ".join(entry.split()) for entry in entries)


def _is_made_of(words: Sequence[str], vocabulary: frozenset[str]) -> bool:
    ends = {0}  # the places up to which the words are known
    for start, word in enumerate(words):
        if start not in ends:
            continue
        if _is_choice(word) or _unstretched(word) in vocabulary:
            ends.add(start + 1)
        for end in range(start + 1, min(start + _LONGEST_PHRASE, len(words)) + 1):
            if " ".join(words[start:end]) in vocabulary:
                ends.add(end)
    return len(words) in ends


def _is_choice(word: str) -> bool:
    return not word[0].isalpha() and re.fullmatch(_CHOICE, word) is not None


def _unstretched(word: str) -> str:
    """Without the repeats of its last letter, as in "yesss"."""
    stem = word.rstrip(word[-1])
    return stem + word[-1] if stem and word.endswith(word[-1] * 3) else word


def _plain(text: str) -> str:
    """In lower case, without accents or emoji, and with spaces around each Chinese or Japanese character."""
    if text.isascii():
        return text.lower()
    import unicodedata

    text = unicodedata.normalize("NFKD", text.replace("’", "'").replace("؟", "?").casefold())
    replacements = {}
    for character in set(text):
        if character.isascii():
            continue
        if unicodedata.category(character)[0] in "PSZC" or character == "\ufe0f":  # The last follows many an emoji.
            replacements[ord(character)] = " "
        elif "\u3040" <= character <= "\u9fff":
            replacements[ord(character)] = f" {character} "
        elif "\u0300" <= character <= "\u036f" or "\u064b" <= character <= "\u0655":  # accents, and Arabic vowels
            replacements[ord(character)] = ""
    return text.translate(replacements)
