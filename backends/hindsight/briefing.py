"""The briefing: what a user has said that was meant to last, and then the bank's mental models.

The first part calls no model, names its sources, and follows a forget at once, none of which a mental model does. It is
for users only. In a team's bank the words may be anyone's, and nothing here holds them against a checkout.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from afterword._records import Record
from afterword._text.own_words import lasting_sentences
from afterword._text.revisions import Revision, Revisions, has_sign_of_change, revising_sentences
from afterword._text.sentences import same_text
from afterword._text.strings import one_line, shorten
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.documents import BRIEFING_TAG, Tagging, session_segment
from afterword.backends.hindsight.search import cut
from afterword.backends.hindsight.settings import HindsightSettings
from afterword.backends.hindsight.store import Store

_MOST_DOCUMENTS = 200  # of notes, and as many of messages. Each takes a request, until it is cached.
_MOST_CHARS, _LINE_CHARS = 8000, 400
_SAVED, _CHANGED = "Saved notes", "What changed"
# In the order in which they get room.
_HEADINGS = {
    "health": "Health",
    "rule": "Rules from the user",
    None: _SAVED,
    "person": "Who they are",
    "preference": "Likes and habits",
    "plan": "Plans",
}


class _Statement(NamedTuple):
    text: str
    at: datetime
    speaker: str | None
    sources: Sequence[str]
    id: str
    kind: str | None
    is_quote: bool = False


def is_briefed(messages: Iterable[Record]) -> bool:
    """Whether the briefing needs to read any of them."""
    return any(
        _corrected(each) or (each.speaker == "user" and (_quotes(each) or has_sign_of_change(each.text)))
        for each in messages
        if each.kind == "turn"
    )


def of_user(store: Store) -> tuple[str, dict[str, list[str]]]:
    """The text, and the ids that each line was made from."""
    listings = store.rows(session_segment(None)), store.rows(tags=[BRIEFING_TAG])
    newest = {each for rows in listings for each in [*dict.fromkeys(row.document for row in rows)][-_MOST_DOCUMENTS:]}
    wanted = {
        row.record.id: row for rows in listings for row in rows if row.document in newest and row.document.is_ours
    }
    records = list(store.read(wanted.values()))
    notes, messages = ([each for each in records if each.kind == kind] for kind in ("note", "turn"))
    if not (statements := _statements(notes, messages)):
        return "", {}
    revisions = Revisions(_revisions(messages, statements), statements)
    lines, given = [], set[Revision]()
    for each in sorted(statements, key=lambda each: (list(_HEADINGS).index(each.kind), -each.at.timestamp())):
        given.update(later := revisions.of(each))
        text = shorten(one_line(each.text), _LINE_CHARS)
        line = f"- {f'“{text}”' if each.is_quote else text} ({each.at.astimezone().date()})"
        line += "".join(f" Said later, and may change this: {_quoted(revision)}" for revision in later)
        lines.append((_HEADINGS[each.kind], line, [each.id, *(revision.message for revision in later)]))
    announced = revisions.announcements(min(each.at for each in statements).timestamp(), is_personal=True)
    # These get room first, since any other line may be wrong without them.
    return _fitted(
        [(_CHANGED, f"- {_quoted(each)}", [each.message]) for each in announced if each not in given] + lines
    )


def mental_models(client: Client, tagging: Tagging, settings: HindsightSettings) -> str:
    """Those that this project sees."""
    if not settings.mental_models_enabled:
        return ""
    models = client.pages("mental-models", params={"detail": "content"}, timeout_ms=settings.recall_timeout_ms)
    visible = (model for model in models if model.get("content") and tagging.is_visible(model.get("tags")))
    shown = sorted((model["name"], model["content"]) for model in visible)
    text = "\n\n".join(f"### {one_line(name)}\n{content.strip()}" for name, content in shown)
    return cut(text, settings.mental_model_max_render_chars)


def _statements(notes: Sequence[Record], messages: Sequence[Record]) -> list[_Statement]:
    """The current notes, and quotations of the messages that no note stands for. Of equal ones, the last."""
    covered = {id for note in notes for id in note.details.get("sources", ())}
    corrected = [text for message in messages for text in _corrected(message)]
    found = [
        quote
        for message in messages
        if message.speaker == "user" and message.id not in covered and "superseded_by" not in message.details
        for quote in _quotes(message)
        if not any(same_text(quote.text, text) for text in corrected)
    ]
    for note in notes:
        kind = note.details.get("kind") if note.details.get("kind") in _HEADINGS else None
        is_saved = note.details.get("author") in (None, "user", "agent")
        if (is_saved or kind) and not note.details.keys() & {"superseded_by", "merged_into", "hidden"}:
            found.append(_Statement(note.text, note.at, None, note.details.get("sources", ()), note.id, kind))
    return list({each.text.casefold(): each for each in sorted(found, key=lambda each: each.at)}.values())


def _quotes(message: Record) -> list[_Statement]:
    said = lasting_sentences(message.text, is_personal=True)
    return [_Statement(text, message.at, "user", [message.id], message.id, kind, True) for kind, text in said]


def _corrected(message: Record) -> list[str]:
    """The notes that were deleted or replaced on `local`, which a carry attaches to a message."""
    return [each["text"] for each in message.details.get("attached", ()) if each["kind"] == "note"]


def _revisions(messages: Sequence[Record], statements: Sequence[_Statement]) -> Iterator[Revision]:
    """Without those that are quoted anyway."""
    quoted, sessions = {each.text for each in statements}, defaultdict[str | None, list[Record]](list)
    for message in messages:
        if message.speaker == "user":
            sessions[message.session].append(message)
    for said in sessions.values():
        for previous, message in pairwise([said[0], *said]):
            for text in revising_sentences(message.text) if "superseded_by" not in message.details else ():
                if text not in quoted:
                    before = "" if previous is message else previous.id
                    yield Revision(text, "user", message.id, message.at.timestamp(), before)


def _quoted(revision: Revision) -> str:
    return f"“{revision.text}” ({datetime.fromtimestamp(revision.at).astimezone().date()})"


def _fitted(lines: Iterable[tuple[str, str, list[str]]]) -> tuple[str, dict[str, list[str]]]:
    """Each line comes with its heading and its sources."""
    sections: dict[str, list[str]] = {heading: [] for heading in (*_HEADINGS.values(), _CHANGED)}
    sources, room = {}, _MOST_CHARS
    for heading, line, ids in lines:
        if (room := room - len(line)) < 0:
            break
        sections[heading].append(line)
        sources[line] = ids
    return "\n\n".join("\n".join([f"### {heading}", *kept]) for heading, kept in sections.items() if kept), sources
