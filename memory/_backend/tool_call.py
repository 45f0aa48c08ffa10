"""A tool call, reduced to what it shows about a project: what ran, what changed, and whether it worked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

ToolKind = Literal["command", "edit", "read", "other"]
ToolStatus = Literal["ok", "failed", "unknown"]


@dataclass(frozen=True)
class Command:
    """One program that a shell script ran. `folder` is where it ran, and is "" for the project's root.

    Its status may differ from the script's: `make test | tail` succeeds even if the tests fail.

    `filters` has the programs that its output was piped to, with only their options. It is `escalated` if it ran
    outside the host's sandbox. `machine` is a hash of the home folder that it ran in, if it ran in one. It has a
    `cause` if the fault lay in the command or the machine: see `_text/blame.py`.
    """

    text: str
    status: ToolStatus
    folder: str = ""
    filters: str = ""
    escalated: bool = False
    machine: str = ""
    cause: str = ""
    subject: str = ""
    tool: str = ""
    error: str = ""

    def cleaned(self, clean: Callable[[str], str], folder: str) -> "Command":
        """The command in that folder, with `clean` applied to each of its texts."""
        fields: dict[str, Any] = vars(self) | {"folder": folder}
        for name in ("text", "folder", "filters", "subject", "tool", "error"):
            fields[name] = fields[name] and clean(fields[name])
        return Command(**fields)

    def to_json(self) -> dict[str, Any]:
        """Empty fields of later formats are left out, so that reading a transcript again changes few stored calls."""
        return {name: value for name, value in vars(self).items() if value or name in ("text", "folder")}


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
        commands = [command.to_json() for command in self.commands]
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
