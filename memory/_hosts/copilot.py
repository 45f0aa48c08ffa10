"""GitHub Copilot CLI. Hooks that are registered under Claude Code's event names get Claude Code's fields."""

from collections.abc import Mapping
from pathlib import Path

from afterword._hosts.host import SHARED_EVENTS, Event, Host, Table
from afterword._hosts.instructions import Instructions, down_to, read, rules_in

_NOT_FOR_ALL_FILES = r"""\A(?![\s\S]*^applyTo: *["']?\*\*(?:/\*)?["']?\s*$)"""


class Copilot(Host):
    title = "Copilot CLI"
    after_setup = "Restart Copilot CLI to load them."
    variable = "COPILOT_HOME"
    folder_name = ".copilot"
    hooks_name = "hooks/afterword.json"
    mcp_name = "mcp-config.json"
    keeps_starting_context = False
    # With a capital, the event of a subagent's start never fires.
    events: Mapping[str, str] = {name.replace("Subagent", "subagent"): name for name in SHARED_EVENTS}

    def normalised(self, event: Event) -> Event:
        if "hook_event_name" in event or "agentId" not in event:
            return event
        ids = {"session_id": event.get("sessionId"), "agent_id": event["agentId"]}
        return {**event, **ids, "hook_event_name": "subagentStart"}

    def instructions(self, folder: Path) -> Instructions:
        top = down_to(folder)[0]
        shared = (each / name for each in down_to(folder) for name in ("AGENTS.md", "CLAUDE.md", "GEMINI.md"))
        return {
            **read(shared),
            **read([self.folder / "copilot-instructions.md", top / ".github/copilot-instructions.md"], imports=True),
            **rules_in(top / ".claude/rules", "*.md", unless="^paths:"),
            **rules_in(top / ".github/instructions", "*.instructions.md", unless=_NOT_FOR_ALL_FILES),
        }

    def tool_output(self, event: Event) -> str:
        result = event.get("tool_result")
        return str(result.get("text_result_for_llm") or "") if isinstance(result, dict) else ""

    def transcript(self, event: Event) -> str:
        """Only the event at the end of a turn names it."""
        return super().transcript(event) or str(self.folder / "session-state" / event["session_id"] / "events.jsonl")

    def warning(self, text: str) -> Mapping[str, object]:
        return {"additionalContext": f"Please tell the user: {text}"}

    def output(self, event: Event, context: str, notice: str) -> Mapping[str, object]:
        """Copilot's output has no field for a message to the user."""
        return {"additionalContext": context}

    def hook_entry(self, event: str, command: str, seconds: int) -> Table:
        return {"type": "command", **self._matcher(event), "command": command, "timeoutSec": seconds}

    def finish_hooks_file(self, settings: Table) -> None:
        if "hooks" in settings:
            settings.setdefault("version", 1)
        else:
            settings.pop("version", None)

    def server_entry(self, command: str, arguments: list[str], variables: list[str]) -> Table:
        return {"type": "local", "command": command, "args": arguments, "tools": ["*"]}


HOST = Copilot()
