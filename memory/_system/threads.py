"""The two ways the core uses threads. All are daemons, so a hung backend cannot keep a process alive."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Worker:
    """Runs `step` when woken, and again after the seconds that it returns. If it returns None, the thread ends."""

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self._name, self._step = name, step
        self._lock, self._woken = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def wake(self, *, start: bool = True) -> None:
        with self._lock:
            self._woken.set()
            if start and not self._thread:
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()

    def ensure_running(self) -> None:
        if not self._thread:
            self.wake()

    def finish(self, timeout: float) -> None:
        """Wait for the thread to end, which it does once `step` has nothing more to do."""
        thread = self._thread
        self.wake(start=False)
        if thread and thread is not threading.current_thread():
            thread.join(max(timeout, 0))

    def _run(self) -> None:
        while True:
            self._woken.clear()
            pause = self._step()
            with self._lock:
                if pause is None and not self._woken.is_set():
                    self._thread = None
                    return
            self._woken.wait(pause)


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
