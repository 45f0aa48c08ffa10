"""One module for each host. A host's name is its module's, with hyphens."""

import re
from importlib import import_module
from importlib.util import find_spec

from afterword import InputError
from afterword.integrations._hooks.host import Host


def host_names() -> list[str]:
    from pkgutil import iter_modules

    return [module.name.replace("_", "-") for module in iter_modules(__path__)]


def load_host(name: str) -> Host:
    """Only this host's module is imported, so a hook starts no slower for each host that is added."""
    module = f"{__name__}.{name.replace('-', '_')}"
    if not (re.fullmatch("[a-z][a-z-]*", name) and find_spec(module)):
        raise InputError(f"name the host, as in `afterword hook codex`. The hosts are: {', '.join(host_names())}.")
    host: Host = import_module(module).HOST
    return host
