"""Estimates what the server's language model would be sent to store some records."""

import math
from collections.abc import Sequence
from contextlib import suppress

from afterword._errors import BackendError
from afterword._records import Record
from afterword._types import CostEstimate
from afterword.backends.hindsight.bank_config import BankConfig, read_config
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.documents import digest
from afterword.backends.hindsight.framing import frame
from afterword.backends.hindsight.grouping import split_into_parts
from afterword.backends.hindsight.store import Store
from afterword.backends.hindsight.writer import by_session

_TIMEOUT_MS = 5000
_CHUNK_FILL = 0.85  # The server divides a long text at paragraphs, so its chunks are not full.


def estimate_cost(records: Sequence[Record], client: Client, store: Store) -> CostEstimate:
    """If the server cannot be asked, it is taken to have default settings and none of the records."""
    config, stored = BankConfig(), set[tuple[str, str]]()
    with suppress(BackendError):
        config = read_config(client, _TIMEOUT_MS) or config
        own = filter(store.is_own, store.visible(timeout_ms=_TIMEOUT_MS))
        stored = {pair for document in own for pair in zip(document.ids, document.digests, strict=True)}
    new = [each for each in records if each.kind == "turn" and (each.id, digest(each.text)) not in stored]
    singles, sessions = by_session(new)
    parts = [[record] for record in singles]
    for messages in sessions.values():
        parts += split_into_parts(messages.values(), config.chunk_chars if config.keeps_text else 0)
    sizes = [len(frame(part)) for part in parts]
    return CostEstimate(
        model=f"The language model of Hindsight at {client.bank.url}",
        who_pays=lambda: "Whoever runs that server pays for the calls. It adds its own instructions to each one.",
        sessions=len(sessions),
        calls=sum(_calls(size, config.chunk_chars) for size in sizes) if config.uses_model else 0,
        characters=sum(sizes),
    )


def _calls(characters: int, chunk_chars: int) -> int:
    return 1 if characters <= chunk_chars else math.ceil(characters / (chunk_chars * _CHUNK_FILL))
