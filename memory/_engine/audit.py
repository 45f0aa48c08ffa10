"""Answer "what was my agent told, and why?": the briefing's lines, what a session was given, and what has changed."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby

from afterword._backend.contract import Backend, HostView
from afterword._engine.all_users import AllUsers
from afterword._engine.engine import Engine
from afterword._engine.handle import Handle
from afterword._engine.injections import InjectedLine
from afterword._engine.team import Team
from afterword._records import Listing
from afterword._text.render import fit_briefing
from afterword._text.strings import plural
from afterword._types import BriefingLine, Change, Injection, Trigger

_WHY_BRIEFED = {
    "start": "A session gets the briefing when it starts or is compacted, without the lines that it has already.",
    "subagent": "A subagent started, and has a context of its own.",
}


def briefing_lines(
    engine: Engine, handle: Handle, host: HostView | None, fits: Callable[[str], bool]
) -> list[BriefingLine]:
    """`fits` tells whether the host takes a block of context whole."""
    with engine.reading(handle) as backend:
        own = handle.cleaned(backend._briefing_lines(host))
        shown = [line for line in own if line.is_shown]
        cited = {id for line in shown for id in line.ids}
        lines = own + Team(engine.store, handle).lines(backend, host, "\n".join(each.text for each in shown), cited)
    lines += AllUsers(engine, handle).lines()
    given = (InjectedLine(f"- {line.text}", heading=f"### {line.heading}") for line in lines if line.is_shown)
    kept = set(fit_briefing(_joined(given), fits).splitlines())
    lines = [
        replace(line, is_shown=False, reason="There is no room for it in what this host takes from a hook.")
        if line.is_shown and f"- {line.text}" not in kept
        else line
        for line in lines
    ]
    return sorted(lines, key=lambda line: not line.is_shown)


def injections(engine: Engine, handle: Handle, session: str, offset: int, limit: int | None) -> list[Injection]:
    if not handle.is_on:
        return []
    with engine.reading(handle) as backend:  # Each forget and edit that is still to be carried out comes first.
        backend._follow_edits()
    found, store = [], engine.store
    with store.db.transaction(write=False):
        for listener, at, stored, numbers in store.sessions.injections(handle.scope, session, offset, limit):
            lines = store.injected_lines.get(json.loads(numbers))
            trigger: Trigger = "subagent" if stored == "start" and listener != session else stored
            reason = _WHY_BRIEFED.get(trigger) or lines[0].reason + " A subagent was given it." * (listener != session)
            ids = tuple(dict.fromkeys(id for line in lines for id in line.ids))
            found.append(Injection(datetime.fromtimestamp(at, UTC), trigger, reason, _joined(lines), ids))
    return found


def changes(engine: Engine, handle: Handle, listing: Listing) -> list[Change]:
    """Each source gives its newest, up to the end of the page, and those are merged."""
    if not handle.is_on:
        return []
    newest = replace(listing, offset=0, limit=None if listing.limit is None else listing.offset + listing.limit)
    with engine.reading_everything(handle) as backend:
        found = backend._changes(newest)
        if found is None:
            found = _changes_of_notes(backend, engine.store.replacements(handle.scope), newest)
    for at, count, id in engine.store.policy.forgets(handle.scope):
        detail = f"You had {plural(count, 'item')} forgotten."
        found.append(Change("dropped", datetime.fromtimestamp(at, UTC), id if count == 1 else "", "", detail, None))
    wanted = (each for each in found if listing.kind in (None, each.kind) and each.at >= (listing.since or each.at))
    return handle.cleaned(sorted(wanted, key=lambda each: each.at, reverse=True)[listing.offset :][: listing.limit])


def _changes_of_notes(backend: Backend, replacements: dict[str, str], listing: Listing) -> list[Change]:
    """For a backend that keeps no more than notes. Each text may take a request, so only the newest are read."""
    found = []
    if listing.kind in (None, "learned"):
        notes = backend.list_entries(replace(listing, kind="note"))
        found += [Change("learned", each.at, each.id, each.text, "It was saved.", each.session) for each in notes]
    if listing.kind in (None, "replaced") and replacements:
        times = backend.find_ids("")
        pairs = [(times[new], old, new) for old, new in replacements.items() if old in times and new in times]
        for at, *ids in sorted(pairs, reverse=True)[: listing.limit]:
            old, new = (backend.get_entry(id, 0) for id in ids)
            if old and new:
                found.append(Change("replaced", at, old.id, old.text, f"Replaced by: {new.text}", new.session))
    return found


def _joined(lines: Iterable[InjectedLine]) -> str:
    sections: list[Sequence[str]] = []
    for heading, group in groupby(lines, key=lambda line: line.heading):
        texts = [line.text for line in group]
        sections += [[heading, *texts]] if heading else [[text] for text in texts]
    return "\n\n".join(map("\n".join, sections))
