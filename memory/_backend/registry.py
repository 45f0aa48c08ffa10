"""Find a backend by name. The built-in ones register by entry point, as a third party's do."""

from functools import cache

from afterword._backend.contract import Backend
from afterword._errors import ConfigError

ENTRY_POINT_GROUP = "afterword.backends"


def installed_backends() -> dict[str, str]:
    """Each backend's name, with its class as `module:name`."""
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}


def locate_backend(name: str, origin: str) -> str:
    known = installed_backends()
    if name not in known:
        raise ConfigError(f"{origin}: there is no backend named {name!r}. Choose one of: {', '.join(sorted(known))}.")
    return known[name]


@cache
def load_backend(location: str) -> type[Backend]:
    from importlib import import_module

    module, _, attribute = location.partition(":")
    try:
        backend = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"The backend {location} does not load: {error}. Reinstall its package.") from error
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise ConfigError(f"The entry point {location} must name a subclass of afterword.Backend.")
    return backend
