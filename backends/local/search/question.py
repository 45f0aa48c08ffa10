"""Parse a query: its terms, and the speakers and times that it names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from afterword._records import SUMMARISER
from afterword._types import Origin
from afterword.backends.local.prose import any_of
from afterword.backends.local.search.when import Span, spans_named, without_relative_times
from afterword.backends.local.words import terms, whole_terms

_MOST_TERMS = 96
_ROLES = frozenset({*get_args(Origin), "assistant", "system", SUMMARISER})
# A query that has only these words asks what happened at some time, and has no topic.
_TIME_AND_ACTIVITY = whole_terms("""
    today yesterday night morning afternoon evening day week weekend month year last past ago couple since early late
    one two three four five six seven eight nine ten time recent recently lately latest earlier ok okay hi hey please
    monday tuesday wednesday thursday friday saturday sunday spring summer autumn winter
    january february march april may june july august september october november december
    jan feb mar apr jun jul aug sep sept oct nov dec
    happen work talk discuss say tell decide change session anything everything thing stuff get go done finish
    accomplish ship commit progress remind remember recall recap summary summarise summarize show list give catch
    continue resume pick busy project repo exactly
""")
_LEFT_OFF = any_of("""
    (?:leave|left) (?:it |things )?off
    where (?:was i|were we|had (?:i|we) got(?:ten)? to|did (?:i|we) (?:stop|get to|end up))
""")
_LAST_SESSION = r"(?:last|previous|latest|most recent|prior) (?:coding |work )?(?:session|conversation|chat)s?"
# Any other word after it may make it a part of a name, as in "the last session cookie".
_ENDS_PHRASE = r"(?=\s*(?:$|[,?.!])| (?:about|on|we|i|was|did)\b)"
_NAMES_LATEST_SESSION = re.compile(rf"\b(?:{_LEFT_OFF}\b|{_LAST_SESSION}{_ENDS_PHRASE})", re.I)
# These mean the latest session only in a query with no topic. Compare "when was the last time that CI failed?".
_MAY_NAME_LATEST_SESSION = re.compile(
    r"\b(?:last|latest|recent(?:ly)?|lately|earlier|catch me up|(?:was i|were we) (?:working|doing))\b", re.I
)


@dataclass(frozen=True)
class Question:
    """`subject` is the text to embed. A question with no topic, such as "what did we do yesterday?", names a time."""

    subject: str
    terms: list[str]
    speakers: list[int]
    spans: list[Span]
    names_latest_session: bool
    has_topic: bool


def understand(text: str, known_speakers: Mapping[str, int], now: datetime) -> Question:
    subject, speakers = _without_speakers(text, known_speakers)
    spans = spans_named(text, now)
    subject, names_latest_session = _NAMES_LATEST_SESSION.subn("", subject)
    words = list(dict.fromkeys(terms(subject)))
    is_about_time = spans or names_latest_session or _MAY_NAME_LATEST_SESSION.search(subject)
    if is_about_time and all(word in _TIME_AND_ACTIVITY or word[0].isdigit() for word in words):
        return Question(text, [], speakers, spans, names_latest_session=not spans, has_topic=False)
    if not words:
        subject, words = text, list(dict.fromkeys(terms(text)))
    if len(words) > _MOST_TERMS:
        words = words[: _MOST_TERMS // 2] + words[-_MOST_TERMS // 2 :]
    return Question(without_relative_times(subject), words, speakers, spans, bool(names_latest_session), has_topic=True)


def _without_speakers(text: str, known_speakers: Mapping[str, int]) -> tuple[str, list[int]]:
    """A speaker's name is matched against who spoke. As a keyword, it would find the messages that address them."""
    lowered, speakers = text.lower(), []
    for name, number in known_speakers.items():
        if name.lower() in lowered and name.lower() not in _ROLES:
            # Match the name, or its possessive, unless it is part of a path or an identifier.
            text, found = re.subn(rf"(?<![\w/.-]){re.escape(name)}(?:['’]s)?(?![\w/-]|\.\w)", "", text, flags=re.I)
            if found:
                speakers.append(number)
    return text, speakers
