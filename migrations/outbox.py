"""The schema of outbox.db, and the steps that lead older formats to it. Never change a step that has been released."""

import json
import math
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from afterword._system.sqlite import Schema, run_script
from afterword._text.strings import fingerprint

# Times are in seconds since the epoch. The column `scope` names a project and a user, and `erase` goes by it.
_SCHEMA = """
    -- A backend, its address and a scope.
    CREATE TABLE destinations (
        key TEXT PRIMARY KEY, scope TEXT NOT NULL, description TEXT NOT NULL,
        failures INTEGER NOT NULL DEFAULT 0,
        retry_at REAL NOT NULL DEFAULT 0,          -- our own backoff, which `flush` may cut short
        server_retry_at REAL NOT NULL DEFAULT 0,   -- the server's Retry-After, which it may not
        needs_fix INTEGER NOT NULL DEFAULT 0,
        recall_retry_at REAL NOT NULL DEFAULT 0,   -- no automatic recall before this
        last_success REAL, last_error TEXT, last_error_at REAL,
        settings TEXT,                             -- a hash of the settings that its jobs were made under
        error_shown_until TEXT
    );
    CREATE INDEX destinations_scope ON destinations (scope);
    CREATE TABLE jobs (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        destination TEXT NOT NULL REFERENCES destinations,
        kind TEXT NOT NULL, id TEXT NOT NULL, session TEXT, payload TEXT NOT NULL,
        due REAL NOT NULL,                         -- the time until which it is held, or 0
        refusal TEXT,
        asked_at REAL NOT NULL DEFAULT 0,          -- what a shared backend orders writes and removals by
        UNIQUE (destination, kind, id)
    );
    CREATE INDEX jobs_due ON jobs (destination, kind, due) WHERE refusal IS NULL;

    -- What must not be stored. See `_engine/policy.py`.
    CREATE TABLE rules (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL,
        scope TEXT NOT NULL,                       -- or else "user:" and a hash, or "config:" and a path
        id TEXT NOT NULL DEFAULT '', session TEXT NOT NULL DEFAULT '', pattern TEXT,
        since REAL NOT NULL DEFAULT 0, until REAL NOT NULL DEFAULT 0,
        user_hash TEXT,                            -- set in the row of each call of `forget` and `erase`
        request INTEGER                            -- for an id, the row of the call that removed it
    );
    CREATE INDEX rules_subject ON rules (scope, id, session);
    CREATE INDEX rules_user ON rules (user_hash) WHERE user_hash IS NOT NULL;

    -- See `SessionState` in `_engine/sessions.py`.
    CREATE TABLE sessions (
        scope TEXT NOT NULL, id TEXT NOT NULL,
        parent TEXT, is_original INTEGER NOT NULL DEFAULT 0, follows_config INTEGER NOT NULL DEFAULT 1,
        transcript TEXT, is_unread INTEGER NOT NULL DEFAULT 0, folder TEXT, host TEXT, branch TEXT,
        hide_branch INTEGER NOT NULL DEFAULT 0, active_at REAL NOT NULL DEFAULT 0,
        turn_began_at REAL NOT NULL DEFAULT 0, held_turns INTEGER NOT NULL DEFAULT 0, last_message TEXT,
        in_own_request INTEGER NOT NULL DEFAULT 0,
        reset_at REAL NOT NULL DEFAULT 0, compacted_at REAL NOT NULL DEFAULT 0, has_recalled INTEGER NOT NULL DEFAULT 0,
        prompt TEXT, prompt_destination TEXT, prompt_sources TEXT, is_prompt_incomplete INTEGER NOT NULL DEFAULT 0,
        masked TEXT,
        PRIMARY KEY (scope, id)
    );
    CREATE INDEX sessions_with_prompt ON sessions (active_at) WHERE prompt IS NOT NULL;
    -- See `Sighting` in `_engine/messages.py`.
    CREATE TABLE messages (
        scope TEXT NOT NULL, session TEXT NOT NULL, key TEXT NOT NULL, id TEXT NOT NULL, home TEXT NOT NULL,
        words TEXT NOT NULL, at REAL NOT NULL,
        is_read INTEGER NOT NULL, is_live INTEGER NOT NULL, is_copy INTEGER NOT NULL,
        PRIMARY KEY (scope, session, key)
    ) WITHOUT ROWID;
    CREATE INDEX messages_key ON messages (scope, key);
    CREATE INDEX messages_id ON messages (scope, id);
    -- What formats 1 and 2 knew of their messages. Only `message_ids.py` reads these, and nothing adds to them.
    CREATE TABLE said (
        words TEXT PRIMARY KEY, times INTEGER NOT NULL, user_hash TEXT NOT NULL DEFAULT ''
    ) WITHOUT ROWID;
    CREATE TABLE originals (
        scope TEXT NOT NULL, key TEXT NOT NULL, session TEXT NOT NULL, id TEXT, at REAL NOT NULL,
        was_off INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (scope, key)
    ) WITHOUT ROWID;

    -- Each hit that was added to a conversation, and each briefing, which has no `id`.
    CREATE TABLE injections (
        scope TEXT NOT NULL, session TEXT NOT NULL, at REAL NOT NULL, id TEXT,
        hashes TEXT NOT NULL, is_in_history INTEGER NOT NULL,
        cause TEXT NOT NULL DEFAULT '',            -- `Injection.trigger`
        lines TEXT NOT NULL DEFAULT '[]'           -- a JSON list of rows of `injected_lines`
    );
    CREATE INDEX injections_session ON injections (scope, session, is_in_history);
    CREATE INDEX injections_at ON injections (scope, at);
    -- What `retain(replaces=...)` was told, for backends that cannot record it or do not have it yet.
    CREATE TABLE replaced (
        scope TEXT NOT NULL, old TEXT NOT NULL, new TEXT NOT NULL, at REAL NOT NULL DEFAULT 0, PRIMARY KEY (scope, old)
    ) WITHOUT ROWID;
    -- A hash of the text of each imported record that came with an id of someone's own choosing.
    CREATE TABLE imported (
        scope TEXT NOT NULL, id TEXT NOT NULL, text_hash TEXT NOT NULL, PRIMARY KEY (scope, id)
    ) WITHOUT ROWID;
    -- How far an interrupted carry has got.
    CREATE TABLE carried (route TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (route, id)) WITHOUT ROWID;
    -- What a transcript held that its reader did not know. `file` is a hash of its path.
    CREATE TABLE unknown_shapes (
        file TEXT NOT NULL, shape TEXT NOT NULL, host TEXT NOT NULL, count INTEGER NOT NULL,
        reader_version INTEGER NOT NULL, PRIMARY KEY (file, shape)
    ) WITHOUT ROWID;
    -- Caches for hooks. See `_engine/cues.py`, `_engine/briefings.py` and `hosts/route.py`.
    CREATE TABLE cues (
        destination TEXT NOT NULL, scope TEXT NOT NULL, session TEXT NOT NULL, cue TEXT NOT NULL,
        id TEXT NOT NULL, text TEXT NOT NULL, speaker TEXT, at REAL, saved_at REAL NOT NULL,
        PRIMARY KEY (destination, session, cue, id)
    );
    CREATE INDEX cues_scope ON cues (scope);
    CREATE TABLE briefings (
        key TEXT PRIMARY KEY, scope TEXT NOT NULL, claim TEXT NOT NULL, text TEXT, files TEXT
    );
    CREATE TABLE routes (key TEXT PRIMARY KEY, scope TEXT NOT NULL, route TEXT NOT NULL, at REAL NOT NULL);
"""


