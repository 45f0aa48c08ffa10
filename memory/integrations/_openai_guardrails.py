"""Guardrails of the OpenAI Agents SDK that also report their verdict, which the SDK tells no hook."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from agents import (
    Agent,
    InputGuardrail,
    InputGuardrailResult,
    OutputGuardrail,
    OutputGuardrailResult,
    RunContextWrapper,
)

Context = RunContextWrapper[Any]
Verdicts = dict[int, asyncio.Future[bool]]  # Whether each input guardrail passed, by its `id()`.


class WatchedInputGuardrail(InputGuardrail[Any]):
    """`verdicts_of` is given a run's context and input, and returns the place for that run's verdicts."""

    def __init__(self, guardrail: InputGuardrail[Any], verdicts_of: Callable[[Context, Any], Verdicts]) -> None:
        super().__init__(guardrail.guardrail_function, guardrail.name, guardrail.run_in_parallel)
        self._guardrail, self._verdicts_of = guardrail, verdicts_of

    async def run(self, agent: Agent[Any], input: Any, context: Context) -> InputGuardrailResult:
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._verdicts_of(context, input)[id(self)] = verdict
        passed = False
        try:
            result = await self._guardrail.run(agent, input, context)
            passed = not result.output.tripwire_triggered
            return result
        finally:
            verdict.set_result(passed)


class WatchedOutputGuardrail(OutputGuardrail[Any]):
    """`on_verdict` is given the run's context, and whether the guardrail passed. One that raises has not."""

    def __init__(self, guardrail: OutputGuardrail[Any], on_verdict: Callable[[Context, bool], Awaitable[None]]) -> None:
        super().__init__(guardrail.guardrail_function, guardrail.name)
        self._guardrail, self._on_verdict = guardrail, on_verdict

    def reports_to(self, on_verdict: object) -> bool:
        """An agent that has two memories has two watchers around each guardrail."""
        inner = self._guardrail
        if self._on_verdict == on_verdict:
            return True
        return isinstance(inner, WatchedOutputGuardrail) and inner.reports_to(on_verdict)

    async def run(self, context: Context, agent: Agent[Any], agent_output: Any) -> OutputGuardrailResult:
        passed = False
        try:
            result = await self._guardrail.run(context, agent, agent_output)
            passed = not result.output.tripwire_triggered
            return result
        finally:
            await self._on_verdict(context, passed)


def watch_output_guardrails(agent: Agent[Any], on_verdict: Callable[[Context, bool], Awaitable[None]]) -> None:
    """Make each of the agent's output guardrails report to `on_verdict`, if it does not yet."""
    watched: list[OutputGuardrail[Any]] = []
    for guardrail in agent.output_guardrails:
        is_watched = isinstance(guardrail, WatchedOutputGuardrail) and guardrail.reports_to(on_verdict)
        watched.append(guardrail if is_watched else WatchedOutputGuardrail(guardrail, on_verdict))
    agent.output_guardrails = watched


async def all_passed(verdicts: Verdicts) -> bool:
    """Wait for the verdicts. Unlike `gather`, `wait` does not cancel them if this task is cancelled."""
    if verdicts:
        await asyncio.wait(verdicts.values())
    return all(verdict.result() for verdict in verdicts.values())
