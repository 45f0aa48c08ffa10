"""use, sync, export and import."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import click
from click.shell_completion import CompletionItem

from afterword._backend.registry import installed_backends
from afterword._errors import AfterwordError, ConfigError, StorageError
from afterword._system.files import write_atomically
from afterword._text.strings import plural
from afterword._transfer import records as transfer
from afterword.cli import models, output
from afterword.cli.invocation import Invocation, command
from afterword.cli.memories import deliver

_BULK_SECONDS = 3600


def _backend_names(context: click.Context, parameter: click.Parameter, start: str) -> list[CompletionItem]:
    return [CompletionItem(name) for name in installed_backends() if name.startswith(start)]


@command("use local", "use local --model claude-code", "use hindsight --carry", "use off")
@click.argument("name", metavar="BACKEND", shell_complete=_backend_names)
@click.option("--carry", is_flag=True, help="Copy this project's memories to the new backend.")
@models.model_option
def use(invocation: Invocation, name: str, carry: bool, model: str | None) -> None:
    """Choose the backend, and the model that writes the briefing, in config.yml.

    Running agents follow at their next turn.
    """
    estimate = None
    if model is not None:
        model = models.with_absolute_path(model.strip())
        estimate = models.check_model(invocation, name, model)
        invocation.config_file(must_exist=False).save_model(model)
    name, carried = choose_backend(invocation, name, carry=carry)
    if invocation.json:
        output.as_json({"backend": name, "carried": carried})
    else:
        output.result(f"Memory is now {name}." + (f" Carried {plural(carried, 'item')}." if carry else ""))
    if model is not None:
        models.describe_choice(estimate)


def choose_backend(invocation: Invocation, name: str, *, carry: bool = False) -> tuple[str, int]:
    with ExitStack() as stack:
        try:
            memory = stack.enter_context(invocation.memory(needed=carry))
        except (ConfigError, StorageError):  # What is wrong may be the very thing that this command replaces.
            if carry:
                raise
            memory = stack.enter_context(invocation.memory(needed=False, backend=name))
        runtime = memory._runtime
        with output.progress() as progress:
            carried = transfer.switch(runtime, name, carry=carry, progress=lambda count: progress("Carrying", count, 0))
            runtime.config.save_backend(memory.backend)
            if runtime.database.path.exists():
                runtime.shared.resume() if runtime.handle.is_on else runtime.shared.pause()
            if carried:
                progress("Delivering", 0, 0)
                deliver(memory, _BULK_SECONDS)
    if os.environ.get("AFTERWORD_BACKEND", "").strip().lower() not in ("", memory.backend):
        output.remark("warning: AFTERWORD_BACKEND is set, and overrides config.yml. Unset it for this to take effect.")
    return memory.backend, carried


@command("sync", "sync --redirect")
@click.option("--timeout", type=click.FloatRange(0, 86_400), default=600, show_default=True, help="Seconds to wait.")
@click.option(
    "--redirect", is_flag=True, help="Send writes that are queued for an earlier backend or bank to this one."
)
def sync(invocation: Invocation, timeout: float, redirect: bool) -> None:
    """Deliver what is queued, and retry what was set aside."""
    with invocation.memory() as memory, output.progress() as progress:
        progress("Delivering and indexing", 0, 0)
        status = memory._operations.sync(timeout, redirect=redirect)
    if invocation.json:
        output.as_json(status)
    if status.set_aside:
        raise AfterwordError("\n".join(["Refused again; `afterword forget ID` drops one:", *status.set_aside]))
    output.remark("Everything is delivered.")


@command("export > memories.jsonl", "export memories.jsonl")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="-")
def export(invocation: Invocation, file: Path) -> None:
    """Write this project's memories as JSON Lines."""
    with invocation.memory() as memory:
        lines = (
            f"{line}\n"
            for line in transfer.export_lines(transfer.stored_records(memory._runtime, memory._runtime.handle))
        )
        if str(file) == "-":
            sys.stdout.writelines(lines)
        elif not file.parent.is_dir() or (file.exists() and not file.is_file()):  # No folder is made, no pipe replaced.
            file.write_bytes("".join(lines).encode())
        else:
            write_atomically(file, "".join(lines))


@command("import < memories.jsonl", "--backend hindsight import memories.jsonl", name="import")
@click.argument("file", type=click.File("rb"), default="-")
def import_memories(invocation: Invocation, file: BinaryIO) -> None:
    """Read an export into this project.

    Importing the same file again changes nothing.
    """
    with invocation.memory() as memory:
        records = transfer.read_export(file, file.name, memory._runtime.handle.sanitizer)
        memory._runtime.enqueue(lambda handle: records)
        with output.progress() as progress:
            progress("Delivering", 0, 0)
            deliver(memory, _BULK_SECONDS)
    output.as_json({"imported": len(records)}) if invocation.json else output.remark(
        f"Imported {plural(len(records), 'item')}."
    )
