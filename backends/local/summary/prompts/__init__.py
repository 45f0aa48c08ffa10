"""The prompts, as text files beside this one."""

import re
from functools import cache
from pathlib import Path
from string import Template

from afterword._text.injected import OWN_REQUEST

_CLOSING_TAG = re.compile(r"<(?=/\s*(?:session|notes|evidence)\s*>)", re.I)


@cache
def template(name: str) -> str:
    return Path(__file__).with_name(f"{name}.txt").read_text(encoding="utf-8").strip()


def fill(name: str, **values: object) -> str:
    return f"{OWN_REQUEST}\n{fill_part(name, **values)}"


def fill_part(name: str, **values: object) -> str:
    """Closing tags in the values are altered, so that a value cannot end the tag that encloses it."""
    safe = {key: _CLOSING_TAG.sub("‹", str(value)) for key, value in values.items()}
    return Template(template(name)).substitute(safe)
