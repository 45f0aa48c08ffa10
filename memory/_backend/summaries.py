"""The extra duties of a backend that digests sessions itself. Internal: not part of the backend contract."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from afterword._backend.contract import Backend, Record
from afterword._scope import Scope
from afterword._types import Hit

Progress = Callable[[str, int, int], None]  # what is being done, how much of it, out of how much


@dataclass
class MaintenanceRun:
    """What one run may spend. It is shared by all the projects in the run."""

    calls: int
    deadline: float  # on the monotonic clock
    cancelled: Callable[[], bool] = lambda: False
    progress: Progress | None = None
    is_explicit: bool = False  # The user asked for this run, so no session waits to end or for a retry.
    spent: int = 0

    def report(self, what: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(what, done, total)


@dataclass(frozen=True, kw_only=True)
class ParsedTranscript:
    """One transcript file, as records. `inherited` is what a fork copied from the session `parent`.

    `facts` are as in the details of a `session` record: the title, host, branch and so on.
    """

    path: Path
    signature: str
    session: str
    records: Sequence[Record]
    facts: Mapping[str, Any]
    reset_at: datetime | None = None
    parent: str | None = None
    inherited: Sequence[Record] = ()


@dataclass(frozen=True)
class Digest:
    """Where a session stands. `waiting` says why it is not digested yet."""

    path: Path | None
    engine: str | None = None
    waiting: str | None = None


@dataclass(frozen=True, kw_only=True)
class CostEstimate:
    """What a consolidation would send to the language model. Only a model that may cost money has a `daily_limit`."""

    model: str
    who_pays: Callable[[], str]  # a function, because finding out may mean running the model's program
    sessions: int
    calls: int
    characters: int
    daily_limit: int | None


@dataclass
class Consolidation:
    """`problem` is why the model could not rewrite the briefing. `next_at` is when it will next have work."""

    digested: set[str] = field(default_factory=set)
    summary: Path | None = None
    problem: str | None = None
    next_at: float | None = None


class SummarisingBackend(Backend):
    _kinds = frozenset({"note", "turn", "tool", "reset", "session"})

    @abstractmethod
    def known_file(self, path: Path, signature: str) -> tuple[Scope, list[str]] | None:
        """If the file was read as it now is: the scope it was filed under, and its session, then any parent."""

    @abstractmethod
    def save_transcript(self, reading: ParsedTranscript) -> None:
        """Make the stored session agree with its transcript."""

    @abstractmethod
    def estimate(self) -> CostEstimate | None:
        """None if no language model is set. Raises `ConfigError` if the model is not installed."""

    @abstractmethod
    def record(self, id: str) -> Record | None: ...

    @abstractmethod
    def closest_notes(self, text: str, count: int) -> list[Hit]:
        """The current notes that are most like the text."""

    @abstractmethod
    def consolidate(self, run: MaintenanceRun) -> Consolidation:
        """Digest the sessions that changed, and rewrite the summaries."""

    @abstractmethod
    def digest_of(self, session: str) -> Digest: ...

    @abstractmethod
    def index(self, run: MaintenanceRun) -> bool:
        """Catch up on embedding, and say whether nothing is left."""

    @abstractmethod
    def listing(self) -> list[tuple[str, Hit]]:
        """All that is stored, the summariser's notes included, each with its kind."""

    @abstractmethod
    def check_models(self) -> dict[str, tuple[bool, str]]:
        """Try each model that is in use: whether it works, and what to say of it."""

    @abstractmethod
    def rebuild(self) -> None:
        """Make again all that is derived from the records."""
