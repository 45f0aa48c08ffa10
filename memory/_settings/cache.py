"""The result of the last load, kept on disk.

Importing pydantic and YAML, and scanning entry points, would take most of a hook's time, so they are skipped while
nothing has changed. The cache holds the file's values and those that checking converted, such as "5" to 5. It never
holds a secret.
"""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from afterword._errors import StorageError
from afterword._settings.schema import Schema
from afterword._settings.written import WrittenValue, WrittenValues
from afterword._system.files import write_atomically
from afterword._text.secrets import redact
from afterword._text.strings import fingerprint


class SettingsCache:
    def __init__(self, home: Path) -> None:
        self.path = home / "cache" / "settings.json"
        self.backend_locations: dict[str, str] = {}
        self._converted: dict[str, dict[str, Any]] = {}
        self._written: dict[str, WrittenValues] = {}
        self._saved = ""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            self._saved = self.path.read_text(encoding="utf-8")
            content = json.loads(self._saved)
            self.backend_locations, self._converted = dict(content["backends"]), dict(content["converted"])
            for key, values in content["written"].items():
                self._written[key] = {name: WrittenValue(*value) for name, value in values.items()}

    def written_values(self, config: Path, text: str) -> WrittenValues | None:
        """None unless the file had exactly this text last time."""
        return self._written.get(fingerprint(config, text, length=32))

    def set_written_values(self, config: Path, text: str, written: WrittenValues, schema: Schema) -> None:
        """A file with any key that is secret, or is another program's, is not cached."""
        key = fingerprint(config, text, length=32)
        if key not in self._written:
            harmless = {*schema.classes, *(name for name, each in schema.keys.items() if not each.rules.get("secret"))}
            values = "\n".join(str(each.value) for each in written.values())
            self._written = {key: written} if written.keys() <= harmless and redact(values) == values else {}

    def checked_values(self, raw: Mapping[str, Any], schema: Schema) -> dict[str, Any] | None:
        """None unless exactly these values were checked last time, against the same settings classes."""
        converted = self._converted.get(_key(raw, schema))
        if converted is None:
            return None
        return {
            **raw,
            **{name: tuple(value) if isinstance(value, list) else value for name, value in converted.items()},
        }

    def set_checked_values(self, raw: Mapping[str, Any], checked: Mapping[str, Any], schema: Schema) -> None:
        converted = {name: value for name, value in checked.items() if value != raw[name]}
        if any(schema.keys[name].rules.get("secret") or not _survives_json(value) for name, value in converted.items()):
            self._converted = {}
        else:
            self._converted = {_key(raw, schema): converted}

    def save(self) -> None:
        text = json.dumps({"backends": self.backend_locations, "converted": self._converted, "written": self._written})
        if text != self._saved:
            with suppress(StorageError):
                write_atomically(self.path, text)


def _key(raw: Mapping[str, Any], schema: Schema) -> str:
    versions = []
    for settings_class in schema.classes.values():
        with suppress(OSError):  # The module may be in a zip file.
            versions.append(Path(sys.modules[settings_class.__module__].__file__ or "").stat().st_mtime_ns)
    return fingerprint(sorted(raw.items()), versions, length=32)


def _survives_json(value: object) -> bool:
    """A plug-in's setting may be of any type, such as a `Path` or an enum."""
    items = value if isinstance(value, tuple) else [value]
    return all(type(item) in (str, int, float, bool) for item in items)
