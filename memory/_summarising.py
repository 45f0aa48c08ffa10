"""The extra duties of a backend that digests sessions itself. Internal: not part of the backend contract."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from afterword._contract import Backend, Record
from afterword._scope import Scope
from afterword._types import Hit

Progress = Callable[[str, int, int], None]  # what is being done, how much of it, out of how much


@dataclass
class Allowance:
    """What one run may spend. It is shared by all the projects in the run."""

    calls: int
    deadline: float  # on the monotonic clock
    cancelled: Callable[[], bool] = lambda: False
    progress: Progress | None = None
    retry_now: bool = False
    spent: int = 0

    def report(self, what: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(what, done, total)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One transcript file, as records. `inherited` is what a fork copied from the session `parent`."""

    path: Path
    signature: str
    session: str
    records: Sequence[Record]
    reset_at: datetime | None = None
    parent: str | None = None
    inherited: Sequence[Record] = ()


@dataclass(frozen=True)
class Digest:
    """Where a session stands. `waiting` says why it is not digested yet."""

    path: Path | None
    engine: str | None = None
    waiting: str | None = None


@dataclass
class Consolidation:
    digested: set[str] = field(default_factory=set)
    summary: Path | None = None


class SummarisingBackend(Backend):
    _kinds = frozenset({"note", "turn", "tool", "reset"})

    @abstractmethod
    def known_file(self, path: Path, signature: str) -> tuple[Scope, list[str]] | None:
        """If the file was read as it now is: the scope it was filed under, and its session, then any parent."""

    @abstractmethod
    def absorb(self, reading: Reading) -> None:
        """Make the stored session agree with its transcript."""

    @abstractmethod
    def consolidate(self, allowance: Allowance) -> Consolidation:
        """Digest the sessions that changed, and rewrite the summaries."""

    @abstractmethod
    def digest_of(self, session: str) -> Digest: ...

    @abstractmethod
    def index(self, allowance: Allowance) -> bool:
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
