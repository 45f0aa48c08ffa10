"""The first step of the reduce: a model says which notes repeat or replace others. No note is reworded or deleted."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from afterword._errors import UnavailableError
from afterword._text.strings import one_line, printable
from afterword._text.terms import terms
from afterword.backends.local.models.llm import BudgetedModel, CutError, RefusedError
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note, derived_note_id
from afterword.backends.local.summary import prompts, replies
from afterword.backends.local.summary.branches import Branches
from afterword.backends.local.summary.markdown import CurrentNote, statement_of
from afterword.backends.local.summary.replies import Repeat, Replacement, Source, contradiction

_TOKENS_PER_PAIR = 24
_FEWEST_TOKENS_TO_MERGE = 200

T = TypeVar("T")
R = TypeVar("R")


def merge_notes(store: Store, model: BudgetedModel, load: Callable[[], list[CurrentNote]], branches: Branches) -> None:
    """Compare every new note with the others. That takes one call if they all fit the context window.

    Otherwise the new notes are sent in batches, sorted by kind, and each batch includes the older notes that are most
    like it. Notes that are still current after one batch count as older notes for the next.
    """

    def line(number: int, current: CurrentNote) -> str:
        note, mark = current.note, "" if current.note.compared else "*"
        branch = branches.pending(current.copies)
        facts = note.kind or "saved", current.last_said.date(), "user" if current.by_user else "agent"
        return f"{number}{mark} ({', '.join(map(str, facts))}{branch.label if branch else ''}) {statement_of(note)}\n"

    def compare(batch: Sequence[CurrentNote]) -> tuple[list[Repeat], list[Replacement]]:
        listing = "".join(line(number, each) for number, each in enumerate(batch, 1))
        most = model.model.reply_tokens // _TOKENS_PER_PAIR // 2
        schema = replies.schema({"repeats": Repeat, "replaced": Replacement}, most=min(most, len(batch)))
        return model.ask(prompts.fill("merge", notes=listing), schema, _parse_merge)

    count = model.model.count
    token_budget = model.model.prompt_tokens - count(prompts.fill("merge", notes="")) - 16
    while True:
        notes = load()
        if len(notes) <= 1 or all(each.note.compared for each in notes):
            return
        batch = _next_batch(notes, token_budget, [count(line(len(notes), each)) + 1 for each in notes])
        try:
            accepted, verdicts = without_refused(batch, compare)
        except CutError:  # Fewer notes make a shorter reply.
            token_budget = sum(count(line(len(notes), each)) for each in batch) // 2
            if token_budget < _FEWEST_TOKENS_TO_MERGE:
                raise
            continue
        with store.transaction():
            _apply_merge(store, branches, accepted, *verdicts)
            store.notes.mark_compared(each.note.id for each in batch)


def without_refused(items: Sequence[T], ask: Callable[[Sequence[T]], R]) -> tuple[Sequence[T], R]:
    """Ask about the items. If that is refused, find those at fault by halving, and ask about all the others."""

    def accepted_of(refused: Sequence[T]) -> Iterator[T]:
        for half in (refused[: len(refused) // 2], refused[len(refused) // 2 :]) if len(refused) > 1 else ():
            try:
                with suppress(CutError):
                    ask(half)
                yield from half
            except RefusedError:
                yield from accepted_of(half)

    try:
        return items, ask(items)
    except RefusedError:
        if not (accepted := list(accepted_of(items))):
            raise
    return accepted, ask(accepted)


def _parse_merge(reply: str) -> tuple[list[Repeat], list[Replacement]]:
    """Parse both lists. A model that is held to no schema may leave out one that is empty."""
    try:
        repeats = replies.entries(reply, "repeats", Repeat)
    except CutError:
        raise
    except UnavailableError:
        return [], replies.entries(reply, "replaced", Replacement)
    return repeats, replies.entries(reply, "replaced", Replacement, required=False)


def _next_batch(notes: Sequence[CurrentNote], token_budget: int, sizes: Sequence[int]) -> list[CurrentNote]:
    if sum(sizes) <= token_budget:
        return list(notes)
    chosen: list[int] = []

    def fill(candidates: Sequence[int], limit: int) -> None:
        used = sum(sizes[index] for index in chosen)
        for index in candidates:
            if used + sizes[index] <= limit or not chosen:
                chosen.append(index)
                used += sizes[index]

    new = [index for index, each in enumerate(notes) if not each.note.compared]
    old = [index for index, each in enumerate(notes) if each.note.compared]
    # The new notes get half the budget, or more if the older notes do not need their half.
    budget_for_new = max(token_budget // 2, token_budget - sum(sizes[index] for index in old))
    fill(sorted(new, key=lambda index: notes[index].note.kind or ""), budget_for_new)
    closeness = _closeness(notes, chosen)
    fill(sorted(old, key=lambda index: -closeness[index]), token_budget)
    return [notes[index] for index in sorted(chosen)]


def _closeness(notes: Sequence[CurrentNote], chosen: Sequence[int]) -> list[float]:
    """Each note's greatest similarity to any chosen note. Rare terms count most, and the same kind counts a little."""
    words = [frozenset([*terms(each.note.text), f"kind {each.note.kind}"]) for each in notes]
    frequency = Counter(term for found in words for term in found)
    weight = {term: math.log(1 + len(notes) / count) for term, count in frequency.items()}
    return [max(sum(weight[term] for term in own & words[index]) for index in chosen) for own in words]


