"""Every error that Afterword raises on purpose.

AfterwordError
├── ConfigError          a setting is wrong
├── InputError           an argument or an input file is wrong
├── StorageError         the agent dir cannot be read or written
└── BackendError
    ├── UnavailableError     the same request may work later
    └── RejectedError        the same request will never work
"""


class AfterwordError(Exception):
    """The base of all Afterword's errors. The message names the cause and the fix."""


class ConfigError(AfterwordError):
    """A setting is wrong. The message names its file and line, or its variable."""


class InputError(AfterwordError, ValueError):
    """An argument or an input file is malformed, or past a stated limit."""


class StorageError(AfterwordError):
    """A file under the agent dir is locked, damaged, read-only, too new, or on a full disk."""


class BackendError(AfterwordError):
    """A backend could not do what it was asked."""


class UnavailableError(BackendError):
    """The backend cannot be used right now. Queued writes are kept and tried again.

    `retry_after` is the pause in seconds that the backend asked for. `needs_fix` means that waiting
    alone will not help, as with a wrong token, so `flush` gives up at once.
    """

    def __init__(self, message: str, *, retry_after: float | None = None, needs_fix: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.needs_fix = needs_fix


class RejectedError(BackendError):
    """The backend refused this content. A queued write is set aside, and the rest go on."""
