"""Rewrites of config.yml. Each returns the new text, which is the old text when there is nothing to do."""

from collections.abc import Callable

from afterword._errors import ConfigError
from afterword._settings.schema import BACKEND
from afterword._settings.yaml_edit import with_setting
from afterword._settings.yaml_file import Document

LEGACY_SWITCH = "memories.enabled"
_BACKEND_FOR = dict.fromkeys(["true", "yes", "on", "1"], "local") | dict.fromkeys(["false", "no", "off", "0"], "off")


def legacy_backend(document: Document) -> str | None:
    """The backend that `memories.enabled` selects, unless `memory.backend` is there to overrule it."""
    legacy, selector = document.entries.get(LEGACY_SWITCH), document.entries.get(BACKEND)
    if not legacy or legacy.value is None or (selector and selector.value is not None):
        return None
    if backend := _BACKEND_FOR.get(str(legacy.value).lower()):
        return backend
    raise ConfigError(f"{document.origin(legacy)}: {LEGACY_SWITCH} must be true or false. Better, set {BACKEND}.")


def m001_enabled_becomes_backend(document: Document) -> str:
    backend = legacy_backend(document)
    return with_setting(document, BACKEND, backend, replacing=LEGACY_SWITCH) if backend else document.text


MIGRATIONS: list[Callable[[Document], str]] = [m001_enabled_becomes_backend]


def migrated_text(document: Document) -> str:
    for migration in MIGRATIONS:
        if (text := migration(document)) != document.text:
            document = Document(document.path, text)
    return document.text
