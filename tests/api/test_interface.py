"""The names, arguments, flags and settings that every later release must keep."""

import ast
import dataclasses
import inspect
import re
from importlib import import_module

import pytest

import afterword
from afterword import AsyncMemory, AsyncSession, Memory, Session
from afterword._settings.load import builtin_keys
from afterword.cli.app import app

from support import ROOT
from support.helpers import python

PUBLIC_MODULES = [
    "afterword.testing",
    *(f"afterword.integrations.{name}" for name in ("pydantic_ai", "openai_agents", "langchain", "opentelemetry")),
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
                value = getattr(kind, member)
                yield f"{name}.{member}{parameters(value) if callable(value) else ''}"
    for module in PUBLIC_MODULES:
        yield f"{module}: {' '.join(import_module(module).__all__)}"
    for name, command in sorted(app.commands.items()):
        yield " ".join(
            [f"afterword {name}", *(option for each in command.params for option in each.opts if option[0] == "-")]
        )
    for name, key in builtin_keys().items():
        yield f"{name} {key.rules.get('env') or ''}".strip()


@pytest.mark.slow
def test_the_public_interface_is_pinned():
    """Every public name is a promise, so adding one should be deliberate. Update the file when it is."""
    assert list(interface()) == (ROOT / "tests/fixtures/interface.txt").read_text().splitlines()


def test_the_package_exposes_only_the_names_that_it_lists():
    program = "import afterword; from afterword import *; print(*vars(afterword))"
    exposed = {name for name in python(program).stdout.split() if not name.startswith("_")}
    assert exposed - {"migrations", "transcripts"} == set(afterword.__all__)


@pytest.mark.parametrize(("synchronous", "asynchronous"), [(Memory, AsyncMemory), (Session, AsyncSession)])
def test_the_async_classes_have_every_call_with_the_same_parameters(synchronous, asynchronous):
    def names(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    def parameters(kind, name):
        return list(inspect.signature(getattr(kind, name)).parameters.values())

    shared = names(synchronous) - {"close"}
    assert names(asynchronous) == shared | {"aclose"}
    for name in shared:
        if callable(getattr(synchronous, name)):
            assert parameters(asynchronous, name) == parameters(synchronous, name), name


@pytest.mark.parametrize("package", ["cli", "integrations"])
def test_the_cli_and_the_integrations_touch_no_private_member(package):
    paths = list((ROOT / "memory" / package).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) in ("self", "os"), f"{path}:{node.lineno}"
