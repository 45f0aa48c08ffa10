"""The neutral shape of a transcript, and the helpers that every reader shares."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from afterword._harness import users_words, without_injected
from afterword._redaction import redact
from afterword._text import one_line, parse_time, shorten

Role = Literal["user", "assistant", "tool"]
Json = Mapping[str, Any]

_SUBJECT_KEYS = ("command", "cmd", "file_path", "path", "pattern", "query", "url", "description")
_PATCHED_FILE = re.compile(r"^\*\*\* (?:Add|Update|Delete) File: (.+)$", re.M)
_ERROR_LINE = re.compile(r"^.*\b(?:error|fatal|fail|exception|denied|not found|cannot).*$", re.I | re.M)


@dataclass(slots=True)
class Message:
    """`inherited` marks history that a fork copied from its parent. `ref` is the host's own id, if it keeps one."""

    role: Role
    text: str
    at: datetime | None = None
    ref: str | None = None
    inherited: bool = False


@dataclass
class Transcript:
    """The live branch of one session, after its latest reset."""

    format: str
    session: str | None = None
    cwd: str | None = None
    cwd_hash: str | None = None
    parent: str | None = None
    subagent: bool = False
    reset_at: datetime | None = None
    messages: list[Message] = field(default_factory=list)
    skipped: int = 0


class ToolCalls:
    """Shrinks each call and its result to one line: what was run, and how it ended."""

    def __init__(self) -> None:
        self._waiting: dict[str, Message] = {}

    def start(self, call_id: object, name: object, arguments: object, at: object) -> Message:
        message = Message("tool", _excerpt(f"{str(name)[:60]} {_subject(arguments)}", 200), parse_time(at))
        self._waiting[str(call_id)] = message
        return message

    def finish(self, call_id: object, *, failed: bool, output: str = "") -> None:
        if message := self._waiting.pop(str(call_id), None):
            message.text += f" → failed: {_cause(output)}".rstrip(": ") if failed else " → ok"


def spoken(role: Role, text: str, at: object, ref: str | None = None) -> list[Message]:
    """One message without harness text, or none if nothing else was in it."""
    text = users_words(text) if role == "user" else without_injected(text)
    return [Message(role, text, parse_time(at), ref)] if text else []


def blocks_of(content: object) -> Iterator[Json]:
    for block in content if isinstance(content, list) else [content]:
        if isinstance(block, str):
            yield {"type": "text", "text": block}
        elif isinstance(block, dict):
            yield block


def texts_of(content: object) -> list[str]:
    """The text blocks, without reasoning or media."""
    return [
        block["text"]
        for block in blocks_of(content)
        if isinstance(block.get("text"), str) and not block.get("thought") and block.get("type") != "reasoning"
    ]


def text_of(content: object) -> str:
    return "\n\n".join(texts_of(content))


def prompt_of(content: object) -> str:
    """A host may put its own text in one block and the user's in the next, so each is judged alone."""
    return "\n\n".join(filter(None, map(users_words, texts_of(content))))


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def string(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _subject(arguments: object) -> str:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return ", ".join(_PATCHED_FILE.findall(str(arguments)))
    subject = next((value for key in _SUBJECT_KEYS if (value := mapping(arguments).get(key))), "")
    return " ".join(map(str, subject)) if isinstance(subject, list) else str(subject)


def _cause(output: str) -> str:
    # Redact before choosing a line: half a secret is no longer recognised.
    output = redact(output[:1500])
    line = _ERROR_LINE.search(output)
    return shorten(one_line(line[0] if line else output), 120)


def _excerpt(text: str, limit: int) -> str:
    return shorten(one_line(redact(text[: limit * 3]) if len(text) > limit else text), limit)
