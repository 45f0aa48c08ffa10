"""Take out of a passage what costs the embedding model time and gives it no meaning. Keywords still find all of it."""

import re

_LINK_TARGET = re.compile(r"\]\([^()\s]{1,400}\)")
_URL = re.compile(r"\bhttps?://([^/\s]+)\S*")
_FOLDERS = re.compile(r"(?<![\w.@~/-])[\w.@~-]*(?:/[\w.@~-]+)+/(?=[\w.-])")
# Hashes, times, line numbers and other long runs with digits, which take a token for every character or two.
_NUMBERS = re.compile(r"\b(?=[a-f-]{0,8}\d)[0-9a-f-]{7,}\b|\b\d[\d:.T+-]{7,}Z?|(?<=[a-z]):\d+(?:-\d+)?\b")
_MARKUP = re.compile(r"""[`*#|>_\[\]{}()<=\\/"~─-▟→—–]+|(?<!\w)[-+:;]+|(?<=\w)[-.](?=[A-Za-z])""")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")


def plain_text(text: str) -> str:
    plain = _FOLDERS.sub("", _URL.sub(r"\1", _LINK_TARGET.sub("", text)))
    plain = _CAMEL_CASE.sub(" ", _MARKUP.sub(" ", _NUMBERS.sub("", plain)))
    return " ".join(plain.split()) or text
