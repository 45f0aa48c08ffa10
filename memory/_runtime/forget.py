"""Forget: in the queue, in every backend that may hold a copy, and in the system prompts of open sessions.

The request is on disk before any backend is asked, so it is finished later if a server is down or this process dies.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from afterword._backend.handle import BackendHandle, Destination
from afterword._errors import AfterwordError, RejectedError, UnavailableError
from afterword._outbox.session_files import SessionFiles
from afterword._outbox.state import SavedPrompt
from afterword._records import GROUP_PREFIX, Selector
from afterword._runtime.cut_messages import CutMessages
from afterword._runtime.runtime import WAIT_SECONDS, Runtime, log

_SHARED_WORDS = 2


def forget(runtime: Runtime, handle: BackendHandle, selector: Selector) -> int:
    """Returns how many items went. An id that waits for its server counts as one."""
    before = _Snapshot.take(runtime, handle, selector)
    others = _other_destinations(runtime, handle.destination, of_every_project=before.is_global)
    if selector.project:  # On another backend it may be a team's, or the user's only other copy.
        for place in map(_place, others):
            log.warning("This project has also used %s. To clear it there too, switch to it and forget again.", place)
        others = []
    with _opened(runtime, others) as other_handles:
        cut_messages = CutMessages(runtime, [handle, *other_handles], selector.id)
        with runtime.database.transaction():
            runtime.outbox.register(handle.destination)
            request = runtime.forgets.begin(runtime.scope, selector, [handle.destination, *others])
            runtime.forgets.add_ids(request, runtime.scope, runtime.outbox.withdraw(runtime.scope, selector))
            for other in others:
                runtime.outbox.withdraw(other.scope, selector)
            SessionFiles(runtime.database).forget(runtime.scope, selector)
            prompts = runtime.shared.take_prompts(runtime.scope)
        try:
            if not _carry_out(runtime, handle) and selector.id:
                runtime.forgets.add_ids(request, runtime.scope, [selector.id])
            if not others and (reason := runtime.forgets.refusal(request)):
                raise RejectedError(reason)
            for other_handle in other_handles:
                with _warning_if_not_reached(runtime, other_handle.destination):
                    _carry_out(runtime, other_handle)
            cut_messages.send()
            ids = runtime.forgets.ids_of(request, runtime.scope)
            after = _Snapshot.take(runtime, handle, selector)
            runtime.shared.put_back_prompts(
                prompt for prompt in prompts if not _is_touched(prompt, runtime, selector, ids, before, after)
            )
        finally:
            runtime.database.scrub()
    records = [id for id in ids if not id.startswith(GROUP_PREFIX)]
    if others and selector.id and selector.id.startswith(GROUP_PREFIX):  # The others know only its messages.
        for id in records:
            forget(runtime, handle, Selector(id=id))
    return len(records or ids)


def _other_destinations(runtime: Runtime, live: Destination, *, of_every_project: bool) -> list[Destination]:
    """Where copies may be. Any project of the same user may have carried a global note to a server."""
    scope = live.scope
    used = [each for each in runtime.outbox.used_destinations(scope) if each.key != live.key]
    own = [each for each in used if each.scope.id == scope.id]
    if not of_every_project:
        return own
    foreign = [each for each in used if each.scope.id != scope.id]
    return own + [each for each in foreign if each.backend != live.backend]


@contextmanager
def _opened(runtime: Runtime, destinations: Iterable[Destination]) -> Iterator[list[BackendHandle]]:
    handles = []
    try:
        for destination in destinations:
            with _warning_if_not_reached(runtime, destination):
                handles.append(runtime.reopen(destination))
        yield handles
    finally:
        for handle in handles:
            handle.close_when_idle()


def _carry_out(runtime: Runtime, handle: BackendHandle) -> bool:
    try:
        runtime.delivery.finish_forgets(handle, WAIT_SECONDS)
    except UnavailableError as error:
        cause = handle.explain(error)
        runtime.outbox.back_off(handle.destination, cause, retry_after=error.retry_after, needs_fix=error.needs_fix)
        log.warning("%s The forget is queued, and nothing is read from %s until it is done.", cause, handle.name)
        runtime.wake_delivery()
        return False
    return True


@contextmanager
def _warning_if_not_reached(runtime: Runtime, destination: Destination) -> Iterator[None]:
    try:
        yield
    except AfterwordError as error:
        cause = runtime.handle.explain(error)
        log.warning("A copy may remain in %s, where the forget is queued: %s", _place(destination), cause)


def _place(destination: Destination) -> str:
    return " ".join([destination.backend, *(each for each in destination.address.values() if isinstance(each, str))])


@dataclass(frozen=True)
class _Snapshot:
    """The briefing's lines and the words of the selected item. They are known only if they are quick to get."""

    is_known: bool = False
    lines: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()
    is_global: bool = False

    @classmethod
    def take(cls, runtime: Runtime, handle: BackendHandle, selector: Selector) -> "_Snapshot":
        if selector.id and handle.backend.runs_in_process:
            with suppress(AfterwordError), runtime.reading(handle) as backend:
                entry, lines = backend.get_entry(selector.id, 0), frozenset(backend.briefing().splitlines())
                if not entry:
                    return cls(True, lines)
                return cls(True, lines, _words(entry.text), is_global=entry.kind == "global")
        return cls()


def _is_touched(
    prompt: SavedPrompt, runtime: Runtime, selector: Selector, ids: Collection[str], before: _Snapshot, after: _Snapshot
) -> bool:
    """Whether a system prompt may hold something that was forgotten. If not, it stays, and so does its cache."""
    if any(id in ids for id in re.findall(r"\bid (\S+?)[,)]", prompt.text)):
        return True
    if prompt.scope != runtime.scope.id and not before.is_global:  # Only a global note is in another project's prompt.
        return not (selector.project or before.is_known) and "### All projects" in prompt.text
    if not selector.id:
        return True
    if not (before.is_known and after.is_known):
        return "\n## Briefing\n" in prompt.text
    # A line that is no longer in the briefing may be from an older one, or be a hit that was made from the item.
    unexplained = [line for line in prompt.text.splitlines() if line.startswith("- ") and line not in after.lines]
    enough = max(min(_SHARED_WORDS, len(before.words)), 1)
    return any(line in before.lines or len(_words(line) & before.words) >= enough for line in unexplained)


def _words(text: str) -> frozenset[str]:
    """Longer words, and pairs of characters in scripts that have no spaces."""
    return frozenset(re.findall(r"[a-z0-9]{4,}|[^\x00-\u024f\W]{2}", text.lower()))
