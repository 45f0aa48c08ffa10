"""Find the user's answers in the result of a host's tool for asking questions."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from afterword._text.injected import format_answers
from afterword._types import Origin
from afterword.transcripts.model import Json, Message, Transcript, blocks_of, mapping, string, text_messages

# Given the questions, the result's text and its structured form, return each question with its answer. Return None if
# the result has a shape that is not known.
_Pairs = list[tuple[str, str]]
_Parser = Callable[[Sequence[Json], str, Json], _Pairs | None]

_CLAUDE_ENDING = re.compile(r"\. (?:You can now continue|Read the answers carefully)")
_CLAUDE_PLACEHOLDERS = ("(notes only)", "(no option selected)")


class Questions:
    """The calls of one asking tool. No other tool's result is read as an answer, whatever it says."""

    def __init__(self, transcript: Transcript, tool: str, parse: _Parser) -> None:
        self._transcript, self._tool, self._parse = transcript, tool, parse
        self._asked: dict[str, list[Json]] = {}

    def note_call(self, call_id: object, name: object, arguments: object) -> None:
        if name == self._tool:
            fields = _json_object(arguments) if isinstance(arguments, str) else mapping(arguments)
            self._asked[str(call_id)] = list(blocks_of(fields.get("questions")))

    def answers(
        self,
        call_id: object,
        text: str,
        at: object,
        *,
        details: object = None,
        ref: str | None = None,
        origin: Origin = "user",
    ) -> list[Message]:
        """A list of one message with all the answers in a call's result, or an empty list."""
        questions = self._asked.pop(str(call_id), None)
        if questions is None:
            return []
        pairs = self._parse(questions, text, mapping(details))
        if pairs is None:
            self._transcript.count_unknown("result", self._tool)
        return text_messages("user", format_answers(pairs or []), at, ref, origin)


def from_claude_code(questions: Sequence[Json], text: str, details: Json) -> _Pairs | None:
    if not isinstance(details.get("answers"), dict):  # The details are skipped in a very long line.
        return list(_in_claude_text(questions, text)) or None
    annotations = mapping(details.get("annotations"))
    pairs = []
    for question in details["answers"] | annotations:
        chosen = [each for each in _strings(details["answers"].get(question)) if each not in _CLAUDE_PLACEHOLDERS]
        pairs.append((question, _answer(chosen, mapping(annotations.get(question)).get("notes"))))
    if response := string(details.get("response")):  # The user replied to the questions as a whole.
        pairs.append((" ".join(map(_wording, questions)), response))
    return pairs


def _in_claude_text(questions: Sequence[Json], text: str) -> Iterator[tuple[str, str]]:
    """The text lists `"question"="answer"`, and may add the model's preview of an option and the user's notes."""
    text = _CLAUDE_ENDING.split(text)[0]
    positions = {text.find(f'"{question}"='): question for question in map(_wording, questions)}
    starts = sorted(position for position in positions if position >= 0)
    for start, end in pairwise([*starts, len(text)]):
        question = positions[start]
        rest = text[start:end].removeprefix(f'"{question}"=').removesuffix(", ")
        rest, _, notes = rest.partition(" user notes: ")
        quoted = rest.partition(" selected preview:")[0]
        chosen = [quoted[1:].rpartition('"')[0]] if quoted.startswith('"') else []
        yield question, _answer(chosen, notes)


def from_codex(questions: Sequence[Json], text: str, details: Json) -> _Pairs | None:
    if not text.startswith("{"):  # The call was cancelled or refused.
        return []
    answers = _json_object(text).get("answers")
    if not isinstance(answers, dict):
        return None
    pairs = []
    for question in questions:
        if not question.get("isSecret") and not question.get("is_secret"):
            given = _strings(mapping(answers.get(str(question.get("id")))).get("answers"))
            pairs.append((_wording(question), "\n".join(each.removeprefix("user_note: ") for each in given)))
    return pairs


def from_gemini(questions: Sequence[Json], text: str, details: Json) -> _Pairs | None:
    if not text.startswith("{"):  # The user closed the dialog.
        return []
    answers = _json_object(text).get("answers")
    if not isinstance(answers, dict):
        return None
    return [(_wording(each), _answer(_strings(answers.get(str(index))))) for index, each in enumerate(questions)]


def from_copilot(questions: Sequence[Json], text: str, details: Json) -> _Pairs | None:
    """Copilot asks one question in each call. Any other result means that the user gave no answer."""
    label, _, answer = text.partition(": ")
    if not questions or label not in ("User selected", "User responded"):
        return []
    return [(_wording(questions[0]) or string(questions[0].get("message")) or "", answer)]


def from_opencode(questions: Sequence[Json], text: str, details: Json) -> _Pairs | None:
    answers = details.get("answers")
    if not isinstance(answers, list):
        return None
    return [(_wording(each), _answer(_strings(answer))) for each, answer in zip(questions, answers, strict=False)]


def from_omp(questions: Sequence[Json], text: str, details: Json) -> _Pairs | None:
    results = [each for each in blocks_of(details.get("results") or details) if "question" in each]
    # If nobody answers in time, omp picks an option itself.
    timed_out = "auto-selected after timeout" in text
    pairs = []
    for result in results:
        chosen = [] if timed_out else _strings(result.get("selectedOptions"))
        pairs.append((_wording(result), _answer(chosen, result.get("customInput"), result.get("note"))))
    return pairs or None


def _answer(chosen: Sequence[str], *typed: object) -> str:
    """The chosen options on one line, and under them whatever the user typed."""
    lines = _strings([", ".join(chosen), *typed])
    return "\n".join(dict.fromkeys(lines))  # A host may repeat a typed answer as a note.


def _wording(question: Json) -> str:
    return string(question.get("question")) or ""


def _strings(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each]


def _json_object(text: str) -> Json:
    try:
        return mapping(json.loads(text))
    except (ValueError, RecursionError):
        return {}
