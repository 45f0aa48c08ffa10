"""What the `recall` tool returns for an `id`: that memory or session, with its conversation and where it took place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from afterword._errors import InputError
from afterword._text.conversation import ends_of, in_context, session_facts, what_it_is
from afterword._text.ids import short_id
from afterword._text.render import fenced
from afterword._text.strings import one_line, plural, shorten, shorten_middle
from afterword._types import Entry, SessionInfo

if TYPE_CHECKING:
    from afterword._memory import Memory

_DEFAULT_CONTEXT, _MOST_CONTEXT = 2, 10
_MOST_SOURCES = 10
# The memory that was asked for, all the other messages together, and any one of those.
_ENTRY_CHARS, _OTHERS_CHARS, _MESSAGE_CHARS = 8000, 8000, 1200
_LABEL_CHARS, _FACT_CHARS = 80, 500


def follow_up(memory: Memory, start: str, count: int | None) -> str:
    """`count` is how many messages to give on each side. A model may ask for any number, so it is capped."""
    count = _DEFAULT_CONTEXT if count is None else min(max(count, 0), _MOST_CONTEXT)
    id = memory.full_id(start, of="any")
    entry = memory.get(id, count)
    session_id = entry.session if entry else id
    sessions = memory.sessions(id=session_id) if session_id else []
    if entry:
        conversation = _around(entry)
    elif sessions:
        conversation = _ends(memory.list(kind="turn", session=id), 2 * count)
    else:
        raise InputError("no memory or session has that id. A search shows ids.")
    return fenced(("Conversation", conversation), ("Session", "".join(map(_facts, sessions))))


def _around(entry: Entry) -> str:
    sources = {source.id for source in entry.sources}
    left_out = {source.id for source in entry.sources[_MOST_SOURCES:]}
    shown = [each for each in in_context(entry) if each.id not in left_out]
    blocks = []
    for each in shown:
        if each is entry:
            blocks.append(_block(each, _ENTRY_CHARS, "the one asked for"))
        else:
            blocks.append(_block(each, _share(len(shown) - 1), "a source of it" if each.id in sources else ""))
    if left_out:
        blocks.append(f"({plural(len(left_out), 'more source')} left out)")
    return "\n\n".join(blocks)


def _ends(messages: Sequence[Entry], count: int) -> str:
    opening, left_out, ending = ends_of(messages, count)
    room = _share(len(opening) + len(ending))
    gap = [f"({plural(left_out, 'message')} left out)"] if left_out else []
    return "\n\n".join([*(_block(each, room) for each in opening), *gap, *(_block(each, room) for each in ending)])


def _share(messages: int) -> int:
    return min(_OTHERS_CHARS // max(messages, 1), _MESSAGE_CHARS)


def _block(entry: Entry, room: int, remark: str = "") -> str:
    """The text is quoted line by line, so that it cannot pass for another message or for one of our headings."""
    facts = [
        shorten(one_line(what_it_is(entry)), _LABEL_CHARS),
        f"{entry.at:%Y-%m-%d %H:%M}",
        f"id {shorten(short_id(entry.id), _LABEL_CHARS)}",
        "superseded" if entry.superseded else "",
        remark,
    ]
    quoted = "\n".join(f"> {line}".rstrip() for line in entry.text.splitlines())
    cut = f", cut from {len(entry.text):,} characters" if len(quoted) > room else ""
    return f"({', '.join(filter(None, facts))}{cut})\n{shorten_middle(quoted, room)}"


def _facts(session: SessionInfo) -> str:
    facts = {label: shorten_middle(one_line(value), _FACT_CHARS) for label, value in session_facts(session).items()}
    if session.resume and len(session.resume) <= _FACT_CHARS:  # Part of a command would be worse than none.
        facts["the user can resume it with"] = session.resume
    return "\n".join(f"- {label}: {value}" for label, value in facts.items())
