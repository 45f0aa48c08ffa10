"""Run the real command on a terminal of 80 columns, and read what it leaves on the screen."""

import os
import pty
import re
import subprocess
from contextlib import suppress

from support.helpers import AFTERWORD

COLUMNS = 80
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LAST_PROGRESS_BAR = re.compile(r"(?s).*\x1b\[2K")


def screen(*arguments, typed="", code=0):
    """The lines that it printed, without styles or progress bars."""
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": str(COLUMNS)}
    command, printed = [AFTERWORD, *map(str, arguments)], b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables) as process:
        os.close(theirs)
        os.write(ours, typed.encode())
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:  # Linux ends it with an error.
            while chunk := terminal.read(4096):
                printed += chunk
    text = _CONTROL.sub("", _LAST_PROGRESS_BAR.sub("", printed.decode())).replace("\r", "")
    assert process.returncode == code, text
    return text.splitlines()
