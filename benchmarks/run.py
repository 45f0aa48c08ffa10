"""Measure every figure in docs/benchmarks.md. Name some of the benchmarks to run only those."""

import argparse
import io
import os
import pkgutil
import platform
import subprocess
import sys
import tarfile
from pathlib import Path

from harness import CACHE, ROOT

BENCHMARKS = {
    "briefing": "briefing:briefings",
    "small-window": "briefing:small_window",
    "repeats": "repeats:repeats",
    "remedies": "repeats:remedies",
    "decisions": "decisions:decisions",
    "hook-scale": "hook_scale:measure",
    "changes": "briefing:changed_facts",
    "small-model": "small_model:measure",
    "one-more-turn": "briefing:one_more_turn",
    "one-more-hook": "briefing:one_more_turn_by_hooks",
    "consolidation": "summaries:consolidation",
    "reading": "summaries:reading",
    "redaction": "redaction:measure",
    "quality": "recall_quality:ours",
    "peers": "recall_quality:peers",
    "projects": "project_recall:quality",
    "first-recall": "project_recall:first_recall",
    "ablation": "ablation:ablate",
    "throughput": "recall_speed:throughput",
    "speed": "recall_speed:against_peers",
    "scale": "recall_speed:at_scale",
    "turns": "lifecycle:turns",
    "hindsight": "lifecycle:hindsight",
    "hindsight-backfill": "hindsight_backfill:measure",
    "hindsight-turns": "hindsight_backfill:turns",
    "machines": "machines:measure",
    "import": "lifecycle:importing",
    "hooks": "lifecycle:hooks",
    "hook-replay": "hook_replay:replay",
    "service": "service:local",
    "service-on-hindsight": "service:hindsight",
    "users": "users:measure",
    "viewer": "viewer:measure",
}


def install(commit: str) -> Path:
    """A Python that has that commit of Afterword, installed as this checkout is."""
    full_name = subprocess.check_output(["git", "rev-parse", "--verify", f"{commit}^{{commit}}"], cwd=ROOT, text=True)
    folder = CACHE / f"afterword-{full_name.strip()}"
    if not folder.exists():
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as archive:
            archive.extractall(folder, filter="data")
    subprocess.run(["make", "--silent", ".venv/.linked"], cwd=folder, check=True)
    subprocess.run([folder / ".venv/bin/python", "-m", "compileall", "-q", "build"], cwd=folder, check=True)
    return folder / ".venv/bin/python"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--against", metavar="COMMIT", help="run each benchmark on this commit too, just before")
    parser.add_argument("--label", default="", help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if not options.label:
        print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores", flush=True)
    pythons = {options.against: install(options.against), "this checkout": sys.executable} if options.against else {}
    for name in options.names or BENCHMARKS:
        for label, python in pythons.items():
            subprocess.run([python, __file__, "--data", options.data, "--label", f", {label}", name], check=True)
        if not pythons:
            print(f"\n## {name}{options.label}", flush=True)
            pkgutil.resolve_name(BENCHMARKS[name])(options.data.resolve())
