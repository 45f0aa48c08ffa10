"""Map without a language model: every passage that could be a note, in its speaker's own words."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby

from afterword._text import one_line, shorten
from afterword.backends.local.prose import all_sentences
from afterword.backends.local.summary import cues
from afterword.backends.local.summary.notes import NOTE_CHARS, Note, Said
from afterword.backends.local.summary.statements import Statement, statements
from afterword.backends.local.words import terms

# How likely a passage is to matter, by who said it and by its wording. The factors multiply.
_PROMPT, _FINAL_REPLY, _WORKING_REMARK = 1.4, 1.0, 0.6
_CUED, _GIVES_REASON, _ASKS, _WEAK = 1.5, 1.2, 0.85, 0.6
_FADE_PER_PASSAGE = 0.1
_SHORT_PASSAGE_CHARS = 140  # A paragraph shorter than this takes in the next one.
_FEWEST_TERMS = 4
_AGREED = "Agreed ("
_QUOTED_CHARS, _ASSENT_CHARS = 140, 45


def extract(conversation: Sequence[Said]) -> list[Note]:
    notes: list[Note] = []
    last_reply: Said | None = None
    for _, messages in groupby(conversation, key=lambda said: said.turn):
        turn = [said for said in messages if said.speaker != "tool"]
        prompt = turn[0] if turn and turn[0].by_person else None
        replies = [said for said in turn if not said.by_person]
        if prompt:
            notes += _from_prompt(prompt, last_reply)
        for reply in replies:
            notes += _from_reply(
                reply, prompt if reply is replies[0] or reply is replies[-1] else None, final=reply is replies[-1]
            )
        last_reply = replies[-1] if replies else last_reply
    return _with_opening_marked(notes)


def _from_prompt(prompt: Said, last_reply: Said | None) -> Iterator[Note]:
    if last_reply and len(prompt.text) <= _ASSENT_CHARS and cues.ASSENT.match(prompt.text) and "?" not in prompt.text:
        proposals = [sentence for sentence in all_sentences(last_reply.text) if cues.PROPOSAL.search(sentence)]
        for offer in (passage for proposal in proposals[-1:] for passage in _passages(proposal, by_person=True)):
            if _stands_alone(offer, _FEWEST_TERMS + 1):
                text = f'{_AGREED}"{one_line(prompt.text)}") to: {offer}'
                yield Note(shorten(text, NOTE_CHARS), "decision", prompt, _PROMPT)
    for position, text in enumerate(_passages(prompt.text, by_person=True)):
        topic = cues.topic_of(text, by_person=True)
        if not _stands_alone(text, 2 if topic else _FEWEST_TERMS - (prompt.turn == 1)):
            continue
        weight = _PROMPT * _wording_weight(text, topic) / (1 + _FADE_PER_PASSAGE * position)
        if is_question := _is_question(text):
            weight *= _ASKS
        elif not topic and len(text) < 80:
            weight *= _WEAK
        named = text if prompt.speaker == "user" else shorten(f"{prompt.speaker}: {text}", NOTE_CHARS)
        is_request = cues.REQUEST.match(text) and cues.topic_of(all_sentences(text)[0], by_person=True) in (
            None,
            "failure",
        )
        yield Note(named, "goal" if is_request or not topic or is_question else topic, prompt, weight)


def _from_reply(reply: Said, prompt: Said | None, *, final: bool) -> Iterator[Note]:
    for position, text in enumerate(_passages(reply.text, by_person=False)):
        topic = cues.topic_of(text, by_person=False)
        if not position and prompt and cues.ANSWER.match(text) and (question := _question_in(prompt.text)):
            text = shorten(f'Asked "{question}": {text}', NOTE_CHARS)
        is_finding = final or topic or cues.REASON.search(text) or len(text) > _SHORT_PASSAGE_CHARS
        if is_finding and _stands_alone(text, _FEWEST_TERMS + (not topic)):
            weight = (
                (_FINAL_REPLY if final else _WORKING_REMARK)
                * _wording_weight(text, topic)
                / (1 + _FADE_PER_PASSAGE * position)
            )
            yield Note(text, topic or "outcome", reply, weight)


def _with_opening_marked(notes: list[Note]) -> list[Note]:
    """The first prompt may be a typo or a side errand, so the first one of substance is kept as well."""
    prompts = [index for index, note in enumerate(notes) if note.source.by_person and not note.text.startswith(_AGREED)]
    substantial = [index for index in prompts if len(notes[index].terms) >= 8]
    for index in {*prompts[:1], *substantial[:1]}:
        note = notes[index]
        notes[index] = replace(
            note, opens=True, topic="goal" if index == prompts[0] and note.topic == "failure" else note.topic
        )
    return notes


def _wording_weight(text: str, topic: str | None) -> float:
    weight = _CUED if topic else 1.0
    weight *= _GIVES_REASON if cues.REASON.search(text) else 1
    flaws = (cues.ROUTINE.search(text), cues.TENTATIVE.search(text), cues.DANGLING.match(text))
    return weight * _WEAK ** sum(map(bool, flaws))


def _stands_alone(text: str, fewest_terms: int) -> bool:
    letters = sum(character.isalpha() or character == " " for character in text)
    return (
        len(set(terms(re.sub(r"https?://\S+", "", text)))) >= fewest_terms + 2 * bool(cues.DANGLING.match(text))
        and letters > 0.6 * len(text)
        and (" " in text or not text.isascii())
    )


def _is_question(text: str) -> bool:
    return bool(cues.QUESTION.match(text) and "?" in text) or (
        text.endswith("?") and not cues.REQUEST.match(text) and ". " not in text
    )


def _question_in(prompt: str) -> str | None:
    asked = [s for passage in _passages(prompt, by_person=True) for s in all_sentences(passage) if s.endswith("?")]
    return asked[-1] if asked and len(asked[-1]) <= _QUOTED_CHARS else None


@lru_cache(maxsize=4096)
def _passages(text: str, *, by_person: bool) -> tuple[str, ...]:
    """Runs of statements that fit a note. A run that starts mid-section repeats the section's lead."""
    passages: list[str] = []
    previous: Statement | None = None
    for statement in statements(text, by_person=by_person):
        words = cues.PROFANITY.sub("", statement.text) if by_person else statement.text
        new_lead = statement.lead and not (previous and statement.lead in (previous.lead, previous.text.rstrip(":")))
        is_continuation = not (statement.opens or new_lead) or cues.DANGLING.match(words)
        addition = f"{statement.lead}: {words}" if new_lead else words
        if (
            previous
            and (is_continuation or len(passages[-1]) < _SHORT_PASSAGE_CHARS)
            and len(passages[-1]) + len(addition) + 2 <= NOTE_CHARS
        ):
            passages[-1] += _joint(previous, statement) + addition
        else:
            passages.append(f"{statement.lead}: {words}" if statement.lead else words)
        previous = statement
    return tuple(finished for passage in passages if (finished := _finished(passage)))


def _joint(before: Statement, after: Statement) -> str:
    if before.text.endswith((".", "!", "?", ":", ";", ",", "。", '."')):
        return " "
    return "; " if before.listed and after.listed else ". "


def _finished(passage: str) -> str:
    """A sentence that ends in a colon introduced something that is not there."""
    passage = re.sub(r"(?<=[.!?;]) [^.!?;]{0,60}:$", "", passage).rstrip(":;, ")
    first_word = passage.partition(" ")[0]
    is_plain_word = first_word.rstrip(",").replace("'", "").isalpha() and first_word.islower()
    if is_plain_word and cues.OPENER.match(passage):
        passage = passage[0].upper() + passage[1:]
    return shorten(passage, NOTE_CHARS)
