"""The user's own Claude Code, run headless with their login."""

import json
import os
from contextlib import suppress
from typing import Any

from afterword._errors import UnavailableError
from afterword.backends.local.models.llm import Schema
from afterword.backends.local.models.program import ProgramModel, escape_mentions, unescape_mentions
from afterword.backends.local.settings import LocalSettings

_DEFAULT_MODEL = "sonnet"
# --safe-mode turns off hooks, plug-ins, MCP servers and CLAUDE.md. Unlike --bare, it keeps a subscription's login.
_ISOLATION = [
    "--safe-mode",
    "--tools=",
    "--strict-mcp-config",
    "--disable-slash-commands",
    "--no-session-persistence",
]
_VARIABLES = {
    "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",  # Otherwise it reads and sends any file that an @path names.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_RETRIES": "1",
}
# Prefixes of the variables that a hook inherits from the Claude Code session that ran it. They are removed, because the
# process that we start is not part of that session.
_PARENT_SESSION_PREFIXES = ("CLAUDECODE", "CLAUDE_PROJECT_DIR", "CLAUDE_CODE_SESSION", "CLAUDE_CODE_MESSAGING")


class ClaudeCodeModel(ProgramModel):
    default_window = 150_000
    login_advice = "Run `claude`, and log in."

    def __init__(self, model: str, settings: LocalSettings) -> None:
        self._model = model or _DEFAULT_MODEL
        super().__init__(f"claude-code:{self._model}", "claude", settings)

    def who_pays(self) -> str:
        if os.environ.get("ANTHROPIC_API_KEY"):
            return "ANTHROPIC_API_KEY is set, so Claude Code bills that key, and not a Claude plan."
        status: dict[str, Any] = {}
        with suppress(UnavailableError):
            status = _json_object(self._run(["auth", "status"], timeout=15).stdout)
        if status.get("loggedIn") is False:
            return f"Calls use Claude Code's account, which is not logged in. {self.login_advice}"
        if status.get("apiProvider", "firstParty") != "firstParty" or "key" in str(status.get("authMethod")).lower():
            return "Calls are billed to the API key or provider that Claude Code is set up with."
        return "Calls count against Claude Code's login: normally your plan's usage limits."

    def _environment(self) -> dict[str, str]:
        inherited = super()._environment().items()
        return {name: value for name, value in inherited if not name.startswith(_PARENT_SESSION_PREFIXES)} | _VARIABLES

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        arguments = ["--print", *_ISOLATION, f"--model={self._model}", "--effort=low", "--output-format=json"]
        arguments += ["--system-prompt", "Answer the request exactly as it asks."]
        if schema:
            arguments += ["--json-schema", json.dumps(schema)]
        finished = self._run(arguments, escape_mentions(prompt))
        if "unknown option" in finished.stderr:
            raise UnavailableError("This Claude Code is too old to run without its hooks. Run `claude update`.")
        result = _json_object(finished.stdout)
        if finished.code or result.get("is_error") or not result:  # Its `subtype` says "success" even on an error.
            status = result.get("api_error_status")
            raise self._failure(f"{result.get('result') or finished.stderr}" + (f" ({status})" if status else ""))
        structured = result.get("structured_output")
        if structured:
            return unescape_mentions(json.dumps(structured, ensure_ascii=False))
        return unescape_mentions(result.get("result") or "")


def _json_object(text: str) -> dict[str, Any]:
    """With `verbose` in the user's settings, Claude Code prints a list of events, of which the result is the last."""
    with suppress(ValueError, IndexError, RecursionError):
        value = json.loads(text)
        value = value[-1] if isinstance(value, list) else value
        if isinstance(value, dict):
            return value
    return {}
