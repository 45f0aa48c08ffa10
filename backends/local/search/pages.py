"""Passages as arrays, and those packed into the database. A hook is a new process, and cannot read them row by row."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from afterword.backends.local.store import Store
from afterword.backends.local.store.passages import INDEX_PAGE, NO_MODEL, IndexPage, PassageFacts

NOWHERE = -1
_NOT_A_PERSON = frozenset({"pasted", "host", "agent", "script", "tool", "system"})
# This layout and the numbers of the roles are stored. A change to them needs a migration that empties `index_pages`.
FACTS = np.dtype(
    [
        *[("id", "<i8"), ("record", "<i8"), ("size", "<i4"), ("asks", "?"), ("start", "<i4"), ("epoch", "<f8")],
        *[("needs_vector", "?"), ("role", "i1"), ("action", "<u4"), ("speaker", "<i2"), ("session", "<i2")],
    ]
)


class Role:
    """The part that a passage plays.

    A person's words are `SAID`, and any other prompt is `RELAYED`. `NARRATION` is a short reply before a tool call. It
    and the roles after it show that an agent was at work.
    """

    NOTE, SAID, RELAYED, REPLY, NARRATION, COMMIT, ACTION = range(7)


class Batch(NamedTuple):
    """In `facts`, a speaker or a session is its place in these lists.

    `signs` is empty, or has a row for each passage that needs a vector.
    """

    facts: NDArray[Any]
    speakers: list[str]
    sessions: list[str]
    signs: NDArray[np.uint64]


def of_rows(rows: Sequence[PassageFacts]) -> Batch:
    speakers, sessions = dict[str, int](), dict[str, int]()
    facts = [
        (
            *row[:7],
            _role_of(row),
            zlib.crc32(row.action.encode(errors="replace")) if row.action else 0,
            speakers.setdefault(row.speaker, len(speakers)) if row.speaker else NOWHERE,
            sessions.setdefault(row.session, len(sessions)) if row.session else NOWHERE,
        )
        for row in rows
    ]
    return Batch(np.array(facts, FACTS), list(speakers), list(sessions), np.zeros((0, 0), np.uint64))


def pack_next(store: Store, model: str) -> bool:
    """Pack the next page, if it is full. Returns False if one of its passages has yet to be embedded."""
    passages = store.passages
    with store.transaction():
        rows = passages.added_after(passages.packed_up_to(model), store.scope)
        if len(rows) < INDEX_PAGE:
            return True
        signs = b""
        if model != NO_MODEL and (ids := [row.id for row in rows if row.needs_vector]):
            vectors = passages.vectors(ids, model)
            if len(vectors) < len(ids):
                return False
            whole = np.frombuffer(b"".join(vectors[id] for id in ids), np.int8)
            signs = sign_words(whole.reshape(len(ids), -1)).tobytes()
        batch = of_rows(rows)
        names = json.dumps([batch.speakers, batch.sessions])
        passages.add_page(model, IndexPage(rows[-1].id, names, batch.facts.tobytes(), signs))
    return True


def unpack(page: IndexPage) -> Batch:
    facts, (speakers, sessions) = np.frombuffer(page.facts, FACTS), json.loads(page.names)
    signs = np.frombuffer(page.signs, np.uint64)
    return Batch(facts, speakers, sessions, signs.reshape(facts["needs_vector"].sum(), -1) if signs.size else signs)


def sign_words(vectors: NDArray[Any]) -> NDArray[np.uint64]:
    """The signs of each vector's components, packed into 64-bit words."""
    dimensions = vectors.shape[1]
    packed = np.zeros((len(vectors), math.ceil(dimensions / 64) * 8), np.uint8)
    packed[:, : math.ceil(dimensions / 8)] = np.packbits(vectors > 0, axis=1)
    return packed.view(np.uint64)


def _role_of(passage: PassageFacts) -> int:
    if passage.source != "text":
        return Role.COMMIT if passage.source == "commit" else Role.ACTION
    if passage.is_note:
        return Role.NOTE
    if passage.speaker == "assistant":
        return Role.REPLY if passage.needs_vector else Role.NARRATION
    return Role.RELAYED if passage.speaker in _NOT_A_PERSON else Role.SAID
