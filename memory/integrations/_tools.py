"""The memory tools, under the names that an adapter's `tools` argument gives them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from afterword import AsyncSession, InputError, Session, Tool
from afterword._text.tool_schemas import memory_tools
from afterword.integrations._sessions import log

ToolNames = Mapping[str, str | None] | bool

_CLASH_ADVICE = (
    'Rename the memory tool, as in tools={"recall": "search_memory"}, or leave it out with tools={"recall": None}.'
)
_NO_MEMORY = "Error: memory is unavailable in this conversation, so go on without it."
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What the model providers accept.


class MemoryTools:
    def __init__(self, names: ToolNames) -> None:
        self._new_names = _new_names(names)  # Only the tools that are on offer.
        self._old_names = {new: old for old, new in self._new_names.items()}
        self._reported_clashes: set[str] = set()

    def definitions(self) -> list[Tool]:
        return [self._renamed(tool) for tool in memory_tools() if tool.name in self._new_names]

    def call(self, session: Session | None, name: str, arguments: Mapping[str, Any] | str) -> str:
        if not session:
            return _NO_MEMORY
        return self._reworded(name, session.call_tool(self._old_names[name], arguments))

    async def acall(self, session: Session | None, name: str, arguments: Mapping[str, Any] | str) -> str:
        if not session:
            return _NO_MEMORY
        return self._reworded(name, await AsyncSession(session).call_tool(self._old_names[name], arguments))

    def check_clashes(self, agent_tools: Iterable[str]) -> None:
        """A name that the caller chose must be free. A default name is left to the agent's tool, with a warning."""
        for name in sorted(self._old_names.keys() & set(agent_tools)):
            old = self._old_names[name]
            if old != name:
                raise InputError(f"The agent has a tool named {name!r} already. Give tools[{old!r}] another name.")
            if name not in self._reported_clashes:
                self._reported_clashes.add(name)
                log.warning("The agent's own tool %r hides the memory tool of that name. %s", name, _CLASH_ADVICE)

    def _renamed(self, tool: Tool) -> Tool:
        recall = self._new_names.get("recall", "a plain search")
        description = tool.description.replace("Slower than recall", f"Slower than {recall}")
        return replace(tool, name=self._new_names[tool.name], description=description)

    def _reworded(self, name: str, result: str) -> str:
        """Only the first line has advice that names the tool. The rest is remembered text, which must not change."""
        old = self._old_names[name]
        advice, newline, remembered = result.partition("\n")
        for phrase in ("call {} again", "{} takes a JSON object"):
            advice = advice.replace(phrase.format(old), phrase.format(name))
        return advice + newline + remembered


def _new_names(given: ToolNames) -> dict[str, str]:
    defaults = {tool.name: tool.name for tool in memory_tools()}
    if isinstance(given, bool):
        return defaults if given else {}
    if not isinstance(given, Mapping):
        raise InputError(f"tools= must be a mapping of names, or False for no memory tools. {_CLASH_ADVICE}")
    for old, new in given.items():
        if old not in defaults:
            raise InputError(f"There is no memory tool named {old!r}. Use one of: {', '.join(defaults)}.")
        if new is not None and not (isinstance(new, str) and _VALID_NAME.fullmatch(new)):
            raise InputError(f"tools[{old!r}] must be None, or a name of 1 to 64 letters, digits, _ and -.")
    names = {old: new for old, new in {**defaults, **given}.items() if new is not None}
    for name in names.values():
        if len(sharing := [old for old, new in names.items() if new == name]) > 1:
            raise InputError(f"{' and '.join(sharing)} cannot share the name {name!r}. Give each its own.")
    return names
