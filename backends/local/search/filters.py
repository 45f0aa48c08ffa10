"""Narrow a search to a file, a branch or a speaker."""

from dataclasses import dataclass

from afterword._records import Query, is_by
from afterword._types import Hit
from afterword.backends.local.search.hits import Found, Successors, with_context, within_budget
from afterword.backends.local.store import Store
from afterword.backends.local.store.subsets import FileName, Subsets


@dataclass(frozen=True, kw_only=True)
class Narrowed(Query):
    """A query whose filters have been worked out. `allowed` has the id of each record that they allow, by its `seq`."""

    allowed: dict[int, str]


def narrowed(store: Store, query: Query, file: FileName | None) -> Narrowed:
    """`file` is what the query's own stands for."""
    subsets, found = Subsets(store.db, store.project), []
    if file:
        found.append(subsets.about_file(file))
    if query.branch:
        found.append(subsets.on_branch(query.branch))
    if query.speaker:
        found.append(subsets.by_speakers([name for name in subsets.speakers() if is_by(name, query.speaker)]))
    return Narrowed(**vars(query), allowed=subsets.ids(set.intersection(*found)))


def matching_passages(store: Store, query: Query) -> list[int] | None:
    """The ids of the passages that the query's filters allow, or None if it has none."""
    return Subsets(store.db, store.project).passages(query.allowed) if isinstance(query, Narrowed) else None


def newest(store: Store, query: Narrowed, mention: str = "") -> list[Hit]:
    """A passage from each of the newest records that the query allows: one with the `mention`, or else the first."""
    ids = Subsets(store.db, store.project).newest_passages(query.allowed, query, mention)
    passages, successors = store.passages.by_id(ids), Successors(store)
    shown = [with_context(passages[id]) for id in ids if id in passages]
    found = [Found(each, len(shown) - rank, bool(successors.id_for(each))) for rank, each in enumerate(shown)]
    return within_budget(found, query.max_tokens)
