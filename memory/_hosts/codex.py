"""Codex."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from afterword._hosts.host import Event, Host, InstalledHook, Table
from afterword._hosts.instructions import Instructions, down_to, read

_INSTRUCTION_BYTES = 32_768  # A project's files share these.


class Codex(Host):
    title = "Codex"
    after_setup = "Restart Codex, then trust the hooks with /hooks."
    variable = "CODEX_HOME"
    folder_name = ".codex"
    hooks_name = "hooks.json"
    mcp_name = "config.toml"
    mcp_key = "mcp_servers"
    matchers: Mapping[str, str] = {"PostToolUse": "Bash|Edit|Write"}  # It reads files with commands.
    context_characters = 9_000
    context_tokens = 2_400
    can_write_briefing = True

    def is_for_itself(self, event: Event) -> bool:
        """The agent that writes Codex's own memories fires hooks too. It works in their folder."""
        folder, memories = Path(str(event.get("cwd"))).resolve(), (self.folder / "memories").resolve()
        return folder.is_relative_to(memories)

    def instructions(self, folder: Path) -> Instructions:
        found, room = Instructions(), _INSTRUCTION_BYTES
        for each in (self.folder, *down_to(folder)):
            both = read([each / "AGENTS.override.md", each / "AGENTS.md"])
            found |= dict.fromkeys(both, "")
            if path := next((path for path, text in both.items() if text), None):
                found[path] = both[path].encode()[:room].decode(errors="ignore")
                room -= 0 if each == self.folder else len(found[path].encode())
        return found

    def server_entry(self, command: str, arguments: list[str], variables: list[str]) -> Table:
        """Codex hands a server only the variables that its entry names."""
        return {"command": command, "args": arguments, "env_vars": variables}

    def why_hooks_do_not_run(self, settings: Table, mcp: Table, hooks: Sequence[InstalledHook]) -> str | None:
        if mcp.get("features", {}).get("hooks") is False:
            return f"Codex runs no hooks. Remove `hooks = false` from [features] in {self.mcp_file}."
        states = mcp.get("hooks", {}).get("state", {})
        untrusted = [hook.event for hook in hooks if not self._is_trusted(hook, states)]
        if not untrusted:
            return None
        which = "the hooks" if len(untrusted) == len(hooks) else ", ".join(untrusted)
        return f"Codex has not been told to trust {which}. Start Codex, and trust them with /hooks."

    def _is_trusted(self, hook: InstalledHook, states: Table) -> bool:
        """Codex keeps a hash of each hook that the user has trusted, under the hook's place in its file."""
        event = re.sub(r"(?<=.)(?=[A-Z])", "_", hook.event).lower()
        files = (self.hooks_file, self.folder.resolve() / self.hooks_name)
        keys = [f"{file}:{event}:{hook.group_index}:{hook.hook_index}" for file in files]
        state: Table = next((states[key] for key in keys if key in states), {})
        if state.get("enabled") is False or "trusted_hash" not in state:
            return False
        if hook.fields.keys() != {"type", "command", "timeout"} or hook.group.keys() - {"matcher"} != {"hooks"}:
            return True  # The user has edited it, and how Codex hashes other fields is not known.
        identity = {**hook.group, "event_name": event, "hooks": [{**hook.fields, "async": False}]}
        text = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        return bool(state["trusted_hash"] == f"sha256:{hashlib.sha256(text.encode()).hexdigest()}")


HOST = Codex()
