"""Reduce across sessions: which notes are current, and which of them a new session is told."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from afterword._text import estimate_tokens
from afterword.backends.local.store import Store
from afterword.backends.local.summary.digests import Digests, note_from_row, saved_notes
from afterword.backends.local.summary.notes import SECTIONS, Note, by_topic, line_of
from afterword.backends.local.summary.reduction import select, without_overturned

_TOPIC_WEIGHTS = {"preference": 1.6, "decision": 1.3, "constraint": 1.3, "failure": 1.1, "outcome": 0.9, "goal": 0.7}
_HALF_LIFE_SESSIONS = 30
_SAVED_SHARE = 0.6
_SAVED_COMPARED = 2000  # Older saved notes are listed and searched, but no longer compared with the rest.


def current_notes(store: Store, digests: Digests) -> list[Note]:
    """Oldest first, without exact repeats, and without what a later note overturned."""
    saved = saved_notes(store)
    notes = sorted(
        [*map(note_from_row, digests.recent_notes()), *saved[-_SAVED_COMPARED:]], key=lambda note: note.source.at
    )
    latest = {note.text.lower(): note for note in notes}
    return saved[:-_SAVED_COMPARED] + without_overturned([note for note in notes if latest[note.text.lower()] is note])


def summary(title: str, notes: Sequence[Note], token_limit: int) -> str:
    """The newest saved notes come first. The rest compete, with lasting kinds and recent sessions ahead."""
    headings = {SECTIONS[note.topic] for note in notes}
    budget = token_limit - estimate_tokens(title + "".join(f"\n## {heading}\n" for heading in headings))
    digested = [note for note in notes if note.source.turn]
    room = budget * (_SAVED_SHARE if digested else 1)

    def fits(note: Note) -> bool:
        nonlocal room
        room -= _tokens(note)
        return room >= 0

    saved = list(takewhile(fits, (note for note in reversed(notes) if not note.source.turn)))[::-1]
    chosen = select(_weighted(digested), budget - sum(map(_tokens, saved)), _tokens)
    return title + by_topic([*saved, *chosen])


def _weighted(notes: Sequence[Note]) -> list[Note]:
    """How the project began, and what was last set out to do, are always told."""
    sessions = list(dict.fromkeys(note.source.session for note in reversed(notes)))
    age = {session: rank for rank, session in enumerate(sessions)}
    return [
        replace(
            note,
            weight=note.weight
            * _TOPIC_WEIGHTS[note.topic]
            * (1 + note.opens)
            * 0.5 ** (age[note.source.session] / _HALF_LIFE_SESSIONS),
            opens=note.opens and note.source.session in (sessions[0], sessions[-1]),
        )
        for note in notes
    ]


def _tokens(note: Note) -> int:
    """Never less than by the common rule of four characters a token, which a host may go by."""
    line = line_of(note)
    return max(estimate_tokens(line), len(line) // 4 + 1) + 1
