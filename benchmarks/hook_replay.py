"""What the hooks add to a real project's prompts, reads and edits, given only the sessions and commits before each."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from statistics import mean
from typing import Any

from corpora import Project, projects
from harness import report, scratch

from afterword import Memory
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import estimate_tokens
from afterword.transcripts import read_transcript

from support.hooks import fire

# Where each prompt that was given something is left, with the reply before it, for a judge to read.
BLOCKS = Path(os.environ["BLOCKS"]).absolute() if os.environ.get("BLOCKS") else None
# These measure what is given, which must not depend on how busy the machine is.
CONFIG = "memory.backend: local\nmemory.recallDeadlineMs: 60000"


class Agent:
    """A session of Claude Code, whose hooks run in this process. Each method returns what its hook added."""

    def __init__(self, session: str) -> None:
        self.session = session

    def start(self) -> str:
        return self.fire("SessionStart", source="startup")

    def prompt(self, text: str) -> str:
        return self.fire("UserPromptSubmit", prompt=text)

    def read(self, path: str) -> str:
        arguments = {"file_path": str(Path.cwd() / path)}
        return self.fire("PostToolUse", tool_name="Read", tool_input=arguments, tool_response={})

    def fire(self, name: str, **fields: object) -> str:
        return fire(name, self.session, **fields).get("hookSpecificOutput", {}).get("additionalContext", "")


@dataclass
class Exchange:
    """A prompt, the last reply to it, and the files that were read or edited for it."""

    prompt: str
    reply: str = ""
    paths: list[str] = field(default_factory=list)


def use_repository(data: Path, project: Project, root: Path) -> None:
    shutil.copytree(data / "repositories" / project.name, root / "project", symlinks=True, dirs_exist_ok=True)


def has_answer(entry: dict[str, Any], block: str) -> bool:
    lines = block.lower().splitlines()
    return any(all(any(part.lower() in line for part in group) for group in entry["match"]) for line in lines)


def replay(data: Path) -> None:
    for project in projects(data):
        with scratch(CONFIG) as root:
            use_repository(data, project, root)
            trunk = _keep_only_the_trunk()
            transcripts = sorted(((read_transcript(file), file) for file in project.unpack(root)), key=_start_of)
            briefings, prompts = [], []
            with Memory.open(background=False) as memory:
                for transcript, file in transcripts:
                    if exchanges := _exchanges(transcript):
                        _check_out(trunk, transcript.messages[0].at, transcript.branch)
                        agent = Agent(transcript.session)
                        briefings.append(agent.start())
                        prompts += _replay_session(agent, exchanges, memory)
                        agent.fire("SessionEnd", transcript_path=str(file))
                _check_out(trunk, datetime.now().astimezone(), None)
                memory.flush(3600)
            _report(project, briefings, prompts)
            asked = [(each, Agent(f"question-{n}").prompt(each["question"])) for n, each in enumerate(project.episodes)]
            report(f"{project.name}: episodes answered as prompts", f"{mean(has_answer(*each) for each in asked):.3f}")


def _start_of(read: tuple[Any, Path]) -> datetime:
    return read[0].messages[0].at


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], capture_output=True, check=True, text=True).stdout.strip()


def _keep_only_the_trunk() -> str:
    """Delete every ref that leads to later commits, and return the trunk's last one."""
    for ref in _git("for-each-ref", "--format=%(refname)", "refs/remotes", "refs/tags").split():
        _git("update-ref", "--no-deref", "-d", ref)
    return _git("rev-parse", "main")


def _check_out(trunk: str, at: datetime, branch: str | None) -> None:
    """Put the session's branch where the trunk then was. Only refs move, since a clone may lack old files."""
    earlier = _git("rev-list", "--first-parent", f"--before={at.isoformat()}", "-1", trunk)
    commit = earlier or _git("rev-list", "--first-parent", trunk).split()[-1]
    wanted = ["refs/heads/main", f"refs/heads/{branch if branch not in (None, 'HEAD') else 'main'}"]
    for ref in set(_git("for-each-ref", "--format=%(refname)", "refs/heads").split()) - {wanted[0]}:
        _git("update-ref", "-d", ref)
    for ref in wanted:
        _git("update-ref", ref, commit)
    _git("symbolic-ref", "HEAD", wanted[-1])


def _exchanges(transcript: Any) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for message in [] if transcript.subagent else transcript.messages:
        if message.copied_from is not None:
            continue
        if message.role == "user":
            exchanges.append(Exchange(message.text))
        elif message.role == "assistant" and exchanges:
            exchanges[-1].reply = message.text
        elif message.call and exchanges:  # Some hosts read files with shell commands.
            named = (word for each in message.call.commands for word in re.findall(r"[\w./-]+\.\w+", each.text))
            paths = message.call.paths or named
            exchanges[-1].paths += [path.removeprefix(f"{transcript.cwd}/") for path in paths]
    return exchanges


def _replay_session(agent: Agent, exchanges: list[Exchange], memory: Memory) -> list[dict[str, Any]]:
    given, earlier = [], ""
    for exchange in exchanges:
        if not is_small_talk(exchange.prompt):
            memory.flush(3600)  # as the hooks' worker would have by now
        block = agent.prompt(exchange.prompt)
        files = {path: notes for path in dict.fromkeys(exchange.paths) if (notes := agent.read(path))}
        given.append({"reply_before": earlier, "prompt": exchange.prompt, "block": block, "files": files})
        agent.fire("Stop", last_assistant_message=exchange.reply)
        earlier = exchange.reply
    return given


def _report(project: Project, briefings: list[str], prompts: list[dict[str, Any]]) -> None:
    given = [each for each in prompts if each["block"] or each["files"]]
    blocks = [block for each in given for block in (each["block"], *each["files"].values())]
    recalled, briefed = (sum(map(estimate_tokens, each)) / len(prompts) for each in (blocks, briefings))
    with_the_prompt = sum(bool(each["block"]) for each in given)
    report(f"{project.name}: prompts that got a block", f"{with_the_prompt} of {len(prompts)}")
    report(f"{project.name}: prompts that got a block or a file's notes", f"{len(given)} of {len(prompts)}")
    report(f"{project.name}: characters per session", f"{sum(map(len, blocks)) / len(briefings):.0f}")
    report(f"{project.name}: tokens per prompt", f"{recalled:.1f}; with the briefings {recalled + briefed:.1f}")
    if BLOCKS:
        BLOCKS.mkdir(parents=True, exist_ok=True)
        (BLOCKS / f"{project.name}.json").write_text(json.dumps(given, indent=2))
