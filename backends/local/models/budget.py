"""Enforces the run's budget, the daily limit and any pause. Every call to a language model goes through here."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from afterword._backend.arguments import MaintenanceRun
from afterword._errors import UnavailableError
from afterword.backends.local.models.llm import LanguageModel, PauseError, Schema
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store.usage import ModelUsage, Pause

T = TypeVar("T")
_FAILURES_IN_A_ROW = 3
OUT_OF_BUDGET = "the run's budget ran out (memories.maxCallsPerRun, memories.maxSecondsPerRun)"


class StoppedError(UnavailableError):
    """No call was made, and none will be for the rest of this run."""


class BudgetedModel:
    """A language model with the limits of one maintenance run. It may be called from several threads."""

    def __init__(self, model: LanguageModel, usage: ModelUsage, run: MaintenanceRun, settings: LocalSettings) -> None:
        self.is_outdated: Callable[[], bool] = lambda: False  # whether prompts that were made earlier must not be sent
        self.model = model
        self.deadline = min(run.deadline, run.started + settings.max_seconds_per_run)
        self._usage, self._run = usage, run
        self._run_limit, self._daily_limit = settings.max_calls_per_run, settings.max_calls_per_day
        self._lock = threading.Lock()
        self._failures: list[str] = []
        pause = usage.current_pause(model.name)
        if pause and pause.needs_fix and run.is_explicit:  # The user may just have logged in.
            usage.resume(model.name)

    @property
    def calls_left(self) -> int:
        left = self._run_limit - self._run.model_calls
        if self.model.is_metered:
            return min(left, self._daily_limit - self._usage.calls_today(self.model.name))
        return left

    def ask(self, prompt: str, schema: Schema | None, parse: Callable[[str], T], *, spare: int = 0) -> T:
        """Call the model, and return its parsed reply.

        `parse` must raise `UnavailableError` if the reply is unusable. The call is refused unless `spare` calls would
        remain in the budget for later steps.
        """
        with self._lock:
            self._take_one_call(spare)
        try:
            result = parse(self.model.ask(prompt, schema))
        except PauseError as error:
            pause = Pause(time.time() + (error.retry_after or 0), str(error), error.needs_fix)
            self._usage.pause(self.model.name, pause)
            raise _paused(pause) from error
        except UnavailableError as error:
            self._failures.append(str(error))
            raise
        self._failures.clear()
        return result

    def _take_one_call(self, spare: int) -> None:
        run, name = self._run, self.model.name
        if pause := self._usage.current_pause(name):
            raise _paused(pause)
        failures = list(self._failures)  # This is a copy, because another thread may clear the list.
        if len(failures) >= _FAILURES_IN_A_ROW:
            raise StoppedError(failures[-1])
        if run.model_calls + spare >= self._run_limit or time.monotonic() > self.deadline:
            raise StoppedError(OUT_OF_BUDGET)
        if self.is_outdated():
            raise StoppedError("something was forgotten meanwhile")
        if run.is_cancelled():
            raise StoppedError("memory was closed or turned off, or its settings changed")
        if self.model.is_metered and not self._usage.count_call(name, self._daily_limit - spare):
            raise StoppedError(f"today's limit of {self._daily_limit} calls is reached (memories.maxCallsPerDay)")
        run.model_calls += 1


def _paused(pause: Pause) -> StoppedError:
    return StoppedError(describe_pause(pause), retry_after=pause.until - time.time())


def describe_pause(pause: Pause) -> str:
    if pause.needs_fix:
        return f"{pause.reason} Then run `afterword consolidate`"
    until = datetime.fromtimestamp(pause.until, UTC).astimezone()
    return f"{pause.reason} It is paused until {until:%H:%M}; `afterword doctor` tries it at once"
