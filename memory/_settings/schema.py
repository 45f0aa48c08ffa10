"""The core's own settings, and the loaded settings as a whole. Each backend has a settings class of its own.

Settings classes are plain dataclasses, so that using them does not import pydantic.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from afterword._backend.contract import DAY_MS, Backend, setting
from afterword._settings.exclude import EXCLUDE_VARIABLE, Exclusion
from afterword._settings.privacy import BACKEND as BACKEND
from afterword._settings.privacy import Privacy
from afterword._system.cached import cached_property
from afterword._types import Budget

BACKEND_VARIABLE = "AFTERWORD_BACKEND"
_SHORTEST_SECRET = 8  # Masking a token such as "test" wherever it occurs would ruin ordinary text.

# The omp agent may share config.yml, and accepts more for these settings than Afterword would.
_LOCAL_NUMBERS = (
    "memories.maxRawMemoriesForGlobal",
    "memories.stage1LeaseSeconds",
    "memories.stage1RetryDelaySeconds",
    "memories.summaryInjectionTokenLimit",
)
_EVERY_N_TURNS, _RECALL_TYPES = "hindsight.retainEveryNTurns", "hindsight.recallTypes"
_KNOWN_TYPES = ("world", "experience", "observation")


@dataclass(frozen=True)
class MemorySettings:
    backend: str = setting("off", BACKEND_VARIABLE)
    exclude: tuple[str, ...] = setting((), EXCLUDE_VARIABLE)
    secret_patterns: tuple[str, ...] = setting((), patterns=True)
    auto_recall: bool = True
    auto_retain: bool = True
    read_commits: bool = True
    retain_every_n_turns: int = setting(3, ge=1)
    recall_every_turn: bool = False
    recall_budget: Budget = "mid"
    recall_max_tokens: int = setting(1024, ge=1)
    recall_context_turns: int = setting(1, ge=0, le=100)
    recall_max_query_chars: int = setting(800, ge=0)
    recall_deadline_ms: int = setting(3000, ge=1, le=DAY_MS)
    close_deadline_ms: int = setting(3000, ge=0, le=DAY_MS)


@dataclass(frozen=True)
class Key:
    """One setting. `rules` is the metadata of its field."""

    section: str
    attribute: str
    rules: Mapping[str, Any]

    @property
    def name(self) -> str:
        """As config.yml spells it, such as `memory.autoRecall`."""
        first, *rest = self.attribute.split("_")
        return f"{self.section}.{first}{''.join(word.capitalize() for word in rest)}"

    def sent_to(self, keys: Mapping[str, "Key"]) -> list["Key"]:
        """The settings that may name a secret's server. The secret is for the first, and requests go to the last."""
        return [keys[Key(self.section, attribute, {}).name] for attribute in self.rules.get("sent_to", ())]


class Schema:
    """The settings of the core and of some backends. `classes` is by section, and `keys` is by setting name."""

    def __init__(self, backends: Mapping[str, type[Backend]]) -> None:
        self.classes: dict[str, type[Any]] = {"memory": MemorySettings}
        for name, backend in backends.items():
            if backend.settings_class:
                self.classes[backend.settings_section or name] = backend.settings_class
        self.keys: dict[str, Key] = {}
        for section, settings_class in self.classes.items():
            for member in fields(settings_class):
                key = Key(section, member.name, member.metadata)
                self.keys[key.name] = key

    def instances(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """By section, its settings class filled with these checked values."""
        members: dict[str, dict[str, Any]] = {section: {} for section in self.classes}
        for name, value in values.items():
            members[self.keys[name].section][self.keys[name].attribute] = value
        return {section: settings_class(**members[section]) for section, settings_class in self.classes.items()}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings in effect. Two that behave alike are equal, wherever their values came from."""

    backend_class: type[Backend]
    #: By section, an instance of its settings class.
    sections: Mapping[str, Any]
    #: The sections that have no settings class, as text. They are for other programs, or a plug-in's `options`.
    other_sections: Mapping[str, Mapping[str, Any]] = field(repr=False, compare=False)
    keys: Mapping[str, Key] = field(repr=False, compare=False)
    #: For each setting that is not at its default, the file and line, variable or argument that set it.
    origins: Mapping[str, str] = field(compare=False)
    warnings: tuple[str, ...] = field(compare=False)
    #: The secrets of every layer. One that is overridden or withheld must be masked too.
    given_secrets: tuple[str, ...] = field(default=(), repr=False)
    #: The entries of `memory.exclude` that are in effect.
    exclusions: tuple[Exclusion, ...] = field(default=(), compare=False)
    #: What config.yml alone says, whether or not that is in effect.
    in_file: Privacy = field(default=Privacy(), compare=False)
    #: Whether no argument or variable chose the backend.
    follows_file: bool = field(default=True, compare=False)
    #: The backend that stands in for the chosen one in an excluded folder.
    off_class: type[Backend] = field(repr=False, compare=False)

    @property
    def backend_section(self) -> str:
        return self.backend_class.settings_section or str(self.sections["memory"].backend)

    @cached_property
    def memory(self) -> MemorySettings:
        """The section `memory`, overridden by any settings of the same names in the live backend's section."""
        core: MemorySettings = self.sections["memory"]
        own = self.sections.get(self.backend_section)
        overrides = {name: getattr(own, name, None) for name in vars(core) if name not in ("backend", "exclude")}
        return replace(core, **{name: value for name, value in overrides.items() if value is not None})

    @cached_property
    def patterns(self) -> tuple[re.Pattern[str], ...]:
        return tuple(map(re.compile, self.memory.secret_patterns))

    @property
    def secrets(self) -> tuple[str, ...]:
        in_effect = (self.value(key) for key in self.keys.values() if key.rules.get("secret"))
        values = dict.fromkeys([*in_effect, *self.given_secrets])
        return tuple(value for value in values if isinstance(value, str) and len(value) >= _SHORTEST_SECRET)

    @property
    def variables(self) -> list[str]:
        """The names of the environment variables that can change a setting."""
        return sorted({key.rules["env"] for key in self.keys.values() if key.rules.get("env")})

    def value(self, key: Key) -> object:
        return getattr(self.sections[key.section], key.attribute)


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
