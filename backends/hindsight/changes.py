"""What is to happen to the messages of one session: some are stored or replaced, and some forgotten."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from afterword._records import Record
from afterword.backends.hindsight.documents import Document


@dataclass(frozen=True)
class Change:
    """`records` are by id. `forgotten` may also name records of other sessions."""

    session: str | None
    records: Mapping[str, Record] = field(default_factory=dict)
    forgotten: Collection[str] = frozenset()
    #: True if one of this session's messages is forgotten, and so its title must go too.
    hides_title: bool = False

    def applied_to(self, record: Record) -> Record:
        """The stored record as it should be from now on."""
        if new := self.records.get(record.id):
            return new
        if not (self.forgotten and record.details.get("attached")):
            return record
        kept = [self._without_title(each) for each in record.details["attached"] if not self._is_forgotten(each)]
        details = {name: value for name, value in {**record.details, "attached": kept}.items() if value}
        return replace(record, details=details)

    def removes_from(self, document: Document) -> bool:
        has_forgotten = any(id in self.forgotten for id in (*document.ids, *document.quoted))
        return has_forgotten or any(self.applied_to(each) != each for each in document.records)

    def _is_forgotten(self, attached: Mapping[str, Any]) -> bool:
        sources = (attached.get("details") or {}).get("sources", ())
        return attached["kind"] == "note" and any(id in self.forgotten for id in (attached["id"], *sources))

    def _without_title(self, attached: Mapping[str, Any]) -> Mapping[str, Any]:
        facts = attached.get("details") or {}
        if not (self.hides_title and attached["kind"] == "session" and facts.keys() & {"title", "branch"}):
            return attached
        kept = {name: value for name, value in facts.items() if name not in ("title", "branch")}
        return {**attached, "details": kept | {"hide_title": True}}
