"""Embeds the passages that have no vector yet."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from afterword._backend.arguments import MaintenanceRun
from afterword.backends.local.models.embedder_loader import EmbedderLoader
from afterword.backends.local.search.plain_text import plain_text
from afterword.backends.local.store import Store

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedder

_BATCH = 128


class EmbeddingBacklog:
    def __init__(self, store: Store, loader: EmbedderLoader) -> None:
        self._store, self._loader = store, loader
        self._lock = threading.Lock()
        self._done_up_to = 0  # No passage up to this id needs embedding, so later scans start here.

    def count(self) -> int:
        return self._store.passages.count_without_vector(self._loader.name, after=self._done_up_to)

    def exceeds(self, count: int) -> bool:
        """Whether more than `count` passages are waiting."""
        passages = self._store.passages
        return passages.count_without_vector(self._loader.name, after=self._done_up_to, most=count + 1) > count

    def embed_all(self, run: MaintenanceRun) -> bool:
        """Return False if the run had to stop early. Without a model there is nothing to do, which counts as done."""
        done = total = 0
        while not self._loader.is_disabled and self.exceeds(0):
            if run.must_stop:
                return False
            embedder = self._loader.get()
            if not embedder:
                break
            total = total or self.count()
            run.progress("Embedding", done, total)
            with self._lock:
                self._embed(embedder, self._next(_BATCH))
            done += _BATCH
        return True

    def embed_if_few(self, embedder: Embedder, most: int) -> None:
        """Embed the waiting passages if there are at most `most`.

        A search calls this first, so that what was just stored can be found by meaning too.
        """
        if self._lock.acquire(blocking=False):
            try:
                waiting = self._next(most + 1)
                if len(waiting) <= most:
                    self._embed(embedder, waiting)
            finally:
                self._lock.release()

    def _next(self, limit: int) -> dict[int, str]:
        passages = self._store.passages
        with self._store.transaction(write=False):
            texts = passages.texts_without_vector(self._loader.name, after=self._done_up_to, limit=limit)
            self._done_up_to = min(texts) - 1 if texts else passages.latest_changes().passages
        return texts

    def _embed(self, embedder: Embedder, texts: Mapping[int, str]) -> None:
        if not texts:
            return
        embeddings = embedder.embed([plain_text(text) for text in texts.values()])
        with self._store.transaction():
            for id, embedding in zip(texts, embeddings, strict=True):
                vector, signs = embedding.packed_vector(), embedding.packed_signs()
                self._store.passages.add_vector(id, self._loader.name, vector, signs)
