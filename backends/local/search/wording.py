"""What English wording tells of a query or a message: its terms, speakers and times, and what kind of thing it is.

In other languages, only ISO dates are understood, and a prompt is a question if it ends with a question mark.
"""

import re
from calendar import monthrange
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import get_args

from afterword._records import SUMMARISER
from afterword._text.sentences import all_sentences, any_of
from afterword._text.terms import terms, whole_terms
from afterword._types import Origin

_MOST_TERMS = 96
_ROLES = frozenset({*get_args(Origin), "assistant", "system", SUMMARISER})
_BEFORE_A_PERSON = "|".join(rf"(?<=\b{word} )" for word in ("did", "does", "has", "is", "was", "by"))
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


@dataclass(frozen=True)
class Question:
    """A parsed query.

    `subject` is the text to embed. A question with no topic, such as "what did we do yesterday?", names a time.
    """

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
    """A speaker's name is matched against who spoke. As a keyword, it would find the messages that address them.

    A name such as "dev" or "Mark" is a word too, so in lower case it counts only where a person would stand.
    """
    lowered, speakers = text.lower(), []
    for name, number in known_speakers.items():
        if name.lower() in lowered and name.lower() not in _ROLES:
            word = re.escape(name)
            as_a_name = rf"(?:(?-i:(?![a-z]))|(?={word}['’]s)|{_BEFORE_A_PERSON}){word}(?:['’]s)?"
            # It is no name if it is part of a path or an identifier.
            text, found = re.subn(rf"(?<![\w/.-]){as_a_name}(?![\w/-]|\.\w)", "", text, flags=re.I)
            if found:
                speakers.append(number)
    return text, speakers


def without_relative_times(query: str) -> str:
    """Remove phrases such as "last week" from a query.

    To an embedding, "last week" resembles any text that mentions a day or a period, whatever its topic.
    """
    return _RELATIVE_TO_NOW.sub("", query)


def spans_named(query: str, now: datetime) -> list[Span]:
    """Return the spans of time that a query names. A month without a year gives one in each of the last ten years."""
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


def _pattern(phrases: str, start: str = r"\b") -> re.Pattern[str]:
    return re.compile(rf"{start}{any_of(phrases)}\b", re.I)


_ASKS = _pattern("what | why | how | which | when | where | who | whose | did | do(?:es)? (?:i|we|the)", start="^")
_ASKS_TO_REMEMBER = _pattern("""
    remind me | (?:do|can) you (?:remember|recall) | (?:remember|recall) (?:when|what|how|why|that time)
    last time | the other day | (?:previous|earlier|last|another) (?:session|conversation)
""")
_ASKS_TO_CATCH_UP = _pattern("(?:leave|left) off | catch me up | recap | summari[sz]e")
_PAST_TENSE = _pattern(
    "did(?:n['’]t)? | was(?:n['’]t)? | were(?:n['’]t)? | had | have(?:n['’]t)? we | (?:what|who) \\w+ed"
)
# These point at something that is in the conversation already.
_CONTINUES = _pattern(
    "ok(?:ay)? | y(?:es|eah|ep) | no | but | and | so | also | then | wait | hm+ | sorry | (?:what|how) about",
    start="^",
)
_POINTS_AT_THE_PRESENT = _pattern("""
    this | these | here | now | then | just | above | (?:did|do|have|are|were) you
    ^\\w+ (?:did|does|is|was|would|about) (?:it|that|they|those)
""")
_POINTS_AT_A_THING = _pattern("this is | these are | here")
_ASKS_FOR_WORK = _pattern("""
    (?:can|could|would|will) you | (?:can|should|shall) we | let['’]?s | please | i (?:want|need|would|['’]d)
    we (?:should|need|want|could)
""")
_TROUBLE = _pattern("""
    fail(?:s|ed|ing|ure)? | errors? | exception | panics? | crash(?:es|ed|ing)? | broken? | flaky | hang(?:s|ing)?
    time[sd]? ?out | (?:not|n['’]t) work(?:ing)?
""")
_EXPLAINS = _pattern("""
    because | caus(?:e[ds]?|ing) | fix(?:e[ds])? | instead | need(?:s|ed) | must | (?:re)?solved | unless | without
""")
_ABOUT_ONESELF = _pattern("i | my | we | our | always | never")
_LONGEST_REMARK = 200


