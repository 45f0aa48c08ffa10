"""The LangChain runs that are under way. LangChain gives a run no id, so one is known by its owner and its prompt."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from langchain_core.messages import BaseMessage, HumanMessage

from afterword import Session, Turn
from afterword.integrations._sessions import RunOwner, Sessions

_RUNS_KEPT = 1024  # A run that fails never reaches `after_agent`, so old entries must be dropped.


@dataclass(frozen=True)
class RunKey:
    """Message ids may come from a client, so two users can send the same one."""

    owner: RunOwner
    message_id: str | None
    prompt: str


@dataclass
class Run:
    key: RunKey
    session: Session
    turn: Turn | None = None
    #: LangGraph's `RunControl` when the turn was made. Each `invoke` has its own, so a resumed run has another.
    control: object = None
    return_direct_tools: set[str] = field(default_factory=set)


class Runs:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._runs: OrderedDict[RunKey, Run] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, owner: RunOwner, messages: Sequence[BaseMessage]) -> Run | None:
        """Find or start the run that has these messages. None if its session cannot be opened."""
        prompt = next((each for each in reversed(messages) if isinstance(each, HumanMessage)), HumanMessage(""))
        if prompt.additional_kwargs.get("lc_source") == "summarization":  # A summary has replaced the prompt.
            if run := self._latest(owner):
                return run
            key = RunKey(owner, prompt.id, "")
        else:
            key = RunKey(owner, prompt.id, str(prompt.text))
        return self._runs.get(key) or self._start(key)

    def session_for_tool(self, owner: RunOwner) -> Session | None:
        run = self._latest(owner)
        return run.session if run else self._sessions.open(owner)

    def end(self, run: Run) -> None:
        with self._lock:
            self._runs.pop(run.key, None)

    def _start(self, key: RunKey) -> Run | None:
        if not (session := self._sessions.open(key.owner)):
            return None
        with self._lock:
            run = self._runs.setdefault(key, Run(key, session))
            if len(self._runs) > _RUNS_KEPT:
                self._runs.popitem(last=False)
        return run

    def _latest(self, owner: RunOwner) -> Run | None:
        with self._lock:
            return next((run for run in reversed(self._runs.values()) if run.key.owner == owner), None)
