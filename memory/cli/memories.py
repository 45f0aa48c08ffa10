"""The everyday commands: retain, recall and reflect."""

import sys
from collections.abc import Sequence
from datetime import datetime

import click

from afterword import Answer
from afterword._system import limits
from afterword._system.files import decode
from afterword._text.ids import short_id
from afterword._text.render import NOTHING_FOUND, Evidence, with_sources
from afterword._types import Budget
from afterword.cli import browse, output
from afterword.cli.invocation import Invocation, command, since_option, until_option

_budget = click.option(
    "--budget", type=click.Choice(["low", "mid", "high"], case_sensitive=False), help="How hard to search."
)
_DELIVERY_SECONDS = 60


@command(
    'retain "We deploy with Nomad."',
    'retain --global "I prefer small commits."',
    'retain --replaces 3f2a9c1d "We deploy with Dokku."',
    "retain - < note.txt",
)
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--global", "everywhere", is_flag=True, help="Keep it for every project.")
@click.option("--replaces", metavar="ID", help="The memory that this makes outdated. It is kept, as superseded.")
@click.option("--all-users", is_flag=True, help="Give it to every user of this project.")
def retain(
    invocation: Invocation, words: Sequence[str], everywhere: bool, replaces: str | None, all_users: bool
) -> None:
    """Keep a note, and print its id.

    With the local backend, every new session is told it. A dash reads the note from stdin.
    """
    text = decode(sys.stdin.buffer.read(4 * limits.ITEM_CHARS + 4)) if list(words) == ["-"] else _joined(words)
    with invocation.memory() as memory:
        note = memory.retain(text, everywhere=everywhere, replaces=replaces, all_users=all_users)
        if invocation.json:
            output.as_json({"id": note})
        elif output.is_terminal():
            output.prose(f"Saved as {short_id(note)}." + (f" {replaces} is now superseded." if replaces else ""))
        else:
            output.result(note)
        invocation.deliver(memory, _DELIVERY_SECONDS)
    invocation.next_step("see what a new session is told", "show")


@command('recall "how do we deploy?"', "recall flaky test --since 2w --json", "recall --file src/cache.py")
@click.argument("words", metavar="[QUERY]", nargs=-1)
@click.option(
    "--limit", type=click.IntRange(1, limits.RECALL_HITS), default=10, show_default=True, help="The most hits to show."
)
@_budget
@since_option
@until_option
@click.option("--file", metavar="PATH", help="Only what changed or names this file or folder.")
@click.option("--branch", metavar="NAME", help="Only the commits and sessions of this branch.")
@click.option("--speaker", metavar="NAME", help="Only what user, assistant or this author of commits wrote.")
def recall(
    invocation: Invocation,
    words: Sequence[str],
    limit: int,
    budget: Budget | None,
    since: datetime | None,
    until: datetime | None,
    file: str | None,
    branch: str | None,
    speaker: str | None,
) -> None:
    """Search memory.

    With --file, --branch or --speaker and no QUERY, it shows the newest. Put -- before a query that starts with a dash.
    """
    if not words and (file, branch, speaker) == (None, None, None):
        raise click.UsageError(
            "Missing argument 'QUERY'. Say what to search for, or give --file, --branch or --speaker."
        )
    if since and until and until <= since:
        raise click.UsageError("--until must be after --since. It is not included, so for one day give the next day.")
    with invocation.memory() as memory:
        hits = memory.recall(
            _joined(words),
            limit=limit,
            budget=budget,
            since=since,
            until=until,
            file=file,
            branch=branch,
            speaker=speaker,
        )
        invocation.index_in_background(memory)
    if invocation.json:
        output.as_json(hits)
    elif hits:
        for hit in hits:
            browse.print_found(hit)
        invocation.next_step("read the first in its conversation", "show", short_id(hits[0].id))
    else:
        output.remark(NOTHING_FOUND)
        invocation.next_step("see which sessions are stored", "sessions")


@command('reflect "why did we leave Kubernetes?"')
@click.argument("words", metavar="QUESTION", nargs=-1, required=True)
@_budget
def reflect(invocation: Invocation, words: Sequence[str], budget: Budget | None) -> None:
    """Answer a question from memory, with sources."""
    with invocation.memory() as memory:
        answer = memory.reflect(_joined(words), budget=budget)
        invocation.index_in_background(memory)
    if invocation.json:
        output.as_json({"text": answer.text, "sources": answer.sources})
    elif output.is_terminal():
        _print_answer(invocation, answer)
    else:
        output.result(with_sources(answer))


def _print_answer(invocation: Invocation, answer: Answer) -> None:
    """Without a model the text only lists the sources, and they read better as blocks."""
    if not answer.sources:
        output.prose(answer.text)
        return
    output.prose(f"{answer.heading if isinstance(answer, Evidence) else answer.text.rstrip()}\n")
    for number, hit in enumerate(answer.sources, 1):
        browse.print_found(hit, number=number, is_brief=not isinstance(answer, Evidence))
    invocation.next_step("read the first in its conversation", "show", short_id(answer.sources[0].id))


def _joined(words: Sequence[str]) -> str:
    """The arguments as one text. In an ASCII locale Python leaves other bytes undecoded, so they are decoded here."""
    text = " ".join(words)
    return text if text.isprintable() else decode(text.encode(errors="surrogateescape"))
