"""One request to a page or an action: its project, its fields, and the page of a list that it asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from afterword import InputError, Memory
from afterword.viewer.workspace import OpenProject, Workspace

T = TypeVar("T")

PAGE_SIZE = 20
_MOST_PAGES = 1_000_000


class View(NamedTuple):
    """A template's name, and its values."""

    template: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Page(Generic[T]):
    """`field` is the one in the address that holds `number`."""

    items: Sequence[T]
    number: int
    has_more: bool
    field: str


class MissingError(InputError):
    """What the address names is not there."""


@dataclass(frozen=True)
class Visit:
    """`fields` are those of the address, or of the form that was sent."""

    workspace: Workspace
    project: OpenProject
    screen: str
    fields: QueryParams

    @property
    def memory(self) -> Memory:
        return self.project.memory

    def text(self, field: str) -> str:
        return self.fields.get(field, "").replace("\r\n", "\n").strip()

    def number(self, field: str, default: int = 1) -> int:
        text = self.text(field) or str(default)
        if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= _MOST_PAGES):
            raise InputError(f"`{field}` must be a whole number from 1 to {_MOST_PAGES:,}.")
        return int(text)

    def link(self, **changes: object) -> str:
        """The address of this page with some fields changed. None takes one out."""
        return address(self.screen, **{**self.fields, **changes})

    def paged(
        self, fetch: Callable[..., Sequence[T]], size: int = PAGE_SIZE, field: str = "page", default: int = 1
    ) -> Page[T]:
        """`fetch` takes an `offset` and a `limit`. It is asked for one more, which shows whether a page follows."""
        number = self.number(field, default)
        items = fetch(offset=(number - 1) * size, limit=size + 1)
        return Page(items[:size], number, len(items) > size, field)

    def sliced(self, items: Sequence[T], size: int = PAGE_SIZE, field: str = "page", default: int = 1) -> Page[T]:
        return self.paged(lambda offset, limit: items[offset : offset + limit], size, field, default)


def address(screen: str, /, **fields: object) -> str:
    """Relative to any page of the same project."""
    query = urlencode({name: value for name, value in fields.items() if value}, doseq=True)
    return f"./{screen}?{query}" if query else f"./{screen}"
