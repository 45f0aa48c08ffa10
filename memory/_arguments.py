"""Checks of the arguments of `Memory`'s methods. Each raises an error that says what to pass instead."""

from collections.abc import Awaitable, Callable
from typing import get_args

from afterword._backend.handle import BackendHandle
from afterword._errors import BackendError, InputError
from afterword._system import limits
from afterword._text.sanitize import Sanitizer
from afterword._text.secrets import MASK
from afterword._types import Budget, Metadata

Model = str | Callable[[str], str] | Callable[[str], Awaitable[str]]


def checked_user(user: object) -> str:
    """An empty id must not fall back to the memory that belongs to no user, where all such callers would meet."""
    if isinstance(user, bool):
        raise InputError("user must be a string, a number or a UUID, not a boolean.")
    if not isinstance(user, str):
        from uuid import UUID

        user = str(user) if isinstance(user, UUID) else user
    label = Sanitizer().label(user, "user")
    if not (label and str(user).strip()):
        raise InputError("user is empty. Pass the id of the user, as a string.")
    return label


def checked_project(project: object) -> str:
    if not (isinstance(project, str) and (label := Sanitizer().label(project.strip(), "project"))):
        raise InputError('project must be a name, such as "shop". For a folder, use cwd.')
    return label


def check_functions(model: object, progress: object, on_event: object) -> None:
    if not (model is None or isinstance(model, str) or callable(model)):
        raise InputError("model must be a spec such as 'claude-code', or a function from a prompt to a reply.")
    if not (progress is None or callable(progress)):
        raise InputError("progress must be a function that takes (what, done, total).")
    if on_event is not None:
        import inspect

        if not callable(on_event) or inspect.iscoroutinefunction(on_event):
            raise InputError("on_event must be an ordinary function, not an async one, that takes an Event.")


def check_count(value: object, name: str, most: int = limits.RECALL_HITS) -> None:
    if not isinstance(value, int) or not 0 <= value <= most:
        raise InputError(f"{name} must be a whole number from 0 to {most:,}.")


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float):
        raise InputError("timeout must be a number of seconds.")


def checked_budget(handle: BackendHandle, budget: Budget | None) -> Budget:
    if budget is not None and budget not in get_args(Budget):
        raise InputError("budget must be low, mid or high.")
    return budget or handle.settings.memory.recall_budget


def checked_filter(handle: BackendHandle, where: Metadata | None) -> Metadata:
    """Ignoring a filter would give the caller memories that it meant to leave out, so that is an error."""
    checked = handle.sanitizer.metadata(where, "where")
    if masked := [key for key, value in checked.items() if MASK in str(value)]:
        raise InputError(f"where[{masked[0]!r}] looks like a secret, and those are not stored. Filter by another key.")
    if checked and handle.is_on and not handle.backend.filters_by_metadata:
        raise BackendError(f"The {handle.name} backend cannot filter by metadata. Leave out `where`, or upgrade it.")
    return checked
