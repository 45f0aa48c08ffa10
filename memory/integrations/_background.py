"""The short-lived process that delivers and consolidates for hooks. At most one works at a time.

A hook leaves a request as a file. The process serves requests until none is left, and then ends.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from afterword._errors import AfterwordError, UnavailableError
from afterword._files import file_lock, write_atomically
from afterword._runtime import Runtime
from afterword._settings.editor import BACKEND
from afterword._settings.loader import ConfigFile

# Set in the process's environment, so that a hook which it sets off does nothing.
MARKER = "AFTERWORD_WORKER"
_DELIVERY_SECONDS = 120


def request(runtime: Runtime, *, always: bool) -> None:
    """Unless `always`, only when something is due or was just delivered."""
    due = any(max(backlog.due, backlog.retry_at) <= time.time() for backlog in runtime.outbox.backlogs())
    if not (due or (runtime.link.backend._nearby and (always or runtime.courier.has_delivered))):
        return
    config = runtime.config
    # A backend that config.yml chose is looked up again, since the user may turn memory off meanwhile.
    from_file = runtime.link.settings.origins.get(BACKEND, "").startswith(str(config.path))
    wanted = {
        "cwd": str(runtime.cwd.absolute()),
        "config": str(config.path),
        "backend": "" if from_file else runtime.link.name,
    }
    write_atomically(_requests(config.home) / f"{runtime.scope.key}.json", json.dumps(wanted))
    with file_lock(_lock(config.home), wait=0) as nobody_working:
        pass
    if nobody_working:
        _spawn(config.home)


def serve(home: Path) -> None:
    # Look again after letting go of the lock: a hook that saw it held has counted on this process.
    while _waiting(home):
        with file_lock(_lock(home), wait=0.2) as won:
            if not won:
                return
            while waiting := _waiting(home):
                content = waiting[0].read_bytes()
                waiting[0].unlink()
                with suppress(AfterwordError, ValueError, TypeError):
                    _work(home, **json.loads(content))


def _work(home: Path, cwd: str, config: str, backend: str) -> None:
    runtime = Runtime(ConfigFile(home, Path(config)), cwd=Path(cwd), arguments={BACKEND: backend})
    try:
        if runtime.link.is_on:
            with suppress(UnavailableError):  # It stays queued, and shows in `status`.
                runtime.courier.drain(runtime.link, _DELIVERY_SECONDS, patient=False)
            with runtime.shield():
                runtime.upkeep.run_now(runtime.link)
    finally:
        runtime.close()


def _spawn(home: Path) -> None:
    import subprocess

    subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(home)],  # -P: a project's own files must not shadow our imports
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {MARKER: "1"},
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0) | getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _requests(home: Path) -> Path:
    return home / "run" / "wanted"


def _waiting(home: Path) -> list[Path]:
    return sorted(_requests(home).glob("*.json"))


def _lock(home: Path) -> Path:
    return home / "run" / "background.lock"


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)
    serve(Path(sys.argv[1]))
