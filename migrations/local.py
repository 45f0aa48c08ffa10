"""The schema of local.db. Never change a migration that has been released: append another."""

import json
import re
import sqlite3
from contextlib import suppress
from pathlib import Path

from afterword._system.files import storage_errors, write_atomically
from afterword._system.sqlite import Schema, run_script


def local_001_initial(connection: sqlite3.Connection) -> None:
    run_script(
        connection,
        """
        CREATE TABLE records (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            scope TEXT NOT NULL, id TEXT NOT NULL,
            kind TEXT NOT NULL,                    -- note, turn, tool, or digest for a note that the summariser wrote
            text TEXT NOT NULL, at TEXT NOT NULL, epoch REAL NOT NULL,
            speaker TEXT, session TEXT, ref TEXT,
            topic TEXT, turn INTEGER, source TEXT, -- a note's heading, and the number and id of the turn it cites
            weight REAL, outdated INTEGER NOT NULL DEFAULT 0,
            from_file INTEGER NOT NULL DEFAULT 0,
            UNIQUE (scope, id)
        );
        CREATE INDEX records_session ON records (scope, session);
        CREATE INDEX records_kind ON records (scope, kind);
        CREATE INDEX records_ref ON records (scope, ref) WHERE ref IS NOT NULL;
        CREATE INDEX records_source ON records (scope, source) WHERE source IS NOT NULL;
        CREATE TABLE forgotten (scope TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (scope, id)) WITHOUT ROWID;

        -- One row a session, which is also the job of digesting it.
        CREATE TABLE sessions (
            scope TEXT NOT NULL, id TEXT NOT NULL,
            reset_at REAL, last_at REAL NOT NULL DEFAULT 0,
            revision INTEGER NOT NULL DEFAULT 0, digested INTEGER NOT NULL DEFAULT 0, recipe TEXT, written_by TEXT,
            lease TEXT, due REAL NOT NULL DEFAULT 0, reason TEXT,
            has_file INTEGER NOT NULL DEFAULT 0,
            PRIMARY KEY (scope, id)
        );
        CREATE TABLE files (
            path TEXT NOT NULL, user TEXT NOT NULL, signature TEXT NOT NULL,
            project TEXT NOT NULL, session TEXT NOT NULL, parent TEXT,
            PRIMARY KEY (path, user)
        );
        -- What was written to MEMORY.md and in which editions, so that a person's edits can be told apart.
        CREATE TABLE published (
            scope TEXT NOT NULL, line TEXT NOT NULL, id TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
            PRIMARY KEY (scope, line)
        ) WITHOUT ROWID;
        CREATE TABLE editions (
            scope TEXT PRIMARY KEY, project TEXT NOT NULL, number INTEGER NOT NULL, content TEXT NOT NULL,
            made_from TEXT NOT NULL, newest INTEGER NOT NULL
        );

        -- The rest is derived, and `doctor --repair` rebuilds it.
        CREATE TABLE replies (
            scope TEXT NOT NULL, session TEXT NOT NULL, request TEXT NOT NULL, reply TEXT NOT NULL,
            PRIMARY KEY (scope, session, request)
        );
        -- Records that share a key speak of the same thing, so one of them may supersede another.
        CREATE TABLE claims (
            key TEXT NOT NULL, record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE, PRIMARY KEY (key, record)
        ) WITHOUT ROWID;
        CREATE INDEX claims_record ON claims (record);
        CREATE TABLE passages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
            scope TEXT NOT NULL, start INTEGER NOT NULL, stop INTEGER NOT NULL,
            terms TEXT NOT NULL, size INTEGER NOT NULL, asks INTEGER NOT NULL
        );
        CREATE INDEX passages_record ON passages (record);
        CREATE INDEX passages_scope ON passages (scope);
        CREATE VIRTUAL TABLE postings USING fts5(
            terms, content = passages, content_rowid = id, tokenize = ascii, detail = none, columnsize = 0
        );
        CREATE TABLE vectors (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            passage INTEGER NOT NULL REFERENCES passages ON DELETE CASCADE,
            model TEXT NOT NULL, vector BLOB NOT NULL,
            UNIQUE (passage, model)
        );
        CREATE TABLE token_vectors (
            vector INTEGER PRIMARY KEY REFERENCES vectors ON DELETE CASCADE, signs BLOB NOT NULL
        );
        -- A log of deletions, from which other processes update their indexes.
        CREATE TABLE removed (seq INTEGER PRIMARY KEY AUTOINCREMENT, passage INTEGER NOT NULL);
        CREATE TRIGGER passage_added AFTER INSERT ON passages BEGIN
            INSERT INTO postings (rowid, terms) VALUES (new.id, new.terms);
        END;
        CREATE TRIGGER passage_removed AFTER DELETE ON passages BEGIN
            INSERT INTO postings (postings, rowid, terms) VALUES ('delete', old.id, old.terms);
            INSERT INTO removed (passage) VALUES (old.id);
        END;
        """,
    )


