"""Language models that are programs, which read a prompt, print a reply and exit: any command, Claude Code or Codex."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from afterword._backend.contract import BackendContext
from afterword._errors import ConfigError, UnavailableError
from afterword._system import limits
from afterword._system.cached import cached_property
from afterword._text.injected import WORKER_VARIABLE
from afterword._text.server_errors import cause_of
from afterword._text.strings import one_line, shorten
from afterword.backends.local.models.llm import LanguageModel, Schema

_OUR_KEYS = ("AFTERWORD_MODEL_API_KEY", "HINDSIGHT_API_TOKEN")  # They are for other servers than the program's.

_CLAUDE_DEFAULT_MODEL = "sonnet"
# --safe-mode turns off hooks, plug-ins, MCP servers and CLAUDE.md. Unlike --bare, it keeps a subscription's login.
_CLAUDE_ISOLATION = [
    "--safe-mode",
    "--tools=",
    "--strict-mcp-config",
    "--disable-slash-commands",
    "--no-session-persistence",
]
_CLAUDE_VARIABLES = {
    "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",  # Otherwise it reads and sends any file that an @path names.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_RETRIES": "1",
}
# Prefixes of the variables that a hook inherits from the Claude Code session that ran it. They are removed, because the
# process that we start is not part of that session.
_PARENT_SESSION_PREFIXES = ("CLAUDECODE", "CLAUDE_PROJECT_DIR", "CLAUDE_CODE_SESSION", "CLAUDE_CODE_MESSAGING")

# Codex cannot be run with no tools at all. Those that remain can change nothing in the read-only sandbox.
_CODEX_ISOLATION = ["--skip-git-repo-check", "--ephemeral", "--sandbox=read-only"]
_CODEX_OVERRIDES = [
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


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str


class ProgramModel(LanguageModel):
    """Runs one child at a time, in an empty folder, so that no project's settings or instructions apply."""

    is_metered = True

    def __init__(self, name: str, program: str, context: BackendContext) -> None:
        super().__init__(name, context)
        self._program = program

    def check_installed(self) -> None:
        self._path()

    def _environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in _OUR_KEYS}
        return inherited | {WORKER_VARIABLE: "1"}

    def _run(self, arguments: Sequence[str], stdin: str = "", *, timeout: float | None = None) -> Finished:
        timeout = timeout or self._settings.model_timeout_seconds
        stdout, stderr = bytearray(), bytearray()
        with self._child(arguments) as child:
            # Threads, because a child that neither reads nor exits must not block us past the deadline.
            pipes = [
                threading.Thread(target=_write, args=(child.stdin, stdin.encode()), daemon=True),
                threading.Thread(target=_read, args=(child.stdout, stdout), daemon=True),
                threading.Thread(target=_read, args=(child.stderr, stderr), daemon=True),
            ]
            for pipe in pipes:
                pipe.start()
            try:
                child.wait(timeout)
            except subprocess.TimeoutExpired:
                raise UnavailableError(
                    f"{self.name} did not answer within {timeout:g} s, and was stopped. "
                    "Check that it works, or raise memories.modelTimeoutSeconds."
                ) from None
        for pipe in pipes:
            pipe.join(1)
        if len(stdout) > limits.REPLY_BYTES:
            raise UnavailableError(f"{self.name} printed over {limits.REPLY_BYTES:,} bytes. Check the program.")
        return Finished(child.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    def _failure(self, message: str) -> UnavailableError:
        """A program gives only a message. Its end is read, since the rest may be a log that repeats the prompt."""
        message = one_line(self._sanitizer.redacted(message[-100_000:])[-1000:])
        description = f"{self.name} failed: {shorten(message, 240).rstrip('.') or 'it gave no reason'}."
        return self._error(cause_of(message), description)

    @contextmanager
    def _child(self, arguments: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
        with tempfile.TemporaryDirectory(prefix="afterword-", ignore_cleanup_errors=True) as folder:
            child = subprocess.Popen(
                [self._path(), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env=self._environment(),
                start_new_session=True,
            )
            try:
                yield child
            finally:
                _kill_group(child)  # Even after a clean exit, since it may have left children of its own.
                child.wait()

    def _path(self) -> Path:
        if not (found := shutil.which(os.path.expanduser(self._program))):  # noqa: PTH111 - Path would drop "./"
            raise ConfigError(
                f"memories.model needs the program `{self._program}`, which was not found. "
                "Install it or put it on PATH, or choose another model."
            )
        return Path(found).absolute()


class CommandModel(ProgramModel):
    """`command:PROGRAM ARGS`. The words are split as a shell would split them, but no shell runs."""

    default_window = 32_000

    def __init__(self, command: str, context: BackendContext) -> None:
        try:
            program, *self._arguments = shlex.split(command, posix=os.name != "nt")
        except ValueError:
            raise ConfigError("memories.model: write command:PROGRAM ARGS, with every quote closed.") from None
        super().__init__(context._sanitizer.redacted(f"command:{command.strip()}"), program, context)

    def who_pays(self) -> str:
        return f"Calls are paid for by whatever account `{Path(self._program).name}` uses."

    def count(self, text: str) -> int:
        return super().count(escape_mentions(text))

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        finished = self._run(self._arguments, escape_mentions(prompt))
        if finished.code:
            raise self._failure(finished.stderr.strip() or finished.stdout.strip() or f"exit code {finished.code}")
        return unescape_mentions(finished.stdout)


def escape_mentions(prompt: str) -> str:
    """Coding agents read the file that an `@path` names and send it along, which would bypass redaction."""
    return re.sub(r"\\*@", r"\\@", prompt)


def unescape_mentions(reply: str) -> str:
    return re.sub(r"\\+@", "@", reply)


def _write(pipe: IO[bytes], data: bytes) -> None:
    with suppress(OSError), pipe:
        pipe.write(data)


def _read(pipe: IO[bytes], into: bytearray) -> None:
    """Read up to the size limit and then close the pipe, which stops a program that would print forever."""
    with pipe:
        while len(into) <= limits.REPLY_BYTES and (data := os.read(pipe.fileno(), 1 << 16)):
            into += data


def _kill_group(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(child.pid, signal.SIGKILL)
        else:
            child.kill()


class ClaudeCodeModel(ProgramModel):
    """The user's own Claude Code, run headless with their login."""

    default_window = 150_000
    login_advice = "Run `claude`, and log in."

    def __init__(self, model: str, context: BackendContext) -> None:
        self._model = model or _CLAUDE_DEFAULT_MODEL
        super().__init__(f"claude-code:{self._model}", "claude", context)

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
        kept = {name: value for name, value in inherited if not name.startswith(_PARENT_SESSION_PREFIXES)}
        return kept | _CLAUDE_VARIABLES

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        arguments = ["--print", *_CLAUDE_ISOLATION, f"--model={self._model}", "--effort=low", "--output-format=json"]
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


class CodexModel(ProgramModel):
    """The user's own Codex, run headless with their login.

    Its config.toml stays in force. Ignoring it would drop a custom provider, and send text to a service that the user
    did not choose.
    """

    default_window = 150_000
    login_advice = "Run `codex login`."

    def __init__(self, model: str, context: BackendContext) -> None:
        super().__init__(f"codex:{model}" if model else "codex", "codex", context)
        self._model = model

    def who_pays(self) -> str:
        provider = _codex_config().get("model_provider", "openai")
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
            server_names = _codex_config().get("mcp_servers", {})
            servers = ", ".join(f"{json.dumps(name)}={{enabled=false}}" for name in server_names)
            overrides = [*_CODEX_OVERRIDES, f"model_instructions_file={json.dumps(str(instructions))}"]
            overrides.append(f"mcp_servers={{{servers}}}")
            arguments = ["exec", "--json", *_CODEX_ISOLATION, *(f"--config={override}" for override in overrides)]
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


def _codex_config() -> dict[str, Any]:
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
