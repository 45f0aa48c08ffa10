"""The tags that a project writes, and which of a bank's memories it sees."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from afterword._records import Record
from afterword._scope import Scope
from afterword._text.strings import fingerprint, slug
from afterword._types import Metadata

# Every project sees an untagged memory. One that needs tags for `where` gets this tag, to the same effect.
_EVERY_PROJECT = "afterword:all"
_PROJECT_TAG = re.compile(r"project:[a-z0-9-]+-[0-9a-f]{10}")


@dataclass(frozen=True)
class Tags:
    """The tags of one document. The server combines facts into observations within `observation_scopes`."""

    names: tuple[str, ...] = ()
    observation_scopes: Any = None


@dataclass(frozen=True, kw_only=True)
class Tagging:
    scope: Scope
    is_tagged: bool
    #: The bank is named after the project, so what other clients wrote there is the project's, whatever its tags.
    has_own_bank: bool = False
    #: `hindsight.shareWith`. Those clients know a project by its name alone, and while it is set so does Afterword.
    shares_with: str | None = None
    tags_sessions: bool = False

    @property
    def own(self) -> list[str]:
        """One tag for the git remote and one for the local path.

        Every clone shares the remote's tag. The path's tag lets older memories be found if a remote is added later.
        """
        return [f"project:{key}" for key in (self.scope.remote, self.scope.key) if key]

    @property
    def omp(self) -> str:
        return f"project:{self.scope.name.lower()}"

    @property
    def written(self) -> list[str]:
        return [*self.own, self.omp] if self.shares_with == "omp" else self.own

    def for_record(self, record: Record) -> Tags:
        filters = _metadata_tags(record.metadata)
        if record.everywhere or not self.is_tagged:
            return Tags((_EVERY_PROJECT, *self.written, *filters), "shared") if filters else Tags()
        names = [*self.written, *filters]
        if self.tags_sessions and record.kind == "turn" and record.session:
            names.append(f"session:{record.session}")
        return Tags(tuple(names), [[self.omp if self.shares_with == "omp" else self.own[0]]])

    def is_visible(self, tags: Sequence[str] | None) -> bool:
        if not (self.is_tagged and tags) or {*self.own, _EVERY_PROJECT} & set(tags):
            return True
        if not self.shares_with and self._of_other_projects(tags):
            return False
        return self.has_own_bank or self.omp in tags

    def listing_filter(self) -> dict[str, Any]:
        """This lets through all that is visible. `any` also matches untagged memories, such as global notes."""
        if not self.is_tagged or self.has_own_bank:
            return {}
        return {"tags": [*self.own, self.omp, _EVERY_PROJECT], "tags_match": "any"}

    def search_filter(self, where: Metadata, tags_in_bank: Iterable[str] = ()) -> dict[str, Any]:
        """The filter of a recall or a reflect. It keeps out the other projects that `tags_in_bank` name."""
        basic, groups = self.listing_filter(), list[dict[str, Any]]()
        if where:
            groups.append({"tags": _metadata_tags(where), "match": "all_strict"})
        if others := self._of_other_projects(tags_in_bank):
            ours = {"tags": [*self.own, _EVERY_PROJECT], "match": "any_strict"}
            groups.append({"or": [ours, {"not": {"tags": others, "match": "any_strict"}}]})
        if not groups:
            return basic
        return {"tag_groups": [*groups, {"tags": basic["tags"], "match": "any"}] if basic else groups}

    def namesake_pattern(self) -> str | None:
        """Matches the tags of any other repository of this name that `listing_filter` would let through."""
        if self.shares_with or not self.is_tagged:
            return None
        return "project:*" if self.has_own_bank else f"project:{slug(self.scope.name)}-*"

    def _of_other_projects(self, tags: Iterable[str]) -> list[str]:
        return [tag for tag in tags if _PROJECT_TAG.fullmatch(tag) and tag not in (*self.own, self.omp)]


def _metadata_tags(metadata: Metadata) -> list[str]:
    """A hash keeps a tag short whatever the value. As JSON, 1, "1" and true are all different."""
    return [f"meta:{fingerprint(json.dumps([key, value]))}" for key, value in metadata.items()]
