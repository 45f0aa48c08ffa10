"""The backend contract: what a backend must implement, and what it may.

Queueing, retries, redaction, prompt text and tools are all done by the core, so a backend only stores and searches.
docs/backends.md is the guide to writing one.
"""

import logging
import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from afterword._backend.commits import CommitChanges, KnownCommit
from afterword._backend.entries import sessions_in, with_messages_around
from afterword._records import Kind, Listing, Query, Record, Selector, is_note, record_to_entry
from afterword._scope import Scope
from afterword._text.render import evidence_only
from afterword._text.sanitize import Sanitizer
from afterword._types import (
    Answer,
    BriefingLine,
    Change,
    Check,
    ConsolidationReport,
    CostEstimate,
    Entry,
    Hit,
    Progress,
    Project,
    SessionInfo,
)

log = logging.getLogger("afterword")

T = TypeVar("T")
DAY_MS = 86_400_000
_HITS_SEARCHED_FOR_NOTES = 20


class HostView(NamedTuple):
    """The coding agent that a briefing is for. `instructions` are the texts that it loads by itself."""

    name: str
    instructions: Mapping[Path, str]


@dataclass(frozen=True, kw_only=True)
class BackendContext:
    """All that a backend is opened with."""

    home: Path
    scope: Scope
    #: The backend's section of config.yml, as unchecked text. It is for a backend without a `settings_class`.
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: Set when the backend is reopened to take writes that were queued for an earlier address.
    address: Mapping[str, Any] | None = None
    #: An instance of the backend's `settings_class`.
    settings: Any = None
    #: Where each setting was set, such as `{"hindsight.bankId": "config.yml:4"}`, for use in error messages.
    origins: Mapping[str, str] = field(default_factory=dict)
    #: The values of the secret settings, for redacting text that did not come from the core.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    # These four are for the built-in backends. The folder is in the project's checkout, if it has one here.
    _sanitizer: Sanitizer = field(default_factory=Sanitizer, repr=False)
    _folder: Path | None = None
    _host: Callable[[], HostView | None] = lambda: None
    _on_edit: Callable[[Collection[str]], None] = lambda ids: None  # given the notes that the user has edited away
    #: The function that was passed to `Memory.open` as `model`.
    model: Callable[[str], str] | None = None
    #: Turns false once the user turns memory off. A long call should ask before each step that sends text anywhere.
    is_on: Callable[[], bool] = lambda: True
    #: Make each call to a language model inside `with context.model_call():`, so that operators get an event for it.
    model_call: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(kw_only=True)
class MaintenanceRun:
    """One run of `update_summaries` or `update_index`. A consolidation passes the same run to each of its projects."""

    #: The user asked for this run, so no session should wait until it has ended or until a retry is due.
    is_explicit: bool = False
    use_model: bool = True
    #: These two are on the clock of `time.monotonic`.
    started: float = field(default_factory=time.monotonic)
    deadline: float = math.inf
    is_cancelled: Callable[[], bool] = lambda: False
    progress: Progress = lambda what, done, total: None
    #: The backend adds to this for each call that it makes to a language model.
    model_calls: int = 0
    #: The backend sets this, in seconds since the epoch, if it will have work then even without a new write.
    next_work_at: float | None = None

    @property
    def must_stop(self) -> bool:
        return time.monotonic() > self.deadline or self.is_cancelled()


@dataclass(frozen=True, kw_only=True)
class ParsedTranscript:
    """One transcript file, as redacted records."""

    path: Path
    #: Changes whenever the file does, or the way in which it is read. Empty if it is read for a hook.
    signature: str
    #: The project that the session is filed under.
    scope: Scope
    session: str
    records: Sequence[Record] = ()
    #: The title, host, branch and so on, as in the `details` of a `session` record.
    facts: Mapping[str, Any] = field(default_factory=dict)
    reset_at: datetime | None = None
    #: If the session is a fork: the session that it was forked from, and the records that it copied. Each of those
    #: names the session that it is to be stored under.
    parent: str | None = None
    inherited: Sequence[Record] = ()
    #: The ids of the messages that the user undid. One that is merely missing from `records` must stay stored.
    withdrawn: Sequence[str] = ()


