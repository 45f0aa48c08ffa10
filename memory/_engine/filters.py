"""Search with `file`, `branch` or `speaker`, whether or not the backend can filter by them."""

from dataclasses import replace

from afterword._backend.contract import Backend
from afterword._engine import recall
from afterword._engine.all_users import AllUsers
from afterword._engine.engine import Engine
from afterword._engine.handle import Handle
from afterword._engine.team import Team
from afterword._errors import BackendError, InputError
from afterword._records import Listing, Query, has_filter, is_by
from afterword._text.render import within_size
from afterword._types import Hit

_HITS_TO_FILTER = 100
_HISTORY_SECONDS = 2
_MOST_CHARS = 4096


def search(engine: Engine, handle: Handle, query: Query, **filters: object) -> list[Hit]:
    """For a direct call. Ignoring a filter would give what the caller meant to leave out, so that is an error."""
    given = {name: _checked(handle, name, value) for name, value in filters.items() if value is not None}
    query = replace(query, file=given.get("file"), branch=given.get("branch"), speaker=given.get("speaker"))
    if not (query.limit and (query.text or given)):
        return []
    lacking = given.keys() - handle.backend_class.query_filters if handle.is_on else set()
    if names := sorted(lacking - {"speaker"}):
        raise BackendError(
            f"The {handle.name} backend cannot filter by {names[0]}. Leave it out, or put it in the query."
        )
    engine.maintenance.follow_history(handle, _HISTORY_SECONDS)
    hits = Team(engine.store, handle).with_hits(query, _filtered(engine, handle, query, by_backend=not lacking))
    return AllUsers(engine, handle).with_hits(query, hits)


def _filtered(engine: Engine, handle: Handle, query: Query, *, by_backend: bool) -> list[Hit]:
    if by_backend:
        return _search(engine, handle, query)
    count = max(query.limit, _HITS_TO_FILTER)
    wide = replace(query, speaker=None, limit=count, max_tokens=count * recall.TOKENS_PER_HIT)
    hits = _search(engine, handle, wide)
    hits = [hit for hit in hits if is_by(hit.speaker, query.speaker or "")]
    return within_size(hits[: query.limit], query.max_tokens)


def _search(engine: Engine, handle: Handle, query: Query) -> list[Hit]:
    """With no words, the newest."""
    if query.text:
        return recall.search(engine, handle, query)
    with handle.timed("recall") as outcome, engine.reading(handle) as backend:
        hits = backend.recall(query)[: query.limit] if has_filter(query) else _listed(backend, query)
        outcome.count = len(hits)
    return engine.finish(handle, hits)


def _listed(backend: Backend, query: Query) -> list[Hit]:
    entries = backend.list_entries(Listing(since=query.since, where=query.where, newest_first=True))
    fields = ("id", "text", "ref", "speaker", "at", "session", "superseded", "metadata")
    wanted = (each for each in entries if not (query.until and each.at >= query.until))
    return [Hit(**{name: getattr(each, name) for name in fields}) for each in wanted]


def _checked(handle: Handle, name: str, value: object) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise InputError(f"{name} must be a name on one line, and not empty. Leave it out to search everything.")
    if len(value) > _MOST_CHARS:
        raise InputError(f"{name} has {len(value):,} characters, and the limit is {_MOST_CHARS:,}.")
    # A backend in this process must find the path on disk first.
    return value.strip() if name == "file" and handle.is_in_process else handle.sanitizer.redacted(value.strip())
