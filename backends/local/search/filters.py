"""Narrow a search to a file, a branch or a speaker."""

from afterword._records import Query
from afterword.backends.local.store import Store


def matching_passages(store: Store, query: Query) -> list[int] | None:
    """The ids of the passages that the query's filters allow, or None if it has none."""
    return None
