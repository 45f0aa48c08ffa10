"""Rewrites of config.yml. Each returns the new text, which is the old text when there is nothing to do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from afterword._errors import ConfigError
from afterword._settings.schema import BACKEND
from afterword._settings.written import WrittenValues

if TYPE_CHECKING:
    from afterword._settings.yaml_file import Document

LEGACY_SWITCH = "memories.enabled"
_BACKEND_FOR = dict.fromkeys(["true", "yes", "on", "1"], "local") | dict.fromkeys(["false", "no", "off", "0"], "off")


def legacy_backend(written: WrittenValues) -> str | None:
    """The backend that `memories.enabled` selects, unless `memory.backend` is there to overrule it."""
    legacy, selector = written.get(LEGACY_SWITCH), written.get(BACKEND)
    if not legacy or legacy.value is None or (selector and selector.value is not None):
        return None
    if backend := _BACKEND_FOR.get(str(legacy.value).lower()):
        return backend
    raise ConfigError(f"{legacy.origin}: {LEGACY_SWITCH} must be true or false. Better, set {BACKEND}.")


def m001_enabled_becomes_backend(document: Document) -> str:
    from afterword._settings.yaml_edit import with_setting

    backend = legacy_backend(document.values)
    return with_setting(document, BACKEND, backend, replacing=LEGACY_SWITCH) if backend else document.text


MIGRATIONS: list[Callable[[Document], str]] = [m001_enabled_becomes_backend]


def migrated_text(document: Document) -> str:
    for migration in MIGRATIONS:
        if (text := migration(document)) != document.text:
            document = replace(document, text=text)
    return document.text
