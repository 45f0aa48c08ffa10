"""The command `setup`: the hosts' hooks, then each step from there to a first briefing."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from afterword import AfterwordError, ConfigError, CostEstimate, InputError, UnavailableError
from afterword._hosts import HOST_NAMES, load_host
from afterword._hosts.host import Host
from afterword._settings.schema import BACKEND
from afterword._text.strings import plural
from afterword.cli import browse, output, transfer, use
from afterword.cli.hosts import NEEDS_MCP
from afterword.cli.invocation import Invocation, command, exclusion, why_off
from afterword.hosts import claude_memory, install


@command("setup", "setup --yes", "setup claude-code", "setup codex --dry-run", "setup --remove")
@click.argument("host", type=click.Choice(HOST_NAMES), required=False)
@click.option("--dry-run", is_flag=True, help="Show the change, and make none.")
@click.option("--remove", is_flag=True, help="Take the hooks and the MCP entry out again.")
@click.option("--yes", "-y", is_flag=True, help="Accept every step but one: it chooses no model.")
def setup(invocation: Invocation, host: str | None, dry_run: bool, remove: bool, yes: bool) -> None:
    """Connect your coding agents, and read past sessions.

    Run it in your project. It adds the hooks and the MCP entry to each host that is installed, turns memory on, reads
    past sessions, offers Claude Code's memory files and a model, and shows the briefing. It asks before each step, and
    can be repeated.

    Name a host to set up only that one. --dry-run shows each change to a host's files in full.
    """
    if invocation.user is not None or invocation.project_name is not None:
        raise click.UsageError("setup takes no --user or --project-name. Add them to the hooks' commands afterwards.")
    run = _Setup(invocation, host, yes=yes, remove=remove)
    run.plan()
    # Nobody has named these hosts, and nobody is there to say no.
    lacks_consent = bool(run.diffs()) and not (host or yes or dry_run or output.is_interactive())
    dry_run = dry_run or lacks_consent
    if invocation.json and host:
        output.as_json({"changes": run.diffs(), "dry_run": dry_run})
    try:
        if dry_run:
            run.preview()
        else:
            run.change_hosts()
            if not remove:
                run.move_in()
    finally:  # The hooks are installed even if a later step fails.
        run.print_steps()
    if invocation.json and not host:
        output.as_json(run.result() | {"dry_run": dry_run})
    if lacks_consent:
        output.remark("error: There is no terminal to ask at. Add --yes to go ahead, or name a host.")
    if run.problems or lacks_consent:
        raise click.exceptions.Exit(2)


class _Setup:
    """One run, for the host that was `named` or else for all. What is not done now becomes a step to print last."""

    def __init__(self, invocation: Invocation, named: str | None, *, yes: bool, remove: bool) -> None:
        self._invocation, self._named, self._yes, self._remove = invocation, named, yes, remove
        self._can_ask = not yes and output.is_interactive()
        self._names = [named] if named else [name for name in HOST_NAMES if remove or install.is_installed(name)]
        self._changes: dict[str, list[install.Change]] = {}
        self._steps: list[str] = []
        self._restarts: list[str] = []
        self._result: dict[str, object] = {"backend": None, "sessions": {}, "imported": 0, "model": None, "summary": ""}
        self.problems: dict[str, str] = {}  # by host

    def diffs(self) -> dict[str, str]:
        return {str(change.path): change.diff() for changes in self._changes.values() for change in changes}

    def result(self) -> dict[str, object]:
        hosts = {"hosts": self._names, "changes": self.diffs(), "problems": self.problems}
        return hosts | self._result | {"next": self._steps + self._restarts}

    def print_steps(self) -> None:
        steps = self._steps + self._restarts
        if steps and output.is_terminal():
            output.remark("\nNext:\n" + "\n".join(f"- {step}" for step in steps))
        elif steps:
            output.remark("\n".join(steps))

    # The hosts

    def plan(self) -> None:
        """Of several hosts, one whose settings cannot be edited does not hold up the others."""
        if not (self._named or self._remove):
            self._say_what_was_found()
        config = self._invocation.config.absolute() if self._invocation.config else None
        for name in self._names:
            try:
                if not (self._remove or config) and install.is_left_to_plugin(load_host(name)):
                    output.remark("The plug-in is enabled, and brings the hooks and the MCP entry.")
                    self._changes[name] = []
                else:
                    self._changes[name] = install.plan(name, remove=self._remove, config=config)
            except AfterwordError as error:
                if self._named:
                    raise
                self._skip(name, error)
        if self._names and not (self._remove or install.has_mcp()):
            output.remark(f"Hooks only. {NEEDS_MCP}")

    def _say_what_was_found(self) -> None:
        titles = ", ".join(load_host(name).title for name in self._names or HOST_NAMES)
        output.remark(f"Found {titles}." if self._names else f"None of these is installed: {titles}.")
        if not self._names:
            self._steps.append(f"No agent is connected. Once you have one, run {self._command('setup')} again.")

    def _skip(self, name: str, error: AfterwordError) -> None:
        self.problems[name], title = str(error), load_host(name).title
        self._changes.pop(name, None)
        output.remark(f"warning: {title} was skipped: {error}")
        self._steps.append(f"Mend the settings of {title}, then run {self._again(name)}.")

    def preview(self) -> None:
        diffs = self.diffs()
        for diff in () if self._invocation.json else diffs.values():
            output.result(diff)
        if not (self._named or self._remove):
            output.remark("Later steps offer to turn memory on, read past sessions, import notes and choose a model.")
        output.remark("Nothing was changed." if diffs or not self._named else "There is nothing to change.")
        if diffs and self._invocation.is_for_a_person:
            output.remark(f"To make the change, run {self._again(self._named)}.")

    def change_hosts(self) -> None:
        for name, changes in list(self._changes.items()):
            host = load_host(name)
            if changes and self._is_change_accepted(name, host, changes):
                try:
                    self._apply(host, changes)
                except AfterwordError as error:
                    if self._named:
                        raise
                    self._skip(name, error)
            elif changes:
                del self._changes[name]
            elif not self._remove:
                output.remark(f"{host.title} is set up already.")
        if self._remove:
            output.remark("Stored memories are untouched." if self.diffs() else "Nothing was removed.")
            for host in filter(install.is_left_to_plugin, map(load_host, self._names)):
                self._steps.append(f"The plug-in still brings the hooks. Disable it in {host.title}.")

    def _is_change_accepted(self, name: str, host: Host, changes: Sequence[install.Change]) -> bool:
        for change in () if self._invocation.json else changes:
            if output.is_terminal():
                output.prose(_describe(change.path, host, remove=self._remove))
            else:
                output.result(change.diff())
        if self._named:
            return not self._can_ask or click.confirm("Make this change?", default=True, abort=True, err=True)
        question = f"Remove Afterword from {host.title}?" if self._remove else f"Set up {host.title}?"
        return self._is_accepted(question, f"To change {host.title} after all, run {self._again(name)}.")

    def _apply(self, host: Host, changes: Sequence[install.Change]) -> None:
        for change in changes:
            change.apply()
        output.remark("Removed." if self._remove else "Installed.")
        after = f"The hooks are in place. {host.after_setup}"
        self._restarts.append(f"Restart {host.title} for that to take effect." if self._remove else after)

    # Memory

    def move_in(self) -> None:
        """Sessions are read before a model is offered, since its cost is worked out from them."""
        if not self._turn_on():
            return
        may_read = not (self._named and self._invocation.json)
        advice = f"To read past transcripts, run {self._command('consolidate')}."
        has_read = may_read and self._is_accepted("Read this project's past transcripts?", advice)
        if has_read:
            self._read_sessions()
        if not self._named:
            self._offer_claude_memory()
        if self._offer_model() and has_read:
            self._read_sessions()
        if not self._named:
            self._show_briefing()

    def _turn_on(self) -> bool:
        invocation = self._invocation
        with invocation.open() as memory:
            self._result["backend"] = memory.backend
            if memory.is_on:
                return True
            if exclusion(memory):
                self._steps.append(why_off(memory))
                return False
        advice = f"Turn it on with {self._command('use', 'local')}."
        if not self._named and (origin := invocation.settings().origins.get(BACKEND)):
            self._steps.append(f"Memory stays off, as set by {output.with_tilde(origin)}. {advice}")
            return False
        if not self._is_accepted("Memory is off. Turn it on, on this machine only?", f"Memory is off. {advice}"):
            return False
        use.choose_backend(invocation, "local")
        self._result["backend"] = "local"
        output.remark("Memory is now local.")
        return True

    def _read_sessions(self) -> None:
        with self._invocation.memory() as memory:
            report = transfer.run_consolidation(self._invocation, memory, [], approve=self._approve)
        self._result["sessions"] = Counter(each.status for each in report.sessions)

    def _approve(self, estimate: CostEstimate) -> bool:
        """A model or a server may have been chosen earlier. `--yes` does not spend its money on a whole history."""
        if self._named or self._can_ask or not (estimate.calls and estimate.may_cost_money):
            return transfer.approve_cost(estimate)
        self._steps.append(f"{transfer.describe_cost(estimate)} To go ahead, run {self._command('consolidate')}.")
        return False

    def _offer_claude_memory(self) -> None:
        if not (folder := claude_memory.find_folder(self._invocation.project or Path.cwd())):
            return
        later = f"{self._invocation.command_line()} import {output.shell_path(folder)}"
        advice = f"To import Claude Code's notes, run `{later}`."
        try:
            with self._invocation.memory() as memory:
                self._result["imported"] = transfer.import_claude_memory(
                    self._invocation, memory, folder, lambda question: self._is_accepted(question, advice)
                )
        except (InputError, UnavailableError) as error:
            output.remark(f"warning: Claude Code's notes were not imported: {error}")

    def _offer_model(self) -> bool:
        """The host's model spends the user's quota, so only an explicit answer chooses it, and never `--yes`."""
        invocation = self._invocation
        settings = invocation.settings()
        backend = settings.memory.backend
        setting = use.model_setting(invocation, backend)
        writers = [name for name in self._changes if load_host(name).can_write_briefing]
        if not (setting and writers) or setting in settings.origins:
            return False
        name, estimate = writers[0], None
        for candidate in writers if self._can_ask or not self._named else ():
            with suppress(ConfigError):  # The host's program is not on PATH.
                name, estimate = candidate, use.check_model(invocation, backend, candidate)
                break
        title = load_host(name).title
        if estimate:
            self._say_what_it_costs(title, estimate)
            if self._can_ask and click.confirm(f"Let {title} write the briefing?", default=False, err=True):
                use.save_model(invocation, backend, name)
                return True
        choose = self._command("use", "local", "--model", name)
        self._steps.append(f"To have {title} write the briefing, on your quota: {choose}.")
        return False

    def _say_what_it_costs(self, title: str, estimate: CostEstimate) -> None:
        who_pays = estimate.who_pays()
        self._result["model"] = vars(estimate) | {"who_pays": who_pays}
        limit = f", up to {estimate.daily_limit} a day" if estimate.daily_limit is not None else ""
        past = f"Reading {plural(estimate.sessions, 'past session')} would take about {plural(estimate.calls, 'call')}"
        output.remark(
            f"\n{title} can write a much better briefing, in about three calls for each new session{limit}. "
            + (f"{past} and {estimate.characters:,} characters. " if estimate.calls else "")
            + who_pays
        )

    def _show_briefing(self) -> None:
        with self._invocation.memory() as memory:
            briefing = self._result["summary"] = memory.briefing()
        if not briefing:
            output.remark("\nThere is no briefing yet. It grows from your sessions in this project.")
            self._steps.append(f"To start it with a note of your own, run {self._command('retain', 'TEXT')}.")
        else:
            if not self._invocation.json:
                output.remark("\nThis is what a new session is told:\n")
                click.get_current_context().invoke(browse.show)
            self._steps.append(f"To search what was said, run {self._command('recall', 'WORDS')}.")
        self._steps.append(f"To see and correct memory in a browser, run {self._command('ui')}.")

    def _is_accepted(self, question: str, otherwise: str) -> bool:
        output.progress.hide()
        if self._yes or (self._can_ask and click.confirm(question, default=True, err=True)):
            return True
        self._steps.append(otherwise)
        return False

    def _command(self, *words: str) -> str:
        return self._invocation.quoted_command(*words)

    def _again(self, name: str | None) -> str:
        return self._command("setup", *filter(None, [name, "--remove" if self._remove else None]))


def _describe(path: Path, host: Host, *, remove: bool) -> str:
    parts = {"hooks": host.hooks_file, "MCP entry": host.mcp_file}
    what = " and ".join(name for name, file in parts.items() if file == path)
    return f"{'Removing' if remove else 'Adding'} Afterword's {what}: {output.short_path(path)}"
