"""Write and read exports.

An export is JSON Lines: a header, then one record on each line. The header has the format's version,
under `parents` the session that started each subagent, and under `forgotten` when each removed id was removed.
"""

import io
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, BinaryIO, Literal, TypeVar, cast

from afterword._backend.tool_call import ToolCall
from afterword._engine.engine import Engine
from afterword._engine.forget import forget_all
from afterword._engine.handle import Handle, log
from afterword._errors import AfterwordError, InputError
from afterword._records import SUMMARISER, Listing, Record, Selector, record_to_json, replaced_by
from afterword._system.files import text_stream
from afterword._text.sanitize import Sanitizer, now, with_metadata
from afterword._text.strings import fingerprint, parse_time, plural, shorten
from afterword._types import Entry
from afterword.transcripts.jsonl import JsonStream

T = TypeVar("T")

EXPORT_FORMAT, EXPORT_VERSION = "afterword", 3
_KEYS = ("id", "text", "at", "kind", "speaker", "session", "ref", "everywhere", "details")
_NOT_AS_EXPORTED = "`details` is not as `afterword export` writes it"
_adapters: dict[type, Any] = {}  # They are slow to make.
_OUR_ID = re.compile(r"[0-9a-f]{16}")  # a hash, so it cannot be another record's


@dataclass
class Export:
    records: list[Record] = field(default_factory=list)
    parents: dict[str, str] = field(default_factory=dict)
    forgotten: dict[str, float] = field(default_factory=dict)

    def lines(self) -> Iterator[str]:
        header = {"format": EXPORT_FORMAT, "version": EXPORT_VERSION, "parents": self.parents}
        yield json.dumps({name: value for name, value in (header | {"forgotten": self.forgotten}).items() if value})
        for record in self.records:
            line = json.dumps(record_to_json(record), ensure_ascii=False)
            yield line.translate({0x2028: r"\u2028", 0x2029: r"\u2029"})  # Some readers take these for line breaks.


def export(engine: Engine, handle: Handle, only: Iterable[Entry] | None = None) -> Export:
    """All of the project, or `only` the notes among these entries that can be shared."""
    store, scope = engine.store, handle.scope
    with engine.reading_everything(handle) as backend:
        stored, hidden = handle.cleaned(list(backend.export())), backend._hidden()
    if not (handle.is_on and store.exists):
        return Export()
    records = stored if only is None else list(shareable_notes(only))
    attached = (each["id"] for record in records for each in record.details.get("attached", ()))
    present = {*attached, *(record.id for record in records)}
    forgotten = {id: at for id, at in (hidden | store.policy.forgotten(scope)).items() if id not in present}
    sessions, parents = {record.session for record in records}, store.sessions.parents(scope)
    parents = {child: parent for child, parent in parents.items() if child in sessions or child in parents.values()}
    superseded = {each.id: each.details["superseded_by"] for each in stored if each.details.get("superseded_by")}
    successors = store.replacements(scope) | superseded
    if only is None:  # A note that is there says itself what has replaced it.
        return Export(_with_replaces(records, successors, successors.keys() - superseded), parents, forgotten)
    messages = {record.id for record in stored if record.kind == "turn"}
    return Export(_with_replaces(records, successors, successors.keys() - messages), {}, forgotten)


def _with_replaces(records: Sequence[Record], successors: Mapping[str, str], ids: Iterable[str]) -> list[Record]:
    """Have each record name those of the ids that it replaces, at first hand or through one that is not there."""
    present, replaced = {record.id for record in records}, defaultdict(list)
    for id in sorted(ids):
        last, seen = successors[id], {id}
        while last not in present and last in successors and last not in seen:
            seen.add(last)
            last = successors[last]
        replaced[last].append(id)
    return [
        replace(each, details={**each.details, "replaces": replaced[each.id]}) if each.id in replaced else each
        for each in records
    ]


