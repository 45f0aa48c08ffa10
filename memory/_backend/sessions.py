"""Work out the sessions from their messages, for a backend that keeps no list of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from afterword._records import Listing, Record
from afterword._text.conversation import title_from
from afterword._types import SessionInfo

_NOT_REQUESTS = ("assistant", "tool", "system", "host")


def messages_by_session(records: Iterable[Record]) -> dict[str, list[Record]]:
    sessions: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.kind == "turn" and record.session:
            sessions[record.session].append(record)
    return dict(sessions)


def sessions_in(records: Iterable[Record], listing: Listing, text_of: Callable[[Record], str]) -> list[SessionInfo]:
    """`text_of` is called only for the opening requests on the page, since a text may take a request to fetch."""
    sessions = messages_by_session(records)
    last_at = {id: max(message.at for message in messages) for id, messages in sessions.items()}
    wanted = [id for id in sessions if listing.session in (None, id)]
    wanted = [id for id in wanted if not (listing.since and last_at[id] < listing.since)]
    wanted.sort(key=last_at.__getitem__, reverse=True)
    page = []
    for id in wanted[listing.offset :][: listing.limit]:
        messages, facts = sessions[id], _attached_facts(sessions[id])
        opening = next((each for each in messages if each.speaker not in _NOT_REQUESTS), None)
        page.append(
            SessionInfo(
                id=id,
                title=facts.get("title") or (title_from(text_of(opening)) if opening else ""),
                started_at=min(message.at for message in messages),
                last_at=last_at[id],
                messages=len(messages),
                host=facts.get("host"),
                branch=facts.get("branch"),
            )
        )
    return page


def _attached_facts(messages: Iterable[Record]) -> dict[str, Any]:
    """A session that came by a carry or an import has its title, host and branch attached to a message."""
    attached = (each for message in messages for each in message.details.get("attached", ()))
    facts = next((each.get("details") or {} for each in attached if each.get("kind") == "session"), {})
    return {name: value for name, value in facts.items() if isinstance(value, str)}
