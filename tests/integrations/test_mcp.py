"""`afterword mcp` as a subprocess, with the SDK's own client."""

import asyncio
import os
import re
import sys
import threading

import pytest
from mcp import Client, StdioServerParameters, types

from support.endpoint import endpoint
from support.helpers import AFTERWORD, cli

FACT = "The pelican service ships from the release branch."


def client(*arguments, **options):
    return Client(StdioServerParameters(command=AFTERWORD, args=["mcp", *arguments], env=dict(os.environ)), **options)


async def call(connection, name, **arguments):
    result = await connection.call_tool(name, arguments)
    return result.content[0].text, result.is_error


async def tools(connection):
    return [tool.name for tool in (await connection.list_tools()).tools]


@pytest.mark.slow
def test_a_fact_stored_in_one_session_is_recalled_summarised_and_forgotten_in_the_next():
    async def scenario():
        async with client() as first:
            assert await tools(first) == ["retain", "recall", "reflect", "forget"]
            await call(first, "retain", text=FACT)
        async with client() as second:
            recalled, _ = await call(second, "recall", query="Where does pelican ship from?")
            assert FACT in recalled
            assert FACT in (await call(second, "reflect", query="pelican"))[0]
            assert (await second.list_resource_templates()).resource_templates == []
            (summary,) = (await second.list_resources()).resources
            assert FACT in (await second.read_resource(summary.uri)).contents[0].text
            assert await call(second, "forget", id=re.search(r"id (\w+)", recalled)[1]) == ("Forgotten.", False)
            assert await call(second, "recall", query="pelican") == ("Nothing in memory matches.", False)
            assert (await call(second, "recall"))[1]

    cli("use", "local")
    asyncio.run(scenario())


@pytest.mark.slow
def test_a_users_server_has_one_forget_tool_which_reaches_only_that_user(opened):
    cli("use", "local")
    memory = opened()
    own, others = (memory.for_user(user).retain(f"I am {user}.") for user in ("ana", "bo"))
    memory.flush()

    async def scenario():
        async with client("--user", "ana") as server:
            offered = (await server.list_tools()).tools
            assert [tool.name for tool in offered] == ["retain", "recall", "reflect", "forget"]
            assert [tool.annotations.destructive_hint for tool in offered] == [False, False, False, True]
            assert "only when the user asks" in offered[-1].description
            assert (await call(server, "forget", id=others))[1]
            assert await call(server, "forget", id=own[:8]) == ("Forgotten.", False)

    asyncio.run(scenario())
    assert [len(memory.for_user(user).list()) for user in ("ana", "bo")] == [0, 1]


@pytest.mark.slow
def test_a_slow_reflection_outlasts_no_call_and_is_paid_for_once():
    program = (
        "import afterword, afterword.integrations._mcp as server;"
        "server._REFLECT_SECONDS = 0.2; server.serve(afterword.Memory.open())"
    )
    may_answer = threading.Event()

    async def scenario():
        variables = os.environ | {"AFTERWORD_MODEL": model.url, "AFTERWORD_EMBEDDING_MODEL": "none"}
        async with Client(StdioServerParameters(command=sys.executable, args=["-c", program], env=variables)) as server:
            await call(server, "retain", text=FACT)
            for _ in range(2):
                assert "call reflect again" in (await call(server, "reflect", query="pelican"))[0]
            may_answer.set()
            while "call reflect again" in (answer := (await call(server, "reflect", query="pelican"))[0]):
                pass
            assert f"{FACT} [1]" in answer

    cli("use", "local")
    with endpoint(lambda prompt: may_answer.wait(60) and f"{FACT} [1]") as model:
        asyncio.run(scenario())
    assert len(model.prompts) == 1


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.slow
def test_the_client_is_told_when_a_swap_changes_the_tools(mode):
    async def scenario():
        told = asyncio.Event()

        async def on_message(message):
            if isinstance(message, types.ToolListChangedNotification):
                told.set()

        async with asyncio.timeout(60), client(mode=mode, message_handler=on_message) as connection:
            assert await tools(connection) == []
            if mode == "legacy":
                await asyncio.to_thread(cli, "use", "local")
                await told.wait()
            else:
                async with connection.listen(tools_list_changed=True) as events:
                    await asyncio.to_thread(cli, "use", "local")
                    await anext(aiter(events))
            assert len(await tools(connection)) == 4

    asyncio.run(scenario())
