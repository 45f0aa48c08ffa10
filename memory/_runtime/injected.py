"""The row of `status` that says what memory last added to a conversation."""

from datetime import UTC, datetime

from afterword._outbox.injections import Injections
from afterword._runtime.runtime import Runtime
from afterword._text.ids import short_id, short_session_id

_MOST_IDS = 12


def injected_details(runtime: Runtime) -> dict[str, str]:
    latest = Injections(runtime.database).of_latest_session(runtime.scope)
    if not latest:
        return {}
    names = [short_id(id) if id else "the briefing" for id in latest.ids]
    more = f" and {len(names) - _MOST_IDS:,} more" if len(names) > _MOST_IDS else ""
    at = datetime.fromtimestamp(latest.latest_at, UTC).astimezone()
    where = f"session {short_session_id(latest.session)}, latest first, {at:%Y-%m-%d %H:%M}"
    return {"injected": f"{', '.join(names[:_MOST_IDS])}{more} ({where})"}
