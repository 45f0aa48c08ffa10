"""Store a transcript: clean its messages, find their ids, pass them through the gate, and hand them to the backend.

`consolidate` and the hooks' jobs both come this way, so it does not matter which of them is first.
"""

import math
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from itertools import chain, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from afterword._backend.contract import ParsedTranscript
from afterword._backend.tool_call import ToolCall
from afterword._engine.capture import TRANSCRIPT_LEAD_SECONDS, LiveTurn
from afterword._engine.messages import Identity, Line, words_of
from afterword._engine.policy import Candidate, Source, Verdict, Visit
from afterword._engine.store import Store
from afterword._errors import InputError
from afterword._records import Record, Selector
from afterword._scope import find_repository
from afterword._system.cached import cached_property
from afterword._text.sanitize import Clean, Sanitizer, now
from afterword._text.secrets import SessionSecrets
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import fingerprint, one_line, shorten
from afterword.migrations.message_ids import FormerId, former_ids
from afterword.transcripts import READER_VERSION, read_transcript, size_and_time
from afterword.transcripts.model import Message, Transcript
from afterword.transcripts.reading import read_end

_MOST_TITLE_CHARS, _MOST_LABEL_CHARS, _MOST_PATH_CHARS = 200, 200, 4096
_END_BYTES = 32_000


@dataclass
class _Item:
    """A message or a tool call on its way in. Its record gets its id and its session once those are known."""

    message: Message
    record: Record
    identity: Identity | None = None
    verdict: Verdict = None

    @cached_property
    def line(self) -> Line:
        message, record = self.message, self.record
        ref, time = message.ref, record.at.timestamp()
        words = "" if message.call else words_of(message.role, record.text)
        return Line(message.role, record.text, message.text, ref, time, bool(message.at), message.copied_from, words)


@dataclass
class Admitted:
    """What the gate let through. `new` are the records that no earlier reading had, and `refused` counts the rest."""

    parsed: ParsedTranscript
    new: list[Record] = field(default_factory=list)
    refused: Counter[Verdict] = field(default_factory=Counter)


class TranscriptFile(NamedTuple):
    path: Path
    transcript: Transcript
    signature: str = ""  # With none, the next `consolidate` reads the file again.
    is_whole: bool = True
    masked: str | None = None  # what the reader masked in commands, which a reply may repeat


