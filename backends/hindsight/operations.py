"""Sends writes to the server, and waits for the operations that carry them out.

An operation's id starts with the name of its writer, which is one project in one agent dir. So any process can tell
which running operations are its own, and none needs to keep a list. The rest of the id is random, because the server
ignores a write whose id it has seen before.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import UUID

from afterword._backend.arguments import BackendContext
from afterword._errors import RejectedError, StorageError, UnavailableError
from afterword._system.files import write_atomically
from afterword._system.locks import file_lock
from afterword._text.secrets import redact
from afterword._text.strings import fingerprint, one_line, shorten
from afterword.backends.hindsight.client import Client, ForbiddenError

_WRITER_DIGITS = 12
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.03, 1.0
_PAUSE_PER_REPLY_TIME, _LONGEST_POLL_UNDER_LOAD_SECONDS = 8, 5.0
_RUNNING = ("pending", "processing")
# The server reports only the text of a failure. These are its model's or its database's faults, and not the content's.
_NEEDS_A_FIX = re.compile(r"\b40[1-4]\b|authenticat|api[ _-]?key|permission|credential|quota|billing|credit", re.I)
_MAY_PASS = re.compile(r"\b(408|429|5\d\d)\b|rate.?limit|time.?out|timed out|connect|overload|unavailable", re.I)


class ServerFaultError(UnavailableError):
    """An operation failed for a reason that has nothing to do with what it was to store."""


class Operations:
    def __init__(self, client: Client, context: BackendContext, interrupted: threading.Event) -> None:
        self._client, self._context, self._interrupted = client, context, interrupted
        self._timeout_ms: int = context.settings.retain_timeout_ms
        self._unfinished: dict[str, str] = {}  # by a hash of its items, the operation that was last given up on

    @cached_property
    def writer(self) -> str:
        return fingerprint(_client_id(self._context.home), self._context.scope.key, length=_WRITER_DIGITS)

    def write(self, items: Sequence[dict[str, Any]]) -> None:
        """Return once the server has stored the items. They must all have the same strategy."""
        if not self._context.is_on():
            raise UnavailableError("Memory was turned off, so nothing more was sent to Hindsight.")
        key = fingerprint(items)
        # The server may take minutes to give up on an item. Its verdict counts even if it came after ours.
        if (earlier := self._unfinished.pop(key, None)) and (outcome := self._status(earlier))["status"] == "failed":
            raise _failure(outcome)
        id = str(UUID(self.writer + os.urandom(16).hex()[_WRITER_DIGITS:]))
        marked = [item | {"metadata": item["metadata"] | {"write": id}} for item in items]
        body = {"items": marked, "async": True, "operation_id": id}
        reply = self._client.request("POST", "memories", json=body, timeout_ms=self._timeout_ms)
        if reply.get("success") is not True:
            raise UnavailableError("Hindsight did not confirm a write, so it is kept. Check hindsight.apiUrl.")
        if operation := reply.get("operation_id"):
            self._unfinished = {key: operation}
            outcome = self._outcome(operation, self._polls())
            self._unfinished = {}
            if outcome["status"] != "completed":
                raise _failure(outcome)

    def wait_for_own(self) -> None:
        self.wait_for([self.writer])

    def wait_for(self, writers: Collection[str]) -> bool:
        """Wait for the writes that these writers have running. Returns whether there were any."""
        return bool(writers) and self._wait(lambda id: writer_of(id) in writers, self._client.bank.id)

    def wait_for_all(self, bank: str) -> None:
        self._wait(lambda id: True, bank)

    def has_failed(self, operation: str) -> bool:
        """A failed operation may have stored a document with only some of its facts."""
        return bool(operation) and self._status(operation)["status"] in ("failed", "cancelled")

    def _wait(self, is_awaited: Callable[[str], bool], bank: str) -> bool:
        running, polls = [], self._polls()
        with suppress(ForbiddenError):  # A key that is limited to some tags may not list operations.
            # The operation that a client is told of stays `pending` until all of its sub-operations have ended.
            params = {"status": "pending", "type": "batch_retain"}
            listed = self._client.pages("operations", key="operations", params=params, bank=bank)
            running = [each["id"] for each in listed if is_awaited(each["id"])]
        for operation in running:
            self._outcome(operation, polls, bank)
        return bool(running)

    def _status(self, operation: str, bank: str | None = None) -> dict[str, Any]:
        reply = self._client.request_if_found("GET", "operations", operation, bank=bank)
        return {"status": "not_found", **(reply or {})}

    def _outcome(self, operation: str, polls: Iterator[bool], bank: str | None = None) -> dict[str, Any]:
        while (outcome := self._status(operation, bank))["status"] in _RUNNING:
            if not next(polls, False):
                problem = f", and is retrying after an error ({cause})" if (cause := _cause(outcome)) else ""
                raise UnavailableError(
                    f"Hindsight is still processing our write {operation}{problem}. "
                    "hindsight.retainTimeoutMs sets how long it is waited for."
                )
        return outcome

    def _polls(self) -> Iterator[bool]:
        """Pauses before each value, and ends when the time is up.

        A server that is slow to answer is asked less often, or many users' polls would crowd out their recalls.
        """
        deadline, pause = time.monotonic() + self._timeout_ms / 1000, _FIRST_POLL_SECONDS
        while (time_left := deadline - time.monotonic()) > 0 and not self._interrupted.wait(min(pause, time_left)):
            asked_at = time.monotonic()
            yield True
            pause_for_load = min(
                _PAUSE_PER_REPLY_TIME * (time.monotonic() - asked_at), _LONGEST_POLL_UNDER_LOAD_SECONDS
            )
            pause = max(min(pause * 1.3, _LONGEST_POLL_SECONDS), pause_for_load)


def writer_of(operation: str) -> str:
    return operation.replace("-", "")[:_WRITER_DIGITS]


def _client_id(home: Path) -> str:
    """A random name for the agent dir. Its path would not do, since every container of a service has the same one."""
    path = home / "hindsight-client-id"
    try:
        if not path.exists():
            with file_lock(home / "run" / "hindsight-client-id.lock", wait=5):
                if not path.exists():
                    write_atomically(path, os.urandom(16).hex())
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _messages(outcome: dict[str, Any]) -> str:
    errors = (each.get("error_message") for each in (*(outcome.get("child_operations") or ()), outcome))
    return str(next(filter(None, errors), ""))[:4000]


def _cause(outcome: dict[str, Any]) -> str:
    return shorten(one_line(redact(_messages(outcome))), 200)


def _failure(outcome: dict[str, Any]) -> Exception:
    if outcome["status"] != "failed":
        return UnavailableError(
            f"Hindsight's operation ended as {outcome['status']}, so the writes will be sent again."
        )
    if _NEEDS_A_FIX.search(_messages(outcome)):
        advice = "Check the server's HINDSIGHT_API_LLM_API_KEY and its model."
        return ServerFaultError(
            f"Hindsight cannot use its language model. {advice} ({_cause(outcome)})", needs_fix=True
        )
    if _MAY_PASS.search(_messages(outcome)):
        return ServerFaultError(f"Hindsight could not process the writes for now ({_cause(outcome)}).")
    return RejectedError(f"Hindsight failed to process it ({_cause(outcome)}). `afterword sync` sends it again.")
