"""A stand-in for a model's API on loopback. It answers with a function, and records what it was asked.

It speaks OpenAI's chat completions, and enough of the streaming APIs that Codex and Claude Code use.
"""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    """An answer that is sent just as it is."""

    status: int
    body: dict
    headers: dict = field(default_factory=dict)


def refusal(status, message, kind="invalid_request_error", **headers):
    return Raw(status, {"type": "error", "error": {"type": kind, "message": message}}, headers)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        route = self.path.partition("?")[0].rpartition("/")[2]
        if route not in _PROTOCOLS:
            self.send_error(404)
            return
        self.server.requests.append((self.path, dict(self.headers), body))
        prompt = _prompt_in(body)
        self.server.prompts.append(prompt)
        answer = self.server.answer(prompt)
        if isinstance(answer, int):
            answer = refusal(answer, "no")
        if isinstance(answer, Raw):
            self._send(answer.status, json.dumps(answer.body), {"Content-Type": "application/json", **answer.headers})
        elif route == "completions":
            self._send(200, json.dumps(_completion(answer, body)), {"Content-Type": "application/json"})
        else:
            events = (
                f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _PROTOCOLS[route](answer, body)
            )
            self._send(200, "".join(events), {"Content-Type": "text/event-stream"})

    def _send(self, status, text, headers):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(text.encode())}).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def _prompt_in(body):
    content = [each for each in body.get("messages") or body["input"] if each.get("role") == "user"][-1]["content"]
    return content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content)


def _completion(answer, body):
    return {"choices": [{"message": {"content": answer}, "finish_reason": "stop"}]}


def _anthropic_events(answer, body):
    """Claude Code offers a schema as a tool, and takes the answer from the call. A dict is sent as the block."""
    if isinstance(answer, dict) and answer["type"] == "tool_use":
        block = answer | {"id": f"toolu_{len(body['messages'])}", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(answer["input"])}
    elif isinstance(answer, dict):
        block, delta = answer | {"text": ""}, {"type": "text_delta", "text": answer["text"]}
    elif tools := body.get("tools"):
        block = {"type": "tool_use", "id": "toolu_1", "name": tools[0]["name"], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": answer}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": answer}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use" if "input" in block else "end_turn"},
            "usage": usage,
        },
        {"type": "message_stop"},
    ]


def _responses_events(answer, body):
    """An answer that is a dict is sent as the item, as for a tool call."""
    item = {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": answer}]}
    return [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": answer if isinstance(answer, dict) else item},
        {"type": "response.completed", "response": {"id": "r"}},
    ]


_PROTOCOLS = {"completions": _completion, "messages": _anthropic_events, "responses": _responses_events}


@contextmanager
def endpoint(answer):
    """`answer` takes the prompt, and returns the reply, an HTTP status to fail with, or a `Raw`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.prompts, server.requests = answer, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
