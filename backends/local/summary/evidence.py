"""Facts about a session that need no model: its request, edits and commits, and the commands that worked.

They are built up one message at a time and stored with the session, so a new turn takes no longer to add to a long
session than to a short one.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

from afterword._backend.tool_call import Command, ToolCall
from afterword._text.injected import answers_in
from afterword._text.revisions import Revision, revising_sentences
from afterword._text.secrets import MASK
from afterword._text.shell import RUNNERS
from afterword._text.strings import one_line, shorten
from afterword.backends.local.store.records import Message
from afterword.backends.local.summary.remedies import DANGEROUS, Attempts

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
# Wrappers and variable assignments before the program, as in `sudo FOO=1 make`.
_PREFIX = re.compile(r"""(?:(?:env|time|sudo|nice|timeout \w+|\w+=(?:"[^"]*"|'[^']*'|\S)*+)(?: |$))*+""")
_NOT_REPEATABLE = re.compile(
    r"""(?:^|[ ="'])(?:/|~|\.\./)                            # a path outside the project
      | [ ](?:--?help|-h|(?:--)?version|-V)$ | ^\S+[ ]-v$      # asks about the program
      | (?<![\w.-])(?:python[\d.]*|node|ruby|bash|sh|zsh)(?:$|[ ]-[ce]?(?:[ ]|$))  # runs an inline script""",
    re.X,
)
# Marks a command that was shortened or redacted, uses a variable, or has a backtick that would break its Markdown.
_UNUSABLE = re.compile(rf"[…$`]|{re.escape(MASK)}")
_PLAIN_WORD = re.compile(r"[a-z][\w:-]*")
_LONGEST_COMMAND = 100
_SESSIONS_FOR_COMMANDS = 40  # A command that none of these ran may well have been replaced.

T = TypeVar("T")
_REQUEST_CHARS, _REPLY_CHARS, _COMMIT_CHARS = 600, 1200, 1000
_MOST_COMMANDS, _MOST_FILES, _MOST_COMMITS, _MOST_REVISIONS = 100, 200, 30, 1000
_OUTSIDE_THE_PROJECT = re.compile(r"[/~\\]|\.\.|[A-Za-z]:")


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
    """A command that works here, with the number of `sessions` that ran it and a tool `call` in which it worked."""

    text: str
    sessions: int
    call: str


@lru_cache(maxsize=1024)
def spelling(command: Command) -> str | None:
    """The command as someone at the project's root would type it, or None if it is not worth repeating."""
    words = _without_prefix(command.text.rpartition("activate && ")[2]).split()
    if not words or words[0] in _GENERIC_PROGRAMS or _GENERIC_SUBCOMMANDS.intersection(words[1:2]):
        return None
    text = f"cd {command.folder} && {command.text}" if command.folder else command.text
    is_repeatable = not (_NOT_REPEATABLE.search(" ".join(words)) or command.folder.startswith(("/", "~", "$", "..")))
    return text if is_repeatable and len(text) <= _LONGEST_COMMAND and not _UNUSABLE.search(text) else None


def family(text: str) -> tuple[str, ...]:
    """What a command does, whatever its flags and files: `go test`, `npm run lint`, `pytest`."""
    program, *arguments = _without_prefix(text.rpartition(" && ")[2]).split() or [""]
    words = [program]
    for argument in arguments:
        names_the_job = words[-1] in RUNNERS or re.fullmatch(r"python[\d.]*|node|bash|sh|ruby", words[-1])
        if not (names_the_job or argument in RUNNERS or (len(words) == 1 and _PLAIN_WORD.fullmatch(argument))):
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
    recent = {text for uses in sessions_with_commands[:_SESSIONS_FOR_COMMANDS] for text in uses}

    chosen: dict[tuple[str, ...], KnownCommand] = {}
    for text, runs in sorted(history.items(), key=lambda entry: -len(entry[1])):
        worked = [use for use in runs if use.ok]
        failed = [use for use in runs if use.only_failed]
        mostly_failed = 2 * len(failed) > len(runs)
        stopped_working = all(use.only_failed for use in runs[:2])
        is_wrapped = any(text.endswith(f" {other.text}") for other in chosen.values())
        is_reliable = len(worked) >= at_least and text in recent and not (mostly_failed or stopped_working)
        if is_reliable and not is_wrapped and not DANGEROUS.search(text):
            chosen.setdefault(family(text), KnownCommand(text, len(runs), worked[0].call))
    return list(chosen.values())


def _without_prefix(text: str) -> str:
    return _PREFIX.sub("", text, count=1)


@dataclass
class Evidence:
    """What one session did. Times are ISO text where they are shown, and epoch seconds where they are compared."""

    first_day: str = ""
    last_day: str = ""
    request: str = ""
    opening: str = ""  # the start of what the user typed in the request, without anything pasted
    request_at: float | None = None
    last_reply: str = ""
    last_reply_at: float | None = None
    last_at: float | None = None
    commands: dict[str, CommandUse] = field(default_factory=dict)
    edits: dict[str, int] = field(default_factory=dict)
    commits: list[str] = field(default_factory=list)
    commit_count: int = 0
    pull_requests: list[str] = field(default_factory=list)
    last_prompt: str = ""  # the id of the last message that a person typed
    revisions: list[Revision] = field(default_factory=list)  # Read them with `Sessions.revisions`.
    attempts: Attempts = field(default_factory=Attempts)

    @property
    def stopped_mid_turn(self) -> bool:
        return self.last_at != self.last_reply_at

    @classmethod
    def from_json(cls, text: str | None) -> "Evidence":
        fields = json.loads(text or "{}")
        evidence = cls(**fields)
        evidence.commands = {name: CommandUse(**use) for name, use in vars(evidence)["commands"].items()}
        evidence.attempts = Attempts.from_json(fields.get("attempts", {}))
        return evidence

    def to_json(self) -> str:
        return json.dumps(vars(self), ensure_ascii=False, default=vars)

    def add(self, message: Message) -> None:
        """Take in one message or tool call. They may come out of order."""
        at, day = message.at.timestamp(), str(message.at.date())
        if not (message.call and self.first_day):  # A listing of sessions dates them by their messages too.
            self.first_day, self.last_day = min(self.first_day or day, day), max(self.last_day, day)
        if message.call:
            self._add_call(message.call, message.id)
            self.attempts.add(message.call, message.id, at)
        elif _is_request(message) and (self.request_at is None or at < self.request_at):
            self.request, self.request_at = shorten(message.text, _REQUEST_CHARS), at
        elif message.speaker == "assistant" and (self.last_reply_at is None or at >= self.last_reply_at):
            self.last_reply, self.last_reply_at = shorten(message.text, _REPLY_CHARS), at
        if message.by_person:
            speaker, sentences = message.speaker or "user", revising_sentences(message.text)
            self.revisions += [Revision(each, speaker, message.id, at, self.last_prompt) for each in sentences]
            self.revisions, self.last_prompt = self.revisions[-_MOST_REVISIONS:], message.id
        if not (message.call and message.call.pull_request):  # A host may record a link after the last reply.
            self.last_at = max(at, self.last_at or at)

    def _add_call(self, call: ToolCall, id: str) -> None:
        for command in call.commands:
            if text := spelling(command):
                use = self.commands.pop(text, CommandUse())
                if command.status == "ok":
                    use.ok, use.call = use.ok + 1, id
                elif command.status == "failed":
                    use.failed += 1
                else:
                    use.unknown += 1
                _put_last(self.commands, text, use, _MOST_COMMANDS)
        if call.kind == "edit" and call.status == "ok":
            for path in call.paths:
                if not _OUTSIDE_THE_PROJECT.match(path):
                    _put_last(self.edits, path, self.edits.pop(path, 0) + 1, _MOST_FILES)
        for commit in call.commits:
            # An amended commit keeps its subject, and replaces the original.
            others = [each for each in self.commits if subject(each) != subject(commit)]
            self.commit_count += len(others) + 1 - len(self.commits)
            self.commits = [*others, shorten(commit, _COMMIT_CHARS)][-_MOST_COMMITS:]
        if call.pull_request and call.pull_request not in self.pull_requests:
            self.pull_requests = [*self.pull_requests, call.pull_request][-_MOST_COMMITS:]


def subject(commit: str) -> str:
    return shorten(one_line(commit.partition("\n")[0]), 120)


def _is_request(message: Message) -> bool:
    """A script or another agent can set a session its task, but neither the host's text nor an answer does."""
    return message.is_prompt and message.speaker != "host" and not answers_in(message.text)


def _put_last(entries: dict[str, T], key: str, value: T, limit: int) -> None:
    """Add an entry at the end. If that exceeds the limit, drop the least recently used entry."""
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]
