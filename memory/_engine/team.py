"""Team notes as this user sees them: which are accepted, and how those are briefed and searched, on any backend.

The files are read each time, and no backend is given a copy. So a note goes with its file, and with its branch.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from afterword._backend.contract import Backend, HostView
from afterword._engine import team_files
from afterword._engine.briefings import Briefed
from afterword._engine.handle import Handle
from afterword._engine.reviews import EVERY_NOTE, Review
from afterword._engine.store import Store
from afterword._engine.team_files import NoteFile
from afterword._errors import InputError
from afterword._records import TEAM, Query
from afterword._scope import find_worktree
from afterword._system.cached import cached_property
from afterword._text.ids import TEAM_PREFIX, is_long_enough
from afterword._text.render import Evidence, evidence_only, numbered
from afterword._text.sanitize import now
from afterword._text.strings import one_line, plural, printable, shorten
from afterword._types import Answer, BriefingLine, Entry, Hit, TeamNote

_HEADING = "Team notes"
_LINE_CHARS, _BRIEFING_CHARS, _HIT_CHARS = 400, 3000, 1500
_CLOSE, _LOOSE = 0.5, 0.3  # shares of a query's terms
_MOST_PROBLEMS = 5


class Team:
    """Make one for each call. `top` is the checkout, and is None if there is none or memory is off."""

    def __init__(self, store: Store, handle: Handle) -> None:
        self._store, self._handle, self._scope = store, handle, handle.scope
        self.top = find_worktree(handle.folder) if handle.folder and handle.is_on else None

    def require_checkout(self) -> Path:
        if not self._handle.is_on:
            raise InputError("Memory is off here. `afterword status` says why, and how to turn it on.")
        if not self.top:
            raise InputError("Team notes are files in a git repository, and this project has none. Open one's folder.")
        return self.top

    def inputs(self) -> list[Path]:
        """While none of these changes, the notes are the same."""
        return team_files.paths_in(self.top) if self.top else []

    @cached_property
    def files(self) -> list[NoteFile]:
        """The newest first."""
        read = team_files.read_all(self.top, self._handle.sanitizer) if self.top else []
        read.sort(key=lambda each: -each.note.at.timestamp() if each.note.at else 0)
        trusted = True if read and self._is_trusted else None
        return [
            team_files.with_state(each, own.is_accepted if (own := self._reviews.get(each.content)) else trusted)
            for each in read
        ]

    # Reviewing

    def review(self, accept: Sequence[str], reject: Sequence[str], trust: bool | None) -> None:
        """If any id is wrong, nothing changes."""
        self.require_checkout()
        accepted, rejected = ({self._find(id).content for id in ids} for ids in (accept, reject))
        if accepted & rejected:
            raise InputError("A note cannot be both accepted and rejected. Name it once.")
        decisions = dict.fromkeys(accepted, True) | dict.fromkeys(rejected, False)
        with self._store.db.transaction():
            for content, is_accepted in (decisions | ({} if trust is None else {EVERY_NOTE: trust})).items():
                if not (is_accepted and self._reviews.get(content, Review(False)).is_accepted):  # It keeps its source.
                    self._store.reviews.save(self._scope, content, Review(is_accepted))
            self._store.briefings.drop(self._scope)
            if rejected or trust is False:  # Open sessions must not go on with them.
                self._store.sessions.take_prompts(self._scope)

    def forget(self, id: str) -> list[Path]:
        """Reject the note, and take it out of open sessions. Returns its files, which are the team's and stay."""
        files = [each for each in self.files if each.note.id == id and each.note.state != "invalid"]
        if files:
            self.review([], [id], None)
        self._store.sessions.take_prompts(self._scope)
        self._store.db.scrub()
        return [each.note.path for each in files]

    def shared_from(self, ids: Collection[str]) -> list[Path]:
        contents = self._store.reviews.shared_from(self._scope, ids)
        return [each.note.path for each in self.files if each.content in contents] if contents else []

    def notice(self) -> str:
        """For the user. A host may pass it through its model, so it has nothing from the files, not even a name."""
        counts = Counter(each.note.state for each in self.files)
        parts = [f"{plural(counts['waiting'], 'team note')} to review"] if counts["waiting"] else []
        parts += [f"{plural(counts['invalid'], 'team note')} that cannot be read"] if counts["invalid"] else []
        return f"This repository has {' and '.join(parts)}. Run `afterword review` in a terminal." if parts else ""

    def details(self) -> dict[str, str]:
        """The row for `status`."""
        counts = sorted(Counter(each.note.state for each in self.files).items(), reverse=True)
        summary = ", ".join(f"{count:,} {state}" for state, count in counts)
        if self.top and self._is_trusted:
            return {"team notes": f"{summary or 'none'}; this repository is trusted"}
        return {"team notes": summary} if summary else {}

    def problems(self) -> list[str]:
        invalid = [each.note for each in self.files if each.note.state == "invalid"][:_MOST_PROBLEMS]
        return [f"{self._name(note)} is skipped. {note.problem}" for note in invalid]

    # What the agent gets

    def briefing(self, backend: Backend, host: HostView | None) -> Briefed:
        """The backend's briefing, and then the accepted notes."""
        own, sources = backend._briefing_with_sources()
        own = self._handle.cleaned(own)
        lines = self.sources(backend, host, own, sources)
        section = "\n".join([f"### {_HEADING}", *lines]) if lines else ""
        return Briefed("\n\n".join(filter(None, [own.strip(), section])), sources | lines, self.notice())

    def sources(
        self, backend: Backend, host: HostView | None, own: str, sources: Mapping[str, Sequence[str]]
    ) -> dict[str, list[str]]:
        """The lines that are added to the backend's `own` briefing, which has these `sources`, each with its id."""
        lines = self.lines(backend, host, own, {id for ids in sources.values() for id in ids})
        return {f"- {line.text}": list(line.ids) for line in lines if line.is_shown}

    def lines(self, backend: Backend, host: HostView | None, own: str, cited: Collection[str]) -> list[BriefingLine]:
        """`own` is the backend's briefing, which was made from the `cited` ids."""
        texts = {each.content: _statement(each.note) for each in self._accepted}
        dated = {texts[each.content]: each.note.at for each in self._accepted}
        objections, room, lines = backend._objections(dated, host) if dated else {}, _BRIEFING_CHARS, []
        for content, note in self._accepted:
            text, review = texts[content], self._reviews.get(content)
            origin = ", ".join(
                filter(None, [_plain(note.author or "the team"), str(note.at.date()) if note.at else ""])
            )
            line = f"{text} (shared by {origin})"
            if (review and review.source in cited) or re.search(rf"^(?:- )?“?{re.escape(text)}”?(?: \(|$)", own, re.M):
                objection = "Another line says it already."
            else:
                objection = objections.get(text) or "There is no room for it, but a search finds it." * (
                    len(line) > room
                )
            if not objection:
                room, own = room - len(line), f"{own}\n{text}"
            why = "you accepted it" if review else "you trust this repository"
            reason = objection or f"It is in {self._name(note)}, and {why}."
            lines.append(BriefingLine(_HEADING, line, (note.id,), reason, not objection))
        return lines

    def with_hits(self, query: Query, hits: list[Hit]) -> list[Hit]:
        """The backend's hits, after the accepted notes that match closely and before those that match loosely."""
        if (
            query.where
            or query.file
            or query.branch
            or (query.speaker or TEAM).casefold() != TEAM
            or not self._accepted
        ):
            return hits
        from afterword._text.terms import terms  # It brings in the stemmer.

        wanted, ids, said = set(terms(query.text)), {hit.id for hit in hits}, {one_line(hit.text) for hit in hits}
        found: list[tuple[float, TeamNote]] = []
        for content, note in self._accepted:
            own = set(terms(note.text))
            shared = len(wanted & own)
            share = shared / len(wanted) if wanted else float(not query.text)
            if query.automatic:  # Nobody asked, so one word is not enough.
                is_match = shared > 1 and (share >= _LOOSE or shared >= _CLOSE * len(own))
            else:
                is_match = shared > 1 or share >= _LOOSE
            is_repeat = self._reviews.get(content, Review(True)).source in ids or one_line(note.text) in said
            if is_match and not is_repeat and _is_in_time(note, query):
                found.append((share, note))
                said.add(one_line(note.text))
        return among(hits, [(share, self._hit(note)) for share, note in found], query.limit)

    def with_answer(self, query: Query, answer: Answer) -> Answer:
        return with_notes(answer, query, self.with_hits, "the team's notes")

    def entry(self, id: str) -> Entry | None:
        """Only an accepted note, since the agent may ask."""
        for _, note in self._accepted:
            if note.id == id:
                at = note.at or now()
                return Entry(id=id, kind=TEAM, text=note.text, ref=self._name(note), speaker=TEAM, at=at)
        return None

    @cached_property
    def _reviews(self) -> dict[str, Review]:
        return self._store.reviews.all(self._scope)

    @property
    def _is_trusted(self) -> bool:
        return self._reviews.get(EVERY_NOTE, Review(False)).is_accepted

    @cached_property
    def _accepted(self) -> list[NoteFile]:
        """Each once, though it may be in two files."""
        if not (self.top and (self.top / team_files.FOLDER).is_dir() and self._reviews):
            return []
        return list({each.content: each for each in self.files if each.note.state == "accepted"}.values())

    def _find(self, start: str) -> NoteFile:
        digits = start.strip().removeprefix(TEAM_PREFIX)
        found = {each.content: each for each in self.files if each.content.startswith(digits)}
        if len(found) != 1 or not is_long_enough(digits):
            shown = shorten(one_line(self._handle.sanitizer.clean(start)), 80)
            raise InputError(f"No team note has the id {shown}. An edit changes it; `afterword review` shows ids.")
        (file,) = found.values()
        if file.note.state == "invalid":
            raise InputError(f"{self._name(file.note)} cannot be reviewed. {file.note.problem}")
        return file

    def _hit(self, note: TeamNote) -> Hit:
        text = shorten(note.text, _HIT_CHARS)
        return Hit(id=note.id, text=text, ref=self._name(note), speaker=TEAM, at=note.at)

    def _name(self, note: TeamNote) -> str:
        assert self.top
        return self._handle.sanitizer.redacted(one_line(printable(note.path.relative_to(self.top).as_posix())))


