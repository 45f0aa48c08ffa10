"""Remove what a host, or Afterword itself, put into a message, and keep what was said."""

import re

from afterword._types import Origin

FENCE_TAG = "afterword-memory"
# Every request of our summariser starts with this, so that one which a host has logged is not stored as a turn.
OWN_REQUEST = "[afterword summariser]"
# Set in the environment of the programs that we start, so that our hooks do nothing when those programs run them.
WORKER_VARIABLE = "AFTERWORD_WORKER"

_INJECTED = f"""{FENCE_TAG} memories mental_models hindsight_memories relevant_memories memory-context
    system-reminder task-notification local-command-caveat local-command-stdout local-command-stderr
    command-name command-message bash-input bash-stdout bash-stderr user-prompt-submit-hook ide_opened_file
    ide_selection ide_diagnostics environment_context user_instructions turn_aborted subagent_notification
    user_shell_command hook_prompt hook_context session_context"""
_TAG = re.compile(rf"<(/?)({'|'.join(_INJECTED.split())})(?: [^<>\n]{{0,300}})?>", re.I)
_WRAPPER = re.compile(r"</?(?:command-args|image(?: name=[^<>\n]{0,40})?)>|\[Image(?: #\d+|: [^\]\n]{0,300})\]")
_INTERRUPTION = re.compile(r"\[Request interrupted by user[^\]\n]{0,40}\]")
# A message that starts with one of these was written by the host, all of it.
_WHOLLY_MACHINE = (
    "Caveat: The messages below were generated",
    "This session is being continued from a previous conversation",
    "# AGENTS.md instructions",
    "<returncode>",
    '{"task_id":',
    "<skill>",
    "<user_action>",
    "Warning: apply_patch was requested via",
    "Warning: The maximum number of unified exec",
    "Another language model started to solve this problem",
)
_BARE_COMMAND = re.compile(r"/[a-z][\w:-]*|/memory\b[^\n]*")
_CODEX_REQUEST = "## My request for Codex:"


def is_own_request(prompt: str) -> bool:
    return OWN_REQUEST in prompt[:200]


def without_injected(text: str) -> str:
    """Drop each block between a pair of known tags. Our own block is dropped even if its end was cut off."""
    kept, position = [], 0
    opening: re.Match[str] | None = None
    last_close = {tag[2].lower(): tag.start() for tag in _TAG.finditer(text) if tag[1]}
    for tag in _TAG.finditer(text):
        name = tag[2].lower()
        if opening and tag[1] and name == opening[2].lower():
            position, opening = tag.end(), None
        elif not opening and not tag[1]:
            closed = last_close.get(name, -1) > tag.start()
            if closed or (name == FENCE_TAG and text[tag.end() : tag.end() + 1] == "\n"):
                kept.append(text[position : tag.start()])
                opening = tag
    return ("".join(kept) + ("" if opening else text[position:])).strip()


def typed_by_user(text: str) -> str:
    """What the person typed, which may be nothing."""
    if text.lstrip().startswith(_WHOLLY_MACHINE):
        return ""
    if _CODEX_REQUEST in text and text.lstrip().startswith("# "):
        text = text.partition(_CODEX_REQUEST)[2]
    if "<command-name>" in text and re.search(r"<command-name>/?(?:model|memory|resume|config|effort)<", text):
        return ""
    text = _INTERRUPTION.sub("", _WRAPPER.sub("", without_injected(text))).strip()
    return "" if _BARE_COMMAND.fullmatch(text) else text


def origin_of(prompt: str) -> Origin:
    """Who wrote a prompt, as far as its text shows. `typed_by_user` has been applied to it already."""
    return "pasted" if re.fullmatch(r"<([\w-]+)[^<>]*>.*</\1>", prompt, re.S) else "user"
