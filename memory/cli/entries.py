"""How hits, entries and sessions are laid out: as blocks on a terminal, and as rows of whole ids in a pipe."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from afterword import Entry, Hit, SessionInfo
from afterword._records import SUMMARISER
from afterword._text.conversation import what_it_is
from afterword._text.ids import short_id, short_session_id
from afterword._text.render import short_session
from afterword._text.strings import one_line, plural, shorten
from afterword.cli import output

_HIT_LINES, _LISTED_LINES = 8, 3
_LISTED_CHARS = 400


def print_hits(hits: Sequence[Hit]) -> None:
    if not output.is_terminal():
        output.table((), [(hit.id, _day(hit), _source(hit), _text(hit)) for hit in hits])
        return
    for hit in hits:
        output.block(short_id(hit.id), _facts(hit), hit.text, most_lines=_HIT_LINES)


def print_sources(hits: Sequence[Hit], *, is_brief: bool) -> None:
    """Numbered as an answer cites them."""
    for number, hit in enumerate(hits, 1):
        lines = _LISTED_LINES if is_brief else _HIT_LINES
        output.block(f"[{number}] {short_id(hit.id)}", _facts(hit), hit.text, most_lines=lines)


def print_entries(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if output.is_terminal():
            output.block(short_id(entry.id), _facts(entry), entry.text, most_lines=_LISTED_LINES)
        else:
            text = shorten(one_line(_text(entry)), _LISTED_CHARS)
            output.table((), [(entry.id, _day(entry), entry.kind, _source(entry), text)])


def print_in_conversation(entry: Entry, *, remark: str = "", most_lines: int | None = None) -> None:
    facts = [local_time(entry.at), what_it_is(entry), "superseded" if entry.superseded else "", remark]
    output.block(short_id(entry.id), facts, entry.text, most_lines=most_lines)


def print_sessions(sessions: Sequence[SessionInfo], short_ids: dict[str, str]) -> None:
    for each in sessions:
        if output.is_terminal():
            facts = [local_time(each.last_at), each.host or "", plural(each.messages, "message")]
            lines = [each.title or "(no title or request)", *([f"on {each.branch}"] if each.branch else [])]
            output.block(short_ids[each.id], facts, "\n".join(output.clipped(one_line(line)) for line in lines))
        else:
            row = each.id, str(each.last_at.date()), each.host or "", each.branch or "", str(each.messages), each.title
            output.table((), [row])


def local_time(at: datetime | None) -> str:
    if not at:
        return ""
    with suppress(OverflowError, OSError, ValueError):  # Some systems cannot convert a time before 1970.
        at = at.astimezone()
    return f"{at:%Y-%m-%d %H:%M}"


def _facts(found: Hit | Entry) -> list[str]:
    if isinstance(found, Entry):
        what = what_it_is(found)
    else:
        names = {None: "note", SUMMARISER: "note", "tool": "tool call"}
        what = names.get(found.speaker) or str(found.speaker)
    session = f"session {short_session_id(found.session)}" if found.session else ""
    return [local_time(found.at), what, session, "superseded" if found.superseded else ""]


def _day(found: Hit | Entry) -> str:
    return str(found.at.date()) if found.at else ""


def _source(found: Hit | Entry) -> str:
    return " ".join(filter(None, [short_session(found.session or ""), found.speaker])) or "saved"


def _text(found: Hit | Entry) -> str:
    return f"(superseded) {found.text}" if found.superseded else found.text
