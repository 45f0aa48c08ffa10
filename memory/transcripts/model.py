"""The format-independent model of a transcript, and the helpers that every reader shares."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from afterword._backend.tool_call import ToolCall
from afterword._text.injected import typed_by_user, without_injected
from afterword._text.strings import parse_time
from afterword._types import Origin

Role = Literal["user", "assistant", "tool"]
Json = Mapping[str, Any]


@dataclass(slots=True)
class Message:
    """`inherited` marks history that a fork copied from its parent. `ref` is the host's own id, if it keeps one.

    `origin` says who really wrote a message that has the user's role. A tool call's text is one line for search.
    `call_key` identifies the call, whatever its result.
    """

    role: Role
    text: str
    at: datetime | None = None
    ref: str | None = None
    inherited: bool = False
    call: ToolCall | None = None
    call_key: str = ""
    origin: Origin = "user"


@dataclass
class Transcript:
    """The messages of one session since its latest reset, without those that the user undid by rewinding.

    `scripted` means that a program wrote the prompts. `skipped` counts the records that could not be read.
    `unknown` counts, by name, the shapes of record that the reader does not know.
    """

    format: str
    session: str | None = None
    cwd: str | None = None
    cwd_hash: str | None = None
    parent: str | None = None
    subagent: bool = False
    scripted: bool = False
    title: str | None = None
    branch: str | None = None
    reset_at: datetime | None = None
    messages: list[Message] = field(default_factory=list)
    skipped: int = 0
    unknown: Counter[str] = field(default_factory=Counter)


def text_messages(role: Role, text: str, at: object, ref: str | None = None) -> list[Message]:
    """A list of one message, without the text that the host injected. The list is empty if no other text is left."""
    text = typed_by_user(text) if role == "user" else without_injected(text)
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
    """The text that the user typed.

    Each block is cleaned separately, since a host may put its own text in one block and the user's in the next.
    """
    return "\n\n".join(filter(None, map(typed_by_user, texts_of(content))))


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def string(value: object) -> str | None:
    return value if isinstance(value, str) and value else None
