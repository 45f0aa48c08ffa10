"""The HTTP API of one bank: requests, and the bank's settings.

Failures are raised as typed errors that hold neither the token nor the request.
"""

import json
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import quote

from afterword._errors import RejectedError, UnavailableError
from afterword._system import limits
from afterword._text.sanitize import Sanitizer
from afterword._text.server_errors import Cause, cause_of, retry_after_seconds
from afterword._text.strings import one_line, shorten
from afterword.backends.hindsight.settings import Bank

log = logging.getLogger("afterword.hindsight")

_CONNECTIONS = 32
_BUSY_REQUESTS, _WRITES_WHILE_BUSY = 8, 2
_PAGE = 200
_OPERATIONS_PAGE = 100  # The server refuses more.
_LONGEST_PAUSE_SECONDS = 3600
_LONGEST_TRANSACTION = timedelta(minutes=1)  # A document is dated when its transaction begins.

VERBATIM_STRATEGY = "afterword-verbatim"
_DEFAULT_CHUNK_CHARS = 3000

_NO_TOKEN = (
    "No token was sent, since one goes only to the URL that it is set with. "
    "Set HINDSIGHT_API_TOKEN with HINDSIGHT_API_URL, or hindsight.apiToken beside hindsight.apiUrl."
)


class NotFoundError(UnavailableError):
    """The bank, or something in it, does not exist."""


class ForbiddenError(UnavailableError):
    """The key is valid, but may not do this."""


class _Pool:
    """The connections to one server with one token. They are closed once no client refers to them."""

    def __init__(self, url: str, token: str | None) -> None:
        from afterword._system import http  # It imports httpx.

        client = http.new_client(url, token, connections=_CONNECTIONS)
        self.request = partial(http.bounded_request, client)
        self._under_way: list[None] = []  # A list is a counter that needs no lock.
        self._writes = threading.Semaphore(_WRITES_WHILE_BUSY)
        weakref.finalize(self, client.close).atexit = False  # Closing memory at exit may still need them.

    @contextmanager
    def slot(self, seconds: float) -> Iterator[None]:
        """On a busy server, the requests of writes take turns, or they would make every user's recall late."""
        is_busy = len(self._under_way) >= _BUSY_REQUESTS
        has_turn = is_busy and _is_writing.get() and self._writes.acquire(timeout=seconds)
        self._under_way.append(None)
        try:
            yield
        finally:
            self._under_way.pop()
            if has_turn:
                self._writes.release()


_is_writing = ContextVar("is_writing", default=False)


@contextmanager
def writing() -> Iterator[None]:
    """No turn waits for the requests that this thread makes in the block."""
    token = _is_writing.set(True)
    try:
        yield
    finally:
        _is_writing.reset(token)


# By URL, token and process id, since a forked child must not read from its parent's connections.
_pools: "weakref.WeakValueDictionary[tuple[str, str | None, int], _Pool]" = weakref.WeakValueDictionary()


