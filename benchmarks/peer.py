"""Run one peer on stores and questions from a JSON file. It runs in the peers' own environment, without Afterword."""

import json
import logging
import os
import re
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.update(MEM0_TELEMETRY="False", ANONYMIZED_TELEMETRY="False", DO_NOT_TRACK="1", ORT_DISABLE_TELEMETRY="1")

MODEL = "Xenova/all-MiniLM-L6-v2"
Search = Callable[[str], list[str]]
Texts = list[str]


def bm25(stop_words: list[str]) -> tuple[Callable[[Texts], None], Search]:
    db = sqlite3.connect(":memory:")
    db.execute("CREATE VIRTUAL TABLE turns USING fts5(text, tokenize = porter)")

    def search(query: str) -> list[str]:
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query.lower()) if word not in stop_words)
        rows = db.execute("SELECT text FROM turns WHERE turns MATCH ? ORDER BY rank LIMIT 10", (words or '""',))
        return [text for (text,) in rows]

    return lambda texts: db.executemany("INSERT INTO turns VALUES (?)", zip(texts, strict=True)).close(), search


def mem0_memory() -> Any:
    """No LLM, its default Qdrant store, and the same quantized MiniLM as Afterword's, on up to four cores."""
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from mem0 import Memory
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.intra_op_num_threads = min(os.cpu_count() or 1, 4)
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    class Embedder:
        def embed(self, text: str, action: str | None = None) -> Any:
            ids = np.array([tokenizer.encode(text).ids])
            mean = model.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0][
                0
            ].mean(0)
            return (mean / np.linalg.norm(mean)).tolist()

    folder, unused = tempfile.mkdtemp(dir=Path.home()), {"provider": "openai", "config": {"api_key": "never used"}}
    store = {"provider": "qdrant", "config": {"path": folder, "embedding_model_dims": 384, "on_disk": True}}
    memory = Memory.from_config(
        {"vector_store": store, "llm": unused, "embedder": unused, "history_db_path": f"{folder}/h.db"}
    )
    memory.embedding_model = Embedder()
    return memory


def mem0() -> tuple[Callable[[Texts], None], Search]:
    memory = mem0_memory()

    def add(texts: Texts) -> None:
        memory.add([{"role": "user", "content": text} for text in texts], user_id="u", infer=False)

    return add, lambda query: [
        hit["memory"] for hit in memory.search(query, top_k=10, filters={"user_id": "u"})["results"]
    ]


def mempalace(strategy: str) -> tuple[Callable[[Texts], None], Search]:
    """Its default, float MiniLM, put where Chroma looks for it."""
    from huggingface_hub import hf_hub_download
    from mempalace.palace import get_collection
    from mempalace.searcher import search_memories

    models = Path.home() / ".cache/chroma/onnx_models/all-MiniLM-L6-v2/onnx"
    if not models.exists():
        models.mkdir(parents=True)
        for name in (
            "onnx/model.onnx",
            "config.json",
            "special_tokens_map.json",
            "tokenizer_config.json",
            "tokenizer.json",
            "vocab.txt",
        ):
            (models / Path(name).name).symlink_to(hf_hub_download(MODEL, name))
    folder = tempfile.mkdtemp(dir=Path.home())
    drawers = get_collection(folder)

    def add(texts: Texts) -> None:
        places = [
            {"wing": "w", "room": "r", "source_file": f"turn-{number}", "chunk_index": 0}
            for number in range(len(texts))
        ]
        drawers.upsert(documents=texts, ids=[place["source_file"] for place in places], metadatas=places)

    return add, lambda query: [
        hit["text"] for hit in search_memories(query, folder, n_results=10, candidate_strategy=strategy)["results"]
    ]


def measure(name: str, job: dict[str, Any]) -> list[dict[str, Any]]:
    makers = {"BM25": lambda: bm25(job["stop_words"]), "mem0": mem0, "MemPalace": lambda: mempalace("union")}
    results = []
    for store in job["stores"]:
        add, search = makers[name]()
        started = time.perf_counter()
        add(store["texts"])
        result: dict[str, Any] = {"ingest_ms": (time.perf_counter() - started) * 1000, "hits": [], "ms": []}
        for question in store["questions"]:
            started = time.perf_counter()
            result["hits"].append(search(question))
            result["ms"].append((time.perf_counter() - started) * 1000)
        results.append(result)
    return results


def take_turns() -> None:
    """Time mem0 on request. Each line of input has a call's name and a list of arguments, and gets a list of times."""
    calls = dict(zip(("add", "search"), mem0(), strict=True))
    for name, arguments in map(json.loads, sys.stdin):
        times = []
        for argument in arguments:
            started = time.perf_counter()
            calls[name](argument)
            times.append((time.perf_counter() - started) * 1000)
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if sys.argv[1:]:
        exchange = Path(sys.argv[2])
        exchange.write_text(json.dumps(measure(sys.argv[1], json.loads(exchange.read_bytes()))))
    else:
        take_turns()
