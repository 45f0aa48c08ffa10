"""Deletes the banks of one user."""

import logging
import re
from collections.abc import Sequence

from afterword._errors import InputError
from afterword._scope import Scope
from afterword._text.strings import slug
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.banks import Naming, user_suffix
from afterword.backends.hindsight.client import Client
from afterword.backends.hindsight.documents import Document
from afterword.backends.hindsight.operations import Operations

log = logging.getLogger("afterword.hindsight")


def erase_user(client: Client, operations: Operations, scope: Scope, naming: Naming | None) -> None:
    """`naming` is None if the settings no longer lead to the client's bank, and so say nothing of its siblings."""
    suffix, mark = user_suffix(scope), documents.user_mark(scope)
    if not (suffix and client.bank.id.endswith(suffix)):
        raise InputError(f"The bank {client.bank.id} is not one user's, so it was not erased. Name a user.")
    banks: dict[str, str | None] = {}
    if naming and naming.is_per_project:
        pattern = re.compile(f"{re.escape(naming.start)}((?:(?!::).)+){re.escape(suffix)}")
        banks = {match[0]: match[1] for match in map(pattern.fullmatch, client.banks(suffix)) if match}
    banks[client.bank.id] = None
    for bank, project in banks.items():
        operations.wait_for_all(bank)  # A write that ended afterwards would create the bank again.
        held = [documents.from_listing(each) for each in client.pages("documents", bank=bank)]
        if project and not _is_bank_of(project, held):
            continue
        if not any(_is_someone_else_s(document, scope, bank) for document in held):
            client.request_if_found("DELETE", bank=bank)
            continue
        log.warning("A bank with the user's name also holds others' memories. It is kept, without the user's own.")
        for document in held:
            if document.user_mark == mark:
                client.request_if_found("DELETE", "documents", document.id, bank=bank)


def _is_someone_else_s(document: Document, scope: Scope, bank: str) -> bool:
    if document.operation:
        return document.user_mark != documents.user_mark(scope)
    # The first release left no mark. `a::b` with documents of a project named b is taken for that project's bank.
    projects = _project_names([document]) if document.is_ours and bank.count("::") == 1 else set()
    return slug(scope.user or "") in projects - {slug(scope.name)}


def _project_names(held: Sequence[Document]) -> set[str]:
    tags = (tag for document in held for tag in document.tags.names if tag.startswith("project:"))
    return {tag.removeprefix("project:").rpartition("-")[0] for tag in tags}


def _is_bank_of(project: str, held: Sequence[Document]) -> bool:
    """Whether Afterword made the bank for this project, and not for another program with a similar `bankId`."""
    ours = [document for document in held if document.is_ours]
    if held and not ours:
        return False
    names = _project_names(ours)
    is_hashed = re.search(r"-[0-9a-f]{16}$", project)  # The project's name could not be part of a bank's id.
    return bool(is_hashed) or not names or slug(project) in names
