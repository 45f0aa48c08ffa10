"""What the adapter for the OpenAI Agents SDK stores, with guardrails, handoffs, approvals and streams."""

import asyncio
import gc
import weakref

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, InputGuardrail, OutputGuardrail, RunContextWrapper, Runner
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic import BaseModel

from afterword import Item
from afterword.integrations.openai_agents import with_memory

from support.frameworks import Caller, said
from support.helpers import eventually

TURN = ["user: Hello", "assistant: Reply"]


class Booking(BaseModel):
    city: str
    nights: int


@agents.function_tool(needs_approval=True)
def refund() -> str:
    return "Done."


def helper(*steps, name="helper", **options):
    """Each step is a reply, or a tool call."""
    script = [[assistant_message(step) if isinstance(step, str) else step] for step in steps or ["Reply"]]
    return Agent(name, model=ScriptedModel(script), **options)


def user_of(context):
    return context.context.user


def passes(*arguments):
    return GuardrailFunctionOutput(None, tripwire_triggered=False)


def blocks(*arguments):
    return GuardrailFunctionOutput(None, tripwire_triggered=True)


async def plain(agent, input, **options):
    return await Runner.run(agent, input, **options)


async def streamed(agent, input, **options):
    result = Runner.run_streamed(agent, input, **options)
    async for _ in result.stream_events():
        pass
    return result


@pytest.fixture(params=[plain, pytest.param(streamed, marks=pytest.mark.slow)])
def run(request):
    return lambda *arguments, **options: asyncio.run(request.param(*arguments, **options))


class LateVerdict(agents.RunHooks):
    """An input guardrail that gives its verdict only once the agent has its final output."""

    def __init__(self, verdict):
        self.verdict, self.has_output = verdict, asyncio.Event()

    async def on_agent_end(self, *arguments):
        self.has_output.set()

    async def check(self, *arguments):
        await self.has_output.wait()
        for _ in range(20):  # Let the agent's own hook go first.
            await asyncio.sleep(0)
        return self.verdict()


def test_the_agent_keeps_its_own_hooks(opened, run):
    events = []

    class Hooks(agents.AgentHooks):
        async def on_end(self, *arguments):
            events.append("end")

        async def on_llm_end(self, *arguments):
            events.append("llm end")

    run(with_memory(helper(hooks=Hooks()), opened()), "Hello")
    assert events == ["llm end", "end"]


def test_given_only_a_memory_all_runs_are_one_session(opened, run):
    memory = opened()
    agent = with_memory(helper("One", "Two"), memory)
    run(agent, "First")
    run(agent, "Second")
    assert len(said(memory)) == 4
    assert len({entry.session for entry in memory.list()}) == 1


def test_a_reply_that_passes_every_guardrail_is_stored_once_in_each_run(opened, run):
    memory = opened()
    guardrails = {"input_guardrails": [InputGuardrail(passes)], "output_guardrails": [OutputGuardrail(passes)] * 2}
    agent = with_memory(helper("Reply", "Reply", **guardrails), memory)
    run(agent, "Hello")
    run(agent, "Hello")
    assert said(memory) == TURN * 2


@pytest.mark.parametrize("checks", [[blocks], [passes, blocks], [blocks, passes], [blocks, blocks]])
def test_a_reply_that_an_output_guardrail_blocks_is_not_stored_but_its_prompt_is(opened, run, checks):
    memory = opened()
    agent = with_memory(helper(output_guardrails=[OutputGuardrail(check) for check in checks]), memory)
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        run(agent, "Hello")
    assert said(memory) == ["user: Hello"]


def test_an_output_guardrail_that_is_added_to_the_copy_counts(opened, run):
    memory = opened()
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        run(with_memory(helper(), memory).clone(output_guardrails=[OutputGuardrail(blocks)]), "Hello")
    assert said(memory) == ["user: Hello"]


