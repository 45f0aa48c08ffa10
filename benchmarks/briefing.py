"""How good a whole project's briefing is, and what it costs: with no model, a large one, and a small one."""

import ctypes
import json
import logging
import os
import re
import resource
import shutil
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness import afterword, in_fresh_process, report, scratch
from lifecycle import run_hook
from replay import Replay

from afterword import Memory
from afterword.transcripts import read_transcript

from support import hooks, transcripts

# Where replies are replayed from, and where briefings and dropped notes are left for a judge to read.
REPLIES = Path(os.environ["REPLIES"]).absolute() if os.environ.get("REPLIES") else None
_CONFIG = """memory.backend: local
memories: {{embeddingModel: none, maxSecondsPerRun: 86400, maxCallsPerRun: 9999, contextWindow: {}}}"""
_SET_CHILD_SUBREAPER = 36
_LARGE_WINDOW = 150_000
_LINE_CHARS = 400
_SESSIONS_OF_A_SAMPLE = 10


def briefings(data: Path) -> None:
    """Each history in a copy of its repository, and again with none. The map's prompts are the same for both."""
    for name, key in keys(data):
        lessons = json.loads((data / "histories" / f"{name}.repeats.json").read_bytes())["lessons"]
        key |= {"lessons": [lesson for lesson in lessons if len(lesson["repeats"]) > 1]}
        for label, repository in ((name, data / "repositories" / name), (f"{name}.alone", None)):
            with history(data, name, _LARGE_WINDOW, repository) as files:
                afterword("consolidate", "--project", ".", *files)
                report(f"{label}, no model", scored(key, shown(f"{label}.no-model")))
                _with_a_large_model(label, key, files, Replay(REPLIES and REPLIES / name))


def small_window(data: Path) -> None:
    """The large model on each history's latest sessions, at a window of 4,096 tokens and at its own."""
    for name, key in keys(data):
        for window in (4096, _LARGE_WINDOW):
            with history(data, name, window, data / "repositories" / name) as files:
                model = Replay(REPLIES and REPLIES / name)
                _with_a_large_model(f"{name}.latest.{window}", key, latest_sessions(files), model)


def keys(data: Path) -> list[tuple[str, dict[str, Any]]]:
    files = sorted((data / "histories").glob("*.key.json"))
    return [(file.name.removesuffix(".key.json"), json.loads(file.read_bytes())) for file in files]


def latest_sessions(files: Sequence[Path]) -> list[Path]:
    """The last ten that are neither trivial nor long."""
    chosen = [file for file in files if 2000 < _text_size([file]) < 12_000 and not read_transcript(file).subagent]
    return chosen[-_SESSIONS_OF_A_SAMPLE:]


def changed_facts(data: Path) -> None:
    """Each pair is saved as two notes in a project of its own, and the model's merge judges it."""
    pairs = json.loads((data / "changed-facts.json").read_bytes())
    model, marked = Replay(REPLIES and REPLIES / "changed-facts"), []
    with scratch(_CONFIG.format(_LARGE_WINDOW)) as root:
        for number, pair in enumerate(pairs):
            folder = root / str(number)
            folder.mkdir()
            lines = [{"text": pair["earlier"], "at": "2026-03-02"}, {"text": pair["later"], "at": "2026-04-20"}]
            afterword("--project", folder, "import", transcripts.write(folder / "notes.jsonl", lines))
            with Memory.open(cwd=folder, model=model) as memory:
                _consolidate(memory, [])
                marked.append(memory.list()[0].superseded)
    if not _is_waiting("Changed facts", model):
        for label, replaced in (("Changes found", True), ("False alarms", False)):
            verdicts = [mark for mark, pair in zip(marked, pairs, strict=True) if pair["replaced"] == replaced]
            report(label, f"{sum(verdicts)} of {len(verdicts)}")