class Prompt(Enum):
    ABOUT_THE_PAST = auto()
    QUESTION = auto()
    TROUBLE = auto()
    OTHER = auto()


def kind_of(prompt: str) -> Prompt:
    """Tell what kind of prompt this is.

    Earlier turns may come before the prompt, and so may a pasted log, so the last line is what counts.
    """
    line = prompt.strip().rpartition("\n")[2].strip()
    if _ASKS_TO_REMEMBER.search(line):
        return Prompt.ABOUT_THE_PAST
    stands_alone = not (_CONTINUES.search(line) or _POINTS_AT_THE_PRESENT.search(line) or _ASKS_FOR_WORK.search(line))
    if stands_alone and is_question(line):
        return Prompt.ABOUT_THE_PAST if _PAST_TENSE.search(line) else Prompt.QUESTION
    return Prompt.TROUBLE if _TROUBLE.search(prompt) else Prompt.OTHER


def is_question(text: str) -> bool:
    return text.rstrip().endswith(("?", "？")) or bool(_ASKS.search(text.strip()))


def asks_what_happened(prompt: str) -> bool:
    """Tell whether a prompt that names only a time asks about it, as "Commit the latest changes" does not."""
    return is_question(prompt) or bool(_ASKS_TO_REMEMBER.search(prompt) or _ASKS_TO_CATCH_UP.search(prompt))


def explains(text: str) -> bool:
    """Whether it gives a cause or a fix."""
    return bool(_EXPLAINS.search(text))


def states_a_fact(text: str) -> bool:
    """Whether it has a sentence that is no question, request or bare complaint."""
    return any(map(_is_statement, all_sentences(text)))


def only_states_facts(text: str) -> bool:
    """Whether it is a few such sentences on one line, and nothing else."""
    is_short = len(text) <= _LONGEST_REMARK and "\n" not in text
    return is_short and all(map(_is_statement, all_sentences(text)))


def is_about_oneself(text: str) -> bool:
    """Tell whether a text is like "I am allergic to nuts", and not an order or a remark on the work at hand."""
    is_of_the_moment = _CONTINUES.search(text) or _POINTS_AT_A_THING.search(text)
    return only_states_facts(text) and bool(_ABOUT_ONESELF.search(text)) and not is_of_the_moment


def opens_with_a_fact(text: str) -> bool:
    """Tell whether the first sentence states a fact. A message that opens with a request is a request."""
    return not _CONTINUES.search(text) and any(map(_is_statement, all_sentences(text)[:1]))


def _is_statement(sentence: str) -> bool:
    return not asks(sentence) and (explains(sentence) or not _TROUBLE.search(sentence))


def asks(text: str) -> bool:
    return is_question(text) or bool(_ASKS_FOR_WORK.search(text))


