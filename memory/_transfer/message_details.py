"""Check and redact the `details` of an imported message: its metadata, and its session's tool calls and facts."""

from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, TypeAdapter, ValidationError

from afterword._backend.tool_call import ToolCall
from afterword._errors import InputError
from afterword._records import Record, record_to_json
from afterword._text.sanitize import Sanitizer

_TOOL_CALL = TypeAdapter(ToolCall)


class _SessionFacts(BaseModel):
    title: str | None = None
    host: str | None = None
    branch: str | None = None
    scripted: bool = False
    hide_title: bool = False


class _Attached(BaseModel):
    id: str
    text: str
    at: AwareDatetime
    kind: Literal["tool", "note", "session", "reset"]
    speaker: str | None = None
    details: dict[str, Any] = {}


class _MessageDetails(BaseModel):
    attached: list[_Attached] = []
    mapped_by: str | None = None
    metadata: Any = None


def message_details(given: object, session: str | None, sanitizer: Sanitizer) -> dict[str, Any]:
    try:
        details = _MessageDetails.model_validate(given)
        attached = [_record(each, session, sanitizer) for each in details.attached] if session else []
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"`details` is not as `afterword export` writes it (at `{where}`). Remove it.") from None
    cleaned = {
        "attached": list(map(record_to_json, attached)),
        "mapped_by": sanitizer.label(details.mapped_by, "`mapped_by`"),
        "metadata": sanitizer.metadata(details.metadata),
    }
    return {name: value for name, value in cleaned.items() if value}


def _record(attached: _Attached, session: str, sanitizer: Sanitizer) -> Record:
    details: dict[str, Any] = {}
    if attached.kind == "note":
        details = sanitizer.note_details(attached.details)
    elif attached.kind == "tool":
        details = sanitizer.redacted(_TOOL_CALL.validate_python(attached.details).to_json())
    elif attached.kind == "session":
        details = sanitizer.redacted(_SessionFacts.model_validate(attached.details).model_dump(exclude_defaults=True))
    return Record(
        id=sanitizer.label(attached.id, "`id`") or attached.kind,
        text=sanitizer.message(attached.text),
        at=attached.at,
        kind=attached.kind,
        speaker=sanitizer.label(attached.speaker, "`speaker`"),
        session=session,
        details=details,
    )
