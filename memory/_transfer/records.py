"""Move memories between backends: directly on a swap, or through versioned JSON Lines."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

from afterword._backend.contract import Record, record_to_json
from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._runtime.runtime import Runtime
from afterword._system import limits
from afterword._system.files import text_stream
from afterword._text.sanitize import Sanitizer, now
from afterword._text.strings import fingerprint, parse_time, plural
from afterword.transcripts.jsonl import JsonStream

EXPORT_FORMAT, EXPORT_VERSION = "afterword", 2
_BATCH = 200
_DRAIN_SECONDS = 60


def switch(runtime: Runtime, backend: str, *, carry: bool, progress: Callable[[int], None] | None = None) -> int:
    """Swap, and return how many records were carried. If carrying fails there is no swap, so a repeat resumes it."""
    if not isinstance(backend, str) or not backend.strip():
        raise InputError('Name a backend, such as "local".')
    source = runtime.live_handle()
    count = 0
    if carry and source.is_on:
        target = runtime.open_handle(runtime.settings_for(backend))
        try:
            if not target.is_on:
                raise InputError(f"{target.name} keeps nothing, so nothing can be carried to it. Switch without carry.")
            if target.destination.key != source.destination.key:
                count = _carry(runtime, source, target, progress or (lambda count: None))
        finally:
            target.close_when_idle()
    runtime.switch(backend)
    return count


def _carry(runtime: Runtime, source: BackendHandle, target: BackendHandle, progress: Callable[[int], None]) -> int:
    """Copy into the outbox, so that the new backend may even be down."""
    route = fingerprint(source.destination.key, target.destination.key)
    skipped = runtime.shared.forgotten(runtime.scope, by_name_only=True)
    done = runtime.shared.carried(route)
    runtime.delivery.remember(target)
    count = 0
    try:
        records = (record for record in stored_records(runtime, source) if record.id not in skipped)
        while batch := list(islice(records, _BATCH)):
            fresh = [_cleaned(record_to_json(record), target.sanitizer) for record in batch if record.id not in done]
            with runtime.database.transaction():
                runtime.outbox.add(target.destination, fresh)
                runtime.shared.record_replacements(runtime.scope, fresh)
                runtime.shared.mark_carried(route, (record.id for record in fresh))
            progress(count := count + len(batch))
    except UnavailableError as error:
        raise UnavailableError(
            f"Carrying stopped after {plural(count, 'item')}, and memory is still {source.name}: {error} "
            "Repeat to resume, or switch without carry."
        ) from error
    runtime.shared.finish_carry(route)
    return count


def stored_records(runtime: Runtime, handle: BackendHandle) -> Iterator[Record]:
    """All that the backend has, after giving it what was still queued."""
    runtime.outbox.release(runtime.scope)
    try:
        runtime.delivery.drain(handle, _DRAIN_SECONDS, patient=False)
    except UnavailableError:
        if runtime.outbox.next_batch(handle.destination, 1):  # What waits for some other backend does not matter here.
            raise
    with handle.use() as backend:
        yield from backend.export()


def export_lines(records: Iterable[Record]) -> Iterator[str]:
    yield json.dumps({"format": EXPORT_FORMAT, "version": EXPORT_VERSION})
    for record in records:
        yield json.dumps(record_to_json(record), ensure_ascii=False).translate({0x2028: r"\u2028", 0x2029: r"\u2029"})


def read_export(binary: BinaryIO, name: str, sanitizer: Sanitizer) -> list[Record]:
    """All the records or none: a file with a fault is refused whole, so that nothing goes missing unseen."""
    stream = JsonStream(text_stream(binary), string_limit=7 * limits.ITEM_CHARS)
    records = []
    seen_header = False
    for number, fields in enumerate(stream, 1):
        where = f"{name}, line {stream.line}" if stream.line >= number else f"{name}, record {number}"
        if stream.bad_lines:
            break
        try:
            if not isinstance(fields, dict):
                raise InputError("Expected a JSON object with a `text`.")
            if "format" in fields and "text" not in fields:
                seen_header = _check_header(fields)
            else:
                records.append(_cleaned(fields, sanitizer))
        except AfterwordError as error:
            raise InputError(f"{where}: {error} Nothing was imported.") from None
    if stream.bad_lines:
        raise InputError(
            f"{name}, line {stream.bad_lines[0]}: not valid JSON, or nested or sized past the limits. "
            "Repair or remove that line. Nothing was imported."
        )
    if not (records or seen_header):
        raise InputError(f"{name} is empty. Give it what `afterword export` wrote.")
    return records


def _check_header(header: dict[str, Any]) -> bool:
    version = None
    with suppress(TypeError, ValueError):
        version = float(header.get("version", ""))
    if header["format"] != EXPORT_FORMAT or version is None:
        raise InputError("This is not an Afterword export.")
    if not version <= EXPORT_VERSION:
        raise InputError(
            f"The export has format {version:g}, and this release reads up to {EXPORT_VERSION}. Upgrade Afterword."
        )
    return True


def _cleaned(fields: dict[str, Any], sanitizer: Sanitizer) -> Record:
    """Only `text` is required, so that people can write such a file themselves."""
    if "text" not in fields:
        raise InputError("The record has no `text`. For a transcript, use `afterword consolidate`.")
    text = sanitizer.text(fields["text"])
    identity, speaker, session, ref = (
        sanitizer.label(fields.get(key), f"`{key}`") for key in ("id", "speaker", "session", "ref")
    )
    at = parse_time(fields.get("at"))
    if fields.get("at") and not at:
        raise InputError(
            "`at` is not a date that reads one way only. Write it year first, as in 2026-03-01T09:30:00+01:00."
        )
    kind = str(fields.get("kind") or "").strip().lower() or ("turn" if speaker or session else "note")
    if kind not in ("note", "turn"):
        raise InputError("`kind` must be note or turn.")
    return Record(
        id=identity or fingerprint(text, speaker, session, ref, at),
        text=text,
        at=at or now(),
        kind="turn" if kind == "turn" else "note",
        speaker=speaker,
        session=session,
        ref=ref,
        everywhere=str(fields.get("everywhere")).lower() == "true",
        details=_details(fields.get("details"), kind, session, sanitizer),
    )


def _details(given: object, kind: str, session: str | None, sanitizer: Sanitizer) -> dict[str, Any]:
    if not given:
        return {}
    if kind == "note":
        return sanitizer.note_details(given)
    from afterword._transfer.message_details import message_details

    return message_details(given, session, sanitizer)
