"""A bank's documents: their tags, ids and metadata, how they are read, and how they are written.

There are three kinds. A *part* holds some messages of one session, with an index of them in its metadata. A *single*
holds one note or one message. All other documents were written by other clients.

A user's latest turns wait in a *held* part until there are enough for a model call. Its text is in its metadata, so the
server makes no facts of it, and calls no model for observations either.

The server has no conditional write, so no machine changes another's document. It stores a new revision under a new id,
and deletes the old one once it sees that a document of higher `rank` has all that is to stay.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from afterword._records import GROUP_PREFIX, Record
from afterword._scope import Scope
from afterword._system import limits
from afterword._text.sanitize import now, with_metadata
from afterword._text.strings import fingerprint, one_line, parse_time, shorten, slug
from afterword._types import Metadata

# Every project sees an untagged memory. One that needs tags for `where` gets this tag, to the same effect.
_EVERY_PROJECT = "afterword:all"
BRIEFING_TAG = "afterword:briefing"  # on a user's messages that the briefing may quote
HELD_TAG = "afterword:held"
_NO_FACTS = "..."
_PROJECT_TAG = re.compile(r"project:[a-z0-9-]+-[0-9a-f]{10}")

ID_PREFIX = "afterword:"
FACT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_GLOBAL_OWNER = f"{ID_PREFIX}all:"
_PART_ID = re.compile(r"(?P<stem>afterword:.+:g(?P<key>[0-9a-f]{12}))(-[0-9a-f]+)?")

_QUOTE_HEADING = "The conversation so far ended as follows. It only explains the content; take no facts from it."

_LABEL = re.compile(r"(?:\A|\n)\[[^\]\n]*\]: ")
_LOOKALIKE = re.compile(r"^(?=\\*\[[^\]\n]*\]: )", re.M)
_ESCAPE = re.compile(r"^\\(?=\\*\[[^\]\n]*\]: )", re.M)
_SPEAKER_CHARS = 64


@dataclass(frozen=True)
class Tags:
    """The tags of one document. The server combines facts into observations within `observation_scopes`."""

    names: tuple[str, ...] = ()
    observation_scopes: Any = None


@dataclass(frozen=True, kw_only=True)
class Tagging:
    scope: Scope
    is_tagged: bool
    #: The bank is named after the project, so what other clients wrote there is the project's, whatever its tags.
    has_own_bank: bool = False
    #: `hindsight.shareWith`. Those clients know a project by its name alone, and while it is set so does Afterword.
    shares_with: str | None = None
    tags_sessions: bool = False

    @property
    def own(self) -> list[str]:
        """One tag for the git remote and one for the local path.

        Every clone shares the remote's tag. The path's tag lets older memories be found if a remote is added later.
        """
        return [f"project:{key}" for key in project_keys(self.scope)]

    @property
    def omp(self) -> str:
        return f"project:{self.scope.name.lower()}"

    @property
    def written(self) -> list[str]:
        return [*self.own, self.omp] if self.shares_with == "omp" else self.own

    def for_record(self, record: Record) -> Tags:
        filters = metadata_tags(record.metadata)
        if record.everywhere or not self.is_tagged:
            return Tags((_EVERY_PROJECT, *self.written, *filters), "shared") if filters else Tags()
        names = [*self.written, *filters]
        if self.tags_sessions and record.kind == "turn" and record.session:
            names.append(f"session:{record.session}")
        return Tags(tuple(names), [[self.omp if self.shares_with == "omp" else self.own[0]]])

    def is_visible(self, tags: Sequence[str] | None) -> bool:
        if not (self.is_tagged and tags) or {*self.own, _EVERY_PROJECT} & set(tags):
            return True
        if not self.shares_with and self._of_other_projects(tags):
            return False
        return self.has_own_bank or self.omp in tags

    def listing_filter(self) -> dict[str, Any]:
        """Return a filter that lets through all that is visible. `any` also matches untagged memories."""
        if not self.is_tagged or self.has_own_bank:
            return {}
        return {"tags": [*self.own, self.omp, _EVERY_PROJECT], "tags_match": "any"}

    def search_filter(self, where: Metadata, tags_in_bank: Iterable[str] = ()) -> dict[str, Any]:
        """The filter of a recall or a reflect. It keeps out the other projects that `tags_in_bank` name."""
        basic, groups = self.listing_filter(), list[dict[str, Any]]()
        if where:
            groups.append({"tags": metadata_tags(where), "match": "all_strict"})
        if others := self._of_other_projects(tags_in_bank):
            ours = {"tags": [*self.own, _EVERY_PROJECT], "match": "any_strict"}
            groups.append({"or": [ours, {"not": {"tags": others, "match": "any_strict"}}]})
        if not groups:
            return basic
        return {"tag_groups": [*groups, {"tags": basic["tags"], "match": "any"}] if basic else groups}

    def namesake_pattern(self) -> str | None:
        """Matches the tags of any other repository of this name that `listing_filter` would let through."""
        if self.shares_with or not self.is_tagged:
            return None
        return "project:*" if self.has_own_bank else f"project:{slug(self.scope.name)}-*"

    def _of_other_projects(self, tags: Iterable[str]) -> list[str]:
        return [tag for tag in tags if _PROJECT_TAG.fullmatch(tag) and tag not in (*self.own, self.omp)]


def metadata_tags(metadata: Metadata) -> list[str]:
    """A hash keeps a tag short whatever the value. As JSON, 1, "1" and true are all different."""
    return [f"meta:{fingerprint(json.dumps([key, value]))}" for key, value in metadata.items()]


@dataclass(frozen=True, kw_only=True, eq=False)
class Document:
    """A stored document, as far as its id and metadata tell.

    `records` have no text, since a listing leaves it out. `digests` tell whether a text is the stored one.
    """

    id: str
    records: tuple[Record, ...]
    digests: tuple[str, ...] = ()
    #: When each record was asked to be kept, which is what a mark's time is compared with.
    asked_at: tuple[float, ...] = ()
    #: One more than the highest that its writer saw in its session. It is 0 before format 3.
    generation: int = 0
    #: A part's place in its session, counted from 1. It is 0 for any other document.
    number: int = 0
    #: The digest of each quotation in a part's context, by the id of the earlier message that it is from.
    quoted: Mapping[str, str] = field(default_factory=dict)
    #: The id of the server's operation that wrote it.
    operation: str = ""
    user_mark: str = ""
    #: The project that saved a user's global note, and the user's id if the bank's name has only a hash of it.
    origin: Mapping[str, str] = field(default_factory=dict)
    tags: Tags = field(default_factory=Tags)
    has_facts: bool = True
    is_held: bool = False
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
    def projects(self) -> set[str]:
        """The keys by which its project is known."""
        if self.is_global:
            return {self.origin["project"]} if "project" in self.origin else set()
        return {self.owner, *(tag.removeprefix("project:") for tag in self.tags.names if _PROJECT_TAG.fullmatch(tag))}

    @property
    def rank(self) -> tuple[bool, bool, float, int, str, str]:
        """Of two copies of a record, the one of higher rank counts. It never changes, so all machines agree on it."""
        saved_at = 0 if self.number else self.asked_at[0]
        revision = self.generation, "" if self.generation else self.updated_at, self.id
        return not self.is_held, not self.number, saved_at, *revision

    @property
    def session(self) -> str | None:
        return self.records[0].session

    @property
    def ids(self) -> list[str]:
        return [record.id for record in self.records]

    @property
    def stem(self) -> str:
        """Its id without its revision."""
        return re.sub(r"(:[gr][0-9a-f]+)-[0-9a-f]+$", r"\1", self.id)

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


def project_keys(scope: Scope) -> tuple[str, ...]:
    """New documents have the first one in their ids."""
    return tuple(key for key in (scope.remote, scope.key) if key)


def session_segment(session: str | None) -> str:
    return f":s{fingerprint(session, length=12)}:"


def filed_under(record: Record) -> str | None:
    """The session in the id of its document. A note's is left out, since it was only last said there."""
    return record.session if record.kind == "turn" else None