def _apply_merge(
    store: Store,
    branches: Branches,
    batch: Sequence[CurrentNote],
    repeats: Sequence[Repeat],
    replacements: Sequence[Replacement],
) -> None:
    numbered = dict(enumerate(batch, 1))
    retired: set[int] = set()
    for pair in sorted(replacements, key=lambda pair: pair.old):
        if pair.old < pair.by and {pair.old, pair.by} <= numbered.keys():
            old, new = numbered[pair.old], numbered[pair.by]
            # Work on a branch may be thrown away, and then the old note holds.
            if _may_replace(new, old.note) and branches.pending(new.copies) in (None, branches.pending(old.copies)):
                store.notes.supersede(old.note.id, by=new.note.id)
                _keep_rest(store, old.note, pair.rest)
                retired.add(pair.old)
    for repeat in repeats:
        group = [number for number in dict.fromkeys([repeat.keep, *repeat.same]) if number in numbered.keys() - retired]
        if len(group) < 2:
            continue
        # A saved note's wording must not change, and a single request is never shown. Otherwise the model chooses.
        notes = {number: numbered[number].note for number in group}
        keep = max(group, key=lambda n: (notes[n].is_saved, notes[n].kind != "request", n == repeat.keep))
        for number, note in notes.items():
            loses_its_standing = note.kind == "rule" and notes[keep].kind != "rule" and not notes[keep].is_saved
            if number != keep and not (note.is_saved or loses_its_standing):
                store.notes.merge(note.id, into=notes[keep].id)
                retired.add(number)


def _may_replace(new: CurrentNote, old: Note) -> bool:
    """Only the user's words can replace a rule or a note that the user saved.

    Only a global note can replace a global note.
    """
    belongs_to_user = old.kind == "rule" or old.author == "user"
    has_standing = (new.by_user or not belongs_to_user) and not new.is_one_off
    return has_standing and (new.note.everywhere or not old.everywhere)


def _keep_rest(store: Store, old: Note, rest: str) -> None:
    """What still holds of a model's note becomes a note of its own, with the same sources."""
    rest = one_line(printable(rest))
    if old.author == "model" and 0 < len(rest) < len(old.text) and len(terms(rest)) > 1:
        id = derived_note_id(old.session or "", rest)
        if not (Source(old.text).unsupported(rest) or contradiction(rest, old.text) or store.records.is_forgotten(id)):
            store.notes.insert(replace(old, id=id, text=rest, compared=True))
