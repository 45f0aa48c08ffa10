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

from afterword import AfterwordError, InputError, Memory, Session
from afterword._settings.load import ConfigFile
from afterword._system import limits
from afterword._system.files import decode
from afterword._text.injected import WORKER_VARIABLE
from afterword._text.secrets import redact
from afterword.integrations._hooks import worker
from afterword.integrations._hooks.excluded import has_strayed
from afterword.integrations._hooks.host import Event, Host
from afterword.integrations._hooks.hosts import load_host
from afterword.integrations._hooks.notice import notice
from afterword.integrations._hooks.session_state import SessionState, Start

_LONGEST_SECONDS = 12
_SESSION_END_SECONDS = 0.9  # Hosts give this event little time, and one gives it only a second.


def run(host_name: str, options: Mapping[str, str]) -> None:
    """`options` are the CLI's `config`, `backend`, `project`, `project_name` and `user`."""
    if os.environ.get(WORKER_VARIABLE):
        return
    watchdogs = [_exit_after(_LONGEST_SECONDS)]
    try:
        host, event = load_host(host_name), _read_event()
        if host.events.get(event["hook_event_name"]) == "SessionEnd":
            watchdogs.append(_exit_after(_SESSION_END_SECONDS))
        if context := "\n\n".join(_handle(host, event, options)):
            print(json.dumps(host.output(event, context, notice(context))), flush=True)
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


def _handle(host: Host, event: Event, options: Mapping[str, str]) -> list[str]:
    """The blocks of context for the model."""
    name = host.events.get(event["hook_event_name"])
    is_from_subagent = event.get("agent_id")  # Its prompts were not written by the user.
    if not name or is_from_subagent:
        return []
    config, backend = options.get("config"), options.get("backend")
    project, user = options.get("project_name"), options.get("user")
    home = ConfigFile.locate(None, config).home
    state = SessionState(home, event["session_id"])
    start = Start.at(Path(options["project"])) if options.get("project") else _start(host, event, state)
    cwd = start.cwd
    if name != "SessionEnd" and has_strayed(config, backend, cwd, start.folder, event.get("cwd")):
        backend = "off"
    with Memory.open(config=config, cwd=cwd, project=project, user=user, backend=backend, background=False) as memory:
        session = memory.session(event["session_id"])
        has_been_on = memory.is_on or (home / "cache").exists()  # Until then, no file is created.
        if has_been_on and start != state.start():
            try:
                state.save_start(start)
            except AfterwordError as error:  # The event can be handled without it.
                _report(error)
        if not memory.is_on:
            if name in ("UserPromptSubmit", "Stop"):  # Only the time is kept, so that this turn is never stored later.
                _respond(session, host, event, state)
            return []
        blocks = _respond(session, host, event, state)
        transcript = event.get("transcript_path") if name in ("Stop", "PreCompact", "SessionEnd") else None
        try:
            worker.request(memory, start, options, session.id, transcript if isinstance(transcript, str) else None)
        except (AfterwordError, OSError) as error:  # The context is still worth printing.
            _report(error)
        return [block for block in blocks if block]


def _start(host: Host, event: Event, state: SessionState) -> Start:
    """Where the session began. An event's own `cwd` follows the agent into other folders."""
    is_new = event.get("source") in ("startup", "new")
    if not is_new and (saved := state.start()):
        return saved
    folder = None if is_new else host.starting_folder()
    return Start.at(Path(folder or event.get("cwd") or Path.cwd()))


def _respond(session: Session, host: Host, event: Event, state: SessionState) -> list[str]:
    match host.events[event["hook_event_name"]]:
        case "SessionStart":
            if event.get("source") == "clear":
                session.reset()
            elif event.get("source") == "compact":
                session.before_compaction()
            if not host.briefs_with_first_prompt:
                state.take_briefing_due()
                return [_briefing_at_start(session, host)]
            state.mark_briefing_due()
        case "UserPromptSubmit":
            briefing = session.context_for("", briefing=True, fit=host.fit) if state.take_briefing_due() else ""
            prompt = host.prompt(event)
            session.after_turn(prompt, "", origin=host.prompt_origin())
            return [briefing, session.context_for(prompt, fit=host.fit)]
        case "Stop":
            session.after_turn("", host.reply(event))
        case "PreCompact":
            session.before_compaction()
            state.mark_briefing_due()  # Not every host starts the session again afterwards.
        case "SessionEnd":
            session.close()
    return []


def _briefing_at_start(session: Session, host: Host) -> str:
    if host.keeps_starting_context:
        return session.context_for("", briefing=True, fit=host.fit)
    session.command("reload")
    return host.fit(session.before_turn("").system_prompt)
