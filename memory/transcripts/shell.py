"""Read a shell script far enough to tell which programs it ran, and what its exit status says about each.

Nothing is executed or expanded. Whatever is not understood is reported with an unknown status.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from afterword._backend.tool_call import Command, ToolStatus
from afterword._text.strings import shorten

# The line that opens a here-document. `cat` matches if it is inside "$(cat ...)", and `end` is its delimiter.
_HEREDOC = re.compile(r"""(?P<cat>"?\$\(cat +)?(?<!<)<<-? ?['"\\]?(?P<end>\w+)['"]?(?P<rest>[^\n]*)\n""")
_SUBSTITUTION_END = re.compile(r'\s*\)"?')
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
      | (?P<redirect>\d?(?:<<<|&?>>?&?|<&?))
      | (?P<operator>&&|\|\||\|&?|[;&\n()])
      | (?P<word>(?:'[^']*+'|"(?:[^"\\]++|\\.)*+"|\$\((?:[^()]|\([^()]*+\))*+\)|\\.|[^\s;&|<>()'"\\$]++|\$)++)""",
    re.X | re.S,
)
_CHANGES_FOLDER = ("cd", "pushd", "popd")
_CONTROL_WORDS = frozenset(
    {"!", "if", "then", "else", "elif", "fi", "for", "while", "until", "do", "done", "case", "esac"}
)
_QUOTED = re.compile(r"""'(?P<single>[^']*+)'|"(?P<double>(?:[^"\\]++|\\.)*+)"|\\(?P<escaped>.)""", re.S)
_MAX_SUBSHELL_DEPTH, _COMMAND_CHARS = 20, 200
# The message option of `git commit`: -m, alone or after other short flags as in -am, or --message.
_MESSAGE_FLAG = re.compile(r"-[aqsnvS]*m(.*)|--message(?:=(.*))?", re.S)
_TRAILER = re.compile(r"^(?:[\w-]+-by: .*|\W{0,4}Generated with \[.*)$", re.I | re.M)


@dataclass
class Invocation:
    """One simple command. Its words keep their quotes, and `operator` is the one that follows it."""

    words: list[str] = field(default_factory=list)
    stdin: str = ""
    operator: str = ";"
    depth: int = 0  # how many subshells it is in


def parse(script: str) -> list[Invocation]:
    invocations = [Invocation()]
    redirect, depth = "", 0
    for token in _TOKEN.finditer(_inline_heredocs(script).replace("\\\n", " ")):
        current = invocations[-1]
        if token.lastgroup == "redirect":
            redirect = token[0]
        elif token.lastgroup == "word":
            if redirect == "<<<":
                current.stdin = _unquote(token[0])
            elif not redirect:
                current.depth = depth
                current.words.append(token[0])
            redirect = ""
        elif token[0] in ("(", ")"):
            depth = min(depth + 1, _MAX_SUBSHELL_DEPTH) if token[0] == "(" else max(depth - 1, 0)
        elif token.lastgroup == "operator" and current.words:
            current.operator = token[0].replace("\n", ";").replace("|&", "|")
            invocations.append(Invocation())
    return [invocation for invocation in invocations if invocation.words]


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


def commands(invocations: Sequence[Invocation], status: ToolStatus, folder: str) -> Iterator[Command]:
    """The programs that do the script's work: not `cd`, and not the filters at the end of a pipe."""
    folders, activation, after_pipe = [folder], "", False  # one folder for each level of subshell
    for invocation, own_status in zip(invocations, statuses(invocations, status), strict=True):
        folders = (folders + folders[-1:] * invocation.depth)[: invocation.depth + 1]
        program, *arguments = invocation.words
        if program in _CHANGES_FOLDER:
            folders[-1] = _folder_after(folders[-1], arguments if program != "popd" else ["-"])
        elif program in ("source", ".") and invocation.words[-1].endswith("activate"):
            activation = f"{' '.join(invocation.words)} && "  # Later commands need this virtual environment.
        elif not after_pipe and program not in _CONTROL_WORDS:
            yield Command(_first_line(activation + " ".join(invocation.words)), own_status, folders[-1])
        after_pipe = invocation.operator == "|"


def commit_message(invocation: Invocation) -> str:
    """The message of a `git commit`, without trailers such as Co-authored-by. It is "" for any other command."""
    words = invocation.words
    if "git" not in words[:4] or "commit" not in words[:9] or "--dry-run" in words:
        return ""
    paragraphs = []
    arguments = map(_unquote, words[words.index("commit") + 1 :])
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
    target = _unquote(arguments[-1]) if arguments else "~"
    if target == "-":
        return "$OLDPWD"
    return target if target.startswith(("~", "$")) else posixpath.normpath(posixpath.join(folder, target))


def _inline_heredocs(script: str) -> str:
    """Turn each here-document into one quoted word, so that its lines are not read as commands."""
    parts, position = [], 0
    while opening := _HEREDOC.search(script, position):
        closing = re.compile(rf"^[ \t]*{opening['end']}(?=\)|$)", re.M).search(script, opening.end())
        if not closing:
            break
        body = shlex.quote(script[opening.end() : closing.start()])
        parts.append(script[position : opening.start()])
        position = closing.end()
        if opening["cat"] and (end := _SUBSTITUTION_END.match(script, position)):
            parts.append(body)
            position = end.end()
        else:
            parts.append(f"{opening['cat'] or ''} <<< {body}{opening['rest']}")
    return "".join(parts) + script[position:]


def _unquote(word: str) -> str:
    """Remove shell quoting. `shlex.split` would work too, but it is slow on long commit messages."""

    def inside(part: re.Match[str]) -> str:
        if part["double"] is not None:
            return re.sub(r'\\(["\\])', r"\1", part["double"])
        return part["single"] or part["escaped"] or ""

    return _QUOTED.sub(inside, word)
