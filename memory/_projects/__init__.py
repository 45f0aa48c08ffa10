"""Which project is in which folder, now and in the past."""
