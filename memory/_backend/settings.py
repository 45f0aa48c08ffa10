"""How a field of a settings class states its environment variable and its rules."""

from dataclasses import field
from typing import TypeVar

T = TypeVar("T")
DAY_MS = 86_400_000


def setting(default: T, env: str | None = None, **rules: object) -> T:
    """A dataclass field with metadata. The rules are `ge` and `le` for bounds, `url`, and `secret`."""
    return field(default=default, repr=not rules.get("secret"), metadata={"env": env, **rules})
