"""Load the settings. Arguments override the environment, which overrides config.yml."""

import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from afterword._backend.contract import Backend
from afterword._backend.registry import installed_backends, is_built_in, load_backends
from afterword._errors import ConfigError, StorageError
from afterword._settings.cache import SettingsCache
from afterword._settings.exclude import EXCLUDE, Exclusion, parse_exclusions
from afterword._settings.omp import OMP_BACKENDS, as_omp_reads
from afterword._settings.schema import BACKEND, BACKEND_VARIABLE, Key, Schema, Settings
from afterword._settings.written import WrittenValues, read_config
from afterword.migrations.settings import LEGACY_SWITCH, legacy_backend, migrated_text

StrPath = str | os.PathLike[str]

_OWN_FILE = "To use both, give Afterword a config.yml of its own."


@dataclass
class _Layer:
    """The values that one source gives, by setting name, and where each of them was set."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, value: object, origin: str) -> None:
        if value not in (None, ""):
            self.values[name], self.origins[name] = value, origin

    def add_as_omp_reads(self, key: Key, value: object, origin: str, warnings: list[str]) -> None:
        value, remark = as_omp_reads(key, value, is_variable=origin == key.rules.get("env"))
        self.add(key.name, value, origin)
        if remark:
            warnings.append(f"{origin}: {key.name} {remark}.")


@dataclass(frozen=True)
class ConfigFile:
    """`overrides` are the settings that a program gave. They count for more than the file and the environment."""

    home: Path
    path: Path
    overrides: WrittenValues = field(default_factory=dict, repr=False, hash=False)

    @classmethod
    def locate(cls, home: StrPath | None, config: StrPath | None, *, must_exist: bool = True) -> "ConfigFile":
        """`must_exist` is about a file that the user named. The default one is always optional."""
        folder = _absolute(home or _variable("AFTERWORD_HOME") or "~/.afterword")
        chosen = config or _variable("AFTERWORD_CONFIG")
        if not chosen:
            usual, other = folder / "config.yml", folder / "config.yaml"
            return cls(folder, other if os.path.exists(other) and not os.path.exists(usual) else usual)  # noqa: PTH110
        if must_exist and not _absolute(chosen).exists():
            raise ConfigError(f"There is no config file at {chosen}. Create it, or correct the path.")
        return cls(folder, _absolute(chosen))

    def version(self) -> tuple[int, ...] | None:
        """A value that changes whenever the file does. None if there is no file."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino

    def changed_at(self) -> float:
        """When the file was last saved, in seconds since the epoch."""
        version = self.version()
        return min(version[0] / 1e9, time.time()) if version else time.time()

    def chose_backend(self, settings: Settings) -> bool:
        """Whether this file names the backend, and nothing overrides it."""
        return settings.origins.get(BACKEND, "").startswith(str(self.path))

    def omp_backend(self) -> str | None:
        """The backend that the file chooses, if only omp has it."""
        from afterword._settings.yaml_file import Document

        entry = Document.read(self.path).values.get(BACKEND)
        name = str(entry.value).strip().lower() if entry else ""
        return name if _is_only_in_omp(name) else None

    def save(self, name: str, value: str) -> None:
        from afterword._settings.yaml_edit import edit_file, with_setting

        edit_file(self.path, self.home, lambda document: with_setting(document, name, value))

    def save_exclusions(self, change: Callable[[list[Exclusion]], list[str]]) -> None:
        """`change` is given the entries that the file has, and returns those that it is to have."""
        from afterword._settings.yaml_edit import edit_file
        from afterword._settings.yaml_file import Document
        from afterword._settings.yaml_lists import with_list

        def edit(document: Document) -> str:
            entry = document.values.get(EXCLUDE)
            value = _expanded(entry.value) if entry else None
            return with_list(
                document, EXCLUDE, change(parse_exclusions(value, entry.origin) if entry and value else [])
            )

        edit_file(self.path, self.home, edit)

    def save_backend(self, name: str) -> None:
        from afterword._settings.yaml_edit import edit_file, with_setting

        edit_file(self.path, self.home, lambda document: with_setting(document, BACKEND, name, replacing=LEGACY_SWITCH))
        self.path.touch()  # Even if the text is the same, running agents must see that a choice was made.

    def load(self, *, backend: str | None = None, model: str | None = None) -> Settings:
        """`model` overrides the setting of that name, in each section that has one."""
        warnings: list[str] = []
        cache, text = SettingsCache(self.home), read_config(self.path)
        written = cache.written_values(self.path, text)
        if written is None:
            written = self._parse_and_migrate(text, warnings)
        chosen = _choose_backend(backend, written)
        if self._is_omp_choice(chosen):
            name, origin = chosen.values[BACKEND], chosen.origins[BACKEND]
            warnings.append(f"{origin}: {name} is one of omp's own backends, so Afterword's memory is off. {_OWN_FILE}")
            chosen.values[BACKEND] = "off"
        name = chosen.values.get(BACKEND, "off")
        backends = _load_backends(name, chosen.origins.get(BACKEND, "default"), cache)
        schema = Schema(backends)
        live_sections = ("memory", backends[name].settings_section or name)
        for key in schema.keys.values():
            if key.attribute == "model":
                chosen.add(key.name, model, "the model argument")
        from_argument = _argument_layer(self.overrides, schema, cache)
        from_environment = _environment_layer(schema, warnings)
        from_file = _file_layer(written, schema, live_sections, warnings)
        exclusions, exclusions_in_file = _take_exclusions(from_argument, from_environment, from_file)
        layers = [chosen, from_argument, from_environment, from_file]
        origins = {name: origin for layer in reversed(layers) for name, origin in layer.origins.items()}
        values = _checked_values(layers, schema, origins, live_sections, cache, warnings)
        if not warnings and text == read_config(self.path):  # A migration may have rewritten it.
            cache.set_written_values(self.path, text, written, schema)
        if origins and (
            backends[name].stores_memories or cache.path.exists()
        ):  # While memory is off, no file is created.
            cache.save()
        if exclusions:
            values[EXCLUDE] = tuple(each.written for each in exclusions)
            origins[EXCLUDE] = ", ".join(dict.fromkeys(each.origin for each in exclusions))
        return Settings(
            backend_class=backends[name],
            off_class=backends["off"],
            exclusions=exclusions,
            exclusions_in_file=exclusions_in_file,
            sections=_sections(values, schema),
            other_sections=_other_sections({**written, **self.overrides}, schema),
            keys=schema.keys,
            origins={name: origin for name, origin in origins.items() if name in values},
            warnings=tuple(warnings),
        )

    def _is_omp_choice(self, chosen: _Layer) -> bool:
        """omp shares only the file, so the same name in an argument or a variable is a mistake."""
        return chosen.origins.get(BACKEND, "").startswith(str(self.path)) and _is_only_in_omp(chosen.values[BACKEND])

    def _parse_and_migrate(self, text: str, warnings: list[str]) -> WrittenValues:
        from afterword._settings.yaml_edit import edit_file
        from afterword._settings.yaml_file import Document

        written = Document(self.path, text).values
        if legacy_backend(written):
            try:
                edit_file(self.path, self.home, migrated_text, backup=True)
            except (StorageError, ConfigError) as error:
                warnings.append(f"{LEGACY_SWITCH} is honoured, but could not be rewritten as {BACKEND}: {error}")
                return written
            written = Document.read(self.path).values
        if legacy := written.get(LEGACY_SWITCH):
            warnings.append(f"{legacy.origin}: {LEGACY_SWITCH} is ignored; {BACKEND} decides. Remove it.")
        return written