class Ingest:
    """One reading of one transcript. Making it does the slow work, which needs no lock, and `admit` does the rest.

    A hook names the `session`. Otherwise the transcript does.
    """

    def __init__(
        self, store: Store, sanitizer: Sanitizer, source: Source, file: TranscriptFile, session: str | None = None
    ) -> None:
        self._store, self._sanitizer, self._source, self._file = store, sanitizer.for_session(file.masked), source, file
        transcript, self.is_whole = file.transcript, file.is_whole
        self._transcript = transcript
        named = self._label(transcript.session) or fingerprint(file.path.resolve(), length=12)
        self.session = named if transcript.subagent else session or named
        family = store.sessions.ancestors(source.scope, self._label(transcript.parent) or self.session)
        self._sanitizer.add_masked(store.sessions.get(source.scope, name).masked for name in {self.session, *family})
        saved_at = datetime.fromtimestamp(size_and_time(file.path)[1] / 1e9, UTC)
        # What a fork copied from another project is that project's, and comes under its rules alone.
        here = find_repository(Path((transcript.cwd or "").replace("\0", "")))[0]
        foreign = {
            name
            for name, folder in transcript.folders.items()
            if find_repository(Path(folder.replace("\0", "")))[0] != here
        }
        self._items = self._clean([each for each in transcript.messages if each.copied_from not in foreign], saved_at)
        self._withdrawn = self._clean(transcript.withdrawn, saved_at)

    def admit(self, *, only_live: bool = False, keeps_branch: bool = True) -> Admitted:
        """Decide what may be stored. Call it in the transaction that queues that, or under the destination's lock.

        `only_live` leaves out the turns that no `after_turn` gave. `keeps_branch` is whether the backend does.
        """
        store, scope, transcript = self._store, self._source.scope, self._transcript
        with store.db.transaction():
            turns = self._pass_through_gate()
            if only_live:
                turns = [turn for turn in turns if any(item.identity and item.identity.is_live for item in turn)]
            admitted = self._collect(turns)
            state = store.sessions.get(scope, self.session)
            if admitted.parsed.records and (masked := self._sanitizer.masked):
                state.masked = SessionSecrets().load(masked).load(state.masked).dump()
            if facts := admitted.parsed.facts:
                state.transcript, state.host = self._sanitizer.clean(str(self._file.path.absolute())), facts["host"]
                state.folder = self._sanitizer.clean((transcript.cwd or "")[:_MOST_PATH_CHARS]) or state.folder
                if not (keeps_branch or state.hide_branch or facts["hide_title"]):
                    state.branch = facts["branch"] or state.branch
            store.sessions.save(scope, self.session, state)
            if transcript.unknown and self.is_whole:
                shapes = {self._sanitizer.redacted(shape): count for shape, count in transcript.unknown.items()}
                store.set_unknown_shapes(self._file.path, transcript.format, shapes, READER_VERSION)
        return admitted

    def start_at_known_prompt(self, before: float) -> bool:
        """Drop what precedes the first prompt that an earlier reading has had. False if none was said by that time."""
        for index, item in enumerate(self._items):
            is_prompt = item.message.role == "user" and item.line.time <= before
            if is_prompt and self._store.messages.was_read(self._source.scope, self.session, item.line):
                del self._items[:index]
                return True
        return False

    def stop_at(self, time: float) -> None:
        """Drop the turns that began after this time."""
        self._items = list(takewhile(lambda item: item.message.role != "user" or item.line.time <= time, self._items))

    def note_refused(self) -> None:
        """Store nothing, but note which messages the gate refuses, so that it knows their copies in a fork."""
        with self._store.db.transaction():
            self._pass_through_gate(only_refused=True)

    def without_known(self, turn: LiveTurn) -> LiveTurn:
        """The turn without the texts whose place the transcript has reached. Call `admit` first."""
        # A hook that saw the turn begin knows best if memory was on, so a line refused for its time does not count.
        saw_it_begin = turn.opens or turn.began_at < turn.at.timestamp()
        items = [item for item in self._items if not saw_it_begin or item.verdict in (None, "removed", "exclude")]
        words = {item.line.words for item in items if not item.message.call}
        since = turn.at.timestamp() - TRANSCRIPT_LEAD_SECONDS
        prompts = (item for item in self._items if item.message.role == "user" and item.line.time >= since)
        nearest = min(prompts, key=lambda item: abs(item.line.time - turn.at.timestamp()), default=None)
        has_prompt = any(item is nearest for item in items)
        since = turn.began_at if turn.began_at < turn.at.timestamp() else since
        has_reply = any(last.message.role == "assistant" and last.line.time >= since for *_, last in _turns(items))
        return turn._replace(
            prompt=Clean("") if has_prompt or words_of("user", turn.prompt) in words else turn.prompt,
            reply=Clean("") if has_reply or words_of("assistant", turn.reply) in words else turn.reply,
        )

    def _pass_through_gate(self, *, only_refused: bool = False) -> list[list[_Item]]:
        """Give each item its identity and its verdict, and return them by turn."""
        sessions, scope = self._store.sessions, self._source.scope
        state = sessions.get(scope, self.session)
        parent = self._label(self._transcript.parent) or state.parent
        sessions.save(scope, self.session, replace(state, parent=parent, is_unread=False))
        for item in self._items:
            item.identity = None
        turns = _turns(self._items)
        self._judge(turns)  # First by time alone, so that a refused line does not take the id of a captured one.
        self._identify(
            [item for item in self._items if item.verdict] if only_refused else self._items + self._withdrawn
        )
        self._judge(turns)
        self._remove_copies()
        return turns

    def _clean(self, messages: Sequence[Message], saved_at: datetime) -> list[_Item]:
        messages = [replace(each, copied_from=self._origin(each)) if each.copied_from else each for each in messages]
        records = to_records(messages, self._sanitizer, self.session, self._transcript.cwd, saved_at)
        return [_Item(message, record) for message, record in zip(messages, records, strict=True) if record.text]

    def _origin(self, copy: Message) -> str | None:
        origin = self._label(copy.copied_from)
        return None if origin == self.session else origin

    def _identify(self, items: Sequence[_Item]) -> None:
        store, scope = self._store, self._source.scope
        said = [item for item in items if not item.message.call]
        calls = [item for item in items if item.message.call]

        def may_be_live(index: int) -> bool:
            return not said[index].verdict and said[index].message.copied_from is None

        def formers_of(items: Sequence[_Item]) -> list[FormerId]:
            lines = [item.line for item in items]
            return former_ids(store.db, scope.id, self.session, lines) if self.is_whole else [FormerId()] * len(lines)

        lines, formers = [item.line for item in said], iter(formers_of(calls))
        identities = iter(
            store.messages.identify(scope, self.session, lines, formers_of(said), may_be_live=may_be_live)
        )
        numbers: Counter[tuple[str, str]] = Counter()
        last, was_copy = None, False
        for item in items:
            origin = item.message.copied_from
            if not item.message.call:
                identity = last = next(identities)
                was_copy = origin is not None
            else:  # A tool call belongs with the message before it, unless only one of the two is a copy.
                identity = last if last and was_copy == (origin is not None) else Identity("", origin or self.session)
                call = identity.home, one_line(item.message.call_key)
                numbers[call] += 1
                id = call_id(*call, numbers[call])
                identity = Identity(
                    id, identity.home, identity.owners, next(formers).aliases, is_shared=identity.is_shared
                )
            item.identity = identity
            if (item.record.id, item.record.session) != (identity.id, identity.home):
                item.record = replace(item.record, id=identity.id, session=identity.home)

    def _judge(self, turns: Sequence[Sequence[_Item]]) -> None:
        store, scope = self._store, self._source.scope
        ancestors = cache(lambda session: store.sessions.ancestors(scope, session))
        family = cache(lambda *owners: {name for owner in (self.session, *owners) for name in ancestors(owner)})

        def candidate(item: _Item) -> Candidate:
            if not (known := item.identity):
                return Candidate(item.line.time, family())
            ids = [id for id in (known.id, known.duplicate, *known.aliases) if id]
            is_orphan = item.message.copied_from == "" and not known.owners
            return Candidate(item.line.time, family(*known.owners), ids, is_orphan)

        follows_config = store.sessions.get(scope, ancestors(self.session)[-1]).follows_config
        visits = [*self._source.visits, *_visits(self._transcript)]
        source = self._source._replace(follows_config=follows_config, visits=visits)
        verdicts = store.policy.admit(source, [list(map(candidate, turn)) for turn in turns])
        for item, verdict in zip(chain(*turns), chain(*verdicts), strict=True):
            item.verdict = verdict or ("removed" if item.identity and item.identity.is_withheld else None)

    def _remove_copies(self) -> None:
        """Remove what came in through a copy or a subagent, before the rules of its own session could apply."""
        scope, ids, duplicates = self._source.scope, set(), set()
        for item in self._items:
            if not (known := item.identity):
                continue
            is_indirect = known.is_second_hand or (self._transcript.parent and not known.is_new)
            if item.verdict in ("off", "exclude", "forget") and is_indirect and self.session in known.owners:
                ids.add(known.id)
            if known.duplicate and item.verdict:
                ids |= {known.duplicate, known.id}
            elif known.duplicate:
                duplicates.add(known.duplicate)
        if (ids := ids - self._store.policy.removed(scope, ids)) or duplicates:
            used = [each for each in self._store.destinations.used(scope) if each.scope.id == scope.id]
            self._store.drop_duplicates(scope, duplicates, used)
            if ids:
                self._store.begin_forget(scope, [Selector(id=id) for id in sorted(ids)], used)

    def _collect(self, turns: Sequence[Sequence[_Item]]) -> Admitted:
        kept: list[_Item] = []
        for turn in turns:
            lost = {item.message.role for item in turn if item.verdict == "removed" and not item.message.call}
            said = [item for item in turn if not (item.verdict or item.message.call)]
            if "user" in lost:
                said = [item for item in said if is_small_talk(item.record.text)]
            # The calls of a forgotten prompt may repeat its words, and so may those of a turn with no message left.
            kept += said if "user" in lost or (lost and not said) else [item for item in turn if not item.verdict]
        own = [item.record for item in kept if item.record.session == self.session]
        copied = [item.record for item in kept if item.record.session != self.session]
        is_partial = sum(not item.message.call for item in kept) < sum(not item.message.call for item in self._items)
        withdrawn = [item.identity for item in self._withdrawn if item.identity]
        parsed = ParsedTranscript(
            path=self._file.path,
            signature=self._file.signature,
            scope=self._source.scope,
            session=self.session,
            records=own,
            facts=self._facts(hide_title=is_partial) if own and self.is_whole else {},
            reset_at=self._transcript.reset_at,
            parent=copied[-1].session if copied else None,
            inherited=copied,
            withdrawn=[each.id for each in withdrawn if each.home == self.session and not each.is_shared]
            + self._dropped(),
        )
        new = [item.record for item in kept if item.identity and (item.identity.is_new or item.message.call)]
        return Admitted(parsed, new, Counter(item.verdict for item in self._items if item.verdict))

    def _dropped(self) -> list[str]:
        """The ids of undone messages that the host has deleted."""
        if not (self._transcript.drops_undone and self._items) or self._transcript.skipped:
            return []
        present = {item.identity.id for item in self._items + self._withdrawn if item.identity}
        last = self._items[-1].line.time
        return self._store.messages.missing_ids(self._source.scope, self.session, present, before=last)

    def _facts(self, *, hide_title: bool) -> dict[str, Any]:
        """The details of a `session` record. A title is hidden if it may have been made from what was not stored."""
        transcript = self._transcript
        title, branch = (
            shorten(one_line(self._sanitizer.message(text or "")), _MOST_TITLE_CHARS)
            for text in (transcript.title, transcript.branch)
        )
        return {
            "title": None if hide_title else title,
            "hide_title": hide_title,
            "host": transcript.format if transcript.format != "messages" else None,
            "branch": branch if branch != "HEAD" else None,
            "scripted": transcript.scripted or transcript.subagent,
        }

    def _label(self, name: str | None) -> str | None:
        return self._sanitizer.label((name or "")[:_MOST_LABEL_CHARS], "session")


