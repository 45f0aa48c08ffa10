"""Work out what a person changed in MEMORY.md, and apply it to the notes.

Each MEMORY.md has an edition number, and a missing line counts as deleted only if that edition had it. So no note is
hidden because a crash left the file behind the database, or because an editor saved an old copy. Likewise
a line undoes an edit only if it had been taken out of this file, or is new to its edition. A line that merely stayed
while its note was edited elsewhere, as a copy or in another project's file, changes nothing.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from afterword._errors import InputError
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import one_line, plural
from afterword.backends.local.store import Store, edits
from afterword.backends.local.store.briefing import Line as BriefingLine
from afterword.backends.local.store.notes import Note
from afterword.backends.local.summary import markdown
from afterword.backends.local.summary.memory_text import CONFIRMATION, Line, MemoryText, line_key
from afterword.backends.local.summary.profiles import EVERYWHERE, SAVED

# More deletions than this in one save are questioned. So are more than a few, if they are most of the file.
_MANY_DELETIONS, _FEW_DELETIONS = 10, 3
# How alike an added line and a missing one must be for the first to correct the second.
_ALIKE, _ALIKE_WITH_SOURCE = 0.6, 0.35
_LOST_CHARACTERS = re.compile(r"\?{3,}\s*\w|^[\W\d]*\?{2,}[\W\d]*$|\ufffd")
_MOVED = (
    "Moving a line into or out of 'All projects' changes nothing. Delete the line, and save the note again with "
    "`afterword retain`, with or without `--global`."
)


@dataclass
class Outcome:
    """`unread` is the text that was not taken for notes."""

    warnings: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    changed_global_notes: bool = False


class Edit:
    """One save of the file. `is_unicode` is false if it was saved in an encoding such as Windows' "ANSI"."""

    def __init__(self, store: Store, sanitizer: Sanitizer, text: MemoryText, *, is_unicode: bool) -> None:
        self._store, self._sanitizer, self._text, self._is_unicode = store, sanitizer, text, is_unicode
        self._edition = store.editions.latest().number if text.edition is None else text.edition
        self._published = store.editions.lines_of(self._edition)
        self._outcome = Outcome()
        self._present: set[str] = set()  # the ids of the notes that have a line in the file
        self._returned: list[str] = []  # those of them whose lines were added or put back in this save

    def apply(self) -> Outcome:
        text = self._text
        ids = {line.key: id for line in (*text.lines, *text.unread) if (id := self._note_id(line))}
        self._present = set(ids.values())
        self._leave_unread([line for line in text.unread if line.key not in ids], "a code block or conflict")
        added = []
        for line in {line.key: line for line in text.lines}.values():
            if line.key not in ids or not self._follow_known_line(line, ids[line.key]):
                added.append(line)
        self._warn_of_moves(ids)

        lines = self._store.editions.lines_of(self._edition).values()
        absent_ids = dict.fromkeys(line.note for line in lines if line.note not in self._present)
        added, absent = self._without_damage(added, list(filter(None, map(self._store.notes.get, absent_ids))))
        self._add(added, absent)
        self._store.editions.set_removed(self._returned, False)
        newly_absent = {line.note for line in lines if not line.is_removed} - self._present
        notes = (self._store.notes.get(note.id) for note in absent if note.id in newly_absent)
        self._hide([note for note in notes if note and _is_current(note)])
        return self._outcome

    def _note_id(self, line: Line) -> str | None:
        published = self._published.get(line.key)
        return published.note if published else self._store.editions.note_of_line(line.key)

    def _without_damage(self, added: list[Line], absent: list[Note]) -> tuple[list[Line], list[Note]]:
        """Leave out the changes that were made by the way in which the file was saved, and not by the person."""
        if added and absent and self._text.ends_mid_line and not self._text.is_whole and self._text.edition:
            self._leave_unread([added.pop()], "a save that was cut short")
        at_risk = [note for note in absent if _in_windows_1252(note.text) != note.text]
        as_question_marks = {line_key(_in_windows_1252(markdown.statement_of(note))) for note in at_risk}
        if at_risk and (not self._is_unicode or any(line.key in as_question_marks for line in added)):
            garbled = [line for line in added if "?" in line.statement or not line.statement.isascii()]
            absent = [note for note in absent if note not in at_risk]
        else:
            garbled = [line for line in added if _LOST_CHARACTERS.search(line.statement)]
        self._leave_unread(garbled, "an encoding that loses characters; save the file as UTF-8")
        return [line for line in added if line not in garbled], absent

    def _leave_unread(self, lines: Sequence[Line], cause: str) -> None:
        if lines:
            self._outcome.unread += [line.statement for line in lines]
            self._outcome.warnings.append(f"{plural(len(lines), 'line')} could not be read as notes ({cause}).")

    def _follow_known_line(self, line: Line, id: str) -> bool:
        """Handle a line that some edition had. Returns False if it is to be saved as a new note."""
        published = self._published.get(line.key)
        if published and not published.is_removed:
            return True
        note = self._store.notes.get(id)
        if not note or (note.superseded_by and not (note.hidden or note.edited_at)):
            # It was forgotten or replaced. An old copy of the file must not bring it back, but typing it again may.
            return bool(published) or line.has_source
        self._put_back(line, note)
        return True

    def _put_back(self, line: Line, note: Note) -> None:
        store = self._store
        if note.hidden or note.edited_at:
            successors = edits.successors(store, note)
            displaced = [] if successors and successors[-1].id in self._present else successors
            for each in edits.restore(store, note, displaced):
                # The model may have written the briefing without this note, and may not run again for some time.
                if each.author == "model" and each.kind and not each.merged_into:
                    store.briefing.add_unless_cited(BriefingLine(each.kind, markdown.statement_of(each), (each.id,)))
            self._mark_removed(displaced)
        self._returned.append(note.id)
        if self._edition:
            store.editions.add_typed_line(self._edition, line.key, note.id)
        self._outcome.changed_global_notes |= note.everywhere

    def _warn_of_moves(self, ids: dict[str, str]) -> None:
        notes = self._store.notes
        global_ids = notes.global_ids()
        # Sets, because a global note and one of this project's may have the same line.
        inside = {line.key for line in self._text.lines if line.section == EVERYWHERE}
        outside = {line.key for line in self._text.lines if line.section not in (EVERYWHERE, None)}
        moved = [ids[key] for key in inside ^ outside if key in ids and (key in inside) != (ids[key] in global_ids)]
        if notes.among(moved):
            self._outcome.warnings.append(_MOVED)

    def _add(self, lines: Sequence[Line], absent: Sequence[Note]) -> None:
        """Save new lines. One that is like an absent line corrects the wording that is in force for that line."""
        in_force = {note: [note, *edits.successors(self._store, note)][-1] for note in absent}
        for line in lines:
            candidates = [note for note, last in in_force.items() if _is_current(last) and last.id not in self._present]
            alike = _most_alike(line, candidates) if self._text.is_whole or line.has_source else None
            if not alike:
                self._save(line, line.statement, None)
                continue
            corrected = in_force[alike]
            wordings = [note for note in candidates if in_force[note] == corrected]
            # An editor that has not reloaded still has the quotation marks of the first wording.
            shown = next((note for note in wordings if note.author == "extracted"), alike)
            saved = self._save(line, _corrected_text(shown, line.statement), corrected)
            if saved and saved.id != corrected.id:
                edits.correct(self._store, corrected, saved)
                self._mark_removed([corrected])
                in_force = {note: last for note, last in in_force.items() if last != corrected}

    def _save(self, line: Line, text: str, corrected: Note | None) -> Note | None:
        try:
            metadata = corrected.metadata if corrected else None
            record = self._sanitizer.note(text, everywhere=line.section == EVERYWHERE, metadata=metadata)
        except InputError:
            return None
        note = replace(Note.from_record(record), kind=None if line.section in (EVERYWHERE, SAVED) else line.section)
        if corrected:
            note = replace(note, session=corrected.session, sources=corrected.sources, ref=corrected.ref)
        self._store.notes.save(note)
        self._present.add(note.id)
        self._put_back(line, self._store.notes.get(note.id) or note)
        return note

    def _mark_removed(self, notes: Sequence[Note]) -> None:
        self._store.editions.set_removed([note.id for note in notes], True)
        self._outcome.changed_global_notes |= any(note.everywhere for note in notes)

    def _hide(self, notes: Sequence[Note]) -> None:
        text, count = self._text, len(notes)
        are_many = count > _MANY_DELETIONS or (count > _FEW_DELETIONS and count > len(self._published) / 2)
        # A line that could not be read may be the correction of one that is missing.
        is_damaged = text.has_conflict or not text.is_whole or bool(self._outcome.unread)
        if notes and (is_damaged or (are_many and not text.confirms_deletions)):
            missing = f"The last save was missing {plural(count, 'note')}, perhaps by accident, so all were kept."
            self._outcome.warnings.append(f"{missing} {CONFIRMATION}")
            return
        for note in notes:
            edits.hide(self._store, note)
        self._mark_removed(notes)


def _is_current(note: Note) -> bool:
    return not (note.hidden or note.superseded_by)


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
