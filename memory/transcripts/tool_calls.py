"""Pair each tool call with its result, and reduce the two to a `ToolCall`. Other output is not kept."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from afterword._backend.tool_arguments import as_fields, patched_paths, paths_in, script_in
from afterword._backend.tool_call import Command, ToolCall, ToolKind, ToolStatus
from afterword._errors import InputError
from afterword._system import limits
from afterword._text.blame import Failure, blame
from afterword._text.injected import without_injected
from afterword._text.sanitize import Sanitizer
from afterword._text.secrets import MASK
from afterword._text.shell import Invocation, parse
from afterword._text.strings import one_line, parse_time, shorten
from afterword._text.tool_errors import errors_in, was_refused
from afterword.transcripts.model import Json, Message, mapping, string, text_of
from afterword.transcripts.shell import commands, commit_message, statuses

_SUBJECT_KEYS = ("command", "cmd", "file_path", "path", "pattern", "query", "url", "description")
_FOLDER_KEYS = ("workdir", "working_directory", "cwd", "dir_path", "directory")
_EDITING_TOOL = re.compile(r"edit|write(?!_stdin)|patch|replace|create_file|^create$", re.I)
_READING_TOOL = re.compile(r"read|view", re.I)
_ERROR_LINE = re.compile(r"^.*\b(?:error|fatal|fail|exception|denied|not found|cannot).*$", re.I | re.M)
_EXIT_CODE = re.compile(r'(?:exited with code|exit code:?|"exit_code":) ?(-?\d+)', re.I)
_COMMIT_MADE = re.compile(r"^(?:\[[^\]\n]{1,200} )?[0-9a-f]{7,40}\]? (.+)$", re.M)  # by `git commit` or `git log`
_PULL_REQUEST_URL = re.compile(r"https://[\w.:-]+/[\w./-]{1,200}/(?:pull|merge_requests)/\d+")
_OPENS_PULL_REQUEST = re.compile(r"\b(?:gh pr|glab mr) create\b")
_MOST_COMMANDS, _MOST_PATHS = 20, 100
_OUTPUT_END_CHARS, _ERROR_SEARCH_CHARS, _LABEL_CHARS, _PATH_CHARS = 4000, 1500, 200, 500
_LONGEST_SECRET_CHARS = 1000


@dataclass
class _Started:
    message: Message
    label: str
    script: str
    invocations: list[Invocation]
    folder: str
    escalated: bool
    failures: dict[int, Failure] = field(default_factory=dict)  # A slow command's output comes in several results.

    def commands(self, status: ToolStatus) -> tuple[Command, ...]:
        found = commands(self.invocations, status, self.folder, self.failures, escalated=self.escalated)
        return tuple(found)[-_MOST_COMMANDS:]


class ToolCalls:
    """A call's message is made when the call starts, and is updated by each result that arrives for it.

    A secret that has been cut in two is no longer recognised, so the sanitizer masks any text before it is cut up.
    Without one, such text is left out.
    """

    def __init__(self, sanitizer: Sanitizer | None) -> None:
        self._sanitizer = sanitizer
        self._started: dict[str, _Started] = {}
        self._linked: set[str] = set()

    def start(self, call_id: object, name: object, arguments: object, at: object, folder: object = None) -> Message:
        fields, name = as_fields(arguments), str(name)[:60]
        script = script_in(fields)
        paths = patched_paths(fields)
        kind = _kind(name, script, is_patch=bool(paths))
        heading = f"{name} {_subject(fields) or ', '.join(paths)}"
        start = self._clean_start(heading, 3 * _LABEL_CHARS) if len(heading) > _LABEL_CHARS else heading
        label = shorten(one_line(start), _LABEL_CHARS)
        if kind in ("edit", "read") and not paths:
            paths = paths_in(fields)
        folder = _first_string(fields, _FOLDER_KEYS) or string(folder) or ""
        script = self._clean_start(script, limits.SCRIPT_CHARS) if kind == "command" else ""
        paths, key = [self._cut(path) for path in paths[:_MOST_PATHS]], self._key(call_id, heading)
        message = Message("tool", label, parse_time(at), call_key=key)
        invocations = parse(script) if script else []
        started = _Started(message, label, script, invocations, self._cut(folder), _is_escalated(fields))
        self._started[str(call_id)] = started
        # Its commands are known even if its result never comes.
        message.call = ToolCall(kind=kind, commands=started.commands("unknown") if script else (), paths=tuple(paths))
        return message

    def has_started(self, call_id: object) -> bool:
        return str(call_id) in self._started

    def finish(self, call_id: object, status: ToolStatus, output: str = "", *, ran: bool = True) -> None:
        """`ran` is false for a call that was refused or cancelled, which says nothing about its commands."""
        started = self._started.get(str(call_id))
        if not started or not (call := started.message.call):
            return
        status = call.status if status == "unknown" else status
        error = ""
        if status == "failed":
            error = self._cause(output) or call.error
        ran = ran and not was_refused(output)
        script_status: ToolStatus = status if ran else "unknown"
        if ran and output and any(each != "ok" for each in statuses(started.invocations, status)):
            started.failures = self._failures(started, output) | started.failures
        results = _script_results(call, started, script_status, output) if started.invocations else {}
        call = ToolCall(kind=call.kind, status=status, error=error, paths=call.paths, **results)
        ending = {"ok": " → ok", "failed": f" → failed: {error}".rstrip(": "), "unknown": ""}[status]
        started.message.text, started.message.call = started.label + ending, call

    def link_pull_request(self, url: object, at: object) -> list[Message]:
        """A pull request that the host itself recorded. Hosts repeat such a record, so it counts once."""
        link = _PULL_REQUEST_URL.match(str(url))
        if not link or link[0] in self._linked:
            return []
        self._linked.add(link[0])
        call = ToolCall(status="ok", pull_request=link[0])
        return [Message("tool", f"pull request {link[0]}", parse_time(at), call=call, call_key=link[0])]

    def _key(self, call_id: object, heading: str) -> str:
        """Stored ids are hashes of this, so its form must not change."""
        start = self._clean(heading[: 3 * _LABEL_CHARS]) if len(heading) > _LABEL_CHARS else heading
        return f"{call_id} {shorten(one_line(start), _LABEL_CHARS)}"

    def _failures(self, started: _Started, output: str) -> dict[int, Failure]:
        """An error whose words may be part of a secret is left out, since the rest of its line is not kept."""
        if not (errors := errors_in(output)):
            return {}
        if len(own := without_injected(output)) < len(output.strip()):
            errors = errors_in(own)
        failures = blame(started.script, started.invocations, errors)
        return {
            index: each
            for index, each in failures.items()
            if each.error.quote in (line := self._clean(each.error.line))
            and (each.cause != "denied" or each.subject[1:] in line or each.subject[1:] not in each.error.line)
        }

    def _cause(self, output: str) -> str:
        """The line of a failed call's output that best says why it failed."""
        output = self._clean_start(output, _ERROR_SEARCH_CHARS)
        line = _ERROR_LINE.search(output)
        return shorten(one_line(line[0] if line else output), 120)

    def _cut(self, path: str) -> str:
        return path if len(path) <= _PATH_CHARS else self._clean_start(path, _PATH_CHARS)

    def _clean(self, text: str) -> str:
        return self._sanitizer.redacted(text) if self._sanitizer else ""

    def _clean_start(self, text: str, length: int) -> str:
        """The start of a text, cleaned. More is cleaned than is kept, since a secret may lie across the cut."""
        end = length + _LONGEST_SECRET_CHARS
        cleaned = self._clean(text[:end])
        if len(text) > end:  # The extra part may itself end in half a secret, so it is dropped, back to the last mask.
            masked, mask, rest = cleaned.rpartition(MASK)
            cleaned = masked + mask + rest[:-_LONGEST_SECRET_CHARS]
        return cleaned[:length]


