"""Marks: the server's record of each forget, erasure and correction, by which every machine judges what it meets.

A mark is an inactive directive. Those are written at once, cost no model call, and reach no recall or
reflect. A user's marks are in the bank without the user's name, under a hash of it, so they outlast the user's bank.
They hold ids, hashes and times, and no text of a memory.
"""

import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from afterword._errors import UnavailableError
from afterword._records import Record, replaced_by
from afterword._scope import Scope
from afterword._system.cached import cached_property
from afterword._text.strings import fingerprint, parse_time
from afterword.backends.hindsight.client import Client, ForbiddenError
from afterword.backends.hindsight.documents import Document, metadata_tags
from afterword.backends.hindsight.settings import user_suffix

log = logging.getLogger("afterword.hindsight")

_NAME, _USER_TAG, _REMOVAL_TAG = "afterword", "afterword:user:", "afterword:removal"
_PENDING_TAG = "afterword:pending"  # on a removal or a write, until all that it removes is gone
_FIRST_PAGE = 10
_SECRETS_SECONDS = 6 * 3600
LOCK_SECONDS = 60  # after which its holder is taken to have died
_LOCK_WAIT_SECONDS, _LOCK_POLL_SECONDS = 10, 0.1
REMOVALS = ("forget", "clear", "erase")


@dataclass(frozen=True, kw_only=True)
class Mark:
    """A `lock` stands while a bank is being deleted, and a `model` while a mental model is being made again.

    A `write` stands while held messages are being extracted, so that their old copies go even if the machine does.
    `secrets` has what a machine has `masked` in a session, for the machine that gets its next turn.
    """

    id: str
    kind: Literal["forget", "clear", "erase", "replace", "lock", "model", "write", "secrets"]
    at: float
    #: The keys of the projects that it holds in. With none, it holds in all.
    projects: Sequence[str] = ()
    ids: Sequence[str] = ()
    #: Those of the `ids` that are of global notes, and so concern other projects too.
    global_ids: Sequence[str] = ()
    sessions: Sequence[str] = ()
    before: float | None = None
    where: Sequence[str] = ()  # as `metadata_tags`
    #: The sessions that lose a message, and with it their title.
    titles: Sequence[str] = ()
    #: By id, the times of records that were stored already, but dated later by a clock that is ahead.
    ahead: Mapping[str, float] = field(default_factory=dict)
    successor: str = ""
    model: Mapping[str, Any] = field(default_factory=dict)
    masked: Mapping[str, str] = field(default_factory=dict)  # by session

    @cached_property
    def _ids(self) -> frozenset[str]:
        return frozenset(self.ids)

    def holds_in(self, projects: Collection[str]) -> bool:
        """A global note may belong to no project."""
        return not (self.projects and projects) or any(key in projects for key in self.projects)

    def selects(self, record: Record, projects: Collection[str]) -> bool:
        """Whatever its time."""
        is_old = self.before is None or record.at.timestamp() < self.before
        is_derived = not self._ids.isdisjoint(record.details.get("sources", ()))
        if record.id in self._ids and is_old:  # A note that was saved again has the same id.
            return record.everywhere or self.holds_in(projects)
        if not self.holds_in(projects):
            return False
        if self.kind == "erase":  # A global note of no project may be another app's, so it goes only by its id.
            return bool(projects or not self.projects)
        if self.kind == "clear":
            return not record.everywhere
        if record.session in self.sessions or is_derived:
            return True
        is_filter = bool(projects and (self.where or self.before))
        return is_filter and is_old and set(self.where) <= set(metadata_tags(record.metadata))

    def removes(self, record: Record, asked_at: float, projects: Collection[str]) -> bool:
        return asked_at <= self.ahead.get(record.id, self.at) and self.selects(record, projects)

    def removed_from(self, document: Document) -> list[Record]:
        times = zip(document.records, document.asked_at, strict=True) if document.is_ours else ()
        return [record for record, at in times if self.removes(record, at, document.projects)]


_FIELDS = {each.name for each in fields(Mark)}


