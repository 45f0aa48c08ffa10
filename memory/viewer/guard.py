"""Who may use the viewer: a browser on this machine that has opened a sign-in link, from the viewer's own pages."""

import secrets
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ADDRESS = "127.0.0.1"
STYLESHEET = "/style.css"
_COOKIE = "afterword"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # What is forgotten must not stay in the browser's cache.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With `no-referrer`, our own forms would be sent with `Origin: null`.
    "X-Content-Type-Options": "nosniff",
}
_SIGN_IN = "Open the link that `afterword ui` printed. It works once, so for another, run that command again."


class Access:
    """The secrets of one run.

    A browser sends a cookie to every port of its host, where another program may listen. So the cookie is set for
    a `root` path that cannot be guessed, and all pages are under that.
    """

    def __init__(self, port: int) -> None:
        suffix = "" if port == 80 else f":{port}"
        self.hosts = (ADDRESS + suffix, "localhost" + suffix)
        self.root, self.cookie = f"/{secrets.token_urlsafe(12)}/", secrets.token_urlsafe(32)
        self._tokens: list[str] = []

    def new_link(self) -> str:
        self._tokens.append(secrets.token_urlsafe(24))
        return f"http://{self.hosts[0]}/sign-in?token={self._tokens[-1]}"

    def redeem(self, token: str) -> bool:
        if is_valid := any(_matches(token, each) for each in self._tokens):
            self._tokens.remove(token)
        return is_valid


class Guard:
    """Stands in front of `app`. `refusal` makes a page from a status, a title and advice."""

    def __init__(self, app: ASGIApp, access: Access, refusal: Callable[[int, str, str], Response]) -> None:
        self._app, self._access, self._refusal = app, access, refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._intercept(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        access, path = self._access, request.scope["path"]
        if request.headers.get("host") not in access.hosts:  # Any site can point a name of its own at this machine.
            return self._refusal(400, "Wrong address", f"The viewer answers only at `{access.hosts[0]}`.")
        if request.method not in ("GET", "HEAD") and not _is_from_own_page(request):
            return self._refusal(403, "Nothing was changed", "Changes are taken only from the viewer's own pages.")
        if path == "/sign-in" and request.method == "GET" and access.redeem(request.query_params.get("token", "")):
            response = RedirectResponse(access.root, 303)
            response.set_cookie(_COOKIE, access.cookie, path=access.root, httponly=True, samesite="lax")
            return response
        is_signed_in = path.startswith(access.root) and _matches(request.cookies.get(_COOKIE, ""), access.cookie)
        return None if is_signed_in or path == STYLESHEET else self._refusal(403, "Sign in with a link", _SIGN_IN)


def _is_from_own_page(request: Request) -> bool:
    """Another port of this host is `same-site`, so that is not enough. An old browser sends only `Origin`."""
    site, origin, own = request.headers.get("sec-fetch-site"), request.headers.get("origin"), request.headers["host"]
    return bool(site or origin) and site in (None, "same-origin") and origin in (None, f"http://{own}")


def _matches(given: str, secret: str) -> bool:
    return given.isascii() and secrets.compare_digest(given, secret)