def from_runtime(tool_calls: Iterable[object], sanitizer: Sanitizer) -> list[Message]:
    """The calls that a runtime passed to `after_turn`. OpenAI's and Anthropic's own shapes are understood too."""
    calls = ToolCalls(sanitizer)
    messages: list[Message] = []
    for given in tool_calls:
        if not isinstance(given, Mapping) or given.get("status") not in (None, *get_args(ToolStatus)):
            raise InputError(
                'Each of tool_calls must be a dict such as {"name": "bash", "arguments": {"command": "make"}, '
                '"status": "ok"}, whose status is ok, failed or unknown. The turn was kept without them.'
            )
        if len(messages) == limits.TOOL_CALLS:
            break
        call, id = mapping(given.get("function")) or given, os.urandom(8).hex()
        output = text_of(given.get("output"))
        messages.append(calls.start(id, call.get("name", "tool"), call.get("arguments") or call.get("input"), None))
        calls.finish(id, given.get("status") or status_from_exit_code(output), output)
    return messages


def status_from_exit_code(text: str, default: ToolStatus = "unknown") -> ToolStatus:
    """Hosts put the exit code before or after the output, so only the two ends are searched."""
    code = _EXIT_CODE.search(f"{text[:400]}\n{text[-200:]}")
    if not code:
        return default
    return "ok" if code[1] == "0" else "failed"


def status_of(code: object) -> ToolStatus:
    """What an exit code says. A command that was killed, or is still running, has none."""
    if not isinstance(code, int):
        return "unknown"
    return "failed" if code else "ok"


def _script_results(earlier: ToolCall, started: _Started, status: ToolStatus, output: str) -> dict[str, Any]:
    """The fields of a call that depend on its script.

    Commits and a pull request from an `earlier` result are kept unless this result has its own.
    """
    invocations, commits, url = started.invocations, [], None
    output = f"{output[:_OUTPUT_END_CHARS]}\n{output[-_OUTPUT_END_CHARS:]}"
    if "commit" in started.script:
        # If the status is not known to be ok, a commit still counts when git printed its subject.
        for invocation, own_status in zip(invocations, statuses(invocations, status), strict=True):
            message = commit_message(invocation)
            if message and (own_status == "ok" or message.partition("\n")[0].strip() in _COMMIT_MADE.findall(output)):
                commits.append(message)
    if any(_OPENS_PULL_REQUEST.search(" ".join(each.words[:5])) for each in invocations):
        url = _PULL_REQUEST_URL.search(output)
    return {
        "commands": started.commands(status),
        "commits": tuple(commits) or earlier.commits,
        "pull_request": url[0] if url else earlier.pull_request,
    }


def _first_string(fields: Json, keys: Iterable[str]) -> str | None:
    for key in keys:
        if value := string(fields.get(key)):
            return value
    return None


def _is_escalated(fields: Json) -> bool:
    """Whether the call asked to run outside the sandbox, as Codex and Claude Code put that."""
    is_flagged = fields.get("with_escalated_permissions") is True or fields.get("dangerouslyDisableSandbox") is True
    return is_flagged or fields.get("sandbox_permissions") in ("require_escalated", "with_additional_permissions")


def _kind(name: str, script: str, *, is_patch: bool) -> ToolKind:
    if is_patch or _EDITING_TOOL.search(name):
        return "edit"
    if script:
        return "command"
    return "read" if _READING_TOOL.search(name) else "other"


def _subject(fields: Json) -> str:
    subject = next((fields[key] for key in _SUBJECT_KEYS if fields.get(key)), "")
    return " ".join(map(str, subject)) if isinstance(subject, list) else str(subject)
