"""Which bank a project's memories go to, and how they are told apart within it."""

from collections.abc import Mapping
from dataclasses import dataclass

from afterword._errors import ConfigError
from afterword._scope import Scope
from afterword._text.strings import fingerprint
from afterword.backends.hindsight.settings import HindsightSettings

_LONGEST_ID_BYTES = 192


@dataclass(frozen=True)
class Bank:
    """With `tagged`, writes carry the project's tags and reads see only those and untagged memories."""

    url: str
    id: str
    tagged: bool


def bank_for(settings: HindsightSettings, scope: Scope, origins: Mapping[str, str]) -> Bank:
    """Choose the bank for a scope.

    A bank that is named after a folder is still tagged, since two repositories may share that name.
    """
    if settings.dynamic_bank_id:
        source, name = "hindsight.agentName", f"{settings.agent_name}::{_safe(scope.name)}"
    elif settings.scoping == "per-project":
        source, name = "hindsight.bankId", f"{settings.bank_id}-{_safe(scope.name.lower())}"
    else:
        source, name = "hindsight.bankId", settings.bank_id
    name = f"{settings.bank_id_prefix}-{name}" if settings.bank_id_prefix else name
    # Each user gets a separate bank, because tags would not keep their memories out of shared mental models.
    name = f"{name}::{_safe(scope.user)}" if scope.user else name
    if problem := _problem(name):
        origin = origins.get(source) or origins.get("hindsight.bankIdPrefix", source)
        raise ConfigError(f"{origin}: the bank id {name[:200]!r} {problem}. Choose another.")
    return Bank(settings.api_url.rstrip("/"), name, tagged=settings.dynamic_bank_id or settings.scoping != "global")


def project_tags(scope: Scope) -> list[str]:
    """One tag for the git remote and one for the local path.

    Every clone shares the remote's tag. The path's tag lets older memories be found if a remote is added later.
    """
    return [f"project:{key}" for key in (scope.remote, scope.key) if key]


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
