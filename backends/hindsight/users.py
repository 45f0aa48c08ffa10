"""Users' banks: who has one, who else holds memories of a user, and erasing one."""

import logging
import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from afterword._backend.shared import Removal
from afterword._errors import InputError, UnavailableError
from afterword._scope import Scope
from afterword._system.threads import in_parallel
from afterword._text.strings import plural, slug
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.client import Client, ForbiddenError
from afterword.backends.hindsight.documents import Document, Tagging, project_keys
from afterword.backends.hindsight.forgetting import Forgetter
from afterword.backends.hindsight.marks import LOCK_SECONDS, Ledger, Mark, Marks
from afterword.backends.hindsight.operations import Operations
from afterword.backends.hindsight.settings import Naming, user_suffix
from afterword.backends.hindsight.store import Store

log = logging.getLogger("afterword.hindsight")


def list_users(client: Client, tagging: Tagging) -> list[str]:
    """Apps may share a user's bank, so each is asked whether it has anything of this project."""
    start, keys = f"{client.bank.id}::", set(project_keys(tagging.scope))

    def first_document(bank: str) -> Document | None:
        listed = map(documents.from_listing, client.newest_documents(tagging.listing_filter(), bank=bank))
        return next((each for each in listed if each.is_ours and (keys & each.projects or not each.projects)), None)

    banks = [f"{start}{name}" for name in named_by_banks(client) if "::" not in name]
    users, unnamed = [], 0
    for bank, document in zip(banks, in_parallel(partial(first_document, bank) for bank in banks), strict=True):
        if not document or (document.operation and not document.user_mark):
            continue
        user = document.origin.get("user_id") or bank[len(start) :]
        if document.user_mark in ("", documents.user_mark(replace(tagging.scope, user=user))):
            users.append(user)
        else:
            unnamed += 1
    if unnamed:
        log.warning(
            "%s cannot be listed, since an earlier release kept only a hash of an id with a slash or over 64 bytes. "
            "Each is listed after their next write.",
            plural(unnamed, "user"),
        )
    return users


def named_by_banks(client: Client) -> list[str]:
    """The ends of the names of users' banks, whatever is in them."""
    start = f"{client.bank.id}::"
    return [bank.removeprefix(start) for bank in client.banks(start) if bank.startswith(start)]


def sibling_banks(client: Client, scope: Scope, naming: Naming | None) -> list[str]:
    """The user's banks in other projects. `naming` is None if the settings no longer lead to the client's bank."""
    if not (naming and naming.is_per_project):
        return []
    suffix = user_suffix(scope)
    pattern = re.compile(f"{re.escape(naming.start)}((?:(?!::).)+){re.escape(suffix)}")
    matches = (match for match in map(pattern.fullmatch, client.banks(suffix)) if match and match[0] != client.bank.id)
    return [match[0] for match in matches if _is_bank_of(match[1], _everything(client, match[0]))]


def other_holders(client: Client, store: Store, banks: Sequence[str], keys: Collection[str]) -> Iterator[str]:
    for bank in banks:
        for document in filter(store.is_of_user, _everything(client, bank)):
            if document.is_ours and document.projects.isdisjoint(keys):
                yield min(document.projects, default="the global notes of an unknown project")
            elif not (document.is_ours or (bank == client.bank.id and store.tagging.is_visible(document.tags.names))):
                yield "another client"


