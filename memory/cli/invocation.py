"""What every command shares: the global options, and an open memory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from afterword import AfterwordError, Memory, UnavailableError
from afterword._settings.load import ConfigFile
from afterword._settings.schema import BACKEND, Settings
from afterword.cli import output

F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class Invocation:
    config: Path | None = None
    backend: str | None = None
    project: Path | None = None
    project_name: str | None = None
    user: str | None = None
    json: bool = False
    has_delivered: bool = False

    def config_file(self, *, must_exist: bool = True) -> ConfigFile:
        return ConfigFile.locate(None, self.config, must_exist=must_exist)

    def settings(self, *, backend: str | None = None) -> Settings:
        return self.config_file(must_exist=False).load(backend=backend or self.backend)

    def open(self, *, backend: str | None = None, model: str | None = None, background: bool = False) -> Memory:
        """Memory, whether it is on or off. Warnings about the settings are not printed."""
        logging.disable(logging.WARNING)
        try:
            return self._open(backend, model, background)
        finally:
            logging.disable(logging.NOTSET)

    @contextmanager
    def memory(self, *, model: str | None = None) -> Iterator[Memory]:
        """Memory that is on. Before the command ends, what is queued gets a brief chance to be delivered."""
        with self._open(None, model, background=False) as memory:
            if not memory.is_on:
                origin = self.settings().origins.get(BACKEND)
                cause = f" (set by {origin})" if origin else ""
                raise AfterwordError(f"Memory is off{cause}. Turn it on with `afterword use local`.")
            yield memory
            if not self.has_delivered:
                with suppress(AfterwordError):  # It stays queued, and `status` shows why.
                    memory.deliver(self.settings().memory.close_deadline_ms / 1000)

    def deliver(self, memory: Memory, timeout: float) -> None:
        """The writes are safe in the queue, so a backend that is down causes only a warning."""
        self.has_delivered = True
        try:
            refusals = memory.deliver(timeout)
        except UnavailableError as error:
            output.remark(f"warning: {error}")
        else:
            for refusal in refusals:
                output.remark(f"warning: set aside {refusal}")

    def _open(self, backend: str | None, model: str | None, background: bool) -> Memory:
        return Memory.open(
            config=self.config,
            cwd=self.project,
            project=self.project_name,
            user=self.user,
            backend=backend or self.backend,
            model=model,
            background=background,
            progress=output.progress,
        )


class _ProjectFolder(click.Path):
    def fail(self, message: str, param: click.Parameter | None = None, ctx: click.Context | None = None) -> NoReturn:
        super().fail(f"{message} For a project that a program opened by name, use --project-name.", param, ctx)


def _store_option(context: click.Context, option: click.Parameter, value: object) -> None:
    # An empty user is kept, and is an error later. Ignoring it would run the command on another memory.
    if value or (value == "" and option.name in ("user", "project_name")):
        setattr(context.ensure_object(Invocation), option.name or "", value)


def global_options(function: F) -> F:
    """These options are accepted both before the command's name and after it."""
    shared: dict[str, Any] = {"expose_value": False, "callback": _store_option}
    folder = _ProjectFolder(file_okay=False, exists=True, path_type=Path)
    for option in (
        click.option("--json", is_flag=True, help="Print the result as JSON.", **shared),
        click.option(
            "--project", type=folder, metavar="DIR", help="The project, if not the current folder's.", **shared
        ),
        click.option("--project-name", metavar="NAME", help="A project that a program opened by name.", **shared),
        click.option("--user", metavar="ID", help="Whose memory, if it belongs to a user of a service.", **shared),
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
