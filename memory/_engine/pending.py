"""The calls that do or await pending jobs: `flush`, `deliver` and `maintain`."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from afterword._engine.engine import WAIT_SECONDS, Engine
from afterword._engine.handle import Handle
from afterword._errors import UnavailableError
from afterword._scope import Scope


def has_work(engine: Engine, scope: Scope, *, held_too: bool) -> bool:
    if not (handle := engine.open_or_raise(scope)).is_on:
        return False
    if engine.store.jobs.has_new_history(handle.destination):
        return True
    backlogs = engine.backlogs(scope)
    is_held = held_too and any(
        engine.serves(each.destination.scope) and each.retry_at <= time.time() for each in backlogs
    )
    return is_held or any(each.is_due for each in backlogs) or bool(engine.awaiting_maintenance(scope))


def flush(engine: Engine, scope: Scope, timeout: float) -> None:
    """Wait until the writes of the scope, and of the users that it serves, are searchable and summarised."""
    until, maintenance = time.monotonic() + timeout, engine.maintenance
    engine.take_waiting()
    scopes = engine.scopes_with_work(scope)
    if handle := engine.live_handle(scope):
        users = partial(_sending_users, engine, scope)
        engine.runner.drain(handle, timeout, users=users, held_too=True, keep_trying=True)
    for handle in filter(None, map(engine.live_handle, scopes)):
        maintenance.read_history(handle, (until - time.monotonic()) / 2)  # The writes' index needs time too.
        maintenance.index(handle, max(until - time.monotonic(), 0.1), engine.options.progress)
        maintenance.summarise(handle, until - time.monotonic(), even_if_current=True)


def deliver(engine: Engine, handle: Handle, timeout: float, *, retry: bool, redirect: bool) -> list[str]:
    """Try the queue once, without a model, and return what the backend has refused."""
    until, jobs, runner = time.monotonic() + timeout, engine.store.jobs, engine.runner
    engine.take_waiting()
    if redirect:
        jobs.redirect(handle.destination)
    if retry:
        jobs.retry_refused(handle.scope)
    for backlog in engine.backlogs(handle.scope):  # Others' writes go too, though this does not wait for them.
        if backlog.is_due and backlog.destination.scope.id != handle.scope.id:
            runner.start(backlog.destination)
    if retry:
        users = partial(_sending_users, engine, handle.scope)
        runner.drain(handle, timeout, users=users, held_too=True, all_forgets=True)
    else:
        runner.drain(handle, timeout)
    engine.maintenance.summarise(handle, until - time.monotonic(), use_model=False)
    return jobs.refusals(handle.scope)


def maintain(engine: Engine, scope: Scope, *, held_too: bool) -> None:
    """Do on this thread what the pool would. Faults go to `status`."""
    with engine.catch_faults(scope):
        engine.take_waiting()
        scopes = engine.scopes_with_work(scope)
        if held_too:
            engine.start_deliveries(scope)
        for each in scopes:
            with engine.catch_faults(each):
                if handle := engine.live_handle(each):
                    with suppress(UnavailableError):  # The writes stay queued, and the cause is in `status` already.
                        engine.runner.drain(handle, 2 * WAIT_SECONDS, held_too=held_too)
                    engine.maintenance.maintain(handle)
        for backlog in engine.backlogs(scope):
            if backlog.is_due and backlog.destination.scope not in scopes:
                engine.deliverer.attempt(backlog.destination)
        engine.follower.catch_up(scope)


def _sending_users(engine: Engine, scope: Scope) -> Iterable[Handle]:
    """Start to send its users' queues. Each handle is opened when it is reached, since there may be thousands."""
    return filter(None, map(engine.live_handle, engine.start_deliveries(scope)))
