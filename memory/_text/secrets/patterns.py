"""The mask, and what the patterns of this package share."""

import re
from functools import cache

MASK = "[REDACTED]"

Span = tuple[int, int]

# Chinese, Japanese, Korean and Thai, in which no space need stand between a value and the next word.
UNSPACED_SCRIPTS = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"

SPACE = r"[ \t\u00a0\u3000]{0,64}+"
GAP = r"(?: [ \t] | \\\n ){1,64}+"  # Between two words of a command, which may go on after a backslash.
COLON = r"(?: :(?![:=]|//) | ： ) (?: [*_]{1,3}(?=\s) | </(?:b|strong)> )?"
_ASIDE = r"(?: [ ]? [(（] [^()（\n]{1,40} [)）] (?=[*_]{0,3}[:：]) [*_]{0,3}+ )"  # Password (staging):
# The quote, subscript or emphasis that closes a label.
END_OF_LABEL = rf"""(?: \\?["'`”」] )? \]? [*_]{{0,3}}+ (?: </(?:b|strong|code)> )? {_ASIDE}?"""


def narrowed(text: str) -> str:
    """The text in ASCII, which is much quicker to search for ASCII words. No word is made or lost."""
    return text if text.isascii() else text.encode("ascii", "xmlcharrefreplace").decode()


@cache
def regex(source: str) -> re.Pattern[str]:
    """Compile a verbose pattern on first use. Each hook is a new process, and most prompts need few patterns."""
    return re.compile(source, re.VERBOSE)
