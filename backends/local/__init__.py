"""Memory on this machine, with no key and no server."""

from afterword.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
