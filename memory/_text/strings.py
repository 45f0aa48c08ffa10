"""Small text helpers: cleaning, shortening, naming and counting."""

import re
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING

# `hashlib` loads OpenSSL, which costs a hook more than all its hashing. The standard library's `random` avoids it too.
try:
    if TYPE_CHECKING:
        from hashlib import sha256
    elif sys.version_info >= (3, 12):
        from _sha2 import sha256
    else:
        from _sha256 import sha256
except ImportError:
    from hashlib import sha256

# Every hook imports this module, so its patterns are left for `re` to compile when they are first used.
_ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]{0,32}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\))"
# Controls, lone surrogates, direction overrides and invisible tag characters.
_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufeff\U000e0000-\U000e007f]"
_TOKEN = r"[A-Z]?[a-z]{1,4}|[A-Z]{1,2}| {2,8}|[!-~\n\t]"
_GIBBERISH = r"[A-Za-z]{16,}"
_LOOSE_DATE = r"^(\d{4})[/.-](\d\d?)[/.-](\d\d?)"
_EARLIEST, _LATEST = datetime(2, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def printable(text: str) -> str:
    """Remove the characters that could control a terminal or fail to encode."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, "", re.sub(_ESCAPE_SEQUENCE, "", text.replace("\r\n", "\n").replace("\r", "\n")))


def one_line(text: str) -> str:
    return " ".join(text.split())


def shorten(text: str, limit: int) -> str:
    """Cut at a word, to at most `limit` characters."""
    if len(text) <= limit:
        return text
    head = text[: limit - 1]
    cut = head.rfind(" ")
    return (head[:cut] if cut > limit // 2 else head).rstrip(" ,;:") + "…"


def shorten_middle(text: str, limit: int) -> str:
    """Keep both ends, because a question may come before or after a long paste."""
    if len(text) <= limit:
        return text
    half = max((limit - 3) // 2, 1)
    return f"{text[:half]} … {text[-half:]}"


def estimate_tokens(text: str) -> int:
    """An estimate that is higher than real tokenizers' counts, so that a request sized by it fits the window."""
    wide_bytes = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text.encode("ascii", "ignore"))
    gibberish = sum(len(run) for run in re.findall(_GIBBERISH, text)) // 2
    return len(re.findall(_TOKEN, text)) + wide_bytes + gibberish


def fingerprint(*parts: object, length: int = 16) -> str:
    joined = "\x1f".join(map(str, parts))
    return sha256(joined.encode(errors="backslashreplace")).hexdigest()[:length]


def slug(name: str) -> str:
    """A part of a file name that is safe everywhere. Not unique: pair it with a fingerprint."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "x"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def parse_time(value: object) -> datetime | None:
    """Read a year-first or RFC 2822 date, or epoch seconds or milliseconds. No zone means UTC."""
    try:
        moment = _parse_time(value)
    except (ValueError, OverflowError, OSError):
        return None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return moment if _EARLIEST < moment < _LATEST else None


def _parse_time(value: object) -> datetime:
    if isinstance(value, str) and not re.fullmatch(r"\d{9,}(\.\d+)?", text := value.strip()):
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            if date := re.match(_LOOSE_DATE, text):
                rest = re.sub(r" ?(?:UTC|GMT|z)$", "Z", text[date.end() :])
                return datetime.fromisoformat(f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}{rest}")
            from email.utils import parsedate_to_datetime

            return parsedate_to_datetime(text)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(value)
    number = float(value)
    return datetime.fromtimestamp(number / 1000 if number > 1e11 else number, UTC)
