"""Read an agent's transcript, whatever its format, into one neutral model. Internal."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from afterword._errors import InputError
from afterword._system import limits
from afterword._system.files import text_stream
from afterword._text.injected import is_own_request
from afterword.transcripts import claude_code, codex, gemini, messages, pi
from afterword.transcripts.jsonl import JsonStream
from afterword.transcripts.model import Json, Transcript

# Raise this when the readers get more out of a file, so that files which were read before are read again.
READER_VERSION = 2
# The loosest test comes last.
_READERS = (claude_code, codex, pi, gemini, messages)
_HEAD = 64
_ARCHIVES = frozenset({"preserveData", "replacement_history", "toolUseResult", "details", "data", "snapshot", "files"})


def read_transcript(path: Path, *, offset: int = 0) -> Transcript:
    """Raise `InputError` if the file is no transcript. Unreadable records are counted in `skipped`.

    With an `offset` in bytes, only the lines that start after it are read.
    """
    try:
        with path.open("rb") as binary:
            if offset:
                binary.seek(offset)
                while (piece := binary.readline(1 << 20)) and not piece.endswith(b"\n"):
                    pass
            stream = JsonStream(text_stream(binary), string_limit=limits.ITEM_CHARS, unwanted=_ARCHIVES)
            transcript = _read(stream)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    transcript.skipped += len(stream.bad_lines)
    if any(message.role == "user" and _is_machine_run(message.text) for message in transcript.messages[:1]):
        transcript.messages = []
    if transcript.subagent:  # Its prompts were written by another agent.
        transcript.messages = [
            message for message in transcript.messages if message.role != "user" or message.inherited
        ]
    return transcript


def _is_machine_run(first_prompt: str) -> bool:
    """Our own summariser's request, or the exchange with which Claude Code warms its cache."""
    return is_own_request(first_prompt) or first_prompt == "Warmup"


def _read(stream: JsonStream) -> Transcript:
    records = _objects(stream)
    head = list(islice(records, _HEAD))
    for reader in _READERS:
        if reader.recognises(head):
            transcript: Transcript = reader.read(chain(head, records))
            return transcript
    if not head:
        raise InputError("not a transcript: it holds no JSON records")
    raise InputError("not a transcript of omp, pi, Claude Code, Codex or Gemini CLI, nor a list of messages")


def _objects(stream: JsonStream) -> Iterator[Json]:
    for value in stream:
        if isinstance(value, dict):
            yield value
        else:
            stream.bad_lines.append(stream.line)
