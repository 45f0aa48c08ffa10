"""What the hooks of one session tell each other: where it began, and whether it still awaits its briefing."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from afterword._scope import find_repository
from afterword._system.files import private_file, write_atomically
from afterword._text.strings import fingerprint

_KEPT_SECONDS = 90 * 24 * 3600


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


class SessionState:
    def __init__(self, home: Path, session: str) -> None:
        self._start = _folder(home) / f"{fingerprint(session)}.start"
        self._briefing_due = self._start.with_suffix(".briefing-due")

    def start(self) -> Start | None:
        """None if it was not saved, or if the whole repository has been moved."""
        try:
            start = Start(*map(Path, json.loads(self._start.read_bytes())))
            return start if start.checkout.is_dir() else None
        except (OSError, ValueError, TypeError):
            return None

    def save_start(self, start: Start) -> None:
        write_atomically(self._start, json.dumps([str(start.folder), str(start.checkout)]))

    def mark_briefing_due(self) -> None:
        private_file(self._briefing_due)

    def take_briefing_due(self) -> bool:
        try:
            self._briefing_due.unlink()
        except FileNotFoundError:
            return False
        return True


def delete_old(home: Path) -> None:
    for file in _folder(home).glob("*"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _KEPT_SECONDS:
                file.unlink()


def _folder(home: Path) -> Path:
    return home / "run" / "sessions"
