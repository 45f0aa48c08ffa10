"""Results go to stdout and the rest to stderr: tables and progress on a terminal, plain text in a pipe."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afterword._text.strings import one_line, printable

if TYPE_CHECKING:
    from rich import progress as bars


def result(text: str) -> None:
    progress.hide()
    print(printable(text))


def remark(text: str) -> None:
    progress.hide()
    print(printable(text), file=sys.stderr)


def as_json(value: object) -> None:
    progress.hide()
    print(json.dumps(value, default=_jsonable, indent=2))


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def home_relative(path: Path) -> str:
    """A short form of the path for a terminal. A pipe gets the whole path."""
    if sys.stdout.isatty():
        for base, prefix in ((Path.cwd(), ""), (Path.home(), "~/")):
            if path.is_relative_to(base):
                return prefix + str(path.relative_to(base))
    return str(path)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, unbroken: int = 0) -> None:
    """The first `unbroken` columns never wrap, so that an id can be copied."""
    progress.hide()
    cells = [[one_line(printable(cell)) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        sys.stdout.writelines("\t".join(row) + "\n" for row in cells)
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(heading, no_wrap=index < unbroken, overflow="fold") for index, heading in enumerate(headings))
    grid = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in cells:
        grid.add_row(*map(Text, row))  # As Text, so that brackets are not read as markup.
    Console().print(grid)


class _ProgressBars:
    """One bar for each thing that is reported. They show only on a terminal, from the first report on."""

    def __init__(self) -> None:
        self._display: bars.Progress | None = None
        self._tasks: dict[str, bars.TaskID] = {}

    def __call__(self, what: str, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            return
        self._display = self._display or _start_display()
        display = self._display
        if what not in self._tasks:
            self._tasks[what] = display.add_task(what, total=None)
        display.update(self._tasks[what], completed=done, total=total or None)

    def hide(self) -> None:
        """Clear the bars, so that text can be printed. The next report brings new ones."""
        if self._display:
            self._display.stop()
        self._display, self._tasks = None, {}


progress = _ProgressBars()


def _start_display() -> "bars.Progress":
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    display = bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    display.start()
    return display


def _jsonable(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.isoformat() if isinstance(value, datetime) else str(value)
