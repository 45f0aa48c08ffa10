"""A real Chromium with axe-core, each installed on first use, and the viewer as a process."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from support import CACHE
from support.helpers import AFTERWORD
from support.programs import path_with_node

_FIRST_ENVIRONMENT = dict(os.environ)  # Each test moves HOME.
_NO_TRAFFIC = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_AXE = "4.11.0"
os.environ.setdefault("PLAYWRIGHT_BROWSERS_PATH", str(CACHE / "playwright"))


def _chromium_path():
    """One that is on PATH, else Debian's, else Playwright's own, for which this returns None."""
    if path := shutil.which("chromium") or shutil.which("chromium-browser"):
        return path
    if os.path.exists("/etc/debian_version") and os.geteuid() == 0:  # noqa: PTH110
        variables = _FIRST_ENVIRONMENT | {"DEBIAN_FRONTEND": "noninteractive"}
        for words in (["update"], ["install", "--yes", "--no-install-recommends", "chromium", "fonts-dejavu-core"]):
            subprocess.run(["apt-get", "-qq", *words], check=True, env=variables)
        return shutil.which("chromium")
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return None


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = _chromium_path()
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_NO_TRAFFIC) as browser:
        yield browser


@cache
def _axe_source():
    folder = CACHE / f"axe-core-{_AXE}"
    if not (source := folder / "node_modules/axe-core/axe.min.js").exists():
        options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
        variables = _FIRST_ENVIRONMENT | {"PATH": path_with_node()}
        subprocess.run(["npm", "install", *options, f"axe-core@{_AXE}"], check=True, env=variables)
    return source.read_text("utf-8")


def accessibility_faults(page):
    """By all of axe's default rules: WCAG A and AA, and its best practices."""
    page.evaluate(_axe_source())
    violations = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")["violations"]
    return [f"{each['id']}: {node['html'][:200]}" for each in violations for node in each["nodes"]]


@contextmanager
def viewer(*arguments, command=(AFTERWORD, "ui"), has_browser=False, **options):
    """Yields the sign-in link."""
    words = [*command, *([] if has_browser else ["--no-browser"]), *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            link = process.stdout.readline().strip()
            assert link.startswith("http://127.0.0.1:"), "the viewer did not start"
            yield link
        finally:
            process.terminate()


@contextmanager
def signed_in(link):
    """A client whose base URL is the first project's, and that sends forms as a browser would."""
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=120) as client:
        client.base_url = client.get(link).url
        client.headers["Origin"] = link.partition("/sign-in")[0]
        yield client


@contextmanager
def other_site(page):
    """Serve that HTML on another port of loopback. Yields its URL, and the `Cookie` header of each request."""
    cookies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{page}".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", cookies
        finally:
            server.shutdown()
