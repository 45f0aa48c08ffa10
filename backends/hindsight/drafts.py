"""Documents that are about to be written, and the items that the server takes them as."""

import json
from dataclasses import dataclass, replace
from typing import Any

from afterword._records import Record
from afterword.backends.hindsight.documents import digest
from afterword.backends.hindsight.framing import frame
from afterword.backends.hindsight.tags import Tags

_QUOTE_HEADING = "The conversation so far ended as follows. It only explains the content; take no facts from it."


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A part if it has a `number`, and otherwise a single.

    `quoted` are the ends of the messages before a part. They go in its context, where the extractor reads them, and not
    in its text, where they would be stored twice.
    """

    id: str
    records: tuple[Record, ...]
    tags: Tags
    user_mark: str
    number: int = 0
    quoted: tuple[Record, ...] = ()

    @property
    def content(self) -> str:
        return frame(self.records) if self.number else self.records[0].text


def storable(record: Record) -> Record:
    """The record without its attached tool calls.

    Details are kept in metadata, which the server copies to every fact and shows to the model that extracts them.
    """
    details = dict(record.details)
    if attached := [each for each in details.pop("attached", ()) if each["kind"] != "tool"]:
        details["attached"] = attached
    return replace(record, details=details)


def to_item(draft: Draft, source: str) -> dict[str, Any]:
    """`source` is `hindsight.retainContext`."""
    first = draft.records[0]
    metadata = {"kind": first.kind, "at": first.at.isoformat(), "session_id": first.session, "user": draft.user_mark}
    if draft.number:
        metadata |= {
            "part": str(draft.number),
            "messages": _json([_index_row(message) for message in draft.records]),
            "quotes": _json({message.id: digest(message.text) for message in draft.quoted}),
            "details": _json({"metadata": first.metadata} if first.metadata else {}),
        }
    else:
        metadata |= {"id": first.id, "speaker": first.speaker, "ref": first.ref, "details": _json(dict(first.details))}
    item = {
        "content": draft.content,
        "document_id": draft.id,
        "timestamp": first.at.isoformat(),
        "context": _context(draft, source),
        "metadata": {key: value for key, value in metadata.items() if value},
        "tags": list(draft.tags.names),
    }
    return item | {"observation_scopes": draft.tags.observation_scopes} if draft.tags.observation_scopes else item


def _index_row(message: Record) -> list[Any]:
    """The messages of a part all have the same metadata, which is stored once."""
    row = [message.id, digest(message.text), message.at.isoformat(), message.speaker]
    if details := {name: value for name, value in message.details.items() if name != "metadata"}:
        return [*row, message.ref, details]
    return [*row, message.ref] if message.ref else row


def _context(draft: Draft, source: str) -> str:
    first = draft.records[0]
    if draft.number:
        what = "a conversation, with each speaker in brackets"
    elif first.kind == "note":
        what = "a note that was saved in order to be remembered"
    else:
        what = f"said by {first.speaker}" if first.speaker else ""
    line = ", ".join(filter(None, [source, what]))
    return f"{line}. {_QUOTE_HEADING}\n{frame(draft.quoted)}" if draft.quoted else line


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if value else ""
