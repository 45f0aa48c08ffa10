"""Codex CLI, in the current envelope and the older bare layout. Events only repeat the response items."""

import re
import uuid
from collections.abc import Iterable, Sequence
from datetime import timedelta

from afterword._text import parse_time
from afterword.transcripts.model import (
    Json,
    Message,
    ToolCalls,
    Transcript,
    mapping,
    prompt_of,
    spoken,
    string,
    text_of,
)

_BOOKKEEPING = {
    "turn_context",
    "compacted",
    "reasoning",
    "web_search_call",
    "ghost_snapshot",
    "compaction",
    "world_state",
    "token_usage_record",
}
_EXIT_CODE = re.compile(r'(?:exited with code|Exit code:|"exit_code": ?) ?(-?\d+)')
_CWD = re.compile(r"<cwd>([^<]+)</cwd>")
_REPLAY_BURST = timedelta(seconds=1)


def recognises(head: Sequence[Json]) -> bool:
    enveloped = any(record.get("type") in ("session_meta", "response_item") and "payload" in record for record in head)
    return enveloped or any(_is_old_header(record) or "record_type" in record for record in head[:2])


def read(records: Iterable[Json]) -> Transcript:
    reader = _Reader()
    for record in records:
        reader.add(record)
    return reader.transcript


def _is_old_header(record: Json) -> bool:
    return "type" not in record and {"id", "timestamp", "instructions"} <= record.keys()


def _birth_of(identifier: object) -> int | None:
    """A version 7 UUID starts with the millisecond when it was made."""
    try:
        parsed = uuid.UUID(str(identifier))
    except ValueError:
        return None
    return parsed.int >> 80 if parsed.version == 7 else None


class _Reader:
    def __init__(self) -> None:
        self.transcript = Transcript("codex")
        self._calls = ToolCalls()
        self._started: object = None
        self._replaying: bool | None = None  # None until a turn's id tells

    def add(self, record: Json) -> None:
        kind, payload = str(record.get("type")), mapping(record.get("payload"))
        if kind == "session_meta" or _is_old_header(record):
            self._header(payload or record, record.get("timestamp"))
        elif kind == "event_msg":
            self._event(payload)
        elif kind not in _BOOKKEEPING and "record_type" not in record:
            for message in self._item(payload or record, record.get("timestamp") or self._started):
                message.inherited = self._is_replay(message)
                self.transcript.messages.append(message)

    def _header(self, header: Json, at: object) -> None:
        transcript = self.transcript
        if not transcript.session:  # A fork's second header is its parent's.
            transcript.session, transcript.cwd = string(header.get("id")), string(header.get("cwd"))
            transcript.parent = string(header.get("forked_from_id"))
            transcript.subagent = "subagent" in mapping(header.get("source"))
            self._started = at

    def _event(self, event: Json) -> None:
        messages = self.transcript.messages
        if event.get("type") == "task_started":
            turn, fork = _birth_of(event.get("turn_id")), _birth_of(self.transcript.session)
            self._replaying = turn < fork if turn and fork else None
        elif event.get("type") == "thread_rolled_back" and isinstance(count := event.get("num_turns"), int):
            prompts = [index for index, message in enumerate(messages) if message.role == "user"]
            if prompts and count > 0:
                del messages[prompts[-count:][0] :]

    def _is_replay(self, message: Message) -> bool:
        """Replayed lines are stamped with the time of the fork, which is the clue when turns have no ids."""
        if not self.transcript.parent or self._replaying is not None:
            return bool(self.transcript.parent and self._replaying)
        forked = parse_time(self._started)
        return bool(forked and message.at and message.at - forked < _REPLAY_BURST)

    def _item(self, item: Json, at: object) -> list[Message]:
        match item.get("type"):
            case "message" if item.get("role") == "user":
                if not self.transcript.cwd and (cwd := _CWD.search(text_of(item.get("content")))):
                    self.transcript.cwd = cwd[1]
                return spoken("user", prompt_of(item.get("content")), at)
            case "message":
                return spoken("assistant", text_of(item.get("content")), at) if item.get("role") == "assistant" else []
            case "function_call" | "custom_tool_call" | "local_shell_call":
                arguments = item.get("arguments") or item.get("input") or item.get("action")
                return [self._calls.start(item.get("call_id"), item.get("name", "shell"), arguments, at)]
            case "function_call_output" | "custom_tool_call_output":
                output = text_of(item.get("output"))
                code = _EXIT_CODE.search(output[:400] + output[-200:])
                failed = bool(code and code[1] != "0")
                self._calls.finish(item.get("call_id"), failed=failed, output=output.split("Output:\n", 1)[-1])
            case kind:
                self.transcript.skipped += str(kind) not in _BOOKKEEPING
        return []
