"""Sentences about what sessions did, made from their evidence alone."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from afterword._text.strings import one_line, plural
from afterword.backends.local.prose import sentences
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.summary.digests import title_of
from afterword.backends.local.summary.evidence import Evidence, subject
from afterword.backends.local.summary.markdown import plain

Sessions = Sequence[tuple[SessionRow, Evidence]]  # newest first
_MOST_FOLDERS, _MOST_FILES = 4, 4
_ENOUGH_FOR_A_HABIT, _SHARE_FOR_A_HABIT = 5, 0.7
_TRUNKS = ("main", "master", "trunk")
_PULL_REQUEST_NUMBER = re.compile(r"(?:/-)?/(?:pull|merge_requests)/\d+$")


def busiest_places(sessions: Sessions) -> str | None:
    """The folders and files that are edited most.

    Each session counts once, so that one large change does not dominate.
    """
    folders: Counter[str] = Counter()
    files: Counter[str] = Counter()
    for _, evidence in sessions:
        folders.update(list(dict.fromkeys(f"{PurePosixPath(path).parent}/" for path in evidence.edits if "/" in path)))
        files.update(list(evidence.edits))
    parts = []
    if often := [folder for folder, count in folders.most_common(_MOST_FOLDERS) if count > 1]:
        parts.append(f"Most changes are made in {_listed(often)}.")
    if often := [path for path, count in files.most_common(_MOST_FILES) if count > 1]:
        parts.append(f"The files that tasks most often touch: {_listed(often)}.")
    return " ".join(parts) or None


def workflow(sessions: Sessions) -> str | None:
    """Whether commits go to the main branch or to branches of their own, if one of the two is plainly the habit."""
    branches = [row.branch for row, evidence in sessions if evidence.commits and row.branch]
    if len(branches) < _ENOUGH_FOR_A_HABIT:
        return None
    (commonest, count), *_ = Counter(branches).most_common()
    others = [branch for branch in branches if branch not in _TRUNKS]
    tally = f"of the last {len(branches)} sessions that committed"
    if commonest in _TRUNKS and count >= _SHARE_FOR_A_HABIT * len(branches):
        return f"Commits have gone straight to {_listed([commonest])} ({count} {tally})."
    if len(others) < _SHARE_FOR_A_HABIT * len(branches) or len(set(others)) < _ENOUGH_FOR_A_HABIT:
        return None
    line = f"Work is committed on a branch of its own, such as {_listed(others[1:2])} ({len(others)} {tally})"
    repositories = Counter(_PULL_REQUEST_NUMBER.sub("", url) for _, each in sessions for url in each.pull_requests)
    if repositories:
        url, _ = repositories.most_common(1)[0]
        line += f", with pull requests at {url}"
    return f"{line}."


def latest_session(row: SessionRow, evidence: Evidence) -> list[str]:
    topic = _topic(row, evidence)
    facts = [topic] if topic else []
    subjects = [plain(subject(commit), 100) for commit in evidence.commits]
    if len(subjects) > 1:
        facts.append(f"made {evidence.commit_count} commits, among them “{subjects[0]}” and, last, “{subjects[-1]}”")
    elif subjects:
        facts.append(f"committed “{subjects[0]}”")
    elif evidence.edits:
        facts.append(f"changed {plural(len(evidence.edits), 'file')}")
    # Without a title, the topic is the user's opening request. Give only the commits, which a reader cannot mistake for
    # a new request.
    if subjects and not title_of(row, evidence):
        facts = facts[-1:]
    lines = [f"The latest session ({_when_and_where(row, evidence)}) {', and '.join(facts)}."] if facts else []
    if evidence.last_reply:
        ending = "stopped mid-turn, after the agent said" if evidence.stopped_mid_turn else "ended with the reply"
        lines.append(f"The latest session ({evidence.last_day}) {ending}: “{plain(evidence.last_reply, 240)}”")
    return lines


def earlier_session(row: SessionRow, evidence: Evidence) -> str | None:
    """Describe a session by its longest commit message, which is usually that of its most important commit."""
    if not evidence.commits:
        topic = _topic(row, evidence)
        return f"An earlier session ({_when_and_where(row, evidence)}) {topic}." if topic else None
    commit = max(evidence.commits, key=len)
    body = plain(commit.partition("\n")[2], 10_000)
    opening = f" {plain(' '.join(sentences(one_line(body))[:2]), 240)}" if body else ""
    headline = plain(subject(commit), 100).rstrip(".")
    return f"Recently committed ({_when_and_where(row, evidence)}): “{headline}.{opening}”"


def _topic(row: SessionRow, evidence: Evidence) -> str | None:
    if title := title_of(row, evidence):
        return f"was about “{title.rstrip('.')}”"
    return f"opened with “{evidence.opening.rstrip('.')}”" if evidence.opening else None


def _when_and_where(row: SessionRow, evidence: Evidence) -> str:
    branch = f"on {_listed([row.branch])}" if row.branch else None
    return ", ".join(filter(None, [evidence.last_day, branch, *evidence.pull_requests[-1:]]))


def _listed(names: Iterable[str]) -> str:
    *first, last = (f"`{plain(name, 100).replace('`', '')}`" for name in names)
    return f"{', '.join(first)} and {last}" if first else last