def one_more_turn(data: Path) -> None:
    """The CPU that one turn costs, with its delivery, digest and briefing, and the model calls that it causes."""
    model = Replay(None)
    with scratch(_CONFIG.format(_LARGE_WINDOW)), Memory.open(model=model) as memory:
        session, turns = memory.session("long"), 0

        def talk(count: int, *, flush: bool) -> None:
            nonlocal turns
            for number in range(turns, turns + count):
                calls = [
                    {"name": "edit", "arguments": {"path": f"src/module_{number % 50}.py"}, "status": "ok"},
                    {"name": "bash", "arguments": {"command": f"pytest tests/test_{number % 50}.py"}, "status": "ok"},
                ]
                session.after_turn(f"Fix widget {number}.", f"Widget {number} now checks its input.", tool_calls=calls)
                if flush:
                    memory.flush()
            turns += count

        for length in (200, 2000):
            talk(length - turns, flush=False)
            memory.flush(600)
            started = time.process_time()
            talk(50, flush=True)
            cost = f"{(time.process_time() - started) * 1000 / 50:.1f} ms of CPU, {model.calls.total()} calls"
            report(f"One more turn at {length:,}", cost)


def one_more_turn_by_hooks(data: Path) -> None:
    """The CPU of a turn's two hooks, without recall, and of the worker that reads the transcript. Linux only."""
    in_fresh_process(_time_hooked_turns)


def _time_hooked_turns() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # A worker outlives its hook, and then becomes our child.
    with scratch(_CONFIG.format(_LARGE_WINDOW) + "\nmemory.autoRecall: false") as root:
        path, turns = root / "long.jsonl", 0
        event = {"session_id": "long", "cwd": str(Path.cwd()), "transcript_path": str(path)}

        def talk(*, hooks: bool) -> None:
            nonlocal turns
            prompt, reply = f"Fix widget {turns}.", f"Widget {turns} now checks its input."
            calls = [transcripts.edit(f"src/module_{turns % 50}.py"), transcripts.bash("make test")]
            if hooks:
                run_hook("UserPromptSubmit", event | {"prompt": prompt})
            now = datetime.now(UTC).isoformat()
            records = transcripts.worked_session("long", prompt, calls, reply, day=turns, timestamp=now)
            with path.open("a") as file:
                file.write(transcripts.as_lines(records))
            if hooks:
                run_hook("Stop", event | {"last_assistant_message": reply})
            turns += 1

        for length in (200, 2000):
            while turns < length:
                talk(hooks=False)
            afterword("--project", ".", "consolidate", path)
            before = _cpu_of_children()
            for _ in range(9):
                talk(hooks=True)
                spent = _cpu_of_children() - before
            report(f"One more turn by hooks at {length:,}", f"{spent / 9 * 1000:.0f} ms of CPU")


def _cpu_of_children() -> float:
    """Wait for them all first."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _with_a_large_model(name: str, key: dict[str, Any], files: Sequence[Path], model: Replay) -> None:
    with Memory.open(model=model) as memory, _dropped(name):
        result = _consolidate(memory, files)
    cost = _cost(model, files)
    if _is_waiting(f"{name}, a large model ({cost})", model):
        return
    memory_md = _memory_md()
    _keep(f"{name}.MEMORY.md", memory_md)
    report(f"{name}, a large model", f"{scored(key, shown(f'{name}.large'))}, {cost}, {_notes_kept(result)}")
    report(f"{name}, MEMORY.md", f"{len(memory_md.splitlines())} lines, coverage {score(key, memory_md)[0]:.2f}")


def score(key: dict[str, Any], briefing: str) -> tuple[float, int]:
    """The weighted share of the key's lasting facts that some line states, and how many lines are out of date."""
    lines = [line[:_LINE_CHARS].lower() for line in briefing.splitlines()]

    def lines_stating(fact: dict[str, Any]) -> list[str]:
        return [line for line in lines if all(any(text in line for text in group) for group in fact["match"])]

    stated = sum(fact["weight"] for fact in key["durable"] if lines_stating(fact))
    stale = {
        line for fact in key["stale"] for line in lines_stating(fact) if not any(t in line for t in fact["unless"])
    }
    return stated / sum(fact["weight"] for fact in key["durable"]), len(stale)


