"""Whether a later statement overturns an earlier one, judged from their English wording.

There are three ways. The later one names what it gives up ("pnpm instead of npm"), fills the same slot with another
value ("the API listens on 9090"), or takes back a choice on the same subject ("GraphQL was a mistake"). In doubt, both
stand: a missed reversal costs less than a hidden fact.
"""

import re
from collections.abc import Set
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import lru_cache

from afterword.backends.local import phrasing
from afterword.backends.local.phrasing import FILLER
from afterword.backends.local.prose import all_sentences
from afterword.backends.local.words import wholes

_LONGEST_STATEMENT = 400
_SHORT_STATEMENT_TERMS = 12
_CLAUSE_BREAK = re.compile(r"[,;:—] ?(?=\D)")

Terms = frozenset[str]


@dataclass(frozen=True)
class Claim:
    """What one sentence says, as far as its wording shows."""

    words: Terms
    is_choice: bool = False
    marks_change: bool = False
    retracts: bool = False
    # "The frontend switched from Jest": what is given up, and by whom.
    given_up: Terms = frozenset()
    leaver: Terms = frozenset()
    renames: bool = False
    # "The API listens on 9090": the question, its answer, and whether there can be only one.
    slot: str = ""
    value: Terms = frozenset()
    holds_one: bool = False
    # "Make the timeout 60": what gets a new number.
    adjusted: Terms = frozenset()

    @property
    def topic(self) -> Terms:
        return self.words - self.value - self.given_up - FILLER

    @property
    def purpose(self) -> Terms:
        return Terms(self.slot.partition("|")[2].split())

    def keys_offered(self) -> set[str]:
        """The keys under which an earlier claim can find this one."""
        named = {max(sorted(terms), key=len) for terms in (self.given_up, self.adjusted) if terms}
        return self._keys(named | (self.words - FILLER if self.retracts else set()))

    def keys_sought(self) -> set[str]:
        return self._keys(self.words - self.given_up)

    def rivals(self, earlier: "Claim") -> bool:
        """Another value for the same slot, which may or may not rule the earlier one out."""
        differs = not (self.value <= earlier.value or earlier.value <= self.value)
        return bool(self.slot) and self.slot == earlier.slot and differs

    def overturns(self, earlier: "Claim") -> bool:
        if self.rivals(earlier) and (self.holds_one or self.marks_change or _alike(self.value, earlier.value)):
            return True
        if self.purpose and earlier.purpose and not self.purpose & earlier.purpose and not self.renames:
            return False
        return self._gives_up(earlier) or self._takes_back(earlier)

    def _keys(self, terms: Set[str]) -> set[str]:
        return {f"-{term}" for term in terms} | ({self.slot} if self.slot else set())

    def _gives_up(self, earlier: "Claim") -> bool:
        names_it = self.given_up and self.given_up <= earlier.words - earlier.given_up
        if not names_it or self.value & earlier.value or not self.leaver <= earlier.words:
            return False
        ours, theirs = self.topic, earlier.topic - self.given_up
        if self.renames or (self.given_up & earlier.value and (ours & theirs or not ours or not theirs)):
            return True
        is_chosen = earlier.is_choice or bool(self.given_up & earlier.value)
        is_about_it = len(ours & theirs) >= min(2, len(theirs)) or (is_chosen and not self.purpose)
        return self.marks_change and is_about_it and len(earlier.words) <= _SHORT_STATEMENT_TERMS

    def _takes_back(self, earlier: "Claim") -> bool:
        subject = earlier.words - FILLER
        if not (earlier.is_choice or earlier.holds_one) or not 0 < len(subject) <= _SHORT_STATEMENT_TERMS:
            return False
        if self.adjusted and self.adjusted <= subject and _numbers(subject) and _numbers(self.words) - subject:
            return True
        return self.retracts and 2 * len(self.words & subject) >= len(subject)


@lru_cache(maxsize=4096)
def claims_in(text: str) -> tuple[Claim, ...]:
    return tuple(claim_of(sentence) for sentence in all_sentences(text))


@lru_cache(maxsize=16_384)
def claim_of(sentence: str) -> Claim:
    sentence = re.sub(r"[`*\"]", "", " ".join(sentence.split())).replace("’", "'")
    if len(sentence) > _LONGEST_STATEMENT or phrasing.NO_CLAIM.search(sentence):
        return Claim(wholes(sentence))
    clauses = _CLAUSE_BREAK.split(sentence)
    adjusted = next((wholes(clause) for clause in clauses if phrasing.ADJUSTMENT.search(clause)), Terms())
    claim = Claim(
        wholes(sentence),
        is_choice=bool(phrasing.CHOICE.search(sentence)),
        marks_change=bool(phrasing.CHANGE.search(sentence)),
        retracts=bool(phrasing.RETRACTION.search(sentence)),
        renames=bool(phrasing.RENAME.search(sentence)),
        adjusted=adjusted - _numbers(adjusted) - FILLER,
    )
    claim = _with_what_is_given_up(claim, sentence)
    return next(filter(None, (_with_slot(claim, clause) for clause in reversed(clauses))), claim)


def _with_what_is_given_up(claim: Claim, sentence: str) -> Claim:
    for match in phrasing.GIVEN_UP.finditer(sentence):
        if given_up := wholes(match["what"]) - FILLER:
            if not match["leaving"]:
                return replace(claim, given_up=given_up)
            leaver = wholes(re.split(r"[,;:—]| so | and ", sentence[: match.start()])[-1]) - FILLER
            return replace(claim, given_up=given_up, leaver=leaver, marks_change=True)
    return claim


def _with_slot(claim: Claim, clause: str) -> Claim | None:
    def content(text: str) -> Terms:
        return wholes(text) - FILLER - claim.given_up

    if not (match := phrasing.SLOT.match(clause)) or not (value := content(match["value"])):
        return None
    subject, purpose = content(match["subject"]), content(phrasing.REASON.sub("", match["purpose"]))
    if match["chooses"]:
        holds_one = bool(purpose)
    elif match["one"]:
        subject |= wholes(match["one"]) - wholes("set changed moved renamed")
        holds_one = bool(subject)
    elif subject <= phrasing.VAGUE_SUBJECTS or "not" in match["value"].split():
        return None
    elif match["value"].startswith("the ") and re.fullmatch(r"[A-Z][a-z]+ ", match["subject"]):  # "Bob is the lead"
        subject, value, holds_one = value, subject, True
    else:
        holds_one = bool(re.search(r"[A-Z\d_/]", match["value"]) or subject & phrasing.SINGULAR_SUBJECTS)
    # "runs on port 80", "runs on Linux" and "runs in /srv" answer different questions.
    unit = value - _numbers(value) | {"#"} if _numbers(value) else {"/"} if "/" in match["value"] else set()
    slot = " ".join(sorted(subject | unit)) + "|" + " ".join(sorted(purpose))
    return replace(claim, slot=slot, value=value, holds_one=holds_one)


def _numbers(terms: Terms) -> Terms:
    return Terms(term for term in terms if term[0].isdigit())


def _alike(one: Terms, other: Terms) -> bool:
    """npm and pnpm; Python 3.11 and Python 3.12."""
    ours, theirs = one - other, other - one
    spelling = SequenceMatcher(None, " ".join(sorted(ours)), " ".join(sorted(theirs))).ratio()
    return bool(_numbers(ours) and _numbers(theirs)) or spelling >= 0.75
