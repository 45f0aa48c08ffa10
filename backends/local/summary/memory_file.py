"""Write MEMORY.md and memory_summary.md from the store, and notice when a person has edited MEMORY.md."""

import json
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from afterword._backend.contract import BackendContext, HostView
from afterword._errors import StorageError
from afterword._records import Selector
from afterword._repo import Repository
from afterword._scope import Scope
from afterword._system.files import decode, file_lock, file_version, storage_errors, write_atomically
from afterword._text.strings import fingerprint
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store, bulk
from afterword.backends.local.store.summaries import Edition
from afterword.backends.local.summary import markdown
from afterword.backends.local.summary.briefing import Briefing
from afterword.backends.local.summary.checkout import Checkout
from afterword.backends.local.summary.digests import Digests
from afterword.backends.local.summary.markdown import current_notes, without_equal_lines
from afterword.backends.local.summary.memory_edits import HEADER, LAST_LINE, Edit, line_key
from afterword.backends.local.summary.repository_evidence import RepositoryEvidence

log = logging.getLogger("afterword")

_SECONDS_FOR_GIT, SECONDS_FOR_GIT_IN_A_TURN = 10, 1
_COMMITS_SHOWN = 200
_QUICK_TO_PUBLISH = 1000  # With more notes than this, reading the briefing does not rewrite the files.


