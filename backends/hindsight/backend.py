"""The backend contract, against one Hindsight bank. docs/hindsight.md describes what is stored there."""

import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from datetime import datetime

from afterword._backend.contract import BackendContext
from afterword._backend.shared import Removal, SharedBackend
from afterword._errors import ConfigError
from afterword._records import Listing, Query, Record
from afterword._scope import Scope
from afterword._text.strings import plural
from afterword._types import Answer, Check, CostEstimate, Entry, Hit, SessionInfo
from afterword.backends.hindsight import briefing, health, store, users
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.documents import Tagging, project_keys
from afterword.backends.hindsight.forgetting import Forgetter, removals_in
from afterword.backends.hindsight.marks import Ledger
from afterword.backends.hindsight.operations import Operations
from afterword.backends.hindsight.search import Search
from afterword.backends.hindsight.settings import Bank, HindsightSettings, bank_for, naming_for, user_suffix
from afterword.backends.hindsight.writer import Writer, estimate_cost

_STATUS_TIMEOUT_MS = 2000
_ABANDONED_SECONDS = 120


class HindsightBackend(SharedBackend):
    """One project of one user, kept as documents in a bank. Making one stays off the network."""

    settings_class = HindsightSettings
    filters_by_metadata = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        settings: HindsightSettings = context.settings
        bank = Bank(**context.address) if context.address else bank_for(settings, context.scope, context.origins)
        self.address = asdict(bank)
        # Writes may be queued for an earlier bank or server. Today's missions, sharing and token are not for those.
        self._naming = naming_for(settings, context.origins) if _is_configured(bank, context) else None
        missions = context._sanitizer.redacted(_missions(settings)) if self._naming else {}
        token = settings.api_token if bank.url == settings.api_url.rstrip("/") else None
        self._bank, self._interrupted = bank, threading.Event()
        self._tagging = Tagging(
            scope=context.scope,
            is_tagged=bank.tagged,
            has_own_bank=bool(self._naming and self._naming.is_per_project),
            shares_with=settings.share_with if self._naming else None,
            tags_sessions=settings.retain_mode == "full-session",
        )
        self._client = client = Client(bank, token, timeout_ms=settings.request_timeout_ms, debug=settings.debug)
        self._ledger = ledger = Ledger(client, context.scope, settings.recall_timeout_ms)
        self._store = store.Store(client, self._tagging, ledger)
        self._operations = operations = Operations(client, context, self._interrupted)
        self._search = Search(client, self._store, ledger, settings, missions)
        self._writer = Writer(client, self._store, operations, ledger, settings, missions)
        self._forgetter = Forgetter(client, self._store, operations, ledger, self._writer)
        self._eraser = users.Eraser(client, self._store, operations, ledger, self._forgetter)

    def retain_as_of(
        self, records: Sequence[Record], asked_at: Mapping[str, float], turns_to_hold: Mapping[str, int] = {}
    ) -> bool:
        # If a removal came while these were on their way, they may have left more than their documents.
        overtaking = self._writer.retain(records, asked_at, turns_to_hold)
        if erase := next((mark for mark in overtaking if mark.kind == "erase"), None):
            self._eraser.finish(erase)
        elif overtaking:
            self._forgetter.sweep()
        return bool(overtaking)

    def idle_sessions(self) -> set[str]:
        return self._writer.idle_sessions()

    def share_masked(self, session: str, masked: str, at: float) -> None:
        self._ledger.add_masked(session, masked, at, project_keys(self.context.scope))

    def masked_since(self, session: str, since: float) -> str | None:
        keys, marks = project_keys(self.context.scope), reversed(self._ledger.latest.all)
        return next(
            (
                each.masked[session]
                for each in marks
                if session in each.masked and each.at > since and each.holds_in(keys)
            ),
            None,
        )

    def finish_abandoned(self) -> None:
        scope, pending = self.context.scope, self._ledger.pending(before=time.time() - _ABANDONED_SECONDS)
        if not (abandoned := [each for each in pending if each.mark.holds_in(project_keys(scope))]):
            return
        names = [] if scope.user else [*users.named_by_banks(self._client), *self._users()]
        scopes = {each.user_hash: each for each in (scope, *(replace(scope, user=name) for name in names))}
        for mark, user_hash, directive, tags in abandoned:
            if theirs := scopes.get(user_hash):
                bank = self._bank.id.removesuffix(user_suffix(scope)) + user_suffix(theirs)
                with self._at(bank, theirs, sees_all=not mark.projects) as backend:
                    if backend._operations.has_write_from_before(mark.at + _ABANDONED_SECONDS):
                        continue
                    if mark.kind == "erase":
                        backend._eraser.finish(mark)
                    else:
                        backend._forgetter.sweep(is_resumed=mark.kind != "write")
            if theirs or not scope.user:  # A user who has no bank has nothing left.
                self._ledger.delete(directive) if mark.kind == "write" else self._ledger.clear_pending(directive, tags)

    def remove(self, removal: Removal) -> list[str]:
        if removal.selectors:
            return self._forgetter.forget(removal)
        if not removal.everywhere:
            return self._eraser.erase(removal)
        ids = []
        for bank in self._user_s_banks():
            with self._at(bank, self.context.scope, sees_all=True) as whole:
                ids += whole._eraser.erase(removal)
        return ids

    def removals(self) -> list[Removal]:
        return list(removals_in(self._ledger.read(), project_keys(self.context.scope)))

    def users_with_removals(self, since: float) -> set[str]:
        return self._ledger.users_with_removals(since)

    def _users(self) -> list[str]:
        return users.list_users(self._client, self._tagging)

    def other_holders(self, keys: Collection[str]) -> list[str]:
        return sorted(set(users.other_holders(self._client, self._store, self._user_s_banks(), keys)))

    def recall(self, query: Query) -> list[Hit]:
        return self._search.recall(query)

    def reflect(self, query: Query) -> Answer:
        return self._search.reflect(query)

    def briefing(self) -> str:
        return self._briefing_with_sources()[0]

    def briefing_sources(self) -> dict[str, list[str]]:
        return self._briefing_with_sources()[1]

    def _briefing_with_sources(self) -> tuple[str, dict[str, list[str]]]:
        own, sources = briefing.of_user(self._store) if self.context.scope.user else ("", {})
        models = briefing.mental_models(self._client, self._tagging, self.context.settings)
        return "\n\n".join(filter(None, [own, models])), sources

    def export(self) -> Iterator[Record]:
        return self._store.export()

    def list_entries(self, listing: Listing) -> list[Entry]:
        return store.list_entries(self._store, listing)

    def get_entry(self, id: str, context: int) -> Entry | None:
        return store.get_entry(self._store, id, context) or store.get_observation(self._client, self._store, id)

    def list_sessions(self, listing: Listing) -> list[SessionInfo]:
        return store.list_sessions(self._store, listing)

    def find_ids(self, start: str) -> dict[str, datetime]:
        return store.find_ids(self._store, start)

    def find_session_ids(self, start: str) -> dict[str, datetime]:
        return store.find_session_ids(self._store, start)

    def estimate_cost(self, records: Sequence[Record]) -> CostEstimate | None:
        return estimate_cost(records, self._client, self._store) if records else None

    def status(self) -> dict[str, str]:
        client, tagging = self._client, self._tagging
        listing = client.request_if_found("GET", "documents", params={"limit": 1}, timeout_ms=_STATUS_TIMEOUT_MS)
        return {
            "server": self._bank.url,
            "bank": self._bank.id,
            "tags": ", ".join(tagging.written) if self._bank.tagged else "none",
            "stored": f"{plural(listing['total'], 'document')} in the bank" if listing else "nothing yet",
        }

    def check_health(self, repair: bool) -> list[Check]:
        self.status()  # If the server hangs, this fails sooner than the requests that follow.
        checks = [health.repair(self._store, self._writer, self.context)] if repair else []
        checks += health.check_bank(self._client, self._store)
        checks += health.find_other_clients(self._client, self.context, self._tagging)
        return checks

    def import_dependencies(self) -> None:
        self._client.connect()

    def stop_waiting(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        self._client.close()

    def _at(self, bank: str, scope: Scope, *, sees_all: bool) -> "closing[HindsightBackend]":
        address = asdict(replace(self._bank, id=bank, tagged=self._bank.tagged and not sees_all))
        return closing(HindsightBackend(replace(self.context, scope=scope, address=address)))

    def _user_s_banks(self) -> list[str]:
        return [self._bank.id, *users.sibling_banks(self._client, self.context.scope, self._naming)]


def _is_configured(bank: Bank, context: BackendContext) -> bool:
    with suppress(ConfigError):
        return not context.address or bank == bank_for(context.settings, context.scope, context.origins)
    return False


def _missions(settings: HindsightSettings) -> dict[str, str]:
    missions = {"reflect_mission": settings.bank_mission, "retain_mission": settings.retain_mission}
    return {name: text for name, text in missions.items() if text}
