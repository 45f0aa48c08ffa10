"""Run a model's call of a memory tool. `_text/tool_schemas.py` describes the tools to the model."""

from collections.abc import Collection, MutableSequence, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from afterword._engine.engine import Engine
from afterword._engine.filters import search
from afterword._engine.recall import default_max_tokens, save_note, similar_notes
from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._records import Query
from afterword._scope import Scope
from afterword._session import MemoryCalls
from afterword._system import limits
from afterword._text.conversation import ends_of, in_context, session_facts, what_it_is
from afterword._text.dates import DATE_FORMS, parse_date
from afterword._text.ids import is_hash, is_team_id, only_match, short_id
from afterword._text.render import NOTHING_FOUND, ToolFailure, bullets, fenced, with_sources, within_size
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import one_line, plural, shorten, shorten_middle
from afterword._text.tool_schemas import RECALL_FILTERS, checked_arguments, memory_tools
from afterword._types import Entry, Metadata, SessionInfo

_HITS, _SIMILAR_NOTES = 10, 3
_MOST_TOKENS, _MOST_ANSWER_CHARS = 4000, 30_000  # in one result
_DEFAULT_CONTEXT, _MOST_CONTEXT = 2, 10
_MOST_SOURCES = 10
# The memory that was asked for, all the other messages together, and any one of those.
_ENTRY_CHARS, _OTHERS_CHARS, _MESSAGE_CHARS = 8000, 8000, 1200
_LABEL_CHARS, _FACT_CHARS = 80, 500
_NOT_THE_USERS = "None of this user's own memories has that id. A search shows ids, and shared notes cannot be removed."
_QUEUED = (
    "The forget is queued, since the memory server cannot be reached. If that is one of this user's own memories, "
    "it will be removed when the server is back."
)


def run_tool(
    memory: MemoryCalls,
    engine: Engine,
    sanitizer: Sanitizer,
    name: str,
    arguments: object,
    *,
    session: str,
    metadata: Metadata,
    shown: MutableSequence[str],
) -> str:
    """Raise `InputError`, with advice for the model, if the call is malformed.

    `shown` has the whole ids of the hits that the model has seen. A search adds to it.
    """
    tools = {tool.name: tool for tool in memory_tools(has_user=bool(memory.scope.user))}
    if name not in tools:
        raise InputError(f"there is no such memory tool. Use one of: {', '.join(tools)}.")
    given = checked_arguments(tools[name], arguments)
    given |= {key: sanitizer.clean(given[key]) for key in given.keys() & {"text", "query"}}
    if name == "retain":
        return _retain(engine, memory.scope, given | {"metadata": metadata}, session)
    id = given.get("id", "").strip()
    if name == "forget":
        try:
            return _forget(memory, engine, id, list(shown))
        except AfterwordError as error:
            if not isinstance(error, InputError):
                engine.record_fault(memory.scope, error)
            return ToolFailure(f"Error: nothing was forgotten. {sanitizer.error(error)}")
    if name == "recall" and id:
        return _follow_up(memory, id, given.get("limit"))
    if name == "recall":
        return _recall(engine, memory.scope, given, session, shown)
    answer = memory.reflect(**given)
    answer = replace(
        answer, text=shorten(answer.text, _MOST_ANSWER_CHARS), sources=within_size(answer.sources, _MOST_TOKENS)
    )
    return fenced(("Reflection", with_sources(answer))) or NOTHING_FOUND


def _retain(engine: Engine, scope: Scope, given: dict[str, Any], session: str) -> str:
    """The result lists similar notes, so that the agent's own model can judge whether a fact has changed."""
    id = save_note(engine, scope, session=session, **given)
    if given.get("replaces"):
        return f"Saved, with id {id}. The note that it replaces is marked superseded."
    similar = [
        hit for hit in similar_notes(engine, engine.handle(scope), given["text"], 2 * _SIMILAR_NOTES) if hit.id != id
    ]
    if not similar:
        return f"Saved, with id {id}."
    advice = "If it makes one of these untrue, save the same text again, with that note's id as `replaces`."
    listed = bullets(within_size(similar[:_SIMILAR_NOTES], _MOST_TOKENS))
    return f"Saved, with id {id}. {advice}\n{fenced(('Closest notes', listed))}"


def _forget(memory: MemoryCalls, engine: Engine, start: str, shown: Collection[str]) -> str:
    """While a server is down, a short id is looked up among those `shown`, so that the forget can still be queued."""
    try:
        id = memory.full_id(start)
        is_known = id in shown or memory.get(id, 0) is not None
    except UnavailableError:
        id = only_match(start, {each: "shown earlier" for each in shown if each.startswith(start)}, {})
        if not (is_known := id in shown or is_hash(id)):
            raise
    if is_team_id(id) or not (is_known and memory.forget(id)):
        raise InputError(_NOT_THE_USERS)
    return _QUEUED if engine.store.jobs.removals(engine.handle(memory.scope).destination) else "Forgotten."


