"""What the omp agent accepts in a config.yml that it shares with Afterword, and Afterword otherwise would not."""

import math
import re
from contextlib import suppress

from afterword._settings.schema import Key

#: omp's own backends, which Afterword does not have.
OMP_BACKENDS = ("mnemopi", "mnemosyne", "sharpshooter")

_LOCAL_NUMBERS = (
    "memories.maxRawMemoriesForGlobal",
    "memories.stage1LeaseSeconds",
    "memories.stage1RetryDelaySeconds",
    "memories.summaryInjectionTokenLimit",
)
_EVERY_N_TURNS, _RECALL_TYPES = "hindsight.retainEveryNTurns", "hindsight.recallTypes"
_KNOWN_TYPES = ("world", "experience", "observation")


def as_omp_reads(key: Key, value: object, *, is_variable: bool) -> tuple[object, str | None]:
    """The value to use, or None for no value, and what to warn of. omp takes any number, and any list of types."""
    if key.name == _RECALL_TYPES and isinstance(value, list):
        known = [each for each in value if str(each).strip().lower() in _KNOWN_TYPES]
        if len(known) < len(value):
            return known or None, f"names a type that is not one of {', '.join(_KNOWN_TYPES)}, which is ignored"
    is_omp_number = key.name in _LOCAL_NUMBERS or (key.section == "hindsight" and "ge" in key.rules)
    if not (is_omp_number and isinstance(value, str) and value):
        return value, None
    number = _leading_digits(value) if is_variable else _yaml_number(value)
    if number is None:
        return (None, "does not start with a number, and is ignored") if is_variable else (value, None)
    if key.name == _EVERY_N_TURNS and math.isfinite(number):
        number = max(math.ceil(number), 1)  # omp retains once this many turns have passed, so 0 means every turn.
    least, most = key.rules.get("ge", 0), key.rules.get("le", math.inf)
    if not (math.isfinite(number) and least <= number <= most):
        allowed = f"{least:,} or more" if most == math.inf else f"from {least:,} to {most:,}"
        return None, f"should be {allowed}, and is ignored"
    is_cut = is_variable and not re.fullmatch(r"[+-]?\d+ *(ms)?", value)
    return str(int(number)), f"is read as {int(number)}, since only its leading digits count" if is_cut else None


def _leading_digits(text: str) -> float | None:
    match = re.match(r"[+-]?[0-9]+", text)
    return float(match[0]) if match else None


def _yaml_number(text: str) -> float | None:
    with suppress(ValueError):
        return float(re.sub(r"(?i)\.(inf|nan)$", r"\1", text))
    with suppress(ValueError, OverflowError):
        return float(int(text, 0))
    return None
