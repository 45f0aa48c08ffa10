"""List, read and delete the documents of one bank, and look up the entries and sessions in them."""

import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import chain, groupby
from typing import Any

from cachetools import LRUCache, cached

from afterword._backend.entries import messages_around, sessions_in
from afterword._errors import UnavailableError
from afterword._records import Listing, Record, record_to_entry
from afterword._system.threads import in_parallel
from afterword._text.sanitize import now
from afterword._text.strings import slug
from afterword._types import Entry, SessionInfo
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.documents import FACT_ID, Document, Draft, Tagging, first_time, speakers_in, unframe
from afterword.backends.hindsight.marks import Ledger, Marks

log = logging.getLogger("afterword.hindsight")

_CACHED_CHARS = 400_000
_MOST_LOOKS = 8
_MOST_SOURCES = 10  # of an observation, since each takes two requests


class ReplacedError(UnavailableError):
    """A document that was listed a moment ago is gone, as it is once another machine has revised it."""


@dataclass(frozen=True)
class Stored:
    """A record without its text, and the document that has the text."""

    record: Record
    document: Document


class Store:
    def __init__(self, client: Client, tagging: Tagging, ledger: Ledger) -> None:
        self._client, self.tagging, self._ledger = client, tagging, ledger
        self._keys = set(documents.project_keys(tagging.scope))
        self._has_warned_of_missing_text = False
        cache: LRUCache[Any, dict[str, Record]] = LRUCache(_CACHED_CHARS, _size)
        self._texts = cached(cache, lambda each: (each.id, each.updated_at), threading.Lock())(self._records_in)

    def visible(
        self, containing: str = "", tags: Sequence[str] = (), timeout_ms: float | None = None
    ) -> list[Document]:
        """The documents that this project sees, or those whose id has `containing` in it and that have all `tags`."""
        params = {"tags": tags, "tags_match": "all_strict"} if tags else self.tagging.listing_filter()
        listed = self._client.documents(params | ({"q": containing} if containing else {}), timeout_ms=timeout_ms)
        # The server also searches the documents' texts.
        found = (documents.from_listing(each) for each in listed if containing in each["id"])
        return [each for each in found if self.tagging.is_visible(each.tags.names) and self.is_of_user(each)]

    def rows(self, containing: str = "", tags: Sequence[str] = ()) -> list[Stored]:
        """The records of the visible documents, as the marks have left them."""
        marks = self._ledger.latest
        rows = in_order(self.visible(containing, tags), marks)
        # Before format 3, only the machine that made a correction knew of it.
        older = (each for each in rows if each.document.is_ours and not each.document.generation)
        marks = self._ledger.add_corrections(
            (each.record, each.document.asked_at[0], each.document.projects) for each in older
        )
        return [Stored(marks.marked(each.record, each.document), each.document) for each in rows]

    def of_session(self, session: str | None, project: str, wanted: Collection[Record]) -> list[Document]:
        """A project's documents of a session, the highest rank first. Without one, they need only hold the `wanted`."""
        is_one = session is None and len(wanted) == 1
        listed = self.visible(documents.record_segment(*wanted) if is_one else documents.session_segment(session))
        ours = (each for each in listed if each.is_ours and self.project_of(each) == project)
        return sorted(ours, key=lambda document: document.rank, reverse=True)

    def find(self, id: str) -> Document | None:
        found = self._client.request_if_found("GET", "documents", id)
        return documents.from_listing(found) if found else None

    def project_of(self, document: Document) -> str:
        """The key of the project that one of our documents is from. Empty for this one, or a global note of none."""
        return (
            ""
            if self._keys & document.projects
            else document.origin.get("project") or min(document.projects, default="")
        )

    def is_own(self, document: Document) -> bool:
        """Whether Afterword wrote it for this project."""
        return document.is_ours and not (document.is_global or self.project_of(document))

    def is_of_user(self, document: Document) -> bool:
        """A bank's name cannot prove whose it is, since `a::b` may be user b's or project b's."""
        scope = self.tagging.scope
        if document.operation:
            return document.user_mark == documents.user_mark(scope)
        # Format 1 left no mark. With documents of a project named b, the bank is taken for that project's.
        names = {key.rpartition("-")[0] for key in document.projects} if document.is_ours and scope.user else set()
        return self._client.bank.id.count("::") != 1 or slug(scope.user or "") not in names - {slug(scope.name)}

    def load(self, document: Document) -> Draft | None:
        """The document as it was sent, so that it can be changed. None if its messages cannot be recovered."""
        return _as_draft(self._whole(document))

    def read(self, wanted: Iterable[Stored]) -> Iterator[Record]:
        """The records with their texts. A listing leaves those out, so each document takes a request of its own."""
        runs = (list(run) for _, run in groupby(wanted, key=lambda each: each.document))
        return chain.from_iterable(in_parallel(partial(self._with_texts, run) for run in runs))

    def export(self) -> Iterator[Record]:
        return self.read(self.rows())

    def delete(self, document: Document) -> bool:
        return bool(self._client.request_if_found("DELETE", "documents", document.id))

    def _with_texts(self, run: Sequence[Stored], looks: int = _MOST_LOOKS) -> list[Record]:
        try:
            texts = [(each.record, self._texts(each.document).get(each.record.id)) for each in run]
        except ReplacedError:
            if not looks:
                raise
            ids, segment = (
                {each.record.id for each in run},
                documents.session_segment(documents.filed_under(run[0].record)),
            )
            return self._with_texts([each for each in self.rows(segment) if each.record.id in ids], looks - 1)
        return [
            replace(row if row.id == found.id else found, text=found.text.strip())
            for row, found in texts
            if found and found.text.strip()
        ]

    def _whole(self, document: Document) -> dict[str, Any]:
        if not (whole := self._client.request_if_found("GET", "documents", document.id)):
            raise ReplacedError("Another machine keeps changing the same session on Hindsight. Try again.")
        return whole

    def _records_in(self, listed: Document) -> dict[str, Record]:
        whole = self._whole(listed)
        if draft := _as_draft(whole):
            return {record.id: record for record in draft.records}
        document = documents.from_listing(whole)
        first, text = document.records[0], whole.get("original_text") or self._facts_of(document)
        if len(document.records) == 1:
            return {first.id: replace(first, text=text)}
        return {first.id: replace(as_one_record(document), text=text)}

    def _facts_of(self, document: Document) -> str:
        if not self._has_warned_of_missing_text:
            self._has_warned_of_missing_text = True
            log.warning(
                "The bank %s keeps no original text (store_document_text), so the facts that Hindsight extracted are "
                "given instead. A message that had none is left out.",
                self._client.bank.id,
            )
        facts = self._client.pages("memories", "list", params={"document_id": document.id})
        return "\n".join(fact["text"] for fact in sorted(facts, key=lambda fact: fact.get("mentioned_at") or ""))