_REASON = _pattern("""
    because | since | so | otherwise | instead | rather than | deliberate(?:ly)? | intentional(?:ly)? | on purpose
    never | always | only | must | cannot | no longer | now | avoid(?:s|ed)? | prevents? | unless | without | would
    decided | agreed | settled | revert(?:ed)? | dropped | not | \\w+n['’]t
""")
_ROUTINE = re.compile(
    r"\b(?:tests?|lint|typecheck|build|vet|suite)\b[^.]{0,40}\b(?:pass(?:e[sd]|ing)?|clean|green)\b|^\|"
    r"|^(?:want me|should i|shall i|let me know|if you want|here['’]s)\b|\?$",
    re.I,
)
_UNDOES = _pattern("revert | undo | roll (?:it |that |this )?back | back (?:it|that|this) out | scrap")
_REFUSES = re.compile(r"^\W*(?:no|nope|nah|wrong)\b(?! (?:problem|worries|need|wait))|\bnot what i\b", re.I)
_OBJECTS = re.compile(
    r"^\W*(?:not|don['’]?t|do not|wait|stop|actually|but|hm+|never)\b|\b(?:instead|rather|we tried)\b"
    r"|\b(?:that|this|it)(?:['’]s| is) (?:wrong|not)\b|\b(?:wo|does|did|will|would) ?n[o'’]t work\b",
    re.I,
)
_SETTLES = _pattern("""
    decided | decision | settled | agreed | to recap | in summary | final (?:answer|call|rule) | from now on
    going forward | (?:let['’]?s|we['’]ll|we will|we['’]re) (?:go|going|stick|sticking|stay|staying) with
    the (?:rule|policy) is
""")
_REPLACES = _pattern("""
    (?:this|that|which) (?:replaces|changes|overrides) | supersed(?:es|ing) | amend(?:s|ing|ment) | revis(?:ed|ing)
    ^(?:changed|updated?|correction)(?=:) | (?:new|updated|earlier|previous|old) (?:rule|decision|policy|agreement)
    from now on | going forward | (?:we|had) (?:had |previously |earlier )?(?:settled|agreed|decided) (?:earlier|before)
""")
_AMENDS = _pattern("""
    no longer | any ?more | replac(?:es|ing) | (?:is|are|has|have|we) now | revert(?:s|ed) | scrap(?:s|ped)?
    instead of | switch(?:es|ed)? (?:\\w+ )?(?:from|to)
""")
_REMOVES = re.compile(r"(?:\S+: ){0,2}(?:remove|drop|delete)(?:[ds]|ped)?\b", re.I)
_PASTED_COMMAND = re.compile(r"^[$❯%] \S|\\$", re.M)  # a shell's prompt, or a line that is continued
_REVIEW = re.compile(
    r"(?:^|\b(?:you|please|and|then) )(?:review|audit|look over|proofread)\b|^.{0,40}\b(?:look at|overview)\b", re.I
)
_PLAN = re.compile(r"\b(?:following|this) (?:plan|spec)\b|^#+ *(?:implementation )?plan\b", re.I | re.M)
_ADDRESS = re.compile(r"\bhttps?://\S+")
# The words of what is done in every project, again and again. How it went last time says nothing about this time.
_CHORES = whole_terms("""
    please help want need like think maybe take look see check read tell give show make sure get go use try run start
    continue work fix add address update change review commit push pull merge rebase squash stash conflict branch onto
    main master origin git pr request description comment feedback finding issue diff stage lint linter test build ci
    error fail failure pass green code file repo repository project codebase current state latest recent new last
    everything anything thing right good ok okay yes changelog readme overview
""")
_FIRST_WORDS = 300  # in characters. An objection comes first, and what follows may be a pasted log.


def subject_terms(prompt: str) -> frozenset[str]:
    """The terms that say what a task is about. A chore, such as "review the changes on this branch", has none."""
    return frozenset(term for term in terms(_ADDRESS.sub("", prompt)) if not term.isdigit()) - _CHORES


def gives_a_reason(text: str) -> bool:
    """Whether it says why, or what must or must not be so."""
    return bool(_REASON.search(text))


def is_routine(sentence: str) -> bool:
    """Whether it only reports that the checks passed, offers more work, or is a row of a table."""
    return bool(_ROUTINE.search(sentence))


def without_routine(text: str) -> str:
    return " ".join(sentence for sentence in all_sentences(text) if not is_routine(sentence))


def undoes(prompt: str) -> bool:
    """Whether a prompt has work that was done taken back."""
    return bool(_UNDOES.search(prompt[:_FIRST_WORDS]))


def refuses(prompt: str) -> bool:
    """Whether a prompt says no to the reply before it."""
    return undoes(prompt) or bool(_REFUSES.search(prompt[:_FIRST_WORDS]))


def objects(prompt: str) -> bool:
    """Whether a prompt refuses, or doubts, the reply before it."""
    return refuses(prompt) or bool(_OBJECTS.search(prompt[:_FIRST_WORDS]))


def asks_for_a_review(prompt: str) -> bool:
    """Its subject is then the work as it stands, whatever else it mentions."""
    return bool(_REVIEW.search(prompt))


def has_a_pasted_command(prompt: str) -> bool:
    return bool(_PASTED_COMMAND.search(prompt))


def is_a_plan(prompt: str) -> bool:
    return bool(_PLAN.search(prompt[:_FIRST_WORDS]))


def amends(text: str) -> bool:
    """Whether it says that something is done otherwise than before."""
    return replaces(text) or removes(text) or bool(_AMENDS.search(text))


def removes(text: str) -> bool:
    """Whether it opens by saying that something was taken out."""
    return bool(_REMOVES.match(text))


def replaces(text: str) -> bool:
    """Whether it says outright that an earlier decision is changed."""
    return bool(_REPLACES.search(text))


def settles(text: str) -> bool:
    return bool(_SETTLES.search(text))


def continues(prompt: str) -> bool:
    """Whether it starts as an answer to something does."""
    return bool(_CONTINUES.search(prompt))
