"""What a hook must know to queue a turn, cached so that most hooks need load neither the settings nor a backend.

A hook is a new process each time. What is cached holds for one folder, until anything that it was read from changes.
"""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from afterword._engine.briefings import versions_of
from afterword._engine.capture import Route
from afterword._engine.store import Store
from afterword._errors import StorageError
from afterword._scope import find_repository, origin_address
from afterword._system import deadline
from afterword._system.files import decode, file_version, private_file, write_atomically
from afterword._text.strings import fingerprint

_CACHED_SECONDS = 30 * 24 * 3600
_START_KEPT_SECONDS = 90 * 24 * 3600
_OPTIONAL_WRITE_SECONDS = 0.2


class HookSettings(NamedTuple):
    """`variables` and `files` are those that the settings were read from. None means any variable."""

    route: Route
    secrets: tuple[str, ...] = ()
    auto_recall: bool = False
    patterns: Sequence[str] = ()
    excluded: Sequence[str] = ()
    variables: Sequence[str] | None = None
    files: Sequence[str] = ()


class RouteCache:
    """`options` are the CLI's."""

    def __init__(self, store: Store, config: Path, options: Mapping[str, str], folder: Path) -> None:
        self._store, self._file, version = store, b"", file_version(config)
        with suppress(OSError):
            self._file = config.read_bytes()
        checkout, git_dir = find_repository(folder)
        place = folder, checkout, git_dir and origin_address(git_dir)
        release = file_version(Path(__file__))
        self.key = fingerprint(release, config, version, self._file, sorted(options.items()), *place)

    def get(self) -> HookSettings | None:
        with suppress(StorageError):
            query = "SELECT route FROM routes WHERE key = ? AND at > ?"
            if self._store.exists and (cached := self._store.db.value(query, self.key, time.time() - _CACHED_SECONDS)):
                inputs, route, places, *others = json.loads(cached)
                settings = HookSettings(Route.from_json(route), (), *others)
                if inputs == self._inputs(settings):
                    secrets = (self._sources(settings)[source][start:end].decode() for source, start, end in places)
                    return settings._replace(secrets=tuple(secrets))
        return None

    def set(self, settings: HookSettings) -> None:
        """A secret is not cached. Where it stands in the file or in the environment is."""
        places, sources = [], self._sources(settings)
        for secret in (each.encode(errors="surrogateescape") for each in settings.secrets):
            found = ((name, text.find(secret)) for name, text in sources.items())
            source, start = next((place for place in found if place[1] >= 0), ("", -1))
            places.append((source, start, start + len(secret)))
        if not self._store.exists or any(start < 0 for _, start, _ in places):
            return
        cached, now = json.dumps([self._inputs(settings), settings.route.to_json(), places, *settings[2:]]), time.time()
        with suppress(StorageError), deadline.within(_OPTIONAL_WRITE_SECONDS), self._store.db.transaction() as db:
            db.execute("DELETE FROM routes WHERE at <= ?", (now - _CACHED_SECONDS,))
            db.execute(
                "REPLACE INTO routes VALUES (?, ?, ?, ?)", (self.key, settings.route.destination.scope.id, cached, now)
            )

    def _inputs(self, settings: HookSettings) -> str:
        """A hash that is too short to confirm a guess at a secret."""
        return fingerprint(sorted(self._sources(settings).items()), versions_of(settings.files), length=8)

    def _sources(self, settings: HookSettings) -> Mapping[str, bytes]:
        """The file, and the variables that count. A host sets others anew for each session, and for each event."""
        names = {*(os.environ if settings.variables is None else settings.variables), "HOME", "USERPROFILE"}
        written = " ".join([decode(self._file), *(os.environ.get(name, "") for name in names)])
        names.update(re.findall(r"[$%]\{?(\w+)", written))
        return {"": self._file, **{name: os.fsencode(os.environ[name]) for name in names if name in os.environ}}


class Start(NamedTuple):
    """The folder where a session began, and the main checkout of that folder's repository."""

    folder: Path
    checkout: Path

    @classmethod
    def at(cls, folder: Path) -> "Start":
        return cls(folder.absolute(), find_repository(folder)[0])

    @property
    def cwd(self) -> Path:
        """The folder, unless it has since left the project, as a worktree does when it is removed."""
        is_in_project = self.folder.is_dir() and find_repository(self.folder)[0] == self.checkout
        return self.folder if is_in_project else self.checkout


class SessionMarks:
    """What the hooks of one session tell each other before its scope is known: where it began, and if it is briefed."""

    def __init__(self, home: Path, session: str) -> None:
        self._start = home / "run" / "sessions" / f"{fingerprint(session)}.start"
        self._briefing_due = self._start.with_suffix(".briefing-due")

    def start(self) -> Start | None:
        """None if it was not saved, or if the whole repository has been moved."""
        try:
            start = Start(*map(Path, json.loads(self._start.read_bytes())))
            return start if start.checkout.is_dir() else None
        except (OSError, ValueError, TypeError):
            return None

    def save_start(self, start: Start) -> None:
        if start == self.start():
            return
        write_atomically(self._start, json.dumps([str(start.folder), str(start.checkout)]))
        for file in self._start.parent.iterdir():
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _START_KEPT_SECONDS:
                    file.unlink()

    def mark_briefing_due(self) -> None:
        private_file(self._briefing_due)

    def take_briefing_due(self) -> bool:
        try:
            self._briefing_due.unlink()
        except FileNotFoundError:
            return False
        return True
