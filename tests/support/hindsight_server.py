"""A real Hindsight server on loopback, with embedded Postgres and an API key.

Its banks store text as it is sent. After `extract_facts`, a bank runs the real extraction against a stand-in model.
The server's own mock provider makes an observation of each fact.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import httpx
from huggingface_hub import hf_hub_download

from support import CACHE
from support.endpoint import endpoint
from support.hindsight_documents import extracted_facts, messages_in

VERSION = "1.2.0"
_ENVIRONMENT = CACHE / f"hindsight-{VERSION}"
_EMBEDDING = "Xenova/all-MiniLM-L6-v2"
_SEARCH_TABLES = """
import asyncio, sys, asyncpg

async def search(url, pattern):
    database = await asyncpg.connect(url)
    for (table,) in await database.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        row = "(to_jsonb(t) - 'embedding')::text"
        query = f'SELECT DISTINCT (regexp_matches(lower({row}), $1, $$g$$))[1] FROM "{table}" t'
        for (match,) in await database.fetch(query, pattern.lower()):
            print(table, match, sep="\\t")

asyncio.run(search(*sys.argv[1:]))
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def separate_environment(folder, *requirements):
    """Install into a separate virtual environment, so that these packages cannot hide or conflict with ours."""
    if not (folder / ".complete").exists():
        uv = [sys.executable, "-m", "uv", "--quiet", "--cache-dir", CACHE / "uv"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder, *requirements], check=True)
        (folder / ".complete").touch()
    return folder / "bin"


