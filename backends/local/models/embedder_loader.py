"""Loads the embedding model on first use. If that fails, the failure is reported and search uses keywords only."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._errors import UnavailableError
from afterword._text.strings import one_line, shorten
from afterword.backends.local.models import downloads

if TYPE_CHECKING:
    from afterword.backends.local.models.embedder import Embedder

log = logging.getLogger("afterword")

_WEIGHTS = ("onnx/model_quantized.onnx", "model.onnx", "onnx/model.onnx")  # the first that the model has is used
_TOKENIZER = ("tokenizer.json",)


class EmbedderLoader:
    def __init__(self, home: Path, name: str) -> None:
        self._home, self.name = home, name
        self._embedder: Embedder | None = None
        self._fault: str | None = None

    @classmethod
    def shared(cls, home: Path, name: str) -> EmbedderLoader:
        """One for all users, so that the model's files are looked up once, and a fault is reported once."""
        return _loaders.get((home, name)) or _loaders.setdefault((home, name), cls(home, name))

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
            with _loading:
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


_loaders: weakref.WeakValueDictionary[tuple[Path, str], EmbedderLoader] = weakref.WeakValueDictionary()
_loading = threading.Lock()  # Without it, users whose first searches come together would each load the model.


def _renew_lock_after_fork() -> None:
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock_after_fork)


# This is cached so that a swap, or another agent dir, does not load the model again.
@lru_cache(maxsize=2)
def _load(weights: Path, tokenizer: Path) -> Embedder:
    # Without this, merely importing ONNX Runtime writes a device id and starts its maker's telemetry.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from afterword.backends.local.models.embedder import Embedder

    return Embedder(weights, tokenizer)
