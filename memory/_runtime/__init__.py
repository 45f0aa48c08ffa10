"""What a `Memory` shares with its sessions: the live backend (runtime.py), saving notes, and health reports."""
