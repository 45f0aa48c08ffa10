"""Work out which documents to write and to delete, from what the server has of a session and what is to change.

Each message is looked up by its id, so it does not matter how messages were batched, or who sent them before.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from afterword._backend.shared import UNFINISHED
from afterword._records import RETRY_SECONDS, Record, is_prompt
from afterword._text.strings import plural
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.client import BankConfig
from afterword.backends.hindsight.documents import Document, Draft, frame
from afterword.backends.hindsight.marks import Marks
from afterword.backends.hindsight.operations import Operations, writer_of
from afterword.backends.hindsight.settings import HindsightSettings, user_suffix
from afterword.backends.hindsight.store import Store, Stored, in_order

log = logging.getLogger("afterword.hindsight")

# Each message adds a row to the metadata that is copied to every fact.
_MOST_MESSAGES = 20
_MOST_HELD_CHARS = 20_000  # since they come with every listing
_QUOTED_CHARS = 500


@dataclass(frozen=True)
class Change:
    """The records that are to be stored in one session, or in none, and when each was asked for. Both are by id."""

    session: str | None
    records: Mapping[str, Record] = field(default_factory=dict)
    asked_at: Mapping[str, float] = field(default_factory=dict)
    #: Empty for this project. With `scoping: global` others are seen too, and may have a session of the same name.
    project: str = ""
    #: Messages are held until the session has this many turns that are not extracted yet.
    turns_to_hold: float = 0
    #: The records have been sent, so all that matters now is that each is there.
    is_sent: bool = False


@dataclass
class Plan:
    """The `obsolete` documents may be deleted only if there are no `drafts`, which may have some of their records."""

    drafts: list[Draft] = field(default_factory=list)
    obsolete: list[Document] = field(default_factory=list)


class Planner:
    """Makes the plan for one session from one look at the server, for which the marks were read first."""

    def __init__(
        self,
        store: Store,
        operations: Operations,
        settings: HindsightSettings,
        config: Callable[[], BankConfig],
        marks: Marks,
        change: Change,
    ) -> None:
        self._operations, self._tagging, self._settings, self._config = operations, store.tagging, settings, config
        self._load: Callable[[Document], Draft | None] = cache(store.load)
        self._has_failed = cache(operations.has_failed)
        self._stored = store.of_session(change.session, change.project, change.records.values())
        self._live = {document: marks.live(document) for document in self._stored}
        self._known = {each.record.id: each for each in in_order(self._stored, marks)}
        self._generation = max((document.generation for document in self._stored), default=0) + 1
        keys, self._asked_at = documents.project_keys(self._tagging.scope), dict(change.asked_at)
        records = (each for each in change.records.values() if not marks.removing(each, change.asked_at[each.id], keys))
        due = {each.id: each for each in records if self._is_due(each, change)}
        self._records = _with_stored_details(due, self._stored)
        self._drop_retried()
        self._is_holding = self._may_hold(change.turns_to_hold)
        self.has_taken_held = not self._is_holding and self._take_held()

    def plan(self) -> Plan:
        plan, placed = Plan(), set[str]()
        copies = Counter(record.id for records in self._live.values() for record in records)
        for document, live in self._live.items():
            if document.is_held and not self._is_holding:
                plan.obsolete.append(document)
                continue
            kept = [each for each in live if each.id not in placed and self._stays(each, document)]
            is_involved = any(id in self._records or copies[id] > 1 for id in document.ids)
            has_failed = bool(kept) and is_involved and self._has_failed(document.operation)
            if has_failed or (kept and (tuple(kept) != document.records or self._is_outdated(document))):
                kept = self._revise(document, kept, plan, has_failed=has_failed)
            if not kept:
                plan.obsolete.append(document)
            placed.update(each.id for each in kept)
        new = [record for record in self._records.values() if record.id not in placed]
        messages = [each for each in new if is_in_a_part(each)]
        # A message could not be taken out of a part that cannot be read back.
        if messages and self._config().keeps_text:
            plan.drafts += self._add(
                messages, may_extend=not plan.drafts and all(each.is_held for each in plan.obsolete)
            )
            new = [each for each in new if not is_in_a_part(each)]
        plan.drafts += map(self._single, new)
        return plan

    def _timeline(self) -> list[Record]:
        return sorted({**{id: each.record for id, each in self._known.items()}, **self._records}.values(), key=_time)

    def _drop_retried(self) -> None:
        """An attempt that got no whole reply goes if the next prompt repeats its own, whichever machine had that."""

        def words(prompt: Record) -> str:
            document = None if prompt.text else self._known[prompt.id].document
            return document.digests[document.ids.index(prompt.id)] if document else documents.digest(prompt.text)

        attempt: list[Record] = []
        retried = set[str]()
        for message in self._timeline():
            if is_prompt(message.speaker):
                if (
                    attempt
                    and _time(message) - _time(attempt[0]) < RETRY_SECONDS
                    and words(message) == words(attempt[0])
                ):
                    retried.update(each.id for each in attempt)
                attempt = [message] if message.details.get(UNFINISHED) else []
            else:
                attempt = [*attempt, message] if attempt and message.details.get(UNFINISHED) else []
        self._records = {id: each for id, each in self._records.items() if id not in retried}
        self._known = {id: each for id, each in self._known.items() if id not in retried}
        self._live = {
            document: [each for each in live if each.id not in retried] for document, live in self._live.items()
        }

    def _may_hold(self, turns: float) -> bool:
        waiting = {id: each.record for id, each in self._known.items() if each.document.is_held}
        waiting |= {id: each for id, each in self._records.items() if id not in self._known}
        if sum(is_prompt(each.speaker) for each in waiting.values()) >= turns:
            return False
        return not self._records or (len(frame(self._records.values())) <= _MOST_HELD_CHARS and self._config().may_hold)

    def _take_held(self) -> bool:
        """Make the held messages due, whichever machine sent them. Returns whether there were any."""
        held = [each for each in self._known.values() if each.document.is_held]
        for each in held:
            self._asked_at[each.record.id] = each.document.asked_at[each.document.ids.index(each.record.id)]
            self._records.setdefault(each.record.id, self._with_text(each) or each.record)
        self._records = dict(sorted(self._records.items(), key=lambda pair: _time(pair[1]))) if held else self._records
        return bool(held)

    def _is_due(self, record: Record, change: Change) -> bool:
        if not (stored := self._known.get(record.id)):
            return True
        if not stored.document.number and stored.document.asked_at[0] > change.asked_at[record.id]:
            return False  # Another machine has saved it again since.
        return not (change.is_sent and stored.document.has_text_of(record))

    def _stays(self, record: Record, document: Document) -> bool:
        """A message whose metadata has changed needs other tags than its part has."""
        return not document.number or same_metadata(record, self._records.get(record.id, record))

    def _is_outdated(self, document: Document) -> bool:
        for id, digest in document.quoted.items():
            new = self._records.get(id)
            if documents.digest(excerpt(new).text) != digest if new else id not in self._known:
                return True
        resent = [self._records[id] for id in document.ids if id in self._records]
        if resent and not document.number:
            has_tags = set(self._tagging.for_record(resent[0]).names) == set(document.tags.names)
            is_newer = self._asked_at[resent[0].id] > document.asked_at[0]  # A removal may lie between the two times.
            if resent[0].kind == "note" and (is_newer or not (document.has_facts and has_tags)):
                return True
        return not all(map(document.holds, resent))

    def _revise(self, document: Document, kept: list[Record], plan: Plan, *, has_failed: bool) -> list[Record]:
        """Add the document's new form to the plan, and return the records that are in it."""
        if not document.number and (record := self._records.get(document.ids[0])):
            plan.drafts.append(self._single(record))
            return kept
        if not (old := self._load(document)):
            is_reworded = any(not document.has_text_of(self._records[id]) for id in document.ids if id in self._records)
            if tuple(kept) == document.records and not is_reworded and document.quoted.keys() <= self._known.keys():
                return kept
            count = plural(len(kept), "message")
            log.warning("Hindsight kept no text of %s, so it goes whole, with the facts of %s.", document.id, count)
            return []
        texts = {each.id: each.text for each in old.records}
        records = tuple(self._records.get(each.id) or replace(each, text=texts[each.id]) for each in kept)
        quoted = (self._records.get(each.id, each) for each in old.quoted if each.id in {*self._known, *self._records})
        new = replace(old, records=records, quoted=tuple(map(excerpt, quoted)))
        # Under the old id the server keeps the facts of unchanged text, which spares a model call.
        is_own = document.number and writer_of(document.operation) == self._operations.writer
        if has_failed or not is_own or _shown_to_extractor(new) != _shown_to_extractor(old):
            new = self._next_revision(new, document)
        plan.drafts.append(new)
        return kept

    def _next_revision(self, draft: Draft, old: Document) -> Draft:
        times = {
            each.id: max(times.get(each.id, 0) for times in (draft.asked_at, self._asked_at)) for each in draft.records
        }
        return replace(draft, id=documents.new_revision(old.stem), generation=self._generation, asked_at=times)

    def _add(self, new: list[Record], *, may_extend: bool) -> list[Draft]:
        parts = split_into_parts(new, _MOST_HELD_CHARS if self._is_holding else self._config().chunk_chars)
        last = max((each for each in self._stored if not each.is_held), key=lambda each: each.number, default=None)
        drafts = []
        if may_extend and last and not self._is_holding and (extended := self._extended(last, parts[0])):
            drafts.append(extended)
            del parts[0]
        timeline = self._timeline()
        places = {record.id: place for place, record in enumerate(timeline)}
        for number, part in enumerate(parts, last.number + 1 if last else 1):
            earlier = [] if self._is_holding else self._to_quote(timeline[: places[part[0].id]])
            with_text = (each if each.text else self._with_text(self._known[each.id]) for each in earlier)
            drafts.append(
                replace(
                    self._single(part[0]),
                    id=documents.new_revision(documents.part_stem(part[0], number, self._tagging.scope)),
                    records=tuple(part),
                    number=number,
                    is_held=self._is_holding,
                    quoted=tuple(excerpt(each) for each in with_text if each),
                )
            )
        return drafts

    def _extended(self, last: Document, messages: Sequence[Record]) -> Draft | None:
        """Only a part's writer extends it. Two that did so at once would each pay for the same messages."""
        may_extend = (
            self._settings.retain_mode == "full-session"
            and last.number
            and writer_of(last.operation) == self._operations.writer
            and last.records[-1].at <= messages[0].at
            and set(last.tags.names) == set(self._tagging.for_record(messages[0]).names)
        )
        old = self._load(last) if may_extend else None
        if old and can_be_one_part([*old.records, *messages], self._config().chunk_chars):
            return self._next_revision(replace(old, records=(*old.records, *messages)), last)
        return None

    def _to_quote(self, earlier: Sequence[Record]) -> Sequence[Record]:
        if self._settings.retain_mode == "full-session":
            return earlier[-1:]
        return last_turns(earlier, self._settings.retain_overlap_turns)

    def _with_text(self, stored: Stored) -> Record | None:
        draft = self._load(stored.document)
        return next((each for each in draft.records if each.id == stored.record.id), None) if draft else None

    def _single(self, record: Record) -> Draft:
        scope = self._tagging.scope
        origin = {"project": documents.project_keys(scope)[0]} if scope.user and record.everywhere else {}
        if scope.user and user_suffix(scope) != f"::{scope.user}":
            origin["user_id"] = scope.user
        return Draft(
            id=documents.new_revision(documents.single_stem(record, scope)),
            records=(record,),
            tags=self._tagging.for_record(record),
            user_mark=documents.user_mark(scope),
            origin=origin,
            asked_at=self._asked_at,
            generation=self._generation,
        )


