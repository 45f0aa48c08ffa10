"""Work belongs to its branch until that is merged. Git is asked only about sessions that name a branch."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from afterword._backend.commits import subject_of
from afterword._repo import Fate, Repository
from afterword._system.cached import cached_property
from afterword._text.strings import one_line, shorten
from afterword.backends.local.search.hits import Found
from afterword.backends.local.store import Store

_SECONDS = 0.5  # A turn is waiting.
_BRANCH_CHARS = 80
_MOST_SESSIONS_LOOKED_AT = 200
_REMARKS = {"unmerged": "which is not merged", "unknown": "which may not have been merged"}


class Branches:
    """One for each search."""

    def __init__(self, store: Store, folder: Path | None) -> None:
        self._store, self._folder = store, folder

    def files(self) -> Collection[str]:
        return self._repository.files if self._repository else ()

    def labelled(self, found: Sequence[Found]) -> list[Found]:
        return [self._labelled(each) for each in found]

    def this_one_first(self, sessions: Sequence[str]) -> Iterator[str]:
        """Keep their order otherwise. On the trunk, work that was merged into it counts as its own."""
        others = []
        for session in sessions[:_MOST_SESSIONS_LOOKED_AT]:
            branch, repository = self._branch_of(session), self._repository
            current = repository.branch if branch and repository else None
            is_trunk = repository and current == repository.trunk
            if not (branch and current) or branch == current or (is_trunk and self._fate(session, branch) == "merged"):
                yield session
            else:
                others.append(session)
        yield from (*others, *sessions[_MOST_SESSIONS_LOOKED_AT:])

    def _labelled(self, found: Found) -> Found:
        record = found.passage.record
        if not (record.session and (branch := self._branch_of(record.session))):
            return found
        if (
            record.kind == "note"
            and (note := self._store.notes.get(record.id))
            and (note.is_saved or note.kind == "rule")
        ):
            return found  # How the user wants work done holds on every branch.
        if not (remark := _REMARKS.get(self._fate(record.session, branch))):
            return found
        text = f"{found.passage.text}\n[On the branch {shorten(one_line(branch), _BRANCH_CHARS)}, {remark}.]"
        return replace(found, passage=replace(found.passage, text=text))

    def _branch_of(self, session: str) -> str | None:
        row = self._store.sessions.get(session)
        return row.branch if row else None

    def _fate(self, session: str, branch: str) -> Fate:
        if not self._repository:
            return "merged"
        return self._repository.fate(branch, list(map(subject_of, self._store.passages.commit_messages(session))))

    @cached_property
    def _repository(self) -> Repository | None:
        return Repository.at(self._folder, _SECONDS)
