"""Ask the server to recall and to reflect, and turn its facts into hits."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from afterword._records import Query, Record, has_metadata
from afterword._system import limits
from afterword._text.render import NOTHING_FOUND
from afterword._text.sanitize import Sanitizer, now
from afterword._text.strings import estimate_tokens, shorten, shorten_middle
from afterword._text.terms import share_of_terms, terms
from afterword._types import Answer, Hit
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.client import Client, read_config, set_missions
from afterword.backends.hindsight.documents import Document, unframe, without_labels
from afterword.backends.hindsight.marks import Ledger, Marks
from afterword.backends.hindsight.settings import HindsightSettings
from afterword.backends.hindsight.store import Store, as_one_record

_QUERY_TOKENS = 500  # The server keeps only the start of a longer query, and older ones refuse it.

_LONGEST_FACT_CHARS = 20_000
_CLOSE = 0.5  # With this share of a query's terms, a held message goes before the server's results.


class Search:
    def __init__(
        self, client: Client, store: Store, ledger: Ledger, settings: HindsightSettings, missions: Mapping[str, str]
    ) -> None:
        self._client, self._store, self._ledger, self._tagging = client, store, ledger, store.tagging
        self._settings, self._missions = settings, missions

    def recall(self, query: Query) -> list[Hit]:
        if not re.search(r"[^\W_]", query.text):  # The server refuses a query without a word.
            return []
        marks, held = self._ledger.latest, self._held(query.text)
        body = {
            "query": _shortened_query(query.text),
            "budget": query.budget,
            "max_tokens": query.max_tokens,
            "query_timestamp": now().isoformat(),
            "include": {"entities": None},
            **({"types": list(self._settings.recall_types)} if self._settings.recall_types else {}),
            **self._tagging.search_filter(query.where),
        }
        reply = self._client.request_if_found(
            "POST", "memories", "recall", json=body, timeout_ms=self._settings.recall_timeout_ms
        )
        facts = reply["results"] if reply is not None else []
        visible = (fact for fact in facts if self._tagging.is_visible(fact.get("tags")))
        hits = to_hits(
            (each for each in visible if self._store.is_of_user(documents.from_fact(each))), query.text, marks
        )
        close = [hit for share, hit in held if share >= _CLOSE]
        unique: dict[tuple[str, str], Hit] = {}  # While a document is being revised there are two copies.
        ordered = [*close, *hits, *(hit for share, hit in held if share < _CLOSE)]
        wanted = (
            hit for hit in ordered if _is_wanted(hit, query) and unique.setdefault((hit.id, hit.text), hit) is hit
        )
        return list(wanted)[: query.limit]

    def reflect(self, query: Query) -> Answer:
        config = read_config(self._client)
        if not config:  # Reflecting would create the bank, even that of a user who was erased.
            return Answer(NOTHING_FOUND)
        set_missions(self._client, config, self._missions)
        pattern = self._tagging.namesake_pattern()
        tags = [each["tag"] for each in self._client.pages("tags", params={"q": pattern})] if pattern else []
        body = {"query": query.text, "budget": query.budget, "include": {"facts": {}}}
        body |= self._tagging.search_filter(query.where, tags)
        reply = self._client.request("POST", "reflect", json=body, timeout_ms=self._settings.reflect_timeout_ms)
        facts = (reply.get("based_on") or {}).get("memories") or []
        return Answer(reply["text"], to_hits(facts, query.text, self._ledger.latest))

    def _held(self, query: str) -> list[tuple[float, Hit]]:
        """The held messages that have any of the query's terms, each with its share of them, the best first."""
        rows = self._store.rows(tags=[documents.HELD_TAG]) if self._tagging.scope.user else []
        found = []
        for message in self._store.read(reversed(rows)):
            if share := share_of_terms(query, message.text):
                hit = replace(message.as_hit(), superseded="superseded_by" in message.details)
                found.append((share, hit))
        return sorted(found, key=lambda each: -each[0])


def cut(text: str, length: int) -> str:
    """Other clients write to the bank too. The core would not recognise one of their secrets once it was cut in two."""
    return shorten(Sanitizer().redacted(text[: 2 * length]).strip(), length)


def _shortened_query(query: str) -> str:
    while estimate_tokens(query) > _QUERY_TOKENS:
        query = shorten_middle(query, len(query) * 9 // 10)
    return query


def _is_wanted(hit: Hit, query: Query) -> bool:
    if not has_metadata(hit.metadata, query.where):
        return False
    if not hit.at:
        return not (query.since or query.until)
    return not (query.since and hit.at < query.since) and not (query.until and hit.at >= query.until)


def to_hits(facts: Iterable[Mapping[str, Any]], query: str, marks: Marks) -> list[Hit]:
    """Turn the server's facts into hits.

    A bank that extracts nothing gives a whole part as one fact, which becomes a hit for each relevant message.

    The best message of every fact comes before the other messages of any, so that one part cannot fill the result.
    """
    best, others = list[Hit](), list[Hit]()
    for fact in facts:
        document = documents.from_fact(fact)
        records = _records_of(document, str(fact["text"]), query, {each.id for each in marks.live(document)})
        hits = [_to_hit(marks.marked(record, document), fact) for record in records]
        best += hits[:1]
        others += hits[1:]
    return best + others


def _records_of(document: Document, text: str, query: str, live: Collection[str]) -> list[Record]:
    """A document that has lost a record is about to be replaced. Any fact that was extracted from it may hold that."""
    by_digest = {documents.digest(each): each for each in unframe(text)} if document.number else {}
    pairs = zip(document.records, document.digests, strict=False)
    if messages := [replace(record, text=by_digest[digest]) for record, digest in pairs if digest in by_digest]:
        return [each for each in _relevant(messages, query) if each.id in live]
    if len(live) < len(document.records):
        return []
    record = as_one_record(document) if len(document.records) > 1 else document.records[0]
    return [replace(record, text=without_labels(text) if document.number else text)]


def _relevant(messages: Sequence[Record], query: str) -> list[Record]:
    """The messages that share terms with the query, best first, and then the answers to them. All, if none does.

    A term counts for less the more of the messages have it.
    """
    wanted = set(terms(query))
    shared = [wanted.intersection(terms(message.text)) for message in messages]
    uses = Counter(term for own in shared for term in own)
    scores = {place: sum(1 / uses[term] for term in own) for place, own in enumerate(shared) if own}
    matching = sorted(scores, key=lambda place: -scores[place])
    replies = [place + 1 for place in matching if place + 1 < len(messages) and "?" in messages[place].text]
    return [messages[place] for place in dict.fromkeys(matching + replies)] or list(messages)


def _to_hit(record: Record, fact: Mapping[str, Any]) -> Hit:
    times = ((fact.get("metadata") or {}).get("at"), fact.get("mentioned_at"), fact.get("occurred_start"))
    return replace(
        record.as_hit(float((fact.get("scores") or {}).get("final") or 0)),
        id=record.id[: limits.LABEL_CHARS],
        text=cut(record.text, _LONGEST_FACT_CHARS),
        at=record.at if documents.first_time(*times) else None,
        superseded="superseded_by" in record.details,
    )
