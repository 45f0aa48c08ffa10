"""Describe a session or an entry's surroundings to a person or a model, and say how to resume the session."""

import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from afterword._text.injected import answers_in, elements
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import one_line, plural, shorten
from afterword._types import Entry, SessionInfo

_TITLE_CHARS = 100
_FEWEST_TITLE_WORDS = 4  # "Ship it" says too little, but "review the changes in this branch" is a title.
_MESSAGES_FOR_A_TITLE, _CHARS_FOR_A_TITLE = 8, 100_000
_OPENING_MESSAGES = 2

# A line that ends in a colon and is followed by a Markdown heading, as when a prompt starts with a pasted plan.
_PLAN_HEADING = re.compile(r"[^\n]{0,80}:\s*\n#+ +(?:Plan ?: *)?([^\n]+)")
_QUOTED = re.compile(r"^ {0,3}(```|~~~).*?(?:^ {0,3}\1[`~]*|\Z)|^>[^\n]*", re.M | re.S)
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"?')
_LINK = re.compile(r"!?\[([^\[\]\n]{1,200})\]\([^()\n]{1,500}\)")
_MARKUP = re.compile(r"\*\*|```\w*|^ *(?:#+ |> ?|[-*❯$] |\d\d?\. )|^[-|:= ]{3,}$|https?://(?:www\.)?", re.M)
_FOLDERS = re.compile(r"(?<![^\s(`'\"@])(?:~|[A-Z]:)?(?:[/\\][\w.-]+){3,}[/\\](?=\w)")  # of a long, absolute path
_TO_LAST_SENTENCE_END = re.compile(r".{30,}(?:\w{4}\.(?= )|[^\W\d]\.(?= [A-Z])|[?!](?= ))")
_LABEL = re.compile(r"\A(?:#+ \w+|\*\*\w+:?\*\*):?\n+(?=\S)")  # a heading such as "Summary"
_UNFINISHED = re.compile(r"(?i)\b(?:at|about|and|for|from|if|in|into|of|on|the|to|with):?$")

