"""`afterword hook HOST`: one event in on stdin, context out on stdout.

It parses the event, finds its settings, passes it through the gate, queues it, and leaves the slow work to worker.py.
It always exits with 0, because 2 would make the host erase the user's prompt.
"""

import json
import math
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._engine.capture import Capture, LiveTurn
from afterword._engine.store import Store
from afterword._errors import InputError, StorageError
from afterword._hosts import load_host
from afterword._hosts.host import TURN_EVENTS, Event, Host
from afterword._session.after_tool import ToolUse, cued_hits
from afterword._session.context import Context, Injector
from afterword._settings.exclude import Exclusion, exclusion_of
from afterword._settings.paths import agent_dir, config_path
from afterword._system import deadline, limits
from afterword._system.cached import cached_property
from afterword._system.files import decode
from afterword._text.injected import WORKER_VARIABLE, origin_of, typed_by_user
from afterword._text.sanitize import Sanitizer
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import fingerprint
from afterword.hosts import worker
from afterword.hosts.route import RouteCache, SessionMarks, Start

if TYPE_CHECKING:
    from afterword.hosts.opened import OpenMemory

_LONGEST_SECONDS, _LONGEST_LOCK_SECONDS = 12, 3
_OPTIONAL_WRITE_SECONDS = 0.2
_SESSION_END_SECONDS = 0.9  # Hosts give this event little time, and one gives it only a second.


def run(host_name: str, options: Mapping[str, str]) -> None:
    """`options` are the CLI's `config`, `backend`, `project`, `project_name` and `user`."""
    if os.environ.get(WORKER_VARIABLE):
        return
    with _reporting(Sanitizer()), _exiting_after(_LONGEST_SECONDS):
        host = load_host(host_name)
        event = _read_event(host)
        name = host.events.get(event["hook_event_name"])
        is_subagents_turn = name in TURN_EVENTS and event.get("agent_id")  # No user wrote its prompts.
        if name and not (is_subagents_turn or host.is_for_itself(event)):
            with _exiting_after(_SESSION_END_SECONDS if name == "SessionEnd" else _LONGEST_SECONDS):
                if output := _Hook(host, event, name, {**options, "host": host_name}).respond():
                    print(json.dumps(output), flush=True)


