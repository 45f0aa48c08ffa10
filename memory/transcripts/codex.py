"""Read Codex CLI transcripts. Current releases wrap each record in a `payload`, and older ones do not."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import unquote

from afterword._backend.tool_arguments import script_in
from afterword._backend.tool_call import ToolStatus
from afterword._system.cached import cached_property
from afterword._text.injected import is_built_by_codex
from afterword._text.strings import parse_time
from afterword._types import Origin
from afterword.transcripts.codex_files import Rollout, creation_time, import_origins, live_parts
from afterword.transcripts.model import (
    Json,
    Message,
    Transcript,
    blocks_of,
    json_object,
    mapping,
    string,
    strings,
    text_messages,
    text_of,
)
from afterword.transcripts.prompts import Answers, Origins, Questions, agreed, look_up, prompts, wording
from afterword.transcripts.tool_calls import ToolCalls, status_from_exit_code, status_of

# Record types that hold no conversation. They are ignored, and are not counted as skipped.
_BOOKKEEPING = {
    "turn_context",
    "additional_tools",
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
# The command did run, and this has its output as Rust's debug text.
_SANDBOX_DENIED = re.compile(r"Sandbox\(Denied|SandboxDenied")
_CWD = re.compile(r"<cwd>([^<]+)</cwd>")
_REPLAY_BURST = timedelta(seconds=1)
_IMPORTED_TURN = "external-import-turn-"
# An import writes the other agent's tool calls and their output into the text of messages.
_IMPORTED_TOOL = re.compile(r"^\[(external_agent_tool_(?:call|result))\b.*?(?:^\[/\1\]$|\Z)", re.M | re.S)
_IMPORT_REMARK = re.compile(r"^(?:\[external unsupported block[^\n]{0,80}\]|<EXTERNAL SESSION IMPORTED>)$\n*", re.M)

_SOURCES: Origins = {"cli": "user", "vscode": "user", "exec": "script", "mcp": "script"}
_SUBAGENTS: Origins = {
    "thread_spawn": "agent",
    "review": "agent",
    "guardian": None,  # It judges a request for approval.
    "compact": None,
    "memory_consolidation": None,
}
_THREAD_SOURCES: Origins = {
    "user": "user",
    "subagent": "agent",
    "automation": "script",
    "guardian_review": None,
    "memory_consolidation": None,
}
# An originator is any name that a client gives itself, so one that is not listed says nothing.
_SCRIPT_ORIGINATORS = ("codex_exec", "codex_sdk_ts", "codex_python_sdk", "Claude Code")
# A block's kind is a family and a name, as in "plugins.catalog". A family that is listed alone covers all its names.
_BLOCK_KINDS: Origins = {
    "user.text": "user",
    "user.image": "user",
    "user.audio": "user",
    "user.goal": "host",
    "multi_agent": "agent",
    "goal": "host",
    "additional_content": None,
    "agents_md": None,
    "compaction": None,
    "environments": None,
    "generic": None,
    "hooks": None,
    "images": None,
    "plugins": None,
    "shell": None,
    "skills": None,
    "usage_limits": None,
}


def recognises(head: Sequence[Json]) -> bool:
    enveloped = any(record.get("type") in ("session_meta", "response_item") and "payload" in record for record in head)
    return enveloped or any(_is_old_header(record) or "record_type" in record for record in head[:2])


def read(records: Iterable[Json], path: Path, calls: ToolCalls) -> Transcript:
    return _read_parts([records], path, calls)


def read_thread(rollouts: Sequence[Rollout], calls: ToolCalls) -> Transcript:
    """Read the live history of a thread from all of its files, which are given oldest first."""
    parts, path = live_parts(rollouts[-1]), rollouts[-1].path
    bad_lines: list[int] = []
    live = [rollout.before(end, bad_lines) for rollout, end in parts]
    transcript = _read_parts([[rollouts[0].header], *live], path, calls)
    transcript.skipped += len(bad_lines)
    ends = {rollout.id: end for rollout, end in parts}
    for rollout in rollouts[:-1]:
        # Where a base is missing, nothing shows how much of the files before it is still live.
        if rollout.id in ends or not parts[0][0].base:
            undone = _read_parts([rollout.since(ends.get(rollout.id, 0))], path, calls)
            transcript.withdrawn += undone.messages + undone.withdrawn
    return transcript


def _read_parts(parts: Iterable[Iterable[Json]], path: Path, calls: ToolCalls) -> Transcript:
    """Read the records of several files as one history. The first header describes the session."""
    reader = _Reader(path, calls)
    for records in parts:
        reader.add_file(records)
    if reader.is_housekeeping:
        reader.transcript.messages.clear()
    return reader.transcript


def _is_old_header(record: Json) -> bool:
    return "type" not in record and {"id", "timestamp", "instructions"} <= record.keys()


class _Reader:
    def __init__(self, path: Path, calls: ToolCalls) -> None:
        self.transcript = Transcript("codex")
        # Whether Codex ran this session for its own ends, such as to judge a request for approval.
        self.is_housekeeping = False
        self._path = path
        self._origins: dict[str | None, Origin] = {}  # by thread
        # The index of each turn's first message. Answers and the host's own messages do not start a turn.
        self._turn_starts: list[int] = []
        self._questions = Questions(self.transcript, "request_user_input", _answers)
        self._calls = calls
        self._call_of_process: dict[str, str] = {}
        self._call_of_poll: dict[str, str] = {}
        self._escalations: list[str] = []  # the calls in the latest script that ask to leave the sandbox
        # The thread that wrote the current file, then the one that it was forked from, and so on.
        self._lineage: list[str] = []
        self._started: object = None
        self._has_base = False
        self._turn: Json = {}  # the event that began the current turn
        self._open_reply: Message | None = None  # an imported reply that the next record may add to

    def add_file(self, records: Iterable[Json]) -> None:
        self._lineage, self._turn = [], {}
        for record in records:
            self._add(record)

    def _add(self, record: Json) -> None:
        kind, payload = str(record.get("type")), mapping(record.get("payload"))
        if kind == "session_meta" or _is_old_header(record):
            self._header(payload or record, record.get("timestamp"))
        elif kind == "turn_context":
            self.transcript.note_folder(payload.get("cwd"), record.get("timestamp"))
        elif kind == "compacted":
            # The model's summary is first recorded as a reply. It repeats all that was said, even with memory off.
            said, summary = self.transcript.messages, text_of(payload.get("message")).strip()
            if said and said[-1].role == "assistant" and summary.endswith(said[-1].text):
                self.transcript.withdraw_from(len(said) - 1)
        elif kind == "event_msg" and payload.get("type") == "item_completed":
            self._keep(self._completed(mapping(payload.get("item")), record.get("timestamp")))
        elif kind == "event_msg":
            self._event(payload)
        elif kind not in _BOOKKEEPING and "record_type" not in record:
            item = payload if kind == "response_item" else {**(payload or record), "type": record.get("type")}
            self._keep(self._item(item, record.get("timestamp") or self._started))

    def _keep(self, messages: Sequence[Message]) -> None:
        for message in messages:
            thread = self._thread_at(message.at)
            is_replay = thread not in self._lineage[:1] and bool(self._lineage)
            if self._is_imported:
                message.copied_from = self._import_origins.get(self._lineage[-1], "") if self._lineage else ""
            elif thread != self.transcript.session:
                message.copied_from = thread
            if is_replay or self._is_imported:  # Such a line is stamped with the time when it was copied.
                began = creation_time(self._turn.get("turn_id")) or self._turn.get("started_at")
                message.at = parse_time(began) or message.at
            self.transcript.messages.append(message)

    def _header(self, header: Json, at: object) -> None:
        """A fork that replays its history has its own header first, and then those of the threads before it."""
        if not self.transcript.session:
            self._describe(header)
        if not self._lineage:
            self._started, self._has_base = at, bool(header.get("history_base"))
        thread = string(header.get("id"))
        if thread not in self._origins:
            self._origins[thread] = _thread_origin(self.transcript, header) or "host"
        if thread and (folder := string(header.get("cwd"))):
            self.transcript.folders[thread] = folder
        if not self._lineage or thread == self._lineage[-1]:
            named = filter(None, [thread, string(header.get("forked_from_id"))])
            self._lineage = list(dict.fromkeys([*self._lineage, *named]))

    def _describe(self, header: Json) -> None:
        """Take the session's details from its header."""
        transcript = self.transcript
        origin = _thread_origin(transcript, header)
        spawner = mapping(mapping(header.get("source")).get("subagent")).get("thread_spawn")
        transcript.session, transcript.cwd = string(header.get("id")), string(header.get("cwd"))
        transcript.subagent = origin == "agent" or "subagent" in mapping(header.get("source"))
        if transcript.subagent:
            transcript.parent = string(header.get("parent_thread_id") or mapping(spawner).get("parent_thread_id"))
            transcript.parent = transcript.parent or string(header.get("forked_from_id"))
        transcript.scripted = origin == "script"
        transcript.branch = string(mapping(header.get("git")).get("branch"))
        transcript.remote = string(mapping(header.get("git")).get("repository_url"))
        self.is_housekeeping = origin is None
        self._origins[transcript.session] = origin or "host"

    def _event(self, event: Json) -> None:
        if event.get("type") == "task_started":
            self._turn = event
        elif event.get("type") == "thread_name_updated":
            self.transcript.title = string(event.get("thread_name"))
        elif event.get("type") == "exec_command_end" and isinstance(event.get("exit_code"), int):
            output = text_of(event.get("aggregated_output"))
            self._calls.finish(event.get("call_id"), status_of(event["exit_code"]), output)
        elif event.get("type") == "patch_apply_end" and "success" in event:
            self._calls.finish(event.get("call_id"), "ok" if event["success"] else "failed")
        elif event.get("type") == "thread_rolled_back" and isinstance(event.get("num_turns"), int):
            count = event["num_turns"]
            if self._turn_starts and count > 0:
                self.transcript.withdraw_from(self._turn_starts[-count:][0])
                del self._turn_starts[-count:]

    @property
    def _is_imported(self) -> bool:
        return str(self._turn.get("turn_id")).startswith(_IMPORTED_TURN)

    @cached_property
    def _import_origins(self) -> dict[str, str]:
        return import_origins(self._path)

    def _thread_at(self, at: datetime | None) -> str | None:
        """The thread in which a message of the current turn was first said: the newest that is older than the turn.

        If the ids do not show that, the time does, because replayed lines are stamped with the time of the fork.
        """
        if len(self._lineage) < 2:
            return next(iter(self._lineage), None)
        if (turn := creation_time(self._turn.get("turn_id"))) and creation_time(self._lineage[0]):
            return next((each for each in self._lineage if (creation_time(each) or 0) <= turn), self._lineage[-1])
        forked = parse_time(self._started)
        is_replay = forked and at and at - forked < _REPLAY_BURST and not self._has_base
        return self._lineage[1 if is_replay else 0]

    def _item(self, item: Json, at: object) -> list[Message]:
        match item.get("type"):
            case "message" if self._is_imported:
                return self._imported_message(item, at)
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
                    self.transcript.pass_over("record", kind, item)
        return []

    def _origin_at(self, at: object) -> Origin:
        """Who wrote the prompts of this time. A thread whose header was not seen is taken to be like its fork."""
        default = "user" if self.transcript.subagent else self._origins.get(self.transcript.session, "user")
        return self._origins.get(self._thread_at(parse_time(at)), default)

    def _imported_message(self, item: Json, at: object) -> list[Message]:
        """What was said in a message of another agent's session, as that agent's own reader would give it."""
        text, tools = _IMPORTED_TOOL.subn("", _IMPORT_REMARK.sub("", text_of(item.get("content"))))
        found = self._message({**item, "content": text}, at)
        is_reply = bool(found) and found[0].role == "assistant"
        if is_reply and self._open_reply:  # Each block of a reply was a separate record.
            self._open_reply.text += f"\n\n{found.pop().text}"
        elif found:
            self._open_reply = found[0] if is_reply else None
        if tools:
            self._open_reply = None
        return found

    def _message(self, item: Json, at: object) -> list[Message]:
        transcript, role, content = self.transcript, item.get("role"), item.get("content")
        if role == "assistant":
            transcript.pass_over_unknown_blocks(content)
            return text_messages("assistant", text_of(content), at)
        if role != "user":
            if role not in ("developer", "system"):
                transcript.pass_over("role", role, item)
            return []
        if not transcript.cwd and (cwd := _CWD.search(text_of(content))):
            transcript.cwd = cwd[1]
        origin, block_origins = self._origin_at(at), _block_origins(transcript, item)
        found = prompts(transcript, content, at, origin=origin, block_origins=block_origins)
        has_image = any(block.get("type") == "input_image" for block in blocks_of(content))
        # The user may have sent no words of their own.
        if has_image or is_built_by_codex(text_of(content)) or any(each.origin in (origin, "pasted") for each in found):
            self._turn_starts.append(len(transcript.messages))
        return found

    def _call(self, item: Json, at: object) -> list[Message]:
        """Start a tool call.

        A poll of a running command is not a separate call, and its output belongs to that command.
        """
        call_id, arguments = item.get("call_id"), item.get("arguments") or item.get("input") or item.get("action")
        is_foreign = item.get("namespace") not in (None, "", "functions")
        self._questions.note_call(call_id, item.get("name"), arguments, is_foreign=is_foreign)
        if item.get("name") == "write_stdin":
            process = _POLLED.search(str(arguments))
            if process and process[1] in self._call_of_process:
                self._call_of_poll[str(call_id)] = self._call_of_process[process[1]]
            return []
        if item.get("name") == "exec":
            self._escalations = [each for each in str(arguments).split("exec_command(") if "require_escalated" in each]
        return [self._calls.start(call_id, item.get("name", "shell"), arguments, at)]

    def _completed(self, item: Json, at: object) -> list[Message]:
        """Newer models call tools from inside a script, and then only these events tell what the script did."""
        status: ToolStatus
        if item.get("type") == "CommandExecution":
            folder = unquote(str(item.get("cwd") or "").removeprefix("file://"))
            name, arguments = "exec_command", {"cmd": item.get("command"), "workdir": folder}
            status, start = status_of(item.get("exit_code")), script_in(arguments)[:60]
            if any(start in each or json.dumps(start)[1:-1] in each for each in self._escalations):
                arguments["sandbox_permissions"] = "require_escalated"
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
            denied = _SANDBOX_DENIED.search(text)
            output = re.sub(r'\\+[nt]|text: \\*"', "\n", text[denied.end() :]) if denied else text
            self._calls.finish(call_id, "failed", output, ran=bool(denied))
        elif text.startswith('{"output"'):  # as older releases wrote it
            self._calls.finish(call_id, status_from_exit_code(text), text_of(json_object(text).get("output")) or text)
        else:
            self._calls.finish(call_id, status_from_exit_code(header), output if separator else text)


