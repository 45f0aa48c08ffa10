"""Retain, recall, reflect, forget and export against one Hindsight bank."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from afterword._backend.arguments import BackendContext
from afterword._backend.contract import Backend
from afterword._backend.entries import messages_around
from afterword._errors import RejectedError, UnavailableError
from afterword._records import Query, Record, Selector, record_to_entry
from afterword._text.sanitize import Sanitizer, now
from afterword._text.secrets import redact
from afterword._text.strings import estimate_tokens, one_line, plural, shorten, shorten_middle
from afterword._types import Answer, Check, Entry, Hit
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.banks import Bank, bank_for, project_tags
from afterword.backends.hindsight.settings import HindsightSettings

if TYPE_CHECKING:
    from afterword.backends.hindsight.client import Client

_QUERY_TOKENS = 500  # The server keeps only the start of a longer query, and older ones refuse it.
_LONGEST_FACT_CHARS = 20_000
_STATUS_TIMEOUT_MS = 2000
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.03, 1.0


class HindsightBackend(Backend):
    settings_class = HindsightSettings

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._settings: HindsightSettings = context.settings
        self._scope = context.scope
        if context.address:
            self._bank = Bank(**context.address)
        else:
            self._bank = bank_for(self._settings, self._scope, context.origins)
        self.address = asdict(self._bank)
        self._tags = project_tags(self._scope) if self._bank.tagged else []
        self._mission_sent = False
        self._operations: dict[Record, str] = {}  # by record, the id of the server operation that is storing it
        self._interrupted = threading.Event()

    def retain(self, records: Sequence[Record]) -> None:
        self._send_missions()
        if fresh := [record for record in records if record not in self._operations]:
            items = [documents.to_item(record, self._scope, self._tags, self._settings) for record in fresh]
            body = {"items": list({item["document_id"]: item for item in items}.values()), "async": True}
            reply = self._client.request("POST", "memories", json=body, timeout_ms=self._settings.retain_timeout_ms)
            self._operations |= dict.fromkeys(fresh, reply.get("operation_id") or "")
        for operation in {self._operations[record] for record in records}:
            outcome = self._outcome(operation) if operation else {"status": "completed"}
            self._operations = {record: each for record, each in self._operations.items() if each != operation}
            if outcome["status"] == "failed":
                cause = shorten(one_line(redact(str(outcome.get("error_message")))), 200)
                raise RejectedError(f"Hindsight failed to process it ({cause}). `afterword sync` sends it again.")
            if outcome["status"] != "completed":
                raise UnavailableError(
                    f"Hindsight's operation ended as {outcome['status']}, so the writes will be sent again."
                )

    def recall(self, query: Query) -> list[Hit]:
        if not re.search(r"[^\W_]", query.text):  # The server refuses a query without a word.
            return []
        body = {
            "query": _shortened_query(query.text),
            "budget": query.budget,
            "max_tokens": query.max_tokens,
            "query_timestamp": now().isoformat(),
            "include": {"entities": None},
            **({"types": list(self._settings.recall_types)} if self._settings.recall_types else {}),
            **self._tag_filter(),
        }
        reply = self._client.request_if_found(
            "POST", "memories", "recall", json=body, timeout_ms=self._settings.recall_timeout_ms
        )
        facts = reply["results"] if reply is not None else []
        hits = (documents.to_hit(fact) for fact in facts)
        return [_redacted(hit) for hit in hits if _is_in_time_range(hit, query)][: query.limit]

    def reflect(self, query: Query) -> Answer:
        self._send_missions()
        body = {"query": query.text, "budget": query.budget, "include": {"facts": {}}, **self._tag_filter()}
        reply = self._client.request("POST", "reflect", json=body, timeout_ms=self._settings.reflect_timeout_ms)
        facts = (reply.get("based_on") or {}).get("memories") or []
        return Answer(redact(reply["text"]), [_redacted(documents.to_hit(fact)) for fact in facts])

    def forget(self, selector: Selector) -> list[str]:
        self._wait_for_writes()
        self._operations = {record: each for record, each in self._operations.items() if not selector.matches(record)}
        selected = list(self._selected(selector))
        # The notes go first, so that they are still found if this is interrupted and tried again.
        for note in self._notes_made_from(selected):
            self._delete(note)
        return [documents.to_record(document, "").id for document in selected if self._delete(document)]

    def export(self) -> Iterator[Record]:
        return self._fetch_records(self._documents_in_order())

    def get_entry(self, id: str, context: int) -> Entry | None:
        """Unlike the default, this fetches only the documents that it returns."""
        record = next(self._fetch_records(self._documents_with_id(id)), None)
        if not record:
            return None
        listed = self._documents_in_order(documents.session_part(record.session)) if record.session and context else []
        by_record = {documents.to_record(document, ""): document for document in listed}

        def entries(records: list[Record]) -> tuple[Entry, ...]:
            return tuple(map(record_to_entry, self._fetch_records(by_record[each] for each in records)))

        before, after = messages_around(record, by_record, context)
        return replace(record_to_entry(record), before=entries(before), after=entries(after))

    def briefing(self) -> str:
        """The bank's mental models that are tagged for this project or have no tags."""
        if not self._settings.mental_models_enabled:
            return ""
        models = self._client.pages("mental-models", detail="content", timeout_ms=self._settings.recall_timeout_ms)
        shown = sorted(
            (model["name"], model["content"]) for model in models if model.get("content") and self._is_visible(model)
        )
        text = "\n\n".join(f"### {one_line(name)}\n{content.strip()}" for name, content in shown)
        return shorten(redact(text), self._settings.mental_model_max_render_chars)

    def status(self) -> dict[str, str]:
        listing = self._client.request_if_found("GET", "documents", params={"limit": 1}, timeout_ms=_STATUS_TIMEOUT_MS)
        stored = f"{plural(listing['total'], 'document')} in the bank" if listing else "nothing yet"
        return {
            "server": self._bank.url,
            "bank": self._bank.id,
            "tags": ", ".join(self._tags) or "none",
            "stored": stored,
        }

    def check_health(self, repair: bool) -> list[Check]:
        """A repair stores this project's documents again if today's rules find a secret in them."""
        if not repair:
            return []
        sanitizer, timeout_ms = Sanitizer(self.context.secrets), self._settings.request_timeout_ms
        ours = (*documents.owners(self._scope), documents.shared_owner())
        altered = 0
        for document in self._documents_in_order():
            if document["id"].startswith(ours):
                whole = self._client.request_if_found("GET", "documents", document["id"], timeout_ms=timeout_ms) or {}
                stored = documents.to_record(document | whole, whole.get("original_text") or "")
                cleaned = sanitizer.redacted_again(stored)
                if cleaned != stored:
                    self.retain([cleaned])
                    if documents.document_id(cleaned, self._scope) != document["id"]:  # The project has a remote now.
                        self._delete(document)
                    altered += 1
        return [Check("redaction", "ok", f"Removed secrets from {plural(altered, 'document')}.")]

    def import_dependencies(self) -> None:
        _ = self._client

    def stop_waiting(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        if client := self.__dict__.pop("_client", None):
            client.close()

    @cached_property
    def _client(self) -> Client:
        from afterword.backends.hindsight.client import Client

        # Writes may be queued for an earlier URL, and today's token is not for that server.
        token = self._settings.api_token if self._bank.url == self._settings.api_url.rstrip("/") else None
        return Client(self._bank, token, debug=self._settings.debug)

    def _tag_filter(self) -> dict[str, Any]:
        """`any` also matches untagged memories, which is where global notes are."""
        return {"tags": self._tags, "tags_match": "any"} if self._tags else {}

    def _is_visible(self, item: dict[str, Any]) -> bool:
        if not self._tags or not item.get("tags"):
            return True
        return bool(set(item["tags"]) & set(self._tags))

    def _documents(self, containing: str = "") -> Iterator[dict[str, Any]]:
        wanted = self._tag_filter() | ({"q": containing} if containing else {})
        return self._client.pages("documents", timeout_ms=self._settings.request_timeout_ms, **wanted)

    def _documents_with_id(self, id: str) -> Iterator[dict[str, Any]]:
        """`id` is either the id of one of our records or the id of another client's document."""
        part = documents.record_part(id)
        yield from (each for each in self._documents(part) if each["id"].endswith(part) and self._is_visible(each))
        yield from (each for each in self._documents(id) if each["id"] == id and self._is_visible(each))

    def _documents_in_order(self, containing: str = "") -> list[dict[str, Any]]:
        listed = {document["id"]: document for document in self._documents(containing) if self._is_visible(document)}
        return sorted(listed.values(), key=lambda each: (documents.to_record(each, "").at, each.get("created_at", "")))

    def _fetch_records(self, listed: Iterable[dict[str, Any]]) -> Iterator[Record]:
        """A listing leaves out the text, so each document takes a request of its own."""
        timeout_ms = self._settings.request_timeout_ms
        for document in listed:
            whole = self._client.request_if_found("GET", "documents", document["id"], timeout_ms=timeout_ms)
            if whole and (text := redact(whole.get("original_text") or "").strip()):
                yield documents.to_record(document | whole, text)

    def _selected(self, selector: Selector) -> Iterator[dict[str, Any]]:
        """Only what this project wrote is deleted in bulk, even from a bank that others share."""
        own = tuple(documents.owners(self._scope))
        if selector.id:
            yield from self._documents_with_id(selector.id)
            return
        for document in self._documents():
            is_own = document["id"].startswith(own) or set(document.get("tags") or ()) & set(self._tags)
            may_be_global_from_session = selector.session and document["id"].startswith(documents.shared_owner())
            if (is_own or may_be_global_from_session) and selector.matches(documents.to_record(document, "")):
                yield document

    def _notes_made_from(self, sources: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Such notes come from a carry or an import. Those among `sources` themselves are left out."""
        ids = {documents.to_record(each, "").id for each in sources}
        notes = self._documents(documents.session_part(None)) if ids else ()
        own = (each for each in notes if each["id"].startswith(tuple(documents.owners(self._scope))))
        records = ((each, documents.to_record(each, "")) for each in own)
        return [each for each, note in records if note.id not in ids and ids & set(note.details.get("sources", ()))]

    def _delete(self, document: dict[str, Any]) -> bool:
        timeout_ms = self._settings.request_timeout_ms
        return bool(self._client.request_if_found("DELETE", "documents", document["id"], timeout_ms=timeout_ms))

    def _send_missions(self) -> None:
        """Send only the missions that are configured here, so that those set by the bank's owner are not erased."""
        missions = {"reflect_mission": self._settings.bank_mission, "retain_mission": self._settings.retain_mission}
        body = {name: redact(text) for name, text in missions.items() if text}
        if body and not self._mission_sent and not self.context.address:
            try:
                self._client.request("PUT", json=body, timeout_ms=self._settings.request_timeout_ms)
            except RejectedError as error:  # The settings are at fault, so the queued writes must not be rejected.
                raise UnavailableError(f"{error} Check hindsight.bankMission.", needs_fix=True) from error
            self._mission_sent = True

    def _outcome(self, operation: str) -> dict[str, Any]:
        for _ in self._polls():
            outcome = self._client.request_if_found(
                "GET", "operations", operation, timeout_ms=self._settings.request_timeout_ms
            )
            if not outcome or outcome["status"] not in ("pending", "processing"):
                return outcome or {"status": "not_found"}
        raise UnavailableError("Hindsight has the writes but is still processing them (hindsight.retainTimeoutMs).")

    def _wait_for_writes(self) -> None:
        """Wait for the server to finish all writes.

        A write that a killed process left running could otherwise bring back what is being forgotten.
        """
        for _ in self._polls():
            if not any(self._has_writes(status) for status in ("pending", "processing")):
                return
        raise UnavailableError("Hindsight is still processing writes, so nothing was forgotten. Try again.")

    def _has_writes(self, status: str) -> bool:
        params = {"status": status, "type": "retain", "limit": 1}
        listing = self._client.request_if_found(
            "GET", "operations", params=params, timeout_ms=self._settings.request_timeout_ms
        )
        return bool(listing and listing.get("operations"))

    def _polls(self) -> Iterator[None]:
        """Yield once for each poll, with a growing pause in between, until the retain timeout or an interruption."""
        deadline, pause = time.monotonic() + self._settings.retain_timeout_ms / 1000, _FIRST_POLL_SECONDS
        yield
        while time.monotonic() < deadline and not self._interrupted.wait(pause):
            pause = min(pause * 1.3, _LONGEST_POLL_SECONDS)
            yield


def _shortened_query(query: str) -> str:
    while estimate_tokens(query) > _QUERY_TOKENS:
        query = shorten_middle(query, len(query) * 9 // 10)
    return query


def _is_in_time_range(hit: Hit, query: Query) -> bool:
    if not hit.at:
        return not (query.since or query.until)
    return not (query.since and hit.at < query.since) and not (query.until and hit.at >= query.until)


def _redacted(hit: Hit) -> Hit:
    """Other clients write to the same bank, and may not redact."""
    return replace(hit, text=shorten(redact(hit.text[: 2 * _LONGEST_FACT_CHARS]), _LONGEST_FACT_CHARS))