def _cost(model: Replay, files: Sequence[Path]) -> str:
    ratio = model.characters / _text_size(files)
    return f"{model.calls.total()} calls, {model.characters:,} characters sent ({ratio:.2f} times the conversation)"


def scored(key: dict[str, Any], briefing: str) -> str:
    coverage, stale = score(key, briefing)
    result = f"coverage {coverage:.2f}, {stale} stale, {len(briefing):,} characters"
    if lessons := key.get("lessons"):
        share = score({"durable": [lesson | {"weight": 1} for lesson in lessons], "stale": []}, briefing)[0]
        result += f", {share * len(lessons):.0f} of {len(lessons)} recurring lessons"
    return result


@contextmanager
def history(data: Path, name: str, window: int, repository: Path | None = None) -> Iterator[list[Path]]:
    """Unpack a history, and work in a folder of the same name, since the project's name is part of a prompt."""
    with scratch(_CONFIG.format(window)) as root, tarfile.open(data / "histories" / f"{name}.tar.xz") as archive:
        archive.extractall(root / "transcripts", filter="data")
        if repository:
            shutil.copytree(repository, root / name, symlinks=True)
        (root / name).mkdir(exist_ok=True)
        os.chdir(root / name)
        yield sorted((root / "transcripts" / name).glob("*.jsonl"))


@contextmanager
def _dropped(name: str) -> Iterator[None]:
    """Save the notes that fail the check, and the lines that are left out, to a file."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    log = logging.getLogger("afterword.check")
    log.setLevel(logging.DEBUG)
    log.addFilter(collect)
    try:
        yield
    finally:
        log.removeFilter(collect)
        _keep(f"{name}.dropped.txt", "\n".join(dict.fromkeys(messages)))


def _consolidate(memory: Memory, files: Sequence[Path]) -> Any:
    return memory.consolidate(files, one_project=True)


def _notes_kept(result: Any) -> str:
    engines = " ".join({outcome.digest: outcome.engine or "" for outcome in result.sessions}.values())
    counts = re.findall(r"(\d+) kept, (\d+) dropped", engines)
    return f"{sum(int(kept) for kept, _ in counts)} notes kept and {sum(int(lost) for _, lost in counts)} dropped"


def _text_size(files: Sequence[Path]) -> int:
    """What the user and the agent said, without tool calls, and without history that a fork repeats."""
    messages = (message for file in files for message in read_transcript(file).messages)
    return sum(len(message.text) for message in messages if not message.call and message.copied_from is None)


def _memory_md() -> str:
    return next(Path(os.environ["AFTERWORD_HOME"]).glob("memories/*/MEMORY.md")).read_text(encoding="utf-8")


def shown(name: str) -> str:
    """The briefing for no host. What Claude Code is given, and the lines that it is not, are kept for a judge."""
    briefing = str(afterword("show")["summary"])
    _keep(f"{name}.md", briefing)
    with _dropped(f"{name}.claude-code"):
        output = hooks.fire("SessionStart", name, source="startup")
    _keep(f"{name}.claude-code.md", output.get("hookSpecificOutput", {}).get("additionalContext", ""))
    return briefing


def _keep(name: str, text: str) -> None:
    if REPLIES:
        REPLIES.mkdir(parents=True, exist_ok=True)
        (REPLIES / name).write_text(f"{text}\n", encoding="utf-8")


def _is_waiting(label: str, model: Replay) -> bool:
    if not REPLIES:
        report(label, "set REPLIES to a folder, to save the prompts there and replay their answers")
    elif model.unanswered:
        report(label, f"prompts to answer in {REPLIES}: {dict(model.unanswered)}")
    return not REPLIES or bool(model.unanswered)
