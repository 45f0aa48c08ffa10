"""The everyday commands: show, list, retain, recall, reflect, forget and erase."""

import sys
from collections.abc import Sequence
from datetime import datetime

import click

from afterword import AfterwordError, Entry, Hit, InputError, Memory, UnavailableError
from afterword._system import limits
from afterword._system.files import decode
from afterword._text.render import NOTHING_FOUND, short_session, with_sources
from afterword._text.strings import one_line, parse_time, plural, shorten
from afterword._types import Budget
from afterword.cli import output
from afterword.cli.invocation import Invocation, command, confirm

_budget = click.option(
    "--budget", type=click.Choice(["low", "mid", "high"], case_sensitive=False), help="How hard to search."
)
_DELIVERY_SECONDS = 60


def _date(context: click.Context, option: click.Parameter, value: str | None) -> datetime | None:
    if value and not parse_time(value):
        raise click.BadParameter("write it year first, as in 2026-03-01 or 2026-03-01T09:30+01:00.")
    return parse_time(value)


@command("show", "--project ~/code/api show")
def show(invocation: Invocation) -> None:
    """Print what a new session is told."""
    with invocation.memory() as memory:
        briefing = memory.briefing()
    if invocation.json:
        output.as_json({"summary": briefing})
    elif briefing:
        output.result(briefing)
    else:
        output.remark(
            f"Nothing is summarised for {memory.scope} yet. Try `afterword consolidate` or `afterword retain`."
        )


@command("list", "list --session 5b613073", "--user ana list --limit 20 --offset 20", name="list")
@click.option("--session", metavar="ID", help="Only this session; the start of its id will do.")
@click.option("--limit", type=click.IntRange(1), help="Only this many of the newest.")
@click.option("--offset", type=click.IntRange(0), default=0, help="Skip this many of the newest, for the next page.")
def list_memories(invocation: Invocation, session: str | None, limit: int | None, offset: int) -> None:
    """List what is stored, and where it came from."""
    with invocation.memory() as memory:
        if session:
            entries = [entry for entry in memory.list(newest_first=True) if (entry.session or "").startswith(session)]
            entries = entries[offset:][:limit]
        else:
            entries = memory.list(newest_first=True, offset=offset, limit=limit)
    entries.reverse()
    if invocation.json:
        fields = ("kind", "id", "text", "ref", "speaker", "at", "session", "superseded", "metadata")
        output.as_json([{name: getattr(entry, name) for name in fields} for entry in entries])
    elif entries:
        rows = [
            (each.id, _day(each), each.kind, _source(each), shorten(one_line(_text(each)), 400)) for each in entries
        ]
        output.table(("Id", "Date", "Kind", "Source", "Text"), rows, unbroken=3)
    else:
        output.remark("There is nothing more." if offset else "Nothing is stored.")


@command('retain "We deploy with Nomad."', 'retain --global "I prefer small commits."', "retain - < note.txt")
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--global", "everywhere", is_flag=True, help="Keep it for every project.")
def retain(invocation: Invocation, words: Sequence[str], everywhere: bool) -> None:
    """Keep a note, and print its id. A dash reads it from stdin."""
    text = decode(sys.stdin.buffer.read(4 * limits.ITEM_CHARS + 4)) if list(words) == ["-"] else _joined(words)
    with invocation.memory() as memory:
        note = memory.retain(text, everywhere=everywhere)
        if invocation.json:
            output.as_json({"id": note})
        else:
            output.result(note)
        invocation.deliver(memory, _DELIVERY_SECONDS)


@command('recall "how do we deploy?"', "recall flaky test --since 2026-03-01 --json")
@click.argument("words", metavar="QUERY", nargs=-1, required=True)
@click.option(
    "--limit", type=click.IntRange(1, limits.RECALL_HITS), default=10, show_default=True, help="The most hits to show."
)
@_budget
@click.option("--since", metavar="DATE", callback=_date, help="Only from then on.")
@click.option("--until", metavar="DATE", callback=_date, help="Only before then.")
def recall(
    invocation: Invocation,
    words: Sequence[str],
    limit: int,
    budget: Budget | None,
    since: datetime | None,
    until: datetime | None,
) -> None:
    """Search memory."""
    with invocation.memory() as memory:
        hits = memory.recall(_joined(words), limit=limit, budget=budget, since=since, until=until)
    if invocation.json:
        output.as_json(hits)
    elif hits:
        rows = [(hit.id, _day(hit), _source(hit), _text(hit)) for hit in hits]
        output.table(("Id", "Date", "Source", "Text"), rows, unbroken=2)
    else:
        output.remark(NOTHING_FOUND)


