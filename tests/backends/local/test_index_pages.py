"""A large search index is packed for new processes. That must change no result, and keep nothing forgotten."""

import sqlite3
from contextlib import closing

import pytest

from afterword import Item

QUERIES = ("why did widget 7 stall", "gasket 2100", "the zebra crossing", "where did I leave off?")


def pages(home):
    with closing(sqlite3.connect(home / "local.db")) as db:
        return db.execute("SELECT names FROM index_pages").fetchall()


def results(memory):
    return [[(hit.id, hit.score) for hit in memory.recall(query)] for query in QUERIES]


@pytest.fixture(params=["none", pytest.param("Xenova/all-MiniLM-L6-v2", marks=pytest.mark.slow)])
def large(request, opened, monkeypatch):
    """It searches as it grows, so it reads each passage by itself. Sessions take turns, as those of one day do."""
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", request.param)
    memory = opened(background=False)
    memory.retain("Paint the zebra crossing in spring.", everywhere=True)
    for start in range(0, 2400, 800):
        memory.flush()
        memory.recall("widget")
        memory.retain_many(
            Item(
                f"Why did widget {n} stall?" if n % 8 < 3 else f"Gasket {n} leaked.",
                "user" if n % 8 < 3 else "assistant",
                session=f"talk-{n % 3}-{n // 500}",
            )
            for n in range(start, start + 800)
        )
    memory.flush(600)
    return memory


def test_a_new_process_finds_the_same(large, opened, home):
    expected = results(large)
    assert pages(home)
    assert all(expected)
    large.close()
    assert results(opened(background=False)) == expected


def test_a_page_goes_with_what_is_forgotten(large, opened, home):
    assert "talk-0-0" in str(pages(home))
    large.forget(session="talk-0-0")
    assert "talk-0-0" not in str(pages(home))
    large.flush(600)
    assert pages(home)
    assert all(hit.session != "talk-0-0" for hit in opened(background=False).recall("widget 0 stall"))
    large.forget(project=True)
    assert not pages(home)