def open_ingest(
    store: Store, sanitizer: Sanitizer, source: Source, path: Path, session: str, *, since: float | None = None
) -> Ingest | None:
    """None if the session's transcript is missing, or is not yet one that can be read.

    If only the turns `since` a time are wanted, a long file is read from a prompt before that, which is known already.
    """
    try:
        sanitizer = sanitizer.for_session()  # The reader masks the values in commands, which a reply may repeat.
        size, length, folder = size_and_time(path)[0], _END_BYTES, store.sessions.get(source.scope, session).folder
        while since and folder and size > 2 * length:
            end = read_end(path, sanitizer, size - length)
            if not end or end.withdrawn or end.reset_at:
                break
            file = TranscriptFile(path, replace(end, cwd=folder), is_whole=False)
            if (ingest := Ingest(store, sanitizer, source, file, session)).start_at_known_prompt(since):
                return ingest
            length *= 4
        return Ingest(store, sanitizer, source, TranscriptFile(path, read_transcript(path, sanitizer)), session)
    except InputError:
        return None


def survey(store: Store, sanitizer: Sanitizer, source: Source, sessions: Iterable[str] | None = None) -> None:
    """Call `note_refused` for these sessions. By default they are those that went on while nothing was captured."""
    states = store.sessions.with_transcripts(source.scope, unread_only=sessions is None)
    for session in states.keys() if sessions is None else states.keys() & sessions:
        if ingest := open_ingest(store, sanitizer, source, Path(states[session].transcript or ""), session):
            ingest.note_refused()
        else:
            with store.db.transaction():
                store.sessions.save(
                    source.scope, session, replace(store.sessions.get(source.scope, session), is_unread=False)
                )


