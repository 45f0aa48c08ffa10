"""Lists and looks up the entries and the sessions of a bank."""

from dataclasses import replace
from datetime import datetime

from afterword._backend.entries import messages_around
from afterword._backend.sessions import sessions_in
from afterword._records import Listing, Record, record_to_entry
from afterword._text.sanitize import now
from afterword._text.secrets import redact
from afterword._types import Entry, SessionInfo
from afterword.backends.hindsight.connection import Connection
from afterword.backends.hindsight.documents import FACT_ID, first_time
from afterword.backends.hindsight.store import Store, as_one_record, in_order

_MOST_SOURCES = 10  # of an observation, since each takes two requests


def list_entries(store: Store, listing: Listing) -> list[Entry]:
    """The page is chosen from the documents' metadata, so only its own texts are fetched."""
    by_id = {each.record.id: each for each in in_order(store.visible())}
    page = listing.page(record_to_entry(each.record) for each in by_id.values())
    return list(map(record_to_entry, store.read(by_id[entry.id] for entry in page)))


def get_entry(store: Store, id: str, context: int) -> Entry | None:
    """The id of an extracted fact gives all the messages that forgetting it would remove."""
    listed = store.visible()
    by_id = {each.record.id: each for each in in_order(listed)}
    part = next((document for document in listed if document.group_id == id), None)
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


def get_observation(connection: Connection, id: str) -> Entry | None:
    """The server derives an observation from facts, so it has no document. Its sources are those facts."""

    def fetch(fact_id: str) -> Entry | None:
        fact = connection.client.request_if_found("GET", "memories", fact_id)
        if not (fact and fact.get("id") == fact_id and connection.tagging.is_visible(fact.get("tags"))):
            return None
        document = connection.store.find(fact["document_id"]) if fact.get("document_id") else None
        text = redact(str(fact.get("text") or ""))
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
    by_id = {each.record.id: each for each in in_order(store.visible())}

    def text_of(message: Record) -> str:
        return "".join(record.text for record in store.read([by_id[message.id]]))

    return sessions_in((each.record for each in by_id.values()), listing, text_of)


def find_ids(store: Store, start: str) -> dict[str, datetime]:
    listed = store.visible()
    records = [record for document in listed for record in document.records]
    records += [as_one_record(document) for document in listed if document.group_id]
    return {record.id: record.at for record in records if record.id.startswith(start)}


def find_session_ids(store: Store, start: str) -> dict[str, datetime]:
    records = (each.record for each in in_order(store.visible()))
    return {each.session: each.at for each in records if each.session and each.session.startswith(start)}
