"""The line that tells the user what a hook has added to the model's context."""

from afterword._text.render import has_briefing, hits_in
from afterword._text.strings import shorten

_MOST_HITS = 3
_QUOTED_CHARS = 80  # for all the hits together


def notice(context: str) -> str:
    """`context` has been through the fence, so it has no character that could steer a terminal."""
    hits = hits_in(context)
    named = hits[:_MOST_HITS]
    parts = ["the briefing"] if has_briefing(context) else []
    parts += [f"{id} “{shorten(text, _QUOTED_CHARS // len(named))}”" for id, text in named]
    more = f" and {len(hits) - len(named)} more" if len(hits) > len(named) else ""
    return f"Afterword added {', '.join(parts)}{more}"
