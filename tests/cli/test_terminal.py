"""What the commands print on a terminal of 80 columns, their filters, and the manual's recipes."""

import re
import shlex
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from rich.cells import cell_len

from afterword import Item
from afterword._text.dates import parse_date
from afterword.cli.app import app
from afterword.cli.output import wrap

from support import ROOT
from support import transcripts as t
from support.command import COLUMNS, run, run_json, screen
from support.helpers import consolidate, files_holding
from support.hindsight_server import free_port

SESSION = "5b613073-1111-4222-8333-444455556666"
PROSE = "The exporter retries each batch of invoices three times before it gives up and pages whoever is on call. "
CODE = "```python\nfor batch in batches:\n    export(batch)\n```"
NOW = datetime(2026, 3, 4, 15, 30).astimezone()  # a Wednesday


@pytest.fixture(autouse=True)
def _on(configure):
    configure("memory.backend: local\nmemories.embeddingModel: none")


@pytest.fixture
def memory(opened):
    memory = opened()
    said = ["How does the exporter work? " + "東京の請求書" * 20, f"{CODE}\n{PROSE * 2}"]
    consolidate(memory, t.write(Path.home() / "a.jsonl", t.claude_code(said, SESSION)))
    return memory


def words_of_step(lines):
    """The command that the output ends with."""
    return shlex.split(re.search(r"`afterword ([^`]*)`\.$", lines[-1])[1])


@pytest.mark.parametrize(
    "command", ["recall exporter", "reflect exporter", "list", "sessions", "retain Ship on Mondays.", "recall tungsten"]
)
def test_a_command_fits_and_ends_with_a_step_that_works(memory, command):
    lines = screen(*command.split())
    assert max(map(cell_len, lines)) <= COLUMNS
    assert run(*words_of_step(lines)).stdout


@pytest.mark.parametrize("command", ["show", "show 5b613073", "list --since never", "forget --session 5b61 --yes"])
def test_other_output_fits(memory, command):
    lines = screen(*command.split(), code=2 if "never" in command else 0)
    assert 0 < max(map(cell_len, lines)) <= COLUMNS


@pytest.mark.parametrize("command", ["recall exporter batch", "list", "show 5b613073"])
def test_code_keeps_its_lines_and_its_indentation(memory, command):
    assert "      export(batch)" in screen(*command.split())


def test_with_no_model_reflect_lists_each_source_once(memory):
    printed = "\n".join(screen("reflect", "exporter"))
    assert printed.startswith("No language model is set")
    assert printed.count("[1] ") == 1
    assert run_json("reflect", "exporter").keys() == {"text", "sources"}


def test_a_search_does_not_speak_of_indexing_if_the_index_is_up_to_date():
    run("retain", PROSE)
    assert "Indexing" not in "".join(screen("recall", "exporter"))


def test_recalled_text_gets_the_whole_width(memory):
    assert max(len(line) for line in screen("recall", "retries") if "invoices" in line) > 70


@pytest.mark.parametrize("command", ["recall exporter", "list"])
def test_a_terminal_gets_short_ids_and_a_pipe_whole_ones(memory, command):
    id = memory.list()[-1].id
    assert any(line.startswith(f"{id[:8]}  ") for line in screen(*command.split()))
    assert f"{id}\t" in run(*command.split()).stdout


def test_the_briefing_has_ids_on_a_terminal(memory):
    note = memory.retain("Ship on Mondays.")
    memory.flush()
    assert any("Ship on Mondays." in line and line.endswith(f"[{note[:8]}]") for line in screen("show"))


def test_the_next_step_stays_with_the_same_user(opened):
    ana = opened().for_user("ana b")
    ana.retain(PROSE)
    ana.flush()
    assert "pages whoever" in run(*words_of_step(screen("--user", "ana b", "list"))).stdout


def test_a_terminal_gets_a_page_and_a_pipe_gets_all(opened):
    memory = opened()
    memory.retain_many(Item(f"Fact {n}.") for n in range(25))
    memory.flush()
    printed = "\n".join(screen("list"))
    assert printed.count("Fact") == 10
    assert "--offset 10" in printed
    assert run("list").stdout.count("Fact") == 25


def test_consolidate_names_only_the_files_that_need_a_look(tmp_path):
    for n in range(30):
        t.write(tmp_path / f"in/s{n}.jsonl", t.pi([f"Fix bug {n}.", "Done."], f"s{n}"))
    (tmp_path / "in/package.json").write_text("{}")
    lines = screen("consolidate", "--project", ".", tmp_path / "in")
    assert len(lines) < 15
    assert any(line.endswith("package.json") for line in lines)
    assert words_of_step(lines) == ["show"]


def test_doctor_is_one_screen_and_ends_with_the_fault(configure):
    (Path.home() / ".codex").mkdir()
    (Path.home() / ".codex/hooks.json").write_text(
        '{"hooks": {"Stop": [{"hooks": [{"command": "afterword hook codex"}]}]}}'
    )
    lines = screen("doctor", code=1)
    assert len(lines) <= 26
    assert lines[-1].endswith("`afterword setup codex`.")


def test_doctor_shows_the_defaults_if_asked():
    assert any("memory.recallBudget" in line for line in screen("doctor", "--all"))


def test_status_points_to_doctor_if_the_backend_is_down(monkeypatch):
    monkeypatch.setenv("HINDSIGHT_API_URL", f"http://127.0.0.1:{free_port()}")
    assert words_of_step(screen("--backend", "hindsight", "status"))[-1] == "doctor"


