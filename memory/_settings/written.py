"""The text of config.yml and what it says, in a form that needs no YAML parser to be imported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from afterword._errors import ConfigError
from afterword._system import limits
from afterword._system.files import decode


class WrittenValue(NamedTuple):
    """`value` is text, a list of texts, None when blank, or `{}` for a section. `origin` is the file and line."""

    value: Any
    origin: str


WrittenValues = Mapping[str, WrittenValue]  # by dotted name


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
