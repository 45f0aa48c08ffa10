"""Make a turn's context out of what the model has not been told yet, and record that it now has been.

Text is compared sentence by sentence, through hashes. So a fact is known again under another id, or as a quotation in
the briefing.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from afterword._engine.briefings import Briefed
from afterword._engine.injections import InjectedLine
from afterword._engine.sessions import InjectionRow, PromptSources
from afterword._engine.store import Store
from afterword._records import GROUP_PREFIX
from afterword._scope import Scope
from afterword._system import deadline
from afterword._text.render import BRIEFING_TITLE, context_block, fenced, fit_briefing, sections_of, shows, uncut
from afterword._text.strings import fingerprint, one_line, printable
from afterword._types import Hit, Trigger

_HASH_CHARS = 12
_WRITE_SECONDS = 0.5
_MOST_NOTES_FOR_A_CALL, _MOST_WORDS_OF_A_REASON = 1, 4
# Quotation marks and brackets end a sentence too, because the briefing puts them around quotations and dates.
_SENTENCE_END = r"[.!?] |[“”()…。！？]"
_MARKUP = " .!?,;:-*#>`\"'"
_ITEM_START = r"\n+(?=\S)"  # An indented line belongs to the line above it.


class Context(NamedTuple):
    """What is added to one prompt: the text for the model, and what that holds."""

    text: str = ""
    hits: Sequence[Hit] = ()
    has_briefing: bool = False
    is_degraded: bool = False
    notice: str = ""  # for the user


class Delivery(NamedTuple):
    """How the host takes context. What does not fit, or is cut, does not count as given."""

    is_kept: bool = True  # It stays in the conversation's history, so the next turn's model has seen it.
    fits: Callable[[str], bool] = lambda block: True
    cut: Callable[[str], str] = lambda block: block
    whole_briefing: bool = False  # The host has dropped the briefing that it was given before.


class Seen:
    """What a model can see already: the `earlier` context in its history, and its current system prompt."""

    def __init__(self, earlier: Iterable[InjectionRow] = (), system_prompt: PromptSources | None = None) -> None:
        briefing, hits, _ = system_prompt or PromptSources("", {})
        self._system_prompt = one_line(" ".join([briefing, *hits.values()]))
        self._hashes = set(_briefing_hashes(briefing)).union(*map(_sentences, hits.values()))
        self._ids: set[str | None] = set(hits)
        for injection in earlier:
            self.add(injection)

    def add(self, injection: InjectionRow) -> None:
        self._hashes |= injection.hashes
        self._ids.add(injection.id)

    def has_had(self, hit: Hit) -> bool:
        return hit.id in self._ids

    def is_new(self, hit: Hit) -> bool:
        """Another passage of the same message is a repeat too. The model has its id, and can ask for the rest."""
        # Unrelated facts may have come from one group of messages.
        if self.has_had(hit) and not hit.id.startswith(GROUP_PREFIX):
            return False
        return not (_sentences(hit.text) <= self._hashes or one_line(hit.text) in self._system_prompt)

    def take_new(self, hits: Sequence[Hit]) -> list[Hit]:
        """The hits that say something new. Their words count as told from here on, so none repeats another."""
        new = []
        for hit in hits:
            if self.is_new(hit):
                new.append(hit)
                self._hashes |= _sentences(hit.text)
        return new

    def new_part(self, briefing: str) -> str:
        """The items of a briefing that no earlier one had, under their headings."""
        items = _items(briefing)
        if self._hashes.isdisjoint(map(_item_hash, items)):
            return briefing
        kept, heading = [], ""
        for item in items:
            if item.startswith("#"):
                heading = f"\n{item}\n"
            elif _item_hash(item) not in self._hashes:
                kept.append(heading + item)
                heading = ""
        return "\n".join(kept).strip()


class Injector:
    """One for each turn."""

    def __init__(
        self, store: Store, scope: Scope, session: str, prompt: PromptSources | None, how: Delivery, query: str = ""
    ) -> None:
        self._store, self._scope, self._session, self._prompt, self._how = store, scope, session, prompt, how
        self._query = query
        self._triggers: dict[str, Trigger] = {}  # by id, for the hits that no prompt brought

    def seen(self) -> Seen:
        sessions = self._store.sessions
        return Seen(
            sessions.injections_in_history(self._scope, self._session) if self._how.is_kept else [], self._prompt
        )

    def inject(
        self,
        briefing: Briefed,
        hits: Sequence[Hit],
        latest_forget: int | None,
        catch_faults: AbstractContextManager[None],
    ) -> Context:
        """If it cannot be recorded, it is injected all the same. A repeat is better than a gap."""
        store, scope = self._store, self._scope
        context, injections = self._compose(briefing, hits)
        if context.text:
            with catch_faults, deadline.within(_WRITE_SECONDS), store.db.transaction():
                context, injections = self._compose(briefing, hits)  # Another process may have just injected the same.
                if store.policy.latest_forget(scope) == latest_forget:
                    store.sessions.add_injections(scope, self._session, injections, in_history=self._how.is_kept)
        return context

    def after_tool(
        self, remedies: Sequence[Hit], notes: Sequence[Hit], catch_faults: AbstractContextManager[None]
    ) -> Context:
        """A remedy is given though the briefing had it. Said at the moment of the error, it is heeded far more."""
        if not (remedies or notes):
            return Context()
        notes = self.seen().take_new(notes)[:_MOST_NOTES_FOR_A_CALL]
        self._triggers = dict.fromkeys((hit.id for hit in notes), "file")
        self._triggers.update(dict.fromkeys((hit.id for hit in remedies), "error"))
        return self.inject(Briefed(), [*remedies, *notes], self._store.policy.latest_forget(self._scope), catch_faults)

    def _compose(self, briefed: Briefed, hits: Sequence[Hit]) -> tuple[Context, list[InjectionRow]]:
        seen, how, triggers, injections = self.seen(), self._how, self._triggers, []
        briefing = fit_briefing(briefed.text if how.whole_briefing else seen.new_part(briefed.text), how.fits)
        if briefing_block := how.cut(whole := fenced((BRIEFING_TITLE, briefing))):
            given = briefing if briefing_block == whole else uncut(briefing, briefing_block)
            injections.append(of_briefing(given, briefed.sources))
            seen.add(injections[0])
        hits = [
            hit for hit in hits if (not seen.has_had(hit) if triggers.get(hit.id) == "error" else seen.take_new([hit]))
        ]
        while hits and not how.fits(context_block(hits)):
            hits.pop()
        hits_block = how.cut(context_block(hits))
        shown = [hit for hit in hits if shows(hits_block, hit)]
        text = "\n\n".join(block for block in (briefing_block, hits_block) if block)
        injections += [of_hit(hit, triggers.get(hit.id, "prompt"), self._query) for hit in shown]
        return Context(text, shown, bool(briefing_block), notice=briefed.notice), injections


def of_hit(hit: Hit, trigger: Trigger, query: str) -> InjectionRow:
    reason = {
        "error": "A command failed with an error that has been got past before.",
        "file": f"A tool used {hit.ref}, and this bears on that file and on the task.",
    }.get(trigger) or _why_recalled(hit, query)
    line = InjectedLine(hit.text, [hit.id], session=hit.session, reason=reason)
    return InjectionRow(hit.id, _sentences(hit.text), trigger, [line])


def _why_recalled(hit: Hit, query: str) -> str:
    """Only the hit's own words are named, so nothing of the prompt is stored."""
    from afterword._text.terms import terms, terms_of_token, tokens  # They bring in the stemmer.

    asked = set(terms(query))
    shared = {own[0]: word for word in tokens(hit.text) if (own := terms_of_token(word)) and own[0] in asked}
    longest = sorted(shared.values(), key=len, reverse=True)[:_MOST_WORDS_OF_A_REASON]
    if words := [word for word in longest if len(word) > 3] or longest:
        return f"A search for the prompt found it. Both speak of: {', '.join(words)}."
    return "A search for the prompt found it, by its meaning or by the talk around it."


