"""What every command shares: the options, an open memory, and the step to suggest next."""

import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from afterword import AfterwordError, Memory, UnavailableError
from afterword._settings.load import ConfigFile
from afterword._settings.paths import agent_dir
from afterword._settings.privacy import PrivacyConfigError
from afterword._settings.schema import BACKEND, Settings
from afterword._text.dates import DATE_FORMS, parse_date
from afterword._text.strings import fingerprint
from afterword.cli import output
from afterword.hosts import worker
from afterword.hosts.opened import has_index_backlog

BULK_SECONDS = 3600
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

    @property
    def is_for_a_person(self) -> bool:
        """Whether no program is reading the output."""
        return output.is_terminal() and not self.json

    def config_file(self) -> ConfigFile:
        return ConfigFile.locate(None, self.config, must_exist=False)

    def settings(self, *, backend: str | None = None) -> Settings:
        return self.config_file().load(backend=backend or self.backend)

    def command_line(self, *, with_project: bool = True) -> str:
        """The start of a command that reaches the same memory, for suggesting a next step."""
        options = {"--config": self.config, "--backend": self.backend, "--user": self.user}
        if with_project:
            options |= {"--project": self.project, "--project-name": self.project_name}
        given = (f"{name} {shlex.quote(str(value))}" for name, value in options.items() if value and value != Path())
        return " ".join(["afterword", *given])

    def quoted_command(self, *words: str) -> str:
        """A command that reaches the same memory, in backticks."""
        return f"`{self.command_line()} {shlex.join(words)}`"

    def next_step(self, purpose: str, *words: str) -> None:
        """Print "To PURPOSE, run `afterword WORDS`.", unless a program is reading the output."""
        if self.is_for_a_person:
            output.remark(f"To {purpose}, run {self.quoted_command(*words)}.")

    def require_backend(self) -> None:
        """Raise if memory is off for every project."""
        settings = self.settings()
        if not settings.backend_class.stores_memories:
            cause = f" (set by {origin})" if (origin := settings.origins.get(BACKEND)) else ""
            raise AfterwordError(
                f"Memory is off{cause}. Turn it on with `afterword use local`, or add `--backend local` to use it for "
                "this command alone."
            )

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
            if not (memory.is_on or exclusion(memory)):
                self.require_backend()
            if not memory.is_on:
                raise AfterwordError(why_off(memory))
            yield memory
            if not self.has_delivered:
                with suppress(AfterwordError):  # It stays queued, and `status` shows why.
                    memory.deliver(self.settings().memory.close_deadline_ms / 1000)

    def index_in_background(self, memory: Memory) -> None:
        """After a search, which does not wait for what a backfill has left to embed."""
        given = {"config": self.config, "backend": self.backend, "user": self.user, "project_name": self.project_name}
        options = {name: str(value) for name, value in (given | {"project": self.project or "."}).items() if value}
        with suppress(AfterwordError, OSError):  # The search has its answer, and the next one tries again.
            if not (memory.has_pending_work and has_index_backlog(memory)):
                return
            # The user only searched, so no language model is called.
            worker.start(agent_dir(), fingerprint(memory.scope.id), options, use_model=False)
            if output.is_terminal():
                output.remark("Indexing goes on in the background, so a search may find more in a minute or two.")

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


def exclusion(memory: Memory) -> str | None:
    """The entry of `memory.exclude` that covers the project, and where it is set."""
    return None if memory.is_on else memory.status().details.get("excluded")


def explain(error: AfterwordError) -> str:
    """The error's message, with what it means for capture."""
    return f"{error} Nothing is captured until then." if isinstance(error, PrivacyConfigError) else str(error)


def why_off(memory: Memory) -> str:
    if entry := exclusion(memory):
        return f"This project is excluded: {entry}. Take that entry out to have memory here."
    return "Memory is off. Turn it on with `afterword use local`."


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


def _date(context: click.Context, option: click.Parameter, value: str | None) -> datetime | None:
    date = parse_date(value) if value else None
    if value and not date:
        raise click.BadParameter(f"write it year first, or as a time ago: {DATE_FORMS}.")
    return date


before_option = click.option(
    "--before", metavar="DATE", callback=_date, help="Everything from before then: 2026-03-01, 90d, 2w."
)
since_option = click.option(
    "--since", metavar="DATE", callback=_date, help="Only from then on: 2026-03-01, 3d, 2w, yesterday."
)
until_option = click.option("--until", metavar="DATE", callback=_date, help="Only before then.")
model_option = click.option(
    "--model", metavar="SPEC", help="claude-code, codex, command:PROGRAM, URL#MODEL, a .gguf file, or none."
)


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
