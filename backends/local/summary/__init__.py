"""The summariser, which works by map and reduce.

The map step has a model read each session and write notes. The reduce step merges the notes of all sessions and writes
the briefing from them. The results are shown in a digest for each session, MEMORY.md and memory_summary.md.
"""