def _recall(engine: Engine, scope: Scope, given: dict[str, Any], session: str, shown: MutableSequence[str]) -> str:
    handle, limit = engine.open_or_raise(scope), given.get("limit", _HITS)
    if not 0 <= limit <= limits.RECALL_HITS:
        raise InputError(f"limit must be a whole number from 0 to {limits.RECALL_HITS:,}.")
    query = Query(
        text=handle.sanitizer.query(given.get("query", "")),
        limit=limit,
        budget=handle.settings.memory.recall_budget,
        max_tokens=default_max_tokens(handle, limit),
        since=_date(given, "since"),
        until=_date(given, "until"),
        session=session,
    )
    filters = {name: given[name] for name in RECALL_FILTERS if given.get(name, "").strip()}
    if lacking := sorted(filters.keys() - handle.backend_class.query_filters - {"speaker"}):
        raise InputError(f"this memory cannot filter by `{lacking[0]}`. Leave it out, and put the name in `query`.")
    hits = search(engine, handle, query, **filters)
    shown.extend(hit.id for hit in hits)
    return fenced(("Recalled", bullets(within_size(hits, _MOST_TOKENS)))) or NOTHING_FOUND


def _date(given: dict[str, Any], name: str) -> datetime | None:
    text = given.get(name, "")
    date = parse_date(text)
    if text and not date:
        raise InputError(f"`{name}` must be a date such as {DATE_FORMS}.")
    return date


def _follow_up(memory: MemoryCalls, start: str, count: int | None) -> str:
    """That memory or session, with `count` messages on each side. A model may ask for any number, so it is capped."""
    count = _DEFAULT_CONTEXT if count is None else min(max(count, 0), _MOST_CONTEXT)
    id = memory.full_id(start, of="any")
    entry = memory.get(id, count)
    session_id = entry.session if entry else id
    sessions = memory.sessions(id=session_id) if session_id else []
    if entry:
        conversation = _around(entry)
    elif sessions:
        conversation = _ends(memory.list(kind="turn", session=id), 2 * count)
    else:
        raise InputError("no memory or session has that id. A search shows ids.")
    return fenced(("Conversation", conversation), ("Session", "".join(map(_facts, sessions))))


def _around(entry: Entry) -> str:
    sources = {source.id for source in entry.sources}
    left_out = {source.id for source in entry.sources[_MOST_SOURCES:]}
    shown = [each for each in in_context(entry) if each.id not in left_out]
    blocks = []
    for each in shown:
        if each is entry:
            blocks.append(_block(each, _ENTRY_CHARS, "the one asked for"))
        else:
            blocks.append(_block(each, _share(len(shown) - 1), "a source of it" if each.id in sources else ""))
    if left_out:
        blocks.append(f"({plural(len(left_out), 'more source')} left out)")
    return "\n\n".join(blocks)


def _ends(messages: Sequence[Entry], count: int) -> str:
    opening, left_out, ending = ends_of(messages, count)
    room = _share(len(opening) + len(ending))
    gap = [f"({plural(left_out, 'message')} left out)"] if left_out else []
    return "\n\n".join([*(_block(each, room) for each in opening), *gap, *(_block(each, room) for each in ending)])


def _share(messages: int) -> int:
    return min(_OTHERS_CHARS // max(messages, 1), _MESSAGE_CHARS)


def _block(entry: Entry, room: int, remark: str = "") -> str:
    """The text is quoted line by line, so that it cannot pass for another message or for one of our headings."""
    facts = [
        shorten(one_line(f"commit by {entry.speaker}" if entry.kind == "commit" else what_it_is(entry)), _LABEL_CHARS),
        f"{entry.at:%Y-%m-%d %H:%M}",
        f"id {shorten(short_id(entry.id), _LABEL_CHARS)}",
        "superseded" if entry.superseded else "",
        remark,
    ]
    quoted = "\n".join(f"> {line}".rstrip() for line in entry.text.splitlines())
    cut = f", cut from {len(entry.text):,} characters" if len(quoted) > room else ""
    return f"({', '.join(filter(None, facts))}{cut})\n{shorten_middle(quoted, room)}"


def _facts(session: SessionInfo) -> str:
    facts = {label: shorten_middle(one_line(value), _FACT_CHARS) for label, value in session_facts(session).items()}
    if session.resume and len(session.resume) <= _FACT_CHARS:  # Part of a command would be worse than none.
        facts["the user can resume it with"] = session.resume
    return "\n".join(f"- {label}: {value}" for label, value in facts.items())
