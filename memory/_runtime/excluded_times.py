"""When each entry of `memory.exclude` was in config.yml. What was said in its folders then is never stored later."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from afterword._errors import StorageError
from afterword._settings.exclude import Exclusion
from afterword._settings.load import ConfigFile
from afterword._system import deadline
from afterword._system.files import storage_errors, write_atomically
from afterword._system.locks import file_lock

_LOCK_SECONDS = 10


class _Period(NamedTuple):
    config: str
    pattern: str
    since: float
    until: float | None


class ExcludedTimes:
    def __init__(self, config: ConfigFile) -> None:
        self._config, self._path = config, config.home / "excluded.json"

    def saw(self, in_file: Sequence[Exclusion]) -> None:
        """The file may have been edited while no process was running, so its own time is what counts."""
        patterns = {exclusion.pattern for exclusion in in_file}
        periods = self._read()
        if self._updated(periods, patterns) == periods:
            return
        lock = self._config.home / "run" / "excluded.lock"
        with file_lock(lock, wait=deadline.time_left(_LOCK_SECONDS)) as is_locked:
            if not is_locked:
                raise StorageError(f"Another program is changing {self._path}. Try again.")
            write_atomically(self._path, json.dumps(self._updated(self._read(), patterns)))

    def periods(self) -> list[tuple[Exclusion, tuple[float, float]]]:
        """Each entry that the file has had, with the times from which and until which it was there."""
        return [
            (Exclusion(period.pattern, period.config, period.pattern), (period.since, period.until or math.inf))
            for period in self._read()
            if period.config == str(self._config.path)
        ]

    def _updated(self, periods: Sequence[_Period], patterns: set[str]) -> list[_Period]:
        if not (periods or patterns):
            return []
        config, edited_at = str(self._config.path), self._config.changed_at()
        updated, begun = [], set()
        for period in periods:
            if period.config == config and period.until is None:
                begun.add(period.pattern)
                if period.pattern not in patterns:
                    period = period._replace(until=max(edited_at, period.since))
            updated.append(period)
        return updated + [_Period(config, pattern, edited_at, None) for pattern in sorted(patterns - begun)]

    def _read(self) -> list[_Period]:
        try:
            with storage_errors(self._path):
                data = self._path.read_bytes() if self._path.exists() else b"[]"
            return [_Period(*fields) for fields in json.loads(data)]
        except (ValueError, TypeError, RecursionError) as error:
            advice = "Delete it. `consolidate` will then read what was said in folders that are no longer excluded"
            raise StorageError(f"{self._path} is damaged. {advice}.") from error
