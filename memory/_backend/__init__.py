"""The backend contract, and how the core finds and holds a backend."""
