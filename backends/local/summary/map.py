"""The map: a model reads one session, a chunk at a time, and the notes that pass the check are stored."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from afterword._backend.tool_call import ToolCall
from afterword._records import SUMMARISER
from afterword._text.own_words import possible_rules, short_quotations, typed_part
from afterword._text.sentences import all_sentences, split
from afterword._text.strings import fingerprint, one_line, printable, shorten
from afterword._text.terms import terms
from afterword.backends.local.models.llm import BadInputError, BudgetedModel, CutError, LanguageModel
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note, derived_note_id
from afterword.backends.local.store.records import CUT, Message
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.summary import prompts, replies
from afterword.backends.local.summary.digests import since_reset
from afterword.backends.local.summary.evidence import family, spelling
from afterword.backends.local.summary.lessons import failures_in
from afterword.backends.local.summary.markdown import NOTE_CHARS, Profile
from afterword.backends.local.summary.replies import (
    DATE,
    PLACEHOLDER,
    Source,
    contains_quote,
    contradiction,
    letters,
    overlaps_quote,
)

Count = Callable[[str], int]
_LABEL_TOKENS = 30
_SPELLINGS_SHOWN = 2  # For each command family and outcome, show only this many variants. More would add nothing.

_SHORTEST_TURN_HALVED = 2000  # characters
_MOST_FAILURES_IN_A_ROW = 12  # enough to halve the largest chunk down to one turn

log = logging.getLogger("afterword.check")
_TOKENS_PER_NOTE = 110
# The limit on notes in a request starts at the first number, and grows with the chunk's length up to the second.
_FEWEST_NOTES, _MOST_NOTES, _CHARS_PER_EXTRA_NOTE = 6, 24, 4000
# Small models copy a request or a passing remark into a note, instead of judging it.
_COPIED_REMARK = re.compile(
    r"^(?:(?:can|could|would|will) (?:you|we)|let's|now|ok|yes|done|committed as|pushed to)\b"
    r"|^[^\"“]*\b(?:let me|I'll|I've)\b|[?:]$",
    re.I,
)
_RELATIVE_TIME = re.compile(
    r"\b(?:yesterday|tomorrow|ago|(?:last|next|this) (?:week|month|year|\w+day)"
    r"|in \w+ (?:day|week|month)s)\b",
    re.I,
)
_REPORTS_A_RUN = re.compile(r"\b(?:ran|pass(?:es|ed|ing)?|succeed(?:s|ed)|verifi\w+|validat\w+|tested|green)\b", re.I)
_CODE_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Piece:
    """A message, a part of a long message, or a description of a tool call.

    `end` is the offset, in the whole text, at which this piece ends.
    """

    message: Message
    text: str
    end: int

    def render(self) -> str:
        return f"[{shorten(self.message.speaker or 'user', 16)}] {self.text}\n"


def render(chunk: Sequence[Piece]) -> str:
    return "".join(piece.render() for piece in chunk)


def in_order(conversation: Sequence[Message]) -> list[Message]:
    """Keep the stored order, but place by their times the tool calls that the hooks' worker stored separately."""
    timed, latest = [], float("-inf")
    for message in conversation:
        if message.call and not message.from_file:
            timed.append((message.at.timestamp(), message))
        else:
            latest = max(latest, message.at.timestamp())
            timed.append((latest, message))
    return [message for _, message in sorted(timed, key=lambda entry: entry[0])]


def whole_pieces(conversation: Sequence[Message]) -> list[Piece]:
    """Every message in full, and those tool calls that show something: a new command, a failure or a commit."""
    shown: dict[tuple[object, ...], set[str]] = {}
    errors: set[str] = set()
    pieces, remedied = [], failures_in(conversation)
    for message in conversation:
        call, failures = message.call, remedied.get(message.id, "")
        text = "\n".join(_describe_call(call, failures, shown, errors)) if call else message.text
        if text:
            pieces.append(Piece(message, text, len(text)))
    return pieces


