"""What the engine and a backend both know of a commit, and how one is told again after its hash has changed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from afterword._records import Record
from afterword._text.strings import fingerprint, one_line

# A commit is `merged` if the trunk has it, and `gone` once no branch or worktree does.
CommitState = Literal["merged", "unmerged", "gone"]
DETACHED = "HEAD"  # stands for the branch of a worktree that has none

_FEWEST_WORDS = 3  # Many commits say "Fix typo", so a line that short tells none of them.
_PULL_REQUEST = re.compile(r"(?: \([#!]\d+\))+$")
_REVERT = re.compile(r'(Revert|Reapply) "(.+)"')
_TRAILER = (
    r"[\w-]+-(?:by|to|with): .*|[\w-]+: [^<\n]*<[^\s<>@]+@[^\s<>]+>|\w+(?:-\w+)+: \S+"
    r"|[^\w\n]{0,4}Generated (?:with|by) \[[^]\n]*\]\(\S+\)"
)
# What git and the forges add to a message, which says nothing of the change.
_BOILERPLATE = (
    rf"(?im)^(?:{_TRAILER}|"
    r"\(cherry picked from commit \w+\)|-{{3,}}|#\t.*|(?:# )?Conflicts:(?:\n#?\t.*)*|See merge request .*)$"
)


@dataclass(frozen=True, kw_only=True)
class KnownCommit:
    """A commit that has been read. If it was refused or forgotten, it is not `is_kept`, and holds no words.

    `id` is that of its record, which a rebase or a cherry-pick does not change. Times are in seconds since the epoch.
    """

    hash: str
    id: str
    subject: str  # its `subject_key`
    authored_at: float
    committed_at: float
    is_own: bool  # It may have been made by this user.
    is_kept: bool
    state: CommitState
    branches: tuple[str, ...] = ()  # those that have it, or once it is merged, the trunk and those that it came from
    reverts: tuple[str, ...] = ()  # hashes, or else the key of a subject


class CommitChanges(NamedTuple):
    """`refused` are records that are not to be stored, nor quoted by a later commit, as a squash would."""

    commits: Sequence[KnownCommit]
    records: Sequence[Record] = ()
    refused: Sequence[Record] = ()


def without_trailers(message: str) -> str:
    subject, _, body = message.replace("\r\n", "\n").strip().partition("\n")
    return re.sub(r"\n{3,}", "\n\n", f"{subject}\n{re.sub(_BOILERPLATE, '', body)}").strip()


def message_key(message: str) -> str:
    """The same for a commit and for the tool call that made it."""
    return fingerprint("commit message", one_line(without_trailers(message)))


def subject_of(message: str) -> str:
    """Without the number of a pull request, which a forge adds when it squashes."""
    return _PULL_REQUEST.sub("", one_line(message.strip().partition("\n")[0]))


def subject_key(message: str) -> str:
    return fingerprint(subject_of(message))


def reverted_subject(message: str) -> str | None:
    """git names the revert of a revert after the commit that it brings back."""
    if not (quoted := _REVERT.fullmatch(subject_of(message))):
        return None
    return quoted[2] if quoted[1] == "Revert" else f'Revert "{quoted[2]}"'


def is_distinctive(line: str) -> bool:
    return len(line.split()) >= _FEWEST_WORDS or (not line.isascii() and len(line) > 2 * _FEWEST_WORDS)


def line_key(line: str) -> str | None:
    """The same for a line as it was written, as a squash lists it, and as a revert quotes it."""
    line = subject_of(line.strip().lstrip("*- "))
    while quoted := reverted_subject(line):
        line = subject_of(quoted)
    return fingerprint(line) if is_distinctive(line) else None
