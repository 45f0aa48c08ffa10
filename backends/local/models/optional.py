"""The search models, loaded on first use. One that cannot be had is reported, and search goes on without it."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from afterword._errors import UnavailableError
from afterword._text.strings import one_line, shorten
from afterword.backends.local.models import downloads

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedder
    from afterword.backends.local.models.reranker import Reranker

T = TypeVar("T")
log = logging.getLogger("afterword")


class OptionalModel(Generic[T]):
    """`files` lists each file that `load` takes, by the names that it may have."""

    def __init__(
        self, home: Path, name: str, files: Sequence[Sequence[str]], load: Callable[..., T], without: str
    ) -> None:
        self.name = name
        self._home, self._files, self._load, self._without = home, files, load, without
        self._model: T | None = None
        self._fault: str | None = None
        self._lock = threading.Lock()

    @property
    def is_disabled(self) -> bool:
        return self.name.lower() in ("none", "off")

    def get(self, *, download: bool = True, retry: bool = False) -> T | None:
        if self._model or self.is_disabled:
            return self._model
        try:
            paths = [
                downloads.fetch(self._home, self.name, names, download=download, retry=retry) for names in self._files
            ]
            with self._lock:
                self._model, self._fault = self._load(*paths), None
        except UnavailableError as error:
            self._report(str(error) if download else None)
        except Exception as error:  # noqa: BLE001 - ONNX Runtime and tokenizers raise plain Exceptions
            self._report(f"{self.name} does not load ({shorten(one_line(str(error)), 160)}). Choose another model.")
        return self._model

    @property
    def fault(self) -> str | None:
        """Why the model is missing, even if it was another process that found out."""
        cause = self._fault or downloads.last_failure(self._home, self.name, self._files[0])
        return f"{self._without}: {cause}" if cause and not self._model else None

    def _report(self, cause: str | None) -> None:
        if cause and cause != self._fault:
            self._fault = cause
            log.warning("%s", self.fault)


def embedding_model(home: Path, name: str) -> OptionalModel[Embedder]:
    files = [["onnx/model_quantized.onnx", "model.onnx", "onnx/model.onnx"], ["tokenizer.json"]]
    return OptionalModel(home, name, files, _load_embedder, "Searching by keywords only")


def reranking_model(home: Path, name: str) -> OptionalModel[Reranker]:
    files = [["model.safetensors"], ["tokenizer.json"], ["config.json"]]
    return OptionalModel(home, name, files, _load_reranker, "Searching without reranking")


# Cached, so that a swap, or a server with a `Memory` for each user, does not load a model again.
@lru_cache(maxsize=2)
def _load_embedder(weights: Path, tokenizer: Path) -> Embedder:
    # Merely importing ONNX Runtime would otherwise write a device id and start its maker's telemetry.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from afterword.backends.local.models.embedder import Embedder

    return Embedder(weights, tokenizer)


@lru_cache(maxsize=1)
def _load_reranker(weights: Path, tokenizer: Path, config: Path) -> Reranker:
    from afterword.backends.local.models.reranker import Reranker

    return Reranker(weights, tokenizer, config)
