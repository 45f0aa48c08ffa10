"""What the project's checkout says of a line of the briefing: that it has dropped its subject, says it, or denies it.

Only proof counts. A file that has merely changed proves nothing, and what cannot be told leaves the line as it is.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from afterword._repo import Repository
from afterword._system.cached import cached_property
from afterword._system.files import decode
from afterword._text.sentences import all_sentences, overlap
from afterword._text.terms import whole_terms

HOST_LOADS_IT = "The host loads an instruction file that says it."
_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md", "GEMINI.md", ".github/copilot-instructions.md")
_MAKEFILES, _PACKAGE_FILES = ("GNUmakefile", "makefile", "Makefile"), ("package.json",)
_MOST_BYTES, _MOST_MANIFESTS = 1_000_000, 200

_CODE_SPAN = re.compile(r"`([^`]+)`")
_PATH = re.compile(
    r"(?<![\w/~.:$*@-])(?:\./)?(\.?[\w-]+(?:(?:/[\w.@-]*\w)+/?|/|(?:\.[\w-]+)*\.[A-Za-z]\w{0,7}))(?![\w/*])"
)
_MAKE = re.compile(r"(?:^|[ &;])make (?:-[jsk]\d* )*([A-Za-z][\w.-]*)(?= |$)")
_SCRIPT = re.compile(r"(?:^|[ &;])(?:npm|pnpm|yarn|bun) run ([A-Za-z][\w:-]*)(?= |$)")
# With any of these, a Makefile may have targets that it does not spell out.
_HIDDEN_TARGETS = re.compile(r"^(?:-?s?include |[^\s#:=]*[%$][^:=\n]*:(?!=)|\.DEFAULT *:|\$\(eval)", re.M)

_FORBIDDEN = re.compile(
    r"(?:\b(?:never|not|no|avoid|without|instead of|rather than)|n['’]t)\b((?:[^,;:.!?]|\.\w)+)", re.I
)
_EMPHASIS = whole_terms("always never remember please must going forward future make sure ever")
_SAME_STATEMENT, _SAME_ACT = 0.8, 0.6  # shares of terms


class _Statement(NamedTuple):
    """A sentence's terms: its words, its numbers, and those of either that stand under a negation."""

    words: frozenset[str]
    numbers: frozenset[str]
    forbidden: frozenset[str]

    @classmethod
    def of(cls, sentence: str) -> "_Statement":
        terms, forbidden = (
            whole_terms(text) - _EMPHASIS for text in (sentence, " ".join(_FORBIDDEN.findall(sentence)))
        )
        numbers = frozenset(term for term in terms if term[0].isdigit())
        return cls(terms - numbers, numbers, forbidden)

    def is_in(self, other: "_Statement") -> bool:
        """A long sentence may have a few words by chance."""
        size = len(self.words)
        return size > 1 and len(other.words) <= 3 * size + 4 and overlap(self.words, other.words) >= _SAME_STATEMENT

    def differs_from(self, other: "_Statement") -> bool:
        """Whether one forbids what the other asks for, or they give different numbers."""
        has_other_numbers = bool(self.numbers - other.numbers and other.numbers - self.numbers)
        pairs = (self, other), (other, self)
        return has_other_numbers or any(overlap(a.forbidden, b.words - b.forbidden) >= _SAME_ACT for a, b in pairs)


class Gone(NamedTuple):
    """What a line names that is no longer there, and whether that is all that it names."""

    names: list[str]
    is_all: bool


