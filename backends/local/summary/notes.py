"""What the summariser reads and writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from afterword._prompt import short_session
from afterword._text import fingerprint, one_line, shorten
from afterword.backends.local.words import terms

NOTE_CHARS = 400
HEADINGS = {
    "goal": "Goals",
    "decision": "Decisions",
    "preference": "Preferences",
    "constraint": "Constraints",
    "failure": "Failures",
    "outcome": "Outcomes",
}
# A note that was saved on purpose has no type, and stands under one of these.
SAVED, EVERYWHERE = "saved", "everywhere"
SECTIONS = {EVERYWHERE: "All projects", SAVED: "Saved notes", **HEADINGS}


@dataclass(frozen=True)
class Said:
    """A message of a session. A turn is a prompt and all that answers it; turns count from 1."""

    id: str
    session: str
    turn: int
    speaker: str
    text: str
    at: datetime

    @property
    def by_person(self) -> bool:
        return self.speaker not in ("assistant", "tool")


@dataclass(frozen=True)
class Note:
    """`weight` is how likely such a note is to matter; `opens` marks the opening problem statement."""

    text: str
    topic: str
    source: Said
    weight: float = 1.0
    opens: bool = False
    by_model: bool = False
    id: str = ""  # once it is stored

    @cached_property
    def terms(self) -> frozenset[str]:
        return frozenset(terms(self.text))


def note_id(session: str, text: str) -> str:
    return fingerprint("digest", session, text)


def statement_of(note: Note) -> str:
    return shorten(one_line(note.text), NOTE_CHARS)


def line_of(note: Note) -> str:
    session, turn = short_session(note.source.session).replace("]", ")").replace("[", "("), note.source.turn
    source = f"{session} turn {turn}" if turn else f"saved in {session}" if session else "saved"
    return f"- {statement_of(note)} [{source}, {note.source.at.date()}]"


def by_topic(notes: Sequence[Note], level: str = "##") -> str:
    sections = (
        (heading, [line_of(note) for note in notes if note.topic == topic]) for topic, heading in SECTIONS.items()
    )
    return "".join(
        f"\n{level} {heading}\n" + "".join(f"{line}\n" for line in lines) for heading, lines in sections if lines
    )
