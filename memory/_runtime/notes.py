"""Saving a note, and keeping track of the notes that it replaces."""

from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from afterword._errors import AfterwordError, InputError
from afterword._records import is_note
from afterword._runtime.runtime import Runtime
from afterword._system.threads import BackgroundCall
from afterword._text.strings import shorten_middle
from afterword._types import Entry, Hit, Metadata

Found = TypeVar("Found", Hit, Entry)
_COMPARED_CHARS = 2000


def save_note(
    runtime: Runtime,
    text: str,
    *,
    everywhere: bool = False,
    replaces: str | None = None,
    metadata: Metadata | None = None,
    session: str | None = None,
) -> str:
    """`session` is given when an agent saves the note with its `retain` tool."""
    handle = runtime.live_handle()
    old = handle.sanitizer.label(replaces, "replaces")
    if old and handle.backend.runs_in_process:  # Asking a server could fail, and saving a note must not.
        with runtime.reading(handle) as backend:
            _check_replaceable(backend.get_entry(old, 0), old, everywhere=everywhere)
    details = {"author": "agent" if session else None, "replaces": old, "metadata": metadata}
    (id,) = runtime.enqueue(lambda live: [live.sanitizer.note(text, session=session, everywhere=everywhere, **details)])
    return id


def similar_notes(runtime: Runtime, text: str, count: int) -> list[Hit]:
    """The current notes that a new one might replace. This is only a hint, so a slow or failing backend gives none."""
    handle = runtime.live_handle()

    def search() -> list[Hit]:
        with runtime.reading(handle) as backend:
            return backend.similar_notes(shorten_middle(handle.sanitizer.clean(text), _COMPARED_CHARS), count)

    with suppress(TimeoutError, AfterwordError):
        if not runtime.outbox.is_recall_paused(handle.destination):
            hits = BackgroundCall(search).result(handle.settings.memory.recall_deadline_ms / 1000)
            return [hit for hit in mark_replaced(runtime, hits) if not hit.superseded]
    return []


def mark_replaced(runtime: Runtime, found: list[Found]) -> list[Found]:
    """Set `superseded` on what `retain` was told to replace, since a backend need not keep track of that."""
    backend_tracks_notes = runtime.handle.backend.tracks_replacements
    unknown = [each.id for each in found if not (backend_tracks_notes and is_note(each))]
    replaced = runtime.shared.replaced(runtime.scope, unknown) if unknown else set()
    return [replace(each, superseded=True) if each.id in replaced else each for each in found]


def _check_replaceable(old: Entry | None, id: str, *, everywhere: bool) -> None:
    if not old:
        raise InputError(f"No memory has the id {id}, so nothing was saved. Recall shows ids.")
    if old.kind == "global" and not everywhere:
        raise InputError(
            f"The note {id} holds in all projects, so nothing was saved. Set `everywhere` to replace it in all, "
            "or leave out `replaces` for an exception in this one."
        )
