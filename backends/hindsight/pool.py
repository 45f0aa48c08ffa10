"""One pool of connections for each server and token, shared by all the backends of a process."""

import os
import threading
import weakref
from dataclasses import dataclass, field

import httpx

from afterword._system.http import new_client

_CONNECTIONS = 32


@dataclass
class _Pool:
    http: httpx.Client
    members: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


_pools: dict[tuple[str, str | None], _Pool] = {}
_lock = threading.Lock()


def join(member: object, url: str, token: str | None) -> httpx.Client:
    """The shared client, which stays open until every member has left. Joining again changes nothing."""
    with _lock:
        if (url, token) not in _pools:
            _pools[url, token] = _Pool(new_client(url, token, connections=_CONNECTIONS))
        pool = _pools[url, token]
        pool.members.add(member)
        return pool.http


def leave(member: object, url: str, token: str | None) -> None:
    with _lock:
        if pool := _pools.get((url, token)):
            pool.members.discard(member)
            if not pool.members:
                del _pools[url, token]
                pool.http.close()


def _start_afresh() -> None:
    """A forked child must not read from its parent's connections, and may have inherited a lock that is held."""
    global _lock
    _lock = threading.Lock()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
