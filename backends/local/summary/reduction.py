"""Reduce: drop what a later note overturned, then keep the notes that say the most within a budget."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from afterword._text import shorten
from afterword.backends.local.claims import Claim, claim_of
from afterword.backends.local.phrasing import FILLER
from afterword.backends.local.prose import sentences
from afterword.backends.local.summary import cues
from afterword.backends.local.summary.notes import NOTE_CHARS, Note

_LENGTH_EXPONENT = 0.8  # Below 1, so that a full thought is not beaten by its fragments.
_TERM_AGAIN, _TURN_AGAIN = 0.4, 0.8  # What is left of a term's or a turn's value once a note has covered it.
_AT_FIRST = "At first, though later changed: "
_RIVALS_CHECKED = 20
_REPEAT = 7  # A note repeats another unless more than one of this many terms is new.


def without_overturned(notes: Sequence[Note]) -> list[Note]:
    """`notes` are oldest first. Only the overturned sentence of a note goes, with any that merely lean on it."""
    later: defaultdict[str, list[tuple[Claim, Note]]] = defaultdict(list)
    kept = []
    for note in reversed(notes):
        claims = {sentence: claim_of(sentence) for sentence in sentences(note.text)}
        standing = [
            sentence
            for sentence, claim in claims.items()
            if not any(
                rival.overturns(claim) and _has_the_say(by, note, rival)
                for key in claim.keys_sought() & later.keys()
                for rival, by in later[key][-_RIVALS_CHECKED:]
            )
        ]
        if len(standing) == len(claims):
            kept.append(note)
        elif len((rest := replace(note, text=" ".join(standing))).terms) >= 3:
            kept.append(rest)
        elif note.opens and note.topic == "goal":
            kept.append(replace(note, text=shorten(_AT_FIRST + note.text.removeprefix(_AT_FIRST), NOTE_CHARS)))
        for claim in claims.values():
            for key in claim.keys_offered():
                later[key].append((claim, note))
    return kept[::-1]


def without_taken_back(notes: Sequence[Note]) -> list[Note]:
    """A second thought that names no earlier subject is about its speaker's last decision, if that was just now.

    Apply this once only: a second pass would take the decision before that one.
    """
    found = set()
    decisions: defaultdict[tuple[str, str], list[Note]] = defaultdict(list)
    for note in notes:
        if note.topic == "decision" and note.source.by_person:
            earlier = decisions[note.source.session, note.source.speaker]
            if earlier and cues.SECOND_THOUGHT.match(note.text) and not claim_of(sentences(note.text)[-1]).purpose:
                names_one = any(note.terms & each.terms - FILLER for each in earlier)
                is_recent = 0 < note.source.turn - earlier[-1].source.turn <= 2
                if is_recent and not names_one and len(sentences(earlier[-1].text)) == 1:
                    found.add(earlier[-1])
            earlier.append(note)
    return [note for note in notes if note not in found]


def _has_the_say(later: Note, earlier: Note, claim: Claim) -> bool:
    """An assistant's passing remark overturns nothing, though its report of a changed decision does."""
    are_two_people = (
        later.source.by_person and earlier.source.by_person and later.source.speaker != earlier.source.speaker
    )
    if later.source.id == earlier.source.id or are_two_people:
        return False
    return later.source.by_person or (
        later.topic == "decision" and claim.marks_change and bool(claim.topic & earlier.terms)
    )


def select(notes: Sequence[Note], budget: int, cost: Callable[[Note], int]) -> list[Note]:
    """Greedy weighted coverage: each pick is the note that adds the most for its length. Order is kept."""
    value = _term_values(notes)
    chosen: list[int] = []
    taken_from: Counter[object] = Counter()

    def gain(index: int) -> float:
        note = notes[index]
        novelty = math.fsum(value[term] for term in note.terms) * _TURN_AGAIN ** taken_from[_turn_of(note)]
        return math.inf if note.opens else note.weight * novelty / (len(note.text) + 40) ** _LENGTH_EXPONENT

    queue = [(-gain(index), index) for index in range(len(notes))]
    heapq.heapify(queue)
    while queue and budget > 40:
        _, index = heapq.heappop(queue)
        # Gains only fall, so a note that still leads after an update is the best.
        if queue and (current := gain(index)) < -queue[0][0]:
            heapq.heappush(queue, (-current, index))
            continue
        note = notes[index]
        if (price := cost(note)) > budget or any(_repeats(note, notes[other]) for other in chosen):
            continue
        chosen.append(index)
        budget -= price
        taken_from[_turn_of(note)] += 1
        for term in note.terms:
            value[term] *= _TERM_AGAIN
    return [notes[index] for index in sorted(chosen)]


def _turn_of(note: Note) -> object:
    return note.source.session, note.source.turn


def _repeats(note: Note, chosen: Note) -> bool:
    """One word in a short note, or a number in a long one, may be all that tells two facts apart."""
    added = note.terms - chosen.terms
    return len(added) <= len(note.terms) // _REPEAT and not any(map(str.isdigit, "".join(added)))


def _term_values(notes: Sequence[Note]) -> dict[str, float]:
    """A term matters if the conversation comes back to it, though less if it is everywhere."""
    messages: defaultdict[str, set[str]] = defaultdict(set)
    for note in notes:
        for term in note.terms:
            messages[term].add(note.source.id)
    total = len({note.source.id for note in notes})
    return {term: (0.5 + math.log(len(found))) * math.log(1 + total / len(found)) for term, found in messages.items()}
