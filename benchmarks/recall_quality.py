"""Retrieval recall: how often the evidence is among the first ten hits."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from corpora import Conversation, coding_sessions, holds, locomo
from harness import CACHE, afterword, percentile, report, scratch, timed

from afterword import Item, Memory
from afterword.transcripts import read_transcript

from support.hindsight_server import separate_environment

PEERS = ("BM25", "mem0", "MemPalace")
UNRELATED = (Path(__file__).parent / "unrelated.txt").read_text().splitlines()


def ours(data: Path, budgets: Sequence[Any] = ("low", "mid", "high")) -> None:
    conversations = locomo(data)
    refs: dict[str, list[list[set[str | None]]]] = {budget: [] for budget in budgets}
    facts: dict[str, list[bool]] = {budget: [] for budget in budgets}
    noise: dict[str, list[bool]] = {budget: [] for budget in budgets}
    times: dict[str, list[float]] = {budget: [] for budget in budgets}

    def ask_unrelated(memory: Memory, budget: Any) -> None:
        noise[budget] += [bool(memory.recall(query, budget=budget)) for query in UNRELATED]

    for conversation in conversations:
        with scratch(), Memory.open() as memory:
            memory.retain_many(Item(**turn) for turn in conversation.turns)
            memory.flush(600)
            for budget in budgets:
                refs[budget].append(
                    [{hit.ref for hit in memory.recall(text, budget=budget)} for text, _ in conversation.questions]
                )
                times[budget] += [timed(memory.recall, text, budget=budget) for text, _ in conversation.questions[:5]]
                ask_unrelated(memory, budget)
    for path, labelled in coding_sessions(data):
        with scratch(), Memory.open() as memory:
            afterword("--project", ".", "consolidate", path)
            memory.flush(600)
            for budget in budgets:
                facts[budget] += [
                    holds(fact, [hit.text[:600] for hit in memory.recall(fact["question"], budget=budget)])
                    for fact in labelled
                ]
                ask_unrelated(memory, budget)
    for budget in budgets:
        rest = f"unrelated queries with a hit {mean(noise[budget]):.3f}; p50 {percentile(times[budget]):.1f} ms"
        report(
            f"Afterword, {budget}", f"{_halves(conversations, refs[budget])}; coding {mean(facts[budget]):.2f}; {rest}"
        )


def peers(data: Path) -> None:
    """A peer has no field for a speaker, so it gets `Name: text`. Coding sessions come cut into passages like ours."""
    conversations, sessions = locomo(data), coding_sessions(data)
    from afterword._text.sentences import split  # Here, so that `quality` runs on earlier commits too.

    labelled = [{f"{turn['speaker']}: {turn['text']}": turn["ref"] for turn in each.turns} for each in conversations]
    stores = [
        {"texts": list(texts), "questions": [text for text, _ in each.questions]}
        for texts, each in zip(labelled, conversations, strict=True)
    ]
    for path, facts in sessions:
        texts = [
            piece
            for message in read_transcript(path).messages
            if message.role != "tool"
            for piece in split(message.text, 600)
        ]
        stores.append({"texts": texts, "questions": [fact["question"] for fact in facts]})
    for name in PEERS:
        results = run_peer(name, stores)
        refs = [
            [{ref.get(text) for text in hits} for hits in result["hits"]]
            for ref, result in zip(labelled, results, strict=False)
        ]
        found = [
            holds(fact, hits)
            for (_, facts), result in zip(sessions, results[len(labelled) :], strict=True)
            for fact, hits in zip(facts, result["hits"], strict=True)
        ]
        report(name, f"{_halves(conversations, refs)}; coding {mean(found):.2f}")


def peer_python() -> Path:
    packages = "mem0ai==2.2.1", "mempalace==3.11.*", "tokenizers<1", "onnxruntime", "fastapi", "uvicorn"
    return separate_environment(CACHE / "peers-2", *packages) / "python"


def run_peer(name: str, stores: Sequence[dict[str, list[str]]]) -> Any:
    from afterword._text.terms import STOP_WORDS

    python = peer_python()
    with scratch() as root:
        (root / "job.json").write_text(json.dumps({"stores": stores, "stop_words": sorted(STOP_WORDS)}))
        subprocess.run([python, "-P", Path(__file__).parent / "peer.py", name, root / "job.json"], check=True)
        return json.loads((root / "job.json").read_bytes())


def _halves(conversations: Sequence[Conversation], found: Sequence[Sequence[set[str | None]]]) -> str:
    shares = [
        [len(evidence & refs) / len(evidence) for (_, evidence), refs in zip(each.questions, answers, strict=True)]
        for each, answers in zip(conversations, found, strict=True)
    ]
    first, last, whole = (mean(share for each in part for share in each) for part in (shares[:5], shares[5:], shares))
    return f"LoCoMo {whole:.3f} (first five {first:.3f}, last five {last:.3f}, {sum(map(len, shares)):,} questions)"
