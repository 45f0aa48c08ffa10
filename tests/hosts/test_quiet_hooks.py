"""What hooks add to a prompt, what they tell the user, and what they load."""

import json
import os
import subprocess
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest

from afterword import Item

from support import hooks
from support.endpoint import endpoint
from support.helpers import cli, eventually, files_holding, workers
from support.programs import host_program

FACT = "The pelican service is deployed from the release branch."
QUESTION = "Which branch is the pelican service deployed from?"
OTHER_FACT = "The heron queue is drained every night at three."
OTHER_QUESTION = "When is the heron queue drained?"
NOTE = "The staging database is called quokka."
SETTINGS = "memory.backend: local\nmemories.embeddingModel: none\n"


@pytest.fixture(autouse=True)
def fact_id(configure, home, opened):
    configure(SETTINGS)
    memory, at = opened(), datetime(2026, 3, 1, 12, tzinfo=UTC)
    ids = memory.retain_many(Item(text, speaker="Ana", at=at) for text in (FACT, OTHER_FACT))
    memory.retain(NOTE)
    memory.close()
    yield ids[0]
    eventually(lambda: not workers(home))


def event(name, **fields):
    return json.dumps({"hook_event_name": name, "session_id": "s", "cwd": str(Path.cwd()), **fields})


def fire(name, host="claude-code", **fields):
    stdout, stderr = hooks.run(event(name, **fields), host)
    assert stderr == ""
    return stdout


def ask(prompt, host="claude-code"):
    return fire("BeforeAgent" if host == "gemini" else "UserPromptSubmit", host, prompt=prompt)


def modules_loaded_for(prompt):
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    for _ in range(2):  # The first hook loads the settings, and the later ones use its result.
        run = cli("hook", "claude-code", stdin=event("UserPromptSubmit", prompt=prompt), env=variables)
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def test_small_talk_gets_nothing_and_is_on_disk(opened, home):
    opened().retain_many(Item("ok do it", speaker="user", session=f"old-{number}") for number in range(8))
    assert ask("ok do it, thanks") == ""
    assert files_holding(home, "ok do it, thanks")


@pytest.mark.slow
def test_small_talk_loads_no_model_and_nothing_else_that_is_slow(configure):
    configure("memory.backend: local")
    loaded = modules_loaded_for("ok do it")
    slow = {"numpy", "onnxruntime", "tokenizers", "httpx", "pydantic", "yaml", "click", "filelock", "dateutil"}
    slow |= {f"afterword.{name}" for name in ("_memory", "backends.local", "transcripts")}
    assert "sqlite3" in loaded
    assert loaded & slow == set()


def test_a_secret_beside_small_talk_is_redacted(home):
    ask("ok, the password is Tr0ub4dor&3xyz")
    assert files_holding(home, "ok, the password is")
    assert files_holding(home, "Tr0ub4dor") == []


def test_small_talk_is_not_kept_while_memory_is_off(configure, home):
    configure("memory.backend: off")
    ask("ok do it, thanks")
    assert files_holding(home, "ok do it, thanks") == []


@pytest.mark.slow
def test_a_hit_is_injected_by_one_process_only():
    first, second = (cli("hook", "claude-code", stdin=event("UserPromptSubmit", prompt=QUESTION)) for _ in range(2))
    assert FACT in first.stdout
    assert second.stdout == ""


@pytest.mark.slow
@pytest.mark.parametrize("host", ["claude-code", "codex", "copilot", "gemini"])
def test_what_the_briefing_says_is_not_injected(host):
    assert NOTE in fire("SessionStart", host, source="startup") + ask("hi", host)
    assert ask("What is the staging database called?", host) == ""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clear", "compact"])
def test_all_may_be_injected_again_once_the_model_has_lost_it(source):
    fire("SessionStart", source="startup")
    ask(QUESTION)
    assert NOTE in fire("SessionStart", source=source)
    assert FACT in ask(QUESTION)


@pytest.mark.slow
def test_a_resumed_session_is_told_nothing_again():
    fire("SessionStart", source="startup")
    ask(QUESTION)
    fire("SessionEnd")
    assert NOTE not in fire("SessionStart", source="resume")
    assert ask(QUESTION) == ""


@pytest.mark.slow
def test_copilot_is_briefed_again_on_a_resume_since_it_drops_the_first_briefing():
    fire("SessionStart", "copilot", source="new")
    assert NOTE in fire("SessionStart", "copilot", source="resume")


