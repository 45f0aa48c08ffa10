import re

import pytest

from afterword import InputError

from support import transcripts as t
from support.helpers import cli_json, consolidate, files_holding, found, stored, written
from support.scripted_model import ScriptedModel

DOOMED = "Never restart the quokka cluster on Fridays."
KEPT = "Always round invoices half to even."
NOTE = ("rule", "The quokka cluster must not be restarted on a Friday.", "restart the quokka cluster")


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, ScriptedModel(NOTE)])
@pytest.mark.parametrize("by", ["turn", "digest note", "session", "project"])
def test_what_is_forgotten_leaves_every_file_and_does_not_return(opened, home, tmp_path, by, model):
    memory, talk = opened(model=model), ["Please tidy the deployment scripts folder.", "Yes", DOOMED, "Yes"]
    paths = [t.write(tmp_path / "a.jsonl", t.pi(talk, "a")), t.write(tmp_path / "b.jsonl", t.pi([KEPT], "b"))]
    consolidate(memory, *paths)
    memory.flush()
    assert "quokka" in memory.session("reader").before_turn("quokka").system_prompt
    ids = {entry["kind"]: entry["id"] for entry in cli_json("--backend", "local", "list") if "quokka" in entry["text"]}
    selectors = {"turn": {"id": ids["turn"]}, "digest note": {"id": ids["rule"]}}
    assert memory.forget(**(selectors | {"session": {"session": "a"}, "project": {"project": True}})[by])
    assert files_holding(home, "quokka") == []

    consolidate(memory, t.write(paths[0], t.pi([*talk, "Now add a changelog entry for it."], "a")), paths[1])
    memory.flush()
    assert [
        text for budget in ("low", "mid", "high") for text in found(memory, DOOMED, budget=budget) if "quokka" in text
    ] == []
    assert files_holding(home, "quokka") == []
    assert (KEPT in written(home, "MEMORY.md")) == (by != "project")


def test_forgetting_reaches_the_queue(opened, home):
    memory = opened()
    memory.session("s").after_turn(DOOMED, "Yes")
    assert memory.forget(session="s") == 2
    memory.flush()
    assert stored(memory) == []
    assert files_holding(home, "quokka") == []


def test_a_forgotten_global_note_leaves_every_project_s_files(opened, home, tmp_path):
    here, there = opened(), opened(cwd=tmp_path / "user")
    note = here.retain(DOOMED, everywhere=True)
    for memory in (here, there):
        memory.flush()
    assert written(home, "MEMORY.md").count(f"## All projects\n- {DOOMED}") == 2
    here.forget(note)
    assert files_holding(home, "quokka") == []


@pytest.mark.parametrize("selector", [{}, {"id": ""}, {"session": " "}, {"id": "x", "project": True}])
def test_an_empty_or_double_selector_is_refused(opened, selector):
    with pytest.raises(InputError, match="exactly one"):
        opened().forget(**selector)


@pytest.fixture
def memory_and_file(opened, home, tmp_path):
    """A memory with a digested note and a saved one, and its MEMORY.md."""
    memory = opened()
    consolidate(
        memory,
        t.write(
            tmp_path / "a.jsonl", t.pi([f"Please tidy the deployment scripts folder.\n\n{'x ' * 200}", "Yes", DOOMED])
        ),
    )
    memory.retain(KEPT)
    memory.flush()
    return memory, next(home.glob("memories/*/MEMORY.md"))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_added_corrected_and_deleted_by_hand_are_respected(memory_and_file, home, tmp_path, encoding):
    memory, path = memory_and_file
    text = re.sub(r".*quokka.*\n", "", path.read_text()).replace("half to even", "down")
    assert "quokka" in path.read_text()
    path.write_text(
        f"{text}\n## Decisions\n* The café opens\n  at nine, password=hunter22.\n", encoding, newline="\r\n"
    )
    assert found(memory, "invoices rounded") == ["Always round invoices down."]
    assert found(memory, "café") == ["The café opens at nine, password=[REDACTED]."]
    assert DOOMED in stored(memory)
    (tmp_path / "a.jsonl").touch()
    consolidate(memory, tmp_path / "a.jsonl")
    for name in ("MEMORY.md", "memory_summary.md"):
        text = written(home, name)
        assert "invoices down" in text
        assert "## Decisions\n- The café" in text
        assert "quokka" not in text
        assert "to even" not in text


def test_an_old_copy_an_emptied_file_and_a_missing_one_forget_nothing(memory_and_file):
    memory, path = memory_and_file
    old = path.read_text()
    memory.retain("Staging is rebuilt on Sundays.")
    memory.flush()
    before = stored(memory)
    for damage in (lambda: path.write_text(old), lambda: path.write_text(""), path.unlink):
        damage()
        memory.flush()
        assert stored(memory) == before
        assert "Sundays" in path.read_text()