class Marks:
    """The marks of one user, or of no user, at one moment."""

    def __init__(self, marks: Iterable[Mark] = ()) -> None:
        self.all = sorted({mark.id: mark for mark in marks}.values(), key=lambda mark: mark.at)
        self._by_id: defaultdict[str, list[Mark]] = defaultdict(list)
        self._by_session: defaultdict[str | None, list[Mark]] = defaultdict(list)
        self._wide = [each for each in self.all if each.kind in ("clear", "erase") or each.where or each.before]
        for mark in self.all:
            for id in mark.ids:
                self._by_id[id].append(mark)
            for session in {*mark.sessions, *mark.titles}:
                self._by_session[session].append(mark)

    def get(self, id: str) -> Mark | None:
        return next((mark for mark in self.all if mark.id == id), None)

    def removing(self, record: Record, asked_at: float, projects: Collection[str]) -> Mark | None:
        named = (mark for id in (record.id, *record.details.get("sources", ())) for mark in self._by_id.get(id, ()))
        marks = (*self._wide, *self._by_session.get(record.session, ()), *named)
        return next(
            (each for each in marks if each.kind in REMOVALS and each.removes(record, asked_at, projects)), None
        )

    def live(self, document: Document) -> list[Record]:
        """What is left of its records. Another client's document is removed only by the forget that finds it."""
        if not (document.is_ours and self.all):
            return list(document.records)
        return [
            self._without_attached(record, asked_at, document.projects)
            for record, asked_at in zip(document.records, document.asked_at, strict=True)
            if not self.removing(record, asked_at, document.projects)
        ]

    def marked(self, record: Record, document: Document) -> Record:
        """The record, with `superseded_by` if a note has replaced it. A note that was saved again since is current."""
        said_at = min(record.at.timestamp(), *document.asked_at) if record.kind == "note" and document.is_ours else 0
        id, seen = record.id, set()
        while id not in seen and (mark := self._latest("replace", id, said_at, document.projects)):
            if not self._latest("forget", mark.successor, mark.at, document.projects):
                return replace(record, details={**record.details, "superseded_by": mark.successor})
            seen.add(id)
            id, said_at = mark.successor, mark.at  # What replaced the forgotten note outdates this one too.
        return record

    def _latest(self, kind: str, id: str, since: float, projects: Collection[str]) -> Mark | None:
        marks = reversed(self._by_id.get(id, ()))
        return next(
            (each for each in marks if each.kind == kind and each.at >= since and each.holds_in(projects)), None
        )

    def _without_attached(self, message: Record, asked_at: float, projects: Collection[str]) -> Record:
        """A carried message has notes and its session's title attached, which may repeat what has been forgotten."""
        if not message.details.get("attached"):
            return message
        of_session = self._by_session.get(message.session, ())
        hides_title = any(each.at >= asked_at and each.holds_in(projects) for each in of_session)
        kept = []
        for each in message.details["attached"]:
            facts = each.get("details") or {}
            if hides_title and each["kind"] == "session" and facts.keys() & {"title", "branch"}:
                facts = {name: value for name, value in facts.items() if name not in ("title", "branch")}
                kept.append({**each, "details": facts | {"hide_title": True}})
            elif each["kind"] != "note" or not any(
                self._latest("forget", id, asked_at, projects) for id in (each["id"], *facts.get("sources", ()))
            ):
                kept.append(each)
        details = {name: value for name, value in {**message.details, "attached": kept}.items() if value}
        return replace(message, details=details)


class Pending(NamedTuple):
    mark: Mark
    user_hash: str
    directive: str
    tags: Sequence[str]


