"""Real git repositories, and transcripts that were recorded in them."""

import os
import subprocess
from datetime import UTC, datetime

from support import transcripts


def git(folder, *arguments, at=None):
    identity = ["-c", "user.name=Dev", "-c", "user.email=dev@example.com"]
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"@{int(at)} +0000") if at else {}
    command = ["git", *identity, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | dates, check=True, capture_output=True)
    return done.stdout.decode(errors="replace").strip()


def repository(folder, *, origin=None, subject="Start"):
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init")
    git(folder, "commit", "--allow-empty", "-m", subject)
    if origin:
        git(folder, "remote", "add", "origin", origin)
    return folder


def move(folder, to):
    to.parent.mkdir(parents=True, exist_ok=True)
    return folder.rename(to)


def now():
    return datetime.now(UTC).isoformat()


def claude_session(place, name, cwd, *turns):
    """Each turn is a prompt, or a prompt with the fields that its two records have besides."""
    records = []
    for number, turn in enumerate(turns):
        prompt, fields = (turn, {}) if isinstance(turn, str) else turn
        for step, role, text in ((2 * number, "user", prompt), (2 * number + 1, "assistant", f"Noted {number}.")):
            record = transcripts.claude_record(step, role, text, name, cwd, uuid=f"{name}-{step}")
            records.append(record | {field: str(value) for field, value in fields.items()})
    return transcripts.write(place / ".claude" / "projects" / "any" / f"{name}.jsonl", records)


def texts(memory):
    return [entry.text for entry in memory.list()]


def commit(folder, message, files=(), *, at=None, author=None):
    """Commit these texts, by path, and return the hash. A text of None deletes its file. `at` is in seconds."""
    for name, text in dict(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    git(folder, "add", "--all")
    identity = ["-c", f"user.name={author}", "-c", "user.email=other@example.com"] if author else []
    git(folder, *identity, "commit", "--allow-empty", "-m", message, at=at)
    return git(folder, "rev-parse", "HEAD")
