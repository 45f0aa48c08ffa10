"""The user's own Codex, run headless with their login.

Its config.toml stays in force. Ignoring it would drop a custom provider, and send text to a service that the user did
not choose.
"""

import json
import os
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from afterword._errors import UnavailableError
from afterword.backends.local.models.llm import Schema
from afterword.backends.local.models.program import ProgramModel
from afterword.backends.local.settings import LocalSettings

# Codex cannot be run with no tools at all. Those that remain can change nothing in the read-only sandbox.
_ISOLATION = ["--skip-git-repo-check", "--ephemeral", "--sandbox=read-only"]
_OVERRIDES = [
    'approval_policy="never"',
    'web_search="disabled"',
    'model_reasoning_effort="low"',
    "notify=[]",
    "agents.enabled=false",
    "skills.include_instructions=false",
    "include_environment_context=false",
    "include_permissions_instructions=false",
]
_UNWANTED_FEATURES = """hooks codex_hooks shell_tool unified_exec apps plugins image_generation view_image goals
    sleep_tool tool_suggest memories browser_use computer_use unbounded_connection_retries"""


class CodexModel(ProgramModel):
    default_window = 150_000
    login_advice = "Run `codex login`."

    def __init__(self, model: str, settings: LocalSettings) -> None:
        super().__init__(f"codex:{model}" if model else "codex", "codex", settings)
        self._model = model

    def who_pays(self) -> str:
        provider = _user_config().get("model_provider", "openai")
        if provider != "openai":
            return f"Calls go to the provider that Codex is set up with, {provider}."
        if os.environ.get("CODEX_API_KEY"):
            return "CODEX_API_KEY is set, so Codex bills that key, and not a ChatGPT plan."
        with suppress(UnavailableError):
            status = self._run(["login", "status"], timeout=15)
            if status.code:
                return f"Calls use Codex's account, which is not logged in. {self.login_advice}"
            if "api key" in (status.stdout + status.stderr).lower():
                return "Calls are billed to the API key that Codex is logged in with."
        return "Calls count against the Codex usage limits of your ChatGPT plan."

    @cached_property
    def _features_to_disable(self) -> list[str]:
        """The unwanted features that the installed Codex has. It exits with an error if given one that it lacks."""
        listing = self._run(["features", "list"], timeout=30)
        if listing.code:
            raise self._failure(listing.stderr)
        known = {line.split()[0] for line in listing.stdout.splitlines() if line.strip()}
        return [name for name in _UNWANTED_FEATURES.split() if name in known]

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        with tempfile.TemporaryDirectory(prefix="afterword-") as folder:
            instructions, schema_file = Path(folder, "instructions.md"), Path(folder, "schema.json")
            instructions.write_text("Answer the request exactly as it asks. Use no tools.", encoding="utf-8")
            server_names = _user_config().get("mcp_servers", {})
            servers = ", ".join(f"{json.dumps(name)}={{enabled=false}}" for name in server_names)
            overrides = [*_OVERRIDES, f"model_instructions_file={json.dumps(str(instructions))}"]
            overrides.append(f"mcp_servers={{{servers}}}")
            arguments = ["exec", "--json", *_ISOLATION, *(f"--config={override}" for override in overrides)]
            arguments += [f"--disable={name}" for name in self._features_to_disable]
            if self._model:
                arguments.append(f"--model={self._model}")
            if schema:
                schema_file.write_text(json.dumps(schema), encoding="utf-8")
                arguments.append(f"--output-schema={schema_file}")
            finished = self._run([*arguments, "-"], prompt)

        reply = failure = ""
        for event in _events(finished.stdout):
            if event.get("type") == "item.completed" and event["item"].get("type") == "agent_message":
                reply = event["item"]["text"]
            elif event.get("type") == "turn.failed":
                failure = event["error"]["message"]
        if finished.code or failure:
            raise self._failure(failure or finished.stderr)
        return reply


def _user_config() -> dict[str, Any]:
    path = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex").expanduser() / "config.toml"
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:  # Without it, we could not turn off the MCP servers that it names.
        raise UnavailableError(f"{path} cannot be read ({error}). Repair it, so that Codex can be run.") from None


def _events(output: str) -> Iterator[dict[str, Any]]:
    for line in output.split("\n"):
        with suppress(ValueError, RecursionError):
            event = json.loads(line)
            if isinstance(event, dict):
                yield event
