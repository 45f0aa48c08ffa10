"""A call that can be abandoned. Its thread is a daemon, so a hung backend cannot keep a process alive."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """One call on a thread of its own, so that the caller can stop waiting for it."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._outcome: list[T] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), name="afterword-call", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def result(self, timeout: float | None) -> T:
        """Raise what the call raised, or `TimeoutError`."""
        self._thread.join(None if timeout is None else max(timeout, 0))
        if self._error:
            raise self._error
        if not self._outcome:
            raise TimeoutError
        return self._outcome[0]

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._outcome.append(call())
        except Exception as error:  # noqa: BLE001 - raised again by `result`
            self._error = error
