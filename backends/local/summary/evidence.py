"""Facts about a session that are gathered without a model, such as its request, commands, edits and commits.

They are built up one message at a time and stored with the session, so a new turn takes no longer to add to a long
session than to a short one.
"""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from afterword._backend.tool_call import ToolCall
from afterword._text.injected import answers_in
from afterword._text.strings import one_line, shorten
from afterword.backends.local.store.records import Message
from afterword.backends.local.summary.commands import CommandUse, spelling

T = TypeVar("T")
_REQUEST_CHARS, _REPLY_CHARS, _COMMIT_CHARS = 600, 1200, 1000
_MOST_COMMANDS, _MOST_FILES, _MOST_COMMITS = 100, 200, 30
_OUTSIDE_THE_PROJECT = re.compile(r"[/~\\]|\.\.|[A-Za-z]:")


@dataclass
class Evidence:
    """Times are ISO text where they are shown, and epoch seconds where they are compared."""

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

    @property
    def stopped_mid_turn(self) -> bool:
        return self.last_at != self.last_reply_at

    @classmethod
    def from_json(cls, text: str | None) -> "Evidence":
        evidence = cls(**json.loads(text or "{}"))
        evidence.commands = {name: CommandUse(**use) for name, use in vars(evidence)["commands"].items()}
        return evidence

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    def add(self, message: Message) -> None:
        """Messages may come out of order, since the hooks' worker reads tool calls apart from the turns."""
        at, day = message.at.timestamp(), str(message.at.date())
        self.first_day, self.last_day = min(self.first_day or day, day), max(self.last_day, day)
        if message.call:
            self._add_call(message.call, message.id)
        elif _is_request(message) and (self.request_at is None or at < self.request_at):
            self.request, self.request_at = shorten(message.text, _REQUEST_CHARS), at
        elif message.speaker == "assistant" and (self.last_reply_at is None or at >= self.last_reply_at):
            self.last_reply, self.last_reply_at = shorten(message.text, _REPLY_CHARS), at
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
