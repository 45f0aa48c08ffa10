"""Read-only questions to git about one checkout. Any answer may be unknown: git may be missing, slow or shallow."""

import os
import re
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from afterword._scope import find_repository, find_worktree
from afterword._system.cached import cached_property

# `unmerged` is a branch that is still there. One that has gone without a trace is `unknown`.
Fate = Literal["merged", "unmerged", "unknown"]

_SECONDS = 1.0
_COMMITS_SEARCHED, _PATCHES_COMPARED = 5000, 100
_TRUNKS = ("main", "master", "trunk", "develop")
# No question may take a lock, start a program that the repository's config names, or fetch what a partial clone lacks.
_OPTIONS = ("core.fsmonitor=false", "log.showSignature=false", "protocol.allow=never", "core.quotePath=false")
_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_LITERAL_PATHSPECS": "1", "LC_ALL": "C"}
_PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-renames")


class Repository:
    """A checkout as it is now. Answers are cached, so make a new one for each piece of work.

    All its questions together take at most `seconds`. After that, each answer is unknown.
    """

    def __init__(self, top: Path, seconds: float = _SECONDS) -> None:
        self.top, self._seconds_left = top, seconds
        self.was_late = False
        self._fates: dict[tuple[str, str], Fate] = {}
        self._messages: dict[str, str | None] = {}

    @classmethod
    def at(cls, folder: Path | None, seconds: float = _SECONDS) -> "Repository | None":
        top = find_worktree(folder) if folder else None
        return cls(top, seconds) if top else None

    def git(self, *arguments: str, stdin: str = "") -> str | None:
        """What git prints, or None if it fails or the time is up."""
        command = ["git", *(word for option in _OPTIONS for word in ("-c", option)), *arguments]
        # A hook that git itself started has variables that name another repository or index.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        started = time.monotonic()
        try:
            if self._seconds_left <= 0:
                raise subprocess.TimeoutExpired(command, 0)
            done = subprocess.run(
                command,
                cwd=self.top,
                env=inherited | _VARIABLES,
                input=stdin.encode(errors="replace"),
                capture_output=True,
                timeout=self._seconds_left,
                check=True,
            )
            return done.stdout.decode(errors="replace")
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            self.was_late |= isinstance(error, subprocess.TimeoutExpired)
            return None
        finally:
            self._seconds_left -= time.monotonic() - started

    @cached_property
    def branch(self) -> str | None:
        """None if no branch is checked out."""
        return (self.git("symbolic-ref", "--quiet", "--short", "HEAD") or "").strip() or None

    @cached_property
    def trunk(self) -> str | None:
        """The branch that work is merged into."""
        default = self.git("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD") or ""
        names = [default.strip().removeprefix("refs/remotes/origin/"), *_TRUNKS]
        return next((name for name in names if name in self._tips), None)

    @cached_property
    def files(self) -> frozenset[str]:
        """The tracked files. It is empty if they are unknown."""
        return frozenset(filter(None, (self.git("ls-files", "-z") or "").split("\0")))

    def state_files(self) -> list[Path]:
        """While none of these changes, the same commit of the same branch is checked out, and no branch has gone."""
        git_dir, own = find_repository(self.top)[1] or self.top, self.top / ".git"
        with suppress(OSError):
            own = self.top / own.read_text(encoding="utf-8", errors="replace").removeprefix("gitdir:").strip()
        heads = [Path(folder) for folder, _, _ in os.walk(git_dir / "refs" / "heads")]
        return [own / "HEAD", own / "logs" / "HEAD", own / "reftable", git_dir / "packed-refs", *heads]

    def has(self, path: str) -> bool:
        """Whether the file or folder is here. The path may be meant from any folder."""
        return os.path.lexists(self.top / path) or f"/{path}/" in self._listing

    def deletions(self, paths: Iterable[str]) -> dict[str, float]:
        """Those of the files and folders that are not here now and that a commit deleted, each with the time of that.

        A bare file name stands for a file of that name in any folder.
        """
        missing = {path for path in paths if not self.has(path)}
        if not (missing and self.files):
            return {}
        return {path: at for path in missing if (at := self._deletion_times.get(path))}

    def fate(self, branch: str | None, subjects: Sequence[str] = (), *, into: str = "HEAD") -> Fate:
        """Whether the work of a branch is part of `into`, by a merge, a squash or a rebase.

        `subjects` are those of commits that are known to have been made on it.
        """
        own = self.branch if into == "HEAD" and branch else into
        if not branch or branch in ("HEAD", own) or branch == self.trunk or not self._tips:
            return "merged"
        revision = self._tips.get(into, into)
        messages = self._messages_of(revision)
        if subjects and all(_has_subject(messages, each) for each in subjects):
            return "merged"
        if tip := self._tips.get(branch):
            if (tip, revision) not in self._fates:
                self._fates[tip, revision] = self._fate_of_commit(tip, revision)
            return self._fates[tip, revision]
        is_named = branch in messages and re.search(rf"^Merged? .*[ '/]{re.escape(branch)}(?:'| |$)", messages, re.M)
        return "merged" if is_named or any(_has_subject(messages, each) for each in subjects) else "unknown"

    def _fate_of_commit(self, tip: str, into: str) -> Fate:
        if (ahead := self.git("log", "--no-merges", "--format=%s", f"{into}..{tip}", "--")) is None:
            return "unknown"
        # A rebase keeps each subject, and a squash mostly lists them.
        if all(_has_subject(self._messages_of(into), each) for each in ahead.splitlines()) or self._has_patch(
            tip, into
        ):
            return "merged"
        return "unknown" if self.was_late else "unmerged"

    def _has_patch(self, tip: str, into: str) -> bool:
        """Whether one commit makes all the changes of the branch, as a squash with a message of its own does."""
        whole = self.git("diff", *_PLAIN_DIFF, f"{into}...{tip}", "--") or ""
        paths = re.findall(r"^\+\+\+ b/(.+?)\t?$", whole, re.M)[:1]
        options = ("--patch", "--full-diff", "--format=commit %H", f"--max-count={_PATCHES_COMPARED}", *_PLAIN_DIFF)
        if not (paths and (later := self.git("log", *options, f"{tip}..{into}", "--", *paths))):
            return False
        own, others = ((self.git("patch-id", "--stable", stdin=each) or "").split()[::2] for each in (whole, later))
        return bool(own) and own[0] in others

    def _messages_of(self, revision: str) -> str:
        if revision not in self._messages:
            self._messages[revision] = self.git("log", "--format=%B", f"-{_COMMITS_SEARCHED}", revision, "--")
        return self._messages[revision] or ""

    @cached_property
    def _listing(self) -> str:
        return "".join(f"/{path}/\n" for path in self.files)

    @cached_property
    def _deletion_times(self) -> dict[str, float]:
        """When a file was last deleted, by its path, by each of its folders and by its name."""
        options = ("--diff-filter=D", "--name-only", "--format=%x00%ct", f"-{_COMMITS_SEARCHED}", *_PLAIN_DIFF)
        times: dict[str, float] = {}
        for commit in (self.git("log", *options, "HEAD", "--") or "").split("\0")[1:]:
            at, *paths = filter(None, commit.splitlines())
            for parts in (path.split("/") for path in paths):
                for name in (parts[-1], *("/".join(parts[:end]) for end in range(1, len(parts) + 1))):
                    times.setdefault(name, float(at))
        return times

    @cached_property
    def _tips(self) -> dict[str, str]:
        """The last commit of each branch, here or else on the remote."""
        listed = self.git("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes/origin")
        refs = reversed([line.split(" ", 1) for line in (listed or "").splitlines()])
        return {re.sub(r"^refs/(?:heads|remotes/origin)/", "", name): commit for commit, name in refs}


def _has_subject(messages: str, subject: str) -> bool:
    """A very short subject proves nothing, since it may be some other commit's too."""
    is_possible = len(subject.split()) > 2 and subject in messages
    return is_possible and bool(re.search(rf"^[ *]*{re.escape(subject)}(?: \(#\d+\))?$", messages, re.M))
