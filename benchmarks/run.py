"""Measure every figure in docs/benchmarks.md. Name some of the benchmarks to run only those."""

import argparse
import os
import platform
from pathlib import Path

import ablation
import briefing
import hindsight_backfill
import hook_replay
import lifecycle
import project_recall
import recall_quality
import recall_speed
import redaction
import service
import summaries

BENCHMARKS = {
    "briefing": briefing.briefings,
    "changes": briefing.changed_facts,
    "small-model": briefing.small_model,
    "one-more-turn": briefing.one_more_turn,
    "one-more-hook": briefing.one_more_turn_by_hooks,
    "consolidation": summaries.consolidation,
    "reading": summaries.reading,
    "redaction": redaction.measure,
    "quality": recall_quality.ours,
    "peers": recall_quality.peers,
    "projects": project_recall.quality,
    "first-recall": project_recall.first_recall,
    "ablation": ablation.ablate,
    "speed": recall_speed.against_peers,
    "scale": recall_speed.at_scale,
    "turns": lifecycle.turns,
    "hindsight": lifecycle.hindsight,
    "hindsight-backfill": hindsight_backfill.measure,
    "import": lifecycle.importing,
    "hooks": lifecycle.hooks,
    "hook-replay": hook_replay.replay,
    "service": service.local,
    "service-on-hindsight": service.hindsight,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    for name in options.names or BENCHMARKS:
        print(f"\n## {name}", flush=True)
        BENCHMARKS[name](options.data.resolve())