def _thread_origin(transcript: Transcript, header: Json) -> Origin | None:
    """The origin of a rollout's prompts. None means that Codex ran it for its own ends."""
    source = header.get("source")
    if role := mapping(source).get("subagent") or mapping(source).get("internal"):
        name = mapping(role).get("other") or _variant(role)
        started_by = look_up(transcript, "subagent", name, _SUBAGENTS)
    else:
        started_by = look_up(transcript, "source", _variant(source), _SOURCES)
    thread = look_up(transcript, "thread_source", _variant(header.get("thread_source")), _THREAD_SOURCES)
    client: Origin = "script" if header.get("originator") in _SCRIPT_ORIGINATORS else "user"
    return agreed(started_by, thread, client)


def _block_origins(transcript: Transcript, item: Json) -> list[Origin | None]:
    """The origin of each block of a message. The list is empty if the message has no labels."""
    kinds = mapping(item.get("internal_chat_message_metadata_passthrough")).get("content_item_kinds")
    if not kinds or not isinstance(kinds, list):
        return []
    origins = []
    for kind in map(str, kinds):
        family = kind.partition(".")[0]
        if family == "user":
            origins.append(look_up(transcript, "content kind", kind, _BLOCK_KINDS))
        else:
            origins.append(_BLOCK_KINDS.get(family, "host"))
    block_count = len(list(blocks_of(item.get("content"))))
    if len(origins) == block_count:
        return origins
    if len(set(origins)) == 1:
        return origins[:1] * block_count
    transcript.count_unknown("content kind", "not-one-for-each-block")
    return ["host"] * block_count


def _variant(value: object) -> object:
    """Codex writes a choice as its name, or as an object whose only key is its name."""
    return next(iter(value), "") if isinstance(value, dict) else value


def _answers(questions: Sequence[Json], text: str, details: Json) -> Answers | None:
    if not text.startswith("{"):  # The call was cancelled or refused.
        return []
    answers = json_object(text).get("answers")
    if not isinstance(answers, dict):
        return None
    pairs = []
    for question in questions:
        if not question.get("isSecret") and not question.get("is_secret"):
            given = strings(mapping(answers.get(str(question.get("id")))).get("answers"))
            pairs.append((wording(question), "\n".join(each.removeprefix("user_note: ") for each in given)))
    return pairs
