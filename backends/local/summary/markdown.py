"""Notes as lines of Markdown, and sections of lines cut to a size."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from afterword._text.render import short_session
from afterword._text.strings import one_line, shorten
from afterword.backends.local.store.notes import Note
from afterword.backends.local.summary.profiles import EVERYWHERE, HEADINGS, SAVED

NOTE_CHARS = 400
Sections = Mapping[str, Sequence[str]]  # by heading, in order
_LINK = re.compile(r"!?\[([^\[\]\n]{1,200})\]\([^()\s]{1,500}\)")
_MARKUP = re.compile(r"\*\*|```\w*|^#+ |^> ?|^[-*] |^[-|: ]{3,}$", re.M)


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


def line_with_source(note: Note, other_sessions: int = 0) -> str:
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
