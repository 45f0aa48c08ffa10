"""What the hosts' own labels say about who wrote a prompt.

An origin of None means the host's boilerplate, which is not kept. A value that is not listed here is counted, and its
text is kept as the host's: it can be found, but makes no rule.
"""

from collections.abc import Mapping

from afterword._types import Origin
from afterword.transcripts.model import Json, Transcript, blocks_of, mapping

_Origins = Mapping[str, Origin | None]

_CLAUDE_KINDS: _Origins = {
    "human": "user",
    "peer": "agent",
    "coordinator": "agent",
    "observer": "agent",
    "channel": "tool",
    "unclassified": "host",
    "task-notification": None,
    "auto-continuation": None,
    "observer-activity": None,
}
_CLAUDE_SUBKINDS: _Origins = {"scheduled-trigger": "script", "peer-send-message": "agent"}
_CLAUDE_PROMPT_SOURCES: _Origins = {
    "typed": "user",
    "queued": "user",
    "suggestion_accepted": "user",
    "sdk": "script",
    "system": "host",
}
_CLAUDE_COMMAND_MODES: _Origins = {"prompt": "user", "bash": None, "task-notification": None}
_CLAUDE_ENTRYPOINTS: _Origins = {
    "cli": "user",
    "claude-vscode": "user",
    "claude-desktop": "user",
    "claude-desktop-3p": "user",
    "claude-coworker-terminal": "user",
    "local-agent": "user",
    "remote": "user",
    "remote_cowork": "user",
    "remote_desktop": "user",
    "remote_mobile": "user",
    "sdk-cli": "script",  # `claude -p`
    "sdk-py": "script",
    "sdk-ts": "script",
    "mcp": "script",
    "claude-code-github-action": "script",
    "remote_trigger": "script",
    "remote_cowork_trigger": "script",
}

_CODEX_SOURCES: _Origins = {"cli": "user", "vscode": "user", "exec": "script", "mcp": "script"}
_CODEX_SUBAGENTS: _Origins = {
    "thread_spawn": "agent",
    "review": "agent",
    "guardian": None,  # It judges a request for approval.
    "compact": None,
    "memory_consolidation": None,
}
_CODEX_THREAD_SOURCES: _Origins = {
    "user": "user",
    "subagent": "agent",
    "automation": "script",
    "guardian_review": None,
    "memory_consolidation": None,
}
# An originator is any name that a client gives itself, so one that is not listed says nothing.
_CODEX_SCRIPT_ORIGINATORS = ("codex_exec", "codex_sdk_ts", "codex_python_sdk", "Claude Code")
# A block's kind is a family and a name, as in "plugins.catalog". A family that is listed alone covers all its names.
_CODEX_BLOCK_KINDS: _Origins = {
    "user.text": "user",
    "user.image": "user",
    "user.audio": "user",
    "multi_agent": "agent",
    "goal": "host",
    "additional_content": None,
    "agents_md": None,
    "compaction": None,
    "environments": None,
    "generic": None,
    "hooks": None,
    "images": None,
    "plugins": None,
    "shell": None,
    "skills": None,
    "usage_limits": None,
}

# A source is a family, which may be followed by a name, as in "skill-pdf".
_COPILOT_SOURCES: _Origins = {
    "user": "user",
    "agent": "agent",
    "schedule": "script",
    "command": "host",
    "skill": None,
    "system": None,
}

_PI_ATTRIBUTIONS: _Origins = {"user": "user", "agent": "agent"}


def is_claude_script(entrypoint: object) -> bool:
    return _CLAUDE_ENTRYPOINTS.get(str(entrypoint)) == "script"


