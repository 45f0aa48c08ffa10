"""The live backend, the queue and the workers that a `Memory` shares with its sessions."""
