"""Lists and looks up the entries of a bank."""

from dataclasses import replace

from afterword._backend.entries import messages_around
from afterword._records import Listing, Record, record_to_entry
from afterword._types import Entry
from afterword.backends.hindsight.store import Store, as_one_record, in_order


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
    return replace(record_to_entry(record), before=entries(before), after=entries(after))
