"""What differs between Claude Code and Codex."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Host:
    title: str
    variable: str
    folder_name: str
    hooks_name: str
    # Past either size, the host shows the model a preview and a file path instead.
    context_characters: int
    context_tokens: int
    after_setup: str

    @property
    def folder(self) -> Path:
        return Path(os.environ.get(self.variable) or Path.home() / self.folder_name).expanduser()

    @property
    def hooks_file(self) -> Path:
        return self.folder / self.hooks_name

    @property
    def mcp_file(self) -> Path:
        if self is CODEX:
            return self.folder / "config.toml"
        return (self.folder if os.environ.get(self.variable) else Path.home()) / ".claude.json"


CLAUDE_CODE = Host(
    "Claude Code", "CLAUDE_CONFIG_DIR", ".claude", "settings.json", 9_500, 9_500, "Restart Claude Code to load them."
)
CODEX = Host(
    "Codex", "CODEX_HOME", ".codex", "hooks.json", 9_000, 2_400, "Restart Codex, then trust the hooks with /hooks."
)
HOSTS = {"claude-code": CLAUDE_CODE, "codex": CODEX}

# Each event that we hook, with the timeout in seconds that `setup` gives it. Codex allows at most 3 for SessionEnd.
EVENT_TIMEOUTS = {"SessionStart": 15, "UserPromptSubmit": 15, "Stop": 15, "PreCompact": 15, "SessionEnd": 3}
