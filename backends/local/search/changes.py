"""Order hits so that, of two statements on one subject, the newer comes first. Nothing is hidden here."""

import sqlite3

from afterword.backends.local.store import Store
from afterword.backends.local.words import whole_terms

_LONGEST_STATEMENT = 400
_SHARED_TERMS = 0.5


def is_statement(row: sqlite3.Row) -> bool:
    """An assistant's working remarks and long messages are not statements of one fact."""
    return row["speaker"] not in ("assistant", "tool") and len(row["text"]) <= _LONGEST_STATEMENT


def is_newer_on_same_subject(later: sqlite3.Row, earlier: sqlite3.Row) -> bool:
    """Both may be true, but the later is the likelier to be wanted. What Ana says does not update what Ben says."""
    if (later["epoch"], later["seq"]) <= (earlier["epoch"], earlier["seq"]) or _voice(later) != _voice(earlier):
        return False
    if not (is_statement(later) and is_statement(earlier)) or later["text"].rstrip().endswith("?"):
        return False
    new, old = whole_terms(later["text"]), whole_terms(earlier["text"])
    return len(new & old) >= max(_SHARED_TERMS * min(len(new), len(old)), 1)


def successor_id(store: Store, row: sqlite3.Row) -> str | None:
    """The id of the note that replaces this record. A message counts if a replaced note is most of what it said."""
    if row["kind"] == "note":
        notes = [store.notes.get(row["id"])]
    elif is_statement(row):
        made = store.notes.made_from([row["id"]])
        notes = [note for note in made if 2 * len(note.quote or note.text) >= len(row["text"])]
    else:
        return None
    return next((note.superseded_by for note in notes if note and note.superseded_by), None)


def _voice(row: sqlite3.Row) -> str:
    return "user" if row["kind"] == "note" else row["speaker"] or "user"
