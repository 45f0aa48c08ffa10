"""What the frameworks' adapters share: a run's user and session, the start of its turn, its tools and its reply."""

import asyncio
import inspect
import json
import logging
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from pydantic_core import to_jsonable_python

from afterword import AfterwordError, AsyncMemory, AsyncSession, InputError, Memory, Session, Tool, Turn
from afterword._async import _POOLS, _on_thread
from afterword._records import RETRY_SECONDS
from afterword._text.render import ToolFailure
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import fingerprint
from afterword._text.tool_schemas import memory_tools
from afterword._types import Metadata, Origin

Source = Memory | Session | AsyncMemory | AsyncSession
Id = str | int | UUID | None
IdFunction = Callable[[Any], Id]
MetadataSource = Metadata | Callable[[Any], Metadata | None] | None

log = logging.getLogger("afterword")
_RELOAD_SECONDS = 0.2

ToolNames = Mapping[str, str | None] | bool

_CLASH_ADVICE = (
    'Rename the memory tool, as in tools={"recall": "search_memory"}, or leave it out with tools={"recall": None}.'
)
_NO_MEMORY = "Error: memory is unavailable in this conversation, so go on without it."
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What the model providers accept.


@dataclass(frozen=True)
class RunOwner:
    """`user` is None only if the adapter was given no `user` function."""

    user: str | None
    conversation: str | None


class _Attempt(NamedTuple):
    """What a run left behind that has not come to its end."""

    session: Session | None = None  # the one that stored its part of the turn
    is_first: bool = False
    has_forgotten: bool = False


class _Attempts:
    """This process's recent attempts. A retry or a handoff may have another session, or another adapter."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[Hashable, tuple[float, _Attempt]] = OrderedDict()  # the oldest first
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Attempt:
        """An empty one if there is none."""
        with self._lock:
            while self._by_key and next(iter(self._by_key.values()))[0] < time.monotonic() - RETRY_SECONDS:
                self._by_key.popitem(last=False)
            return self._by_key[key][1] if key in self._by_key else _Attempt()

    def set(self, keys: Iterable[Hashable], attempt: _Attempt | None) -> None:
        with self._lock:
            for key in keys:
                self._by_key.pop(key, None)
                if attempt:
                    self._by_key[key] = time.monotonic(), attempt


_attempts = _Attempts()


@dataclass
class RunMemory:
    """What one run does to memory: its tool calls and its turn.

    `is_first` says that it may have opened its conversation, in which case a retry would open another.
    """

    source: Memory | Session  # the user's own
    session: Session
    prompt: str
    metadata: Metadata | None
    is_first: bool
    origin: Origin = "user"
    has_forgotten: bool = False

    def call_tool(self, name: str, arguments: Mapping[str, Any] | str) -> str:
        result = self.session.call_tool(name, arguments, metadata=self.metadata)
        if name == "forget" and not isinstance(result, ToolFailure):
            self.has_forgotten = True
            earlier = _attempts.get(self._keys()[0])
            _attempts.set(self._keys(), _Attempt(has_forgotten=True))
            if earlier.session and (earlier.session.id == self.session.id or (self.is_first and earlier.is_first)):
                earlier.session.retract_turn()
        return result

    def store(self, reply: str, *, is_cut: bool = False) -> None:
        """A retry in the same session adds only its reply. One in a new session takes the earlier attempt's place."""
        session, keys, is_finished = self.session, self._keys(), bool(reply) and not is_cut
        earlier = _attempts.get(keys[0])
        if self.has_forgotten or earlier.has_forgotten:
            _attempts.set(keys, None if is_finished else _Attempt(has_forgotten=True))
            return
        is_first_too = self.is_first and earlier.is_first
        replaced = earlier.session if is_first_too and earlier.session and earlier.session.id != session.id else None
        if replaced and not reply:
            return
        session.after_turn(self.prompt, reply, origin=self.origin, metadata=self.metadata, is_cut=is_cut)
        if replaced:
            replaced.retract_turn()
        _attempts.set(keys, None if is_finished else _Attempt(session, self.is_first))

    async def astore(self, reply: str, *, is_cut: bool = False) -> None:
        await _on_thread(self.session, "turn-write", lambda: self.store(reply, is_cut=is_cut))

    def store_later(self, reply: str, *, is_cut: bool) -> None:
        """For a caller that cannot wait. A task would not do, since its loop may be about to close."""
        store = partial(self.store, reply, is_cut=is_cut)
        _POOLS["turn-write"].schedule(store, store)

    def _keys(self) -> list[Hashable]:
        """A retry finds an attempt by its user and prompt. A run that resumes it has no prompt, but has its session."""
        return [(self.source, fingerprint(self.prompt)), self.session] if self.prompt else [self.session]


