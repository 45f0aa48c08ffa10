"""Hooks on tool calls and on subagents, and `Session.after_tool`."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from afterword import AsyncMemory

from support import hooks
from support.agent_model import agent_model
from support.endpoint import endpoint
from support.helpers import cli, cli_json, eventually, files_holding, workers
from support.hosts import (
    QUIET_GEMINI,
    run_copilot,
    run_gemini,
    run_program,
    trust_codex_s_hooks,
    use_stand_in_for_codex,
    write_settings,
)
from support.programs import host_program
from support.repositories import git

ERROR = "error: unknown flag: --watch-dirs"
FAILS = "sitegen build --watch-dirs pages"
NOTE = "The staging database is called quokka."
TASK = "Some afternoon pickups never happen. Find out why."
REASON = "The carrier drops any pickup that is booked after 15:30, so later ones move to the next working day."
SETTINGS = "memory.backend: local\nmemories.embeddingModel: none\n"

# The event of a failed command, as each host gives it.
FAILURES = {
    "claude-code": ("PostToolUseFailure", {"error": f"Exit code 2\n{ERROR}"}),
    "codex": ("PostToolUse", {"tool_response": f"{ERROR}\n"}),
    "gemini": (
        "AfterTool",
        {"tool_response": {"llmContent": f"Output: {ERROR}\nExit Code: 2", "returnDisplay": ERROR}},
    ),
    "copilot": ("PostToolUse", {"tool_result": {"text_result_for_llm": f"{ERROR}\n<exited with exit code 2>"}}),
}


@pytest.fixture(autouse=True)
def memory(configure, home, opened):
    configure(SETTINGS)
    git(Path.cwd(), "init", "-b", "main")
    memory = opened()
    memory.retain(NOTE)
    for number in range(2):
        failed = {"name": "bash", "arguments": {"command": FAILS}, "status": "failed", "output": ERROR}
        worked = {"name": "bash", "arguments": {"command": "sitegen build --include pages"}, "status": "ok"}
        with memory.session(f"earlier-{number}") as session:
            session.after_turn(f"Restyle banner {number}.", "It is restyled.", tool_calls=[failed, worked])
    memory.flush()
    yield memory
    eventually(lambda: not workers(home))


@pytest.fixture
def with_reason(memory):
    Path("post").mkdir()
    for name, message in (("labels", "Add labels"), ("pickup", f"Stop pickups at 15:30\n\n{REASON}")):
        Path(f"post/{name}.py").write_text("x = 1\n")
        git(Path.cwd(), "add", "-A")
        git(Path.cwd(), "commit", "-m", message)
    memory.consolidate()


def context(output):
    return output.get("hookSpecificOutput", output).get("additionalContext", "")


def fail(host="claude-code", session="s", **fields):
    name, result = FAILURES[host]
    return hooks.fire(name, session, host, tool_input={"command": FAILS}, **result, **fields)


@pytest.mark.parametrize("host", FAILURES)
def test_a_known_error_gets_its_remedy_once_and_nothing_is_decided(host):
    output = fail(host)
    assert "--include" in context(output)
    assert {*output, *output.get("hookSpecificOutput", ())} <= {
        *("hookSpecificOutput", "hookEventName", "additionalContext", "systemMessage")
    }
    assert fail(host) == {}


def test_the_remedy_comes_though_the_briefing_had_it_and_though_a_pipe_hid_the_status():
    assert "--include" in context(hooks.fire("SessionStart", "s", source="startup"))
    piped = {"tool_input": {"command": f"{FAILS} 2>&1 | tail"}, "tool_response": {"stdout": ERROR, "stderr": ""}}
    assert "--include" in context(hooks.fire("PostToolUse", "s", **piped))


def test_a_subagent_and_a_compacted_session_are_told_again():
    assert fail()
    assert fail(agent_id="child")
    assert not fail(agent_id="child")
    hooks.fire("PreCompact", "s")
    assert fail()


@pytest.mark.slow
def test_a_forgotten_lesson_is_not_given(memory):
    id = context(fail(session="first")).rpartition("id ")[2][:8]
    assert "--include" in cli("show", id).stdout
    cli("forget", "--yes", id)
    assert fail() == {}
    memory.flush()
    assert fail() == {}


def test_a_corrected_lesson_is_given_in_the_user_s_words_until_those_are_forgotten(memory):
    lesson = next(ids[0] for line, ids in memory.briefing_sources().items() if "--watch-dirs" in line)
    note = memory.retain("Build with `sitegen serve`.", replaces=lesson)
    memory.flush()
    assert "sitegen serve" in (given := context(fail(session="a")))
    assert "--include" not in given
    memory.forget(note)
    memory.flush()
    assert "--include" in context(fail(session="b"))


@pytest.mark.slow
def test_a_remedy_outlasts_the_forgetting_of_something_else():
    cli("forget", "--yes", cli_json("retain", "Releases are cut on Tuesdays.")["id"])
    assert fail()


@pytest.mark.parametrize("settings", ["memory.backend: off", f"{SETTINGS}memory.autoRecall: false"])
def test_nothing_is_said_if_recall_is_off(configure, settings):
    configure(settings)
    assert fail() == {}


def test_output_is_not_stored(home):
    hooks.fire("PostToolUse", "s", tool_input={"command": "cat plan"}, tool_response={"stdout": f"xyzzy\n{ERROR}"})
    assert files_holding(home, "xyzzy") == []


@pytest.mark.parametrize("host", FAILURES)
@pytest.mark.parametrize("junk", [None, 7, "text", [1], {"command": 3, "file_path": "\0", "llmContent": None}])
def test_an_odd_event_gets_nothing(with_reason, host, junk):
    fields = dict.fromkeys(("tool_input", "tool_response", "tool_result", "error"), junk)
    assert hooks.fire(FAILURES[host][0], "s", host, **fields) == {}


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"file_path": str(Path("post/pickup.py").absolute())},
        lambda: {"path": "post/pickup.py"},
        lambda: {"command": "sed -n '1,80p' ./post/pickup.py | head"},
        lambda: {"command": "*** Begin Patch\n*** Update File: post/pickup.py\n*** End Patch"},
    ],
)
def test_a_file_gets_the_reason_that_bears_on_the_task_once(with_reason, arguments):
    def use(session, arguments):
        return context(hooks.fire("PostToolUse", session, tool_input=arguments))

    at_the_prompt = context(hooks.fire("UserPromptSubmit", "s", prompt=TASK))
    assert use("s", {"file_path": "post/labels.py"}) == ""
    assert (at_the_prompt + use("s", arguments()) + use("s", arguments())).count("next working day") == 1
    assert "next working day" in context(hooks.fire("PostToolUse", "s", tool_input=arguments(), agent_id="child"))
    hooks.fire("UserPromptSubmit", "other", prompt="Translate the comments of the project into French.")
    assert use("other", arguments()) == ""


@pytest.mark.parametrize("event", ["Stop", "UserPromptSubmit"])
def test_a_file_s_reason_is_for_the_turn_that_opened_the_task(with_reason, event):
    def read(agent):
        return context(hooks.fire("PostToolUse", "s", tool_input={"path": "post/pickup.py"}, agent_id=agent))

    hooks.fire("UserPromptSubmit", "s", prompt=TASK)
    assert "next working day" in read("first")
    hooks.fire(event, "s", prompt="Translate the comments into French.", last_assistant_message="Done.")
    assert read("second") == ""


def test_a_forgotten_reason_is_not_given(with_reason, memory, home):
    hooks.fire("UserPromptSubmit", "s", prompt=TASK)
    memory.forget(memory.recall("pickups after 15:30")[0].id)
    assert hooks.fire("PostToolUse", "s", tool_input={"path": "post/pickup.py"}, agent_id="child") == {}
    assert files_holding(home, "next working day") == []


@pytest.mark.parametrize("host", ["claude-code", "codex"])
def test_each_subagent_gets_the_briefing_that_its_parent_has_had(host):
    assert NOTE in context(hooks.fire("SessionStart", "s", host, source="startup"))
    for agent in ("one", "two"):
        assert NOTE in context(hooks.fire("SubagentStart", "s", host, agent_id=agent, agent_type="Explore"))


def test_copilot_s_event_for_a_subagent_has_no_name():
    stdout, _ = hooks.run(json.dumps({"sessionId": "s", "agentId": "one", "cwd": str(Path.cwd())}), "copilot")
    assert NOTE in json.loads(stdout)["additionalContext"]


def test_a_runtime_gets_the_remedy_once(memory):
    session = memory.session("new")
    assert session.after_tool("bash", {"command": "ls"}, output="pages", status="ok") == ""
    assert "--include" in session.after_tool("bash", json.dumps({"command": FAILS}), output=ERROR, status="failed")
    assert session.after_tool("bash", {"command": FAILS}, output=ERROR) == ""
    memory.switch("off")
    assert memory.session("later").after_tool("bash", {"command": FAILS}, output=ERROR) == ""


def test_an_async_runtime_gets_it_too(memory):
    session = AsyncMemory(memory).session("new")
    assert "--include" in asyncio.run(session.after_tool("bash", {"command": FAILS}, output=ERROR))


@pytest.mark.slow
def test_a_tool_hook_opens_no_backend_even_to_give_a_remedy():
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    for session in ("loads the settings", "uses them"):
        event = {"hook_event_name": "PostToolUse", "session_id": session, "cwd": str(Path.cwd())}
        event |= {"tool_input": {"command": FAILS}, "tool_response": ERROR}
        run = cli("hook", "codex", stdin=json.dumps(event), env=variables)
    assert "--include" in run.stdout
    assert not {"numpy", "yaml", "afterword._memory"} & {line.split()[-1] for line in run.stderr.splitlines()}


@pytest.fixture
def sitegen(tmp_path):
    """The command of a program that fails."""
    path = tmp_path / "sitegen"
    path.write_text(f"#!{sys.executable}\nraise SystemExit({ERROR!r})\n")
    path.chmod(0o755)
    return FAILS.replace("sitegen", str(path))


def claude_code(*blocks):
    """Returns each request that the model got."""
    steps = list(blocks)
    with endpoint(lambda prompt: steps.pop(0) if steps else {"type": "text", "text": "Done."}) as model:
        variables = {"ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"), "ANTHROPIC_API_KEY": "stand-in"}
        options = ["-p", "--strict-mcp-config", "--allowedTools", "Bash,Agent", "--", "Hello"]
        run_program(host_program("claude"), *options, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", **variables)
    return [json.dumps(body) for _, _, body in model.requests]


def requests_after_running(host, command):
    if host == "claude-code":
        cli("setup", host)
        return claude_code({"type": "tool_use", "name": "Bash", "input": {"command": command}})
    if host == "codex":
        call = {
            "type": "function_call",
            "call_id": "c",
            "name": "exec_command",
            "arguments": json.dumps({"cmd": command}),
        }
        with endpoint(lambda prompt: "Done." if len(model.prompts) > 1 else call) as model:
            use_stand_in_for_codex(model.url)
            cli("setup", host)
            trust_codex_s_hooks()
            options = ["--disable=plugins", "--sandbox=danger-full-access", "--model=stand-in"]
            run_program(host_program("codex"), "exec", *options, "Hello")
        return [json.dumps(body) for _, _, body in model.requests]
    write_settings(".gemini/settings.json", json.dumps(QUIET_GEMINI))
    cli("setup", host)
    run, tool = (run_gemini, "run_shell_command") if host == "gemini" else (run_copilot, "bash")
    with agent_model({"tool": tool, "arguments": {"command": command, "description": "Build"}}) as model:
        run(model.url, "Hello")
    return model.requests


@pytest.mark.slow
@pytest.mark.parametrize("host", FAILURES)
def test_the_real_program_shows_its_model_the_remedy(sitegen, host):
    before, after = requests_after_running(host, sitegen)
    assert after.count("sitegen build --include") == before.count("sitegen build --include") + 1


@pytest.mark.slow
def test_a_subagent_of_the_real_claude_code_is_briefed():
    cli("setup", "claude-code")
    task = {"description": "Look", "prompt": "List the pages.", "subagent_type": "Explore", "run_in_background": False}
    requests = claude_code({"type": "tool_use", "name": "Agent", "input": task})
    own = next(each for each in requests if "List the pages." in each and '"Hello' not in each)
    assert own.count(NOTE) == 1


@pytest.mark.slow
def test_a_subagent_of_the_real_copilot_is_briefed_and_that_is_not_stored(memory, home):
    cli("setup", "copilot")
    task = {"name": "look", "description": "Look", "prompt": "List the pages.", "agent_type": "explore", "mode": "sync"}
    with agent_model({"tool": "task", "arguments": task}) as model:
        run_copilot(model.url, "Hello")
    assert model.requests[1].count(NOTE) == 1
    assert '"name":"task"' not in model.requests[1].replace(" ", "").partition('"tools"')[0]
    eventually(lambda: not workers(home))
    assert [entry.text for entry in memory.list() if "quokka" in entry.text] == [NOTE]
