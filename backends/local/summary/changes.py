"""What has been learned, replaced and dropped, and which failures came back. It is read from the store as it is now."""

from datetime import UTC, datetime

from afterword._records import Listing
from afterword._types import Change
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note
from afterword.backends.local.summary import lessons

ORIGINS = {
    "user": "You saved it.",
    "agent": "An agent saved it.",
    "model": "A model noted it from a session.",
    "extracted": "You said it, in words that were meant to last.",
}


def newest_changes(store: Store, listing: Listing) -> list[Change]:
    """At least the newest `listing.limit`."""
    kind, since = listing.kind, listing.since.timestamp() if listing.since else None
    found, lifetimes = [], lessons.lifetimes(store) if kind in (None, "learned", "dropped") else []
    with store.transaction(write=False):
        if kind != "failed":
            found += [_of_note(store, *each) for each in store.notes.changes(kind, since, listing.limit)]
        if kind in (None, "failed"):
            found += [
                Change("failed", _time(at), call, command, error, session)
                for at, call, command, error, session in store.sessions.repeated_failures(since, listing.limit)
            ]
        for lesson, learned_at, lapsed_at in lifetimes:
            call = store.records.message(lesson.sources[0])
            id, session = lesson.id, call.session if call else None
            found.append(Change("learned", _time(learned_at), id, lesson.text, lesson.reason, session))
            if lapsed_at:
                detail = "The command has worked since, so the lesson is no longer given."
                found.append(Change("dropped", _time(lapsed_at), id, lesson.text, detail, session))
    return found


def _of_note(store: Store, kind: str, at: float, note: Note) -> Change:
    if kind == "learned":
        return Change("learned", _time(at), note.id, note.text, ORIGINS[note.author], note.session)
    if kind == "dropped":
        return Change("dropped", _time(at), note.id, "", "You took a line out of MEMORY.md.", None)
    new = store.notes.get(note.superseded_by or "")
    detail = f"Replaced by: {new.text}" if new and not new.hidden else "A later note replaced it."
    return Change("replaced", _time(at), note.id, note.text, detail, new.session if new else None)


def _time(epoch: float) -> datetime:
    return datetime.fromtimestamp(epoch, UTC)
