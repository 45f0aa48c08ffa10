"""A stand-in for Hindsight behind respx, for faults that a real server cannot be made to produce on demand."""

import hashlib
import json
import re
import threading
import time
import uuid
from collections import defaultdict
from datetime import UTC, datetime
from urllib.parse import unquote

import httpx

from support.hindsight_documents import messages_in

URL = "http://127.0.0.1:9"
TOKEN = "fake-token-5d41402abc4b"


class FakeHindsight:
    """`fault` may return a response, or raise, in place of the usual reply."""

    def __init__(self):
        self.banks = defaultdict(dict)
        self.directives = defaultdict(dict)
        self.requests = []
        self.mental_models = []
        self.config = {"retain_strategies": None}
        self.fault = lambda request: None
        self._lock = threading.Lock()

    def texts(self, bank="afterword"):
        return [text for text, _ in self.messages(bank)]

    def messages(self, bank="afterword"):
        """The text and the session of each message and note."""
        with self._lock:
            items = list(self.banks[bank].values())
        return [
            (text, item["metadata"].get("session_id"))
            for item in items
            for text in messages_in(item["document_id"], item["content"], item["metadata"])
        ]

    def bodies(self, suffix):
        return [
            json.loads(request.content)
            for request in self.requests
            if request.url.path.endswith(suffix) and request.content
        ]

    def go_down(self):
        def refuse(request):
            raise httpx.ConnectError("Connection refused")

        self.fault = refuse

    def come_up(self):
        self.fault = lambda request: None

    def __call__(self, request):
        self.requests.append(request)
        if response := self.fault(request):
            return response
        if request.url.path == "/v1/default/banks":
            return httpx.Response(200, json={"banks": [{"bank_id": name} for name in list(self.banks)]})
        bank, _, route = (
            request.url.raw_path.decode().partition("?")[0].removeprefix("/v1/default/banks/").partition("/")
        )
        with self._lock:
            if request.method == "DELETE" and not route:
                self.banks.pop(unquote(bank), None)
                return httpx.Response(200, json={"success": True})
            if route.startswith("directives"):
                return self._answer_directives(request, self.directives[unquote(bank)], route.partition("/")[2])
            if request.method == "POST" and route == "memories":
                self.banks.setdefault(unquote(bank), {})
            return self._answer(request, self.banks.get(unquote(bank), {}), unquote(route))

    def _answer_directives(self, request, directives, id):
        if request.method == "POST":
            id = uuid.uuid4().hex
            directives[id] = json.loads(request.content) | {"id": id, "created_at": datetime.now(UTC).isoformat()}
        elif request.method == "PATCH":
            directives.get(id, {}).update(json.loads(request.content))
        elif request.method == "DELETE":
            directives.pop(id, None)
        listed = [each for each in reversed(directives.values()) if request.url.params.get("tags") in each["tags"]]
        start, size = (int(request.url.params.get(name, 0)) for name in ("offset", "limit"))
        return httpx.Response(200, json={"items": listed[start : start + size], "total": len(listed)})

    def _answer(self, request, bank, route):
        body = json.loads(request.content or "{}")
        if route == "memories":
            _store(bank, body["items"])
            reply = {"success": True, "operation_id": "op"}
        elif route == "memories/recall":
            words = set(re.findall(r"\w{4,}", body["query"].lower()))
            found = [item for item in bank.values() if words & set(re.findall(r"\w+", item["content"].lower()))]
            reply = {"results": [item | {"id": "fact", "text": item["content"]} for item in found]}
        elif route == "documents":
            listed = [_document(item) for name, item in bank.items() if request.url.params.get("q", "") in name]
            if request.url.params.get("tags_match") == "all_strict":
                listed = [each for each in listed if {*request.url.params.get_list("tags")} <= {*each["tags"]}]
            reply = {"items": listed[: int(request.url.params["limit"])], "total": len(listed)}
        elif route.startswith("documents/"):
            name = route.removeprefix("documents/")
            if name not in bank:
                return httpx.Response(404, json={"detail": "Document not found"})
            reply = _document(bank.pop(name) if request.method == "DELETE" else bank[name])
        elif route == "config":
            self.config |= body.get("updates", {})
            reply = {"config": self.config}
        else:
            replies = {"operations/op": {"status": "completed"}, "mental-models": {"items": self.mental_models}}
            reply = replies.get(route, {"operations": [], "items": [], "text": "A reflection."})
        return httpx.Response(200, json=reply)


def _store(bank, items):
    """A part that is rewritten under a new id takes the old one's place in the order of `texts`."""
    bank.update((item["document_id"], item) for item in items)
    stems = [re.sub(r"(:[gr]\w+)-\w+$", r"\1", name) for name in bank]
    ordered = sorted(zip(stems, bank.items(), strict=True), key=lambda pair: stems.index(pair[0]))
    bank.clear()
    bank.update(pair for _, pair in ordered)
    for item in items:
        item["updated_at"] = f"{time.monotonic_ns():020}"


def _document(item):
    return {
        "id": item["document_id"],
        "tags": item["tags"],
        "document_metadata": item["metadata"],
        "original_text": item["content"],
        "content_hash": hashlib.sha256(item["content"].encode()).hexdigest(),
        "retain_params": {"context": item.get("context")},
        "created_at": "2026-01-01T00:00:00+00:00",
        "updated_at": item.get("updated_at"),
    }
