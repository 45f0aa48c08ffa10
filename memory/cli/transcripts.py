"""The command that reads past transcripts: consolidate."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from afterword import ConsolidationReport, Memory, SessionResult
from afterword._text.strings import plural
from afterword.cli import models, output
from afterword.cli.hints import next_step
from afterword.cli.invocation import Invocation, command

_FILES_NAMED = 5  # on a terminal, for each outcome


@command(
    "consolidate",
    "consolidate --model claude-code",
    "consolidate ~/.codex/sessions",
    "consolidate chat.json --model http://localhost:11434/v1#qwen3:4b",
)
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@models.model_option
def consolidate(invocation: Invocation, paths: Sequence[Path], model: str | None) -> None:
    """Read past transcripts, and update the briefing.

    With no PATHS, this project's sessions are found where Claude Code, Codex, Copilot CLI, Cursor, Gemini CLI, omp,
    OpenCode and pi keep them. Each transcript is filed under the project that it was recorded in; --project files
    them all under that one.
    """
    with invocation.memory(model=model) as memory:
        report = run_consolidation(invocation, memory, paths)
    if report.summaries and not report.model and report.sessions:
        output.remark(models.WHAT_A_MODEL_ADDS)
    if any(result.status == "pending" for result in report.sessions):
        next_step(invocation, "see what the pending sessions wait for", "status")
    elif report.summaries and report.sessions:
        next_step(invocation, "see what a new session is told", "show")
    elif report.sessions:
        next_step(invocation, "see what was read", "sessions")


def run_consolidation(invocation: Invocation, memory: Memory, paths: Sequence[Path]) -> ConsolidationReport:
    report = memory.consolidate(paths or None, one_project=bool(invocation.project), approve=models.approve)
    if invocation.json:
        fields = ("source", "status", "digest", "project", "engine", "detail")
        sessions = [{name: getattr(result, name) for name in fields} for result in report.sessions]
        output.as_json({"sessions": sessions, "summaries": report.summaries})
    elif output.is_terminal():
        _print_outcomes(report)
    else:
        _print_results(report)
    for problem in dict.fromkeys(report.problems):
        output.remark(f"warning: the briefing was not rewritten: {problem.rstrip('.')}.")
    if report.sessions:
        _print_totals(report, memory)
    elif paths:
        output.remark("No transcripts were found there.")
    else:
        output.remark(f"No transcripts of {invocation.project or Path.cwd()} were found. Name files or folders.")
    return report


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
            output.result(f"  {output.clipped_path(output.home_relative(result.source or Path()))}")
            if result.detail:
                output.prose(f"  - {result.detail}")
        if len(results) > _FILES_NAMED:
            output.result(f"  and {len(results) - _FILES_NAMED:,} more with remarks, which `--json` lists")
    for summary in report.summaries[:_FILES_NAMED]:
        output.prose(f"Summary: {output.home_relative(summary)}")
    if len(report.summaries) > _FILES_NAMED:
        output.result(f"and the summaries of {plural(len(report.summaries) - _FILES_NAMED, 'more project')}")


def _print_results(report: ConsolidationReport) -> None:
    if report.sessions:
        rows = [(each.status, output.home_relative(each.source or Path()), each.detail) for each in report.sessions]
        output.table(("Status", "Transcript", "Remarks"), rows, unbroken=1)
    for summary in report.summaries:
        output.result(f"Summary: {output.home_relative(summary)}")


def _print_totals(report: ConsolidationReport, memory: Memory) -> None:
    """This exits with 2 if no file was a transcript."""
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
    if counts["skipped"] == len(report.sessions):
        output.remark(f"error: {report.sessions[0].source}: {report.sessions[0].detail}.")
        raise click.exceptions.Exit(2)
