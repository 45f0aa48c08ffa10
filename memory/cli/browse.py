"""The commands that read what is stored: show, list, sessions and changes. Also how hits and entries are laid out."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, get_args

import click

from afterword import AfterwordError, Entry, Hit, Memory, SessionInfo
from afterword._hosts import HOST_NAMES
from afterword._records import SUMMARISER
from afterword._system import limits
from afterword._text.conversation import ends_of, in_context, session_facts, what_it_is
from afterword._text.ids import is_hash, short_id, short_session_id, short_session_ids
from afterword._text.render import short_session
from afterword._text.strings import one_line, plural, shorten
from afterword._types import ChangeKind
from afterword.cli import output
from afterword.cli.invocation import Invocation, command, since_option

_NEIGHBOUR_LINES = 6
_IDS_PER_LINE = 4
_PAGE_ON_A_TERMINAL = 10
_JSON_FIELDS = ("kind", "id", "text", "ref", "speaker", "at", "session", "superseded", "metadata")
_KINDS = "message, note (of any kind), global, commit, or a kind of note such as rule"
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
_HIT_LINES, _LISTED_LINES = 8, 3
_LISTED_CHARS = 400


@command("show", "show --why", "show 3f2a9c1d --context 5", "show 5b613073 --given", "show --ids | grep Nomad")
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
@click.option("--why", is_flag=True, help="Say why each line is in the briefing, and which were left out.")
@click.option("--host", type=click.Choice(HOST_NAMES), help="With --why, the briefing as this host gets it.")
@click.option("--given", is_flag=True, help="Show what memory gave the session ID, when and why.")
def show(
    invocation: Invocation, id: str | None, context: int, ids: bool, why: bool, host: str | None, given: bool
) -> None:
    """Print the briefing, or one memory or session in full.

    With no ID, this is what a new session is told. On a terminal, each line ends with the ids that it came from.

    ID is that of a message, a note, a tool call, a commit or a session, and its start will do. It is printed with
    the conversation around it, its transcript, and the command that resumes its session.
    """
    if id is not None and not id.strip():
        raise click.UsageError("ID is empty. Give an id, or leave it out to see the briefing.")
    if given and not id:
        raise click.UsageError("--given needs the id of a session. `afterword sessions` lists them.")
    if id and (why or host):
        raise click.UsageError("--why and --host are for the briefing. For what a session was told, use --given.")
    with invocation.memory() as memory:
        if id and given:
            _show_given(invocation, memory, memory.full_id(id.strip(), of="session"))
        elif id:
            _follow_up(invocation, memory, id.strip(), context)
        elif why or host:
            _show_reasons(invocation, memory, host)
        else:
            _show_briefing(invocation, memory, with_ids=ids or invocation.is_for_a_person)
        states = [] if id else [note.state for note in memory.team_notes()]
    if count := states.count("invalid"):
        output.remark(f"{plural(count, 'team note')} cannot be read. {invocation.quoted_command('review')} says why.")
    if count := states.count("waiting"):
        output.remark(f"Left out until you run {invocation.quoted_command('review')}: {plural(count, 'team note')}.")


def _show_reasons(invocation: Invocation, memory: Memory, host: str | None) -> None:
    lines = memory.briefing_lines(host)
    if invocation.json:
        output.as_json(lines)
    elif not lines:
        _show_briefing(invocation, memory, with_ids=False)
    elif output.is_terminal():
        for heading, group in groupby(lines, key=lambda line: line.heading if line.is_shown else "Left out"):
            texts = (f"- {_with_ids(each.text, {each.text: each.ids})}\n  Why: {each.reason}" for each in group)
            output.prose("\n".join([f"### {heading}", *texts, ""]))
    else:
        output.rows(
            ("shown" if each.is_shown else "left out", each.heading, each.text, each.reason, " ".join(each.ids))
            for each in lines
        )


def _show_given(invocation: Invocation, memory: Memory, session: str) -> None:
    injections = memory.injections(session)
    if not (injections or memory.sessions(id=session)):
        raise AfterwordError(f"No session has the id {session}. {invocation.quoted_command('sessions')} shows ids.")
    if invocation.json:
        output.as_json(injections)
        return
    for each in injections:
        id = short_id(each.ids[0]) if each.trigger not in ("start", "subagent") else ""
        output.block(each.trigger, [_local_time(each.at), id], f"{each.text}\n\nWhy: {each.reason}")
    if not injections:
        output.remark("Nothing is on record for it. The record covers 90 days, of sessions that ran with memory on.")


def _show_briefing(invocation: Invocation, memory: Memory, *, with_ids: bool) -> None:
    briefing = memory.briefing()
    sources = memory.briefing_sources() if with_ids and briefing else {}
    if invocation.json:
        output.as_json({"summary": briefing, "sources": sources} if with_ids else {"summary": briefing})
    elif not briefing:
        consolidate, retain = invocation.quoted_command("consolidate"), invocation.quoted_command("retain", "TEXT")
        output.remark(f"Nothing is summarised for {memory.scope} yet. Try {consolidate} or {retain}.")
    elif sources:
        output.prose(_with_ids(briefing, sources) + ("\n" if output.is_terminal() else ""))
        invocation.next_step("see where a line came from", "show", "ID")
    else:
        output.prose(briefing)
        if with_ids:
            search = invocation.quoted_command("recall", "WORDS")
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
    injections = [] if entry else memory.injections(id)
    if not (entry or session or injections):
        places = f"{invocation.quoted_command('list')} and {invocation.quoted_command('sessions')}"
        raise AfterwordError(f"No memory or session of {memory.scope} has the id {start}. {places} show ids.")
    messages = [] if entry else memory.list(kind="turn", session=id)
    if invocation.json:
        given = {} if entry else {"injections": injections}
        output.as_json({"entry": entry, "session": session, "messages": messages, **given})
        return
    if entry:
        _print_entry(entry)
    else:
        _print_messages(invocation, id, messages, 2 * context)
    if session:
        output.fields(session_facts(session).items())
    if session and session.resume:  # It is neither wrapped nor shortened, so that it can be copied.
        output.result(f"\nTo resume this session:\n  {session.resume}")
    if injections:
        listing = invocation.quoted_command("show", short_session_id(id), "--given")
        output.remark(f"\nMemory gave it {plural(len(injections), 'item')}. To see what and why, run {listing}.")
    if entry and entry.kind not in ("turn", "tool", "commit", "team") and output.is_terminal():
        _say_how_to_correct(invocation, entry, after_session=bool(session))


def _print_entry(entry: Entry) -> None:
    """The entry and its sources are printed whole. On a terminal, the messages around them are cut short."""
    shown, sources = in_context(entry), {source.id for source in entry.sources}
    for each in shown:
        if each is entry:
            _print_in_conversation(each, remark="◀ this one" if len(shown) > 1 else "")
        elif each.id in sources:
            _print_in_conversation(each, remark="◀ its source")
        else:
            _print_in_conversation(each, most_lines=_NEIGHBOUR_LINES)


def _print_messages(invocation: Invocation, session: str, messages: Sequence[Entry], count: int) -> None:
    opening, left_out, ending = ends_of(messages, count)
    for message in opening:
        _print_in_conversation(message, most_lines=_NEIGHBOUR_LINES)
    if left_out:
        listing = invocation.quoted_command("list", "--session", short_session_id(session))
        output.prose(f"… {plural(left_out, 'more message')}: {listing}\n")
    for message in ending:
        _print_in_conversation(message, most_lines=_NEIGHBOUR_LINES)


def _say_how_to_correct(invocation: Invocation, note: Entry, *, after_session: bool) -> None:
    if after_session:
        output.result("")
    id, everywhere = short_id(note.id), ["--global"] if note.kind == "global" else []
    replace = invocation.quoted_command("retain", *everywhere, "--replaces", id, "TEXT")
    output.remark(f"To correct it, run {replace}.")
    invocation.next_step("remove it for good", "forget", id)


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
    page, most = _page_size(invocation, limit)
    with invocation.memory() as memory:
        if session:
            found = _of_session(memory, session, filters)[offset:][:most]
        else:
            found = memory.list(newest_first=True, offset=offset, limit=most, **filters)
    shown = found[:page][::-1]
    if invocation.json:
        output.as_json([{name: getattr(entry, name) for name in _JSON_FIELDS} for entry in shown])
    elif shown:
        for entry in shown:
            print_found(entry, is_brief=True)
        _say_how_to_page(offset + len(shown), has_more=len(found) > len(shown))
        invocation.next_step("read one in full", "show", short_id(shown[-1].id))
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
    page, most = _page_size(invocation, limit)
    with invocation.memory() as memory:
        found = memory.sessions(since=since, offset=offset, limit=most)
    shown = found[:page]
    if invocation.json:
        output.as_json(shown)
    elif shown:
        short_ids = short_session_ids(each.id for each in found)
        _print_sessions(shown, short_ids)
        _say_how_to_page(offset + len(shown), has_more=len(found) > len(shown))
        invocation.next_step("read or resume one", "show", short_ids[shown[0].id])
    else:
        _say_there_is_nothing(invocation, offset, is_filtered=bool(since), what="session")


@command("changes --since 1w", "changes --kind failed --json")
@_limit
@_offset
@since_option
@click.option("--kind", type=click.Choice(get_args(ChangeKind)), help="Only changes of this kind.")
def changes(
    invocation: Invocation, limit: int | None, offset: int, since: datetime | None, kind: ChangeKind | None
) -> None:
    """List what was learned, replaced and dropped, and failures that came back."""
    page, most = _page_size(invocation, limit)
    with invocation.memory() as memory:
        found = memory.changes(kind=kind, since=since, offset=offset, limit=most)
    shown = found[:page]
    if invocation.json:
        output.as_json(shown)
    elif not shown:
        _say_there_is_nothing(invocation, offset, is_filtered=bool(since or kind), what="change")
    elif output.is_terminal():
        for each in shown:
            text = f"{each.text}\n{each.detail}".strip()
            output.block(each.kind, [_local_time(each.at), short_id(each.id)], text, most_lines=_HIT_LINES)
        _say_how_to_page(offset + len(shown), has_more=len(found) > len(shown))
    else:
        output.rows((str(each.at.date()), each.kind, each.id, each.text, each.detail) for each in shown)


def _page_size(invocation: Invocation, limit: int | None) -> tuple[int | None, int | None]:
    """How many to show, and how many to ask for. One more than a page shows whether there is another."""
    page = limit or (_PAGE_ON_A_TERMINAL if invocation.is_for_a_person else None)
    return page, min(page + 1, limits.LISTED_ENTRIES) if page else None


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
        stored = "Nothing is stored" if what == "memory" else f"No {what} is stored"
        output.remark(f"{stored}. To read past transcripts, run {invocation.quoted_command('consolidate')}.")


def print_found(found: Hit | Entry, *, number: int | None = None, is_brief: bool = False) -> None:
    """A block on a terminal, headed by the `number` that an answer cites it by. A row in a pipe."""
    if output.is_terminal():
        name = f"[{number}] {short_id(found.id)}" if number else short_id(found.id)
        output.block(name, _facts(found), found.text, most_lines=_LISTED_LINES if is_brief else _HIT_LINES)
        return
    day = str(found.at.date()) if found.at else ""
    source = " ".join(filter(None, [short_session(found.session or ""), found.speaker])) or "saved"
    text = f"(superseded) {found.text}" if found.superseded else found.text
    if isinstance(found, Entry):
        output.rows([(found.id, day, found.kind, source, shorten(one_line(text), _LISTED_CHARS))])
    else:
        output.rows([(found.id, day, source, text)])


def _print_in_conversation(entry: Entry, *, remark: str = "", most_lines: int | None = None) -> None:
    facts = [_local_time(entry.at), _what(entry), "superseded" if entry.superseded else "", remark]
    output.block(short_id(entry.id), facts, entry.text, most_lines=most_lines)


def _print_sessions(sessions: Sequence[SessionInfo], short_ids: dict[str, str]) -> None:
    for each in sessions:
        if output.is_terminal():
            facts = [_local_time(each.last_at), each.host or "", plural(each.messages, "message")]
            lines = [each.title or "(no title or request)", *([f"on {each.branch}"] if each.branch else [])]
            output.block(short_ids[each.id], facts, "\n".join(output.clipped(one_line(line)) for line in lines))
        else:
            row = each.id, str(each.last_at.date()), each.host or "", each.branch or "", str(each.messages), each.title
            output.rows([row])


def _local_time(at: datetime | None) -> str:
    return f"{at:%Y-%m-%d %H:%M}" if at else ""


def _what(entry: Entry) -> str:
    return f"commit by {entry.speaker}" if entry.kind == "commit" else what_it_is(entry)


def _facts(found: Hit | Entry) -> list[str]:
    if isinstance(found, Entry):
        what = _what(found)
    else:
        names = {None: "note", SUMMARISER: "note", "tool": "tool call"}
        what = names.get(found.speaker) or str(found.speaker)
    session = f"session {short_session_id(found.session)}" if found.session else ""
    return [_local_time(found.at), what, session, "superseded" if found.superseded else ""]
