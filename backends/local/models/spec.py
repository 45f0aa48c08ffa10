"""Build the language model that `memories.model` names. Engines are imported only when they are needed."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from afterword._backend.arguments import BackendContext
from afterword._errors import ConfigError
from afterword._text.secrets import redact
from afterword.backends.local.models import downloads
from afterword.backends.local.models.endpoint import EndpointModel
from afterword.backends.local.models.llama import LlamaModel
from afterword.backends.local.models.llm import FunctionModel, LanguageModel
from afterword.backends.local.settings import LocalSettings

# A file on the Hugging Face hub, such as hf:OWNER/REPO/FILE.gguf. The groups are the repository and the file.
_HUB_FILE = re.compile(r"(?:hf:/{0,2})?([\w.-]+/[\w.-]+)[/:](.+\.gguf)", re.I)


def language_model(context: BackendContext) -> LanguageModel | None:
    """The model that the user named, not yet loaded, or None if they named none."""
    if model := _named_model(context):
        model.around_call = context.model_call
    return model


def _named_model(context: BackendContext) -> LanguageModel | None:
    settings: LocalSettings = context.settings
    if context.model:
        return FunctionModel(context.model, settings)
    if settings.model.lower() in ("extractive", "none"):
        return None
    origin = context.origins.get("memories.model", "memories.model")
    return _program(settings) or _file_or_endpoint(context.home, settings, origin)


def _program(settings: LocalSettings) -> LanguageModel | None:
    engine, colon, rest = settings.model.partition(":")
    match engine.lower():
        case "claude-code":
            from afterword.backends.local.models.claude_code import ClaudeCodeModel

            return ClaudeCodeModel(rest.strip(), settings)
        case "codex":
            from afterword.backends.local.models.codex import CodexModel

            return CodexModel(rest.strip(), settings)
        case "command" if colon:
            from afterword.backends.local.models.program import CommandModel

            return CommandModel(rest, settings)
    return None


def _file_or_endpoint(home: Path, settings: LocalSettings, origin: str) -> LanguageModel:
    spec = settings.model.removeprefix("openai:")
    if spec.lower().startswith(("http://", "https://")):
        url, _, name = spec.partition("#")
        try:
            host = urlsplit(url).netloc
        except ValueError:
            raise ConfigError(f"{origin}: the URL is malformed. Write it as http://HOST:PORT/v1#MODEL.") from None
        if "@" in host:
            raise ConfigError(f"{origin}: the URL must not hold credentials. Put the key in memories.modelApiKey.")
        # If memories.modelUrl is set, the key is meant for that server and must not be sent to another.
        key = settings.model_api_key if settings.model_url in (None, url) else None
        return EndpointModel(url, name, key, settings)
    path = Path(spec).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on an overlong name
        return LlamaModel(path.name, lambda: path, settings)
    file = None if spec.startswith(".") else _HUB_FILE.fullmatch(spec)
    if file and (spec.startswith("hf:") or not settings.model_url):
        return LlamaModel(file[2], lambda: downloads.fetch(home, file[1], [file[2]], retry=True), settings)
    if settings.model_url:
        return EndpointModel(settings.model_url, spec, settings.model_api_key, settings)
    if spec.lower().endswith(".gguf"):
        raise ConfigError(f"{origin}: there is no file {spec}. Correct the path, or write hf:OWNER/REPO/FILE.gguf.")
    raise ConfigError(
        f"{origin}: {redact(spec)!r} is not a model. Use claude-code, codex, command:PROGRAM, "
        "http://HOST/v1#MODEL for an OpenAI-compatible server, a .gguf path, hf:OWNER/REPO/FILE.gguf, or none."
    )