def among(hits: list[Hit], notes: list[tuple[float, Hit]], limit: int) -> list[Hit]:
    """Notes from elsewhere go before the hits if they have a large share of the query's terms, and otherwise after."""
    notes = sorted(notes, key=lambda each: -each[0])
    first = sum(share >= _CLOSE for share, _ in notes[: max(limit // 2, 1)])
    best, worst = (pick((hit.score for hit in hits), default=0.0) for pick in (max, min))
    scored = [replace(note, score=best if place < first else worst) for place, (_, note) in enumerate(notes)]
    return [*scored[:first], *hits, *scored[first:]][:limit]


def with_notes(answer: Answer, query: Query, with_hits: Callable[[Query, list[Hit]], list[Hit]], name: str) -> Answer:
    """The backend has not seen these notes, so those that bear on the question are put beside its answer."""
    hits = with_hits(replace(query, limit=query.limit + len(answer.sources)), list(answer.sources))
    if not (notes := [hit for hit in hits if hit not in answer.sources]):
        return answer
    if isinstance(answer, Evidence) or not answer.sources:
        return evidence_only(hits, f"No language model has read {name}")
    listed = numbered([*answer.sources, *notes]).splitlines()[-len(notes) :]
    return Answer("\n".join([answer.text, "", f"{name.capitalize()} also say:", *listed]), [*answer.sources, *notes])


def _statement(note: TeamNote) -> str:
    """On one line, so that it cannot start a section that passes for the user's own."""
    return shorten(one_line(re.sub(r"(?m)^#+ +(.*?):?$", r"\1:", note.text)).removeprefix("- "), _LINE_CHARS)


def _plain(name: str) -> str:
    return re.sub(r"[()]", "", name)


def _is_in_time(note: TeamNote, query: Query) -> bool:
    if not note.at:
        return not (query.since or query.until)
    return not (query.since and note.at < query.since) and not (query.until and note.at >= query.until)
