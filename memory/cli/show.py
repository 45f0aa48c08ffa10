"""The command that prints the briefing, or follows up one id: show."""

from collections.abc import Mapping, Sequence

import click

from afterword import AfterwordError, Entry, Memory, SessionInfo
from afterword._system import limits
from afterword._text.conversation import ends_of, in_context, session_facts
from afterword._text.ids import is_hash, short_id, short_session_id
from afterword._text.strings import plural
from afterword.cli import entries, output
from afterword.cli.hints import command_line, next_step
from afterword.cli.invocation import Invocation, command

_NEIGHBOUR_LINES = 6
_IDS_PER_LINE = 4


@command("show", "show 3f2a9c1d", "show 3f2a9c1d --context 5", "show --ids | grep Nomad")
@click.argument("id", required=False)
@click.option(
    "--context",
    "-C",
    type=click.IntRange(0, limits.RECALL_HITS),
    default=2,
    show_default=True,
    help="How many messages to show on each side of ID.",
)
@click.option("--ids", is_flag=True, help="Give the briefing's ids in a pipe or in JSON too.")
def show(invocation: Invocation, id: str | None, context: int, ids: bool) -> None:
    """Print the briefing, or one memory or session in full.

    With no ID, this is what a new session is told. On a terminal, each line ends with the ids that it came from.

    ID is that of a message, a note, a tool call or a session, and its start will do. It is printed with the
    conversation around it, its transcript, and the command that resumes its session.
    """
    if id is not None and not id.strip():
        raise click.UsageError("ID is empty. Give an id, or leave it out to see the briefing.")
    with invocation.memory() as memory:
        if id is None:
            _show_briefing(invocation, memory, with_ids=ids or (output.is_terminal() and not invocation.json))
        else:
            _follow_up(invocation, memory, id.strip(), context)


def _show_briefing(invocation: Invocation, memory: Memory, *, with_ids: bool) -> None:
    briefing = memory.briefing()
    sources = memory.briefing_sources() if with_ids and briefing else {}
    if invocation.json:
        output.as_json({"summary": briefing, "sources": sources} if with_ids else {"summary": briefing})
    elif not briefing:
        consolidate, retain = command_line(invocation, "consolidate"), command_line(invocation, "retain", "TEXT")
        output.remark(f"Nothing is summarised for {memory.scope} yet. Try {consolidate} or {retain}.")
    elif sources:
        output.prose(_with_ids(briefing, sources) + ("\n" if output.is_terminal() else ""))
        next_step(invocation, "see where a line came from", "show", "ID")
    else:
        output.prose(briefing)
        if with_ids:
            search = command_line(invocation, "recall", "WORDS")
            output.remark(f"\nThe {memory.backend} backend gives no ids for these lines. To find one, run {search}.")


def _with_ids(briefing: str, sources: Mapping[str, Sequence[str]]) -> str:
    lines = []
    for line in briefing.splitlines():
        ids = [short_id(id) if is_hash(id) else short_session_id(id) for id in sources.get(line, ())]
        shown = ids if not output.is_terminal() else ids[:_IDS_PER_LINE]
        more = f" and {len(ids) - len(shown)} more" if len(shown) < len(ids) else ""
        lines.append(f"{line} [{' '.join(shown)}{more}]" if ids else line)
    return "\n".join(lines)


def _follow_up(invocation: Invocation, memory: Memory, start: str, context: int) -> None:
    id = memory.full_id(start, of="any")
    entry = memory.get(id, context)
    session_id = entry.session if entry else id
    session = next(iter(memory.sessions(id=session_id)), None) if session_id else None
    if not (entry or session):
        places = f"{command_line(invocation, 'list')} and {command_line(invocation, 'sessions')}"
        raise AfterwordError(f"No memory or session of {memory.scope} has the id {start}. {places} show ids.")
    messages = [] if entry else memory.list(kind="turn", session=id)
    if invocation.json:
        output.as_json({"entry": entry, "session": session, "messages": messages})
        return
    if entry:
        _print_entry(entry)
    else:
        _print_messages(invocation, id, messages, 2 * context)
    if session:
        _print_session(session)
    if entry and entry.kind not in ("turn", "tool") and output.is_terminal():
        _say_how_to_correct(invocation, entry, after_session=bool(session))


def _print_entry(entry: Entry) -> None:
    """The entry and its sources are printed whole. On a terminal, the messages around them are cut short."""
    shown, sources = in_context(entry), {source.id for source in entry.sources}
    for each in shown:
        if each is entry:
            entries.print_in_conversation(each, remark="◀ this one" if len(shown) > 1 else "")
        elif each.id in sources:
            entries.print_in_conversation(each, remark="◀ its source")
        else:
            entries.print_in_conversation(each, most_lines=_NEIGHBOUR_LINES)


def _print_messages(invocation: Invocation, session: str, messages: Sequence[Entry], count: int) -> None:
    opening, left_out, ending = ends_of(messages, count)
    for message in opening:
        entries.print_in_conversation(message, most_lines=_NEIGHBOUR_LINES)
    if left_out:
        listing = command_line(invocation, "list", "--session", short_session_id(session))
        output.prose(f"… {plural(left_out, 'more message')}: {listing}\n")
    for message in ending:
        entries.print_in_conversation(message, most_lines=_NEIGHBOUR_LINES)


def _print_session(session: SessionInfo) -> None:
    output.fields(session_facts(session).items())
    if session.resume:
        # It is neither wrapped nor shortened, so that it can be copied.
        output.result(f"\nTo resume this session:\n  {session.resume}")


def _say_how_to_correct(invocation: Invocation, note: Entry, *, after_session: bool) -> None:
    if after_session:
        output.result("")
    id, everywhere = short_id(note.id), ["--global"] if note.kind == "global" else []
    replace = command_line(invocation, "retain", *everywhere, "--replaces", id, "TEXT")
    output.remark(f"To correct it, run {replace}.")
    next_step(invocation, "remove it for good", "forget", id)