def test_an_agent_with_two_memories_waits_for_all_its_guardrails_in_every_run(opened, run):
    async def blocks_the_second(context, agent, output):
        await asyncio.sleep(0.05)  # This lets the other guardrail finish first.
        return GuardrailFunctionOutput(None, tripwire_triggered=output == "Rude")

    personal, team = opened(project="personal"), opened(project="team")
    agent = helper("Reply", "Rude", output_guardrails=[OutputGuardrail(passes), OutputGuardrail(blocks_the_second)])
    agent = with_memory(with_memory(agent, personal), team, tools=False)
    run(agent, "Hello")
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        run(agent, "Again")
    assert said(personal) == [*TURN, "user: Again"]
    assert said(team) == [*TURN, "user: Again"]


def test_a_reply_is_not_stored_if_its_guardrail_fails(opened, run):
    def fails(*arguments):
        raise ConnectionError("The moderation service is down.")

    memory = opened()
    with pytest.raises(ConnectionError):
        run(with_memory(helper(output_guardrails=[OutputGuardrail(fails)]), memory), "Hello")
    assert said(memory) == ["user: Hello"]


def test_the_result_names_the_applications_own_guardrail(opened, run):
    guardrail = OutputGuardrail(passes)
    result = run(with_memory(helper(output_guardrails=[guardrail]), opened()), "Hello")
    assert result.output_guardrail_results[0].guardrail is guardrail


def test_nothing_is_stored_if_an_input_guardrail_blocks_after_the_model_has_answered(opened, run):
    memory, late = opened(), LateVerdict(blocks)
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        run(with_memory(helper(input_guardrails=[InputGuardrail(late.check)]), memory), "Hello", hooks=late)
    assert said(memory) == []


def test_a_turn_is_stored_once_a_slow_input_guardrail_passes(opened, run):
    memory, late = opened(), LateVerdict(passes)
    run(with_memory(helper(input_guardrails=[InputGuardrail(late.check)]), memory), "Hello", hooks=late)
    assert said(memory) == TURN


def test_a_structured_output_is_stored_as_json(opened, run):
    memory = opened()
    run(with_memory(helper('{"city":"Z\\u00fcrich","nights":2}', output_type=Booking), memory), "Book it.")
    assert said(memory) == ["user: Book it.", 'assistant: {"city": "Zürich", "nights": 2}']


@pytest.mark.parametrize("input_filter", [None, lambda data: data.clone(input_history="A summary for billing.")])
def test_a_turn_that_is_handed_off_is_stored_once_with_the_users_own_prompt(opened, run, input_filter):
    memory = opened()
    billing = with_memory(helper(name="billing"), memory, user=user_of)
    handoff = agents.handoff(billing, input_filter=input_filter)
    triage = helper(function_call(handoff.tool_name, {}, call_id="c"), handoffs=[handoff])
    run(with_memory(triage, memory, user=user_of), "Hello", context=Caller("ana"))
    assert said(memory.for_user("ana")) == TURN


def test_a_turn_that_forgot_is_not_stored_by_the_target_of_its_handoff(opened, run):
    memory = opened()
    ana, billing = memory.for_user("ana"), with_memory(helper(name="billing"), memory, user=user_of)
    forget = function_call("forget", {"id": ana.retain("I live in Berlin.")}, call_id="f")
    triage = helper(forget, function_call("transfer_to_billing", {}, call_id="c"), handoffs=[billing])
    run(with_memory(triage, memory, user=user_of), "Forget that I live in Berlin.", context=Caller("ana"))
    assert said(ana) == []
    assert ana.list() == []


def test_the_target_of_a_handoff_is_given_the_users_memory(opened, run):
    memory, billing = opened(), helper(name="billing")
    memory.for_user("ana").retain("My invoices go to Lisbon.")
    handoffs = [with_memory(billing, memory, user=user_of)]
    triage = helper(function_call("transfer_to_billing", {}, call_id="c"), handoffs=handoffs)
    run(triage, "Where do my invoices go?", context=Caller("ana"))
    assert "Lisbon" in billing.model.calls[0].system_instructions


def test_an_agent_that_is_a_tool_stores_each_prompt_as_an_agents_words(opened, run):
    memory = opened()
    tool = with_memory(helper("Yes.", "Yes."), memory).as_tool("ask", "Ask.")
    calls = [function_call("ask", {"input": text}, call_id=text) for text in ("One?", "Two?")]
    run(Agent("boss", model=ScriptedModel([calls, [assistant_message("Reply")]]), tools=[tool]), "Hello")
    assert sorted(said(memory)) == ["agent: One?", "agent: Two?", "assistant: Yes.", "assistant: Yes."]