class MemoryFiles:
    """The files of one project. They change only under a lock that all processes share."""

    def __init__(self, store: Store, context: BackendContext) -> None:
        project, home = store.project, context.home
        self._settings: LocalSettings = context.settings
        self._user_folder = home / "users" / project.user_key if project.user else home
        self.folder = self._user_folder / "memories" / project.key
        self.summary_path, self.path = self.folder / "memory_summary.md", self.folder / "MEMORY.md"
        self._unread_path = self.folder / "MEMORY.unread.txt"
        self.digests = Digests(store, self.folder / "rollout_summaries", self._settings)
        self._store, self._context, self._sanitizer = store, context, context._sanitizer
        self._seen_version: tuple[int, ...] = ()
        self._is_about_code = markdown.PROFILES[self._settings.profile].is_about_code
        self._repository: tuple[Repository | None, object, float] = None, None, 0

    def follow_edits(self) -> None:
        """Apply any edit of MEMORY.md. This costs one `stat` if there is none, so it is done before every read."""
        if file_version(self.path) != self._seen_version:
            with self._locked():
                was_edited = self._read_edit()
            if was_edited:
                self.publish()
                self._publish_other_projects()

    def publish(self) -> set[str]:
        """Bring every file up to date, and return the sessions whose digests changed."""
        self.follow_edits()
        with self._locked():
            return self._write()[0]

    def briefing(self) -> tuple[str, dict[str, list[str]]]:
        """The briefing, with its headings one level lower so that they nest under the prompt's, and its sources."""
        self.follow_edits()
        host = self._context._host()
        # Rewriting a large MEMORY.md would keep a turn waiting. A hook leaves that to its worker.
        if not host and self._store.records.count("note") <= _QUICK_TO_PUBLISH:
            with self._locked():
                briefing = self._write(SECONDS_FOR_GIT_IN_A_TURN)[1]
        else:
            briefing = self.current_briefing(host, SECONDS_FOR_GIT_IN_A_TURN)
        return re.sub(r"^## ", "### ", briefing.render(), flags=re.M).rstrip(), briefing.sources()

    def briefing_inputs(self) -> list[Path]:
        return [self.path, self.summary_path, *self.checkout(self._context._host()).inputs()]

    def checkout(self, host: HostView | None = None, seconds: float = _SECONDS_FOR_GIT) -> Checkout:
        """Git's answers are kept until HEAD or a branch moves. Those that it was too slow for get more time, if any."""
        repository = Repository.at(self._context._folder if self._is_about_code else None, seconds)
        state = [file_version(path) for path in repository.state_files()] if repository else []
        known, known_state, known_seconds = self._repository
        if known and state == known_state and not (known.was_late and seconds > known_seconds):
            repository = known
        else:
            self._repository = repository, state, seconds
        return Checkout(repository, host.instructions if host else {})

    def evidence(self, checkout: Checkout) -> RepositoryEvidence:
        commits = [f"{each.at.date()} {each.subject}" for each in self._store.commits.latest(_COMMITS_SHOWN)]
        return RepositoryEvidence(checkout, self._sanitizer, commits)

    def of_project(self, project: Scope) -> "MemoryFiles":
        return MemoryFiles(Store(self._store.db, project), replace(self._context, _folder=None))

    def forget(self, selectors: Sequence[Selector]) -> list[str]:
        """Remove records from the store and from every file that shows them, and return their ids."""
        self.follow_edits()
        global_notes = self._store.records.count_global()
        with self._locked():
            ids = self.remove_lines([each.id for each in selectors if each.id]) + self._store.forget(selectors)
            if ids or any(selector.project for selector in selectors):
                _remove(self._unread_path)
        self.rewrite()
        if self._store.records.count_global() != global_notes:
            for project in bulk.other_projects(self._store):  # They list the same global notes.
                self.of_project(project).rewrite()
        return ids

    def remove_lines(self, ids: Sequence[str], *, in_favour_of: str | None = None) -> list[str]:
        return self.current_briefing().remove_lines(ids, in_favour_of) if ids else []

    def current_briefing(self, host: HostView | None = None, seconds: float = _SECONDS_FOR_GIT) -> Briefing:
        self.digests.update()
        return Briefing(self._store, self._settings, self.checkout(host, seconds), host.name if host else None)

    def rewrite(self) -> None:
        """Bring every file up to date after text was removed from the store, and leave no earlier copy of one."""
        self.publish()
        with self._locked():
            # An editor's backups, and a killed writer's scratch files. Vim's swap files hold unsaved work, and stay.
            for path in {*self.folder.rglob(".*.md.*"), *self.folder.rglob("*.md~")} - {*self.folder.rglob("*.sw?")}:
                _remove(path)
            if self._unread_path.exists():
                self._set_aside("")

    def erase_user(self) -> None:
        """Delete the user's rows and files. The locks keep a file that is being written from outlasting them."""
        assert self._store.project.user
        with ExitStack() as locks:
            for project in bulk.projects_of_user(self._store):
                locks.enter_context(self.of_project(project)._locked())
            bulk.delete_user(self._store)
            with storage_errors(self._user_folder), suppress(FileNotFoundError):
                shutil.rmtree(self._user_folder)

    def erase_project(self) -> None:
        with self._locked():
            bulk.delete_project(self._store)
            with storage_errors(self.folder), suppress(FileNotFoundError):
                shutil.rmtree(self.folder)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = self._context.home / "run" / f"memory-files-{fingerprint(self._store.scope)}.lock"
        with file_lock(lock, wait=60) as acquired:
            if not acquired:
                raise StorageError(f"Another process has been writing {self.path} for a minute. Try again.")
            yield

    def _publish_other_projects(self) -> None:
        """Show an edit of a global note in the user's other files."""
        for project in bulk.other_projects(self._store) if self._store.records.count_global() else []:
            try:
                self.of_project(project).publish()
            except StorageError as error:  # That project catches up when it is next used.
                log.warning("%s", error)

    def _write(self, seconds: float = _SECONDS_FOR_GIT) -> tuple[set[str], Briefing]:
        digested = self.digests.update()
        while not self._write_notes():
            self._read_edit()
            digested |= self.digests.update()
        briefing = Briefing(self._store, self._settings, self.checkout(None, seconds))
        if not (text := briefing.render()):
            _remove(self.summary_path)
        elif _read(self.summary_path) != (briefing.title + text).encode():
            write_atomically(self.summary_path, briefing.title + text)
        return digested, briefing

    def _write_notes(self) -> bool:
        """Write MEMORY.md if it is out of date. Return False, and leave it, if it has been saved since it was read."""
        store, sessions = self._store, self._settings.max_raw_memories_for_global
        # A reset, or a newer session that pushes an old one out, hides notes without changing them.
        latest = [(row.id, row.reset_at) for row in store.sessions.latest(sessions)]
        made_from, last = fingerprint(store.notes.version(), sorted(latest)), store.editions.latest()
        is_needed = last.made_from != made_from if self.path.exists() else latest or store.records.count("note")
        if not is_needed:
            return True
        lasting = [each for each in current_notes(store.notes.recent(sessions=sessions)) if not each.is_one_off]
        number, notes = last.number + 1, without_equal_lines(lasting)
        head = [f"# Memory of {store.project.name}", HEADER.format(number), last.warning and f"<!-- {last.warning} -->"]
        content = "\n\n".join(filter(None, head)) + f"\n{markdown.with_sources(notes)}\n{LAST_LINE}\n"
        lines = {line_key(markdown.statement_of(each.note)): each.note.id for each in notes}
        with store.transaction():
            store.editions.add_lines(lines, first=number, last=number)
            store.editions.save(Edition(number, fingerprint(content), made_from, last.warning))
        # The slow write comes first, so that the last look at the file is just before it is replaced.
        target = self.path.resolve()
        write_atomically(staged := target.with_name(".MEMORY.md.new"), content)
        with suppress(OSError):
            shutil.copymode(target, staged)
        if file_version(self.path) != self._seen_version:
            _remove(staged)
            return False
        with storage_errors(target):
            staged.replace(target)
        return True

    def _read_edit(self) -> bool:
        """Apply a person's save to the store, and return whether there was one. An empty file changes no note."""
        last = self._store.editions.latest()
        version, data = file_version(self.path), _read(self.path)
        try:
            text, damage = data.decode(json.detect_encoding(data)), None
        except UnicodeDecodeError:
            text, damage = decode(data), "is not UTF-8"
        if was_edited := bool(version) and fingerprint(text) != last.content:
            with self._store.transaction():
                warning = self._apply(text, damage) if text.strip() else ""
                self._store.editions.save(replace(last, made_from="", warning=warning))
            if warning:
                log.warning("%s: %s", self.path, warning)
        # Even without a save, since the process that read the last one may have been killed before it got here.
        if edited := self._store.notes.edited():
            # What a new edit's note was made from says the same, and may have been quoted.
            quoted = [id for note in edited if was_edited and note.sources for id in (*note.sources, note.session)]
            self._context._on_edit([*(note.id for note in edited), *filter(None, quoted)])
        self._seen_version = version
        return was_edited

    def _apply(self, text: str, damage: str | None) -> str:
        edit = Edit(self._store, self._sanitizer, text)
        if damage := damage or edit.damage():
            self._set_aside(f"{edit.new_text()}\n")
            return f"The last save {damage}, so no note changed. Its new lines are in {self._unread_path.name}."
        return edit.apply()

    def _set_aside(self, text: str) -> None:
        write_atomically(self._unread_path, self._sanitizer.redacted(decode(_read(self._unread_path)) + text))


def _read(path: Path) -> bytes:
    with storage_errors(path), suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _remove(path: Path) -> None:
    with storage_errors(path):
        path.unlink(missing_ok=True)