_NEW_IN_FORMAT_3 = """
    -- See `_engine/injections.py`. `key` is a hash of the columns after `given_at`. A `seq` is never used again.
    CREATE TABLE injected_lines (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, scope TEXT NOT NULL, key TEXT NOT NULL, given_at REAL NOT NULL,
        text TEXT NOT NULL, ids TEXT NOT NULL, heading TEXT NOT NULL, session TEXT, reason TEXT NOT NULL
    );
    CREATE INDEX injected_lines_key ON injected_lines (scope, key);
    -- The forgets and erasures of a shared backend that have been applied here. See `_engine/follower.py`.
    CREATE TABLE removals (
        destination TEXT NOT NULL, id TEXT NOT NULL, at REAL NOT NULL, PRIMARY KEY (destination, id)
    ) WITHOUT ROWID;
    -- See `_engine/reviews.py`.
    CREATE TABLE reviews (
        scope TEXT NOT NULL, content TEXT NOT NULL, is_accepted INTEGER NOT NULL, source TEXT,
        PRIMARY KEY (scope, content)
    ) WITHOUT ROWID;
"""


def _create(connection: sqlite3.Connection) -> None:
    """An older agent dir may have had the other two files without this one."""
    run_script(connection, _SCHEMA + _NEW_IN_FORMAT_3)
    if (home := _home(connection)).is_absolute():  # A database in memory has no folder.
        _add_excluded_times(connection, home / "excluded.json")
        _add_messages_of_local(connection, home / "local.db")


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


