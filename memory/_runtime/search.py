"""A search that someone asked for, as against automatic recall."""

import math

from afterword._backend.arguments import MaintenanceRun
from afterword._backend.handle import BackendHandle
from afterword._records import Query
from afterword._runtime.notes import mark_replaced
from afterword._runtime.runtime import Runtime
from afterword._types import Hit

TOKENS_PER_HIT = 400


def search(runtime: Runtime, handle: BackendHandle, query: Query) -> list[Hit]:
    if not (query.text and query.limit):
        return []
    with handle.events.timed("recall") as outcome:
        with runtime.reading(handle) as backend:
            hits = mark_replaced(runtime, backend.recall(query)[: query.limit])
        outcome.count = len(hits)
    note_index_backlog(runtime, handle, query)
    return hits


def note_index_backlog(runtime: Runtime, handle: BackendHandle, query: Query) -> None:
    """A search does not wait for the index. Without background threads, `has_pending_work` says that it is behind."""
    if runtime.background or query.budget == "low" or not handle.backend.needs_maintenance:
        return
    with handle.use() as backend:
        is_up_to_date = backend.update_index(MaintenanceRun(deadline=-math.inf))  # With no time, it only looks.
    if not is_up_to_date:
        runtime.maintenance.request(after_write=False)


def default_max_tokens(handle: BackendHandle, limit: int) -> int:
    """The setting's default is sized for a prompt, so it is raised to fit `limit` hits. A value the user set is not."""
    settings = handle.settings
    is_set = any(f"{section}.recallMaxTokens" in settings.origins for section in ("memory", settings.backend_section))
    if is_set:
        return settings.memory.recall_max_tokens
    return max(settings.memory.recall_max_tokens, limit * TOKENS_PER_HIT)
