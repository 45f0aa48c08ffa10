"""Turn an agent's final output into the text that is stored as its reply."""

import json

from pydantic_core import to_jsonable_python


def reply_text(output: object) -> str:
    """Text stays as it is, and a structured output becomes JSON. What JSON cannot hold, such as an image, gives ""."""
    if type(output) is str:
        return output
    try:
        data = to_jsonable_python(output, fallback=_text_of_object)
    except ValueError:
        return ""
    if data is None:
        return ""
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _text_of_object(value: object) -> str | None:
    """An object without a `__str__` would give its repr, which says nothing that is worth remembering."""
    text = str(value)
    return None if text == repr(value) else text
