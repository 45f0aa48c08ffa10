"""Has the methods of Afterword's dataclasses compiled when they are first called, for a process as short as a hook.

Python 3.11 and 3.12 compile six methods for each frozen dataclass, one by one, as it is defined. That is a quarter of a
hook's time, though it calls only a few of them. Later versions compile a class at once, and are left alone.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any


def defer_dataclass_methods() -> None:
    """Call this before importing the classes. It changes `dataclasses`, so it is only for a process of our own."""
    create = vars(dataclasses).get("_create_fn")  # This is private, and only those two versions have it.
    if not create:
        return

    def create_later(name: str, *arguments: Any, **options: Any) -> Any:
        module = (options.get("globals") or {}).get("__name__", "")
        if not module.startswith("afterword."):  # Another library may inspect its own methods.
            return create(name, *arguments, **options)
        return _made_on_first_call(name, partial(create, name, *arguments, **options))

    vars(dataclasses)["_create_fn"] = create_later


def _made_on_first_call(name: str, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    made: Callable[..., Any] | None = None

    def method(*arguments: Any, **options: Any) -> Any:
        nonlocal made
        made = made or make()
        return made(*arguments, **options)

    method.__name__ = name
    return method
