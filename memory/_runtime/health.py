"""The reports behind `afterword status` and `afterword doctor`."""

import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from afterword._errors import AfterwordError
from afterword._outbox.session_files import SessionFiles
from afterword._runtime.injected import injected_details
from afterword._runtime.runtime import Runtime
from afterword._system.sqlite_repair import check_database
from afterword._text.strings import plural
from afterword._types import Check, Status

_SHAPES_SHOWN = 8


def status(runtime: Runtime) -> Status:
    """This never raises. A fault in asking the backend or the queue is reported as the last error."""
    handle, outbox, scope = runtime.current_handle(), runtime.outbox, runtime.scope
    faults: list[tuple[float | None, str | None]] = [runtime.last_fault or (None, None)]
    details = {"excluded": str(handle.exclusion)} if handle.exclusion else {}
    refusals: list[str] = []
    healthy, queued, held, last_success = True, 0, 0, None
    try:
        if handle.is_on and not runtime.closed:
            queued, held = outbox.counts(scope)
            refusals = outbox.refusals(scope)
            last_success, error, error_at = outbox.history(handle.destination)
            faults.append((error_at, error))
            faults += [(backlog.last_error_at, backlog.last_error) for backlog in outbox.backlogs(scope)]
            with handle.use() as backend:
                details = {label: handle.sanitizer.clean(str(value)) for label, value in backend.status().items()}
            details |= injected_details(runtime)
            users, waiting = (0, 0) if scope.user else outbox.count_users(scope)
            if users:
                details["users"] = (
                    f"{users:,}, each with a memory of their own; {waiting:,} of their writes undelivered"
                )
    except AfterwordError as fault:
        healthy = False
        faults.append((time.time(), handle.explain(fault)))
    at, message = max(faults, key=lambda fault: fault[0] or 0)
    return Status(
        backend=handle.name,
        scope=str(scope),
        healthy=healthy,
        queued=queued,
        held=held,
        set_aside=refusals,
        last_success=_local_time(last_success) if last_success else None,
        last_error=f"{message} ({_local_time(at):%Y-%m-%d %H:%M})" if at else None,
        warnings=list(handle.settings.warnings),
        details=details,
    )


def checks(runtime: Runtime, *, repair: bool) -> Iterator[Check]:
    handle = runtime.live_handle()
    yield Check("config", "ok", str(runtime.config.path))
    yield from (Check("config", "warning", warning) for warning in handle.settings.warnings)
    yield from _check_home(runtime.home)
    database_checks = check_database(runtime.database, repair=repair)
    yield from database_checks
    if any(check.verdict != "fault" for check in database_checks):
        yield from _check_transcripts(runtime)
        if repair:
            yield from _redact_queue(runtime)
    if handle.exclusion:
        yield Check("backend", "warning", f"This project is excluded, so memory is off here: {handle.exclusion}.")
        return
    if not handle.is_on:
        yield Check("backend", "warning", "Memory is off. Turn it on with `afterword use local`.")
        return
    try:
        with handle.use() as backend:
            for check in backend.check_health(repair):
                yield replace(check, detail=handle.sanitizer.clean(check.detail))
    except AfterwordError as error:
        yield Check("backend", "fault", str(error))
        return
    report = status(runtime)
    if report.healthy:
        details = [f"{label}: {value}" for label, value in report.details.items()]
        yield Check("backend", "ok", "; ".join([handle.name, *details]))
    else:
        yield Check("backend", "fault", report.last_error or "")
    if report.queued > report.held or report.set_aside:
        waiting = f"{report.queued} waiting, {len(report.set_aside)} set aside"
        yield Check("queue", "warning", f"{waiting}. Run `afterword sync`. Last error: {report.last_error or 'none'}")


def _check_transcripts(runtime: Runtime) -> Iterator[Check]:
    if shapes := runtime.shared.unknown_shapes():
        listed = ", ".join(f"{host} {shape} ({count:,})" for host, shape, count in shapes[:_SHAPES_SHOWN])
        more = f" and {len(shapes) - _SHAPES_SHOWN} more" if len(shapes) > _SHAPES_SHOWN else ""
        advice = "Any words in them may be missing. Upgrade Afterword, then run `afterword consolidate`."
        yield Check("transcripts", "warning", f"These shapes are unknown to the readers: {listed}{more}. {advice}")


def _redact_queue(runtime: Runtime) -> Iterator[Check]:
    """An earlier release may have let a secret through that today's rules would remove."""
    sanitizer = runtime.handle.sanitizer
    altered = runtime.outbox.rewrite(sanitizer.redacted_again)
    SessionFiles(runtime.database).redact_again(sanitizer.redacted)
    runtime.shared.take_prompts()
    runtime.database.scrub()
    if altered:
        yield Check("redaction", "ok", f"Removed secrets from {plural(altered, 'queued write')}.")


def _check_home(home: Path) -> Iterator[Check]:
    if not home.exists():
        yield Check("store", "ok", f"{home} will be created when memory is first used")
    elif not (home.is_dir() and os.access(home, os.W_OK)):
        yield Check("store", "fault", f"{home} is not a folder that you can write to. Fix that, or set AFTERWORD_HOME.")
    elif os.name == "posix" and home.stat().st_mode & 0o077:
        yield Check("store", "warning", f"Others can list {home}. Run: chmod 700 {shlex.quote(str(home))}")


def _local_time(epoch: float) -> datetime:
    return datetime.fromtimestamp(epoch, UTC).astimezone()
