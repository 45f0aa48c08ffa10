"""Forgetting a note cuts its sentences from the messages that it was made from. This repeats the cuts on a server.

A server may hold copies of those messages from a carry, but it does not know which sentences made the note.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError
from afterword._records import Listing, Record
from afterword._runtime.runtime import WAIT_SECONDS, Runtime, log
from afterword._text.sanitize import with_metadata
from afterword._types import Entry


class CutMessages:
    """Make one before the note is forgotten, and call `send` afterwards."""

    def __init__(self, runtime: Runtime, handles: Sequence[BackendHandle], id: str | None) -> None:
        self._runtime = runtime
        self._servers = [handle for handle in handles if not handle.backend.runs_in_process]
        self._source = next((handle for handle in handles if handle.backend.runs_in_process), None)
        self._before: Mapping[str, Entry] = {}
        if id and self._servers and self._source:
            with suppress(AfterwordError), runtime.reading(self._source) as backend:
                entry = backend.get_entry(id, 0)
                if entry and entry.kind not in ("turn", "note", "global"):
                    self._before = {each.id: each for each in backend.list_entries(Listing(kind="turn"))}

    def send(self) -> None:
        if not (self._source and self._before):
            return
        with self._runtime.reading(self._source) as backend:
            after = backend.list_entries(Listing(kind="turn"))
        cut = {each.id: each for each in after if each.text != self._before.get(each.id, each).text}
        self._runtime.outbox.rewrite(
            lambda each: replace(each, text=cut[each.id].text) if each.id in cut else each, self._runtime.scope
        )
        for server in self._servers if cut else ():
            try:
                self._replace_copies(server, list(cut.values()))
            except AfterwordError as error:
                warning = "The note's sentences may remain in %s, in these messages, which you can forget: %s. %s"
                log.warning(warning, server.name, ", ".join(cut), server.explain(error))

    def _replace_copies(self, server: BackendHandle, messages: Sequence[Entry]) -> None:
        """A message that the server never had must not be sent to it."""
        with self._runtime.reading(server) as backend:
            held = [each for each in messages if backend.get_entry(each.id, 0)]
        self._runtime.outbox.add(server.destination, map(_to_record, held))
        self._runtime.delivery.drain(server, WAIT_SECONDS)


def _to_record(message: Entry) -> Record:
    fields = {name: getattr(message, name) for name in ("id", "text", "at", "speaker", "session", "ref")}
    return with_metadata(Record(kind="turn", **fields), message.metadata)
