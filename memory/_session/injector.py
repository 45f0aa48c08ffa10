"""Makes a turn's context out of what the model has not been told yet, and records that it now has been."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from afterword._outbox.injections import Injection, Injections
from afterword._runtime.runtime import Runtime
from afterword._session.repeats import Told, of_briefing, of_hit
from afterword._text.render import BRIEFING_TITLE, context_block, fenced, shows
from afterword._types import Hit

Fit = Callable[[str], str]

_WRITE_SECONDS = 0.5


class Context(NamedTuple):
    text: str
    hits: list[Hit]
    injections: list[Injection]


class Injector:
    """One for each turn. `fit` cuts a block to what the host takes, and only what is left of it counts as told.

    Unless the context `is_kept` in the conversation's history, the next turn's model will not have seen it.
    """

    def __init__(self, runtime: Runtime, session: str, system_prompt: str, *, is_kept: bool, fit: Fit | None) -> None:
        self._runtime, self._session, self._system_prompt = runtime, session, system_prompt
        self._is_kept, self._fit = is_kept, fit or (lambda block: block)
        self._injections = Injections(runtime.database)

    def told(self) -> Told:
        earlier = self._injections.in_history(self._runtime.scope, self._session) if self._is_kept else []
        return Told(earlier, self._system_prompt)

    def inject(self, briefing: str, hits: Sequence[Hit], latest_forget: int | None) -> Context:
        """If it cannot be recorded, it is injected all the same. A repeat is better than a gap."""
        runtime = self._runtime
        context = self._compose(briefing, hits)
        if context.text:
            with runtime.catch_faults(within=_WRITE_SECONDS), runtime.database.transaction():
                context = self._compose(briefing, hits)  # Another process may have just injected the same.
                if runtime.forgets.latest(runtime.scope) == latest_forget:
                    self._injections.add(runtime.scope, self._session, context.injections, is_in_history=self._is_kept)
        return context

    def _compose(self, briefing: str, hits: Sequence[Hit]) -> Context:
        told, injections = self.told(), []
        briefing = told.new_part(briefing)
        if briefing_block := self._fit(fenced((BRIEFING_TITLE, briefing))):
            injections.append(of_briefing(briefing_block))
            told.add(injections[0])
        hits = told.take_new(hits)
        hits_block = self._fit(context_block(hits))
        shown = [hit for hit in hits if shows(hits_block, hit)]
        text = "\n\n".join(block for block in (briefing_block, hits_block) if block)
        return Context(text, shown, [*injections, *map(of_hit, shown)])
