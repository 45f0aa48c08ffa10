"""What each screen shows. Nothing here changes memory."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import partial
from importlib.metadata import entry_points
from itertools import takewhile
from typing import Any, cast

from afterword import AfterwordError, BriefingLine, Entry, Hit, Injection, InputError, Memory
from afterword.viewer.visit import PAGE_SIZE, MissingError, View, Visit
from afterword.viewer.wording import digest, monday

MOST_SELECTED = 50
_LINES_PER_PAGE, _CHARS_PER_PAGE, _TEAM_NOTES_PER_PAGE = 100, 20_000, 5
_MOST_SOURCES, _MOST_REPLIES, _MOST_HITS = 8, 200, 1000
_WEEKS_PLOTTED, _FEWEST_WEEKS = 26, 8
_FILTERS = ("file", "branch", "speaker")
_CHANGES = {"learned": "Learned", "replaced": "Replaced", "dropped": "Dropped", "failed": "Failed again"}


@dataclass(frozen=True)
class Subject:
    """What correcting, pinning, sharing or forgetting acts on, and the `text` that a correction starts from."""

    entries: Sequence[Entry]
    text: str

    @property
    def is_pinned(self) -> bool:
        return all(each.kind in ("note", "global") and not each.speaker for each in self.entries)

    @property
    def is_lasting(self) -> bool:
        """A message is no note, and a line with no source only tells of recent sessions."""
        return all(_is_note(each) and (each.kind != "line" or each.sources) for each in self.entries)


def briefing(visit: Visit) -> View:
    memory, host = visit.memory, visit.text("host") or None
    lines = memory.briefing_lines(host)
    shown, left_out = ([each for each in lines if each.is_shown == wanted] for wanted in (True, False))
    opened = next((each for each in lines if digest(each.text) == visit.text("line")), None)
    values = {
        "lines": visit.sliced(shown, _LINES_PER_PAGE),
        "left_out": visit.sliced(left_out, field="left"),
        "left_out_count": len(left_out),
        "waiting": [each for each in memory.team_notes() if each.state in ("waiting", "invalid")],
        "opened": opened,
    }
    return View("briefing", values | (_behind(memory, opened, shown) if opened else {}))


def _behind(memory: Memory, line: BriefingLine, shown: Sequence[BriefingLine]) -> dict[str, Any]:
    """A line has an id of its own, or stands for notes. Its other ids are of messages, tool calls and sessions."""
    found = {id: memory.get(id, 0) for id in line.ids[:MOST_SELECTED]}
    entries = [each for each in found.values() if each]
    own = [each for each in entries if each.kind == "line"] or list(filter(_is_note, entries)) or entries[:1]
    of_others = {id for other in shown if other is not line for id in other.ids}  # Those lines would go with them.
    own = [each for each in own if each.id not in of_others] or own[:1]
    # The briefing adds a date and remarks to a note, which do not belong in its next wording.
    is_quoted = len(own) == 1 and " ".join(own[0].text.split())[:200] in line.text
    cited = [*entries, *(source for entry in entries for source in entry.sources)]
    sources = {each.id: each for each in cited if each.kind != "line"}
    sessions = [id for id, entry in found.items() if not entry][:_MOST_SOURCES]
    return {
        "subject": Subject(own, own[0].text if is_quoted else line.text) if own else None,
        "sources": list(sources.values())[:_MOST_SOURCES],
        "more_sources": max(len(sources) - _MOST_SOURCES, 0),
        "sessions": [each for id in sessions for each in memory.sessions(id=id)],
    }


def team(visit: Visit) -> View:
    notes = sorted(visit.memory.team_notes(), key=lambda each: each.state not in ("waiting", "invalid"))
    notes = [each for each in notes if visit.text("id") in ("", each.id)]
    is_trusted = visit.memory.status().details.get("team notes", "").endswith("is trusted")
    return View("team", {"notes": visit.sliced(notes, _TEAM_NOTES_PER_PAGE), "is_trusted": is_trusted})


def entry(visit: Visit) -> View:
    if not (found := visit.memory.get(visit.text("id"))):
        raise MissingError("No memory of this project has that id. It may have been forgotten.")
    values = {
        "entry": found,
        "text": visit.sliced(found.text, _CHARS_PER_PAGE),
        "sources": visit.sliced(found.sources, _MOST_SOURCES, "sources"),
        "subject": Subject([found], found.text),
    }
    return View("entry", values)


def sessions(visit: Visit) -> View:
    return View("sessions", {"sessions": visit.paged(visit.memory.sessions)})


def session(visit: Visit) -> View:
    memory, id = visit.memory, visit.text("id")
    info = next(iter(memory.sessions(id=id)), None) if id else None
    given = memory.injections(id) if id else []
    if not (info or given):
        raise MissingError("No session of this project has that id. It may have been forgotten.")
    events = _timeline(memory.list(kind="turn", session=id), given)
    place = next((n for n, each in enumerate(events) if isinstance(each, Entry) and each.id == visit.text("at")), 0)
    page = visit.sliced(events, default=place // PAGE_SIZE + 1)
    return View("session", {"session": info, "events": page, "given": len(given)})


def _timeline(messages: Sequence[Entry], given: Sequence[Injection]) -> list[Entry | Injection]:
    """In order of time. But a prompt may be stored only when its turn ends, after what was given during the turn."""
    times, prompts = [each.at for each in messages], [False, *map(_is_prompt, messages), False]

    def place(injection: Injection) -> float:
        before = bisect_right(times, injection.at)
        is_early = injection.trigger not in ("start", "subagent") and not prompts[before] and prompts[before + 1]
        return before + is_early - 0.5

    placed: list[tuple[float, Entry | Injection]] = [*enumerate(messages), *((place(each), each) for each in given)]
    return [each for _, each in sorted(placed, key=lambda pair: pair[0])]


def injection(visit: Visit) -> View:
    given = visit.memory.injections(visit.text("id"))
    if not (found := next((each for each in given if digest(each.text) == visit.text("text")), None)):
        raise MissingError("That is no longer in the record of this session. Some of it may have been forgotten.")
    return View("injection", {"injection": found, "text": visit.sliced(found.text, _CHARS_PER_PAGE)})


def search(visit: Visit) -> View:
    memory, query = visit.memory, visit.text("q")
    filters: dict[str, Any] = {name: visit.text(name) for name in _FILTERS if visit.text(name)}
    is_search = bool(query or filters)

    def fetch(offset: int, limit: int) -> Sequence[Hit | Entry]:
        since, until = _midnight(visit, "since"), _midnight(visit, "until", days_later=1)
        if is_search:
            most = min(offset + limit, _MOST_HITS)
            return memory.recall(query, limit=most, max_tokens=1000 * most, since=since, until=until, **filters)[
                offset:
            ]
        if not until:
            return memory.list(kind="note", since=since, newest_first=True, offset=offset, limit=limit)
        notes = memory.list(kind="note", since=since, newest_first=True)
        return [each for each in notes if each.at < until][offset : offset + limit]

    found, problem = _attempt(lambda: visit.paged(fetch))  # The form stays, so that a filter can be taken out.
    return View("search", {"found": found, "problem": problem, "is_search": is_search})


def _midnight(visit: Visit, field: str, days_later: int = 0) -> datetime | None:
    if not (text := visit.text(field)):
        return None
    try:
        return datetime.combine(date.fromisoformat(text) + timedelta(days_later), time()).astimezone()
    except (ValueError, OverflowError):
        raise InputError(f"`{field}` must be a date, such as 2026-03-01.") from None


def forget(visit: Visit) -> View:
    """The preview: each memory that was selected, with the replies that would go with it."""
    entries = filter(None, (visit.memory.get(id, _MOST_REPLIES) for id in selected(visit)))
    doomed = [
        (each, list(takewhile(lambda later: not _is_prompt(later), each.after)) if _is_prompt(each) else [])
        for each in entries
    ]
    return View("forget", {"doomed": doomed})


def selected(visit: Visit) -> list[str]:
    ids = list(dict.fromkeys(filter(None, visit.fields.getlist("id"))))
    if len(ids) > MOST_SELECTED:
        raise InputError(f"Select at most {MOST_SELECTED} memories at a time.")
    return ids


def proposal(visit: Visit) -> View:
    """What sharing a note to AGENTS.md would change. It is declined here, so nothing is written."""
    diffs: list[str] = []

    def decline(diff: str) -> bool:
        diffs.append(diff)
        return False

    visit.memory.share(visit.text("id"), reason=visit.text("reason") or None, to="AGENTS.md", approve=decline)
    return View("proposal", {"diff": "".join(diffs)})


def changes(visit: Visit) -> View:
    memory, kind = visit.memory, visit.text("kind") or None
    if kind and kind not in _CHANGES:
        raise InputError(f"`kind` must be one of {', '.join(_CHANGES)}.")
    page = visit.paged(partial(memory.changes, kind=cast(Any, kind)))
    return View("changes", {"changes": page, "kinds": _CHANGES, "weeks": _failures_by_week(memory)})


def _failures_by_week(memory: Memory) -> list[tuple[date, int]]:
    """The weeks of work since the latest failure show too, unless they would crowd out the rest."""
    if not (latest := memory.changes(kind="failed", limit=1)):
        return []
    worked_until = max([latest[0].at, *(each.last_at for each in memory.sessions(limit=1))])
    last = monday(min(worked_until, latest[0].at + timedelta(weeks=_FEWEST_WEEKS)))
    weeks = [last - timedelta(weeks=ago) for ago in reversed(range(_WEEKS_PLOTTED))]
    failures = memory.changes(kind="failed", since=datetime.combine(weeks[0], time()).astimezone())
    counts = Counter(monday(each.at) for each in failures)
    first = min([*counts, weeks[-_FEWEST_WEEKS]])
    return [(week, counts[week]) for week in weeks if week >= first]


def projects(visit: Visit) -> View:
    """This page is where a fault is looked into, so it must open despite one."""
    listed, problem = _attempt(visit.memory.projects)
    values = {
        "projects": visit.sliced(listed or []),
        "problem": problem,
        "status": visit.memory.status(),
        "backends": sorted(entry_points(group="afterword.backends").names),
    }
    return View("projects", values)


def _attempt(call: Callable[[], Any]) -> tuple[Any, str]:
    try:
        return call(), ""
    except AfterwordError as error:
        return None, str(error)


def _is_note(entry: Entry) -> bool:
    return entry.kind not in ("turn", "tool", "commit")


def _is_prompt(entry: Entry) -> bool:
    return entry.kind == "turn" and entry.speaker not in ("assistant", "tool", "system")


PAGES: dict[str, Callable[[Visit], View]] = {
    "": briefing,
    **{
        each.__name__: each
        for each in (team, entry, sessions, session, injection, search, forget, proposal, changes, projects)
    },
}
