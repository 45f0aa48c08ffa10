"""Text on its way in (sanitize, secrets, injected) and on its way out to a model (render)."""
