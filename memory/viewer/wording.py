"""How stored text, times and kinds are put on a page. These are the templates' filters."""

import hashlib
import re
from datetime import date, timedelta
from pathlib import Path

from markupsafe import Markup, escape

from afterword import Entry, Hit

_BYTES_PER_CHAR = 3
# Agents write Markdown. Only what can hide no word, and lead nowhere, is shown as such.
_MARKDOWN = re.compile(
    r"^```[a-z]{0,10}\n(?P<samp>(?s:.{0,5000}?))(?:\n```$\n?|\Z)|(?<!`)`(?P<code>[^`\n]{1,300})`(?!`)"
    r"|(?<![\w/*])\*\*(?P<b>[\w`][^*\n]{0,300})\*\*(?![\w/])|^#{2,4} (?P<strong>.{1,200})$",
    re.M,
)
# They could make a line read otherwise than it does to a model.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")
_KINDS = {"note": "Saved note", "global": "Saved for all projects", "tool": "Tool call", "line": "Briefing line"}
_KINDS |= {"team": "Team note"}
_SPEAKERS = {None: "Note", "summariser": "Note", "user": "You", "assistant": "Agent", "tool": "Tool call"}
_SPEAKERS |= {"team": "Team note"}


def prose(text: str, most: int | None = None) -> Markup:
    """The text, escaped and cut to `most` characters, or to fewer if they are heavy."""
    length = len(text)
    if most is not None and length > most:
        gap = text.rfind(" ", most * 9 // 10, most)
        length = gap if gap > 0 else most
    while True:
        plain = _INVISIBLE.sub("\ufffd", text[:length].replace("\r\n", "\n"))
        html = _MARKDOWN.sub(_element, str(escape(plain)))
        if most is None or len(html.encode(errors="replace")) <= _BYTES_PER_CHAR * most:
            return Markup(html if length == len(text) else html.rstrip() + "…")
        length = length * 3 // 4


def _element(match: re.Match[str]) -> str:
    tag = str(match.lastgroup)
    inner = match[tag] if tag in ("samp", "code") else _MARKDOWN.sub(_element, match[tag])
    return f"<{tag}>{inner}</{tag}>"


def label(found: Entry | Hit) -> str:
    """Who said it, or else what it is."""
    if isinstance(found, Hit) or found.kind == "turn":
        return _SPEAKERS.get(found.speaker) or str(found.speaker)
    return f"Commit by {found.speaker}" if found.kind == "commit" else _KINDS.get(found.kind, f"Note ({found.kind})")


def day(at: date) -> str:
    return f"{at.day} {at:%b %Y}"


def monday(at: date) -> date:
    return date(at.year, at.month, at.day) - timedelta(days=at.weekday())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tilde(path: object) -> str:
    return re.sub(rf"(?<![^\s(]){re.escape(str(Path.home()))}(?=[/\\])", "~", str(path))


def digest(text: str) -> str:
    """Names a text in an address or a form, so that the browser's history does not hold it."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


FILTERS = {each.__name__: each for each in (prose, label, day, monday, plural, tilde, digest)}
