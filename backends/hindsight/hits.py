"""Turns the server's facts into hits."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from afterword._records import Record
from afterword._system import limits
from afterword._text.secrets import redact
from afterword._text.strings import shorten
from afterword._types import Hit
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.framing import unframe, without_labels
from afterword.backends.hindsight.store import as_one_record

_LONGEST_FACT_CHARS = 20_000
_STEM_CHARS = 5


def to_hits(facts: Iterable[Mapping[str, Any]], query: str) -> list[Hit]:
    """A bank that extracts nothing gives a whole part as one fact, which becomes a hit for each relevant message.

    The best message of every fact comes before the other messages of any, so that one part cannot fill the result.
    """
    best, others = [], []
    for fact in facts:
        first, *rest = (_to_hit(record, fact) for record in _records_of(fact, query))
        best.append(first)
        others += rest
    return best + others


def _records_of(fact: Mapping[str, Any], query: str) -> list[Record]:
    document, text = documents.from_fact(fact), str(fact["text"])
    if not document.number:
        return [replace(document.records[0], text=text)]
    if len(document.records) == 1:
        return [replace(document.records[0], text=without_labels(text))]
    by_digest = {documents.digest(each): each for each in unframe(text)}
    pairs = zip(document.records, document.digests, strict=True)
    if messages := [replace(record, text=by_digest[digest]) for record, digest in pairs if digest in by_digest]:
        return _relevant(messages, query)
    return [replace(as_one_record(document), text=without_labels(text))]


def _relevant(messages: Sequence[Record], query: str) -> list[Record]:
    """The messages that share words with the query, best first, and then the answers to them. All, if none does."""
    wanted = _stems(query)
    shared = [len(_stems(message.text) & wanted) for message in messages]
    matching = sorted((place for place, count in enumerate(shared) if count), key=lambda place: -shared[place])
    replies = [place + 1 for place in matching if place + 1 < len(messages) and "?" in messages[place].text]
    return [messages[place] for place in dict.fromkeys(matching + replies)] or list(messages)


def _stems(text: str) -> set[str]:
    """The starts of longer words, and pairs of characters in scripts that have no spaces."""
    return {word[:_STEM_CHARS] for word in re.findall(r"[\u3000-\u9fff]{2}|[^\W\u3000-\u9fff]{4,}|\d+", text.lower())}


def _to_hit(record: Record, fact: Mapping[str, Any]) -> Hit:
    """Other clients write to the same bank, and may not redact."""
    times = ((fact.get("metadata") or {}).get("at"), fact.get("mentioned_at"), fact.get("occurred_start"))
    return replace(
        record.as_hit(float((fact.get("scores") or {}).get("final") or 0)),
        id=record.id[: limits.LABEL_CHARS],
        text=shorten(redact(record.text[: 2 * _LONGEST_FACT_CHARS]).strip(), _LONGEST_FACT_CHARS),
        at=record.at if documents.first_time(*times) else None,
        superseded="superseded_by" in record.details,
    )
