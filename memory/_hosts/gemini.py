"""Gemini CLI."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from afterword._hosts.host import Event, Host, InstalledHook, Table
from afterword._hosts.instructions import Instructions, down_to, read
from afterword._text.injected import FENCE_TAG

_EVENTS = {
    "SessionStart": "SessionStart",
    "BeforeAgent": "UserPromptSubmit",
    "AfterAgent": "Stop",
    "PreCompress": "PreCompact",
    "SessionEnd": "SessionEnd",
    "AfterTool": "PostToolUse",  # There is no event for a subagent's start.
}
_MENTIONED_FILES = "\n--- Content from referenced files ---"
_NO_REPLY = "[no response text]"
_WIDE_BRACKETS = str.maketrans("<>", "＜＞")
_ABOUT_BRACKETS = "Angle brackets are shown full-width (＜ ＞) here. In commands and code, type the ASCII ones."


class Gemini(Host):
    title = "Gemini CLI"
    after_setup = "Restart Gemini CLI to load them."
    variable = "GEMINI_CLI_HOME"
    folder_name = ".gemini"
    hooks_name = mcp_name = "settings.json"
    allows_comments = True
    events: Mapping[str, str] = _EVENTS
    # With the trigger "auto", PreCompress fires before every request, compaction or not.
    matchers: Mapping[str, str] = {
        "PreCompress": "manual",
        "AfterTool": "run_shell_command|read_file|write_file|replace",
    }
    # Gemini ignores the context of SessionStart after /clear. In a headless run it puts it in front of the prompt, and
    # then drops that prompt when the session is resumed.
    briefs_with_first_prompt = True

    @property
    def folder(self) -> Path:
        """The variable stands for the home folder, not for Gemini's own."""
        return Path(os.environ.get(self.variable) or Path.home()).expanduser() / self.folder_name

    def instructions(self, folder: Path) -> Instructions:
        return read((each / "GEMINI.md" for each in (self.folder, *down_to(folder))), imports=True)

    def tool_output(self, event: Event) -> str:
        response = event.get("tool_response")
        shown = response.get("returnDisplay") if isinstance(response, dict) else ""
        # In a terminal, what is displayed is a list of coloured lines.
        return (
            shown
            if isinstance(shown, str)
            else re.sub(r"^Output: ", "", str(event["tool_response"].get("llmContent")), flags=re.M)
        )

    def prompt(self, event: Event) -> str:
        return super().prompt(event).partition(_MENTIONED_FILES)[0]

    def reply(self, event: Event) -> str:
        """The event joins all that the model said during the turn."""
        everything = str(event.get("prompt_response") or "").strip()
        return "" if everything == _NO_REPLY else everything

    def output(self, event: Event, context: str, notice: str) -> Mapping[str, object]:
        """Gemini turns `<` and `>` into entities but leaves `&`, so nobody could tell `2>&1` or `&gt;` afterwards."""
        has_brackets = re.search("[<>]", re.sub(f"</?{FENCE_TAG}>", "", context))
        context = context.translate(_WIDE_BRACKETS)
        return super().output(event, f"{_ABOUT_BRACKETS}\n{context}" if has_brackets else context, notice)

    def hook_entry(self, event: str, command: str, seconds: int) -> Table:
        hook = {"name": "afterword", "type": "command", "command": command, "timeout": seconds * 1000}
        return {"hooks": [hook], **self._matcher(event)}

    def server_entry(self, command: str, arguments: list[str], variables: list[str]) -> Table:
        return {"command": command, "args": arguments}

    def why_hooks_do_not_run(self, settings: Table, mcp: Table, hooks: Sequence[InstalledHook]) -> str | None:
        config = settings.get("hooksConfig", {})
        if config.get("enabled") is False or "afterword" in config.get("disabled", []):
            return f"Gemini CLI has them turned off. Change hooksConfig in {self.hooks_file}."
        return None


HOST = Gemini()
