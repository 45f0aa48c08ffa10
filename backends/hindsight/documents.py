"""What a bank's documents hold, as far as their ids and metadata tell.

There are three kinds. A *part* holds some messages of one session, with an index of them in its metadata. A *single*
holds one note or one message. All other documents were written by other clients.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from afterword._records import GROUP_PREFIX, Record
from afterword._scope import Scope
from afterword._system import limits
from afterword._text.sanitize import now, with_metadata
from afterword._text.secrets import redact
from afterword._text.strings import fingerprint, parse_time
from afterword.backends.hindsight.tags import Tags

ID_PREFIX = "afterword:"
FACT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_GLOBAL_OWNER = f"{ID_PREFIX}all:"
_PART_ID = re.compile(r"(?P<stem>afterword:.+:g(?P<key>[0-9a-f]{12}))(-[0-9a-f]+)?")


@dataclass(frozen=True, kw_only=True, eq=False)
class Document:
    """`records` have no text, since a listing leaves it out. `digests` tell whether a text is the stored one."""

    id: str
    records: tuple[Record, ...]
    digests: tuple[str, ...] = ()
    #: A part's place in its session, counted from 1. It is 0 for any other document.
    number: int = 0
    #: The digest of each quotation in a part's context, by the id of the earlier message that it is from.
    quoted: Mapping[str, str] = field(default_factory=dict)
    #: The id of the server's operation that wrote it.
    operation: str = ""
    user_mark: str = ""
    tags: Tags = field(default_factory=Tags)
    has_facts: bool = True
    created_at: str = ""
    updated_at: str = ""

    @property
    def is_ours(self) -> bool:
        return self.id.startswith(ID_PREFIX)

    @property
    def is_global(self) -> bool:
        return self.id.startswith(_GLOBAL_OWNER)

    @property
    def owner(self) -> str:
        """The key of the project that wrote one of our documents."""
        return self.id.removeprefix(ID_PREFIX).partition(":")[0]

    @property
    def session(self) -> str | None:
        return self.records[0].session

    @property
    def ids(self) -> list[str]:
        return [record.id for record in self.records]

    @property
    def stem(self) -> str:
        """A part's id without its revision."""
        match = _PART_ID.fullmatch(self.id)
        return match["stem"] if match else self.id

    @property
    def group_id(self) -> str | None:
        """The id of the facts that were extracted from a part. It is the same in each revision of the part."""
        match = _PART_ID.fullmatch(self.id)
        return f"{GROUP_PREFIX}{match['key']}" if match and self.number else None

    def has_text_of(self, record: Record) -> bool:
        return (record.id, digest(record.text)) in zip(self.ids, self.digests, strict=False)

    def holds(self, record: Record) -> bool:
        """Whether it has this record, with nothing changed."""
        if not self.has_text_of(record):
            return False
        stored = self.records[self.ids.index(record.id)]
        return stored == replace(record, text="") and stored.at.utcoffset() == record.at.utcoffset()


def owners(scope: Scope) -> tuple[str, ...]:
    """The prefixes of this project's document ids. New documents use the first one."""
    return tuple(f"{ID_PREFIX}{key}:" for key in (scope.remote, scope.key) if key)


def session_segment(session: str | None) -> str:
    return f":s{fingerprint(session, length=12)}:"


def single_ids(record: Record, scope: Scope) -> list[str]:
    """The ids that the record's own document may have. A note's leave out its session, where it was only last said."""
    session = session_segment(record.session if record.kind == "turn" else None)
    prefixes = [_GLOBAL_OWNER] if record.everywhere else owners(scope)
    return [f"{prefix[:-1]}{session}r{fingerprint(record.id)}" for prefix in prefixes]


def part_id(first: Record, number: int, scope: Scope) -> str:
    key = fingerprint(owners(scope)[0], first.id, number, length=12)
    return f"{owners(scope)[0][:-1]}{session_segment(first.session)}g{key}"


def user_mark(scope: Scope) -> str:
    """A bank's name cannot prove whose it is, since `a::b` may be user b's or project b's. This mark can."""
    return fingerprint("user", scope.user, length=8) if scope.user else ""


def digest(text: str) -> str:
    """The start of the hash that the server keeps of a document's text."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]


def from_listing(listed: Mapping[str, Any]) -> Document:
    retained = listed.get("retain_params") or {}
    times = (retained.get("event_date"), listed.get("created_at"))
    document = _parse(str(listed["id"]), listed.get("document_metadata") or {}, times)
    return replace(
        document,
        digests=document.digests or (str(listed.get("content_hash"))[:10],),
        tags=Tags(tuple(listed.get("tags") or ()), retained.get("observation_scopes")),
        has_facts=listed.get("memory_unit_count") != 0,
        created_at=listed.get("created_at") or "",
        updated_at=listed.get("updated_at") or "",
    )


def from_fact(fact: Mapping[str, Any]) -> Document:
    """The server copies a document's metadata to its facts. An observation has no document, and stands for itself."""
    name = str(fact.get("document_id") or fact["id"])
    return _parse(name, fact.get("metadata") or {}, (fact.get("mentioned_at"), fact.get("occurred_start")))


def first_time(*candidates: object) -> datetime | None:
    return next(filter(None, map(parse_time, candidates)), None)


def _parse(name: str, metadata: Mapping[str, Any], times: tuple[object, ...]) -> Document:
    is_ours = name.startswith(ID_PREFIX)
    record = Record(
        id=str(metadata.get("id") or name) if is_ours else name,
        text="",
        at=first_time(metadata.get("at"), *times) or now(),
        kind="turn" if metadata.get("kind") == "turn" or (not is_ours and metadata.get("session_id")) else "note",
        speaker=_label(metadata.get("speaker")),
        session=_label(metadata.get("session_id")),
        ref=_label(metadata.get("ref")),
        everywhere=name.startswith(_GLOBAL_OWNER),
        details=_details(metadata) if is_ours else {},
    )
    if not is_ours:
        return Document(id=name, records=(record,))
    single = Document(
        id=name, records=(record,), operation=str(metadata.get("write", "")), user_mark=str(metadata.get("user", ""))
    )
    # A part whose index someone has damaged is still read, as one text.
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        if _PART_ID.fullmatch(name) and (rows := json.loads(metadata["messages"])):
            return replace(
                single,
                records=tuple(_indexed_message(record, *row) for row in rows),
                digests=tuple(row[1] for row in rows),
                number=int(metadata["part"]),
                quoted=dict(json.loads(metadata.get("quotes", "{}"))),
            )
    return single


def _indexed_message(
    part: Record, id: str, _digest: str, at: str, speaker: object, ref: object = None, details: Any = ()
) -> Record:
    message = replace(part, id=str(id), speaker=_label(speaker), ref=_label(ref), details=dict(details))
    return with_metadata(replace(message, at=first_time(at) or part.at), part.metadata)


def _label(value: object) -> str | None:
    """Another client may have put a number, or any amount of text, in its metadata."""
    return None if value is None or value == "" else redact(str(value)[: limits.LABEL_CHARS])


def _details(metadata: Mapping[str, Any]) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(metadata.get("details", "{}")))
    return {}
