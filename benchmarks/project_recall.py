"""Recall over a whole project: how often it finds the answer, and what a backfill costs."""

import time
from pathlib import Path
from statistics import mean

from corpora import answers, projects
from harness import afterword, percentile, report, scratch, timed, wait_for_worker

from afterword import Memory


def quality(data: Path) -> None:
    for project in projects(data):
        with scratch() as root, Memory.open(background=False) as memory:
            memory.consolidate(project.unpack(root), one_project=True)
            started = time.process_time()
            memory.flush(3600)
            report(f"{project.name}: embedding", f"{time.process_time() - started:.1f} s of CPU")
            for budget in ("low", "mid", "high"):
                shares = [
                    mean(
                        any(
                            answers(entry, hit.text) for hit in memory.recall(entry["question"], limit=5, budget=budget)
                        )
                        for entry in entries
                    )
                    for entries in (project.episodes, project.durable)
                ]
                report(f"{project.name}, {budget}", "episodes {:.3f}; durable facts {:.3f}".format(*shares))


def first_recall(data: Path) -> None:
    """Whole commands. The first starts the worker that embeds, and the warm ones run after that has ended."""
    for project in projects(data):
        with scratch() as root:
            afterword("--project", ".", "consolidate", *project.unpack(root))
            questions = [entry["question"] for entry in project.episodes[:9]]
            first = timed(afterword, "recall", questions[0])
            wait_for_worker(root / "home")
            search = afterword("status")["details"]["search"]
            warm = percentile(timed(afterword, "recall", question) for question in questions)
        report(project.name, f"first {first:.0f} ms; warm {warm:.0f} ms ({first / warm:.2f} times); then {search}")