class Client:
    """Sends the requests for one bank, over connections that all the users of a process share."""

    def __init__(self, bank: Bank, token: str | None, *, timeout_ms: float, debug: bool) -> None:
        self.bank, self._token, self._timeout_ms, self._debug = bank, token, timeout_ms, debug
        self._peer = f"Hindsight at {bank.url}"
        self._pool: _Pool | None = None

    def request(self, method: str, *path: str, bank: str | None = None, **options: Any) -> dict[str, Any]:
        """Send a request, and return its JSON reply.

        `path` holds the URL's segments after the bank's id. `bank` names another bank on the same server.

        `options` are `timeout_ms`, and httpx's `json` and `params`.
        """
        return self._send(method, "".join(f"/{_segment(part)}" for part in (bank or self.bank.id, *path)), **options)

    def request_if_found(self, method: str, *path: str, **options: Any) -> dict[str, Any] | None:
        """Send a request, and return None if the bank, or the thing in it, does not exist."""
        with suppress(NotFoundError):
            return self.request(method, *path, **options)
        return None

    def pages(
        self, *path: str, key: str = "items", params: Mapping[str, Any] | None = None, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """Every item of a listing. A bank that does not exist has none."""
        return _all_items(lambda page: self.request("GET", *path, params={**(params or {}), **page}, **options), key)

    def documents(self, params: Mapping[str, Any], **options: Any) -> list[dict[str, Any]]:
        """Every document that the `params` select, without its text, though others write and delete meanwhile."""
        found = list(self.newest_documents(params, **options))
        if len(found) >= _PAGE:  # One may have been replaced by a new one, after the page of the newest was read.
            recent = datetime.fromisoformat(found[0]["created_at"]) - _LONGEST_TRANSACTION
            found += self.newest_documents({**params, "start_date": recent.isoformat()}, **options)
        return list({each["id"]: each for each in found}.values())

    def banks(self, containing: str) -> list[str]:
        """One request, since every write moves a bank to another page."""
        listing = self._send("GET", "", params={"q": containing, "limit": limits.BANKS})
        banks = _items(listing, "banks")
        if listing.get("total", 0) > len(banks):
            raise RejectedError(f"{self._peer} has over {limits.BANKS:,} banks of that name, which is the limit.")
        return [bank["bank_id"] for bank in banks]

    def connect(self) -> _Pool:
        key = self.bank.url, self._token, os.getpid()
        pool = self._pool = _pools.get(key) or _pools.setdefault(key, _Pool(self.bank.url, self._token))
        return pool

    def close(self) -> None:
        self._pool = None

    def newest_documents(self, params: Mapping[str, Any], **options: Any) -> Iterator[dict[str, Any]]:
        """Each page starts at the time where the last ended. With an offset, a deletion would hide a document."""
        size, end, seen = _PAGE, dict[str, str](), set[str]()
        while page := self.request_if_found(
            "GET", "documents", params={**params, "time_field": "created_at", "limit": size, **end}, **options
        ):
            items = _items(page, "items")
            yield from (new := [each for each in items if each["id"] not in seen])
            if len(items) < size or len(items) == page.get("total"):
                return
            seen.update(each["id"] for each in new)
            size = size if new else 2 * size  # A whole page was written at one time.
            end = {"end_date": (datetime.fromisoformat(items[-1]["created_at"]) + timedelta.resolution).isoformat()}

    def _send(self, method: str, route: str, *, timeout_ms: float | None = None, **options: Any) -> dict[str, Any]:
        pool, started = self.connect(), time.perf_counter()
        url, seconds = f"{self.bank.url}/v1/default/banks{route}", (timeout_ms or self._timeout_ms) / 1000
        with pool.slot(seconds):
            response, content = pool.request(method, url, seconds, self._peer, **options)
        self._trace(f"{method} {route[1:]} → {response.status_code} in {(time.perf_counter() - started) * 1000:.0f} ms")
        body = None
        with suppress(ValueError, RecursionError):
            body = json.loads(content)
        if not response.is_success:
            raise self._error(response.status_code, body, response.headers.get("Retry-After"))
        if isinstance(body, list) and route.endswith("/history"):  # the one listing that comes bare
            return {"items": body}
        if not isinstance(body, dict):
            raise UnavailableError(f"{self._peer} sent a reply that is not a JSON object. Check hindsight.apiUrl.")
        return body

    def _trace(self, line: str) -> None:
        if self._debug and not log.isEnabledFor(logging.DEBUG):
            print(f"afterword: hindsight: {line}", file=sys.stderr)
        log.debug("%s", line)

    def _error(self, status: int, body: Any, retry_after: str | None) -> Exception:
        detail = body.get("detail") if isinstance(body, dict) else None
        if isinstance(detail, list):  # Each validation error also repeats the input, which must not be shown.
            detail = "; ".join(str(fault.get("msg")) for fault in detail if isinstance(fault, dict))
        detail = shown(str(detail or "")[:2000], self._token).rstrip(".")
        answered = f"{self._peer} answered {status}" + (f" ({detail})." if detail else ".")
        if status == 403 and cause_of(detail, status) is Cause.CONTENT:
            return RejectedError(answered)
        if status in (401, 403):
            kind = ForbiddenError if status == 403 else UnavailableError
            advice = "Check HINDSIGHT_API_TOKEN or hindsight.apiToken." if self._token else _NO_TOKEN
            return kind(f"{answered} {advice}", needs_fix=True)
        if status == 404 and " not found" in detail.lower():  # A wrong URL gets a bare "Not Found".
            return NotFoundError(answered)
        if status == 404 and "is disabled" in detail:
            return ForbiddenError(answered, needs_fix=True)
        if status in (404, 405) or 300 <= status < 400:
            return UnavailableError(f"{answered} Check hindsight.apiUrl; redirects are not followed.", needs_fix=True)
        if status in (400, 413, 422):
            return RejectedError(answered)
        return UnavailableError(
            answered, retry_after=min(retry_after_seconds(retry_after) or 0, _LONGEST_PAUSE_SECONDS) or None
        )


def shown(message: str, token: str | None = None) -> str:
    """Prepare the server's words for an error. They are cleaned first, since half a secret would not be found."""
    return shorten(one_line(Sanitizer((token,) if token else ()).redacted(message)), 200)


def _items(listing: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(items := listing.get(key), list):
        raise UnavailableError(f"Hindsight sent a listing that has no `{key}`. Check hindsight.apiUrl.")
    return items


def _all_items(get_page: Callable[[dict[str, int]], dict[str, Any]], key: str) -> Iterator[dict[str, Any]]:
    size = _OPERATIONS_PAGE if key == "operations" else _PAGE
    offset, previous = 0, None
    with suppress(NotFoundError):
        while True:
            page = get_page({"limit": size, "offset": offset})
            if not (items := _items(page, key)) or items == previous:
                return
            yield from items
            offset, previous = offset + len(items), items
            is_last_page = offset >= page["total"] if "total" in page else len(items) != size
            if is_last_page:
                return


def _segment(part: str) -> str:
    """httpx resolves a bare `..`, which would turn deleting a document into deleting its bank."""
    return quote(part, safe="") if part.strip(".") else "%2E" * len(part)


@dataclass(frozen=True)
class BankConfig:
    """A bank's settings. `values` is empty if the bank does not exist yet, or if the key may not read them.

    They are read again for each write, because another process may have deleted the bank, or its owner changed them.
    """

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
    def may_hold(self) -> bool:
        """Whether turns can wait in metadata. The server's policy on what it stores would not see them there."""
        is_screened = (self.values.get("memory_defense") or {}).get("enabled")
        return "retain_strategies" in self.values and self.uses_model and self.keeps_text and not is_screened

    @property
    def chunk_chars(self) -> int:
        """How much text the server gives its model in one call."""
        size = self._in_effect("retain_chunk_size")
        return size if isinstance(size, int) and size > 0 else _DEFAULT_CHUNK_CHARS

    def _in_effect(self, name: str) -> object:
        default_strategy = self.strategies.get(self.values.get("retain_default_strategy") or "") or {}
        return default_strategy.get(name, self.values.get(name))


def read_config(client: Client, timeout_ms: float | None = None) -> BankConfig | None:
    """Return the bank's settings, or None if the bank does not exist."""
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
    """Send the missions that are configured here and differ. Those set by the bank's owner are not erased."""
    if any(config.values.get(name) != text for name, text in missions.items()):
        _put(client, missions)


def define_verbatim_strategy(client: Client, config: BankConfig) -> bool:
    """Add the strategy that stores text word for word, and return whether the bank has it now."""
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
