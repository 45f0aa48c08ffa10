"""What `afterword doctor` says about a bank, and about the banks of other clients on the same server."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from afterword._backend.contract import BackendContext
from afterword._errors import ConfigError
from afterword._text.strings import plural
from afterword._types import Check
from afterword.backends.hindsight.client import VERBATIM_STRATEGY, Client, ForbiddenError, read_config
from afterword.backends.hindsight.documents import ID_PREFIX, Tagging, session_segment
from afterword.backends.hindsight.settings import bank_for, naming_for
from afterword.backends.hindsight.store import Store
from afterword.backends.hindsight.writer import Writer

# By plug-in, the bank that it uses for all projects unless it is told to use one for each.
_FIXED_BANKS = {"claude-code": "claude_code", "codex": "codex", "opencode": "opencode", "coding-agent": "coding"}


def repair(store: Store, writer: Writer, context: BackendContext) -> Check:
    """Store again each record in which today's rules find a secret, and each note that has no facts."""
    sanitizer = context._sanitizer
    altered = 0
    for document in store.visible():
        draft = store.load(document) if document.is_ours and not store.project_of(document) else None
        if not draft:
            continue
        changed = [new for old in draft.records if (new := sanitizer.redacted(old)) != old]
        altered += len(changed)
        first = draft.records[0]
        if changed:
            writer.retain(changed, draft.asked_at)
        elif first.kind == "note" and not document.has_facts:
            writer.retain([replace(first, text=first.text.strip())], draft.asked_at)
    return Check("redaction", "ok", f"Removed secrets from {plural(altered, 'item')}.")


def check_bank(client: Client, store: Store) -> Iterator[Check]:
    config = read_config(client)
    if not config:
        return
    if not config.keeps_text:
        yield Check(
            "bank",
            "warning",
            "The bank keeps no original text (store_document_text). Lists and exports hold extracted facts, "
            "and each message costs a model call of its own.",
        )
    if config.uses_model and VERBATIM_STRATEGY not in config.strategies:
        notes = [each for each in store.visible(session_segment(None)) if each.records[0].kind == "note"]
        if lost := [each for each in notes if each.is_ours and not each.has_facts]:
            yield Check(
                "notes",
                "warning",
                f"{plural(len(lost), 'note')} cannot be recalled, since the server's model found no fact there. "
                "To store notes word for word, allow this key to change the bank's settings "
                "(HINDSIGHT_API_ENABLE_BANK_CONFIG_API on the server), then run `afterword doctor --repair`.",
            )


def find_other_clients(client: Client, context: BackendContext, tagging: Tagging) -> Iterator[Check]:
    """Look where omp and Hindsight's plug-ins would keep this project, and name the setting that leads there."""
    if context.scope.user or context.settings.share_with:
        return
    seen = set()
    for name, advice, changes in _candidates():
        with suppress(ConfigError, ForbiddenError):
            settings = replace(context.settings, **changes)
            bank = bank_for(settings, context.scope, context.origins).id
            is_shared_by_tag = name == "omp" and not naming_for(settings, context.origins).is_per_project
            count = 0 if bank in seen else _count_theirs(client, bank, tagging.omp if is_shared_by_tag else None)
            seen.add(bank)
            found = f"The bank {bank} has {plural(count, 'document')} from {name}"
            if count and bank != client.bank.id:
                yield Check("other clients", "warning", f"{found}. To use that bank, set {advice}.")
            elif count and is_shared_by_tag and tagging.is_tagged:
                yield Check("other clients", "ok", f"{found}, which you see. For omp to see yours, set {advice}.")


def _candidates() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each client's name, the setting as the user would write it, and as a change of `HindsightSettings`."""
    yield "omp", "`hindsight.shareWith: omp`", {"share_with": "omp"}
    per_project = {"share_with": "omp", "scoping": "per-project"}
    yield "omp", "`hindsight.shareWith: omp`, with `hindsight.scoping: per-project` as in omp", per_project
    for name, bank in _FIXED_BANKS.items():
        yield f"Hindsight's {name} plug-in", f"`hindsight.shareWith: {name}`", {"share_with": name}
        yield f"Hindsight's {name} plug-in", f"`hindsight.bankId: {bank}`", {"bank_id": bank}


def _count_theirs(client: Client, bank: str, tag: str | None) -> int:
    """`any` also counts untagged documents, which omp shows in every project."""
    params = {"limit": 1} | ({"tags": [tag], "tags_match": "any"} if tag else {})
    everything = client.request_if_found("GET", "documents", params=params, bank=bank)
    if not (everything and everything.get("total")):
        return 0
    ours = client.request("GET", "documents", params=params | {"q": ID_PREFIX}, bank=bank)
    return int(everything["total"] - ours["total"])