class _Hook:
    """`name` is the event's, as in `SHARED_EVENTS`."""

    def __init__(self, host: Host, event: Event, name: str, options: Mapping[str, str]) -> None:
        self._host, self._event, self._name, self._options = host, event, name, options
        home = agent_dir()
        config = config_path(home, options.get("config"))
        self._store, self._marks = Store(home), SessionMarks(home, event["session_id"])
        self._start = Start.at(Path(options["project"])) if options.get("project") else self._find_start()
        cache = RouteCache(self._store, config, options, self._start.cwd)
        if not (settings := cache.get()):
            settings = self._memory.hook_settings()
            if not self._memory.fault:
                cache.set(settings)
        self._route, self._auto_recall = settings.route, settings.auto_recall
        # A session stays with the project where it began, but memory is off for it while it is in an excluded folder.
        if name != "SessionEnd" and isinstance(event.get("cwd"), str):
            exclusions = [Exclusion(each, "", each) for each in settings.excluded]
            if any(exclusion_of(folder, exclusions) for folder in {self._start.folder, Path(event["cwd"])}):
                self._route = self._route._replace(mode="excluded")
        self._briefing_key = fingerprint(cache.key, host.folder, self._route.destination.key, self._route.settings)
        self._sanitizer = Sanitizer((*settings.secrets, *map(re.compile, settings.patterns)))
        self._session = self._sanitizer.label(event["session_id"], "The session id") or ""
        # A subagent has a context of its own, so what it has been told is recorded apart.
        agent = event.get("agent_id")
        self._listener = f"{self._session}/{fingerprint(agent, length=8)}" if agent else self._session

    def respond(self) -> Mapping[str, object] | None:
        """The hook's output, if it has any."""
        is_on, output = self._route.mode in ("on", "manual"), None
        if self._name == "PostToolUse":
            return self._after_tool() if is_on and self._auto_recall and self._store.exists else None
        if self._name == "SubagentStart":
            return self._context("", briefing=True) if is_on else None
        if self._store.exists:  # Until memory has been on, no file is created.
            with _reporting(self._sanitizer):
                self._marks.save_start(self._start)
        with _reporting(self._sanitizer), deadline.within(_LONGEST_LOCK_SECONDS):
            self._capture(is_on)
        if self._name in ("SessionStart", "UserPromptSubmit"):
            if "_memory" in vars(self) and self._memory.warning:
                return self._host.warning(self._memory.warning)
            output = self._recall() if is_on else None
        with _reporting(self._sanitizer):
            if is_on and self._store.jobs.has_work(self._route.destination):
                lock = f"{self._route.destination.key}-{self._route.settings}"
                options = {**self._options, "project": str(self._start.cwd)}
                worker.start(self._store.home, lock, options, briefing_key=self._briefing_key)
        return output

    def _capture(self, is_on: bool) -> None:
        host, event, route, session = self._host, self._event, self._route, self._session
        capture, transcript, source = Capture(self._store), host.transcript(event), event.get("source")
        turn = LiveTurn.now(route, session, transcript=transcript, may_go_on=True)
        sanitizer = self._sanitizer.for_session()
        with suppress(StorageError):
            if is_on:
                sanitizer = sanitizer.for_session(self._store.sessions.get(route.destination.scope, session).masked)
        match self._name:
            case "UserPromptSubmit":
                prompt = sanitizer.prompt(typed_by_user(host.prompt(event)) if is_on else "")
                speaker = origin_of(prompt) if (origin := host.prompt_origin()) == "user" else origin
                capture.add(turn._replace(closes=False, prompt=prompt, speaker=speaker, masked=sanitizer.masked))
            case "Stop":
                reply = sanitizer.reply(host.reply(event) if is_on else "")
                capture.add(turn._replace(opens=False, reply=reply, masked=sanitizer.masked))
            case "SessionEnd" if is_on:
                capture.end(route, session, transcript=transcript)
            case "PreCompact" if is_on:
                self._marks.mark_briefing_due()  # Not every host starts the session again afterwards.
                capture.end(route, session, transcript=transcript, compacting=True)
            case "SessionStart" if is_on and source == "compact":
                capture.end(route, session, compacting=True)
            case "SessionStart" if is_on and source == "clear":
                capture.reset(route, session)
            case "SessionStart" if is_on and source in ("startup", "new"):
                with self._store.sessions.changing(route.destination.scope, session) as state:
                    state.is_original = True

    def _recall(self) -> Mapping[str, object] | None:
        host, event = self._host, self._event
        if self._name == "SessionStart" and host.briefs_with_first_prompt:
            self._marks.mark_briefing_due()
            return None
        is_briefing_due = self._marks.take_briefing_due() or self._name == "SessionStart"
        prompt = host.prompt(event) if self._name == "UserPromptSubmit" else ""
        needs_search = self._auto_recall and prompt and not is_small_talk(typed_by_user(prompt))
        was_late = self._store.sessions.get(self._route.destination.scope, self._session).is_prompt_incomplete
        if not (is_briefing_due or needs_search or was_late):
            return None
        return self._context(prompt, briefing=is_briefing_due, needs_backend=bool(needs_search or was_late))

    def _context(self, prompt: str, *, briefing: bool, needs_backend: bool = False) -> Mapping[str, object] | None:
        if not needs_backend and (context := self._prepared_briefing(prompt)):
            return self._host.output_for(self._event, [context])
        return self._memory.context(self._event, self._listener, prompt, briefing=briefing)

    def _after_tool(self) -> Mapping[str, object]:
        host, event, destination = self._host, self._event, self._route.destination
        use = ToolUse(
            event.get("tool_input"),
            host.tool_output(event),
            Path(event.get("cwd") or self._start.cwd),
            self._options["host"],
        )
        remedies, notes = cued_hits(self._store, destination, self._session, use)
        injector = Injector(self._store, destination.scope, self._listener, None, host.delivery(""))
        return host.output_for(event, [injector.after_tool(remedies, notes, _reporting(self._sanitizer))])

    def _prepared_briefing(self, prompt: str) -> Context | None:
        """What the worker left, unless there is something queued that may change it."""
        store, destination = self._store, self._route.destination
        scope, latest_forget = destination.scope, store.policy.latest_forget(destination.scope)
        if store.jobs.is_due(destination, "write", by=math.inf) or store.jobs.is_due(destination, "read", "forget"):
            return None
        if (briefing := store.briefings.get(self._briefing_key)) is None:
            return None
        with (
            _reporting(self._sanitizer),
            deadline.within(_OPTIONAL_WRITE_SECONDS),
            store.sessions.changing(scope, self._listener) as state,
        ):
            state.prompt_destination = destination.key
        injector = Injector(store, scope, self._listener, None, self._host.delivery(prompt))
        return injector.inject(briefing, [], latest_forget, _reporting(self._sanitizer))

    def _find_start(self) -> Start:
        """Where the session began. An event's own `cwd` follows the agent into other folders."""
        is_new = self._event.get("source") in ("startup", "new")
        if not is_new and (saved := self._marks.start()):
            return saved
        folder = None if is_new else self._host.starting_folder()
        return Start.at(Path(folder or self._event.get("cwd") or Path.cwd()))

    @cached_property
    def _memory(self) -> "OpenMemory":
        from afterword.hosts.opened import OpenMemory  # It imports all of Afterword, which most hooks can do without.

        return OpenMemory(self._options, self._start)


def _read_event(host: Host) -> Event:
    data = sys.stdin.buffer.read(limits.HOOK_EVENT_BYTES + 1)
    if len(data) > limits.HOOK_EVENT_BYTES:
        raise InputError(f"the event is over {limits.HOOK_EVENT_BYTES:,} bytes, and was not stored.")
    try:
        event = json.loads(decode(data))
    except (ValueError, RecursionError):
        event = None
    event = host.normalised(event) if isinstance(event, dict) else event
    required = ("hook_event_name", "session_id")
    if not (isinstance(event, dict) and all(event.get(key) and isinstance(event[key], str) for key in required)):
        raise InputError("expected the host's event on stdin: a JSON object with hook_event_name and session_id.")
    return event


@contextmanager
def _reporting(sanitizer: Sanitizer) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - whatever happened, the host must carry on
        print(f"afterword hook: {sanitizer.error(error)}", file=sys.stderr)


@contextmanager
def _exiting_after(seconds: float) -> Iterator[None]:
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
