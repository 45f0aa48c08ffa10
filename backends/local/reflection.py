"""Answer a question from recalled evidence, by map-reduce when the evidence exceeds the model's window."""

import re
from collections.abc import Iterator, Sequence

from afterword._errors import UnavailableError
from afterword._text.render import evidence_only, in_order_of_time, numbered
from afterword._text.sentences import overlap, split
from afterword._text.strings import shorten_middle
from afterword._text.terms import terms
from afterword._types import Answer, Hit
from afterword.backends.local.models.llm import BudgetedModel
from afterword.backends.local.summary import prompts

_CITATION = re.compile(r"\[(\d{1,4}(?:, ?\d{1,4})*)\]")
# The share of an answer's terms that must occur in the question or in the evidence that it cites.
_LEAST_SHARED_TERMS = 0.4


def reflect(question: str, hits: Sequence[Hit], budgeted: BudgetedModel | None) -> Answer:
    if not budgeted or not hits:
        return evidence_only(hits)
    model = budgeted.model
    evidence = in_order_of_time(hits)
    try:
        text = budgeted.fitted(lambda: _reduced(question, numbered(evidence).splitlines(), budgeted))
    except UnavailableError as error:
        return evidence_only(hits, f"The language model failed ({str(error).rstrip('.')})")
    cited = [number for number in dict.fromkeys(_numbers(text)) if 1 <= number <= len(evidence)]
    known = frozenset(terms(question + numbered([evidence[number - 1] for number in cited])))
    if not cited or overlap(frozenset(terms(_CITATION.sub("", text))), known) < _LEAST_SHARED_TERMS:
        return evidence_only(hits, f"{model.name} gave no answer that the evidence supports")

    def renumber(citation: re.Match[str]) -> str:
        return "".join(f"[{cited.index(number) + 1}]" for number in _numbers(citation[0]) if number in cited)

    return Answer(_CITATION.sub(renumber, text), [evidence[number - 1] for number in cited])


def _reduced(question: str, lines: list[str], budgeted: BudgetedModel) -> str:
    """Answer from each batch of evidence, and then from those partial answers, until one answer is left.

    Partial answers keep their citations. Each is cut to a third of the budget, so every round has fewer batches.
    """
    model = budgeted.model
    question = shorten_middle(question, model.prompt_tokens // 8)
    token_budget = model.prompt_tokens - model.count(prompts.fill("reflect", evidence="", question=question)) - 16
    while True:
        batches = split("\n".join(lines), token_budget, model.count)
        requests = [prompts.fill("reflect", evidence=batch, question=question) for batch in batches]
        replies = [budgeted.ask(request, None, str) for request in requests]
        answers = [reply for reply in replies if _CITATION.search(reply)]
        if len(answers) <= 1:
            return "".join(answers)
        lines = [split(" ".join(answer.split()), token_budget // 3, model.count)[0] for answer in answers]


def _numbers(text: str) -> Iterator[int]:
    return (int(number) for citation in _CITATION.findall(text) for number in citation.split(","))
