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
from afterword._runtime.runtime import Runtime
from afterword._settings.load import ConfigFile
from afterword._settings.yaml_edit import BACKEND
from afterword._system.files import file_lock, write_atomically
from afterword._text.injected import WORKER_VARIABLE
from afterword._text.strings import fingerprint

_DELIVERY_SECONDS = 120


def request(runtime: Runtime, session: str, transcript: str | None, *, always: bool) -> None:
    """Unless `always`, the process is started only when something is due or was just delivered.

    A `transcript` that has grown is noted either way, so that it is read even if the session never ends cleanly.
    """
    due = any(max(backlog.due, backlog.retry_at) <= time.time() for backlog in runtime.outbox.backlogs())
    is_needed = due or (runtime.handle.backend._runs_in_process and (always or runtime.delivery.has_delivered))
    transcript = transcript if "tool" in runtime.handle.backend._kinds else None
    if not (is_needed or transcript):
        return
    config = runtime.config
    # A backend that config.yml chose is looked up again, since the user may turn memory off meanwhile.
    from_file = runtime.handle.settings.origins.get(BACKEND, "").startswith(str(config.path))
    wanted = {
        "cwd": str(runtime.cwd.absolute()),
        "config": str(config.path),
        "backend": "" if from_file else runtime.handle.name,
    }
    name = runtime.scope.key
    if transcript:
        wanted |= {"session": session, "transcript": transcript}
        name += f"-{fingerprint(session)}"
    write_atomically(_requests(config.home) / f"{name}.json", json.dumps(wanted))
    if not is_needed:
        return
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


def _work(home: Path, cwd: str, config: str, backend: str, session: str = "", transcript: str = "") -> None:
    file = ConfigFile(home, Path(config))
    stamp = file.stamp()
    runtime = Runtime(file, cwd=Path(cwd), arguments={BACKEND: backend})
    runtime.maintenance.only_on_request = True  # or a model might read a session before its tool calls are stored
    try:
        if runtime.handle.is_on:
            if transcript:
                from afterword.integrations._hooks.tool_calls import queue_new_tool_calls

                with runtime.catch_faults():
                    queue_new_tool_calls(runtime, session, Path(transcript), cwd)
            with suppress(UnavailableError):  # It stays queued, and shows in `status`.
                runtime.delivery.drain(runtime.handle, _DELIVERY_SECONDS, patient=False)
            with runtime.catch_faults():
                # After an edit of config.yml, memory may be off, or the model may not be the user's choice.
                runtime.maintenance.run_now(runtime.handle, cancelled=lambda: file.stamp() != stamp)
    finally:
        runtime.close()


def _spawn(home: Path) -> None:
    import subprocess

    subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(home)],  # -P: a project's own files must not shadow our imports
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {WORKER_VARIABLE: "1"},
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
