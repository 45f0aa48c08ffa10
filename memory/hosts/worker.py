"""The short-lived process that runs jobs for hooks.

It has the options and the environment of the hook that started it, and works for that hook's project alone. So no
project's text meets another's model, server or key. One runs at a time for each project and set of settings.
"""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from afterword._errors import AfterwordError
from afterword._system.files import file_lock
from afterword._text.injected import WORKER_VARIABLE

_MOST_ROUNDS = 100  # A job that can never be finished must not keep the process alive.


def start(home: Path, lock: str, options: Mapping[str, str], *, use_model: bool = True, briefing_key: str = "") -> None:
    """`options` are the CLI's, and must name the `project`. The process ends at once if another holds the `lock`.

    With a `briefing_key`, it leaves the next session's briefing under that.
    """
    subprocess.Popen(
        # -P: a project's own files must not shadow our imports.
        [sys.executable, "-P", "-m", __name__, str(home), lock, json.dumps([dict(options), use_model, briefing_key])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {WORKER_VARIABLE: "1"},
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0) | getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _serve(lock: Path, options: Mapping[str, str], use_model: bool, briefing_key: str) -> None:
    memory = None
    for _ in range(_MOST_ROUNDS):
        with file_lock(lock, wait=0.2) as is_locked:
            if not is_locked:
                return
            from afterword.hosts import opened  # Every hook imports this module, for `start`.

            memory = memory or opened.open_memory(options, Path(options["project"]), use_model=use_model)
            opened.maintain(memory)
            if briefing_key:
                opened.prepare_briefing(memory, briefing_key)
        # This comes after the lock is released, because a worker that found it held has left its work to this one.
        if not opened.has_work(memory):
            return


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)
    gc.set_threshold(100_000)  # Most of its objects come from imports, and last as long as it does.
    with suppress(AfterwordError):
        _serve(Path(sys.argv[1], "run", f"worker-{sys.argv[2]}.lock"), *json.loads(sys.argv[3]))
    gc.freeze()
