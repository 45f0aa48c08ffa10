"""The second step of the reduce: a model writes the briefing's lines from the current notes, and each is checked."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from afterword._errors import UnavailableError
from afterword._text.strings import fingerprint, one_line, printable, shorten
from afterword.backends.local.models.llm import BudgetedModel, CutError
from afterword.backends.local.store import Store
from afterword.backends.local.store.summaries import Line
from afterword.backends.local.summary import prompts, replies
from afterword.backends.local.summary.branches import Branches
from afterword.backends.local.summary.checkout import Checkout
from afterword.backends.local.summary.evidence import KnownCommand
from afterword.backends.local.summary.markdown import NOTE_CHARS, CurrentNote, Profile, statement_of
from afterword.backends.local.summary.merge import without_refused
from afterword.backends.local.summary.replies import Source, contradiction
from afterword.backends.local.summary.repository_evidence import RepositoryEvidence, names_in

log = logging.getLogger("afterword.check")
_MARKERS = re.compile(r"^(?:[-#>]+ )+")  # of a list, a heading or a quotation, but not the dashes of an option
_CHARS_PER_LINE, _LONGEST_LINE = 140, 220
# Characters of a line's text for each token of reply. It is low, to allow for the surrounding JSON.
_REPLY_CHARS_PER_TOKEN = 2
_SPARE_TOKENS = 80  # The evidence is chosen for each prompt, so its size varies a little.
_SHARE_FOR_EVIDENCE = 0.3  # of the prompt


@dataclass(frozen=True)
class Item:
    """One numbered entry of a prompt: a note, a command that worked, or a line that an earlier call wrote."""

    kind: str
    label: str
    text: str
    sources: tuple[str, ...]

    def render(self, number: int) -> str:
        return f"{number} ({self.label}) {self.text}\n"


def items_from(
    notes: Sequence[CurrentNote], profile: Profile, branches: Branches, checkout: Checkout, evidence: RepositoryEvidence
) -> list[Item]:
    """List what the briefing is written from. Saved notes are left out, because they enter it word for word."""
    missing = evidence.missing_names(each.note.text for each in notes)
    items = [Item("about", "about, README of today", evidence.readme, ())] if evidence.readme else []
    for current in notes:
        note = current.note
        kind = "rule" if note.kind == "request" else note.kind
        if note.is_saved or current.is_one_off or not kind or kind not in profile.shares:
            continue
        label = f"{kind}, {current.last_said.date()}"
        if current.sessions > 1:
            label += f", ×{current.sessions}"
        if current.by_user and profile.is_about_code and kind != "rule":
            label += ", user"
        if branch := branches.pending(current.copies):
            label += branch.label
        if gone := checkout.gone(note.text, current.last_said.timestamp()).names:
            label += f", gone: {' '.join(gone)}"
        if absent := sorted(missing.intersection(names_in(note.text))):
            label += f", not in the code now: {' '.join(absent)}"
        text, sources = statement_of(note), [note.id]
        if note.kind == "rule" and note.quote:  # The quotation shows whether the rule was meant to last.
            text += f" They said: “{note.quote}”"
        if "change" in profile.shares and current.replaced:
            text += f" This replaced: {statement_of(current.replaced[-1])}"
            sources.append(current.replaced[-1].id)
        items.append(Item(kind, label, text, tuple(sources)))
    return items


def command_items(commands: Sequence[KnownCommand]) -> list[Item]:
    return [Item("command", f"command, ×{each.sessions}", f"`{each.text}` worked.", (each.call,)) for each in commands]


class BriefingWriter:
    """`given` are the lines that the briefing will have anyway."""

    def __init__(
        self, store: Store, model: BudgetedModel, profile: Profile, evidence: RepositoryEvidence, given: Sequence[str]
    ) -> None:
        self._store, self._model, self._profile, self._evidence = store, model, profile, evidence
        self._count, self._given = model.model.count, given
        self._evidence_tokens = int(model.model.prompt_tokens * _SHARE_FOR_EVIDENCE)
        self._token_budget = (
            model.model.prompt_tokens - self._count(self._prompt([], list(profile.shares), 10_000)) - _SPARE_TOKENS
        )
        self._longest_reply = model.model.reply_tokens * _REPLY_CHARS_PER_TOKEN
        self.requests: list[str] = []

    def write(self, items: Sequence[Item], characters: int) -> list[Line]:
        """Write the lines in one call if everything fits the context window. Otherwise write each kind separately."""
        wanted = min(characters, sum(len(item.text) for item in items))
        if len(list(self._batches(items))) == 1 and wanted <= self._longest_reply:
            return self._ask(items, list(self._profile.shares), characters)
        shares = self._profile.shares
        kinds = [kind for kind in shares if any(item.kind == kind for item in items)]
        lines = []
        for kind in kinds:
            share = int(characters * shares[kind] / sum(shares[each] for each in kinds))
            own = [item for item in items if item.kind == kind]
            lines += self._write_in_levels(own, [kind, "change"] if "change" in shares else [kind], share)
        return lines

    def _write_in_levels(self, items: Sequence[Item], kinds: list[str], characters: int) -> list[Line]:
        """Condense each batch of items into lines, and then condense those lines, until they fit in one call."""
        characters = min(characters, self._longest_reply)
        batches = list(self._batches(items))
        while len(batches) > 1:
            next_level = []
            for batch in batches:
                # Keep at most half as many lines as the batch had items, so that each level is smaller.
                half = sum(len(item.text) for item in batch) // 2
                lines = self._ask(batch, kinds, min(characters, half))[: max(len(batch) // 2, 1)]
                next_level += [_item_from(line, batch) for line in lines]
            if len(next_level) >= len(items):  # Only one item fits in a batch, so further levels would not shrink.
                return [Line(item.kind, item.text, item.sources) for item in reversed(next_level)]
            items = next_level
            batches = list(self._batches(items))
        return self._ask(items, kinds, characters) if items else []

    def _batches(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        batch: list[Item] = []
        used = 0
        for item in items:
            size = self._count(item.render(len(items))) + 1
            if batch and used + size > self._token_budget:
                yield batch
                batch, used = [], 0
            batch.append(item)
            used += size
        yield batch

    def _prompt(self, items: Sequence[Item], kinds: Sequence[str], characters: int) -> str:
        given = self._given if "pitfall" in kinds else ()
        said = "".join(f"- {line}\n" for line in given)
        said = f"\nThe briefing has these lines already, so do not repeat them:\n{said}" if said else ""
        tokens = self._evidence_tokens - self._count(said)
        evidence = self._evidence.render(" ".join(item.text for item in items), tokens, self._count)
        evidence = f"\n{prompts.fill_part('brief-evidence', evidence=evidence)}\n" if evidence else ""
        return prompts.fill(
            f"brief-{self._profile.name}",
            project=shorten(self._store.project.name, 60),
            notes="".join(item.render(number) for number, item in enumerate(items, 1)),
            evidence=(said if tokens >= 0 else "") + evidence,
            kinds=", ".join(kinds),
            lines=(lines := _most_lines(items, characters)),
            characters=f"{min(characters, lines * _LONGEST_LINE):,}",  # so that a few notes are not padded
        )

    def _ask(self, items: Sequence[Item], kinds: Sequence[str], characters: int) -> list[Line]:
        try:
            return without_refused(items, lambda some: self._ask_once(some, kinds, characters))[1]
        except CutError:  # Each half needs half the reply.
            if len(items) <= 1:
                raise
        halves = items[len(items) // 2 :], items[: len(items) // 2]
        return [line for half in halves for line in self._ask(half, kinds, characters // 2)]

    def _ask_once(self, items: Sequence[Item], kinds: Sequence[str], characters: int) -> list[Line]:
        """Replies are cached, so that a run can resume, and a kind whose notes have not changed costs no call."""
        store, prompt = self._store, self._prompt(items, kinds, characters)
        sources = [id for item in items for id in item.sources]
        request = fingerprint(self._model.model.name, prompt, *sources, length=32)
        self.requests.append(request)
        if (cached := store.briefing.cached_reply(request)) is not None:
            return cached

        shape = replies.ProposedProjectLine if self._profile.is_about_code else replies.ProposedLine

        def parse(reply: str) -> list[Line]:
            proposed = replies.entries(reply, "lines", shape)
            checked = (_checked(each, items, kinds) for each in proposed)
            lines = [line for line in checked if line]
            if len(lines) * 2 < len(proposed):
                raise UnavailableError(
                    "Most of the model's briefing was not borne out by the notes. Try a larger model."
                )
            return list({line.text: line for line in lines}.values())

        schema = replies.schema({"lines": shape}, most=_most_lines(items, characters) + 2, kinds=kinds)
        lines = self._model.ask(prompt, schema, parse)
        with store.transaction():
            # A source that is gone was just forgotten, and the cache must not bring it back.
            if store.records.all_exist(sources):
                store.briefing.cache_reply(request, lines)
        return lines


def _most_lines(items: Sequence[Item], characters: int) -> int:
    return max(min(characters // _CHARS_PER_LINE, len(items)), 1)


def _item_from(line: Line, batch: Sequence[Item]) -> Item:
    """Turn a line into an item for the next level. It takes the label of the last item that it was written from."""
    label = [item.label for item in batch if set(item.sources) <= set(line.sources)][-1]
    return Item(line.kind, label, line.text, line.sources)


def _checked(proposed: replies.ProposedLine, items: Sequence[Item], kinds: Sequence[str]) -> Line | None:
    kind = proposed.kind.strip().lower()
    text = shorten(_MARKERS.sub("", one_line(printable(proposed.text))), NOTE_CHARS)
    cited = [items[number - 1] for number in dict.fromkeys(proposed.notes) if 1 <= number <= len(items)]
    if kind not in kinds or not cited or not text:
        fault: str | None = "cites no note"
    elif kind == "rule" and not any(item.kind == "rule" for item in cited):
        fault = "a rule that the user did not give"
    else:
        # What a project is gets said in many notes, and a model cites only a few of them.
        sources = [*cited, *(item for item in items if item.kind == kind == "about")]
        fault = Source("\n".join(item.render(0) for item in sources)).unsupported(text)
        if len(cited) == 1:
            fault = fault or contradiction(text, cited[0].text)
    if fault:
        log.debug("Dropped a line (%s): [%s] %s", fault, kind, text)
        return None
    known_from = one_line(proposed.known_from) if isinstance(proposed, replies.ProposedProjectLine) else ""
    return Line(kind, text, tuple(dict.fromkeys(id for item in cited for id in item.sources)), known_from)