@command('reflect "why did we leave Kubernetes?"')
@click.argument("words", metavar="QUESTION", nargs=-1, required=True)
@_budget
def reflect(invocation: Invocation, words: Sequence[str], budget: Budget | None) -> None:
    """Answer a question from memory, with sources."""
    with invocation.memory() as memory:
        answer = memory.reflect(_joined(words), budget=budget)
    if invocation.json:
        output.as_json(answer)
    else:
        output.result(with_sources(answer))


@command("forget 3f2a9c1d5e7b8a60", "forget --session 5b613073", "forget --all --yes")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--session", metavar="ID", help="Everything from one session; the start of its id will do.")
@click.option("--all", "everything", is_flag=True, help="Everything of this project.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def forget(invocation: Invocation, ids: Sequence[str], session: str | None, everything: bool, yes: bool) -> None:
    """Remove memories for good."""
    if len([choice for choice in (ids, session, everything) if choice]) != 1:
        raise click.UsageError("Say what to forget: ids, --session or --all.")
    with invocation.memory() as memory:
        session = _whole_session_id(memory, session) if session else None
        if ids:
            counts = {id: memory.forget(id) for id in ids}
            total, missing = sum(counts.values()), [id for id, count in counts.items() if not count]
        else:
            confirm(f"Forget all of session {session}?" if session else f"Forget all of {memory.scope}?", yes=yes)
            total, missing = memory.forget(session=session, project=everything), []
        is_unknown_session = session and not total and memory.status().healthy
    if invocation.json:
        output.as_json({"forgotten": total})
    else:
        output.remark(f"Forgot {plural(total, 'item')}.")
    if is_unknown_session:
        raise AfterwordError(f"Nothing is stored from session {session}. `afterword list` shows sessions.")
    if missing:
        raise AfterwordError(f"No memory has the id {', '.join(missing)}. `afterword list` shows ids.")


@command("--user ana erase")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def erase(invocation: Invocation, yes: bool) -> None:
    """Remove all of one user for good, in every project."""
    if invocation.user is None:
        raise click.UsageError("Say whom to erase, with --user ID. To clear a project, use `afterword forget --all`.")
    with invocation.open() as memory:
        confirm(f"Erase all of user {memory.scope.user}, in every project?", yes=yes)
        was_known = memory.erase()
    if invocation.json:
        output.as_json({"user": memory.scope.user, "was_known": was_known})
    elif was_known:
        output.remark(f"Erased user {memory.scope.user}.")
    else:
        home = invocation.config_file().home
        output.remark(f"Done, but {home} had no record of user {memory.scope.user}. Check the id and AFTERWORD_HOME.")


def _whole_session_id(memory: Memory, start: str) -> str:
    try:
        sessions = {entry.session for entry in memory.list() if entry.session and entry.session.startswith(start)}
    except UnavailableError:
        output.remark(f"warning: {memory.backend} cannot be asked, so {start} is taken for a session's whole id.")
        return start
    if start in sessions or not sessions:
        return start
    if len(sessions) > 1:
        raise InputError(f"{start} could be any of {', '.join(sorted(sessions)[:5])}. Give more of the id.")
    return sessions.pop()


def _joined(words: Sequence[str]) -> str:
    """The arguments as one text. In an ASCII locale Python leaves other bytes undecoded, so they are decoded here."""
    text = " ".join(words)
    return text if text.isprintable() else decode(text.encode(errors="surrogateescape"))


def _day(hit: Hit | Entry) -> str:
    return str(hit.at.date()) if hit.at else ""


def _source(hit: Hit | Entry) -> str:
    return " ".join(filter(None, [short_session(hit.session or ""), hit.speaker])) or "saved"


def _text(hit: Hit | Entry) -> str:
    return f"(superseded) {hit.text}" if hit.superseded else hit.text
