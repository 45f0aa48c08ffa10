"""What deleting, correcting or putting back a line of MEMORY.md does to the notes. Nothing is deleted here.

Every wording that a line has had leads, through `superseded_by`, to the one that is in force. Undo and redo keep those
links, so going back to any wording displaces the right note.
"""

import time

from afterword.backends.local.copies import is_copy, same_text
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note


def hide(store: Store, note: Note) -> None:
    copies, at = _copies(store, note, None), time.time()
    for each in copies:
        store.notes.hide(each.id, at)
    _refresh(store, copies)


def correct(store: Store, note: Note, correction: Note) -> None:
    copies, at = _copies(store, note, correction), time.time()
    for each in copies:
        store.notes.mark_corrected(each.id, by=correction.id, at=at)
    store.briefing.update(is_due=True)  # A model, if there is one, then looks for copies in other words.
    _refresh(store, copies)


def successors(store: Store, note: Note) -> list[Note]:
    """The wordings that took the note's place in MEMORY.md. The last is the one in force, unless it was deleted."""
    found = {note.id: note}
    while note.edited_at and note.superseded_by and note.superseded_by not in found:
        if not (successor := store.notes.get(note.superseded_by)):
            break
        note = found[successor.id] = successor
    return list(found.values())[1:]


def restore(store: Store, note: Note, displaced: list[Note]) -> list[Note]:
    """Make an edited note current, in place of its `displaced` successors. Returns the notes that came back.

    All the copies that one edit changed have its time, and come back together.
    """
    copies = [
        each
        for each in store.notes.edited()
        if each.id == note.id or (each.edited_at and each.edited_at == note.edited_at)
    ]
    for each in copies:
        store.notes.undo_edit(each)
    for other in displaced:
        if other.is_saved and other.at > note.at:  # An undo: the later wording goes, as if it had not been typed.
            at = time.time()
            store.notes.move_corrections(other.id, to=note.id)
            store.notes.mark_corrected(other.id, by=note.id, at=at)
            store.notes.hide(other.id, at)
        elif not other.superseded_by:  # A redo.
            correct(store, other, note)
    if any(each.author == "model" for each in copies):
        store.briefing.update(is_due=True)
    _refresh(store, copies)
    return copies


def _copies(store: Store, note: Note, correction: Note | None) -> list[Note]:
    """The note, the other current notes that say the same, and the repeats that were merged into any of them."""

    def says_the_same(other: Note) -> bool:
        if other.is_saved:  # Someone chose these words, so only the very same line counts.
            return other.everywhere == note.everywhere and same_text(other.text, note.text)
        return is_copy(other.text, note.text, correction.text if correction else None)

    others = [each for each in store.notes.all() if not (each.hidden or each.superseded_by or each.id == note.id)]
    others = [each for each in others if not correction or each.id != correction.id]
    ids = {note.id} | {each.id for each in others if says_the_same(each)}
    return [note, *(each for each in others if each.id in ids or each.merged_into in ids)]


def _refresh(store: Store, notes: list[Note]) -> None:
    """A model's lines that cite these notes need no change: the briefing leaves out any whose note is not current."""
    for session in {note.session for note in notes if note.session and not note.is_saved}:
        store.sessions.invalidate(session)
