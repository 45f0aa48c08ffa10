"""Find the whole id that a short one stands for."""

from datetime import datetime

from afterword._backend.handle import BackendHandle
from afterword._errors import InputError, UnavailableError
from afterword._runtime.runtime import Runtime
from afterword._text.ids import is_long_enough, may_be_short, only_match
from afterword._types import Entry, IdKind


def full_id(runtime: Runtime, handle: BackendHandle, start: str, kind: IdKind) -> str:
    """A whole id of an entry costs no request, so it can be forgotten or replaced while its server is down."""
    of_entries = kind != "session" and may_be_short(start)
    if kind == "entry" and not of_entries:
        return start
    try:
        with runtime.reading_everything(handle) as backend:
            entries = backend.find_ids(start) if of_entries else {}
            sessions = backend.find_session_ids(start) if kind != "entry" else {}
    except UnavailableError as error:
        cause = handle.explain(error)
        raise UnavailableError(f"{cause} A short id such as {start} cannot be looked up meanwhile.") from error
    return only_match(start, _described(entries, "from"), _described(sessions, "session of"))


def find_entry(runtime: Runtime, handle: BackendHandle, id: str, context: int) -> Entry | None:
    if is_long_enough(id):
        id = full_id(runtime, handle, id, "entry")
    with runtime.reading_everything(handle) as backend:
        return backend.get_entry(id, context)


def id_to_replace(runtime: Runtime, given: str | None) -> str | None:
    """A short id that stands for nothing is refused, since a server would take it for a whole one."""
    handle = runtime.live_handle()
    if not (isinstance(given, str) and may_be_short(given) and handle.is_on):
        return given
    id = full_id(runtime, handle, given, "entry")
    if may_be_short(id) and not find_entry(runtime, handle, id, 0):
        raise InputError(f"No memory has the id {id}, so nothing was saved. Recall shows ids.")
    return id


def _described(times: dict[str, datetime], words: str) -> dict[str, str]:
    """An error may reach a model outside the fence, so it holds no remembered text."""
    return {id: f"{words} {at:%Y-%m-%d %H:%M}" for id, at in times.items()}
