"""Settings: what they are (schema.py), loading and checking them, and reading and editing config.yml."""
