"""Any line of the briefing can be removed for good."""

import pytest

from support import transcripts as t
from support.command import run
from support.helpers import consolidate

CALLS = [t.bash("make test && make lint"), t.edit("/work/api/src/jobs.py"), t.bash("git commit -m 'Page the export'")]
LINES = ["`make test`", "The latest session (2026-03-06, on `main`) committed", "ended with"]


@pytest.fixture
def work(configure, opened, tmp_path):
    """Adds the sessions of these days, and returns the memory."""
    configure("memory.backend: local\nmemories.embeddingModel: none")
    memory = opened(None)

    def add(*days):
        for day in days:
            records = t.worked_session(f"s-{day}", "Fix it.", CALLS, day=day, gitBranch="main")
            consolidate(memory, t.write(tmp_path / f"{day}.jsonl", records))
        return memory

    return add


def ids_of(memory, words):
    return next(ids for line, ids in memory.briefing_sources().items() if words in line)


def test_every_line_has_an_id_that_can_be_followed(work):
    memory = work(*range(5))
    lines = [line for line in memory.briefing().splitlines() if line.startswith("- ")]
    sources = memory.briefing_sources()
    assert [f"- {memory.get(sources[line][0][:8]).text}" for line in lines] == lines


@pytest.mark.parametrize("words", LINES)
def test_forgetting_a_line_removes_that_line_alone(work, words):
    memory = work(*range(5))
    before = memory.briefing().splitlines()
    assert "Forgot 1 item" in run("forget", ids_of(memory, words)[0][:8]).stderr
    assert memory.briefing().splitlines() == [line for line in before if words not in line]


@pytest.mark.parametrize("how", ["forget", "replace"])
@pytest.mark.parametrize("which", [0, 1], ids=["the line's id", "its call's id"])
def test_a_command_does_not_return_when_it_is_run_again(work, how, which):
    memory = work(0, 1)
    id = ids_of(memory, "`make test`")[which]
    memory.forget(id) if how == "forget" else memory.retain("Test with tox.", replaces=id)
    assert "make test" not in work(2, 3).briefing()
    memory.check(repair=True)
    assert "make test" not in memory.briefing()


@pytest.mark.parametrize("words", LINES)
def test_forgetting_a_correction_brings_the_line_back(work, words):
    memory = work(*range(5))
    before = memory.briefing()
    note = memory.retain("Test with tox.", replaces=ids_of(memory, words)[0])
    assert words not in memory.briefing()
    memory.forget(note)
    assert memory.briefing() == before


@pytest.mark.parametrize("how", ["forget", "replace"])
def test_a_removed_line_stays_removed_after_an_export(work, opened, tmp_path, how):
    memory = work(0, 1)
    id = ids_of(memory, "`make test`")[0]
    memory.forget(id) if how == "forget" else memory.retain("Test with tox.", replaces=id)
    elsewhere = opened(home=tmp_path / "elsewhere", settings={"memories.embeddingModel": "none"})
    elsewhere.import_lines(memory.export())
    assert "make lint" in elsewhere.briefing()
    assert "make test" not in elsewhere.briefing()
