"""Find the script and the files in a tool call's arguments, whichever host or runtime named them."""

import json
import re
from collections.abc import Mapping
from typing import Any

_PATH_KEYS = ("file_path", "filePath", "notebook_path", "absolute_path", "path")
_PATCHED_FILE = r"(?m)^\*\*\* (?:Add|Update|Delete) File: (.+)$"


def as_fields(arguments: object) -> Mapping[str, Any]:
    """Arguments come as an object, as JSON text, or, for a patch, as raw text."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return {"input": arguments}
    return arguments if isinstance(arguments, Mapping) else {}


def script_in(fields: Mapping[str, Any]) -> str:
    command = fields.get("command") or fields.get("cmd")
    if not isinstance(command, list):
        return command if isinstance(command, str) else ""
    words = list(map(str, command))
    return words[2] if len(words) == 3 and words[1] in ("-c", "-lc") else " ".join(words)


def patched_paths(fields: Mapping[str, Any]) -> list[str]:
    patch = fields.get("input")
    return re.findall(_PATCHED_FILE, patch if patch and isinstance(patch, str) else script_in(fields))


def paths_in(fields: Mapping[str, Any]) -> list[str]:
    named = (fields.get(key) for key in _PATH_KEYS)
    return patched_paths(fields) or [path for path in named if path and isinstance(path, str)][:1]
