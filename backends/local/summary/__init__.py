"""The summariser: turns → notes (map) → one digest a session (reduce) → MEMORY.md and memory_summary.md (reduce)."""
