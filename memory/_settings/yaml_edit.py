"""Change one line of config.yml, and leave every comment, key and line ending as it was."""

import json
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

import yaml

from afterword._errors import ConfigError, StorageError
from afterword._settings.yaml_file import Document, Entry
from afterword._system.files import encoding_of, storage_errors, write_atomically
from afterword._system.locks import file_lock


def edit_file(path: Path, home: Path, change: Callable[[Document], str], *, backup: bool = False) -> None:
    """The file is read and rewritten under one lock, so that two editors cannot undo each other's change."""
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & stat.S_IWUSR):
        raise StorageError(f"{path} is read-only. Make it writable, or set AFTERWORD_BACKEND instead.")
    with file_lock(home / "run" / "config.lock", wait=10) as won, storage_errors(path):
        if not won:
            raise StorageError(f"Another program is changing {path}. Try again.")
        document = Document.read(path)
        text = change(document)
        if text == document.text:
            return
        original = path.read_bytes() if path.exists() else b""
        if backup:
            write_atomically(path.with_name(f"{path.name}.bak"), original)
        write_atomically(path, text.encode(encoding_of(original)))


def with_setting(document: Document, setting: str, value: str, *, replacing: str | None = None) -> str:
    """The document's text with one setting changed, and without the setting named by `replacing`."""
    text = document.text
    if old := document.entries.get(replacing or ""):
        if old.parent is document.root and not old.parent.flow_style and setting not in document.entries:
            text = _splice(text, old.key.start_mark.index, old.node.end_mark.index, f"{setting}: {value}")
        else:
            text = _without(text, old)
    edited = Document(document.path, text)
    try:
        edited = Document(document.path, with_value(edited, setting, _as_yaml(value), _quoted(value)))
        expected = {key: each for key, each in _values(document).items() if key != replacing} | {setting: value}
        if _values(edited) == expected:
            return edited.text
    except ConfigError:
        pass
    raise ConfigError(f"{document.path} cannot be edited safely as it is laid out. Set `{setting}: {value}` by hand.")


def _values(document: Document) -> dict[str, object]:
    return {name: entry.value for name, entry in document.entries.items() if entry.value not in (None, {})}


def _quoted(plain: str) -> str:
    return json.dumps(plain, ensure_ascii=False)


def _as_yaml(plain: str) -> str:
    """Other programs read a bare `off` as false."""
    return plain if re.fullmatch(r"\w[\w.-]*", plain) and plain != "off" else _quoted(plain)


def with_value(document: Document, setting: str, value: str, quoted: str) -> str:
    """`value` is YAML on one line. `quoted` is the same as JSON, for a file that is written in that."""
    section_name, _, key = setting.partition(".")
    text, root = document.text, document.root
    newline = next((ending for ending in ("\r\n", "\n", "\r") if ending in text), "\n")

    if entry := document.entries.get(setting):
        start, end = entry.node.start_mark.index, entry.node.end_mark.index
        return _splice(text, start, end, value if start < end else f" {value}")

    section = document.entries.get(section_name)
    if section and isinstance(section.node, yaml.MappingNode):
        return _insert_first(text, section.node, f"{key}: {value}", newline)
    if section:
        start, end = section.node.start_mark.index, section.node.end_mark.index
        if start < end or section.parent.flow_style:
            return _splice(text, start, end, f"{{{key}: {value}}}")
        indent = " " * (section.key.start_mark.column + 2)
        at = _line_end(text, end)
        return _splice(text, at, at, f"{newline}{indent}{key}: {value}")

    if root and root.flow_style:
        return _insert_first(text, root, f'"{section_name}": {{"{key}": {quoted}}}', newline)
    end = root.end_mark.index if root else len(text)
    indent = " " * root.value[0][0].start_mark.column if root else ""
    lead = newline if end and text[end - 1] not in "\r\n" else ""
    return _splice(text, end, end, f"{lead}{indent}{section_name}:{newline}{indent}  {key}: {value}{newline}")


def _insert_first(text: str, mapping: yaml.MappingNode, pair: str, newline: str) -> str:
    if mapping.flow_style:
        at = text.index("{", mapping.start_mark.index) + 1
        return _splice(text, at, at, pair + (", " if mapping.value else ""))
    first = mapping.value[0][0].start_mark
    return _splice(text, first.index, first.index, pair + newline + " " * first.column)


def _without(text: str, entry: Entry) -> str:
    start, end = entry.key.start_mark.index, entry.node.end_mark.index
    if entry.parent.flow_style:
        return text[:start] + re.sub(r"^\s*,[ \t]*", "", text[end:])
    line_end = _line_end(text, end)
    if comment := text[end:line_end].strip():
        return _splice(text, start, line_end, comment)
    return text[:start].rstrip(" ") + re.sub(r"^(\r\n|\n|\r)", "", text[line_end:])


def _line_end(text: str, position: int) -> int:
    ending = re.compile(r"[\r\n]").search(text, position)
    return ending.start() if ending else len(text)


def _splice(text: str, start: int, end: int, replacement: str) -> str:
    return text[:start] + replacement + text[end:]
