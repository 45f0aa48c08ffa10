"""The schema of outbox.db. Never change a migration that has been released: append another."""

import sqlite3

from afterword.migrations.runner import Migration, run_script


def outbox_001_initial(connection: sqlite3.Connection) -> None:
    run_script(
        connection,
        """
        CREATE TABLE destinations (
            key TEXT PRIMARY KEY, scope TEXT NOT NULL, description TEXT NOT NULL,
            failures INTEGER NOT NULL DEFAULT 0,
            retry_at REAL NOT NULL DEFAULT 0,      -- our own backoff, which `flush` may cut short
            not_before REAL NOT NULL DEFAULT 0,    -- the server's Retry-After, which it may not
            needs_fix INTEGER NOT NULL DEFAULT 0,
            rest_until REAL NOT NULL DEFAULT 0,    -- no automatic recall before this
            last_success REAL, last_error TEXT, last_error_at REAL
        );
        CREATE TABLE outbox (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            destination TEXT NOT NULL REFERENCES destinations,
            id TEXT NOT NULL, session TEXT, record TEXT NOT NULL,
            due REAL NOT NULL,                     -- the time until which it is held, or 0 once it is released
            refusal TEXT,
            UNIQUE (destination, id)
        );
        CREATE INDEX outbox_due ON outbox (destination, due) WHERE refusal IS NULL;
        CREATE INDEX outbox_held ON outbox (session) WHERE due > 0;
        CREATE TABLE sessions (
            scope TEXT NOT NULL, id TEXT NOT NULL,
            held_turns INTEGER NOT NULL DEFAULT 0,
            last_message TEXT, reset_at REAL NOT NULL DEFAULT 0, compacted_at REAL NOT NULL DEFAULT 0,
            prompt TEXT, prompt_for TEXT, active_at REAL NOT NULL DEFAULT 0,
            PRIMARY KEY (scope, id)
        );
        -- How often a session has had the same message. The count is part of a message's id.
        CREATE TABLE said (words TEXT PRIMARY KEY, times INTEGER NOT NULL) WITHOUT ROWID;
        -- `by_name` is 0 where the whole project was cleared.
        CREATE TABLE forgotten (
            scope TEXT NOT NULL, id TEXT NOT NULL, by_name INTEGER NOT NULL, PRIMARY KEY (scope, id)
        ) WITHOUT ROWID;
        CREATE TABLE pauses (since REAL NOT NULL, until REAL);
        CREATE TABLE carried (route TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (route, id)) WITHOUT ROWID;
        """,
    )


def outbox_002_replacements_and_offsets(connection: sqlite3.Connection) -> None:
    """From this format on, a queued record may also have `details`, which the first release could not read."""
    run_script(
        connection,
        """
        -- What `retain(replaces=...)` was told, for backends that cannot record it.
        CREATE TABLE replaced (
            scope TEXT NOT NULL, old TEXT NOT NULL, new TEXT NOT NULL, PRIMARY KEY (scope, old)
        ) WITHOUT ROWID;
        -- How many bytes of a transcript the hooks' worker has read. `file` is a hash of its path.
        CREATE TABLE transcripts (file TEXT PRIMARY KEY, bytes_read INTEGER NOT NULL) WITHOUT ROWID;
        ALTER TABLE sessions ADD COLUMN in_own_request INTEGER NOT NULL DEFAULT 0;
        UPDATE sessions SET in_own_request = 1, last_message = NULL WHERE last_message = '[afterword summariser]';
        """,
    )


OUTBOX_MIGRATIONS: list[Migration] = [outbox_001_initial, outbox_002_replacements_and_offsets]
