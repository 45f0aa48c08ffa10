"""MEMORY.md and memory_summary.md: written from the store, and read back for what a person changed.

Each MEMORY.md carries an edition number. A line counts as deleted only if that very edition had it, so neither a
crash between the database and the file nor an editor that saves an old copy can forget anything.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from afterword._contract import Selector
from afterword._errors import InputError, StorageError
from afterword._files import decode, file_lock, storage_errors, write_atomically
from afterword._intake import Intake
from afterword._scope import Scope
from afterword._settings.schema import Settings
from afterword._text import estimate_tokens, fingerprint, one_line, printable
from afterword.backends.local.store import Store
from afterword.backends.local.summary.digests import Digests, saved_notes
from afterword.backends.local.summary.notes import EVERYWHERE, SECTIONS, by_topic, line_of, statement_of

_EDITION = re.compile(r"<!-- Edition (\d{1,12})\.")
_SOURCE = re.compile(r" ?\\?\[[^\[\]]{1,60}, \d{4}-\d\d-\d\d\\?\]$")
_BULLET = re.compile(r"(?:[-*+]|\d+[.)]) +")
_TOPICS = {heading.lower(): topic for topic, heading in SECTIONS.items()}
_QUICK_TO_PUBLISH = 300  # notes


class Notebook:
    def __init__(self, home: Path, store: Store, settings: Settings) -> None:
        project = store.project
        self.folder = (home / "users" / project.user_key if project.user else home) / "memories" / project.key
        self.summary_path, self._path = self.folder / "memory_summary.md", self.folder / "MEMORY.md"
        self.digests = Digests(store, self.folder / "rollout_summaries", settings.memories)
        self._home, self._store, self._db, self._settings = home, store, store.db, settings
        self._seen: tuple[int, int, int] | None = None

    def follow_edits(self) -> None:
        """One `stat` when nothing changed, so every read can afford it."""
        if (stamp := self._stamp()) != self._seen:
            with self.locked():
                if self._adopt_edits():
                    self.write()
            self._seen = stamp

    def publish(self) -> None:
        with self.locked():
            self._adopt_edits()
            self.write()

    def briefing(self) -> str:
        """The summary, with any note that was saved since it was written."""
        self.follow_edits()
        if self._store.count("note") + self._store.count("digest") <= _QUICK_TO_PUBLISH:
            self.publish()
        newest = self._db.value("SELECT newest FROM editions WHERE scope = ?", self._store.scope) or 0
        lines = [line_of(note) for note in saved_notes(self._store, after=newest)[-20:]]
        lines += (self._read(self.summary_path) or "").splitlines()[1:]
        room = self._settings.memories.summary_injection_token_limit
        return "\n".join(
            f"#{line}" if line.startswith("## ") else line
            for line in lines
            if (room := room - estimate_tokens(f"{line}\n")) >= 0
        )

    def others(self) -> Iterator["Notebook"]:
        """The notebooks of this user's other projects, which also list the global notes."""
        for (description,) in self._db.rows("SELECT project FROM editions WHERE scope != ?", self._store.scope):
            if (project := Scope(**json.loads(description))).user == self._store.project.user:
                yield Notebook(self._home, Store(self._db, project), self._settings)

    def remove(self, selector: Selector) -> list[str]:
        with self.locked():
            self._adopt_edits()
            ids = self._remove(selector)
            self.write()
        return ids

    @contextmanager
    def locked(self) -> Iterator[None]:
        with file_lock(self._home / "run" / f"notebook-{fingerprint(self._store.scope)}.lock", wait=60) as won:
            if not won:
                raise StorageError(f"Another process has been writing {self._path} for a minute. Try again.")
            yield

    def write(self) -> None:
        """Rewrite both files if anything that they show has changed. Hold the lock."""
        store, limits = self._store, self._settings.memories
        count, newest, outdated = self._db.rows(
            "SELECT count(*), coalesce(max(seq), 0), total(outdated) FROM records INDEXED BY records_kind"
            " WHERE scope IN (?, ?) AND kind IN ('note', 'digest')",
            *store.scopes,
        )[0]
        made_from = fingerprint(
            count, newest, outdated, limits.summary_injection_token_limit, limits.max_raw_memories_for_global
        )
        last = self._db.rows("SELECT number, content, made_from FROM editions WHERE scope = ?", store.scope)
        if (
            last
            and tuple(last[0])[1:] == (fingerprint(self._read(self._path)), made_from)
            and self.summary_path.exists()
        ):
            return
        if not count:
            with storage_errors(self.folder):
                self._path.unlink(missing_ok=True)
                self.summary_path.unlink(missing_ok=True)
            return
        from afterword.backends.local.summary.overview import current_notes, summary  # A search needs none of this.

        notes, number = current_notes(store, self.digests), last[0]["number"] + 1 if last else 1
        advice = (
            f"<!-- Edition {number}. Add, correct or delete lines: search and later summaries follow. Keep this"
            " line. -->"
        )
        content = f"# Memory of {store.project.name}\n\n{advice}\n{by_topic(notes)}"
        write_atomically(
            self.summary_path,
            summary(f"# Memory summary: {store.project.name}\n", notes, limits.summary_injection_token_limit),
        )
        with self._db.transaction() as db:
            db.executemany(
                "INSERT INTO published VALUES (?1, ?2, ?3, ?4, ?4) ON CONFLICT DO UPDATE"
                " SET id = ?3, first = iif(last = ?4 - 1, first, ?4), last = ?4",
                [(store.scope, _key(statement_of(note)), note.id, number) for note in notes],
            )
            edition = (store.scope, json.dumps(asdict(store.project)), number, fingerprint(content), made_from, newest)
            db.execute("REPLACE INTO editions VALUES (?, ?, ?, ?, ?, ?)", edition)
        if (
            self._stamp() == self._seen or not self._path.exists()
        ):  # or else a person saved meanwhile, and is read first
            write_atomically(self._path, content)
            self._seen = self._stamp()

    def _remove(self, selector: Selector) -> list[str]:
        with self._db.transaction():
            ids, sessions = self._store.remove(selector)
            for session in sessions:
                self.digests.write(session)
        for scratch in self.folder.rglob(".*.md.*"):  # left by a writer that was killed
            with suppress(OSError):
                scratch.unlink()
        return ids

    def _adopt_edits(self) -> bool:
        """A corrected line is one deleted and one added. A missing or emptied file is rewritten, not obeyed."""
        self._seen = self._stamp()
        text = self._read(self._path)
        last = self._db.rows("SELECT number, content FROM editions WHERE scope = ?", self._store.scope)
        if not text or not text.strip() or (last and last[0]["content"] == fingerprint(text)):
            return False
        marked = _EDITION.search(text)
        edition = int(marked[1]) if marked else last[0]["number"] if last else 0
        query = "SELECT line, id FROM published WHERE scope = ? AND ? BETWEEN first AND last"
        published = dict(self._db.rows(query, self._store.scope, edition))
        lines = {_key(statement): (statement, topic) for statement, topic in _statements(text)}
        with self._db.transaction():
            for key in published.keys() - lines.keys():
                self._remove(Selector(id=published[key]))
            for statement, topic in (line for key, line in lines.items() if key not in published):
                with suppress(InputError):
                    note = Intake(self._settings.secrets).note(statement, everywhere=topic == EVERYWHERE)
                    self._store.insert(note, topic=topic)
        if published.keys() - lines.keys():
            self._store.scrub()
        return True

    def _stamp(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_mtime_ns, status.st_size, status.st_ino
        return None

    def _read(self, path: Path) -> str | None:
        with storage_errors(path), suppress(FileNotFoundError):
            return printable(decode(path.read_bytes()))
        return None


def _key(statement: str) -> str:
    """Blind to the escapes and spacing that a Markdown formatter may add."""
    return fingerprint(re.sub(r"[\s\\*_]", "", statement))


def _statements(text: str) -> Iterator[tuple[str, str | None]]:
    """Each note in the file, without its source, and the topic that it stands under."""
    topic = None
    text = re.sub(r"^<!--.*?-->", "", text, flags=re.S | re.M)
    for line in re.sub(r"\n[ \t]+(?![-*+] )(?=\S)", " ", text).splitlines():  # An editor may have wrapped long lines.
        line = one_line(line)
        if re.match(r"#+ ", line):
            topic = _TOPICS.get(line.lstrip("# ").lower())
        elif any(character.isalnum() for character in line):
            bullet = _BULLET.match(line)
            yield _SOURCE.sub("", line[bullet.end() if bullet else 0 :]), topic
