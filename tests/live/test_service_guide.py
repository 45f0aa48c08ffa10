"""docs/services.md, typed into one shell from top to bottom, against a real server."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support import ROOT
from support.hindsight_server import free_port

END = "-- end of step --"
STARTED = "for _ in $(seq 300); do curl localhost:{port}/health >/dev/null 2>&1 && break; sleep 0.2; done"


def steps(text):
    """Each command, and what the guide shows of its output."""
    console = "".join(re.findall(r"^```console\n(.*?)^```", text, re.S | re.M))
    return [each.partition("\n")[::2] for each in re.split(r"^\$ ", console, flags=re.M)[1:]]


def test_each_step_of_the_guide_prints_what_it_shows(server, bank, tmp_path):
    guide = (ROOT / "docs/services.md").read_text("utf-8")
    ours = {"8000": free_port(), "8001": free_port(), "http://localhost:8888": server.url}
    ours |= {"your-key": server.token, "bankId: shop": f"bankId: {bank}"}
    guide = steps(re.sub("|".join(ours), lambda shown: str(ours[shown[0]]), guide))
    lines = ['curl() { command curl --silent --show-error --fail-with-body --noproxy "*" "$@"; }']
    for command, _ in guide:
        if port := re.search(r"--port (\d+) &$", command):
            command = f"{command[:-1]} >>service.log 2>&1 &\n{STARTED.format(port=port[1])}"
        lines += [command, f'echo "{END}$?"']
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    with (tmp_path / "output").open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-c", "\n".join(lines)], cwd=tmp_path, env=variables, **options)
        try:
            shell.wait(300)
        finally:
            os.killpg(shell.pid, signal.SIGKILL)

    results = re.findall(rf"(.*?){END}(\d+)\n", (tmp_path / "output").read_text("utf-8"), re.S)
    assert len(guide) > 15
    for (command, shown), (printed, code) in zip(guide, results, strict=True):
        assert code == "0", (command, printed)
        pattern = ".*".join(re.escape(each.strip()) for each in shown.split("…"))
        assert not shown or re.fullmatch(pattern, printed.strip(), re.S), (command, printed)
