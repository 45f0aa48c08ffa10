"""What `reflect` gives when no model answers."""

from collections.abc import Sequence

from afterword._text.render import NOTHING_FOUND, numbered
from afterword._types import Answer, Hit

_MOST_HITS = 10  # as many as `recall` gives by default


def evidence_only(hits: Sequence[Hit], reason: str = "No language model is set") -> Answer:
    """The best hits, in the order of the search."""
    if not hits:
        return Answer(NOTHING_FOUND)
    best = list(hits[:_MOST_HITS])
    return Answer(f"{reason}, so this is the evidence itself, best first:\n{numbered(best)}", best)
