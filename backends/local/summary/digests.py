"""A session's digest: its evidence and its notes, kept current in the store and shown in a file. No model runs here."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from afterword._records import Listing
from afterword._system.files import storage_errors, write_atomically
from afterword._text.conversation import opening_of, plan_title, says_enough, session_title
from afterword._text.own_words import lasting_sentences
from afterword._text.strings import fingerprint, one_line, shorten, slug
from afterword._types import SessionInfo
from afterword.backends.local.settings import LocalSettings
from afterword.backends.local.store import Store
from afterword.backends.local.store.notes import Note, derived_note_id
from afterword.backends.local.store.records import Message
from afterword.backends.local.store.sessions import SessionRow
from afterword.backends.local.summary import lessons, markdown
from afterword.backends.local.summary.evidence import Evidence, known_commands, subject
from afterword.backends.local.summary.markdown import PROFILES

Dated = TypeVar("Dated", Message, Note)
NO_MODEL = "extractive"  # The engine's name, in settings and JSON output, when there is no model.
_FILES_SHOWN = 15


class Digests:
    def __init__(self, store: Store, folder: Path, settings: LocalSettings) -> None:
        self._store, self._folder, self._settings = store, folder, settings
        self._profile = PROFILES[settings.profile]

    def path(self, session: str) -> Path:
        return self._folder / f"{slug(session)}-{fingerprint(session, length=8)}.md"

    def update(self) -> set[str]:
        """Bring every changed session's digest up to date, and return those sessions."""
        changed = [row.id for row in self._store.sessions.undigested(self._profile.name)]
        for session in changed:
            with self._store.transaction():
                self._gather_evidence(session)
                self.write(session)
        return set(changed)

    def restore_missing(self) -> None:
        for row in self._store.sessions.latest():
            if not self.path(row.id).exists():
                self.write(row.id)

    def write(self, session: str) -> None:
        # The transaction stops another process from forgetting something between the read and the write.
        with self._store.transaction():
            row = self._store.sessions.get(session)
            evidence = Evidence.from_json(row.evidence if row else None)
            if row and evidence.first_day:
                write_atomically(self.path(session), self._render(row, evidence))
            else:
                with storage_errors(self.path(session)):
                    self.path(session).unlink(missing_ok=True)

    def _gather_evidence(self, session: str) -> None:
        store = self._store
        if not (row := store.sessions.get(session)):
            return
        can_resume = row.profile == self._profile.name
        evidence, last_seq = (Evidence.from_json(row.evidence), row.evidence_seq) if can_resume else (Evidence(), 0)
        messages = store.records.conversation(session, after_seq=last_seq)
        quotes: dict[str, Note] = {}
        for message in since_reset(messages, row):
            evidence.add(message)
            if message.by_person and not row.scripted:
                quotes |= {note.id: note for note in self._quotes_in(message)}
        evidence.opening = opening_of(evidence.request)
        if not can_resume:
            old = [note.id for note in store.notes.of_session(session) if note.author == "extracted"]
            store.delete([id for id in old if id not in quotes])
        for note in quotes.values():
            if not store.records.is_forgotten(note.id):
                store.notes.insert(note)
        store.sessions.save_failures(session, lessons.first_failures(evidence.attempts))
        store.sessions.update(
            session,
            evidence=evidence.to_json(),
            evidence_seq=messages[-1].seq if messages else last_seq,
            profile=self._profile.name,
            digested=row.revision,
        )

    def _quotes_in(self, message: Message) -> list[Note]:
        return [
            Note(
                id=derived_note_id(message.session, sentence),
                text=sentence,
                at=message.at,
                author="extracted",
                kind=kind,
                session=message.session,
                speaker=message.speaker,
                sources=(message.id,),
            )
            for kind, sentence in lasting_sentences(message.text, is_personal=not self._profile.is_about_code)
        ]

    def _render(self, row: SessionRow, evidence: Evidence) -> str:
        days = dict.fromkeys([evidence.first_day, evidence.last_day])
        facts = {
            "Session": shorten(row.id, 80),
            "Date": " to ".join(days),
            "Host": row.host,
            "Branch": row.branch,
            "Engine": engine_of(row),
        }
        head = f"# {_listed_title(self._store, row, evidence)}\n\n"
        head += "".join(f"- {label}: {shorten(one_line(value), 120)}\n" for label, value in facts.items() if value)
        notes = [note for note in since_reset(self._store.notes.of_session(row.id), row) if not note.hidden]
        files = sorted(evidence.edits, key=lambda path: -evidence.edits[path])
        sections = {
            "Request": _block_quote(evidence.request),
            **markdown.by_heading((markdown.section_of(note), _note_line(note)) for note in notes),
            "Commits": [_commit_line(commit) for commit in evidence.commits],
            "Pull requests": [f"- {url}" for url in evidence.pull_requests],
            "Files changed": [f"- {one_line(path)}" for path in files[:_FILES_SHOWN]],
            "Commands that worked": [f"- `{each.text}`" for each in known_commands([evidence.commands], at_least=1)],
            "Result (stopped mid-turn)" if evidence.stopped_mid_turn else "Result": _block_quote(evidence.last_reply),
        }
        if len(files) > _FILES_SHOWN:
            sections["Files changed"].append(f"- and {len(files) - _FILES_SHOWN} more")
        chars_left = self._settings.digest_max_chars - len(head)
        if len(markdown.render(sections)) > chars_left:
            sections["Commits"] = [f"- {subject(commit)}" for commit in evidence.commits]
        return head + markdown.render(markdown.fit(sections, chars_left))


def since_reset(entries: Sequence[Dated], row: SessionRow) -> list[Dated]:
    return [entry for entry in entries if row.reset_at is None or entry.at.timestamp() > row.reset_at]


def engine_of(row: SessionRow) -> str:
    if not row.written_by:
        return NO_MODEL
    return f"{row.written_by} (notes: {row.notes_kept} kept, {row.notes_dropped} dropped)"


def title_of(row: SessionRow, evidence: Evidence) -> str:
    """The host's title, or the heading of a pasted plan. It may be empty."""
    return markdown.plain(row.title or "", 100) or plan_title(evidence.request)


def _listed_title(store: Store, row: SessionRow, evidence: Evidence) -> str:
    """It is never empty. The messages are read only if the opening request does not do."""
    if title := title_of(row, evidence):
        return title
    if says_enough(evidence.opening):
        return evidence.opening
    messages = [each for each in store.records.conversation(row.id) if not each.call]
    return session_title((each.speaker, each.text) for each in since_reset(messages, row) or messages)


def _note_line(note: Note) -> str:
    return f"- {markdown.statement_of(note)}"


def _commit_line(commit: str) -> str:
    body = one_line(commit.partition("\n")[2])
    return f"- {subject(commit)}" + (f"\n  {body}" if body else "")


def _block_quote(text: str) -> list[str]:
    return [f"> {line}".rstrip() for line in text.splitlines()]


def list_sessions(store: Store, listing: Listing) -> list[SessionInfo]:
    """List the sessions, each with the title that its digest has."""
    sessions = []
    with store.transaction(write=False):
        for size in store.records.session_sizes(listing):
            row = store.sessions.get(size.id)
            evidence = Evidence.from_json(row.evidence if row else None)
            title = _listed_title(store, row, evidence) if row else session_title([])
            host, branch = (row.host, row.branch) if row else (None, None)
            sessions.append(SessionInfo(**vars(size), title=title, host=host, branch=branch))
    return sessions
