"""A model that is a program: it reads a prompt on stdin, prints a reply, and exits."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from afterword._errors import ConfigError, UnavailableError
from afterword._system import limits
from afterword._text.injected import WORKER_VARIABLE
from afterword._text.secrets import redact
from afterword._text.strings import one_line, shorten
from afterword.backends.local.models.llm import LanguageModel, PauseError, Schema
from afterword.backends.local.settings import LocalSettings

_PAUSE_SECONDS = 3600  # Programs do not say in a parsable form when a limit ends, so try again after an hour.
# These recognise a usage limit and a failed login in an error message. "line 429" in a traceback is not a status.
_LIMIT = re.compile(
    r"(?<!line )\b429\b|(?:usage|rate|session|weekly|hit your)[ _]limit|limit reached|quota|too many req", re.I
)
_LOGIN = re.compile(
    r"(?<!line )\b40[13]\b|\blog ?in\b|logged in|unauthori[sz]ed|authenticat|api key|credit balance", re.I
)
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str


class ProgramModel(LanguageModel):
    """Runs one child at a time, in an empty folder, so that no project's settings or instructions apply."""

    is_metered = True
    login_advice = "Check its login."

    def __init__(self, name: str, program: str, settings: LocalSettings) -> None:
        super().__init__(name, settings)
        self._program = program
        self._children: set[subprocess.Popen[bytes]] = set()

    def check_installed(self) -> None:
        self._path()

    def interrupt(self) -> None:
        super().interrupt()
        for child in list(self._children):
            _kill_group(child)

    def _environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "AFTERWORD_MODEL_API_KEY"}
        return inherited | {WORKER_VARIABLE: "1"}

    def _run(self, arguments: Sequence[str], stdin: str = "", *, timeout: float | None = None) -> Finished:
        timeout = timeout or self._settings.model_timeout_seconds
        deadline = time.monotonic() + timeout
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
            while child.poll() is None and not self._interrupted.wait(_POLL_SECONDS):
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"{self.name} did not answer within {timeout:g} s, and was stopped. "
                        "Check that it works, or raise memories.modelTimeoutSeconds."
                    )
        if self._interrupted.is_set():
            raise UnavailableError(f"The request to {self.name} was interrupted.")
        for pipe in pipes:
            pipe.join(1)
        if len(stdout) > limits.REPLY_BYTES:
            raise UnavailableError(f"{self.name} printed over {limits.REPLY_BYTES:,} bytes. Check the program.")
        return Finished(child.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    def _failure(self, message: str) -> UnavailableError:
        """Classify a failure by its message, which is all that distinguishes a usage limit from a failed login."""
        message = one_line(redact(message[-100_000:])[-2000:])
        description = f"{self.name} failed: {shorten(message, 240).rstrip('.') or 'it gave no reason'}."
        if _LIMIT.search(message):
            return PauseError(description, retry_after=_PAUSE_SECONDS)
        if _LOGIN.search(message):
            return PauseError(f"{description} {self.login_advice}", retry_after=_PAUSE_SECONDS, needs_fix=True)
        return UnavailableError(description)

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
            self._children.add(child)
            try:
                yield child
            finally:
                _kill_group(child)  # Even after a clean exit, since it may have left children of its own.
                child.wait()
                self._children.discard(child)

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

    def __init__(self, command: str, settings: LocalSettings) -> None:
        try:
            program, *self._arguments = shlex.split(command, posix=os.name != "nt")
        except ValueError:
            raise ConfigError("memories.model: write command:PROGRAM ARGS, with every quote closed.") from None
        super().__init__(redact(f"command:{command.strip()}"), program, settings)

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
