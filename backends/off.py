"""The backend that keeps nothing."""

from collections.abc import Iterator, Sequence

from afterword._backend.contract import Backend
from afterword._records import Query, Record, Selector
from afterword._types import Answer, Hit


class OffBackend(Backend):
    """While this one is live, the core opens no store and starts no thread either."""

    stores_memories = False

    def retain(self, records: Sequence[Record]) -> None:
        pass

    def recall(self, query: Query) -> list[Hit]:
        return []

    def reflect(self, query: Query) -> Answer:
        return Answer("")

    def forget(self, selector: Selector) -> list[str]:
        return []

    def export(self) -> Iterator[Record]:
        return iter(())
