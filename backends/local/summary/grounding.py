"""A model's note is kept only if the turn that it cites supports it."""

import re
from collections.abc import Sequence

from afterword.backends.local.prose import all_sentences
from afterword.backends.local.summary.notes import Said
from afterword.backends.local.words import overlap, terms, terms_of_token, tokens, wholes

_SUPPORT = 0.7
# Words that a summary may add without adding a fact.
_REPORTING = frozenset(
    terms("user assistant decided decision chose prefers preference wants asked goal agreed said must use instead")
)
_NEGATION = re.compile(
    r"\b(?:not|never|no|without|avoid\w*|cannot|stop\w* using|drop\w*|instead of|rather than)\b|n't\b", re.I
)
_SPECIFIC = re.compile(r"\d|[_./]|.[A-Z]")


def supporting_message(text: str, cited: Sequence[Said]) -> Said | None:
    """The message that best supports the note, if the cited turn as a whole does."""
    claimed = frozenset(terms(text)) - _REPORTING
    vocabularies = {said: frozenset(terms(f"{said.speaker} {said.text}")) for said in cited}
    available = frozenset().union(*vocabularies.values())
    if len(claimed) < 2 or overlap(claimed, available) < _SUPPORT or not _names_in(text) - _REPORTING <= available:
        return None
    best = max(cited, key=lambda said: (said.speaker != "tool", overlap(claimed, vocabularies[said])))
    return None if _flips_a_negation(text, cited) else best


def _names_in(text: str) -> frozenset[str]:
    """Numbers, identifiers and proper names: one of these that is made up spoils a note however true the rest is."""
    names = [
        token
        for sentence in all_sentences(text)
        for position, token in enumerate(tokens(sentence))
        if _SPECIFIC.search(token) or (position and token[0].isupper())
    ]
    return frozenset(found[0] for name in names if (found := terms_of_token(name)))


def _flips_a_negation(text: str, cited: Sequence[Said]) -> bool:
    """ "Use Redis" has all its words in "do not use Redis"."""
    source = [sentence for said in cited for sentence in all_sentences(said.text)]
    denied, affirmed = _denied_and_affirmed(source)
    note_denies, note_affirms = _denied_and_affirmed(all_sentences(text))
    return bool(note_affirms & denied - affirmed and not note_denies) or bool(note_denies and not denied)


def _denied_and_affirmed(sentences: Sequence[str]) -> tuple[set[str], set[str]]:
    denied: set[str] = set()
    affirmed: set[str] = set()
    for clause in (clause for sentence in sentences for clause in re.split(r"[,;:—]| but | because | so ", sentence)):
        before, *after = _NEGATION.split(clause, maxsplit=1)
        affirmed |= wholes(before)
        denied |= wholes("".join(after))
    return denied - _REPORTING, affirmed - _REPORTING
