"""Find, among stored records, the later one that overturns a given one.

It is worked out when asked and never stored, so forgetting the later record restores the earlier one.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from afterword._types import Hit
from afterword.backends.local.claims import claims_in
from afterword.backends.local.store import Store, claim_key, makes_claims, to_record
from afterword.backends.local.words import wholes

_RIVALS_A_KEY = 10


def successors(store: Store, rows: Sequence[sqlite3.Row]) -> dict[int, sqlite3.Row]:
    """By the `seq` of each record that is superseded, the newest record that supersedes it.

    Keys are matched first, so that wording is parsed only for the few records that have a rival.
    """
    rows = [row for row in rows if makes_claims(row)]
    own = slots(store, rows)
    sought = {
        row["seq"]: own[row["seq"]] | {claim_key(row, f"-{term}") for term in wholes(row["text"])} for row in rows
    }
    query = "SELECT value FROM json_each(?) WHERE EXISTS (SELECT 1 FROM claims WHERE key = value)"
    offered = store.db.rows(query, json.dumps(list(set().union(*sought.values()))))
    rivals = {key: _claimants(store, key) for (key,) in offered}
    found = {}
    for row in rows:
        later = [rival for key in sought[row["seq"]] & rivals.keys() for rival in rivals[key] if _is_later(rival, row)]
        if overturning := [rival for rival in later if _overturns(rival, row)]:
            found[row["seq"]] = max(overturning, key=lambda rival: (rival["epoch"], rival["seq"]))
    return found


def slots(store: Store, rows: Sequence[sqlite3.Row]) -> defaultdict[int, set[str]]:
    """By `seq`, the questions that each record gives an answer to."""
    query = "SELECT record, c.key FROM json_each(?) CROSS JOIN claims c ON record = value WHERE instr(c.key, '|')"
    found = defaultdict(set)
    for record, key in store.db.rows(query, json.dumps([row["seq"] for row in rows])):
        found[record].add(key)
    return found


def listing(store: Store) -> list[tuple[str, Hit]]:
    rows = store.db.rows(
        "SELECT * FROM records WHERE scope IN (?, ?) AND kind != 'tool' ORDER BY epoch, seq", *store.scopes
    )
    superseded = successors(store, rows)
    return [
        (
            "global" if row["scope"] != store.scope else row["topic"] if row["kind"] == "digest" else row["kind"],
            replace(to_record(row).as_hit(), superseded=row["seq"] in superseded or bool(row["outdated"])),
        )
        for row in rows
    ]


def contends(later: sqlite3.Row, earlier: sqlite3.Row) -> bool:
    """Another answer to the same question. Both may be true, but the later one is the likelier to be wanted."""
    if (
        not (makes_claims(later) and makes_claims(earlier) and _is_later(later, earlier))
        or later["speaker"] != earlier["speaker"]
    ):
        return False
    return any(new.rivals(old) for new in claims_in(later["text"]) for old in claims_in(earlier["text"]))


def _claimants(store: Store, key: str) -> list[sqlite3.Row]:
    query = "SELECT r.* FROM claims c CROSS JOIN records r ON r.seq = c.record WHERE key = ? AND scope IN (?, ?)"
    return store.db.rows(f"{query} ORDER BY c.record DESC LIMIT ?", key, *store.scopes, _RIVALS_A_KEY)


def _is_later(one: sqlite3.Row, other: sqlite3.Row) -> bool:
    return (one["epoch"], one["seq"]) > (other["epoch"], other["seq"])


def _overturns(later: sqlite3.Row, earlier: sqlite3.Row) -> bool:
    return any(new.overturns(old) for new in claims_in(later["text"]) for old in claims_in(earlier["text"]))
