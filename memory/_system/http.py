"""HTTP with a bound on time and size, and a token that goes to one host only."""

import time
from typing import Any
from urllib.parse import urlsplit

import httpx

from afterword._errors import UnavailableError
from afterword._system import limits
from afterword._system.threads import BackgroundCall

_CONNECT_SECONDS = 5


def new_client(url: str, token: str | None, *, connections: int = 100) -> httpx.Client:
    """Redirects are never followed, and a proxy is never used for this machine's own servers."""
    parts = urlsplit(url)
    is_loopback = parts.hostname in ("localhost", "::1") or (parts.hostname or "").startswith("127.")
    # Compression is refused because a small reply could unpack to any size.
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
    plain_loopback = is_loopback and parts.scheme == "http"  # No certificates to load, which saves a hook 100 ms.
    pool = httpx.Limits(max_connections=connections, max_keepalive_connections=connections)
    return httpx.Client(
        headers=headers, limits=pool, follow_redirects=False, trust_env=not plain_loopback, verify=not plain_loopback
    )


def bounded_request(
    client: httpx.Client, method: str, url: str, timeout: float, peer: str, **options: Any
) -> tuple[httpx.Response, bytes]:
    """`timeout` covers the whole exchange, however slowly the reply comes. `peer` names it in errors."""
    try:
        # httpx limits each read and not the whole, so only a second thread can stop waiting for slow headers.
        return BackgroundCall(lambda: _request(client, method, url, timeout, peer, options)).result(timeout)
    except TimeoutError:
        raise _too_slow(peer, timeout) from None


def _too_slow(peer: str, timeout: float) -> UnavailableError:
    return UnavailableError(f"{peer} did not answer within {timeout:g} s. Check the server, or raise the timeout.")


def _request(
    client: httpx.Client, method: str, url: str, timeout: float, peer: str, options: dict[str, Any]
) -> tuple[httpx.Response, bytes]:
    deadline = time.monotonic() + timeout
    content = bytearray()
    timeouts = httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS))
    try:
        with client.stream(method, url, timeout=timeouts, **options) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > limits.REPLY_BYTES:
                    raise UnavailableError(f"{peer} sent a reply of over {limits.REPLY_BYTES:,} bytes. Check its URL.")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the reply was too slow")
    # The cause is dropped because it holds the request, and so the token.
    except httpx.TimeoutException:
        raise _too_slow(peer, timeout) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error) if isinstance(error, httpx.NetworkError) else type(error).__name__
        raise UnavailableError(f"{peer} cannot be reached ({cause}). Check that it is running, and its URL.") from None
    return response, bytes(content)
