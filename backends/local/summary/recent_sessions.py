"""The briefing's lines about how work has been going: the latest sessions, and the habit of using branches."""

import re
from collections import Counter
from collections.abc import Sequence

from afterword._text.sentences import sentences
from afterword._text.strings import one_line, plural
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.summary.digests import title_of
from afterword.backends.local.summary.evidence import Evidence, subject
from afterword.backends.local.summary.markdown import code, plain

Sessions = Sequence[tuple[SessionRow, Evidence]]  # newest first

_ENOUGH_FOR_A_HABIT, _SHARE_FOR_A_HABIT = 5, 0.7
_TRUNKS = ("main", "master", "trunk")
_PULL_REQUEST_NUMBER = re.compile(r"(?:/-)?/(?:pull|merge_requests)/\d+$")


def workflow(sessions: Sessions) -> str | None:
    """That work is done on branches, if that is plainly the habit. Commits to the trunk may have been mistakes."""
    branches = [row.branch for row, evidence in sessions if evidence.commits and row.branch]
    others = [branch for branch in branches if branch not in _TRUNKS]
    if len(others) < _SHARE_FOR_A_HABIT * len(branches) or len(set(others)) < _ENOUGH_FOR_A_HABIT:
        return None
    line = (
        f"Work is committed on a branch of its own ({len(others)} of the last {len(branches)} sessions that committed)"
    )
    repositories = Counter(_PULL_REQUEST_NUMBER.sub("", url) for _, each in sessions for url in each.pull_requests)
    if repositories:
        url, _ = repositories.most_common(1)[0]
        line += f", with pull requests at {url}"
    return f"{line}."


def latest_session(row: SessionRow, evidence: Evidence, name: str) -> str | None:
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
    return f"{name} ({_when_and_where(row, evidence)}) {', and '.join(facts)}." if facts else None


def last_reply(row: SessionRow, evidence: Evidence, name: str) -> str | None:
    ending = "stopped mid-turn, after the agent said" if evidence.stopped_mid_turn else "ended with the reply"
    reply = plain(evidence.last_reply, 240)
    where = f", on {code(row.branch)}" if row.branch else ""
    return f"{name} ({evidence.last_day}{where}) {ending}: “{reply}”" if reply else None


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
    branch = f"on {code(row.branch)}" if row.branch else None
    return ", ".join(filter(None, [evidence.last_day, branch, *evidence.pull_requests[-1:]]))
