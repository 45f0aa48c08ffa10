"""Stored embeddings. Each is filed under its model's name, so two models are never mixed."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING

from afterword.backends.local.store import Store

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedder

_BATCH = 128
_WAITING = "p.scope IN (?, ?) AND NOT EXISTS (SELECT 1 FROM vectors WHERE passage = p.id AND model = ?)"


class Vectors:
    def __init__(self, store: Store, model: str) -> None:
        self._store, self._model = store, model
        self._lock = threading.Lock()
        self._done_up_to = 0

    def waiting(self) -> int:
        return int(
            self._store.db.value(f"SELECT count(*) FROM passages p WHERE {_WAITING}", *self._store.scopes, self._model)
        )

    def catch_up(self, embedder: Callable[[], Embedder | None], keep_going: Callable[[int], bool]) -> bool:
        """Embed the passages that lack a vector, and say whether all that can be done is done."""
        for done in count(step=_BATCH):
            if not keep_going(done):
                break
            with self._lock:
                if not self._next(1):
                    return True
            if not (model := embedder()):
                return True
            with self._lock:
                self._embed(model, self._next(_BATCH))
        return False

    def embed_if_few_wait(self, model: Embedder, most: int) -> None:
        """Before a search: a few fresh passages are quicker to embed than to do without."""
        if self._lock.acquire(blocking=False):
            try:
                if len(waiting := self._next(most + 1)) <= most:
                    self._embed(model, waiting)
            finally:
                self._lock.release()

    def signs(self, passages: Sequence[int]) -> list[bytes]:
        query = (
            "SELECT passage, signs FROM json_each(?) CROSS JOIN vectors v ON passage = value AND model = ?"
            " CROSS JOIN token_vectors t ON t.vector = v.seq"
        )
        found = dict(self._store.db.rows(query, json.dumps(passages), self._model))
        return [found.get(passage, b"") for passage in passages]

    def of_notes(self) -> list[tuple[str, bytes]]:
        """Each note's id, with the vector of its first passage."""
        query = (
            "SELECT r.id, v.vector FROM records r INDEXED BY records_kind CROSS JOIN passages p ON p.record = r.seq"
            " CROSS JOIN vectors v ON v.passage = p.id"
            " WHERE r.scope IN (?, ?) AND r.kind = 'note' AND p.start = 0 AND v.model = ?"
        )
        return self._store.db.rows(query, *self._store.scopes, self._model)

    def _next(self, most: int) -> list[tuple[int, str]]:
        db = self._store.db
        with db.transaction(write=False):
            rows = db.rows(
                "SELECT p.id, substr(text, start + 1, stop - start) FROM passages p NOT INDEXED"
                f" CROSS JOIN records r ON r.seq = p.record WHERE p.id > ? AND {_WAITING} ORDER BY p.id LIMIT ?",
                *(self._done_up_to, *self._store.scopes, self._model, most),
            )
            self._done_up_to = rows[0][0] - 1 if rows else db.value("SELECT max(id) FROM passages") or 0
        return rows

    def _embed(self, model: Embedder, passages: Sequence[tuple[int, str]]) -> None:
        if not passages:
            return
        embeddings = model.embed([text for _, text in passages])
        with self._store.db.transaction() as db:
            for (passage, _), embedding in zip(passages, embeddings, strict=True):
                added = db.execute(  # The passage may have been forgotten meanwhile.
                    "INSERT OR IGNORE INTO vectors (passage, model, vector) SELECT id, ?, ? FROM passages WHERE id = ?",
                    (self._model, embedding.packed_vector(), passage),
                )
                if added.rowcount:
                    db.execute("INSERT INTO token_vectors VALUES (?, ?)", (added.lastrowid, embedding.packed_signs()))
