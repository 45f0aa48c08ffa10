"""Read the instruction files that a host puts before its model by itself, so that the briefing need not repeat them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from afterword._scope import find_worktree
from afterword._system.files import decode

Instructions = dict[Path, str]  # A file that is looked for and missing has "", and so has a folder that is listed.

_MOST_BYTES, _MOST_FILES, _IMPORT_DEPTH = 1_000_000, 200, 4
_IMPORT = r"(?<![\w`])@((?:~/|\.{0,2}/)?[\w./-]*\w)"
_FRONT_MATTER = r"(?s)\A---\r?\n(.*?)\n---"


def read(paths: Iterable[Path], *, imports: bool = False) -> Instructions:
    """With `imports`, also the files that they name with `@`."""
    found: Instructions = {}
    for _ in range(1 + _IMPORT_DEPTH * imports):
        new = {path: _text(path) for path in list(paths)[:_MOST_FILES] if path not in found}
        found |= new
        named = ((path, name) for path, text in new.items() for name in re.findall(_IMPORT, text))
        paths = [Path.home() / name[2:] if name[0] == "~" else path.parent / name for path, name in named]
    return found


def rules_in(folder: Path, pattern: str, *, unless: str) -> Instructions:
    """The files of a folder of rules, but for those whose front matter says that they are for some files only."""
    rules = read(sorted(folder.rglob(pattern)))
    is_narrow = {
        path: re.search(unless, "".join(re.findall(_FRONT_MATTER, text)), re.M) for path, text in rules.items()
    }
    return {folder: ""} | {path: "" if is_narrow[path] else text for path, text in rules.items()}


def down_to(folder: Path) -> list[Path]:
    """The folders from the top of the checkout down to this one."""
    folder = folder.resolve()
    top = find_worktree(folder) or folder
    return [each for each in reversed([folder, *folder.parents]) if each.is_relative_to(top)]


def _text(path: Path) -> str:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _MOST_BYTES:
            return re.sub(r"(?ms)^<!--.*?-->", "", decode(path.read_bytes()))
    return ""
