"""The result of the last load, kept on disk.

Importing pydantic and scanning entry points would take most of a hook's time, so both are skipped while nothing has
changed. The cache holds only the values that checking converted, such as "5" to 5, and never a secret.
"""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from afterword._errors import StorageError
from afterword._settings.schema import Schema
from afterword._system.files import write_atomically
from afterword._text.strings import fingerprint


class SettingsCache:
    def __init__(self, home: Path) -> None:
        self.path = home / "cache" / "settings.json"
        self.backend_locations: dict[str, str] = {}
        self._converted: dict[str, dict[str, Any]] = {}
        with suppress(OSError, ValueError, LookupError, TypeError):
            content = json.loads(self.path.read_bytes())
            self.backend_locations, self._converted = dict(content["backends"]), dict(content["converted"])

    def checked_values(self, raw: Mapping[str, Any], schema: Schema) -> dict[str, Any] | None:
        """None unless exactly these values were checked last time, against the same settings classes."""
        converted = self._converted.get(_key(raw, schema))
        if converted is None:
            return None
        return {
            **raw,
            **{name: tuple(value) if isinstance(value, list) else value for name, value in converted.items()},
        }

    def save(self, raw: Mapping[str, Any], checked: Mapping[str, Any], schema: Schema) -> None:
        converted = {name: value for name, value in checked.items() if value != raw[name]}
        if any(schema.keys[name].rules.get("secret") or not _survives_json(value) for name, value in converted.items()):
            converted_by_key = {}
        else:
            converted_by_key = {_key(raw, schema): converted}
        with suppress(StorageError):
            write_atomically(self.path, json.dumps({"backends": self.backend_locations, "converted": converted_by_key}))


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
