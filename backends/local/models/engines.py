"""Build the language model that `memories.model` names, and run those that are an HTTP endpoint or a GGUF file."""

import json
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from afterword._backend.contract import BackendContext
from afterword._errors import ConfigError, UnavailableError
from afterword._system.cached import cached_property
from afterword._text.server_errors import Cause, cause_of, retry_after_seconds
from afterword._text.strings import one_line, shorten
from afterword.backends.local.models import downloads
from afterword.backends.local.models.llm import (
    AdaptedError,
    CutError,
    FunctionModel,
    LanguageModel,
    Schema,
    TooLongError,
    without_thinking,
)
from afterword.backends.local.models.programs import ClaudeCodeModel, CodexModel, CommandModel
from afterword.backends.local.settings import LocalSettings

# A file on the Hugging Face hub, such as hf:OWNER/REPO@REVISION/FILE.gguf. The groups are the repository and the file.
_HUB_FILE = re.compile(r"(?:hf:/{0,2})?([\w.-]+/[\w.-]+(?:@[\w.-]+)?)[/:](.+\.gguf)", re.I)
_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.I)

_HOSTED_WINDOW, _HOSTED_CONCURRENCY = 64_000, 4
_CAPS = ("max_tokens", "max_completion_tokens")
# What a request can do without, if an error names it. A part comes before the whole that holds it.
_OPTIONAL = (*_CAPS, "temperature", "maxItems", "strict", "response_format")
# The fields of an error that explain it. Others may repeat the prompt.
_WORDS = ("error", "message", "detail", "msg", "metadata", "raw")
_LABELS = ("type", "code", "param", "loc")
_FEWEST_TOKENS_KEPT = 256  # A server that reports fewer does not count at all.
_USUAL_WINDOWS = [2**power for power in range(11, 21)]
# A word, a run of punctuation, or two Chinese, Japanese or Korean characters.
_LONGEST_TOKENS = re.compile(r"[\u2e80-\ud7ff]{1,2}|[^\W_\u2e80-\ud7ff]+|[^\w\s]+")

_ALL_LAYERS = -1  # A build without GPU support ignores this.


def language_model(context: BackendContext) -> LanguageModel:
    """Return the model that the user named, not yet loaded. Raise `ConfigError` if the name is not a model's."""
    if context.model:
        return FunctionModel(context.model, context)
    engine, colon, rest = context.settings.model.partition(":")
    match engine.lower():
        case "claude-code":
            return ClaudeCodeModel(rest.strip(), context)
        case "codex":
            return CodexModel(rest.strip(), context)
        case "command" if colon:
            return CommandModel(rest, context)
    return _file_or_endpoint(context)


def _file_or_endpoint(context: BackendContext) -> LanguageModel:
    settings: LocalSettings = context.settings
    origin = context.origins.get("memories.model", "memories.model")
    spec = re.sub("(?i)^openai:", "", settings.model)
    if spec.lower().startswith(("http://", "https://")):
        url, _, name = spec.partition("#")
        try:
            host = urlsplit(url).netloc
        except ValueError:
            raise ConfigError(f"{origin}: the URL is malformed. Write it as http://HOST:PORT/v1#MODEL.") from None
        if "@" in host:
            raise ConfigError(f"{origin}: the URL must not hold credentials. Put the key in memories.modelApiKey.")
        return EndpointModel(url, name, settings.model_api_key, context)
    path = Path(spec).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on an overlong name
        return LlamaModel(path.name, lambda: path.with_name(_shards(path.name)[0]), context)
    file = None if spec.startswith(".") else _HUB_FILE.fullmatch(spec)
    if file and (spec.lower().startswith("hf:") or not settings.model_url):
        return LlamaModel(file[2], lambda: _download(context.home, file[1], file[2]), context)
    if settings.model_url:
        return EndpointModel(settings.model_url, spec, settings.model_api_key, context)
    if spec.lower().endswith(".gguf"):
        raise ConfigError(f"{origin}: there is no file {spec}. Correct the path, or write hf:OWNER/REPO/FILE.gguf.")
    shown = context._sanitizer.redacted(spec)
    raise ConfigError(
        f"{origin}: {shown!r} is not a model. Use claude-code, codex, command:PROGRAM, "
        "http://HOST/v1#MODEL for an OpenAI-compatible server, a .gguf path, hf:OWNER/REPO/FILE.gguf, or none."
    )


def _shards(name: str) -> list[str]:
    """A large model comes in numbered files. llama.cpp is given the first, and looks for the others beside it."""
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    return [f"{shard[1]}-{number:05}-of-{shard[2]}{shard[3]}" for number in range(1, max(int(shard[2]), 1) + 1)]


def _download(home: Path, repository: str, name: str) -> Path:
    paths = [downloads.fetch(home, repository, [shard], retry=True) for shard in _shards(name)]
    return paths[0]


