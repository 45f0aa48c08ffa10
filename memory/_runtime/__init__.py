"""What a `Memory` shares with its sessions: the live backend (runtime.py), and the operations that need its parts."""
