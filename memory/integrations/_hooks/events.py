"""`afterword hook HOST`: one event in on stdin, context out on stdout.

It always exits 0, because 2 would erase the user's prompt. It only queues; `_background` does the slow work.
"""

import json
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from afterword._errors import AfterwordError, InputError
from afterword._memory import Memory
from afterword._runtime.runtime import Runtime
from afterword._session.session import Session
from afterword._settings.load import ConfigFile
from afterword._settings.yaml_edit import BACKEND
from afterword._system import limits
from afterword._system.files import decode
from afterword._text.injected import WORKER_VARIABLE
from afterword._text.render import fit_fenced
from afterword._text.secrets import redact
from afterword.integrations._hooks import worker
from afterword.integrations._hooks.hosts import EVENT_TIMEOUTS, HOSTS

Event = Mapping[str, Any]

_LONGEST_SECONDS = 12
_SESSION_END_SECONDS = 0.9  # the least that either host allows by default


def run(host: str, options: Mapping[str, str]) -> None:
    """`options` are the CLI's `config`, `backend` and `project`."""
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
            print(
                json.dumps(
                    {"hookSpecificOutput": {"hookEventName": event["hook_event_name"], "additionalContext": context}}
                ),
                flush=True,
            )
    except Exception as error:  # noqa: BLE001 - whatever happened, the host must carry on
        cause = str(error) if isinstance(error, AfterwordError) else f"{type(error).__name__}: {error}"
        print(f"afterword hook: {redact(cause)}", file=sys.stderr)
    finally:
        for watchdog in watchdogs:
            watchdog.cancel()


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
    if not isinstance(event, dict) or not all(
        isinstance(event.get(key), str) for key in ("hook_event_name", "session_id")
    ):
        raise InputError("expected the host's event on stdin: a JSON object with hook_event_name and session_id.")
    return event


def _handle(event: Event, options: Mapping[str, str]) -> str:
    if event["hook_event_name"] not in EVENT_TIMEOUTS or event.get(
        "agent_id"
    ):  # A subagent's prompts are not the user's.
        return ""
    runtime = Runtime(
        ConfigFile.locate(None, options.get("config")),
        cwd=Path(options.get("project") or event.get("cwd") or Path.cwd()),
        arguments={BACKEND: options.get("backend", "")},
        background=False,
    )
    try:
        if not runtime.handle.is_on:
            return ""
        session, name = Memory(runtime).session(event["session_id"]), event["hook_event_name"]
        context = _respond(session, event)
        transcript = None
        if name in ("Stop", "PreCompact", "SessionEnd") and isinstance(event.get("transcript_path"), str):
            transcript = str(Path(event["transcript_path"]).expanduser().absolute())
        with runtime.catch_faults():
            always = name in ("SessionStart", "PreCompact", "SessionEnd")
            worker.request(runtime, session.id, transcript, always=always)
        return context
    finally:
        runtime.close()  # and not the session, whose cadence goes on in the next process


def _respond(session: Session, event: Event) -> str:
    match event["hook_event_name"]:
        case "SessionStart":
            if event.get("source") == "clear":
                session.reset()
            elif event.get("source") == "compact":
                session._retain_now(compacting=True)
            session._reload()
            return session.before_turn("").system_prompt
        case "UserPromptSubmit":
            prompt = str(event.get("prompt") or "")
            session.after_turn(prompt, "")
            return session._recall_for(prompt)
        case "Stop":
            session.after_turn("", _last_reply(event))
        case name:
            session._retain_now(compacting=name == "PreCompact")
    return ""


def _last_reply(event: Event) -> str:
    """The transcript can lag, so it is read only for a host too old to send the reply."""
    if "last_assistant_message" in event or not event.get("transcript_path"):
        return str(event.get("last_assistant_message") or "")
    from afterword.transcripts import read_transcript

    last = read_transcript(Path(event["transcript_path"])).messages[-1:]
    return "".join(message.text for message in last if message.role == "assistant")