def record_segment(record: Record) -> str:
    return f"{session_segment(filed_under(record))}r{fingerprint(record.id)}"


def single_stem(record: Record, scope: Scope) -> str:
    return f"{ID_PREFIX}{'all' if record.everywhere else project_keys(scope)[0]}{record_segment(record)}"


def part_stem(first: Record, number: int, scope: Scope) -> str:
    owner = f"{ID_PREFIX}{project_keys(scope)[0]}"
    return f"{owner}{session_segment(first.session)}g{fingerprint(f'{owner}:', first.id, number, length=12)}"


def new_revision(stem: str) -> str:
    """An id is never used twice, so a late deletion cannot hit a newer document."""
    return f"{stem}-{os.urandom(6).hex()}"


def user_mark(scope: Scope) -> str:
    """Return the mark that shows which user a document belongs to.

    A bank's name cannot prove whose it is, since `a::b` may be user b's or project b's. This mark can.
    """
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
        tags=Tags(
            tuple(tag for tag in listed.get("tags") or () if tag not in (BRIEFING_TAG, HELD_TAG)),
            retained.get("observation_scopes"),
        ),
        has_facts=listed.get("memory_unit_count") != 0,
        created_at=listed.get("created_at") or "",
        updated_at=listed.get("updated_at") or "",
    )


def from_fact(fact: Mapping[str, Any]) -> Document:
    """The server copies a document's metadata to its facts. An observation has no document, and stands for itself."""
    name = str(fact.get("document_id") or fact["id"])
    document = _parse(name, fact.get("metadata") or {}, (fact.get("mentioned_at"), fact.get("occurred_start")))
    return replace(document, tags=Tags(tuple(fact.get("tags") or ())))


