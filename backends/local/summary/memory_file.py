"""Write MEMORY.md and memory_summary.md from the store, and read back a person's edits to MEMORY.md.

Each MEMORY.md carries an edition number, and a missing line counts as deleted only if that edition had it. So no note
is lost if a crash leaves the file behind the database, or if an editor saves an old copy.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from afterword._backend.arguments import BackendContext
from afterword._errors import InputError, StorageError
from afterword._records import Selector
from afterword._system.files import decode, file_lock, storage_errors, write_atomically
from afterword._text.sanitize import Sanitizer
from afterword._text.strings import fingerprint, one_line, printable
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store
from afterword.backends.local.store.editions import Edition
from afterword.backends.local.store.notes import Note
from afterword.backends.local.summary import markdown
from afterword.backends.local.summary.briefing import Briefing
from afterword.backends.local.summary.current import current_notes
from afterword.backends.local.summary.digests import Digests
from afterword.backends.local.summary.profiles import EVERYWHERE, HEADINGS, SAVED

_EDITION = re.compile(r"<!-- Edition (\d{1,12})\.")
# The "[session, date]" at the end of a line. A Markdown formatter may have escaped its brackets.
_SOURCE = re.compile(r" ?\\?\[[^\[\]]{1,60}, \d{4}-\d\d-\d\d\\?\]$")
_BULLET = re.compile(r"(?:[-*+]|\d+[.)]) +")
# The last three are headings of format 1, which a file that was edited before an upgrade still has.
_SECTIONS = {heading.lower(): section for section, heading in HEADINGS.items()} | {
    "preferences": "rule",
    "constraints": "rule",
    "failures": "pitfall",
}
_QUICK_TO_PUBLISH = 1000  # With more notes than this, reading the briefing does not rewrite the files.


class MemoryFiles:
    def __init__(self, store: Store, context: BackendContext) -> None:
        project, home = store.project, context.home
        self._settings: LocalSettings = context.settings
        self.folder = (home / "users" / project.user_key if project.user else home) / "memories" / project.key
        self.summary_path, self._path = self.folder / "memory_summary.md", self.folder / "MEMORY.md"
        self.digests = Digests(store, self.folder / "rollout_summaries", self._settings)
        self._store, self._context = store, context
        self._seen_version: tuple[int, int, int] | None = None

    def follow_edits(self) -> None:
        """Apply any edits to MEMORY.md. This costs one `stat` if there are none, so it is done before every read."""
        version = self._file_version()
        if version != self._seen_version:
            with self._locked():
                if self._adopt_edits():
                    self._write()
            self._seen_version = version

    def publish(self) -> set[str]:
        """Bring every file up to date, and return the sessions whose digests changed."""
        with self._locked():
            self._adopt_edits()
            return self._write()

    def briefing(self) -> str:
        """The text of memory_summary.md, with its headings one level lower so that they nest under the prompt's."""
        self.follow_edits()
        self.digests.update()
        if self._store.records.count("note") <= _QUICK_TO_PUBLISH:
            self.publish()
            text = (self._read(self.summary_path) or "").partition("\n")[2]
        else:  # Rewriting so large a MEMORY.md would keep a turn waiting.
            text = Briefing(self._store, self._settings).render()
        return re.sub(r"^## ", "### ", text, flags=re.M).rstrip()

    def of_other_projects(self) -> Iterator["MemoryFiles"]:
        """The files of this user's other projects, which list the same global notes."""
        for project in self._store.editions.other_projects():
            yield MemoryFiles(Store(self._store.db, project), self._context)

    def forget(self, selector: Selector) -> list[str]:
        with self._locked():
            self._adopt_edits()
            ids = self._store.forget(selector)
            self._write()
            for scratch in self.folder.rglob(".*.md.*"):  # left by a writer that was killed
                with suppress(OSError):
                    scratch.unlink()
        return ids

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = self._context.home / "run" / f"memory-files-{fingerprint(self._store.scope)}.lock"
        with file_lock(lock, wait=60) as acquired:
            if not acquired:
                raise StorageError(f"Another process has been writing {self._path} for a minute. Try again.")
            yield

    def _write(self) -> set[str]:
        digested = self.digests.update()
        briefing = Briefing(self._store, self._settings)
        if text := briefing.render():
            if self._read(self.summary_path) != briefing.title + text:
                write_atomically(self.summary_path, briefing.title + text)
            self._write_notes()
        elif self._store.records.count("note"):
            self._remove(self.summary_path)
            self._write_notes()
        else:
            self._remove(self.summary_path)
            self._remove(self._path)
        return digested

    def _write_notes(self) -> None:
        store, sessions = self._store, self._settings.max_raw_memories_for_global
        # A reset, or a newer session that pushes an old one out, hides notes without changing them.
        latest = [(row.id, row.reset_at) for row in store.sessions.latest(sessions)]
        made_from = fingerprint(store.notes.version(), sorted(latest))
        last = store.editions.latest()
        if last.made_from == made_from and last.content == fingerprint(self._read(self._path)):
            return
        notes = current_notes(store.notes.recent(sessions=sessions))
        lines = (
            (markdown.section_of(each.note), markdown.line_with_source(each.note, each.sessions - 1)) for each in notes
        )
        number = last.number + 1
        content = (
            f"# Memory of {store.project.name}\n\n"
            f"<!-- Edition {number}. Add, correct or delete lines: the briefing follows. Keep this line. -->\n"
            + markdown.render(markdown.by_heading(lines))
        )
        published = {_key(markdown.statement_of(each.note)): each.note.id for each in notes}
        store.editions.add(Edition(number, fingerprint(content), made_from), published)
        was_saved_meanwhile = self._file_version() != self._seen_version and self._path.exists()
        if not was_saved_meanwhile:  # Do not overwrite an edit that was just saved. It is applied on the next read.
            write_atomically(self._path, content)
            self._seen_version = self._file_version()

    def _adopt_edits(self) -> bool:
        """Apply a person's edits of MEMORY.md to the store, and return whether the file was edited.

        A corrected line counts as one deletion and one addition. A missing or empty file deletes nothing.
        """
        store = self._store
        self._seen_version = self._file_version()
        text, last = self._read(self._path), store.editions.latest()
        if not text or not text.strip() or last.content == fingerprint(text):
            return False
        marked = _EDITION.search(text)
        published = store.editions.lines_of(int(marked[1]) if marked else last.number)
        lines = {_key(statement): (statement, section) for statement, section in _statements(text)}
        deleted = [id for key, id in published.items() if key not in lines]
        with store.transaction():
            saved = [self._save_line(*line) for key, line in lines.items() if key not in published]
            added = [note for note in saved if note]
            for note in filter(None, map(store.notes.get, deleted)):
                if note.id not in {each.id for each in added}:
                    store.remove_note(note.id, corrected_to=_correction(note, added))
        if deleted:
            store.passages.scrub()
        return True

    def _save_line(self, statement: str, section: str | None) -> Note | None:
        try:
            record = Sanitizer(self._context.secrets).note(statement, everywhere=section == EVERYWHERE)
        except InputError:
            return None
        note = replace(Note.from_record(record), kind=None if section in (EVERYWHERE, SAVED) else section)
        self._store.notes.save(note)
        return note

    def _file_version(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_mtime_ns, status.st_size, status.st_ino
        return None

    def _read(self, path: Path) -> str | None:
        with storage_errors(path), suppress(FileNotFoundError):
            return printable(decode(path.read_bytes()))
        return None

    def _remove(self, path: Path) -> None:
        with storage_errors(path):
            path.unlink(missing_ok=True)


def _correction(old: Note, added: Sequence[Note]) -> str | None:
    """The id of the added line that is most like a deleted one, if any is much like it."""
    ids = {note.text: note.id for note in added}
    return next((ids[text] for text in get_close_matches(markdown.statement_of(old), ids, n=1)), None)


def _key(statement: str) -> str:
    """A hash of a line that ignores the escapes, emphasis and spacing which a Markdown formatter may change."""
    return fingerprint(re.sub(r"[\s\\*_]", "", statement))


def _statements(text: str) -> Iterator[tuple[str, str | None]]:
    """Each note in the file, without its source, together with the section that it is in."""
    section = None
    text = re.sub(r"^<!--.*?-->", "", text, flags=re.S | re.M)
    for line in re.sub(r"\n[ \t]+(?![-*+] )(?=\S)", " ", text).splitlines():  # An editor may have wrapped long lines.
        line = one_line(line)
        if re.match(r"#+ ", line):
            section = _SECTIONS.get(line.lstrip("# ").lower())
        elif any(character.isalnum() for character in line):
            bullet = _BULLET.match(line)
            yield _SOURCE.sub("", line[bullet.end() if bullet else 0 :]), section
