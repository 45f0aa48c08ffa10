"""How fast local recall and ingest are, against mem0 and as the store grows."""

from pathlib import Path

from corpora import history, projects, sample_questions
from harness import in_fresh_process, peak_megabytes, percentile, report, scratch, timed

from afterword import Item, Memory

from support.helpers import backend_of

UNRELATED = (Path(__file__).parent / "unrelated.txt").read_text().splitlines()


def throughput(data: Path) -> None:
    _time_ours(history(data, 6000), sample_questions(data, 200))
    for project in projects(data):
        with scratch() as root, Memory.open(background=False) as memory:
            files = project.unpack(root)
            first, again = (timed(memory.consolidate, files, one_project=True) / 1000 for _ in range(2))
        report(f"Consolidating {project.name}, with no model", f"{first:.1f} s; unchanged {again:.2f} s")


def _time_ours(turns: list[dict[str, object]], questions: list[str]) -> tuple[float, float]:
    with scratch(), Memory.open() as memory:
        ingest = timed(fill, memory, turns) / len(turns)
        recall = percentile(timed(memory.recall, question) for question in questions)
    report("Afterword", f"ingest {ingest:.1f} ms an item; recall p50 {recall:.1f} ms")
    return ingest, recall


def against_peers(data: Path) -> None:
    from recall_quality import run_peer

    turns, questions = history(data, 6000), sample_questions(data, 200)
    ingest, recall = _time_ours(turns, questions)
    (peer,) = run_peer(
        "mem0", [{"texts": [f"{turn['speaker']}: {turn['text']}" for turn in turns], "questions": questions}]
    )
    their_ingest, their_recall = peer["ingest_ms"] / len(turns), percentile(peer["ms"])
    report("mem0", f"ingest {their_ingest:.1f} ms an item; recall p50 {their_recall:.1f} ms")
    report(
        "Afterword is faster by", f"ingest {their_ingest / ingest:.1f} times; recall {their_recall / recall:.1f} times"
    )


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
