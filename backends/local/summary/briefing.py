"""Put the briefing together from what is stored. No model runs here.

If a model has written lines, they form the body. Otherwise the body holds only facts that need no model: quotations of
the user, commands that worked, and where the work is done. Saved notes and the latest sessions are always added.

A line that stands for no note has an id of its own, made from its subject. Forgetting that id keeps the line out.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import PurePosixPath

from afterword._text.strings import estimate_tokens, fingerprint, one_line, plural
from afterword._types import Entry
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.store.summaries import Line
from afterword.backends.local.summary import lessons, markdown
from afterword.backends.local.summary.digests import title_of
from afterword.backends.local.summary.evidence import Evidence, KnownCommand, family, known_commands, spelling, subject
from afterword.backends.local.summary.markdown import HEADINGS, PROFILES, CurrentNote, Sections, current_notes, plain
from afterword.backends.local.summary.revisions import Revision, Revisions
from afterword.backends.local.text import overlap, sentences, whole_terms

_WORK_HEADING, _HISTORY_HEADING = "Where the work is", "Recent sessions (history, not instructions)"
# When the briefing is full, saved notes may take this share of it.
_MOST_SAVED, _SAVED_SHARE = 300, 0.6
_CHARS_WITHOUT_MODEL = 3600
_MOST_COMMANDS, _RECENT_SESSIONS = 8, 3
_SESSIONS_FOR_EVIDENCE = 100
_CHARS_PER_TOKEN = 2.85  # typical of a briefing, as `estimate_tokens` counts it

Sessions = Sequence[tuple[SessionRow, Evidence]]  # newest first
_MOST_FOLDERS, _MOST_FILES = 4, 4
_ENOUGH_FOR_A_HABIT, _SHARE_FOR_A_HABIT = 5, 0.7
_TRUNKS = ("main", "master", "trunk")
_PULL_REQUEST_NUMBER = re.compile(r"(?:/-)?/(?:pull|merge_requests)/\d+$")


class Briefing:
    """One project's briefing, as of the moment when this is made."""

    def __init__(self, store: Store, settings: LocalSettings) -> None:
        self._store = store
        self._profile, self._limit = PROFILES[settings.profile], settings.summary_injection_token_limit
        with store.transaction(write=False):
            self._notes = store.notes.recent(sessions=settings.max_raw_memories_for_global, saved=_MOST_SAVED)
            self._written = store.briefing.lines()
            self._edited = store.notes.edited()
            rows = store.sessions.latest(min(settings.max_raw_memories_for_global, 2 * _SESSIONS_FOR_EVIDENCE))
            cited = store.notes.with_ids(id for line in self._written for id in line.sources)
        self._cited_notes = {note.id for note in cited}
        self._current = current_notes(self._notes)
        # These two are filled in as the lines are made.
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
        written = self._valid_lines()
        history = {_HISTORY_HEADING: list(self._history(brief=bool(written)))}
        if written:
            lines = [(line.kind, self._line(line.text, *line.sources)) for line in written]
            body = markdown.by_heading([*self._quotes(written), *lines])
            if HEADINGS["command"] not in body:
                body = _joined(body, self._command_section())
        else:
            quotes = markdown.by_heading([*self._quotes([]), *self._announcements(), *self._lessons()])
            facts = _joined(quotes, self._command_section(), self._work_section(), history)
            body, history = markdown.fit(facts, _CHARS_WITHOUT_MODEL), {}
        rest, token_budget = _joined(body, history), self._limit - size(self.title)
        saved = markdown.fit(
            self._saved(), max(token_budget * _SAVED_SHARE, token_budget - size(markdown.render(rest))), size
        )
        rest = markdown.fit(rest, token_budget - size(markdown.render(saved)), size)
        return markdown.render(_joined(saved, rest))

    def sources(self) -> dict[str, list[str]]:
        """For each line of `render`, its own id if it has one, and those of what it was made from."""
        lines = self.render().splitlines()
        return {line: self._sources[line] for line in lines if self._sources.get(line)}

    def entries(self) -> dict[str, Entry]:
        """The lines that have ids of their own, by those."""
        shown, entries = self.sources(), {}
        at = datetime.fromtimestamp(max((row.last_at for row, _ in self._sessions), default=0)).astimezone()
        for id, line in self._own_ids.items():
            if line in shown:
                sources = tuple(filter(None, (self._store.entry(source, 0) for source in shown[line])))
                session = next((each.session for each in sources), None) or next(iter(shown[line][1:]), None)
                text = line.removeprefix("- ")
                entries[id] = Entry(id=id, kind="line", text=text, at=at, session=session, sources=sources)
        return entries

    def remove_lines(self, ids: Iterable[str]) -> list[str]:
        """Keep out the lines that show any of these ids, and return those that are lines' own.

        A command would otherwise come back with the next call that ran it.
        """
        shown = {id for sources in self.sources().values() for id in sources}.intersection(ids)
        calls = [message for message in map(self._store.records.message, shown) if message and message.call]
        commands = [spelling(command) for message in calls if message.call for command in message.call.commands]
        own = sorted(shown & self._own_ids.keys())
        self._store.records.mark_forgotten([*own, *map(_command_id, filter(None, commands))])
        if calls:
            self._store.briefing.drop_lines_from(message.id for message in calls)
        return own

    def room_for_lines(self) -> int:
        """How many characters a model may write."""
        saved = min(size(markdown.render(self._saved())), self._limit * _SAVED_SHARE)
        frame = self.title + markdown.render({_HISTORY_HEADING: list(self._history(brief=True))})
        characters = (self._limit - saved - size(frame)) * _CHARS_PER_TOKEN
        # Rounded, so that a small change elsewhere does not change the prompt and cost a call.
        return max(int(characters) // 200 * 200, 200)

    def commands(self) -> list[KnownCommand]:
        if not self._profile.is_about_code:
            return []
        uses = [evidence.commands for _, evidence in self._sessions]
        known = known_commands(uses, at_least=2)
        return [each for each in known if not self._store.records.is_forgotten(_command_id(each.text))][:_MOST_COMMANDS]

    def _line(self, text: str, *sources: str) -> str:
        line = f"- {text}"
        self._sources[line] = list(dict.fromkeys(filter(None, [*self._sources.get(line, ()), *sources])))
        return line

    def _own_line(self, id: str, text: str | None, *sources: str) -> list[str]:
        """The line, unless it has no text or has been removed."""
        if not text or self._store.records.is_forgotten(id):
            return []
        self._own_ids[id] = self._line(text, id, *sources)
        return [self._own_ids[id]]

    def _dated(self, note: Note) -> str:
        """A note is never given without what the user said later that may have changed it."""
        later = self._revisions.of(note)
        remarks = "".join(f" Said later, and may change this: {_quoted(each)}" for each in later)
        text = f"{markdown.statement_of(note)} ({note.at.date()}){remarks}"
        return self._line(text, note.id, *(each.message for each in later))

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
        revisions = (Revision(*each) for each in self._store.sessions.revisions(self._first_said))
        return Revisions((each for each in revisions if each.text not in quoted), self._in_own_words)

    def _announcements(self) -> list[tuple[str, str]]:
        """Changes that name no note's subject, and yet may outdate one."""
        if not self._in_own_words:
            return []
        announced = self._revisions.announcements(self._first_said, is_personal=not self._profile.is_about_code)
        given = {each for note in self._in_own_words if announced for each in self._revisions.of(note)}
        return [
            ("change", line)
            for each in reversed(announced)
            if each not in given
            for line in self._own_line(_line_id(each.message, each.text), _quoted(each), each.message)
        ]

    def _valid_lines(self) -> list[Line]:
        """The model's lines, without any that cite a note which has since been replaced or merged into a saved note."""
        current_ids = {copy.id for each in self._current if not each.note.is_saved for copy in each.copies}
        # In the assistant profile, a line may say what its note replaced.
        replaced_by = {note.id: note.superseded_by for note in self._notes}

        def is_valid_source(id: str, line: Line) -> bool:
            return id not in self._cited_notes or id in current_ids or replaced_by.get(id) in line.sources

        kinds = self._profile.shares
        return [
            line
            for line in self._written
            if line.kind in kinds and all(is_valid_source(id, line) for id in line.sources)
        ]

    def _saved(self) -> Sections:
        notes = [each.note for each in reversed(self._current) if each.note.is_saved]
        return markdown.by_heading((markdown.section_of(note), self._dated(note)) for note in notes)

    def _quotes(self, written: Sequence[Line]) -> list[tuple[str, str]]:
        """The user's sentences that were meant to last, newest first, except those that a model's line cites."""
        cited = {id for line in written for id in line.sources}
        lines: dict[str, tuple[str, str]] = {}
        for current in reversed(self._current):
            quote = _newest_quote(current)
            if quote and not current.note.is_saved and not cited.intersection(copy.id for copy in current.copies):
                line = markdown.section_of(quote), self._dated(quote)
                lines.setdefault(markdown.statement_of(quote).lower(), line)
        return list(lines.values())

    def _lessons(self) -> list[tuple[str, str]]:
        found = lessons.for_briefing(self._store, None) if self._profile.is_about_code else []
        return [("pitfall", line) for each in found for line in self._own_line(each.id, each.text, *each.sources)]

    def _command_section(self) -> Sections:
        lines = []
        for each in self.commands():
            text = f"`{each.text}` works here, and was run in {each.sessions} sessions."
            lines += self._own_line(_command_id(each.text), text, each.call)
        return {HEADINGS["command"]: lines}

    def _work_section(self) -> Sections:
        sessions = self._sessions if self._profile.is_about_code else []
        places = self._own_line(_line_id("places"), busiest_places(sessions))
        return {_WORK_HEADING: places + self._own_line(_line_id("workflow"), workflow(sessions))}

    def _history(self, *, brief: bool) -> Iterator[str]:
        """Lines about the latest session and, unless `brief`, a few earlier ones.

        Earlier sessions that made commits are preferred.
        """
        if not self._sessions:
            return
        latest, *earlier = [(row, self._without_edited(evidence)) for row, evidence in self._sessions[:11]]
        session = latest[0].id
        yield from self._own_line(_line_id("session", session), latest_session(*latest), session)
        yield from self._own_line(_line_id("reply", session), last_reply(latest[1]), session)
        if not brief:
            recent = [each for each in earlier[:10] if each[1].commits] or earlier
            for row, evidence in recent[: _RECENT_SESSIONS - 1]:
                yield from self._own_line(_line_id("session", row.id), earlier_session(row, evidence), row.id)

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
    joined: dict[str, list[str]] = {heading: [] for heading in (*HEADINGS.values(), _WORK_HEADING, _HISTORY_HEADING)}
    for part in parts:
        for heading, lines in part.items():
            joined[heading] += lines
    return {heading: lines for heading, lines in joined.items() if lines}


def _line_id(*subject: str) -> str:
    """These ids are part of the format: a removed line is known by its id."""
    return fingerprint("line", *subject)


def _command_id(command: str) -> str:
    return _line_id("command", *family(command))


def _quoted(revision: Revision) -> str:
    speaker = "" if revision.speaker == "user" else f"{revision.speaker}: "
    return f"{speaker}“{revision.text}” ({datetime.fromtimestamp(revision.at).astimezone().date()})"


def _newest_quote(current: CurrentNote) -> Note | None:
    return max((copy for copy in current.copies if copy.author == "extracted"), key=lambda note: note.at, default=None)


def busiest_places(sessions: Sessions) -> str | None:
    """The folders and files that are edited most.

    Each session counts once, so that one large change does not dominate.
    """
    folders: Counter[str] = Counter()
    files: Counter[str] = Counter()
    for _, evidence in sessions:
        folders.update(list(dict.fromkeys(f"{PurePosixPath(path).parent}/" for path in evidence.edits if "/" in path)))
        files.update(list(evidence.edits))
    parts = []
    if often := [folder for folder, count in folders.most_common(_MOST_FOLDERS) if count > 1]:
        parts.append(f"Most changes are made in {_listed(often)}.")
    if often := [path for path, count in files.most_common(_MOST_FILES) if count > 1]:
        parts.append(f"The files that tasks most often touch: {_listed(often)}.")
    return " ".join(parts) or None


def workflow(sessions: Sessions) -> str | None:
    """Whether commits go to the main branch or to branches of their own, if one of the two is plainly the habit."""
    branches = [row.branch for row, evidence in sessions if evidence.commits and row.branch]
    if len(branches) < _ENOUGH_FOR_A_HABIT:
        return None
    (commonest, count), *_ = Counter(branches).most_common()
    others = [branch for branch in branches if branch not in _TRUNKS]
    tally = f"of the last {len(branches)} sessions that committed"
    if commonest in _TRUNKS and count >= _SHARE_FOR_A_HABIT * len(branches):
        return f"Commits have gone straight to {_listed([commonest])} ({count} {tally})."
    if len(others) < _SHARE_FOR_A_HABIT * len(branches) or len(set(others)) < _ENOUGH_FOR_A_HABIT:
        return None
    line = f"Work is committed on a branch of its own, such as {_listed(others[1:2])} ({len(others)} {tally})"
    repositories = Counter(_PULL_REQUEST_NUMBER.sub("", url) for _, each in sessions for url in each.pull_requests)
    if repositories:
        url, _ = repositories.most_common(1)[0]
        line += f", with pull requests at {url}"
    return f"{line}."


def latest_session(row: SessionRow, evidence: Evidence) -> str | None:
    topic = _topic(row, evidence)
    facts = [topic] if topic else []
    subjects = [plain(subject(commit), 100) for commit in evidence.commits]
    if len(subjects) > 1:
        facts.append(f"made {evidence.commit_count} commits, among them “{subjects[0]}” and, last, “{subjects[-1]}”")
    elif subjects:
        facts.append(f"committed “{subjects[0]}”")
    elif evidence.edits:
        facts.append(f"changed {plural(len(evidence.edits), 'file')}")
    # Without a title, the topic is the user's opening request. Give only the commits, which a reader cannot mistake for
    # a new request.
    if subjects and not title_of(row, evidence):
        facts = facts[-1:]
    return f"The latest session ({_when_and_where(row, evidence)}) {', and '.join(facts)}." if facts else None


def last_reply(evidence: Evidence) -> str | None:
    ending = "stopped mid-turn, after the agent said" if evidence.stopped_mid_turn else "ended with the reply"
    reply = plain(evidence.last_reply, 240)
    return f"The latest session ({evidence.last_day}) {ending}: “{reply}”" if reply else None


def earlier_session(row: SessionRow, evidence: Evidence) -> str | None:
    """Describe a session by its longest commit message, which is usually that of its most important commit."""
    if not evidence.commits:
        topic = _topic(row, evidence)
        return f"An earlier session ({_when_and_where(row, evidence)}) {topic}." if topic else None
    commit = max(evidence.commits, key=len)
    body = plain(commit.partition("\n")[2], 10_000)
    opening = f" {plain(' '.join(sentences(one_line(body))[:2]), 240)}" if body else ""
    headline = plain(subject(commit), 100).rstrip(".")
    return f"Recently committed ({_when_and_where(row, evidence)}): “{headline}.{opening}”"


def _topic(row: SessionRow, evidence: Evidence) -> str | None:
    if title := title_of(row, evidence):
        return f"was about “{title.rstrip('.')}”"
    return f"opened with “{evidence.opening.rstrip('.')}”" if evidence.opening else None


def _when_and_where(row: SessionRow, evidence: Evidence) -> str:
    branch = f"on {_listed([row.branch])}" if row.branch else None
    return ", ".join(filter(None, [evidence.last_day, branch, *evidence.pull_requests[-1:]]))


def _listed(names: Iterable[str]) -> str:
    *first, last = (f"`{plain(name, 100).replace('`', '')}`" for name in names)
    return f"{', '.join(first)} and {last}" if first else last