def approved(agent, paused, *, is_saved=False, context=None):
    state = paused.to_state()
    if is_saved:
        saved = state.to_json(context_serializer=vars)
        state = asyncio.run(agents.RunState.from_json(agent, saved, context_override=context))
    state.approve(state.get_interruptions()[0])
    return state


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(("behavior", "reply"), [("run_llm_again", "Reply"), ("stop_on_first_tool", "Done.")])
def test_a_run_that_resumes_after_an_approval_is_stored_once(opened, run, is_saved, behavior, reply):
    memory = opened()
    agent = helper(function_call("refund", {}, call_id="c"), "Reply", tools=[refund], tool_use_behavior=behavior)
    agent = with_memory(agent, memory, user=user_of)
    paused = run(agent, "Hello", context=Caller("ana"))
    run(agent, approved(agent, paused, is_saved=is_saved, context=Caller("ana")))
    assert said(memory.for_user("ana")) == ["user: Hello", f"assistant: {reply}"]


@pytest.mark.parametrize("session", [None, lambda context: "s"])
def test_a_resumed_run_has_the_same_memory_block(opened, run, session):
    memory = opened()
    memory.for_user("ana").retain_many([Item("My refunds go to the blue card.", speaker="Ana")])
    agent = helper(function_call("refund", {}, call_id="c"), "Reply", tools=[refund])
    agent = with_memory(agent, memory, user=user_of, session=session)
    run(agent, approved(agent, run(agent, "Where do my refunds go?", context=Caller("ana"))))
    assert "blue card" in agent.model.calls[1].system_instructions


@pytest.mark.parametrize("tools", [True, False])
def test_a_run_that_paused_while_memory_was_off_is_not_stored_when_it_resumes(opened, run, tools):
    memory = opened()
    memory.retain("Memory has been on.")
    agent = with_memory(helper(function_call("refund", {}, call_id="c"), "Reply", tools=[refund]), memory, tools=tools)
    memory.switch("off")
    paused = run(agent, "Hello")
    memory.switch("local")
    run(agent, approved(agent, paused))
    assert said(memory) == []


def test_a_context_wrapper_that_is_used_again_does_not_keep_its_first_user(opened, run):
    memory, wrapper = opened(), RunContextWrapper(Caller("ana"))
    agent = with_memory(helper(function_call("refund", {}, call_id="c"), "Reply", tools=[refund]), memory, user=user_of)
    run(agent, "Hello", context=wrapper)
    wrapper.context.user = "bo"
    run(agent, "Hello", context=wrapper)
    assert said(memory.for_user("bo")) == TURN


def test_a_reply_that_is_blocked_after_an_approval_is_not_stored(opened, run):
    memory = opened()
    agent = helper(function_call("refund", {}, call_id="c"), "Rude", tools=[refund])
    agent = with_memory(agent.clone(output_guardrails=[OutputGuardrail(blocks)]), memory)
    state = approved(agent, run(agent, "Hello"))
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        run(agent, state)
    assert said(memory) == ["user: Hello"]


def test_an_agent_without_output_guardrails_can_still_use_history_on_the_server(opened, run):
    """The SDK refuses that for an agent that has any, so the adapter must add none."""
    memory = opened()
    run(with_memory(helper(), memory), "Hello", previous_response_id="r-1")
    assert said(memory) == TURN


@pytest.mark.slow
def test_a_run_that_never_ends_does_not_keep_its_session_alive(opened):
    memory = opened()
    session = memory.session("s")
    agent = helper(function_call("refund", {}, call_id="c"), tools=[refund])
    agent = with_memory(agent, memory, session=lambda context: "s")
    asyncio.run(plain(agent, "Hello"))
    session = weakref.ref(session)

    def is_released():
        gc.collect()
        return session() is None

    eventually(is_released)  # The thread that began the turn holds the session until it has ended.
