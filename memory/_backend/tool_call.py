"""A tool call, reduced to what it shows about a project: what ran, what changed, and whether it worked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

ToolKind = Literal["command", "edit", "read", "other"]
ToolStatus = Literal["ok", "failed", "unknown"]


@dataclass(frozen=True)
class Command:
    """One program that a shell script ran. `folder` is where it ran, and is "" for the project's root.

    Its status may differ from the script's: `make test | tail` succeeds even if the tests fail.
    """

    text: str
    status: ToolStatus
    folder: str = ""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """`commits` holds the whole message of each commit that the call is known to have made."""

    kind: ToolKind = "other"
    status: ToolStatus = "unknown"
    error: str = ""
    commands: tuple[Command, ...] = ()
    paths: tuple[str, ...] = ()
    commits: tuple[str, ...] = ()
    pull_request: str = ""

    def to_json(self) -> dict[str, Any]:
        commands = [dict(vars(command)) for command in self.commands]
        return vars(self) | {"commands": commands, "paths": list(self.paths), "commits": list(self.commits)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ToolCall":
        return cls(
            kind=fields.get("kind", "other"),
            status=fields.get("status", "unknown"),
            error=fields.get("error", ""),
            commands=tuple(Command(**command) for command in fields.get("commands", ())),
            paths=tuple(fields.get("paths", ())),
            commits=tuple(fields.get("commits", ())),
            pull_request=fields.get("pull_request", ""),
        )
