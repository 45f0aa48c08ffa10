"""Whether a later statement overturns an earlier one, judged from their English wording.

There are two ways. The later one names what it gives up ("pnpm instead of npm"), or it fills the same slot with
another value ("the API listens on 9090"). In doubt, both stand: a missed reversal costs less than a hidden fact.
"""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache

from afterword.backends.local.prose import all_sentences, any_of
from afterword.backends.local.words import wholes

_LONGEST_STATEMENT = 400
_BREAK = any_of("""
    for | as | in | on | at | to | with | from | after | when | because | since | so | and | but | which | that | it
    instead | now | any ?more | here
""")
_WORD = rf"(?!{_BREAK}\b)[^\s,;:!?()—–-][^\s,;:!?()]*(?<!\.)"
_PHRASE = rf"(?:(?:the|a|an|our|my) )?{_WORD}(?: {_WORD}){{0,3}}"
_GIVING_UP = any_of(r"""
    instead of | rather than | no longer | no more | (?<=, )not | away from | moved? off | replac(?:ed?|es|ing)
    (?:stop|stopped|quit|do ?n[o']t|never|won't|not)(?= us(?:e|ing)\b)
    drop(?:ped|ping)? | scrap(?:ped)? | ditch(?:ed)? | abandon(?:ed)? | forget(?: about)? | revert(?:ed)?
    (?:switch|mov|migrat|renam|chang|upgrad|bump|rais|lower)\w*(?: \S+){0,5}? from
""")
_GIVEN_UP = re.compile(rf"\b{_GIVING_UP} (?:(?:use|using|with|on|to|in) )?({_PHRASE})", re.I)
_CHANGING = any_of("""
    now | actually | instead | any ?more | no longer | from now on | going forward | after all | these days
    change (?:of|in) plans? | second thoughts? | scratch that | correction | updated? | switch(?:ed|ing)? | moved
    migrated | changed
""")
_CHANGE = re.compile(rf"\b{_CHANGING}\b", re.I)
# After a rename, the old identifier is wrong wherever it stands.
_RENAME = re.compile(r"\brenamed\b.{0,60} from \S+[/._-]\S+ to ", re.I)
_CHOOSES = any_of(r"""
    us(?:e|es|ing) | prefers? | go(?:ing)? with | chose | choose | pick(?:ed)? | stick (?:to|with)
    (?:switch|migrat)\w*(?: back| over)? to
""")
# Verbs that take one object at a time: a service listens on one port, though it may use many things.
_HOLDS_ONE = any_of(r"""
    (?:deploy|run|listen|live|work|host|stor|locat|bas|sav|ke(?:ep|pt))\w*(?: \w+){0,3}? (?:with|on|in|at|to)
    (?:written|built|scheduled|pinned|owned|managed|maintained) (?:with|on|in|at|to|by)
    (?:set|defaults?|changed|moved|renamed) to | called | named
""")
_SLOT = re.compile(
    rf"^(?P<subject>.{{0,80}}?)\b"
    rf"(?:(?P<chooses>{_CHOOSES})|(?:(?:is|are) (?:now )?)?(?P<one>{_HOLDS_ONE})|is|are|should be|must be) "
    rf"(?:now |actually )?(?:(?:on|at|in) )?(?P<value>{_PHRASE})(?P<purpose>[^,;:(—]*)",
    re.I,
)
_REASON = re.compile(r"\b(?:because|since|so|but|which)\b.*", re.I)
_FILLER = wholes("""
    use using prefer go chose pick stick switch migrate move change replace drop scrap ditch abandon forget revert stop
    actually instead rather longer anymore please always never ok okay yes decide decision agree want need think plan
    mind second thought scratch correction update forward today back well right final project repo team lets
""")
_VAGUE_SUBJECTS = wholes("issue problem error fix bug reason cause result thing one question answer point code step")
_SINGULAR_SUBJECTS = wholes(
    "default favourite favorite current preferred name version port limit timeout owner manager"
)


