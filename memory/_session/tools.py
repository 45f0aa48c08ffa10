"""Run a model's call of `retain`, `recall` or `reflect`. `_text/tool_schemas.py` describes them to the model."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any

from afterword._errors import InputError
from afterword._records import Query
from afterword._runtime.ids import id_to_replace
from afterword._runtime.notes import save_note, similar_notes
from afterword._runtime.runtime import Runtime
from afterword._runtime.search import default_max_tokens, search
from afterword._session.follow_up import follow_up
from afterword._system import limits
from afterword._text.dates import DATE_FORMS, parse_date
from afterword._text.render import NOTHING_FOUND, bullets, fenced, with_sources, within_size
from afterword._text.strings import shorten
from afterword._text.tool_schemas import checked_arguments, memory_tools
from afterword._types import Answer

if TYPE_CHECKING:
    from afterword._memory import Memory

_HITS, _SIMILAR_NOTES = 10, 3
_MOST_TOKENS, _MOST_ANSWER_CHARS = 4000, 30_000  # in one result


def run_tool(memory: Memory, runtime: Runtime, name: str, arguments: object, *, session: str) -> str:
    """Raise `InputError`, with advice for the model, if the call is malformed."""
    tools = {tool.name: tool for tool in memory_tools()}
    if name not in tools:
        raise InputError(f"there is no such memory tool. Use one of: {', '.join(tools)}.")
    given = checked_arguments(tools[name], arguments)
    if name == "retain":
        return _retain(runtime, given, session)
    if name == "recall":
        id = given.get("id", "").strip()
        return follow_up(memory, id, given.get("limit")) if id else _recall(runtime, given, session)
    answer = memory.reflect(**given)
    answer = Answer(shorten(answer.text, _MOST_ANSWER_CHARS), within_size(answer.sources, _MOST_TOKENS))
    return fenced(("Reflection", with_sources(answer))) or NOTHING_FOUND


def _retain(runtime: Runtime, given: dict[str, Any], session: str) -> str:
    """The result lists similar notes, so that the agent's own model can judge whether a fact has changed."""
    given["replaces"] = id_to_replace(runtime, given.get("replaces"))
    id = save_note(runtime, session=session, **given)
    if given.get("replaces"):
        return f"Saved, with id {id}. The note that it replaces is marked superseded."
    similar = [hit for hit in similar_notes(runtime, given["text"], 2 * _SIMILAR_NOTES) if hit.id != id]
    if not similar:
        return f"Saved, with id {id}."
    advice = "If it makes one of these untrue, call retain again with the same text, and that note's id as `replaces`."
    listed = bullets(within_size(similar[:_SIMILAR_NOTES], _MOST_TOKENS))
    return f"Saved, with id {id}. {advice}\n{fenced(('Closest notes', listed))}"


def _recall(runtime: Runtime, given: dict[str, Any], session: str) -> str:
    handle, limit = runtime.live_handle(), given.get("limit", _HITS)
    if not 0 <= limit <= limits.RECALL_HITS:
        raise InputError(f"limit must be a whole number from 0 to {limits.RECALL_HITS:,}.")
    query = Query(
        text=handle.sanitizer.query(given["query"]),
        limit=limit,
        budget=handle.settings.memory.recall_budget,
        max_tokens=default_max_tokens(handle, limit),
        since=_date(given, "since"),
        until=_date(given, "until"),
        session=session,
    )
    return fenced(("Recalled", bullets(within_size(search(runtime, handle, query), _MOST_TOKENS)))) or NOTHING_FOUND


def _date(given: dict[str, Any], name: str) -> datetime | None:
    text = given.get(name, "")
    date = parse_date(text)
    if text and not date:
        raise InputError(f"`{name}` must be a date such as {DATE_FORMS}.")
    return date
