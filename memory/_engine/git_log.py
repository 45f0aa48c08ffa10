"""Read a repository's live history: which commits it has, on which branches, and what they say."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from afterword._backend.commits import DETACHED, without_trailers
from afterword._repo import Repository
from afterword._scope import find_repository

# The newest are read. docs/limits.md states these limits.
_MOST_COMMITS, _MOST_BRANCHES, _MOST_ON_A_BRANCH = 5000, 200, 1000
_READ_CHARS = 100_000  # Far more than is kept, so that a secret is whole when it is redacted.
_FIELDS = ("%H", "%aN", "%ae", "%ce", "%at", "%ct", "%B")
_MERGED_BRANCH = re.compile(
    r"Merge (?:pull request #\d+ from [^/\s]+/(\S+)|(?:remote-tracking )?branch '(?:origin/)?([^']+)')|Merged in (\S+)"
)


class HistoryUnknownError(Exception):
    """git is missing, failed or was too slow. Nothing may be concluded from a part of the answer."""


class Commit(NamedTuple):
    hash: str
    author: str
    author_email: str
    committer_email: str
    authored_at: int
    committed_at: int
    message: str  # without its trailers
    paths: Sequence[str]


class _Node(NamedTuple):
    parents: Sequence[str]
    committed_at: int
    subject: str


@dataclass
class Graph:
    """The live commits, by hash. Of those that were committed up to `known_after`, some may be missing."""

    nodes: dict[str, _Node] = field(default_factory=dict)
    merged: set[str] = field(default_factory=set)
    branches: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    brought_in: dict[str, list[str]] = field(default_factory=dict)  # by each merge into the trunk
    worktrees: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # by branch
    shallow: frozenset[str] = frozenset()  # the commits whose parents a shallow clone lacks
    known_after: float = 0

    def is_merge(self, hash: str) -> bool:
        return len(self.nodes[hash].parents) > 1


def state_files(repository: Repository) -> list[Path]:
    """While none of these changes, `read_graph` gives the same in every worktree."""
    git_dir = _git_dir(repository)
    shared = (git_dir / name for name in ("HEAD", "reftable", "shallow", "worktrees", "refs/remotes/origin"))
    return [*repository.state_files(), *shared, *git_dir.glob("worktrees/*/HEAD")]


def read_graph(repository: Repository) -> Graph:
    """The trunk here and on the remote, what is checked out, and the local branches that grew from the trunk.

    A tool's bookkeeping branch shares no history with the trunk.
    """
    if not (_git_dir(repository) / "HEAD").exists():  # git would go on to a repository further up.
        raise HistoryUnknownError
    graph, refs = Graph(), _refs(repository, "refs/heads", "refs/remotes/origin")
    with suppress(OSError):
        graph.shallow = frozenset((_git_dir(repository) / "shallow").read_text(errors="replace").split())
    checked_out = list(_worktrees(repository))
    for folder, name, _ in checked_out:
        graph.worktrees[name].append(folder)
    trunk = repository.trunk or ""
    tips = [refs[name] for name in (f"refs/heads/{trunk}", f"refs/remotes/origin/{trunk}") if name in refs]
    if repository.was_late:
        raise HistoryUnknownError
    if not tips:
        if not checked_out:
            return graph
        trunk, tips = checked_out[0][1], [checked_out[0][2]]
    graph.nodes = _walk(repository, _MOST_COMMITS, *tips)
    graph.merged = set(graph.nodes)
    if len(graph.nodes) == _MOST_COMMITS or graph.shallow:
        graph.known_after = min(node.committed_at for node in graph.nodes.values())
    _add_trunk(graph, trunk, tips)

    unmerged = _refs(repository, *(f"--no-merged={tip}" for tip in tips), f"--count={_MOST_BRANCHES}", "refs/heads")
    sides = [(name.removeprefix("refs/heads/"), tip) for name, tip in unmerged.items()]
    for name, tip in dict.fromkeys([*sides, *((name, tip) for _, name, tip in checked_out if tip not in graph.merged)]):
        nodes = _walk(repository, _MOST_ON_A_BRANCH, tip, "--not", *tips)
        grew_from_trunk = len(nodes) < _MOST_ON_A_BRANCH and any(
            parent not in nodes for node in nodes.values() for parent in node.parents
        )
        if grew_from_trunk or name in graph.worktrees:
            graph.nodes |= nodes
            for hash in nodes:
                graph.branches[hash].append(name)
    return graph


def read_commits(repository: Repository, hashes: Sequence[str]) -> list[Commit]:
    """Finding renames would take the files' contents, which a partial clone lacks. So both paths count as changed."""
    options = ("-z", "--name-only", "--no-renames", "--root", "--no-color", "--encoding=UTF-8", "--no-walk=unsorted")
    layout = "".join(f"%x00{each}" for each in _FIELDS)
    words = iter(_ask(repository, "log", *options, f"--format={layout}", "--stdin", lines=hashes).split("\0")[1:])
    commits = []
    for hash in words:
        author, author_email, committer_email, authored, committed, message = (next(words) for _ in _FIELDS[1:])
        paths = [path.removeprefix("\n") for path in iter(words.__next__, "")]
        times, text = (_seconds(authored), _seconds(committed)), without_trailers(message[:_READ_CHARS])
        commits.append(Commit(hash, author, author_email, committer_email, *times, text, paths))
    return commits


