"""The command `ui`, which serves the viewer."""

import sys
import threading
from contextlib import closing
from pathlib import Path

import click

from afterword._hosts import HOST_NAMES
from afterword.cli import output
from afterword.cli.invocation import Invocation, command


@command("ui", "ui --port 8420 --no-browser")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Listen on this port, and not on a free one."
)
@click.option("--no-browser", is_flag=True, help="Only print the link.")
def ui(invocation: Invocation, port: int, no_browser: bool) -> None:
    """See and mend memory in your browser.

    It shows what agents are told and why, to this machine only. The link that it prints signs one browser in.
    """
    import webbrowser

    from afterword.viewer.guard import Access
    from afterword.viewer.server import listen, server_for
    from afterword.viewer.workspace import Workspace

    workspace = Workspace(
        folder=invocation.project or Path.cwd(),
        name=invocation.project_name,
        config=invocation.config,
        user=invocation.user,
        backend=invocation.backend,
        hosts=HOST_NAMES,
    )
    with closing(workspace), listen(port) as listener:
        access = Access(listener.getsockname()[1])
        server = server_for(workspace, access)
        if invocation.json:
            output.as_json({"url": access.new_link()})
        else:
            output.result(access.new_link())
        sys.stdout.flush()
        output.remark("That link signs one browser in. Press Ctrl-C to stop the viewer.")
        if not no_browser:  # It gets a link of its own, in case it is not the browser that the user wants.
            threading.Thread(target=webbrowser.open, args=[access.new_link()], daemon=True).start()
        server.run([listener])
