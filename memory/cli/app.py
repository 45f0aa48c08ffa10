"""Assemble the commands, and turn errors into messages and exit codes."""

import io
import logging
import os
import sys
from contextlib import suppress

import click

from afterword import AfterwordError, ConfigError, InputError
from afterword.cli import browse, doctor, forget, hosts, memories, output, projects, setup, team, transfer, ui, use
from afterword.cli.invocation import explain, global_options

_EPILOG = """Exit codes: 0 done, 1 failed, 2 bad arguments, input or settings, 130 interrupted.

\b
Shell completion (or zsh_source, fish_source):
  eval "$(_AFTERWORD_COMPLETE=bash_source afterword)"

\b
To start, in your project:
  afterword setup
  afterword recall "why did we drop Redis?\""""


@click.group(epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="afterword")
@global_options
def app() -> None:
    """Long-term memory for AI agents."""


for module in (browse, doctor, forget, hosts, memories, projects, setup, team, transfer, ui, use):
    for member in vars(module).values():
        if isinstance(member, click.Command):
            member.short_help = (member.help or "").partition("\n")[0]  # Left to click, a long one would be cut.
            app.add_command(member)


def run_app() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    logging.getLogger("afterword").addHandler(_Warnings())
    sys.exit(_exit_code())


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed stderr must not fail the call that logged.
            output.remark(f"warning: {self.format(record)}")


def _exit_code() -> int:
    try:
        try:
            code = app.main(prog_name="afterword", standalone_mode=False)
        finally:
            output.progress.hide()
        sys.stdout.flush()
    except click.ClickException as error:
        message = io.StringIO()
        error.show(message)
        output.remark(message.getvalue().rstrip())
        return error.exit_code
    except (click.Abort, KeyboardInterrupt) as stop:
        is_interrupted = isinstance(stop, KeyboardInterrupt) or isinstance(stop.__cause__, KeyboardInterrupt)
        output.remark("Stopped. Finished work is kept." if is_interrupted else "Stopped.")
        return 130
    except AfterwordError as error:
        output.remark(f"error: {explain(error)}")
        return 2 if isinstance(error, ConfigError | InputError) else 1
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try to flush it again
        if not isinstance(error, BrokenPipeError):
            output.remark(f"error: {error.strerror}{f': {error.filename}' if error.filename else ''}.")
        return 1
    return code or 0