def outbox_003_rules_and_jobs(connection: sqlite3.Connection) -> None:
    home = _home(connection)
    run_script(connection, _OUTBOX_003 + _NEW_IN_FORMAT_3)
    # Format 1 did not record which file a pause was for.
    connection.execute("UPDATE rules SET scope = ? WHERE scope = 'config:'", (f"config:{home / 'config.yml'}",))
    _add_erased_sessions(connection)
    if not home.is_absolute():
        return
    _add_excluded_times(connection, home / "excluded.json")
    _add_messages_of_local(connection, home / "local.db")
    # These asked the hooks' worker for the tool calls in a transcript, which its next reading brings.
    for request in home.glob("run/wanted/*"):
        request.unlink(missing_ok=True)


_OUTBOX_003 = """
    ALTER TABLE destinations RENAME COLUMN not_before TO server_retry_at;
    ALTER TABLE destinations RENAME COLUMN rest_until TO recall_retry_at;
    ALTER TABLE destinations ADD COLUMN settings TEXT;
    ALTER TABLE destinations ADD COLUMN error_shown_until TEXT;
    ALTER TABLE replaced ADD COLUMN at REAL NOT NULL DEFAULT 0;
    UPDATE replaced SET at = strftime('%s');
    DELETE FROM carried;
    ALTER TABLE injections ADD COLUMN cause TEXT NOT NULL DEFAULT '';
    ALTER TABLE injections ADD COLUMN lines TEXT NOT NULL DEFAULT '[]';

    CREATE TABLE jobs (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, destination TEXT NOT NULL REFERENCES destinations,
        kind TEXT NOT NULL, id TEXT NOT NULL, session TEXT, payload TEXT NOT NULL, due REAL NOT NULL, refusal TEXT,
        asked_at REAL NOT NULL DEFAULT 0, UNIQUE (destination, kind, id)
    );
    CREATE INDEX jobs_due ON jobs (destination, kind, due) WHERE refusal IS NULL;
    -- A forget took the writes before it out of the queue, so those that are left came after it.
    INSERT INTO jobs SELECT seq, destination, 'write', id, session, record, due, refusal, max(
        min(coalesce(strftime('%s', json_extract(record, '$.at')), 0) + 1, strftime('%s') + 0),
        (SELECT coalesce(max(at), 0) + 0.001 FROM forgets)
    ) FROM outbox;
    INSERT INTO jobs (destination, kind, id, asked_at, payload, due)
    SELECT destination, iif(scope = '', 'erase', 'forget'), seq, at,
        json_object('request', seq, 'id', id, 'session', session, 'project', json(iif(project, 'true', 'false'))), 0
    FROM pending_forgets JOIN forgets ON seq = forget ORDER BY seq;

    CREATE TABLE rules (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, scope TEXT NOT NULL,
        id TEXT NOT NULL DEFAULT '', session TEXT NOT NULL DEFAULT '', pattern TEXT,
        since REAL NOT NULL DEFAULT 0, until REAL NOT NULL DEFAULT 0, user_hash TEXT, request INTEGER
    );
    CREATE INDEX rules_subject ON rules (scope, id, session);
    CREATE INDEX rules_user ON rules (user_hash) WHERE user_hash IS NOT NULL;
    INSERT INTO rules (seq, kind, scope, session, until, user_hash)
    SELECT seq, iif(scope = '', 'erase', iif(project, 'clear', 'forget')), iif(scope = '', 'user:' || user_hash, scope),
        coalesce(session, ''), iif(id IS NULL, at, 0), user_hash
    FROM forgets;
    INSERT INTO rules (kind, scope, id, request, since)
    SELECT iif(by_name, 'forget', 'clear'), scope, id, forget,
        coalesce((SELECT at FROM forgets WHERE seq = forget), strftime('%s'))
    FROM forgotten;
    INSERT INTO rules (kind, scope, session, since, until)
    SELECT 'off', coalesce(scope, 'config:' || coalesce(config, '')), coalesce(session, ''),
        since, coalesce(until, 9e999)
    FROM pauses;
    INSERT INTO rules (kind, scope, session, since, until)
    SELECT 'off', scope, id, off_since, iif(turn_began_off, 9e999, active_at + 1) FROM sessions WHERE off_since > 0;

    ALTER TABLE sessions RENAME TO sessions_2;
    DROP INDEX sessions_with_prompt;
    CREATE TABLE sessions (
        scope TEXT NOT NULL, id TEXT NOT NULL,
        parent TEXT, is_original INTEGER NOT NULL DEFAULT 0, follows_config INTEGER NOT NULL DEFAULT 1,
        transcript TEXT, is_unread INTEGER NOT NULL DEFAULT 0, folder TEXT, host TEXT, branch TEXT,
        hide_branch INTEGER NOT NULL DEFAULT 0, active_at REAL NOT NULL DEFAULT 0,
        turn_began_at REAL NOT NULL DEFAULT 0, held_turns INTEGER NOT NULL DEFAULT 0, last_message TEXT,
        in_own_request INTEGER NOT NULL DEFAULT 0,
        reset_at REAL NOT NULL DEFAULT 0, compacted_at REAL NOT NULL DEFAULT 0, has_recalled INTEGER NOT NULL DEFAULT 0,
        prompt TEXT, prompt_destination TEXT, prompt_sources TEXT, is_prompt_incomplete INTEGER NOT NULL DEFAULT 0,
        masked TEXT,
        PRIMARY KEY (scope, id)
    );
    CREATE INDEX sessions_with_prompt ON sessions (active_at) WHERE prompt IS NOT NULL;
    -- A saved system prompt is left behind, because what it was made from is not known.
    INSERT INTO sessions (
        scope, id, active_at, turn_began_at, held_turns, last_message, in_own_request, reset_at, compacted_at,
        has_recalled, prompt_destination
    ) SELECT scope, id, active_at, iif(off_since > 0, active_at, 0), held_turns, last_message, in_own_request, reset_at,
        compacted_at, has_recalled, prompt_for
    FROM sessions_2;
    INSERT INTO sessions (scope, id, transcript, folder, host, branch, hide_branch)
    SELECT scope, session, transcript, folder, host, branch, hide_branch FROM session_files WHERE TRUE
    ON CONFLICT (scope, id) DO UPDATE SET transcript = excluded.transcript, folder = excluded.folder,
        host = excluded.host, branch = excluded.branch, hide_branch = excluded.hide_branch;
    -- The id of a subagent of Claude Code ends with its parent's, which is a UUID.
    UPDATE sessions SET parent = substr(id, -36) WHERE host = 'claude-code' AND id GLOB '?*-????????-????-????-????-*';

    CREATE TABLE messages (
        scope TEXT NOT NULL, session TEXT NOT NULL, key TEXT NOT NULL, id TEXT NOT NULL, home TEXT NOT NULL,
        words TEXT NOT NULL, at REAL NOT NULL,
        is_read INTEGER NOT NULL, is_live INTEGER NOT NULL, is_copy INTEGER NOT NULL,
        PRIMARY KEY (scope, session, key)
    ) WITHOUT ROWID;
    CREATE INDEX messages_key ON messages (scope, key);
    CREATE INDEX messages_id ON messages (scope, id);
    CREATE TABLE cues (
        destination TEXT NOT NULL, scope TEXT NOT NULL, session TEXT NOT NULL, cue TEXT NOT NULL,
        id TEXT NOT NULL, text TEXT NOT NULL, speaker TEXT, at REAL, saved_at REAL NOT NULL,
        PRIMARY KEY (destination, session, cue, id)
    );
    CREATE INDEX cues_scope ON cues (scope);
    CREATE TABLE briefings (
        key TEXT PRIMARY KEY, scope TEXT NOT NULL, claim TEXT NOT NULL, text TEXT, files TEXT
    );
    CREATE TABLE routes (key TEXT PRIMARY KEY, scope TEXT NOT NULL, route TEXT NOT NULL, at REAL NOT NULL);

    DROP TABLE outbox;
    DROP TABLE pending_forgets;
    DROP TABLE forgets;
    DROP TABLE forgotten;
    DROP TABLE pauses;
    DROP TABLE sessions_2;
    DROP TABLE session_files;
    DROP TABLE transcripts;
"""