def builtin_keys() -> dict[str, Key]:
    """The settings of the core and of the built-in backends, by name."""
    return Schema(load_backends(installed_backends(), "off")).keys


def _absolute(path: StrPath) -> Path:
    return Path(path).expanduser().absolute()


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _choose_backend(argument: str | None, written: WrittenValues) -> _Layer:
    """This setting is read before the others, because it decides which settings there are."""
    layer = _Layer()
    if legacy := legacy_backend(written):
        layer.add(BACKEND, legacy, written[LEGACY_SWITCH].origin)
    if entry := written.get(BACKEND):
        layer.add(BACKEND, _expanded(entry.value), entry.origin)
    layer.add(BACKEND, _variable(BACKEND_VARIABLE), BACKEND_VARIABLE)
    layer.add(BACKEND, argument, "the backend argument")
    if layer.values:
        name = str(layer.values[BACKEND]).strip().lower()
        layer.values[BACKEND] = "off" if name == "false" else name  # Some YAML tools rewrite a bare `off` as `false`.
    return layer


def _is_only_in_omp(name: str) -> bool:
    return name in OMP_BACKENDS and name not in installed_backends()


def _load_backends(name: str, origin: str, cache: SettingsCache) -> dict[str, type[Backend]]:
    if name in cache.backend_locations:
        with suppress(ConfigError):  # A backend may have moved since it was cached.
            return load_backends(cache.backend_locations, name)
    cache.backend_locations = installed = installed_backends()
    if name not in installed:
        choices = ", ".join(sorted(installed))
        raise ConfigError(f"{origin}: there is no backend named {name!r}. Choose one of: {choices}.")
    return load_backends(installed, name)


