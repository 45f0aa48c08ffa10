"""Work out what a person changed in MEMORY.md, and apply it to the notes.

Each MEMORY.md has an edition number, and a missing line counts as deleted only if that edition had it. So no note is
hidden because a crash left the file behind the database, or because an editor saved an old copy.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from afterword._errors import InputError
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import one_line, plural
from afterword.backends.local.store import Store, edits
from afterword.backends.local.store.notes import Note
from afterword.backends.local.summary import markdown
from afterword.backends.local.summary.memory_text import CONFIRMATION, Line, MemoryText, line_key
from afterword.backends.local.summary.profiles import EVERYWHERE, SAVED

# More deletions than this in one save are questioned. So are more than a few, if they are most of the file.
_MANY_DELETIONS, _FEW_DELETIONS = 10, 3
# How alike an added line and a missing one must be for the first to correct the second.
_ALIKE, _ALIKE_WITH_SOURCE = 0.6, 0.35
_LOST_CHARACTERS = re.compile(r"\?{3,}\s*\w|^[\W\d]*\?{2,}[\W\d]*$|\ufffd")


@dataclass
class Outcome:
    """`unread` is the text that was not taken for notes."""

    warnings: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


class Edit:
    """One save of the file. `is_unicode` is false if it was saved in an encoding such as Windows' "ANSI"."""

    def __init__(self, store: Store, sanitizer: Sanitizer, text: MemoryText, *, is_unicode: bool) -> None:
        self._store, self._sanitizer, self._text, self._is_unicode = store, sanitizer, text, is_unicode
        self._edition = store.editions.latest().number if text.edition is None else text.edition
        self._published = store.editions.lines_of(self._edition)
        self._outcome = Outcome()

    def apply(self) -> Outcome:
        text, notes = self._text, self._store.notes
        present = {line.key for line in (*text.lines, *text.unread)}
        missing = [notes.get(id) for key, id in self._published.items() if key not in present]
        deleted = [note for note in missing if note and not (note.hidden or note.superseded_by)]
        added = list({line.key: line for line in text.lines if line.key not in self._published}.values())
        self._leave_unread(
            [line for line in text.unread if line.key not in self._published], "a code block or conflict"
        )
        added, deleted = self._without_damage(added, deleted)
        added = [line for line in added if not self._put_back(line)]
        self._undo_earlier_edits({note.id for note in deleted})

        for line in added:
            corrected = _most_alike(line, deleted) if text.is_whole or line.has_source else None
            saved = self._save(line, corrected)
            deleted = [note for note in deleted if note.id != (saved.id if saved else None)]
            if saved and corrected and corrected.id != saved.id:
                edits.correct(self._store, corrected, saved)
                deleted.remove(corrected)
        self._hide(deleted)
        return self._outcome

    def _without_damage(self, added: list[Line], deleted: list[Note]) -> tuple[list[Line], list[Note]]:
        """Leave out the changes that were made by the way in which the file was saved, and not by the person."""
        if added and deleted and self._text.ends_mid_line and not self._text.is_whole and self._text.edition:
            self._leave_unread([added.pop()], "a save that was cut short")
        at_risk = [note for note in deleted if _in_windows_1252(note.text) != note.text]
        as_question_marks = {line_key(_in_windows_1252(markdown.statement_of(note))) for note in at_risk}
        if at_risk and (not self._is_unicode or any(line.key in as_question_marks for line in added)):
            garbled = [line for line in added if "?" in line.statement or not line.statement.isascii()]
            deleted = [note for note in deleted if note not in at_risk]
        else:
            garbled = [line for line in added if _LOST_CHARACTERS.search(line.statement)]
        self._leave_unread(garbled, "an encoding that loses characters; save the file as UTF-8")
        return [line for line in added if line not in garbled], deleted

    def _leave_unread(self, lines: Sequence[Line], cause: str) -> None:
        if lines:
            self._outcome.unread += [line.statement for line in lines]
            self._outcome.warnings.append(f"{plural(len(lines), 'line')} could not be read as notes ({cause}).")

    def _put_back(self, line: Line) -> bool:
        """Handle an added line that an earlier edition had. Returns False if it is to be saved as a new note."""
        id = self._store.editions.note_of_line(line.key)
        note = self._store.notes.get(id) if id else None
        if not note:  # With its source still on it, it is from an old copy and has been forgotten since.
            return bool(id) and line.has_source
        if note.hidden or note.edited_at:
            edits.undo(self._store, note)
            self._store.editions.add_typed_line(self._edition, line.key, note.id)
            return True
        return line.has_source or not note.superseded_by

    def _undo_earlier_edits(self, deleted: set[str]) -> None:
        """An editor that has not reloaded the file saves the same edition again, perhaps after an undo."""
        present = {self._published[line.key] for line in self._text.lines if line.key in self._published}
        for note in self._store.notes.edited():
            current = self._store.notes.get(note.id) if note.id in present else None
            if current and (current.hidden or current.superseded_by in deleted):
                edits.undo(self._store, current)

    def _save(self, line: Line, corrected: Note | None) -> Note | None:
        text = _corrected_text(corrected, line.statement) if corrected else line.statement
        try:
            record = self._sanitizer.note(text, everywhere=line.section == EVERYWHERE)
        except InputError:
            return None
        note = replace(Note.from_record(record), kind=None if line.section in (EVERYWHERE, SAVED) else line.section)
        if corrected:
            note = replace(note, session=corrected.session, sources=corrected.sources, ref=corrected.ref)
        self._store.notes.save(note)
        self._store.editions.add_typed_line(self._edition, line.key, note.id)
        return note

    def _hide(self, notes: Sequence[Note]) -> None:
        text, count = self._text, len(notes)
        are_many = count > _MANY_DELETIONS or (count > _FEW_DELETIONS and count > len(self._published) / 2)
        if notes and (text.has_conflict or not text.is_whole or (are_many and not text.confirms_deletions)):
            missing = f"The last save was missing {plural(count, 'note')}, perhaps by accident, so all were kept."
            self._outcome.warnings.append(f"{missing} {CONFIRMATION}")
            return
        for note in notes:
            edits.hide(self._store, note)


def _most_alike(line: Line, notes: Sequence[Note]) -> Note | None:
    """Shared words pick a few candidates, since comparing letter by letter is slow."""
    words = set(line.statement.split())
    candidates = sorted(notes, key=lambda note: -len(words.intersection(markdown.statement_of(note).split())))[:5]
    likeness = {note: _likeness(line.statement, markdown.statement_of(note)) for note in candidates}
    best = max(likeness, key=likeness.__getitem__, default=None)
    return best if best and likeness[best] >= (_ALIKE_WITH_SOURCE if line.has_source else _ALIKE) else None


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one[: 2 * markdown.NOTE_CHARS], other, autojunk=False).ratio()


def _corrected_text(note: Note, statement: str) -> str:
    """A line shows only the start of a long note. The rest is kept, unless the person removed the ellipsis."""
    shown = markdown.statement_of(note)
    if note.author == "extracted":
        return statement.removeprefix(f"{note.speaker}: ").removeprefix("“").removesuffix("”")
    if shown == one_line(note.text) or not statement.endswith("…"):
        return statement
    shown_words = re.match(r"\s+".join(map(re.escape, shown.removesuffix("…").split())), note.text.strip())
    return statement.removesuffix("…") + note.text.strip()[shown_words.end() if shown_words else 0 :]


def _in_windows_1252(text: str) -> str:
    return text.encode("cp1252", "replace").decode("cp1252")