def unread(pieces: Sequence[Piece], mapped: Mapping[str, int]) -> list[Piece]:
    """The pieces that a model has not read yet. `mapped` gives how many characters of each message it has read.

    A turn counts as read if its first and last messages are. Hooks capture only those two, and the messages between
    them, which the transcript adds later, are not worth another call.
    """
    turns: list[list[Piece]] = []
    for piece in pieces:
        # Tool calls with nothing said before them belong to the first turn.
        if not turns or (piece.message.is_prompt and not all(each.message.call for each in turns[-1])):
            turns.append([])
        turns[-1].append(piece)
    found = []
    for turn in turns:
        ends = [piece for piece in turn if not piece.message.call]
        if any(mapped.get(piece.message.id, 0) < piece.end for piece in ends[:1] + ends[-1:]):
            starts = ((piece, mapped.get(piece.message.id, 0)) for piece in turn)
            found += [
                Piece(piece.message, piece.text[start:], piece.end) for piece, start in starts if start < piece.end
            ]
    return found


def in_chunks(pieces: Sequence[Piece], limit: int, count: Count) -> Iterator[list[Piece]]:
    """Group the pieces, in order, into as few chunks of at most `limit` tokens as possible."""
    chunk: list[Piece] = []
    used = 0
    for whole in pieces:
        end = whole.end - len(whole.text)
        # A message that needs several chunks is cut small, so that its parts fill them.
        fits = len(whole.text) <= limit * 16 and count(whole.render()) <= limit
        texts = [whole.text] if fits else split(whole.text, max(limit // 4 - _LABEL_TOKENS, 8), count)
        for text in texts:
            end += len(text)
            piece = Piece(whole.message, text, end)
            size = count(piece.render())
            if chunk and used + size > limit:
                yield from _split_to_fit(chunk, limit, count)
                chunk, used = [], 0
            if chunk and chunk[-1].message is piece.message:
                piece = Piece(piece.message, chunk.pop().text + text, end)
            chunk.append(piece)
            used += size
    if chunk:
        yield from _split_to_fit(chunk, limit, count)


def _describe_call(
    call: ToolCall, failures: str, shown: dict[tuple[object, ...], set[str]], errors: set[str]
) -> Iterator[str]:
    for command in call.commands:
        if command.status != "failed" and (text := spelling(command)):
            seen = shown.setdefault((family(text), command.status), set())
            if text not in seen and len(seen) < _SPELLINGS_SHOWN:
                seen.add(text)
                yield f"{'worked' if command.status == 'ok' else 'result unknown'}: {text}"
    # Ignore failures of commands such as grep, which fails whenever it finds nothing.
    relevant = [each for each in call.commands if spelling(each) or each.text.startswith(("git ", "gh "))]
    if failures:
        yield from (line for line in failures.splitlines() if line not in errors)
        errors.update(failures.splitlines())
    elif call.status == "failed" and relevant and call.error not in errors:
        errors.add(call.error)
        yield f"failed: {shorten(one_line(' && '.join(each.text for each in relevant)), 120)} → {call.error}"
    yield from (f"committed: {message}" for message in call.commits)
    if call.pull_request:
        yield f"pull request: {call.pull_request}"


def _split_to_fit(chunk: list[Piece], limit: int, count: Count) -> Iterator[list[Piece]]:
    """Count the chunk as a whole, and halve it until it fits.

    Joined text can have more tokens than the sum of its pieces.
    """
    if count(render(chunk)) <= limit or (len(chunk) == 1 and len(chunk[0].text) <= 1):
        yield chunk
        return
    for half in _halves(chunk):
        yield from _split_to_fit(half, limit, count)


def _halves(chunk: Sequence[Piece]) -> list[list[Piece]]:
    if len(chunk) == 1:
        (piece,) = chunk
        first, second = piece.text[: len(piece.text) // 2], piece.text[len(piece.text) // 2 :]
        chunk = [Piece(piece.message, first, piece.end - len(second)), Piece(piece.message, second, piece.end)]
    return [list(chunk[: len(chunk) // 2]), list(chunk[len(chunk) // 2 :])]


def _parts_to_try(chunk: Sequence[Piece]) -> list[list[Piece]]:
    """The halves of a chunk that failed, divided between turns if it has several. A short turn has none."""
    if starts := [index for index, piece in enumerate(chunk) if index and piece.message.is_prompt]:
        middle = starts[len(starts) // 2]
        return [list(chunk[:middle]), list(chunk[middle:])]
    return _halves(chunk) if len(render(chunk)) > _SHORTEST_TURN_HALVED else []


def mapper_name(model: LanguageModel, profile: Profile) -> str:
    """A hash of the model's name and the prompt. When either changes, `consolidate` maps the sessions again."""
    return fingerprint(model.name, prompts.template(f"map-{profile.name}"))


@dataclass(frozen=True)
class Request:
    """One prompt of the map. `pieces` are what it gives the model to read for the first time."""

    prompt: str
    pieces: Sequence[Piece]
    most_notes: int


@dataclass(frozen=True)
class Verdict:
    """The result of checking a note: the `fault` that drops it, or the `message` that holds its quotation."""

    fault: str | None = None
    message: Message | None = None
    by_user: bool = False


class NoteCheck:
    """Checks the notes of one session. In a `scripted` session, a program wrote the prompts."""

    def __init__(self, conversation: Sequence[Message], heading: str, profile: Profile, *, scripted: bool) -> None:
        self._profile, self._scripted = profile, scripted
        calls = [message.call for message in conversation if message.call]
        commands = [command for call in calls for command in call.commands]
        messages = [f"{message.speaker} {message.at:%Y-%m-%d}\n{message.text}" for message in conversation]
        evidence = [text for call in calls for text in (*call.paths, *call.commits, call.pull_request)]
        evidence += failures_in(conversation).values()
        # A model may rightly add next year to a date, as when "due in January" is said in June.
        next_year = [str(message.at.year + 1) for message in conversation[-1:]]
        command_texts = [command.text for command in commands]
        self._session = Source("\n".join([heading, *next_year, *messages, *evidence, *command_texts]))
        ran = [command.text for command in commands if command.status != "failed"]
        failed = {command.text for command in commands} - set(ran)
        # The agent may report a run that no call shows, as when a subagent or a hook made it.
        reports = (
            each for message in conversation if message.speaker == "assistant" for each in message.text.split("\n\n")
        )
        ran += {span for each in reports if _REPORTS_A_RUN.search(each) for span in _CODE_SPAN.findall(each)} - failed
        self._commands = Source("\n".join([*ran, *(message.text for message in conversation if message.by_person)]))

    def check(self, kind: str, text: str, quote: str, chunk: Sequence[Piece]) -> Verdict:
        if kind not in self._profile.note_kinds or len(terms(text)) < 2 or _COPIED_REMARK.search(text):
            return Verdict("not a note")
        quoted = [piece for piece in chunk if contains_quote(piece.text, quote)]
        if not quoted:
            return Verdict("quotation not found")
        typed = [piece for piece in quoted if self._user_typed(piece.message, quote)]
        if not typed and (kind in ("rule", "request") or not self._profile.is_about_code):
            return Verdict("not the user's own words")
        piece = (typed or quoted)[-1]
        context = " ".join(each for each in all_sentences(piece.text) if overlaps_quote(each, quote)) or quote
        if kind == "rule" and not contains_quote(possible_rules(piece.message.text), quote):
            return Verdict("a request for one occasion, or someone else's")
        if kind == "command" and not self._has_run(text):
            return Verdict("command did not run")
        # From "last week", a model may rightly work out a date that nobody said.
        claim = DATE.sub(" ", text) if _RELATIVE_TIME.search(context) else text
        fault = self._session.unsupported(claim) or contradiction(text, context)
        return Verdict(fault) if fault else Verdict(None, piece.message, by_user=bool(typed))

    def _user_typed(self, message: Message, quote: str) -> bool:
        if not message.by_person or self._scripted:
            return False
        typed = typed_part(message.text)
        return contains_quote(typed, quote) and not any(contains_quote(each, quote) for each in short_quotations(typed))

    def _has_run(self, text: str) -> bool:
        """At least one command in the note must have run, and all the others must be mentioned in the session."""
        spans = [PLACEHOLDER.split(span.rpartition("&& ")[2])[0] for span in _CODE_SPAN.findall(text)]
        if not spans:  # Without backticks, look for a program and its first argument anywhere in the note.
            lines = [words for line in self._commands.text.splitlines() if 1 <= len(words := line.split()) <= 12]
            # A procedure in prose names its steps by their subcommands: "commit, tag and push".
            steps = {word for words in lines for word in words[1:2]} & set(re.findall(r"\w+", text))
            return len(steps) > 2 or any(letters("".join(words[:2])) in letters(text) for words in lines)
        commands = [letters(span) for span in spans if " " in span.strip()] or list(map(letters, spans))
        any_ran = any(each in self._commands.letters for each in commands)
        return any_ran and all(each in self._session.letters for each in commands)


class SessionMap:
    """The requests for one session. With `redo`, what another model or prompt has read counts as unread."""

    def __init__(self, store: Store, row: SessionRow, model: LanguageModel, profile: Profile, *, redo: bool) -> None:
        self._store, self._row, self._model, self._profile = store, row, model, profile
        self._mapped_by = mapper_name(model, profile)
        self._conversation = in_order(since_reset(store.records.conversation(row.id), row))
        self._heading = _heading(row, str(self._conversation[0].at.date()) if self._conversation else "")
        self._pieces = whole_pieces(self._conversation)
        self._unread = unread(self._pieces, store.sessions.mapped(row.id, self._mapped_by if redo else None))
        self._context_tokens = min(model.prompt_tokens // 16, 400)
        self.has_saved = False
        self._failed: set[str] = set()  # the messages that the model could not read

    def requests(self) -> list[Request]:
        """One request for each chunk of unread text. No prompt depends on any other session."""
        if not self._unread:
            return []
        model = self._model
        overhead = model.count(self._prompt(self._heading, _MOST_NOTES)) + self._context_tokens + 24
        chunks = in_chunks(self._unread, max(model.prompt_tokens - overhead, 64), model.count)
        return [self._request(chunk, self._heading) for chunk in chunks]

    def read(self, ask: Callable[[Request], None]) -> None:
        """Give each request to `ask`. One that is refused, or whose reply is cut off, is tried again in halves.

        So a bad turn fails alone. It stays unread, and its error is raised once the rest has been read.
        """
        waiting, failure, failures_in_a_row = self.requests()[::-1], None, 0
        # A title is often the first prompt, which may be the very text that is refused.
        untitled = _heading(replace(self._row, title=None), str(self._conversation[0].at.date())) if waiting else ""
        while waiting:
            request = waiting.pop()
            if self._failed:  # A message is read from its start, so nothing of it can be read past a part that failed.
                if not (pieces := [piece for piece in request.pieces if piece.message.id not in self._failed]):
                    continue
                request = self._request(pieces, untitled)
            try:
                ask(request)
                failures_in_a_row = 0
            except BadInputError as error:
                if (failures_in_a_row := failures_in_a_row + 1) == _MOST_FAILURES_IN_A_ROW:
                    raise
                parts = _parts_to_try(request.pieces)
                waiting += (self._request(part, untitled) for part in reversed(parts))
                if not parts:
                    failure = error
                    self._failed.update(piece.message.id for piece in request.pieces)
        if failure:
            raise failure

    def ask(self, request: Request, model: BudgetedModel, *, spare: int) -> None:
        """Send a request and store its notes. Raise `UnavailableError` if there is no whole and usable reply."""
        shape = replies.ProposedNote
        schema = replies.schema({"notes": shape}, most=request.most_notes, kinds=self._profile.note_kinds)
        try:
            notes = model.ask(request.prompt, schema, lambda reply: replies.entries(reply, "notes", shape), spare=spare)
        except CutError as error:
            if notes := replies.salvaged(error.reply, "notes", shape):
                self._check_and_save(notes, request, is_read=False)
            raise
        self._check_and_save(notes, request, is_read=True)

    def _check_and_save(self, proposed: Sequence[replies.ProposedNote], request: Request, *, is_read: bool) -> None:
        proposed = proposed[: 2 * request.most_notes]
        check = NoteCheck(self._conversation, self._heading, self._profile, scripted=self._row.scripted)
        checked = (self._checked(each, check, request.pieces) for each in proposed)
        notes = [note for note in checked if note]
        self._save(notes, len(proposed) - len(notes), request.pieces, is_read=is_read)
        self.has_saved = True

    def _request(self, chunk: Sequence[Piece], heading: str) -> Request:
        text = render(chunk)
        wanted = min(_FEWEST_NOTES + len(text) // _CHARS_PER_EXTRA_NOTE, _MOST_NOTES)
        most = max(min(wanted, self._model.reply_tokens // _TOKENS_PER_NOTE), 1)
        return Request(self._prompt(heading + self._context(chunk[0], self._context_tokens) + text, most), chunk, most)

    def _prompt(self, session: str, most_notes: int) -> str:
        return prompts.fill(f"map-{self._profile.name}", session=session, limit=most_notes)

    def _context(self, first: Piece, tokens: int) -> str:
        """The end of the reply that precedes a chunk.

        The model needs it to understand a chunk that starts with "yes".
        """
        position = next(index for index, piece in enumerate(self._pieces) if piece.message is first.message)
        earlier = [piece for piece in self._pieces[:position] if not piece.message.call]
        if not earlier or not first.message.is_prompt or earlier[-1].message.id in self._failed:
            return ""
        parts = split(earlier[-1].text[-tokens * 4 :], tokens, self._model.count)
        return f"[earlier, already noted] …{parts[-1]}\n"

    def _checked(self, proposed: replies.ProposedNote, check: NoteCheck, chunk: Sequence[Piece]) -> Note | None:
        kind, text = proposed.kind.strip().lower(), shorten(one_line(printable(proposed.text)), NOTE_CHARS)
        quote = one_line(printable(proposed.quote))[:NOTE_CHARS]
        verdict = check.check(kind, text, quote, chunk)
        if not verdict.message:
            log.debug("Dropped a note (%s): [%s] %s", verdict.fault, kind, text)
            return None
        return Note(
            id=derived_note_id(self._row.id, text),
            text=text,
            at=verdict.message.at,
            author="model",
            kind=kind,
            session=self._row.id,
            speaker=SUMMARISER,
            quote=quote,
            by_user=verdict.by_user,
            sources=(verdict.message.id,),
        )

    def _save(self, notes: Sequence[Note], dropped: int, chunk: Sequence[Piece], *, is_read: bool) -> None:
        """Store a reply's notes, unless text that the model read was forgotten meanwhile: any note could repeat it."""
        store, session = self._store, self._row.id
        with store.transaction():
            read = {piece.message.id: piece.message.text for piece in chunk}
            current = {message.id: message.text for message in filter(None, map(store.records.message, read))}
            was_cut = any(text.count(CUT) > read[id].count(CUT) for id, text in current.items())
            was_forgotten = was_cut or any(map(store.records.is_forgotten, read.keys() - current.keys()))
            if was_forgotten or not (row := store.sessions.get(session)):
                return
            for note in notes:
                (source,) = note.sources  # Its transcript may have reworded or withdrawn it meanwhile.
                text = current.get(source, "")
                is_supported = text == read[source] or contains_quote(text, note.quote or "")
                if is_supported and not store.records.is_forgotten(note.id):
                    self._insert(note)
            ends = {piece.message.id: piece.end for piece in chunk if is_read and piece.message.id in current}
            store.sessions.mark_mapped(ends, self._mapped_by)
            same_model = row.written_by == self._model.name
            store.sessions.update(
                session,
                written_by=self._model.name,
                notes_kept=len(notes) + (row.notes_kept if same_model else 0),
                notes_dropped=dropped + (row.notes_dropped if same_model else 0),
            )
            store.briefing.update(is_due=True)

    def _insert(self, note: Note) -> None:
        """Store a note, unless the user has removed one that was made from the same words.

        If the same rule was already extracted without a model, the extracted note is merged into this one. If that note
        was superseded, this one is superseded too.
        """
        notes, quote = self._store.notes, note.quote or ""
        same_words = [each for each in notes.made_from(note.sources) if overlaps_quote(each.quote or each.text, quote)]
        if any(each.hidden for each in same_words) or not notes.insert(note):
            return
        for each in same_words:
            if each.author == "extracted" and each.kind == note.kind == "rule":
                if each.superseded_by:
                    notes.supersede(note.id, by=each.superseded_by)
                else:
                    notes.merge(each.id, into=note.id)


def _heading(row: SessionRow, day: str) -> str:
    facts = [day]
    if row.title:
        facts.append(shorten(one_line(row.title), 100))
    if row.branch:
        facts.append(f"branch {shorten(row.branch, 60)}")
    if row.scripted:
        facts.append("run by a program, with no user present")
    return f"({'; '.join(filter(None, facts))})\n"
