"""Find the messages around an entry, for `Backend.get_entry`."""

from collections.abc import Iterable
from dataclasses import replace

from afterword._records import Record, record_to_entry
from afterword._types import Entry


def with_messages_around(record: Record, others: Iterable[Record], count: int) -> Entry:
    """The record as an entry. `others` must hold the messages of its session, in order."""
    before, after = messages_around(record, others, count)
    return replace(
        record_to_entry(record), before=tuple(map(record_to_entry, before)), after=tuple(map(record_to_entry, after))
    )


def messages_around(record: Record, others: Iterable[Record], count: int) -> tuple[list[Record], list[Record]]:
    """Up to `count` messages before the record, and as many after it.

    A note stands just after the first message that it was made from, or else at the time when it was saved.
    """
    if not (record.session and count):
        return [], []
    messages = [other for other in others if other.kind == "turn" and other.session == record.session]
    ids = [message.id for message in messages]
    if record.id in ids:
        position = ids.index(record.id)
        before, after = messages[:position], messages[position + 1 :]
    elif sources := [ids.index(id) for id in record.details.get("sources", ()) if id in ids]:
        position = min(sources) + 1
        before, after = messages[:position], messages[position:]
    else:
        before = [message for message in messages if message.at <= record.at]
        after = [message for message in messages if message.at > record.at]
    return before[-count:], after[:count]
