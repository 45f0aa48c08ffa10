"""A whole backend: one JSON Lines file a project, searched by shared words.

Afterword queues, retries and redacts above this, and lets one writer at a time reach a project.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from afterword import Backend, BackendContext, Hit, Query, Record, Selector


class JsonlBackend(Backend):
    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        # Writes that were queued for an earlier folder come back with that folder as their address.
        self.address = context.address or {"folder": context.options.get("folder") or str(context.home / "jsonl")}
        folder = Path(self.address["folder"]) / hashlib.sha256(repr(context.scope.user).encode()).hexdigest()[:16]
        self._own, self._global = folder / f"{context.scope.key}.jsonl", folder / "global.jsonl"

    def retain(self, records: Sequence[Record]) -> None:
        for path in (self._own, self._global):
            if new := [record for record in records if record.everywhere == (path == self._global)]:
                _write(path, {record.id: record for record in [*_read(path), *new]}.values())

    def recall(self, query: Query) -> list[Hit]:
        hits = [
            record.as_hit(score=len(_words(query.text) & _words(record.text)))
            for record in self.export()
            if (not query.since or record.at >= query.since) and (not query.until or record.at < query.until)
        ]
        return sorted((hit for hit in hits if hit.score), key=lambda hit: -hit.score)[: query.limit]

    def forget(self, selector: Selector) -> list[str]:
        ids = [record.id for record in self.export() if selector.matches(record)]
        for path in (self._own, self._global):
            _write(path, [record for record in _read(path) if not selector.matches(record)])
        return ids

    def export(self) -> Iterator[Record]:
        return iter(_read(self._own) + _read(self._global))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def _read(path: Path) -> list[Record]:
    rows = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
    return [Record(**row | {"at": datetime.fromisoformat(row["at"])}) for row in rows]


def _write(path: Path, records: Iterable[Record]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch = path.with_suffix(".new")
    scratch.write_text("".join(json.dumps(asdict(record), default=str) + "\n" for record in records), "ascii")
    scratch.replace(path)
