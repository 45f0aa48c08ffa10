"""How often each language model was called today, and whether it is paused. All projects and users share this."""

import time
from dataclasses import dataclass

from afterword._system.sqlite import Database


@dataclass(frozen=True)
class Pause:
    """`needs_fix` means that the user must act, for example by logging in. Otherwise a usage limit must expire."""

    until: float
    reason: str
    needs_fix: bool


@dataclass(frozen=True)
class ModelUsage:
    db: Database

    def calls_today(self, model: str) -> int:
        return int(self.db.value("SELECT calls FROM model_usage WHERE model = ? AND day = ?", model, _today()) or 0)

    def count_call(self, model: str, daily_limit: int) -> bool:
        """Count one call. If today's limit is already reached, count nothing and return False."""
        with self.db.transaction() as db:
            calls = self.calls_today(model)
            if calls >= daily_limit:
                return False
            db.execute(
                "INSERT INTO model_usage (model, day, calls) VALUES (?1, ?2, ?3)"
                " ON CONFLICT DO UPDATE SET day = ?2, calls = ?3",
                (model, _today(), calls + 1),
            )
        return True

    def current_pause(self, model: str) -> Pause | None:
        query = "SELECT paused_until, reason, needs_fix FROM model_usage WHERE model = ? AND paused_until > ?"
        return next((Pause(*row) for row in self.db.rows(query, model, time.time())), None)

    def pause(self, model: str, pause: Pause) -> None:
        self.db.rows(
            "INSERT INTO model_usage (model, paused_until, reason, needs_fix) VALUES (?1, ?2, ?3, ?4)"
            " ON CONFLICT DO UPDATE SET paused_until = ?2, reason = ?3, needs_fix = ?4",
            model,
            pause.until,
            pause.reason,
            pause.needs_fix,
        )

    def resume(self, model: str) -> None:
        self.db.rows("UPDATE model_usage SET paused_until = 0, reason = NULL WHERE model = ?", model)


def _today() -> str:
    return time.strftime("%Y-%m-%d")
