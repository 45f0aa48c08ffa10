"""Read the value at a place in the text: where it ends, and whether it is quoted."""

import re

from afterword._text.secrets.labels import Label
from afterword._text.secrets.patterns import UNSPACED_SCRIPTS, Span, regex
from afterword._text.secrets.values import Link, Value, is_secret

_CONSTRUCTOR = r"(?: new[ ] )? (?: Secret\w{0,8} | String(?:::from)? | Some | \[\]byte | bytes ) \("
_BEFORE_STRING = rf"(?: {_CONSTRUCTOR} | ConvertTo-SecureString[ ] )? (?: [bruENL@] | \[ | \( \s{{0,64}}+ )?"
_STRING = r"""
    "{3} ([^"\n]+) "{3} | '{3} ([^'\n]+) '{3}
  | \\" ([^"\n]+?) \\"                  # inside another string
  | " ( (?: [^"\\\n] | \\. )++ ) "      # with escapes
  | " ([^"\n]+) " | ' ([^'\n]+) '
"""
_QUOTATION = r"[“„‘«「『] [ ]? ([^“”„‘’«»「」『』\n]{1,256}?) [ ]? [“”’»」』]"
_BARE_CHARACTER = r"""[^\s"'`，。、；！？（）「」]"""
_BARE = rf"""(?P<opening> ` | \*\*(?=\w) | ["'](?=\w) )? (?P<bare> {_BARE_CHARACTER}{{1,128}}+ )"""
_VALUE = rf"{_BEFORE_STRING} (?: {_STRING} ) | {_QUOTATION} | {_BARE}"
_REST_OF_BARE = rf"{_BARE_CHARACTER}+"

_CLOSING_MARKUP = r"\*\*[.,]?$ | </\w+>"
_CLOSING_MARKUP_OR_NEXT_WORD = rf"{_CLOSING_MARKUP} | [{UNSPACED_SCRIPTS}]"
# The end of a line or of a string, a comment, or the next flag of a command.
_END_OF_ENTRY = r"""[ \t]{0,64}+ (?: \n | \Z | \#[ ] | \\\n | --?[a-zA-Z] ) | ["'`，。]"""
_NEXT_FIELD = r"[ ] \w{1,32}+ :"


def secret_at(text: str, start: int, label: Label, link: Link, *, must_stand_alone: bool = False) -> Span | None:
    """Read the value that starts here, and give its place if it is a secret."""
    match = regex(_VALUE).match(text, start)
    if not match:
        return None
    if match["bare"]:
        value, start = _bare_value(match, link), match.start("bare")
        # With a lone quote, either the string was cut short, or the quote closes an earlier one.
        if match["opening"] in ('"', "'") and link is not Link.NEARBY:
            link = Link.BESIDE
    else:
        content = match.lastindex or 0
        is_field_name = text.startswith(":", match.end())
        value, start = Value(match[content], is_quoted=True, stands_alone=not is_field_name), match.start(content)
    if (must_stand_alone and not value.stands_alone) or not is_secret(label, link, value):
        return None
    if match["bare"] and (rest := regex(_REST_OF_BARE).match(text, match.end())):  # Only its start was read.
        return start, rest.end()
    return start, start + len(value.text)


def secret_in_cell(cell: str, start: int, label: Label, link: Link) -> Span | None:
    """Read a table's cell by itself, so that a value cannot run on into the next one. The cell is at `start`."""
    span = secret_at(cell, 0, label, link)
    return (start + span[0], start + span[1]) if span else None


def _bare_value(match: re.Match[str], link: Link) -> Value:
    """An unquoted value, without the punctuation and markup that follow it."""
    whole = match["bare"]
    ending = None
    if link not in (Link.SETTING, Link.ASSIGNED):
        ending = regex(_CLOSING_MARKUP if whole.isascii() else _CLOSING_MARKUP_OR_NEXT_WORD).search(whole)
    text = whole[: ending.start()] if ending else whole
    text = text.rstrip(".,;)}")
    is_prose = link in (Link.SAID, Link.BESIDE, Link.NEARBY)
    if is_prose and text[:-1].isalpha() and text[1:].islower():  # "The password is wrong!"
        text = text.rstrip("!?:*")
    after = "" if ending else whole[len(text) :]
    if match["opening"] == "`" and match.string.startswith("`", match.end()):
        after += "`"
    ends_line = not (ending and ending[0].isalpha()) and regex(_END_OF_ENTRY).match(match.string, match.end())
    ends_field = text.islower() and after == "," and regex(_NEXT_FIELD).match(match.string, match.end())
    return Value(text, stands_alone=bool(ends_line or ends_field), after=after)