def call_id(session: str, key: str, number: int = 1) -> str:
    """`key` has the host's id for the call."""
    return fingerprint(fingerprint(session, "call", one_line(key)), number)


def to_records(
    messages: Sequence[Message],
    sanitizer: Sanitizer,
    session: str,
    cwd: str | None,
    default_time: datetime | None = None,
) -> list[Record]:
    """A cleaned record for each message, whose text may be empty. One without a time takes that of the one before."""
    at = next((message.at for message in messages if message.at), default_time or now())
    root = _checkout_root(cwd)
    said = [message for message in messages if not message.call]
    answered = {id(reply) for reply, after in zip_longest(said, said[1:]) if not after or after.role == "user"}
    records = []
    for message in messages:
        clean = sanitizer.reply if id(message) in answered else sanitizer.message
        at = message.at or at
        record = Record(
            id=call_id(session, message.call_key) if message.call else "",
            text=sanitizer.prompt(message.text) if message.role == "user" else clean(message.text),
            at=at,
            kind="tool" if message.call else "turn",
            speaker=message.origin if message.role == "user" else message.role,
            session=session,
            ref=sanitizer.label(str(message.ref or "")[:_MOST_LABEL_CHARS], "ref"),
            details=_cleaned(message.call, sanitizer.message, cwd, root).to_json() if message.call else {},
        )
        records.append(record)
    return records


