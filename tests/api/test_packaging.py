"""What a user installs."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import CACHE, ROOT
from support.browser import signed_in, viewer
from support.helpers import python

UV = [sys.executable, "-m", "uv", "--quiet", "--cache-dir", CACHE / "uv"]


def test_importing_and_opening_load_nothing_heavy(home):
    heavy = "{'numpy', 'httpx', 'pydantic', 'click', 'rich', 'onnxruntime', 'asyncio'}"
    assert (
        python(f"import sys, afterword; afterword.Memory.open(); print(set(sys.modules) & {heavy})").stdout == "set()\n"
    )
    assert not home.exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job_outside_the_checkout_without_a_compiler(tmp_path, source):
    copy = shutil.copytree(
        ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        subprocess.run([*UV, "build", "--wheel", "--out-dir", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"afterword"}
        sources = [path for folder in ("memory", "backends", "migrations") for path in (copy / folder).rglob("*.py")]
        assert sum(name.endswith(".py") for name in names) == len(sources)
        assert "afterword/py.typed" in names
    else:
        for command in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm copy"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    install = [
        *UV,
        "pip",
        "install",
        "--python",
        tmp_path / "env",
        "--constraint",
        ROOT / "constraints.txt",
        requirement,
    ]
    subprocess.run(install, check=True, env=os.environ | {"CC": "false", "CXX": "false"})
    for command in (
        ["use", "local"],
        ["--project", ".", "consolidate", ROOT / "examples/transcripts"],
        ["recall", "charged two times"],
    ):
        printed = subprocess.check_output([tmp_path / "env/bin/afterword", *command], text=True)
    assert "root cause" in printed
    assert list((tmp_path / "env").rglob("afterword/backends/local/summary/prompts/map-coding.txt"))
    with viewer(command=[tmp_path / "env/bin/afterword", "ui"]) as link, signed_in(link) as client:
        page = client.get("")
        assert "make small commits" in page.text
        style = client.get(page.url.join(re.search('rel="stylesheet" href="(.+?)"', page.text)[1]))
        assert style.content == (ROOT / "memory/viewer/style.css").read_bytes()


@pytest.mark.slow
def test_nothing_patches_the_standard_library():
    """A hook is run, and then each function and class of the library is checked for a replacement of ours."""
    done = python("""
import io, json, sys
from afterword.hosts import hook
event = {"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": "Where is the cache?"}
sys.stdin = io.TextIOWrapper(io.BytesIO(json.dumps(event).encode()))
hook.run("claude-code", {"backend": "local"})
library = [module for name, module in list(sys.modules.items()) if name.split(".")[0] in sys.stdlib_module_names]
members = [each for module in library for each in list(vars(module).values())]
members += [each for owner in members if isinstance(owner, type) for each in vars(owner).values()]
assert "afterword._memory" in sys.modules and len(members) > 1000
print([each for each in members if callable(each) and str(getattr(each, "__module__", "")).startswith("afterword")])
""")
    assert done.stdout == "[]\n", done.stderr
