"""The commands that move memories in bulk: consolidate, sync, export and import."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import click

from afterword import AfterwordError, ConsolidationReport, CostEstimate, Memory, SessionResult
from afterword._system.files import write_atomically
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import one_line, plural, shorten
from afterword.cli import output
from afterword.cli.invocation import BULK_SECONDS, Invocation, command, model_option
from afterword.hosts import claude_memory

_FILES_NAMED = 5  # on a terminal, for each outcome
_WHAT_A_MODEL_ADDS = (
    "A model would add what the project is, your rules, its decisions and its pitfalls: "
    "`afterword use local --model claude-code` (or codex)."
)
_CALLS_WORTH_ASKING_ABOUT = 10
_PREVIEW_CHARS = 240


@command(
    "consolidate",
    "consolidate --model claude-code",
    "consolidate ~/.codex/sessions",
    "consolidate chat.json --model http://localhost:11434/v1#qwen3:4b",
)
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@model_option
def consolidate(invocation: Invocation, paths: Sequence[Path], model: str | None) -> None:
    """Read past transcripts and commits, and update the briefing.

    With no PATHS, this project's sessions are found where Claude Code, Codex, Copilot CLI, Cursor, Gemini CLI, omp,
    OpenCode and pi keep them. Each transcript is filed under the project that it was recorded in; --project files
    them all under that one.
    """
    with invocation.memory(model=model) as memory:
        report = run_consolidation(invocation, memory, paths, approve=approve_cost)
    if invocation.json:
        fields = ("source", "status", "digest", "project", "engine", "detail")
        sessions = [{name: getattr(result, name) for name in fields} for result in report.sessions]
        output.as_json({"sessions": sessions, "summaries": report.summaries})
    if {result.status for result in report.sessions} == {"skipped"}:
        output.remark(f"error: {report.sessions[0].source}: {report.sessions[0].detail}.")
        raise click.exceptions.Exit(2)
    if report.summaries and not report.model and report.sessions:
        output.remark(_WHAT_A_MODEL_ADDS)
    if any(result.status == "pending" for result in report.sessions):
        invocation.next_step("see what the pending sessions wait for", "status")
    elif report.summaries and report.sessions:
        invocation.next_step("see what a new session is told", "show")
    elif report.sessions:
        invocation.next_step("see what was read", "sessions")


def run_consolidation(
    invocation: Invocation, memory: Memory, paths: Sequence[Path], *, approve: Callable[[CostEstimate], bool]
) -> ConsolidationReport:
    """Consolidate and say what came of it. JSON is left to the caller."""
    report = memory.consolidate(paths or None, one_project=bool(invocation.project), approve=approve)
    if invocation.is_for_a_person:
        _print_outcomes(report)
    elif not invocation.json:
        output.rows((each.status, str(each.source or "."), each.detail) for each in report.sessions)
        for summary in report.summaries:
            output.result(f"Summary: {summary}")
    for problem in dict.fromkeys(report.problems):
        output.remark(f"warning: the briefing was not rewritten: {problem.rstrip('.')}.")
    if report.sessions:
        _print_totals(report, memory)
    elif paths:
        output.remark("No transcripts were found there.")
    else:
        output.remark(f"No transcripts of {invocation.project or Path.cwd()} were found.")
        output.suggest("If they are kept elsewhere", f"{invocation.command_line()} consolidate FOLDER")
    if commits := len(memory.list(kind="commit")):
        output.remark(f"{plural(commits, 'commit')} of the repository can be searched.")
    return report


def describe_cost(estimate: CostEstimate) -> str:
    return (
        f"{estimate.model} is to read {plural(estimate.sessions, 'session')}: "
        f"about {plural(estimate.calls, 'call')} and {estimate.characters:,} characters."
    )


def approve_cost(estimate: CostEstimate) -> bool:
    """Say what is about to be sent. At a terminal, ask before a large run that may cost money."""
    if not estimate.calls:
        return True
    output.remark(describe_cost(estimate))
    if not estimate.may_cost_money:
        return True
    output.remark(estimate.who_pays())
    if estimate.daily_limit is not None and estimate.calls > estimate.daily_limit:
        output.remark(f"The newest go first, {estimate.daily_limit} calls a day (memories.maxCallsPerDay).")
    if estimate.calls > _CALLS_WORTH_ASKING_ABOUT and output.is_interactive():
        return click.confirm("Go ahead?", default=True, err=True)
    return True


def _print_outcomes(report: ConsolidationReport) -> None:
    """A few files are all named. Of many, only those with a remark are, since the totals cover the rest."""
    is_short = len(report.sessions) <= _FILES_NAMED
    groups: defaultdict[str, list[SessionResult]] = defaultdict(list)
    for result in report.sessions:
        if is_short or result.detail:
            groups[result.status].append(result)
    for status, results in groups.items():
        output.result(f"{status.capitalize()}:")
        for result in results[:_FILES_NAMED]:
            path, room = output.local_path(result.source or Path()), max(output.width() - 2, 10)
            output.result(f"  {path}" if len(path) <= room else f"  …{path[1 - room :]}")  # Its end tells files apart.
            if result.detail:
                output.prose(f"  - {result.detail}")
        if len(results) > _FILES_NAMED:
            output.result(f"  and {len(results) - _FILES_NAMED:,} more with remarks, which `--json` lists")
    for summary in report.summaries[:_FILES_NAMED]:
        output.prose(f"Summary: {output.local_path(summary)}")
    if len(report.summaries) > _FILES_NAMED:
        output.result(f"and the summaries of {plural(len(report.summaries) - _FILES_NAMED, 'more project')}")


def _print_totals(report: ConsolidationReport, memory: Memory) -> None:
    counts = Counter(result.status for result in report.sessions)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    output.remark(
        f"{totals}. {plural(report.model_calls, 'model call')}."
        if report.model and not counts["retained"]
        else f"{totals}."
    )
    if any(result.project not in (None, memory.scope.key) for result in report.sessions):
        output.remark(
            "Sessions recorded in other folders were filed under those projects. To file them here, add --project ."
        )


@command("sync", "sync --redirect")
@click.option("--timeout", type=click.FloatRange(0, 86_400), default=600, show_default=True, help="Seconds to wait.")
@click.option(
    "--redirect", is_flag=True, help="Send writes that are queued for an earlier backend or bank to this one."
)
def sync(invocation: Invocation, timeout: float, redirect: bool) -> None:
    """Deliver what is queued, and retry what was set aside."""
    with invocation.memory() as memory:
        output.progress("Delivering and indexing", 0, 0)
        memory.deliver(timeout, retry=True, redirect=redirect)
        memory.flush(timeout)
        status = memory.status()
    if invocation.json:
        output.as_json(status)
    if status.set_aside:
        raise AfterwordError("\n".join(["Refused again:", *status.set_aside, "To drop one: afterword forget ID"]))
    if others := status.details.get("other queues"):
        raise AfterwordError(f"This project has nothing left to deliver. Still queued: {others}.")
    output.remark("Everything is delivered.")


@command("export > memories.jsonl", "export memories.jsonl", "export --notes for-the-team.jsonl")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="-")
@click.option("--notes", is_flag=True, help="For sharing: only this project's notes, with no messages or global notes.")
def export(invocation: Invocation, file: Path, notes: bool) -> None:
    """Write this project's memories as JSON Lines.

    Without --notes, that includes every message of every session.
    """
    with invocation.memory() as memory:
        lines = memory.export(notes_only=notes)
    text = "".join(f"{line}\n" for line in lines)
    is_pipe_or_device = file.exists() and not file.is_file()
    if str(file) == "-":
        sys.stdout.write(text)
    elif is_pipe_or_device or not file.parent.is_dir():  # An atomic write would replace the pipe, or make the folder.
        file.write_bytes(text.encode())
    else:
        write_atomically(file, text)
    if str(file) != "-" and not (is_pipe_or_device or invocation.json):
        output.remark(f"Exported {plural(len(lines) - 1, 'item')} to {file}.")
        output.suggest(
            "To read it into the project that you are in", f"afterword import {output.shell_path(file.absolute())}"
        )


class _FileOrFolder(click.File):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return Path(value) if value and os.path.isdir(value) else super().convert(value, param, ctx)  # noqa: PTH112


@command(
    "import < memories.jsonl",
    "--backend hindsight import memories.jsonl",
    "import ~/.claude/projects/NAME/memory",
    name="import",
)
@click.argument("file", type=_FileOrFolder("rb"), default="-")
def import_memories(invocation: Invocation, file: BinaryIO | Path) -> None:
    """Read an export, or Claude Code's memory, into this project.

    FILE is an export, or the folder of Claude Code's memory files, which are never changed. Importing the same again
    changes nothing.
    """

    def ask(question: str) -> bool:
        return not output.is_interactive() or click.confirm(question, default=True, abort=True, err=True)

    with invocation.memory() as memory:
        if isinstance(file, Path):
            count = import_claude_memory(invocation, memory, file, ask)
        else:
            count = _import(invocation, memory, file)
    if invocation.json:
        output.as_json({"imported": count})
    elif not isinstance(file, Path):
        output.remark(f"Imported {plural(count, 'item')}.")
        output.suggest("To see the briefing", f"{invocation.command_line()} show")


def _import(invocation: Invocation, memory: Memory, lines: BinaryIO | Sequence[str]) -> int:
    count = len(memory.import_lines(lines))
    output.progress("Delivering", 0, 0)
    invocation.deliver(memory, BULK_SECONDS)
    return count


def import_claude_memory(invocation: Invocation, memory: Memory, folder: Path, ask: Callable[[str], bool]) -> int:
    """Show the notes that are new, import them if `ask` says so, and return how many were."""
    problems: dict[Path, str] = {}
    settings = invocation.settings()
    found = claude_memory.read_notes(folder, Sanitizer((*settings.secrets, *settings.patterns)), problems)
    for path, reason in problems.items():
        output.remark(f"warning: skipped {output.short_path(path)}: {reason.rstrip('.')}.")
    if not (notes := claude_memory.new_notes(memory, found) if found else []):
        output.remark("Claude Code's memory has no new notes.")
        return 0
    output.remark(f"\nClaude Code has {plural(len(notes), 'note')} to import, in {output.short_path(folder)}:")
    for note in notes:
        edited = " (edited)" if note.details["replaces"] else ""
        text = " · ".join(map(one_line, note.text.split("\n\n")))
        output.remark(f"- {note.ref}{edited}: {shorten(text, _PREVIEW_CHARS)}")
    output.remark("A model wrote them, so they are searched, but kept out of the briefing. No file is changed.")
    if not ask("Import them?"):
        return 0
    count = _import(invocation, memory, claude_memory.as_export(notes))
    listing = invocation.quoted_command("list", "--kind", claude_memory.KIND)
    output.remark(f"Imported {plural(count, 'note')}, which {listing} shows.")
    return count
