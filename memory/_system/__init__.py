"""Files, SQLite, HTTP, threads and size limits. Nothing here knows about memories."""
