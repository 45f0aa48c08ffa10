"""Read omp and pi transcripts.

After a header, the entries form a tree. The conversation is the path from the root to the last entry in the file.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import PureWindowsPath

from afterword._text.strings import parse_time
from afterword.transcripts.answers import Questions, from_omp
from afterword.transcripts.labels import pi_origin
from afterword.transcripts.model import (
    Json,
    Message,
    Transcript,
    blocks_of,
    mapping,
    string,
    text_messages,
    text_of,
)
from afterword.transcripts.prompts import prompts
from afterword.transcripts.tool_calls import ToolCalls

# Entry types that hold no conversation. They are not counted as skipped.
_BOOKKEEPING = {
    "compaction",
    "branch_summary",
    "reset_boundary",
    "custom",
    "custom_message",
    "label",
    "title_change",
    "model_change",
    "model_usage",
    "thinking_level_change",
    "service_tier_change",
    "mode_change",
    "session_info",
    "session_init",
    "ttsr_injection",
    "credential_pin",
}
# Roles whose messages are context that the host added.
_CONTEXT_ROLES = {
    "system",
    "developer",
    "custom",
    "hookMessage",
    "fileMention",
    "pythonExecution",
    "branchSummary",
    "compactionSummary",
}


@dataclass(slots=True)
class _Entry:
    parent: "_Entry | None"
    messages: list[Message]
    is_reset: bool
    at: datetime | None


def recognises(head: Sequence[Json]) -> bool:
    if any(record.get("type") == "session" and "id" in record for record in head[:3]):
        return True
    return any(record.get("type") == "message" and "role" in mapping(record.get("message")) for record in head[:5])


def read(records: Iterable[Json]) -> Transcript:
    transcript, calls = Transcript("pi"), ToolCalls()
    questions = Questions(transcript, "ask", from_omp)
    entries: dict[str, _Entry] = {}
    leaf, forked_at = None, None
    for record in records:
        kind = str(record.get("type"))
        if kind == "session" and not transcript.session:
            forked_at = _read_header(record, transcript)
        if kind in ("title", "title_change", "session_info"):
            transcript.title = string(record.get("title") or record.get("name")) or transcript.title
        if kind in ("session", "title"):
            continue
        if kind != "message" and kind not in _BOOKKEEPING:
            transcript.skip_unknown_record(record.get("type"))
        if kind == "session_init":
            transcript.subagent = True
        # Version 1 has no parent links, and a link may point to an unreadable line. In both cases the previous entry is
        # taken as the parent.
        link = record.get("parentId", "")
        parent = None if link is None else entries.get(str(link), leaf)
        messages = _messages(record, transcript, calls, questions) if kind == "message" else []
        is_reset = kind == "reset_boundary"
        leaf = _Entry(parent, messages, is_reset, parse_time(record.get("timestamp")) if is_reset else None)
        if "id" in record:
            entries[str(record["id"])] = leaf

    _collect_messages(transcript, leaf, forked_at)
    return transcript


def _collect_messages(transcript: Transcript, leaf: _Entry | None, forked_at: datetime | None) -> None:
    """Follow the parent links from the last entry back to the root, or to the latest reset."""
    while leaf and not leaf.is_reset:
        transcript.messages += reversed(leaf.messages)
        leaf = leaf.parent
    transcript.messages.reverse()
    transcript.reset_at = leaf.at if leaf else None
    for message in transcript.messages:
        message.inherited = bool(forked_at and message.at and message.at < forked_at)


def _read_header(header: Json, transcript: Transcript) -> datetime | None:
    transcript.session, transcript.cwd = string(header.get("id")), string(header.get("cwd"))
    if parent := string(header.get("parentSession") or header.get("branchedFrom")):  # an id, or `<time>_<id>.jsonl`
        transcript.parent = PureWindowsPath(parent).name.removesuffix(".jsonl").rpartition("Z_")[2]
        return parse_time(header.get("timestamp"))
    return None


def _messages(record: Json, transcript: Transcript, calls: ToolCalls, questions: Questions) -> list[Message]:
    message = mapping(record.get("message"))
    content, at = message.get("content"), record.get("timestamp") or message.get("timestamp")
    match message.get("role"):
        case "user":
            if origin := pi_origin(transcript, message):
                return prompts(transcript, content, at, origin=origin)
        case "assistant" if message.get("stopReason") == "error":
            pass  # A retry repeats what the failed reply began.
        case "assistant":
            transcript.count_unknown_blocks(content)
            messages = text_messages("assistant", text_of(content), at)
            for block in blocks_of(content):
                if block.get("type") == "toolCall":
                    questions.note_call(block.get("id"), block.get("name"), block.get("arguments"))
                    messages.append(calls.start(block.get("id"), block.get("name"), block.get("arguments"), at))
            return messages
        case "toolResult":
            call_id, output = message.get("toolCallId"), text_of(content)
            calls.finish(call_id, "failed" if message.get("isError") else "ok", output)
            if not message.get("isError"):
                return questions.answers(call_id, output, at, details=message.get("details"))
        case "bashExecution":
            call = calls.start("!", "bash", message, at)
            code = message.get("exitCode")
            if isinstance(code, int):
                calls.finish("!", "failed" if code else "ok", str(message.get("output", "")))
            return [call]
        case role:
            if str(role) not in _CONTEXT_ROLES:
                transcript.count_unknown("role", role)
    return []
