"""Settings as someone wrote them, in config.yml or in the `settings` argument. This needs no YAML parser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from afterword._errors import ConfigError
from afterword._system import limits
from afterword._system.files import decode

_ARGUMENT = "the settings argument"


class WrittenValue(NamedTuple):
    """`value` is text, a list of texts, None when blank, or `{}` for a section. `origin` is the file and line."""

    value: Any
    origin: str


WrittenValues = Mapping[str, WrittenValue]  # by dotted name


def flattened(settings: object) -> dict[str, WrittenValue]:
    """The `settings` argument of `Memory.open`, with its values as text, just as a file would give them."""
    example = '{"memory": {"recallEveryTurn": True}}'
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise ConfigError(f"settings must be a dict with the shape of config.yml, such as {example}.")
    values: dict[str, object] = {}
    for section, members in settings.items():
        if isinstance(members, Mapping):
            values |= {f"{section}.{name}": value for name, value in members.items()}
        elif "." in str(section):
            values[section] = members
        else:
            raise ConfigError(f"{_ARGUMENT}: `{section}` must be a section that holds settings, as in {example}.")
    return {name: WrittenValue(_as_text(name, value), _ARGUMENT) for name, value in values.items() if value is not None}


def _as_text(name: str, value: object) -> str | list[str]:
    if isinstance(value, list | tuple | set | frozenset):
        return [str(item) for item in value]
    if isinstance(value, Mapping) or callable(value):
        raise ConfigError(f"{_ARGUMENT}: {name} must be text, a number, a boolean or a list.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_config(path: Path) -> str:
    """A missing file is an empty one."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.CONFIG_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        data = b""
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Point to a YAML file that you can read.") from error
    if len(data) > limits.CONFIG_BYTES:
        raise ConfigError(f"{path} is over {limits.CONFIG_BYTES:,} bytes. Check that it is the right file.")
    return decode(data)
