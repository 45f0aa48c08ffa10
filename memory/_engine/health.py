"""The reports behind `afterword status` and `afterword doctor`."""

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from afterword._engine.destinations import Fault
from afterword._engine.engine import Engine
from afterword._engine.handle import Handle
from afterword._engine.jobs import Backlog
from afterword._engine.runner import sync_command
from afterword._engine.team import Team
from afterword._errors import AfterwordError
from afterword._scope import Scope
from afterword._system.sqlite_repair import check_database
from afterword._text.ids import short_id, short_session_id
from afterword._text.strings import plural
from afterword._types import Check, Status

_SHAPES_SHOWN, _INJECTIONS_SHOWN = 8, 12
_NO_DISK = "{} cannot be written, so writes wait only in this process. Set AFTERWORD_HOME to keep them safe."
_SHOWN_UNTIL = {
    None: "",
    "call": " This is shown until a later call works.",
    "recall": " It keeps happening, so it is shown until a later recall works.",
}


def status(engine: Engine, scope: Scope) -> Status:
    """This never raises. A fault in asking the backend or the queue is reported as the last error."""
    handle, jobs = engine.handle(scope), engine.store.jobs
    faults = [engine.tenant(scope).faults.last]
    details = {"excluded": str(engine.exclusion)} if engine.exclusion else {}
    refusals: list[str] = []
    warnings = list(handle.settings.warnings)
    healthy, queued, held, last_success = True, 0, 0, None
    try:
        if handle.is_on and not engine.closed:
            queued, held = jobs.counts(scope)
            refusals = jobs.refusals(scope)
            last_success, saved = engine.store.destinations.history(handle.destination)
            backlogs = jobs.backlogs(scope) if scope.user else jobs.backlogs()
            failing = (each for each in backlogs if each.destination.scope.key == scope.key and each.last_error)
            latest = max(failing, key=lambda each: each.last_error_at or 0, default=None)
            faults += [saved, engine.store.destinations.history(latest.destination)[1] if latest else None]
            if engine.store.db.is_in_memory:
                warnings.append(_NO_DISK.format(engine.home))
            if others := _queues_of_services(engine, handle, backlogs):
                details["other queues"] = others
            with handle.use() as backend:
                details |= {label: handle.sanitizer.clean(str(value)) for label, value in backend.status().items()}
            team = Team(engine.store, handle)
            details |= team.details() | _injected(engine, scope)
            warnings += filter(None, [engine.move_hint(), team.notice(), *team.problems()])
            users, waiting = (0, 0) if scope.user else engine.store.destinations.count_users(scope)
            if users:
                details["users"] = (
                    f"{users:,}, each with a memory of their own; {waiting:,} of their writes undelivered"
                )
    except AfterwordError as error:
        healthy = False
        faults.append(Fault(time.time(), handle.sanitizer.error(error)))
    current = (each for each in faults if each and not each.is_over(last_success))
    fault = max(current, key=lambda each: each.at, default=None)
    return Status(
        backend=handle.name,
        scope=str(scope),
        healthy=healthy,
        queued=queued,
        held=held,
        set_aside=refusals,
        last_success=_local_time(last_success) if last_success else None,
        last_error=_describe(fault) if fault else None,
        warnings=warnings,
        details=details,
    )


def _queues_of_services(engine: Engine, own: Handle, backlogs: Sequence[Backlog]) -> str:
    """No folder leads to a named project, so its queue would go unseen, and then be lost with its disk."""
    remote = (each.destination for each in backlogs if not (own.is_in_process and each.destination.backend == own.name))
    projects = {each.scope.key: replace(each.scope, user=None) for each in remote if each.scope.key != own.scope.key}
    counts = {each: engine.store.jobs.counts(each)[0] for each in projects.values() if each.is_named}
    return "; ".join(
        f"{plural(count, 'write')} of {each.name}, which `{sync_command(each)}` sends"
        for each, count in counts.items()
        if count
    )


def checks(engine: Engine, scope: Scope, *, repair: bool) -> Iterator[Check]:
    handle = engine.open_or_raise(scope)
    yield Check("config", "ok", str(engine.config.path))
    yield from (Check("config", "warning", warning) for warning in handle.settings.warnings)
    yield from _check_home(engine.home)
    database_checks = check_database(engine.store.db, repair=repair)
    yield from database_checks
    if any(check.verdict != "fault" for check in database_checks):
        yield from _check_transcripts(engine)
        if repair:
            yield from _redact_queue(engine, handle)
    if engine.exclusion:
        yield Check("backend", "warning", f"This project is excluded, so memory is off here: {engine.exclusion}.")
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
    report = status(engine, scope)
    yield from (Check("project", "warning", each) for each in report.warnings if each not in handle.settings.warnings)
    if report.healthy:
        details = [f"{label}: {value}" for label, value in report.details.items()]
        yield Check("backend", "ok", "; ".join([handle.name, *details]))
    else:
        yield Check("backend", "fault", report.last_error or "")
    if report.queued > report.held or report.set_aside:
        waiting = f"{report.queued} waiting, {len(report.set_aside)} set aside"
        advice = f"Run `{sync_command(scope)}`. Last error: {report.last_error or 'none'}"
        yield Check("queue", "warning", f"{waiting}. {advice}")


def _describe(fault: Fault) -> str:
    return f"{fault.message}{_SHOWN_UNTIL[fault.shown_until]} ({_local_time(fault.at):%Y-%m-%d %H:%M})"


def _injected(engine: Engine, scope: Scope) -> dict[str, str]:
    """The row that says what memory last added to a conversation."""
    if not (latest := engine.store.sessions.latest_injections(scope)):
        return {}
    session, at, ids = latest
    names = [short_id(id) if id else "the briefing" for id in ids]
    more = f" and {len(names) - _INJECTIONS_SHOWN:,} more" if len(names) > _INJECTIONS_SHOWN else ""
    where = f"session {short_session_id(session)}, latest first, {_local_time(at):%Y-%m-%d %H:%M}"
    return {"injected": f"{', '.join(names[:_INJECTIONS_SHOWN])}{more} ({where})"}


def _check_transcripts(engine: Engine) -> Iterator[Check]:
    if shapes := engine.store.unknown_shapes():
        listed = ", ".join(f"{host} {shape} ({count:,})" for host, shape, count in shapes[:_SHAPES_SHOWN])
        more = f" and {len(shapes) - _SHAPES_SHOWN} more" if len(shapes) > _SHAPES_SHOWN else ""
        advice = (
            "Their words are missing, or do not count as yours. Upgrade Afterword, then run `afterword consolidate`."
        )
        yield Check("transcripts", "warning", f"These shapes are unknown to the readers: {listed}{more}. {advice}")


def _redact_queue(engine: Engine, handle: Handle) -> Iterator[Check]:
    """An earlier release may have let a secret through that today's rules would remove."""
    sanitizer = handle.sanitizer
    altered = engine.store.jobs.rewrite(sanitizer.redacted)
    engine.store.sessions.redact_again(sanitizer.redacted)
    engine.store.injected_lines.redact_again(sanitizer.redacted)
    engine.store.sessions.take_prompts()
    engine.store.drop_copies()
    engine.store.db.scrub()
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
