"""A stand-in on loopback for the model of a coding agent. It follows a script of tool calls and replies.

It speaks Gemini's API, and OpenAI's chat completions as Copilot CLI and OpenCode use them.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body, server = json.loads(text), self.server
        step = "A title"
        if body.get("tools"):  # A request without tools is the host's own, such as for a title.
            server.requests.append(text)
            step = server.steps.pop(0) if server.steps else "Done."
        if "contents" in body:
            events = [_gemini_chunk(step)]
        else:
            events = _completion_chunks(step, f"call_{len(server.requests)}")
        data = "".join(f"data: {event}\n\n" for event in events).encode()
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def _gemini_chunk(step):
    if isinstance(step, str):
        parts = [{"text": step}]
    else:
        parts = [{"text": step["say"]}] if "say" in step else []
        parts.append({"functionCall": {"name": step["tool"], "args": step["arguments"]}})
    return json.dumps({"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]})


def _completion_chunks(step, call_id):
    if isinstance(step, str):
        delta, reason = {"role": "assistant", "content": step}, "stop"
    else:
        function = {"name": step["tool"], "arguments": json.dumps(step["arguments"])}
        call = {"index": 0, "id": call_id, "type": "function", "function": function}
        delta, reason = {"role": "assistant", "content": step.get("say"), "tool_calls": [call]}, "tool_calls"
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "stand-in"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return [
        json.dumps(chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}),
        json.dumps(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage}),
        "[DONE]",
    ]


@contextmanager
def agent_model(*steps):
    """A step is a reply, or a dict with a `tool`, its `arguments` and perhaps something to `say` first."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.steps, server.requests = list(steps), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
