"""`/memory …`, as a user types it into a host."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from afterword._errors import AfterwordError, InputError
from afterword._text.render import fenced
from afterword._text.strings import plural
from afterword._transfer.records import switch

if TYPE_CHECKING:
    from afterword._session.session import Session

_SYNC_SECONDS = 60
_USAGE = """\
/memory view                   what the model is told
/memory status                 backend, scope, queue and last error
/memory use BACKEND [--carry]  switch in this process, bringing memories along if asked
/memory sync                   deliver what is queued now
/memory reload                 build the system prompt anew on the next turn
/memory forget ID              remove one memory
/memory clear [--yes]          remove all this project's memories"""


def run_command(session: Session, line: str) -> str:
    runtime = session._runtime
    runtime.follow_config()
    verb, *words = line.strip().removeprefix("/memory").split() or ["view"]
    if not (command := _COMMANDS.get(verb.lower())):
        return _USAGE if verb == "help" else f"That is not a memory command. Try:\n{_USAGE}"
    if not runtime.handle.is_on and command not in (_use, _status):
        return "Memory is off. Turn it on with `/memory use local`."
    try:
        return command(session, words)
    except AfterwordError as error:
        return f"Error: {runtime.handle.explain(error)}"


def _view(session: Session, words: list[str]) -> str:
    handle = session._runtime.handle
    if session._prompt and session._generation == handle.generation:
        return session._prompt
    return fenced(("Briefing", session._operations.briefing())) or "Memory has nothing to tell the model yet."


def _status(session: Session, words: list[str]) -> str:
    return str(session._operations.status())


def _use(session: Session, words: list[str]) -> str:
    names = [word for word in words if word != "--carry"]
    if len(names) != 1:
        raise InputError("Name one backend, as in `/memory use local`.")
    carried = switch(session._runtime, names[0], carry="--carry" in words)
    return f"Memory is now {session._runtime.handle.name}." + (
        f" Carried {plural(carried, 'item')}." if carried else ""
    )


def _sync(session: Session, words: list[str]) -> str:
    refused = session._operations.sync(_SYNC_SECONDS).set_aside
    return "\n".join(["Delivered, except for:", *refused]) if refused else "Everything is delivered."


def _reload(session: Session, words: list[str]) -> str:
    session._reload()
    return "The next turn gets a fresh system prompt."


def _forget(session: Session, words: list[str]) -> str:
    if len(words) != 1:
        raise InputError("Name one id, as in `/memory forget 3f2a9c1d5e7b8a60`. Recall shows ids.")
    if not session._operations.forget(words[0]):
        return "No memory has that id."
    session._reload()
    return "Forgotten."


def _clear(session: Session, words: list[str]) -> str:
    if not {"--yes", "yes", "-y", "confirm"} & set(words):
        return f"This removes every memory of {session._runtime.scope}, for good. To go ahead: /memory clear --yes"
    count = session._operations.forget(project=True)
    session._reload()
    return f"Cleared {plural(count, 'item')}."


_COMMANDS: dict[str, Callable[[Session, list[str]], str]] = {
    "view": _view,
    "status": _status,
    "use": _use,
    "sync": _sync,
    "reload": _reload,
    "forget": _forget,
    "clear": _clear,
}
