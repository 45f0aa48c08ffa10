"""What each coding agent sends, takes and loads by itself. Each host has a module, named with underscores."""

from importlib import import_module

from afterword._errors import InputError
from afterword._hosts.host import Host

HOST_NAMES = ("claude-code", "codex", "copilot", "gemini")


def load_host(name: str) -> Host:
    """Only this host's module is imported, so a hook starts no slower for each host that is added."""
    if name not in HOST_NAMES:
        raise InputError(f"name the host, as in `afterword hook codex`. The hosts are: {', '.join(HOST_NAMES)}.")
    host: Host = import_module(f"{__name__}.{name.replace('-', '_')}").HOST
    return host
