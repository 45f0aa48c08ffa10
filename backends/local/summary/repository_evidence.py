"""What a model is shown of the repository when it writes the briefing, so that it can leave out what is outdated."""

import re
from collections.abc import Callable, Iterable, Sequence

from afterword._system.cached import cached_property
from afterword._text.sanitize import Sanitizer
from afterword._text.sentences import overlap
from afterword._text.strings import one_line, printable, shorten
from afterword._text.terms import whole_terms
from afterword.backends.local.summary.checkout import Checkout
from afterword.backends.local.summary.markdown import plain

_README_NAMES = ("README.md", "README.rst", "README.txt", "README", "readme.md", "Readme.md")
_README_CHARS, _LINE_CHARS, _MOST_FOLDERS = 1200, 400, 80
# A flag, or a name with an underscore or an inner capital. An ordinary word would be found anywhere.
_IDENTIFIER = re.compile(
    r"(?<![\w/.-])(?:--([a-z]+(?:-[a-z]+)+)|([A-Za-z]\w*(?:[A-Za-z]_[A-Za-z]|[a-z][A-Z])\w*))(?![\w*])"
)
_PROSE = (".md", ".rst", ".txt", ".jsonl")


class RepositoryEvidence:
    """`commits` are lines about the latest commits that memory holds, newest first."""

    def __init__(self, checkout: Checkout, sanitizer: Sanitizer, commits: Sequence[str]) -> None:
        self._checkout, self._clean, self._commits = checkout, sanitizer.clean, commits

    @cached_property
    def instructions(self) -> dict[str, str]:
        return {name: self._clean(text) for name, text in self._checkout.instructions.items()}

    @cached_property
    def readme(self) -> str:
        """Its opening, which mostly says what the project is."""
        text = next(filter(None, map(self._checkout.read, _README_NAMES)), "")
        prose = re.sub(r"(?s)```.*?```|<[^<>]*>|\[?!\[[^\]]*\]\([^)]*\)(?:\]\([^)]*\))?", " ", self._clean(text))
        return plain(printable(prose), _README_CHARS)

    def missing_names(self, texts: Iterable[str]) -> set[str]:
        """The identifiers of these texts that no source file has now. Docs do not count: old names live on there."""
        names, repository = {name for text in texts for name in names_in(text)}, self._checkout.repository
        if not (names and repository):
            return set()
        found = repository.git("grep", "-I", "-F", "-w", "-o", "-z", "-f", "-", stdin="\n".join(sorted(names)))
        matches = (line.split("\0") for line in (found or "").splitlines())
        present = {match[-1] for match in matches if not match[0].endswith(_PROSE)}
        return {name for name in names if not any(name in each for each in present)} if present else set()

    def render(self, subject: str, tokens: int, count: Callable[[str], int]) -> str:
        """Where not all fits, the lines that have most in common with the `subject` are kept, in their order."""
        parts = {f"Instruction file {name}": text.splitlines() for name, text in self.instructions.items()}
        parts |= {"Latest commits, newest first": list(self._commits), "Folders": self._folders()}
        lines = [(title, shorten(one_line(printable(line)), _LINE_CHARS)) for title in parts for line in parts[title]]
        lines = [(title, line.replace("</", "<\\/")) for title, line in lines if whole_terms(line)]
        words, kept = whole_terms(subject), set()
        tokens -= count("\n".join(parts)) + 4 * len(parts)
        for index in sorted(range(len(lines)), key=lambda index: -_closeness(lines[index][1], words)):
            if (tokens := tokens - count(lines[index][1]) - 1) < 0:
                break
            kept.add(index)
        shown = {
            title: [line for index, (own, line) in enumerate(lines) if own == title and index in kept]
            for title in parts
        }
        return "".join(f"[{title}]\n" + "\n".join(own) + "\n" for title, own in shown.items() if own)

    def _folders(self) -> list[str]:
        files = self._checkout.repository.files if self._checkout.repository else ()
        folders = sorted({"/".join(path.split("/")[:-1][:2]) for path in files} - {""})
        return [self._clean(f"{folder}/") for folder in folders] if len(folders) <= _MOST_FOLDERS else []


def names_in(text: str) -> list[str]:
    return [flag or name for flag, name in _IDENTIFIER.findall(text)]


def _closeness(line: str, words: frozenset[str]) -> float:
    own = whole_terms(line)
    return overlap(own, words) * min(len(own), 6)
