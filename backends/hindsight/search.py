"""Asks the server to recall and to reflect, and for its mental models."""

import re
from collections.abc import Mapping

from afterword._records import Query, has_metadata
from afterword._text.render import NOTHING_FOUND
from afterword._text.sanitize import now
from afterword._text.secrets import redact
from afterword._text.strings import estimate_tokens, one_line, shorten, shorten_middle
from afterword._types import Answer, Hit
from afterword.backends.hindsight.bank_config import read_config, set_missions
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.hits import to_hits
from afterword.backends.hindsight.settings import HindsightSettings
from afterword.backends.hindsight.tags import Tagging

_QUERY_TOKENS = 500  # The server keeps only the start of a longer query, and older ones refuse it.


class Search:
    def __init__(
        self, client: Client, tagging: Tagging, settings: HindsightSettings, missions: Mapping[str, str]
    ) -> None:
        self._client, self._tagging, self._settings, self._missions = client, tagging, settings, missions

    def recall(self, query: Query) -> list[Hit]:
        if not re.search(r"[^\W_]", query.text):  # The server refuses a query without a word.
            return []
        body = {
            "query": _shortened_query(query.text),
            "budget": query.budget,
            "max_tokens": query.max_tokens,
            "query_timestamp": now().isoformat(),
            "include": {"entities": None},
            **({"types": list(self._settings.recall_types)} if self._settings.recall_types else {}),
            **self._tagging.search_filter(query.where),
        }
        reply = self._client.request_if_found(
            "POST", "memories", "recall", json=body, timeout_ms=self._settings.recall_timeout_ms
        )
        facts = reply["results"] if reply is not None else []
        hits = to_hits((fact for fact in facts if self._tagging.is_visible(fact.get("tags"))), query.text)
        return [hit for hit in hits if _is_wanted(hit, query)][: query.limit]

    def reflect(self, query: Query) -> Answer:
        config = read_config(self._client)
        if not config:  # Reflecting would create the bank, even that of a user who was erased.
            return Answer(NOTHING_FOUND)
        set_missions(self._client, config, self._missions)
        pattern = self._tagging.namesake_pattern()
        tags = [each["tag"] for each in self._client.pages("tags", params={"q": pattern})] if pattern else []
        body = {"query": query.text, "budget": query.budget, "include": {"facts": {}}}
        body |= self._tagging.search_filter(query.where, tags)
        reply = self._client.request("POST", "reflect", json=body, timeout_ms=self._settings.reflect_timeout_ms)
        return Answer(redact(reply["text"]), to_hits((reply.get("based_on") or {}).get("memories") or [], query.text))

    def briefing(self) -> str:
        """The bank's mental models that this project sees."""
        if not self._settings.mental_models_enabled:
            return ""
        timeout_ms = self._settings.recall_timeout_ms
        models = self._client.pages("mental-models", params={"detail": "content"}, timeout_ms=timeout_ms)
        visible = (model for model in models if model.get("content") and self._tagging.is_visible(model.get("tags")))
        shown = sorted((model["name"], model["content"]) for model in visible)
        text = "\n\n".join(f"### {one_line(name)}\n{content.strip()}" for name, content in shown)
        return shorten(redact(text), self._settings.mental_model_max_render_chars)


def _shortened_query(query: str) -> str:
    while estimate_tokens(query) > _QUERY_TOKENS:
        query = shorten_middle(query, len(query) * 9 // 10)
    return query


def _is_wanted(hit: Hit, query: Query) -> bool:
    if not has_metadata(hit.metadata, query.where):
        return False
    if not hit.at:
        return not (query.since or query.until)
    return not (query.since and hit.at < query.since) and not (query.until and hit.at >= query.until)