def local_002_notes_and_evidence(connection: sqlite3.Connection) -> None:
    run_script(connection, _LOCAL_002_TABLES)
    run_script(connection, _LOCAL_002_DATA)


_LOCAL_002_TABLES = """
    -- A note's text is in `records`, where search finds it. All else about it is here.
    CREATE TABLE notes (
        record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
        author TEXT NOT NULL,                      -- user, agent, model, or extracted
        kind TEXT,
        quote TEXT,                                -- the words of its source that support it
        by_user INTEGER NOT NULL,                  -- whether those words are the user's
        superseded_by TEXT, merged_into TEXT,      -- ids of other notes
        hidden INTEGER NOT NULL DEFAULT 0,         -- whether its line was deleted from MEMORY.md
        compared INTEGER NOT NULL DEFAULT 0,       -- whether a model has compared it with the other notes
        edited_at REAL                             -- when its line was deleted from MEMORY.md, or corrected there
    );
    CREATE INDEX notes_edited ON notes (record) WHERE hidden OR edited_at;
    CREATE INDEX notes_superseded ON notes (record) WHERE superseded_by IS NOT NULL;
    CREATE TABLE note_sources (
        note INTEGER NOT NULL REFERENCES records ON DELETE CASCADE, message TEXT NOT NULL, PRIMARY KEY (note, message)
    ) WITHOUT ROWID;
    CREATE INDEX note_sources_message ON note_sources (message);
    CREATE TABLE tool_calls (
        record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
        kind TEXT NOT NULL, status TEXT NOT NULL, error TEXT NOT NULL DEFAULT '', pull_request TEXT NOT NULL DEFAULT '',
        -- JSON lists
        commands TEXT NOT NULL DEFAULT '[]', paths TEXT NOT NULL DEFAULT '[]', commits TEXT NOT NULL DEFAULT '[]'
    );
    -- How many characters of a message a model has read. `mapped_by` names the model and the prompt.
    CREATE TABLE mapped (
        scope TEXT NOT NULL, id TEXT NOT NULL, characters INTEGER NOT NULL, mapped_by TEXT NOT NULL,
        PRIMARY KEY (scope, id)
    ) WITHOUT ROWID;

    CREATE TABLE briefings (
        scope TEXT PRIMARY KEY, made_from TEXT, is_due INTEGER NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0, retry_at REAL NOT NULL DEFAULT 0, reason TEXT
    );
    -- `sources` is a JSON list: the ids of the notes and tool calls that the line was written from.
    CREATE TABLE briefing_lines (scope TEXT NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL, sources TEXT NOT NULL);
    CREATE INDEX briefing_lines_scope ON briefing_lines (scope);
    DROP TABLE replies;
    CREATE TABLE replies (
        scope TEXT NOT NULL, request TEXT NOT NULL, reply TEXT NOT NULL, PRIMARY KEY (scope, request)
    );
    CREATE TABLE model_usage (
        model TEXT PRIMARY KEY, day TEXT, calls INTEGER NOT NULL DEFAULT 0,
        paused_until REAL NOT NULL DEFAULT 0, reason TEXT, needs_fix INTEGER NOT NULL DEFAULT 0
    );

    -- A line has a row for each run of editions that had it, and one for each edition that it was `typed` into.
    -- It is `removed` from the time when a person takes it out of this project's file until they put it back.
    ALTER TABLE published RENAME TO published_1;
    CREATE TABLE published (
        scope TEXT NOT NULL, line TEXT NOT NULL, id TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
        typed INTEGER NOT NULL DEFAULT 0, removed INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (scope, line, typed, first)
    ) WITHOUT ROWID;
    INSERT INTO published (scope, line, id, first, last) SELECT * FROM published_1;
    DROP TABLE published_1;

    ALTER TABLE records ADD COLUMN metadata TEXT;   -- a JSON object, if the caller attached any
    CREATE INDEX records_metadata ON records (scope) WHERE metadata IS NOT NULL;
    -- A passage of a commit or of an action has its own `text`. Any other is a part of its record's text.
    ALTER TABLE passages ADD COLUMN source TEXT NOT NULL DEFAULT 'text';
    ALTER TABLE passages ADD COLUMN text TEXT;
    ALTER TABLE passages ADD COLUMN needs_vector INTEGER NOT NULL DEFAULT 1;
    UPDATE passages SET source = 'action', needs_vector = 0
    WHERE record IN (SELECT seq FROM records WHERE kind = 'tool');
    ALTER TABLE editions ADD COLUMN warning TEXT NOT NULL DEFAULT '';
    ALTER TABLE sessions RENAME COLUMN due TO retry_at;
    ALTER TABLE sessions RENAME COLUMN recipe TO mapped_by;
    ALTER TABLE sessions ADD COLUMN lease_until REAL NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN title TEXT;
    ALTER TABLE sessions ADD COLUMN hide_title INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN host TEXT;
    ALTER TABLE sessions ADD COLUMN branch TEXT;
    ALTER TABLE sessions ADD COLUMN scripted INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN ended_revision INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN evidence TEXT;
    ALTER TABLE sessions ADD COLUMN evidence_seq INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN profile TEXT;
    ALTER TABLE sessions ADD COLUMN mapped_revision INTEGER NOT NULL DEFAULT 0;
    -- The time of the last message that the first release read from the session's transcript.
    ALTER TABLE sessions ADD COLUMN read_by_format_1 REAL NOT NULL DEFAULT 0;
    UPDATE sessions SET read_by_format_1 = last_at WHERE has_file;
    ALTER TABLE sessions ADD COLUMN declined_revision INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN failures INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN notes_kept INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN notes_dropped INTEGER NOT NULL DEFAULT 0;
"""

