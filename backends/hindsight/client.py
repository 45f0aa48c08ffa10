"""The HTTP API of one bank. Failures are raised as typed errors that hold neither the token nor the request."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from afterword._errors import RejectedError, UnavailableError
from afterword._system.http import bounded_request
from afterword._text.secrets import redact
from afterword._text.strings import one_line, parse_time, shorten
from afterword.backends.hindsight import pool
from afterword.backends.hindsight.banks import Bank

log = logging.getLogger("afterword.hindsight")

_PAGE = 200
_OPERATIONS_PAGE = 100  # The server refuses more.
_LONGEST_PAUSE_SECONDS = 3600


class NotFoundError(UnavailableError):
    """The bank, or something in it, does not exist."""


class ForbiddenError(UnavailableError):
    """The key is valid, but may not do this."""


class Client:
    """Making one is cheap: it joins the process's connections to the server when it is first used."""

    def __init__(self, bank: Bank, token: str | None, *, timeout_ms: float, debug: bool) -> None:
        self.bank, self._token, self._timeout_ms, self._debug = bank, token, timeout_ms, debug
        self._peer = f"Hindsight at {bank.url}"

    def request(self, method: str, *path: str, bank: str | None = None, **options: Any) -> dict[str, Any]:
        """`path` holds the URL's segments after the bank's id. `bank` names another bank on the same server.

        `options` are `timeout_ms`, and httpx's `json` and `params`.
        """
        return self._send(method, "".join(f"/{_segment(part)}" for part in (bank or self.bank.id, *path)), **options)

    def request_if_found(self, method: str, *path: str, **options: Any) -> dict[str, Any] | None:
        """None when the bank, or the thing in it, does not exist."""
        with suppress(NotFoundError):
            return self.request(method, *path, **options)
        return None

    def pages(
        self, *path: str, key: str = "items", params: Mapping[str, Any] | None = None, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """Every item of a listing. A bank that does not exist has none."""
        return _all_items(lambda page: self.request("GET", *path, params={**(params or {}), **page}, **options), key)

    def banks(self, containing: str) -> list[str]:
        listed = _all_items(lambda page: self._send("GET", "", params={"q": containing, **page}), "banks")
        return [bank["bank_id"] for bank in listed]

    def connect(self) -> None:
        pool.join(self, self.bank.url, self._token)

    def close(self) -> None:
        pool.leave(self, self.bank.url, self._token)

    def _send(self, method: str, route: str, *, timeout_ms: float | None = None, **options: Any) -> dict[str, Any]:
        http, started = pool.join(self, self.bank.url, self._token), time.perf_counter()
        url, seconds = f"{self.bank.url}/v1/default/banks{route}", (timeout_ms or self._timeout_ms) / 1000
        response, content = bounded_request(http, method, url, seconds, self._peer, **options)
        self._trace(f"{method} {route[1:]} → {response.status_code} in {(time.perf_counter() - started) * 1000:.0f} ms")
        body = None
        with suppress(ValueError, RecursionError):
            body = json.loads(content)
        if not response.is_success:
            raise self._error(response.status_code, body, response.headers.get("Retry-After"))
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
        detail = shorten(one_line(redact(str(detail or "")[:2000], filter(None, [self._token]))), 200).rstrip(".")
        answered = f"{self._peer} answered {status}" + (f" ({detail})." if detail else ".")
        if status in (401, 403):
            kind = ForbiddenError if status == 403 else UnavailableError
            return kind(f"{answered} Check HINDSIGHT_API_TOKEN or hindsight.apiToken.", needs_fix=True)
        if status == 404 and detail.lower().endswith(" not found"):
            return NotFoundError(answered)
        if status == 404 and "is disabled" in detail:
            return ForbiddenError(answered, needs_fix=True)
        if status in (404, 405) or 300 <= status < 400:
            return UnavailableError(f"{answered} Check hindsight.apiUrl; redirects are not followed.", needs_fix=True)
        if status in (400, 413, 422):
            return RejectedError(answered)
        return UnavailableError(answered, retry_after=_retry_after_seconds(retry_after))


def _all_items(get_page: Callable[[dict[str, int]], dict[str, Any]], key: str) -> Iterator[dict[str, Any]]:
    size = _OPERATIONS_PAGE if key == "operations" else _PAGE
    offset, previous = 0, None
    with suppress(NotFoundError):
        while True:
            page = get_page({"limit": size, "offset": offset})
            if key not in page:
                raise UnavailableError(f"Hindsight sent a listing that has no `{key}`. Check hindsight.apiUrl.")
            if not (items := page[key]) or items == previous:
                return
            yield from items
            offset, previous = offset + len(items), items
            is_last_page = offset >= page["total"] if "total" in page else len(items) != size
            if is_last_page:
                return


def _segment(part: str) -> str:
    """httpx resolves a bare `..`, which would turn deleting a document into deleting its bank."""
    return quote(part, safe="") if part.strip(".") else "%2E" * len(part)


def _retry_after_seconds(retry_after: str | None) -> float | None:
    try:
        pause = float(retry_after or "")
    except ValueError:
        moment = parse_time(retry_after)
        pause = moment.timestamp() - time.time() if moment else 0
    return min(pause, _LONGEST_PAUSE_SECONDS) if pause > 0 else None
