"""Memory on a Hindsight server, for teams and for many machines."""

from afterword.backends.hindsight.backend import HindsightBackend

__all__ = ["HindsightBackend"]
