"""A way into an excluded project, for the calls that manage memory: forgetting, and listing projects."""

from collections.abc import Iterator
from contextlib import contextmanager

from afterword._runtime.root import RootRuntime
from afterword._runtime.runtime import Runtime
from afterword._scope import Scope


class _ManagingRuntime(RootRuntime):
    """It takes its scope as given, and is on wherever a backend is chosen. It captures and delivers nothing unasked."""

    follows_folder = False


@contextmanager
def runtime_for(runtime: Runtime, scope: Scope) -> Iterator[Runtime]:
    """A runtime like the given one, but for any project, whether or not that is excluded or has a folder."""
    backend = runtime.live_handle().settings.memory.backend
    options = runtime.options._replace(background=False, model_function=None)  # Closing would cancel its calls.
    other = _ManagingRuntime(options, scope, backend)
    try:
        yield other
    finally:
        other.close()
