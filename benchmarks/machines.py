"""Three instances with a disk each serve 200 users from one real Hindsight server, while they are killed and replaced.

Each message has a marker of its own. A user makes one request at a time, so what must be stored and what must be gone
are known at every moment. Every reply is checked, and at the end so are the server's database and the disks.
"""

import json
import logging
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
from harness import percentile, report, scratch

from afterword import AfterwordError, Memory

_USERS, _REQUESTS, _CLIENTS = 200, 1200, 3
_SECONDS_BETWEEN_RESTARTS, _OUTAGE_SECONDS = (3, 9), 15
_MARKER = re.compile(r"zq(\d+)x\d+z")  # with its user's number
_SERVER = {"RETAIN_EXTRACTION_MODE": "concise", "ENABLE_OBSERVATIONS": "true", "VECTOR_INDEX_MIN_ROWS": "10000"}


# An instance


def _call(memory: Memory, request: dict[str, Any]) -> dict[str, Any]:
    if request["do"] == "ping":
        return {}
    if request["do"] == "settle":
        memory.flush(600)
        memory.maintain()
        memory.flush(600)
        return {"set_aside": memory.status().set_aside}
    user = memory.for_user(request["user"])
    if request["do"] == "turn":
        session = user.session(request["session"])
        turn = session.before_turn(request["text"])
        session.after_turn(request["text"], "ok")
        return {"given": turn.system_prompt + turn.context, "degraded": turn.degraded}
    if request["do"] == "note":
        return {"id": user.retain(request["text"], replaces=request["replaces"])}
    if request["do"] == "read":
        ids = {each.text: each.id for each in user.list()}
        return {"given": " ".join([*ids, *(hit.text for hit in user.recall("locker"))]), "ids": ids}
    user.erase() if request["do"] == "erase" else user.forget(**request["what"])
    return {"is_queued": _Warnings.has_queued()}


class _Warnings(logging.Handler):
    """Tells a request whether its forget was only queued."""

    _local = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        self._local.is_queued = getattr(self._local, "is_queued", False) or "is queued" in record.getMessage()
        print(record.getMessage(), file=sys.stderr, flush=True)

    @classmethod
    def has_queued(cls) -> bool:
        return bool(getattr(cls._local, "is_queued", False))


def _serve(home: str, config: str, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                reply = _call(memory, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            except AfterwordError as error:
                reply = {"error": str(error)}
            with suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments: object) -> None:
            pass

    logging.getLogger("afterword").addHandler(_Warnings())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Memory.open(home=home, config=config, project="shop") as memory:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.daemon_threads = False  # So that closing it lets the requests that are under way end.
        with server:
            server.serve_forever()


class _Instance:
    def __init__(self, root: Path, name: str, port: int) -> None:
        self.home, self._log, self._config, self._port = (
            root / name,
            root / f"{name}.log",
            root / "home/config.yml",
            port,
        )
        self._start()

    def ask(self, **request: object) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = httpx.post(
                f"http://127.0.0.1:{self._port}", json=request, timeout=900, trust_env=False, verify=False
            ).json()
        except httpx.ConnectError:
            return {"error": "refused"}
        except (httpx.HTTPError, ValueError):
            return {"error": "killed"}
        return reply

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._start()

    def replace(self) -> bool:
        """Stop it as a container is stopped. Its disk goes, unless it says that writes are waiting there."""
        size = self._log.stat().st_size
        has_ended_well = self.stop() == 0
        if is_replaced := has_ended_well and "has not confirmed" not in self._log.read_text()[size:]:
            shutil.rmtree(self.home)
        self._start()
        return is_replaced

    def stop(self) -> int:
        self._process.terminate()
        return self._process.wait()

    def _start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, __file__, self.home, self._config, str(self._port)], stderr=log
            )
        while self.ask(do="ping"):
            time.sleep(0.1)


# The clients


@dataclass
class _User:
    lock: threading.Lock = field(default_factory=threading.Lock)
    sessions: int = 0
    said: dict[str, str | None] = field(default_factory=dict)  # each marker's session
    ids: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kept: set[str] = field(default_factory=set)  # acknowledged, and not asked to be removed since
    removed: set[str] = field(default_factory=set)  # A forget has been acknowledged, and may still be queued.
    gone: set[str] = field(default_factory=set)  # A forget has returned, and said nothing of a queue.
    replaced: dict[str, str] = field(default_factory=dict)


