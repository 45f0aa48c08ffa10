"""Pick out the commands that are specific to a project, such as those that build and test it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from afterword._backend.tool_call import Command
from afterword._text.secrets import MASK

# Programs that only inspect or move files, or that work the same way in every project.
_GENERIC_PROGRAMS = frozenset(
    """. : [ [[ { } ag awk base64 basename bat break cat chmod chown cmp column command continue cp curl cut date df
    diff dirname du echo env eval exit export false fd file find gh git glab grep head hexdump id jq kill killall less
    ln ls lsof man mkdir mktemp mv nl od open perl pgrep pkill popd printenv printf ps pushd pwd read readlink realpath
    return rg rm rmdir sed set sleep sort source stat tail tar tee test touch tr trap tree true type uname uniq unset
    unzip wait wc wget whereis which whoami xargs xxd yq""".split()  # noqa: SIM905
)
# Words that mark a command as generic when they come second, as in `docker ps` or `xargs grep`.
_GENERIC_SUBCOMMANDS = frozenset(
    """cat describe diff doc env find get gh git grep help info inspect list log logs ls ps read rg search show status
    tree version view which why""".split()  # noqa: SIM905
)
# The word after one of these says what is run, as in `npm run lint` or `python -m pytest`.
_RUNNERS = frozenset({"run", "exec", "-m", "x", "compose", "mod", "tool"})
# Wrappers and variable assignments before the program, as in `sudo FOO=1 make`.
_PREFIX = re.compile(r"""(?:(?:env|time|sudo|nice|timeout \w+|\w+=(?:"[^"]*"|'[^']*'|\S)*+)(?: |$))*+""")
_NOT_REPEATABLE = re.compile(
    r"""(?:^|[ ="'])(?:/|~|\.\./)                            # a path outside the project
      | [ ](?:--?help|-h|(?:--)?version|-V)$ | ^\S+[ ]-v$      # asks about the program
      | \b(?:python[\d.]*|node|ruby|bash|sh|zsh)(?:$|[ ]-[ce]?(?:[ ]|$))  # runs a script that is given inline""",
    re.X,
)
# Marks a command that was shortened or redacted, uses a variable, or has a backtick that would break its Markdown.
_UNUSABLE = re.compile(rf"[…$`]|{re.escape(MASK)}")
# Commands with these words are never suggested, even if they worked.
_DANGEROUS = re.compile(
    r"\b(?:destroy|delete|drop\w*|prune|purge|reset|rmi?|publish|deploy|force|auto-approve|prod\w*)\b"
)
_PLAIN_WORD = re.compile(r"[a-z][\w:-]*")
_LONGEST = 100
_RECENT_SESSIONS = 40  # A command that none of these ran may well have been replaced.


@dataclass
class CommandUse:
    """The outcomes of one exact command in one session. `call` is the id of a tool call in which it worked."""

    ok: int = 0
    failed: int = 0
    unknown: int = 0
    call: str = ""

    @property
    def only_failed(self) -> bool:
        return not (self.ok or self.unknown)


@dataclass(frozen=True)
class KnownCommand:
    """`sessions` is the number of sessions that ran the command, and `call` is a tool call in which it worked."""

    text: str
    sessions: int
    call: str


def spelling(command: Command) -> str | None:
    """The command as someone at the project's root would type it, or None if it is not worth repeating."""
    words = _without_prefix(command.text.rpartition("activate && ")[2]).split()
    if not words or words[0] in _GENERIC_PROGRAMS or _GENERIC_SUBCOMMANDS.intersection(words[1:2]):
        return None
    text = f"cd {command.folder} && {command.text}" if command.folder else command.text
    is_repeatable = not (_NOT_REPEATABLE.search(" ".join(words)) or command.folder.startswith(("/", "~", "$", "..")))
    return text if is_repeatable and len(text) <= _LONGEST and not _UNUSABLE.search(text) else None


def family(text: str) -> tuple[str, ...]:
    """What a command does, whatever its flags and files: `go test`, `npm run lint`, `pytest`."""
    program, *arguments = _without_prefix(text.rpartition(" && ")[2]).split() or [""]
    words = [program]
    for argument in arguments:
        names_the_job = words[-1] in _RUNNERS or re.fullmatch(r"python[\d.]*|node|bash|sh|ruby", words[-1])
        if not (names_the_job or argument in _RUNNERS or (len(words) == 1 and _PLAIN_WORD.fullmatch(argument))):
            break
        words.append(argument)
    return tuple(words)


def known_commands(sessions: Sequence[Mapping[str, CommandUse]], *, at_least: int) -> list[KnownCommand]:
    """The commands that worked in `at_least` sessions, most common first, and only one of each family.

    `sessions` must be ordered newest first.
    """
    history: defaultdict[str, list[CommandUse]] = defaultdict(list)
    for uses in sessions:
        for text, use in uses.items():
            history[text].append(use)
    sessions_with_commands = [uses for uses in sessions if uses]
    recent = {text for uses in sessions_with_commands[:_RECENT_SESSIONS] for text in uses}

    chosen: dict[tuple[str, ...], KnownCommand] = {}
    for text, runs in sorted(history.items(), key=lambda entry: -len(entry[1])):
        worked = [use for use in runs if use.ok]
        failed = [use for use in runs if use.only_failed]
        mostly_failed = 2 * len(failed) > len(runs)
        stopped_working = all(use.only_failed for use in runs[:2])
        is_wrapped = any(text.endswith(f" {other.text}") for other in chosen.values())
        is_reliable = len(worked) >= at_least and text in recent and not (mostly_failed or stopped_working)
        if is_reliable and not is_wrapped and not _DANGEROUS.search(text):
            chosen.setdefault(family(text), KnownCommand(text, len(runs), worked[0].call))
    return list(chosen.values())


def _without_prefix(text: str) -> str:
    return _PREFIX.sub("", text, count=1)
