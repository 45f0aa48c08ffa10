"""Short ids: how an id is shortened for showing, and which whole id a short one stands for."""

import re
from collections.abc import Iterable, Mapping

from afterword._errors import InputError
from afterword._records import GROUP_PREFIX

SHOWN_CHARS = 8
TEAM_PREFIX = "team-"
# Among 15,000 ids, a mistyped start of 6 characters matches one of them once in a thousand times.
FEWEST_CHARS, FEWEST_SESSION_CHARS = 6, 4
_CANDIDATES_NAMED = 5
_HASH = re.compile(rf"(?:{GROUP_PREFIX})?[0-9a-f]{{12,16}}")
_START_OF_HASH = re.compile(rf"[0-9a-f]{{1,15}}|{GROUP_PREFIX}[0-9a-f]{{0,11}}")
# The part of a session's id that is shown. Codex's and OpenCode's begin with the time, so they need more than others.
_SHOWN_OF_SESSION = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}(?=-7)|ses_[0-9a-f]{12}|[0-9a-f]{7}[0-9a-f-](?=.{13})")


def is_hash(id: str) -> bool:
    """Only such an id may be shortened. One that a caller chose may not, or `order-1` could stand for `order-12`."""
    return bool(_HASH.fullmatch(id))


def team_id(content: str) -> str:
    """The id of the team note that has this hash."""
    return TEAM_PREFIX + content[:12]


def is_team_id(id: str) -> bool:
    return bool(re.fullmatch(rf"{TEAM_PREFIX}[0-9a-f]{{12}}", id))


def may_be_short(text: str) -> bool:
    """Whether it is the start of an id like those that Afterword makes, and not a whole one."""
    return bool(_START_OF_HASH.fullmatch(text))


def is_long_enough(start: str) -> bool:
    return len(start.removeprefix(GROUP_PREFIX)) >= FEWEST_CHARS


def short_id(id: str) -> str:
    if not is_hash(id):
        return id
    return id[: SHOWN_CHARS + (len(GROUP_PREFIX) if id.startswith(GROUP_PREFIX) else 0)]


def short_session_id(id: str) -> str:
    """An id of an unknown form stays whole, since its start may be the same in every session."""
    shown = _SHOWN_OF_SESSION.match(id)
    return shown[0] if shown else id


def short_session_ids(ids: Iterable[str]) -> dict[str, str]:
    """The short ids, each made longer if another of these ids starts with it."""
    ordered = sorted(set(ids))
    short = {}
    for position, id in enumerate(ordered):
        neighbours = [other for other in ordered[max(position - 1, 0) : position + 2] if other != id]
        length = len(short_session_id(id))
        while length < len(id) and any(other.startswith(id[:length]) for other in neighbours):
            length += 1
        short[id] = id[:length]
    return short


def only_match(start: str, entries: Mapping[str, str], sessions: Mapping[str, str]) -> str:
    """The one id that `start` stands for, or `start` itself if there is none.

    The mappings hold the ids that begin with it, each with a few words that tell it from the others.
    """
    if start in entries or start in sessions:
        return start
    candidates = {id: words for id, words in entries.items() if is_hash(id)} | dict(sessions)
    if not candidates:
        return start
    if len(candidates) > 1:
        named = "".join(f"  {id} ({candidates[id]})\n" for id in sorted(candidates)[:_CANDIDATES_NAMED])
        more = "  and others\n" if len(candidates) > _CANDIDATES_NAMED else ""
        raise InputError(f"{start} could be any of:\n{named}{more}Give more of the id.")
    (id,) = candidates
    fewest = FEWEST_SESSION_CHARS if sessions else FEWEST_CHARS
    if len(start.removeprefix(GROUP_PREFIX)) < fewest:
        raise InputError(f"{start} is too short to stand for {id}. Give at least {fewest} characters of the id.")
    return id
