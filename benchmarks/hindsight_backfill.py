"""What a real Hindsight server sends its language model, for a backfill and for a live session.

The server runs its own extraction. The model is a stand-in on loopback, so only the requests are real.
"""

import json
import random
import tarfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import report, scratch

from afterword import CostEstimate, Memory

from support.hindsight_documents import extracted_facts
from support.hindsight_server import HindsightServer

_HISTORY = "git-sync"
_LIVE_TURNS = 90
_FACTS_PER_CALL = 2  # The server embeds each fact, which is most of the time that this takes.


def measure(data: Path) -> None:
    with HindsightServer() as server:
        server.model.answer = _few_facts
        _backfill(server, data)


def turns(data: Path) -> None:
    """The history's prompts and final replies, as one session."""
    with (
        scratch("memory.backend: local\nmemories.embeddingModel: none") as root,
        tarfile.open(data / "histories" / f"{_HISTORY}.tar.xz") as archive,
        Memory.open() as memory,
    ):
        archive.extractall(root, filter="data")
        memory.consolidate(root / _HISTORY, one_project=True)
        messages = memory.list(kind="turn")
    said: list[list[str]] = []
    for message in messages:
        if message.speaker == "user":
            said.append([message.text, ""])
        elif said:
            said[-1][1] = message.text
    said = [turn for turn in said if turn[1]][:_LIVE_TURNS]
    with HindsightServer() as server:
        server.model.answer = _few_facts
        for mode in ("full-session", "last-turn"):
            _live(server, mode, said)
        _roaming(server, "history", said)
        _roaming(server, "chat", [[f"Has order {number} been sent yet?", "It has."] for number in range(_LIVE_TURNS)])


def _backfill(server: HindsightServer, data: Path) -> None:
    estimates: list[CostEstimate] = []

    def approve(estimate: CostEstimate) -> bool:
        estimates.append(estimate)
        return True

    server.extract_facts("backfill")
    with (
        scratch(server.config("backfill", retainTimeoutMs=600_000)) as root,
        tarfile.open(data / "histories" / f"{_HISTORY}.tar.xz") as archive,
        Memory.open(backend="hindsight") as memory,
    ):
        archive.extractall(root, filter="data")
        for label in (f"Backfill of {_HISTORY}", "The same backfill again"):
            server.model.requests.clear()
            memory.consolidate(root / _HISTORY, one_project=True, approve=approve)
            report(label, _cost(server, estimates[-1]))
        messages = memory.list()
    stored = f"{len(messages):,} messages, {sum(len(each.text) for each in messages):,} characters"
    report("Stored", f"{stored}, in {len(server.documents('backfill')):,} documents")


def _roaming(server: HindsightServer, bank: str, said: list[list[str]]) -> None:
    """Each of a user's turns goes to one of three instances, and is on the server before the next."""
    server.extract_facts(f"{bank}::ana")
    server.model.requests.clear()
    chance = random.Random(0)
    with scratch(server.config(bank)) as root, ExitStack() as stack:
        options = {"config": root / "home/config.yml", "backend": "hindsight", "project": "shop", "user": "ana"}
        instances = [stack.enter_context(Memory.open(home=root / name, **options)) for name in "abc"]
        for prompt, reply in said:
            (memory := chance.choice(instances)).session("live").after_turn(prompt, reply)
            memory.deliver(600)
    _report_turns(server, f"over three instances, {bank}")


def _live(server: HindsightServer, mode: str, said: list[list[str]]) -> None:
    server.extract_facts(mode)
    server.model.requests.clear()
    with scratch(server.config(mode, retainMode=mode)), Memory.open(backend="hindsight") as memory:
        session = memory.session("live")
        for number, (prompt, reply) in enumerate(said, 1):
            session.after_turn(prompt, reply)
            if number % 3 == 0:
                memory.flush(600)
    _report_turns(server, mode)


def _report_turns(server: HindsightServer, how: str) -> None:
    calls, characters = len(server.model.requests) / _LIVE_TURNS, _characters(server) / _LIVE_TURNS
    report(f"A live turn, {how}", f"{calls:.2f} calls, {characters:,.0f} characters")


def _cost(server: HindsightServer, estimate: CostEstimate) -> str:
    return f"{len(server.model.requests):,} calls (estimated: {estimate.calls:,}), {_characters(server):,} characters"


def _characters(server: HindsightServer) -> int:
    """All that the model was given to read, with the server's own instructions."""
    return sum(len(message["content"]) for _, _, body in server.model.requests for message in body["messages"])


def _few_facts(prompt: str) -> str:
    facts: list[Any] = json.loads(extracted_facts(prompt))["facts"]
    return json.dumps({"facts": facts[:_FACTS_PER_CALL]})