class Checkout:
    """`loaded` has the instruction files that the reader's host gives it anyway."""

    def __init__(self, repository: Repository | None, loaded: Mapping[Path, str]) -> None:
        self.repository, self._loaded = repository, loaded

    def inputs(self) -> list[Path]:
        """The files whose change may change an answer."""
        if not self.repository:
            return list(self._loaded)
        own = (self.repository.top / name for name in (*_INSTRUCTION_FILES, *_MAKEFILES, *_PACKAGE_FILES))
        return [*self._loaded, *own, *self.repository.state_files()]

    def read(self, name: str) -> str:
        """A file of the checkout, or "". A link out of it is not followed, since a model may be sent this."""
        with suppress(OSError, RuntimeError):
            if self.repository and (path := (self.repository.top / name).resolve()).is_relative_to(self.repository.top):
                return decode(path.read_bytes()) if path.is_file() and path.stat().st_size <= _MOST_BYTES else ""
        return ""

    @cached_property
    def instructions(self) -> dict[str, str]:
        """The repository's own instruction files, by name, whichever host they are for."""
        return {name: text for name in _INSTRUCTION_FILES if (text := self.read(name)).strip()}

    def is_loaded(self, name: str) -> bool:
        """Whether the reader is given this one of `instructions`, under any name."""
        start = self.instructions.get(name, "").strip()
        own = self.repository.top / name if self.repository else None
        return bool(start) and any(
            text and (path == own or text.strip() == start) for path, text in self._loaded.items()
        )

    def is_known(self, text: str) -> bool:
        statements = map(_Statement.of, all_sentences(text))
        return bool(self._known) and all(any(map(each.is_in, self._known)) for each in statements)

    def is_known_command(self, command: str) -> bool:
        return any(re.search(rf"(?<![\w-]){re.escape(command)}(?![\w:-])", text) for text in self._loaded.values())

    def is_denied(self, text: str) -> bool:
        statements = map(_Statement.of, all_sentences(text) if self._binding else ())
        return any(each.is_in(rule) and each.differs_from(rule) for each in statements for rule in self._binding)

    def objection(self, text: str, gone: Gone) -> str:
        """Why a line must be left out, in a sentence, or ""."""
        if gone.is_all:
            return f"What it names is gone from the repository: {', '.join(gone.names)}."
        if self.is_denied(text):
            return "An instruction file says otherwise."
        return HOST_LOADS_IT if self.is_known(text) else ""

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, text, re.I) for text in (*self.instructions.values(), *self._loaded.values()))

    def gone(self, text: str, said_at: float) -> Gone:
        """A path that was deleted before the line was said is named on purpose, as in an account of a move."""
        if not self.repository:
            return Gone([], False)
        paths = {path.rstrip("/") for path in _PATH.findall(text)}
        deleted = [path for path, at in self.repository.deletions(paths).items() if at + 1 > said_at]
        commands = {name: is_there for span in _CODE_SPAN.findall(text) for name, is_there in self._commands_in(span)}
        names = [*sorted(deleted), *(name for name, is_there in commands.items() if not is_there)]
        return Gone(names, bool(names) and not (any(commands.values()) or any(map(self.repository.has, paths))))

    def _commands_in(self, span: str) -> Iterator[tuple[str, bool]]:
        """Each target or script that is run, and whether it may be there. A line need not say from which folder."""
        for target in _MAKE.findall(span):
            makefiles = self._manifests(_MAKEFILES)
            rule = re.compile(rf"^(?:[^\s#:=][^:=\n]* )?{re.escape(target)}(?: [^:=\n]*)?:(?!=)", re.M)
            yield f"make {target}", not makefiles or any(rule.search(t) or _HIDDEN_TARGETS.search(t) for t in makefiles)
        for script in _SCRIPT.findall(span):
            packages = self._manifests(_PACKAGE_FILES)
            is_program = self.repository and (self.repository.top / "node_modules" / ".bin" / script).exists()
            yield f"run {script}", not packages or bool(is_program) or any(_may_run(each, script) for each in packages)

    def _manifests(self, names: Iterable[str]) -> list[str]:
        """The text of every such file. It is empty if that is not known."""
        files = self.repository.files if self.repository else frozenset()
        paths = {*names, *(path for path in files if posixpath.basename(path) in names)} if files else set()
        return list(filter(None, map(self.read, paths))) if len(paths) <= _MOST_MANIFESTS else []

    @cached_property
    def _known(self) -> list[_Statement]:
        return _statements(self._loaded.values())

    @cached_property
    def _binding(self) -> list[_Statement]:
        return _statements({*self.instructions.values(), *self._loaded.values()})


def _statements(texts: Iterable[str]) -> list[_Statement]:
    """A sentence may be wrapped over lines. A list item, a heading or a row of a table starts anew."""
    unwrapped = (re.sub(r"(?<=[\w,`)]) *\r?\n *(?=[a-z(`])(?!```)", " ", text) for text in texts)
    return [_Statement.of(sentence) for text in unwrapped for sentence in all_sentences(text)]


def _may_run(package: str, name: str) -> bool:
    with suppress(ValueError, AttributeError, TypeError, RecursionError):
        fields = json.loads(package)
        dependencies = " ".join(key for part in ("dependencies", "devDependencies") for key in fields.get(part, ()))
        return name in fields.get("scripts", ()) or name in re.split(r"[ /@]", dependencies)
    return True