def test_setup_is_one_screen_and_ends_with_the_step_to_take():
    lines = screen("setup", "codex", typed="y\nn\nn\n")
    assert len(lines) <= 24
    assert lines[-1].endswith("trust the hooks with /hooks.")


def test_setup_ends_with_that_step_in_a_pipe_too():
    assert run("setup", "codex", "--yes").stderr.endswith("trust the hooks with /hooks.\n")


@pytest.mark.parametrize("name", [None, *app.commands])
def test_help_fits_and_cuts_nothing(name, capsys):
    app.main([name, "--help"] if name else ["--help"], "afterword", standalone_mode=False, terminal_width=COLUMNS - 2)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= COLUMNS
    assert [line for line in lines[1:] if line.endswith("...")] == []


@pytest.mark.parametrize(
    "text", [PROSE * 3, "x" * 300, "東" * 99, f"- {PROSE}", f"`{PROSE}`", " " * 70 + PROSE, "` " * 99]
)
def test_wrapping_fits_and_loses_nothing(text):
    lines = list(wrap(text, 40))
    assert max(map(cell_len, lines)) <= 40
    assert "".join("".join(lines).split()) == "".join(text.split())


def test_a_long_command_is_left_whole_for_the_terminal_to_fold():
    command = "`afterword --project ~/clients/a-long-name use local`."
    assert list(wrap(f"- To undo, run {command} Then go on.", 30, keep_long_words=True)) == [
        "- To undo, run",
        f"  {command}",
        "  Then go on.",
    ]


def test_a_command_in_backticks_is_not_broken():
    assert list(wrap("To turn memory on, run `afterword use local`.", 30))[1] == "`afterword use local`."


# Filters


@pytest.mark.parametrize(
    ("text", "date"),
    [
        ("3d", NOW - timedelta(days=3)),
        ("2W", NOW - timedelta(days=14)),
        ("12 hours ago", NOW - timedelta(hours=12)),
        ("last week", NOW - timedelta(days=7)),
        ("today", datetime(2026, 3, 4).astimezone()),
        (" Yesterday", datetime(2026, 3, 3).astimezone()),
        ("monday", datetime(2026, 3, 2).astimezone()),
        ("wednesday", datetime(2026, 2, 25).astimezone()),
        ("2026-03-01", datetime(2026, 3, 1, tzinfo=UTC)),
        ("999999y", NOW - timedelta(days=365_000)),
        ("3m", None),
        ("-3d", None),
        ("soon", None),
    ],
)
def test_dates(text, date):
    assert parse_date(text, NOW) == date


@pytest.fixture
def old_and_new(opened):
    memory, now = opened(), datetime.now(UTC)
    memory.retain_many([Item("Old talk.", "Ana", now - timedelta(days=9), "old"), Item("New talk.", "Ana", now, "new")])
    memory.retain("A note.")
    memory.flush()
    return memory


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ("--since 1w", ["New talk.", "A note."]),
        ("--kind note", ["A note."]),
        ("--kind message --since 2w", ["Old talk.", "New talk."]),
        ("--session ol", ["Old talk."]),
        ("--session old --since yesterday", []),
    ],
)
def test_list_filters(old_and_new, options, texts):
    assert [entry["text"] for entry in run_json("list", *options.split())] == texts


def test_sessions_since(old_and_new):
    assert [session["id"] for session in run_json("sessions", "--since", "3d")] == ["new"]


def test_the_recall_tool_takes_plain_dates(old_and_new):
    result = old_and_new.session().call_tool("recall", {"query": "talk", "since": "3d"})
    assert "New talk." in result
    assert "Old talk." not in result


def test_with_no_model_reflect_gives_recall_s_hits_in_recall_s_order(opened):
    memory = opened()
    texts = [f"The gateway logged request {n}." for n in range(20)]
    texts.insert(5, "We chose Nomad for the gateway because it is one binary.")
    memory.retain_many(Item(text, at=t.START + timedelta(days=n)) for n, text in enumerate(texts))
    question = "Why did we choose Nomad for the gateway request?"
    answer = memory.reflect(question)
    assert [hit.id for hit in answer.sources] == [hit.id for hit in memory.recall(question)]
    assert len(answer.sources) > 1
    assert "[1] We chose Nomad" in answer.text


# The manual


def recipe(page, heading):
    section = (ROOT / "docs" / page).read_text("utf-8").partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.search(r"```sh\n(.*?)```", section, re.S)[1].splitlines()


def test_the_manual_s_pinned_facts_reach_a_new_session(memory):
    for line in recipe("audit.md", "Pin a fact"):
        run(*shlex.split(line, comments=True)[1:])
    prompt = memory.session().before_turn("Hello").system_prompt
    assert "Never deploy on Fridays." in prompt
    assert "I prefer small commits." in prompt


@pytest.mark.parametrize("host", ["claude-code", "codex", "gemini", "copilot"])
def test_the_manual_s_uninstall_leaves_nothing(monkeypatch, host):
    """The lines for the plug-in and the package are left out, since they need Claude Code and would end the tests."""
    monkeypatch.delenv("AFTERWORD_HOME")
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "none")
    run("setup", host, "--yes")
    run("retain", "Afterword was here.")
    assert files_holding(Path.home(), f"hook {host}")
    for line in recipe("hosts.md", "Uninstall"):
        if line.startswith("afterword "):
            run(*shlex.split(line, comments=True)[1:])
        elif line.startswith("rm "):
            subprocess.run(["sh", "-c", line], check=True)
    assert files_holding(Path.home(), "afterword") == []
    assert list(Path.home().rglob("*afterword*")) == []
