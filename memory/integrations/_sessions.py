"""Find the user and the session of a framework's run, and begin its turn."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from afterword import AfterwordError, AsyncMemory, AsyncSession, InputError, Memory, Session, Turn
from afterword._text.secrets import redact

Source = Memory | Session | AsyncMemory | AsyncSession
Id = str | int | UUID | None
IdFunction = Callable[[Any], Id]

log = logging.getLogger("afterword")
_RELOAD_SECONDS = 0.2


@dataclass(frozen=True)
class RunOwner:
    """`user` is None only if the adapter was given no `user` function."""

    user: str | None
    conversation: str | None


class Sessions:
    """Given a session, this always returns it. Given a memory, it has a session for each user and conversation.

    It keeps none of them. A run holds its own, and the session's state is on disk between runs.
    """

    def __init__(self, source: Source, *, user: IdFunction | None, session: IdFunction | None) -> None:
        self._source = source.__wrapped__ if isinstance(source, AsyncMemory | AsyncSession) else source
        self._user, self._session = user, session
        self._check_function("user", user)
        self._check_function("session", session)
        # The session of every run that names no conversation. Without one, each such run has its own.
        self._unnamed: Session | None = None
        if isinstance(self._source, Memory) and not (user or session):
            self._unnamed = self._source.session()

    def for_run(self, context: object, conversation: object = None) -> Session | None:
        """None means that the run has no memory. `conversation` is the framework's own id, if it has one."""
        owner = self.owner(context, conversation)
        return self.open(owner) if owner else None

    def owner(self, context: object, conversation: object = None) -> RunOwner | None:
        """None if the user is not known. There is no fallback, because all unknown users would meet in it."""
        user = None
        name = None if conversation is None else str(conversation)
        try:
            if self._user and not (user := _checked_id(self._user(context))):
                return None
            if self._session:
                name = _checked_id(self._session(context))
        except Exception as error:  # noqa: BLE001 - the application's function may raise anything
            _warn("its user= or session= function failed", error)
            return None
        return RunOwner(user, name or None)

    def open(self, owner: RunOwner) -> Session | None:
        if isinstance(self._source, Session):
            return self._source
        if self._unnamed and not owner.conversation:
            return self._unnamed
        try:
            memory = self._source if owner.user is None else self._source.for_user(owner.user)
            return memory.session(owner.conversation)
        except AfterwordError as error:
            _warn("its session could not be opened", error)
            return None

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


def _warn(cause: str, error: Exception) -> None:
    log.warning("This run has no memory, because %s. %s: %s", cause, type(error).__name__, redact(str(error)))
