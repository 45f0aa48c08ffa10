"""The three tools that a model is offered. Whatever goes wrong comes back as text that it can act on."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from afterword._errors import InputError
from afterword._text.render import NOTHING_FOUND, bullets, fenced, numbered
from afterword._text.strings import parse_time
from afterword._types import Answer, Tool

if TYPE_CHECKING:
    from afterword._operations import Operations

_CLOSEST_NOTES = 3
_JSON_TYPES: dict[str, type] = {"string": str, "integer": int, "boolean": bool}


def definitions() -> list[Tool]:
    """Fresh objects each time: frameworks edit schemas in place."""
    return [
        define(
            "retain",
            "Save one lasting fact for future sessions: a decision and its reason, a preference, a constraint or a "
            "lesson. Write it so that it makes sense alone. Do not save secrets or passing state. The result shows "
            "the closest notes that are saved already.",
            text=("string", "The fact, in a sentence or two."),
            everywhere=("boolean", "True for a preference that holds in all the user's projects."),
            replaces=("string", "The id of an earlier note that this fact makes untrue."),
        ),
        define(
            "recall",
            "Search memory of earlier sessions. Use it when the user refers to past work, or before repeating "
            "something that may have been decided or tried already.",
            query=("string", "What to look for, in plain words or identifiers."),
            limit=("integer", "The most results to return. Default 10."),
            since=("string", "Only from this date on, as YYYY-MM-DD."),
            until=("string", "Only before this date, as YYYY-MM-DD."),
        ),
        define(
            "reflect",
            "Answer a question from many memories together, with sources. Slower than recall; use it for why "
            "something is as it is, or how it changed over time.",
            query=("string", "The question."),
        ),
    ]


def call(operations: Operations, name: str, arguments: object, *, session: str | None) -> str:
    """Raise `InputError` with advice for the model when the call is malformed."""
    tools = {tool.name: tool for tool in definitions()}
    if name not in tools:
        raise InputError(f"there is no such memory tool. Use one of: {', '.join(tools)}.")
    given = checked(tools[name], arguments)
    handlers: dict[str, Callable[[], str]] = {
        "retain": lambda: _retain(operations, given, session),
        "recall": lambda: _recall(operations, given),
        "reflect": lambda: fenced(("Reflection", with_sources(operations.reflect(**given)))) or NOTHING_FOUND,
    }
    return handlers[name]()


def with_sources(answer: Answer) -> str:
    sources = numbered(answer.sources)
    return answer.text if sources in answer.text else f"{answer.text}\n\nSources:\n{sources}"


def checked(tool: Tool, arguments: object) -> dict[str, Any]:
    properties = tool.parameters["properties"]
    usage = f"{tool.name} takes a JSON object with: " + ", ".join(
        f"{name} ({schema['type']}{', required' if name in tool.parameters['required'] else ''})"
        for name, schema in properties.items()
    )
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise InputError(f"the arguments are not valid JSON. {usage}.") from None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments are not an object. {usage}.")
    given = {name: value for name, value in arguments.items() if value is not None}
    for name, value in given.items():
        if name not in properties:
            raise InputError(f"`{name}` is not an argument. {usage}.")
        if type(value) is not _JSON_TYPES[properties[name]["type"]]:
            raise InputError(f"`{name}` has the wrong type. {usage}.")
    for name in tool.parameters["required"]:
        if not given.get(name, "").strip():
            raise InputError(f"`{name}` is missing or empty. {usage}.")
    return given


def define(name: str, description: str, **arguments: tuple[str, str]) -> Tool:
    """The first argument is the required one."""
    properties = {key: {"type": kind, "description": help} for key, (kind, help) in arguments.items()}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(arguments)[:1],
        "additionalProperties": False,
    }
    return Tool(name, description, schema)


def _retain(operations: Operations, given: dict[str, Any], session: str | None) -> str:
    """The agent's own model is the judge of whether a fact has changed, so it is shown what it might have changed."""
    id = operations.retain(session=session, **given)
    if given.get("replaces"):
        return f"Saved, with id {id}. The note that it replaces is marked superseded."
    closest = [hit for hit in operations.closest_notes(given["text"], _CLOSEST_NOTES + 1) if hit.id != id]
    if not closest:
        return f"Saved, with id {id}."
    advice = "If it makes one of these untrue, call retain again with the same text, and that note's id as `replaces`."
    return f"Saved, with id {id}. {advice}\n{fenced(('Closest notes', bullets(closest[:_CLOSEST_NOTES])))}"


def _recall(operations: Operations, given: dict[str, Any]) -> str:
    for bound in ("since", "until"):
        text = given.pop(bound, "")
        given[bound] = parse_time(text)
        if text and not given[bound]:
            raise InputError(f"`{bound}` must be a date such as 2026-03-01.")
    return fenced(("Recalled", bullets(operations.recall(**given)))) or NOTHING_FOUND
