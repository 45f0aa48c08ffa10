"""Cues: the hashes by which a tool hook finds the remedy for an error. The script is read only if there is an error."""

from afterword._text.strings import fingerprint
from afterword._text.tool_errors import errors_in


def cue(cause: str, subject: str, tool: str) -> str:
    """The hash under which a remedy is filed. Lessons' ids are made from it, so its form must not change."""
    return fingerprint("cue", cause, subject, tool)


def cues_of(script: str, output: str) -> list[str]:
    """The cues of a call's errors. Most calls have none."""
    if not (errors := errors_in(output)):
        return []
    from afterword._text.blame import blame
    from afterword._text.shell import parse

    return [cue(each.cause, each.subject, each.tool) for each in blame(script, parse(script), errors).values()]
