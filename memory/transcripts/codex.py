"""Read Codex CLI transcripts. Current releases wrap each record in a `payload`, and older ones do not."""

import re
import uuid
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from urllib.parse import unquote

from afterword._backend.tool_call import ToolStatus
from afterword._text.strings import parse_time
from afterword._types import Origin
from afterword.transcripts.answers import Questions, from_codex
from afterword.transcripts.labels import codex_block_origins, codex_origin
from afterword.transcripts.model import (
    Json,
    Message,
    Transcript,
    mapping,
    string,
    text_messages,
    text_of,
)
from afterword.transcripts.prompts import prompts
from afterword.transcripts.tool_calls import ToolCalls, status_from_exit_code

# Record types that hold no conversation. They are ignored, and are not counted as skipped.
_BOOKKEEPING = {
    "turn_context",
    "additional_tools",
    "compacted",
    "reasoning",
    "web_search_call",
    "ghost_snapshot",
    "compaction",
    "world_state",
    "token_usage_record",
    "tool_search_call",
    "tool_search_output",
    "image_generation_call",
    "configuration_update",
    "compaction_trigger",
    "context_compaction",
    "dynamic_tools_updated",
    "inter_agent_communication_metadata",
    "security_risk_score",
}
_RUNNING = re.compile(r"^Process running with session ID (\d+)", re.M)
_POLLED = re.compile(r'"session_id": ?"?(\d+)')
_REFUSED = re.compile(r"(?:apply_patch|exec_command|exec command|patch) (?:verification )?(?:failed|rejected)")
_CWD = re.compile(r"<cwd>([^<]+)</cwd>")
_REPLAY_BURST = timedelta(seconds=1)


def recognises(head: Sequence[Json]) -> bool:
    enveloped = any(record.get("type") in ("session_meta", "response_item") and "payload" in record for record in head)
    return enveloped or any(_is_old_header(record) or "record_type" in record for record in head[:2])


def read(records: Iterable[Json]) -> Transcript:
    reader = _Reader()
    for record in records:
        reader.add(record)
    if reader.is_housekeeping:
        reader.transcript.messages.clear()
    return reader.transcript


def _is_old_header(record: Json) -> bool:
    return "type" not in record and {"id", "timestamp", "instructions"} <= record.keys()


def _creation_time_of(identifier: object) -> int | None:
    """A version 7 UUID starts with the millisecond when it was made."""
    try:
        parsed = uuid.UUID(str(identifier))
    except ValueError:
        return None
    return parsed.int >> 80 if parsed.version == 7 else None


