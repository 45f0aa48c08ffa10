"""The step to take next, which is the last thing that a command prints on a terminal."""

import shlex
from pathlib import Path

from afterword.cli import output
from afterword.cli.invocation import Invocation


def command_line(invocation: Invocation, *words: str) -> str:
    return f"`{invocation.command_line()} {shlex.join(words)}`"


def next_step(invocation: Invocation, purpose: str, *words: str) -> None:
    """Print "To PURPOSE, run `afterword WORDS`.", unless a program is reading the output."""
    if output.is_terminal() and not invocation.json:
        output.remark(f"To {purpose}, run {command_line(invocation, *words)}.")


def suggest(purpose: str, command: str) -> None:
    """The same for a step that matters in a log too, such as how to undo a change."""
    output.remark(f"{purpose}, run `{command}`.")


def shell_path(path: Path) -> str:
    """A shell does not expand a tilde inside quotes."""
    short = output.short_path(path)
    return f"~/{shlex.quote(short[2:])}" if short.startswith("~/") else shlex.quote(str(path))
