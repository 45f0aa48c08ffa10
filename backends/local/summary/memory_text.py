"""The text of MEMORY.md: how it is laid out, and how it is read back after a person has saved it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from afterword._text.strings import fingerprint, one_line
from afterword.backends.local.summary import markdown
from afterword.backends.local.summary.current import CurrentNote
from afterword.backends.local.summary.profiles import HEADINGS

CONFIRMATION = "To remove them, reload MEMORY.md in your editor and delete their lines again."
_LAST_LINE = "<!-- End of the notes. -->"
_EDITION = re.compile(r"<!-- Edition (\d{1,12})\.")
_FORMAT_1_HEADER = "Keep this line. -->"  # Those files have no last line.
_COMMENT = re.compile(r"^<!--(?! End of the notes).*?-->", re.S | re.M)
# The "[session, date]" at the end of a line. A Markdown formatter may have escaped its brackets.
_SOURCE = re.compile(r" ?\\?\[[^\[\]]{1,60}, \d{4}-\d\d-\d\d\\?\]$")
_BULLET = re.compile(r"(?:[-*+]|\d+[.)]) +")
_CONFLICT_MARKER = re.compile(r"(?:<{7}|>{7}|\|{7})(?: |$)|={7}$")
# The last three are headings of format 1, which a file that was edited before an upgrade still has.
_SECTIONS = {heading.lower(): section for section, heading in HEADINGS.items()} | {
    "preferences": "rule",
    "constraints": "rule",
    "failures": "pitfall",
}


@dataclass(frozen=True)
class Line:
    """One note. `has_source` means that it ends with a session and a date, so it began as a line of ours."""

    statement: str
    section: str | None = None
    has_source: bool = False

    @property
    def key(self) -> str:
        return line_key(self.statement)


@dataclass
class MemoryText:
    """`unread` has the lines in code blocks and merge conflicts. `is_whole` is false if the file's end is missing."""

    edition: int | None
    is_whole: bool
    ends_mid_line: bool
    confirms_deletions: bool
    has_conflict: bool = False
    lines: list[Line] = field(default_factory=list)
    unread: list[Line] = field(default_factory=list)


def render(project: str, edition: int, notes: Sequence[CurrentNote], warning: str) -> str:
    lines = (
        (markdown.section_of(each.note), markdown.line_with_source(each.note, each.sessions - 1)) for each in notes
    )
    header = (
        f"<!-- Edition {edition}. Add, correct or delete lines: the briefing follows. Keep this line and the last. -->"
    )
    head = [f"# Memory of {project}", header, *([f"<!-- {warning} -->"] if warning else [])]
    return "\n\n".join(head) + f"\n{markdown.render(markdown.by_heading(lines))}\n{_LAST_LINE}\n"


def line_key(statement: str) -> str:
    """A hash of a line that ignores the escapes, emphasis and spacing which a Markdown formatter may change."""
    return fingerprint(re.sub(r"[\s\\*_]", "", statement))


def parse(text: str) -> MemoryText:
    edition = _EDITION.search(text)
    parsed = MemoryText(
        edition=int(edition[1]) if edition else None,
        is_whole=_LAST_LINE in text or _FORMAT_1_HEADER in text,
        ends_mid_line=not text.endswith("\n"),
        confirms_deletions=CONFIRMATION in one_line(text),
    )
    section = None
    for line, is_prose in _lines(_unwrapped(_COMMENT.sub("", text))):
        if _CONFLICT_MARKER.match(line):
            parsed.has_conflict = True
        elif not is_prose:
            parsed.unread.append(_as_note(line, section))
        elif line.startswith("<!--"):  # What is appended after the last line belongs to no heading.
            section = None
        elif re.match(r"#+( |$)", line):
            section = _SECTIONS.get(one_line(line.lstrip("# ")).lower())
        elif any(character.isalnum() or character == "?" for character in line):
            parsed.lines.append(_as_note(one_line(line), section))
    return parsed


def _unwrapped(text: str) -> str:
    """Join the lines of a note that was wrapped with no indent.

    Only its source shows where such a note ends. Without one, each line may be a note that was typed with no bullet.
    """
    lines: list[str] = []
    start: int | None = None  # the index of a bullet whose source has not come yet
    for line in text.splitlines():
        if _BULLET.match(line.lstrip()):
            start = len(lines)
        elif not line.strip() or _CONFLICT_MARKER.match(line) or re.match(r"#+ |<!--|```|~~~", line):
            start = None
        lines.append(line)
        if start is not None and line.rstrip().endswith("]"):
            joined = " ".join(lines[start:]).rstrip()
            if _SOURCE.search(one_line(joined)):
                lines[start:], start = [joined], None
    return "\n".join(lines)


def _lines(text: str) -> Iterator[tuple[str, bool]]:
    """Each line that is not blank, and whether it is prose. Lines that an editor has wrapped are joined again."""
    lines: list[tuple[str, bool]] = []
    closing_mark: str | None = None  # set inside a code block or a conflict
    follows_blank = True
    for line in text.splitlines():
        stripped = line.strip()
        is_indented = line[:1] in (" ", "\t") and not _BULLET.match(stripped)
        if closing_mark:
            if stripped.startswith(closing_mark):
                closing_mark = None
            lines.append((line, False))
        elif stripped.startswith(("```", "~~~", "<<<<<<<")) and stripped.count("```") < 2:
            closing_mark = ">>>>>>>" if stripped[0] == "<" else stripped[:3]
            lines.append((line, False))
        elif stripped and is_indented and not follows_blank and lines[-1][1]:
            lines[-1] = f"{lines[-1][0]} {stripped}", True
        elif stripped:
            is_indented_code = is_indented and line.startswith(("    ", "\t"))
            lines.append((line if is_indented_code else stripped, not is_indented_code))
        follows_blank = not stripped
    return (entry for entry in lines if entry[0].strip())


def _as_note(line: str, section: str | None) -> Line:
    bullet = _BULLET.match(line)
    statement, sources = _SOURCE.subn("", line[bullet.end() :] if bullet else line)
    return Line(statement, section, has_source=bool(sources))
