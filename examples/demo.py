"""Consolidate the example transcripts in a throwaway agent dir, and print the briefing that needs no model."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMANDS = (
    ["use", "local"],
    ["consolidate", "--project", ".", "transcripts"],
    ["show"],
    ["recall", "--budget", "low", "--limit", "2", "why were customers billed twice?"],
)

with tempfile.TemporaryDirectory() as folder:
    # Outside this checkout, whose own commits and branches would count as the project's.
    project, home = Path(folder, "billing"), str(Path(folder, "memory"))
    shutil.copytree(Path(__file__).with_name("transcripts"), project / "transcripts")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AFTERWORD_")}
    for command in COMMANDS:
        print("\n$ afterword", subprocess.list2cmdline(command), flush=True)
        program = [sys.executable, "-m", "afterword", *command]
        subprocess.run(program, cwd=project, env=variables | {"AFTERWORD_HOME": home}, check=True)
