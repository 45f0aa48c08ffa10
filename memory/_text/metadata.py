"""Check and redact the metadata that a caller attaches to a memory, or filters by."""

import math
from collections.abc import Callable, Mapping

from afterword._errors import InputError
from afterword._system import limits
from afterword._text.secrets import MASK
from afterword._types import MetadataValue

_LARGEST_NUMBER = 2**53  # Past this, JSON readers and SQLite round a number.


def checked_metadata(given: object, what: str, redact: Callable[[str], str]) -> dict[str, MetadataValue]:
    """`what` names the argument in errors. None is the same as no metadata."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f'{what} must be a dict, such as {{"topic": "diet"}}, not {type(given).__name__}.')
    if len(given) > limits.METADATA_KEYS:
        raise InputError(f"{what} has {len(given):,} keys, and the limit is {limits.METADATA_KEYS}. Remove some.")
    checked = {}
    for key, value in given.items():
        if not (isinstance(key, str) and key.strip() and len(key) <= limits.METADATA_KEY_CHARS):
            raise InputError(f"Each key of {what} must be a string of 1 to {limits.METADATA_KEY_CHARS} characters.")
        name = redact(key)
        checked[name] = _checked_value(name, value, f"{what}[{name!r}]", redact)
    return dict(sorted(checked.items()))


def _checked_value(key: str, value: object, what: str, redact: Callable[[str], str]) -> MetadataValue:
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        if len(value) > limits.LABEL_CHARS:
            raise InputError(f"{what} has {len(value):,} characters, and the limit is {limits.LABEL_CHARS}.")
        cleaned: MetadataValue = redact(value)
    elif isinstance(value, int | float):
        if abs(value) > _LARGEST_NUMBER or math.isnan(value):
            raise InputError(f"{what} is not a number that JSON can hold exactly. Give it as a string.")
        cleaned = int(value) if value == int(value) else value
    else:
        raise InputError(f"{what} must be a string, a number or a boolean, not {type(value).__name__}.")
    # The key may be the only sign that the value is a secret, as in {"password": "marmalade"}.
    assignment = f'{key} = "{cleaned}"'
    return MASK if redact(assignment).count(MASK) > assignment.count(MASK) else cleaned
