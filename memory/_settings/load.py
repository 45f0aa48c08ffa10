"""Gather settings from arguments, the environment and config.yml, strongest first."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from afterword._backend.registry import load_backend, locate_backend
from afterword._errors import ConfigError, StorageError
from afterword._settings import schema
from afterword._settings.schema import KEYS, OMP_ONLY, SECTIONS, Settings
from afterword._settings.yaml_edit import BACKEND, MODEL, edit_file, with_setting
from afterword._settings.yaml_file import Document
from afterword._system.files import write_atomically
from afterword._text.strings import fingerprint
from afterword.migrations.settings import LEGACY_SWITCH, legacy_backend, migrated_text

StrPath = str | os.PathLike[str]


@dataclass
class Layer:
    """The values that one source gives, by setting, and where each stands."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, value: object, origin: str) -> None:
        if value not in (None, ""):
            self.values[name], self.origins[name] = value, origin


@dataclass(frozen=True)
class ConfigFile:
    home: Path
    path: Path

    @classmethod
    def locate(cls, home: StrPath | None, config: StrPath | None, *, must_exist: bool = True) -> "ConfigFile":
        folder = _absolute(home or os.environ.get("AFTERWORD_HOME", "").strip() or "~/.afterword")
        if not (chosen := config or os.environ.get("AFTERWORD_CONFIG", "").strip()):
            usual, other = folder / "config.yml", folder / "config.yaml"
            return cls(folder, other if os.path.exists(other) and not os.path.exists(usual) else usual)  # noqa: PTH110
        if must_exist and not _absolute(chosen).exists():
            raise ConfigError(f"There is no config file at {chosen}. Create it, or correct the path.")
        return cls(folder, _absolute(chosen))

    def stamp(self) -> tuple[int, ...] | None:
        """Changes whenever the file does."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino

    def save_backend(self, name: str) -> None:
        edit_file(self.path, self.home, lambda document: with_setting(document, BACKEND, name, replacing=LEGACY_SWITCH))
        self.path.touch()  # Even if nothing changed, running agents must see that a choice was made.

    def save_model(self, spec: str) -> None:
        edit_file(self.path, self.home, lambda document: with_setting(document, MODEL, spec))

    def load(self, arguments: Mapping[str, str]) -> Settings:
        """`arguments` are keyed by setting name."""
        warnings: list[str] = []
        document = self._migrated(warnings)
        given, environment = Layer(), Layer()
        for name, value in arguments.items():
            given.add(name, value, f"the {name.partition('.')[2]} argument")
        for name, key in KEYS.items():
            if variable := key.rules.get("env"):
                environment.add(name, os.environ.get(variable, "").strip(), variable)
        layers = [given, environment, _file_layer(document, warnings)]
        origins = {name: origin for layer in reversed(layers) for name, origin in layer.origins.items()}
        values, location = self._validated(layers, origins)

        sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        for name, value in values.items():
            sections[KEYS[name].section][KEYS[name].attribute] = tuple(value) if isinstance(value, list) else value
        return Settings(
            **{section: SECTIONS[section](**members) for section, members in sections.items()},
            backend_location=location,
            foreign=_foreign_sections(document),
            origins=origins,
            warnings=tuple(warnings),
        )

    def _migrated(self, warnings: list[str]) -> Document:
        document = Document.read(self.path)
        if legacy_backend(document):
            try:
                edit_file(self.path, self.home, migrated_text, backup=True)
            except (StorageError, ConfigError) as error:
                warnings.append(f"{LEGACY_SWITCH} is honoured, but could not be rewritten as {BACKEND}: {error}")
                return document
            document = Document.read(self.path)
        if legacy := document.entries.get(LEGACY_SWITCH):
            warnings.append(f"{document.origin(legacy)}: {LEGACY_SWITCH} is ignored; {BACKEND} decides. Remove it.")
        return document

    def _validated(self, layers: list[Layer], origins: dict[str, str]) -> tuple[dict[str, Any], str]:
        """Typed values, and where the backend's class is.

        Importing pydantic and scanning entry points would take most of a hook's time, so the last verdict is
        remembered for as long as the input is the same. Only conversions are written down, never a secret.
        """
        raw = {name: value for layer in reversed(layers) for name, value in layer.values.items()}
        memo_path = self.home / "cache" / "settings.json"
        key = fingerprint(sorted(raw.items()), Path(schema.__file__).stat().st_mtime_ns, length=32)
        with suppress(OSError, ValueError, LookupError, TypeError, ConfigError):
            memo = json.loads(memo_path.read_bytes())[key]
            load_backend(memo["backend"])
            return raw | memo["converted"], memo["backend"]

        values = {}
        if raw:
            from afterword._settings.validate import validate

            values = validate([layer.values for layer in layers], origins)
        location = locate_backend(values.get(BACKEND, "off"), origins.get(BACKEND, "default"))
        if load_backend(location)._stores or memo_path.exists():  # Off creates nothing.
            converted = {name: value for name, value in values.items() if value != raw[name]}
            with suppress(StorageError):
                write_atomically(memo_path, json.dumps({key: {"converted": converted, "backend": location}}))
        return values, location


def _absolute(path: StrPath) -> Path:
    return Path(path).expanduser().absolute()


def _file_layer(document: Document, warnings: list[str]) -> Layer:
    layer = Layer()
    if backend := legacy_backend(document):
        layer.add(BACKEND, backend, document.origin(document.entries[LEGACY_SWITCH]))
    for name, entry in document.entries.items():
        origin = document.origin(entry)
        if name in SECTIONS and entry.value not in (None, {}):
            raise ConfigError(f"{origin}: `{name}` is a section. Put `key: value` lines under it, indented.")
        if name in KEYS:
            layer.add(name, _expanded(entry.value), origin)
        elif name not in OMP_ONLY and name != LEGACY_SWITCH and name.count(".") == 1 and (hint := _hint(name)):
            warnings.append(f"{origin}: {name} is not a setting, and is ignored. {hint}")
    return layer


def _expanded(value: object) -> object:
    """A value that is wholly `${NAME}` comes from the environment."""
    variable = re.fullmatch(r"\$\{(\w+)\}", value) if isinstance(value, str) else None
    return os.environ.get(variable[1], "").strip() if variable else value


def _hint(name: str) -> str | None:
    """Advice on an unknown key, or None when it belongs to another program."""
    from difflib import get_close_matches

    ours = name.partition(".")[0] in SECTIONS
    spellings = {known.lower(): known for known in KEYS}
    moved = [known for known in spellings if ours and known.partition(".")[2] == name.lower().partition(".")[2]]
    close = moved or get_close_matches(name.lower(), spellings, n=1, cutoff=0.8 if ours else 0.9)
    if close:
        return f"Did you mean {spellings[close[0]]}?"
    return "config.example.yml lists them all." if ours else None


def _foreign_sections(document: Document) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for name, entry in document.entries.items():
        section, _, member = name.partition(".")
        if member and section not in SECTIONS and entry.value != {}:
            sections.setdefault(section, {})[member] = _expanded(entry.value)
    return sections
