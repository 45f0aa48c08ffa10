"""The commands that a coding agent runs: hook and mcp."""

import click

from afterword import AfterwordError
from afterword._hosts import HOST_NAMES
from afterword.cli.invocation import Invocation, command
from afterword.hosts.hook import run

NEEDS_MCP = "The MCP server needs Afterword's `mcp` extra."


@command("hook claude-code < event.json")
@click.argument("host", type=click.Choice(HOST_NAMES))
def hook(invocation: Invocation, host: str) -> None:
    """Handle one hook event from stdin.

    `afterword setup` has the host run this. It always exits 0.
    """
    run(host, {name: str(value) for name, value in vars(invocation).items() if value is not None})


@command("mcp")
def mcp(invocation: Invocation) -> None:
    """Serve the memory tools over MCP, on stdio."""
    try:
        from afterword.integrations._mcp import serve
    except ImportError as error:
        raise AfterwordError(f"{NEEDS_MCP} Install it and try again.") from error
    with invocation.open(background=True) as memory:
        serve(memory)