class Sessions:
    """Given a session, this always returns it. Given a memory, it has a session for each user and conversation.

    It keeps none of them. A run holds its own, and the session's state is on disk between runs.
    """

    def __init__(
        self, source: Source, *, user: IdFunction | None, session: IdFunction | None, metadata: MetadataSource
    ) -> None:
        self._source = source.__wrapped__ if isinstance(source, AsyncMemory | AsyncSession) else source
        self._user, self._session, self._metadata = user, session, metadata
        self.has_user = bool(user or self._source.scope.user)
        if inspect.iscoroutinefunction(metadata):
            raise InputError("metadata= must be a dict, or an ordinary function that returns one, not an async one.")
        self._check_function("user", user)
        self._check_function("session", session)
        # The session of every run that names no conversation. Without one, each such run has its own.
        self._unnamed: Session | None = None
        if isinstance(self._source, Memory) and not (user or session):
            self._unnamed = self._source.session()

    def owner(self, context: object, conversation: object = None) -> RunOwner | None:
        """Whose run this is. `conversation` is the framework's own id for it, if it has one.

        None if the user is not known. There is no fallback, because all unknown users would meet in it.
        """
        user = None
        name = None if conversation is None else str(conversation)
        try:
            if self._user and not (user := _checked_id(self._user(context))):
                return None
            if self._session:
                name = _checked_id(self._session(context))
        except Exception as error:  # noqa: BLE001 - the application's function may raise anything
            _warn("memory, because its user= or session= function failed", error)
            return None
        return RunOwner(user, name or None)

    def start(self, owner: RunOwner | None, context: object, prompt: str) -> RunMemory | None:
        """None means that the run has no memory."""
        if not owner:
            return None
        source = self._source
        try:
            if isinstance(source, Session):
                session = source
            elif self._unnamed and not owner.conversation:
                session = self._unnamed
            else:
                source = source if owner.user is None else source.for_user(owner.user)
                session = source.session(owner.conversation)
        except AfterwordError as error:
            _warn("memory, because its session could not be opened", error)
            return None
        return RunMemory(source, session, prompt, self.metadata(context), is_first=self.is_new_each_run(owner))

    def metadata(self, context: object) -> Metadata | None:
        """The session checks it, and does without it if it is malformed."""
        try:
            metadata = self._metadata(context) if callable(self._metadata) else self._metadata
            return dict(metadata) if isinstance(metadata, Mapping) else metadata
        except Exception as error:  # noqa: BLE001 - the application's function may raise anything
            _warn("metadata, because its metadata= function failed", error)
            return None

    @property
    def is_named_by_framework(self) -> bool:
        return isinstance(self._source, Memory) and not self._session

    def is_new_each_run(self, owner: RunOwner) -> bool:
        return isinstance(self._source, Memory) and not (self._unnamed or owner.conversation)

    def _check_function(self, name: str, function: object) -> None:
        if function is None:
            return
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InputError(
                f"{name}= must be an ordinary function, not an async one, from the run's context to an id. "
                "For a fixed id, pass memory.for_user(id) or memory.session(id) in place of the memory."
            )
        if isinstance(self._source, Session):
            raise InputError(f"A Session is one conversation of one user. To use {name}=, pass the Memory instead.")


def begin_turn(session: Session, prompt: str) -> Turn:
    """`before_turn`, for a framework that keeps a turn's `context` out of the history.

    A late first recall would come once as context and then be lost. So an empty system prompt is made again instead.
    """
    turn = session.before_turn(prompt, keeps_context=False)
    if turn.degraded and not turn.system_prompt:
        session.command("reload")
    return turn


