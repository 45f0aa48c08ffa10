"""Real components for tests and benchmarks, installed on first use and kept in one cache."""

import os
from pathlib import Path

# Read at import, before a test moves HOME.
CACHE = Path(os.environ.get("AFTERWORD_DEV_CACHE") or Path.home() / ".cache" / "afterword-dev")
ROOT = Path(__file__).parents[2]
os.environ.setdefault("HF_HOME", str(CACHE / "huggingface"))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