def _add_trunk(graph: Graph, trunk: str, tips: Sequence[str]) -> None:
    """From the oldest commit on, so that each merge is left with the commits that it brought in."""
    nodes = graph.nodes
    for tip in reversed(tips):
        chain: list[str] = []
        while tip in nodes and tip not in graph.branches:
            chain.append(tip)
            tip = next(iter(nodes[tip].parents), "")
        for hash in reversed(chain):
            named = _MERGED_BRANCH.match(nodes[hash].subject) if graph.is_merge(hash) else None
            names, waiting, found = [trunk, *filter(None, named.groups() if named else ())], [hash], []
            while waiting:
                if (each := waiting.pop()) in nodes and each not in graph.branches:
                    graph.branches[each] = names
                    found.append(each)
                    waiting += nodes[each].parents
            graph.brought_in[hash] = found[1:]
    for hash in nodes:
        graph.branches.setdefault(hash, [trunk])


def _walk(repository: Repository, most: int, *revisions: str) -> dict[str, _Node]:
    listed = _ask(repository, "log", "-z", "--format=%H %P%n%ct%n%s", f"--max-count={most}", *revisions, "--")
    nodes = {}
    for entry in filter(None, listed.split("\0")):
        hashes, at, subject = entry.split("\n", 2)
        hash, *parents = hashes.split()
        nodes[hash] = _Node(parents, _seconds(at), subject)
    return nodes


def _refs(repository: Repository, *arguments: str) -> dict[str, str]:
    listed = _ask(repository, "for-each-ref", "--sort=-committerdate", "--format=%(refname) %(objectname)", *arguments)
    return dict(line.rpartition(" ")[::2] for line in listed.split("\n") if line)


def _worktrees(repository: Repository) -> Iterator[tuple[Path, str, str]]:
    """The folder, branch and commit of each that has a commit."""
    for block in _ask(repository, "worktree", "list", "--porcelain").split("\n\n"):
        fields = dict(line.partition(" ")[::2] for line in block.split("\n"))
        if fields.get("HEAD", "").strip("0") and "prunable" not in fields:
            yield Path(fields["worktree"]), fields.get("branch", DETACHED).removeprefix("refs/heads/"), fields["HEAD"]


def _ask(repository: Repository, *arguments: str, lines: Sequence[str] = ()) -> str:
    if (answer := repository.git(*arguments, stdin="".join(f"{line}\n" for line in lines))) is None:
        raise HistoryUnknownError
    return answer


def _seconds(text: str) -> int:
    return int(text) if text.isdigit() else 0  # git prints nothing for a date that is malformed.


def _git_dir(repository: Repository) -> Path:
    return find_repository(repository.top)[1] or repository.top
