"""Find the files that hold a Codex thread's history.

A rollout is named `rollout-TIME-THREAD.jsonl`. When the user edits a prompt, the thread goes on in
`rollout-TIME-THREAD_ID.jsonl`, whose header names as its `history_base` the first part of an earlier file. A fork may
name a part of another thread's file in the same way.
"""

import os
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from afterword._errors import InputError
from afterword._system.files import decode, walk
from afterword.transcripts.jsonl import records_in
from afterword.transcripts.model import Json, blocks_of, json_object, mapping, string

_NAME = re.compile(r"rollout-[\dT-]{19}-(?P<thread>[^_.]+)(?:_(?P<id>[^_.]+))?\.jsonl(?:\.zst)?", re.I)
_FOLDERS = ("sessions", "archived_sessions")
_listings: ContextVar[dict[Path, Mapping[str, list[Path]]]] = ContextVar("listings")


@dataclass(frozen=True)
class Rollout:
    """One file of a thread. `id` is what a `history_base` calls it, and `header` is its first record."""

    path: Path
    id: str
    header: Json

    @property
    def base(self) -> Json:
        return mapping(mapping(self.header.get("payload")).get("history_base"))

    def before(self, end: float, bad_lines: list[int]) -> Iterator[Json]:
        """The records whose ordinals are below `end`. `bad_lines` gains the file's unreadable lines."""
        return (record for ordinal, record in self._numbered(bad_lines) if ordinal < end)

    def since(self, start: float) -> Iterator[Json]:
        """The header, and the records whose ordinals are `start` or above."""
        yield self.header
        yield from (record for ordinal, record in self._numbered([]) if ordinal >= start)

    def _numbered(self, bad_lines: list[int]) -> Iterator[tuple[int, Json]]:
        """Each record with its ordinal, which counts on from the base's."""
        for count, record in enumerate(records_in(self.path, bad_lines), _end_of(self.base)):
            ordinal = record.get("ordinal")
            yield ordinal if isinstance(ordinal, int) else count, record


@contextmanager
def listing_once() -> Iterator[None]:
    """List each folder only once in this block. Otherwise reading all of a folder's files takes quadratic time."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


def rollouts_of(thread: str, near: Path) -> list[Rollout]:
    """The readable files of a thread, oldest first. The id of one file gives that file."""
    found: dict[str, Rollout] = {}
    for folder in (near.parent, *(_home(near) / name for name in _FOLDERS)):
        for path in _files_by_id(folder, is_deep=folder != near.parent or folder.name in _FOLDERS).get(thread, ()):
            with suppress(InputError, StopIteration):
                id = _ids_in(path)[-1]
                found.setdefault(id, Rollout(path, id, next(records_in(path))))
    # The time in a name is local, so the ids tell the order better.
    return sorted(found.values(), key=lambda each: (each.id != thread, creation_time(each.id) or 0, each.path.name))


def live_parts(newest: Rollout) -> list[tuple[Rollout, float]]:
    """A file and its bases, oldest first, each with the ordinal at which its live part ends."""
    parts = {newest.id: (newest, float("inf"))}
    rollout = newest
    while (id := string(rollout.base.get("thread_id"))) and id not in parts:
        base = next((each for each in rollouts_of(id, newest.path) if each.id == id), None)
        if not base:
            break
        parts[id], rollout = (base, _end_of(rollout.base)), base
    return list(reversed(parts.values()))


def edited_thread(path: Path) -> list[Rollout]:
    """The files of the thread that this file is a part of. The list is empty if the file holds all of the thread."""
    thread = string(mapping(next(records_in(path), {}).get("payload")).get("id"))
    rollouts = rollouts_of(thread, path) if thread else []
    return rollouts if len(rollouts) > 1 or any(rollout.base for rollout in rollouts) else []


def import_origins(near: Path) -> dict[str, str]:
    """By thread, the id of the other agent's session that Codex imported it from."""
    try:
        ledger = json_object(decode((_home(near) / "external_agent_session_imports.json").read_bytes()))
    except OSError:
        return {}
    return {
        str(entry.get("imported_thread_id")): PureWindowsPath(string(entry.get("source_path")) or "").stem
        for entry in blocks_of(ledger.get("records"))
    }


def creation_time(identifier: object) -> int | None:
    """The millisecond at which a version 7 UUID was made. None for any other id."""
    return _creation_time(str(identifier))


@lru_cache(maxsize=64)  # Each message asks about its turn and its threads.
def _creation_time(identifier: str) -> int | None:
    try:
        parsed = uuid.UUID(identifier)
    except ValueError:
        return None
    return parsed.int >> 80 if parsed.version == 7 else None


def _end_of(base: Json) -> int:
    end = base.get("end_ordinal_exclusive")
    return end if isinstance(end, int) else 0


def _home(file: Path) -> Path:
    """Codex's folder. For a file that was copied out of it, the file's own folder."""
    return next((each.parent for each in file.absolute().parents[:4] if each.name in _FOLDERS), file.parent)


def _ids_in(file: Path) -> list[str]:
    """The thread's id in a rollout's name, and then the file's own, if it has one."""
    name = _NAME.fullmatch(file.name)
    return [id.lower() for id in name.groups() if id] if name else []


def _files_by_id(folder: Path, *, is_deep: bool) -> Mapping[str, list[Path]]:
    listings = _listings.get({})
    if folder not in listings:
        listings[folder] = by_id = defaultdict[str, list[Path]](list)
        for file in walk(folder, {}) if is_deep else filter(os.path.isfile, folder.glob("*")):
            for id in _ids_in(file):
                by_id[id].append(file)
    return listings[folder]
