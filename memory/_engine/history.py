"""Keep a backend's copy of the repository's commits in step with git, through the gate.

The job `history` stays in the table, with the versions of the files that change when git's history does. So a hook can
tell with a few calls of `stat` whether there is anything to read.
"""

import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from afterword._backend.commits import CommitChanges, CommitState, KnownCommit, reverted_subject, subject_key
from afterword._backend.contract import MaintenanceRun
from afterword._backend.tool_call import ToolCall
from afterword._engine.briefings import versions_of
from afterword._engine.git_log import Commit, HistoryUnknownError, read_commits, read_graph, state_files
from afterword._engine.handle import Handle
from afterword._engine.policy import CommitCandidate, Source, Verdict
from afterword._engine.store import Store
from afterword._records import ROLES, Record, Selector
from afterword._repo import Repository
from afterword._settings.exclude import exclusion_of
from afterword._system import limits
from afterword._system.cached import cached_property
from afterword._text.strings import fingerprint, one_line, shorten

_LONGEST_SECONDS = 120  # for git, in one run. The next goes on where it stopped.
_BATCH = 100  # commits, for which the destination is locked
_MESSAGE_CHARS, _MOST_PATHS = 10_000, 1000
_REVERTS = re.compile(r"^This reverts commit ([0-9a-f]{7,64})\b", re.M)

Lock = Callable[[], AbstractContextManager[bool]]


def may_have_history(handle: Handle) -> bool:
    return bool(handle.folder) and not handle.scope.user and "commit" in handle.backend_class.record_kinds


def made_in_sessions_kept_out(store: Store, handle: Handle, forgotten: Collection[str] = ()) -> list[str]:
    """The ids of the stored commits that were made while such a session was at work. Call it under the lock."""
    if "commit" not in handle.backend_class.record_kinds or not (spans := store.policy.sessions_kept_out(handle.scope)):
        return []
    with handle.use() as backend:
        made_by = backend._commit_makers()
        own = [each for each in backend._commits() or () if each.is_kept and each.is_own]
    return sorted(
        {
            each.id
            for each in own
            if made_by.get(each.subject, set()) <= set(forgotten)
            and any(span.has_second(each.authored_at) for span in spans if span.kind != "manual")
        }
    )


