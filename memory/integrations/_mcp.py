"""`afterword mcp`: the tools and the summary, for any MCP client, over stdio."""

import asyncio
import threading
from asyncio import to_thread
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.context import ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

import afterword
from afterword import AfterwordError, Memory, Tool
from afterword._text.render import OFF_NOTICE, ToolFailure, fenced
from afterword._text.tool_schemas import checked_arguments, define_tool

SUMMARY_URI = "afterword://summary"
_WATCH_SECONDS = 0.5
_REFLECT_SECONDS = 45  # Many clients give up on a call after 60, and a model may take minutes.
_KEEP_ANSWER_SECONDS = 60
_STILL_REFLECTING = "The answer is still being written. To wait for it, call reflect again with the same arguments."
_FIRST_PROTOCOL_WITH_LISTEN = "2026-07-28"
# For a memory without a user, which is a developer's own here. A user's memory has the session's tool.
_FORGET = define_tool(
    "forget",
    "Remove one memory for good, when the user asks or it is wrong.",
    id=("string", "The id that recall showed."),
)

Request = ServerRequestContext[Any]


def serve(memory: Memory) -> None:
    anyio.run(_Server(memory).run)


class _Server:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._session = memory.session(subagent=True)  # The client reports no turns.
        self._bus = InMemorySubscriptionBus()
        self._older_client: Request | None = None
        self._reflections: dict[str, asyncio.Task[str]] = {}  # those that no call has returned yet, by their arguments

    async def run(self) -> None:
        server = Server(
            "afterword",
            version=str(afterword.__version__),
            instructions="Long-term memory for this project. Recall before redoing past work; retain what should last.",
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_resource_templates,
            on_read_resource=self._read_resource,
            on_subscriptions_listen=ListenHandler(self._bus),
        )
        async with stdio_server() as (read, write), anyio.create_task_group() as tasks:
            tasks.start_soon(self._announce_swaps)
            await server.run(read, write, server.create_initialization_options(NotificationOptions(tools_changed=True)))
            tasks.cancel_scope.cancel()

    async def _announce_swaps(self) -> None:
        """A client may stay idle for long, so config.yml is polled. Asking for the tools applies any edit of it."""
        has_swapped = threading.Event()
        self._memory.subscribe(lambda backend: has_swapped.set())
        while True:
            await anyio.sleep(_WATCH_SECONDS)
            await to_thread(self._session.tools)
            if has_swapped.is_set():
                has_swapped.clear()
                await self._bus.publish(ToolsListChanged())
                if self._older_client:
                    await self._older_client.session.send_tool_list_changed()

    async def _begin(self, request: Request) -> list[Tool]:
        """Apply any edit of config.yml, and return the tools that are now on offer."""
        if request.protocol_version < _FIRST_PROTOCOL_WITH_LISTEN:
            self._older_client = request
        tools = await to_thread(self._session.tools)
        return [*tools, _FORGET] if tools and not self._memory.scope.user else tools

    async def _list_tools(self, request: Request, params: object) -> types.ListToolsResult:
        offered = await self._begin(request)
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=tool.name,
                    description=tool.description,
                    input_schema=tool.parameters,
                    annotations=types.ToolAnnotations(
                        read_only_hint="query" in tool.parameters["properties"],
                        destructive_hint=tool.name == _FORGET.name,
                        open_world_hint=False,  # Unset means true, for which Codex wants the user's approval.
                    ),
                )
                for tool in offered
            ]
        )

    async def _call_tool(self, request: Request, params: types.CallToolRequestParams) -> types.CallToolResult:
        await self._begin(request)
        if params.name == _FORGET.name and self._memory.is_on:
            text = await to_thread(self._forget, params.arguments or {})
            self._reflections.clear()
        elif params.name == "reflect" and self._memory.is_on:
            text = await self._reflect(params.arguments or {})
        else:
            text = await to_thread(self._session.call_tool, params.name, params.arguments or {})
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=isinstance(text, ToolFailure))

    async def _reflect(self, arguments: dict[str, Any]) -> str:
        """Answer before the client's time-out. A slow reflection goes on, and the same call made again joins it."""
        key = repr(sorted(arguments.items()))

        def drop(task: asyncio.Task[str]) -> None:
            if self._reflections.get(key) is task:
                del self._reflections[key]

        if not (task := self._reflections.get(key)):
            task = asyncio.create_task(to_thread(self._session.call_tool, "reflect", arguments))
            task.add_done_callback(lambda done: done.get_loop().call_later(_KEEP_ANSWER_SECONDS, drop, done))
            self._reflections[key] = task
        await asyncio.wait([task], timeout=_REFLECT_SECONDS)
        if not task.done():
            return _STILL_REFLECTING
        drop(task)
        return task.result()

    async def _list_resource_templates(self, request: Request, params: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=[])

    async def _list_resources(self, request: Request, params: object) -> types.ListResourcesResult:
        summary = types.Resource(
            uri=SUMMARY_URI,
            name="summary",
            description="What a new session is told about this project.",
            mime_type="text/markdown",
        )
        return types.ListResourcesResult(resources=[summary])

    async def _read_resource(
        self, request: Request, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        if str(params.uri) != SUMMARY_URI:
            raise MCPError(types.INVALID_PARAMS, f"The only resource is {SUMMARY_URI}.")
        await self._begin(request)
        text = await to_thread(self._summary)
        return types.ReadResourceResult(
            contents=[types.TextResourceContents(uri=SUMMARY_URI, text=text, mime_type="text/markdown")]
        )

    def _forget(self, arguments: dict[str, Any]) -> str:
        if self._memory.scope.user:
            return self._session.call_tool(_FORGET.name, arguments)
        try:
            forgotten = self._memory.forget(self._memory.full_id(checked_arguments(_FORGET, arguments)["id"].strip()))
        except AfterwordError as error:
            return ToolFailure(f"Error: {error}")
        return "Forgotten." if forgotten else ToolFailure("Error: no memory has that id. Recall shows ids.")

    def _summary(self) -> str:
        if not self._memory.is_on:
            return OFF_NOTICE
        try:
            return fenced(("Briefing", self._memory.briefing())) or "Nothing is remembered yet."
        except AfterwordError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from error
