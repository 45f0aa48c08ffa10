"""examples/service.py under load: many users in one agent dir, served by two worker processes. Linux only."""

import os
import random
import re
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
from harness import percentile, report, scratch

from support import ROOT
from support.hindsight_server import HindsightServer, free_port

_AT_A_TIME = 20
_FEW, _ROUNDS_OF_FEW = 10, 20
_TURNS_PER_USER = 3
_ERASED = 100
MARKER = re.compile(r"\bZq[a-z]{8}\b")
# Many users say the same thing but for one word, so a mix-up between users would be found by the question.
_FACTS = [
    ("My dog is called {}.", "What is my dog called?"),
    ("I live in a village named {}.", "Which village do I live in?"),
    ("I am allergic to {}, so keep it out of my orders.", "What am I allergic to?"),
    ("My daughter goes to the {} school.", "Which school does my daughter go to?"),
]


@dataclass(frozen=True)
class User:
    id: str
    marker: str  # a word that only this user says
    fact: str
    question: str
    ends_conversations: bool


def make_users(count: int, seed: object, *, share_who_end: float) -> list[User]:
    chance, users = random.Random(str(seed)), []
    for _ in range(count):
        marker = "Zq" + "".join(chance.choices("bcdfghjklmnpqrtvwxz", k=8))
        fact, question = chance.choice(_FACTS)
        id = f"customer-{chance.getrandbits(48):012x}"
        users.append(User(id, marker, fact.format(marker), question, chance.random() < share_who_end))
    return users


@dataclass
class Results:
    turns: int = 0
    cpu_seconds: float = 0
    seconds: float = 0
    recalled_own: int = 0
    recalled_others: int = 0
    degraded: int = 0
    turn_ms: list[float] = field(default_factory=list)

    @property
    def cpu_ms_per_turn(self) -> float:
        return 1000 * self.cpu_seconds / self.turns


