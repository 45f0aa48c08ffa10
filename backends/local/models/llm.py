"""The interface that all language models share."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from afterword._errors import ConfigError, UnavailableError
from afterword._text.secrets import redact
from afterword._text.strings import estimate_tokens
from afterword.backends.local.settings import LocalSettings

Schema = Mapping[str, Any]

_TEMPLATE_TOKENS = 128  # what a chat template wraps around a prompt
_MOST_REPLY_TOKENS = 16_000
_MOST_REPLY_CHARS = 200_000
# Some chat templates write the opening tag themselves, so the reply has only the closing one.
_FINISHED_THOUGHT = re.compile(r"\A(?!\s*\{).*?</think(?:ing)?>", re.S)
_UNFINISHED_THOUGHT = re.compile(r"\A\s*<think(?:ing)?>.*", re.S)


class PauseError(UnavailableError):
    """A usage limit or a failed login. The model is not called again for `retry_after` seconds."""


class LanguageModel(ABC):
    #: The window that is assumed unless `memories.contextWindow` is set.
    default_window = 4096
    #: How many requests it may be given at once.
    concurrency = 1
    #: Whether calls may cost money or quota. If so they are capped, and a backfill waits for `consolidate`.
    is_metered = False

    def __init__(self, name: str, settings: LocalSettings) -> None:
        self.name, self._settings = name, settings
        self.around_call: Callable[[], AbstractContextManager[object]] = nullcontext
        self._interrupted = threading.Event()

    @property
    def window(self) -> int:
        return self._settings.context_window or self.default_window

    @property
    def reply_tokens(self) -> int:
        return min(self.window // 5, _MOST_REPLY_TOKENS)

    @property
    def prompt_tokens(self) -> int:
        """The most tokens that a prompt may have, so that it fits the context window together with its reply."""
        return self.window - self.reply_tokens - _TEMPLATE_TOKENS

    def count(self, text: str) -> int:
        return estimate_tokens(text)

    def who_pays(self) -> str:
        """A sentence that tells the user who pays for calls. This does not call the model."""
        return "It runs on this machine, at no cost."

    def check_installed(self) -> None:  # noqa: B027
        """Raise `ConfigError` if the program or library that runs the model is missing.

        This does not call the model.
        """

    def interrupt(self) -> None:
        """Stop waiting for replies, as far as the engine can."""
        self._interrupted.set()

    def ask(self, prompt: str, schema: Schema | None = None) -> str:
        """The reply, redacted like any outside text. Raises `UnavailableError` for every kind of failure."""
        with self.around_call():
            return self._ask(prompt, schema)

    def _ask(self, prompt: str, schema: Schema | None) -> str:
        try:
            reply = self._complete(prompt, schema)[:_MOST_REPLY_CHARS]
        except (UnavailableError, ConfigError):
            raise
        except Exception as error:  # The host's function and llama.cpp may raise anything.
            raise UnavailableError(redact(f"{self.name} failed: {type(error).__name__}: {error}")[:300]) from error
        if not (answer := without_thinking(reply)):
            raise UnavailableError(
                f"{self.name} gave an empty reply. If it thinks before it answers, it may have run out of room: "
                "raise memories.contextWindow, or turn its thinking off."
            )
        return self._redacted(answer)

    def _redacted(self, text: str) -> str:
        key = self._settings.model_api_key
        # A short placeholder key, such as "none", is not redacted, because it would match ordinary words.
        return redact(text, [key] if key and len(key) >= 8 else [])

    @abstractmethod
    def _complete(self, prompt: str, schema: Schema | None) -> str: ...


class FunctionModel(LanguageModel):
    """The function that a runtime passed to `Memory.open`."""

    def __init__(self, function: Callable[[str], str], settings: LocalSettings) -> None:
        super().__init__("the host's model", settings)
        self._function = function

    def who_pays(self) -> str:
        return "Calls go to the function that your program supplied."

    def _complete(self, prompt: str, schema: Schema | None) -> str:
        return self._function(prompt)


def without_thinking(reply: str) -> str:
    return _UNFINISHED_THOUGHT.sub("", _FINISHED_THOUGHT.sub("", reply)).strip()
