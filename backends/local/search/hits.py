"""From ranked passages to hits: widen them, drop near-copies, put newer statements first, and fit the budget."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from afterword._records import Query, Record, has_metadata
from afterword._system.cached import cached_property
from afterword._text.sentences import all_sentences, is_copy, sentence_starts, split
from afterword._text.strings import estimate_tokens
from afterword._text.terms import STOP_WORDS
from afterword._types import Hit
from afterword.backends.local.search.index import NOWHERE
from afterword.backends.local.search.wording import only_states_facts
from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import PASSAGE_CHARS, Passage

_NEAR_COPY_OVERLAP = 0.85
# A hit is compared with this many of the best hits, if their scores are close, to find a newer one on its subject.
_COMPARED_HITS, _CLOSE_SCORE = 20, 4.5

_NOT_PEOPLE = ("assistant", "tool", "pasted", "host", "agent", "script")
_LONGEST_STATEMENT = 400
_SHARED_TERMS = 0.5
_LONGEST_CHAIN = 20
_CHANGE = re.compile(
    r"\b(?:now|instead|actually|no longer|any ?more|these days|switched|moved|changed|replaced|renamed|dropped|removed"
    r"|reverted|stopped|left|t(?:aken|ook) over)\b",
    re.I,
)


@dataclass
class Found:
    passage: Passage
    score: float
    superseded: bool = False
    place: int = NOWHERE  # among the candidates

    @cached_property
    def order(self) -> tuple[float, int]:
        """The key that sorts passages by time, and then by their order in the store."""
        return self.passage.record.at.timestamp(), self.passage.seq

    @property
    def key(self) -> str:
        return self.passage.key

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(map(str.lower, self.passage.words))


class Successors:
    """Finds the note that replaces a passage. Make one for each search."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._has_replaced_notes = store.notes.any_is_superseded()
        corrected = [(note, store.notes.get(note.superseded_by)) for note in store.notes.edited() if note.superseded_by]
        self._corrections = [(old, new) for old, new in corrected if new and not (old.hidden or new.hidden)]

    def id_for(self, passage: Passage) -> str | None:
        record = passage.record
        if record.kind == "note":
            note = self._store.notes.get(record.id)
            return note.superseded_by if note else None
        return self._correction_of(passage) or self._replacement_of(record)

    def latest(self, passage: Passage) -> Passage | None:
        """The last note in a chain of replacements. Imported notes could form a loop, so the chain is bounded."""
        latest = None
        for _ in range(_LONGEST_CHAIN):
            id = self.id_for(latest or passage)
            successor = self._store.passages.whole_record(id) if id else None
            if not successor:
                break
            latest = successor
        return latest

    def _correction_of(self, passage: Passage) -> str | None:
        """The user's correction in MEMORY.md outranks every earlier message that has the wrong fact."""
        for old, new in reversed(self._corrections):
            is_earlier = passage.record.at <= new.at
            if is_earlier and any(is_copy(each, old.text, new.text) for each in all_sentences(passage.text)):
                return new.id
        return None

    def _replacement_of(self, message: Record) -> str | None:
        """A short message is replaced if a replaced note is most of its text."""
        if not (self._has_replaced_notes and is_statement(message)):
            return None
        made = self._store.notes.made_from([message.id])
        notes = [note for note in made if 2 * len(note.quote or note.text) >= len(message.text)]
        return next((note.superseded_by for note in notes if note.superseded_by), None)


def newer_first(found: Sequence[Found], ranked: Sequence[Found], query: Query, successors: Successors) -> list[Found]:
    """Put whatever updates a hit just before that hit: one of `ranked`, or a note that the query did not even find."""
    ordered: dict[Passage, Found] = {}
    for hit in found:
        hit.superseded = bool(successors.id_for(hit.passage))
        successor = successors.latest(hit.passage) if hit.superseded else None
        for each in [*_updates_of(hit, successor, ranked, query), hit]:
            if each.passage not in ordered:
                each.score = max(each.score, hit.score)
                ordered[each.passage] = each
    return list(ordered.values())


def _updates_of(hit: Found, successor: Passage | None, ranked: Sequence[Found], query: Query) -> list[Found]:
    """The note that supersedes the hit, or else the other hits that say something newer on its subject."""
    if successor and _is_wanted(successor.record, query):
        return [other for other in ranked if other.passage.seq == successor.seq] or [Found(successor, hit.score)]
    later = (other for other in ranked[:_COMPARED_HITS] if other.order > hit.order)
    newer = [other for other in later if may_update(other.passage, hit.passage)]
    close = [other for other in newer if other.score > hit.score - _allowance(other.passage)]
    return sorted(close, key=lambda other: other.order, reverse=True)


