"""Recognise a transcript's format, read it, and apply what holds for every format.

Each format's module has `recognises(head)` and `read(records, path, calls)`.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from types import ModuleType

from afterword._errors import InputError
from afterword._text.injected import is_own_request
from afterword._text.sanitize import Sanitizer
from afterword.transcripts import claude_code, codex, copilot, cursor, gemini, messages, opencode, pi
from afterword.transcripts.codex_files import edited_thread, rollouts_of
from afterword.transcripts.jsonl import records_in
from afterword.transcripts.model import Json, Transcript, words_in
from afterword.transcripts.tool_calls import ToolCalls

# Raise this when the readers get more out of a file, so that files which were read before are read again.
READER_VERSION = 7
# The first reader that recognises a file is used, so the least specific one comes last.
_READERS = (claude_code, codex, pi, gemini, copilot, opencode, cursor, messages)
_RECORDS_TO_RECOGNISE = 64
_MOST_ANCESTORS = 8


class NotATranscriptError(InputError):
    """The file can be read, but is in no known format. Unless it `may_have_words`, nothing is lost with it."""

    def __init__(self, reason: str, *, may_have_words: bool) -> None:
        super().__init__(f"not a transcript{reason}")
        self.may_have_words = may_have_words


def read_transcript(path: Path, sanitizer: Sanitizer | None = None) -> Transcript:
    """Read a session. Raise `InputError` if the file is no transcript. Unreadable records are counted in `skipped`.

    The text is as the file has it, but for the parts of tool calls that are cut up: their secrets are masked first.
    """
    transcript = _read(path, ToolCalls(sanitizer or Sanitizer()))
    transcript.count_lost_words()
    _place_with_parent(transcript, path)
    first = next((message for message in transcript.messages if message.origin != "host"), None)
    if first and first.role == "user" and _is_machine_run(first.text):
        transcript.messages = []
    # To undo a copy leaves its original as it was.
    own = (message for message in transcript.withdrawn if message.copied_from is None)
    transcript.withdrawn = sorted(own, key=lambda message: message.order)
    if transcript.subagent:  # Its own prompts were written by another agent.
        for said in (transcript.messages, transcript.withdrawn):
            said[:] = [message for message in said if message.role != "user" or message.copied_from is not None]
    return transcript


def read_end(path: Path, sanitizer: Sanitizer, offset: int) -> Transcript | None:
    """Read the lines that start after a byte. None if the format needs the whole file, as most do."""
    header, calls = _read_head(path), ToolCalls(sanitizer)
    if header.subagent or path.suffix.lower() != ".jsonl":
        return None
    if header.format == "claude-code":
        return claude_code.read(records_in(path, offset=offset), path, calls)
    if header.format == "codex":
        return codex.read(chain(islice(records_in(path), 1), records_in(path, offset=offset)), path, calls)
    return None


def read_header(path: Path) -> Transcript:
    """Read what the first records of a file say about its session."""
    transcript = _read_head(path)
    _place_with_parent(transcript, path)
    return transcript


def size_and_time(path: Path) -> tuple[int, int]:
    """The two change whenever the transcript does. The time is in nanoseconds since the epoch."""
    try:
        if opencode.is_session(path):
            return opencode.size_and_time(path)
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns


def _place_with_parent(transcript: Transcript, path: Path) -> None:
    """Give a subagent the folder of the session at the top of its family, and note its own as a visit."""
    ancestors = list(islice(_ancestors(transcript, path), _MOST_ANCESTORS))
    if not ancestors:
        return
    transcript.parent = ancestors[0].session or transcript.parent
    own_folder, transcript.cwd = transcript.cwd, ancestors[-1].cwd or transcript.cwd
    if own_folder and own_folder not in (folder for _, folder in transcript.visits[:1]):
        began = next((message.at for message in transcript.messages if message.at), None)
        transcript.visits.insert(0, (began.timestamp() if began else 0, own_folder))


def _ancestors(transcript: Transcript, path: Path) -> Iterator[Transcript]:
    """The headers of a subagent's parent, of that one's parent and so on, as far as their files can be read."""
    with suppress(InputError):
        while transcript.subagent and (file := _parent_file(transcript, path)):
            transcript, path = _read_head(file), file
            yield transcript


def _parent_file(transcript: Transcript, path: Path) -> Path | None:
    """Where the host keeps the transcript of a subagent's parent."""
    path = path.absolute()
    match transcript.format:
        case "pi":  # A subagent's file is in a folder that is named after its parent's.
            return Path(f"{path.parent}.jsonl")
        case "claude-code":
            files = (folder / f"{transcript.parent}.jsonl" for folder in path.parents[:5])
            return next(filter(os.path.isfile, files), None)
        case "codex" if transcript.parent:
            return next((rollout.path for rollout in rollouts_of(transcript.parent, path)), None)
        case "opencode" if transcript.parent and opencode.is_session(path):
            return path.parent / transcript.parent
    return None


def _read_head(path: Path) -> Transcript:
    return _read(path, ToolCalls(None), only_head=True)  # Its tool calls are not wanted.


def _read(path: Path, calls: ToolCalls, *, only_head: bool = False) -> Transcript:
    if opencode.is_session(path):
        return opencode.read_session(path, calls, only_head=only_head)
    if opencode.is_database(path):
        opencode.sessions_in(path)  # This raises with the cause, if it is not OpenCode's or is damaged.
        raise InputError("it is a database of many sessions. Name one, as in opencode.db/SESSION_ID")
    bad_lines: list[int] = []
    rest = records_in(path, bad_lines)
    reader, head, passed = _recognise(rest, bad_lines)
    if passed and not only_head:
        bad_lines.clear()
        head, rest = [], records_in(path, bad_lines)
    if reader is codex and not only_head and (rollouts := edited_thread(path)):
        return codex.read_thread(rollouts, calls)
    transcript: Transcript = reader.read(head if only_head else chain(head, rest), path, calls)
    transcript.skipped += len(bad_lines)
    return transcript


def _recognise(records: Iterator[Json], bad_lines: list[int]) -> tuple[ModuleType, list[Json], int]:
    """The reader, the records that showed it, and how many came before those. Bookkeeping may fill a file's start."""
    passed, has_words = 0, False
    while batch := list(islice(records, _RECORDS_TO_RECOGNISE)):
        if reader := next((reader for reader in _READERS if reader.recognises(batch)), None):
            return reader, batch, passed
        passed, has_words = passed + len(batch), has_words or any(words_in(batch))
    if not passed:
        cause = f"line {bad_lines[0]:,} is not a valid JSON record" if bad_lines else "it is empty"
        raise NotATranscriptError(f": {cause}", may_have_words=bool(bad_lines))
    hosts = "Claude Code, Codex, Copilot CLI, Cursor, Gemini CLI, omp, OpenCode or pi"
    raise NotATranscriptError(f" of {hosts}, nor a list of messages", may_have_words=has_words or bool(bad_lines))


def _is_machine_run(first_prompt: str) -> bool:
    """Whether the prompt is our own summariser's request, or the one that Claude Code sends to warm its cache."""
    return is_own_request(first_prompt) or first_prompt == "Warmup"
