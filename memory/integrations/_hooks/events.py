"""`afterword hook HOST`: one event in on stdin, context out on stdout.

It always exits with 0, because 2 would make the host erase the user's prompt. It only queues writes, and leaves the
slow work to the process in worker.py.
"""

import json
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from afterword import AfterwordError, InputError, Memory, Session
from afterword._system import limits
from afterword._system.files import decode
from afterword._text.injected import WORKER_VARIABLE
from afterword._text.render import fit_fenced
from afterword._text.secrets import redact
from afterword.integrations._hooks import worker
from afterword.integrations._hooks.hosts import EVENT_TIMEOUTS, HOSTS

Event = Mapping[str, Any]

_LONGEST_SECONDS = 12
_SESSION_END_SECONDS = 0.9  # Both hosts give this event little time, and one gives it only a second.


def run(host: str, options: Mapping[str, str]) -> None:
    """`options` are the CLI's `config`, `backend`, `project`, `project_name` and `user`."""
    if os.environ.get(WORKER_VARIABLE):
        return
    watchdogs = [_exit_after(_LONGEST_SECONDS)]
    try:
        if host not in HOSTS:
            raise InputError(f"name the host, as in `afterword hook codex`. The hosts are: {', '.join(HOSTS)}.")
        event = _read_event()
        if event["hook_event_name"] == "SessionEnd":
            watchdogs.append(_exit_after(_SESSION_END_SECONDS))
        if context := _handle(event, options):
            context = fit_fenced(context, characters=HOSTS[host].context_characters, tokens=HOSTS[host].context_tokens)
            output = {"hookEventName": event["hook_event_name"], "additionalContext": context}
            print(json.dumps({"hookSpecificOutput": output}), flush=True)
    except Exception as error:  # noqa: BLE001 - whatever happened, the host must carry on
        _report(error)
    finally:
        for watchdog in watchdogs:
            watchdog.cancel()


def _report(error: Exception) -> None:
    cause = str(error) if isinstance(error, AfterwordError) else f"{type(error).__name__}: {error}"
    print(f"afterword hook: {redact(cause)}", file=sys.stderr)


def _exit_after(seconds: float) -> threading.Timer:
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
    return timer


def _read_event() -> Event:
    data = sys.stdin.buffer.read(limits.HOOK_EVENT_BYTES + 1)
    if len(data) > limits.HOOK_EVENT_BYTES:
        raise InputError(f"the event is over {limits.HOOK_EVENT_BYTES:,} bytes, and was not stored.")
    try:
        event = json.loads(decode(data))
    except (ValueError, RecursionError):
        event = None
    required = ("hook_event_name", "session_id")
    if not (isinstance(event, dict) and all(isinstance(event.get(key), str) for key in required)):
        raise InputError("expected the host's event on stdin: a JSON object with hook_event_name and session_id.")
    return event


def _handle(event: Event, options: Mapping[str, str]) -> str:
    name = event["hook_event_name"]
    is_from_subagent = event.get("agent_id")  # Its prompts were not written by the user.
    if name not in EVENT_TIMEOUTS or is_from_subagent:
        return ""
    cwd = Path(options.get("project") or event.get("cwd") or Path.cwd())
    config, backend = options.get("config"), options.get("backend")
    project, user = options.get("project_name"), options.get("user")
    with Memory.open(config=config, cwd=cwd, project=project, user=user, backend=backend, background=False) as memory:
        session = memory.session(event["session_id"])
        if not memory.is_on:
            if name in ("UserPromptSubmit", "Stop"):  # Only the time is kept, so that this turn is never stored later.
                _respond(session, event)
            return ""
        context = _respond(session, event)
        transcript = event.get("transcript_path") if name in ("Stop", "PreCompact", "SessionEnd") else None
        try:
            worker.request(memory, cwd, options, session.id, transcript if isinstance(transcript, str) else None)
        except (AfterwordError, OSError) as error:  # The context is still worth printing.
            _report(error)
        return context


def _respond(session: Session, event: Event) -> str:
    match event["hook_event_name"]:
        case "SessionStart":
            if event.get("source") == "clear":
                session.reset()
            elif event.get("source") == "compact":
                session.before_compaction()
            session.command("reload")
            return session.before_turn("").system_prompt
        case "UserPromptSubmit":
            prompt = str(event.get("prompt") or "")
            is_unattended = os.environ.get("CLAUDE_CODE_SESSION_ATTENDED") == "0"  # as under `claude -p`
            session.after_turn(prompt, "", origin="script" if is_unattended else "user")
            return session.context_for(prompt)
        case "Stop":
            session.after_turn("", _last_reply(event))
        case "PreCompact":
            session.before_compaction()
        case "SessionEnd":
            session.close()
    return ""


def _last_reply(event: Event) -> str:
    """The transcript can lag, so it is read only for a host too old to send the reply."""
    if "last_assistant_message" in event or not event.get("transcript_path"):
        return str(event.get("last_assistant_message") or "")
    from afterword.transcripts import read_transcript

    last = read_transcript(Path(event["transcript_path"])).messages[-1:]
    return "".join(message.text for message in last if message.role == "assistant")
