"""What memory costs an agent: a turn, a recall over HTTP, an import, a hook."""

import compileall
import json
import logging
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from corpora import history, sample_questions
from harness import AFTERWORD, in_fresh_process, percentile, report, scratch, timed, wait_for_worker
from recall_speed import fill

import afterword
from afterword import Memory

_BARE_IMPORTS = "import json, re, sqlite3"
_SMALL_TALK = ("yes", "ok do it", "thanks!", "continue", "commit and push", "looks good")


def turns(data: Path) -> None:
    from support.hindsight_server import free_port

    texts = [turn["text"] for turn in history(data, 30_000)]
    down = f"memory.backend: hindsight\nhindsight.apiUrl: http://127.0.0.1:{free_port()}"
    for label, config in (("local", "memory.backend: local"), ("hindsight, server down", down)):
        with scratch(config):
            times = in_fresh_process(time_turns, texts)
        for span, part in (("turns 10 to 510", times[10:510]), ("turns 5,000 to 5,500", times[5000:])):
            report(
                f"after_turn, {label}, {span}", f"p50 {percentile(part):.2f} ms; p99 {percentile(part, 0.99):.1f} ms"
            )


def time_turns(texts: list[str]) -> list[float]:
    logging.getLogger("afterword").setLevel(logging.ERROR)
    with Memory.open() as memory, memory.session("long") as session:
        return [timed(session.after_turn, texts[at], " ".join(texts[at + 1 : at + 5])) for at in range(0, 27_500, 5)]


def hindsight(data: Path) -> None:
    """The same bank, query and options through both clients, each going first half of the time."""
    from hindsight_client import Hindsight

    from support.hindsight_server import HindsightServer

    with (
        HindsightServer() as server,
        scratch(server.config("bench", scoping="global")),
        Memory.open(backend="hindsight") as memory,
    ):
        fill(memory, history(data, 300))
        official = Hindsight(base_url=server.url, api_key=server.token)
        calls = {
            "Afterword": lambda query: memory.recall(query, limit=1000, max_tokens=1024),
            "hindsight-client": lambda query: official.recall(
                "bench", query, types=["world", "experience"], max_tokens=1024
            ),
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for number, query in enumerate(sample_questions(data, 200)):
            for name in sorted(calls, reverse=bool(number % 2)):
                times[name].append(timed(calls[name], query))
        official.close()
    ours, theirs = (percentile(each[10:]) for each in times.values())
    report(
        "Hindsight recall p50",
        f"{ours:.1f} ms, against {theirs:.1f} ms for hindsight-client ({ours / theirs:.2f} times)",
    )


def importing(data: Path) -> None:
    for statement in ("import afterword", "from afterword import Memory"):
        program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        times = (float(subprocess.check_output([sys.executable, "-P", "-c", program])) * 1000 for _ in range(15))
        report(f"`{statement}`", f"{percentile(times):.0f} ms")


def hooks(data: Path) -> None:
    """Time each hook as a whole process. A pause after each lets the background process run, as in a conversation."""
    times: dict[str, list[float]] = {"SessionStart": [], "UserPromptSubmit": [], "Stop": []}
    compileall.compile_dir(afterword.__path__[0], quiet=1)  # As pip does. An editable install may have no .pyc files.
    with scratch() as root:
        with Memory.open() as memory:
            fill(memory, history(data, 10_000))
        for number, prompt in enumerate(sample_questions(data, 21)):
            starts_session = number % 3 == 0
            names = list(times) if starts_session else ["UserPromptSubmit", "Stop"]
            for name in names:
                event = {"session_id": f"s{number // 3}", "cwd": str(root / "project")}
                event |= {"prompt": prompt, "last_assistant_message": f"I looked into it, for the {number}th time."}
                times[name].append(timed(run_hook, name, event))
                time.sleep(1.5)
        quiet = time_quiet_hooks(root / "project")
    for name, each in times.items():
        report(f"{name} hook, 10,000 items", f"p50 {percentile(each):.0f} ms; slowest {max(each):.0f} ms")
    bare = quiet.pop("bare")
    report(f'`python -c "{_BARE_IMPORTS}"`', f"p50 {bare:.0f} ms")
    for name, median in quiet.items():
        report(f"{name} hook that does not search", f"p50 {median:.0f} ms ({median / bare:.2f} times)")


def time_quiet_hooks(project: Path) -> dict[str, float]:
    """The medians of the hooks and of a bare Python, which take turns so that other load slows all alike."""
    times: defaultdict[str, list[float]] = defaultdict(list)
    for number, prompt in enumerate(_SMALL_TALK * 3):
        os.environ["HOST_SESSION"] = session = f"small-talk-{number}"  # A host gives each session its own variables.
        event = {"session_id": session, "cwd": str(project), "prompt": prompt, "source": "startup"}
        event["last_assistant_message"] = f"Done, for the {number}th time."
        # The dearest call that gets nothing: its error is of a kind that may have a remedy.
        event |= {"tool_input": {"command": "make docs | tail"}, "tool_response": "sh: 1: make: not found"}
        for name in ("SessionStart", "UserPromptSubmit", "PostToolUse", "Stop", "SessionEnd"):
            bare = [sys.executable, "-c", _BARE_IMPORTS]
            times["bare"].append(timed(subprocess.run, bare, capture_output=True, check=True))
            times[name].append(timed(run_hook, name, event))
            wait_for_worker(project.with_name("home"))
    return {name: percentile(each) for name, each in times.items()}


def run_hook(name: str, event: dict[str, Any]) -> bytes:
    """A hook exits with 0 even if it fails, and one that failed would look fast."""
    stdin = json.dumps({"hook_event_name": name, **event}).encode()
    done = subprocess.run([AFTERWORD, "hook", "claude-code"], input=stdin, capture_output=True)
    if done.stderr:
        raise RuntimeError(done.stderr.decode())
    return done.stdout