# In format 1, the summariser's notes are records of kind `digest`: a model's have no speaker, and extracted ones do.
# Extracted notes are kept here, and go when their session is next digested. Until then, an edit of MEMORY.md
# that format 1 had not yet read can still find them.
_LOCAL_002_DATA = """
    INSERT INTO notes (record, author, kind, by_user, superseded_by)
    SELECT seq, author,
        CASE WHEN topic IN ('preference', 'constraint') THEN iif(by_user, 'rule', 'decision')
             WHEN topic = 'decision' THEN 'decision'
             WHEN topic = 'failure' THEN 'pitfall'
             WHEN topic IN ('goal', 'outcome') THEN 'open' END,
        by_user, iif(outdated, 'unknown', NULL)
    FROM (
        SELECT *, iif(kind = 'note', 'user', iif(speaker IS NULL, 'model', 'extracted')) AS author,
            kind = 'note' OR EXISTS (
                SELECT 1 FROM records s
                WHERE s.scope = r.scope AND s.id = r.source AND coalesce(s.speaker, '') NOT IN ('assistant', 'tool')
            ) AS by_user
        FROM records r WHERE kind IN ('note', 'digest')
    );
    INSERT INTO note_sources SELECT seq, source FROM records WHERE kind = 'digest' AND source IS NOT NULL;
    UPDATE records SET kind = 'note', speaker = coalesce(speaker, 'summariser') WHERE kind = 'digest';

    -- Format 1 called a call "ok" whenever it saw no failure, so only its failures can be believed.
    INSERT INTO tool_calls (record, kind, status)
    SELECT seq, 'other', iif(instr(text, '→ failed'), 'failed', 'unknown') FROM records WHERE kind = 'tool';

    -- A session that a model has read is not sent to it again unasked.
    UPDATE sessions SET mapped_revision = revision + 1
    WHERE mapped_by NOT LIKE '% extractive' AND digested = revision;
    INSERT INTO mapped SELECT r.scope, r.id, length(text), s.mapped_by
    FROM records r JOIN sessions s ON s.scope = r.scope AND s.id = r.session WHERE kind = 'turn' AND mapped_revision;
    UPDATE sessions SET written_by = NULL WHERE written_by LIKE 'extractive%';
    UPDATE sessions SET written_by = substr(written_by, 1, instr(written_by, ' (') - 1) WHERE instr(written_by, ' (');
    UPDATE sessions SET revision = revision + 1, lease = NULL, retry_at = 0, reason = NULL;
    UPDATE editions SET made_from = '';

    DROP TABLE claims;
    DROP INDEX records_source;
    ALTER TABLE records DROP COLUMN topic;
    ALTER TABLE records DROP COLUMN turn;
    ALTER TABLE records DROP COLUMN source;
    ALTER TABLE records DROP COLUMN weight;
    ALTER TABLE records DROP COLUMN outdated;
    ALTER TABLE editions DROP COLUMN newest;
"""


