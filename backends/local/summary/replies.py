"""Read a model's reply: the JSON that it is asked for, and the checks of what it wrote against its source.

The parser accepts surrounding text. The checks need no model: paraphrases pass, and provable
errors do not.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from afterword._errors import UnavailableError
from afterword._system.cached import cached_property
from afterword._text.sentences import all_sentences, overlap
from afterword._text.strings import one_line
from afterword._text.terms import terms, tokens
from afterword.backends.local.models.llm import CutError, Schema

Entry = TypeVar("Entry", bound=BaseModel)
# A reply may mention the key several times. Only this many occurrences are tried as the start of the list.
_PLACES_TRIED = 8

_SHORTEST_QUOTE = 8  # UTF-8 bytes of letters and digits, so a Chinese or Japanese character counts as three
_LEAST_SHARED_TERMS = 0.3
_IDENTIFIER = re.compile(r"\d|[_./\\]|::|[a-z][A-Z]")
# Text such as `<file>`, "e.g" or "vX.Y", which a model may write although its source does not have it.
PLACEHOLDER = re.compile(r"<[^<>\s]{1,30}>|\b(?:e\.g|i\.e|X\.Y(?:\.Z)?|vX\.Y(?:\.Z)?)\b|…")
_NEGATION = re.compile(
    r"\b(?:not|never|no|none|without|avoid\w*|cannot|stop\w*|drop\w*|instead|rather|only|skip\w*|leave|unless)\b|n['’]t",
    re.I,
)
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
DATE = re.compile(rf"\b20\d\d(?:-\d\d){{0,2}}\b|\b(?:\d\d? )?(?:{'|'.join(_MONTHS)})(?: \d\d?)?\b")
_FILE_ENDING = re.compile(r"(?<=\w)\.([a-z]{1,3})\b")
_LANGUAGES = {
    "ts": "TypeScript", "tsx": "TypeScript React", "js": "JavaScript", "jsx": "JavaScript React", "md": "Markdown",
    "py": "Python", "rs": "Rust", "rb": "Ruby", "kt": "Kotlin", "ex": "Elixir", "sh": "Bash", "tf": "Terraform",
}  # fmt: skip
# Captures what a sentence forbids: the words after "do not" or "never".
_FORBIDDEN = re.compile(r"\b(?:do not|don['’]?t|never|must not|should not|shouldn['’]t) ([^,;:.!?]+)", re.I)
# Captures the rejected option X in "instead of X", "rather than X", ", not X", "from X to" and "replace X with".
_GIVEN_UP = re.compile(
    r"(?:\binstead of|\brather than|, not|\bfrom(?= \S+ to )|\breplac\w+(?= \S+ (?:with|by) ))"
    r" (?:the |an? |using )?(\S+)",
    re.I,
)


class ProposedNote(BaseModel):
    quote: str
    kind: str
    text: str


class Repeat(BaseModel):
    keep: int
    same: list[int]


class Replacement(BaseModel):
    old: int
    by: int
    rest: str = ""


class ProposedLine(BaseModel):
    notes: list[int]
    kind: str
    text: str


class ProposedProjectLine(ProposedLine):
    known_from: str = ""


def schema(lists: dict[str, type[BaseModel]], *, most: int, kinds: Sequence[str] = ()) -> Schema:
    """An object of lists, in the strict form that Codex and hosted models demand.

    Text has no `maxLength`: llama-cpp-python turns that into a grammar so deep that it crashes the process.
    """

    def strict(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    def entry(shape: type[BaseModel]) -> dict[str, Any]:
        properties = shape.model_json_schema()["properties"]
        for name, field in properties.items():
            del field["title"]
            field.pop("default", None)
            if name == "kind":
                field["enum"] = list(kinds)
        return strict(properties)

    limit = {"maxItems": most} if most <= 30 else {}  # A long counted repetition makes a deep grammar too.
    return strict({key: {"type": "array", "items": entry(shape), **limit} for key, shape in lists.items()})


def entries(reply: str, key: str, shape: type[Entry], *, required: bool = True) -> list[Entry]:
    """The well-formed entries of the list under `key`.

    Raises `CutError` if the list does not end, and `UnavailableError` if the reply has no such list.
    """
    for rest in _lists(reply, key):
        try:
            listed, _ = json.JSONDecoder(strict=False).raw_decode(rest)
        except (ValueError, RecursionError):
            if _entries_before_the_cut(rest, shape):
                raise CutError(reply) from None
        else:
            if (found := _well_formed(listed, shape)) or not listed:
                return found
    if not required:
        return []
    # A short reply is shown, since it may be an error message. A longer one may repeat the session's text.
    shown_reply = f' but "{one_line(reply)}"' if len(reply) <= 80 and "{" not in reply else ""
    raise UnavailableError(
        f"The model's reply was not the JSON that it was asked for{shown_reply}. "
        "Check it with `afterword doctor`, or choose a larger model."
    )


def salvaged(reply: str, key: str, shape: type[Entry]) -> list[Entry]:
    """The entries that came whole before a reply was cut off."""
    return next(filter(None, (_entries_before_the_cut(rest, shape) for rest in _lists(reply, key))), [])


def _lists(reply: str, key: str) -> list[str]:
    """The rest of the reply, from each place where the list may start."""
    return [reply[opening.end() :] for opening in list(re.finditer(rf'"{key}"\s*:\s*(?=\[)', reply))[:_PLACES_TRIED]]


def _entries_before_the_cut(text: str, shape: type[Entry]) -> list[Entry]:
    with suppress(ValueError):
        return _well_formed(from_json(text, allow_partial=True), shape)
    return []


def _well_formed(values: Sequence[object], shape: type[Entry]) -> list[Entry]:
    return [entry for value in values if (entry := _validated(value, shape))]


def _validated(value: object, shape: type[Entry]) -> Entry | None:
    try:
        entry = shape.model_validate(value)
    except ValidationError:
        return None
    # A text of "..." means that the model copied the example in the prompt.
    return None if getattr(entry, "text", None) == "..." else entry


class Source:
    """Text that a claim may draw on."""

    def __init__(self, text: str) -> None:
        # A date in figures supports the name of its month, and a file the name of its language.
        months = {_MONTHS[int(month) - 1] for month in re.findall(r"\b\d{4}-(0[1-9]|1[0-2])-\d\d\b", text)}
        languages = {name for ending in set(_FILE_ENDING.findall(text)) for name in _LANGUAGES.get(ending, "").split()}
        self.text = "\n".join([text, *months, *languages])

    @cached_property
    def letters(self) -> str:
        return letters(self.text)

    @cached_property
    def terms(self) -> frozenset[str]:
        return frozenset(terms(self.text))

    @cached_property
    def numbers(self) -> frozenset[str]:
        return _numbers(self.text) | frozenset(re.findall(r"\d+", self.text))

    def unsupported(self, claim: str) -> str | None:
        """Why the claim goes beyond this text, if it does."""
        claim = PLACEHOLDER.sub(" ", claim)
        if invented := _numbers(claim) - self.numbers:
            return f"number not in its source: {min(invented)}"
        for name in _names(claim):
            # A model may join two names, or put a file's folder or a symbol's module or table before it.
            parts = [part for part in re.split(r"/|-to-|\.(?=[A-Z]|\w+_)", name) if letters(part) not in self.letters]
            if not all(frozenset(terms(part)[:1]) <= self.terms for part in parts):
                return f"name not in its source: {name}"
        if overlap(frozenset(terms(claim)), self.terms) < _LEAST_SHARED_TERMS:
            return "too little in common with its source"
        return None


def letters(text: str) -> str:
    """Keep only letters and digits. Models change spacing, case, quotation marks and Markdown when they quote."""
    return re.sub(r"[\W_]+", "", text.casefold())


def contains_quote(text: str, quote: str) -> bool:
    """The quotation may skip words with an ellipsis."""
    parts, whole = [letters(part) for part in re.split(r"…|\.\.\.", quote)], letters(text)
    if max(len(part.encode()) for part in parts) < _SHORTEST_QUOTE:
        return False
    position = 0
    for part in parts:
        position = whole.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True


def contradiction(claim: str, source: str) -> str | None:
    """Detect two errors that comparing words would miss: a dropped "not", and two options that were swapped."""
    if _drops_a_negation(claim, source):
        return "drops a negation"
    return "swaps what was chosen and what was given up" if _swaps_a_choice(claim, source) else None


def _drops_a_negation(claim: str, source: str) -> bool:
    """Whether the claim has no negation and consists mostly of something that the source forbids."""
    claimed = frozenset(terms(claim))
    forbidden = (frozenset(terms(match[1])) for match in _FORBIDDEN.finditer(source))
    return not _NEGATION.search(claim) and any(
        len(words) >= 2 and overlap(words, claimed) >= 0.8 and len(claimed) <= len(words) + 4 for words in forbidden
    )


def _swaps_a_choice(claim: str, source: str) -> bool:
    """Whether the claim keeps the option that the source rejects, and rejects or omits the one that it chose."""
    claimed, claim_rejects, source_rejects = frozenset(terms(claim)), _given_up(claim), _given_up(source)
    if not source_rejects & claimed or source_rejects & claim_rejects:
        return False
    if claim_rejects:
        return bool(claim_rejects & frozenset(terms(source)))
    names = frozenset(term for name in _names(source) for term in terms(name)[:1])
    chosen = names - source_rejects
    return bool(source_rejects & names and chosen) and not chosen & claimed and not _NEGATION.search(claim)


def _given_up(text: str) -> frozenset[str]:
    return frozenset(term for match in _GIVEN_UP.finditer(text) for term in terms(match[1])[:1])


def overlaps_quote(sentence: str, quote: str) -> bool:
    own, quoted = letters(sentence), letters(quote)
    return bool(own) and (quoted in own or own in quoted)


def _names(text: str) -> list[str]:
    """Identifiers, and capitalised words that do not merely open a sentence or a clause."""
    return [
        token
        for sentence in all_sentences(text)
        for clause in re.split(r"[:;(\"“] ?", sentence)
        for position, token in enumerate(tokens(clause))
        if not token[0].isdigit() and (_IDENTIFIER.search(token) or (position and token.istitle() and "-" not in token))
    ]


def _numbers(text: str) -> frozenset[str]:
    """`5,000`, `5_000` and `5k` are all 5000."""
    text = re.sub(r"(?<=\d)[,_](?=\d{3}\b)", "", text)
    text = re.sub(r"(?<![\w.])(\d+)[kK]\b", r"\g<1>000", text)
    return frozenset(number.lstrip("0") or "0" for number in re.findall(r"\d+", text))
