"""The commands that report on health: status and doctor."""

import click

from afterword import AfterwordError, Check, ConfigError
from afterword._settings.schema import Key, Settings
from afterword._text.secrets import redact
from afterword.cli import output
from afterword.cli.invocation import Invocation, command
from afterword.integrations._hooks.hosts import host_names


@command("status", "status --json")
def status(invocation: Invocation) -> None:
    """Show the backend, the queue and the last error."""
    with invocation.open() as memory:
        report = memory.status()
    if invocation.json:
        output.as_json(report)
    else:
        output.result(str(report))
    if not memory.is_on:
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
    settings = {}
    try:
        settings = _describe_settings(invocation.settings())
        with invocation.open() as memory:
            checks = memory.check(repair=repair)
    except AfterwordError as error:
        checks = [Check("config" if isinstance(error, ConfigError) else "store", "fault", str(error))]
    checks += _hook_checks()

    if invocation.json:
        output.as_json({"checks": checks, "settings": settings})
    else:
        rows = [(name, str(entry["value"]), str(entry["origin"])) for name, entry in settings.items()]
        if rows:
            output.table(("Setting", "Value", "From"), rows, unbroken=1)
            output.result("")
        rows = [(check.name, check.verdict, check.detail) for check in checks]
        output.table(("Check", "Verdict", "Detail"), rows, unbroken=2)
    if any(check.verdict == "fault" for check in checks):
        raise click.exceptions.Exit(1)


def _describe_settings(settings: Settings) -> dict[str, dict[str, object]]:
    return {
        name: {"value": _shown_value(key, settings), "origin": settings.origins.get(name, "default")}
        for name, key in settings.keys.items()
    }


def _shown_value(key: Key, settings: Settings) -> object:
    value = settings.value(key)
    if value is None:
        return "unset"
    if key.rules.get("secret"):
        return "********"
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return redact(value, settings.secrets) if isinstance(value, str) else value


def _hook_checks() -> list[Check]:
    from afterword.integrations._hooks import install

    return [install.check(name) for name in host_names()]
