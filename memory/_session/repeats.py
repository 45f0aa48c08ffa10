"""Knows what a model has been told already.

Text is compared sentence by sentence, through hashes. So a fact is known again under another id, or as a quotation in
the briefing, and what was injected need not be kept in order to compare with it.
"""

import re
from collections.abc import Iterable, Sequence

from afterword._outbox.injections import Injection
from afterword._records import GROUP_PREFIX
from afterword._text.strings import fingerprint, one_line, printable
from afterword._types import Hit

_HASH_CHARS = 12
# Quotation marks and brackets end a sentence too, because the briefing puts them around quotations and dates.
_SENTENCE_END = r"[.!?] |[“”()…。！？]"
_MARKUP = " .!?,;:-*#>`\"'"
_ITEM_START = r"\n+(?=\S)"  # An indented line belongs to the line above it.


class Told:
    """`earlier` is what the conversation's history holds, and `system_prompt` is the model's current one."""

    def __init__(self, earlier: Iterable[Injection] = (), system_prompt: str = "") -> None:
        self._system_prompt = one_line(system_prompt)
        self._hashes = set(of_briefing(system_prompt).hashes)
        self._ids: set[str | None] = set()
        for injection in earlier:
            self.add(injection)

    def add(self, injection: Injection) -> None:
        self._hashes |= injection.hashes
        self._ids.add(injection.id)

    def is_new(self, hit: Hit) -> bool:
        """Another passage of the same message is a repeat too. The model has its id, and can ask for the rest."""
        has_id = hit.id in self._ids or f" id {hit.id})" in self._system_prompt
        if has_id and not hit.id.startswith(GROUP_PREFIX):  # Unrelated facts may have come from one group of messages.
            return False
        return not (_sentences(hit.text) <= self._hashes or one_line(hit.text) in self._system_prompt)

    def take_new(self, hits: Sequence[Hit]) -> list[Hit]:
        """The hits that say something new. Their words count as told from here on, so none repeats another."""
        new = []
        for hit in hits:
            if self.is_new(hit):
                new.append(hit)
                self._hashes |= _sentences(hit.text)
        return new

    def new_part(self, briefing: str) -> str:
        """The items of a briefing that no earlier one had, under their headings."""
        items = _items(briefing)
        if self._hashes.isdisjoint(map(_item_hash, items)):
            return briefing
        kept, heading = [], ""
        for item in items:
            if item.startswith("#"):
                heading = f"\n{item}\n"
            elif _item_hash(item) not in self._hashes:
                kept.append(heading + item)
                heading = ""
        return "\n".join(kept).strip()


def of_hit(hit: Hit) -> Injection:
    return Injection(hit.id, _sentences(hit.text))


def of_briefing(text: str) -> Injection:
    hashes: set[str] = set()
    for item in _items(text):
        hashes |= {_item_hash(item), *_sentences(item)}
    return Injection(None, frozenset(hashes))


def _items(text: str) -> list[str]:
    return re.split(_ITEM_START, text.strip()) if text.strip() else []


def _item_hash(item: str) -> str:
    return fingerprint("item", _comparable(item), length=_HASH_CHARS)


def _sentences(text: str) -> frozenset[str]:
    parts = (part.strip(_MARKUP) for part in re.split(_SENTENCE_END, _comparable(text)))
    return frozenset(fingerprint(part, length=_HASH_CHARS) for part in parts if part)


def _comparable(text: str) -> str:
    """A fence drops control characters, and escapes what looks like its own tag."""
    return one_line(printable(text)).casefold().replace("&lt;", "<")
