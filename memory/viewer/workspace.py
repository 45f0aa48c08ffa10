"""The memories that the viewer has open, and the `afterword` commands for what `Memory` has no call for."""

import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afterword import AfterwordError, InputError, Memory


@dataclass(frozen=True)
class OpenProject:
    """`name` is set for a project that is opened by name. `folder` is where it was opened."""

    memory: Memory
    folder: Path
    name: str | None


class Workspace:
    """Each address names its project, so a tab that was left open never acts on another."""

    def __init__(
        self,
        *,
        folder: Path,
        name: str | None,
        config: Path | None,
        user: str | None,
        backend: str | None,
        hosts: Sequence[str],
    ) -> None:
        self.backend, self.hosts = backend, hosts
        self.notice = ""  # what the last action did, until a page has shown it
        self._config, self._user = config and config.expanduser().absolute(), user
        self.first = self._open(folder.absolute(), name)
        self._projects, self._lock = {self.first.memory.scope.key: self.first}, threading.Lock()

    def project(self, key: str) -> OpenProject:
        if key in self._projects:
            return self._projects[key]
        (found,) = self.first.memory.projects(key)
        if not found.is_named and (found.is_gone or not found.folder):
            raise InputError(f"The folder of {found.name} is gone. In its new one, run `afterword projects --attach`.")
        with self._lock:
            if found.key not in self._projects:
                name = found.name if found.is_named else None
                self._projects[found.key] = self._open(found.folder or self.first.folder, name)
            return self._projects[found.key]

    def run(self, *words: str, project: OpenProject | None = None) -> tuple[Any, str]:
        """Run a command, for one project or else for none. Returns its result and its warnings."""
        options: dict[str, object] = {"--config": self._config}
        if project:
            options |= {"--user": self._user, "--project-name": project.name, "--backend": self.backend}
        given = [f"{name}={value}" for name, value in options.items() if value]
        done = subprocess.run(
            [sys.executable, "-P", "-m", "afterword", "--json", *given, *words],  # -P: import nothing from the project
            cwd=project.folder if project else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if not done.stdout:  # The exit code does not tell, since `doctor` fails when it finds a fault.
            raise AfterwordError(done.stderr.strip().removeprefix("error: "))
        return json.loads(done.stdout), done.stderr.strip()

    def close(self) -> None:
        for project in self._projects.values():
            project.memory.close()

    def _open(self, folder: Path, name: str | None) -> OpenProject:
        """Without background threads, so that looking at memory never calls a language model."""
        memory = Memory.open(
            config=self._config, cwd=folder, project=name, user=self._user, backend=self.backend, background=False
        )
        return OpenProject(memory, folder, name)
