"""Load the settings. Arguments override the environment, which overrides config.yml."""

import json
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from afterword._backend.registry import installed_backends, is_built_in, load_backends
from afterword._errors import ConfigError, StorageError
from afterword._settings.addresses import withhold_keys
from afterword._settings.exclude import EXCLUDE, Exclusion
from afterword._settings.file import (
    Changes,
    WrittenValue,
    WrittenValues,
    edit_config,
    parse_config,
    read_config,
    respelled,
)
from afterword._settings.paths import StrPath as StrPath
from afterword._settings.paths import agent_dir, config_path, named_config, variable
from afterword._settings.privacy import (
    BACKEND,
    OMP_BACKENDS,
    PRIVACY_SETTINGS,
    Privacy,
    PrivacyConfigError,
    backend_name,
    exclusions_of,
    privacy_errors,
    read_privacy,
)
from afterword._settings.schema import BACKEND_VARIABLE, Key, Schema, Settings, as_omp_reads
from afterword._system.files import file_version, write_atomically
from afterword._text.strings import fingerprint
from afterword.migrations.settings import LEGACY_SWITCH, pending_changes

_ARGUMENT = "the settings argument"
_READ_FIRST = ("memory", *PRIVACY_SETTINGS)  # These are needed before the schema is known.
_Layer = dict[str, WrittenValue]  # the values that one source gives, by setting name


