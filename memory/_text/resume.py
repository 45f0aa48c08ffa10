"""The shell command that takes up a session again in its host."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

# Cursor's is not known. Each of these is as the program's own help gives it.
_COMMANDS = {
    "claude-code": "claude --resume {}",
    "codex": "codex resume {}",
    "copilot": "copilot --resume={}",
    "gemini": "gemini --resume {}",
    "opencode": "opencode --session {}",
}
# An id comes from a file, and must be neither a flag nor more than one word.
_PLAIN_ID = re.compile(r"\w[\w.-]*", re.ASCII)
# The reader puts a subagent's id before its parent's session id. Claude Code does not know the result.
_CLAUDE_SUBAGENT = re.compile(r".+-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def resume_command(host: str | None, session: str, transcript: Path | None, folder: Path | None) -> str | None:
    """None if the host's command is not known, or if the transcript that the host would need is gone."""
    if transcript and not is_on_disk(transcript):
        return None
    if host == "pi" and transcript and ".pi" in transcript.parts:  # omp writes the same format, in other folders.
        command = f"pi --session {shlex.quote(str(transcript))}"
    elif host in _COMMANDS and _PLAIN_ID.fullmatch(session) and not _CLAUDE_SUBAGENT.fullmatch(session):
        command = _COMMANDS[host].format(session)
    else:
        return None
    # Hosts look for a session among those of the current folder.
    with suppress(OSError):  # The name may be too long, or the folder another user's.
        if folder and folder.is_absolute() and folder.is_dir():
            return f"cd {shlex.quote(str(folder))} && {command}"
    return command


def is_on_disk(transcript: Path) -> bool:
    """A session in a database has the path DATABASE/SESSION_ID."""
    with suppress(OSError):
        return transcript.is_file() or transcript.parent.is_file()
    return False
