"""A model behind an OpenAI-compatible endpoint, such as Ollama, llama-server, vLLM or a hosted service."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from afterword._errors import UnavailableError
from afterword._text.strings import one_line, parse_time, shorten
from afterword.backends.local.models.llm import LanguageModel, PauseError, Schema, without_thinking
from afterword.backends.local.settings import LocalSettings

_ATTEMPTS = 3
_LONGEST_WAIT_SECONDS = 60  # If a server asks for a longer wait, the model is paused instead.
_LOGIN_PAUSE_SECONDS = 3600
_HOSTED_WINDOW, _HOSTED_CONCURRENCY = 64_000, 4
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504, 529)


class _BusyError(UnavailableError):
    """The same request is worth sending again shortly."""


class EndpointModel(LanguageModel):
    def __init__(self, url: str, model: str, key: str | None, settings: LocalSettings) -> None:
        parts = urlsplit(url)
        super().__init__(f"{model or 'the model'} at {parts.netloc}", settings)
        self._url = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")
        self._model, self._key = model, key
        self._refused: set[str] = set()  # parameters that this server does not take
        self._omit_token_limit = False
        # A plain HTTP server is usually the user's own, and may silently cut a prompt that exceeds a small window.
        if parts.scheme == "https":
            self.default_window = _HOSTED_WINDOW
        if parts.scheme == "https" or key:
            self.concurrency, self.is_metered = _HOSTED_CONCURRENCY, True

    def who_pays(self) -> str:
        host = urlsplit(self._url).netloc
        return f"Calls go to {host}" + (", and are billed to the key in memories.modelApiKey." if self._key else ".")

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, stop_when_event_set

        def wait(state: RetryCallState) -> float:
            asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
            return float(state.attempt_number if asked is None else asked)

        def sleep(seconds: float) -> None:
            self._interrupted.wait(seconds)

        retrying = Retrying(
            retry=retry_if_exception_type(_BusyError),
            stop=stop_after_attempt(_ATTEMPTS) | stop_when_event_set(self._interrupted),
            wait=wait,
            sleep=sleep,
            reraise=True,
        )
        return retrying(self._adapt_and_ask, prompt, schema)

    def _adapt_and_ask(self, prompt: str, schema: Schema | None) -> str:
        """Send the request, and send it again without any parameter that the server refuses.

        Each parameter can be dropped only once, so the loop ends.
        """
        while not self._interrupted.is_set():
            body = self._body(prompt, schema)
            status, headers, content = self._post(body)
            if status in (400, 422) and (parameter := _refused_parameter(body, _message_of(content))):
                self._refused.add(parameter)
                continue
            if status != 200:
                raise self._failure(status, headers, content)
            text, finish_reason = self._reply_in(content)
            was_capped = body.keys() & {"max_tokens", "max_completion_tokens"}
            if finish_reason != "length" or without_thinking(text) or not was_capped:
                return text
            # The model spent the whole token limit on thinking, so ask again without a limit.
            self._omit_token_limit = True
        raise UnavailableError(f"The request to {self.name} was interrupted.")

    def _body(self, prompt: str, schema: Schema | None) -> dict[str, Any]:
        options: dict[str, Any] = {"temperature": 0}
        if not self._omit_token_limit:
            options["max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"] = self.reply_tokens
        if schema:
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return {
            "model": self._model or "default",
            "messages": [{"role": "user", "content": prompt}],
            **{name: value for name, value in options.items() if name not in self._refused},
        }

    def _post(self, body: Mapping[str, Any]) -> tuple[int, Mapping[str, str], bytes]:
        from afterword._system.http import bounded_request, new_client

        with new_client(self._url, self._key) as client:
            timeout = self._settings.model_timeout_seconds
            response, content = bounded_request(
                client, "POST", f"{self._url}/chat/completions", timeout, self.name, json=body
            )
        return response.status_code, response.headers, content

    def _reply_in(self, content: bytes) -> tuple[str, object]:
        try:
            choice = json.loads(content)["choices"][0]
            text = choice["message"].get("content") or ""
            if isinstance(text, list):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            return str(text), choice.get("finish_reason")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            detail = self._error_suffix(content)
            raise UnavailableError(f"{self.name} sent no chat completion{detail}. Check its URL.") from None

    def _failure(self, status: int, headers: Mapping[str, str], content: bytes) -> UnavailableError:
        answer = f"{self.name} answered {status}{self._error_suffix(content)}."
        retry_after = _retry_after_seconds(headers.get("retry-after"))
        if status in (401, 402, 403) or b"insufficient_quota" in content:
            advice = "Check memories.modelApiKey and its account."
            return PauseError(f"{answer} {advice}", retry_after=_LOGIN_PAUSE_SECONDS, needs_fix=True)
        if status not in _BUSY_STATUSES:
            return UnavailableError(f"{answer} Check the model's name, its URL and memories.contextWindow.")
        if retry_after and retry_after > _LONGEST_WAIT_SECONDS:
            return PauseError(answer, retry_after=min(retry_after, 86_400))
        return _BusyError(answer, retry_after=retry_after)

    def _error_suffix(self, content: bytes) -> str:
        message = one_line(self._redacted(_message_of(content)))
        return f": {shorten(message, 200).rstrip('.')}" if message else ""


def _refused_parameter(body: Mapping[str, Any], message: str) -> str | None:
    """The parameter that an error message names.

    If it names none, assume `response_format`, which many servers refuse without saying so.
    """
    for name in ("max_tokens", "max_completion_tokens", "temperature"):
        if name in body and name in message:
            return name
    return "response_format" if "response_format" in body and "context" not in message else None


def _message_of(content: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        error = json.loads(content)["error"]
        return str(error["message"] if isinstance(error, dict) else error)[:2000]
    return content[:2000].decode(errors="replace")


def _retry_after_seconds(retry_after: str | None) -> float | None:
    """The header gives either a number of seconds or a date."""
    if retry_after and retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    date = parse_time(retry_after)
    return max(date.timestamp() - time.time(), 0) if date else None
