"""The runtime behind `Memory.for_user`. It has a backend object and little else of its own, so it is cheap to make."""

from __future__ import annotations

from typing import TYPE_CHECKING

from afterword._backend.handle import BackendHandle
from afterword._runtime.runtime import Runtime
from afterword._scope import Scope
from afterword._system import deadline

if TYPE_CHECKING:
    from afterword._runtime.root import RootRuntime


class UserRuntime(Runtime):
    def __init__(self, root: RootRuntime, scope: Scope) -> None:
        super().__init__(root.options, scope)
        self.root = root
        self._followed = root.handle
        self.handle = self._open_like(self._followed)

    def current_handle(self) -> BackendHandle:
        """A swap reaches each user when their memory is next used, so its cost does not grow with their number."""
        if self.root.current_handle() is not self._followed and not self.closed:
            with self.catch_faults(), deadline.holding(self._swap_lock):
                self._follow(self.root.handle)
        return self.handle

    def restart_after_fork(self) -> None:
        self._make_locks_and_workers()
        self.handle.restart_after_fork(self.root.open_backends)

    def _follow(self, followed: BackendHandle) -> None:
        if followed is self._followed:
            return
        old = self.handle
        self._replace_handle(self._open_like(followed))
        self._followed = followed
        old.close_when_idle()
        if self.handle.is_on:
            self.wake_delivery()

    def _open_like(self, followed: BackendHandle) -> BackendHandle:
        return self.open_handle(followed.settings, among=self.root.open_backends, exclusion=followed.exclusion)