class Backend(ABC):
    """A place to keep memories. Implement `retain`, `recall`, `forget` and `export`; all the rest has a default.

    Methods are called from several threads. Raise `UnavailableError` for a fault that may pass, and `RejectedError`
    for content that will never be accepted. The constructor must stay off the network, and raises `ConfigError` for
    bad settings.
    """

    #: A dataclass of this backend's settings. The core fills it in, checks it, and passes it as `context.settings`.
    settings_class: ClassVar[type[Any] | None] = None
    #: The section of config.yml that holds those settings, if it is not named after the backend.
    settings_section: ClassVar[str | None] = None
    #: False makes the core treat memory as off: it queues nothing, offers no tools and creates no files.
    stores_memories: ClassVar[bool] = True
    #: True if `retain` is quick and needs no network. The core then delivers queued writes before every read.
    runs_in_process: ClassVar[bool] = False
    #: The kinds of record that `retain` is given. The core drops the others.
    record_kinds: ClassVar[frozenset[Kind]] = frozenset({"note", "turn"})
    #: True if the backend itself marks a note as superseded when a later one has its id in `details["replaces"]`.
    tracks_replacements: ClassVar[bool] = False
    #: True if the backend keeps each record's `metadata`, and `recall` obeys `query.where`.
    filters_by_metadata: ClassVar[bool] = False
    #: Which of `query.file`, `query.branch` and `query.speaker` its `recall` obeys. With one, the text may be empty.
    query_filters: ClassVar[frozenset[str]] = frozenset()
    #: True to have `update_summaries` and `update_index` called after writes, when the agent is quiet.
    needs_maintenance: ClassVar[bool] = False

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        #: Where writes go, as JSON without secrets. The core treats a change of address as a change of backend.
        self.address: Mapping[str, Any] = context.address or {}

    # Required

    @abstractmethod
    def retain(self, records: Sequence[Record]) -> None:
        """Return once the records are durable and findable. A record may be sent twice, and must be stored once."""

    @abstractmethod
    def recall(self, query: Query) -> list[Hit]:
        """The best hits first. An unrelated query should find none."""

    @abstractmethod
    def forget(self, selector: Selector) -> list[str]:
        """Remove what is selected, and return the ids that were there."""

    @abstractmethod
    def export(self) -> Iterator[Record]:
        """This project's records and the user's global notes. Each session's records must be in order."""

    # Optional: other ways to read

    def reflect(self, query: Query) -> Answer:
        """Answer a question from memory. The default lists what `recall` finds, best first."""
        return evidence_only(self.recall(query))

    def briefing(self) -> str:
        """What every new session should be told. The core puts it in a fence."""
        return ""

    def briefing_sources(self) -> dict[str, list[str]]:
        """For each line of the briefing that has any, the ids of the entries or sessions that it was made from."""
        return {}

    def _briefing_with_sources(self) -> tuple[str, dict[str, list[str]]]:
        """Sources may be given only with `_unsupported`, since a line that has any outlasts a forget. Not public."""
        return self.briefing(), {}

    def _briefing_lines(self, host: HostView | None) -> list[BriefingLine]:
        """The lines that are shown, in order, and those that were left out. This is not public."""
        lines, heading, sources = [], "", self.briefing_sources()
        for line in filter(str.strip, self.briefing().splitlines()):
            if re.match(r"#+ ", line):
                heading = line.lstrip("# ")
            else:
                text, reason = re.sub(r"^\s*[-*] ", "", line), "The backend wrote it, from what is stored there."
                lines.append(BriefingLine(heading, text, tuple(sources.get(line, ())), reason, True))
        return lines

    def _objections(self, texts: Mapping[str, datetime | None], host: HostView | None) -> dict[str, str]:
        """Why the checkout keeps any of these dated statements out of a briefing. This is not public."""
        return {}

    def _changes(self, listing: Listing) -> list[Change] | None:
        """At least the newest `limit`, in any order. None makes the core work them out. This is not public."""
        return None

    def _follow_edits(self) -> None:  # noqa: B027
        """Apply what the user has changed in the backend's own files. This is not public."""

    def _briefing_files(self) -> Sequence[Path]:
        """The files through which the briefing can change without a write or a forget.

        With none, that is unknown, and the briefing is never made ahead of a session. This is not public.
        """
        return ()

    def _remedies(self) -> Mapping[str, Sequence[Hit]]:
        """What got past each known error, by the error's cue. This is not public."""
        return {}

    def _file_notes(self, query: Query) -> Mapping[str, Sequence[Hit]]:
        """What bears on a task, by the path of each file that it is about, best first. This is not public."""
        return {}

    def list_entries(self, listing: Listing) -> list[Entry]:
        """One page of the messages and notes. The default reads them all from `export`."""
        return listing.page(map(record_to_entry, self.export()))

    def get_entry(self, id: str, context: int) -> Entry | None:
        """One entry, with up to `context` messages on each side of it. The default searches through `export`."""
        records = list(self.export())
        found = next((record for record in records if record.id == id), None)
        return with_messages_around(found, records, context) if found else None

    def list_sessions(self, listing: Listing) -> list[SessionInfo]:
        """One page of the sessions, newest first. The default works them out from `export`.

        Of the listing, `session`, `since`, `offset` and `limit` apply. The core adds `transcript` and `resume`.
        """
        return sessions_in(self.export(), listing, lambda message: message.text)

    def find_ids(self, start: str) -> dict[str, datetime]:
        """The ids of entries that begin with `start`, each with its time. The default searches through `export`."""
        return {record.id: record.at for record in self.export() if record.id.startswith(start)}

    def find_session_ids(self, start: str) -> dict[str, datetime]:
        """The same for the ids of sessions, each with the time of its last record."""
        return {each.session: each.at for each in self.export() if each.session and each.session.startswith(start)}

    def similar_notes(self, text: str, count: int) -> list[Hit]:
        """The notes that a new one with this text might replace. The default picks them from what `recall` finds."""
        hits = self.recall(Query(text=text, limit=_HITS_SEARCHED_FOR_NOTES, automatic=True))
        return [hit for hit in hits if is_note(hit) and not hit.superseded][:count]

    # Optional: forgetting in bulk

    def _forget_many(self, selectors: Sequence[Selector]) -> list[str]:
        """Remove what any of the selectors selects, and return the ids that were there.

        This is not part of the public contract. The built-in backends override it to pay their fixed costs once.
        """
        return [id for selector in selectors for id in self.forget(selector)]

    def _unsupported(self, lines: Mapping[int, tuple[str, Sequence[str]]]) -> list[int]:
        """After a forget: which of these texts, each made from those ids, may hold what went. This is private too.

        The core itself drops those that cite an id which `forget` returned.
        """
        return []

    def _hidden(self) -> dict[str, float]:
        """The ids of the notes that the user took out without forgetting them, with the times. This is private too."""
        return {}

    # For a built-in backend that has "commit" among its `record_kinds`. None of these is public.

    def _commits(self) -> Sequence[KnownCommit] | None:
        """Every commit that has been read. None means that the backend wants none."""
        return None

    def _save_commits(self, changes: CommitChanges) -> list[str]:
        """Returns the ids of the records that may have stopped being current."""
        return []

    def _drop_commits(self) -> bool:
        """Delete the stored commits without forgetting them, and return whether there were any."""
        return False

    def _commit_makers(self) -> Mapping[str, set[str]]:
        """The sessions whose stored tool calls made a commit, by the key of its subject."""
        return {}

    # Optional: whole projects

    def list_projects(self) -> Sequence[Project] | None:
        """The key, name, size and last use of each of this user's projects. None makes the core count with `export`."""
        return None

    def erase_project(self) -> None:
        """Remove the project's records, and any file or row that is kept for it. Global notes stay."""
        self.forget(Selector(project=True))

    # Optional: users

    def _users(self) -> list[str]:
        """Those who have anything in this project. The core adds those that it has written for. This is not public."""
        return []

    def erase_user(self) -> None:
        """Remove all that is kept of `context.scope.user`, in every project, and their id too.

        It is called for each of the user's known projects, and may be repeated. The default can only forget records.
        """
        self.forget(Selector(project=True))
        for record in list(self.export()):  # These are the global notes.
            self.forget(Selector(id=record.id))
        log.warning(
            "%s has no `erase_user`. The user's memories are forgotten, but it may still hold their id.",
            type(self).__name__,
        )

    # Optional: health and lifetime

    def status(self) -> dict[str, str]:
        """Facts to show in `afterword status`. Raise if the backend does not work."""
        return {}

    def check_health(self, repair: bool) -> list[Check]:
        """Slower checks, for `afterword doctor`. With `repair`, also mend what can be mended."""
        return []

    def import_dependencies(self) -> None:  # noqa: B027
        """Import now what the first write will need. A slow import on the delivery thread would stall the agent."""

    def stop_waiting(self) -> None:  # noqa: B027
        """The backend is about to be closed, so calls that are waiting for something slow should give up."""

    def close(self) -> None:  # noqa: B027
        """Release files and connections. This is called once no other method is running."""

    # Optional: for a backend that summarises sessions itself

    def save_transcript(self, transcript: ParsedTranscript) -> bool:
        """Make the stored session agree with its transcript. Return False to get its messages through `retain`."""
        return False

    def find_transcript(self, path: Path, signature: str) -> ParsedTranscript | None:
        """What `save_transcript` was given for this file, without records. None makes the core read the file again."""
        return None

    def estimate_cost(self, records: Sequence[Record]) -> CostEstimate | None:
        """What a language model would be sent to retain these records, and for an explicit `update_summaries`.

        `records` are those of the transcripts that `save_transcript` did not take. None means that no model is used.
        """
        return None

    def update_summaries(self, run: MaintenanceRun, sessions: Sequence[str]) -> ConsolidationReport:
        """Bring the briefing up to date with what is stored, and report on each of the named `sessions`."""
        return ConsolidationReport()

    def update_index(self, run: MaintenanceRun) -> bool:
        """Do the indexing that is too slow for `retain`. Return whether it is all done."""
        return True


def setting(default: T, env: str | None = None, **rules: object) -> T:
    """A dataclass field with metadata. The rules are `ge` and `le` for bounds, `url`, and `secret`."""
    return field(default=default, repr=not rules.get("secret"), metadata={"env": env, **rules})
