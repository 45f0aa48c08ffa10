"""Tell when one record updates another, so that search can put the newer one first."""

from afterword._records import Record
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import Passage
from afterword.backends.local.words import whole_terms

_LONGEST_STATEMENT = 400
_SHARED_TERMS = 0.5


def is_statement(record: Record) -> bool:
    """Whether the record may state a single fact. Long messages, and those of the assistant or a tool, do not count."""
    return record.speaker not in ("assistant", "tool") and len(record.text) <= _LONGEST_STATEMENT


def is_newer_on_same_subject(later: Passage, earlier: Passage) -> bool:
    """Whether `later` is a newer statement on the subject of `earlier`, by the same speaker.

    Both may still be true, but the newer one is more likely to be wanted.
    """
    new, old = later.record, earlier.record
    if (new.at, later.seq) <= (old.at, earlier.seq) or _speaker_of(new) != _speaker_of(old):
        return False
    if not (is_statement(new) and is_statement(old)) or new.text.rstrip().endswith("?"):
        return False
    new_terms, old_terms = whole_terms(new.text), whole_terms(old.text)
    return len(new_terms & old_terms) >= max(_SHARED_TERMS * min(len(new_terms), len(old_terms)), 1)


def successor_id(store: Store, record: Record) -> str | None:
    """The id of the note that replaces this record. A message is replaced if a replaced note is most of its text."""
    if record.kind == "note":
        notes = [store.notes.get(record.id)]
    elif is_statement(record):
        made = store.notes.made_from([record.id])
        notes = [note for note in made if 2 * len(note.quote or note.text) >= len(record.text)]
    else:
        return None
    return next((note.superseded_by for note in notes if note and note.superseded_by), None)


def _speaker_of(record: Record) -> str:
    if record.kind == "note":
        return "user"
    return record.speaker or "user"