def local_003_lines_and_locks(connection: sqlite3.Connection) -> None:
    run_script(connection, _LOCAL_003 + _NEW_IN_FORMAT_3)
    if database := connection.execute("PRAGMA database_list").fetchone()[2]:
        home = Path(database).parent
        for path in (*home.glob("memories/*/MEMORY.md"), *home.glob("users/*/memories/*/MEMORY.md")):
            with storage_errors(path):
                _update_format_1_file(path)
                _keep_late_saves(path)


_LOCAL_003 = """
    CREATE INDEX records_time ON records (scope, epoch);
    CREATE TABLE memory_lines (
        scope TEXT NOT NULL, line TEXT NOT NULL, id TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
        PRIMARY KEY (scope, line)
    ) WITHOUT ROWID;
    INSERT INTO memory_lines SELECT scope, line, id, first, iif(removed, 0, last) FROM published
    WHERE TRUE ORDER BY last, typed
    ON CONFLICT DO UPDATE SET id = excluded.id, first = min(first, excluded.first), last = excluded.last;
    DROP TABLE published;
    UPDATE editions SET made_from = '';

    -- Have the evidence gathered again, since looser cues made its rules, and its days were those of UTC.
    UPDATE sessions SET profile = NULL;
    ALTER TABLE sessions DROP COLUMN lease;
    ALTER TABLE sessions DROP COLUMN lease_until;
    ALTER TABLE briefing_lines ADD COLUMN known_from TEXT NOT NULL DEFAULT '';
"""

_COMMITS = """
    -- Each commit that has been read. See `KnownCommit`. Its text, if it is kept, is the record `id`.
    CREATE TABLE commits (
        scope TEXT NOT NULL, hash TEXT NOT NULL, id TEXT NOT NULL, subject TEXT NOT NULL,
        authored_at REAL NOT NULL, committed_at REAL NOT NULL, is_own INTEGER NOT NULL, is_kept INTEGER NOT NULL,
        state TEXT NOT NULL, branches TEXT NOT NULL, reverts TEXT NOT NULL,
        PRIMARY KEY (scope, hash)
    );
    CREATE INDEX commits_id ON commits (scope, id);
    CREATE INDEX commits_subject ON commits (scope, subject);
    CREATE INDEX commits_reverts ON commits (scope) WHERE reverts != '[]';
    -- The hash of each line of a commit that was refused or forgotten. No commit from `at` on is stored with it.
    CREATE TABLE withheld_lines (
        scope TEXT NOT NULL, line TEXT NOT NULL, at REAL NOT NULL, PRIMARY KEY (scope, line)
    ) WITHOUT ROWID;
"""


