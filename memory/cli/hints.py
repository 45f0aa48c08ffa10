"""The step to take next, which is the last thing that a command prints on a terminal."""

import shlex
from pathlib import Path

from afterword.cli import output
from afterword.cli.invocation import Invocation

_CARRIED_OPTIONS = ("config", "backend", "project", "project_name", "user")


def command_line(invocation: Invocation, *words: str) -> str:
    """A command in backticks. It has this run's options, without which it would reach another memory."""
    options = []
    for name in _CARRIED_OPTIONS:
        if (value := getattr(invocation, name)) and value != Path():
            options += ["--" + name.replace("_", "-"), str(value)]
    return f"`{shlex.join(['afterword', *options, *words])}`"


def next_step(invocation: Invocation, purpose: str, *words: str) -> None:
    """Print "To PURPOSE, run `afterword WORDS`.", unless a program is reading the output."""
    if output.is_terminal() and not invocation.json:
        output.remark(f"To {purpose}, run {command_line(invocation, *words)}.")
