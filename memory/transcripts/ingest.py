"""Turn a transcript into records, under the same ids that live capture gives."""

import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from afterword._backend.tool_call import ToolCall
from afterword._outbox.forgets import Forgotten
from afterword._records import Record
from afterword._text.sanitize import Sanitizer, message_key, turn_id
from afterword._text.secrets import MASK
from afterword._text.strings import fingerprint, one_line, printable, shorten
from afterword.transcripts.model import Message, Transcript

_MOST_TITLE_CHARS = 200
_COPY_KEY_CHARS = 12  # enough to tell messages apart, and too little for a secret to be guessed from the hash


@dataclass
class Ingested:
    """`occurrences` counts the messages by `message_key`. `is_partial` means that a forgotten one was left out."""

    records: list[Record] = field(default_factory=list)
    occurrences: Counter[str] = field(default_factory=Counter)
    by_copy_key: dict[str, Record] = field(default_factory=dict)
    forgotten: int = 0
    is_partial: bool = False


@dataclass(frozen=True)
class Ingester:
    """`cwd` is the folder that the session ran in, as the transcript or the host gives it."""

    sanitizer: Sanitizer
    session: str
    cwd: str | None

    def records(
        self,
        messages: Sequence[Message],
        fallback_time: datetime,
        forgotten: Forgotten | None = None,
        forgotten_copies: Collection[str] = (),
    ) -> Ingested:
        """Convert messages to records, without those that were forgotten. `forgotten_copies` holds `copy_key`s.

        A message without a time takes the time of the one before it. If a turn's prompt, or all of its messages, were
        forgotten, its tool calls are left out too.
        """
        result, forgotten = Ingested(), forgotten or Forgotten()
        at = next((message.at for message in messages if message.at), fallback_time)
        root = _checkout_root(self.cwd)
        calls: Counter[str] = Counter()
        for turn in turns(messages):
            kept, lost_roles = [], set()
            for message in turn:
                at = message.at or at
                if not (text := self.sanitizer.message(message.text)):
                    continue
                key = message_key(self.session, message.role, text)
                result.occurrences[key] += 1
                id = turn_id(key, result.occurrences[key])
                ids = [id, *self._earlier_ids(message, text, result.occurrences[key])]
                if message.call:
                    calls[message.call_key] += 1
                    id = turn_id(message_key(self.session, "call", message.call_key), calls[message.call_key])
                record, copy = self._record(message, id, text, at, root), copy_key(message)
                forgotten_as = next((each for each in [id, *ids] if forgotten.covers(each, at)), None)
                if copy:
                    result.by_copy_key[copy] = replace(record, id=forgotten_as or id)
                if forgotten_as or copy in forgotten_copies:
                    result.forgotten += 1
                    if not message.call:
                        lost_roles.add(message.role)
                else:
                    kept.append(record)
            said = [record for record in kept if record.kind == "turn"]
            result.records += said if "user" in lost_roles or (lost_roles and not said) else kept
            result.is_partial |= bool(lost_roles)
        return result

    def facts(self, transcript: Transcript, *, hide_title: bool) -> dict[str, Any]:
        """The details of a `session` record. A title is hidden if it may have been made from what was not stored."""
        title, branch = (
            shorten(one_line(self.sanitizer.message(text or "")), _MOST_TITLE_CHARS)
            for text in (transcript.title, transcript.branch)
        )
        return {
            "title": None if hide_title else title,
            "hide_title": hide_title,
            "host": transcript.format if transcript.format != "messages" else None,
            "branch": branch if branch != "HEAD" else None,
            "scripted": transcript.scripted or transcript.subagent,
        }

    @cached_property
    def _clean(self) -> Callable[[str], str]:
        """The sanitizer with a cache, since the same folders, paths and commands occur many times."""
        return lru_cache(maxsize=1024)(self.sanitizer.message)

    def _earlier_ids(self, message: Message, text: str, occurrence: int) -> list[str]:
        """The ids that an earlier release may have given the message, since it may be forgotten under those."""
        texts = [text] if message.call else []  # Format 1 made a call's id from its text.
        if MASK in text:  # Older rules may have left the secret in.
            texts.append(printable(message.text))
        keys = [message_key(self.session, message.role, each) for each in texts]
        return [turn_id(key, number) for key in keys for number in {1, occurrence}]

    def _record(self, message: Message, id: str, text: str, at: datetime, root: str | None) -> Record:
        return Record(
            id=id,
            text=text,
            at=at,
            kind="tool" if message.call else "turn",
            speaker=message.origin if message.role == "user" else message.role,
            session=self.session,
            ref=self.sanitizer.label(str(message.ref or "")[:200], "ref"),
            details=self._cleaned(message.call, root).to_json() if message.call else {},
        )

    def _cleaned(self, call: ToolCall, root: str | None) -> ToolCall:
        """The call, redacted.

        Its paths are made relative to the project's root, so they are the same in every clone.
        """
        clean = self._clean
        commands = (
            replace(each, text=clean(each.text), folder=clean(_relative(each.folder, self.cwd, root)))
            for each in call.commands
        )
        return replace(
            call,
            error=clean(call.error),
            commands=tuple(commands),
            paths=tuple(clean(_relative(path, self.cwd, root)) for path in call.paths),
            commits=tuple(filter(None, map(clean, call.commits))),
            pull_request=clean(call.pull_request),
        )


def copy_key(message: Message) -> str | None:
    """This is the same for a message and its copy in the transcript of a resumed session. Not every host has one."""
    if message.call or not (message.ref and message.at):
        return None
    return fingerprint(message.ref, message.at.timestamp(), message.text[:_COPY_KEY_CHARS], len(message.text))


def turns(messages: Sequence[Message]) -> list[list[Message]]:
    """A turn is a message of the user's, and all that follows it up to the next."""
    found: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not found:
            found.append([])
        found[-1].append(message)
    return found


def _checkout_root(cwd: str | None) -> str | None:
    """The top of the checkout or worktree, if the folder is on this machine. Otherwise the folder itself."""
    if not cwd or "\0" in cwd:
        return None
    folder = Path(cwd)
    roots = (each for each in (folder, *folder.parents) if posixpath.exists(each / ".git"))
    return str(next(roots, folder) if posixpath.isdir(folder) else cwd).replace("\\", "/")


def _relative(path: str, cwd: str | None, root: str | None) -> str:
    """A path outside the project stays absolute."""
    path = path.replace("\\", "/")
    if not (cwd and root) or path.startswith(("~", "$")):
        return path
    if path[1:2] != ":":  # A Windows path with a drive is absolute already.
        path = posixpath.join(cwd.replace("\\", "/"), path)
    path = posixpath.normpath(path)
    return "" if path == root.rstrip("/") else path.removeprefix(root.rstrip("/") + "/")
