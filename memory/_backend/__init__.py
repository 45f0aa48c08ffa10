"""The backend contract (contract.py), and how the core finds a backend (registry.py) and holds one (handle.py)."""
