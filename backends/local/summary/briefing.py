"""Put the briefing together from what is stored. No model runs here.

If a model has written lines, they form the body. Otherwise the body holds only facts that need no model: quotations of
the user and commands that worked. Saved notes, lessons and the latest sessions are always added. Each line is then held
against the checkout.

A line that stands for no note has an id of its own, made from its subject. Forgetting that id keeps the line out.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice

from afterword._system.cached import cached_property
from afterword._text.revisions import Revision, Revisions
from afterword._text.sentences import overlap
from afterword._text.strings import estimate_tokens, fingerprint, one_line, plural, shorten
from afterword._text.terms import whole_terms
from afterword._types import BriefingLine, Entry
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note
from afterword.backends.local.store.summaries import Line
from afterword.backends.local.summary import markdown
from afterword.backends.local.summary.branches import Branches
from afterword.backends.local.summary.changes import ORIGINS
from afterword.backends.local.summary.checkout import HOST_LOADS_IT, Checkout
from afterword.backends.local.summary.evidence import Evidence, KnownCommand, family, known_commands, spelling
from afterword.backends.local.summary.lessons import Lesson, all_lessons, for_briefing, not_for_briefing
from afterword.backends.local.summary.markdown import (
    HEADINGS,
    PROFILES,
    CurrentNote,
    Sections,
    code,
    current_notes,
)
from afterword.backends.local.summary.recent_sessions import earlier_session, last_reply, latest_session, workflow

_LESSON_HEADING = "What fails here, and what works"
_WORK_HEADING, _HISTORY_HEADING = "Where the work is", "Recent sessions (history, not instructions)"
# When the briefing is full, saved notes may take this share of it.
_MOST_SAVED, _SAVED_SHARE = 300, 0.6
_CHARS_WITHOUT_MODEL = 3600
_MOST_COMMANDS, _RECENT_SESSIONS = 8, 3
_SESSIONS_FOR_EVIDENCE = 100
_CHARS_PER_TOKEN = 2.85  # typical of a briefing, as `estimate_tokens` counts it

# A toolchain's one way to do a thing, which an agent would try first anyway.
_USUAL_COMMAND = re.compile(
    r"(?:go (?:build|fmt|mod|run|test|vet)|gofmt|cargo (?:build|check|clippy|fmt|test))\b(?!.* --?(?:tags|features))"
)

log = logging.getLogger("afterword.check")


class Briefing:
    """One project's briefing, as of the moment when this is made, for an agent in this checkout and host."""

    def __init__(self, store: Store, settings: LocalSettings, checkout: Checkout, host: str | None = None) -> None:
        self._store, self._checkout, self._host = store, checkout, host
        self._branches = Branches(store, checkout.repository)
        self._profile, self._limit = PROFILES[settings.profile], settings.summary_injection_token_limit
        with store.transaction(write=False):
            self._notes = store.notes.recent(sessions=settings.max_raw_memories_for_global, saved=_MOST_SAVED)
            self._written = store.briefing.lines()
            self._edited, self._replaced_lines = store.notes.edited(), store.records.replaced_lines()
            rows = store.sessions.latest(min(settings.max_raw_memories_for_global, 2 * _SESSIONS_FOR_EVIDENCE))
            cited = store.notes.with_ids(id for line in self._written for id in line.sources)
        self._cited_notes = {note.id for note in cited}
        self._current = current_notes(self._notes)
        self._copies = {note.id: (note,) for note in cited} | {each.note.id: each.copies for each in self._current}
        # These are filled in as the lines are made.
        self._reasons: dict[str, str] = {}  # by line
        self._left_out: dict[str, BriefingLine] = {}  # by text
        self._sources: dict[str, list[str]] = {}  # by line
        self._own_ids: dict[str, str] = {}  # each with its line
        # What a script or a subagent did says little about how the user works, or where they left off.
        rows = [row for row in rows if not row.scripted] or rows
        gathered = ((row, Evidence.from_json(row.evidence)) for row in rows[:_SESSIONS_FOR_EVIDENCE])
        self._sessions = [(row, evidence) for row, evidence in gathered if evidence.first_day]
        days = [evidence.last_day for _, evidence in self._sessions]
        as_of = f" (as of {max(days)})" if days else ""
        self.title = f"# Memory summary: {store.project.name}{as_of}\n"

    def render(self) -> str:
        """The text below the title, within `memories.summaryInjectionTokenLimit`."""
        return markdown.render(self._sections)

    def lines(self) -> list[BriefingLine]:
        """Those that are shown, and then those that are not."""
        shown = [
            BriefingLine(heading, line[2:], tuple(self._sources[line]), self._reasons[line], True)
            for heading, lines in self._sections.items()
            for line in lines
        ]
        for each, reason in not_for_briefing(self._store, self._host) if self._profile.is_about_code else ():
            self._leave_out(_LESSON_HEADING, each.text, reason, each.id, *each.sources)
        texts = {line.text for line in shown}
        return shown + [line for text, line in self._left_out.items() if text not in texts]

    def unsupported(self, given: Mapping[int, tuple[str, Sequence[str]]]) -> list[int]:
        """Which of these earlier lines and hits, each made from those ids, may hold something that has been forgotten.

        One is safe if it would still be said, or if all that it was made from is whole. Any doubt counts against it.
        """
        store, current = self._store, self.lines()
        said, ids = {line.text for line in current}, {id for _, ids in given.values() for id in ids}
        records, sessions = store.records.surviving(ids), store.sessions.with_forgets(ids)
        whole = {id for id, has_forgets in sessions.items() if not has_forgets}
        own = {id for line in current for id in line.ids[:1]} - records.keys()
        own |= {_line_id(subject, id) for id in whole for subject in ("session", "reply")}

        def is_whole(id: str, text: str) -> bool:
            if id not in records:
                return id in whole
            return (left := records[id]) is None or one_line(text) in one_line(left)

        def is_safe(text: str, ids: Sequence[str]) -> bool:
            sources = [id for id in ids if id not in own]
            return text.removeprefix("- ") in said or (bool(sources) and all(is_whole(id, text) for id in sources))

        return [number for number, line in given.items() if not is_safe(*line)]

    @cached_property
    def _sections(self) -> Sections:
        written = self._valid_lines()
        history = {_HISTORY_HEADING: list(self._history(brief=bool(written)))}
        if written:
            # What an instruction file says goes last, so it is the first to go if there is no room.
            ordered = sorted(written, key=lambda line: bool(line.known_from))
            lines = [(line.kind, text) for line in ordered for text in self._written_line(line)]
            body: Sections = _joined(markdown.by_heading([*self._quotes(written), *lines]), self._lesson_section())
            if not any(line.kind == "command" for line in written):
                body = _joined(body, self._command_section())
        else:
            quotes = markdown.by_heading([*self._quotes([]), *self._announcements()])
            facts = _joined(quotes, self._command_section(), self._lesson_section(), self._work_section(), history)
            body, history = self._fit(facts, _CHARS_WITHOUT_MODEL, len), {}
        rest, token_budget = _joined(body, history), self._limit - size(self.title)
        saved = self._fit(
            self._saved(), max(token_budget * _SAVED_SHARE, token_budget - size(markdown.render(rest))), size
        )
        return _joined(saved, self._fit(rest, token_budget - size(markdown.render(saved)), size))

    def _fit(self, sections: Sections, limit: float, size: Callable[[str], int]) -> Sections:
        kept = markdown.fit(sections, limit, size)
        for heading, lines in sections.items():
            for line in lines[len(kept.get(heading, ())) :]:
                self._leave_out(heading, line[2:], "There is no room for it.", *self._sources[line])
        return kept

    def sources(self) -> dict[str, list[str]]:
        """For each line of `render`, its own id if it has one, and those of what it was made from."""
        lines = self.render().splitlines()
        return {line: self._sources[line] for line in lines if self._sources.get(line)}

    def entries(self) -> dict[str, Entry]:
        """The lines that have ids of their own, and the lessons, by those ids."""
        shown, entries = self.sources(), {}
        at = datetime.fromtimestamp(max((row.last_at for row, _ in self._sessions), default=0)).astimezone()
        lines = {id: (each.text, [id, *each.sources]) for id, each in all_lessons(self._store).items()}
        lines |= {id: (line.removeprefix("- "), shown[line]) for id, line in self._own_ids.items() if line in shown}
        for id, (text, ids) in lines.items():
            sources = tuple(filter(None, (self._store.entry(source, 0) for source in ids)))
            session = next((each.session for each in sources), None) or next(iter(ids[1:]), None)
            entries[id] = Entry(id=id, kind="line", text=text, at=at, session=session, sources=sources)
        return entries

    def remove_lines(self, ids: Sequence[str], in_favour_of: str | None) -> list[str]:
        """Keep out the lines that show any of these ids, and return those that are lines' own.

        That is for good, or for as long as the note `in_favour_of` exists. A command would otherwise come back with
        the next call that ran it.
        """
        shown = {id for sources in self.sources().values() for id in sources}.intersection(ids)
        calls = [message for message in map(self._store.records.message, shown) if message and message.call]
        commands = [spelling(command) for message in calls if message.call for command in message.call.commands]
        own = sorted(shown & self._own_ids.keys() | all_lessons(self._store).keys() & ids)
        lines = [*own, *map(_command_id, filter(None, commands))]
        if in_favour_of:
            self._store.records.mark_replaced(lines, in_favour_of)
        else:
            self._store.records.mark_forgotten(lines)
        if calls:
            self._store.briefing.drop_lines_from(message.id for message in calls)
        return own

    def room_for_lines(self) -> int:
        """How many characters a model may write."""
        saved = min(size(markdown.render(self._saved())), self._limit * _SAVED_SHARE)
        frame = self.title + markdown.render(
            {**self._lesson_section(), _HISTORY_HEADING: list(self._history(brief=True))}
        )
        characters = (self._limit - saved - size(frame)) * _CHARS_PER_TOKEN
        # Rounded, so that a small change elsewhere does not change the prompt and cost a call.
        return max(int(characters) // 200 * 200, 200)

    def commands(self) -> list[KnownCommand]:
        if not self._profile.is_about_code:
            return []
        uses = [evidence.commands for _, evidence in self._sessions]
        known = known_commands(uses, at_least=2)
        telling = (each for each in known if not _USUAL_COMMAND.match(each.text))
        kept = (each for each in telling if not self._is_removed(_command_id(each.text)))
        possible = (
            each
            for each in kept
            if self._is_possible(each.text, HEADINGS["command"], _command_line(each), _command_id(each.text), each.call)
        )
        return list(islice(possible, _MOST_COMMANDS))

    @cached_property
    def lessons(self) -> list[Lesson]:
        found = for_briefing(self._store, self._host) if self._profile.is_about_code else []
        return [
            each
            for each in found
            if not each.remedy or self._is_possible(each.remedy, _LESSON_HEADING, each.text, each.id, *each.sources)
        ]

    def _leave_out(self, heading: str, text: str, reason: str, *sources: str) -> None:
        log.debug("Left out a line (%s): %s", reason, text)
        self._left_out[text] = BriefingLine(heading, text, tuple(filter(None, sources)), reason, False)

    def _line(self, text: str, reason: str, *sources: str) -> str:
        line = f"- {text}"
        self._reasons[line] = reason
        self._sources[line] = list(dict.fromkeys(filter(None, [*self._sources.get(line, ()), *sources])))
        return line

    def _is_removed(self, line: str) -> bool:
        return line in self._replaced_lines or self._store.records.is_forgotten(line)

    def _own_line(self, id: str, text: str | None, reason: str, *sources: str) -> list[str]:
        """The line, unless it has no text or has been removed."""
        if not text or self._is_removed(id):
            return []
        self._own_ids[id] = self._line(text, reason, id, *sources)
        return [self._own_ids[id]]

    def _checked(self, text: str, copies: Sequence[Note], *, is_for_all_branches: bool = False) -> tuple[str, str]:
        """Why a statement must be left out, or else "" and what to add to it so that it is true of this checkout."""
        checkout, said_at = self._checkout, max((each.at.timestamp() for each in copies), default=0)
        gone, branch = checkout.gone(text, said_at), self._branches.pending(copies)
        if objection := checkout.objection(text, gone):
            return objection, ""
        if branch and not (is_for_all_branches or branch.may_be_merged):
            return f"It is from another branch, {code(branch.name)}, which is not merged here.", ""
        remarks = [f"Said on the branch {code(branch.name)}, which may not be merged."] if branch else []
        remarks += [f"Gone since: {', '.join(map(code, gone.names))}."] if gone.names else []
        return "", "".join(f" {each}" for each in remarks)

    def _written_line(self, line: Line) -> list[str]:
        readme = _line_id("readme")  # It is the source of a line that has none.
        if not line.sources and self._is_removed(readme):
            return []
        copies = [copy for id in line.sources for copy in self._copies.get(id, ())]
        sessions = len({copy.session for copy in copies})
        if line.kind == "rule":  # The model has judged that it is about how to work, and that holds on every branch.
            copies = [replace(copy, session=None) for copy in copies]
        if self._checkout.is_loaded(line.known_from):
            objection, remarks = f"The host loads {line.known_from}, which says it.", ""
        else:
            objection, remarks = self._checked(line.text, copies)
        if objection:
            self._leave_out(HEADINGS[line.kind], line.text, objection, *(line.sources or [readme]))
            return []
        if not line.sources:
            return self._own_line(readme, line.text + remarks, "A model wrote it from the README.")
        origin = f"its notes on {plural(sessions, 'session')}" if sessions else "commands that worked"
        return [self._line(line.text + remarks, f"A model wrote it from {origin}.", *line.sources)]

    def _dated(self, note: Note, copies: Sequence[Note]) -> list[str]:
        """A note is never given without what the user said later that may have changed it."""
        # Without a model, a way of working cannot be told from an order for one branch's code. So it is labelled.
        objection, remarks = self._checked(shorten(note.text, markdown.NOTE_CHARS), copies, is_for_all_branches=True)
        text = f"{markdown.statement_of(note)} ({note.at.date()})"
        if objection:
            self._leave_out(HEADINGS[markdown.section_of(note)], text, objection, note.id)
            return []
        later = self._revisions.of(note)
        remarks += "".join(f" Said later, and may change this: {self._quoted(each)}" for each in later)
        reason = ORIGINS[note.author] + " It holds in all projects." * note.everywhere
        return [self._line(text + remarks, reason, note.id, *(each.message for each in later))]

    def _quoted(self, revision: Revision) -> str:
        speaker = "" if revision.speaker == "user" else f"{revision.speaker}: "
        message = self._store.records.message(revision.message)
        branch = self._branches.of_session(message.session) if message else None
        where = f", on the branch {code(branch.name)}, which may not be merged" if branch else ""
        return f"{speaker}“{revision.text}” ({datetime.fromtimestamp(revision.at).astimezone().date()}{where})"

    @cached_property
    def _in_own_words(self) -> list[Note]:
        """The saved notes and the quotations."""
        return [note for each in self._current if (note := each.note if each.note.is_saved else _newest_quote(each))]

    @cached_property
    def _first_said(self) -> float:
        return min(note.at for note in self._in_own_words).timestamp()

    @cached_property
    def _revisions(self) -> Revisions:
        """Without those that are quoted anyway, or that the user took out of MEMORY.md."""
        quoted = {note.text for note in (*self._notes, *self._edited) if note.author == "extracted"}

        def read() -> Revisions:
            revisions = (Revision(*each) for each in self._store.sessions.revisions(self._first_said))
            return Revisions((each for each in revisions if each.text not in quoted), self._in_own_words)

        return self._store.cached((frozenset(quoted), *self._in_own_words), read)

    def _announcements(self) -> list[tuple[str, str]]:
        """Changes that name no note's subject, and yet may outdate one."""
        if not self._in_own_words:
            return []
        announced = self._revisions.announcements(self._first_said, is_personal=not self._profile.is_about_code)
        given = {each for note in self._in_own_words if announced for each in self._revisions.of(note)}
        reason = "You announced a change, which may make an earlier note outdated."
        return [
            ("change", line)
            for each in reversed(announced)
            if each not in given
            for line in self._own_line(_line_id(each.message, each.text), self._quoted(each), reason, each.message)
        ]

    def _valid_lines(self) -> list[Line]:
        """The model's lines, without any that cite a note which has since been replaced or merged into a saved note."""
        current_ids = {copy.id for each in self._current if not each.note.is_saved for copy in each.copies}
        # In the assistant profile, a line may say what its note replaced.
        replaced_by = {note.id: note.superseded_by for note in self._notes}

        def is_valid_source(id: str, line: Line) -> bool:
            return id not in self._cited_notes or id in current_ids or replaced_by.get(id) in line.sources

        kinds = self._profile.shares
        valid = [
            line
            for line in self._written
            if line.kind in kinds and all(is_valid_source(id, line) for id in line.sources)
        ]
        return valid if any(line.sources for line in valid) else []

    def _saved(self) -> Sections:
        notes = [each.note for each in reversed(self._current) if each.note.is_saved]
        return markdown.by_heading(
            (markdown.section_of(note), line) for note in notes for line in self._dated(note, [note])
        )

    def _quotes(self, written: Sequence[Line]) -> list[tuple[str, str]]:
        """The user's sentences that were meant to last, newest first, except those that a model's line cites."""
        cited = {id for line in written for id in line.sources}
        lines: dict[str, tuple[str, str]] = {}
        for current in reversed(self._current):
            quote = _newest_quote(current)
            if quote and not current.note.is_saved and not cited.intersection(copy.id for copy in current.copies):
                for line in self._dated(quote, current.copies):
                    lines.setdefault(markdown.statement_of(quote).lower(), (markdown.section_of(quote), line))
        return list(lines.values())

    def _lesson_section(self) -> Sections:
        lines = (self._own_line(each.id, each.text, each.reason, *each.sources) for each in self.lessons)
        return {_LESSON_HEADING: [line for own in lines for line in own]}

    def _command_section(self) -> Sections:
        lines = []
        for each in self.commands():
            id, text = _command_id(each.text), _command_line(each)
            if self._checkout.is_known_command(each.text):
                self._leave_out(HEADINGS["command"], text, HOST_LOADS_IT, id, each.call)
            else:
                lines += self._own_line(id, text, "It has worked in several sessions.", each.call)
        return {HEADINGS["command"]: lines}

    def _work_section(self) -> Sections:
        """An instruction file that speaks of branches knows better than a count of sessions."""
        is_needed = self._profile.is_about_code and not self._checkout.mentions(r"\bbranch")
        text, reason = workflow(self._sessions) if is_needed else None, "Most sessions that committed did so."
        return {_WORK_HEADING: self._own_line(_line_id("workflow"), text, reason)}

    def _is_possible(self, command: str, heading: str, text: str, *sources: str) -> bool:
        """If the command is gone or forbidden, the line that gives it is left out."""
        gone = self._checkout.gone(f"`{command}`", 0)
        is_possible = not (gone.names or self._checkout.is_denied(command))
        if not is_possible:
            self._leave_out(
                heading, text, self._checkout.objection(command, gone._replace(is_all=bool(gone.names))), *sources
            )
        return is_possible

    def _history(self, *, brief: bool) -> Iterator[str]:
        """Lines about the latest session of this branch and, unless `brief`, a few earlier ones.

        Earlier sessions that made commits are preferred.
        """
        if not self._sessions:
            return
        here = self._branches.where_work_stopped([row for row, _ in self._sessions])
        ordered = sorted(self._sessions, key=lambda each: each[0] is not here)
        latest, *earlier = [(row, self._without_edited(evidence)) for row, evidence in ordered[:11]]
        session, is_merged = here.id, self._branches.was_merged(here)
        name = "The latest session" if here is self._sessions[0][0] else "The latest session on this branch"
        name = "The latest session whose branch was merged" if is_merged else name
        reason = "It says where the work stopped."
        yield from self._own_line(_line_id("session", session), latest_session(*latest, name), reason, session)
        if not is_merged:  # Its last words would tell of a state that the merge has ended.
            yield from self._own_line(_line_id("reply", session), last_reply(*latest, name), reason, session)
        if not brief:
            recent = [each for each in earlier[:10] if each[1].commits] or earlier
            for row, evidence in recent[: _RECENT_SESSIONS - 1]:
                text = earlier_session(row, evidence)
                yield from self._own_line(_line_id("session", row.id), text, "It is one of the last sessions.", row.id)

    def _without_edited(self, evidence: Evidence) -> Evidence:
        """History must not quote what the user has deleted from MEMORY.md, or corrected there."""

        def unless_edited(text: str) -> str:
            words = whole_terms(text)
            return (
                ""
                if any(overlap(whole_terms(note.quote or note.text), words) >= 0.7 for note in self._edited)
                else text
            )

        request, last_reply = unless_edited(evidence.request), unless_edited(evidence.last_reply)
        opening = evidence.opening if request == evidence.request else ""
        return replace(evidence, request=request, opening=opening, last_reply=last_reply)


def size(text: str) -> int:
    """The size in tokens. It is at least one token for every four characters, since a host may count that way."""
    return max(estimate_tokens(text), len(text) // 4 + 1)


def _joined(*parts: Sections) -> dict[str, list[str]]:
    """Combine sections that have the same heading, and put the headings in the usual order."""
    headings = [*HEADINGS.values(), _WORK_HEADING, _HISTORY_HEADING]
    headings.insert(headings.index(HEADINGS["command"]) + 1, _LESSON_HEADING)
    joined: dict[str, list[str]] = {heading: [] for heading in headings}
    for part in parts:
        for heading, lines in part.items():
            joined[heading] += lines
    return {heading: lines for heading, lines in joined.items() if lines}


def _command_line(command: KnownCommand) -> str:
    return f"`{command.text}` works here, and was run in {command.sessions} sessions."


def _line_id(*subject: str) -> str:
    """These ids are part of the format: a removed line is known by its id."""
    return fingerprint("line", *subject)


def _command_id(command: str) -> str:
    return _line_id("command", *family(command))


def _newest_quote(current: CurrentNote) -> Note | None:
    return max((copy for copy in current.copies if copy.author == "extracted"), key=lambda note: note.at, default=None)