def is_in_a_part(record: Record) -> bool:
    return record.kind == "turn" and bool(record.session) and not record.everywhere


def _with_stored_details(records: Mapping[str, Record], stored: Sequence[Document]) -> dict[str, Record]:
    """A message that is read again from its transcript keeps the metadata that it was captured with."""
    merged = dict(records)
    for document in stored:
        for old in document.records:
            new = merged.get(old.id)
            if new and not new.details and document.has_text_of(new):
                merged[old.id] = replace(new, details=old.details)
    return merged


def _shown_to_extractor(draft: Draft) -> list[object]:
    """All that a fact may have come from."""
    return [(each.id, each.text, each.details.get("attached")) for each in draft.records] + [
        each.text for each in draft.quoted
    ]


def _time(record: Record) -> float:
    return record.at.timestamp()


def split_into_parts(messages: Iterable[Record], chunk_chars: int) -> list[list[Record]]:
    """Divide a session's new messages into parts that each fit in one of the server's chunks.

    A part then costs one call to its model, and so does any later change to it. A longer message is a part of its own.
    """
    parts: list[list[Record]] = []
    for message in messages:
        if parts and can_be_one_part([*parts[-1], message], chunk_chars):
            parts[-1].append(message)
        else:
            parts.append([message])
    return parts


