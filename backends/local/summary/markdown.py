"""Notes as Markdown: their kinds and headings, which are current, and sections of lines cut to a size."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from afterword._text.render import short_session
from afterword._text.strings import one_line, shorten
from afterword.backends.local.store.notes import Note

# These two are sections, not kinds of note: one for global notes, and one for saved notes that have no kind.
EVERYWHERE, SAVED = "everywhere", "saved"
HEADINGS = {
    EVERYWHERE: "All projects",
    SAVED: "Saved notes",
    "about": "What it is",
    "person": "Who they are",
    "health": "Health",
    "preference": "Likes and habits",
    "command": "Commands",
    "rule": "Rules from the user",
    "request": "Requests about how to work",
    "decision": "Decisions",
    "pitfall": "Pitfalls",
    "plan": "Plans",
    "change": "What changed",
    "open": "Where things stand",
}

NOTE_CHARS = 400
Sections = Mapping[str, Sequence[str]]  # by heading, in order
_LINK = re.compile(r"!?\[([^\[\]\n]{1,200})\]\([^()\s]{1,500}\)")
_MARKUP = re.compile(r"\*\*|```\w*|^#+ |^> ?|^[-*] |^[-|: ]{3,}$", re.M)


@dataclass(frozen=True)
class Profile:
    """What is worth a note. `shares` divides the briefing among the kinds, when they are written one at a time."""

    name: str
    note_kinds: tuple[str, ...]
    shares: dict[str, float]
    is_about_code: bool


CODING = Profile(
    "coding",
    ("about", "command", "rule", "request", "decision", "pitfall", "open"),
    {"about": 0.12, "command": 0.1, "rule": 0.18, "decision": 0.3, "pitfall": 0.22, "open": 0.08},
    is_about_code=True,
)
ASSISTANT = Profile(
    "assistant",
    ("person", "health", "preference", "rule", "plan"),
    {"person": 0.25, "health": 0.2, "preference": 0.2, "rule": 0.1, "plan": 0.15, "change": 0.1},
    is_about_code=False,
)
PROFILES = {profile.name: profile for profile in (CODING, ASSISTANT)}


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
    def is_one_off(self) -> bool:
        """A request says something of the future only once the user has had to make it in another session too."""
        return self.note.kind == "request" and not self.note.is_saved and self.sessions < 2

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
    """Fold together equal notes that no model has merged. The later one stands for both."""
    by_text: dict[tuple[str, bool], CurrentNote] = {}
    for current in notes:
        key = statement_of(current.note), current.note.everywhere
        earlier = by_text.pop(key, None)
        by_text[key] = replace(current, repeats=current.repeats + earlier.copies) if earlier else current
    return list(by_text.values())


def section_of(note: Note) -> str:
    if note.everywhere:
        return EVERYWHERE
    return note.kind if note.kind and note.kind in HEADINGS else SAVED


def statement_of(note: Note) -> str:
    """A note's text on one line.

    An extracted note is put in quotation marks, after its speaker's name unless that is "user".
    """
    text = shorten(one_line(note.text), NOTE_CHARS)
    if note.author != "extracted":
        return text
    return f"“{text}”" if note.speaker in (None, "user") else f"{note.speaker}: “{text}”"


def with_sources(notes: Iterable[CurrentNote]) -> str:
    """Render the notes under their headings, each with its session and date."""
    return render(by_heading((section_of(each.note), _with_source(each.note, each.sessions - 1)) for each in notes))


def _with_source(note: Note, other_sessions: int) -> str:
    session = short_session(note.session or "").replace("]", ")").replace("[", "(")
    source = session or "imported"
    if note.is_saved and note.sources and session:
        source = f"{session}, corrected"
    elif note.is_saved:
        source = f"saved in {session}" if session else "saved"
    more = f" and {other_sessions} more" if other_sessions else ""
    return f"- {statement_of(note)} [{source}{more}, {note.at.date()}]"


def by_heading(lines: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group lines, each given with its section, under their headings in the usual order."""
    sections: dict[str, list[str]] = {heading: [] for heading in HEADINGS.values()}
    for section, line in lines:
        sections[HEADINGS[section]].append(line)
    return {heading: found for heading, found in sections.items() if found}


def render(sections: Sections) -> str:
    return "".join(
        f"\n## {heading}\n" + "".join(f"{line}\n" for line in lines) for heading, lines in sections.items() if lines
    )


def fit(sections: Sections, limit: float, size: Callable[[str], int] = len) -> dict[str, list[str]]:
    """Drop lines from the end of whichever section is largest, until the rendered whole is within the limit."""
    kept = {heading: list(lines) for heading, lines in sections.items() if lines}
    sizes = {heading: size(render({heading: lines})) for heading, lines in kept.items()}
    while kept and sum(sizes.values()) > limit:
        largest = max(sizes, key=sizes.__getitem__)
        sizes[largest] -= size(f"{kept[largest].pop()}\n")
        if not kept[largest]:
            del kept[largest], sizes[largest]
    return kept


def plain(text: str, limit: int) -> str:
    """Strip Markdown and shorten the text to one line, so that it cannot be mistaken for our own headings or lists."""
    return shorten(one_line(_MARKUP.sub("", _LINK.sub(r"\1", text))), limit)


def code(name: str) -> str:
    return f"`{shorten(one_line(name), 100).replace('`', '')}`"