@dataclass(frozen=True)
class ConfigFile:
    """`overrides` are the settings that a program gave. They count for more than the file and the environment."""

    home: Path
    path: Path
    overrides: WrittenValues = field(default_factory=dict, repr=False, hash=False)

    @classmethod
    def locate(cls, home: StrPath | None, config: StrPath | None, *, must_exist: bool = True) -> "ConfigFile":
        """`must_exist` is about a file that the user named. The default one is always optional."""
        if must_exist and (named := named_config(config)) and not named.exists():
            raise ConfigError(f"There is no config file at {named}. Create it, or correct the path.")
        return cls(agent_dir(home), config_path(agent_dir(home), config))

    def version(self) -> tuple[int, ...] | None:
        """A value that changes whenever the file does. None if there is no file."""
        return file_version(self.path) or None

    def changed_at(self) -> float:
        """When the file was last saved or put in place. A restored backup keeps its mtime, so the ctime counts too."""
        version = self.version()
        return min(max(version[:2]) / 1e9, time.time()) if version else time.time()

    def unknown_backend(self) -> str | None:
        """The backend that the file names, if it is not installed: one of omp's, or a slip."""
        entry = self._read().get(BACKEND)
        name = backend_name(entry.expanded) if entry and entry.expanded else None
        return None if name in installed_backends() else name

    def save(self, name: str, value: str) -> None:
        self._edit(lambda _: {name: value})

    def written(self, *names: str) -> list[Any]:
        """What the file alone gives for each of these settings, or None."""
        values = respelled(self._read(), names)
        return [values[name].value if name in values else None for name in names]

    def save_exclusions(self, change: Callable[[Sequence[Exclusion]], list[str]]) -> None:
        """`change` is given the entries that the file has, and returns those that it is to have."""
        self._edit(lambda written: {EXCLUDE: change(exclusions_of(written.get(EXCLUDE)))})

    def save_backend(self, name: str) -> None:
        def change(written: WrittenValues) -> Changes:
            return {BACKEND: name, LEGACY_SWITCH: None} if LEGACY_SWITCH in written else {BACKEND: name}

        self._edit(change)
        self.path.touch()  # Even if the text is the same, running agents must see that a choice was made.

    def privacy(self) -> Privacy:
        """What the file alone says of the backend, `exclude` and `autoRetain`, whatever is wrong with other settings.

        It writes nothing and imports no backend. It raises `PrivacyConfigError` if those cannot be understood.
        """
        with privacy_errors():
            return _privacy(_migrated(self._read()), [])

    def load(self, *, backend: str | None = None, model: str | None = None) -> Settings:
        """The settings in effect. `model` overrides the setting of that name, in each section that has one.

        Raises `PrivacyConfigError` if the backend, `exclude` or `autoRetain` is at fault, or else `ConfigError`.
        """
        warnings: list[str] = []
        with privacy_errors():
            written = self._read_and_migrate(warnings)
            in_file = _privacy(written, warnings)
            overrides = _migrated_argument(self.overrides, warnings)
            choice, follows_file = _choose_backend(backend, overrides, written, in_file)
            name = choice.value if choice else "off"
            locations = _locations(name, choice.origin if choice else "default")
            backends = load_backends(locations, name)
        schema = Schema(backends)
        written = respelled(written, [*schema.classes, *schema.keys])
        live_sections = ("memory", backends[name].settings_section or name)
        chosen = {BACKEND: choice} if choice else {}
        if model:
            names = (key.name for key in schema.keys.values() if key.attribute == "model")
            chosen |= dict.fromkeys(names, WrittenValue(model, "the model argument"))
        from_argument = _argument_layer(overrides, schema, locations)
        from_environment = _environment_layer(schema, warnings)
        from_file = _file_layer(written, schema, live_sections, warnings)
        with privacy_errors():
            # The variable adds to the file's list. If it replaced that, it would let the other folders in unnoticed.
            exclusions = in_file.exclusions + exclusions_of(from_environment.get(EXCLUDE))
            exclusions = exclusions_of(from_argument[EXCLUDE]) if EXCLUDE in from_argument else exclusions
        layers = [chosen, from_argument, from_environment, from_file]
        layers = [{name: entry for name, entry in layer.items() if name != EXCLUDE} for layer in layers]
        secret_names = [name for name, key in schema.keys.items() if key.rules.get("secret")]
        secrets = tuple(str(layer[name].value) for layer in layers for name in secret_names if name in layer)
        withheld = withhold_keys(layers, schema.keys)
        warnings += (warning for name, warning in withheld.items() if schema.keys[name].section in live_sections)
        origins = {name: entry.origin for layer in reversed(layers) for name, entry in layer.items()}
        cache = self.home / "cache" / "settings.json"
        may_write = backends[name].stores_memories or cache.exists()  # While memory is off, no file is created.
        values = _checked_values(layers, origins, schema, live_sections, cache if may_write else None, warnings)
        if exclusions:
            values[EXCLUDE] = tuple(each.written for each in exclusions)
            origins[EXCLUDE] = ", ".join(dict.fromkeys(each.origin for each in exclusions))
        return Settings(
            backend_class=backends[name],
            off_class=backends["off"],
            given_secrets=secrets,
            exclusions=exclusions,
            in_file=in_file,
            follows_file=follows_file,
            sections=schema.instances(values),
            other_sections=_other_sections({**written, **self.overrides}, schema),
            keys=schema.keys,
            origins={name: origin for name, origin in origins.items() if name in values},
            warnings=tuple(warnings),
        )

    def _read(self) -> WrittenValues:
        return respelled(parse_config(self.path, read_config(self.path)), _READ_FIRST)

    def _edit(self, change: Callable[[WrittenValues], Changes], *, backup: bool = False) -> None:
        edit_config(self.path, self.home, lambda written: change(respelled(written, _READ_FIRST)), backup=backup)

    def _read_and_migrate(self, warnings: list[str]) -> WrittenValues:
        """The file's values, after rewriting it if it has an outdated setting."""
        written = self._read()
        if not _changes_due(written):
            return written
        try:
            self._edit(_changes_due, backup=True)
        except (StorageError, ConfigError) as error:
            warnings.append(f"{LEGACY_SWITCH} is honoured, but could not be rewritten as {BACKEND}: {error}")
        return _migrated(self._read())


def builtin_keys() -> dict[str, Key]:
    """The settings of the core and of the built-in backends, by name."""
    return Schema(load_backends(installed_backends(), "off")).keys


def flattened(settings: object) -> dict[str, WrittenValue]:
    """The `settings` argument of `Memory.open`, with its values as text, just as a file would give them."""
    example = '{"memory": {"recallEveryTurn": True}}'
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"settings must be a dict with the shape of config.yml, such as {example}.")
    values: dict[str, object] = {}
    for section, members in (settings or {}).items():
        if isinstance(members, Mapping):
            values |= {f"{section}.{name}": value for name, value in members.items()}
        elif "." in str(section):
            values[section] = members
        else:
            raise ConfigError(f"{_ARGUMENT}: `{section}` must be a section that holds settings, as in {example}.")
    return {name: WrittenValue(_as_text(name, value), _ARGUMENT) for name, value in values.items() if value is not None}


