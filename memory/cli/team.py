"""The commands for team notes: share and review."""

import sys
from collections.abc import Sequence

import click

from afterword import Memory, TeamNote
from afterword._text.strings import one_line, plural
from afterword.cli import output
from afterword.cli.invocation import Invocation, command

_ANSWERS = {"a": "accept", "r": "reject", "s": "skip", "q": "quit"}


@command("share 3f2a9c1d", 'share 3f2a9c1d --reason "It broke a release."', "share 3f2a9c1d --to AGENTS.md")
@click.argument("id")
@click.option("--reason", metavar="TEXT", help="Why the team should know it, for whoever reviews the file.")
@click.option("--to", metavar="FILE", help="Add it to this file, from the top of the repository, such as AGENTS.md.")
@click.option("--yes", "-y", is_flag=True, help="With --to, do not ask first.")
def share(invocation: Invocation, id: str, reason: str | None, to: str | None, yes: bool) -> None:
    """Share a note with the team, as a file in the repository.

    It writes one Markdown file under .afterword/notes/, without conversation, home paths or secrets, and commits
    nothing. With --to, it shows a diff of that file and asks.
    """
    diffs = []

    def approve(diff: str) -> bool:
        diffs.append(diff)
        if not invocation.json:
            output.result(diff)
            sys.stdout.flush()  # The question goes to stderr, and must come second.
        if not (yes or output.is_interactive()):
            raise click.UsageError("Nothing was written. Add --yes to make this change.")
        return yes or click.confirm("Make this change?", err=True)

    with invocation.memory() as memory:
        path = memory.share(memory.full_id(id.strip()), reason=reason, to=to, approve=approve)
    if invocation.json:
        output.as_json({"path": path, "diff": "".join(diffs)} if to else {"path": path})
    elif not path:
        output.remark("Nothing was written.")
    elif to:
        shown = output.local_path(path)
        output.remark(f"Added it to {shown}. Nothing is committed." if diffs else f"{shown} says that already.")
    else:
        output.result(output.local_path(path))
        output.remark("Nothing is committed. Read the file, then commit and push it for the team to review.")


@command("review", "review --accept-all", "review --reject team-3f2a9c1d4e5f", "review --trust")
@click.option("--accept", metavar="ID", multiple=True, help="Accept this note. It may be given several times.")
@click.option("--reject", metavar="ID", multiple=True, help="Keep this note from your agents, even if it was accepted.")
@click.option("--accept-all", is_flag=True, help="Accept every note that is waiting now.")
@click.option("--trust/--no-trust", default=None, help="Accept all that this repository will have, or take that back.")
@click.option("--all", "everything", is_flag=True, help="List every note, with those that have been reviewed.")
def review(
    invocation: Invocation,
    accept: Sequence[str],
    reject: Sequence[str],
    accept_all: bool,
    trust: bool | None,
    everything: bool,
) -> None:
    """Accept or reject the team's notes.

    No agent gets a note from .afterword/notes/ until you accept it, and an edited one waits again. At a terminal this
    asks about each note that is waiting. In a pipe it lists them.
    """
    with invocation.memory() as memory:
        before = memory.team_notes()
        memory.review(accept=accept, reject=reject, trust=trust)
        waiting = [note for note in memory.team_notes() if note.state == "waiting"]
        is_deciding = bool(accept or reject or accept_all or trust is not None)
        if accept_all:
            memory.review(accept=[note.id for note in waiting])
        elif not (is_deciding or everything) and invocation.is_for_a_person and output.is_interactive():
            is_deciding = True
            _ask_about(memory, waiting)
        notes = memory.team_notes()
    if invocation.json:
        output.as_json(notes)
        return
    for note in notes:
        if note.state == "invalid":
            output.remark(f"warning: {one_line(output.local_path(note.path))} is skipped. {note.problem}")
        elif everything or (note.state == "waiting" and not is_deciding):
            _print(note)
    if trust is not None:
        output.remark(
            "This repository is trusted: whoever can change your checkout can now tell your agents things. "
            f"To take that back, run {invocation.quoted_command('review', '--no-trust')}."
            if trust
            else "This repository is not trusted. Only the notes that you accept reach your agents."
        )
    _report(invocation, before, notes)


def _ask_about(memory: Memory, waiting: Sequence[TeamNote]) -> None:
    """Each answer is saved at once, so stopping half way loses none."""
    for note in waiting:
        _print(note)
        sys.stdout.flush()
        choice = click.Choice([*_ANSWERS, *_ANSWERS.values()], case_sensitive=False)
        question = "[a]ccept, [r]eject, [s]kip or [q]uit?"
        answer = click.prompt(question, "s", type=choice, show_choices=False, err=True)[0]
        if answer == "q":
            return
        memory.review(accept=[note.id] * (answer == "a"), reject=[note.id] * (answer == "r"))


def _print(note: TeamNote) -> None:
    """Whole, since all of it is being accepted."""
    day, path = str(note.at.date()) if note.at else "", output.local_path(note.path)
    if output.is_terminal():
        reason = f"Reason: {note.reason}\n" if note.reason else ""
        output.block(note.id, [note.state, day], f"{note.text}\n\nBy: {note.author or 'unknown'}\n{reason}File: {path}")
    else:
        output.rows([(note.id, note.state, day, note.author or "", path, note.text)])


def _report(invocation: Invocation, before: Sequence[TeamNote], notes: Sequence[TeamNote]) -> None:
    changed = [note.state for note in notes if note not in before]
    done = [
        f"{state.capitalize()} {plural(changed.count(state), 'note')}."
        for state in ("accepted", "rejected")
        if state in changed
    ]
    if not notes:
        output.remark(f"This repository has no team notes. To add one, run {invocation.quoted_command('share', 'ID')}.")
    elif waiting := sum(note.state == "waiting" for note in notes):
        accept, accept_all = (
            invocation.quoted_command("review", *each) for each in (["--accept", "ID"], ["--accept-all"])
        )
        output.remark(" ".join([*done, f"{plural(waiting, 'note')} still waiting. Run {accept}, or {accept_all}."]))
    else:
        output.remark(" ".join([*done, "No note is waiting."]))