class Service:
    def __init__(self, url: str, workers: Sequence[int], root: Path) -> None:
        self.workers, self.root = workers, root
        self.most_descriptors = 0
        # Each request has a new connection, so that one user's requests are spread over the workers.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(base_url=url, timeout=300, limits=limits, trust_env=False)

    def request(self, method: str, path: str, user: User, **options: Any) -> httpx.Response:
        response = self._client.request(method, path, headers={"X-User": user.id}, **options).raise_for_status()
        descriptors = (len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in self.workers)
        self.most_descriptors = max(self.most_descriptors, *descriptors)
        return response

    def run(self, users: Sequence[User], results: Results) -> None:
        """Each user has a conversation of two turns. When all have, each starts another with a question."""

        def say(user: User, conversation: str, text: str) -> Any:
            started = time.perf_counter()
            reply = self.request("POST", f"/conversations/{conversation}", user, json={"text": text}).json()
            results.turn_ms.append(1000 * (time.perf_counter() - started))
            return reply

        def tell(user: User) -> list[Any]:
            replies = [say(user, "first", user.fact), say(user, "first", "Do you deliver on Sundays?")]
            if user.ends_conversations:
                self.request("POST", "/conversations/first/end", user)
            return replies

        cpu, started = self.cpu_seconds(), time.perf_counter()
        told = for_each(tell, users)
        self.wait_until_idle()
        asked = for_each(lambda user: say(user, "second", user.question), users)
        self.wait_until_idle()
        results.seconds += time.perf_counter() - started
        results.cpu_seconds += self.cpu_seconds() - cpu
        results.turns += _TURNS_PER_USER * len(users)
        for user, first, answer in zip(users, told, asked, strict=True):
            results.recalled_own += user.marker in str(answer["recalled"])
            results.recalled_others += bool(set(MARKER.findall(str([first, answer]))) - {user.marker})
            results.degraded += sum(reply["degraded"] for reply in (*first, answer))

    def erase(self, users: Sequence[User]) -> None:
        for_each(lambda user: self.request("DELETE", "/me", user), users)
        self.wait_until_idle()

    def wait_until_idle(self) -> None:
        """Work in the background counts too, so wait until nothing is due and the workers use no CPU."""
        while True:
            before = self.cpu_seconds()
            time.sleep(1.5)
            if self.cpu_seconds() - before < 0.04 and not self._has_due_writes():
                return

    def cpu_seconds(self) -> float:
        stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self.workers)
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self) -> float:
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.workers)
        return max(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024

    def warnings(self) -> list[str]:
        return (self.root / "service.log").read_text().splitlines()

    def _has_due_writes(self) -> bool:
        outbox = self.root / "home/outbox.db"
        if not outbox.exists():
            return False
        with closing(sqlite3.connect(outbox)) as db:
            return bool(db.execute("SELECT 1 FROM jobs WHERE kind = 'write' AND due = 0").fetchone())


def for_each(call: Callable[[User], Any], users: Sequence[User]) -> list[Any]:
    with ThreadPoolExecutor(_AT_A_TIME) as threads:
        return list(threads.map(call, users))


@contextmanager
def serving(config: str, *, python: object = sys.executable, app: Path, workers: int) -> Iterator[Service]:
    """The service, after a few users have made each worker load its model and have been erased again."""
    with scratch(config) as root, (root / "service.log").open("wb") as log:
        port = free_port()
        options = ["--port", port, "--workers", workers, "--app-dir", app.parent, "--log-level", "warning"]
        command = [python, "-m", "uvicorn", f"{app.stem}:app", *options]
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            url = f"http://127.0.0.1:{port}"
            _wait_for(url, server, root)
            service = Service(url, _workers_of(server.pid) or [server.pid], root)
            service.wait_until_idle()
            warm_up = make_users(2 * _AT_A_TIME, "warm-up", share_who_end=1)
            service.run(warm_up, Results())
            service.erase(warm_up)
            yield service
        finally:
            server.terminate()
            server.wait()


def _wait_for(url: str, server: subprocess.Popen[bytes], root: Path) -> None:
    while server.poll() is None:
        with suppress(httpx.TransportError):
            httpx.get(f"{url}/docs", trust_env=False)
            return
        time.sleep(0.2)
    raise RuntimeError((root / "service.log").read_text())


def _workers_of(pid: int) -> list[int]:
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return [child for child in children if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes()]


def _few_then_many(service: Service, users: Sequence[User]) -> tuple[Results, Results]:
    """Ten users are too few to time once. So they are erased, and ten others come, each time to an empty store."""
    few, many = Results(), Results()
    for number in range(_ROUNDS_OF_FEW):
        round = make_users(_FEW, number, share_who_end=0.5)
        service.run(round, few)
        service.erase(round)
    service.run(users, many)
    return few, many


def _report(name: str, service: Service, results: Results, users: Sequence[User]) -> None:
    report(
        f"{name}: recalled their own fact; another's",
        f"{results.recalled_own:,} of {len(users):,}; {results.recalled_others}",
    )
    report(f"{name}: degraded turns; lines in the log", f"{results.degraded}; {len(service.warnings())}")
    report(f"{name}: CPU per turn", f"{results.cpu_ms_per_turn:.1f} ms")
    latency = (percentile(results.turn_ms, share) for share in (0.5, 0.95))
    report(f"{name}: a turn, p50 and p95", " and ".join(f"{ms:,.0f} ms" for ms in latency))
    report(f"{name}: peak of a worker", f"{service.peak_megabytes():.0f} MB, {service.most_descriptors} descriptors")
    for line in sorted(set(service.warnings()))[:5]:
        report(f"{name}: logged", line)


def _erase_some(name: str, service: Service, users: Sequence[User]) -> list[User]:
    """Erase some users, one after another, and search the agent dir's bytes and names for what is left of them."""
    erased, started = list(users[:: len(users) // min(_ERASED, len(users) // 2)]), time.perf_counter()
    for user in erased:
        service.request("DELETE", "/me", user)
    milliseconds = 1000 * (time.perf_counter() - started) / len(erased)
    paths = list((service.root / "home").rglob("*"))
    content = b"\n".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in paths).lower()
    left = [user for user in erased if user.id.encode() in content or user.marker.lower().encode() in content]
    report(f"{name}: erase; users with a trace left", f"{milliseconds:.0f} ms; {len(left)} of {len(erased)}")
    return erased


def local(data: Path) -> None:
    from recall_quality import peer_python

    users = make_users(1000, "many", share_who_end=0.5)
    with serving("memory.backend: local", app=ROOT / "examples/service.py", workers=2) as service:
        few, many = _few_then_many(service, users)
        _report("local", service, many, users)
        ratio = many.cpu_ms_per_turn / few.cpu_ms_per_turn
        report("local: CPU per turn with 10 users; 1,000 against 10", f"{few.cpu_ms_per_turn:.1f} ms; {ratio:.2f}")
        briefings = for_each(lambda user: service.request("GET", "/briefing", user).text, users)
        mixed = [text for user, text in zip(users, briefings, strict=True) if set(MARKER.findall(text)) - {user.marker}]
        report("local: briefings with another's fact", str(len(mixed)))
        _erase_some("local", service, users)
    with serving("", python=peer_python(), app=Path(__file__).with_name("peer_service.py"), workers=1) as service:
        their_few, their_many = _few_then_many(service, users)
        _report("mem0", service, their_many, users)
        ratio = their_many.cpu_ms_per_turn / their_few.cpu_ms_per_turn
        report("mem0: CPU per turn with 10 users; 1,000 against 10", f"{their_few.cpu_ms_per_turn:.1f} ms; {ratio:.2f}")
    report(
        "mem0's CPU per turn against ours, with 1,000 users", f"{their_many.cpu_ms_per_turn / many.cpu_ms_per_turn:.1f}"
    )


def hindsight(data: Path) -> None:
    """Every user ends their conversation here, since a held turn is found only by its words."""
    users, results = make_users(100, "many", share_who_end=1), Results()
    with HindsightServer() as server:
        config = "memory.backend: hindsight\n" + server.config("shop")
        with serving(config, app=ROOT / "examples/service.py", workers=2) as service:
            service.run(users, results)
            _report("hindsight", service, results, users)
            erased = _erase_some("hindsight", service, users)
            headers = {"Authorization": f"Bearer {server.token}"}
            banks = httpx.get(f"{server.url}/v1/default/banks?limit=1000", headers=headers, trust_env=False).text
            left, kept = ([user for user in each if user.id in banks] for each in (erased, set(users) - set(erased)))
            report("hindsight: banks left of erased users; of the others", f"{len(left)}; {len(kept)}")
