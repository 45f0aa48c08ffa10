"""Merge the layers and give each value its type, with pydantic-settings."""

from collections.abc import Mapping, Sequence
from typing import Any, get_type_hints
from urllib.parse import urlsplit

from pydantic import ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource

from afterword._errors import ConfigError
from afterword._settings.schema import KEYS, SECTIONS, HindsightSettings, LocalSettings, MemorySettings
from afterword._settings.yaml_edit import BACKEND
from afterword._text.secrets import redact
from afterword._text.strings import shorten

_NAMES = {(key.section, key.attribute): name for name, key in KEYS.items()}
_TYPES = {name: get_type_hints(SECTIONS[key.section])[key.attribute] for name, key in KEYS.items()}


def validate(layers: Sequence[Mapping[str, Any]], origins: Mapping[str, str]) -> dict[str, Any]:
    """The typed value of every setting that some layer gives. The first layer is the strongest."""

    class Sections(BaseSettings):
        memory: MemorySettings = MemorySettings()
        memories: LocalSettings = LocalSettings()
        hindsight: HindsightSettings = HindsightSettings()

        @classmethod
        def settings_customise_sources(
            cls, settings_cls: type[BaseSettings], *_: Any, **__: Any
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return tuple(InitSettingsSource(settings_cls, _nested(layer)) for layer in layers)

    try:
        sections = Sections()
    except ValidationError as error:
        raise ConfigError(_explain(error, origins)) from None  # pydantic's own text quotes the input.
    values = {name: getattr(getattr(sections, KEYS[name].section), KEYS[name].attribute) for name in origins}
    for name, value in values.items():
        if problem := _problem(value, KEYS[name].rules):
            raise ConfigError(f"{origins[name]}: {name} {problem}.")
    return values


def _nested(layer: Mapping[str, Any]) -> dict[str, Any]:
    sections: dict[str, dict[str, Any]] = {}
    for name, value in layer.items():
        sections.setdefault(KEYS[name].section, {})[KEYS[name].attribute] = _normalised(name, value)
    return sections


def _normalised(name: str, value: Any) -> Any:
    """Choices match in any letter case; free text is left as it is."""
    if isinstance(value, list):
        return [str(item).strip().lower() for item in value]
    if not isinstance(value, str):
        return value
    if name == BACKEND:  # A tool that rewrites YAML turns a bare `off` into `false`.
        return "off" if value.lower() == "false" else value.strip().lower()
    if isinstance(getattr(SECTIONS[KEYS[name].section], KEYS[name].attribute), tuple):
        return _normalised(name, value.split(","))
    return value if _TYPES[name] in (str, str | None) else value.lower()


def _problem(value: Any, rules: Mapping[str, Any]) -> str | None:
    if rules.get("secret") and not (value.isascii() and value.isprintable()):
        return "holds a character that cannot go in an HTTP header. Copy it again"
    if rules.get("url"):
        try:
            url = urlsplit(value)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and value.isprintable()
        except ValueError:
            valid = False
        if not valid or " " in url.netloc or url.query or url.fragment:
            return "must be a URL such as http://localhost:8888"
        if "@" in url.netloc:
            return "must not hold credentials. Put the key in its own setting"
    return None


def _explain(error: ValidationError, origins: Mapping[str, str]) -> str:
    lines = []
    for fault in error.errors():
        name = _NAMES[str(fault["loc"][0]), str(fault["loc"][1])]
        shown = "" if KEYS[name].rules.get("secret") else f", not {shorten(redact(repr(fault['input'])), 60)}"
        wanted = (
            fault["msg"].removeprefix("Input ").partition(", unable")[0].replace("a valid boolean", "true or false")
        )
        lines.append(f"{origins[name]}: {name} {wanted.replace('a valid integer', 'a whole number')}{shown}.")
    return "\n".join(lines)