_REPLACED_LINES = """
    -- Lines of the briefing that stand for no note. Each is kept out for as long as the `note` that replaced it exists.
    CREATE TABLE replaced_lines (
        note INTEGER NOT NULL REFERENCES records ON DELETE CASCADE, line TEXT NOT NULL, PRIMARY KEY (note, line)
    ) WITHOUT ROWID;
"""

_FAILURES = """
    -- The first time that each session met each kind of failure, from its evidence. `call` is the tool call's id.
    CREATE TABLE failures (
        scope TEXT NOT NULL, session TEXT NOT NULL, lesson TEXT NOT NULL, at REAL NOT NULL,
        call TEXT NOT NULL, command TEXT NOT NULL, error TEXT NOT NULL,
        PRIMARY KEY (scope, session, lesson)
    );
    CREATE INDEX failures_at ON failures (scope, at);
    CREATE INDEX failures_lesson ON failures (scope, lesson, at);
"""

# A row of `sessions` is large. With these, a page of sessions or a briefing reads only the rows that it needs.
_SESSION_INDEXES = """
    CREATE INDEX sessions_latest ON sessions (scope, last_at);
    CREATE INDEX sessions_digested ON sessions (scope, profile, revision, digested);
"""


def _update_format_1_file(path: Path) -> None:
    """Give a MEMORY.md of format 1 today's headings and last line, so that an edit which waits in it is read."""
    with suppress(UnicodeDecodeError, FileNotFoundError):
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        if "Keep this line. -->" in text:
            text = re.sub(r"(?m)^## (?:Preferences|Constraints)\b", "## Rules from the user", text)
            text = re.sub(r"(?m)^## Failures\b", "## Pitfalls", text)
            text = text.replace("Keep this line. -->", "Keep this line and the last. -->")
            write_atomically(path, f"{text}\n<!-- End of the notes. -->\n")


def _keep_late_saves(path: Path) -> None:
    """Remove the replaced copies of MEMORY.md that format 2 kept. It blanked what it had read, and the rest is kept."""
    unread = path.with_name("MEMORY.unread.txt")
    for copy in sorted(path.resolve().parent.glob(".MEMORY.md.replaced-*")):
        if late_save := copy.read_bytes().lstrip(b"\n"):
            write_atomically(unread, (unread.read_bytes() if unread.exists() else b"") + late_save)
        copy.unlink()


_INDEX_PAGES = """
    -- A scope's passages up to the id `last`, packed so that a new process can load them at once. The pages of one
    -- scope and model leave no gap, so a change to a passage drops its page and every later one.
    CREATE TABLE index_pages (
        scope TEXT NOT NULL, model TEXT NOT NULL, last INTEGER NOT NULL,
        names TEXT NOT NULL, facts BLOB NOT NULL, signs BLOB NOT NULL,
        UNIQUE (scope, last, model)
    );
    CREATE TRIGGER packed_passage_removed AFTER DELETE ON passages BEGIN
        DELETE FROM index_pages WHERE scope = old.scope AND last >= old.id;
    END;
    CREATE TRIGGER packed_passage_changed AFTER UPDATE ON passages WHEN old.needs_vector != new.needs_vector BEGIN
        DELETE FROM index_pages WHERE scope = old.scope AND last >= old.id;
    END;
"""

DERIVED_TABLES = ("claims", "passages", "postings", "vectors", "token_vectors", "removed", "index_pages")

