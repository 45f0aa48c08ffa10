"""Read an agent's transcript, whatever its format, into one neutral model. Internal."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from afterword._errors import InputError
from afterword._system import limits
from afterword._system.files import text_stream
from afterword._text.injected import is_own_request
from afterword.transcripts import claude_code, codex, copilot, cursor, gemini, messages, opencode, opencode_database, pi
from afterword.transcripts.compressed import open_decompressed
from afterword.transcripts.jsonl import JsonStream
from afterword.transcripts.model import Json, Transcript

# Raise this when the readers get more out of a file, so that files which were read before are read again.
READER_VERSION = 4
# The first reader that recognises a file is used, so the least specific one comes last.
_READERS = (claude_code, codex, pi, gemini, copilot, opencode, cursor, messages)
_RECORDS_TO_RECOGNISE = 64
# Hosts keep large data under these keys. No reader needs it, so it is skipped in lines that are too long to parse.
_BULKY_KEYS = frozenset(
    {"preserveData", "replacement_history", "toolUseResult", "details", "data", "snapshot", "files"}
)


def read_transcript(path: Path, *, offset: int = 0) -> Transcript:
    """Raise `InputError` if the file is no transcript. Unreadable records are counted in `skipped`.

    With an `offset` in bytes, only the lines that start after it are read. A compressed file is read whole.
    """
    if opencode_database.is_session(path):
        transcript = opencode_database.read_session(path)
    else:
        transcript = _read_file(path, offset)
    first = next((message for message in transcript.messages if message.origin != "host"), None)
    if first and first.role == "user" and _is_machine_run(first.text):
        transcript.messages = []
    if transcript.subagent:  # Its prompts were written by another agent.
        transcript.messages = [
            message for message in transcript.messages if message.role != "user" or message.inherited
        ]
    return transcript


def read_header(path: Path) -> Transcript:
    """What the first record of a file says about its session."""
    return _read_file(path, 0, most_records=1)


def size_and_time(path: Path) -> tuple[int, int]:
    """The two change whenever the transcript does. The time is in nanoseconds since the epoch."""
    try:
        if opencode_database.is_session(path):
            return opencode_database.size_and_time(path)
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns


def _read_file(path: Path, offset: int, most_records: int | None = None) -> Transcript:
    if opencode_database.is_database(path):
        opencode_database.sessions(path)  # This raises with the cause, if it is not OpenCode's or is damaged.
        raise InputError("it is a database of many sessions. Name one, as in opencode.db/SESSION_ID")
    try:
        with open_decompressed(path) as binary:
            if offset and binary.seekable():
                binary.seek(offset)
                _skip_rest_of_line(binary)
            stream = JsonStream(text_stream(binary), string_limit=limits.ITEM_CHARS, unwanted=_BULKY_KEYS)
            transcript = _read(stream, most_records)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    transcript.skipped += len(stream.bad_lines)
    if transcript.format == "cursor":
        cursor.name_session(transcript, path)
    return transcript


def _skip_rest_of_line(binary: BinaryIO) -> None:
    """The line is read in pieces, because it may be too long to hold in memory."""
    while piece := binary.readline(1 << 20):
        if piece.endswith(b"\n"):
            return


def _is_machine_run(first_prompt: str) -> bool:
    """Whether the prompt is our own summariser's request, or the one that Claude Code sends to warm its cache."""
    return is_own_request(first_prompt) or first_prompt == "Warmup"


def _read(stream: JsonStream, most_records: int | None) -> Transcript:
    records = islice(_objects(stream), most_records)
    head = list(islice(records, 1))
    if copilot.recognises(head):
        stream.keep("data")  # All of an event's fields are under this key.
    head += islice(records, _RECORDS_TO_RECOGNISE - 1)
    for reader in _READERS:
        if reader.recognises(head):
            transcript: Transcript = reader.read(chain(head, records))
            return transcript
    if not head:
        raise InputError("not a transcript: it holds no JSON records")
    raise InputError(
        "not a transcript of Claude Code, Codex, Copilot CLI, Cursor, Gemini CLI, omp, OpenCode or pi, "
        "nor a list of messages"
    )


def _objects(stream: JsonStream) -> Iterator[Json]:
    for value in stream:
        if isinstance(value, dict):
            yield value
        else:
            stream.bad_lines.append(stream.line)
