"""The command that lists projects, forgets one, or attaches one to the folder that it was moved to."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from afterword import Memory, Project
from afterword._scope import find_repository
from afterword._text.strings import one_line, plural, printable
from afterword.cli import output
from afterword.cli.invocation import Invocation, command, confirm

_LONGEST_LABEL = 26
_KEY_DIGITS_SHOWN = 4


@command("projects", "projects --forget old-api", "--project ~/new/place projects --attach notes")
@click.option("--forget", metavar="PROJECT", help="Remove all of this project for good, with its files.")
@click.option("--attach", metavar="PROJECT", help="Say that this project has been moved to the current folder.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def projects(invocation: Invocation, forget: str | None, attach: str | None, yes: bool) -> None:
    """List the projects that have memories.

    PROJECT is a name or a key from the list, or the project's folder. A moved git repository needs no --attach.
    """
    if forget is not None and attach is not None:
        raise click.UsageError("Give --forget or --attach, not both.")
    with invocation.open() as memory:
        if forget is not None:
            _forget(invocation, memory, memory.projects(forget)[0], yes)
        elif attach is not None:
            invocation.require_backend()
            _attach(invocation, memory, memory.projects(attach)[0], yes)
        else:
            _list(invocation, memory)


@command("--project-name shop users")
def users(invocation: Invocation) -> None:
    """List the users who have memory in this project."""
    with invocation.open() as memory:
        ids = memory.users()
    if invocation.json:
        output.as_json(ids)
    elif ids:
        output.result("\n".join(ids))
    else:
        output.remark(f"Nobody has memory in {memory.scope}. For a service's project, add --project-name NAME.")


def _forget(invocation: Invocation, memory: Memory, project: Project, yes: bool) -> None:
    confirm(printable(f"Forget all of {project.key} ({_size(project)}; {_place(project)})?"), yes=yes)
    count = memory.forget_project(project.key)
    if invocation.json:
        output.as_json({"project": project.key, "forgotten": count})
    else:
        output.remark(f"Forgot {project.key}: {plural(count, 'item')}.")


def _attach(invocation: Invocation, memory: Memory, project: Project, yes: bool) -> None:
    folder = find_repository(invocation.project or Path.cwd())[0]
    shown = output.short_path(folder)
    if project.key != memory.scope.key:
        own = next((each for each in memory.projects() if each.key == memory.scope.key), None)
        if project.folder and not project.is_gone:
            confirm(printable(f"{_place(project)} is still there, and would lose its memory. Go ahead?"), yes=yes)
        if own:
            confirm(printable(f"{shown} has {_size(own)}. Merge them into {project.key}, for good?"), yes=yes)
    merged = memory.attach_project(project.key)
    if invocation.json:
        output.as_json({"project": project.key, "folder": folder, "merged": merged})
        return
    output.prose(f"{shown} now has the memory of {project.key}.")
    if merged:
        output.remark(f"{plural(merged, 'item')} from this folder went into it.")
    output.remark("Restart any agent that is running here.")
    output.suggest("To see the briefing", f"{invocation.command_line()} show")


def _list(invocation: Invocation, memory: Memory) -> None:
    listed = memory.projects()
    if invocation.json:
        output.as_json(listed)
        return
    start = invocation.command_line(with_project=False)
    if not listed:
        output.remark(f"No project has memories{f' of user {memory.scope.user}' if memory.scope.user else ''} yet.")
        output.suggest("To read this project's past sessions", f"{invocation.command_line()} consolidate")
        return
    labels = _labels(listed)
    if output.is_terminal():
        _print_table(listed, labels, memory.scope.key)
    else:
        output.rows((each.key, *_figures(each), _state(each), str(each.folder or "")) for each in listed)
    if lost := next((each for each in listed if each.is_gone), None):
        label = shlex.quote(labels[lost.key])
        output.suggest(f"If {label} was moved, go to its new folder. There", f"{start} projects --attach {label}")
        output.suggest("If it no longer exists", f"{start} projects --forget {label}")
    else:
        output.suggest("To see a project's briefing", f"{start} --project FOLDER show")


def _print_table(listed: Sequence[Project], labels: dict[str, str], current: str) -> None:
    """A long folder is folded within its column."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        Column("  Project", no_wrap=True, max_width=_LONGEST_LABEL),
        *(Column(heading, justify="right", no_wrap=True) for heading in ("Messages", "Notes")),
        Column("Last used", no_wrap=True),
        Column("Folder", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for project in listed:
        label = f"{'*' if project.key == current else ' '} {labels[project.key]}"
        state = f"({_state(project)}) " if _state(project) else ""
        folder = one_line(printable(output.short_path(project.folder))) if project.folder else ""
        table.add_row(*map(Text, (label, *_figures(project), state + folder)))  # As Text, brackets are not markup.
    Console(width=output.width() - 1).print(table, "")


def _labels(listed: Sequence[Project]) -> dict[str, str]:
    """By key. A name that is shared or hard to print gives way to the start of each one's key."""
    names = Counter(project.name for project in listed)
    labels = {}
    for project in listed:
        short_key = project.key[: project.key.rindex("-") + 1 + _KEY_DIGITS_SHOWN]
        is_unique = sum(each.key.startswith(short_key) for each in listed) == 1
        if names[project.name] == 1 and project.name.isprintable():
            labels[project.key] = project.name
        else:
            labels[project.key] = short_key if is_unique else project.key
    return labels


def _figures(project: Project) -> tuple[str, str, str]:
    separator = "," if output.is_terminal() else ""
    messages, notes = ("?" if count is None else f"{count:{separator}}" for count in (project.messages, project.notes))
    return messages, notes, str(project.last_used.astimezone().date()) if project.last_used else ""


def _state(project: Project) -> str:
    if project.is_named:
        return "by name"
    states = {"gone": project.is_gone, "excluded": project.is_excluded, "folder unknown": not project.folder}
    return ", ".join(state for state, holds in states.items() if holds)


def _size(project: Project) -> str:
    if project.messages is None or project.notes is None:
        return "an unknown number of memories"
    return f"{plural(project.messages, 'message')}, {plural(project.notes, 'note')}"


def _place(project: Project) -> str:
    return output.short_path(project.folder) if project.folder else _state(project)
