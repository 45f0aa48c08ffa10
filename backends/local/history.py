"""What git's history adds to a search: commits by their hash or path, and what has become of a commit or a file."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from afterword._backend.commits import DETACHED, KnownCommit, subject_of
from afterword._errors import InputError
from afterword._records import Query, Record, has_filter
from afterword._repo import Repository
from afterword._scope import find_repository
from afterword._system.cached import cached_property
from afterword._text.render import within_size
from afterword._text.sanitize import Sanitizer, now
from afterword._text.strings import one_line
from afterword._text.terms import terms
from afterword._types import Entry, Hit
from afterword.backends.local.store import Store
from afterword.backends.local.store.subsets import FileName, Subsets

_HASH = re.compile(r"(?<![\w-])[0-9a-f]{7,64}(?![\w-])")
_PATH = re.compile(r"[\w.~-]{0,200}[/.][\w./-]{0,200}\w")
_MOST_NAMED, _COMMITS_FOR_A_PATH, _SHOWN_HASH = 10, 3, 7
_PASSAGE_START = "Commit: "
_MOST_RENAMES = 20
# With a filter, these ask for what there is, and name no subject.
_ASKS_FOR_ALL = (
    "file folder branch commit history change changed edit touch recent recently latest newest last happened"
)


class History:
    """One for each search. It asks git only which branch this is, and about a file that the query names."""

    def __init__(self, store: Store, folder: Path | None, sanitizer: Sanitizer) -> None:
        self._store, self._commits, self._folder, self._sanitizer = store, store.commits, folder, sanitizer

    def search(self, query: Query, search: Callable[[Query], list[Hit]]) -> list[Hit]:
        from afterword.backends.local.search import filters  # It brings in numpy.

        file = self._file(query.file) if query.file else None
        if not has_filter(query):
            hits = search(query)
        elif self._has_topic(query := filters.narrowed(self._store, query, file), file):
            allowed = set(query.allowed.values())  # A search also gives the note that replaces a hit.
            hits = [hit for hit in search(query) if hit.id in allowed]
        else:
            twice = replace(query, limit=2 * query.limit)  # A commit and the call that made it count as one.
            hits = filters.newest(self._store, twice, file.names[0] if file else "")
        hits = self.labelled(self._with_named(query, hits), only_current=query.automatic)[: query.limit]
        fate = self._fate(file) if file and hits else ""
        return [replace(hit, text=f"[{fate}] {hit.text}") for hit in hits] if fate else hits

    def labelled(self, hits: Sequence[Hit], *, only_current: bool) -> list[Hit]:
        """Give each commit its hash and its standing, and show it once, though a tool call may hold it too."""
        records = self._commits.records(hit.id for hit in hits) if hits else {}
        shown: dict[str, str] = {}
        kept = []
        for hit in hits:
            if commit := self._commit_of(records[hit.id], hit.text) if hit.id in records else None:
                label, is_outdated = self._standing(commit)
                is_left_out = only_current and (is_outdated or not self._is_here(commit))
                if is_left_out or shown.setdefault(commit.id, hit.id) != hit.id:
                    continue
                text = f"{label}: {hit.text.removeprefix(_PASSAGE_START)}"
                hit = replace(hit, text=text, superseded=hit.superseded or is_outdated)
            kept.append(hit)
        return kept

    def is_reverted(self, record: Record, text: str) -> bool:
        """`text` is the commit's message, of which a tool call may have several."""
        record = self._commits.records([record.id]).get(record.id, record) if self._reverts else record
        commit = self._commit_of(record, text) if record.details else None
        return bool(commit and self._revert_of(commit))

    def entry(self, id: str) -> Entry | None:
        """A commit, by the id of its record."""
        record = self._commits.records([id]).get(id)
        if not (record and record.kind == "commit" and (commit := self._commit_of(record, ""))):
            return None
        label, is_outdated = self._standing(commit)
        files = "".join(f"\n    {path}" for path in record.details["paths"])
        text = f"{label}: {record.text}" + (f"\n\nFiles:{files}" if files else "")
        facts = {name: getattr(record, name) for name in ("id", "kind", "ref", "speaker", "at")}
        return Entry(**facts, text=text, superseded=is_outdated)

    def is_unreadable(self) -> bool:
        """Whether this is a repository that git, if there is one, will not read."""
        git_dir = find_repository(self._folder)[1] if self._folder else None
        if not (git_dir and self._repository and (git_dir / "HEAD").exists()):
            return False
        return self._repository.git("rev-parse") is None and not self._repository.was_late

    def _has_topic(self, query: Query, file: FileName | None) -> bool:
        """A time counts as one, since a search knows what to give for it."""
        from afterword.backends.local.search.wording import understand

        filters = [query.branch or "", query.speaker or "", *(file.paths if file else ())]
        words = set(terms(query.text)) - set(terms(" ".join([_ASKS_FOR_ALL, *filters])))
        return bool(words or understand(query.text, {}, now()).spans)

    def _with_named(self, query: Query, hits: list[Hit]) -> list[Hit]:
        """A commit whose hash the query has comes first. The last commits of a file that it names follow the rest."""
        from afterword.backends.local.search.filters import Narrowed, newest

        subsets = Subsets(self._store.db, self._store.project)

        def commits(seqs: set[int], most: int) -> list[Hit]:
            seqs = seqs & query.allowed.keys() if isinstance(query, Narrowed) else seqs
            fields: dict[str, Any] = vars(query) | {"allowed": subsets.ids(seqs), "limit": most}
            return newest(self._store, Narrowed(**fields)) if seqs else []

        hashes = _HASH.findall(query.text.lower())[:_MOST_NAMED]
        ids = [id for start in hashes for id in self._commits.ids_with_hash(start)]
        first = commits(subsets.with_ids(ids), _MOST_NAMED) if ids else []
        words = [] if query.automatic or query.file else [word.strip("`'\"()?,:;") for word in query.text.split()]
        paths = [word.removeprefix("./").rstrip(".") for word in words if _PATH.fullmatch(word.rstrip("."))]
        last = []
        if paths:
            changing = subsets.changing(FileName(paths[:_MOST_NAMED], is_partial=True), with_turns=False)
            last = commits(changing, _COMMITS_FOR_A_PATH)
        if not (first or last):
            return hits
        found = _without(hits, first)
        last = _without(last, first + found)
        found = found[: max(query.limit - len(first) - len(last), query.limit // 2)]
        best, worst = (pick((hit.score for hit in hits), default=0.0) for pick in (max, min))
        ordered = [*(replace(hit, score=best) for hit in first), *found, *(replace(hit, score=worst) for hit in last)]
        return within_size(ordered, query.max_tokens)

    # Commits

    def _commit_of(self, record: Record, passage: str) -> KnownCommit | None:
        if record.kind == "commit":
            return next(iter(self._versions(record.id)), None)
        start = one_line(passage.removeprefix(_PASSAGE_START).partition("\n")[0]).rstrip("…")
        messages = record.details["commits"]
        message = next((each for each in messages if subject_of(each) == subject_of(start)), None)
        commit = self._commits.made_by(
            record, message or next((m for m in messages if start in one_line(m)), messages[0])
        )
        return self._versions(commit.id)[0] if commit else None

    def _versions(self, id: str) -> list[KnownCommit]:
        """As one commit, which is on every branch that has a copy of it, and then the copies."""
        versions = self._commits.versions(id)
        branches = dict.fromkeys(name for each in versions for name in each.branches)
        return [replace(versions[0], branches=tuple(branches)), *versions[1:]] if versions else []

    def _standing(self, commit: KnownCommit) -> tuple[str, bool]:
        """The words that introduce it, and whether it is outdated."""
        remarks, revert = [], self._revert_of(commit)
        if commit.state == "gone":
            remarks.append("no longer on any branch")
        elif commit.state == "unmerged" and commit.branches:
            remarks.append(f"only on {', '.join(commit.branches[:3])}")
        if revert:
            remarks.append(f"reverted by {revert.hash[:_SHOWN_HASH]}")
        label = f"Commit {commit.hash[:_SHOWN_HASH]}" + (f" ({'; '.join(remarks)})" if remarks else "")
        return label, commit.state == "gone" or bool(revert)

    def _revert_of(self, commit: KnownCommit, seen: frozenset[str] = frozenset()) -> KnownCommit | None:
        """A revert counts where it has been merged or is checked out, unless it has been reverted itself."""
        versions = self._commits.versions(commit.id) if self._reverts else []
        for revert in self._reverts:
            if revert.id not in seen and self._undoes(revert, versions):
                is_with_it = commit.state == "unmerged" and set(commit.branches) <= set(revert.branches)
                if (is_with_it or self._is_here(revert)) and not self._revert_of(revert, seen | {revert.id}):
                    return revert
        return None

    def _undoes(self, revert: KnownCommit, versions: Sequence[KnownCommit]) -> bool:
        """Not if the commit has been cherry-picked again since."""
        named = [each for each in versions if each.hash.startswith(revert.reverts)]
        if not named:
            return any(each.subject in revert.reverts and each.authored_at <= revert.committed_at for each in versions)
        live = [each for each in versions if each.state != "gone"]
        later = (each for each in live if each not in named and each.committed_at >= revert.committed_at)
        return not (any(each in live for each in named) and any(map(self._is_here, later)))

    def _is_here(self, commit: KnownCommit) -> bool:
        """Of a commit that is not kept, the branches are not known."""
        return commit.state == "merged" or not commit.is_kept or self._branch in commit.branches

    @cached_property
    def _reverts(self) -> list[KnownCommit]:
        return self._commits.reverts()

    @cached_property
    def _branch(self) -> str:
        return self._sanitizer.redacted((self._repository and self._repository.branch) or DETACHED)

    @cached_property
    def _repository(self) -> Repository | None:
        return Repository.at(self._folder)

    # Files

    def _file(self, given: str) -> FileName:
        """A path counts from the folder if it is there, and else from the top. A bare name stands for any folder's."""
        folder = Path(os.path.realpath(self._folder)) if self._folder else None
        given = os.path.expanduser(given).replace("\\", "/")  # noqa: PTH111 - Path's own raises for an unknown user
        path, is_partial = posixpath.normpath(given), True
        if folder:
            top = self._repository.top if self._repository else folder
            here, is_exact = (
                Path(os.path.realpath(folder / path)),
                given.startswith(("./", "../")) or path in (".", ".."),
            )
            root = next((each for each in (top, find_repository(top)[0]) if here.is_relative_to(each)), None)
            if root and (is_exact or Path(path).is_absolute() or ("/" in given and os.path.lexists(here))):
                path, is_partial = here.relative_to(root).as_posix(), False
            elif "/" in given and os.path.lexists(top / path):
                is_partial = False
        if path in (".", "/"):
            raise InputError("file is the whole project. Name a file or a folder in it, or leave it out.")
        if path.startswith("/"):
            return FileName([path])
        paths = [path, *self._former_paths(path, is_partial=is_partial)]
        return FileName(list(map(self._sanitizer.redacted, dict.fromkeys(paths))), is_partial)

    def _former_paths(self, path: str, *, is_partial: bool) -> list[str]:
        repository = self._repository
        present = [each for each in repository.files if f"/{each}".endswith(f"/{path}")] if repository else []
        if not repository or len(present := present if is_partial else [each for each in present if each == path]) != 1:
            return []
        options = ("-z", "--follow", "--diff-filter=R", "--name-status", "--format=", f"--max-count={_MOST_RENAMES}")
        return [old for old, _ in _renames(repository.git("log", *options, "HEAD", "--", present[0]))]

    def _fate(self, file: FileName) -> str:
        """What became of the file, if git shows that it is gone from this checkout."""
        path, repository = file.paths[0], self._repository
        if not (repository and (at := repository.deletions([path]).get(path))):
            return ""
        options = ("-z", "--format=%H", "--name-only", "--no-renames", "--diff-filter=D", f"--since=@{at:.0f} +0000")
        hash, verb = "", "deleted"
        listed = (repository.git("log", *options, "HEAD", "--") or "").split("\0")
        for word, following in pairwise(listed):
            if following.startswith("\n"):  # Only the first path of a commit does.
                hash = word
            elif file.covers(deleted := word.removeprefix("\n")):
                renames = dict(_renames(repository.git("show", "-z", "-M", "--name-status", "--format=", hash, "--")))
                if deleted in renames:
                    inside = f"/{deleted}/".partition(f"/{path}/")[2].rstrip("/")  # if it is a folder
                    verb = f"renamed to {self._sanitizer.redacted(renames[deleted].removesuffix(inside)) or '.'}"
                day = datetime.fromtimestamp(at, UTC).astimezone()
                return f"{path} was {verb} on {day:%Y-%m-%d}, in {hash[:_SHOWN_HASH]}"
        return ""


def _renames(listed: str | None) -> list[tuple[str, str]]:
    """The old and the new paths in what `--name-status -z` prints."""
    return re.findall(r"(?:^|(?<=\0))\n?R\d+\0([^\0]+)\0([^\0]+)", listed or "")


def _without(hits: Iterable[Hit], others: Iterable[Hit]) -> list[Hit]:
    ids = {hit.id for hit in others}
    return [hit for hit in hits if hit.id not in ids]