class _Reader:
    def __init__(self) -> None:
        self.transcript = Transcript("codex")
        # Whether Codex ran this session for its own ends, such as to judge a request for approval.
        self.is_housekeeping = False
        self._origin: Origin = "user"
        self._parent_origin: Origin = "user"
        # The index of each turn's first message. Answers and the host's own messages do not start a turn.
        self._turn_starts: list[int] = []
        self._questions = Questions(self.transcript, "request_user_input", from_codex)
        self._calls = ToolCalls()
        self._call_of_process: dict[str, str] = {}
        self._call_of_poll: dict[str, str] = {}
        self._started: object = None
        # Whether the current turn was copied from the parent session. None if the turn's id does not show that.
        self._replaying: bool | None = None

    def add(self, record: Json) -> None:
        kind, payload = str(record.get("type")), mapping(record.get("payload"))
        if kind == "session_meta" or _is_old_header(record):
            self._header(payload or record, record.get("timestamp"))
        elif kind == "turn_context":
            self.transcript.note_folder(payload.get("cwd"), record.get("timestamp"))
        elif kind == "event_msg" and payload.get("type") == "item_completed":
            self._keep(self._completed(mapping(payload.get("item")), record.get("timestamp")))
        elif kind == "event_msg":
            self._event(payload)
        elif kind not in _BOOKKEEPING and "record_type" not in record:
            item = payload if kind == "response_item" else {**(payload or record), "type": record.get("type")}
            self._keep(self._item(item, record.get("timestamp") or self._started))

    def _keep(self, messages: Sequence[Message]) -> None:
        for message in messages:
            message.inherited = self._is_replay(message.at)
            self.transcript.messages.append(message)

    def _header(self, header: Json, at: object) -> None:
        transcript = self.transcript
        origin = codex_origin(transcript, header)
        if transcript.session:  # A fork's second header is its parent's.
            self._parent_origin = origin or "host"
            return
        transcript.session, transcript.cwd = string(header.get("id")), string(header.get("cwd"))
        transcript.parent = string(header.get("forked_from_id"))
        transcript.subagent = origin == "agent" or "subagent" in mapping(header.get("source"))
        transcript.scripted = origin == "script"
        transcript.branch = string(mapping(header.get("git")).get("branch"))
        transcript.remote = string(mapping(header.get("git")).get("repository_url"))
        self.is_housekeeping = origin is None
        self._origin = origin or "host"
        if not transcript.subagent:
            self._parent_origin = self._origin
        self._started = at

    def _event(self, event: Json) -> None:
        messages = self.transcript.messages
        if event.get("type") == "task_started":
            turn, fork = _creation_time_of(event.get("turn_id")), _creation_time_of(self.transcript.session)
            self._replaying = turn < fork if turn and fork else None
        elif event.get("type") == "thread_name_updated":
            self.transcript.title = string(event.get("thread_name"))
        elif event.get("type") == "exec_command_end" and isinstance(event.get("exit_code"), int):
            output = text_of(event.get("aggregated_output"))
            self._calls.finish(event.get("call_id"), "failed" if event["exit_code"] else "ok", output)
        elif event.get("type") == "patch_apply_end" and "success" in event:
            self._calls.finish(event.get("call_id"), "ok" if event["success"] else "failed")
        elif event.get("type") == "thread_rolled_back" and isinstance(event.get("num_turns"), int):
            count = event["num_turns"]
            if self._turn_starts and count > 0:
                del messages[self._turn_starts[-count:][0] :]
                del self._turn_starts[-count:]

    def _is_replay(self, at: datetime | None) -> bool:
        """Whether a fork copied a message of this time from its parent.

        If turn ids do not show that, the time does, because copied lines are stamped with the time of the fork.
        """
        if not self.transcript.parent:
            return False
        if self._replaying is not None:
            return self._replaying
        forked = parse_time(self._started)
        return bool(forked and at and at - forked < _REPLAY_BURST)

    def _item(self, item: Json, at: object) -> list[Message]:
        match item.get("type"):
            case "message":
                return self._message(item, at)
            case "agent_message" | "inter_agent_communication":
                return prompts(self.transcript, item.get("content"), at, origin="agent")
            case "function_call" | "custom_tool_call" | "local_shell_call":
                return self._call(item, at)
            case "function_call_output" | "custom_tool_call_output":
                call_id, output = str(item.get("call_id")), text_of(item.get("output"))
                self._result(call_id, output)
                return self._questions.answers(call_id, output, at, origin=self._origin_at(at))
            case kind:
                if str(kind) not in _BOOKKEEPING:
                    self.transcript.skip_unknown_record(kind)
        return []

    def _origin_at(self, at: object) -> Origin:
        return self._parent_origin if self._is_replay(parse_time(at)) else self._origin

    def _message(self, item: Json, at: object) -> list[Message]:
        transcript, role, content = self.transcript, item.get("role"), item.get("content")
        if role == "assistant":
            transcript.count_unknown_blocks(content)
            return text_messages("assistant", text_of(content), at)
        if role != "user":
            if role not in ("developer", "system"):
                transcript.count_unknown("role", role)
            return []
        if not transcript.cwd and (cwd := _CWD.search(text_of(content))):
            transcript.cwd = cwd[1]
        origin, block_origins = self._origin_at(at), codex_block_origins(transcript, item)
        found = prompts(transcript, content, at, origin=origin, block_origins=block_origins)
        if any(prompt.origin in (origin, "pasted") for prompt in found):
            self._turn_starts.append(len(transcript.messages))
        return found

    def _call(self, item: Json, at: object) -> list[Message]:
        """Start a tool call.

        A poll of a running command is not a separate call, and its output belongs to that command.
        """
        call_id, arguments = item.get("call_id"), item.get("arguments") or item.get("input") or item.get("action")
        self._questions.note_call(call_id, item.get("name"), arguments)
        if item.get("name") == "write_stdin":
            process = _POLLED.search(str(arguments))
            if process and process[1] in self._call_of_process:
                self._call_of_poll[str(call_id)] = self._call_of_process[process[1]]
            return []
        return [self._calls.start(call_id, item.get("name", "shell"), arguments, at)]

    def _completed(self, item: Json, at: object) -> list[Message]:
        """Newer models call tools from inside a script, and then only these events tell what the script did."""
        status: ToolStatus
        if item.get("type") == "CommandExecution":
            folder = unquote(str(item.get("cwd") or "").removeprefix("file://"))
            name, arguments = "exec_command", {"cmd": item.get("command"), "workdir": folder}
            status = status_from_exit_code(f"exit code {item.get('exit_code')}")
        elif item.get("type") == "FileChange":
            patch = "".join(f"*** Update File: {path}\n" for path in mapping(item.get("changes")))
            name, arguments = "apply_patch", {"input": patch}
            status = "ok" if item.get("status") == "completed" else "failed"
        else:
            return []
        call_id = item.get("id")
        started = [] if self._calls.has_started(call_id) else [self._calls.start(call_id, name, arguments, at)]
        self._calls.finish(call_id, status, text_of(item.get("aggregated_output") or item.get("stderr")))
        return started

    def _result(self, call_id: str, text: str) -> None:
        call_id = self._call_of_poll.pop(call_id, call_id)
        header, separator, output = text.partition("Output:\n")
        if running := _RUNNING.search(header):
            self._call_of_process[running[1]] = call_id
            self._calls.finish(call_id, "unknown", output)
        elif _REFUSED.match(text):
            self._calls.finish(call_id, "failed", text, ran=False)
        else:
            self._calls.finish(call_id, status_from_exit_code(header), output if separator else text)
