"""Convert records to Hindsight documents, and back.

Each record is a separate document, whose id is made from the record's id. As a result, sending a record again is
harmless, a single turn can be forgotten, and each turn keeps its own time. None of that would hold if a session's turns
were appended to one document.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from afterword._records import Record
from afterword._scope import Scope
from afterword._system import limits
from afterword._text.sanitize import now
from afterword._text.secrets import redact
from afterword._text.strings import fingerprint, parse_time
from afterword._types import Hit
from afterword.backends.hindsight.settings import HindsightSettings

_PREFIX = "afterword"
_EVERYWHERE = "all"


def owners(scope: Scope) -> list[str]:
    """The prefixes of this project's document ids. New documents use the first one."""
    return [f"{_PREFIX}:{key}:" for key in (scope.remote, scope.key) if key]


def shared_owner() -> str:
    return f"{_PREFIX}:{_EVERYWHERE}:"


def session_part(session: str | None) -> str:
    return f":s{fingerprint(session, length=12)}:"


def record_part(record_id: str) -> str:
    return f":r{fingerprint(record_id)}"


def document_id(record: Record, scope: Scope) -> str:
    """A note's id leaves out its session, so that saving it in another session does not duplicate it."""
    owner = shared_owner() if record.everywhere else owners(scope)[0]
    session = session_part(record.session if record.kind == "turn" else None)
    return owner[:-1] + session[:-1] + record_part(record.id)


def to_item(record: Record, scope: Scope, tags: Sequence[str], settings: HindsightSettings) -> dict[str, Any]:
    metadata = {"id": record.id, "kind": record.kind, "at": record.at.isoformat()}
    metadata |= {"speaker": record.speaker or "", "session_id": record.session or "", "ref": record.ref or ""}
    metadata["details"] = _details_text(record)
    context = [redact(settings.retain_context)]
    if record.speaker:
        context.append(f"said by {record.speaker}")
    item: dict[str, Any] = {
        "content": record.text,
        "document_id": document_id(record, scope),
        "timestamp": record.at.isoformat(),
        "metadata": {key: value for key, value in metadata.items() if value},
        "tags": [] if record.everywhere else list(tags),
    }
    if settings.retain_mode == "full-session" and record.kind == "turn" and record.session:
        context.append(f"in session {record.session}")
        # If the project has no tags, a session tag would hide the document from clients that filter by tag.
        if tags:
            # `observation_scopes` makes the server combine observations across the project, not for each session.
            item |= {"tags": [*tags, f"session:{record.session}"], "observation_scopes": [list(tags[:1])]}
    return item | {"context": ", ".join(filter(None, context))}


def to_hit(fact: Mapping[str, Any]) -> Hit:
    """A fact from another client is identified by its document's id.

    An observation has no document, so it keeps its own id.
    """
    metadata = fact.get("metadata") or {}
    is_ours = str(fact.get("document_id")).startswith(f"{_PREFIX}:")
    record_id = metadata.get("id") if is_ours else None
    return Hit(
        id=str(record_id or fact.get("document_id") or fact["id"])[: limits.LABEL_CHARS],
        text=str(fact["text"]),
        ref=_label(metadata.get("ref")),
        speaker=_label(metadata.get("speaker")),
        at=_time(metadata.get("at"), fact.get("mentioned_at"), fact.get("occurred_start")),
        session=_label(metadata.get("session_id")),
        score=float((fact.get("scores") or {}).get("final") or 0),
        superseded=is_ours and "superseded_by" in _details(metadata),
    )


def to_record(document: Mapping[str, Any], text: str) -> Record:
    metadata, name = document.get("document_metadata") or {}, str(document["id"])
    is_ours = name.startswith(f"{_PREFIX}:")
    retained = document.get("retain_params") or {}
    record_id = metadata.get("id") if is_ours else None
    return Record(
        id=str(record_id or name),
        text=text,
        at=_time(metadata.get("at"), retained.get("event_date"), document.get("created_at")) or now(),
        kind="turn" if metadata.get("kind") == "turn" or (not is_ours and metadata.get("session_id")) else "note",
        speaker=_label(metadata.get("speaker")),
        session=_label(metadata.get("session_id")),
        ref=_label(metadata.get("ref")),
        everywhere=name.startswith(shared_owner()),
        details=_details(metadata) if is_ours else {},
    )


def _label(value: object) -> str | None:
    """Another client may have put a number, or any amount of text, in its metadata."""
    return None if value is None or value == "" else redact(str(value)[: limits.LABEL_CHARS])


def _details_text(record: Record) -> str:
    """The record's details as JSON, without tool calls.

    The server copies metadata to every fact, and may show it to the model that extracts facts.
    """
    details = dict(record.details)
    if attached := [each for each in details.pop("attached", ()) if each["kind"] != "tool"]:
        details["attached"] = attached
    return json.dumps(details) if details else ""


def _details(metadata: Mapping[str, Any]) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(metadata.get("details", "{}")))
    return {}


def _time(*candidates: object) -> datetime | None:
    return next(filter(None, map(parse_time, candidates)), None)
