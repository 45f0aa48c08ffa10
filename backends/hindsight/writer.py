"""Brings a bank's documents into line with what was retained or forgotten."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from afterword._errors import RejectedError, UnavailableError
from afterword._records import Record
from afterword._text.secrets import redact
from afterword.backends.hindsight.bank_config import (
    VERBATIM_STRATEGY,
    BankConfig,
    define_verbatim_strategy,
    prepare_bank,
)
from afterword.backends.hindsight.changes import Change
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.documents import Document
from afterword.backends.hindsight.drafts import Draft, storable, to_item
from afterword.backends.hindsight.operations import Operations, ServerFaultError, writer_of
from afterword.backends.hindsight.planning import Planner
from afterword.backends.hindsight.settings import HindsightSettings
from afterword.backends.hindsight.store import Store
from afterword.backends.hindsight.tags import Tagging

_MOST_ROUNDS = 4


class Writer:
    def __init__(
        self,
        client: Client,
        store: Store,
        operations: Operations,
        tagging: Tagging,
        settings: HindsightSettings,
        missions: Mapping[str, str],
    ) -> None:
        self._client, self._store, self._operations = client, store, operations
        self._tagging, self._settings, self._missions = tagging, settings, missions

    def retain(self, records: Sequence[Record]) -> None:
        # A process that died, or stopped waiting, may have left some of these records on their way.
        self._operations.wait_for_own()
        config = prepare_bank(self._client, self._missions)
        singles, sessions = by_session(records)
        planner = self._planner(config)
        drafts = [draft for record in singles for draft in planner.for_single(record).drafts]
        changes = [Change(session, messages) for session, messages in sessions.items()]
        self._apply(changes, self._store.is_own, config, also=drafts)

    def remove(self, change: Change, is_concerned: Callable[[Document], bool]) -> None:
        """Take what is forgotten out of parts. What is left of each is extracted again."""
        config = prepare_bank(self._client, {})
        try:
            self._apply([change], is_concerned, config)
        except (RejectedError, ServerFaultError):  # A forget must not depend on the server's model.
            self._apply([change], is_concerned, config, verbatim=True)

    def _apply(
        self,
        changes: Sequence[Change],
        is_concerned: Callable[[Document], bool],
        config: BankConfig,
        *,
        also: Sequence[Draft] = (),
        verbatim: bool = False,
    ) -> None:
        """A document is deleted only after a fresh look has shown that all it should keep is stored elsewhere."""
        sent: set[tuple[str, str]] = set()
        for _ in range(_MOST_ROUNDS):
            planner = self._planner(config)
            plans = [planner.for_session(self._settled(each.session, is_concerned), each) for each in changes]
            drafts = [draft for plan in plans for draft in plan.drafts if (draft.id, draft.content) not in sent]
            obsolete = [document for plan in plans for document in plan.obsolete]
            self._send([*drafts, *also], config, verbatim=verbatim)
            if not (drafts and obsolete):
                for document in obsolete:
                    self._store.delete(document)
                return
            sent |= {(draft.id, draft.content) for draft in drafts}
            also = ()
        raise UnavailableError("Another machine keeps changing the same session on Hindsight. It will be tried again.")

    def _settled(self, session: str | None, is_concerned: Callable[[Document], bool]) -> list[Document]:
        """The session's documents, once any other machine that has written to it has finished its running writes."""
        stored = list(filter(is_concerned, self._store.of_session(session)))
        others = {writer_of(document.operation) for document in stored if document.number} - {self._operations.writer}
        if self._operations.wait_for(others):
            return list(filter(is_concerned, self._store.of_session(session)))
        return stored

    def _send(self, drafts: Sequence[Draft], config: BankConfig, *, verbatim: bool) -> None:
        """An operation has one strategy. Notes go first, because they need no model and so are the quicker."""
        source = redact(self._settings.retain_context)
        as_written: list[dict[str, Any]] = []
        extracted: list[dict[str, Any]] = []
        for draft in drafts:
            items = as_written if verbatim or draft.records[0].kind == "note" else extracted
            items.append(to_item(draft, source))
        if as_written and define_verbatim_strategy(self._client, config):
            self._operations.write([item | {"strategy": VERBATIM_STRATEGY} for item in as_written])
        else:
            extracted += as_written
        if extracted:
            self._operations.write(extracted)

    def _planner(self, config: BankConfig) -> Planner:
        return Planner(self._store, self._operations, self._tagging, self._settings, config)


def by_session(records: Sequence[Record]) -> tuple[list[Record], dict[str, dict[str, Record]]]:
    """The records that get a document each, and the messages of each session by id. Of two copies, the later counts."""
    singles: list[Record] = []
    sessions: defaultdict[str, dict[str, Record]] = defaultdict(dict)
    for record in {record.id: storable(record) for record in records}.values():
        if record.kind == "turn" and record.session and not record.everywhere:
            sessions[record.session][record.id] = record
        else:
            singles.append(record)
    return singles, sessions
