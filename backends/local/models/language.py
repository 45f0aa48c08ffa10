"""Language models behind one interface: a GGUF file, an OpenAI-compatible endpoint, or the host's own function."""

import json
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from afterword._contract import BackendContext
from afterword._errors import ConfigError, UnavailableError
from afterword._redaction import redact
from afterword._settings.schema import LocalSettings
from afterword._text import estimate_tokens
from afterword.backends.local.models import downloads

Schema = Mapping[str, Any]
_TEMPLATE_TOKENS = 128  # what a chat template wraps around a prompt
_HUB_FILE = re.compile(r"(?:hf:/{0,2})?([\w.-]+/[\w.-]+)[/:](.+\.gguf)", re.I)


class LanguageModel(ABC):
    def __init__(self, name: str, settings: LocalSettings) -> None:
        self.name, self._settings = name, settings

    @property
    def window(self) -> int:
        return self._settings.context_window

    @property
    def reply_tokens(self) -> int:
        return min(self.window // 7, 2000)

    @property
    def prompt_tokens(self) -> int:
        """The most that a prompt may have, for it and its reply to fit the window."""
        return self.window - self.reply_tokens - _TEMPLATE_TOKENS

    def count(self, text: str) -> int:
        return estimate_tokens(text)

    def ask(self, prompt: str, schema: Schema | None = None) -> str:
        """The reply, redacted like any outside text. Raises `UnavailableError` for every kind of failure."""
        try:
            reply = self._complete(prompt, schema)
            return redact(re.sub(r"\A\s*<think>.*?</think>", "", reply[:200_000], flags=re.S)).strip()
        except (UnavailableError, ConfigError):
            raise
        except Exception as error:  # The host's function and llama.cpp may raise anything.
            raise UnavailableError(redact(f"{self.name} failed: {type(error).__name__}: {error}")[:300]) from error

    @abstractmethod
    def _complete(self, prompt: str, schema: Schema | None) -> str: ...


class HostModel(LanguageModel):
    def __init__(self, function: Callable[[str], str], settings: LocalSettings) -> None:
        super().__init__("the host's model", settings)
        self._function = function

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        return self._function(prompt)


class LlamaModel(LanguageModel):
    def __init__(self, name: str, locate: Callable[[], Path], settings: LocalSettings) -> None:
        super().__init__(name, settings)
        self._locate, self._lock = locate, threading.RLock()

    @cached_property
    def _llama(self) -> Any:
        try:
            from llama_cpp import Llama
        except ImportError as error:
            raise ConfigError("A GGUF model needs llama-cpp-python. Install Afterword's `llama` extra.") from error
        path = self._locate()
        try:
            return Llama(str(path), n_ctx=self._settings.context_window, seed=0, verbose=False)
        except ValueError as error:
            raise ConfigError(f"llama.cpp cannot load {path}. Check that it is a whole GGUF file.") from error

    @property
    def window(self) -> int:
        with self._lock:
            metadata = self._llama.metadata
        trained = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        return min(super().window, max(int(trained), 1024)) if trained else super().window

    def count(self, text: str) -> int:
        with self._lock:
            return len(self._llama.tokenize(text.encode(), add_bos=False))

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        with self._lock:
            reply = self._llama.create_chat_completion(
                [{"role": "user", "content": prompt}],
                response_format={"type": "json_object", "schema": schema} if schema else None,
                max_tokens=self.reply_tokens,
                temperature=0,
                repeat_penalty=1.1,
            )
        return str(reply["choices"][0]["message"]["content"] or "")


class EndpointModel(LanguageModel):
    def __init__(self, url: str, model: str, key: str | None, settings: LocalSettings) -> None:
        super().__init__(f"{model or 'the model'} at {urlsplit(url).netloc}", settings)
        self._url, self._model, self._key = (
            url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1"),
            model,
            key,
        )
        self._takes_schema = True

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        body: dict[str, Any] = {
            "model": self._model or "default",
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": self.reply_tokens,
            "temperature": 0,
        }
        if schema and self._takes_schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        status, content = self._post(body)
        if status in (400, 422) and "response_format" in body:  # The prompt also describes the shape.
            self._takes_schema = False
            return self._complete(prompt, None)
        if status != 200:
            raise UnavailableError(
                f"{self.name} answered {status}. Check the model's name, its URL and memories.modelApiKey."
            )
        return str(json.loads(content)["choices"][0]["message"]["content"] or "")

    def _post(self, body: Mapping[str, Any]) -> tuple[int, bytes]:
        from afterword._http import bounded_request, new_client

        with new_client(self._url, self._key) as client:
            timeout = self._settings.model_timeout_seconds
            response, content = bounded_request(
                client, "POST", f"{self._url}/chat/completions", timeout, self.name, json=body
            )
        return response.status_code, content


def language_model(context: BackendContext) -> LanguageModel | None:
    """The model that the user named, not yet loaded; None for `extractive`."""
    settings = context._settings.memories
    spec = settings.model.removeprefix("openai:")
    origin = context._settings.origins.get("memories.model", "memories.model")
    if context._model:
        return HostModel(context._model, settings)
    if spec.lower() in ("extractive", "none"):
        return None
    if spec.lower().startswith(("http://", "https://")):
        url, _, name = spec.partition("#")
        if "@" in urlsplit(url).netloc:
            raise ConfigError(f"{origin}: the URL must not hold credentials. Put the key in memories.modelApiKey.")
        # The key belongs to memories.modelUrl when that is set, and goes nowhere else.
        key = settings.model_api_key if settings.model_url in (None, url) else None
        return EndpointModel(url, name, key, settings)
    if (path := Path(spec).expanduser()).is_file():
        return LlamaModel(path.name, lambda: path, settings)
    if (file := _HUB_FILE.fullmatch(spec)) and not spec.startswith("."):
        return LlamaModel(file[2], lambda: downloads.fetch(context.home, file[1], [file[2]], retry=True), settings)
    if spec.lower().endswith(".gguf"):
        raise ConfigError(f"{origin}: there is no file {spec}. Correct the path, or write hf:OWNER/REPO/FILE.gguf.")
    if settings.model_url:
        return EndpointModel(settings.model_url, spec, settings.model_api_key, settings)
    raise ConfigError(
        f"{origin}: {redact(spec)!r} is not a model. Use `extractive`, a .gguf path, hf:OWNER/REPO/FILE.gguf, "
        "or http://HOST/v1#MODEL for an OpenAI-compatible server."
    )
