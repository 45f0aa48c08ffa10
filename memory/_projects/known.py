"""projects.json: the folder of each project that memory has been on in, and the folders that it has left."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from afterword._errors import StorageError
from afterword._projects.marks import Marks
from afterword._system import deadline
from afterword._system.files import storage_errors, write_atomically
from afterword._system.locks import file_lock

log = logging.getLogger("afterword")

_LOCK_SECONDS = 10


class FormerFolder(NamedTuple):
    """`path_key` is the key that the folder's path gives. It is enough to recognise the folder, if `path` is empty."""

    path_key: str
    path: str
    until: float
    is_repository: bool


class KnownProject(NamedTuple):
    """`folder` is empty once something else has taken the project's place. A plain folder has no `marks`.

    `since` is when it was first seen in that folder. It is 0 if the folder is known only from transcripts.
    """

    key: str
    name: str
    folder: str = ""
    since: float = 0
    marks: Marks | None = None
    former: tuple[FormerFolder, ...] = ()

    @property
    def paths(self) -> list[Path]:
        """Every folder that it is known to have been in, the latest first."""
        return [Path(path) for path in (self.folder, *(each.path for each in reversed(self.former))) if path]


class ProjectsFile:
    def __init__(self, home: Path) -> None:
        self.path, self._lock = home / "projects.json", home / "run" / "projects.lock"

    def at(self, folder: Path) -> KnownProject | None:
        """Every hook asks this, so only the line that is wanted is parsed."""
        data = self._bytes()
        start = data.find(b'\n{"folder": %s,' % json.dumps(str(folder)).encode())
        if start < 0:
            return None
        try:
            return _from_json(json.loads(data[start : data.index(b"\n", start + 1)].rstrip(b",")))
        except (ValueError, LookupError, TypeError):
            return None

    def read(self) -> dict[str, KnownProject]:
        """By key. A damaged file counts as empty, so projects are then known by their paths alone."""
        return _parse(self._bytes()) or {}

    @contextmanager
    def editing(self) -> Iterator[dict[str, KnownProject]]:
        with file_lock(self._lock, wait=deadline.time_left(_LOCK_SECONDS)) as is_locked:
            if not is_locked:
                raise StorageError(f"Another program is changing {self.path}. Try again.")
            data = self._bytes()
            projects = _parse(data)
            if projects is None:
                copy = self.path.with_name("projects.json.bak")
                write_atomically(copy, data)
                log.warning("%s was damaged, and is kept as %s. Check `afterword projects`.", self.path, copy.name)
                projects = {}
            yield projects
            text = "[\n" + ",\n".join(map(_to_json, projects.values())) + "\n]\n"
            if text.encode() != data:
                write_atomically(self.path, text)

    def _bytes(self) -> bytes:
        with storage_errors(self.path):
            try:
                return self.path.read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return b"[]"


def _parse(data: bytes) -> dict[str, KnownProject] | None:
    try:
        return {project.key: project for project in map(_from_json, json.loads(data))}
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _from_json(fields: dict[str, Any]) -> KnownProject:
    marks = Marks(*fields["marks"]) if fields["marks"] else None
    former = tuple(FormerFolder(*each) for each in fields["former"])
    return KnownProject(fields["key"], fields["name"], fields["folder"], fields["since"], marks, former)


def _to_json(project: KnownProject) -> str:
    """One line that starts with the folder, which is what `at` looks for."""
    return json.dumps({"folder": project.folder} | project._asdict())
