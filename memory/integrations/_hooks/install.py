"""Work out how a host's files must change to gain or lose Afterword's hooks and MCP entry."""

import difflib
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomlkit

from afterword import InputError
from afterword._settings.load import builtin_keys
from afterword._system.files import decode, storage_errors
from afterword._text.secrets import redact
from afterword.integrations._hooks.hosts import EVENT_TIMEOUTS, HOSTS, Host

_NAME = "afterword"
_OUR_HOOK = re.compile(r"""(?:^|[\s/\\"'])afterword(?:\.exe)?["']? (?:--config .+ )?hook (?:claude-code|codex)\b""")

Table = MutableMapping[str, Any]


@dataclass(frozen=True)
class Change:
    path: Path
    before: str
    after: str

    def diff(self) -> str:
        """The diff is redacted and has little context, because a host's settings may hold other programs' keys."""
        name, before, after = str(self.path), self.before.splitlines(), self.after.splitlines()
        return redact("\n".join(difflib.unified_diff(before, after, name, name, n=1, lineterm="")))


def plan(name: str, *, remove: bool, config: Path | None) -> list[Change]:
    """Only the files that would differ. Nothing is written."""
    host = HOSTS[name]
    program = [*_program(), *(["--config", str(config)] if config else [])]
    hook = None if remove else _quoted([*program, "hook", name])
    changes = [_edited(host.hooks_file, lambda settings: _set_hooks(settings, hook))]
    if remove or has_mcp():
        server = None if remove else [*program, "mcp"]
        changes.append(_edited(host.mcp_file, lambda settings: _set_server(settings, host, server)))
    return [change for change in changes if change.before != change.after]


def has_mcp() -> bool:
    return find_spec("mcp") is not None


def installed_hooks(host: Host) -> dict[str, str]:
    """The command that each event runs."""
    found: dict[str, str] = {}

    def collect(settings: Table) -> None:
        for event, groups in settings.get("hooks", {}).items():
            found.update(
                (event, hook["command"]) for group in groups for hook in group.get("hooks", []) if _is_ours(hook)
            )

    _edited(host.hooks_file, collect)
    return found


def _program() -> list[str]:
    """The full path, since a host may have another PATH. It survives upgrades, so Codex goes on trusting the hook."""
    script = shutil.which(_NAME, path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-P", "-m", _NAME]


def _quoted(words: list[str]) -> str:
    if os.name == "nt":
        return " ".join(f'"{word}"' if " " in word else word for word in words).replace("\\", "/")
    return shlex.join(words)


def _edited(path: Path, edit: Callable[[Table], None]) -> Change:
    with storage_errors(path):
        before = decode(path.read_bytes()) if path.exists() else ""
    is_toml = path.suffix == ".toml"

    def parse() -> Any:
        return tomlkit.parse(before) if is_toml else json.loads(before.strip() or "{}")

    try:
        settings, original = parse(), parse()
        edit(settings)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else "its layout is not the host's usual one"
        raise InputError(f"{path} cannot be edited: {cause}. Repair it and try again. Nothing was changed.") from error
    if settings == original:
        return Change(path, before, before)
    if is_toml:
        after = tomlkit.dumps(settings)
    else:
        indent = re.search(r"^[ \t]+", before, re.M)
        after = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
    return Change(path, before, re.sub(r"\r?\n", "\r\n", after) if "\r\n" in before else after)


def _is_ours(hook: Table) -> bool:
    return bool(_OUR_HOOK.search(str(hook.get("command"))))


def _set_hooks(settings: Table, command: str | None) -> None:
    """An entry of ours is updated where it stands, because Codex ties trust to a hook's position too."""
    events = settings.get("hooks", {})
    had_hooks = bool(events)
    for event, timeout in EVENT_TIMEOUTS.items():
        groups = events.get(event, [])
        ours = [(group, hook) for group in groups for hook in group.get("hooks", []) if _is_ours(hook)]
        if command and ours:
            ours.pop(0)[1]["command"] = command
        elif command:
            events[event] = [*groups, {"hooks": [{"type": "command", "command": command, "timeout": timeout}]}]
        for group, hook in ours:
            group["hooks"].remove(hook)
            if not group["hooks"]:
                groups.remove(group)
            if not groups:
                del events[event]
    if events:
        settings["hooks"] = events
    elif had_hooks:
        del settings["hooks"]


def _set_server(settings: Table, host: Host, command: list[str] | None) -> None:
    is_toml = host.mcp_file.suffix == ".toml"
    key = "mcp_servers" if is_toml else "mcpServers"
    if not command:
        if settings.get(key, {}).pop(_NAME, None) is not None and not settings[key]:
            del settings[key]
        return
    entry: dict[str, Any] = {"command": command[0], "args": command[1:]}
    if is_toml:  # Codex hands a server only the variables that it names.
        variables = [key.rules["env"] for key in builtin_keys().values() if key.rules.get("env")]
        entry["env_vars"] = ["AFTERWORD_HOME", "AFTERWORD_CONFIG", "HF_HOME", *variables]
    if key not in settings:
        settings[key] = tomlkit.table(is_super_table=True) if is_toml else {}
    if _NAME in settings[key]:
        settings[key][_NAME].update(entry)
    else:
        settings[key][_NAME] = entry if is_toml else {"type": "stdio", **entry}