@dataclass(frozen=True)
class Claim:
    words: frozenset[str]
    given_up: frozenset[str] = frozenset()
    slot: str = ""
    value: frozenset[str] = frozenset()
    holds_one: bool = False
    marks_change: bool = False
    renames: bool = False

    @property
    def topic(self) -> frozenset[str]:
        return self.words - self.value - self.given_up - _FILLER

    @property
    def purpose(self) -> frozenset[str]:
        return frozenset(self.slot.partition("|")[2].split())

    def keys_offered(self) -> set[str]:
        """The keys under which an earlier claim can find this one."""
        longest = max(sorted(self.given_up), key=len, default="")
        return {key for key in (longest and f"-{longest}", self.slot) if key}

    def keys_sought(self) -> set[str]:
        return {f"-{term}" for term in self.words - self.given_up} | ({self.slot} if self.slot else set())

    def rivals(self, earlier: "Claim") -> bool:
        """Another value for the same slot, which may or may not rule the earlier one out."""
        return (
            bool(self.slot)
            and self.slot == earlier.slot
            and not (self.value <= earlier.value or earlier.value <= self.value)
        )

    def overturns(self, earlier: "Claim") -> bool:
        if self.rivals(earlier) and (self.holds_one or self.marks_change or _alike(self.value, earlier.value)):
            return True
        if not self.given_up or not self.given_up <= earlier.words - earlier.given_up or self.value & earlier.value:
            return False
        if self.purpose and earlier.purpose and not self.purpose & earlier.purpose and not self.renames:
            return False
        ours, theirs = self.topic, earlier.topic - self.given_up
        if self.given_up & earlier.value:
            return bool(ours & theirs) or not ours or not theirs or (self.marks_change and not self.purpose)
        return self.renames or (
            self.marks_change and len(ours & theirs) >= min(2, len(theirs)) and len(earlier.words) <= 12
        )


@lru_cache(maxsize=4096)
def claims_in(text: str) -> tuple[Claim, ...]:
    return tuple(claim_of(sentence) for sentence in all_sentences(text))


@lru_cache(maxsize=16_384)
def claim_of(sentence: str) -> Claim:
    sentence = re.sub(r"[`*\"]", "", sentence).replace("’", "'")
    words = wholes(sentence)
    if len(sentence) > _LONGEST_STATEMENT or sentence.endswith("?"):
        return Claim(words)
    phrases = (wholes(phrase) - _FILLER for phrase in _GIVEN_UP.findall(sentence))
    given_up = next(filter(None, phrases), frozenset[str]())
    marks_change = bool(_CHANGE.search(sentence))
    renames = bool(_RENAME.search(sentence))
    for clause in reversed(re.split(r"[,;:—] ?(?=\D)", sentence)):
        if (match := _SLOT.match(clause)) and (value := wholes(match["value"]) - _FILLER - given_up):
            subject = wholes(match["subject"]) - _FILLER - given_up
            purpose = wholes(_REASON.sub("", match["purpose"])) - _FILLER - given_up
            if not (match["chooses"] or match["one"]) and (
                subject <= _VAGUE_SUBJECTS or "not" in match["value"].split()
            ):
                continue
            verb = wholes(match["one"] or "") - _FILLER - wholes("set")
            is_name = not match["chooses"] and bool(
                re.search(r"[A-Z\d_/]", match["value"]) or subject & _SINGULAR_SUBJECTS
            )
            holds_one = bool(match["one"] and subject | verb) or bool(match["chooses"] and purpose) or is_name
            # "runs on port 80" and "runs on Linux" are different slots.
            unit = {term for term in value if not _has_digit(term)} | {"#"} if any(map(_has_digit, value)) else set()
            slot = " ".join(sorted(subject | verb | unit)) + "|" + " ".join(sorted(purpose))
            return Claim(words, given_up, slot, value, holds_one, marks_change, renames)
    return Claim(words, given_up, marks_change=marks_change, renames=renames)


def _has_digit(term: str) -> bool:
    return term[0].isdigit()


def _alike(one: frozenset[str], other: frozenset[str]) -> bool:
    """npm and pnpm; Python 3.11 and Python 3.12."""
    ours, theirs = " ".join(sorted(one - other)), " ".join(sorted(other - one))
    return (_has_digit(ours) and _has_digit(theirs)) or SequenceMatcher(None, ours, theirs).ratio() >= 0.75
