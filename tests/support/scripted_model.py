"""A model for tests of the pipeline, which gives the notes and verdicts that it is told to."""

import json
import re


def stage_of(prompt):
    if "<session>" in prompt:
        return "map"
    return "merge" if '{"repeats"' in prompt else "brief"


def numbered(prompt):
    """The numbered entries of a merge or brief prompt: number, label and text."""
    return [(int(n), label, text) for n, label, text in re.findall(r"^(\d+)\*? \((.*?)\) (.*)$", prompt, re.M)]


class ScriptedModel:
    """Each of `notes` is a kind, a text and a quotation, and is given whenever the prompt has the quotation.

    `replaced` and `repeats` are pairs of texts. The briefing that it writes has one line for each entry, as it stands.
    """

    def __init__(self, *notes, replaced=(), repeats=()):
        self.notes, self.replaced, self.repeats = list(notes), list(replaced), list(repeats)
        self.prompts = []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        return json.dumps(getattr(self, stage_of(prompt))(prompt))

    def asked(self, stage):
        return [prompt for prompt in self.prompts if stage_of(prompt) == stage]

    def map(self, prompt):
        return {
            "notes": [
                {"quote": quote, "kind": kind, "text": text} for kind, text, quote in self.notes if quote in prompt
            ]
        }

    def merge(self, prompt):
        numbers = {text.strip("“”"): number for number, _, text in numbered(prompt)}

        def present(pairs):
            return [(numbers[first], numbers[second]) for first, second in pairs if {first, second} <= numbers.keys()]

        return {
            "repeats": [{"keep": keep, "same": [same]} for keep, same in present(self.repeats)],
            "replaced": [{"old": old, "by": new} for old, new in present(self.replaced)],
        }

    def brief(self, prompt):
        more = {"known_from": ""} if '"known_from"' in prompt else {}  # Claude Code holds a reply to the schema.
        lines = ({"notes": [n], "kind": label.split(",")[0], "text": text} for n, label, text in numbered(prompt))
        return {"lines": [line | more for line in lines]}
