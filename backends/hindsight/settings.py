"""The Hindsight backend's settings. config.example.yml explains each one."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from afterword._backend.settings import DAY_MS, setting
from afterword._types import Budget


@dataclass(frozen=True)
class HindsightSettings:
    api_url: str = setting("http://localhost:8888", "HINDSIGHT_API_URL", url=True)
    api_token: str | None = setting(None, "HINDSIGHT_API_TOKEN", secret=True)
    bank_id: str = setting("afterword", "HINDSIGHT_BANK_ID")
    bank_id_prefix: str | None = None
    dynamic_bank_id: bool = setting(False, "HINDSIGHT_DYNAMIC_BANK_ID")
    agent_name: str = setting("afterword", "HINDSIGHT_AGENT_NAME")
    scoping: Literal["global", "per-project", "per-project-tagged", "tagged"] = setting(
        "per-project-tagged", "HINDSIGHT_SCOPING"
    )
    share_with: Literal["omp", "claude-code", "codex", "opencode", "coding-agent"] | None = None
    bank_mission: str | None = setting(None, "HINDSIGHT_BANK_MISSION")
    retain_mission: str | None = None
    retain_mode: Literal["full-session", "last-turn", "chunked"] = setting("full-session", "HINDSIGHT_RETAIN_MODE")
    retain_overlap_turns: int = setting(2, ge=0, le=100)
    retain_context: str = "afterword"
    recall_types: tuple[Literal["world", "experience", "observation"], ...] = ("world", "experience")
    mental_models_enabled: bool = True
    mental_model_max_render_chars: int = setting(16_000, ge=1)
    request_timeout_ms: int = setting(30_000, "HINDSIGHT_REQUEST_TIMEOUT_MS", ge=1, le=DAY_MS)
    recall_timeout_ms: int = setting(30_000, "HINDSIGHT_RECALL_TIMEOUT_MS", ge=1, le=DAY_MS)
    retain_timeout_ms: int = setting(60_000, "HINDSIGHT_RETAIN_TIMEOUT_MS", ge=1, le=DAY_MS)
    reflect_timeout_ms: int = setting(120_000, "HINDSIGHT_REFLECT_TIMEOUT_MS", ge=1, le=DAY_MS)
    debug: bool = setting(False, "HINDSIGHT_DEBUG")
    # Each of these, if it is set, overrides the setting of the same name in the section `memory`.
    auto_recall: bool | None = setting(None, "HINDSIGHT_AUTO_RECALL")
    auto_retain: bool | None = setting(None, "HINDSIGHT_AUTO_RETAIN")
    retain_every_n_turns: int | None = setting(None, "HINDSIGHT_RETAIN_EVERY_N_TURNS", ge=1)
    recall_budget: Budget | None = setting(None, "HINDSIGHT_RECALL_BUDGET")
    recall_max_tokens: int | None = setting(None, "HINDSIGHT_RECALL_MAX_TOKENS", ge=1)
    recall_context_turns: int | None = setting(None, "HINDSIGHT_RECALL_CONTEXT_TURNS", ge=0, le=100)
    recall_max_query_chars: int | None = setting(None, "HINDSIGHT_RECALL_MAX_QUERY_CHARS", ge=0)

    # These settings belong to the omp agent and have no effect here. They are listed so that an omp config.yml loads
    # without warnings.
    ignored_keys: ClassVar = (
        "mentalModelAutoSeed",
        "mentalModelRefreshIntervalMs",
        "globalScope",
        "recallCooldownMs",
    )
