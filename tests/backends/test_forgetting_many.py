"""Forgetting many ids at once, as the engine does for the history that a fork shares."""

from datetime import timedelta

from afterword import Item, Selector
from afterword._system.sqlite import Database

from support.helpers import backend_of, files_holding, listed, stored
from support.transcripts import START

TEXTS = [f"The {'quokka' if number % 3 else 'wombat'} has number {number}." for number in range(60)]
KEPT = [text for text in TEXTS if "wombat" in text]


def doomed_ids(memory):
    memory.retain_many(Item(text, "user", START + timedelta(seconds=n), "s") for n, text in enumerate(TEXTS))
    memory.flush()
    return [entry.id for entry in listed(memory, "turn") if "quokka" in entry.text]


def test_local_rewrites_its_database_once(opened, home, monkeypatch):
    memory, scrubs, scrub = opened(settings={"memories.embeddingModel": "none"}), [], Database.scrub
    ids = doomed_ids(memory)
    monkeypatch.setattr(Database, "scrub", lambda db, **options: scrubs.append(db) or scrub(db, **options))
    assert backend_of(memory)._forget_many([Selector(id=id) for id in [*ids, "unknown"]]) == ids
    assert len(scrubs) == 1
    assert stored(memory) == KEPT
    assert [path for path in files_holding(home, "quokka") if "outbox" not in path.name] == []


def test_hindsight_needs_fewer_requests_than_there_are_ids(fake, opened):
    memory, requests = opened("hindsight"), []
    ids = doomed_ids(memory)
    fake.fault = requests.append
    assert set(backend_of(memory)._forget_many([Selector(id=id) for id in ids])) >= set(ids)
    assert 0 < len(requests) < len(ids)
    assert stored(memory) == KEPT
