"""config.yml as it was written: each value as text, with its place in the file.

Values stay text until the schema gives them a type, so that `backend: off` is not read as False.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from afterword._errors import ConfigError
from afterword._settings.written import WrittenValue, WrittenValues, read_config
from afterword._system import limits

_MAX_ENTRIES = 100_000  # With aliases, a small file can expand to any number of entries.


@dataclass(frozen=True)
class Entry:
    """`name` is dotted, whether or not the file nests it."""

    name: str
    key: yaml.Node
    node: yaml.Node
    parent: yaml.MappingNode

    @property
    def line(self) -> int:
        return self.key.start_mark.line + 1

    @property
    def value(self) -> Any:
        """Text, a list of texts, or None when blank. A mapping gives `{}`: its members are entries of their own."""
        if isinstance(self.node, yaml.SequenceNode):
            return [item.value if isinstance(item, yaml.ScalarNode) else None for item in self.node.value]
        if isinstance(self.node, yaml.MappingNode):
            return {}
        return None if self.node.tag.endswith(":null") else self.node.value.strip() or None


@dataclass(frozen=True)
class Document:
    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "Document":
        return cls(path, read_config(path))

    @cached_property
    def root(self) -> yaml.MappingNode | None:
        try:
            self._check_limits()
            documents = yaml.compose_all(self._spaced, yaml.SafeLoader)
            roots = [node for node in documents if not node.tag.endswith(":null")]
        except yaml.YAMLError as error:
            raise ConfigError(self._explain(error)) from None  # PyYAML's own text quotes the line, token and all.
        root = roots[0] if roots else None
        if len(roots) > 1 or not isinstance(root, yaml.MappingNode | None):
            raise ConfigError(f"{self.path}: expected one mapping of sections, such as `memory:` and its settings.")
        return root

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """If a name occurs twice, the later entry is used."""
        if not self.root:
            return {}
        entries = {}
        for count, entry in enumerate(self._walk(self.root, "", 0)):
            if count > _MAX_ENTRIES:
                raise ConfigError(f"{self.path}: its aliases expand to over {_MAX_ENTRIES:,} keys. Use fewer aliases.")
            entries[entry.name] = entry
        return entries

    @property
    def values(self) -> WrittenValues:
        return {name: WrittenValue(entry.value, self.origin(entry)) for name, entry in self.entries.items()}

    def origin(self, entry: Entry) -> str:
        return f"{self.path}:{entry.line}"

    @property
    def _spaced(self) -> str:
        """Text pasted from a web page may be indented with no-break spaces."""
        return self.text.replace("\xa0", " ")

    def _walk(self, mapping: yaml.MappingNode, prefix: str, depth: int) -> Iterator[Entry]:
        if depth > limits.CONFIG_DEPTH:
            raise ConfigError(f"{self.path}:{mapping.start_mark.line + 1}: an alias refers to itself. Remove it.")
        for key, node in sorted(mapping.value, key=lambda pair: not pair[0].tag.endswith(":merge")):
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.tag.endswith(":merge"):
                bases = node.value if isinstance(node, yaml.SequenceNode) else [node]
                for base in reversed(bases):
                    yield Entry("<<", key, base, mapping)  # This makes even an empty merge count towards the limit.
                    if isinstance(base, yaml.MappingNode):
                        yield from self._walk(base, prefix, depth + 1)
                continue
            yield Entry(prefix + key.value, key, node, mapping)
            if isinstance(node, yaml.MappingNode):
                yield from self._walk(node, f"{prefix}{key.value}.", depth + 1)

    def _check_limits(self) -> None:
        depth = aliases = 0
        for event in yaml.parse(self._spaced, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            elif isinstance(event, yaml.AliasEvent):
                aliases += 1
            if depth > limits.CONFIG_DEPTH:
                raise ConfigError(f"{self.path} nests deeper than {limits.CONFIG_DEPTH} levels. Flatten it.")
            if aliases > limits.CONFIG_ALIASES:
                raise ConfigError(f"{self.path} has over {limits.CONFIG_ALIASES} aliases. Use fewer.")

    def _explain(self, error: yaml.YAMLError) -> str:
        if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
            return f"{self.path} holds characters that YAML does not allow. Save it as plain UTF-8 text."
        has_tab = "\\t" in str(error.problem)
        fix = "Indent with spaces, not tabs." if has_tab else "Check the indents, colons and quotes."
        return f"{self.path}:{error.problem_mark.line + 1}: not valid YAML ({error.problem}). {fix}"
