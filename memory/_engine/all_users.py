"""The notes that a project gives to all its users, such as a refund policy.

Each is stored once, in the project's own memory, with a metadata key that marks it. A user's memory only reads them.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from afterword._engine.briefings import Briefed
from afterword._engine.engine import Engine
from afterword._engine.handle import Handle
from afterword._engine.team import among, with_notes
from afterword._errors import UnavailableError
from afterword._records import Listing, Query, has_filter, is_note
from afterword._system.cached import cached_property
from afterword._text.ids import short_id
from afterword._text.strings import fingerprint, one_line
from afterword._types import Answer, BriefingLine, Entry, Hit

ALL_USERS = "afterword:all_users"
_HEADING = "Notes for all users"
_MOST_BRIEFED, _BRIEFING_CHARS = 100, 4000


class AllUsers:
    """Make one for each call. `root` is the project's own memory, and is None if there is nothing to read there.

    Every user's turn asks it the same, so turns that come together share their requests.
    """

    def __init__(self, engine: Engine, handle: Handle, *, automatic: bool = False) -> None:
        self._engine, self._automatic, self._made_at = engine, automatic, time.perf_counter()
        self.root = (
            engine.tenant(replace(handle.scope, user=None)).handle if handle.scope.user and handle.is_on else None
        )
        if self.root and self.root.is_in_process and not engine.store.destinations.is_known(self.root.destination):
            self.root = None

    def follow(self) -> None:
        """Learn which of the notes other machines have removed."""
        if (root := self.root) and root.is_shared:
            with _unless_forbidden():
                root.coalescer.call("follow", lambda: self._engine.follower.follow(root), since=self._made_at)

    def version(self) -> str:
        """It changes when a note is added, replaced or forgotten, and is empty if there are none."""
        return fingerprint(*(note.id for note in self._notes)) if self._notes else ""

    def lines(self) -> list[BriefingLine]:
        """A note is given whole or not at all, since its end may hold an exception."""
        lines, room = [], _BRIEFING_CHARS
        for note in self._notes:
            text = f"{one_line(note.text)} ({note.at.date()})"
            fits = len(text) <= room
            room -= len(text) * fits
            reason = "The project gives it to all its users." if fits else "There is no room, but a search finds it."
            lines.append(BriefingLine(_HEADING, text, (note.id,), reason, fits))
        return lines

    def sources(self) -> dict[str, list[str]]:
        return {f"- {line.text}": list(line.ids) for line in self.lines() if line.is_shown}

    def with_briefing(self, own: Briefed) -> Briefed:
        if not (lines := self.sources()):
            return own
        text = "\n\n".join(filter(None, [own.text, "\n".join([f"### {_HEADING}", *lines])]))
        return own._replace(text=text, sources={**own.sources, **lines})

    def with_hits(self, query: Query, hits: list[Hit]) -> list[Hit]:
        """A turn needs no search if its briefing has them all."""
        if not (self.root and query.text and self._notes) or has_filter(query):
            return hits
        if query.automatic and len(self._notes) < _MOST_BRIEFED and all(line.is_shown for line in self.lines()):
            return hits
        with self._engine.reading(self.root, automatic=True) as backend:
            found = backend.recall(replace(query, where={**query.where, ALL_USERS: True}, session=None))
        current = [hit for hit in self._engine.finish(self.root, found) if is_note(hit) and not hit.superseded]
        from afterword._text.terms import share_of_terms  # It brings in the stemmer.

        return among(hits, [(share_of_terms(query.text, hit.text), hit) for hit in current], query.limit)

    def with_answer(self, query: Query, answer: Answer) -> Answer:
        return with_notes(answer, query, self.with_hits, "the notes for all users")

    def entry(self, id: str) -> Entry | None:
        """Without the conversation around it, which is not the user's."""
        return next((note for note in self._listed(None) if id in (note.id, short_id(note.id))), None)

    @cached_property
    def _notes(self) -> list[Entry]:
        if self.root and self._automatic:
            return self.root.coalescer.call("notes", lambda: self._listed(_MOST_BRIEFED), since=self._made_at)
        return self._listed(_MOST_BRIEFED)

    def _listed(self, limit: int | None) -> list[Entry]:
        """The newest first."""
        if not (self.root and self.root.backend_class.filters_by_metadata):
            return []
        with _unless_forbidden(), self._engine.reading(self.root, automatic=self._automatic) as backend:
            notes = backend.list_entries(Listing(kind="note", where={ALL_USERS: True}, newest_first=True, limit=limit))
            return [note for note in self._engine.finish(self.root, notes) if not note.superseded]
        return []


@contextmanager
def _unless_forbidden() -> Iterator[None]:
    """A key may be for one user's memory alone. If it is wrong altogether, the reading of that memory says so."""
    try:
        yield
    except UnavailableError as error:
        if not error.needs_fix:
            raise
