"""The local backend's settings, in the section `memories`. config.example.yml explains each one."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from afterword._backend.contract import setting


@dataclass(frozen=True)
class LocalSettings:
    model: str = setting("extractive", "AFTERWORD_MODEL")
    profile: Literal["coding", "assistant"] = "coding"
    model_url: str | None = setting(None, "AFTERWORD_MODEL_URL", url=True)
    model_api_key: str | None = setting(None, "AFTERWORD_MODEL_API_KEY", secret=True, sent_to=("model_url", "model"))
    context_window: int | None = setting(None, ge=1024)
    model_timeout_seconds: int = setting(300, ge=1, le=86_400)
    max_calls_per_run: int = setting(500, ge=0)
    max_calls_per_day: int = setting(200, ge=0)
    max_seconds_per_run: int = setting(1800, ge=1, le=864_000)
    stage1_lease_seconds: int = setting(120, ge=1, le=86_400)
    stage1_retry_delay_seconds: int = setting(120, ge=0, le=864_000)
    max_raw_memories_for_global: int = setting(200, ge=1, le=1_000_000)
    digest_max_chars: int = setting(8000, ge=1000)
    summary_injection_token_limit: int = setting(3300, ge=100)
    embedding_model: str = setting("Xenova/all-MiniLM-L6-v2", "AFTERWORD_EMBEDDING_MODEL")

    # These settings belong to the omp agent and have no effect here. They are listed so that an omp config.yml loads
    # without warnings.
    ignored_keys: ClassVar = (
        "maxRolloutsPerStartup",
        "maxRolloutAgeDays",
        "minRolloutIdleHours",
        "threadScanLimit",
        "stage1Concurrency",
        "phase2LeaseSeconds",
        "phase2RetryDelaySeconds",
        "phase2HeartbeatSeconds",
        "rolloutPayloadPercent",
        "phase1InputTokenLimit",
        "fallbackTokenLimit",
        "rerankModel",  # This one was Afterword's own.
    )
