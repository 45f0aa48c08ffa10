"""Split a shell script into its commands, and tell what each of them runs. Nothing is executed or expanded."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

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
_QUOTED = re.compile(r"""'(?P<single>[^']*+)'|"(?P<double>(?:[^"\\]++|\\.)*+)"|\\(?P<escaped>.)""", re.S)
_MAX_SUBSHELL_DEPTH = 20
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# Words that may stand before the program.
_WRAPPERS = frozenset("! { do elif else env exec gtimeout if nice nohup sudo then time timeout until while".split())  # noqa: SIM905
# The word after one of these says what is run, as in `npm run lint` or `python -m pytest`.
RUNNERS = frozenset({"run", "exec", "-m", "x", "compose", "mod", "tool"})
# Programs that print text which they did not write. They have no subcommands.
VIEWERS = frozenset(
    """ack ag awk bat cat column cut diff dmesg egrep get-content grep head hexdump journalctl jq less more nl od rg sed
    select-string sort strings tac tail tee tr ugrep uniq xxd yq zcat""".split()  # noqa: SIM905
)
# With those, the programs whose first argument is data, and never says what they do.
UTILITIES = VIEWERS | frozenset(
    """[ [[ base64 basename cd chmod command cp date dirname du echo export false fd file find ln ls mkdir mktemp mv
    printf ps pwd readlink realpath rm set sleep source stat test touch tree true type wc where which xargs""".split()  # noqa: SIM905
)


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
                current.stdin = unquote(token[0])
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


def program_index(words: Sequence[str]) -> int:
    """Where the program stands, after assignments and wrappers as in `env FOO=1 timeout 5 make`."""
    for index, word in enumerate(words):
        is_wrappers_argument = index and (word[:1] == "-" or word[:1].isdigit())
        is_wrapper = word in _WRAPPERS or (word == "command" and "".join(words[index + 1 : index + 2])[:1] != "-")
        if not (is_wrapper or is_wrappers_argument or ASSIGNMENT.match(word)):
            return index
    return 0


def base_name(word: str) -> str:
    """A program's name without its folder."""
    return word.replace("\\", "/").rpartition("/")[2].strip("'\"").lower().removesuffix(".exe").removesuffix(".cmd")


def job_of(words: Sequence[str]) -> list[str]:
    """The program and the words that say what it does, as in `git add`, `npm run lint` or `python -m pytest`."""
    program, *arguments = words[program_index(words) :]
    job = [base_name(program)]
    for argument in () if job[0] in UTILITIES else arguments:
        is_named = (len(job) == 1 or job[-1] in RUNNERS) and re.fullmatch(r"[a-z][\w:-]*", argument)
        if not (is_named or (argument == "-m" and job[0].startswith("py"))):
            break
        job.append(argument)
    return job


def has_option(words: Sequence[str], option: str) -> bool:
    """`option` has no dashes. One of a single letter may stand among others, as in `-oP`."""
    for word in words:
        if word.startswith("-"):
            name = word.lstrip("-").partition("=")[0]
            is_cluster = len(option) == 1 and word[1:2] != "-" and name.isalnum()
            if name == option or (is_cluster and option in name):
                return True
    return False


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


def unquote(word: str) -> str:
    """Remove shell quoting. `shlex.split` would work too, but it is slow on long commit messages."""

    def inside(part: re.Match[str]) -> str:
        if part["double"] is not None:
            return re.sub(r'\\(["\\])', r"\1", part["double"])
        return part["single"] or part["escaped"] or ""

    return _QUOTED.sub(inside, word)
