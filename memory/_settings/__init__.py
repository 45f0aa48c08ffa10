"""Settings: what they are (schema), reading them (document, loader, validation) and changing them (editor)."""
