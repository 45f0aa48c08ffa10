"""The schemas of the JSON that models are asked for, and a parser that accepts surrounding text and cut-off replies."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from afterword._errors import UnavailableError
from afterword._text.strings import one_line
from afterword.backends.local.models.llm import Schema

Entry = TypeVar("Entry", bound=BaseModel)
# A reply may mention the key several times. Only this many occurrences are tried as the start of the list.
_PLACES_TRIED = 8


class ProposedNote(BaseModel):
    quote: str
    kind: str
    text: str


class Repeat(BaseModel):
    keep: int
    same: list[int]


class Replacement(BaseModel):
    old: int
    by: int


class ProposedLine(BaseModel):
    notes: list[int]
    kind: str
    text: str


def schema(lists: dict[str, type[BaseModel]], *, most: int, kinds: Sequence[str] = ()) -> Schema:
    """An object of lists, in the strict form that Codex and hosted models demand.

    Text has no `maxLength`: llama-cpp-python turns that into a grammar so deep that it crashes the process.
    """

    def strict(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    def entry(shape: type[BaseModel]) -> dict[str, Any]:
        properties = shape.model_json_schema()["properties"]
        for name, field in properties.items():
            del field["title"]
            if name == "kind":
                field["enum"] = list(kinds)
        return strict(properties)

    limit = {"maxItems": most} if most <= 30 else {}  # A long counted repetition makes a deep grammar too.
    return strict({key: {"type": "array", "items": entry(shape), **limit} for key, shape in lists.items()})


def entries(reply: str, key: str, shape: type[Entry], *, required: bool = True) -> list[Entry]:
    """The well-formed entries of the list under `key`. Raises `UnavailableError` if the reply has no such list."""
    for opening in list(re.finditer(rf'"{key}"\s*:\s*(?=\[)', reply))[:_PLACES_TRIED]:
        with suppress(ValueError):
            listed = from_json(reply[opening.end() :], allow_partial=True)
            validated = (_validated(value, shape) for value in listed)
            found = [entry for entry in validated if entry]
            if found or re.match(r"\[\s*\]", reply[opening.end() :]):
                return found
    if not required:
        return []
    # A short reply is shown, since it may be an error message. A longer one may repeat the session's text.
    shown_reply = f' but "{one_line(reply)}"' if len(reply) <= 80 and "{" not in reply else ""
    raise UnavailableError(
        f"The model's reply was not the JSON that it was asked for{shown_reply}. "
        "Check it with `afterword doctor`, or choose a larger model."
    )


def _validated(value: object, shape: type[Entry]) -> Entry | None:
    try:
        entry = shape.model_validate(value)
    except ValidationError:
        return None
    # A text of "..." means that the model copied the example in the prompt.
    return None if getattr(entry, "text", None) == "..." else entry