def apply_forgets(engine: Engine, handle: Handle, imported: Export) -> None:
    """Forget here what was forgotten there, unless it has been saved here again since."""
    policy, scope = engine.store.policy, handle.scope
    ids = imported.forgotten.keys() - policy.forgotten(scope).keys() - {record.id for record in imported.records}
    # An id that someone chose may mean another text here.
    if not (times := {id: imported.forgotten[id] for id in ids if _OUR_ID.fullmatch(id)}):
        return
    with engine.reading_everything(handle) as backend:
        newer = {each.id for each in backend.list_entries(Listing()) if each.at.timestamp() > times.get(each.id, 0)}
    if times := {id: at for id, at in times.items() if id not in newer}:
        if count := forget_all(engine, handle, [Selector(id=id) for id in sorted(times)]):
            log.warning("Forgot %s that had been forgotten where the export was made.", plural(count, "item"))
        policy.date_forgotten(scope, times)


def shareable_notes(entries: Iterable[Entry]) -> Iterator[Record]:
    """This project's current notes, without the quotations and ids that tie them to the user's conversations."""
    for entry in entries:
        if entry.kind not in ("turn", "global") and not entry.superseded:
            details = {"kind": entry.kind} if entry.kind != "note" else {}
            if entry.speaker == SUMMARISER:  # It arrives as a saved note, and must not pass for a person's words.
                details["author"] = "agent"
            yield with_metadata(Record(id=entry.id, text=entry.text, at=entry.at, details=details), entry.metadata)


def with_free_ids(engine: Engine, handle: Handle, records: Sequence[Record]) -> list[Record]:
    """Give a new id to each record whose own is taken by another text. Hand-written files may all count from 1."""
    if all(_OUR_ID.fullmatch(record.id) for record in records):
        return list(records)
    stored: dict[str, str] = {}
    if handle.is_in_process:  # An id may also have come by a carry, and asking costs little here.
        with engine.reading(handle) as backend:
            stored = {entry.id: entry.text for entry in backend.list_entries(Listing())}

    def is_free(record: Record) -> bool:
        is_taken = stored.get(record.id, record.text) != record.text
        return not is_taken and engine.store.claim_import_id(handle.scope, record.id, record.text)

    new_ids: dict[str, str] = {}
    renamed = []
    with engine.store.db.transaction():
        for record in records:
            if not (_OUR_ID.fullmatch(record.id) or is_free(record)):
                new_ids[record.id] = fingerprint(record.id, record.text)
                record = replace(record, id=new_ids[record.id])
            renamed.append(record)

    def with_new_references(record: Record) -> Record:
        names = [name for name in ("superseded_by", "merged_into") if record.details.get(name) in new_ids]
        changed: dict[str, Any] = {name: new_ids[record.details[name]] for name in names}
        if not new_ids.keys().isdisjoint(replaced_by(record)):
            changed["replaces"] = [new_ids.get(id, id) for id in replaced_by(record)]
        return replace(record, details={**record.details, **changed})

    return list(map(with_new_references, renamed))


def read_export(source: Iterable[str] | IO[bytes], sanitizer: Sanitizer) -> Export:
    """An export with a fault is refused whole, so that none of it goes missing."""
    name = str(getattr(source, "name", "The export"))
    stream = JsonStream(text_stream(_as_binary(source)))
    read = Export()
    unknown_keys: set[str] = set()
    seen_header = False
    for number, fields in enumerate(stream, 1):
        where = f"{name}, line {stream.line}" if stream.line >= number else f"{name}, record {number}"
        if stream.bad_lines:
            break
        try:
            if not isinstance(fields, dict):
                raise InputError("Expected a JSON object with a `text`.")
            if "format" in fields and "text" not in fields:
                _read_header(fields, sanitizer, read)
                seen_header = True
            else:
                read.records.append(sanitized_record(fields, sanitizer))
                unknown_keys |= fields.keys() - _KEYS
        except AfterwordError as error:
            raise InputError(f"{where}: {error} Nothing was imported.") from None
    if stream.bad_lines:
        raise InputError(
            f"{name}, line {stream.bad_lines[0]}: not valid JSON, or nested or sized past the limits. "
            "Repair or remove that line. Nothing was imported."
        )
    if not (read.records or seen_header):
        raise InputError(f"{name} is empty. Give it what `afterword export` wrote.")
    if unknown_keys:
        listed = shorten(sanitizer.clean(", ".join(sorted(unknown_keys))), 200)
        log.warning("%s has keys that were ignored: %s. The keys are: %s.", name, listed, ", ".join(_KEYS))
    return read


