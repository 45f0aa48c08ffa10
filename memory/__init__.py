"""Long-term memory for AI agents, with a backend you can change at any moment.

The names here, `afterword.testing` and `afterword.integrations` are the public interface. Each is imported on first
use, because a hook may have only a second to run.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from afterword._async import AsyncMemory, AsyncSession
    from afterword._backend.contract import Backend, BackendContext, MaintenanceRun, ParsedTranscript
    from afterword._errors import (
        AfterwordError,
        BackendError,
        ConfigError,
        InputError,
        RejectedError,
        StorageError,
        UnavailableError,
    )
    from afterword._memory import Memory
    from afterword._records import Listing, Query, Record, Selector
    from afterword._session.session import Session
    from afterword._types import (
        Answer,
        BriefingLine,
        Change,
        Check,
        ConsolidationReport,
        CostEstimate,
        Entry,
        Event,
        Hit,
        Injection,
        Item,
        Project,
        SessionInfo,
        SessionResult,
        Status,
        TeamNote,
        Tool,
        Turn,
    )

__all__ = [
    "AfterwordError",
    "Answer",
    "AsyncMemory",
    "AsyncSession",
    "Backend",
    "BackendContext",
    "BackendError",
    "BriefingLine",
    "Change",
    "Check",
    "ConfigError",
    "ConsolidationReport",
    "CostEstimate",
    "Entry",
    "Event",
    "Hit",
    "Injection",
    "InputError",
    "Item",
    "Listing",
    "MaintenanceRun",
    "Memory",
    "ParsedTranscript",
    "Project",
    "Query",
    "Record",
    "RejectedError",
    "Selector",
    "Session",
    "SessionInfo",
    "SessionResult",
    "Status",
    "StorageError",
    "TeamNote",
    "Tool",
    "Turn",
    "UnavailableError",
]

# The modules that are searched for a name, from the quickest to import to the slowest.
_MODULES = ("_errors", "_types", "_records", "_backend.contract", "_memory", "_async")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("afterword")
    if name in __all__:
        for module in _MODULES:
            if value := getattr(_import_module(f"afterword.{module}"), name, None):
                globals()[name] = value
                return value
    raise AttributeError(f"module 'afterword' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