class _Run:
    def __init__(self, instances: list[_Instance]) -> None:
        self.instances, self.users = instances, defaultdict[int, _User](_User)
        self.counts: Counter[str] = Counter()
        self.turn_seconds: list[float] = []

    def request(self, number: int) -> None:
        chance = random.Random(number)
        # Everyone comes once. After that a fifth of the users make most requests, so that those cross.
        name = number if number < _USERS else chance.randrange(_USERS if chance.random() < 0.4 else _USERS // 5)
        user, marker = self.users[name], f"zq{name}x{number}z"
        choices = {"turn": 66, "note": 8, "read": 12, "forget": 7, "forget session": 4, "erase": 3}
        (action,) = chance.choices(list(choices), list(choices.values())) if user.said else ["turn"]

        def ask(**request: object) -> dict[str, Any]:
            while (reply := chance.choice(self.instances).ask(user=f"user-{name}", **request)).get(
                "error"
            ) == "refused":
                time.sleep(0.05)
            self._check(name, reply)
            time.sleep("error" in reply or reply.get("degraded", 0))  # or most requests would be spent in the outage
            self.counts[action if "error" not in reply else "failed"] += 1
            return reply

        with user.lock:
            if action == "turn":
                user.sessions += chance.random() < 0.25
                user.said[marker], started = f"talk-{user.sessions}", time.perf_counter()
                if "error" not in (
                    reply := ask(do="turn", session=user.said[marker], text=f"I prefer locker {marker}.")
                ):
                    user.kept.add(marker)
                    self.turn_seconds += [] if reply["degraded"] else [time.perf_counter() - started]
                    self.counts["degraded"] += reply["degraded"]
            elif action == "note":
                old = user.notes[-1] if user.notes and user.notes[-1] in user.kept else None
                user.said[marker] = None
                if "id" in (
                    reply := ask(do="note", text=f"Has the locker {marker}.", replaces=user.ids.get(old or ""))
                ):
                    user.kept.add(marker)
                    user.notes.append(marker)
                    user.ids[marker] = reply["id"]
                    user.replaced |= {old: marker} if old else {}
            elif action == "read" or (action == "forget" and not user.kept & user.ids.keys()):
                action = "read"
                user.ids |= {
                    found[0]: id
                    for text, id in ask(do="read").get("ids", {}).items()
                    if (found := _MARKER.search(text))
                }
            else:
                self._remove(user, action, chance, ask)

    def _remove(self, user: _User, action: str, chance: random.Random, ask: Any) -> None:
        if action == "forget":
            markers = {chance.choice(sorted(user.kept & user.ids.keys()))}
            reply = ask(do="forget", what={"id": user.ids[min(markers)]})
        elif action == "forget session":
            session = f"talk-{chance.randint(0, user.sessions)}"
            markers = {marker for marker, its in user.said.items() if its == session}
            reply = ask(do="forget", what={"session": session})
        else:
            markers, reply = set(user.said), ask(do="erase")
        user.kept -= markers
        if "error" not in reply or "is queued" in reply["error"]:
            user.removed |= markers
        if "error" not in reply and not reply["is_queued"]:
            user.gone |= markers

    def _check(self, name: int, reply: dict[str, Any]) -> None:
        given = list(_MARKER.finditer(reply.get("given", "")))
        self.counts["given"] += len(given)
        self.counts["another's"] += sum(int(each[1]) != name for each in given)
        if returned := {each[0] for each in given} & self.users[name].gone:
            self.counts["returned"] += len(returned)


def measure(data: Path) -> None:
    from support.hindsight_server import HindsightServer, free_port

    with HindsightServer(**_SERVER) as server, scratch("memory.backend: hindsight\n" + server.config("fleet")) as root:
        run, started = _Run([_Instance(root, name, free_port()) for name in "abc"]), time.monotonic()
        try:
            with ThreadPoolExecutor(_CLIENTS) as clients:
                requests = [clients.submit(run.request, number) for number in range(_REQUESTS)]
                _disturb(run, server, requests)
                for request in requests:
                    request.result()
            seconds = time.monotonic() - started
            set_aside = _settle(run, server)
        finally:
            for instance in run.instances:
                instance.stop()
        faults = _audit(run, server, root) | {"Writes set aside": len(set_aside)}
    counts = run.counts
    restarts = f"{counts['kills']} kills, {counts['replaced']} disks thrown away, one outage of {counts['outage']} s"
    report("Run", f"{len(run.users)} users, {_REQUESTS:,} requests in {seconds:.0f} s; {restarts}")
    report(
        "Acknowledged",
        ", ".join(f"{counts[each]:,} {each}" for each in ("turn", "note", "read", "forget", "forget session", "erase")),
    )
    report("Failed requests; degraded turns", f"{counts['failed']}; {counts['degraded']}")
    report(
        "A turn with memory, p50 and p95",
        " and ".join(f"{percentile(run.turn_seconds, each):.2f} s" for each in (0.5, 0.95)),
    )
    report("Extraction calls for each turn", f"{len(server.model.requests) / counts['turn']:.2f}")
    report("Memories that replies held", f"{counts['given']:,}")
    faults |= {"Another user's, in a reply": counts["another's"], "Forgotten, in a reply": counts["returned"]}
    for name, count in faults.items():
        report(name, str(count))
    if any(faults.values()):
        sys.exit(1)


def _disturb(run: _Run, server: Any, requests: list[Any]) -> None:
    chance = random.Random(0)
    while not requests[-1].done():
        time.sleep(chance.uniform(*_SECONDS_BETWEEN_RESTARTS))
        if requests[_REQUESTS // 2].done() and not run.counts["outage"]:
            started = time.monotonic()
            server.stop()
            chance.choice(run.instances).kill()
            time.sleep(_OUTAGE_SECONDS)
            server.start()
            run.counts.update(kills=1, outage=round(time.monotonic() - started))
        elif chance.random() < 0.7:
            chance.choice(run.instances).kill()
            run.counts["kills"] += 1
        else:
            run.counts["replaced"] += chance.choice(run.instances).replace()


def _settle(run: _Run, server: Any) -> list[str]:
    """Until the queues are empty and no forget or extraction is unfinished. Returns what was set aside."""
    unfinished = {"tags": "afterword:pending", "active_only": False}
    for number in range(20):
        set_aside = [each for instance in run.instances for each in instance.ask(do="settle")["set_aside"]]
        if number and not server.request("GET", "fleet/directives", params=unfinished)["items"]:
            break
        time.sleep(10 * bool(number))
    return set_aside


def _audit(run: _Run, server: Any, root: Path) -> dict[str, int]:
    faults = Counter(dict.fromkeys(["Lost", "Doubled", "In another user's bank", "Corrections that do not hold"], 0))
    removed = {marker for user in run.users.values() for marker in user.removed}
    with Memory.open(home=root / "auditor", config=root / "home/config.yml", project="shop") as memory:
        for name, user in run.users.items():
            stored = Counter(each[0] for each in _MARKER.finditer(" ".join(server.texts(f"fleet::user-{name}"))))
            entries = memory.for_user(f"user-{name}").list()
            shown = Counter(marker[0] for each in entries for marker in _MARKER.finditer(each.text))
            listed = {found[0]: each for each in entries if (found := _MARKER.search(each.text))}
            faults["Lost"] += len(user.kept - (stored.keys() & listed.keys()))
            faults["Doubled"] += sum(count > 1 for count in (stored | shown).values())
            faults["In another user's bank"] += len(stored.keys() - user.said.keys())
            corrected = (old for old, new in user.replaced.items() if old in listed and new in listed)
            faults["Corrections that do not hold"] += sum(not listed[old].superseded for old in corrected)
    files = (path for instance in run.instances for path in instance.home.rglob("*") if path.is_file())
    on_disk = {each[0] for path in files for each in _MARKER.finditer(path.read_bytes().decode("latin-1"))}
    report("To be kept; to be gone", f"{sum(len(user.kept) for user in run.users.values()):,}; {len(removed):,}")
    tables = sorted({table for table, marker in server.search_tables(r"zq\d+x\d+z") if marker in removed})
    return dict(faults) | {
        f"Tables of the server that hold anything forgotten{''.join(f' {each}' for each in tables)}": len(tables),
        "Forgotten, on an instance's disk": len(on_disk & removed),
    }


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2], int(sys.argv[3]))