# Cursor's is not known. Each of these is as the program's own help gives it.
_RESUME_COMMANDS = {
    "claude-code": "claude --resume {}",
    "codex": "codex resume {}",
    "copilot": "copilot --resume={}",
    "gemini": "gemini --resume {}",
    "opencode": "opencode --session {}",
}
# An id comes from a file, and must be neither a flag nor more than one word.
_PLAIN_ID = re.compile(r"\w[\w.-]*", re.ASCII)
# The reader puts a subagent's id before its parent's session id. Claude Code does not know the result.
_CLAUDE_SUBAGENT = re.compile(r".+-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def session_title(messages: Iterable[tuple[str | None, str]]) -> str:
    """A title from a session's first speakers and texts: the first request that says enough, or else the first reply.

    A subagent's session has no request. The texts are taken one at a time, since each may take a request to fetch.
    """
    requests, replies, others = [], [], []
    for speaker, text in islice(messages, _MESSAGES_FOR_A_TITLE):
        if speaker == "assistant":
            replies.append(title_from(text))
        elif speaker in ("tool", "system", "host") or answers_in(text):
            others.append(title_from(text))
        elif says_enough(title := plan_title(text) or opening_of(text)):
            return title
        else:
            requests.append(title_from(text))
    # A reply such as "Done." says no more than the request did.
    telling = [*filter(says_enough, requests), *(each for each in replies if len(each.split()) > _FEWEST_TITLE_WORDS)]
    return next(filter(None, [*telling, *requests, *replies, *others]), "Untitled session")


def title_from(text: str) -> str:
    """A title from one message, even if all of it was pasted."""
    start = text[: 20 * _TITLE_CHARS].strip()
    if re.match(r'[\[\s]*\{\s*"', start):  # A reviewer may answer in JSON.
        strings = (
            re.sub(r"\\[nt]|\\(.)", lambda escape: escape[1] or " ", each) for each in _JSON_STRING.findall(start)
        )
        start = next((each for each in strings if len(each.split()) >= _FEWEST_TITLE_WORDS), start)
        return _as_title(start)
    return plan_title(start) or opening_of(text) or _as_title(re.sub(r"</?\w[^<>\n]{0,200}>", " ", start))


def plan_title(request: str) -> str:
    """The heading of the plan that a request consists of, or ""."""
    plan = _PLAN_HEADING.match(request)
    return _as_title(plan[1]) if plan else ""


def opening_of(request: str) -> str:
    """How a request starts, without what is marked as pasted or quoted. It may be empty."""
    text = request[:_CHARS_FOR_A_TITLE]
    # An element inside a sentence is a part of it, as in "why is <b>this</b> bold?".
    blocks = [each for each in elements(text) if each.name == "pasted_content" or "\n" in text[each.start : each.end]]
    gaps = zip([0, *(each.end for each in blocks)], [*(each.start for each in blocks), len(text)], strict=True)
    return _as_title(_QUOTED.sub("", "\n\n".join(text[start:end] for start, end in gaps)))


def says_enough(title: str) -> bool:
    return any(map(str.isalpha, title)) and (len(title.split()) >= _FEWEST_TITLE_WORDS or not is_small_talk(title))


def _as_title(text: str) -> str:
    """The first paragraph, or as many as it takes to say something, on one line and without markup."""
    title = ""
    for paragraph in re.split(r"\n\s*\n", _LABEL.sub("", text.strip()[: 20 * _TITLE_CHARS])):
        title = one_line(f"{title} {_FOLDERS.sub('…/', _MARKUP.sub('', _LINK.sub(lambda link: link[1], paragraph)))}")
        words = len(title.split()) + title.endswith(":")
        is_whole = says_enough(title) and title.endswith((".", "?", "!"))
        if is_whole or (words > _FEWEST_TITLE_WORDS and not _UNFINISHED.search(title)):
            break
    sentences = _TO_LAST_SENTENCE_END.match(title[: _TITLE_CHARS + 1]) if len(title) > _TITLE_CHARS else None
    return sentences[0] if sentences else shorten(title.rstrip(" :"), _TITLE_CHARS)


def what_it_is(entry: Entry) -> str:
    """A message's speaker, or else the entry's kind in words."""
    if entry.kind == "turn":
        return entry.speaker or "message"
    names = {"tool": "tool call", "note": "saved note", "global": "global note", "line": "line of the briefing"}
    return f"team note, in {entry.ref}" if entry.kind == "team" else names.get(entry.kind, f"note ({entry.kind})")


def in_context(entry: Entry) -> list[Entry]:
    """The entry, its sources and the messages around it, each once and in the order of the conversation."""
    around = {each.id for each in (*entry.before, *entry.after)}
    others = [source for source in entry.sources if source.id not in around]
    if not entry.sources:
        return [*entry.before, entry, *entry.after]
    return [entry, *sorted([*entry.before, *entry.after, *others], key=lambda each: each.at)]


def ends_of(messages: Sequence[Entry], count: int) -> tuple[Sequence[Entry], int, Sequence[Entry]]:
    """How a session opened, how many messages are left out after that, and the last `count` messages."""
    opening, rest = messages[:_OPENING_MESSAGES], messages[_OPENING_MESSAGES:]
    left_out = max(len(rest) - count, 0)
    return opening, left_out, rest[left_out:]


def session_facts(session: SessionInfo) -> dict[str, str]:
    """Labelled facts. What is not known is left out, but for the transcript, whose absence needs explaining."""
    days = dict.fromkeys(f"{at:%Y-%m-%d}" for at in (session.started_at, session.last_at))
    transcript = "not recorded on this machine"
    if session.transcript:
        transcript = str(session.transcript) + ("" if is_on_disk(session.transcript) else " (no longer there)")
    facts = {
        "session": session.id,
        "title": session.title,
        "date": f"{' to '.join(days)}, {plural(session.messages, 'message')}",
        "host": session.host,
        "branch": session.branch,
        "transcript": transcript,
    }
    return {label: one_line(value) if label != "transcript" else value for label, value in facts.items() if value}


def resume_command(host: str | None, session: str, transcript: Path | None, folder: Path | None) -> str | None:
    """The shell command that takes up a session again. None if it is not known, or if the transcript is gone."""
    if transcript and not is_on_disk(transcript):
        return None
    if host == "pi" and transcript and ".pi" in transcript.parts:  # omp writes the same format, in other folders.
        command = f"pi --session {shlex.quote(str(transcript))}"
    elif host in _RESUME_COMMANDS and _PLAIN_ID.fullmatch(session) and not _CLAUDE_SUBAGENT.fullmatch(session):
        command = _RESUME_COMMANDS[host].format(session)
    else:
        return None
    # Hosts look for a session among those of the current folder.
    with suppress(OSError):  # The name may be too long, or the folder another user's.
        if folder and folder.is_absolute() and folder.is_dir():
            return f"cd {shlex.quote(str(folder))} && {command}"
    return command


def is_on_disk(transcript: Path) -> bool:
    """Whether a transcript still exists. A session in a database has the path DATABASE/SESSION_ID."""
    with suppress(OSError):
        return transcript.is_file() or transcript.parent.is_file()
    return False
