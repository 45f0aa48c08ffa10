"""Migrations of settings and databases. Each list is append-only: never edit or reorder a released entry."""
