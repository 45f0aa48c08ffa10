"""Look-ups for following up a hit: ids by their start, and the size of each session."""

from dataclasses import dataclass
from datetime import datetime

from afterword._records import Listing
from afterword.backends.local.store.tables import Tables

# A range uses the index, and unlike LIKE it gives no meaning to "%" and "_".
_STARTS_WITH = "{0} >= :start AND {0} < :start || char(1114111)"
_MOST_IDS = 100


@dataclass(frozen=True)
class SessionSize:
    id: str
    started_at: datetime
    last_at: datetime
    messages: int


class Lookup(Tables):
    def ids(self, start: str) -> dict[str, datetime]:
        rows = self.named_rows(
            "SELECT id, at FROM records r LEFT JOIN notes n ON n.record = r.seq WHERE scope IN (:own, :global)"
            f" AND {_STARTS_WITH.format('id')} AND hidden IS NOT 1 ORDER BY id LIMIT {_MOST_IDS}",
            start=start,
        )
        return {id: datetime.fromisoformat(at) for id, at in rows}

    def session_ids(self, start: str) -> dict[str, datetime]:
        """These include a session that only saved a note, since it can be forgotten too."""
        rows = self.named_rows(
            "SELECT session, at, max(epoch) FROM records WHERE scope IN (:own, :global)"
            f" AND {_STARTS_WITH.format('session')} GROUP BY session",
            start=start,
        )
        return {session: datetime.fromisoformat(at) for session, at, _ in rows}

    def session_sizes(self, listing: Listing) -> list[SessionSize]:
        """Newest first. Beside a lone min() or max(), SQLite takes the other columns from that same row."""
        messages = "FROM records INDEXED BY records_session WHERE scope = :own AND kind = 'turn'"
        chosen = "session = :session" if listing.session else "session IS NOT NULL"
        rows = self.named_rows(
            f"SELECT session, count(*), at, max(epoch) AS last {messages} AND {chosen} GROUP BY session"
            " HAVING :since IS NULL OR last >= :since ORDER BY last DESC, session"
            " LIMIT coalesce(:limit, -1) OFFSET :offset",
            session=listing.session,
            since=listing.since.timestamp() if listing.since else None,
            limit=listing.limit,
            offset=listing.offset,
        )
        sizes = []
        for session, count, last, _ in rows:
            first = self.named_rows(f"SELECT at, min(epoch) {messages} AND session = :session", session=session)[0][0]
            sizes.append(SessionSize(session, datetime.fromisoformat(first), datetime.fromisoformat(last), count))
        return sizes