class HindsightServer:
    """`stop` and `start` take the API down and up again; the data lasts until the `with` block ends."""

    token = "hs-test-key-7f3a91c2"

    def __init__(self, **settings):
        """`settings` are the server's variables, without their prefix."""
        self._settings = settings

    def __enter__(self):
        separate_environment(_ENVIRONMENT, f"hindsight-api-slim[local-onnx,embedded-db]=={VERSION}", "openai<3")
        names = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "onnx/model.onnx")
        self._model = Path([hf_hub_download(_EMBEDDING, name) for name in names][-1])
        self._folder = Path(tempfile.mkdtemp(prefix="afterword-hindsight-"))
        self._port, self._database_port, self._api = free_port(), free_port(), None
        self._database_url = f"postgresql://hindsight:hindsight@127.0.0.1:{self._database_port}/hindsight"
        self.url = f"http://127.0.0.1:{self._port}"
        # Postgres refuses to run as root, and the user that it runs as instead must be able to reach its launcher.
        shutil.copy(next(_ENVIRONMENT.glob("lib/python3*/site-packages/pg0/bin/pg0")), self._folder)
        self._as_user = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
        if self._as_user:
            shutil.chown(self._folder, "nobody")
        self._stack = ExitStack()
        self.model = self._stack.enter_context(endpoint(extracted_facts))
        try:
            login = ["-u", "hindsight", "-P", "hindsight", "-n", "hindsight", "--port", str(self._database_port)]
            self._postgres("start", *login, "-c", "listen_addresses=127.0.0.1", "-c", "fsync=off").check_returncode()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        self._postgres("stop")
        self._stack.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self):
        log = self._folder / "api.log"
        (self._folder / ".env").touch()  # Without it, the server would look for one in the parent folders.
        with log.open("ab") as output:
            command = [_ENVIRONMENT / "bin/hindsight-api", "--host", "127.0.0.1", "--port", str(self._port)]
            self._api = subprocess.Popen(command, cwd=self._folder, env=self._variables(), stdout=output, stderr=output)
        give_up = time.monotonic() + 300
        while self._api.poll() is None and time.monotonic() < give_up:
            try:
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            except httpx.TransportError:
                pass
            time.sleep(0.2)
        raise RuntimeError(f"Hindsight did not start:\n{log.read_text()[-3000:]}")

    def stop(self):
        if self._api:
            self._api.terminate()
            try:
                self._api.wait(20)
            except subprocess.TimeoutExpired:
                self._api.kill()
                self._api.wait()
            self._api = None

    def config(self, bank, **settings):
        settings = {"apiUrl": self.url, "apiToken": self.token, "bankId": bank} | settings
        return "hindsight:\n" + "".join(f"  {name}: {value}\n" for name, value in settings.items())

    def request(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}"}
        url = f"{self.url}/v1/default/banks/{path}"
        return httpx.request(method, url, headers=headers, timeout=60, trust_env=False, **options).json()

    def extract_facts(self, bank, *, observations=False):
        """Have this bank call the model, as the banks of a server with default settings do."""
        updates = {"retain_extraction_mode": "concise", "enable_observations": observations}
        self.request("PATCH", f"{bank}/config", json={"updates": updates})

    def is_idle(self, bank):
        listings = (
            self.request("GET", f"{bank}/operations", params={"status": each}) for each in ("pending", "processing")
        )
        return not any(each.get("total") for each in listings)

    def search_tables(self, pattern):
        """Each table and match in the server's database, in lower case, whether or not the API shows it."""
        command = [_ENVIRONMENT / "bin/python", "-c", _SEARCH_TABLES, self._database_url, pattern]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return [tuple(line.split("\t")) for line in output.splitlines()]

    def tables_holding(self, word):
        return sorted({table for table, _ in self.search_tables(word)})

    def banks(self):
        url, headers = f"{self.url}/v1/default/banks", {"Authorization": f"Bearer {self.token}"}
        listing = httpx.get(url, headers=headers, params={"limit": 100_000}, timeout=60, trust_env=False).json()
        return [each["bank_id"] for each in listing["banks"]]

    def documents(self, bank):
        """What the bank holds, asked for without Afterword's client."""
        listed = self.request("GET", f"{bank}/documents", params={"limit": 100_000}).get("items", [])
        found = [self.request("GET", f"{bank}/documents/{quote(each['id'], safe='')}") for each in listed]
        return [each for each in found if "id" in each]

    def texts(self, bank):
        """The text of each message and note."""
        found = ((each["id"], each["original_text"], each["document_metadata"]) for each in self.documents(bank))
        return sorted(text for each in found for text in messages_in(*each))

    def facts(self, bank):
        return self.request("GET", f"{bank}/memories/list", params={"limit": 100_000}).get("items", [])

    def _postgres(self, verb, *options):
        with (self._folder / "postgres.log").open("ab") as output:
            command = [self._folder / "pg0", verb, "--name", "test", *options]
            variables = {"HOME": str(self._folder), "PATH": os.defpath}
            return subprocess.run(
                command, cwd=self._folder, env=variables, stdout=output, stderr=output, **self._as_user
            )

    def _variables(self):
        server = {
            "DATABASE_URL": self._database_url,
            "TENANT_EXTENSION": "hindsight_api.extensions.builtin.tenant:ApiKeyTenantExtension",
            "TENANT_API_KEY": self.token,
            # With no LLM, text is stored as it was sent, and reflect answers with a stock phrase and real sources.
            "LLM_PROVIDER": "mock",
            "RETAIN_EXTRACTION_MODE": "chunks",
            "RETAIN_LLM_PROVIDER": "openai",
            "RETAIN_LLM_BASE_URL": self.model.url,
            "RETAIN_LLM_MODEL": "stand-in",
            "RETAIN_LLM_API_KEY": "stand-in-key",
            "SKIP_LLM_VERIFICATION": "true",
            "WORKER_TASK_RETRY_BACKOFF_SECONDS": "0",
            "ENABLE_OBSERVATIONS": "false",
            "RERANKER_PROVIDER": "rrf",
            "EMBEDDINGS_PROVIDER": "onnx",
            "EMBEDDINGS_ONNX_MODEL_ID": _EMBEDDING,
            "EMBEDDINGS_ONNX_MODEL_PATH": str(self._model),
            "EMBEDDINGS_ONNX_TOKENIZER_NAME_OR_PATH": str(self._model.parents[1]),
            "EMBEDDINGS_ONNX_QUERY_PREFIX": "",
            "EMBEDDINGS_ONNX_PASSAGE_PREFIX": "",
            "WORKER_ID": "test",
            "WORKER_POLL_INTERVAL_MS": "100",
            "DB_POOL_MAX_SIZE": "20",
            **dict.fromkeys(("MCP_ENABLED", "OTEL_TRACES_ENABLED", "LLM_TRACE_ENABLED"), "false"),
            **self._settings,
        }
        offline = {"HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1"}
        offline["ORT_DISABLE_TELEMETRY"] = "1"
        own = {"HOME": str(self._folder), "PATH": os.defpath}
        return own | offline | {f"HINDSIGHT_API_{name}": value for name, value in server.items()}
