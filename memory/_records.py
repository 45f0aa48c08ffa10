"""What the core hands to a backend: records to store, queries, listings, and selectors of what to forget."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, get_args

from afterword._types import Budget, Entry, Hit, Metadata, Origin

# A `turn` is one message of a conversation, and a `tool` record is one tool call. A `commit` is one from git,
# whose speaker is its author, whose ref is its hash, and whose details are those of a tool call that made it.
# `reset` and `session` records have no text. They say that a session was cleared, has ended, or has a title.
Kind = Literal["note", "turn", "tool", "commit", "reset", "session"]

# The speaker of a note that a model wrote. It keeps the note from being taken for the user's own,
# even by a backend that drops `details`.
SUMMARISER = "summariser"
TEAM = "team"  # the speaker of a team note, and its kind

NOT_PROMPTS = ("assistant", "tool", "system")  # speakers
ROLES = frozenset({*get_args(Origin), *NOT_PROMPTS, SUMMARISER})  # the speakers that are not a person's name
_NOT_NOTES = ("turn", "tool", "commit")

# How a hit's id starts if the hit was made from several messages. Forgetting that id forgets them all.
# `Backend.forget` returns it whenever one of them goes, so that prompts which hold the hit are renewed.
GROUP_PREFIX = "turns-"

RETRY_SECONDS = 600  # If a prompt that got no whole reply comes again within this time, it is a retry.


@dataclass(frozen=True, kw_only=True)
class Record:
    """One redacted thing to store. `everywhere` marks a note that holds in all the user's projects.

    `details` is JSON, such as a note's author and sources. A backend need not read it, but should export it unchanged.
    """

    id: str
    text: str
    at: datetime
    kind: Kind = "note"
    speaker: str | None = None
    session: str | None = None
    ref: str | None = None
    everywhere: bool = False
    details: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def metadata(self) -> Metadata:
        """What the caller attached. It is part of `details`."""
        return dict(self.details.get("metadata") or {})

    def as_hit(self, score: float = 0.0) -> Hit:
        return Hit(
            id=self.id,
            text=self.text,
            ref=self.ref,
            speaker=self.speaker,
            at=self.at,
            session=self.session,
            score=score,
            metadata=self.metadata,
        )


@dataclass(frozen=True, kw_only=True)
class Query:
    """A redacted question. `automatic` means that nobody asked for it and a turn is waiting, so skip slow set-up."""

    text: str
    limit: int = 10
    budget: Budget = "mid"
    max_tokens: int = 4096
    since: datetime | None = None
    until: datetime | None = None
    automatic: bool = False
    #: Only a backend that sets `filters_by_metadata` is given any.
    where: Metadata = field(default_factory=dict, hash=False)
    #: The session that is asking, if it is known. It is not what "the last session" means.
    session: str | None = None
    #: The model can still see that session's messages after this time, so they should not take the place of other hits.
    in_context_since: datetime | None = None
    #: A backend is given only those that are among its `query_filters`. `file` is a path as the user wrote it.
    file: str | None = None
    branch: str | None = None
    speaker: str | None = None


@dataclass(frozen=True, kw_only=True)
class Listing:
    """Which entries to list, and which page of them. The kind "note" stands for notes of every kind."""

    kind: str | None = None
    session: str | None = None
    since: datetime | None = None
    where: Metadata = field(default_factory=dict, hash=False)
    newest_first: bool = False
    offset: int = 0
    limit: int | None = None

    def matches(self, entry: Entry) -> bool:
        return (
            (is_note(entry) if self.kind == "note" else self.kind in (None, entry.kind))
            and self.session in (None, entry.session)
            and not (self.since and entry.at < self.since)
            and has_metadata(entry.metadata, self.where)
        )

    def page(self, entries: Iterable[Entry]) -> list[Entry]:
        """Filter the entries, put them in order of time, and cut out the page."""
        found = sorted(filter(self.matches, entries), key=lambda entry: entry.at)
        if self.newest_first:
            found.reverse()
        return found[self.offset :][: self.limit]


@dataclass(frozen=True, kw_only=True)
class Selector:
    """What to forget. Exactly one field is set."""

    id: str | None = None
    session: str | None = None
    project: bool = False

    def matches(self, record: Record) -> bool:
        if self.project:
            return not record.everywhere
        return record.id == self.id if self.id else record.session == self.session


@dataclass(frozen=True, kw_only=True)
class Filter(Selector):
    """Selects by age and by metadata, within the id or the session if it has one. No plug-in is given one."""

    before: float | None = None
    where: Metadata = field(default_factory=dict, hash=False)

    def matches(self, record: Record | Entry) -> bool:
        return (
            self.id in (None, record.id)
            and self.session in (None, record.session)
            and (self.before is None or record.at.timestamp() < self.before)
            and has_metadata(record.metadata, self.where)
        )


def selector_from_json(fields: Mapping[str, Any]) -> Selector:
    common = {name: fields[name] for name in ("id", "session", "project")}
    return Filter(**common, before=fields["before"], where=fields["where"]) if "where" in fields else Selector(**common)


def record_to_json(record: Record) -> dict[str, Any]:
    fields = vars(record) | {"at": record.at.isoformat()}
    if not record.details:
        del fields["details"]
    return fields


def record_from_json(fields: Mapping[str, Any]) -> Record:
    return Record(**{**fields, "at": datetime.fromisoformat(fields["at"])})


def record_to_entry(record: Record) -> Entry:
    kind: str = record.kind
    if record.everywhere:
        kind = "global"
    elif record.details.get("author") in ("model", "extracted"):
        kind = record.details.get("kind") or "note"
    return Entry(
        id=record.id,
        kind=kind,
        text=record.text,
        ref=record.ref,
        speaker=record.speaker,
        at=record.at,
        session=record.session,
        superseded=bool(record.details.get("superseded_by")),
        metadata=record.metadata,
    )


def replaced_by(note: Record) -> list[str]:
    """The ids of what the note replaces. An exported note may replace several."""
    ids = note.details.get("replaces") or []
    return [id for id in ([ids] if isinstance(ids, str) else ids) if id != note.id]


def is_prompt(speaker: str | None) -> bool:
    return speaker not in NOT_PROMPTS


def has_filter(query: Query) -> bool:
    return bool(query.file or query.branch or query.speaker)


def is_by(speaker: str | None, name: str) -> bool:
    """A part of a person's name will do, in any case. A role such as "user" is matched only whole."""
    speaker, name = (speaker or "").casefold(), name.casefold()
    return speaker == name or (name not in ROLES and set(name.split()) <= set(speaker.split()))


def has_metadata(metadata: Metadata, where: Metadata) -> bool:
    """Whether it has every key of `where`, with the same value. Types count, so True is not 1."""
    return all(type(metadata.get(key)) is type(value) and metadata[key] == value for key, value in where.items())


def is_note(found: Hit | Entry) -> bool:
    """A hit has no kind, so it is told by its speaker: a note has none, or has the summariser."""
    return found.kind not in _NOT_NOTES if isinstance(found, Entry) else found.speaker in (None, SUMMARISER)