@pytest.mark.slow
def test_the_prompt_after_a_compaction_has_the_briefing_if_no_start_gave_it():
    fire("SessionStart", "copilot", source="new")
    fire("PreCompact", "copilot")
    assert NOTE in ask("continue", "copilot")


@pytest.mark.slow
def test_the_prompt_after_a_compaction_has_no_briefing_if_a_start_gave_it():
    fire("PreCompact")
    assert NOTE in fire("SessionStart", source="compact")
    assert ask("continue") == ""


def test_each_prompt_is_recalled_for_if_nothing_is_set():
    assert FACT in ask(QUESTION)
    assert OTHER_FACT in ask(OTHER_QUESTION)


@pytest.mark.parametrize("value", ["false", "${EVERY_TURN}"])
def test_without_recall_every_turn_only_the_first_prompt_with_a_subject_is_recalled_for(configure, monkeypatch, value):
    monkeypatch.setenv("EVERY_TURN", "false")
    configure(f"{SETTINGS}memory.recallEveryTurn: {value}")
    ask("hello")
    assert FACT in ask(QUESTION)
    assert ask(OTHER_QUESTION) == ""


@pytest.mark.slow
def test_without_recall_every_turn_a_cleared_session_has_a_first_prompt_again(configure):
    configure(f"{SETTINGS}memory.recallEveryTurn: false")
    ask(QUESTION)
    fire("SessionStart", source="clear")
    assert OTHER_FACT in ask(OTHER_QUESTION)


def test_without_auto_recall_there_is_only_the_briefing(configure):
    configure(f"{SETTINGS}memory.autoRecall: false")
    assert NOTE in fire("SessionStart", source="startup")
    assert ask(QUESTION) == ""


@pytest.mark.parametrize("host", ["claude-code", "codex", "gemini"])
def test_the_user_is_shown_what_was_injected(host, fact_id):
    assert json.loads(ask(QUESTION, host))["systemMessage"] == f"Afterword added {fact_id[:8]} “{FACT}”"


@pytest.mark.slow
def test_status_shows_what_was_injected_into_a_host_that_shows_nothing(fact_id):
    assert json.loads(ask(QUESTION, "copilot")).keys() == {"additionalContext"}
    assert fact_id[:8] in cli("status").stdout


@pytest.mark.slow
def test_the_real_claude_code_shows_the_notice_and_is_told_each_thing_once_across_a_resume(fact_id):
    cli("setup", "claude-code")
    options = ["-p", "--strict-mcp-config", "--tools", "", "--output-format", "stream-json", "--verbose"]
    with endpoint(lambda prompt: "Understood.") as model:
        variables = os.environ | {
            "ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": "stand-in",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        claude = partial(subprocess.check_output, env=variables, stdin=subprocess.DEVNULL, text=True, timeout=180)
        shown = claude([host_program("claude"), *options, "--", QUESTION])
        claude([host_program("claude"), *options, "--continue", "--", QUESTION])
    request = json.dumps(model.requests[-1][2])
    assert f"Afterword added {fact_id[:8]}" in shown
    assert "Afterword added" not in request
    assert request.count(FACT) == 1
    assert request.count(NOTE) == 1


def test_the_notice_names_the_briefing_and_not_its_lines(fact_id):
    fire("SessionStart", "gemini", source="startup")
    assert (
        json.loads(ask(QUESTION, "gemini"))["systemMessage"] == f"Afterword added the briefing, {fact_id[:8]} “{FACT}”"
    )


def test_the_notice_is_one_short_line_however_much_was_injected(opened):
    texts = (f"The walrus ledger is audited\nby team {name} \x1b[2J" * 9 for name in ("Ash", "Birch", "Cedar", "Dill"))
    opened().retain_many(Item(text, speaker="Ana") for text in texts)
    line = json.loads(ask("Which team audited the walrus ledger?"))["systemMessage"]
    assert line.count("The walrus ledger") == 3
    assert line.isprintable()
    assert len(line) < 160


def test_hits_that_do_not_fit_the_host_are_left_for_a_later_prompt(opened, monkeypatch):
    opened().retain_many(
        Item(f"The walrus ledger is audited by team {name}.", speaker="Ana") for name in ("Ash", "Elm")
    )
    monkeypatch.setattr("afterword._hosts.host.Host.context_characters", 200)
    outputs = [hooks.fire("UserPromptSubmit", "s", prompt="Which team audited the walrus ledger?") for _ in range(2)]
    assert [each["hookSpecificOutput"]["additionalContext"].count("walrus") for each in outputs] == [1, 1]