def of_briefing(text: str, sources: Mapping[str, Sequence[str]] = {}) -> InjectionRow:
    """A section whose lines have no known sources is kept as one."""
    lines = []
    for heading, *body in filter(None, sections_of(text)):
        if heading.startswith("#") and all(line in sources for line in body):
            lines += [InjectedLine(line, sources[line], heading) for line in body]
        else:
            lines.append(InjectedLine("\n".join([heading, *body])))
    return InjectionRow(None, _briefing_hashes(text), "start", lines)


def _briefing_hashes(text: str) -> frozenset[str]:
    hashes: set[str] = set()
    for item in _items(text):
        hashes |= {_item_hash(item), *_sentences(item)}
    return frozenset(hashes)


def _items(text: str) -> list[str]:
    return re.split(_ITEM_START, text.strip()) if text.strip() else []


def _item_hash(item: str) -> str:
    return fingerprint("item", _comparable(item), length=_HASH_CHARS)


def _sentences(text: str) -> frozenset[str]:
    parts = (part.strip(_MARKUP) for part in re.split(_SENTENCE_END, _comparable(text)))
    return frozenset(fingerprint(part, length=_HASH_CHARS) for part in parts if part)


def _comparable(text: str) -> str:
    """A fence drops control characters, and escapes what looks like its own tag."""
    return one_line(printable(text)).casefold().replace("&lt;", "<")
