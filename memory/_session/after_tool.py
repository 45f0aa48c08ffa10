"""What an agent is told after a tool call: the remedy of a known error, and why a file is as it is."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from afterword._backend.tool_arguments import as_fields, paths_in, script_in
from afterword._engine.cues import ANY_SESSION
from afterword._engine.destinations import Destination
from afterword._engine.store import Store
from afterword._scope import find_worktree
from afterword._system import limits
from afterword._text.failures import cues_of
from afterword._types import Hit

_MOST_REMEDIES = 2
_SHELL_WORD = r"""[^\s;&|<>()'"`=:,]+"""


class ToolUse(NamedTuple):
    """A call that has ended. `folder` is what its relative paths start from."""

    arguments: object
    output: str
    folder: Path
    host: str | None = None


def cued_hits(store: Store, destination: Destination, session: str, use: ToolUse) -> tuple[list[Hit], list[Hit]]:
    """The remedies, and what bears on the task and on a file of the call, which is its `ref`. Nothing is stored."""
    fields = as_fields(use.arguments)
    script, remedies, notes = script_in(fields)[: limits.SCRIPT_CHARS], list[Hit](), list[Hit]()
    if script and (cues := cues_of(script, use.output)):
        known = store.cues.get(destination, ANY_SESSION)
        # A remedy that holds only in one host's sandbox has that host as its speaker.
        remedies = list(
            {hit.id: hit for cue in cues for hit in known.get(cue, ()) if hit.speaker in (None, use.host)}.values()
        )
    if by_path := store.cues.get(destination, session):
        notes = [replace(hit, ref=path) for path in _paths(fields, script, use.folder) for hit in by_path.get(path, ())]
    return remedies[:_MOST_REMEDIES], list({hit.id: hit for hit in notes}.values())


def _paths(fields: Mapping[str, object], script: str, folder: Path) -> Iterator[str]:
    """Relative to the top of the checkout. Some hosts read files with `cat` or `sed`, so a script's words count."""
    top = find_worktree(folder) or Path(os.path.realpath(folder))
    words = (word for word in re.findall(_SHELL_WORD, script) if not word.startswith("-") and re.search("[./]", word))
    for path in dict.fromkeys(paths_in(fields) or words):
        if "\0" not in path and (real := Path(os.path.realpath(folder / path))).is_relative_to(top):
            yield real.relative_to(top).as_posix()
