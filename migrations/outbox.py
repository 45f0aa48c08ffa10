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


def outbox_002_forgets_and_pauses(connection: sqlite3.Connection) -> None:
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
        ALTER TABLE sessions ADD COLUMN is_prompt_incomplete INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE sessions ADD COLUMN off_since REAL NOT NULL DEFAULT 0;
        ALTER TABLE sessions ADD COLUMN turn_began_off INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE sessions ADD COLUMN has_recalled INTEGER NOT NULL DEFAULT 0;
        -- Each hit that was added to a conversation, and each briefing, which has no `id`.
        CREATE TABLE injections (
            scope TEXT NOT NULL, session TEXT NOT NULL, at REAL NOT NULL, id TEXT,
            hashes TEXT NOT NULL, is_in_history INTEGER NOT NULL
        );
        CREATE INDEX injections_session ON injections (scope, session, is_in_history);
        CREATE INDEX injections_at ON injections (scope, at);

        -- A pause holds for all who read one config file, or for one scope, or for one session of a scope.
        ALTER TABLE pauses ADD COLUMN config TEXT;
        ALTER TABLE pauses ADD COLUMN scope TEXT;
        ALTER TABLE pauses ADD COLUMN session TEXT;

        -- With these, the cost of a turn does not depend on how many other users there are.
        CREATE INDEX destinations_scope ON destinations (scope);
        CREATE INDEX sessions_with_prompt ON sessions (active_at) WHERE prompt IS NOT NULL;
        DROP INDEX outbox_held;
        ALTER TABLE said ADD COLUMN user_hash TEXT NOT NULL DEFAULT '';

        -- Each call of `forget`, for which exactly one of `id`, `session` and `project` is set, and each of `erase`.
        -- An erase has an empty `scope`, so that nothing of the user's id is left but `user_hash`.
        CREATE TABLE forgets (
            seq INTEGER PRIMARY KEY AUTOINCREMENT, scope TEXT NOT NULL, at REAL NOT NULL,
            id TEXT, session TEXT, project INTEGER NOT NULL, user_hash TEXT NOT NULL, refusal TEXT
        );
        CREATE INDEX forgets_scope ON forgets (scope, session);
        CREATE INDEX forgets_user ON forgets (user_hash);
        CREATE TABLE pending_forgets (
            destination TEXT NOT NULL REFERENCES destinations, forget INTEGER NOT NULL REFERENCES forgets,
            PRIMARY KEY (destination, forget)
        );
        CREATE TABLE erased_sessions (hash TEXT PRIMARY KEY, until REAL NOT NULL) WITHOUT ROWID;
        ALTER TABLE forgotten ADD COLUMN forget INTEGER;
        -- Where each message of a transcript was first seen, since a resumed session's transcript repeats it.
        CREATE TABLE originals (
            scope TEXT NOT NULL, key TEXT NOT NULL, session TEXT NOT NULL, id TEXT, at REAL NOT NULL,
            was_off INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (scope, key)
        ) WITHOUT ROWID;
        -- A hash of the text of each imported record that came with an id of someone's own choosing.
        CREATE TABLE imported (
            scope TEXT NOT NULL, id TEXT NOT NULL, text_hash TEXT NOT NULL, PRIMARY KEY (scope, id)
        ) WITHOUT ROWID;
        -- Where each session ran on this machine, and the path of its transcript.
        CREATE TABLE session_files (
            scope TEXT NOT NULL, session TEXT NOT NULL, transcript TEXT NOT NULL, folder TEXT, host TEXT, branch TEXT,
            hide_branch INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (scope, session)
        ) WITHOUT ROWID;
        -- What a transcript held that its reader did not know. `file` is a hash of its path.
        CREATE TABLE unknown_shapes (
            file TEXT NOT NULL, shape TEXT NOT NULL, host TEXT NOT NULL, count INTEGER NOT NULL,
            reader_version INTEGER NOT NULL, PRIMARY KEY (file, shape)
        ) WITHOUT ROWID;
        """,
    )


OUTBOX_MIGRATIONS: list[Migration] = [outbox_001_initial, outbox_002_forgets_and_pauses]
