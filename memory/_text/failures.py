"""Recognise an error whose cause lies in the command or the machine, and not in the code under work."""

import re

from afterword._text.strings import fingerprint, one_line

_BLAMES_THE_COMMAND = r"(?im)^.{0,200}\b(?:unknown (?:flag|option)|command not found)\b.{0,200}$"
_SEARCHED_CHARS = 8000


def cues_of(script: str, output: str) -> list[str]:
    """The hashes under which a remedy for this call's error would be filed. Most calls have none."""
    return [fingerprint(one_line(line)) for line in re.findall(_BLAMES_THE_COMMAND, output[:_SEARCHED_CHARS])]
