"""Read Gemini CLI transcripts, as one document or as JSON Lines. They record only a hash of the working directory."""

from collections.abc import Iterable, Sequence

from afterword._text.injected import typed_by_user
from afterword.transcripts.answers import Questions, from_gemini
from afterword.transcripts.model import (
    Json,
    Message,
    Transcript,
    blocks_of,
    mapping,
    string,
    text_messages,
    text_of,
)
from afterword.transcripts.prompts import prompts
from afterword.transcripts.tool_calls import ToolCalls, status_from_exit_code


def recognises(head: Sequence[Json]) -> bool:
    return any("projectHash" in record or record.get("type") == "gemini" for record in head)


def read(records: Iterable[Json]) -> Transcript:
    transcript, calls = Transcript("gemini"), ToolCalls()
    by_id: dict[str, list[Message]] = {}  # A repeated id replaces the earlier message, in its place.
    for number, record in enumerate(records):
        if "$rewindTo" in record:
            while str(record["$rewindTo"]) in by_id:
                by_id.popitem()
        elif "type" not in record:
            if not record.keys() & {"$set", "sessionId", "projectHash", "messages"}:
                transcript.count_unknown("record", next(iter(record), None))
            header = mapping(record.get("$set")) or record
            for message in blocks_of(header.get("messages")):
                if str(message.get("id")) not in by_id and typed_by_user(text_of(message.get("content"))):
                    transcript.count_unknown("record", "$set.messages")
            transcript.session = string(header.get("sessionId")) or transcript.session
            transcript.cwd_hash = string(header.get("projectHash")) or transcript.cwd_hash
            transcript.title = string(header.get("summary")) or transcript.title
            if header.get("kind") == "subagent":
                transcript.subagent = True
        elif record["type"] in ("user", "gemini"):
            by_id[str(record.get("id", number))] = _messages(record, transcript, calls)
        elif record["type"] not in ("info", "error", "warning"):
            transcript.skip_unknown_record(record["type"])
    transcript.messages = [message for messages in by_id.values() for message in messages]
    return transcript


def _messages(record: Json, transcript: Transcript, calls: ToolCalls) -> list[Message]:
    at = record.get("timestamp")
    if record["type"] == "user":  # `content` has the text of mentioned files expanded into it.
        return prompts(transcript, record.get("displayContent") or record.get("content"), at)
    transcript.count_unknown_blocks(record.get("content"))
    questions = Questions(transcript, "ask_user", from_gemini)
    messages = text_messages("assistant", text_of(record.get("content")), at)
    for call in blocks_of(record.get("toolCalls")):
        messages.append(calls.start(call.get("id"), call.get("name"), call.get("args"), at))
        responses = [
            mapping(mapping(part.get("functionResponse")).get("response")) for part in blocks_of(call.get("result"))
        ]
        output = " ".join(str(response.get("error") or response.get("output", "")) for response in responses)
        if call.get("status") in ("error", "cancelled"):
            calls.finish(call.get("id"), "failed", output, ran=call.get("status") == "error")
        elif call.get("status") == "success":  # The tool succeeds even if the command that it ran fails.
            is_command = call.get("name") == "run_shell_command"
            calls.finish(call.get("id"), status_from_exit_code(output, "ok") if is_command else "ok", output)
            questions.note_call(call.get("id"), call.get("name"), call.get("args"))
            messages += questions.answers(call.get("id"), output, at)
    return messages
