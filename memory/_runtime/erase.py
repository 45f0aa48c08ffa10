"""Erase a user: from the queue, from the shared state, and from every backend that any of their projects has used."""

from afterword._backend.handle import Destination
from afterword._errors import AfterwordError, UnavailableError
from afterword._runtime.runtime import WAIT_SECONDS, Runtime, log
from afterword._system.files import storage_errors


def erase(runtime: Runtime) -> None:
    """The request is on disk before any backend is asked, so it is finished later if this raises."""
    handle, scope = runtime.live_handle(), runtime.scope
    if not (handle.is_on or runtime.database.path.exists()):
        return
    with handle.events.timed("erase") as outcome:
        with runtime.database.transaction():
            if handle.is_on:
                runtime.outbox.mark_used(handle.destination)
            destinations = runtime.outbox.used_destinations(scope)
            runtime.forgets.begin_erase(scope, destinations)
        with storage_errors(runtime.home):
            for request in runtime.home.glob(f"run/*/{scope.user_key}+*"):  # left by hooks for their worker
                request.unlink(missing_ok=True)
        failures = [failure for each in destinations if (failure := _erase_from(runtime, each))]
        runtime.database.scrub(is_thorough=True)
        outcome.count = len(destinations) - len(failures)
        if failures:
            runtime.delivery.wake_for_leftovers()
            runtime.wake_delivery()
            raise UnavailableError(f"{failures[0]} That part of the erase is queued. Call erase again to confirm it.")
    runtime.last_fault = None
    for copy in sorted(runtime.home.glob("*.damaged-*")):
        log.warning("%s is a copy that `doctor --repair` kept, and may hold the erased user. Delete it.", copy)


def _erase_from(runtime: Runtime, destination: Destination) -> str | None:
    """Returns why it failed, if it did."""
    try:
        live = runtime.handle
        handle = live if live.destination.key == destination.key else runtime.reopen(destination)
        try:
            runtime.delivery.finish_forgets(handle, WAIT_SECONDS)
        finally:
            if handle is not live:
                handle.close_when_idle()
    except AfterwordError as error:
        cause = runtime.handle.explain(error)
        runtime.outbox.back_off(destination, cause, retry_after=getattr(error, "retry_after", None), needs_fix=False)
        return cause
    return None
