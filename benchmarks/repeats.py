"""Replay real projects in time order: which repeated mistakes memory warns of, and which remedies it gives."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import mean
from typing import Any

from corpora import Project, projects
from harness import report, scratch

from afterword import Memory
from afterword._backend.tool_arguments import as_fields, script_in
from afterword._text.failures import cues_of
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import shorten_middle
from afterword.transcripts import reading
from afterword.transcripts.tool_calls import ToolCalls

from support.hooks import fire

# Where each remedy is left, with the failure and the commands that followed it, for a judge to read.
BLOCKS = Path(os.environ["BLOCKS"]).absolute() if os.environ.get("BLOCKS") else None
_LINE_CHARS, _NEXT_COMMANDS = 400, 6


class RawCalls(ToolCalls):
    """Also keeps each shell command with its output, as a hook would have seen them."""

    def __init__(self) -> None:
        super().__init__(Sanitizer())
        self.raw: dict[str, dict[str, Any]] = {}

    def start(self, call_id, name, arguments, *rest, **options):
        message = super().start(call_id, name, arguments, *rest, **options)
        if message.call.commands:
            script, escalated = script_in(as_fields(arguments)), message.call.commands[0].escalated
            self.raw[str(call_id)] = {"command": script, "escalated": escalated, "status": "unknown", "output": ""}
        return message

    def finish(self, call_id, status, output="", *, ran=True):
        super().finish(call_id, status, output, ran=ran)
        if ran and (call := self.raw.get(str(call_id))):
            call["output"] += "" if output in call["output"] else output
            call["status"] = call["status"] if status == "unknown" else status


@dataclass
class Past:
    file: Path
    host: str
    start: datetime
    end: datetime
    prompts: list[tuple[datetime, str]]
    calls: list[dict[str, Any]]


def repeats(data: Path) -> None:
    """A repeat is warned of if the briefing, or what an earlier prompt recalled, had a line that states its lesson."""
    failure_shares = []
    for project in projects(data):
        lessons = json.loads((data / "histories" / f"{project.name}.repeats.json").read_bytes())["lessons"]
        moments, warned = defaultdict(list), defaultdict(list)
        for number, lesson in enumerate(lessons):
            for repeat in lesson["repeats"]:
                moments[repeat["file"]].append((datetime.fromisoformat(repeat["at"]), number))
        with _history(project) as (memory, sessions):
            for past in _replay(memory, sessions, [each for each in sessions if each.file.name in moments]):
                due = moments[past.file.name]
                with memory.session(f"replay-{past.file.stem}") as session:
                    briefing, last = memory.briefing(), max(due)[0]
                    recalled = [(at, session.context_for(text)) for at, text in past.prompts if at < last]
                for moment, number in due:
                    given = "\n".join([briefing, *(block for at, block in recalled if at < moment)])
                    warned[number].append(_states(given, lessons[number]["match"]))
        for kind in ("failure", "told"):
            found = [each for number, each in warned.items() if lessons[number]["kind"] == kind]
            counts = f"{sum(map(sum, found))} of {sum(map(len, found))}"
            report(f"{project.name}: repeats warned of, {kind}", f"{counts}; by lesson {mean(map(mean, found)):.2f}")
            failure_shares += map(mean, found) if kind == "failure" else ()
    report("Failures by lesson, over all projects", f"{mean(failure_shares):.2f} of {len(failure_shares)} lessons")


def remedies(data: Path) -> None:
    """What the tool hook says after each command, knowing only the sessions that had ended when this one began."""
    for project in projects(data):
        given = []
        with _history(project) as (memory, sessions):
            failing = {each.file: [n for n, call in enumerate(each.calls) if _has_cue(call)] for each in sessions}
            for past in _replay(memory, sessions, [each for each in sessions if failing[each.file]]):
                given += filter(None, (_ask_hook(past, number) for number in failing[past.file]))
        errors, commands = sum(map(len, failing.values())), sum(len(each.calls) for each in sessions)
        report(f"{project.name}: remedies given", f"{len(given)}, for {errors} errors in {commands:,} commands")
        if BLOCKS:
            BLOCKS.mkdir(parents=True, exist_ok=True)
            (BLOCKS / f"{project.name}.json").write_text(json.dumps(given, indent=2, ensure_ascii=False))


@contextmanager
def _history(project: Project) -> Iterator[tuple[Memory, list[Past]]]:
    with scratch("memory.backend: local\nmemories.embeddingModel: none") as root:  # Lessons use no vectors.
        sessions = sorted(filter(None, map(_read, project.unpack(root))), key=lambda each: each.start)
        with Memory.open() as memory:
            yield memory, sessions


def _read(file: Path) -> Past | None:
    calls = RawCalls()
    transcript = reading._read(file, calls)
    if not (times := [each.at for each in transcript.messages if each.at and not each.call]):
        return None
    prompts = [(each.at, each.text) for each in transcript.messages if each.role == each.origin == "user" and each.at]
    return Past(file, transcript.format, min(times), max(times), prompts, list(calls.raw.values()))


def _replay(memory: Memory, sessions: Sequence[Past], wanted: Sequence[Past]) -> Iterator[Past]:
    """Yield each wanted session, once memory holds those that had ended when it began."""
    read: set[Path] = set()
    for past in wanted:
        if ended := [each.file for each in sessions if each.end < past.start and each.file not in read]:
            memory.consolidate(ended, one_project=True)
            memory.flush(timeout=3600)
            read.update(ended)
        yield past


def _states(text: str, groups: Sequence[Sequence[str]]) -> bool:
    lines = [line[:_LINE_CHARS] for line in text.lower().splitlines()]
    return any(all(any(part in line for part in group) for group in groups) for line in lines)


def _has_cue(call: dict[str, Any]) -> bool:
    return bool(cues_of(call["command"], call["output"]))


def _ask_hook(past: Past, number: int) -> dict[str, Any] | None:
    call = past.calls[number]
    event = {"tool_name": "Bash", "tool_input": {"command": call["command"]}, "tool_response": call["output"]}
    if not (reply := fire("PostToolUse", f"replay-{past.file.stem}", past.host, **event).get("hookSpecificOutput")):
        return None
    following = past.calls[number + 1 : number + 1 + _NEXT_COMMANDS]
    return {
        "session": past.file.name,
        "host": past.host,
        "failed": _shortened(call, 1500),
        "remedy": reply["additionalContext"],
        "next": [_shortened(each, 200) for each in following],
    }


def _shortened(call: dict[str, Any], output_chars: int) -> dict[str, Any]:
    command, output = shorten_middle(call["command"], 600), shorten_middle(call["output"], output_chars)
    return call | {"command": command, "output": output}
