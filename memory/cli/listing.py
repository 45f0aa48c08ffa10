"""The commands that list what is stored: list and sessions."""

from datetime import datetime
from typing import Any

import click

from afterword import Entry, Memory
from afterword._system import limits
from afterword._text.ids import short_id, short_session_ids
from afterword.cli import entries, output
from afterword.cli.dates import since_option
from afterword.cli.hints import command_line, next_step
from afterword.cli.invocation import Invocation, command

_PAGE_ON_A_TERMINAL = 10
_JSON_FIELDS = ("kind", "id", "text", "ref", "speaker", "at", "session", "superseded", "metadata")
_KINDS = "message, note (of any kind), global, or a kind of note such as rule"
_KIND_ALIASES = {"message": "turn", "messages": "turn", "turns": "turn", "notes": "note"}

_limit = click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"Only the newest N. A terminal gets {_PAGE_ON_A_TERMINAL}, and a pipe all.",
)
_offset = click.option(
    "--offset", type=click.IntRange(0), default=0, metavar="N", help="Skip the newest N, for the next page."
)


@command("list --kind note", "list --since yesterday", "list --session 5b613073 --limit 50", name="list")
@click.option("--session", metavar="ID", help="Only this session; the start of its id will do.")
@_limit
@_offset
@since_option
@click.option("--kind", metavar="KIND", help=f"{_KINDS}.")
def list_memories(
    invocation: Invocation,
    session: str | None,
    limit: int | None,
    offset: int,
    since: datetime | None,
    kind: str | None,
) -> None:
    """List the stored messages and notes, newest last."""
    kind = kind.strip().lower() if kind else None
    filters: dict[str, Any] = {"kind": _KIND_ALIASES.get(kind or "", kind), "since": since}
    page = _page_size(invocation, limit)
    with invocation.memory() as memory:
        # One more than a page shows whether there is another.
        most = min(page + 1, limits.LISTED_ENTRIES) if page else None
        if session:
            found = _of_session(memory, session, filters)[offset:][:most]
        else:
            found = memory.list(newest_first=True, offset=offset, limit=most, **filters)
    shown = found[:page][::-1]
    if invocation.json:
        output.as_json([{name: getattr(entry, name) for name in _JSON_FIELDS} for entry in shown])
    elif shown:
        entries.print_entries(shown)
        _say_how_to_page(offset + len(shown), has_more=len(found) > len(shown))
        next_step(invocation, "read one in full", "show", short_id(shown[-1].id))
    else:
        _say_there_is_nothing(invocation, offset, is_filtered=bool(session or kind or since))
        if kind and output.is_terminal():
            output.remark(f"--kind takes {_KINDS}. Commits and commands are found by `recall`.")


@command("sessions", "sessions --since 2w", "sessions --limit 5 --json")
@_limit
@_offset
@since_option
def sessions(invocation: Invocation, limit: int | None, offset: int, since: datetime | None) -> None:
    """List this project's sessions, newest first."""
    page = _page_size(invocation, limit)
    with invocation.memory() as memory:
        found = memory.sessions(
            since=since, offset=offset, limit=min(page + 1, limits.LISTED_ENTRIES) if page else None
        )
    shown = found[:page]
    if invocation.json:
        output.as_json(shown)
    elif shown:
        short_ids = short_session_ids(each.id for each in found)
        entries.print_sessions(shown, short_ids)
        _say_how_to_page(offset + len(shown), has_more=len(found) > len(shown))
        next_step(invocation, "read or resume one", "show", short_ids[shown[0].id])
    else:
        _say_there_is_nothing(invocation, offset, is_filtered=bool(since), what="session")


def _page_size(invocation: Invocation, limit: int | None) -> int | None:
    return limit or (_PAGE_ON_A_TERMINAL if output.is_terminal() and not invocation.json else None)


def _of_session(memory: Memory, start: str, filters: dict[str, Any]) -> list[Entry]:
    """Newest first. A whole id gives that session, and the start of one gives every session that has it."""
    if memory.list(session=start, limit=1):
        return memory.list(session=start, newest_first=True, **filters)
    return [entry for entry in memory.list(newest_first=True, **filters) if (entry.session or "").startswith(start)]


def _say_how_to_page(offset: int, *, has_more: bool) -> None:
    if has_more and output.is_terminal():
        output.remark(f"There are older ones. For the next page, give `--offset {offset}`.")


def _say_there_is_nothing(invocation: Invocation, offset: int, *, is_filtered: bool, what: str = "memory") -> None:
    if offset:
        output.remark("There is nothing more.")
    elif is_filtered:
        output.remark(f"No {what} matches. Leave out an option to see more.")
    else:
        stored = "Nothing is stored" if what == "memory" else "No session is stored"
        output.remark(f"{stored}. To read past transcripts, run {command_line(invocation, 'consolidate')}.")