class EndpointModel(LanguageModel):
    """A model behind an OpenAI-compatible endpoint, such as Ollama, llama-server, vLLM or a hosted service."""

    def __init__(self, url: str, model: str, key: str | None, context: BackendContext) -> None:
        parts = urlsplit(url)
        super().__init__(f"{model or 'the model'} at {parts.netloc}", context)
        self._url = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")
        self._model, self._key = model, key
        self._refused: set[str] = set()  # parameters that this server does not take
        self._cap_factor, self._most_tokens_read = 1, 0
        self.login_advice = (
            "Check memories.modelApiKey and its account."
            if key
            else "No key was sent, since one goes only to the URL that it is set with. Set AFTERWORD_MODEL_API_KEY "
            "with AFTERWORD_MODEL_URL, or memories.modelApiKey beside memories.modelUrl."
        )
        # A plain HTTP server is usually the user's own, and may silently cut a prompt that exceeds a small window.
        if parts.scheme == "https":
            self.default_window = _HOSTED_WINDOW
        if parts.scheme == "https" or key:
            self.concurrency, self.is_metered = _HOSTED_CONCURRENCY, True

    def who_pays(self) -> str:
        host = urlsplit(self._url).netloc
        return f"Calls go to {host}" + (", and are billed to the key in memories.modelApiKey." if self._key else ".")

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        """Send one request. Each adaptation is remembered and can be made only once, so the retries end."""
        options = self._options(schema)
        body = {"model": self._model or "default", "messages": [{"role": "user", "content": prompt}], **options}
        status, headers, content = self._post(body)
        reply: Any = content[:2000].decode(errors="replace")
        with suppress(ValueError, RecursionError):
            reply = json.loads(content)
        if status != 200:
            raise self._failure(status, reply, options, retry_after_seconds(headers.get("retry-after")))
        try:
            return self._text_in(reply, prompt, options)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UnavailableError(f"{self.name} sent no chat completion{self._said(reply)}. Check its URL.") from None

    def _options(self, schema: Schema | None) -> dict[str, Any]:
        cap = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        options: dict[str, Any] = {"temperature": 0, cap: self.reply_tokens * self._cap_factor}
        if schema:
            shape = {"name": "reply", "strict": True, "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": shape}
        return dict(_without(options, frozenset(self._refused)))

    def _post(self, body: Mapping[str, Any]) -> tuple[int, Mapping[str, str], bytes]:
        from afterword._system.http import bounded_request, new_client

        with new_client(self._url, self._key) as client:
            timeout = self._settings.model_timeout_seconds
            response, content = bounded_request(
                client, "POST", f"{self._url}/chat/completions", timeout, self.name, json=body
            )
        return response.status_code, response.headers, content

    def _text_in(self, reply: Any, prompt: str, options: Mapping[str, Any]) -> str:
        """The answer in a reply with the status 200, which may still be a failure, a refusal or a part."""
        choice = (reply.get("choices") or [{}])[0]
        if error := reply.get("error") or choice.get("error"):  # A gateway sends its status before the model answers.
            code = str(error.get("code")) if isinstance(error, dict) else ""
            raise self._failure(int(code) if code.isdecimal() else None, error, options)
        message, ending = choice["message"], choice.get("finish_reason")
        if message.get("refusal") or ending in ("content_filter", "refusal"):
            raise self._refusal(f"{self.name} declined to answer{self._said(message.get('refusal'))}.")
        usage, thought = reply.get("usage") or {}, message.get("reasoning_content") or message.get("reasoning") or ""
        if self._was_cut(prompt, read := usage.get("prompt_tokens")):
            raise TooLongError(f"{self.name} read only {read:,} tokens of a longer prompt.")
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        if ending == "length":
            details = usage.get("completion_tokens_details") or {}
            has_thought = bool(thought or details.get("reasoning_tokens")) or without_thinking(text) != text.strip()
            raise self._cut_off(text, options, has_thought=has_thought or not text.strip())
        if not text.strip() and "response_format" in options:
            # Some servers apply the schema to the model's thinking, which is then the answer.
            with suppress(ValueError, RecursionError):
                return str(thought) if isinstance(json.loads(thought), dict) else ""
        return str(text)

    def _cut_off(self, text: str, options: Mapping[str, Any], *, has_thought: bool) -> UnavailableError:
        """Thinking may need any amount of room. Other replies keep a cap, since a small model may never stop."""
        cap = next((options[name] for name in _CAPS if name in options), None)
        if cap and has_thought:
            self._refused.update(_CAPS)
        elif cap and self._cap_factor == 1:
            self._cap_factor = 2
        else:
            return CutError(text)
        return AdaptedError(f"{self.name} needed more than its token limit.")

    def _was_cut(self, prompt: str, tokens_read: object) -> bool:
        """Whether the server's count of the prompt's tokens shows that it dropped some, as Ollama does in silence.

        It then reports fewer than any tokenizer would make of the text, or just what fills its window.
        """
        if not isinstance(tokens_read, int) or tokens_read < _FEWEST_TOKENS_KEPT:
            return False
        self._most_tokens_read = max(self._most_tokens_read, tokens_read)
        is_a_window = any((tokens_read - extra) in _USUAL_WINDOWS for extra in range(-1, 4))
        if is_a_window and tokens_read == self._most_tokens_read:
            return tokens_read < self.count(prompt)
        return tokens_read < min(len(_LONGEST_TOKENS.findall(prompt)), len(prompt.encode()) // 5)

    def _failure(
        self, status: int | None, error: Any, options: Mapping[str, Any], retry_after: float | None = None
    ) -> UnavailableError:
        explanation = " ".join(_texts(error, _WORDS + _LABELS))[:4000]
        cause = cause_of(explanation, status)
        if cause is Cause.BAD_REQUEST:
            sent, named = json.dumps(options), re.findall(r"\w+", explanation)
            if name := next((each for each in _OPTIONAL if f'"{each}"' in sent and each in named), None):
                self._refused.add(name)
                return AdaptedError(f"{self.name} refused the parameter {name}.")
        return self._error(cause, f"{self.name} answered {status or 'with an error'}{self._said(error)}.", retry_after)

    def _said(self, error: Any) -> str:
        message = one_line(self._sanitizer.redacted(" ".join(_texts(error, _WORDS))[:4000]))
        return f": {shorten(message, 200).rstrip('.')}" if message else ""


def _without(value: Any, names: frozenset[str]) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {name: _without(member, names) for name, member in value.items() if name not in names}


def _texts(error: Any, fields: tuple[str, ...], depth: int = 5) -> Iterator[str]:
    """The texts under these fields. Each server nests them in its own way."""
    if isinstance(error, str):
        yield error
    elif isinstance(error, dict | list) and depth:
        for member in map(error.get, fields) if isinstance(error, dict) else error:
            yield from _texts(member, fields, depth - 1)


class _Weights:
    """One loaded file, which all the users of a process share. llama.cpp answers one call at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.llama: Any = None


# By file, window and process id. A forked child must not share its parent's weights, whose lock may be held.
_loaded: "weakref.WeakValueDictionary[tuple[Path, int, int], _Weights]" = weakref.WeakValueDictionary()


class LlamaModel(LanguageModel):
    """A GGUF file, run by llama.cpp in this process."""

    def __init__(self, name: str, locate: Callable[[], Path], context: BackendContext) -> None:
        super().__init__(name, context)
        self._locate = cache(locate)

    @property
    def stated_window(self) -> int:
        with self._weights.lock:
            metadata = self._llama.metadata
        trained = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        return min(super().stated_window, max(int(trained), 1024)) if trained else super().stated_window

    def count(self, text: str) -> int:
        with self._weights.lock:
            return len(self._llama.tokenize(text.encode(), add_bos=False))

    def check_installed(self) -> None:
        if not find_spec("llama_cpp"):
            raise ConfigError("A GGUF model needs llama-cpp-python. Install Afterword's `llama` extra.")

    @cached_property
    def _weights(self) -> _Weights:
        self.check_installed()
        return _loaded.setdefault((self._locate(), super().stated_window, os.getpid()), _Weights())

    @property
    def _llama(self) -> Any:
        """Hold the lock of the weights while using this."""
        if self._weights.llama is None:
            self._weights.llama = self._load()
        return self._weights.llama

    def _load(self) -> Any:
        from llama_cpp import Llama

        _leave_output_alone()
        path = self._locate()
        failure = None
        for layers in (_ALL_LAYERS, 0):  # A model that is too large for the GPU may still fit in main memory.
            try:
                llama = Llama(str(path), n_ctx=super().stated_window, n_gpu_layers=layers, seed=0, verbose=False)
            except ValueError as error:
                failure = error
                continue
            if "tokenizer.chat_template" not in llama.metadata:  # The library would use Llama 2's, whatever the model.
                raise ConfigError(
                    f"{path} has no chat template, so it cannot be given instructions. Choose an instruct model's "
                    "file, or serve this one with `llama-server --chat-template` and name its URL."
                )
            # A schema leaves a model no place to think, and the reply no room. Only the template can tell it so.
            llama.chat_handler = partial(llama._chat_handlers["chat_template.default"], enable_thinking=False)
            return llama
        raise ConfigError(
            f"llama.cpp cannot load {path}. Check that it is a whole GGUF file, with any other shards beside it."
        ) from failure

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        with self._weights.lock:
            reply = self._llama.create_chat_completion(
                [{"role": "user", "content": prompt}],
                response_format={"type": "json_object", "schema": schema} if schema else None,
                max_tokens=self.reply_tokens,
                temperature=0,
                repeat_penalty=1.1,  # Small models otherwise repeat themselves until the token limit.
            )
        (choice,) = reply["choices"]
        text = str(choice["message"]["content"] or "")
        if choice["finish_reason"] == "length":
            raise CutError(text)
        return text


def _leave_output_alone() -> None:
    """While it loads a model, the library discards the whole process's stdout and stderr, and has no switch for that.

    It would lose what other threads write, such as an MCP server's replies. Its own log is quiet without it.
    """
    for module in map(import_module, ("llama_cpp.llama", "llama_cpp._internals")):
        vars(module)["suppress_stdout_stderr"] = lambda disable=True: nullcontext()
