"""The span of time that a query names, in English or as an ISO date."""

import re
from calendar import monthrange
from datetime import datetime, timedelta

from afterword.backends.local.prose import any_of

Span = tuple[datetime, datetime]

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_COUNTS = {
    "a": 1,
    "one": 1,
    "two": 2,
    "three": 3,
    "four": 4,
    "five": 5,
    "six": 6,
    "seven": 7,
    "eight": 8,
    "nine": 9,
    "ten": 10,
    "a couple of": 2,
    "a few": 3,
    "few": 3,
}
_DAYS = {"day": 1, "week": 7, "month": 30, "year": 365}
_SEASONS = {"spring": 3, "summer": 6, "autumn": 9, "fall": 9, "winter": 12}

_MONTH = any_of("""
    jan(?:uary)? | feb(?:ruary)? | mar(?:ch)? | apr(?:il)? | may | june? | july? | aug(?:ust)? | sep(?:t|tember)?
    oct(?:ober)? | nov(?:ember)? | dec(?:ember)?
""")
_LEAD_IN = r"(\b(?:in|during|of|since|last|this|early|late|mid)[ -])"
_DAY, _YEAR = r"(\d\d?)(?:st|nd|rd|th)?\b", r"((?:19|20)\d\d)\b"
# What can follow a date. Any other word makes a year an amount ("in 2000 ms"), and May a verb ("this may break").
_END_OF_PHRASE = any_of(r"""
    \s*(?:$|[^\w\s%]) | \s+(?:and|or|but|when|while|that|which|with|for|to|at|in|on|about|by|after|before)\b
    \s+(?:i|we|you|he|she|they|it|the|an?|did|was|were|is|are|has|had|what|who|how|why|where)\b
""")
_COUNT, _UNIT = rf"(\d{{1,3}}|{'|'.join(_COUNTS)})", r"(day|week|month|year)s?"
_ISO = re.compile(rf"\b{_YEAR}-(\d\d)(?:-(\d\d))?\b")
# A month's name with an optional preposition, day and year, as in "in March", "3rd of May" or "May 3, 2024".
_NAMED = re.compile(rf"{_LEAD_IN}?(?:\b{_DAY} (?:of )?)?\b({_MONTH})\b(?: {_DAY})?(?:,? ?{_YEAR})?")
_PART_OF = r"(?:start|beginning|middle|end|half|quarter|rest|all|as) of"
_WHOLE_YEAR = re.compile(rf"\b(?:in|during|{_PART_OF}|({'|'.join(_SEASONS)})(?: of)?) {_YEAR}(?={_END_OF_PHRASE})")
_AGO = re.compile(rf"\b{_COUNT} {_UNIT} ago\b")
# A period that ends today, as in "the last week" or "past 3 days". A bare "last week" is left to `_CALENDAR`.
_PAST = re.compile(rf"\b(?:the last|past|last(?= {_COUNT} )) (?:{_COUNT} )?{_UNIT}\b(?! of)")
_CALENDAR = re.compile(r"\b(this|last) (week|month|year)\b(?! of)")
_RECENT_DAY = re.compile(
    rf"\b(today|this (?:morning|afternoon|evening)|yesterday|last night|(?:last|on|since) (?:{'|'.join(_WEEKDAYS)}))\b"
)
_SINCE = re.compile(rf"\bsince (?:yesterday|last|{'|'.join(_WEEKDAYS)}|{_MONTH}|{_YEAR}-\d\d|{_COUNT} {_UNIT} ago)\b")
_TODAY_OR_YESTERDAY = r"(?<![\w./-])(?:today|yesterday)(?![\w(/-]|\.\w)"  # but not in code, such as `date.today()`
# Weekdays and dates are not here, because a passage can be about one: "backups run on Sunday".
_RELATIVE_TO_NOW = re.compile(
    rf"(?:{_AGO.pattern}|{_PAST.pattern}|{_CALENDAR.pattern}|{_TODAY_OR_YESTERDAY})(?:['’]s)?", re.I
)


def without_relative_times(query: str) -> str:
    """To an embedding, "last week" resembles any text that mentions a day or a period, whatever its topic."""
    return _RELATIVE_TO_NOW.sub("", query)


def spans_named(query: str, now: datetime) -> list[Span]:
    """Usually one span. A month without a year gives that month in each of the last ten years."""
    text, today = query.lower(), now.replace(hour=0, minute=0, second=0, microsecond=0)
    try:
        spans = _absolute(text, today) or _relative(text, today)
    except (ValueError, OverflowError):  # such as 31 February
        return []
    starts = [start for start, _ in spans if start <= today]
    return [(starts[0], today + timedelta(days=1))] if starts and _SINCE.search(text) else spans


def _absolute(text: str, today: datetime) -> list[Span]:
    if match := _ISO.search(text):
        return [_day_or_month(today, int(match[1]), int(match[2]), match[3])]
    for match in _NAMED.finditer(text):
        preposition, day_before, month, day_after, year = match.groups()
        may_be_verb = month == "may" and preposition in (None, "this ", "of ", "last ") and not (day_after or year)
        if may_be_verb and not re.match(_END_OF_PHRASE, text[match.end() :]):
            continue
        if preposition or day_before or day_after or year:  # A bare "may" or "march" is a verb.
            years = [int(year)] if year else range(today.year, today.year - 10, -1)
            number, day = _MONTHS.index(month[:3]) + 1, day_before or day_after
            years_with_that_day = [each for each in years if int(day or 1) <= monthrange(each, number)[1]]
            return [_day_or_month(today, each, number, day) for each in years_with_that_day]
    if (match := _WHOLE_YEAR.search(text)) and int(match[2]) <= today.year + 1:
        start = today.replace(year=int(match[2]), month=_SEASONS.get(match[1], 1), day=1)
        return [(start, start + timedelta(days=92) if match[1] else start.replace(year=start.year + 1))]
    return []


def _relative(text: str, today: datetime) -> list[Span]:
    day = timedelta(days=1)
    if match := _AGO.search(text):
        unit = _DAYS[match[2]] * day
        then = today - _count(match[1]) * unit
        return [(then - (unit - day) / 2, then + (unit + day) / 2)]
    if match := _PAST.search(text):
        return [(today - _count(match[2] or "1") * _DAYS[match[3]] * day, today + day)]
    if match := _CALENDAR.search(text):
        start = _start_of(match[2], today)
        return [(start, today + day) if match[1] == "this" else (_start_of(match[2], start - day), start)]
    if match := _RECENT_DAY.search(text):
        name = match[1].split()[-1]
        if name in _WEEKDAYS:
            ago = (today.weekday() - _WEEKDAYS.index(name) - 1) % 7 + 1
        elif name in ("yesterday", "night"):
            ago = 1
        else:
            ago = 0
        return [(today - ago * day, today - (ago - 1) * day)]
    return []


def _count(word: str) -> int:
    return _COUNTS.get(word) or int(word)


def _start_of(unit: str, day: datetime) -> datetime:
    if unit == "week":
        return day - timedelta(days=day.weekday())
    return day.replace(day=1, month=day.month if unit == "month" else 1)


def _day_or_month(today: datetime, year: int, month: int, day: str | None) -> Span:
    start = today.replace(year=year, month=month, day=int(day or 1))
    if day:
        return start, start + timedelta(days=1)
    next_month = (start + timedelta(days=31)).replace(day=1)
    return start, next_month