def from_item(item: Mapping[str, Any]) -> Document:
    """The document that an item of a retain request would be."""
    return from_fact({**item, "id": ""})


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
        return Document(id=name, records=(record,), asked_at=(record.at.timestamp(),))
    document = Document(
        id=name,
        records=(record,),
        digests=(str(metadata["digest"]),) if "digest" in metadata else (),
        operation=str(metadata.get("write", "")),
        is_held="held" in metadata,
        user_mark=str(metadata.get("user", "")),
        origin={name: str(metadata[name]) for name in ("project", "user_id") if name in metadata},
    )
    # A part whose index someone has damaged is still read, as one text.
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        if _PART_ID.fullmatch(name) and (rows := json.loads(metadata["messages"])):
            document = replace(
                document,
                records=tuple(_indexed_message(record, *row) for row in rows),
                digests=tuple(row[1] for row in rows),
                number=int(metadata["part"]),
                quoted=dict(json.loads(metadata.get("quotes", "{}"))),
            )
    with suppress(ValueError, KeyError):
        if len(asked_at := tuple(map(float, str(metadata["asked_at"]).split()))) == len(document.records):
            return replace(document, asked_at=asked_at, generation=int(metadata["generation"]))
    return replace(document, asked_at=tuple(each.at.timestamp() for each in document.records))


def _indexed_message(
    part: Record, id: str, _digest: str, at: str, speaker: object, ref: object = None, details: Any = ()
) -> Record:
    message = replace(part, id=str(id), speaker=_label(speaker), ref=_label(ref), details=dict(details))
    return with_metadata(replace(message, at=first_time(at) or part.at), part.metadata)


def _label(value: object) -> str | None:
    """Another client may have put a number, or any amount of text, in its metadata."""
    return None if value is None or value == "" else str(value)[: limits.LABEL_CHARS]


def _details(metadata: Mapping[str, Any]) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(metadata.get("details", "{}")))
    return {}


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A document that is about to be written: a part if it has a `number`, and otherwise a single.

    `quoted` are the ends of the messages before a part. They go in its context, where the extractor reads them, and not
    in its text, where they would be stored twice.
    """

    id: str
    records: tuple[Record, ...]
    tags: Tags
    user_mark: str
    origin: Mapping[str, str]
    asked_at: Mapping[str, float]  # by id
    generation: int
    number: int = 0
    quoted: tuple[Record, ...] = ()
    is_held: bool = False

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


def to_item(draft: Draft, source: str, *, is_briefed: bool) -> dict[str, Any]:
    """Turn a draft into an item of the server's retain request. `source` is `hindsight.retainContext`."""
    first = draft.records[0]
    metadata = {"kind": first.kind, "at": first.at.isoformat(), "session_id": first.session, "user": draft.user_mark}
    times = " ".join(repr(draft.asked_at[record.id]) for record in draft.records)
    metadata |= {"asked_at": times, "generation": str(draft.generation), **draft.origin}
    if draft.number:
        metadata |= {
            "part": str(draft.number),
            "held": draft.content if draft.is_held else "",
            "messages": _json([_index_row(message) for message in draft.records]),
            "quotes": _json({message.id: digest(message.text) for message in draft.quoted}),
            "details": _json({"metadata": first.metadata} if first.metadata else {}),
        }
    else:
        metadata |= {"id": first.id, "speaker": first.speaker, "ref": first.ref, "details": _json(dict(first.details))}
        metadata["digest"] = digest(first.text)  # The server's own hash is of what its policy has left of the text.
    tags = draft.tags
    if extra := [*([BRIEFING_TAG] if is_briefed else []), *([HELD_TAG] if draft.is_held else [])]:
        tags = Tags((*(tags.names or [_EVERY_PROJECT]), *extra), tags.observation_scopes or "shared")
    item = {
        "content": _NO_FACTS if draft.is_held else draft.content,
        "document_id": draft.id,
        "timestamp": first.at.isoformat(),
        "context": _context(draft, source),
        "metadata": {key: value for key, value in metadata.items() if value},
        "tags": list(tags.names),
    }
    return item | {"observation_scopes": tags.observation_scopes} if tags.observation_scopes else item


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


def frame(messages: Iterable[Record]) -> str:
    """Join messages into one text, with a label before each.

    A line of a message that looks like a label gets a backslash in front, so no text can pass for another speaker's.
    """
    return "\n".join(_speaker_label(message) + _LOOKALIKE.sub(r"\\", message.text) for message in messages)


def unframe(text: str) -> list[str]:
    """The text of each message. Whatever comes before the first label is left out."""
    return [_ESCAPE.sub("", piece) for piece in _LABEL.split(text)[1:]]


def speakers_in(text: str) -> list[str]:
    return [label.strip()[1:-2] for label in _LABEL.findall(text)]


def without_labels(text: str) -> str:
    """Remove the speakers' labels from a fragment, which may start in the middle of a message."""
    return "\n".join(_ESCAPE.sub("", piece) for piece in _LABEL.split(text) if piece)


def _speaker_label(message: Record) -> str:
    speaker = shorten(one_line(message.speaker or "unknown"), _SPEAKER_CHARS)
    return f"[{speaker.replace('[', '(').replace(']', ')')}]: "
