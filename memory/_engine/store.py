"""outbox.db as a whole: its groups of tables, and the changes that span them."""

import json
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from afterword._backend.shared import Removal
from afterword._engine.briefings import Briefings
from afterword._engine.cues import Cued, Cues
from afterword._engine.destinations import Destination, Destinations
from afterword._engine.injections import InjectedLines
from afterword._engine.jobs import Jobs
from afterword._engine.messages import Messages
from afterword._engine.policy import Policy
from afterword._engine.reviews import Reviews
from afterword._engine.sessions import SavedPrompt, Sessions
from afterword._records import GROUP_PREFIX, Filter, Record, Selector, replaced_by
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._text.ids import is_hash, is_team_id, team_id
from afterword._text.strings import fingerprint
from afterword._types import Entry, Hit
from afterword.migrations.outbox import OUTBOX_SCHEMA

_NO_REQUEST = 0


class Store:
    """The state that all processes of an agent dir share. Making one creates no file."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.db = db = Database.shared(home / "outbox.db", OUTBOX_SCHEMA, lock_timeout=5)
        self.destinations = Destinations(db)
        self.jobs, self.policy, self.sessions, self.messages = (
            Jobs(db, self.destinations),
            Policy(db),
            Sessions(db),
            Messages(db),
        )
        self.briefings, self.cues = Briefings(db), Cues(db)
        self.injected_lines, self.reviews = InjectedLines(db), Reviews(db)

    @property
    def exists(self) -> bool:
        """False until memory is first turned on. Until then nothing is recorded, so that no file is created."""
        return self.db.is_in_memory or self.db.path.exists()

    def add_given(self, destination: Destination, records: Sequence[Record], settings: str) -> None:
        """Queue what a caller asked to have kept, even if it was once forgotten."""
        scope = destination.scope
        with self.db.transaction():
            self.policy.restore_ids(scope, (record.id for record in records))
            self.add_copied(destination, records, settings)

    def add_copied(self, destination: Destination, records: Sequence[Record], settings: str) -> None:
        """Queue records that have their ids already. A transcript that has the same messages will find them."""
        with self.db.transaction():
            for record in records:
                if record.kind == "note":
                    self._record_replacements(destination.scope, record)
                elif record.kind == "turn" and record.session:
                    self.messages.add_live(destination.scope, record, record.at.timestamp())
            self.jobs.add_writes(destination, records, settings, asked_at=time.time())

    def begin_forget(
        self, scope: Scope, selectors: Sequence[Selector], destinations: Iterable[Destination], *, replies: bool = False
    ) -> tuple[int, list[SavedPrompt]]:
        """Add the rule for the first selector, and have the destinations remove what all of them select.

        With `replies`, a prompt takes the replies to it along.
        Returns the request's number, and the user's saved system prompts, which have been taken out.
        """
        with self.db.transaction():
            request = self.policy.forget(scope, selectors[0])
            if replies:
                selectors = [*selectors, *(Selector(id=id) for id in self.jobs.queued_replies(scope, selectors[0].id))]
            self.record_removed(scope, self.jobs.withdraw(scope, selectors), request, selectors[0])
            payloads = {
                f"{request}.{number}": vars(each) | {"request": request, "replies": replies}
                for number, each in enumerate(selectors)
            }
            for destination in destinations:
                if destination.scope.id != scope.id:
                    self.jobs.withdraw(destination.scope, selectors)
                self.jobs.add(destination, "forget", payloads)
            if selectors[0].project:
                self.reviews.clear(scope)
            return request, self._drop_what_was_given(scope, selectors)

    def apply_removal(self, destination: Destination, removal: Removal) -> None:
        """Do here what another machine's forget or erasure has done there. Call it in a transaction.

        It may be long past, so it takes from a copy in another backend only what is older than itself.
        """
        scope, jobs, at = destination.scope, self.jobs, removal.at
        used = self.destinations.used(scope)
        copies = [each for each in used if each.scope.id == scope.id and each.backend != destination.backend]
        # A project is cleared on one backend only. With no user it may be a teammate's forget, which takes from a copy
        # only what was on the server too.
        filters = [
            Filter(id=each.id, session=each.session, before=min(at, getattr(each, "before", at)))
            for each in removal.selectors
            if each.id or (scope.user and not each.project)
        ]
        if removal.selectors:
            named = [each for each in removal.selectors if each.id]
            wide = [each for each in removal.selectors if not each.id]
            spans = [each for each in wide if scope.user or each.session]
            request = max(self.policy.forget(scope, selector, at) for selector in spans or [Filter()])
            self.record_removed(scope, [each.id for each in named if each.id], request, removal.selectors[0])
            self._drop_what_was_given(scope, wide or [Filter()])
            # Only the machine that forgot knows which groups of messages held them.
            given = self.injected_lines.all(scope).items()
            self.injected_lines.drop(n for n, line in given if any(id.startswith(GROUP_PREFIX) for id in line.ids))
        else:
            request, filters = _NO_REQUEST, [Filter(before=at)]
            self.policy.erase_in_project(scope, at)
            self.sessions.take_prompts(scope)
            self._delete_rows("scope = ?", scope.id)
            self._drop_carried(scope)
            if jobs.withdraw_until(destination, at):  # A killed process may have sent them, so the erase is repeated.
                jobs.add(destination, "erase", {removal.id: {"removal": removal.id}})
            if all(each.scope.id == scope.id for each in used):  # Erasing a copy takes the user's other projects too.
                for copy in [each for each in copies if (self.destinations.history(each)[0] or math.inf) <= at]:
                    jobs.add(copy, "erase", {"": {}})
                    copies.remove(copy)
            self.destinations.drop("key = ?", destination.key)
        for copy in copies if filters else ():
            payloads = {f"{removal.id}.{n}": vars(each) | {"request": request} for n, each in enumerate(filters)}
            jobs.add(copy, "forget", payloads)
        self.destinations.mark_applied(destination, removal)

    def drop_duplicates(self, scope: Scope, ids: Iterable[str], destinations: Iterable[Destination]) -> None:
        """Remove second copies. This adds no rule, which would make the first copy count as forgotten too."""
        if selectors := [Selector(id=id) for id in sorted(ids)]:
            with self.db.transaction():
                self.jobs.withdraw(scope, selectors)
                payloads = {f"copy {each.id}": vars(each) | {"request": _NO_REQUEST} for each in selectors}
                for destination in destinations:
                    self.jobs.add(destination, "forget", payloads)

    def record_removed(self, scope: Scope, ids: Sequence[str], request: int, selector: Selector) -> None:
        self.drop_copies(scope)
        if request == _NO_REQUEST:
            return
        with self.db.transaction() as db:
            self.policy.remove_ids(scope, ids, request, by_name=not selector.project)
            self.sessions.forget_injections(scope, ids)
            self.withdraw(scope, ids)
            query = "DELETE FROM replaced WHERE scope = ? AND new IN (SELECT value FROM json_each(?))"
            db.execute(query, (scope.id, json.dumps(ids)))

    def withdraw(self, scope: Scope, ids: Collection[str]) -> bool:
        """Delete the text that sessions were given from these memories, and reject the team notes shared from them.

        Returns whether there was any text. If there is nothing to do, it takes no lock.
        """
        shared = self.reviews.shared_from(scope, ids)
        lines = self.injected_lines.citing(scope, [*ids, *map(team_id, shared)])
        if lines or any(shared.values()):
            with self.db.transaction():
                self.injected_lines.drop(lines)
                self.reviews.reject(scope, shared)
                self.briefings.drop(scope, in_all_projects=True)
                self.cues.drop_ids(list(ids))
        return bool(lines)

    def begin_erase(
        self, scope: Scope, destinations: Iterable[Destination], spared: Collection[Destination], *, everywhere: bool
    ) -> None:
        """Delete every row of the user's, but for the destinations that have yet to erase them, and `spared` queues."""
        with self.db.transaction() as db:
            self.policy.erase(scope, self.sessions.with_prompts_of_user(scope))
            self.jobs.withdraw_user(scope, spared)
            db.execute("DELETE FROM said WHERE user_hash = ?", (scope.user_hash,))
            self._drop_carried(scope)
            self._delete_rows(of_user(scope))
            for destination in destinations:
                self.jobs.add(destination, "erase", {"": {"everywhere": everywhere}})
            self.destinations.drop(of_user(scope))

    def delete_project(self, cleared: Destination) -> None:
        """Delete the rows of a project that has been forgotten, but for those that keep its transcripts out."""
        scope = cleared.scope
        with self.db.transaction() as db:
            for table in self._tables_by_scope() - {"messages"}:
                db.execute(f"DELETE FROM {table} WHERE scope = ?", (scope.id,))
            self.destinations.drop("scope = ? AND (key = ? OR last_success IS NULL)", scope.id, cleared.key)

    def hand_over(self, source: Scope, target: Scope) -> None:
        """The source's transcripts will be filed under the target from now on."""
        with self.db.transaction() as db:
            self.policy.hand_over(source, target, target_last_used=self.destinations.last_write(target))
            db.execute("DELETE FROM routes")
            self.drop_copies()
            for table in self._tables_by_scope():
                db.execute(f"UPDATE OR IGNORE {table} SET scope = ? WHERE scope = ?", (target.id, source.id))
            # A saved system prompt lacks the target's briefing.
            db.execute("UPDATE sessions SET prompt = NULL, prompt_sources = NULL WHERE scope = ?", (target.id,))

    def save_cues(self, destination: Destination, session: str, find: Callable[[], Cued]) -> None:
        """Nothing is saved if there is a forget while `find` runs."""
        latest_forget, cued = self.policy.latest_forget(destination.scope), find()
        if cued or self.cues.get(destination, session):
            with self.db.transaction():
                if self.policy.latest_forget(destination.scope) == latest_forget:
                    self.cues.save(destination, session, cued)

    def drop_copies(self, scope: Scope | None = None) -> None:
        """Delete the text that was made ready for hooks, in all of the user's projects or else for everyone."""
        self.briefings.drop(scope, in_all_projects=True)
        self.cues.drop(scope)

    def replaced(self, scope: Scope, found: Sequence[Hit | Entry]) -> set[str]:
        """The ids of those that were replaced here, but for a note that another machine has saved again since."""
        query = "SELECT old, at FROM replaced WHERE scope = ? AND old IN (SELECT value FROM json_each(?))"
        times = dict(self.db.rows(query, scope.id, json.dumps([each.id for each in found])))
        newer = {each.id for each in found if each.at and times.get(each.id, 0) < each.at.timestamp() <= time.time()}
        return times.keys() - newer

    def replacements(self, scope: Scope) -> dict[str, str]:
        return dict(self.db.rows("SELECT old, new FROM replaced WHERE scope = ?", scope.id))

    def carried(self, route: str) -> set[str]:
        return {id for (id,) in self.db.rows("SELECT id FROM carried WHERE route = ?", route)}

    def mark_carried(self, route: str, ids: Iterable[str]) -> None:
        self.db.rows("REPLACE INTO carried SELECT ?, value FROM json_each(?)", route, json.dumps(list(ids)))

    def finish_carry(self, routes: Iterable[str]) -> None:
        self.db.rows("DELETE FROM carried WHERE route IN (SELECT value FROM json_each(?))", json.dumps(list(routes)))

    def claim_import_id(self, scope: Scope, id: str, text: str) -> bool:
        """False if an earlier import used this id for another text."""
        query = "INSERT INTO imported VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET id = id RETURNING text_hash"
        return bool(self.db.value(query, scope.id, id, fingerprint(text)) == fingerprint(text))

    def set_unknown_shapes(self, path: Path, host: str, counts: Mapping[str, int], reader_version: int) -> None:
        with self.db.transaction() as db:
            db.execute("DELETE FROM unknown_shapes WHERE reader_version < ?", (reader_version,))
            rows = [(fingerprint(path), shape, host, count, reader_version) for shape, count in counts.items()]
            db.executemany("REPLACE INTO unknown_shapes VALUES (?, ?, ?, ?, ?)", rows)

    def unknown_shapes(self) -> list[tuple[str, str, int]]:
        """Each host and shape with its count, the commonest first."""
        query = "SELECT host, shape, sum(count) AS total FROM unknown_shapes GROUP BY host, shape ORDER BY total DESC"
        return [(host, shape, total) for host, shape, total in self.db.rows(query)]

    def _record_replacements(self, scope: Scope, note: Record) -> None:
        """Record which notes replace which. A replaced note that is saved again is current again."""
        self.db.rows("DELETE FROM replaced WHERE scope = ? AND old = ?", scope.id, note.id)
        if olds := replaced_by(note):
            self.cues.drop_ids(olds)
            self.reviews.reject(scope, self.reviews.shared_from(scope, olds))
        for old, new in *((id, note.id) for id in olds), (note.id, note.details.get("superseded_by")):
            if old and new and old != new:
                self.db.rows("REPLACE INTO replaced VALUES (?, ?, ?, ?)", scope.id, old, new, time.time())

    def _drop_what_was_given(self, scope: Scope, selectors: Sequence[Selector]) -> list[SavedPrompt]:
        """Returns the user's saved system prompts, which have been taken out."""
        for selector in selectors:
            self.sessions.forget(scope, selector)
        # What a server made by itself, such as a mental model, names no source and may quote anything.
        self.injected_lines.drop(
            number
            for number, line in self.injected_lines.all(scope, in_all_projects=True).items()
            if not any(is_hash(id) or is_team_id(id) for id in line.ids)
        )
        self.drop_copies(scope)
        self._drop_carried(scope)
        if not scope.user:  # It may have been a note for all users.
            self.sessions.drop_prompts_of_users(scope)
        return self.sessions.take_prompts(scope)

    def _drop_carried(self, scope: Scope) -> None:
        """An interrupted carry of the user must start again, without what is forgotten now."""
        self.db.rows("DELETE FROM carried WHERE route GLOB ?", f"{scope.user_hash}/*")

    def _delete_rows(self, condition: str, *parameters: object) -> None:
        for table in self._tables_by_scope():
            self.db.rows(f"DELETE FROM {table} WHERE {condition}", *parameters)

    def _tables_by_scope(self) -> set[str]:
        return set(self.db.tables_with_column("scope")) - {"destinations", "rules"}