def in_order(listed: Iterable[Document], marks: Marks) -> list[Stored]:
    """Each record that is left, once, oldest first. While a document is being revised there are two copies."""
    by_id = {}
    for document in sorted(listed, key=lambda document: document.rank):
        for position, record in enumerate(marks.live(document)):
            by_id[record.id] = (record.at, document.number, position, document.created_at), Stored(record, document)
    return [stored for _, stored in sorted(by_id.values(), key=lambda pair: pair[0])]


def _size(records: Mapping[str, Record]) -> int:
    return 1 + sum(len(record.text) for record in records.values())


def as_one_record(part: Document) -> Record:
    """Make one record that stands for a whole part. It has the latest time, so it is recent while any message is."""
    speakers = " and ".join(dict.fromkeys(record.speaker or "unknown" for record in part.records))
    last = max(part.records, key=lambda record: record.at)
    details = {"metadata": last.metadata} if last.metadata else {}
    return replace(last, id=part.group_id or part.id, speaker=speakers, ref=None, details=details)


def _as_draft(whole: dict[str, Any]) -> Draft | None:
    document = documents.from_listing(whole)
    text = whole["document_metadata"]["held"] if document.is_held else whole.get("original_text")
    if not text:
        return None
    texts = unframe(text) if document.number else [text]
    if len(texts) != len(document.records):
        return None
    quoted: tuple[Record, ...] = ()
    context = (whole.get("retain_params") or {}).get("context") or ""
    with suppress(ValueError):  # A quotation that does not match its ids is dropped.
        quoted = tuple(
            replace(document.records[0], id=id, speaker=speaker, text=quote)
            for id, speaker, quote in zip(document.quoted, speakers_in(context), unframe(context), strict=True)
        )
    return Draft(
        id=document.id,
        records=tuple(replace(record, text=text) for record, text in zip(document.records, texts, strict=True)),
        tags=document.tags,
        user_mark=document.user_mark,
        origin=document.origin,
        asked_at=dict(zip(document.ids, document.asked_at, strict=True)),
        generation=document.generation,
        is_held=document.is_held,
        number=document.number,
        quoted=quoted,
    )


