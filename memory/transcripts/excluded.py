"""Leave out the turns in which a session was in an excluded folder, though it began in another."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from afterword._settings.exclude import Exclusion, exclusion_of
from afterword.transcripts.ingest import turns
from afterword.transcripts.model import Message, Transcript

Span = tuple[float, float]  # in seconds since the epoch
ALWAYS: Span = (-math.inf, math.inf)


def without_excluded_turns(transcript: Transcript, exclusions: Sequence[Exclusion]) -> list[Message]:
    spans = excluded_visits(transcript, lambda folder: [ALWAYS] if exclusion_of(folder, exclusions) else [])
    return turns_outside(transcript.messages, spans)


def excluded_visits(transcript: Transcript, when_excluded: Callable[[Path], Sequence[Span]]) -> list[Span]:
    spans = []
    leaving_times = [at for at, _ in transcript.visits[1:]] + [math.inf]
    for (entered_at, folder), left_at in zip(transcript.visits, leaving_times, strict=False):
        for since, until in when_excluded(Path(folder)):
            if max(since, entered_at) <= min(until, left_at):
                spans.append((max(since, entered_at), min(until, left_at)))
    return spans


def turns_outside(messages: Sequence[Message], spans: Sequence[Span]) -> list[Message]:
    """A turn is left out whole, since its reply may repeat what the agent saw or was told."""
    if not spans:
        return list(messages)
    return [message for turn in turns(messages) if not _overlaps(turn, spans) for message in turn]


def _overlaps(turn: Sequence[Message], spans: Sequence[Span]) -> bool:
    times = [message.at.timestamp() for message in turn if message.at]
    return bool(times) and any(since <= max(times) and min(times) < until for since, until in spans)
