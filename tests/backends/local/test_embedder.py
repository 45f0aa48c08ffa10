"""The quick ways to embed and to match tokens give what the plain ways do."""

import os
import threading

import numpy as np
import pytest

from afterword import Item
from afterword._backend.contract import MaintenanceRun
from afterword.backends.local.search.embedder import Embedder, Embedding

from support.helpers import backend_of


@pytest.mark.parametrize(("dimensions", "query_tokens"), [(384, 1), (384, 254), (100, 9)])
def test_a_query_token_gets_the_similarity_of_each_passages_closest_token(dimensions, query_tokens):
    chance = np.random.default_rng(0)
    query, *passages = (
        Embedding(np.zeros(dimensions, np.float32), chance.standard_normal((count, dimensions), np.float32))
        for count in (query_tokens, 1, 40, 7)
    )
    expected = [(np.sign(each.tokens) @ query.tokens.T).max(axis=0) for each in passages]
    signs = [each.packed_signs() for each in passages]
    matches = query.token_matches([signs[0], b"", *signs[1:]])  # One is not embedded yet.
    assert matches[[0, 2, 3]] == pytest.approx(expected / np.abs(query.tokens).sum(axis=1), abs=0.005)


@pytest.mark.slow
def test_a_backlog_takes_more_cores_only_if_a_caller_waits(opened, monkeypatch):
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "Xenova/all-MiniLM-L6-v2")
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    threads, run, outcomes = set(), Embedder._run, {}
    monkeypatch.setattr(Embedder, "_run", lambda *given: threads.add(threading.get_ident()) or run(*given))
    for is_awaited in (True, False):
        memory = opened(background=False, project=str(is_awaited))
        memory.retain_many(Item(f"Gasket {n} leaked{' again' * (n % 20)}.", "user") for n in range(120))
        memory.deliver()
        threads.clear()
        assert backend_of(memory).update_index(MaintenanceRun(is_explicit=is_awaited))
        outcomes[len(threads)] = [(hit.text, hit.score) for hit in memory.recall("a seal that drips")]
        assert len(threads) == (2 if is_awaited else 1)
    assert outcomes[1] == outcomes[2] != []
