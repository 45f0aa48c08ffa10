"""The sessions, each with the title that its digest has."""

from afterword._records import Listing
from afterword._text.conversation import title_from
from afterword._types import SessionInfo
from afterword.backends.local.store import Store
from afterword.backends.local.summary.digests import title_of
from afterword.backends.local.summary.evidence import Evidence


def list_sessions(store: Store, listing: Listing) -> list[SessionInfo]:
    sessions = []
    with store.transaction(write=False):
        for size in store.lookup.session_sizes(listing):
            row = store.sessions.get(size.id)
            evidence = Evidence.from_json(row.evidence if row else None)
            title = (title_of(row, evidence) if row else "") or evidence.opening or title_from(evidence.request)
            host, branch = (row.host, row.branch) if row else (None, None)
            sessions.append(SessionInfo(**vars(size), title=title, host=host, branch=branch))
    return sessions