class HistoryReader:
    """One run for one destination. `lock` is the destination's, and `source` says whether the user asked for it."""

    def __init__(self, store: Store, handle: Handle, source: Source, lock: Lock, run: MaintenanceRun) -> None:
        self._store, self._handle, self._source, self._lock, self._run = store, handle, source, lock, run
        self._clean = cache(handle.sanitizer.redacted)  # Paths and names come again and again.
        self.has_changed = False

    def read(self) -> bool:
        """Returns False if git was too slow."""
        handle, jobs, settings = self._handle, self._store.jobs, self._handle.settings.memory
        seconds = min(self._run.deadline - time.monotonic(), _LONGEST_SECONDS)
        repository, last = Repository.at(handle.folder, seconds), jobs.last_history(handle.destination)
        if self._source.is_automatic and not settings.auto_retain and settings.read_commits:
            repository = None
        elif not settings.read_commits and (last or not self._source.is_automatic):
            self._remove_all()
        if not (repository and settings.read_commits):
            jobs.take_maintenance(handle.destination, "history")
            return True
        spans, exclusions = self._store.policy.sessions_kept_out(handle.scope), self._source.exclusions
        gate = fingerprint(spans, [each.pattern for each in exclusions], self._store.policy.latest_forget(handle.scope))
        if self._source.is_automatic and last.get("gate") == gate and not jobs.has_new_history(handle.destination):
            return True
        versions = versions_of(state_files(repository))  # First, so that a commit made meanwhile is not missed.
        is_done = False
        try:
            is_done = self._follow(repository)
        except HistoryUnknownError:
            is_done = not repository.was_late  # Asking again would fail again.
        finally:
            jobs.save_history(handle.destination, {"files": versions, "gate": gate if is_done else ""})
        return not repository.was_late

    def _follow(self, repository: Repository) -> bool:
        """What has gone is saved last, so that a commit keeps its record through a rebase."""
        if (known := self._known()) is None:
            return True
        self._repository, self._graph = repository, read_graph(repository)
        nodes = self._graph.nodes
        unread = [hash for hash in nodes if hash not in known or known[hash].state == "gone"]
        unread.sort(key=lambda hash: nodes[hash].committed_at, reverse=True)
        was_kept = {each.id: each.is_kept for each in known.values()}
        for start in range(0, len(unread), _BATCH):
            if len(unread) > _BATCH:
                self._run.progress("Reading commits", start, len(unread))
            commits = read_commits(repository, unread[start : start + _BATCH])
            read = [(commit, self._record(commit)) for commit in commits]
            with self._lock() as is_locked:
                if not is_locked or self._run.must_stop:
                    return False
                self._save(self._admit(read, was_kept))
        with self._lock() as is_locked:
            if not is_locked or self._run.is_cancelled():
                return False
            now = [each for each in (self._known() or {}).values() if each.hash in known]
            self._save(CommitChanges([placed for each in now if (placed := self._placed(each)) != each]))
            if ids := made_in_sessions_kept_out(self._store, self._handle):
                self._store.begin_forget(
                    self._handle.scope, [Selector(id=id) for id in ids], [self._handle.destination]
                )
        return True

    def _known(self) -> dict[str, KnownCommit] | None:
        with self._handle.use() as backend:
            commits = backend._commits()
        return None if commits is None else {each.hash: each for each in commits}

    def _remove_all(self) -> None:
        with self._lock() as is_locked:
            if is_locked:
                with self._handle.use() as backend:
                    self.has_changed = backend._drop_commits()
                self._store.drop_copies(self._handle.scope)

    def _save(self, changes: CommitChanges) -> None:
        if not changes.commits:
            return
        if changes.records:
            self._store.destinations.mark_used(self._handle.destination)
        with self._handle.use() as backend:
            outdated = backend._save_commits(changes)
        self._store.cues.drop_ids(outdated)
        self.has_changed |= bool(outdated or changes.records)

    def _admit(self, read: Sequence[tuple[Commit, Record]], was_kept: dict[str, bool]) -> CommitChanges:
        """What is refused only for now is not noted, and so is read again."""
        read = [(commit, record) for commit, record in read if not any(map(self._is_excluded, self._folders(commit)))]
        candidates = [
            CommitCandidate(
                record.id,
                # Amending may have added words. A rebase of what is known already has not.
                [commit.authored_at, *([] if record.id in was_kept else [commit.committed_at])],
                self._folders(commit),
                may_be_a_sessions=self._is_own(commit) and subject_key(record.text) not in self._makers,
            )
            for commit, record in read
        ]
        verdicts = self._store.policy.admit_commits(self._source._replace(exclusions=()), candidates)
        commits, records, refused = [], [], []
        for (commit, record), verdict in zip(read, verdicts, strict=True):
            if verdict == "manual" and record.id not in was_kept:
                continue
            is_kept = verdict in (None, "manual") and was_kept.get(record.id, True) and not self._is_noise(commit)
            commits.append(self._placed(self._noted(commit, record, is_kept=is_kept)))
            if is_kept:
                records.append(record)
            elif _may_be_quoted(verdict, commits[-1].state):
                refused.append(record)
        return CommitChanges(commits, records, refused)

    def _record(self, commit: Commit) -> Record:
        message = shorten(self._handle.sanitizer.clean(commit.message), _MESSAGE_CHARS)
        # To git, the oldest commit of a shallow clone adds every file.
        paths = () if commit.hash in self._graph.shallow else commit.paths[:_MOST_PATHS]
        name = shorten(one_line(self._clean(re.sub(r"@\S+\.\S+", "", commit.author))), limits.LABEL_CHARS) or "unknown"
        return Record(
            id=fingerprint("commit", commit.authored_at, commit.author_email, commit.message),
            text=message,
            at=datetime.fromtimestamp(min(commit.authored_at, time.time()), UTC),
            kind="commit",
            speaker=f"{name} (git)" if name.lower() in ROLES else name,  # No author may pass for the user or a note.
            ref=commit.hash,
            details=ToolCall(status="ok", paths=tuple(map(self._clean, paths)), commits=(message,)).to_json(),
        )

    def _noted(self, commit: Commit, record: Record, *, is_kept: bool) -> KnownCommit:
        reverts = _REVERTS.findall(commit.message)
        reverts += [each for hash in reverts for each in self._graph.brought_in.get(hash, ())]
        if subject := reverted_subject(record.text):  # The hash is of no use if both have been rebased or squashed.
            reverts += [] if any(hash in self._graph.nodes for hash in reverts) else [subject_key(subject)]
        return KnownCommit(
            hash=commit.hash,
            id=record.id,
            subject=subject_key(record.text),
            authored_at=record.at.timestamp(),
            committed_at=min(commit.committed_at, time.time()),
            is_own=self._is_own(commit),
            is_kept=is_kept,
            state="unmerged",
            reverts=tuple(reverts),
        )

    def _placed(self, commit: KnownCommit) -> KnownCommit:
        """With its state and branches as they are now. One that is older than all that was walked stays as it was."""
        graph = self._graph
        if commit.hash not in graph.nodes:
            is_out_of_sight = commit.state == "merged" and commit.committed_at <= graph.known_after
            return commit if is_out_of_sight else replace(commit, state="gone", branches=())
        names = list(map(self._clean, graph.branches[commit.hash])) if commit.is_kept else []
        if commit.hash in graph.merged:  # A fast-forward leaves no trace of the branch.
            return replace(commit, state="merged", branches=tuple(dict.fromkeys([*names, *commit.branches])))
        return replace(commit, state="unmerged", branches=tuple(sorted(names)))

    def _is_noise(self, commit: Commit) -> bool:
        """A merge mostly has git's own subject, and at most the title of its pull request."""
        lines = list(filter(None, commit.message.split("\n")))
        return not lines or (self._graph.is_merge(commit.hash) and lines[0].startswith("Merge") and len(lines) < 3)

    def _is_own(self, commit: Commit) -> bool:
        return self._email in ("", commit.author_email.lower(), commit.committer_email.lower())

    def _folders(self, commit: Commit) -> set[Path]:
        """Those that it changed, and the worktrees that it may have been made in."""
        graph, top = self._graph, self._repository.top
        branches = () if commit.hash in graph.merged else graph.branches[commit.hash]
        worktrees = (folder for name in branches for folder in graph.worktrees.get(name, ()))
        return {top, *worktrees, *(top / each for each in {path.rpartition("/")[0] for path in commit.paths})}

    @cached_property
    def _is_excluded(self) -> Callable[[Path], bool]:
        return cache(lambda folder: bool(exclusion_of(folder, self._source.exclusions)))

    @cached_property
    def _email(self) -> str:
        """If it is not known, any commit may be the user's."""
        return (self._repository.git("config", "user.email") or "").strip().lower()

    @cached_property
    def _makers(self) -> Collection[str]:
        with self._handle.use() as backend:
            return backend._commit_makers()


def _may_be_quoted(verdict: Verdict, state: CommitState) -> bool:
    """A cleared project is to leave next to nothing on disk, and what the trunk has will not be squashed."""
    return bool(verdict) and (verdict not in ("clear", "removed") or state != "merged")
