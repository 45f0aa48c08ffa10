import os
import threading
import uuid
from contextlib import ExitStack

import httpx
import pytest
import respx
from hypothesis import HealthCheck, settings

from afterword import Memory

from support import transcripts
from support.fake_hindsight import TOKEN, URL, FakeHindsight
from support.hindsight_server import HindsightServer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=5000)
settings.load_profile("seeded")

_SETTING_PREFIXES = ("AFTERWORD_", "HINDSIGHT_", "XDG_", "LANGSMITH_", "LANGCHAIN_")
# No real login may reach a host that a test runs.
_LOGIN_PREFIXES = ("ANTHROPIC_", "CLAUDE", "CODEX_", "OPENAI_", "PI_")
_LOGIN_PREFIXES += ("COPILOT_", "CURSOR_", "GEMINI_", "GH_", "GITHUB_", "GOOGLE_", "OPENCODE_")
_RAM_DISK = "/dev/shm"


def pytest_configure(config):
    """On a disk, the quick tests spend a quarter of their time syncing. Some run programs that they write."""
    is_quick = config.option.markexpr == "not slow"
    if is_quick and os.access(_RAM_DISK, os.W_OK) and not os.statvfs(_RAM_DISK).f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _RAM_DISK)


@pytest.hookimpl(tryfirst=True)  # The marks must be in place before `-m` selects by them.
def pytest_collection_modifyitems(items):
    """Mark every test that needs the real Hindsight server as slow."""
    for item in items:
        if "_hindsight_server" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The agent dir. Every test gets its own, its own HOME, and an empty project as its working directory."""
    for name in [name for name in os.environ if name.startswith(_SETTING_PREFIXES + _LOGIN_PREFIXES)]:
        monkeypatch.delenv(name)
    for folder in ("user", "api/.git"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "user"))
    monkeypatch.setenv("AFTERWORD_HOME", str(tmp_path / "agent dir"))
    monkeypatch.chdir(tmp_path / "api")
    return tmp_path / "agent dir"


@pytest.fixture
def configure(home):
    def write(text):
        home.mkdir(mode=0o700, exist_ok=True)
        (home / "config.yml").write_bytes(text.encode() if isinstance(text, str) else text)
        return home / "config.yml"

    return write


@pytest.fixture
def opened():
    """`Memory.open`, closed when the test ends."""
    with ExitStack() as stack:
        yield lambda backend="local", **options: stack.enter_context(Memory.open(backend=backend, **options))


@pytest.fixture
def fake(monkeypatch):
    """A fake Hindsight server. Request it before `opened`, so that it outlives the memories that use it."""
    monkeypatch.setenv("HINDSIGHT_API_URL", URL)
    monkeypatch.setenv("HINDSIGHT_API_TOKEN", TOKEN)
    server = FakeHindsight()
    with respx.mock(assert_all_called=False) as router:
        router.route(host="127.0.0.1").mock(side_effect=server)
        router.route().pass_through()
        yield server


@pytest.fixture
def hung(fake):
    """The fake server takes each request, and does not answer until the test has ended."""
    ended = threading.Event()
    fake.fault = lambda request: ended.wait(60) and None
    yield fake
    ended.set()


@pytest.fixture(scope="session")
def _hindsight_server():
    with HindsightServer() as server:
        yield server


@pytest.fixture
def server(_hindsight_server, monkeypatch):
    """The real Hindsight server. The test fails if the server ignores a parameter of any request."""
    send, ignored = httpx.Client.send, []

    def watched(client, request, **options):
        response = send(client, request, **options)
        ignored.extend(response.headers.get_list("X-Ignored-Params"))
        return response

    monkeypatch.setattr(httpx.Client, "send", watched)
    yield _hindsight_server
    assert ignored == []


@pytest.fixture
def bank():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def machine(opened, tmp_path, bank):
    """Opens one instance of a service, with a disk of its own. Without a `server`, it uses the fake."""

    def open(server=None, *, project="shop", backend="hindsight", settings=(), home=None, **options):
        address = {"apiUrl": server.url, "apiToken": server.token, "bankId": bank} if server else {}
        settings = {
            "memories.profile": "assistant",
            "memories.embeddingModel": "none",
            "hindsight": address,
            **dict(settings),
        }
        settings.setdefault("memory.recallDeadlineMs", 30_000)
        home = home or tmp_path / f"machine-{uuid.uuid4().hex[:6]}"
        return opened(backend, home=home, project=project, settings=settings, **options)

    return open


@pytest.fixture
def session_file(tmp_path):
    """Writes a conversation as an omp transcript."""

    def write(texts, name="s-1", **header):
        return transcripts.write(tmp_path / "sessions" / f"{name}.jsonl", transcripts.pi(list(texts), name, **header))

    return write
