"""Read Claude Code transcripts.

Records are read in file order. Their parent links are unreliable, because they fork at parallel tool calls and break at
compactions.
"""

import re
from collections.abc import Iterable, Sequence

from afterword._text.strings import parse_time
from afterword.transcripts.messages import finish_calls, start_calls
from afterword.transcripts.model import (
    Json,
    Message,
    Transcript,
    blocks_of,
    mapping,
    prompt_of,
    string,
    text_messages,
    text_of,
)
from afterword.transcripts.tool_calls import ToolCalls

# Record types that hold no conversation. They are ignored, and are not counted as skipped.
_BOOKKEEPING = {
    "system",
    "progress",
    "summary",
    "file-history-snapshot",
    "last-prompt",
    "permission-mode",
    "mode",
    "agent-name",
    "bridge-session",
    "cost-state",
    "atis-latch",
    "api-request",
    "api-request-route",
    "api-request-blob",
    "api-request-shape",
}
# These two capture the user's own words from a tool result: a reason for refusing a call, or answers to questions.
_REJECTION = re.compile(r"The user doesn't want to .{0,400}?the user said:\s*(.+?)(?:\n\nNote: .*)?$", re.S)
_ANSWERS = re.compile(r"User has answered your questions?: (.+?)(?:\. You can now continue.*)?$", re.S)


def recognises(head: Sequence[Json]) -> bool:
    return any("uuid" in record and "sessionId" in record for record in head)


def read(records: Iterable[Json]) -> Transcript:
    reader = _Reader()
    for record in records:
        reader.add(record)
    return reader.transcript


class _Reader:
    def __init__(self) -> None:
        self.transcript = Transcript("claude-code")
        self._messages = self.transcript.messages
        self._calls = ToolCalls()
        self._seen: set[str] = set()
        # By the id of a prompt's parent record, the prompt's index in the list of messages.
        self._prompt_index_by_parent: dict[str, int] = {}
        self._queue: list[str] = []
        self._reply_id: object = None
        self._named_by_user = False

    def add(self, record: Json) -> None:
        if uuid := string(record.get("uuid")):
            if uuid in self._seen or not self._in_this_session(record):
                return
            self._seen.add(uuid)
        match record.get("type"):
            case "user":
                self._user(record)
            case "assistant":
                self._assistant(record)
            case "attachment":
                attachment = mapping(record.get("attachment"))
                if attachment.get("type") == "queued_command" and attachment.get("commandMode", "prompt") == "prompt":
                    self._add_mid_turn_prompt(prompt_of(attachment.get("prompt")), record)
            case "queue-operation":
                self._queue_operation(record)
            case "custom-title":
                self.transcript.title, self._named_by_user = string(record.get("customTitle")), True
            case "ai-title":
                if not self._named_by_user:
                    self.transcript.title = string(record.get("aiTitle"))
            case "pr-link":
                self._messages += self._calls.link_pull_request(record.get("prUrl"), record.get("timestamp"))
            case kind:
                if str(kind) not in _BOOKKEEPING:
                    self.transcript.skipped += 1

    def _in_this_session(self, record: Json) -> bool:
        transcript, sidechain = self.transcript, bool(record.get("isSidechain"))
        if not self._seen:
            transcript.subagent = sidechain
            transcript.scripted = record.get("entrypoint") == "sdk-cli"  # `claude -p`
        transcript.branch = string(record.get("gitBranch")) or transcript.branch
        transcript.cwd = transcript.cwd or string(record.get("cwd"))
        # The last id is used, because a resumed file starts with records that carry the earlier session's id.
        if session := string(record.get("sessionId")):
            # A subagent's records carry its parent's session id, so the agent's id is added.
            transcript.session = f"{record.get('agentId', 'agent')}-{session}" if transcript.subagent else session
        return sidechain == transcript.subagent

    def _user(self, record: Json) -> None:
        content, at = mapping(record.get("message")).get("content"), record.get("timestamp")
        if record.get("isMeta") or record.get("isCompactSummary"):
            return
        finish_calls(content, self._calls)
        for block in blocks_of(content):
            result = text_of(block.get("content")) if block.get("type") == "tool_result" else ""
            if words := _REJECTION.match(result) or _ANSWERS.match(result):
                self._messages += text_messages("user", words[1], at, record.get("uuid"))
        if "<command-name>/clear</command-name>" in text_of(content)[:200]:
            self.transcript.reset_at = parse_time(at)
            self._messages.clear()
            self._prompt_index_by_parent.clear()
        elif prompt := text_messages("user", prompt_of(content), at, string(record.get("uuid"))):
            self._rewind_if_second_prompt(string(record.get("parentUuid")))
            self._messages += prompt

    def _rewind_if_second_prompt(self, parent: str | None) -> None:
        """A second prompt with the same parent means that the user rewound, so drop the first and all that followed."""
        if parent in self._prompt_index_by_parent:
            kept = self._prompt_index_by_parent[parent]
            del self._messages[kept:]
            self._prompt_index_by_parent = {
                key: count for key, count in self._prompt_index_by_parent.items() if count <= kept
            }
        elif parent:
            self._prompt_index_by_parent[parent] = len(self._messages)

    def _assistant(self, record: Json) -> None:
        message, at = mapping(record.get("message")), record.get("timestamp")
        if message.get("model") == "<synthetic>" or record.get("isApiErrorMessage"):
            return
        for reply in text_messages("assistant", text_of(message.get("content")), at, string(record.get("uuid"))):
            last = self._messages[-1] if self._messages else None
            if last and last.role == "assistant" and message.get("id") and message.get("id") == self._reply_id:
                last.text += f"\n\n{reply.text}"  # Each block of a reply is a separate record.
            else:
                self._messages.append(reply)
            self._reply_id = message.get("id")
        self._messages += start_calls(message.get("content"), self._calls, at, record.get("cwd"))

    def _queue_operation(self, record: Json) -> None:
        """Track the prompts that the user typed while the agent was busy.

        A dequeued prompt appears again as a user record. A removed one was given to the agent mid-turn and does not
        appear again, so it is added here.
        """
        operation = record.get("operation")
        if operation == "enqueue":
            self._queue.append(prompt_of(record.get("content")))
        elif operation == "popAll":
            self._queue.clear()
        elif self._queue:
            text = self._queue.pop(0)
            if operation == "remove":
                self._add_mid_turn_prompt(text, record)

    def _add_mid_turn_prompt(self, text: str, record: Json) -> None:
        recent: list[Message] = self._messages[-20:]
        if not any(message.role == "user" and message.ref is None and message.text == text for message in recent):
            self._messages += text_messages("user", text, record.get("timestamp"))
