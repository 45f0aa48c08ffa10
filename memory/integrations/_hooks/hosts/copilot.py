"""GitHub Copilot CLI. Hooks that are registered under Claude Code's event names get Claude Code's fields."""

import re
import time
from collections.abc import Mapping
from pathlib import Path

from afterword.integrations._hooks.host import Event, Host, Table

_MOST_WAIT_SECONDS = 2
_TAIL_BYTES = 16_000
_TIMESTAMP = re.compile(rb'"timestamp": ?"([^"]+)"')


class Copilot(Host):
    title = "Copilot CLI"
    after_setup = "Restart Copilot CLI to load them."
    variable = "COPILOT_HOME"
    folder_name = ".copilot"
    hooks_name = "hooks/afterword.json"
    mcp_name = "mcp-config.json"
    keeps_starting_context = False

    def reply(self, event: Event) -> str:
        """Only the transcript has the reply, and Copilot writes to it about a tenth of a second late.

        Until the file has reached the time of this event, it may still end with the reply before.
        """
        path, at = event.get("transcript_path"), event.get("timestamp")
        if isinstance(path, str) and isinstance(at, str):
            give_up = time.monotonic() + _MOST_WAIT_SECONDS
            while not _has_reached(Path(path), at) and time.monotonic() < give_up:
                time.sleep(0.02)
        return super().reply(event)

    def output(self, event: Event, context: str, notice: str) -> Mapping[str, object]:
        """Copilot's output has no field for a message to the user."""
        return {"additionalContext": context}

    def hook_entry(self, event: str, command: str, seconds: int) -> Table:
        return {"type": "command", "command": command, "timeoutSec": seconds}

    def finish_hooks_file(self, settings: Table) -> None:
        if "hooks" in settings:
            settings.setdefault("version", 1)
        else:
            settings.pop("version", None)

    def server_entry(self, command: str, arguments: list[str]) -> Table:
        return {"type": "local", "command": command, "args": arguments, "tools": ["*"]}


def _has_reached(transcript: Path, at: str) -> bool:
    """Both times are in UTC and in one format, so they can be compared as text."""
    try:
        with transcript.open("rb") as binary:
            binary.seek(max(transcript.stat().st_size - _TAIL_BYTES, 0))
            return any(stamp >= at.encode() for stamp in _TIMESTAMP.findall(binary.read(_TAIL_BYTES)))
    except OSError:
        return False


HOST = Copilot()
