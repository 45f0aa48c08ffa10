"""How fast local recall and ingest are, against mem0 and as the store grows."""

import json
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from corpora import history, projects, sample_questions
from harness import in_fresh_process, peak_megabytes, percentile, report, scratch, timed

from afterword import Item, Memory

from support.helpers import backend_of

UNRELATED = (Path(__file__).parent / "unrelated.txt").read_text().splitlines()


def throughput(data: Path) -> None:
    turns, questions = history(data, 6000), sample_questions(data, 200)
    with scratch(), Memory.open() as memory:
        ingest = timed(fill, memory, turns) / len(turns)
        recall = percentile(timed(memory.recall, question) for question in questions)
    report("Afterword", f"ingest {ingest:.1f} ms an item; recall p50 {recall:.1f} ms")
    for project in projects(data):
        with scratch() as root, Memory.open(background=False) as memory:
            files = project.unpack(root)
            first, again = (timed(memory.consolidate, files, one_project=True) / 1000 for _ in range(2))
        report(f"Consolidating {project.name}, with no model", f"{first:.1f} s; unchanged {again:.2f} s")


def against_peers(data: Path) -> None:
    """Short turns spread a change in the machine's pace over both sides, but leave each with colder caches."""
    from recall_quality import peer_python

    turns, questions = history(data, 6000), sample_questions(data, 400)
    command = [peer_python(), "-P", Path(__file__).with_name("peer.py")]
    with scratch(), Memory.open() as memory, Popen(command, stdin=PIPE, stdout=PIPE, text=True) as peer:

        def time_peer(name: str, arguments: list[Any]) -> list[float]:
            print(json.dumps([name, arguments]), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        texts = [f"{turn['speaker']}: {turn['text']}" for turn in turns]
        (first_half,) = time_peer("add", [texts[:3000]])
        ingest = timed(fill, memory, turns) / len(turns)
        their_ingest = (first_half + time_peer("add", [texts[3000:]])[0]) / len(turns)
        _compare("Ingest, an item", ingest, their_ingest)
        for batch, at_a_time in ((questions[:200], 200), (questions[200:], 20)):
            ours, theirs = [], []
            for start in range(0, len(batch), at_a_time):
                ours += [timed(memory.recall, question) for question in batch[start : start + at_a_time]]
                theirs += time_peer("search", batch[start : start + at_a_time])
            _compare(f"Recall p50, {at_a_time} questions at a time", percentile(ours), percentile(theirs))


def _compare(label: str, ours: float, theirs: float) -> None:
    report(f"{label}: Afterword; mem0", f"{ours:.1f} ms; {theirs:.1f} ms (faster by {theirs / ours:.1f} times)")


def at_scale(data: Path) -> None:
    turns, filled = history(data, 100_000), 0
    with scratch() as root:
        for size in (10_000, 100_000):
            with Memory.open() as memory:
                ingest = timed(fill, memory, turns[filled:size]) / (size - filled)
            disk, filled = (root / "home/local.db").stat().st_size / 1e6, size
            figures = in_fresh_process(measure_store, sample_questions(data, 300))
            report(f"{size:,} items", f"{figures}; ingest {ingest:.1f} ms an item; {disk:.0f} MB on disk")


def fill(memory: Memory, turns: list[dict[str, object]]) -> None:
    memory.retain_many(Item(**turn) for turn in turns)
    memory.flush(3600)


def measure_store(questions: list[str]) -> str:
    """The floor is the time to embed the query, plus the time to scan as many float32 vectors."""
    with Memory.open() as memory:
        first = timed(memory.recall, questions[0])
        backend = backend_of(memory)
        recall, peak = percentile(timed(memory.recall, question) for question in questions), peak_megabytes()
        index, embedder = backend._searcher._index, backend._embedder.get()
        noise = sum(bool(memory.recall(query)) for query in UNRELATED) / len(UNRELATED)
        # Timed separately: together, their threads would slow each other and make the floor too high.
        embedding = percentile(timed(embedder.embed, [question]) for question in questions)
        vectors = index._vectors[: index._vector_count].astype("float32")
        floor = embedding + percentile(timed(vectors.dot, vector) for vector in vectors[:300])
    return (
        f"p50 {recall:.1f} ms; floor {floor:.1f} ms ({recall / floor:.1f} times); first recall {first:.0f} ms;"
        f" {peak:.0f} MB at peak; unrelated queries with a hit {noise:.2f}"
    )
