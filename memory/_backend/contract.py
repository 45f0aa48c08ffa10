"""What a backend is given, and what it must do.

Cadence, queueing, retries, redaction, prompt text and tools all live above this seam.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from afterword._scope import Scope
from afterword._types import Answer, Budget, Hit

if TYPE_CHECKING:
    from afterword._settings.schema import Settings

# A `reset` or a `session` record has no text. It tells a backend that summarises what has happened to a session.
Kind = Literal["note", "turn", "tool", "reset", "session"]
# The speaker of a note that a model wrote, so that it is not taken for the user's even where `details` are lost.
SUMMARISER = "summariser"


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

    def as_hit(self, score: float = 0.0) -> Hit:
        return Hit(
            id=self.id,
            text=self.text,
            ref=self.ref,
            speaker=self.speaker,
            at=self.at,
            session=self.session,
            score=score,
        )


def record_to_json(record: Record) -> dict[str, Any]:
    fields = vars(record) | {"at": record.at.isoformat()}
    if not record.details:
        del fields["details"]
    return fields


def record_from_json(fields: dict[str, Any]) -> Record:
    fields["at"] = datetime.fromisoformat(fields["at"])
    return Record(**fields)


@dataclass(frozen=True, kw_only=True)
class Query:
    """A redacted question. `automatic` means that nobody asked and a turn is waiting: skip slow set-up."""

    text: str
    limit: int = 10
    budget: Budget = "mid"
    max_tokens: int = 4096
    since: datetime | None = None
    until: datetime | None = None
    automatic: bool = False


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
class BackendContext:
    """All that a backend is opened with.

    `options` is the section of config.yml that bears the backend's name, with every value as text.
    `address` is set when the backend is reopened to take writes that were queued for an earlier address.
    """

    home: Path
    scope: Scope
    options: Mapping[str, Any] = field(default_factory=dict)
    address: Mapping[str, Any] | None = None
    _settings: Settings = field(repr=False)
    _model: Callable[[str], str] | None = field(default=None, repr=False)


class Backend(ABC):
    """A place to keep memories. Methods are called from several threads.

    Raise `UnavailableError` for a fault that may pass, and `RejectedError` for content that never will.
    The constructor must stay off the network; it raises `ConfigError` for bad options.
    """

    _stores: ClassVar[bool] = True
    # Writes are cheap enough to deliver on the caller's thread, so a read always sees them.
    _runs_in_process: ClassVar[bool] = False
    _kinds: ClassVar[frozenset[Kind]] = frozenset({"note", "turn"})

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        #: Where writes go, as JSON without secrets. A change of address is a swap.
        self.address: Mapping[str, Any] = context.address or {}

    @abstractmethod
    def retain(self, records: Sequence[Record]) -> None:
        """Return once the records are durable and findable. A record may come again: its id must not double."""

    @abstractmethod
    def recall(self, query: Query) -> list[Hit]:
        """The best hits first; none for an unrelated query."""

    @abstractmethod
    def forget(self, selector: Selector) -> list[str]:
        """Remove what is selected, and return the ids that were there."""

    @abstractmethod
    def export(self) -> Iterator[Record]:
        """This project's records and the user's global notes, each session's in order."""

    def reflect(self, query: Query) -> Answer:
        """Answer from memory. By default the evidence is listed in order of time."""
        from afterword._text.render import evidence_only

        return evidence_only(self.recall(query))

    def briefing(self) -> str:
        """What every new session should be told, as bare text."""
        return ""

    def status(self) -> dict[str, str]:
        """Facts for `status`. Raise if the backend does not work."""
        return {}

    def _warm_up(self) -> None:  # noqa: B027
        """Do now the imports that a first write needs: on the worker's thread they would hold up the agent's turns."""

    def _interrupt(self) -> None:  # noqa: B027
        """This backend is no longer live: stop waiting on anything slow."""

    def close(self) -> None:  # noqa: B027
        """Let go of files and connections."""