def _allowance(newer: Passage) -> float:
    """A statement that tells of a change often leaves out some of the subject's words, and so scores lower."""
    return 2 * _CLOSE_SCORE if tells_of_a_change(newer) else _CLOSE_SCORE


def _is_wanted(record: Record, query: Query) -> bool:
    return not (query.until and record.at >= query.until) and has_metadata(record.metadata, query.where)


def without_near_copies(ranked: Iterable[Found], limit: int) -> list[Found]:
    found: list[Found] = []
    for new in ranked:
        if not any(_is_near_copy(new, other) for other in found):
            found.append(new)
        if len(found) == limit:
            break
    return found


def _is_near_copy(one: Found, other: Found) -> bool:
    """Two passages that differ in a number, a negation or the thing that they name state different facts."""
    shared = len(one.words & other.words)
    if shared < _NEAR_COPY_OVERLAP * (len(one.words) + len(other.words) - shared):
        return False
    if one.words == other.words:
        return bool(one.words) or one.passage.text == other.passage.text
    # "t" is what remains of "n't" after tokenising.
    if any(word[-1].isdigit() or word in ("not", "never", "t") for word in one.words ^ other.words):
        return False
    both_have_unique_words = one.words - other.words - STOP_WORDS and other.words - one.words - STOP_WORDS
    return not (both_have_unique_words and is_statement(one.passage.record) and is_statement(other.passage.record))


def within_budget(found: Sequence[Found], max_tokens: int) -> list[Hit]:
    """The best hit is cut to fit if it must be. A later one that does not fit is skipped."""
    hits: list[Hit] = []
    # This spares estimating, which counts at most a token and a half for each byte.
    all_fit = 1.5 * sum(len(each.passage.text.encode()) for each in found) < max_tokens
    for each in found:
        text = each.passage.text
        size = 0 if all_fit else estimate_tokens(text)
        if size > max_tokens and not hits:
            text, size = split(text, max(max_tokens - 3, 1), estimate_tokens)[0].rstrip() + "…", max_tokens
        if size <= max_tokens:
            max_tokens -= size
            hit = each.passage.record.as_hit(round(each.score, 3))
            is_changed = each.superseded or text != hit.text
            hits.append(replace(hit, text=text, superseded=each.superseded) if is_changed else hit)
    return hits


def with_context(passage: Passage) -> Passage:
    """Widen a passage of a long message by as many sentences as fit.

    What follows is added first, since an explanation comes after the words that name the problem.
    """
    message = passage.record.text
    if passage.source != "text" or len(message) <= PASSAGE_CHARS:
        return passage
    start = message.find(passage.text, passage.start)
    stop = max(
        _boundaries(message, start + len(passage.text), start + PASSAGE_CHARS), default=start + len(passage.text)
    )
    start = min(_boundaries(message, stop - PASSAGE_CHARS, start), default=start)
    return replace(passage, text=message[start:stop].strip(), start=start)


def _boundaries(message: str, start: int, stop: int) -> list[int]:
    ends = [place for place in (0, len(message)) if start <= place <= stop]
    return ends + sentence_starts(message, max(start, 0), stop)


def is_statement(record: Record) -> bool:
    """Whether the record may state a single fact. Long messages, and those that no person typed, do not count."""
    return record.speaker not in _NOT_PEOPLE and len(record.text) <= _LONGEST_STATEMENT


def may_update(later: Passage, earlier: Passage) -> bool:
    """Whether `later` is a statement on the subject of `earlier`, by the same speaker or after an agent's.

    Both may still be true, but the newer one is more likely to be wanted.
    """
    new, old = later.record, earlier.record
    shared, sizes = len(later.terms & earlier.terms), (len(later.terms), len(earlier.terms))
    if shared >= min(2, *sizes) > 0 and is_reported_change(later):
        return True
    if shared < max(_SHARED_TERMS * min(sizes), 1):
        return False
    if later.text.rstrip().endswith("?"):
        return False
    if is_statement(new) and is_statement(old):
        return _speaker_of(new) == _speaker_of(old)
    # An agent says much that merely touches a subject, so the two must be alike as a whole.
    follows_an_agent = old.speaker == "assistant" and (new.speaker == "assistant" or is_statement(new))
    return follows_an_agent and shared >= max(_SHARED_TERMS * max(sizes), 2)


def tells_of_a_change(passage: Passage) -> bool:
    return bool(_CHANGE.search(passage.text))


def is_reported_change(passage: Passage) -> bool:
    """Whether the user says that something has changed. That may update anyone's words, even with few in common."""
    is_by_user = is_statement(passage.record) and _speaker_of(passage.record) == "user"
    return is_by_user and tells_of_a_change(passage) and only_states_facts(passage.text)


def _speaker_of(record: Record) -> str:
    if record.kind == "note":
        return "user"
    return record.speaker or "user"