def _as_binary(source: Iterable[str] | IO[bytes]) -> BinaryIO:
    if isinstance(source, io.BufferedIOBase | io.RawIOBase):
        return cast(BinaryIO, source)
    lines = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else None
    if lines is None or not all(isinstance(line, str) for line in lines):
        raise InputError("Give the export as lines of text, or as a file that is open for reading.")
    return io.BytesIO("\n".join(str(line).rstrip("\r\n") for line in lines).encode(errors="replace"))


def _read_header(header: dict[str, Any], sanitizer: Sanitizer, into: Export) -> None:
    version = None
    with suppress(TypeError, ValueError):
        version = float(header.get("version", ""))
    if header["format"] != EXPORT_FORMAT or version is None:
        raise InputError("This is not an Afterword export.")
    if not version <= EXPORT_VERSION:
        raise InputError(
            f"The export has format {version:g}, and this release reads up to {EXPORT_VERSION}. Upgrade Afterword."
        )
    if not isinstance(parents := header.get("parents", {}), dict):
        raise InputError("`parents` is not as `afterword export` writes it. Remove it.")
    pairs = ([sanitizer.label(name, "A session") for name in pair] for pair in parents.items())
    into.parents |= {child: parent for child, parent in pairs if child and parent}
    forgotten = header.get("forgotten", {})
    if not (isinstance(forgotten, dict) and all(isinstance(at, int | float) and at >= 0 for at in forgotten.values())):
        raise InputError("`forgotten` is not as `afterword export` writes it. Remove it.")
    into.forgotten |= {id: min(at, time.time()) for id, at in forgotten.items()}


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
        raise InputError(
            "`at` is not a date, or could be read in two ways. Write it year first, as in 2026-03-01T09:30:00+01:00."
        )
    kind = str(fields.get("kind") or "").strip().lower() or ("turn" if speaker or session else "note")
    if kind not in ("note", "turn"):
        raise InputError("`kind` must be note or turn.")
    return Record(
        id=identity or fingerprint(text, speaker, session, ref, at),
        text=text,
        at=parse_time(fields.get("at"), is_local=True) or now(),  # The id is the same in every time zone.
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
    return _message_details(given, session, sanitizer)


@dataclass
class _SessionFacts:
    title: str | None = None
    host: str | None = None
    branch: str | None = None
    scripted: bool = False
    hide_title: bool = False


@dataclass
class _Attached:
    id: str
    text: str
    at: str
    kind: Literal["tool", "note", "session", "reset"]
    speaker: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class _MessageDetails:
    """A message carries its metadata, and its session's tool calls and facts."""

    attached: list[_Attached] = field(default_factory=list)
    mapped_by: str | None = None
    metadata: Any = None


def _message_details(given: object, session: str | None, sanitizer: Sanitizer) -> dict[str, Any]:
    details = _validated(_MessageDetails, given)
    attached = [_attached_record(each, session, sanitizer) for each in details.attached] if session else []
    cleaned = {
        "attached": list(map(record_to_json, attached)),
        "mapped_by": sanitizer.label(details.mapped_by, "`mapped_by`"),
        "metadata": sanitizer.metadata(details.metadata),
    }
    return {name: value for name, value in cleaned.items() if value}


def _attached_record(attached: _Attached, session: str, sanitizer: Sanitizer) -> Record:
    details: dict[str, Any] = {}
    if attached.kind == "note":
        details = sanitizer.note_details(attached.details)
    elif attached.kind == "tool":
        details = sanitizer.redacted(_validated(ToolCall, attached.details).to_json())
    elif attached.kind == "session":
        facts = vars(_validated(_SessionFacts, attached.details))
        details = sanitizer.redacted({name: value for name, value in facts.items() if value})
    if not (at := parse_time(attached.at)):
        raise InputError(f"{_NOT_AS_EXPORTED} (at `at`). Remove it.")
    return Record(
        id=sanitizer.label(attached.id, "`id`") or attached.kind,
        text=sanitizer.message(attached.text),
        at=at,
        kind=attached.kind,
        speaker=sanitizer.label(attached.speaker, "`speaker`"),
        session=session,
        details=details,
    )


def _validated(shape: type[T], given: object) -> T:
    from pydantic import TypeAdapter, ValidationError

    if shape not in _adapters:
        _adapters[shape] = TypeAdapter(shape)
    try:
        return cast(T, _adapters[shape].validate_python(given))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{_NOT_AS_EXPORTED} (at `{where}`). Remove it.") from None
