"""Find the session for a framework's run."""

from afterword import AsyncMemory, AsyncSession, Memory, Session, Turn

Source = Memory | Session | AsyncMemory | AsyncSession


class Sessions:
    """Given a session, this always returns it. Given a memory, it has a session for each conversation id."""

    def __init__(self, source: Source) -> None:
        self._source = source.__wrapped__ if isinstance(source, AsyncMemory | AsyncSession) else source
        self._unnamed = self._source if isinstance(self._source, Session) else self._source.session()

    def get(self, conversation: object = None) -> Session:
        if conversation is None or isinstance(self._source, Session):
            return self._unnamed
        return self._source.session(str(conversation))


def begin_turn(session: Session, prompt: str) -> Turn:
    """`before_turn`, for a framework that keeps a turn's `context` out of the history.

    A late first recall would come once as context and then be lost. So an empty system prompt is made again instead.
    """
    turn = session.before_turn(prompt)
    if turn.degraded and not turn.system_prompt:
        session.command("reload")
    return turn
