"""Load the embedding model, and embed the passages that wait for it. This imports nothing heavy until it must."""

from __future__ import annotations

import logging
import os
import re
import threading
import weakref
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._backend.contract import MaintenanceRun
from afterword._errors import UnavailableError
from afterword._text.strings import one_line, shorten
from afterword.backends.local.models import downloads
from afterword.backends.local.store import Store

if TYPE_CHECKING:
    from afterword.backends.local.search.embedder import Embedder

log = logging.getLogger("afterword")

_WEIGHTS = ("onnx/model_quantized.onnx", "model.onnx", "onnx/model.onnx")  # the first that the model has is used
_TOKENIZER = ("tokenizer.json",)

_BATCH = 128

_LINK_TARGET = re.compile(r"\]\([^()\s]{1,400}\)")
_URL = re.compile(r"\bhttps?://([^/\s]+)\S*")
_FOLDERS = re.compile(r"(?<![\w.@~/-])[\w.@~-]*(?:/[\w.@~-]+)+/(?=[\w.-])")
# Hashes, times, line numbers and other long runs with digits, which take a token for every character or two.
_NUMBERS = re.compile(r"\b(?=[a-f-]{0,8}\d)[0-9a-f-]{7,}\b|\b\d[\d:.T+-]{7,}Z?|(?<=[a-z]):\d+(?:-\d+)?\b")
_MARKUP = re.compile(r"""[`*#|>_\[\]{}()<=\\/"~─-▟→—–]+|(?<!\w)[-+:;]+|(?<=\w)[-.](?=[A-Za-z])""")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")


class EmbedderLoader:
    """Loads the embedding model on first use. If that fails, the failure is reported and search uses keywords only."""

    def __init__(self, home: Path, name: str) -> None:
        self._home, self.name = home, name
        self._embedder: Embedder | None = None
        self._fault: str | None = None
        self._loading = threading.Lock()  # Otherwise users whose first searches come together would each load it.

    @classmethod
    def shared(cls, home: Path, name: str) -> EmbedderLoader:
        """Return the loader that all users share, so that the files are looked up, and a fault is reported, once."""
        return _loaders.setdefault((home, name, os.getpid()), cls(home, name))

    @property
    def is_disabled(self) -> bool:
        return self.name.lower() in ("none", "off")

    @property
    def fault(self) -> str | None:
        """Why the model is unavailable. This includes a download that failed in another process."""
        cause = self._fault or downloads.last_failure(self._home, self.name, _WEIGHTS)
        return f"Searching by keywords only: {cause}" if cause and not self._embedder else None

    def get(self, *, download: bool = True, retry: bool = False) -> Embedder | None:
        if self._embedder or self.is_disabled:
            return self._embedder
        try:
            weights = downloads.fetch(self._home, self.name, _WEIGHTS, download=download, retry=retry)
            tokenizer = downloads.fetch(self._home, self.name, _TOKENIZER, download=download, retry=retry)
            with self._loading:
                self._embedder, self._fault = _load(weights, tokenizer), None
        except UnavailableError as error:
            if download:
                self._report(str(error))
        except Exception as error:  # noqa: BLE001 - ONNX Runtime and tokenizers raise plain Exceptions
            self._report(f"{self.name} does not load ({shorten(one_line(str(error)), 160)}). Choose another model.")
        return self._embedder

    def _report(self, cause: str) -> None:
        if cause != self._fault:
            self._fault = cause
            log.warning("%s", self.fault)


# The key has the process id, because a forked child must not use a lock that one of its parent's threads held.
_loaders: weakref.WeakValueDictionary[tuple[Path, str, int], EmbedderLoader] = weakref.WeakValueDictionary()


# This is cached so that a swap, or another agent dir, does not load the model again.
@lru_cache(maxsize=2)
def _load(weights: Path, tokenizer: Path) -> Embedder:
    # Without this, merely importing ONNX Runtime writes a device id and starts its maker's telemetry.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from afterword.backends.local.search.embedder import Embedder

    return Embedder(weights, tokenizer)


class EmbeddingBacklog:
    """The passages of one project that have no vector yet."""

    def __init__(self, store: Store, loader: EmbedderLoader) -> None:
        self._store, self._loader = store, loader
        self._lock = threading.Lock()
        self._done_up_to = 0  # No passage up to this id needs embedding, so later scans start here.
        self._awaiting: set[int] = set()  # the threads whose callers wait, for whom any run hurries

    def count(self) -> int:
        return self._store.passages.count_without_vector(self._loader.name, after=self._done_up_to)

    def exceeds(self, count: int) -> bool:
        """Whether more than `count` passages are waiting."""
        passages = self._store.passages
        return passages.count_without_vector(self._loader.name, after=self._done_up_to, most=count + 1) > count

    def embed_all(self, run: MaintenanceRun) -> bool:
        """Return False if the run had to stop early. Without a model there is nothing to do, which counts as done."""
        if run.is_explicit:
            self._awaiting.add(threading.get_ident())
        try:
            return self._embed_all(run)
        finally:
            self._awaiting.discard(threading.get_ident())

    def _embed_all(self, run: MaintenanceRun) -> bool:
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
                self._embed(embedder, self._next(_BATCH), is_awaited=bool(self._awaiting))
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
                    self._embed(embedder, waiting, is_awaited=True)
            finally:
                self._lock.release()

    def _next(self, limit: int) -> dict[int, str]:
        passages = self._store.passages
        with self._store.transaction(write=False):
            texts = passages.texts_without_vector(self._loader.name, after=self._done_up_to, limit=limit)
            self._done_up_to = min(texts) - 1 if texts else passages.latest_changes().passages
        return texts

    def _embed(self, embedder: Embedder, texts: Mapping[int, str], *, is_awaited: bool) -> None:
        if not texts:
            return
        embeddings = embedder.embed([plain_text(text) for text in texts.values()], is_awaited=is_awaited)
        with self._store.transaction():
            for id, embedding in zip(texts, embeddings, strict=True):
                vector, signs = embedding.packed_vector(), embedding.packed_signs()
                self._store.passages.add_vector(id, self._loader.name, vector, signs)


def plain_text(text: str) -> str:
    """Take out what costs the embedding model time and gives it no meaning. Keywords still find all of it."""
    plain = _FOLDERS.sub("", _URL.sub(r"\1", _LINK_TARGET.sub("", text)))
    plain = _CAMEL_CASE.sub(" ", _MARKUP.sub(" ", _NUMBERS.sub("", plain)))
    return " ".join(plain.split()) or text