def _as_text(name: str, value: object) -> str | list[str]:
    if isinstance(value, list | tuple | set | frozenset):
        return [str(item) for item in value]
    if isinstance(value, Mapping) or callable(value):
        raise ConfigError(f"{_ARGUMENT}: {name} must be text, a number, a boolean or a list.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _changes_due(written: WrittenValues) -> Changes:
    if LEGACY_SWITCH not in written or written[LEGACY_SWITCH].conflict:
        return {}
    return pending_changes({name: entry.value for name, entry in written.items()})


def _migrated(written: WrittenValues) -> WrittenValues:
    """The values as they would be after the migration, which a read-only file does not get."""
    changes = _changes_due(written)
    kept = {name: entry for name, entry in written.items() if name not in changes}
    return kept | {name: WrittenValue(new, written[LEGACY_SWITCH].origin) for name, new in changes.items() if new}


def _migrated_argument(overrides: WrittenValues, warnings: list[str]) -> WrittenValues:
    migrated = _migrated(overrides)
    if LEGACY_SWITCH in migrated and BACKEND not in migrated:
        raise ConfigError(f"{_ARGUMENT}: {LEGACY_SWITCH} must be true or false.")
    _warn_of_legacy_switch(migrated, warnings)
    return migrated


def _warn_of_legacy_switch(written: WrittenValues, warnings: list[str]) -> None:
    if legacy := written.get(LEGACY_SWITCH):
        warnings.append(f"{legacy.origin}: {LEGACY_SWITCH} is ignored; {BACKEND} decides. Remove it.")


def _privacy(written: WrittenValues, warnings: list[str]) -> Privacy:
    privacy = read_privacy(written)
    _warn_of_legacy_switch(written, warnings)
    if not privacy.backend:
        return privacy
    origin = written[BACKEND].origin
    if privacy.backend in OMP_BACKENDS and privacy.backend not in installed_backends():
        warnings.append(
            f"{origin}: {privacy.backend} is one of omp's own backends, so Afterword's memory is off. "
            "To use both, give Afterword a config.yml of its own."
        )
        return privacy._replace(backend="off")
    _locations(privacy.backend, origin)
    return privacy


def _choose_backend(
    argument: str | None, overrides: WrittenValues, written: WrittenValues, in_file: Privacy
) -> tuple[WrittenValue | None, bool]:
    """The choice, and whether it was left to the file. It comes first, because it decides which settings there are."""
    for entry in (
        WrittenValue(argument, "the backend argument"),
        overrides.get(BACKEND),
        WrittenValue(variable(BACKEND_VARIABLE), BACKEND_VARIABLE),
    ):
        if entry and entry.value:
            return entry._replace(value=backend_name(entry.value)), False
    return written[BACKEND]._replace(value=in_file.backend) if in_file.backend else None, True


def _locations(name: str, origin: str) -> dict[str, str]:
    """Where the class of each installed backend is. Raises if `name` is not among them."""
    locations = installed_backends()
    if name not in locations:
        choices = ", ".join(sorted(locations))
        raise ConfigError(f"{origin}: there is no backend named {name!r}. Choose one of: {choices}.")
    return locations


def _argument_layer(overrides: WrittenValues, schema: Schema, locations: Mapping[str, str]) -> _Layer:
    """No other program shares this argument, so a key that nothing reads is a mistake, and an error."""
    # A plug-in may read any section, and is not imported unless it is chosen.
    has_plug_ins = not all(map(is_built_in, locations.values()))
    for name in (name for name in overrides if name not in schema.keys):
        section = name.partition(".")[0]
        if advice := _advice_on_unknown_key(name, schema):
            raise ConfigError(f"{_ARGUMENT}: {name} is not a setting. {advice}")
        if section not in schema.classes and not has_plug_ins:
            raise ConfigError(f"{_ARGUMENT}: there is no section `{section}`. Use one of: {', '.join(schema.classes)}.")
    return {name: entry for name, entry in overrides.items() if name in schema.keys and entry.value != ""}


def _environment_layer(schema: Schema, warnings: list[str]) -> _Layer:
    variables = {name: key.rules["env"] for name, key in schema.keys.items() if key.rules.get("env")}
    return _usable({name: WrittenValue(variable(each), each) for name, each in variables.items()}, schema, warnings)


def _file_layer(written: WrittenValues, schema: Schema, live_sections: Collection[str], warnings: list[str]) -> _Layer:
    for name, entry in written.items():
        if name in schema.classes and entry.value:
            fault = f"{entry.origin}: `{name}` is a section. Put `key: value` lines under it, indented."
            if name in live_sections:
                raise ConfigError(fault)
            warnings.append(fault)
        elif name not in schema.keys and (advice := _advice_on_unknown_key(name, schema)):
            warnings.append(f"{entry.origin}: {name} is not a setting, and is ignored. {advice}")
    known = {name: entry._replace(value=entry.expanded) for name, entry in written.items() if name in schema.keys}
    return _usable(known, schema, warnings)


def _usable(layer: _Layer, schema: Schema, warnings: list[str]) -> _Layer:
    """The values as omp reads them, without the blank ones."""
    usable = {}
    for name, entry in layer.items():
        key = schema.keys[name]
        value, remark = as_omp_reads(key, entry.value, is_variable=entry.origin == key.rules.get("env"))
        if remark:
            warnings.append(f"{entry.origin}: {name} {remark}.")
        if value not in (None, ""):
            usable[name] = entry._replace(value=value)
    return usable


def _advice_on_unknown_key(name: str, schema: Schema) -> str | None:
    """None if the key deserves no warning, as when it belongs to another program that shares the file."""
    section, _, member = name.partition(".")
    ignored = getattr(schema.classes.get(section), "ignored_keys", ())
    if name.count(".") != 1 or name == LEGACY_SWITCH or member.lower() in map(str.lower, ignored):
        return None
    is_ours = section in schema.classes
    spellings = {known.lower(): known for known in schema.keys}
    in_another_section = [known for known in spellings if is_ours and known.endswith(f".{member.lower()}")]
    close = in_another_section or get_close_matches(name.lower(), spellings, n=1, cutoff=0.8 if is_ours else 0.9)
    if close:
        return f"Did you mean {spellings[close[0]]}?"
    return "`afterword doctor` lists them all." if is_ours else None


def _checked_values(
    layers: Sequence[_Layer],
    origins: Mapping[str, str],
    schema: Schema,
    live_sections: Collection[str],
    cache: Path | None,
    warnings: list[str],
) -> dict[str, Any]:
    """Give each value its type. A bad setting of a backend that is not live is only warned of, and keeps its default.

    Importing pydantic would add a fifth of a second to every command, so the last result is kept in the file `cache`.
    That holds only the values that checking changed, such as "5" to 5, and so never a secret.
    """
    raw = {name: entry.value for layer in reversed(layers) for name, entry in layer.items()}
    if not raw:
        return {}
    inputs = fingerprint(sorted(raw.items()), _source_times(schema), length=32)
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # It is missing, outdated or damaged.
        cached = json.loads(cache.read_bytes() if cache else "{}")[inputs]
        return raw | {name: tuple(value) if isinstance(value, list) else value for name, value in cached.items()}
    from afterword._settings.validate import validate

    values, faults = validate([{name: entry.value for name, entry in each.items()} for each in layers], schema, origins)
    if fatal := {name: fault for name, fault in faults.items() if name.partition(".")[0] in live_sections}:
        error = PrivacyConfigError if any(name.endswith(".autoRetain") for name in fatal) else ConfigError
        raise error("\n".join(fatal.values()))
    secrets = {name for name in raw if schema.keys[name].rules.get("secret")}
    converted = {name: value for name, value in values.items() if value != raw[name]}
    if cache and not (faults or secrets & converted.keys()) and all(map(_survives_json, converted.values())):
        with suppress(StorageError):
            write_atomically(cache, json.dumps({inputs: converted}))
    warnings += (f"{fault} It is ignored while that backend is not in use." for fault in faults.values())
    return values


def _source_times(schema: Schema) -> list[int]:
    """When each settings class was last changed, as by an upgrade."""
    times = []
    for settings_class in schema.classes.values():
        with suppress(OSError):  # The module may be in a zip file.
            times.append(Path(sys.modules[settings_class.__module__].__file__ or "").stat().st_mtime_ns)
    return times


def _survives_json(value: object) -> bool:
    """A plug-in's setting may be of any type, such as a `Path` or an enum."""
    items = value if isinstance(value, tuple) else [value]
    return all(type(item) in (str, int, float, bool) for item in items)


def _other_sections(written: WrittenValues, schema: Schema) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for name, entry in written.items():
        section, _, member = name.partition(".")
        if member and section not in schema.classes and entry.value != {}:
            sections.setdefault(section, {})[member] = entry.expanded
    return sections
