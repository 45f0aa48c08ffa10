"""Claude Code."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from afterword._hosts.host import Host, InstalledHook, Table
from afterword._hosts.instructions import Instructions, down_to, read, rules_in
from afterword._types import Origin


class ClaudeCode(Host):
    title = "Claude Code"
    after_setup = "Restart Claude Code to load them."
    variable = "CLAUDE_CONFIG_DIR"
    folder_name = ".claude"
    hooks_name = "settings.json"
    mcp_name = ".claude.json"
    can_write_briefing = True
    events: Mapping[str, str] = {**Host.events, "PostToolUseFailure": "PostToolUse"}
    matchers: Mapping[str, str] = {"PostToolUse": "Bash|Read|Edit|MultiEdit|Write", "PostToolUseFailure": "Bash"}

    @property
    def mcp_file(self) -> Path:
        return (self.folder if os.environ.get(self.variable) else Path.home()) / self.mcp_name

    def starting_folder(self) -> str | None:
        return os.environ.get("CLAUDE_PROJECT_DIR")

    def instructions(self, folder: Path) -> Instructions:
        names, folders = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md"), [folder, *folder.parents]
        own = read((each / name for each in folders for name in names), imports=True)
        if not any(text for path, text in own.items() if path.parent != self.folder):
            own |= read((each / "AGENTS.md" for each in down_to(folder)), imports=True)
        for each in (self.folder, *(each / ".claude" for each in down_to(folder))):
            own |= rules_in(each / "rules", "*.md", unless="^paths:")
        return own | read([self.folder / "CLAUDE.md"], imports=True)

    def prompt_origin(self) -> Origin:
        is_unattended = os.environ.get("CLAUDE_CODE_SESSION_ATTENDED") == "0"  # as under `claude -p`
        return "script" if is_unattended else "user"

    def has_plugin(self, settings: Table) -> bool:
        plugins = settings.get("enabledPlugins")
        return isinstance(plugins, dict) and any(on for name, on in plugins.items() if name.startswith("afterword@"))

    def why_hooks_do_not_run(self, settings: Table, mcp: Table, hooks: Sequence[InstalledHook]) -> str | None:
        if settings.get("disableAllHooks"):
            return f"Claude Code runs no hooks. Remove disableAllHooks from {self.hooks_file}."
        return None


HOST = ClaudeCode()
