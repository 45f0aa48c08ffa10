"""The one step between outside text and any disk, model, server or log.

A secret is known by its shape or its place (unlabelled.py, payments.py), by the conversation (session.py), or by a
label beside it. For that last kind, labels.py finds the labels, labelled.py finds where each one's value starts, and
values.py reads the value and judges it.

The time is linear: every pattern starts at a literal or a word's edge, and either repeats within bounds or stops where
its next match could start.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from afterword._text.secrets.labelled import find_after_labels, find_in_columns
from afterword._text.secrets.patterns import MASK, Span
from afterword._text.secrets.payments import find_cards, find_seed_phrases
from afterword._text.secrets.session import SessionSecrets
from afterword._text.secrets.unlabelled import (
    find_in_places,
    find_pem_blocks,
    find_private_blocks,
    find_strong_passwords,
    find_tokens,
)
from afterword._text.strings import printable

__all__ = ["MASK", "Known", "SessionSecrets", "redact", "redact_answer"]

# An exact value, such as a token in the settings, or a pattern of the user's. If that has groups, they are the secret.
Known = str | re.Pattern[str]
Finder = Callable[[str], Iterable[Span]]

_FINDERS = (find_seed_phrases, find_pem_blocks, find_tokens, find_in_places, find_after_labels, find_in_columns)
_MOST_PASSES, _LONGEST_CACHED = 6, 600


def redact(
    text: str, known: Iterable[Known] = (), session: SessionSecrets | None = None, *, may_be_id: bool = True
) -> str:
    """Mask secrets, and drop control characters first so that none can hide one.

    What is masked is added to the `session`. If the text `may_be_id` and is one word, it is not judged by its form
    alone or matched to a pattern, because an id that changed would lose its memories.
    """
    if not text:
        return text
    text, session = printable(text), session or SessionSecrets()
    finders: list[Finder] = [] if len(text) <= _LONGEST_CACHED and _is_harmless(text) else [*_FINDERS]
    if not may_be_id or " " in text:
        finders += [find_cards, find_strong_passwords, session.find_repeats]
        finders += [_finder(each) for each in known if not isinstance(each, str)]
    if "<" in text:
        text = _masked(text, find_private_blocks(text), session)
    for secret in known:
        text = text.replace(secret, MASK) if isinstance(secret, str) else text
    # A mask can change how the text beside it reads. Repeat until nothing changes, so that redacting twice is harmless.
    for _ in range(_MOST_PASSES):
        before = text
        for find in finders:
            if spans := list(find(text)):
                text = _masked(text, spans, session)
        if text == before:
            return text
        finders = list(dict.fromkeys([*_FINDERS, *finders]))
    return MASK  # Only text that was built for the purpose uncovers a new secret on every pass.


def redact_answer(prompt: str, session: SessionSecrets) -> str:
    """Mask what answers the last reply's request for a secret."""
    return _masked(prompt, session.find_answers(prompt), session)


@lru_cache(maxsize=4096)
def _is_harmless(text: str) -> bool:
    """The same paths and commands come by many times, and each is cleaned both before it is cut up and after."""
    return not any(any(find(text)) for find in _FINDERS)


def _finder(pattern: re.Pattern[str]) -> Finder:
    def find(text: str) -> Iterable[Span]:
        masks = {at for mask in re.finditer(re.escape(MASK), text) for at in range(*mask.span())}
        groups = range(1, pattern.groups + 1) or [0]
        spans = (match.span(group) for match in pattern.finditer(text) for group in groups)
        return [span for span in spans if not masks.issuperset(range(*span))]

    return find


def _masked(text: str, spans: Iterable[Span], session: SessionSecrets) -> str:
    """Spans that overlap share one mask."""
    kept, position = [], 0
    for start, end in sorted(spans):
        session.remember(text[start:end])
        if start >= position:
            kept += [text[position:start], MASK]
        position = max(position, end)
    return "".join(kept) + text[position:]