class Ledger:
    """Reads and writes the marks of one user, or of no user."""

    def __init__(self, client: Client, scope: Scope, timeout_ms: float) -> None:
        self._client, self._timeout_ms = client, timeout_ms
        self._bank, self._tag = client.bank.id.removesuffix(user_suffix(scope)), f"{_USER_TAG}{scope.user_hash}"
        self._removal_tags = [self._tag, _REMOVAL_TAG] if scope.user else [self._tag]
        self._last: tuple[object, dict[str, Mark], Marks] | None = None  # what the first page was, and what it led to
        self._refused: list[Mark] = []

    @property
    def latest(self) -> Marks:
        """As they were last read."""
        return self._last[2] if self._last else self.read()

    def read(self) -> Marks:
        """One request, unless there are many and they have changed."""
        params, page = _listing(self._tag), None
        with suppress(ForbiddenError):
            first_page = params | {"limit": _FIRST_PAGE}
            page = self._client.request_if_found(
                "GET", "directives", params=first_page, bank=self._bank, timeout_ms=self._timeout_ms
            )
        items, total = (page or {}).get("items") or [], (page or {}).get("total", 0)
        signature, last = (total, [each.get("id") for each in items], len(self._refused)), self._last
        if not last or last[0] != signature:
            if total > len(items):
                items = self._client.pages("directives", params=params, bank=self._bank)
            stored = {
                each["id"]: mark for each in items if self._tag in each.get("tags", ()) and (mark := _parse(each))
            }
            last = self._last = signature, stored, Marks([*stored.values(), *self._refused])
        return last[2]

    def settled(self) -> Marks:
        """Read them, once no bank is being deleted. Until then, that a document is stored does not mean it stays."""
        give_up = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            marks = self.read()
            if not any(each.kind == "lock" and time.time() < each.at + LOCK_SECONDS for each in marks.all):
                return marks
            if time.monotonic() > give_up:
                raise UnavailableError("Another machine is erasing the same user on Hindsight. It will be tried again.")
            time.sleep(_LOCK_POLL_SECONDS)

    def add(self, mark: Mark) -> None:
        try:
            self._create(mark, [*self._removal_tags, _PENDING_TAG] if mark.kind in REMOVALS else [self._tag])
        except ForbiddenError:
            self._refused.append(mark)
            log.warning(
                "This key may not add directives to the bank %s, so other machines are not told of this change. "
                "They may go on showing what it removed or replaced, or store that again.",
                self._bank,
            )

    @contextmanager
    def pending_write(self, projects: Sequence[str]) -> Iterator[None]:
        """Unless the block ends well, its mark stays, and some machine will sweep the user's documents."""
        directive = None
        with suppress(ForbiddenError):
            mark = Mark(id=os.urandom(8).hex(), kind="write", at=time.time(), projects=projects)
            directive = self._create(mark, [self._tag, _PENDING_TAG]).get("id")
        yield
        if directive:
            with suppress(ForbiddenError):
                self.delete(directive)

    def add_corrections(self, notes: Iterable[tuple[Record, float, Collection[str]]]) -> Marks:
        """Add a mark for each that replaces anything. Each comes with when it was asked for, and with its projects."""
        marks, is_changed = self.latest, False
        for note, asked_at, projects in notes:
            at = min(asked_at, note.at.timestamp())  # That of an import or a carry may have been undone since.
            if (olds := replaced_by(note)) and not marks.get(id := fingerprint(note.id, at)):
                self.add(Mark(id=id, kind="replace", at=at, projects=sorted(projects), ids=olds, successor=note.id))
                is_changed = True
        return self.read() if is_changed else marks

    def add_masked(self, session: str, masked: str, at: float, projects: Sequence[str]) -> None:
        """It takes the place of the session's earlier one. Those of sessions that have long been idle go too."""
        earlier = [each for each in self.read().all if each.kind == "secrets" and each.at < at]
        self.add(Mark(id=fingerprint(session, at), kind="secrets", at=at, projects=projects, masked={session: masked}))
        self.drop({each.id for each in earlier if session in each.masked or each.at < at - _SECRETS_SECONDS})

    def finish(self, mark: Mark) -> None:
        self.read()
        for directive, each in self._last[1].items() if self._last else ():
            if each.id == mark.id:
                self.clear_pending(directive, self._removal_tags)

    def clear_pending(self, directive: str, tags: Iterable[str]) -> None:
        with suppress(ForbiddenError):
            body = {"tags": [tag for tag in tags if tag != _PENDING_TAG]}
            self._client.request_if_found("PATCH", "directives", directive, json=body, bank=self._bank)

    def pending(self, before: float) -> Iterator[Pending]:
        """The removals and writes of any user that were begun before then, and are not finished."""
        for each, user, at in self._tagged(_PENDING_TAG):
            if at < before and (mark := _parse(each)):
                yield Pending(mark, user, each["id"], each["tags"])

    def drop(self, ids: Collection[str]) -> None:
        if not ids:
            return
        self._refused = [mark for mark in self._refused if mark.id not in ids]
        self.read()
        for directive, mark in self._last[1].items() if self._last else ():
            if mark.id in ids:
                self.delete(directive)

    def delete(self, directive: str) -> None:
        self._client.request_if_found("DELETE", "directives", directive, bank=self._bank)

    def users_with_removals(self, since: float) -> set[str]:
        return {user for _, user, _ in takewhile(lambda each: each[2] >= since, self._tagged(_REMOVAL_TAG))}

    def _create(self, mark: Mark, tags: Sequence[str]) -> dict[str, Any]:
        content = json.dumps({name: value for name, value in asdict(mark).items() if value}, separators=(",", ":"))
        body = {"name": _NAME, "content": content, "is_active": False, "tags": tags}
        with suppress(ForbiddenError):
            if not (self._last and self._last[1]):  # The server does not create a bank for a directive.
                self._client.request("PUT", json={}, bank=self._bank)
        return self._client.request("POST", "directives", json=body, bank=self._bank)

    def _tagged(self, tag: str) -> Iterator[tuple[dict[str, Any], str, float]]:
        """The directives of any user, the newest first, each with the user's hash and the server's time of it."""
        with suppress(ForbiddenError):
            for each in self._client.pages("directives", params=_listing(tag), bank=self._bank):
                users = [name.removeprefix(_USER_TAG) for name in each.get("tags", ()) if name.startswith(_USER_TAG)]
                if users and tag in each["tags"] and (at := parse_time(each.get("created_at"))):
                    yield each, users[0], at.timestamp()


def _listing(tag: str) -> dict[str, Any]:
    """The server adds the bank's untagged directives to any listing."""
    return {"tags": [tag], "active_only": False}


def _parse(directive: Mapping[str, Any]) -> Mark | None:
    """A field from a later release is passed over, and so is a directive that someone has edited into nonsense."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        return Mark(**{name: value for name, value in json.loads(directive["content"]).items() if name in _FIELDS})
    return None