# The schema that the migrations lead to. A `scope` is one project of one user, or all the projects of one user.
_SCHEMA = """
    -- The text of every message, tool call and note.
    CREATE TABLE records (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        scope TEXT NOT NULL, id TEXT NOT NULL,
        kind TEXT NOT NULL,                        -- note, turn, tool or commit
        text TEXT NOT NULL, at TEXT NOT NULL, epoch REAL NOT NULL,
        speaker TEXT, session TEXT, ref TEXT,
        from_file INTEGER NOT NULL DEFAULT 0,      -- whether it was read from a transcript
        metadata TEXT,                             -- a JSON object, if the caller attached any
        UNIQUE (scope, id)
    );
    CREATE INDEX records_session ON records (scope, session);
    CREATE INDEX records_kind ON records (scope, kind);
    CREATE INDEX records_ref ON records (scope, ref) WHERE ref IS NOT NULL;
    CREATE INDEX records_metadata ON records (scope) WHERE metadata IS NOT NULL;
    CREATE INDEX records_time ON records (scope, epoch);
    CREATE TABLE tool_calls (
        record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
        kind TEXT NOT NULL, status TEXT NOT NULL, error TEXT NOT NULL DEFAULT '', pull_request TEXT NOT NULL DEFAULT '',
        -- JSON lists
        commands TEXT NOT NULL DEFAULT '[]', paths TEXT NOT NULL DEFAULT '[]', commits TEXT NOT NULL DEFAULT '[]'
    );
    CREATE TABLE notes (
        record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
        author TEXT NOT NULL,                      -- user, agent, model, or extracted
        kind TEXT,
        quote TEXT,                                -- the words of its source that support it
        by_user INTEGER NOT NULL,                  -- whether those words are the user's
        superseded_by TEXT, merged_into TEXT,      -- ids of other notes
        hidden INTEGER NOT NULL DEFAULT 0,         -- whether its line was deleted from MEMORY.md
        compared INTEGER NOT NULL DEFAULT 0,       -- whether a model has compared it with the other notes
        edited_at REAL                             -- when its line was deleted from MEMORY.md, or corrected there
    );
    CREATE INDEX notes_edited ON notes (record) WHERE hidden OR edited_at;
    CREATE INDEX notes_superseded ON notes (record) WHERE superseded_by IS NOT NULL;
    CREATE TABLE note_sources (
        note INTEGER NOT NULL REFERENCES records ON DELETE CASCADE, message TEXT NOT NULL, PRIMARY KEY (note, message)
    ) WITHOUT ROWID;
    CREATE INDEX note_sources_message ON note_sources (message);
    -- The ids of what was forgotten, so that no note or tool call among them is made again.
    CREATE TABLE forgotten (scope TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (scope, id)) WITHOUT ROWID;

    -- What is known about a session, and how much of it is summarised. `revision` goes up with every change.
    CREATE TABLE sessions (
        scope TEXT NOT NULL, id TEXT NOT NULL,
        reset_at REAL, last_at REAL NOT NULL DEFAULT 0,
        revision INTEGER NOT NULL DEFAULT 0,
        digested INTEGER NOT NULL DEFAULT 0,       -- the revision that its digest was made from
        mapped_by TEXT, written_by TEXT,           -- a hash of the model and prompt that read it, and the model's name
        retry_at REAL NOT NULL DEFAULT 0, reason TEXT,
        has_file INTEGER NOT NULL DEFAULT 0,
        title TEXT, hide_title INTEGER NOT NULL DEFAULT 0, host TEXT, branch TEXT, scripted INTEGER NOT NULL DEFAULT 0,
        ended_revision INTEGER NOT NULL DEFAULT 0,
        evidence TEXT,                             -- JSON, gathered up to `evidence_seq` under `profile`
        evidence_seq INTEGER NOT NULL DEFAULT 0, profile TEXT,
        mapped_revision INTEGER NOT NULL DEFAULT 0,
        read_by_format_1 REAL NOT NULL DEFAULT 0,  -- the time up to which the first release read its transcript
        declined_revision INTEGER NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0,
        notes_kept INTEGER NOT NULL DEFAULT 0, notes_dropped INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (scope, id)
    );
    -- The transcripts that were read. `path` is a hash.
    CREATE TABLE files (
        path TEXT NOT NULL, user TEXT NOT NULL, signature TEXT NOT NULL,
        project TEXT NOT NULL, session TEXT NOT NULL, parent TEXT,
        PRIMARY KEY (path, user)
    );

    -- How many characters of a message a model has read. `mapped_by` is a hash of the model and the prompt.
    CREATE TABLE mapped (
        scope TEXT NOT NULL, id TEXT NOT NULL, characters INTEGER NOT NULL, mapped_by TEXT NOT NULL,
        PRIMARY KEY (scope, id)
    ) WITHOUT ROWID;
    CREATE TABLE briefings (
        scope TEXT PRIMARY KEY, made_from TEXT, is_due INTEGER NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0, retry_at REAL NOT NULL DEFAULT 0, reason TEXT
    );
    -- `sources` is a JSON list: the ids of the notes and tool calls that the line was written from.
    CREATE TABLE briefing_lines (
        scope TEXT NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL, sources TEXT NOT NULL,
        known_from TEXT NOT NULL DEFAULT ''        -- the instruction file that says the same
    );
    CREATE INDEX briefing_lines_scope ON briefing_lines (scope);
    -- The replies that a briefing was written from, by a hash of the request, so that none is paid for twice.
    CREATE TABLE replies (
        scope TEXT NOT NULL, request TEXT NOT NULL, reply TEXT NOT NULL, PRIMARY KEY (scope, request)
    );
    CREATE TABLE model_usage (
        model TEXT PRIMARY KEY, day TEXT, calls INTEGER NOT NULL DEFAULT 0,
        paused_until REAL NOT NULL DEFAULT 0, reason TEXT, needs_fix INTEGER NOT NULL DEFAULT 0
    );

    -- The latest edition of each MEMORY.md. `content` and `made_from` are hashes.
    CREATE TABLE editions (
        scope TEXT PRIMARY KEY, project TEXT NOT NULL, number INTEGER NOT NULL, content TEXT NOT NULL,
        made_from TEXT NOT NULL, warning TEXT NOT NULL DEFAULT ''
    );
    -- The hash of each line, its note, and the editions that have it. `last` is 0 once a person has taken it out.
    CREATE TABLE memory_lines (
        scope TEXT NOT NULL, line TEXT NOT NULL, id TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
        PRIMARY KEY (scope, line)
    ) WITHOUT ROWID;

    -- The rest is the search index, which `doctor --repair` rebuilds.
    -- A passage of a commit or of an action has its own `text`. Any other is a part of its record's text.
    CREATE TABLE passages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
        scope TEXT NOT NULL, start INTEGER NOT NULL, stop INTEGER NOT NULL,
        terms TEXT NOT NULL, size INTEGER NOT NULL, asks INTEGER NOT NULL,
        source TEXT NOT NULL DEFAULT 'text', text TEXT, needs_vector INTEGER NOT NULL DEFAULT 1
    );
    CREATE INDEX passages_record ON passages (record);
    CREATE INDEX passages_scope ON passages (scope);
    CREATE VIRTUAL TABLE postings USING fts5(
        terms, content = passages, content_rowid = id, tokenize = ascii, detail = none, columnsize = 0
    );
    CREATE TABLE vectors (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        passage INTEGER NOT NULL REFERENCES passages ON DELETE CASCADE,
        model TEXT NOT NULL, vector BLOB NOT NULL,
        UNIQUE (passage, model)
    );
    CREATE TABLE token_vectors (
        vector INTEGER PRIMARY KEY REFERENCES vectors ON DELETE CASCADE, signs BLOB NOT NULL
    );
    -- A log of deletions, from which other processes update their indexes.
    CREATE TABLE removed (seq INTEGER PRIMARY KEY AUTOINCREMENT, passage INTEGER NOT NULL);
    CREATE TRIGGER passage_added AFTER INSERT ON passages BEGIN
        INSERT INTO postings (rowid, terms) VALUES (new.id, new.terms);
    END;
    CREATE TRIGGER passage_removed AFTER DELETE ON passages BEGIN
        INSERT INTO postings (postings, rowid, terms) VALUES ('delete', old.id, old.terms);
        INSERT INTO removed (passage) VALUES (old.id);
    END;
"""

_NEW_IN_FORMAT_3 = _REPLACED_LINES + _COMMITS + _INDEX_PAGES + _FAILURES + _SESSION_INDEXES

LOCAL_SCHEMA = Schema(
    lambda connection: run_script(connection, _SCHEMA + _NEW_IN_FORMAT_3),
    [local_001_initial, local_002_notes_and_evidence, local_003_lines_and_locks],
)