def _home(connection: sqlite3.Connection) -> Path:
    return Path(connection.execute("PRAGMA database_list").fetchone()[2]).parent


def _add_erased_sessions(connection: sqlite3.Connection) -> None:
    """Their rows did not say whose they were, so each is added for every user who has been erased."""
    connection.execute(
        "INSERT INTO rules (kind, scope, session, until) SELECT DISTINCT 'erase', scope, hash, e.until"
        " FROM erased_sessions e, rules WHERE kind = 'erase'"
    )
    connection.execute("DROP TABLE erased_sessions")


def _add_excluded_times(connection: sqlite3.Connection, file: Path) -> None:
    with suppress(FileNotFoundError, ValueError, TypeError):  # A damaged file holds nothing that could be kept.
        connection.executemany(
            "INSERT INTO rules (kind, scope, pattern, since, until) VALUES ('exclude', ?, ?, ?, ?)",
            [
                (f"config:{config}", pattern, since, until or math.inf)
                for config, pattern, since, until in json.loads(file.read_bytes())
            ],
        )


def _add_messages_of_local(connection: sqlite3.Connection, file: Path) -> None:
    """Add to `originals` what only local.db knew: its messages by the host's id, and how far it had read."""
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as local:
        messages = local.execute("SELECT scope, ref, epoch, session, id FROM records WHERE kind = 'turn' AND ref != ''")
        rows = [(scope, fingerprint(ref, at), session, id, at, 0) for scope, ref, at, session, id in messages]
        # Among these ids are the hashes, as above, of the messages that format 1 had forgotten.
        rows += [(scope, id, "", None, 0, 1) for scope, id in local.execute("SELECT scope, id FROM forgotten")]
        is_format_1 = local.execute("PRAGMA user_version").fetchone()[0] == 1
        read_until = (
            f"SELECT scope, id, {'last_at' if is_format_1 else 'read_by_format_1'} FROM sessions WHERE has_file"
        )
        rows += [(scope, f"format 1 read {id}", id, None, at, 0) for scope, id, at in local.execute(read_until) if at]
        connection.executemany("INSERT OR IGNORE INTO originals VALUES (?, ?, ?, ?, ?, ?)", rows)


OUTBOX_SCHEMA = Schema(_create, [outbox_001_initial, outbox_002_forgets_and_pauses, outbox_003_rules_and_jobs])
