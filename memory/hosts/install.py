"""Add Afterword's hooks and MCP entry to a host's JSON or TOML settings, take them out, or check them.

All that is not ours is kept.
"""

import difflib
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomlkit

from afterword._errors import AfterwordError, InputError
from afterword._hosts import load_host
from afterword._hosts.host import TURN_EVENTS, Host, InstalledHook, Table
from afterword._settings.load import builtin_keys
from afterword._system.files import decode, storage_errors, write_atomically
from afterword._text.sanitize import Sanitizer
from afterword._types import Check

_NAME = "afterword"
_OUR_HOOK = re.compile(r"""(?:^|[\s/\\"'])afterword(?:\.exe)?["']? (?:--config .+ )?hook [a-z]""")
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.S)
# The timeouts that `setup` gives. No host waits long at the end of a session, and Codex allows at most 3.
_SECONDS, _SESSION_END_SECONDS = 15, 3


@dataclass(frozen=True)
class Change:
    """A file that is ours alone is deleted once it is empty."""

    path: Path
    before: str
    after: str

    def diff(self) -> str:
        """The diff is redacted and has little context, because a host's settings may hold other programs' keys."""
        name, before, after = str(self.path), self.before.splitlines(), self.after.splitlines()
        return Sanitizer().redacted("\n".join(difflib.unified_diff(before, after, name, name, n=1, lineterm="")))

    def apply(self) -> None:
        if self.after or self.path.stem != _NAME:
            write_atomically(self.path, self.after)
            return
        with storage_errors(self.path):
            self.path.unlink(missing_ok=True)


def plan(name: str, *, remove: bool, config: Path | None) -> list[Change]:
    """Only the files that would differ. Nothing is written."""
    host = load_host(name)
    program = [*_program(), *(["--config", str(config)] if config else [])]
    hook = None if remove else _quoted([*program, "hook", name])
    changes = []
    for path in dict.fromkeys([host.hooks_file, *([host.mcp_file] if remove or has_mcp() else [])]):
        before = _text(path)
        with _layout_errors(path, "edited", " Nothing was changed."):
            settings = _parse(host, path, before)
            if path == host.hooks_file:
                _set_hooks(settings, host, hook)
            if path == host.mcp_file and (remove or has_mcp()):
                _set_server(settings, host, None if remove else [*program, "mcp"])
        if settings == _parse(host, path, before):
            continue
        if host.allows_comments and _without_comments(before) != before:
            raise InputError(
                f"{path} has comments, which an edit would lose. Take them out and try again. Nothing was changed."
            )
        changes.append(Change(path, before, _dumped(settings, path, before)))
    return changes


def is_installed(name: str) -> bool:
    """A host that has never run has only its program, and one that runs in an editor has only its folder."""
    host = load_host(name)
    return os.path.isdir(host.folder) or bool(shutil.which(host.folder_name.lstrip(".")))  # noqa: PTH112 - Path's raises


def has_mcp() -> bool:
    return find_spec("mcp") is not None


def is_left_to_plugin(host: Host) -> bool:
    """Whether the host's plug-in is enabled and can find Afterword, so that there is nothing for `setup` to add."""
    try:
        with _reading(host, host.hooks_file) as settings:
            return host.has_plugin(settings) and not _our_hooks(settings) and _plugin_finds_program()
    except AfterwordError:  # `plan` reports it.
        return False


def check(name: str) -> Check | None:
    """Whether the host's hooks would run. None if it has neither our hooks nor our plug-in."""
    host = load_host(name)
    try:
        with _reading(host, host.hooks_file) as settings:
            return _check(name, host, settings)
    except AfterwordError as error:
        return Check(f"{name} hooks", "fault", str(error))


def _check(name: str, host: Host, settings: Table) -> Check | None:
    label, fix = f"{name} hooks", f"Run `afterword setup {name}`."
    hooks, has_plugin = _our_hooks(settings), host.has_plugin(settings)
    if not (hooks or has_plugin):
        return None
    if not (hooks or _plugin_finds_program()):
        return Check(label, "fault", f"The plug-in cannot find `afterword` on PATH. {fix}")
    if hooks and (missing := host.events.keys() - {hook.event for hook in hooks}):
        loses_turns = any(host.events[event] in TURN_EVENTS for event in missing)
        problem = f"There is no hook for {', '.join(sorted(missing))}. {fix}"
        return Check(label, "fault" if loses_turns else "warning", problem)
    for hook in hooks:
        if not shutil.which(program := shlex.split(hook.fields["command"])[0]):
            return Check(label, "fault", f"They run {program}, which does not exist. {fix}")
    with _reading(host, host.mcp_file) as mcp:
        if obstacle := host.why_hooks_do_not_run(settings, mcp, hooks):
            return Check(label, "warning", obstacle)
    if hooks and has_plugin:
        advice = f"Disable the plug-in, or run `afterword setup {name} --remove`."
        return Check(label, "warning", f"The plug-in is enabled too, so the tools may be listed twice. {advice}")
    return Check(label, "ok", str(host.hooks_file) if hooks else "from the plug-in")


