"""What a script's exit status and errors say about each program that it ran.

Whatever is not understood is reported with an unknown status.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from afterword._backend.tool_call import Command, ToolStatus
from afterword._text.blame import HOME, Failure
from afterword._text.shell import Invocation, unquote
from afterword._text.strings import fingerprint, shorten

_CHANGES_FOLDER = ("cd", "pushd", "popd")
_CONTROL_WORDS = frozenset(
    {"!", "if", "then", "else", "elif", "fi", "for", "while", "until", "do", "done", "case", "esac"}
)
_COMMAND_CHARS = 200
_OPTION = re.compile(r"--?[A-Za-z][A-Za-z-]{0,30}")
_PLAIN_FILTERS = ("head", "tail", "tee", "wc", "sort", "uniq")  # They are in most pipes, and never the remedy.
# The message option of `git commit`: -m, alone or after other short flags as in -am, or --message.
_MESSAGE_FLAG = re.compile(r"-[aqsnvS]*m(.*)|--message(?:=(.*))?", re.S)
_TRAILER = re.compile(r"^(?:[\w-]+-by: .*|\W{0,4}Generated with \[.*)$", re.I | re.M)


def statuses(invocations: Sequence[Invocation], status: ToolStatus) -> list[ToolStatus]:
    """The status of each invocation, given the status of the whole script.

    A script's status is that of its last `a && b && c` chain, and a pipe hides the status of all but its last program.
    """
    found: list[ToolStatus] = ["unknown"] * len(invocations)
    if status == "unknown":
        return found
    start = max((index + 1 for index, each in enumerate(invocations[:-1]) if each.operator in (";", "&")), default=0)
    chain = invocations[start:]
    if any(each.operator in ("||", "&") or each.words[0] in _CONTROL_WORDS for each in chain):
        return found
    programs = [index for index, each in enumerate(chain, start) if each.words[0] not in _CHANGES_FOLDER]
    if status == "ok" or len(programs) == 1:  # When a longer chain fails, any of its programs may be the cause.
        for index in programs:
            if invocations[index].operator != "|":
                found[index] = status
    return found


def commands(
    invocations: Sequence[Invocation],
    status: ToolStatus,
    folder: str,
    failures: Mapping[int, Failure],
    *,
    escalated: bool,
) -> Iterator[Command]:
    """The programs that do the script's work: not `cd`, nor a filter at the end of a pipe, unless it failed."""
    folders, activation, after_pipe = [folder], "", False  # one folder for each level of subshell
    machine = _machine(folder)
    for index, (invocation, own_status) in enumerate(zip(invocations, statuses(invocations, status), strict=True)):
        folders = (folders + folders[-1:] * invocation.depth)[: invocation.depth + 1]
        program, *arguments = invocation.words
        failure = failures.get(index) if own_status != "ok" else None
        if program in _CHANGES_FOLDER and not failure:
            folders[-1] = _folder_after(folders[-1], arguments if program != "popd" else ["-"])
        elif program in ("source", ".") and invocation.words[-1].endswith("activate"):
            activation = f"{' '.join(invocation.words)} && "  # Later commands need this virtual environment.
        elif failure or not (after_pipe or program in _CONTROL_WORDS):
            text = _first_line(activation + " ".join(invocation.words))
            filters = _filters(invocations, index) if invocation.operator == "|" else ""
            command = Command(text, own_status, folders[-1], filters, escalated, machine)
            if failure:
                cause, subject, tool, error = failure
                command = replace(command, status="failed", cause=cause, subject=subject, tool=tool, error=error.quote)
            yield command
        after_pipe = invocation.operator == "|"


@lru_cache(maxsize=16)
def _machine(folder: str) -> str:
    home = re.match(HOME, folder.replace("\\", "/"))
    return fingerprint(home[0], length=4) if home else ""


def _filters(invocations: Sequence[Invocation], index: int) -> str:
    filters = []
    for each in invocations[index + 1 : index + 4]:
        if each.words[0] not in _PLAIN_FILTERS and (options := list(filter(_OPTION.fullmatch, each.words[1:5]))):
            filters.append(" ".join([each.words[0][:40], *options]))
        if each.operator != "|":
            break
    return " | ".join(filters)


def commit_message(invocation: Invocation) -> str:
    """The message of a `git commit`, without trailers such as Co-authored-by. It is "" for any other command."""
    words = invocation.words
    if "git" not in words[:4] or "commit" not in words[:9] or "--dry-run" in words:
        return ""
    paragraphs = []
    arguments = map(unquote, words[words.index("commit") + 1 :])
    for argument in arguments:
        if flag := _MESSAGE_FLAG.fullmatch(argument):
            paragraphs.append(flag[1] or flag[2] or next(arguments, ""))
    message = _TRAILER.sub("", "\n\n".join(paragraphs) or invocation.stdin).strip()
    return "" if message.startswith("$") else message


def _first_line(command: str) -> str:
    line, more, _ = command.partition("\n")
    return shorten(f"{line}…" if more else line, _COMMAND_CHARS)


def _folder_after(folder: str, arguments: Sequence[str]) -> str:
    """The working directory after a `cd`.

    One that cannot be known is returned as `~` or `$NAME`, which callers treat as outside the project.
    """
    target = unquote(arguments[-1]) if arguments else "~"
    if target == "-":
        return "$OLDPWD"
    return target if target.startswith(("~", "$")) else posixpath.normpath(posixpath.join(folder, target))
