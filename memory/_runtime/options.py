"""The checked arguments of `Memory.open` that hold for all its users."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from afterword._settings.load import ConfigFile
from afterword._system.async_calls import ModelFunction
from afterword._types import Event, Progress


class Options(NamedTuple):
    config: ConfigFile
    cwd: Path
    model_spec: str | None
    model_function: ModelFunction | None
    background: bool
    progress: Progress
    on_event: Callable[[Event], None] | None
