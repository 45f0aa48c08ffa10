"""What a user installs, and the names that every later release must keep."""

import dataclasses
import inspect
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module

import pytest

import afterword
from afterword._settings.schema import KEYS
from afterword.cli.app import app

from support import CACHE, ROOT
from support.helpers import python

UV = [sys.executable, "-m", "uv", "--quiet", "--cache-dir", CACHE / "uv"]
PUBLIC_MODULES = [
    "afterword.testing",
    *(f"afterword.integrations.{name}" for name in ("pydantic_ai", "openai_agents", "langchain")),
]


def interface():
    def parameters(function):
        bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
        return inspect.Signature([each for each in bare if each.name != "self"])

    for name in afterword.__all__:
        kind = getattr(afterword, name)
        fields = (
            [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
            if dataclasses.is_dataclass(kind)
            else []
        )
        yield f"{name}({kind.__base__.__name__.lstrip('_')}) {' '.join(fields)}".strip()
        for member in sorted(set(vars(kind)) - set(fields)):
            if member[0] != "_":
                yield f"{name}.{member}{parameters(value) if callable(value := getattr(kind, member)) else ''}"
    for module in PUBLIC_MODULES:
        yield f"{module}: {' '.join(import_module(module).__all__)}"
    for name, command in sorted(app.commands.items()):
        yield " ".join(
            [f"afterword {name}", *(option for each in command.params for option in each.opts if option[0] == "-")]
        )
    for name, key in KEYS.items():
        yield f"{name} {key.rules.get('env') or ''}".strip()


def test_the_public_interface_is_pinned():
    """A line may be added to the file, or gain an optional argument. None may go."""
    assert list(interface()) == (ROOT / "tests/fixtures/interface.txt").read_text().splitlines()
    assert [name for name in dir(afterword) if name[0] != "_"] == sorted(afterword.__all__)


def test_importing_and_opening_load_nothing_heavy(home):
    heavy = "{'numpy', 'httpx', 'pydantic', 'click', 'rich', 'onnxruntime', 'asyncio'}"
    assert (
        python(f"import sys, afterword; afterword.Memory.open(); print(set(sys.modules) & {heavy})").stdout == "set()\n"
    )
    assert not home.exists()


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
        assert (sum(name.endswith(".py") for name in names), "afterword/py.typed" in names) == (len(sources), True)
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
