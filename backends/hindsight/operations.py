"""The server's operations: send writes, wait for them, and delete their records, which hold all that was sent."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from afterword._backend.contract import BackendContext
from afterword._errors import BackendError, RejectedError, StorageError, UnavailableError
from afterword._system.cached import cached_property
from afterword._system.files import file_lock, storage_errors, write_atomically
from afterword._text.server_errors import Cause, cause_of
from afterword._text.strings import fingerprint, parse_time
from afterword.backends.hindsight.client import Client, ForbiddenError, shown
from afterword.backends.hindsight.documents import project_keys

_WRITER_DIGITS, _PROJECT_DIGITS = 12, 8
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.03, 1.0
_PAUSE_PER_REPLY_TIME, _LONGEST_POLL_UNDER_LOAD_SECONDS = 8, 5.0
_OTHERS_SECONDS = 10
_RUNNING = ("pending", "processing")
_HARMLESS_TEXT = "The weather is fine today."


class ServerFaultError(UnavailableError):
    """An operation failed for a reason that has nothing to do with what it was to store."""


class StillRunningError(UnavailableError):
    """An operation has not ended in the time that it was given."""


class Operations:
    """Sends writes to the server, and waits for the operations that carry them out.

    An operation's id starts with the name of its writer, which is one project in one agent dir, and then that of
    the project. So any process can tell whose a running operation is, and none needs to keep a list. The rest of the id
    is random, because the server ignores a write whose id it has seen before.
    """

    def __init__(self, client: Client, context: BackendContext, interrupted: threading.Event) -> None:
        self._client, self._context, self._interrupted = client, context, interrupted
        self._timeout_ms: int = context.settings.retain_timeout_ms
        self._project = fingerprint(project_keys(context.scope)[0], length=_PROJECT_DIGITS)
        self._unfinished: dict[str, str] = {}  # by a hash of its items, the operation that was last given up on

    @cached_property
    def writer(self) -> str:
        return fingerprint(_client_id(self._context.home), self._context.scope.key, length=_WRITER_DIGITS)

    def write(self, items: Sequence[dict[str, Any]]) -> None:
        """Return once the server has processed the items, which must have one strategy. It may have dropped some."""
        if not self._context.is_on():
            raise UnavailableError("Memory was turned off, so nothing more was sent to Hindsight.")
        key = fingerprint(*((item["content"], item["metadata"].get("held")) for item in items))
        # The server may take minutes to give up on an item. Its verdict counts even if it came after ours.
        if (earlier := self._unfinished.pop(key, None)) and (outcome := self._status(earlier))["status"] == "failed":
            raise self._failure(outcome)
        digits = (self.writer + self._project + os.urandom(16).hex())[:32]
        id = f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"  # `uuid` is slow to import.
        marked = [item | {"metadata": item["metadata"] | {"write": id}} for item in items]
        body = {"items": marked, "async": True, "operation_id": id}
        reply = self._client.request("POST", "memories", json=body, timeout_ms=self._timeout_ms)
        if reply.get("success") is not True:
            raise UnavailableError("Hindsight did not confirm a write, so it is kept. Check hindsight.apiUrl.")
        if operation := reply.get("operation_id"):
            self._unfinished = {key: operation}
            outcome = self._outcome(operation, self._polls(self._timeout_ms / 1000))
            self._unfinished = {}
            if outcome["status"] != "completed":
                raise self._failure(outcome)
            with suppress(UnavailableError):  # The next forget deletes any that is left.
                for child in outcome.get("child_operations") or ():
                    self._delete(child["operation_id"])

    def wait_for_own(self) -> bool:
        """Returns whether another machine has a write of this project running."""
        running = self._running()
        self._wait([id for id in running if writer_of(id) == self.writer], self._timeout_ms / 1000)
        return any(writer_of(id) != self.writer and self._is_of_project(id) for id in running)

    def wait_for_project(self) -> bool:
        """Wait a little for the project's writes from other machines, and return whether they have all ended."""
        running = list(filter(self._is_of_project, self._running()))
        with suppress(StillRunningError):
            self._wait(running, min(self._timeout_ms / 1000, _OTHERS_SECONDS))
            return True
        return False

    def has_write_from_before(self, at: float) -> bool:
        """Whether one of the project's that the server was given by then is still running."""
        return any(self._is_of_project(id) and since < at for id, since in self._running().items())

    def wait_for_all(self) -> None:
        self._wait(self._running(), self._timeout_ms / 1000)

    def purge(self, is_spent: Callable[[str], bool], is_removed: Callable[[Mapping[str, Any]], bool]) -> None:
        """Delete the records of writes that have ended.

        A completed one goes if it wrote a document that `is_spent`, by its id. A failed one shows which documents must
        be sent again, so it goes only if one of its items `is_removed`.
        """
        with suppress(ForbiddenError):
            for each in list(self._client.pages("operations", key="operations", params={"type": "retain"})):
                is_completed, document = each["status"] == "completed", each.get("document_id")
                if each["status"] in _RUNNING or (document and not is_spent(document)):
                    continue
                if is_completed and document:
                    self._delete(each["id"])
                    continue
                record = self._status(each["id"], include_payload=True)
                items = (record.get("task_payload") or {}).get("contents") or ()
                items = [item for item in items if is_spent(item.get("document_id") or "")]
                if items and is_completed:
                    self._delete(each["id"])
                elif any(map(is_removed, items)):  # Its parent repeats its error, which may quote the text.
                    self._delete((record.get("result_metadata") or {}).get("parent_operation_id") or each["id"])
                    self._delete(each["id"])

    def models_being_refreshed(self) -> set[str]:
        with suppress(ForbiddenError):
            params = {"type": "refresh_mental_model", "status": "processing"}
            return {
                each["mental_model_id"] for each in self._client.pages("operations", key="operations", params=params)
            }
        return set()

    def has_failed(self, operation: str) -> bool:
        """Tell whether an operation failed, and so may have stored a document with only some of its facts."""
        return bool(operation) and self._status(operation)["status"] in ("failed", "cancelled")

    def _failure(self, outcome: dict[str, Any]) -> BackendError:
        """The server reports only the text of a failure, which may be its model's, its database's or the content's."""
        if outcome["status"] != "failed":
            return UnavailableError(
                f"Hindsight's operation ended as {outcome['status']}, so the writes will be sent again."
            )
        cause, said = cause_of(_messages(outcome)), _cause(outcome)
        if cause is Cause.BUSY:
            return ServerFaultError(f"Hindsight could not process the writes for now ({said}).")
        if cause in (Cause.ACCOUNT, Cause.USAGE_LIMIT, Cause.NOT_FOUND) or (
            cause is Cause.FORBIDDEN and not self._model_works()
        ):
            advice = "Check the server's HINDSIGHT_API_LLM_API_KEY and its model."
            return ServerFaultError(f"Hindsight cannot use its language model. {advice} ({said})", needs_fix=True)
        return RejectedError(f"Hindsight failed to process it ({said}). `afterword sync` sends it again.")

    def _model_works(self) -> bool:
        """Have the server extract from a harmless text, and store nothing."""
        with suppress(BackendError):
            route, body = ("memories", "dry-run-extract"), {"content": _HARMLESS_TEXT}
            return "facts" in self._client.request("POST", *route, json=body, timeout_ms=self._timeout_ms)
        return False

    def _is_of_project(self, operation: str) -> bool:
        return operation.replace("-", "")[_WRITER_DIGITS:].startswith(self._project)

    def _running(self) -> dict[str, float]:
        """By id, when the server was given each."""
        with suppress(ForbiddenError):  # A key that is limited to some tags may not list operations.
            # The operation that a client is told of stays `pending` until all of its sub-operations have ended.
            params = {"status": "pending", "type": "batch_retain"}
            listed = self._client.pages("operations", key="operations", params=params)
            return {each["id"]: at.timestamp() if (at := parse_time(each.get("created_at"))) else 0 for each in listed}
        return {}

    def _wait(self, operations: Iterable[str], seconds: float) -> None:
        polls = self._polls(seconds)
        for operation in operations:
            self._outcome(operation, polls)

    def _status(self, operation: str, **params: bool) -> dict[str, Any]:
        reply = self._client.request_if_found("GET", "operations", operation, params=params)
        return {"status": "not_found", **(reply or {})}

    def _delete(self, operation: str) -> None:
        self._client.request_if_found("DELETE", "operations", operation, "delete")

    def _outcome(self, operation: str, polls: Iterator[bool]) -> dict[str, Any]:
        while (outcome := self._status(operation))["status"] in _RUNNING:
            if not next(polls, False):
                problem = f", and is retrying after an error ({cause})" if (cause := _cause(outcome)) else ""
                raise StillRunningError(
                    f"Hindsight is still processing our write {operation}{problem}. "
                    "hindsight.retainTimeoutMs sets how long it is waited for."
                )
        return outcome

    def _polls(self, seconds: float) -> Iterator[bool]:
        """Pauses before each value, and ends when the time is up.

        A server that is slow to answer is asked less often, or many users' polls would crowd out their recalls.
        """
        deadline, pause = time.monotonic() + seconds, _FIRST_POLL_SECONDS
        while (time_left := deadline - time.monotonic()) > 0 and not self._interrupted.wait(min(pause, time_left)):
            asked_at = time.monotonic()
            yield True
            pause_for_load = min(
                _PAUSE_PER_REPLY_TIME * (time.monotonic() - asked_at), _LONGEST_POLL_UNDER_LOAD_SECONDS
            )
            pause = max(min(pause * 1.3, _LONGEST_POLL_SECONDS), pause_for_load)


def writer_of(operation: str) -> str:
    return operation.replace("-", "")[:_WRITER_DIGITS]


@cache
def _client_id(home: Path) -> str:
    """A random name for the agent dir. Its path would not do, since every container of a service has the same one."""
    path, new = home / "hindsight-client-id", os.urandom(16).hex()
    with suppress(StorageError), storage_errors(path):  # With no disk to write to, the name is this process's.
        if not path.exists():
            with file_lock(home / "run" / "hindsight-client-id.lock", wait=5):
                if not path.exists():
                    write_atomically(path, new)
        return path.read_text(encoding="utf-8", errors="replace")
    return new


def _messages(outcome: dict[str, Any]) -> str:
    """What the server's model said, without the server's own guess at it, which takes every 403 for a bad key."""
    errors = (each.get("error_message") for each in (*(outcome.get("child_operations") or ()), outcome))
    return str(next(filter(None, errors), ""))[:4000].split("First failures: ", 1)[-1]


def _cause(outcome: dict[str, Any]) -> str:
    return shown(_messages(outcome).partition("flagged_input")[0])  # The rest would quote the refused text.
