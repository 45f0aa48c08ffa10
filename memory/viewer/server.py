"""Route requests to pages and actions, render them, and serve that on loopback."""

import socket
from importlib.resources import files
from urllib.parse import quote

import jinja2
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from afterword import AfterwordError, InputError, UnavailableError
from afterword.viewer.actions import ACTIONS
from afterword.viewer.guard import ADDRESS, STYLESHEET, Access, Guard
from afterword.viewer.pages import PAGES
from afterword.viewer.visit import MissingError, View, Visit, address
from afterword.viewer.wording import FILTERS
from afterword.viewer.workspace import Workspace

_BODY_BYTES, _HEAD_BYTES = 200_000, 64_000
_FAULTS = (
    (MissingError, 404, "Not here"),
    (InputError, 400, "That could not be done"),
    (UnavailableError, 503, "Memory cannot be reached"),
    (AfterwordError, 500, "Memory has a fault"),
)

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("afterword.viewer"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= FILTERS
_templates.globals["address"] = address


def listen(port: int) -> socket.socket:
    """Port 0 is any free one."""
    try:
        listener = socket.create_server((ADDRESS, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise AfterwordError(f"Cannot listen on port {port}: {cause}. Leave out --port to get a free one.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each page waits 40 ms for an ACK.
    return listener


def server_for(workspace: Workspace, access: Access) -> uvicorn.Server:
    style = files("afterword.viewer").joinpath("style.css").read_bytes()
    first = f"{access.root}{quote(workspace.first.memory.scope.key, safe='')}/"

    async def respond(request: Request) -> Response:
        fields = QueryParams(await request.body()) if request.method == "POST" else request.query_params
        return await run_in_threadpool(_respond, workspace, request, fields)

    app = Starlette(
        routes=[
            Route(STYLESHEET, lambda request: Response(style, media_type="text/css")),
            Route(access.root, lambda request: RedirectResponse(first, 303)),
            Route(access.root + "{project}/{screen:path}", respond, methods=["GET", "POST"]),
        ],
        exception_handlers={HTTPException: _http_fault, Exception: _http_fault},
        max_body_size=_BODY_BYTES,
    )
    config = uvicorn.Config(
        Guard(app, access, _fault),
        http="h11",
        h11_max_incomplete_event_size=_HEAD_BYTES,
        ws="none",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        access_log=False,  # Addresses hold the sign-in token, and what was searched for.
        log_config=None,
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)


def _respond(workspace: Workspace, request: Request, fields: QueryParams) -> Response:
    screen, visit = request.path_params["screen"], None
    try:
        visit = Visit(workspace, workspace.project(request.path_params["project"]), screen, fields)
        if not (handler := (ACTIONS if request.method == "POST" else PAGES).get(screen)):
            raise MissingError("The viewer has no such page.")
        result = handler(visit)
    except AfterwordError as error:
        status, title = next((status, title) for kind, status, title in _FAULTS if isinstance(error, kind))
        return _fault(status, title, str(error), visit)
    if isinstance(result, View):
        return _render(result, visit)
    workspace.notice = result.strip()
    return RedirectResponse("./" + visit.text("back").removeprefix("./"), 303)  # So it cannot lead to another site.


def _render(view: View, visit: Visit | None, status: int = 200) -> Response:
    notice = ""
    if visit:
        notice, visit.workspace.notice = visit.workspace.notice, ""
    page = _templates.get_template(f"{view.template}.html").render(view.values, visit=visit, notice=notice)
    return HTMLResponse(page.encode(errors="replace"), status)  # A folder's name need not be valid Unicode.


def _fault(status: int, title: str, message: str, visit: Visit | None = None) -> Response:
    return _render(View("fault", {"title": title, "message": message, "status": status}), visit, status)


def _http_fault(request: Request, error: Exception) -> Response:
    """An unexpected error's own text has not been cleaned of secrets, so it is not shown."""
    if isinstance(error, HTTPException):
        return _fault(error.status_code, error.detail, "Nothing was changed. Go back, and try again.")
    return _fault(500, "The viewer has a fault", "The terminal that runs `afterword ui` has the details.")
