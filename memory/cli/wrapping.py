"""Sentences that fit the terminal, and commands that can be copied from it. A pipe gets each on one line."""

import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import TextIO

from afterword.cli import output

_WIDEST = 100


def result(text: str) -> None:
    output.result(_wrapped(text, sys.stdout))


def remark(text: str) -> None:
    output.remark(_wrapped(text, sys.stderr))


def next_step(purpose: str, command: str) -> None:
    """The command is never broken. It gets a line of its own if it would not fit."""
    fits = not sys.stderr.isatty() or len(f"{purpose}: {command}") < width()
    output.remark(f"{purpose}: {command}" if fits else f"{purpose}:\n  {command}")


def width() -> int:
    return min(shutil.get_terminal_size().columns, _WIDEST)


def short_path(path: Path) -> str:
    home = Path(os.path.realpath(Path.home()))
    return f"~{os.sep}{path.relative_to(home)}" if path != home and path.is_relative_to(home) else str(path)


def shell_path(path: Path) -> str:
    """A shell does not expand a tilde inside quotes."""
    short = short_path(path)
    return f"~/{shlex.quote(short[2:])}" if short.startswith("~/") else shlex.quote(str(path))


def _wrapped(text: str, stream: TextIO) -> str:
    if not stream.isatty():
        return text
    return textwrap.fill(text, width() - 1, break_long_words=False, break_on_hyphens=False)
