"""The current notes, which are those not superseded, each with the repeats that were merged into it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from afterword.backends.local.store.notes import Note
from afterword.backends.local.summary.markdown import statement_of


@dataclass(frozen=True)
class CurrentNote:
    note: Note
    repeats: tuple[Note, ...] = ()
    replaced: tuple[Note, ...] = ()

    @property
    def copies(self) -> tuple[Note, ...]:
        return self.note, *self.repeats

    @property
    def sessions(self) -> int:
        return len({copy.session for copy in self.copies})

    @property
    def last_said(self) -> datetime:
        return max(copy.at for copy in self.copies)

    @property
    def by_user(self) -> bool:
        return any(copy.by_user for copy in self.copies)


def current_notes(notes: Sequence[Note]) -> list[CurrentNote]:
    """The current notes, ordered by when each was last said.

    A repeat counts as a separate note if the one that it was merged into is not in `notes`.
    """
    ids = {note.id for note in notes}
    repeats: defaultdict[str, list[Note]] = defaultdict(list)
    replaced: defaultdict[str, list[Note]] = defaultdict(list)
    originals = []
    for note in notes:
        if note.superseded_by:
            replaced[note.superseded_by].append(note)
        elif note.merged_into and note.merged_into in ids:
            repeats[note.merged_into].append(note)
        else:
            originals.append(note)
    current = [CurrentNote(note, tuple(repeats[note.id]), tuple(replaced[note.id])) for note in originals]
    return sorted(current, key=lambda each: each.last_said)


def without_equal_lines(notes: Sequence[CurrentNote]) -> list[CurrentNote]:
    """Two sessions may have the same note, which no model has merged. The later one then stands for both."""
    by_text: dict[tuple[str, bool], CurrentNote] = {}
    for current in notes:
        key = statement_of(current.note), current.note.everywhere
        earlier = by_text.pop(key, None)
        by_text[key] = replace(current, repeats=current.repeats + earlier.copies) if earlier else current
    return list(by_text.values())
