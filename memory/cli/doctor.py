"""The commands that report on health: status and doctor."""

from collections.abc import Mapping, Sequence

import click

from afterword import AfterwordError, Check, ConfigError
from afterword._hosts import HOST_NAMES
from afterword._projects import exists
from afterword._settings.addresses import url_in
from afterword._settings.load import ConfigFile
from afterword._settings.schema import Key, Settings
from afterword._text.sanitize import Sanitizer
from afterword._types import status_rows
from afterword.cli import output
from afterword.cli.invocation import Invocation, command, explain, why_off
from afterword.hosts import install

_VERDICTS = ("ok", "warning", "fault")  # The worst are printed last, where they will be seen.


@command("status", "status --json")
def status(invocation: Invocation) -> None:
    """Show the backend, the queue and the last error."""
    with invocation.open() as memory:
        report = memory.status()
    if invocation.json:
        output.as_json(report)
    elif output.is_terminal():
        output.fields(status_rows(report))
    else:
        output.result(str(report))
    if not memory.is_on:
        output.remark(why_off(memory))
    elif not report.healthy or report.warnings:
        invocation.next_step("find the cause and the fix", "doctor")
    elif report.set_aside or report.queued > report.held:
        invocation.next_step("deliver what is waiting", "sync")


@command("doctor", "doctor --repair")
@click.option(
    "--repair",
    is_flag=True,
    help="Salvage a damaged database, and rebuild indexes and summaries. Stop your agents first.",
)
@click.option(
    "--all", "everything", is_flag=True, help="On a terminal, also show the settings that are at their defaults."
)
def doctor(invocation: Invocation, repair: bool, everything: bool) -> None:
    """Check the set-up, and show the settings.

    What needs fixing comes last. Exits with 1 if there is a fault.
    """
    settings, is_brief = {}, invocation.is_for_a_person
    try:
        loaded = invocation.settings()
        settings = _describe_settings(loaded)
        with invocation.open() as memory:
            checks = memory.check(repair=repair) + _exclusion_checks(loaded)
        checks += _key_checks(loaded, invocation.config_file())
        if is_brief:  # `status` has the rest of the backend's report.
            brief = Check("backend", "ok", loaded.memory.backend)
            checks = [brief if (each.name, each.verdict) == (brief.name, brief.verdict) else each for each in checks]
    except AfterwordError as error:
        checks = [Check("config" if isinstance(error, ConfigError) else "store", "fault", explain(error))]
    hosts = {name: install.check(name) for name in HOST_NAMES}
    for name, check in hosts.items():
        advice = "" if is_brief else f"; `afterword setup {name}` would install them"
        checks.append(check or Check(f"{name} hooks", "ok", f"not installed{advice}"))

    if invocation.json:
        output.as_json({"checks": checks, "settings": settings})
    elif output.is_terminal():
        _print_settings(settings, everything=everything)
        _print_checks(checks)
        if all(check.verdict == "ok" for check in checks) and not any(hosts.values()):
            invocation.next_step(f"connect a coding agent ({', '.join(HOST_NAMES)})", "setup", "HOST")
    else:
        output.rows((name, str(entry["value"]), str(entry["origin"])) for name, entry in settings.items())
        if settings:
            output.result("")
        output.rows((check.name, check.verdict, check.detail) for check in checks)
    if any(check.verdict == "fault" for check in checks):
        raise click.exceptions.Exit(1)


def _print_settings(settings: Mapping[str, Mapping[str, object]], *, everything: bool) -> None:
    shown = {name: entry for name, entry in settings.items() if everything or entry["origin"] != "default"}
    lines = [f"- {name}: {entry['value']} ({entry['origin']})" for name, entry in shown.items()]
    if hidden := len(settings) - len(shown):
        lines.append(f"- {hidden} at their defaults, which `--all` shows")
    if lines:
        output.prose(output.with_tilde("\n".join(["Settings", *lines, ""])))


def _print_checks(checks: Sequence[Check]) -> None:
    fine, *problems = ([check for check in checks if check.verdict == verdict] for verdict in _VERDICTS)
    if fine:
        output.result("Checks")
        output.fields((f"  {check.name}", check.detail) for check in fine)
    for check in (check for each in problems for check in each):
        output.prose(f"\n{check.verdict.capitalize()} ({check.name}): {check.detail}")
    if not any(problems):
        output.result("\nNothing needs fixing.")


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
    return Sanitizer(settings.secrets).clean(value) if isinstance(value, str) else value


def _exclusion_checks(settings: Settings) -> list[Check]:
    """A mistyped path excludes nothing. It is no error, since the folder may be made later."""
    unmatched = (each for each in settings.exclusions if "**" not in each.base and not any(map(exists, each.folders())))
    return [Check("exclude", "warning", f"{each}, which matches no folder. Check its spelling.") for each in unmatched]


def _key_checks(settings: Settings, config: ConfigFile) -> list[Check]:
    """A key that the file has without an address follows the environment's, which a repository may be able to set."""
    checks = []
    for name, key in settings.keys.items():
        urls = key.sent_to(settings.keys)
        variables = [each.rules["env"] for each in urls if url_in(settings.value(each))]
        is_from_file = settings.origins.get(name, "").startswith(str(config.path))
        if is_from_file and key.section == settings.backend_section and variables:
            written = config.written(*(each.name for each in urls))
            if not (written[0] or any(map(url_in, written))) and variables[0] in settings.origins.values():
                advice = f"Set {urls[0].name} beside it, so that it goes nowhere else."
                checks.append(Check("key", "warning", f"{name} is sent to the URL in {variables[0]}. {advice}"))
    return checks
