"""A GGUF file, run by llama.cpp in this process."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from afterword._errors import ConfigError
from afterword.backends.local.models.llm import LanguageModel, Schema
from afterword.backends.local.settings import LocalSettings

_ALL_LAYERS = -1  # A build without GPU support ignores this.


class _Weights:
    """One loaded file, which all the users of a process share. llama.cpp answers one call at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.llama: Any = None


_loaded: "weakref.WeakValueDictionary[tuple[Path, int], _Weights]" = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loaded.clear)


class LlamaModel(LanguageModel):
    def __init__(self, name: str, locate: Callable[[], Path], settings: LocalSettings) -> None:
        super().__init__(name, settings)
        self._locate = cache(locate)

    @property
    def window(self) -> int:
        with self._weights.lock:
            metadata = self._llama.metadata
        trained = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        return min(super().window, max(int(trained), 1024)) if trained else super().window

    def count(self, text: str) -> int:
        with self._weights.lock:
            return len(self._llama.tokenize(text.encode(), add_bos=False))

    def check_installed(self) -> None:
        if not find_spec("llama_cpp"):
            raise ConfigError("A GGUF model needs llama-cpp-python. Install Afterword's `llama` extra.")

    @cached_property
    def _weights(self) -> _Weights:
        self.check_installed()
        return _loaded.setdefault((self._locate(), super().window), _Weights())

    @property
    def _llama(self) -> Any:
        """Hold the lock of the weights while using this."""
        if self._weights.llama is None:
            self._weights.llama = self._load()
        return self._weights.llama

    def _load(self) -> Any:
        from llama_cpp import Llama

        path = self._locate()
        failure = None
        for layers in (_ALL_LAYERS, 0):  # A model that is too large for the GPU may still fit in main memory.
            try:
                return Llama(str(path), n_ctx=super().window, n_gpu_layers=layers, seed=0, verbose=False)
            except ValueError as error:
                failure = error
        raise ConfigError(f"llama.cpp cannot load {path}. Check that it is a whole GGUF file.") from failure

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        with self._weights.lock:
            reply = self._llama.create_chat_completion(
                [{"role": "user", "content": prompt}],
                response_format={"type": "json_object", "schema": schema} if schema else None,
                max_tokens=self.reply_tokens,
                temperature=0,
                repeat_penalty=1.1,  # Small models otherwise repeat themselves until the token limit.
            )
        return str(reply["choices"][0]["message"]["content"] or "")
