"""Forget on the server: add the mark, and take what it removes out of documents, operations and mental models."""

import os
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from afterword._backend.shared import Removal
from afterword._errors import RejectedError
from afterword._records import Filter, Selector
from afterword._text.strings import fingerprint
from afterword.backends.hindsight import documents
from afterword.backends.hindsight.client import Client, ForbiddenError
from afterword.backends.hindsight.documents import FACT_ID, Document, filed_under, metadata_tags, project_keys
from afterword.backends.hindsight.marks import REMOVALS, Ledger, Mark, Marks
from afterword.backends.hindsight.operations import Operations
from afterword.backends.hindsight.store import Store, as_one_record
from afterword.backends.hindsight.writer import Writer

_SOURCES_NAMED = 5
_FACT_KINDS = ("world", "experience", "observation")
_MODEL_FIELDS = ("id", "name", "source_query", "tags", "max_tokens", "trigger")


class Forgetter:
    def __init__(self, client: Client, store: Store, operations: Operations, ledger: Ledger, writer: Writer) -> None:
        self._client, self._store, self._operations, self._ledger = client, store, operations, ledger
        self._writer, self._keys = writer, project_keys(store.tagging.scope)

    def forget(self, removal: Removal) -> list[str]:
        """Returns the ids that were there, and those of the parts that have changed."""
        is_resumed = bool(self._ledger.read().get(removal.id))
        listed, selectors = self._store.visible(), removal.selectors
        named = {selector.id for selector in selectors if selector.id}
        stored = {id for document in listed for id in document.ids}
        named = named.union(*(self._ids_behind(id, listed) for id in named - stored))
        chosen = next((each for each in selectors if isinstance(each, Filter)), Filter())
        holders = (each for each in listed if each.is_ours and not named.isdisjoint(each.ids))
        mark = Mark(
            id=removal.id,
            kind="clear" if any(selector.project for selector in selectors) else "forget",
            at=removal.at,
            projects=sorted({*self._keys, *filter(None, map(self._store.project_of, holders))}),
            ids=sorted(named),
            sessions=[selector.session for selector in selectors if selector.session],
            before=chosen.before,
            where=metadata_tags(chosen.where),
        )
        mark = self.add_mark(mark, listed, is_awaited=removal.is_awaited)
        theirs = [each for each in listed if not each.is_ours and self._is_named(each, mark)]
        self._operations.wait_for_own()  # A killed process may have left a write running.
        is_quiet = self._operations.wait_for_project()
        gone = {each.id for each in theirs} | self.sweep(theirs, is_resumed=is_resumed)
        if is_quiet:  # Otherwise a write may yet bring the text back, with its machine dead, so it is swept again.
            self._ledger.finish(mark)
        secrets = (each for each in self._ledger.latest.all if each.masked and each.holds_in(mark.projects))
        self._ledger.drop({each.id for each in secrets if mark.kind == "clear" or each.masked.keys() & mark.sessions})
        if mark.before and not mark.where:  # A nightly forget by age would otherwise leave a mark for each night.
            older = (each for each in self._ledger.latest.all if each.before and each.projects == mark.projects)
            self._ledger.drop({each.id for each in older if each.at < mark.at and (each.before or 0) <= mark.before})
        # Another machine that meets the mark may have removed some of them first.
        gone.update(record.id for each in listed for record in mark.removed_from(each))
        return sorted(gone | {each.group_id for each in listed if each.group_id and gone & {*each.ids, *each.quoted}})

    def add_mark(self, mark: Mark, listed: Sequence[Document], *, is_awaited: bool) -> Mark:
        """Complete the mark with what it finds among the documents, and add it, unless the ledger has it."""
        if added := self._ledger.latest.get(mark.id):
            return added
        ahead = {
            record.id: at
            for document in listed
            for record, at in zip(document.records, document.asked_at, strict=True)
            if is_awaited and at > mark.at and document.is_ours and mark.selects(record, document.projects)
        }
        mark = replace(mark, ahead=ahead)
        found = [record for document in listed for record in mark.removed_from(document)]
        if mark.kind == "forget":  # The notes that were made from these go too, and other machines must know them all.
            mark = replace(mark, ids=[*mark.ids, *(record.id for record in found)])
            found = [record for document in listed for record in mark.removed_from(document)]
            titles = {record.session for record in found if record.kind == "turn" and record.session}
            mark = replace(mark, titles=sorted(titles - set(mark.sessions)))
        global_ids = sorted({record.id for record in found if record.everywhere})
        ids = {*mark.ids, *(record.id for record in found if mark.kind == "forget"), *global_ids}
        mark = replace(mark, ids=sorted(ids), global_ids=global_ids)
        self._ledger.add(mark)
        return mark

    def sweep(self, theirs: Sequence[Document] = (), *, is_resumed: bool = True) -> set[str]:
        """Take out all that the marks remove, and these documents of other clients. Returns the ids that went."""
        gone = self._sweep_documents()
        marks, deleted = self._ledger.latest, {each.id for each in theirs}

        def is_removed(item: Mapping[str, Any]) -> bool:
            document = documents.from_item(item)
            is_quoting = not gone.isdisjoint(document.quoted)
            return document.id in deleted or is_quoting or tuple(marks.live(document)) != document.records

        owners = {"all", *self._keys, *(key for mark in marks.all if mark.kind in REMOVALS for key in mark.projects)}
        prefixes = tuple(f"{documents.ID_PREFIX}{owner}:" for owner in owners)
        if not self._store.tagging.is_tagged:
            prefixes = (documents.ID_PREFIX,)
        self._operations.purge(lambda id: id in deleted or id.startswith(prefixes), is_removed)
        for document in theirs:  # No mark finds these again, so they go after their records.
            self._store.delete(document)
        with suppress(ForbiddenError):
            if gone or theirs or is_resumed:
                self._renew_models(marks)
        return gone

    def _sweep_documents(self) -> set[str]:
        marks, listed = self._ledger.read(), [each for each in self._store.visible() if each.is_ours]
        live = {document: marks.live(document) for document in listed}
        copies = Counter(record.id for records in live.values() for record in records)
        left, doubled = set(copies), {id for id, count in copies.items() if count > 1}  # by an earlier try of this
        changed = (
            each
            for each in listed
            if tuple(live[each]) != each.records or each.quoted.keys() - left or doubled.intersection(each.ids)
        )
        sessions = dict.fromkeys((filed_under(each.records[0]), self._store.project_of(each)) for each in changed)
        if sessions:
            self._writer.revise(sessions)
        return {id for document in listed for id in document.ids} - left

    def _is_named(self, theirs: Document, mark: Mark) -> bool:
        """Another client's document goes only by its id or its session, never with a project or by a filter."""
        tagging = self._store.tagging
        is_this_project = tagging.has_own_bank or tagging.omp in theirs.tags.names
        return theirs.id in mark.ids or (is_this_project and theirs.session in mark.sessions)

    def _ids_behind(self, id: str, listed: Sequence[Document]) -> set[str]:
        """Return the records that the id of a part, of a document or of one of the server's facts stands for."""
        named = [document for document in listed if id in (document.group_id, document.id)]
        if not named and FACT_ID.fullmatch(id) and (fact := self._client.request_if_found("GET", "memories", id)):
            if not fact.get("document_id"):
                raise RejectedError(self._explain_observation(id, fact.get("source_memory_ids") or []))
            named = [document for document in listed if document.id == fact["document_id"]]
        return {each for document in named for each in document.ids}

    def _explain_observation(self, id: str, source_ids: Sequence[str]) -> str:
        names = []
        for source_id in source_ids[:_SOURCES_NAMED]:
            fact = self._client.request_if_found("GET", "memories", source_id) or {}
            if fact.get("document_id") and (document := self._store.find(fact["document_id"])):
                names.append(document.ids[0] if len(document.ids) == 1 else as_one_record(document).id)
        sources = f": {', '.join(dict.fromkeys(names))}" if names else ", which a recall shows"
        return (
            f"{id} is an observation, which Hindsight derives from other memories, so nothing was forgotten. "
            f"It goes when you forget those{sources}."
        )

    def _renew_models(self, marks: Marks) -> None:
        """Make each mental model again that cites a fact which is gone. Only deleting one removes its history.

        Its definition is in a mark meanwhile, so that a kill cannot lose it.
        """
        client, bank = self._client, [fingerprint(self._client.bank.id)]
        saved = [each for each in marks.all if each.kind == "model" and each.projects == bank]
        listed = client.pages("mental-models", params={"detail": "full"})
        models = [model for model in listed if self._store.tagging.is_visible(model.get("tags"))]
        params = {"exclude_knowledge_pages": True}
        standalone = {each["id"] for each in client.pages("mental-models", params=params)} if models else set()
        stale = self._stale_models(models) if models else set()
        for model in (model for model in models if model["id"] in stale):
            if model["id"] in standalone:
                definition = {name: model[name] for name in _MODEL_FIELDS if model.get(name) is not None}
                saved.append(
                    Mark(id=os.urandom(8).hex(), kind="model", at=time.time(), projects=bank, model=definition)
                )
                self._ledger.add(saved[-1])
                client.request_if_found("DELETE", "mental-models", model["id"])
            else:  # Deleting a knowledge page would lose its place in its tree.
                client.request_if_found("POST", "mental-models", model["id"], "clear")
                client.request_if_found("POST", "mental-models", model["id"], "refresh")
        for mark in saved:
            if not client.request_if_found("GET", "mental-models", mark.model["id"]):
                client.request("POST", "mental-models", json=mark.model)
            self._ledger.drop([mark.id])

    def _stale_models(self, models: Sequence[Mapping[str, Any]]) -> set[str]:
        """One that is being refreshed may have read the fact already, and one may be made from another."""
        stale, parents = self._operations.models_being_refreshed(), {}
        for model in models:
            history = self._client.request_if_found("GET", "mental-models", model["id"], "history") or {}
            answers = [
                model.get("reflect_response"),
                *(each["previous_reflect_response"] for each in history.get("items", ())),
            ]
            cited = [pair for answer in answers for pair in ((answer or {}).get("based_on") or {}).items()]
            parents[model["id"]] = {each["id"] for kind, some in cited if kind == "mental-models" for each in some}
            facts = {each["id"] for kind, some in cited if kind in _FACT_KINDS for each in some}
            if not all(self._client.request_if_found("GET", "memories", id) for id in facts):
                stale.add(model["id"])
        while more := {id for id in parents.keys() - stale if parents[id] & stale}:
            stale |= more
        return stale


def removals_in(marks: Marks, keys: Collection[str]) -> Iterator[Removal]:
    """Those that concern the project with these keys. Another project's may have taken a global note."""
    for mark in marks.all:
        is_here = mark.holds_in(keys)
        selectors = [Selector(id=id) for id in (mark.ids if is_here else mark.global_ids)]
        if mark.kind not in REMOVALS or not (is_here or selectors):
            continue
        if is_here and mark.kind != "forget":
            selectors = [Selector(project=True)] if mark.kind == "clear" else []
        elif is_here:
            selectors += [Selector(session=session) for session in mark.sessions]
            selectors += [Filter(before=mark.before)] if mark.before and not mark.where else []
        if selectors or mark.kind == "erase":
            yield Removal(mark.id, mark.at, selectors)
