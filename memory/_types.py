"""The values that cross the public interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

Budget = Literal["low", "mid", "high"]
# Who wrote a prompt. Only "user", which means that the user typed it, can make a rule.
Origin = Literal["user", "pasted", "host", "agent", "script", "tool"]
EventName = Literal["recall", "reflect", "write", "delivery", "model_call", "forget", "erase"]
IdKind = Literal["entry", "session", "any"]
Trigger = Literal["start", "subagent", "prompt", "error", "file"]
ChangeKind = Literal["learned", "replaced", "dropped", "failed"]
MetadataValue = str | int | float | bool
# What a caller attaches to a memory, to filter by later.
Metadata = Mapping[str, MetadataValue]
# Called with what is being done, how much of it is done, and the total. The total is 0 if it is not known.
Progress = Callable[[str, int, int], None]


def local_time(at: datetime) -> datetime:
    """Hosts and servers write UTC wherever the user is. Any other offset is the user's own, and is kept."""
    return at if at.utcoffset() else at.astimezone()


def _localise(value: object) -> None:
    """Whichever backend made the value, its day is the user's."""
    vars(value).update({name: local_time(each) for name, each in vars(value).items() if isinstance(each, datetime)})


@dataclass(frozen=True)
class Item:
    """Something to remember. With a `speaker` or a `session` it is a turn of a conversation; otherwise a note."""

    text: str
    speaker: str | None = None
    at: datetime | None = None
    session: str | None = None
    ref: str | None = None
    metadata: Metadata = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Hit:
    """One recalled item, or one passage of a long one. Scores compare only within one result."""

    id: str
    text: str
    ref: str | None = None
    speaker: str | None = None
    at: datetime | None = None
    session: str | None = None
    score: float = 0.0
    superseded: bool = False
    metadata: Metadata = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        _localise(self)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One stored memory, whole.

    `kind` is "turn" for a message, "note" for a saved note, and "global" for one that was saved for every project.
    A "commit" has its author as `speaker` and its hash as `ref`. A "team" note has its file as `ref`.
    A note that was made from a session has the kind of what it says, such as "rule" or "decision".
    Only `Memory.get` gives a "tool" call, whose text has its commands, files and commit messages, or a "line"
    of the briefing that stands for no note. It also fills `before` and `after` with the messages around the entry, and
    `sources` with what a note was made from.
    """

    id: str
    kind: str
    text: str
    ref: str | None = None
    speaker: str | None = None
    at: datetime
    session: str | None = None
    superseded: bool = False
    metadata: Metadata = field(default_factory=dict, hash=False)
    before: tuple["Entry", ...] = ()
    after: tuple["Entry", ...] = ()
    sources: tuple["Entry", ...] = ()

    def __post_init__(self) -> None:
        _localise(self)


@dataclass(frozen=True, kw_only=True)
class SessionInfo:
    """One stored session. `title` is the host's, or else the start of the opening request.

    `transcript` is the file that it was read from on this machine, and `resume` is the shell command that takes it up
    again in its host. What is not known is None.
    """

    id: str
    title: str = ""
    started_at: datetime
    last_at: datetime
    messages: int
    host: str | None = None
    branch: str | None = None
    transcript: Path | None = None
    resume: str | None = None

    def __post_init__(self) -> None:
        _localise(self)


@dataclass(frozen=True)
class BriefingLine:
    """A line that a new session is told, or one that was left out. `reason` says why, in a sentence.

    `ids` are its own, if it stands for no note, and those of the memories or the session that it was made from.
    """

    heading: str
    text: str
    ids: tuple[str, ...]
    reason: str
    is_shown: bool


@dataclass(frozen=True)
class Injection:
    """A hit or a whole briefing that a session was given, as it was then, without what has since been forgotten."""

    at: datetime
    trigger: Trigger
    reason: str
    text: str
    ids: tuple[str, ...]

    def __post_init__(self) -> None:
        _localise(self)


@dataclass(frozen=True)
class Change:
    """A note or a lesson that was learned, replaced or dropped, or a failure that an earlier session had met.

    What the user removed has no `text`. For a failure, `text` is the command and `detail` is its error.
    """

    kind: ChangeKind
    at: datetime
    id: str
    text: str
    detail: str
    session: str | None

    def __post_init__(self) -> None:
        _localise(self)


@dataclass(frozen=True)
class TeamNote:
    """A file under `.afterword/notes/`. Its `id` comes from its content, so an edit gives it another.

    Until it is accepted, its text is a stranger's: show it to the user, and never to a model.
    """

    id: str
    path: Path
    text: str
    author: str | None
    at: datetime | None
    reason: str | None
    state: Literal["waiting", "accepted", "rejected", "invalid"]
    problem: str | None = None

    def __post_init__(self) -> None:
        _localise(self)


@dataclass(frozen=True)
class Answer:
    """What `reflect` concluded, and the evidence. `[1]` in the text is `sources[0]`."""

    text: str
    sources: list[Hit] = field(default_factory=list)


@dataclass(frozen=True)
class Tool:
    """A tool to offer the model. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]

    def for_openai(self) -> dict[str, Any]:
        """This tool as an entry of `tools` in a Chat Completions request."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def for_anthropic(self) -> dict[str, Any]:
        """This tool as an entry of `tools` in a Messages request."""
        return {"name": self.name, "description": self.description, "input_schema": self.parameters}


@dataclass(frozen=True)
class Turn:
    """What memory adds to one model request.

    `degraded` means that memory was late or failed, so something is missing. If it was missing from the system prompt,
    it comes in the `context` of the first later turn for which it is ready. `hits` are the memories that were
    recalled for this turn, for showing or logging. The model is told them already.
    """

    system_prompt: str = ""
    context: str = ""
    tools: list[Tool] = field(default_factory=list)
    degraded: bool = False
    hits: list[Hit] = field(default_factory=list, compare=False)


@dataclass(frozen=True, kw_only=True)
class Status:
    """The state of memory. `str()` of it is a report for people.

    `queued` counts the writes that are on disk but not yet delivered, with those of the project's users. `held` counts
    those of them that wait for their session to have more turns.
    `details` is the backend's own report, and its keys may change.
    """

    backend: str
    scope: str
    healthy: bool = True
    queued: int = 0
    held: int = 0
    set_aside: list[str] = field(default_factory=list)
    last_success: datetime | None = None
    last_error: str | None = None
    warnings: list[str] = field(default_factory=list)
    details: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = status_rows(self)
        width = max(len(label) for label, _ in rows) + 2
        return "\n".join(label.ljust(width) + value.replace("\n", "\n" + " " * width) for label, value in rows)


def status_rows(status: Status) -> list[tuple[str, str]]:
    return [
        ("backend", status.backend if status.healthy else f"{status.backend} (not working)"),
        ("scope", status.scope),
        *status.details.items(),
        ("queue", f"{status.queued} waiting" + (f", {status.held} until the next retain" if status.held else "")),
        *(("set aside", reason) for reason in status.set_aside),
        ("last success", f"{status.last_success:%Y-%m-%d %H:%M:%S %Z}" if status.last_success else "none"),
        ("last error", status.last_error or "none"),
        *(("warning", warning) for warning in status.warnings),
    ]


@dataclass(frozen=True, kw_only=True)
class Event:
    """One finished operation, for operators. It never holds a memory, a query or a prompt.

    `count` is the number of hits or of records. `automatic` marks a recall or a write that was part of a turn.
    `error` is the name of the exception's class, or "Skipped" for a recall that was not tried after a failure.
    """

    name: EventName
    backend: str
    project: str
    user: str | None
    started_at: datetime
    seconds: float
    count: int = 0
    automatic: bool = False
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Project:
    """One project that has memories. `messages` and `notes` are None if the backend could not be asked.

    `last_used` is the time of its newest memory. If it `is_gone`, `folder` is where it was last. One that `is_named`
    has no folder, and any other may have one that is not known yet.
    """

    key: str
    name: str
    messages: int | None = None
    notes: int | None = None
    last_used: datetime | None = None
    folder: Path | None = None
    is_gone: bool = False
    is_excluded: bool = False
    is_named: bool = False

    def __post_init__(self) -> None:
        _localise(self)


@dataclass(frozen=True)
class Check:
    """One finding of `Memory.check`. The `detail` of a fault says how to fix it."""

    name: str
    verdict: Literal["ok", "warning", "fault"]
    detail: str


@dataclass(frozen=True, kw_only=True)
class CostEstimate:
    """What a consolidation would send to a language model, here or on a server. `daily_limit` is in calls."""

    model: str
    who_pays: Callable[[], str]  # This is a function because finding out may mean running the model's program.
    sessions: int
    calls: int
    characters: int
    may_cost_money: bool = True
    daily_limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class SessionResult:
    """What a consolidation did with one transcript, the `source`. A `digest` is the file that sums its session up."""

    status: Literal["digested", "unchanged", "pending", "empty", "retained", "skipped"]
    source: Path | None = None
    session: str | None = None
    project: str | None = None
    digest: Path | None = None
    engine: str | None = None
    detail: str = ""


@dataclass(kw_only=True)
class ConsolidationReport:
    """`summaries` are the files that hold the briefings. `problems` say why the model could not rewrite one."""

    sessions: list[SessionResult] = field(default_factory=list)
    summaries: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    model: str | None = None
    model_calls: int = 0
