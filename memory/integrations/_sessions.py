"""Find the session for a framework's run."""

from afterword._async import AsyncMemory, AsyncSession
from afterword._memory import Memory
from afterword._session.session import Session

Source = Memory | Session | AsyncMemory | AsyncSession


class Sessions:
    """Given a session, always that one. Given a memory, one for each conversation that the framework names."""

    def __init__(self, source: Source) -> None:
        self._source = source._sync if isinstance(source, AsyncMemory | AsyncSession) else source
        self._unnamed = self._source if isinstance(self._source, Session) else self._source.session()

    def get(self, conversation: object = None) -> Session:
        if conversation is None or isinstance(self._source, Session):
            return self._unnamed
        return self._source.session(str(conversation))
