"""Write and read exports, which are JSON Lines: a header with the format's version, then one record on each line."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, BinaryIO, cast

from afterword._errors import AfterwordError, InputError
from afterword._records import Record, record_to_json
from afterword._system import limits
from afterword._system.files import text_stream
from afterword._text.sanitize import Sanitizer, now
from afterword._text.strings import fingerprint, parse_time
from afterword.transcripts.jsonl import JsonStream

EXPORT_FORMAT, EXPORT_VERSION = "afterword", 2


def export_lines(records: Iterable[Record]) -> Iterator[str]:
    yield json.dumps({"format": EXPORT_FORMAT, "version": EXPORT_VERSION})
    for record in records:
        line = json.dumps(record_to_json(record), ensure_ascii=False)
        yield line.translate({0x2028: r"\u2028", 0x2029: r"\u2029"})  # Some readers take these two for line breaks.


def read_export(source: Iterable[str] | IO[bytes], sanitizer: Sanitizer) -> list[Record]:
    """An export with a fault is refused whole, so that no record goes missing unnoticed."""
    name = str(getattr(source, "name", "The export"))
    stream = JsonStream(text_stream(_as_binary(source)), string_limit=7 * limits.ITEM_CHARS)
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
                _check_header(fields)
                seen_header = True
            else:
                records.append(sanitized_record(fields, sanitizer))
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


def _as_binary(source: Iterable[str] | IO[bytes]) -> BinaryIO:
    if isinstance(source, io.BufferedIOBase | io.RawIOBase):
        return cast(BinaryIO, source)
    lines = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else None
    if lines is None or not all(isinstance(line, str) for line in lines):
        raise InputError("Give the export as lines of text, or as a file that is open for reading.")
    return io.BytesIO("\n".join(str(line).rstrip("\r\n") for line in lines).encode(errors="replace"))


def _check_header(header: dict[str, Any]) -> None:
    version = None
    with suppress(TypeError, ValueError):
        version = float(header.get("version", ""))
    if header["format"] != EXPORT_FORMAT or version is None:
        raise InputError("This is not an Afterword export.")
    if not version <= EXPORT_VERSION:
        raise InputError(
            f"The export has format {version:g}, and this release reads up to {EXPORT_VERSION}. Upgrade Afterword."
        )


def sanitized_record(fields: dict[str, Any], sanitizer: Sanitizer) -> Record:
    """A checked and redacted record. Only `text` is required, so that people can write an export by hand."""
    if "text" not in fields:
        raise InputError("The record has no `text`. For a transcript, use `afterword consolidate`.")
    text = sanitizer.text(fields["text"])
    identity, speaker, session, ref = (
        sanitizer.label(fields.get(key), f"`{key}`") for key in ("id", "speaker", "session", "ref")
    )
    at = parse_time(fields.get("at"))
    if fields.get("at") and not at:
        raise InputError("`at` is not an unambiguous date. Write it year first, as in 2026-03-01T09:30:00+01:00.")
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
