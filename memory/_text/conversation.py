"""How an entry's surroundings and a session are described, to a person or to a model."""

from collections.abc import Sequence

from afterword._text.resume import is_on_disk
from afterword._text.strings import one_line, plural, shorten
from afterword._types import Entry, SessionInfo

_TITLE_CHARS = 100
_OPENING_MESSAGES = 2


def title_from(request: str) -> str:
    """A title for a session that has none."""
    return shorten(one_line(request[: 10 * _TITLE_CHARS]), _TITLE_CHARS)


def what_it_is(entry: Entry) -> str:
    """A message's speaker, or else the entry's kind in words."""
    if entry.kind == "turn":
        return entry.speaker or "message"
    return {"tool": "tool call", "note": "saved note", "global": "global note"}.get(entry.kind, f"note ({entry.kind})")


def in_context(entry: Entry) -> list[Entry]:
    """The entry, its sources and the messages around it, each once and in the order of the conversation."""
    around = {each.id for each in (*entry.before, *entry.after)}
    others = [source for source in entry.sources if source.id not in around]
    if not entry.sources:
        return [*entry.before, entry, *entry.after]
    return [entry, *sorted([*entry.before, *entry.after, *others], key=lambda each: each.at)]


def ends_of(messages: Sequence[Entry], count: int) -> tuple[Sequence[Entry], int, Sequence[Entry]]:
    """How a session opened, how many messages are left out after that, and the last `count` messages."""
    opening, rest = messages[:_OPENING_MESSAGES], messages[_OPENING_MESSAGES:]
    left_out = max(len(rest) - count, 0)
    return opening, left_out, rest[left_out:]


def session_facts(session: SessionInfo) -> dict[str, str]:
    """Labelled facts. What is not known is left out, but for the transcript, whose absence needs explaining."""
    days = dict.fromkeys(f"{at:%Y-%m-%d}" for at in (session.started_at, session.last_at))
    transcript = "not recorded on this machine"
    if session.transcript:
        transcript = str(session.transcript) + ("" if is_on_disk(session.transcript) else " (no longer there)")
    facts = {
        "session": session.id,
        "title": session.title,
        "date": f"{' to '.join(days)}, {plural(session.messages, 'message')}",
        "host": session.host,
        "branch": session.branch,
        "transcript": transcript,
    }
    return {label: one_line(value) if label != "transcript" else value for label, value in facts.items() if value}
