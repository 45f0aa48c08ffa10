"""Bring a bank's documents into line with what was retained and with the marks, and estimate what that will cost."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from afterword._errors import BackendError, RejectedError, UnavailableError
from afterword._records import Record
from afterword._text.sanitize import Sanitizer
from afterword._types import CostEstimate
from afterword.backends.hindsight.briefing import is_briefed
from afterword.backends.hindsight.client import (
    VERBATIM_STRATEGY,
    BankConfig,
    Client,
    define_verbatim_strategy,
    prepare_bank,
    read_config,
    writing,
)
from afterword.backends.hindsight.documents import (
    HELD_TAG,
    Draft,
    digest,
    filed_under,
    frame,
    project_keys,
    storable,
    to_item,
)
from afterword.backends.hindsight.marks import Ledger, Mark, Marks
from afterword.backends.hindsight.operations import Operations, ServerFaultError
from afterword.backends.hindsight.planning import Change, Planner, is_in_a_part, split_into_parts
from afterword.backends.hindsight.settings import HindsightSettings
from afterword.backends.hindsight.store import ReplacedError, Store

_MOST_ROUNDS = 10
_IDLE_SECONDS = 60
_MOST_SENDS = 2  # of one text, which is missing after each
_NOT_STORED = "Hindsight took it, and did not store it. The bank's memory_defense may block it."
_KEEPS_CHANGING = "Another machine keeps changing the same session on Hindsight. It will be tried again."

_ESTIMATE_TIMEOUT_MS = 5000
_CHUNK_FILL = 0.85  # The server divides a long text at paragraphs, so its chunks are not full.


class Writer:
    """A write ends with a look at the marks and then at the documents, and a removal adds its mark before it looks.

    So of a write and a removal that cross, at least one sees the other, and takes out what must go.
    """

    def __init__(
        self,
        client: Client,
        store: Store,
        operations: Operations,
        ledger: Ledger,
        settings: HindsightSettings,
        missions: Mapping[str, str],
    ) -> None:
        self._client, self._store, self._operations, self._ledger = client, store, operations, ledger
        self._settings, self._missions = settings, missions

    @writing()
    def retain(
        self, records: Sequence[Record], asked_at: Mapping[str, float], turns_to_hold: Mapping[str, float] = {}
    ) -> list[Mark]:
        """Returns the marks that have overtaken any of the records."""
        # A process that died, or stopped waiting, may have left some of these records on their way.
        if self._operations.wait_for_own():  # Another machine is writing, and may be extracting what is held.
            turns_to_hold = {session: math.inf if turns else 0 for session, turns in turns_to_hold.items()}
        sessions, scope = by_session(records), self._store.tagging.scope
        for session in (each for each, turns in turns_to_hold.items() if not turns):
            sessions.setdefault(session, {})
        changes = [
            Change(session, each, asked_at, turns_to_hold=turns_to_hold.get(session or "", 0) if each else 0)
            for session, each in sessions.items()
        ]
        marks, keys = self._converge(changes), project_keys(scope)
        removing = {each.id: marks.removing(each, asked_at[each.id], keys) for each in records}
        kept = (each for each in records if not removing[each.id])
        self._ledger.add_corrections((each, asked_at[each.id], () if each.everywhere else keys) for each in kept)
        return list({mark.id: mark for mark in removing.values() if mark}.values())

    def revise(self, sessions: Iterable[tuple[str | None, str]]) -> None:
        """Take what the marks remove out of these sessions, each of a project. The rest is extracted again."""
        changes = [Change(session, project=project, turns_to_hold=math.inf) for session, project in sessions]
        try:
            self._converge(changes)
        except (RejectedError, ServerFaultError):  # A forget must not depend on the server's model.
            self._converge(changes, verbatim=True)

    @writing()
    def idle_sessions(self) -> set[str]:
        held = self._store.rows(tags=[HELD_TAG]) if self._store.tagging.scope.user else []
        latest = {each.record.session: each.record.at.timestamp() for each in held if self._store.is_own(each.document)}
        return {each for each, at in latest.items() if each and at < time.time() - _IDLE_SECONDS}

    def _converge(self, changes: Sequence[Change], *, verbatim: bool = False) -> Marks:
        """Look, and send what is missing, until a look finds nothing missing. Only then is a document deleted."""
        sends: Counter[tuple[str, str, bool]] = Counter()
        keys = project_keys(self._store.tagging.scope)
        with ExitStack() as stack:
            # Held messages are in no queue, so nothing but a mark would have their extraction seen through.
            mark = cache(lambda: stack.enter_context(self._ledger.pending_write(keys)))
            for _ in range(_MOST_ROUNDS):
                marks, config = self._ledger.settled(), cache(partial(prepare_bank, self._client, self._missions))
                drafts, changes, has_taken_held = self._look(changes, marks, config)
                if not changes:
                    return marks
                sends.update((draft.records[0].id, draft.content, draft.is_held) for draft in drafts)
                if max(sends.values(), default=0) > _MOST_SENDS:
                    raise RejectedError(_NOT_STORED)
                if has_taken_held:
                    mark()
                try:
                    self._send(drafts, config, verbatim=verbatim)
                except RejectedError:  # A held message cannot be set aside either. It is kept as it is.
                    if verbatim or not has_taken_held:
                        raise
                    verbatim = True
            raise UnavailableError(_KEEPS_CHANGING)

    def _look(
        self, changes: Sequence[Change], marks: Marks, config: Callable[[], BankConfig]
    ) -> tuple[list[Draft], list[Change], bool]:
        """Finish each change that lacks nothing. Returns what the others lack, those, and whether any was held."""
        drafts, unfinished, has_taken_held = list[Draft](), [], False
        for change in changes:
            try:
                planner = Planner(self._store, self._operations, self._settings, config, marks, change)
                plan = planner.plan()
            except ReplacedError:
                unfinished.append(change)
                continue
            drafts += plan.drafts
            has_taken_held |= planner.has_taken_held
            if plan.drafts:
                unfinished.append(replace(change, is_sent=True))
            for document in () if plan.drafts else plan.obsolete:
                self._store.delete(document)
        return drafts, unfinished, has_taken_held

    def _send(self, drafts: Sequence[Draft], config: Callable[[], BankConfig], *, verbatim: bool) -> None:
        """An operation has one strategy. Notes go first, because they need no model and so are the quicker."""
        source = Sanitizer().redacted(self._settings.retain_context)
        as_written: list[dict[str, Any]] = []
        extracted: list[dict[str, Any]] = []
        for draft in drafts:
            items = as_written if verbatim or draft.is_held or draft.records[0].kind == "note" else extracted
            items.append(to_item(draft, source, is_briefed=bool(draft.user_mark) and is_briefed(draft.records)))
        if as_written and define_verbatim_strategy(self._client, config()):
            self._operations.write([item | {"strategy": VERBATIM_STRATEGY} for item in as_written])
        else:
            extracted += as_written
        if extracted:
            self._operations.write(extracted)


def by_session(records: Iterable[Record]) -> dict[str | None, dict[str, Record]]:
    """The records by the session that they are filed under, and by id. Of two copies, the later counts."""
    sessions: defaultdict[str | None, dict[str, Record]] = defaultdict(dict)
    for record in {record.id: storable(record) for record in records}.values():
        sessions[filed_under(record)][record.id] = record
    return sessions


def estimate_cost(records: Sequence[Record], client: Client, store: Store) -> CostEstimate:
    """Estimate what the server's language model would be sent to store some records.

    If the server cannot be asked, it is taken to have default settings and none of the records.
    """
    config, stored = BankConfig(), set[tuple[str, str]]()
    with suppress(BackendError):
        config = read_config(client, _ESTIMATE_TIMEOUT_MS) or config
        own = filter(store.is_own, store.visible(timeout_ms=_ESTIMATE_TIMEOUT_MS))
        stored = {pair for document in own for pair in zip(document.ids, document.digests, strict=True)}
    new = [each for each in records if each.kind == "turn" and (each.id, digest(each.text)) not in stored]
    parts, sessions = [[each] for each in new if not is_in_a_part(each)], by_session(filter(is_in_a_part, new))
    for messages in sessions.values():
        parts += split_into_parts(messages.values(), config.chunk_chars if config.keeps_text else 0)
    sizes = [len(frame(part)) for part in parts]
    return CostEstimate(
        model=f"The language model of Hindsight at {client.bank.url}",
        who_pays=lambda: "Whoever runs that server pays for the calls. It adds its own instructions to each one.",
        sessions=len(sessions),
        calls=sum(_calls(size, config.chunk_chars) for size in sizes) if config.uses_model else 0,
        characters=sum(sizes),
    )


def _calls(characters: int, chunk_chars: int) -> int:
    return 1 if characters <= chunk_chars else math.ceil(characters / (chunk_chars * _CHUNK_FILL))