def _turns(items: Iterable[_Item]) -> list[list[_Item]]:
    """A turn is a message of the user's and all that follows it, up to the next or to the end of what was copied."""
    turns: list[list[_Item]] = []
    for item in items:
        if not turns or item.message.role == "user" or item.message.copied_from != turns[-1][0].message.copied_from:
            turns.append([])
        turns[-1].append(item)
    return turns


def _visits(transcript: Transcript) -> list[Visit]:
    leaving_times = [at for at, _ in transcript.visits[1:]] + [math.inf]
    return [Visit(Path(folder), at, left) for (at, folder), left in zip(transcript.visits, leaving_times, strict=False)]


def _cleaned(call: ToolCall, clean: Callable[[str], str], cwd: str | None, root: str | None) -> ToolCall:
    """The call without secrets. Its paths are made relative to the project's root, to be the same in every clone."""
    commands = (each.cleaned(clean, _relative(each.folder, cwd, root)) for each in call.commands)
    return ToolCall(
        kind=call.kind,
        status=call.status,
        error=clean(call.error),
        commands=tuple(commands),
        paths=tuple(clean(_relative(path, cwd, root)) for path in call.paths),
        commits=tuple(filter(None, map(clean, call.commits))),
        pull_request=clean(call.pull_request),
    )


def _checkout_root(cwd: str | None) -> str | None:
    """The top of the checkout or worktree, if the folder is on this machine. Otherwise the folder itself."""
    if not cwd or "\0" in cwd:
        return None
    folder = Path(cwd)
    roots = (each for each in (folder, *folder.parents) if posixpath.exists(each / ".git"))
    return str(next(roots, folder) if posixpath.isdir(folder) else cwd).replace("\\", "/")


def _relative(path: str, cwd: str | None, root: str | None) -> str:
    """A path outside the project stays absolute."""
    path = path.replace("\\", "/")
    if not (cwd and root) or path.startswith(("~", "$")):
        return path
    if path[1:2] != ":":  # A Windows path with a drive is absolute already.
        path = posixpath.join(cwd.replace("\\", "/"), path)
    path = posixpath.normpath(path)
    return "" if path == root.rstrip("/") else path.removeprefix(root.rstrip("/") + "/")