def list_entries(store: Store, listing: Listing) -> list[Entry]:
    """The page is chosen from the documents' metadata, so only its own texts are fetched."""
    by_id = {each.record.id: each for each in store.rows(tags=documents.metadata_tags(listing.where))}
    page = listing.page(record_to_entry(each.record) for each in by_id.values())
    return list(map(record_to_entry, store.read(by_id[entry.id] for entry in page)))


def get_entry(store: Store, id: str, context: int) -> Entry | None:
    """The id of an extracted fact gives all the messages that forgetting it would remove."""
    by_id = {each.record.id: each for each in store.rows()}
    part = next((each.document for each in by_id.values() if each.document.group_id == id), None)
    records = list(store.read(by_id[each] for each in (part.ids if part else [id]) if each in by_id))
    if not records:
        return None

    def entries(messages: list[Record]) -> tuple[Entry, ...]:
        return tuple(map(record_to_entry, store.read(by_id[each.id] for each in messages)))

    everything = [each.record for each in by_id.values()]
    before, _ = messages_around(records[0], everything, context)
    _, after = messages_around(records[-1], everything, context)
    record = records[0]
    if part:
        record = replace(as_one_record(part), text="\n\n".join(f"{each.speaker}: {each.text}" for each in records))
    sources = [each for each in everything if each.id in record.details.get("sources", ())]
    return replace(record_to_entry(record), before=entries(before), after=entries(after), sources=entries(sources))


def get_observation(client: Client, store: Store, id: str) -> Entry | None:
    """The server derives an observation from facts, so it has no document. Its sources are those facts."""

    def fetch(fact_id: str) -> Entry | None:
        fact = client.request_if_found("GET", "memories", fact_id)
        if not (fact and fact.get("id") == fact_id and store.tagging.is_visible(fact.get("tags"))):
            return None
        document = store.find(fact["document_id"]) if fact.get("document_id") else None
        text = str(fact.get("text") or "")
        if document:
            record = as_one_record(document) if len(document.records) > 1 else document.records[0]
            return record_to_entry(replace(record, text=text))
        source_ids = (fact.get("source_memory_ids") or [])[:_MOST_SOURCES] if fact_id == id else []
        at = first_time(fact.get("mentioned_at"), fact.get("date")) or now()
        return Entry(
            id=fact_id, kind="observation", text=text, at=at, sources=tuple(filter(None, map(fetch, source_ids)))
        )

    return fetch(id) if FACT_ID.fullmatch(id) else None


def list_sessions(store: Store, listing: Listing) -> list[SessionInfo]:
    by_id = {each.record.id: each for each in store.rows()}

    def text_of(message: Record) -> str:
        return "".join(record.text for record in store.read([by_id[message.id]]))

    return sessions_in((each.record for each in by_id.values()), listing, text_of)


def find_ids(store: Store, start: str) -> dict[str, datetime]:
    rows = store.rows()
    records = [each.record for each in rows]
    records += [as_one_record(document) for document in {each.document for each in rows} if document.group_id]
    return {record.id: record.at for record in records if record.id.startswith(start)}


def find_session_ids(store: Store, start: str) -> dict[str, datetime]:
    records = (each.record for each in store.rows())
    return {each.session: each.at for each in records if each.session and each.session.startswith(start)}
