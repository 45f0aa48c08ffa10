"""What search can find of a tool call: its commits, its failure, its commands and the files that it changed."""

import re
from typing import Literal, NamedTuple

from afterword._backend.tool_call import ToolCall
from afterword._text.strings import shorten

# Where a passage's words come from. `text` is a message or a note. An `action` is the rest of a tool call.
Source = Literal["text", "commit", "action"]

# Commands that only look around are most of an agent's calls, and say nothing about the project.
_LOOKS_AROUND = re.compile(
    r"""(?: \[+ | awk | cat | cd | cut | date | diff | echo | false | fd | file | find | grep | head | jq | ls | nl
          | printf | pwd | rg | sed | sleep | sort | stat | tail | tee | test | tr | tree | true | uniq | wc | which
          | xargs
          | git [ ] (?: add | blame | branch | commit | diff | grep | log | ls-files | rev-parse | show | status )
        ) (?:[ ]|$)""",
    re.X,
)
_TRAILER = re.compile(r"^[A-Z]\w+(?:-\w+)+: .*$", re.M)  # such as "Signed-off-by: …"
_ACTION_CHARS = 400


class ToolText(NamedTuple):
    source: Source
    text: str


def searchable_texts(call: ToolCall, label: str) -> list[ToolText]:
    """`label` is the text of the call's record, which ends with the error if the call failed."""
    if call.commits:
        return [ToolText("commit", f"Commit: {_without_trailers(message)}") for message in call.commits]
    action = label if call.status == "failed" else _what_was_done(call)
    return [ToolText("action", shorten(action, _ACTION_CHARS))] if action else []


def _what_was_done(call: ToolCall) -> str:
    if call.pull_request:
        return f"Opened pull request {call.pull_request}"
    if call.kind == "edit" and call.paths:
        return f"Edited {', '.join(call.paths)}"
    commands = [command for command in call.commands if not _LOOKS_AROUND.match(command.text)]
    return "\n".join(f"Ran {each.text}{' (failed)' if each.status == 'failed' else ''}" for each in commands)


def _without_trailers(message: str) -> str:
    subject, _, body = message.partition("\n")
    return f"{subject}\n{_TRAILER.sub('', body)}".strip()
