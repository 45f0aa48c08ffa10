"""Reads a bank's settings, and adds what Afterword needs to them.

They are read again for each write, because another process may have deleted the bank, or its owner changed them.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from afterword._errors import RejectedError, UnavailableError
from afterword.backends.hindsight.client import Client, ForbiddenError

VERBATIM_STRATEGY = "afterword-verbatim"
_DEFAULT_CHUNK_CHARS = 3000


@dataclass(frozen=True)
class BankConfig:
    """`values` is empty if the bank does not exist yet, or if the key may not read its settings."""

    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def strategies(self) -> dict[str, Any]:
        return dict(self.values.get("retain_strategies") or {})

    @property
    def keeps_text(self) -> bool:
        return self._in_effect("store_document_text") is not False

    @property
    def uses_model(self) -> bool:
        return self._in_effect("retain_extraction_mode") != "chunks"

    @property
    def chunk_chars(self) -> int:
        """How much text the server gives its model in one call."""
        size = self._in_effect("retain_chunk_size")
        return size if isinstance(size, int) and size > 0 else _DEFAULT_CHUNK_CHARS

    def _in_effect(self, name: str) -> object:
        default_strategy = self.strategies.get(self.values.get("retain_default_strategy") or "") or {}
        return default_strategy.get(name, self.values.get(name))


def read_config(client: Client, timeout_ms: float | None = None) -> BankConfig | None:
    """None if the bank does not exist."""
    try:
        reply = client.request_if_found("GET", "config", timeout_ms=timeout_ms)
    except ForbiddenError:
        return BankConfig()
    return None if reply is None else BankConfig(reply.get("config") or {})


def prepare_bank(client: Client, missions: Mapping[str, str]) -> BankConfig:
    """Create the bank if need be, so that the server's defaults can be read before the first write."""
    config = read_config(client)
    if config is None:
        with suppress(ForbiddenError):
            _put(client, missions)
        return read_config(client) or BankConfig()
    set_missions(client, config, missions)
    return config


def set_missions(client: Client, config: BankConfig, missions: Mapping[str, str]) -> None:
    """Only the missions that are configured here are sent, so that those set by the bank's owner are not erased."""
    if any(config.values.get(name) != text for name, text in missions.items()):
        _put(client, missions)


def define_verbatim_strategy(client: Client, config: BankConfig) -> bool:
    """Returns whether the bank has the strategy now."""
    if VERBATIM_STRATEGY in config.strategies:
        return True
    if "retain_strategies" not in config.values:  # An update replaces all the strategies, so they must be known.
        return False
    strategies = config.strategies | {VERBATIM_STRATEGY: {"retain_extraction_mode": "chunks"}}
    try:
        client.request("PATCH", "config", json={"updates": {"retain_strategies": strategies}})
    except (ForbiddenError, RejectedError):
        return False
    return True


def _put(client: Client, missions: Mapping[str, str]) -> None:
    try:
        client.request("PUT", json=dict(missions))
    except RejectedError as error:  # The settings are at fault, so the queued writes must not be rejected.
        raise UnavailableError(f"{error} Check hindsight.bankId and hindsight.bankMission.", needs_fix=True) from error
