"""Erase a user: from the queue, from the shared state, and from every backend that any of their projects has used."""

from collections.abc import Iterable

from afterword._backend.handle import Destination
from afterword._backend.registry import installed_backends, load_backends
from afterword._errors import AfterwordError, UnavailableError
from afterword._runtime.runtime import WAIT_SECONDS, Runtime, log
from afterword._system.files import storage_errors


def erase(runtime: Runtime) -> bool:
    """The request is on disk before any backend is asked, so it is finished later if this raises."""
    handle = runtime.live_handle()
    if not (handle.is_on or any(runtime.home.glob("*.db"))):
        return False
    with handle.events.timed("erase") as outcome:
        was_known = runtime.outbox.knows_user(runtime.scope)
        in_process = _in_process_destinations(runtime)
        destinations = _begin(runtime, [*in_process, handle.destination] if handle.is_on else in_process)
        names = {destination.backend for destination in in_process}
        failures = _erase_from(runtime, (each for each in destinations if each.backend in names))
        if servers := [each for each in destinations if each.backend not in names]:
            runtime.database.scrub()  # A server may keep us waiting, and the user's words need not stay meanwhile.
            failures += _erase_from(runtime, servers)
        runtime.database.scrub(is_thorough=True)
        outcome.count = len(destinations) - len(failures)
        if failures:
            runtime.delivery.wake_for_leftovers()
            runtime.wake_delivery()
            raise UnavailableError(f"{failures[0]} That part of the erase is queued. Call erase again to confirm it.")
    runtime.last_fault = None
    for copy in sorted(runtime.home.glob("*.damaged-*")):
        log.warning("%s is a copy that `doctor --repair` kept, and may hold the erased user. Delete it.", copy)
    return was_known


def _in_process_destinations(runtime: Runtime) -> list[Destination]:
    """These are erased whether or not the user is known to have used them, because that record may have been lost."""
    destinations = []
    for name, backend in load_backends(installed_backends(), runtime.handle.name).items():
        if name == runtime.handle.name and backend.runs_in_process and backend.stores_memories:
            destinations.append(runtime.handle.destination)
        elif backend.runs_in_process and backend.stores_memories:
            handle = runtime.open_handle(runtime.config.load(backend=name))
            destinations.append(handle.destination)
            handle.close_when_idle()
    return destinations


def _begin(runtime: Runtime, certain: Iterable[Destination]) -> list[Destination]:
    """Delete all that the core has of the user, and return the destinations for which the erase is now queued."""
    scope = runtime.scope
    with runtime.database.transaction():
        for destination in certain:
            runtime.outbox.mark_used(destination)
        destinations = runtime.outbox.used_destinations(scope)
        runtime.erased_sessions.add_all_of_user(scope)
        runtime.forgets.begin_erase(scope, destinations)
    with storage_errors(runtime.home):
        for request in runtime.home.glob(f"run/*/{scope.user_key}+*"):  # left by hooks for their worker
            request.unlink(missing_ok=True)
    return destinations


def _erase_from(runtime: Runtime, destinations: Iterable[Destination]) -> list[str]:
    """Returns the cause of each failure."""
    failures, live = [], runtime.handle
    for destination in destinations:
        try:
            handle = live if live.destination.key == destination.key else runtime.reopen(destination)
            try:
                runtime.delivery.finish_forgets(handle, WAIT_SECONDS)
            finally:
                if handle is not live:
                    handle.close_when_idle()
        except AfterwordError as error:
            failures.append(live.explain(error))
            retry_after = getattr(error, "retry_after", None)
            runtime.outbox.back_off(destination, failures[-1], retry_after=retry_after, needs_fix=False)
    return failures