def _checked_values(
    layers: Sequence[_Layer],
    schema: Schema,
    origins: Mapping[str, str],
    live_sections: Collection[str],
    cache: SettingsCache,
    warnings: list[str],
) -> dict[str, Any]:
    """A bad setting of a backend that is not live is only warned of. It keeps its default, unless it is a secret."""
    raw = {name: value for layer in reversed(layers) for name, value in layer.values.items()}
    values = cache.checked_values(raw, schema) if raw else {}
    if values is not None:
        return values
    from afterword._settings.validate import validate

    values, faults = validate([layer.values for layer in layers], schema, origins)
    if fatal := [fault for name, fault in faults.items() if name.partition(".")[0] in live_sections]:
        raise ConfigError("\n".join(fatal))
    if not faults:
        cache.set_checked_values(raw, values, schema)
    warnings += (f"{fault} It is ignored while that backend is not in use." for fault in faults.values())
    secrets = (name for name in faults if name in raw and schema.keys[name].rules.get("secret"))
    return values | {name: str(raw[name]) for name in secrets}


def _take_exclusions(
    argument: _Layer, environment: _Layer, file: _Layer
) -> tuple[tuple[Exclusion, ...], tuple[Exclusion, ...]]:
    """Those in effect, and those in the file. They depend on the environment, so they are checked outside the cache.

    The variable adds to the file's list. If it replaced that, setting it would let the other folders in unnoticed.
    """

    def take(layer: _Layer) -> tuple[Exclusion, ...]:
        return tuple(parse_exclusions(layer.values.pop(EXCLUDE, []), layer.origins.pop(EXCLUDE, "")))

    is_overridden = EXCLUDE in argument.values
    given, in_variable, in_file = take(argument), take(environment), take(file)
    return given if is_overridden else in_file + in_variable, in_file


def _environment_layer(schema: Schema, warnings: list[str]) -> _Layer:
    layer = _Layer()
    for key in schema.keys.values():
        if variable := key.rules.get("env"):
            layer.add_as_omp_reads(key, _variable(variable), variable, warnings)
    return layer


def _file_layer(written: WrittenValues, schema: Schema, live_sections: Collection[str], warnings: list[str]) -> _Layer:
    layer = _Layer()
    for name, entry in written.items():
        if name in schema.classes and entry.value not in (None, {}):
            fault = f"{entry.origin}: `{name}` is a section. Put `key: value` lines under it, indented."
            if name in live_sections:
                raise ConfigError(fault)
            warnings.append(fault)
        elif name in schema.keys:
            layer.add_as_omp_reads(schema.keys[name], _expanded(entry.value), entry.origin, warnings)
        elif advice := _advice_on_unknown_key(name, schema):
            warnings.append(f"{entry.origin}: {name} is not a setting, and is ignored. {advice}")
    return layer


def _argument_layer(overrides: WrittenValues, schema: Schema, cache: SettingsCache) -> _Layer:
    """No other program shares this argument, so a key that nothing reads is a mistake, and an error."""
    layer = _Layer()
    for name, entry in overrides.items():
        section = name.partition(".")[0]
        if name in schema.keys:
            layer.add(name, entry.value, entry.origin)
        elif advice := _advice_on_unknown_key(name, schema):
            raise ConfigError(f"{entry.origin}: {name} is not a setting. {advice}")
        elif section not in schema.classes and not _has_plug_ins(cache):
            raise ConfigError(
                f"{entry.origin}: there is no section `{section}`. Use one of: {', '.join(schema.classes)}."
            )
    return layer


def _has_plug_ins(cache: SettingsCache) -> bool:
    """A plug-in may read any section, and is not imported unless it is chosen."""
    return not all(map(is_built_in, cache.backend_locations.values()))


def _expanded(value: object) -> object:
    """A value that is wholly `${NAME}` comes from the environment."""
    reference = re.fullmatch(r"\$\{(\w+)\}", value) if isinstance(value, str) else None
    return _variable(reference[1]) if reference else value


def _advice_on_unknown_key(name: str, schema: Schema) -> str | None:
    """None if the key deserves no warning, as when it belongs to another program that shares the file."""
    section, _, member = name.partition(".")
    ignored = getattr(schema.classes.get(section), "ignored_keys", ())
    if name.count(".") != 1 or name == LEGACY_SWITCH or member in ignored:
        return None
    from difflib import get_close_matches

    is_ours = section in schema.classes
    spellings = {known.lower(): known for known in schema.keys}
    in_another_section = [known for known in spellings if is_ours and known.endswith(f".{member.lower()}")]
    close = in_another_section or get_close_matches(name.lower(), spellings, n=1, cutoff=0.8 if is_ours else 0.9)
    if close:
        return f"Did you mean {spellings[close[0]]}?"
    return "`afterword doctor` lists them all." if is_ours else None


def _sections(values: dict[str, Any], schema: Schema) -> dict[str, Any]:
    members: dict[str, dict[str, Any]] = {section: {} for section in schema.classes}
    for name, value in values.items():
        key = schema.keys[name]
        members[key.section][key.attribute] = value
    return {section: settings_class(**members[section]) for section, settings_class in schema.classes.items()}


def _other_sections(written: WrittenValues, schema: Schema) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for name, entry in written.items():
        section, _, member = name.partition(".")
        if member and section not in schema.classes and entry.value != {}:
            sections.setdefault(section, {})[member] = _expanded(entry.value)
    return sections