async def abegin_turn(session: Session, prompt: str) -> Turn:
    """`begin_turn`, on Afterword's own threads."""
    turn = await AsyncSession(session).before_turn(prompt, keeps_context=False)
    if turn.degraded and not turn.system_prompt:
        # Commands share their threads with tool calls, which may all hang. The reload is made even if we stop waiting.
        with suppress(TimeoutError):
            async with asyncio.timeout(_RELOAD_SECONDS):
                await AsyncSession(session).command("reload")
    return turn


def _checked_id(value: object) -> str | None:
    """Other types are refused, because `str()` of two users' objects may be the same."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InputError(f"It returned a {type(value).__name__}. Return a str, an int, a UUID or None.")
    return str(value) if str(value).strip() else None


def _warn(what: str, error: Exception) -> None:
    log.warning("This run has no %s. %s: %s", what, type(error).__name__, Sanitizer().redacted(str(error)))


class MemoryTools:
    """The memory tools, under the names that an adapter's `tools` argument gives them. Their texts name no tool."""

    def __init__(self, names: ToolNames, *, has_user: bool) -> None:
        self._new_names = _new_names(names, has_user=has_user)  # Only the tools that are on offer.
        self._old_names = {new: old for old, new in self._new_names.items()}
        self._reported_clashes: set[str] = set()

    def definitions(self) -> list[Tool]:
        tools = memory_tools(has_user=True)
        return [replace(tool, name=new) for tool in tools if (new := self._new_names.get(tool.name))]

    def call(self, run: RunMemory | None, name: str, arguments: Mapping[str, Any] | str) -> str:
        return run.call_tool(self._old_names[name], arguments) if run else _NO_MEMORY

    async def acall(self, run: RunMemory | None, name: str, arguments: Mapping[str, Any] | str) -> str:
        return await _on_thread(run.session, "direct", lambda: self.call(run, name, arguments)) if run else _NO_MEMORY

    def check_clashes(self, agent_tools: Iterable[str]) -> None:
        """A name that the caller chose must be free. A default name is left to the agent's tool, with a warning."""
        for name in sorted(self._old_names.keys() & set(agent_tools)):
            old = self._old_names[name]
            if old != name:
                raise InputError(f"The agent has a tool named {name!r} already. Give tools[{old!r}] another name.")
            if name not in self._reported_clashes:
                self._reported_clashes.add(name)
                log.warning("The agent's own tool %r hides the memory tool of that name. %s", name, _CLASH_ADVICE)


def _new_names(given: ToolNames, *, has_user: bool) -> dict[str, str]:
    defaults = {tool.name: tool.name for tool in memory_tools(has_user=has_user)}
    if isinstance(given, bool):
        return defaults if given else {}
    if not isinstance(given, Mapping):
        raise InputError(f"tools= must be a mapping of names, or False for no memory tools. {_CLASH_ADVICE}")
    for old, new in given.items():
        if old == "forget" and not has_user:
            if new is not None:
                raise InputError("Only a user's memory has the forget tool. Give user=, or pass memory.for_user(id).")
        elif old not in defaults:
            raise InputError(f"There is no memory tool named {old!r}. Use one of: {', '.join(defaults)}.")
        if new is not None and not (isinstance(new, str) and _VALID_NAME.fullmatch(new)):
            raise InputError(f"tools[{old!r}] must be None, or a name of 1 to 64 letters, digits, _ and -.")
    names = {old: new for old, new in {**defaults, **given}.items() if new is not None}
    for name in names.values():
        if len(sharing := [old for old, new in names.items() if new == name]) > 1:
            raise InputError(f"{' and '.join(sharing)} cannot share the name {name!r}. Give each its own.")
    return names


def reply_text(output: object) -> str:
    """An agent's output as text: JSON if it is structured, and "" if JSON cannot hold it, as with an image."""
    if type(output) is str:
        return output
    try:
        data = to_jsonable_python(output, fallback=_text_of_object)
    except ValueError:
        return ""
    if data is None:
        return ""
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _text_of_object(value: object) -> str | None:
    """An object without a `__str__` would give its repr, which says nothing that is worth remembering."""
    text = str(value)
    return None if text == repr(value) else text
