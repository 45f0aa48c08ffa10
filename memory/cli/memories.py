"""show, list, retain, recall, reflect and forget."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime

import click

from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._memory import Memory
from afterword._session.tools import with_sources
from afterword._system import limits
from afterword._system.files import decode
from afterword._text.render import NOTHING_FOUND, short_session
from afterword._text.strings import one_line, parse_time, plural, shorten
from afterword._types import Budget, Hit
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
        briefing = memory._operations.briefing().strip()
    if invocation.json:
        output.as_json({"summary": briefing})
    elif briefing:
        output.result(briefing)
    else:
        output.remark(
            f"Nothing is summarised for {memory._runtime.scope} yet. Try `afterword consolidate` or `afterword retain`."
        )


@command("list", "list --session 5b613073", name="list")
@click.option("--session", metavar="ID", help="Only this session; the start of its id will do.")
@click.option("--limit", type=click.IntRange(1), help="Only this many of the newest.")
def list_memories(invocation: Invocation, session: str | None, limit: int | None) -> None:
    """List what is stored, and where it came from."""
    with invocation.memory() as memory:
        entries = [
            (kind, hit) for kind, hit in memory._operations.listing() if (hit.session or "").startswith(session or "")
        ]
    entries = entries[-limit:] if limit else entries
    if invocation.json:
        output.as_json(
            [
                {"kind": kind} | {name: value for name, value in asdict(hit).items() if name != "score"}
                for kind, hit in entries
            ]
        )
    elif entries:
        rows = [(hit.id, _day(hit), kind, _source(hit), shorten(one_line(_text(hit)), 400)) for kind, hit in entries]
        output.table(("Id", "Date", "Kind", "Source", "Text"), rows, unbroken=3)
    else:
        output.remark("Nothing is stored.")


@command('retain "We deploy with Nomad."', 'retain --global "I prefer small commits."', "retain - < note.txt")
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--global", "everywhere", is_flag=True, help="Keep it for every project.")
def retain(invocation: Invocation, words: Sequence[str], everywhere: bool) -> None:
    """Keep a note, and print its id. A dash reads it from stdin."""
    text = decode(sys.stdin.buffer.read(4 * limits.ITEM_CHARS + 4)) if list(words) == ["-"] else _typed(words)
    with invocation.memory() as memory:
        note = memory.retain(text, everywhere=everywhere)
        output.as_json({"id": note}) if invocation.json else output.result(note)
        deliver(memory)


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
        _catch_up(memory, budget)
        hits = memory.recall(_typed(words), limit=limit, budget=budget, since=since, until=until)
    if invocation.json:
        output.as_json(hits)
    elif hits:
        output.table(
            ("Id", "Date", "Source", "Text"),
            [(hit.id, _day(hit), _source(hit), _text(hit)) for hit in hits],
            unbroken=2,
        )
    else:
        output.remark(NOTHING_FOUND)


@command('reflect "why did we leave Kubernetes?"')
@click.argument("words", metavar="QUESTION", nargs=-1, required=True)
@_budget
def reflect(invocation: Invocation, words: Sequence[str], budget: Budget | None) -> None:
    """Answer a question from memory, with sources."""
    with invocation.memory() as memory:
        _catch_up(memory, budget)
        answer = memory.reflect(_typed(words), budget=budget)
    output.as_json(answer) if invocation.json else output.result(with_sources(answer))


@command("forget 3f2a9c1d5e7b8a60", "forget --session 5b613073", "forget --all --yes")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--session", metavar="ID", help="Everything from one session; the start of its id will do.")
@click.option("--all", "everything", is_flag=True, help="Everything of this project.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def forget(invocation: Invocation, ids: Sequence[str], session: str | None, everything: bool, yes: bool) -> None:
    """Remove memories for good."""
    if bool(ids) + bool(session) + everything != 1:
        raise click.UsageError("Say what to forget: ids, --session or --all.")
    with invocation.memory() as memory:
        session = _whole_session_id(memory, session) if session else None
        if not ids:
            confirm(f"Forget all of {f'session {session}' if session else memory._runtime.scope}?", yes=yes)
        counts = {each: memory.forget(each) for each in ids} or {"": memory.forget(session=session, project=everything)}
    total = sum(counts.values())
    output.as_json({"forgotten": total}) if invocation.json else output.remark(f"Forgot {plural(total, 'item')}.")
    if session and not total:
        raise AfterwordError(f"Nothing is stored from session {session}. `afterword list` shows sessions.")
    if missing := [each for each in ids if not counts[each]]:
        raise AfterwordError(f"No memory has the id {', '.join(missing)}. `afterword list` shows ids.")


def deliver(memory: Memory, seconds: float = _DELIVERY_SECONDS) -> None:
    """What was acknowledged is safe, so a backend that is down earns only a warning."""
    runtime = memory._runtime
    try:
        runtime.delivery.drain(runtime.handle, seconds, patient=False)
    except UnavailableError as error:
        output.remark(f"warning: {error}")
    for refusal in runtime.outbox.refusals(runtime.scope):
        output.remark(f"warning: set aside {refusal}")


def _catch_up(memory: Memory, budget: Budget | None) -> None:
    """This process ends too soon for embedding to catch up in the background."""
    runtime = memory._runtime
    if runtime.handle.backend._runs_in_process and (budget or runtime.handle.lifecycle.recall_budget) != "low":
        with output.progress() as progress, memory._operations.reading(runtime.handle):
            runtime.maintenance.index_now(runtime.handle, progress)


def _whole_session_id(memory: Memory, start: str) -> str:
    sessions = {hit.session for _, hit in memory._operations.listing() if hit.session and hit.session.startswith(start)}
    if start in sessions or not sessions:
        return start
    if len(sessions) > 1:
        raise InputError(f"{start} could be any of {', '.join(sorted(sessions)[:5])}. Give more of the id.")
    return sessions.pop()


def _typed(words: Sequence[str]) -> str:
    """In an ASCII locale, Python hands over other bytes undecoded."""
    text = " ".join(words)
    return text if text.isprintable() else decode(text.encode(errors="surrogateescape"))


def _day(hit: Hit) -> str:
    return str(hit.at.date()) if hit.at else ""


def _source(hit: Hit) -> str:
    return " ".join(filter(None, [short_session(hit.session or ""), hit.speaker])) or "saved"


def _text(hit: Hit) -> str:
    return f"(superseded) {hit.text}" if hit.superseded else hit.text