class Eraser:
    """Erases a user from one bank: from this project, or from all that the store sees if it is `everywhere`."""

    def __init__(
        self, client: Client, store: Store, operations: Operations, ledger: Ledger, forgetter: Forgetter
    ) -> None:
        self._client, self._store, self._operations, self._ledger = client, store, operations, ledger
        self._forgetter, self._scope = forgetter, store.tagging.scope

    def erase(self, removal: Removal) -> list[str]:
        """Returns the ids that were there."""
        suffix, keys = user_suffix(self._scope), project_keys(self._scope)
        if not (suffix and self._client.bank.id.endswith(suffix)):
            raise InputError(f"The bank {self._client.bank.id} is not one user's, so it was not erased. Name a user.")
        self._ledger.read()
        held = [each for each in _everything(self._client) if each.is_ours and self._store.is_of_user(each)]
        # A global note from before format 3 names no project. It is this one's if no other has used the bank.
        is_shared = any(map(self._store.project_of, held))
        unowned = [] if is_shared else [each.ids[0] for each in held if not each.projects]
        projects = () if removal.everywhere else keys
        mark = Mark(id=removal.id, kind="erase", at=removal.at, projects=projects, ids=unowned)
        self.finish(mark := self._forgetter.add_mark(mark, held, is_awaited=removal.is_awaited))
        return [record.id for document in held for record in mark.removed_from(document)]

    def finish(self, mark: Mark) -> None:
        """Carry out an erasure that has its mark. The bank itself goes too, unless something in it is to stay."""
        self._operations.wait_for_all()  # A write that ended afterwards would create the bank again.
        if not self._delete_bank(mark):
            self._forgetter.sweep([each for each in self._store.visible() if self._is_theirs_and_erased(each, mark)])
            self._delete_bank(mark)
        earlier = (each for each in self._ledger.read().all if each.at < mark.at - LOCK_SECONDS * (each.kind == "lock"))
        self._ledger.drop({each.id for each in earlier if _is_outdone(each, mark)})
        self._ledger.finish(mark)

    def _delete_bank(self, mark: Mark) -> bool:
        """Under a lock, since a new write between the look and the deletion would be confirmed, and then lost."""
        if not self._is_all_erased(self._ledger.read(), mark):
            return False
        lock = Mark(id=os.urandom(8).hex(), kind="lock", at=time.time())
        self._ledger.add(lock)
        if is_erased := self._is_all_erased(self._ledger.read(), mark):
            if time.time() > lock.at + LOCK_SECONDS / 2:
                raise UnavailableError("Hindsight was too slow to erase the user's bank safely.")
            try:
                self._client.request_if_found("DELETE", timeout_ms=1000 * LOCK_SECONDS / 2)
            except ForbiddenError:
                is_erased = False
                log.warning("This key may not delete banks, so the user's bank is kept, without their memories.")
        self._ledger.drop([lock.id])
        return is_erased

    def _is_all_erased(self, marks: Marks, mark: Mark) -> bool:
        return all(
            self._store.is_of_user(each) and not marks.live(each)
            if each.is_ours
            else self._is_theirs_and_erased(each, mark)
            for each in _everything(self._client)
        )

    def _is_theirs_and_erased(self, document: Document, mark: Mark) -> bool:
        """What another client wrote is this project's memory of the user if this project sees it."""
        return not document.is_ours and (not mark.projects or self._store.tagging.is_visible(document.tags.names))


def _is_outdone(earlier: Mark, erase: Mark) -> bool:
    is_within = not erase.projects or (bool(earlier.projects) and set(earlier.projects) <= set(erase.projects))
    return earlier.kind == "lock" or (is_within and earlier.kind != "model" and not earlier.global_ids)


def _everything(client: Client, bank: str | None = None) -> list[Document]:
    return list(map(documents.from_listing, client.documents({}, bank=bank)))


def _is_bank_of(project: str, held: Sequence[Document]) -> bool:
    """Whether Afterword made the bank for this project, and not for another program with a similar `bankId`."""
    ours = [document for document in held if document.is_ours]
    if held and not ours:
        return False
    names = {
        tag.removeprefix("project:").rpartition("-")[0]
        for each in ours
        for tag in each.tags.names
        if tag.startswith("project:")
    }
    is_hashed = re.search(r"-[0-9a-f]{16}$", project)  # The project's name could not be part of a bank's id.
    return bool(is_hashed) or not names or slug(project) in names
