"""A stand-in for Hindsight behind respx, for faults that a real server cannot be made to produce on demand."""

import json
import re
import threading
from collections import defaultdict
from urllib.parse import unquote

import httpx

URL = "http://127.0.0.1:9"
TOKEN = "fake-token-5d41402abc4b"


class FakeHindsight:
    """`fault` may return a response, or raise, in place of the usual reply."""

    def __init__(self):
        self.banks = defaultdict(dict)
        self.requests = []
        self.mental_models = []
        self.fault = lambda request: None
        self._lock = threading.Lock()

    def texts(self, bank="afterword"):
        return [item["content"] for item in self.banks[bank].values()]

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
        bank, _, route = (
            request.url.raw_path.decode().partition("?")[0].removeprefix("/v1/default/banks/").partition("/")
        )
        with self._lock:
            return self._answer(request, self.banks[unquote(bank)], unquote(route))

    def _answer(self, request, bank, route):
        body = json.loads(request.content or "{}")
        if route == "memories":
            bank.update((item["document_id"], item) for item in body["items"])
            reply = {"success": True, "operation_id": "op"}
        elif route == "memories/recall":
            words = set(re.findall(r"\w{4,}", body["query"].lower()))
            found = [item for item in bank.values() if words & set(re.findall(r"\w+", item["content"].lower()))]
            reply = {"results": [item | {"id": "fact", "text": item["content"]} for item in found]}
        elif route == "documents":
            listed = [_document(item) for name, item in bank.items() if request.url.params.get("q", "") in name]
            start, size = int(request.url.params.get("offset", 0)), int(request.url.params["limit"])
            reply = {"items": listed[start : start + size], "total": len(listed)}
        elif route.startswith("documents/"):
            name = route.removeprefix("documents/")
            reply = _document(bank.pop(name) if request.method == "DELETE" else bank[name])
        else:
            replies = {"operations/op": {"status": "completed"}, "mental-models": {"items": self.mental_models}}
            reply = replies.get(route, {"operations": [], "text": "A reflection."})
        return httpx.Response(200, json=reply)


def _document(item):
    return {
        "id": item["document_id"],
        "tags": item["tags"],
        "document_metadata": item["metadata"],
        "original_text": item["content"],
    }
