"""The commands that remove memories: forget and erase."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

import click

from afterword import AfterwordError, Entry, Hit, Memory, UnavailableError
from afterword._system import limits
from afterword._text.ids import SHOWN_CHARS, may_be_short, short_id
from afterword._text.strings import one_line, plural, shorten_middle
from afterword.cli import browse, output
from afterword.cli.invocation import Invocation, before_option, command, confirm

_MOST_MENTIONS, _QUERY_CHARS, _CHARS_BEFORE_MATCH = 5, 2000, 60
# A mistyped id, or one that is already gone, must not turn into a search.
_LIKE_AN_ID = r"\S*\d\S*|[a-f]+"


@command(
    "forget 3f2a9c1d", 'forget "door code"', "forget --session 5b613073", "forget --before 90d", "forget --all --yes"
)
@click.argument("ids", metavar="[ID|WORDS]...", nargs=-1)
@click.option("--search", is_flag=True, help="Take the arguments for words to search for, even if they look like ids.")
@click.option("--session", metavar="ID", help="Everything from one session; the start of its id will do.")
@before_option
@click.option("--where", metavar="KEY=VALUE", multiple=True, help="Everything with this metadata. VALUE may be JSON.")
@click.option("--all", "everything", is_flag=True, help="Everything of this project.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def forget(
    invocation: Invocation,
    ids: Sequence[str],
    search: bool,
    session: str | None,
    before: datetime | None,
    where: Sequence[str],
    everything: bool,
    yes: bool,
) -> None:
    """Remove memories for good.

    The start of an id will do, if it has at least 6 characters (4 for a session) and no other id has it.
    A prompt takes the replies to it along, and other mentions are listed. It works while memory is off.

    Given words, it shows every memory that has them all, and asks before it removes those.
    """
    if len([choice for choice in (ids, session, everything, before or where) if choice]) != 1:
        raise click.UsageError("Say what to forget: ids, words, --session or --all, or else --before and --where.")
    missing: list[str] = []
    mentions: list[Hit] = []
    with invocation.open() as memory:
        session = _whole_session_id(memory, session) if session else None
        if before or where:
            which = [*([f"from before {before:%Y-%m-%d %H:%M}"] if before else []), *(f"with {each}" for each in where)]
            metadata = dict(map(_key_and_value, where))
            confirm(f"Forget all {' and '.join(which)} in {memory.scope}?", yes=yes)
            total = memory.forget(before=before, where=metadata or None)
        elif not ids:
            confirm(f"Forget all of session {session}?" if session else f"Forget all of {memory.scope}?", yes=yes)
            total = memory.forget(session=session, project=everything)
        elif search or (memory.is_on and _are_words(memory, ids)):
            total = _forget_matches(invocation, memory, " ".join(ids), yes=yes)
            mentions = _mentions(memory, " ".join(ids))
        else:
            whole_ids = dict.fromkeys(map(memory.full_id, ids))  # If one of them is refused, none is forgotten.
            entries = _entries(memory, list(whole_ids))
            # One of them may go with another, as a reply does with its prompt.
            counts = {id: memory.forget(id) for id in whole_ids}
            total, missing = sum(counts.values()), [id for id in counts if not counts[id] and id not in entries]
            mentions = _mentions(memory, "\n".join(each.text for each in entries.values() if each.kind != "line"))
        is_unknown_session = session and not total and memory.status().healthy
    _report(invocation, total, mentions)
    if is_unknown_session:
        listing = invocation.quoted_command("sessions")
        raise AfterwordError(f"Nothing is stored from session {session}. {listing} shows their ids.")
    if missing:
        advice = f"{invocation.quoted_command('list')} shows ids. For a session's, use `forget --session ID`."
        raise AfterwordError(f"No memory has the id {', '.join(missing)}. {advice} To search, add --search.")


@command("--user ana erase")
@click.option("--everywhere/--here", default=None, help="Whether the server's other projects lose the user too.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def erase(invocation: Invocation, everywhere: bool | None, yes: bool) -> None:
    """Remove all of one user for good.

    If a server has the same id in other projects, it may be another app's user. Those are kept, and named.
    """
    if invocation.user is None:
        raise click.UsageError("Say whom to erase, with --user ID. To clear a project, use `afterword forget --all`.")
    with invocation.open() as memory:
        confirm(f"Erase all of user {memory.scope.user}, in every project?", yes=yes)
        was_known = memory.erase(everywhere=everywhere)
    if invocation.json:
        output.as_json({"user": memory.scope.user, "was_known": was_known})
    elif was_known:
        output.remark(f"Erased user {memory.scope.user}.")
    else:
        home = invocation.config_file().home
        output.remark(f"Done, but {home} had no record of user {memory.scope.user}. Check the id and AFTERWORD_HOME.")


def _key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise click.UsageError("--where takes KEY=VALUE, as in --where topic=diet.")
    with suppress(ValueError, RecursionError):
        return key, json.loads(value)
    return key, value


def _are_words(memory: Memory, arguments: Sequence[str]) -> bool:
    """An import may have chosen any text for an id."""
    return not any(re.fullmatch(_LIKE_AN_ID, each) for each in arguments) and not _entries(memory, arguments)


def _forget_matches(invocation: Invocation, memory: Memory, words: str, *, yes: bool) -> int:
    """A search that destroys is literal, so that the user can tell what it will find."""
    if not memory.is_on:
        example = "afterword --backend local forget WORDS"
        raise AfterwordError(f"Memory is off, so name the backend to search, as in `{example}`. That captures nothing.")
    patterns = [re.compile(rf"(?<![a-z0-9]){re.escape(word)}", re.I) for word in words.split()]
    if not any(map(str.isalnum, words)):
        raise click.UsageError("Give at least one word to search for.")
    hits = memory.recall(words, limit=limits.RECALL_HITS, budget="low")
    unlisted = [hit for hit in hits if hit.speaker in ("tool", "team")]
    everything: list[Entry | Hit] = [*memory.list(), *memory.list(kind="commit"), *unlisted]
    found = {each.id: each for each in everything if all(pattern.search(each.text) for pattern in patterns)}
    if not found:
        searching = invocation.quoted_command("recall", "WORDS")
        raise AfterwordError(f"No memory has that id, or all those words. {searching} also finds what is like them.")
    if not invocation.json:
        for each in found.values():
            browse.print_found(_from_match(each, patterns[0]), is_brief=True)
        sys.stdout.flush()  # The question goes to stderr, and must come second.
    confirm(f"Forget {plural(len(found), 'item')}, and the replies to any prompt among them?", yes=yes)
    return sum(map(memory.forget, found))


def _from_match(found: Entry | Hit, pattern: re.Pattern[str]) -> Entry | Hit:
    """A preview is short, and must show why the item was found."""
    start = next(match.start() for match in pattern.finditer(found.text)) - _CHARS_BEFORE_MATCH
    return replace(found, text=one_line(f"…{found.text[start:]}" if start > 0 else found.text))


def _entries(memory: Memory, ids: Sequence[str]) -> dict[str, Entry]:
    """By id. A forget must not depend on this, since it works while its server is down."""
    with suppress(AfterwordError):
        return {id: entry for id in ids if (entry := memory.get(id, 0))}
    return {}


def _mentions(memory: Memory, text: str) -> list[Hit]:
    with suppress(AfterwordError):
        query = shorten_middle(text, _QUERY_CHARS)
        # A search also gives the neighbours of what it finds.
        words = set(re.findall(r"\b[a-z0-9]{4}|[^\W\d_a-z]{2}", query.lower()))
        hits = memory.recall(query, limit=_MOST_MENTIONS, budget="low")
        return [hit for hit in hits if sum(map(hit.text.lower().__contains__, words)) > min(len(words) // 4, 4)]
    return []


def _report(invocation: Invocation, total: int, mentions: Sequence[Hit]) -> None:
    if invocation.json:
        output.as_json({"forgotten": total})
        if mentions:
            output.remark(f"These may mention the same, and remain: {' '.join(hit.id for hit in mentions)}")
        return
    output.remark(f"Forgot {plural(total, 'item')}." + (" These may mention the same, and remain:" if mentions else ""))
    for hit in mentions:
        browse.print_found(hit, is_brief=True)
    if mentions:
        invocation.next_step("remove one too", "forget", short_id(mentions[0].id))


def _whole_session_id(memory: Memory, start: str) -> str:
    try:
        return memory.full_id(start, of="session")
    except UnavailableError:
        if may_be_short(start) and len(start) == SHOWN_CHARS:  # It would be queued, and then match nothing.
            raise
        output.remark(f"warning: {memory.backend} cannot be asked, so {start} is taken for a session's whole id.")
        return start
