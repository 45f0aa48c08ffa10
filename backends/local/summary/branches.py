"""Work belongs to its branch until that is merged. This tells which branch a note or a session is still waiting on."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from afterword._repo import Repository
from afterword._text.strings import one_line, shorten
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.summary.evidence import Evidence, subject


class PendingBranch(NamedTuple):
    """It `may_be_merged` if it has vanished without a trace, or git was too slow to tell."""

    name: str
    may_be_merged: bool

    @property
    def label(self) -> str:
        return f", branch {shorten(one_line(self.name), 60)}"


class Branches:
    """What counts is whether work has reached the commit that is checked out, or with `into_trunk` the trunk."""

    def __init__(self, store: Store, repository: Repository | None, *, into_trunk: bool = False) -> None:
        self._store, self._repository, self._into_trunk = store, repository, into_trunk
        self.of_session = cache(self._of_session)

    def pending(self, notes: Sequence[Note]) -> PendingBranch | None:
        """The branch of the last of these notes, unless one of them was made elsewhere. A user saves for all."""
        branches = [self.of_session(each.session if each.author != "user" else None) for each in notes]
        return branches[-1] if branches and all(branches) else None

    def where_work_stopped(self, sessions: Sequence[SessionRow]) -> SessionRow:
        """The latest session of the branch that is checked out. The trunk also has those that were merged into it."""
        repository = self._repository
        if not (repository and any(row.branch for row in sessions)):
            return sessions[0]
        own = (row for row in sessions if row.branch == repository.branch and row.branch != repository.trunk)
        merged = (row for row in sessions if not self.of_session(row.id))
        return next(own, None) or next(merged, None) or sessions[0]

    def was_merged(self, row: SessionRow) -> bool:
        """Whether the session was on another branch, whose work is here now."""
        if not ((repository := self._repository) and repository.trunk):
            return False
        return row.branch not in (None, "HEAD", repository.branch, repository.trunk) and not self.of_session(row.id)

    def _of_session(self, session: str | None) -> PendingBranch | None:
        repository = self._repository
        if not (repository and session and (row := self._store.sessions.get(session)) and row.branch):
            return None
        subjects = [subject(commit) for commit in Evidence.from_json(row.evidence).commits]
        fate = repository.fate(row.branch, subjects, into=(self._into_trunk and repository.trunk) or "HEAD")
        return None if fate == "merged" else PendingBranch(row.branch, fate == "unknown")