def claude_origin(transcript: Transcript, record: Json, entrypoint: object) -> Origin | None:
    """The origin of a user record or a queued command. `entrypoint` is how Claude Code was started."""
    label = record.get("origin")
    kind = label.get("kind", "") if isinstance(label, dict) else label
    sender = _look_up(transcript, "origin", kind, _CLAUDE_KINDS)
    if sender is None and (subkind := mapping(label).get("subkind")):
        sender = _look_up(transcript, "origin subkind", subkind, _CLAUDE_SUBKINDS)
    if record.get("isCompactSummary") or (record.get("isMeta") and kind in (None, "human")):
        return None
    if "planContent" in record:  # A plan that the model wrote, which opens the session that carries it out.
        return "agent"
    if sender != "user":
        return sender

    prompt_source = record.get("promptSource")
    mode = _look_up(transcript, "commandMode", record.get("commandMode"), _CLAUDE_COMMAND_MODES)
    source = _look_up(transcript, "promptSource", prompt_source, _CLAUDE_PROMPT_SOURCES)
    program = _look_up(transcript, "entrypoint", entrypoint, _CLAUDE_ENTRYPOINTS)
    is_vouched_for = kind == "human" or prompt_source == "typed"
    is_app = program == "user" and entrypoint not in (None, "cli")
    if prompt_source == "sdk" and (is_vouched_for or is_app):  # Editors and apps send typed prompts through the SDK.
        source = "user"
    if program == "host" and is_vouched_for:  # A new front end does not undo what the prompt's own label says.
        program = "user"
    return _agreed(mode, source, program)


def codex_origin(transcript: Transcript, header: Json) -> Origin | None:
    """The origin of a rollout's prompts. None means that Codex ran it for its own ends."""
    source = header.get("source")
    if role := mapping(source).get("subagent") or mapping(source).get("internal"):
        name = mapping(role).get("other") or _variant(role)
        started_by = _look_up(transcript, "subagent", name, _CODEX_SUBAGENTS)
    else:
        started_by = _look_up(transcript, "source", _variant(source), _CODEX_SOURCES)
    thread = _look_up(transcript, "thread_source", _variant(header.get("thread_source")), _CODEX_THREAD_SOURCES)
    client: Origin = "script" if header.get("originator") in _CODEX_SCRIPT_ORIGINATORS else "user"
    return _agreed(started_by, thread, client)


def codex_block_origins(transcript: Transcript, item: Json) -> list[Origin | None]:
    """The origin of each block of a message. The list is empty if the message has no labels."""
    kinds = mapping(item.get("internal_chat_message_metadata_passthrough")).get("content_item_kinds")
    if not kinds or not isinstance(kinds, list):
        return []
    origins = []
    for kind in map(str, kinds):
        family = kind.partition(".")[0]
        key = family if family in _CODEX_BLOCK_KINDS else kind
        origins.append(_look_up(transcript, "content kind", key, _CODEX_BLOCK_KINDS))
    block_count = len(list(blocks_of(item.get("content"))))
    if len(origins) == block_count:
        return origins
    if len(set(origins)) == 1:
        return origins[:1] * block_count
    transcript.count_unknown("content kind", "not-one-for-each-block")
    return ["host"] * block_count


def copilot_origin(transcript: Transcript, message: Json) -> Origin | None:
    if message.get("isAutopilotContinuation"):
        return None
    source = message.get("source")
    family = source.partition("-")[0] if isinstance(source, str) else source
    return _look_up(transcript, "source", family, _COPILOT_SOURCES)


def pi_origin(transcript: Transcript, message: Json) -> Origin | None:
    if message.get("synthetic"):
        return None
    return _look_up(transcript, "attribution", message.get("attribution"), _PI_ATTRIBUTIONS)


def _look_up(transcript: Transcript, label: str, value: object, known: _Origins) -> Origin | None:
    """Older releases write no labels, so a missing one says nothing against the user."""
    if value is None:
        return "user"
    if isinstance(value, str) and value in known:
        return known[value]
    transcript.count_unknown(label, value)
    return "host"


def _agreed(*origins: Origin | None) -> Origin | None:
    """A prompt is the user's only if every label allows that. Otherwise the first label that objects decides."""
    if None in origins:
        return None
    return next((origin for origin in origins if origin != "user"), "user")


def _variant(value: object) -> object:
    """Codex writes a choice as its name, or as an object whose only key is its name."""
    return next(iter(value), "") if isinstance(value, dict) else value