def _plugin_finds_program() -> bool:
    """It looks in the same places as plugin/scripts/run.sh."""
    return bool(shutil.which(_NAME) or shutil.which(_NAME, path=Path.home() / ".local/bin"))


def _program() -> list[str]:
    """The full path, since a host may have another PATH. It survives upgrades, so Codex goes on trusting the hook."""
    script = shutil.which(_NAME, path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-P", "-m", _NAME]


def _quoted(words: list[str]) -> str:
    if os.name == "nt":
        return " ".join(f'"{word}"' if " " in word else word for word in words).replace("\\", "/")
    return shlex.join(words)


def _our_hooks(settings: Table) -> list[InstalledHook]:
    """An event lists groups of hooks, or for some hosts the hooks themselves."""
    found = []
    for event, groups in settings.get("hooks", {}).items():
        if not isinstance(groups, list):  # A host may keep a switch beside its events.
            continue
        for group_index, group in enumerate(groups):
            hooks = group.get("hooks", [group]) if isinstance(group, dict) else []
            for hook_index, hook in enumerate(hooks):
                if _OUR_HOOK.search(str(hook.get("command"))):
                    found.append(InstalledHook(event, group_index, hook_index, group, hook))
    return found


def _set_hooks(settings: Table, host: Host, command: str | None) -> None:
    """An entry of ours is updated where it stands, because a host may tie trust to a hook's position."""
    events, installed = settings.get("hooks", {}), _our_hooks(settings)
    for event, shared_name in host.events.items():
        ours = [hook for hook in installed if hook.event == event]
        if command and ours:
            ours.pop(0).fields["command"] = command
        elif command:
            seconds = _SESSION_END_SECONDS if shared_name == "SessionEnd" else _SECONDS
            events.setdefault(event, []).append(host.hook_entry(event, command, seconds))
        for hook in reversed(ours):
            _remove_hook(events, hook)
    if events:
        settings["hooks"] = events
    elif installed:
        del settings["hooks"]
    host.finish_hooks_file(settings)


def _remove_hook(events: Table, hook: InstalledHook) -> None:
    if "hooks" in hook.group:
        del hook.group["hooks"][hook.hook_index]
    if not hook.group.get("hooks"):
        del events[hook.event][hook.group_index]
    if not events[hook.event]:
        del events[hook.event]


def _set_server(settings: Table, host: Host, command: list[str] | None) -> None:
    key = host.mcp_key
    if not command:
        if settings.get(key, {}).pop(_NAME, None) is not None and not settings[key]:
            del settings[key]
        return
    variables = [each.rules["env"] for each in builtin_keys().values() if each.rules.get("env")]
    entry = host.server_entry(command[0], command[1:], ["AFTERWORD_HOME", "AFTERWORD_CONFIG", "HF_HOME", *variables])
    if key not in settings:
        settings[key] = tomlkit.table(is_super_table=True) if host.mcp_file.suffix == ".toml" else {}
    if _NAME in settings[key]:
        entry.pop("tools", None)  # The user may have narrowed them.
        settings[key][_NAME].update(entry)
    else:
        settings[key][_NAME] = entry


@contextmanager
def _reading(host: Host, path: Path) -> Iterator[Table]:
    """Yield the settings. If the block trips over their layout, the error says so."""
    with _layout_errors(path, "read", ""):
        yield _parse(host, path, _text(path))


def _dumped(settings: Table, path: Path, before: str) -> str:
    """The file's new text, with the indentation and the line endings that it had before."""
    if not settings and path.stem == _NAME:
        return ""
    if path.suffix == ".toml":
        after = tomlkit.dumps(settings)
    else:
        indent = re.search(r"^[ \t]+", before, re.M)
        after = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
    return re.sub(r"\r?\n", "\r\n", after) if "\r\n" in before else after


def _text(path: Path) -> str:
    with storage_errors(path):
        return decode(path.read_bytes()) if path.exists() else ""


def _parse(host: Host, path: Path, text: str) -> Any:
    if path.suffix == ".toml":
        return tomlkit.parse(text)
    return json.loads((_without_comments(text) if host.allows_comments else text).strip() or "{}")


def _without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda match: match[1] or "", text)


@contextmanager
def _layout_errors(path: Path, verb: str, ending: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else "its layout is not the host's usual one"
        raise InputError(f"{path} cannot be {verb}: {cause}. Repair it and try again.{ending}") from error
