"""status and doctor."""

import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click

from afterword._backend.summaries import SummarisingBackend
from afterword._errors import AfterwordError
from afterword._memory import Memory
from afterword._settings.schema import KEYS, Settings
from afterword._system import sqlite_repair
from afterword._text.secrets import redact
from afterword._text.strings import plural
from afterword.cli import output
from afterword.cli.invocation import Invocation, command
from afterword.integrations._hooks.hosts import EVENT_TIMEOUTS, HOSTS
from afterword.migrations.database import LOCAL_MIGRATIONS, OUTBOX_MIGRATIONS

_DATABASES = {"outbox.db": OUTBOX_MIGRATIONS, "local.db": LOCAL_MIGRATIONS}


@dataclass(frozen=True)
class Check:
    """The `detail` of a fault includes its fix."""

    name: str
    verdict: Literal["ok", "warning", "fault"]
    detail: str


@command("status", "status --json")
def status(invocation: Invocation) -> None:
    """Show the backend, the queue and the last error."""
    with invocation.memory(needed=False, background=False) as memory:
        report = memory.status()
    output.as_json(report) if invocation.json else output.result(str(report))
    if not memory._runtime.handle.is_on:
        output.remark("Memory is off. Turn it on with `afterword use local`.")


@command("doctor", "doctor --repair")
@click.option(
    "--repair",
    is_flag=True,
    help="Salvage a damaged database, and rebuild indexes and summaries. Stop your agents first.",
)
def doctor(invocation: Invocation, repair: bool) -> None:
    """Check the set-up, and show every setting.

    Exits with 1 if there is a fault.
    """
    checks = list(_store_checks(invocation.config_file(must_exist=False).home, repair))
    settings = {}
    try:
        with invocation.memory(needed=False, background=False) as memory:
            settings = _effective(memory._runtime.handle.settings)
            checks.insert(0, Check("config", "ok", str(memory._runtime.config.path)))
            checks += _backend_checks(memory, repair)
    except AfterwordError as error:
        checks.append(Check("backend" if settings else "config", "fault", str(error)))
    checks += _hook_checks()

    if invocation.json:
        output.as_json({"checks": checks, "settings": settings})
    else:
        rows = [(name, str(entry["value"]), str(entry["origin"])) for name, entry in settings.items()]
        if rows:
            output.table(("Setting", "Value", "From"), rows, unbroken=1)
            output.result("")
        output.table(
            ("Check", "Verdict", "Detail"), [(check.name, check.verdict, check.detail) for check in checks], unbroken=2
        )
    if any(check.verdict == "fault" for check in checks):
        raise click.exceptions.Exit(1)


def _effective(settings: Settings) -> dict[str, dict[str, object]]:
    def shown(value: object, secret: bool) -> object:
        if value is None:
            return "unset"
        if isinstance(value, tuple):
            return ", ".join(value)
        return "********" if secret else redact(value, settings.secrets) if isinstance(value, str) else value

    return {
        name: {
            "value": shown(settings.value(key), bool(key.rules.get("secret"))),
            "origin": settings.origins.get(name, "default"),
        }
        for name, key in KEYS.items()
    }


def _store_checks(home: Path, repair: bool) -> Iterator[Check]:
    if not home.exists():
        yield Check("store", "ok", f"{home} will be created when memory is first used")
        return
    if not (home.is_dir() and os.access(home, os.W_OK)):
        yield Check("store", "fault", f"{home} is not a folder that you can write to. Fix that, or set AFTERWORD_HOME.")
    elif os.name == "posix" and home.stat().st_mode & 0o077:
        yield Check("store", "warning", f"Others can list {home}. Run: chmod 700 {shlex.quote(str(home))}")
    for name, migrations in _DATABASES.items():
        try:
            if (damage := sqlite_repair.damage(home / name)) and repair:
                kept, saved = sqlite_repair.salvage(home / name, migrations)
                yield Check(name, "warning", f"Salvaged {plural(saved, 'row')}. The damaged file is kept as {kept}.")
            elif damage:
                yield Check(
                    name, "fault", f"It is damaged ({damage}). Run `afterword doctor --repair`, which keeps a copy."
                )
            elif (home / name).exists():
                yield Check(name, "ok", f"{(home / name).stat().st_size:,} bytes")
        except AfterwordError as error:
            yield Check(name, "fault", str(error))


def _backend_checks(memory: Memory, repair: bool) -> Iterator[Check]:
    handle = memory._runtime.handle
    yield from (Check("config", "warning", warning) for warning in handle.settings.warnings)
    if not handle.is_on:
        yield Check("backend", "warning", "Memory is off. Turn it on with `afterword use local`.")
        return
    with handle.use() as backend:
        if isinstance(backend, SummarisingBackend):
            for name, (works, detail) in backend.check_models().items():
                yield Check(name, "ok" if works else "fault", detail)
            if repair:
                backend.rebuild()
                memory._runtime.maintenance.run_now(handle, use_model=False)
                yield Check("repair", "ok", "Rebuilt the search index, the digests and the summaries.")
    report = memory.status()
    described = "; ".join(f"{label}: {value}" for label, value in report.details.items())
    yield (
        Check("backend", "ok", f"{handle.name}; {described}")
        if report.healthy
        else Check("backend", "fault", report.last_error or "")
    )
    if report.queued > report.held or report.set_aside:
        waiting = f"{report.queued} waiting, {len(report.set_aside)} set aside"
        yield Check("queue", "warning", f"{waiting}. Run `afterword sync`. Last error: {report.last_error or 'none'}")


def _hook_checks() -> Iterator[Check]:
    from afterword.integrations._hooks.install import installed_hooks

    for name, host in HOSTS.items():
        label, fix = f"{name} hooks", f"Run `afterword setup {name}`."
        try:
            commands = installed_hooks(host)
            programs = {shlex.split(line)[0] for line in commands.values()}
        except ValueError as error:
            yield Check(label, "fault", str(error))
            continue
        if not commands:
            yield Check(label, "ok", f"not installed; `afterword setup {name}` would install them")
        elif missing := EVENT_TIMEOUTS.keys() - commands.keys():
            yield Check(label, "fault", f"There is no hook for {', '.join(sorted(missing))}. {fix}")
        elif gone := [program for program in programs if not shutil.which(program)]:
            yield Check(label, "fault", f"They run {gone[0]}, which does not exist. {fix}")
        else:
            yield Check(label, "ok", str(host.hooks_file))
