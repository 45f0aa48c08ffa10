"""Puts together the objects that work on one bank."""

import threading
from contextlib import suppress

from afterword._backend.arguments import BackendContext
from afterword._errors import ConfigError
from afterword._text.secrets import redact
from afterword.backends.hindsight.banks import Bank, bank_for, naming_for
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.forgetting import Forgetter
from afterword.backends.hindsight.operations import Operations
from afterword.backends.hindsight.search import Search
from afterword.backends.hindsight.settings import HindsightSettings
from afterword.backends.hindsight.store import Store
from afterword.backends.hindsight.tags import Tagging
from afterword.backends.hindsight.writer import Writer


class Connection:
    """Making one stays off the network. Setting `interrupted` ends any wait for the server's operations."""

    def __init__(self, bank: Bank, context: BackendContext, interrupted: threading.Event) -> None:
        settings: HindsightSettings = context.settings
        # Writes may be queued for an earlier bank or server. Today's missions, sharing and token are not for those.
        self.naming = naming_for(settings, context.origins) if _is_configured(bank, context) else None
        missions = _missions(settings) if self.naming else {}
        token = settings.api_token if bank.url == settings.api_url.rstrip("/") else None
        self.tagging = Tagging(
            scope=context.scope,
            is_tagged=bank.tagged,
            has_own_bank=bool(self.naming and self.naming.is_per_project),
            shares_with=settings.share_with if self.naming else None,
            tags_sessions=settings.retain_mode == "full-session",
        )
        self.client = Client(bank, token, timeout_ms=settings.request_timeout_ms, debug=settings.debug)
        self.store = Store(self.client, self.tagging)
        self.operations = Operations(self.client, context, interrupted)
        self.search = Search(self.client, self.tagging, settings, missions)
        self.writer = Writer(self.client, self.store, self.operations, self.tagging, settings, missions)
        self.forgetter = Forgetter(self.client, self.store, self.writer, self.tagging)


def _is_configured(bank: Bank, context: BackendContext) -> bool:
    with suppress(ConfigError):
        return not context.address or bank == bank_for(context.settings, context.scope, context.origins)
    return False


def _missions(settings: HindsightSettings) -> dict[str, str]:
    missions = {"reflect_mission": settings.bank_mission, "retain_mission": settings.retain_mission}
    return {name: redact(text) for name, text in missions.items() if text}