def can_be_one_part(messages: Sequence[Record], chunk_chars: int) -> bool:
    """Tell whether the messages may share a document.

    A document has one date, by which the extractor reads "yesterday", and one set of tags for `where`.
    """
    first = messages[0]
    return (
        len(messages) <= _MOST_MESSAGES
        and all(each.at.date() == first.at.date() and same_metadata(each, first) for each in messages)
        and len(frame(messages)) <= chunk_chars
    )


def same_metadata(one: Record, other: Record) -> bool:
    """Compare two records' metadata as `where` does, to which True is not 1."""
    return repr(sorted(one.metadata.items())) == repr(sorted(other.metadata.items()))


def last_turns(messages: Sequence[Record], count: int) -> list[Record]:
    """The prompt and the final reply of each of the last `count` turns."""
    chosen: list[Record] = []
    prompts = 0
    for message in reversed(messages):
        if prompts == count:
            break
        if message.speaker != "assistant":
            chosen.append(message)
            prompts += 1
        elif not chosen or chosen[-1].speaker != "assistant":
            chosen.append(message)
    return chosen[::-1]


def excerpt(message: Record) -> Record:
    """The end of a message, which is where a question usually is."""
    if len(message.text) <= _QUOTED_CHARS:
        return message
    return replace(message, text=f"…{message.text[1 - _QUOTED_CHARS :]}")
