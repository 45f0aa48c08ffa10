"""Results go to stdout and the rest to stderr: tables and progress on a terminal, plain text in a pipe."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from afterword._summarising import Progress
from afterword._text import one_line, printable


def result(text: str) -> None:
    print(printable(text))


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


def as_json(value: object) -> None:
    print(json.dumps(value, default=_jsonable, indent=2))


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def home_relative(path: Path) -> str:
    """For a person to read. A pipe gets the whole path."""
    if sys.stdout.isatty():
        for base, prefix in ((Path.cwd(), ""), (Path.home(), "~/")):
            if path.is_relative_to(base):
                return prefix + str(path.relative_to(base))
    return str(path)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, unbroken: int = 0) -> None:
    """The first `unbroken` columns never wrap, so that an id can be copied."""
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


@contextmanager
def progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda what, done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        tasks: dict[str, bars.TaskID] = {}

        def update(what: str, done: int, total: int) -> None:
            if what not in tasks:
                tasks[what] = display.add_task(what, total=None)
            display.update(tasks[what], completed=done, total=total or None)

        yield update


def _jsonable(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.isoformat() if isinstance(value, datetime) else str(value)
