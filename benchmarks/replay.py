"""A model that replays replies from files, for measuring with one that cannot be run here."""

import hashlib
from collections import Counter
from pathlib import Path

_EMPTY = '{"notes": [], "repeats": [], "replaced": [], "lines": []}'
_STAGES = {"<session>": "map", '{"repeats"': "merge", '{"lines"': "brief"}


class Replay:
    """A prompt with no reply yet is saved in the folder as NAME.prompt.txt, and is answered with nothing.

    Have a model answer each into NAME.reply.txt, and run again. A stage's prompts are saved only once the stages before
    it are answered, since they depend on those answers.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.calls: Counter[str] = Counter()
        self.characters = 0
        self.unanswered: Counter[str] = Counter()

    def __call__(self, prompt: str) -> str:
        stage = next(name for mark, name in _STAGES.items() if mark in prompt[:300] + prompt[-300:])
        self.calls[stage] += 1
        self.characters += len(prompt)
        if not self._folder:
            return _EMPTY
        name = f"{stage}-{hashlib.sha256(prompt.encode()).hexdigest()[:12]}"
        if (reply := self._folder / f"{name}.reply.txt").exists():
            return reply.read_text(encoding="utf-8")
        if self.unanswered.keys() <= {stage}:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{name}.prompt.txt").write_text(prompt, encoding="utf-8")
            self.unanswered[stage] += 1
        return _EMPTY
