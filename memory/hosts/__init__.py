"""Serving coding agents: the entry for their hooks, the worker behind those, and `setup`."""
