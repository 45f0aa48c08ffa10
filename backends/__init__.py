"""The built-in backends. Internal: choose one by name, and the registry loads it."""
