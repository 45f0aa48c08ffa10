"""Write one conversation in each transcript format. A conversation alternates user and assistant, user first."""

import hashlib
import json
from datetime import UTC, datetime, timedelta

START = datetime(2026, 3, 2, 9, 0, tzinfo=UTC)


def stamp(step):
    return (START + timedelta(seconds=10 * step)).isoformat().replace("+00:00", "Z")


def roles(texts):
    return [(step, ("user", "assistant")[step % 2], text) for step, text in enumerate(texts)]


def pi_entry(step, role, text, **fields):
    message = {"role": role, "content": [{"type": "text", "text": text}]}
    link = {"id": f"e{step}", "parentId": f"e{step - 1}" if step else None}
    return {"type": "message", **link, "timestamp": stamp(step), "message": message} | fields


def pi(texts, session="s-pi", cwd="/work/api", **header):
    first = {"type": "session", "version": 3, "id": session, "cwd": str(cwd), "timestamp": stamp(0)} | header
    return [first, *(pi_entry(*turn) for turn in roles(texts))]


def claude_record(step, role, content, session="s-claude", cwd="/work/api", **fields):
    links = {"uuid": f"u{step}", "parentUuid": f"u{step - 1}" if step else None, "sessionId": session}
    message = {"role": role, "content": content, "id": f"m{step}"}
    return {"type": role, **links, "cwd": str(cwd), "timestamp": stamp(step), "message": message} | fields


def claude_code(texts, session="s-claude", cwd="/work/api"):
    return [{"type": "file-history-snapshot"}, *(claude_record(*turn, session, cwd) for turn in roles(texts))]


def codex_line(step, kind, **payload):
    return {"timestamp": stamp(step), "type": kind, "payload": payload}


def codex_message(step, role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return codex_line(step, "response_item", type="message", role=role, content=content)


def codex(texts, session="s-codex", cwd="/work/api", **header):
    return [
        codex_line(0, "session_meta", id=session, cwd=str(cwd), **header),
        *(codex_message(*turn) for turn in roles(texts)),
    ]


def gemini(texts, session="s-gemini", cwd="/work/api"):
    said = [
        {"id": f"g{step}", "timestamp": stamp(step), "type": role.replace("assistant", "gemini"), "content": text}
        for step, role, text in roles(texts)
    ]
    return [{"sessionId": session, "projectHash": hashlib.sha256(str(cwd).encode()).hexdigest(), "messages": said}]


def copilot_event(step, kind, **data):
    return {"type": kind, "data": data, "id": f"e{step}", "timestamp": stamp(step)}


def copilot(texts, session="s-copilot", cwd="/work/api", **context):
    return [
        copilot_event(0, "session.start", sessionId=session, context={"cwd": str(cwd), **context}),
        *(copilot_event(step, f"{role}.message", content=text) for step, role, text in roles(texts)),
    ]


def opencode_message(step, role, *parts, **info):
    created = int(START.timestamp() + 10 * step) * 1000
    return {"info": {"id": f"msg_{step}", "role": role, "time": {"created": created}, **info}, "parts": list(parts)}


def opencode(texts, session="s-opencode", cwd="/work/api", **info):
    said = [opencode_message(step, role, {"type": "text", "text": text}) for step, role, text in roles(texts)]
    return [{"info": {"id": session, "directory": str(cwd), **info}, "messages": said}]


def cursor_line(role, *blocks):
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"role": role, "message": {"content": content}}


def cursor(texts, **_):
    return [
        cursor_line(role, f"<user_query>\n{text}\n</user_query>" if role == "user" else text)
        for _, role, text in roles(texts)
    ]


def messages(texts, **_):
    return [[{"role": role, "content": text} for _, role, text in roles(texts)]]


FORMATS = {"pi": pi, "claude-code": claude_code, "codex": codex, "gemini": gemini, "messages": messages}
FORMATS |= {"copilot": copilot, "opencode": opencode, "cursor": cursor}


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(as_lines(records), encoding="utf-8")
    return path


def claude_call(step, name, arguments, output="", *, failed=False, **fields):
    """A tool call and its result, as two records."""
    call = {"type": "tool_use", "id": f"call{step}", "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": f"call{step}", "content": output, "is_error": failed}
    return [
        claude_record(step, "assistant", [call], **fields),
        claude_record(step, "user", [result], **fields) | {"uuid": f"result{step}"},
    ]


def worked_session(session, prompt, calls, reply="Done.", *, day=0, **fields):
    """A Claude Code session of one turn. Each call is a tool's name, its arguments, and perhaps an error."""
    start = day * 8640
    records = [claude_record(start, "user", prompt, session, **fields)]
    for step, (name, arguments, *error) in enumerate(calls, start + 1):
        records += claude_call(step, name, arguments, "".join(error), failed=bool(error), session=session, **fields)
    return [*records, claude_record(start + len(calls) + 1, "assistant", reply, session, **fields)]


def bash(command, *error):
    return "Bash", {"command": command}, *error


def edit(path):
    return "Edit", {"file_path": path}


def filler(turns, start=0):
    """Prompts and replies that take up room, each different from the others."""
    for number in range(start, start + turns):
        yield f"Please look at module_{number}.py and describe how widget{number} handles its input."
        yield (
            f"Widget{number} validates field{number}, "
            + "then forwards the cleaned value to the next stage, " * 6
            + "and logs it."
        )
