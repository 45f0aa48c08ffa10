"""Whether the hooks give a task the past decision that it turns on. The tasks are model-written and model-labelled."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from corpora import projects
from harness import report, scratch
from hook_replay import CONFIG, Agent, has_answer, use_repository

from afterword import Memory

TASKS = Path(__file__).with_name("decisions.json")


def decisions(data: Path) -> None:
    """Each task is the first prompt of a new session, which then reads the task's file. The briefing does not count."""
    tasks = json.loads(TASKS.read_bytes())
    results: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    for project in projects(data):
        with scratch(CONFIG) as root:
            use_repository(data, project, root)
            with Memory.open(background=False) as memory:
                memory.consolidate(project.unpack(root), one_project=True)
                memory.flush(3600)
            # No job runs from here on, so no task's prompt is stored for a later one to find.
            for number, task in enumerate(each for each in tasks if each["project"] == project.name):
                result = _try(task, Agent(f"task-{number}"))
                for group in (f"{task['half']} half", f"{task['half']} half, {task['kind']}"):
                    results[group].append(result)
    for group, found in sorted(results.items()):
        by_prompt, at_all = map(sum, zip(*found, strict=True))
        report(group, f"{at_all} of {len(found)} delivered ({at_all / len(found):.2f}); {by_prompt} with the prompt")


def _try(task: dict[str, Any], agent: Agent) -> tuple[bool, bool]:
    """Whether the prompt was given the decision, and whether the prompt or the file was."""
    agent.start()
    with_prompt = has_answer(task, agent.prompt(task["prompt"]))
    return with_prompt, with_prompt or has_answer(task, agent.read(task["file"]))
