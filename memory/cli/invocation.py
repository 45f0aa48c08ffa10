"""What every command shares: the global options, and an open memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from afterword._errors import AfterwordError
from afterword._memory import Memory
from afterword._runtime.runtime import Runtime
from afterword._settings.load import ConfigFile
from afterword._settings.yaml_edit import BACKEND
from afterword.cli import output

F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class Invocation:
    config: Path | None = None
    backend: str | None = None
    project: Path | None = None
    json: bool = False

    def config_file(self, *, must_exist: bool = True) -> ConfigFile:
        return ConfigFile.locate(None, self.config, must_exist=must_exist)

    @contextmanager
    def memory(
        self, *, needed: bool = True, backend: str | None = None, model: str | None = None, background: bool = True
    ) -> Iterator[Memory]:
        arguments = {BACKEND: backend or self.backend or "", "memories.model": model or ""}
        runtime = Runtime(
            self.config_file(must_exist=not backend),
            cwd=self.project or Path.cwd(),
            arguments=arguments,
            background=background,
        )
        runtime.maintenance.only_on_request = True
        with Memory(runtime) as memory:
            for warning in runtime.handle.settings.warnings if needed else ():
                output.remark(f"warning: {warning}")
            if needed and not runtime.handle.is_on:
                origin = runtime.handle.settings.origins.get(BACKEND)
                raise AfterwordError(
                    f"Memory is off{f' (set by {origin})' if origin else ''}. Turn it on with `afterword use local`."
                )
            yield memory


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        setattr(context.ensure_object(Invocation), option.name or "", value)


def global_options(function: F) -> F:
    """They are taken before the command's name or after it."""
    shared: dict[str, Any] = {"expose_value": False, "callback": _remember}
    folder = click.Path(file_okay=False, exists=True, path_type=Path)
    for option in (
        click.option("--json", is_flag=True, help="Print the result as JSON.", **shared),
        click.option(
            "--project", type=folder, metavar="DIR", help="The project, if not the current folder's.", **shared
        ),
        click.option("--backend", metavar="NAME", help="Use this backend for this command only.", **shared),
        click.option(
            "--config",
            type=click.Path(path_type=Path),
            metavar="FILE",
            help="Read this file instead of config.yml.",
            **shared,
        ),
    ):
        function = option(function)
    return function


def command(*examples: str, name: str | None = None) -> Callable[[Callable[..., None]], click.Command]:
    """A command whose first argument is the `Invocation`."""
    epilog = "\b\nExamples:\n" + "\n".join(f"  afterword {example}" for example in examples)

    def decorate(function: Callable[..., None]) -> click.Command:
        built = click.command(name, epilog=epilog)(click.make_pass_decorator(Invocation, ensure=True)(function))
        return global_options(built)

    return decorate


def confirm(question: str, *, yes: bool) -> None:
    if not yes and not output.is_interactive():
        raise click.UsageError(f"{question} Add --yes to go ahead.")
    if not yes:
        click.confirm(question, abort=True, err=True)
