"""What the commands say about the language model: how to name one, what it will cost, and who pays."""

import os
import re
import shlex
from pathlib import Path

import click

from afterword import CostEstimate, InputError
from afterword._text.strings import plural
from afterword.cli import output
from afterword.cli.invocation import Invocation

model_option = click.option(
    "--model", metavar="SPEC", help="claude-code, codex, command:PROGRAM, URL#MODEL, a .gguf file, or none."
)
WHAT_A_MODEL_ADDS = (
    "A model would add what the project is, your rules, its decisions and its pitfalls: "
    "`afterword use local --model claude-code` (or codex)."
)
_CALLS_WORTH_ASKING_ABOUT = 10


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
    if setting := model_setting(invocation, backend):
        invocation.config_file(must_exist=False).save(setting, spec)


def with_absolute_path(spec: str) -> str:
    """Hooks run in other folders, where a relative path would name another file."""
    if spec.endswith(".gguf") and Path(spec).is_file():
        return str(Path(spec).absolute())
    if program := re.match(r"command: *([\w.-]+/[\w./-]+)", spec):
        return f"command:{shlex.quote(str(Path(program[1]).absolute()))}{spec[program.end() :]}"
    return spec


def describe_choice(estimate: CostEstimate | None) -> None:
    if os.environ.get("AFTERWORD_MODEL", "").strip():
        output.remark("warning: AFTERWORD_MODEL is set, and overrides config.yml. Unset it for this to take effect.")
    if not estimate:
        output.remark("No model will be called. The notes that one has written are kept.")
        return
    limit = f", up to {estimate.daily_limit} calls a day" if estimate.daily_limit is not None else ""
    output.remark(f"{estimate.model} will read each session when it ends{limit}.")
    output.remark(estimate.who_pays())
    backlog = f" ({plural(estimate.sessions, 'session')}, about {estimate.calls} calls)" if estimate.calls else ""
    output.remark(f"To have it read past sessions{backlog}, run `afterword consolidate`.")


def approve(estimate: CostEstimate) -> bool:
    """Say what is about to be sent. At a terminal, ask before a large run that may cost money."""
    if not estimate.calls:
        return True
    output.remark(
        f"{estimate.model} is to read {plural(estimate.sessions, 'session')}: "
        f"about {plural(estimate.calls, 'call')} and {estimate.characters:,} characters."
    )
    if not estimate.may_cost_money:
        return True
    output.remark(estimate.who_pays())
    if estimate.daily_limit is not None and estimate.calls > estimate.daily_limit:
        output.remark(f"The newest go first, {estimate.daily_limit} calls a day (memories.maxCallsPerDay).")
    if estimate.calls > _CALLS_WORTH_ASKING_ABOUT and output.is_interactive():
        return click.confirm("Go ahead?", default=True, err=True)
    return True
