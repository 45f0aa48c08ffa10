"""The values that cross the public interface."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

Budget = Literal["low", "mid", "high"]


@dataclass(frozen=True)
class Item:
    """Something to remember. With a `speaker` or a `session` it is a turn of a conversation; otherwise a note."""

    text: str
    speaker: str | None = None
    at: datetime | None = None
    session: str | None = None
    ref: str | None = None


@dataclass(frozen=True, kw_only=True)
class Hit:
    """One recalled item, or one passage of a long one. Scores compare only within one result."""

    id: str
    text: str
    ref: str | None = None
    speaker: str | None = None
    at: datetime | None = None
    session: str | None = None
    score: float = 0.0
    superseded: bool = False


@dataclass(frozen=True)
class Answer:
    """What `reflect` concluded, and the evidence. `[1]` in the text is `sources[0]`."""

    text: str
    sources: list[Hit] = field(default_factory=list)


@dataclass(frozen=True)
class Tool:
    """A tool to offer the model. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]

    def for_openai(self) -> dict[str, Any]:
        """This tool as an entry of `tools` in a Chat Completions request."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def for_anthropic(self) -> dict[str, Any]:
        """This tool as an entry of `tools` in a Messages request."""
        return {"name": self.name, "description": self.description, "input_schema": self.parameters}


@dataclass(frozen=True)
class Turn:
    """What memory adds to one model request."""

    system_prompt: str = ""
    context: str = ""
    tools: list[Tool] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Status:
    """The state of memory. `str()` of it is a report for people.

    `queued` counts all that is acknowledged and not yet delivered; `held` is the part that waits for its
    session's next retain. `details` is the backend's own report, and its keys may change.
    """

    backend: str
    scope: str
    healthy: bool = True
    queued: int = 0
    held: int = 0
    set_aside: list[str] = field(default_factory=list)
    last_success: datetime | None = None
    last_error: str | None = None
    warnings: list[str] = field(default_factory=list)
    details: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = [
            ("backend", self.backend if self.healthy else f"{self.backend} (not working)"),
            ("scope", self.scope),
            *self.details.items(),
            ("queue", f"{self.queued} waiting" + (f", {self.held} until the next retain" if self.held else "")),
            *(("set aside", reason) for reason in self.set_aside),
            ("last success", f"{self.last_success:%Y-%m-%d %H:%M:%S %Z}" if self.last_success else "none"),
            ("last error", self.last_error or "none"),
            *(("warning", warning) for warning in self.warnings),
        ]
        width = max(len(label) for label, _ in rows) + 2
        return "\n".join(label.ljust(width) + value.replace("\n", "\n" + " " * width) for label, value in rows)
