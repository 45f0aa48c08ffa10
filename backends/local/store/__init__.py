"""One project's part of the local database. All its SQL is in this package, and what it returns is typed."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar, cast

from afterword._backend.entries import with_messages_around
from afterword._records import Listing, Record, Selector, record_from_json, record_to_entry, replaced_by
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._text.sentences import all_sentences, overlap
from afterword._text.terms import whole_terms
from afterword._types import Entry
from afterword.backends.local.store.commits import Commits
from afterword.backends.local.store.notes import Note, Notes
from afterword.backends.local.store.passages import NewPassages, Passages
from afterword.backends.local.store.records import CUT, Records
from afterword.backends.local.store.sessions import Sessions
from afterword.backends.local.store.summaries import Editions, ModelUsage, StoredBriefing
from afterword.backends.local.store.tables import Tables

T = TypeVar("T")


class Store(Tables):
    """One project's tables. Each group has an attribute, and the methods are the changes that span several groups."""

    def __init__(self, db: Database, project: Scope) -> None:
        super().__init__(db, project)
        self.records, self.notes, self.sessions = Records(db, project), Notes(db, project), Sessions(db, project)
        self.passages, self.commits, self.usage = Passages(db, project), Commits(db, project), ModelUsage(db)
        self.briefing, self.editions = StoredBriefing(db, project), Editions(db, project)
        self._cache: tuple[object, dict[Hashable, Any]] = None, {}

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """For what takes reading many sessions. It is kept until anything is written to the database."""
        version, (cached_at, values) = self.db.version(), self._cache
        if not version or version != cached_at:
            self._cache = version, (values := {})
        if key not in values:
            values[key] = compute()
        return cast(T, values[key])

    def transaction(self, *, write: bool = True) -> AbstractContextManager[object]:
        """Make the calls inside the block atomic. They all see the same snapshot of the database."""
        return self.db.transaction(write=write)

    def add(self, records: Iterable[Record]) -> None:
        batch = NewPassages(self.db)
        with self.db.transaction():
            for record in records:
                if record.kind == "note":
                    batch.save()
                    self._add_note(record)
                elif record.kind == "reset" and record.session:
                    self.sessions.reset(record.session, record.at.timestamp())
                elif record.kind == "session" and record.session:
                    self.sessions.describe(record.session, record.details)
                else:
                    self._add_message(record, batch)
            batch.save()

    def entries(self, listing: Listing) -> list[Entry]:
        with self.db.transaction(write=False):
            records = self.records.listed(listing)
            notes = self.notes.with_ids(record.id for record in records if record.kind == "note")
        with_details = {note.id: note.to_record() for note in notes}
        return [record_to_entry(with_details.get(record.id, record)) for record in records]

    def entry(self, id: str, context: int) -> Entry | None:
        note = self.notes.get(id)
        found = note or self.records.message(id)
        if not found or (note and note.hidden):
            return None
        messages = self.records.conversation(found.session) if found.session and context else []
        in_session = {message.id for message in messages}
        cited = [source for source in note.sources if source not in in_session] if note else []
        others = [*messages, *filter(None, map(self.records.message, cited))]
        return with_messages_around(found.to_record(), (message.to_record() for message in others), context)

    def forget(self, selectors: Sequence[Selector]) -> list[str]:
        """Delete records for good, with all that was made from them, and return their ids."""
        with self.db.transaction():
            named = [selector.id for selector in selectors if selector.id]
            selected = {record.id: record for selector in selectors for record in self.records.selected(selector)}
            # The caller counts what it is told of, and nobody has seen these notes as entries.
            unlisted = {note.id for note in self.notes.with_ids(selected) if note.author == "extracted" or note.hidden}
            sessions = {record.session for record in selected.values() if record.kind != "note"}
            for selector in selectors:
                if not selector.id:
                    sessions |= {row.id for row in self.sessions.latest() if selector.session in (None, row.id)}
            ids = [*selected, *(each.id for id in named for each in self.records.rest_of_turn(id) if each.call)]
            for note in [note for id in named for note in self._versions_and_repeats(id)]:
                ids.append(note.id)
                if not note.is_saved:
                    ids += self._cut_from_sources(note)
                    sessions.add(note.session)
            if any(selector.project for selector in selectors):
                self.commits.clear()
            else:
                copies = self.commits.forget(ids)
                ids += [each.id for each in copies]
                sessions |= {each.session for each in copies}
                selected |= {each.id: each for each in copies if each.kind == "commit"}
            self.delete(ids)
            self.records.mark_forgotten([*ids, *named])  # A line of the briefing may be named before it is made.
            for session in filter(None, sessions):
                self.sessions.invalidate(session)
                # A title or a branch is named after the work, so it may repeat what is forgotten.
                self.sessions.describe(session, {"hide_title": True})
        uncounted = unlisted - set(named)
        return [id for id in selected if id not in uncounted]

    def delete(self, ids: Sequence[str], *, keep_corrections: bool = False) -> None:
        """Delete records, the notes made from them, and the briefing's lines made from either."""
        if ids:
            with self.db.transaction():
                made = [note.id for note in self.notes.made_from(ids) if not (keep_corrections and note.is_saved)]
                ids = [*ids, *made]
                self.notes.delete(ids)
                self.sessions.unmark_mapped(ids)
                self.briefing.drop_lines_from(ids)

    def forget_version(self) -> tuple[int, int | None]:
        """A value that changes when anything of the user's is forgotten, or they are erased.

        It covers all their projects, since a global note may be forgotten from any of them.
        """
        forgotten = self.db.value(f"SELECT count(*) FROM forgotten WHERE {of_user(self.project)}")
        return forgotten, self.db.value("SELECT min(seq) FROM records WHERE scope = ? AND kind = 'turn'", self.scope)

    def hide(self, note: Note) -> None:
        """Hide a note whose line was deleted from MEMORY.md, and its copies."""
        self._set_edit(self.notes.copies(note), at=time.time(), hidden=True)

    def correct(self, old: Note, new: Note) -> None:
        """Put one wording of a line in place of another and its copies. A wording that is undone is hidden too."""
        if old.hidden or (old.is_saved and old.at > new.at):
            between = [each for each in self.notes.edited() if each.superseded_by == old.id and each.is_saved]
            for undone in [*(each for each in between if each.at > new.at), old]:
                self._set_edit([undone], at=time.time(), hidden=True, by=new.id)
        else:
            self._set_edit(self.notes.copies(old, new), at=time.time(), by=new.id)
        self.briefing.update(is_due=True)  # A model, if there is one, then looks for copies in other words.

    def restore(self, note: Note) -> list[Note]:
        """Make an edited note current, with the copies that the same edit changed, and return them all."""
        edited = self.notes.edited()
        copies = [
            each for each in edited if each.id == note.id or (each.edited_at and each.edited_at == note.edited_at)
        ]
        self._set_edit(copies, at=None)
        if any(each.author == "model" for each in copies):
            self.briefing.update(is_due=True)
        return copies

    def invalidate_derived_data(self) -> None:
        """Rebuild the search index, and mark the digests and files as out of date.

        The notes and the briefing that a model wrote are kept.
        """
        with self.db.transaction():
            self.notes.restore_missing()
            self.passages.rebuild()
            self.sessions.invalidate_all()
            self.db.rows("UPDATE editions SET made_from = '' WHERE scope = ?", self.scope)

    def _set_edit(
        self, notes: Sequence[Note], *, at: float | None, hidden: bool = False, by: str | None = None
    ) -> None:
        for note in notes:
            self.notes.set_edit(note, at=at, hidden=hidden, by=by)
            if note.session and not note.is_saved:
                self.sessions.invalidate(note.session)  # Its digest lists the note.

    def _add_message(self, record: Record, batch: NewPassages) -> None:
        session = record.session
        if record.kind == "tool" and session:
            # A call can be forgotten along with a note that was made from it. The caller does not know that, and may
            # send the call again.
            if self.records.is_forgotten(record.id):
                return
            stored = self.records.message(record.id)
            if stored and stored.call and stored.call.status == "unknown" and stored.text != record.text:
                batch.save()
                self.records.delete([stored.id])  # The call was still running when it was first read.
                self.sessions.invalidate(session)
        if self.records.insert(record, batch=batch) and session:
            self.sessions.touch(session, record.at)
            # Only records from an export, or carried from another backend, have these details.
            if record.kind == "turn":
                if attached := record.details.get("attached"):
                    batch.save()
                    self.add(record_from_json(dict(fields)) for fields in attached)
                if mapped_by := record.details.get("mapped_by"):
                    self.sessions.mark_mapped({record.id: len(record.text)}, mapped_by)

    def _add_note(self, record: Record) -> None:
        note = Note.from_record(record)
        if self.notes.save(replace(note, compared=note.author == "model")) and note.author == "model":
            self.briefing.update(is_due=True)
            if note.session:
                self.sessions.touch(note.session, note.at)
        for old in replaced_by(record):
            if not (self.notes.get(old) or self.records.message(old)):
                self.records.mark_replaced([old], note.id)  # It may be the id of a line of the briefing.
            for id in [old, *(made.id for made in self.notes.made_from([old]))]:
                self.notes.supersede(id, by=note.id)

    def _versions_and_repeats(self, id: str) -> list[Note]:
        """A note, the wordings that it had before it was corrected in MEMORY.md, and the repeats merged into it."""
        note = self.notes.get(id)
        if not note:
            return []
        found = {each.id: each for each in (note, *self.notes.repeats_of(id))}
        found |= {each.id: each for each in self.notes.edited() if id in (each.id, self.notes.in_force(each).id)}
        return list(found.values())

    def _cut_from_sources(self, note: Note) -> list[str]:
        """Cut the sentences that state a forgotten note out of its messages, and out of the replies to those.

        Returns the ids of what must be deleted too: notes made from those sentences, and tool calls that the note
        cites.
        """
        claims = [whole_terms(text) for text in (note.text, note.quote) if text]

        def states_the_note(text: str) -> bool:
            words = whole_terms(text)
            return any(overlap(words, claim) >= 0.6 or overlap(claim, words) >= 0.5 for claim in claims)

        replies = [each for id in note.sources for each in self.records.rest_of_turn(id) if not each.call]
        messages = {each.id: each for each in (*filter(None, map(self.records.message, note.sources)), *replies)}
        to_delete = [each.id for each in self.notes.made_from(messages) if states_the_note(each.quote or each.text)]
        for message in messages.values():
            if message.call:  # Part of a command or a commit cannot be removed, so the whole call is deleted.
                to_delete.append(message.id)
                continue
            text = message.text
            for sentence in filter(states_the_note, all_sentences(text)):
                text = text.replace(sentence, CUT)
            self.records.replace_text(message, text)
        return to_delete
