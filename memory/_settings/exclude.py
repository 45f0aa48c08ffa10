"""`memory.exclude`: the folders in which memory is off, and how a folder is matched against them."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from afterword._errors import ConfigError
from afterword._scope import find_repository
from afterword._text.secrets import redact
from afterword._text.strings import one_line, printable, shorten

EXCLUDE = "memory.exclude"
EXCLUDE_VARIABLE = "AFTERWORD_EXCLUDE"

# A folder's name may hold a comma or a colon, so one separates only where the start of another folder follows.
_SEPARATOR = rf"[,{os.pathsep}]\s*(?=[/~*$]|[A-Za-z]:[\\/]|$)|\n"
_EXAMPLE = '[~/clients/acme, "~/work/secret-*"]'


class Exclusion(NamedTuple):
    """One entry as it was `written`, where that was, and as a `pattern` with `~` and variables filled in."""

    written: str
    origin: str
    pattern: str

    def __str__(self) -> str:
        home = f"{Path.home()}{os.sep}"
        origin = f"~{os.sep}{self.origin.removeprefix(home)}" if self.origin.startswith(home) else self.origin
        return one_line(printable(f"{EXCLUDE} has {self.written} ({origin})"))

    def covers(self, folders: Iterable[Path]) -> bool:
        """Whether one of the folders matches, or is inside one that does."""
        paths = [_parts(folder) for folder in folders]
        patterns = {_parts(Path(self.pattern)), _parts(Path(os.path.realpath(self.pattern)))}
        if any(_starts_with(path, pattern) for path in paths for pattern in patterns):
            return True
        linked_to = [_parts(folder) for folder in self.folders()]
        return any(path[: len(target)] == target for path in paths for target in linked_to)

    def is_exactly(self, folder: Path) -> bool:
        spellings = {self.pattern, re.sub(r"\[([*?[$\s])\]", r"\1", self.pattern)}
        return _parts(folder) in {_parts(Path(os.path.realpath(each))) for each in spellings}

    def folders(self) -> list[Path]:
        """The real paths of what it names now. A pattern with `**` gives none, as it could take a walk of the disk."""
        if not _has_wildcard(self.pattern):
            return [Path(os.path.realpath(self.pattern))]
        if "**" in self.pattern:
            return []
        import glob

        return [Path(os.path.realpath(found)) for found in glob.glob(self.pattern, include_hidden=True)]  # noqa: PTH207


def parse_exclusions(value: object, origin: str) -> list[Exclusion]:
    """`value` is a list of entries, or a text with one or several. A bad one raises, so that nothing slips through."""
    entries = re.split(_SEPARATOR, value) if isinstance(value, str) else value
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise ConfigError(f"{origin}: {EXCLUDE} must be a list of folders or globs, such as {_EXAMPLE}.")
    return [_exclusion(entry.strip(), origin) for entry in entries if entry.strip()]


def exclusion_of(folder: Path, exclusions: Sequence[Exclusion]) -> Exclusion | None:
    """A folder is excluded by its own path, by where its links lead, and with the repository that it is part of."""
    if not exclusions or "\0" in str(folder):
        return None
    checkout, git_dir = find_repository(folder)
    folders = {Path(os.path.normpath(folder.absolute())), Path(os.path.realpath(folder)), checkout}
    if git_dir and git_dir.parent != checkout:  # A submodule of a worktree keeps it in the main checkout.
        folders.add(git_dir.parent)
    return next((exclusion for exclusion in exclusions if exclusion.covers(folders)), None)


def entry_for(folder: Path) -> str:
    """The entry that excludes this folder and no other."""
    home = Path(os.path.realpath(Path.home()))
    is_in_home = folder != home and folder.is_relative_to(home)
    text = f"~/{folder.relative_to(home).as_posix()}" if is_in_home else str(folder)
    return re.sub(r"[*?[]|\$(?=[\w{])|\s$", r"[\g<0>]", text)


def _exclusion(written: str, origin: str) -> Exclusion:
    problem = f"{origin}: {EXCLUDE} has {shorten(one_line(printable(redact(written))), 80)!r}"
    if "\0" in written:
        raise ConfigError(f"{problem}, which holds a null character. Remove that.")
    # In an ASCII locale, paths on disk reach Python with their other bytes escaped, so the entry must be spelled alike.
    path = os.fsdecode(written.encode(errors="surrogateescape")) if sys.getfilesystemencoding() == "ascii" else written
    pattern = os.path.expanduser(os.path.expandvars(path))  # noqa: PTH111 - Path's own raises for an unknown user
    if pattern.startswith("*"):
        return Exclusion(written, origin, os.path.join(Path.home().anchor, "**", pattern))  # noqa: PTH118
    if pattern.startswith("$"):
        raise ConfigError(f"{problem}, but that variable is not set. Set it, or write the path out.")
    if not Path(pattern).is_absolute():
        advice = 'Start it with / or ~/, or with **/ to match anywhere, as in "**/secret"'
        raise ConfigError(f"{problem}, which is not a whole path. {advice}.")
    return Exclusion(written, origin, os.path.normpath(pattern))


def _parts(path: Path) -> tuple[str, ...]:
    ignores_case = sys.platform in ("darwin", "win32")
    return tuple(part.casefold() for part in path.parts) if ignores_case else path.parts


def _starts_with(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern matches the first parts of the path. A name such as `app[v2]` also matches as plain text."""
    ends = {0}  # how many parts of the path the pattern so far can have matched
    for wanted in pattern:
        if wanted == "**":
            ends = set(range(min(ends), len(path) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(path) and _matches(path[end], wanted)}
        if not ends:
            return False
    return True


def _matches(name: str, wanted: str) -> bool:
    return name == wanted or (_has_wildcard(wanted) and fnmatchcase(name, wanted))


def _has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text
