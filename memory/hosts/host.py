"""What Afterword needs to know about a coding agent. The defaults are the conventions that most hosts share.

To add a host, add a module that subclasses `Host` and names an instance of it `HOST`, and list it in `HOST_NAMES`.
"""

import os
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from afterword._session.context import Context, Delivery
from afterword._text.ids import short_id
from afterword._text.strings import estimate_tokens, one_line, printable, shorten
from afterword._types import Origin
from afterword.hosts.instructions import Instructions

Event = Mapping[str, Any]
Table = MutableMapping[str, Any]

TURN_EVENTS = ("SessionStart", "UserPromptSubmit", "Stop", "PreCompact", "SessionEnd")
SHARED_EVENTS = (*TURN_EVENTS, "PostToolUse", "SubagentStart")
_MOST_NAMED_HITS = 3
_QUOTED_CHARS = 80  # for all the hits together


class InstalledHook(NamedTuple):
    """One of our hooks in a host's file. `group` is the entry of the event's list that holds it, or is the hook."""

    event: str
    group_index: int
    hook_index: int
    group: Table
    fields: Table


class Host:
    title: str
    after_setup: str
    # The host's folder is named by this environment variable, or else has this name in the home folder.
    variable: str
    folder_name: str
    hooks_name: str
    mcp_name: str
    mcp_key = "mcpServers"
    allows_comments = False
    # Each event that we hook, by the host's name for it, and which of `SHARED_EVENTS` it is.
    events: Mapping[str, str] = {name: name for name in SHARED_EVENTS}
    # The tools whose calls are hooked, by event. No hook comes before a call: none could be heard without denying it.
    matchers: Mapping[str, str] = {"PostToolUse": "Bash|Read|Edit|Write"}
    # Past either size, a host may cut the context or show the model only a preview.
    context_characters = 9_500
    context_tokens = 9_500
    briefs_with_first_prompt = False
    # False if each SessionStart replaces the context of the one before. A resumed session needs all of it again.
    keeps_starting_context = True
    can_write_briefing = False

    @property
    def folder(self) -> Path:
        return Path(os.environ.get(self.variable) or Path.home() / self.folder_name).expanduser()

    @property
    def hooks_file(self) -> Path:
        return self.folder / self.hooks_name

    @property
    def mcp_file(self) -> Path:
        return self.folder / self.mcp_name

    def starting_folder(self) -> str | None:
        """Where the session began, if the host tells its hooks."""
        return None

    def normalised(self, event: Event) -> Event:
        """The event with `hook_event_name` and `session_id`, if the host gives those in another way."""
        return event

    def instructions(self, folder: Path) -> Instructions:
        """The instruction files that the host loads when a session starts in this folder."""
        return {}

    def tool_output(self, event: Event) -> str:
        response = event.get("tool_response")
        parts = [response.get("stdout"), response.get("stderr")] if isinstance(response, dict) else [response]
        return "\n".join(part for part in (event.get("error"), *parts) if part and isinstance(part, str))

    def prompt(self, event: Event) -> str:
        return str(event.get("prompt") or "")

    def prompt_origin(self) -> Origin:
        return "user"

    def reply(self, event: Event) -> str:
        """The final reply, if the event has it. It is stored only if the transcript turns out not to."""
        return str(event.get("last_assistant_message") or "")

    def transcript(self, event: Event) -> str:
        path = event.get("transcript_path")
        return str(Path(path).expanduser().absolute()) if path and isinstance(path, str) else ""

    def is_for_itself(self, event: Event) -> bool:
        """Whether the event comes from work that the host does for its own ends."""
        return False

    def fits(self, block: str) -> bool:
        return len(block) <= self.context_characters and estimate_tokens(block) <= self.context_tokens

    def warning(self, text: str) -> Mapping[str, object]:
        """The output that shows the user a line. They do not see what a hook writes to stderr."""
        return {"systemMessage": text}

    def output(self, event: Event, context: str, notice: str) -> Mapping[str, object]:
        """`context` is for the model, and `notice` is for the user."""
        for_model = {"hookEventName": event["hook_event_name"], "additionalContext": context}
        return {"hookSpecificOutput": for_model, "systemMessage": notice}

    def delivery(self, prompt: str) -> Delivery:
        return Delivery(fits=self.fits, whole_briefing=not (prompt or self.keeps_starting_context))

    def output_for(self, event: Event, contexts: Sequence[Context], hint: str = "") -> dict[str, object]:
        """The user is told the `hint` and the contexts' notices, but not again for each subagent."""
        text = "\n\n".join(each.text for each in contexts if each.text)
        output = dict(self.output(event, text, _notice(contexts))) if text else {}
        for notice in filter(None, [hint, *(each.notice for each in contexts if not event.get("agent_id"))]):
            for field, line in self.warning(f"Afterword: {notice}").items():
                output[field] = "\n\n".join(map(str, filter(None, [output.get(field), line])))
        return output

    def hook_entry(self, event: str, command: str, seconds: int) -> Table:
        """What `setup` adds to the event's list."""
        return {**self._matcher(event), "hooks": [{"type": "command", "command": command, "timeout": seconds}]}

    def finish_hooks_file(self, settings: Table) -> None:
        """Called after `setup` has added or removed the hooks."""

    def server_entry(self, command: str, arguments: list[str], variables: list[str]) -> Table:
        """`variables` are those that Afterword reads."""
        return {"type": "stdio", "command": command, "args": arguments}

    def has_plugin(self, settings: Table) -> bool:
        """Whether Afterword's plug-in for this host is enabled. `settings` is the content of the hooks' file."""
        return False

    def why_hooks_do_not_run(self, settings: Table, mcp: Table, hooks: Sequence[InstalledHook]) -> str | None:
        """For `doctor`: what keeps the host from running installed hooks, and the fix. `mcp` is its other file."""
        return None

    def _matcher(self, event: str) -> dict[str, str]:
        return {"matcher": self.matchers[event]} if event in self.matchers else {}


def _notice(contexts: Sequence[Context]) -> str:
    """The line that tells the user what has been added to the model's context."""
    hits = [hit for context in contexts for hit in context.hits]
    named = hits[:_MOST_NAMED_HITS]
    parts = ["the briefing"] if any(context.has_briefing for context in contexts) else []
    parts += [f"{short_id(hit.id)} “{shorten(one_line(hit.text), _QUOTED_CHARS // len(named))}”" for hit in named]
    more = f" and {len(hits) - len(named)} more" if len(hits) > len(named) else ""
    return printable(f"Afterword added {', '.join(parts)}{more}")
