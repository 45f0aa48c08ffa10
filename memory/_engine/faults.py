"""The last fault that was swallowed for a scope. It is kept for `status`, in this process and for the others."""

import time
from contextlib import suppress

from afterword._engine.destinations import Destinations, Fault, ShownUntil
from afterword._engine.handle import Handle, log
from afterword._errors import AfterwordError, StorageError
from afterword._system import deadline

_SECONDS_TO_RECORD, _SECONDS_TO_CLEAR = 0.1, 0.2


class Faults:
    """`last` is this process's own, since the fault may be that the database cannot be written."""

    def __init__(self, destinations: Destinations) -> None:
        self._destinations = destinations
        self.last: Fault | None = None

    def record(self, handle: Handle, error: Exception, *, recall_retry_at: float | None, is_shared: bool) -> None:
        """`recall_retry_at` is given for the fault of an automatic recall. It is 0 if there need be no pause."""
        message = handle.sanitizer.error(error)
        if not (self.last and self.last.message == message):
            log.warning("%s", message)
        self.last = fault = Fault(time.time(), message, None if recall_retry_at is None else "call")
        if is_shared:
            with suppress(AfterwordError), deadline.within(_SECONDS_TO_RECORD):
                if fault.shown_until:
                    self.last = fault = fault._replace(shown_until=self._recall_fault_lasts(handle))
                self._destinations.record_fault(handle.destination, fault, recall_retry_at=recall_retry_at or 0)

    def recall_worked(self, handle: Handle, began_at: float) -> None:
        def is_over(fault: Fault) -> bool:
            return bool(fault.shown_until) and fault.at < began_at

        if self.last and is_over(self.last):
            self.last = None
        with suppress(StorageError), deadline.within(_SECONDS_TO_CLEAR):
            _, fault = self._destinations.history(handle.destination)
            if fault and is_over(fault):
                self._destinations.clear_fault(handle.destination, fault)

    def _recall_fault_lasts(self, handle: Handle) -> ShownUntil:
        """If only writes have worked since the last one, they must not hide a recall that is always too slow."""
        success, earlier = self._destinations.history(handle.destination)
        is_back = earlier and (earlier.shown_until == "recall" or earlier.is_over(success))
        return "recall" if is_back else "call"
