"""Tell which command of a script raised an error. Text that a command merely showed is nobody's error.

The hooks and the readers of transcripts both come here, with no exit status, so they agree on each error's cue.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from afterword._text.shell import (
    UTILITIES,
    VIEWERS,
    Invocation,
    base_name,
    has_option,
    job_of,
    program_index,
    unquote,
)
from afterword._text.tool_errors import Error

_SHOWING_SUBCOMMANDS = frozenset({"blame", "cat", "diff", "grep", "log", "logs", "read", "show", "view"})
_NOT_WORKERS = UTILITIES | {".", "}", "done", "fi", "for", "popd", "pushd"}
_OWN_PREFIX = r"(?:Output: |Stderr: )?(?:\S{{0,80}}/)?(?:{})(?:\.exe)? ?: "
_SHELL_PREFIX = r"(?:sh|\(eval\)|fish|env)(?:\.exe)?: ?|is not recognized as"
HOME = r"^(?:/Users/[^/]+|/home/[^/]+|/root|[A-Za-z]:/Users/[^/]+)(?=/|$)"
_MOST_INVOCATIONS = 200


class Failure(NamedTuple):
    """`subject` is what was missing or refused. `tool` is what met the error, if another might need another remedy."""

    cause: str
    subject: str
    tool: str
    error: Error


def blame(script: str, invocations: Sequence[Invocation], errors: Sequence[Error]) -> dict[int, Failure]:
    """The first failure of each invocation that had one, by its index."""
    words = [[unquote(word) for word in each.words] for each in invocations[:_MOST_INVOCATIONS]]
    # What is piped into a viewer is the output of a command, and so is a file that the script has just written.
    showing = [
        index
        for index, each in enumerate(words)
        if _shows_text(each)
        and not (invocations[index].stdin or (index and invocations[index - 1].operator == "|"))
        and not re.search(rf"(?:>|tee) ?{re.escape(each[-1][:200])}(?!\S*\w)", script)
    ]
    failures: dict[int, Failure] = {}
    for error in errors:
        if error.quote not in script and (index := _culprit(error, script, words, showing)) is not None:
            failures.setdefault(index, _failure(error, words[index]))
    return failures


def _shows_text(words: Sequence[str]) -> bool:
    if (program := job_of(words)[0]) in VIEWERS:
        return len(words) > 1
    return program not in UTILITIES and not _SHOWING_SUBCOMMANDS.isdisjoint(words[1:5])


def _culprit(error: Error, script: str, commands: Sequence[Sequence[str]], showing: Sequence[int]) -> int | None:
    named = [index for index, words in enumerate(commands) if _is_named(error, words)]
    speaking = [index for index, words in enumerate(commands) if _speaks(error, words)]
    if error.cause in ("option", "subcommand", "directory", "ignored"):
        # A viewer's own errors start with its name, or at least start their line.
        starts_line = re.match(r"(?i)(?:Output: )?(?:error|fatal|unknown)\b", error.line)
        possible = [index for index in named if index in speaking or index not in showing or starts_line]
        return next((index for index in possible if index in speaking), next(iter(possible), None))
    if named or error.cause in ("shell", "lock", "cd"):
        return next(iter(named), None)
    if error.cause == "program" and (error.subject in script or "/" in error.subject):
        return None  # It is a word in backticks, or a file that a redirection named.
    workers = [index for index, words in enumerate(commands) if job_of(words)[0] not in _NOT_WORKERS]
    if own := [index for index in speaking if index in workers]:
        return own[0] if len(own) == 1 or not showing else None
    if showing or speaking:
        return None
    # Git puts its name to its own errors. Any other is from a hook of its last command.
    workers = [index for index in workers if job_of(commands[index])[0] != "git"] or workers[-1:]
    return workers[0] if len({job_of(commands[index])[0] for index in workers}) == 1 else None


def _speaks(error: Error, words: Sequence[str]) -> bool:
    """Whether the line starts as this program's messages do."""
    program = job_of(words)[0]
    names = "git|fatal|ssh" if program == "git" else re.escape(program[:80])
    return bool(re.match(_OWN_PREFIX.format(names), error.line))


def _is_named(error: Error, words: Sequence[str]) -> bool:
    """Whether the command has the very thing that the error is about."""
    subject, start = error.subject, program_index(words)
    match error.cause:
        case "program":
            is_run = subject in words[: start + 1] or (subject == "python" and words[start] == "python3")
            return is_run or (subject == job_of(words)[-1] and words[start] not in UTILITIES)
        case "cd":
            return list(words) == ["cd", subject] and not subject.startswith("/")
        case "option":
            return has_option(words[start + 1 :], subject.lstrip("-"))
        case "subcommand":
            return subject in words[start + 1 :] and words[start] not in UTILITIES
        case "directory":
            return subject in words[start + 1 :] and (_speaks(error, words) or words[start] not in VIEWERS)
        case "ignored":
            return "add" in words[:5] and any(subject in word for word in words)
        case "lock":
            return "git" in words[: start + 2] and not _shows_text(words) and _speaks(error, ["git"])
        case "shell":
            return _upsets_shell(error, words)
        case "denied":
            return bool(re.search(_SHELL_PREFIX, error.line)) and words[start] in re.split(r":? ", error.line)
    return subject == "sed" and words[start] == "sed" and _speaks(error, words) and has_option(words, "i")


def _upsets_shell(error: Error, words: Sequence[str]) -> bool:
    match error.subject:
        case "glob":
            pattern = error.line.partition(error.quote)[2].strip(":'. ")
            ends = (re.split(r"[/~]", word)[-1] or word for word in words if re.search(r"[*?\[]", word))
            return any(end in pattern for end in ends) or any("[" in word and word in pattern for word in words)
        case "equals":
            return any(word.startswith("==") for word in words)
        case "status":
            return any(word.startswith("status=") for word in words)
    return not _shows_text(words)


def _failure(error: Error, words: Sequence[str]) -> Failure:
    """Leave out what varies from one time to the next, such as paths, ports and hosts."""
    job = job_of(words)
    subject, tool = error.subject, " ".join(job)
    match error.cause:
        case "program" if _is_named(error, words) and subject not in job[1:]:
            subject, tool = base_name(subject) if subject.startswith(("/", "~")) else subject, ""
        case "option":
            subject = subject.lstrip("-")
        case "subcommand" | "folder" | "network":
            tool = job[0]
        case "denied":
            subject, tool = _what_was_denied(error.line), job[0]
        case "directory":
            subject, tool = "/".join(subject.rstrip("/").split("/")[-2:]), ""
        case "ignored" | "shell" | "lock" | "cd":
            tool = ""
    return Failure(error.cause, subject, tool, error)


def _what_was_denied(line: str) -> str:
    """A port, git's folder, or the top of the tree in which the file lies."""
    line = line.replace("\\", "/")
    if re.search(r"(?i)\b(?:listen|bind|socket|connect)\b", line):
        return "socket"
    if ".git/" in line:
        return ".git"
    if not (paths := re.findall(r"(?<![\w/:.])(?:[A-Za-z]:|~)?/[\w./@-]{1,200}", line)):
        return ""
    folders = re.sub(HOME, "~", paths[-1]).split("/")[:-1][:3]
    return re.sub(r"/[^/]*\d.*", "", "/".join(folders))[:60]
