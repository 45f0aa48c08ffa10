"""Every setting, with its type, default and variable. config.example.yml explains each.

These are plain dataclasses, so that a hook can hold settings without importing pydantic.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from afterword._types import Budget

T = TypeVar("T")
_DAY_MS = 86_400_000


def _setting(default: T, env: str | None = None, **rules: object) -> T:
    """`ge` and `le` are bounds that pydantic enforces; `secret` keeps a value out of every report."""
    return field(default=default, repr=not rules.get("secret"), metadata={"env": env, **rules})


@dataclass(frozen=True)
class MemorySettings:
    backend: str = _setting("off", "AFTERWORD_BACKEND")
    auto_recall: bool = True
    auto_retain: bool = True
    retain_every_n_turns: int = _setting(3, ge=1)
    recall_every_turn: bool = False
    recall_budget: Budget = "mid"
    recall_max_tokens: int = _setting(1024, ge=1)
    recall_context_turns: int = _setting(1, ge=0, le=100)
    recall_max_query_chars: int = _setting(800, ge=0)
    recall_deadline_ms: int = _setting(3000, ge=1, le=_DAY_MS)
    close_deadline_ms: int = _setting(3000, ge=0, le=_DAY_MS)


@dataclass(frozen=True)
class LocalSettings:
    model: str = _setting("extractive", "AFTERWORD_MODEL")
    profile: Literal["coding", "assistant"] = "coding"
    model_url: str | None = _setting(None, "AFTERWORD_MODEL_URL", url=True)
    model_api_key: str | None = _setting(None, "AFTERWORD_MODEL_API_KEY", secret=True)
    context_window: int | None = _setting(None, ge=1024)
    model_timeout_seconds: int = _setting(300, ge=1, le=86_400)
    max_calls_per_run: int = _setting(500, ge=0)
    max_calls_per_day: int = _setting(200, ge=0)
    max_seconds_per_run: int = _setting(1800, ge=1, le=864_000)
    stage1_lease_seconds: int = _setting(120, ge=1, le=86_400)
    stage1_retry_delay_seconds: int = _setting(120, ge=0, le=864_000)
    max_raw_memories_for_global: int = _setting(200, ge=1, le=1_000_000)
    digest_max_chars: int = _setting(8000, ge=1000)
    summary_injection_token_limit: int = _setting(2800, ge=100)
    embedding_model: str = _setting("Xenova/all-MiniLM-L6-v2", "AFTERWORD_EMBEDDING_MODEL")
    rerank_model: str = "cross-encoder/ms-marco-MiniLM-L6-v2"


@dataclass(frozen=True)
class HindsightSettings:
    api_url: str = _setting("http://localhost:8888", "HINDSIGHT_API_URL", url=True)
    api_token: str | None = _setting(None, "HINDSIGHT_API_TOKEN", secret=True)
    bank_id: str = _setting("afterword", "HINDSIGHT_BANK_ID")
    bank_id_prefix: str | None = None
    dynamic_bank_id: bool = _setting(False, "HINDSIGHT_DYNAMIC_BANK_ID")
    agent_name: str = _setting("afterword", "HINDSIGHT_AGENT_NAME")
    scoping: Literal["global", "per-project", "per-project-tagged", "tagged"] = _setting(
        "per-project-tagged", "HINDSIGHT_SCOPING"
    )
    bank_mission: str | None = _setting(None, "HINDSIGHT_BANK_MISSION")
    retain_mission: str | None = None
    retain_mode: Literal["full-session", "last-turn", "chunked"] = _setting("full-session", "HINDSIGHT_RETAIN_MODE")
    retain_context: str = "afterword"
    recall_types: tuple[Literal["world", "experience", "observation"], ...] = ("world", "experience")
    mental_models_enabled: bool = True
    mental_model_max_render_chars: int = _setting(16_000, ge=1)
    request_timeout_ms: int = _setting(30_000, "HINDSIGHT_REQUEST_TIMEOUT_MS", ge=1, le=_DAY_MS)
    recall_timeout_ms: int = _setting(30_000, "HINDSIGHT_RECALL_TIMEOUT_MS", ge=1, le=_DAY_MS)
    retain_timeout_ms: int = _setting(60_000, "HINDSIGHT_RETAIN_TIMEOUT_MS", ge=1, le=_DAY_MS)
    reflect_timeout_ms: int = _setting(120_000, "HINDSIGHT_REFLECT_TIMEOUT_MS", ge=1, le=_DAY_MS)
    debug: bool = _setting(False, "HINDSIGHT_DEBUG")
    # Unset, each of these follows its namesake under `memory`.
    auto_recall: bool | None = _setting(None, "HINDSIGHT_AUTO_RECALL")
    auto_retain: bool | None = _setting(None, "HINDSIGHT_AUTO_RETAIN")
    retain_every_n_turns: int | None = _setting(None, "HINDSIGHT_RETAIN_EVERY_N_TURNS", ge=1)
    recall_budget: Budget | None = _setting(None, "HINDSIGHT_RECALL_BUDGET")
    recall_max_tokens: int | None = _setting(None, "HINDSIGHT_RECALL_MAX_TOKENS", ge=1)
    recall_context_turns: int | None = _setting(None, "HINDSIGHT_RECALL_CONTEXT_TURNS", ge=0, le=100)
    recall_max_query_chars: int | None = _setting(None, "HINDSIGHT_RECALL_MAX_QUERY_CHARS", ge=0)


SECTIONS: dict[str, type[Any]] = {"memory": MemorySettings, "memories": LocalSettings, "hindsight": HindsightSettings}


@dataclass(frozen=True)
class Key:
    """One setting, under the name that config.yml knows it by."""

    section: str
    attribute: str
    rules: Mapping[str, Any]

    @property
    def name(self) -> str:
        first, *rest = self.attribute.split("_")
        return f"{self.section}.{first}{''.join(word.capitalize() for word in rest)}"


KEYS = {
    key.name: key
    for section, shape in SECTIONS.items()
    for key in (Key(section, member.name, member.metadata) for member in fields(shape))
}

# omp's settings that mean nothing here. An omp config.yml may hold them without a warning.
OMP_ONLY = frozenset(
    f"{section}.{name}"
    for section, names in {
        "memories": "maxRolloutsPerStartup maxRolloutAgeDays minRolloutIdleHours threadScanLimit stage1Concurrency "
        "phase2LeaseSeconds phase2RetryDelaySeconds phase2HeartbeatSeconds rolloutPayloadPercent "
        "phase1InputTokenLimit fallbackTokenLimit",
        "hindsight": "retainOverlapTurns mentalModelAutoSeed mentalModelRefreshIntervalMs globalScope recallCooldownMs",
    }.items()
    for name in names.split()
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The effective settings. Two that behave alike are equal, wherever their values came from."""

    memory: MemorySettings
    memories: LocalSettings
    hindsight: HindsightSettings
    backend_location: str
    foreign: Mapping[str, Mapping[str, Any]] = field(repr=False, compare=False)
    origins: Mapping[str, str] = field(compare=False)
    warnings: tuple[str, ...] = field(compare=False)

    def value(self, key: Key) -> object:
        return getattr(getattr(self, key.section), key.attribute)

    @property
    def secrets(self) -> tuple[str, ...]:
        values = (self.value(key) for key in KEYS.values() if key.rules.get("secret"))
        # Masking a token such as "test" wherever it stands would ruin ordinary text.
        return tuple(value for value in values if isinstance(value, str) and len(value) >= 8)

    @property
    def lifecycle(self) -> MemorySettings:
        """The `memory` section, overlaid with whatever the live backend's own section says of the same things."""
        own = vars(getattr(self, self.memory.backend)) if self.memory.backend in SECTIONS else {}
        return replace(self.memory, **{name: own[name] for name in vars(self.memory) if own.get(name) is not None})
