"""Change a list in config.yml. One with an item on each line keeps that layout, and its comments."""

import json
import re
from collections.abc import Sequence

import yaml

from afterword._errors import ConfigError
from afterword._settings.yaml_edit import with_value
from afterword._settings.yaml_file import Document


def with_list(document: Document, setting: str, items: Sequence[str]) -> str:
    """The document's text with the setting changed. In `items`, those that stay come first, in their old order."""
    entry, as_json = document.entries.get(setting), json.dumps(list(items), ensure_ascii=False)
    if entry and isinstance(entry.node, yaml.SequenceNode) and not entry.node.flow_style:
        text = _with_lines(document.text, entry.node, items)
    else:
        text = with_value(document, setting, as_json, as_json)
    try:
        edited = Document(document.path, text)
        if _values(edited) == _values(document, without=setting) | ({setting: list(items)} if items else {}):
            return text
    except ConfigError:
        pass
    raise ConfigError(f"{document.path} cannot be edited safely as it is laid out. Set `{setting}: {as_json}` by hand.")


def _with_lines(text: str, node: yaml.SequenceNode, items: Sequence[str]) -> str:
    lines = re.findall(r"[^\r\n]*(?:\r\n|\n|\r)|[^\r\n]+", text)
    newline = next((ending for ending in ("\r\n", "\n", "\r") if ending in text), "\n")
    present = {str(item.value).strip() for item in node.value}
    last = min(node.value[-1].end_mark.line, len(lines) - 1)
    if not lines[last].endswith(("\r", "\n")):
        lines[last] += newline
    indent = " " * node.start_mark.column
    added = [f"{indent}- {json.dumps(item, ensure_ascii=False)}{newline}" for item in items if item not in present]
    lines[last + 1 : last + 1] = added
    for item in reversed(node.value):
        if str(item.value).strip() not in items:
            del lines[item.start_mark.line : item.end_mark.line + 1]
    return "".join(lines)


def _values(document: Document, without: str = "") -> dict[str, object]:
    values = {name: entry.value for name, entry in document.entries.items() if name != without}
    return {name: value for name, value in values.items() if value not in (None, {}, [])}
