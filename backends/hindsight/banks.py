"""Which bank a project's memories go to."""

from collections.abc import Mapping
from dataclasses import dataclass

from afterword._errors import ConfigError
from afterword._scope import Scope
from afterword._text.strings import fingerprint
from afterword.backends.hindsight.settings import HindsightSettings

_LONGEST_ID_BYTES = 192


@dataclass(frozen=True)
class Bank:
    """With `tagged`, writes carry the project's tags, and reads leave out what belongs to other projects.

    This is the address of queued writes, so a new field would cut them off from the bank that they were queued for.
    """

    url: str
    id: str
    tagged: bool


@dataclass(frozen=True)
class Naming:
    """How the settings name banks: `start`, followed by the project's name if each project has a bank of its own."""

    start: str
    setting: str
    is_per_project: bool = False
    is_lowercase: bool = False

    def bank_id(self, scope: Scope) -> str:
        project = _safe(scope.name.lower() if self.is_lowercase else scope.name) if self.is_per_project else ""
        return f"{self.start}{project}{user_suffix(scope)}"


def naming_for(settings: HindsightSettings, origins: Mapping[str, str]) -> Naming:
    prefix = f"{settings.bank_id_prefix}-" if settings.bank_id_prefix else ""
    base, setting = settings.bank_id, "hindsight.bankId"
    if settings.share_with == "omp":
        if setting not in origins:  # omp takes the agent's name for a missing bank id.
            setting = "hindsight.agentName"
            base = settings.agent_name if setting in origins else "omp"
    elif settings.share_with or settings.dynamic_bank_id:
        agent = settings.share_with or settings.agent_name
        return Naming(f"{prefix}{agent}::", "hindsight.agentName", is_per_project=True)
    if settings.scoping == "per-project" or (settings.dynamic_bank_id and "hindsight.scoping" not in origins):
        return Naming(f"{prefix}{base}-", setting, is_per_project=True, is_lowercase=True)
    return Naming(f"{prefix}{base}", setting)


def bank_for(settings: HindsightSettings, scope: Scope, origins: Mapping[str, str]) -> Bank:
    """A bank that is named after a folder is still tagged, since two repositories may share that name."""
    naming = naming_for(settings, origins)
    name = naming.bank_id(scope)
    if problem := _problem(name):
        origin = origins.get(naming.setting) or origins.get("hindsight.bankIdPrefix", naming.setting)
        raise ConfigError(f"{origin}: the bank id {name[:200]!r} {problem}. Choose another.")
    return Bank(settings.api_url.rstrip("/"), name, tagged=naming.is_per_project or settings.scoping != "global")


def user_suffix(scope: Scope) -> str:
    """Each user gets a separate bank, because tags would not keep their memories out of shared mental models."""
    return f"::{_safe(scope.user)}" if scope.user else ""


def _safe(part: str) -> str:
    """Make a folder or user name valid within a bank id. A hash keeps different names apart."""
    if len(part.encode()) <= 64 and part.isprintable() and "/" not in part and "::" not in part:
        return part
    return f"{''.join(filter(str.isalnum, part))[:12]}-{fingerprint(part)}"


def _problem(name: str) -> str | None:
    if "/" in name or not name.strip("."):
        return "would be read as a path"
    if name.startswith("_") or not name.isprintable():
        return "starts with an underscore or holds a control character"
    return f"is over {_LONGEST_ID_BYTES} bytes" if len(name.encode()) > _LONGEST_ID_BYTES else None
