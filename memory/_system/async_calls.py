"""Lets the synchronous core call a program's `async def` function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from afterword._system.threads import BackgroundCall

if TYPE_CHECKING:
    import asyncio

_POLL_SECONDS = 0.1


class ModelFunction:
    """The function that was passed to `Memory.open` as `model`, as one that blocks until it has the reply.

    An async one runs on the program's event `loop` if that is known, since its HTTP client may be tied to that loop.
    """

    def __init__(self, function: Callable[[str], str | Awaitable[str]]) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._function = function
        self._is_cancelled = False

    def __call__(self, prompt: str) -> str:
        reply = self._function(prompt)
        return self._wait_for(reply) if isinstance(reply, Awaitable) else reply

    def cancel_calls(self) -> None:
        """Have the tasks on the program's loop cancelled, including any that is just starting."""
        self._is_cancelled = True

    def _wait_for(self, reply: Awaitable[str]) -> str:
        import asyncio
        from concurrent.futures import wait

        async def get() -> str:
            return await reply

        def run_alone() -> str:
            return asyncio.run(get())

        loop = self.loop
        if not (loop and loop.is_running()):
            return BackgroundCall(run_alone).result(None)  # This thread may be running a loop of its own.
        future = asyncio.run_coroutine_threadsafe(get(), loop)
        while loop.is_running() and not (future.done() or self._is_cancelled):
            wait([future], _POLL_SECONDS)
        if future.cancel():  # This fails only if the call has finished.
            raise RuntimeError("memory was closed, or its event loop stopped")
        return future.result()
