"""The command `use`: choosing the backend and the model, and keeping one project out of memory."""

import re
import shlex
from contextlib import ExitStack, suppress
from importlib.metadata import entry_points
from pathlib import Path

import click

from afterword import AfterwordError, ConfigError, CostEstimate, InputError, StorageError
from afterword._projects import folder_to_exclude, set_excluded
from afterword._settings.addresses import url_in
from afterword._settings.exclude import exclusion_of
from afterword._settings.load import ConfigFile
from afterword._settings.paths import variable
from afterword._settings.privacy import OMP_BACKENDS
from afterword._settings.schema import BACKEND_VARIABLE
from afterword._system.files import write_atomically
from afterword._text.strings import plural
from afterword.cli import output
from afterword.cli.invocation import BULK_SECONDS, Invocation, command, exclusion, model_option, why_off

_OVERRIDDEN = "warning: {} is set, and overrides config.yml. Unset it for this to take effect."


def _backend_names(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return [name for name in entry_points(group="afterword.backends").names if name.startswith(start)]


@command("use local", "use local --model claude-code", "use hindsight --carry", "use off", "--project . use off")
@click.argument("name", metavar="BACKEND", shell_complete=_backend_names)
@click.option("--carry", is_flag=True, help="Copy this project's memories, and every user's, to the new backend.")
@model_option
@click.option("--yes", "-y", is_flag=True, help="Replace a backend that omp chose in the file, without asking.")
def use(invocation: Invocation, name: str, carry: bool, model: str | None, yes: bool) -> None:
    """Choose the backend, and the model that writes the briefing, in config.yml.

    Running agents follow at their next turn. With --project, `use off` excludes only that project, and `use local`
    lets it in again.
    """
    is_off = name.strip().lower() == "off"
    if is_off:
        _refuse_what_off_cannot_do(invocation, has_other_options=carry or model is not None)
    config = invocation.config_file()
    if not config.path.exists() and config.path != config.home / "config.yml":
        write_atomically(config.path, "")  # Memory does not open with a named config file that is missing.
    if invocation.project and is_off:
        _exclude(invocation, invocation.project)
        return
    if invocation.project and _let_in(invocation, invocation.project, name, is_all=not carry and model is None):
        return
    _confirm_replacing_omp_choice(invocation, yes=yes)
    if is_off and (fault := _fault_in(config)):
        _turn_off_despite(invocation, fault)
        return
    _replace_unknown_backend(config, name.strip().lower())
    estimate = None
    if model is not None:
        model = _with_absolute_path(model.strip())
        estimate = check_model(invocation, name, model)
        save_model(invocation, name, model)
    name, carried = _switch(invocation, name, carry=carry)
    if invocation.json:
        output.as_json({"backend": name, "carried": carried})
    else:
        output.result(f"Memory is now {name}." + (f" Carried {plural(carried, 'item')}." if carry else ""))
    if model is not None:
        _describe_choice(estimate)
    elif not invocation.json:
        _suggest_next_step(invocation, name, has_carried=carry)


def _turn_off_despite(invocation: Invocation, fault: ConfigError) -> None:
    """Save `off` without opening memory, which a bad setting keeps from opening."""
    config = invocation.config_file()
    try:
        config.save_backend("off")
    except ConfigError:
        raise fault from None
    if invocation.json:
        output.as_json({"backend": "off", "carried": 0})
    else:
        output.result("Memory is now off.")
    if remaining := _fault_in(config):
        output.remark(f"warning: {remaining}")


def _replace_unknown_backend(config: ConfigFile, name: str) -> None:
    """Memory does not open while the file has a mistyped backend, which is the very line that `use` replaces."""
    if config.unknown_backend() not in (None, *OMP_BACKENDS) and name in entry_points(group="afterword.backends").names:
        config.save_backend("off")


def _fault_in(config: ConfigFile) -> ConfigError | None:
    try:
        config.load(backend="off")
    except ConfigError as error:
        return error
    return None


def _refuse_what_off_cannot_do(invocation: Invocation, *, has_other_options: bool) -> None:
    if invocation.user is not None or invocation.project_name is not None:
        raise click.UsageError(
            "Memory cannot be turned off for one user, or for a project that is opened by name. "
            "To turn it off for all, leave out --user and --project-name."
        )
    if invocation.project and has_other_options:
        raise click.UsageError("--carry and --model do not go with excluding a project. Leave them out.")


def _let_in(invocation: Invocation, project: Path, name: str, *, is_all: bool) -> bool:
    """Take the project out of `memory.exclude`, and return whether the command has no more to do.

    That must not change the backend of every other project as a side effect.
    """
    invocation.settings(backend=name)  # A mistyped name changes nothing.
    if not set_excluded(invocation.config_file(), project, False, lambda: _open_briefly(invocation)):
        return False
    folder, settings = folder_to_exclude(project), invocation.settings()
    backend, is_done = settings.memory.backend, is_all and settings.backend_class.stores_memories
    if invocation.json:
        if is_done:
            output.as_json({"backend": backend, "carried": 0, "included": str(folder)})
        return is_done
    output.prose(f"{output.short_path(folder)} is no longer excluded.")
    output.remark("What was said there while it was excluded will not be stored.")
    if is_done and backend != name.strip().lower():
        output.remark(f"It uses {backend}, as every project does.")
        output.suggest("To change that for all", f"afterword use {shlex.quote(name)}")
    return is_done


def _suggest_next_step(invocation: Invocation, name: str, *, has_carried: bool) -> None:
    if name == "off":
        output.remark("That holds for every project. What is stored is kept.")
        output.suggest("To turn it on again", f"{Invocation(config=invocation.config).command_line()} use local")
        return
    with suppress(AfterwordError), invocation.open(backend=name) as memory:
        if exclusion(memory):
            output.remark(why_off(memory))
        elif name != "local" or has_carried:
            output.suggest("To check that it works", f"{invocation.command_line()} doctor")
        else:
            output.suggest("To read this project's past sessions", f"{invocation.command_line()} consolidate")


def choose_backend(invocation: Invocation, name: str) -> None:
    """Save the backend to config.yml, as `use` does."""
    _confirm_replacing_omp_choice(invocation, yes=False)
    _switch(invocation, name, carry=False)


def _confirm_replacing_omp_choice(invocation: Invocation, *, yes: bool) -> None:
    config = invocation.config_file()
    if yes or (theirs := config.unknown_backend()) not in OMP_BACKENDS:
        return
    situation = f"{config.path} chooses omp's {theirs} backend, which omp would stop using."
    if not output.is_interactive():
        raise click.UsageError(
            f"{situation} Give Afterword a config.yml of its own, or replace it with `afterword use BACKEND --yes`."
        )
    click.confirm(f"{situation} Replace it?", abort=True, err=True)


def _switch(invocation: Invocation, name: str, *, carry: bool) -> tuple[str, int]:
    """Switch and save. Return the backend's name, and how many items were carried."""
    with ExitStack() as stack:
        try:
            memory = stack.enter_context(invocation.memory() if carry else invocation.open())
        except (ConfigError, StorageError):  # What is wrong may be the very backend that this command replaces.
            if carry:
                raise
            memory = stack.enter_context(invocation.open(backend=name))
        carried = memory.switch(name, carry=carry, save=True)
        if carried:
            output.progress("Delivering", 0, 0)
            invocation.deliver(memory, BULK_SECONDS)
    name = invocation.settings(backend=name).memory.backend  # In an excluded project, `memory.backend` is "off".
    if variable(BACKEND_VARIABLE).lower() not in ("", name):
        output.remark(_OVERRIDDEN.format(BACKEND_VARIABLE))
    return name, carried


def _exclude(invocation: Invocation, given: Path) -> None:
    folder, config = folder_to_exclude(given), invocation.config_file()
    was_excluded = exclusion_of(folder, invocation.settings().in_file.exclusions)
    set_excluded(config, given, True, lambda: _open_briefly(invocation))
    backend = invocation.settings().memory.backend
    if invocation.json:
        output.as_json({"backend": "off", "carried": 0, "excluded": str(folder)})
        return
    shown = output.short_path(folder)
    if was_excluded:
        output.prose(f"{shown} is excluded already: {was_excluded}.")
    else:
        output.prose(f"{shown} is now excluded: memory is off there and in its subfolders.")
        output.remark(f"It was added to memory.exclude in {output.short_path(config.path)}.")
    output.remark("Other projects are not affected, and what is stored of this one is kept.")
    command = f"afterword --project {output.shell_path(folder)}"
    output.suggest("To delete what is stored", f"{command} forget --all")
    if not was_excluded or was_excluded.is_exactly(folder):
        output.suggest("To undo", f"{command} use {'local' if backend == 'off' else shlex.quote(backend)}")


def _open_briefly(invocation: Invocation) -> None:
    """A project can be excluded even while its store does not open."""
    with suppress(AfterwordError):
        invocation.open().close()


def check_model(invocation: Invocation, backend: str, spec: str) -> CostEstimate | None:
    """Raise if the model cannot be used. Otherwise, what reading this project's stored sessions with it would take."""
    if not spec.strip():
        raise InputError("--model is empty. Name a model, or `none`.")
    if not model_setting(invocation, backend):
        raise InputError(f"--model is for the local backend, and {backend} does not use one.")
    estimates: list[CostEstimate] = []

    def decline(estimate: CostEstimate) -> bool:
        estimates.append(estimate)
        return False

    with invocation.open(backend=backend, model=spec) as memory:
        memory.consolidate([], approve=decline)
    return estimates[0] if estimates else None


def model_setting(invocation: Invocation, backend: str) -> str | None:
    """The name of the setting that holds this backend's model, if it has one."""
    settings = invocation.settings(backend=backend)
    name = f"{settings.backend_section}.model"
    return name if name in settings.keys else None


def save_model(invocation: Invocation, backend: str, spec: str) -> None:
    """A key that the file has for the last model's URL is tied to that URL first, so that no other gets it."""
    if not (setting := model_setting(invocation, backend)):
        return
    config, url_setting, key_setting = invocation.config_file(), f"{setting}Url", f"{setting}ApiKey"
    last, url, key = config.written(setting, url_setting, key_setting)
    if key and not url and url_in(last) not in (None, url_in(spec)):
        url = last[last.lower().index("http") :].partition("#")[0]
        config.save(url_setting, url)
        output.remark(f"{key_setting} stays with {url}, now in {url_setting}. For another server, change both.")
    config.save(setting, spec)


def _with_absolute_path(spec: str) -> str:
    """Hooks run in other folders, where a relative path would name another file."""
    if spec.lower().endswith(".gguf") and Path(spec).is_file():
        return str(Path(spec).absolute())
    if program := re.match(r"command: *([\w.-]+/[\w./-]+)", spec):
        return f"command:{shlex.quote(str(Path(program[1]).absolute()))}{spec[program.end() :]}"
    return spec


def _describe_choice(estimate: CostEstimate | None) -> None:
    if variable("AFTERWORD_MODEL"):
        output.remark(_OVERRIDDEN.format("AFTERWORD_MODEL"))
    if not estimate:
        output.remark("No model will be called. The notes that one has written are kept.")
        return
    limit = f", up to {estimate.daily_limit} calls a day" if estimate.daily_limit is not None else ""
    output.remark(f"{estimate.model} will read each session when it ends{limit}.")
    output.remark(estimate.who_pays())
    backlog = f" ({plural(estimate.sessions, 'session')}, about {estimate.calls} calls)" if estimate.calls else ""
    output.remark(f"To have it read past sessions{backlog}, run `afterword consolidate`.")
