"""Limits on input, each well above real use. docs/limits.md lists them for users."""

CONFIG_BYTES = 1_000_000
CONFIG_ALIASES = 200
CONFIG_DEPTH = 32
ITEM_CHARS = 1_000_000
LABEL_CHARS = 512  # a session id, speaker, ref, user, project name or metadata value
METADATA_KEYS = 32
METADATA_KEY_CHARS = 64
QUERY_CHARS = 100_000
SCRIPT_CHARS = 50_000  # of one tool call's shell script
TOOL_CALLS = 10_000  # in one turn
NOTE_SOURCES = 1_000
TEAM_NOTES = 500  # files and folders under .afterword/notes
TEAM_NOTE_BYTES = 32_000
FRONT_MATTER_CHARS = 4_000
INSTRUCTION_BYTES = 1_000_000  # of a file that a note is added to
RECALL_HITS = 1_000
LISTED_ENTRIES = 1_000_000_000
JSON_RECORD_CHARS = 32_000_000  # one line of JSON Lines
JSON_DOCUMENT_CHARS = 100_000_000
REPLY_BYTES = 32_000_000
BANKS = 50_000  # listed by one request, which must fit in a reply
HOOK_EVENT_BYTES = 16_000_000
