"""consolidate."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from afterword._backend.summaries import CostEstimate
from afterword._memory import Memory
from afterword._text.strings import plural
from afterword.cli import models, output
from afterword.cli.invocation import Invocation, command


@command(
    "consolidate",
    "consolidate --model claude-code",
    "consolidate ~/.codex/sessions",
    "consolidate chat.json --model http://localhost:11434/v1#qwen3:4b",
)
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@models.model_option
def consolidate(invocation: Invocation, paths: Sequence[Path], model: str | None) -> None:
    """Turn transcripts into digests and memory_summary.md.

    With no PATHS, this project's sessions are found where omp, pi, Claude Code, Codex and Gemini CLI keep them.
    Each transcript is filed under the project that it was recorded in; --project files them all under that one.
    """
    with invocation.memory(model=model) as memory:
        run_consolidation(invocation, memory, paths)


def run_consolidation(invocation: Invocation, memory: Memory, paths: Sequence[Path]) -> None:
    from afterword._transfer import consolidate as consolidation
    from afterword.transcripts.discovery import discover, expand

    runtime = memory._runtime
    files = expand(paths) if paths else discover(runtime.cwd)
    with output.progress() as progress:

        def approve(estimate: CostEstimate) -> bool:
            progress.hide()
            return models.approve(estimate)

        one_project = bool(invocation.project)
        report = consolidation.consolidate(runtime, files, one_project=one_project, progress=progress, approve=approve)

    if invocation.json:
        fields = ("source", "status", "digest", "project", "engine", "detail")
        sessions = [{name: getattr(outcome, name) for name in fields} for outcome in report.outcomes]
        output.as_json({"sessions": sessions, "summaries": report.summaries})
    elif report.outcomes:
        rows = [(each.status, output.home_relative(each.source), each.detail) for each in report.outcomes]
        output.table(("Status", "Transcript", "Remarks"), rows, unbroken=1)
    for summary in report.summaries if not invocation.json else ():
        output.result(f"Summary: {output.home_relative(summary)}")

    counts = Counter(outcome.status for outcome in report.outcomes)
    for problem in dict.fromkeys(report.problems):
        output.remark(f"warning: the briefing was not rewritten: {problem.rstrip('.')}.")
    if not files:
        output.remark(
            "No transcripts were found there."
            if paths
            else f"No transcripts of {runtime.cwd} were found. Name files or folders."
        )
        return
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    output.remark(f"{tally}." + (f" {plural(report.model_calls, 'model call')}." if report.has_model else ""))
    if any(outcome.project not in (None, runtime.scope.key) for outcome in report.outcomes):
        output.remark(
            "Sessions recorded in other folders were filed under those projects. To file them here, add --project ."
        )
    if counts["skipped"] == len(files):
        output.remark(f"error: {files[0]}: {report.outcomes[0].detail}.")
        raise click.exceptions.Exit(2)
    if report.summaries and not report.has_model:
        output.remark(models.WHAT_A_MODEL_ADDS)
