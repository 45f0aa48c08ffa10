"""Lessons: what failed because of the command or the machine, and what then worked. They need no model."""

from dataclasses import dataclass

from afterword._types import Hit
from afterword.backends.local.store import Store


@dataclass(frozen=True)
class Lesson:
    """`sources` are the ids of tool calls. `remedy` is the command that worked, if the line gives one."""

    id: str
    text: str
    sources: tuple[str, ...]
    remedy: str = ""


def for_briefing(store: Store, host: str | None) -> list[Lesson]:
    """The few that recur most, first. With a `host`, those that hold only on another are left out."""
    return []


def by_cue(store: Store) -> dict[str, list[Hit]]:
    """Every lesson, under the cues of its error."""
    return {}
