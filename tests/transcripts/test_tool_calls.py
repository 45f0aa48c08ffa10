"""Tool calls from every source are read as typed records, and count as successful only with evidence."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword._backend.tool_call import Command, ToolCall
from afterword.transcripts import read_transcript

from support import transcripts as t
from support.helpers import consolidate, files_holding, found, stored, written


@pytest.fixture
def calls(tmp_path):
    def read(records):
        return [each.call for each in read_transcript(t.write(tmp_path / "s.jsonl", records)).messages if each.call]

    return read


def codex_call(id, name, arguments, output):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return [
        t.codex_line(1, "response_item", type="function_call", name=name, call_id=id, arguments=arguments),
        t.codex_line(1, "response_item", type="function_call_output", call_id=id, output=output),
    ]


@pytest.mark.parametrize(
    ("script", "status", "expected"),
    [
        ("make lint && make test > out.txt 2>&1", "ok", {"make lint": "ok", "make test": "ok"}),
        ("make lint && make test", "failed", {"make lint": "unknown", "make test": "unknown"}),
        ("cd web && make test", "failed", {"make test": "failed"}),
        ("make lint && make test | tail", "ok", {"make lint": "ok", "make test": "unknown"}),
        ("make lint\nmake test  # all", "ok", {"make lint": "unknown", "make test": "ok"}),
        ("make lint || make fix", "ok", {"make lint": "unknown", "make fix": "unknown"}),
        ("make serve &", "ok", {"make serve": "unknown"}),
        ("pytest -k 'a && b | c'", "ok", {"pytest -k 'a && b | c'": "ok"}),
        ("cat > f <<'EOF'\nrm -rf x\nEOF\nmake \\\n test", "ok", {"cat": "unknown", "make test": "ok"}),
    ],
)
def test_what_a_script_s_status_says_about_each_command(calls, script, status, expected):
    (call,) = calls(t.claude_call(1, "Bash", {"command": script}, failed=status == "failed"))
    assert {each.text: each.status for each in call.commands} == expected


@pytest.mark.slow
@given(st.lists(st.sampled_from([*"'\"\\()|&;<>#$\n ", "<<E", "E", "cd", "git commit", "-m", "$(cat "])).map("".join))
def test_any_script_can_be_read(calls, script):
    (call,) = calls(t.claude_call(1, "Bash", {"command": script}))
    assert len(call.commands) <= len(script)
    assert all(len(message) <= len(script) for message in call.commits)


def test_a_long_secret_does_not_take_the_start_of_its_command_with_it(tmp_path):
    command = f"deploy --token={'Zq7Xk2Lm9Pw4' * 100} " + "--verbose " * 200
    (message,) = read_transcript(t.write(tmp_path / "s.jsonl", t.claude_call(1, "Bash", {"command": command}))).messages
    assert message.text == "Bash deploy --token=[REDACTED] → ok"


@pytest.mark.parametrize("cut", [120, 200, 600, 1500])
def test_no_cut_of_a_command_or_an_error_leaves_part_of_a_secret(tmp_path, cut):
    token = "ghp_" + "Zq7Xk2Lm9Pw4" * 3
    text = f"error: {token}".rjust(cut + 22) + " and so on" * 200
    records = t.claude_call(1, "Bash", {"command": text}, text, failed=True)
    (message,) = read_transcript(t.write(tmp_path / "s.jsonl", records)).messages
    assert "error:" in message.call.error
    assert token[:8] not in f"{message.text} {message.call}"


@pytest.mark.parametrize(
    "script",
    [
        'git add -A && git commit -qm "Page it" -m "It\'s slow (very)."',
        "git commit -m \"$(cat <<'EOF'\nPage it\n\nIt's slow (very).\n\nCo-Authored-By: A <a@example.com>\nEOF\n)\"",
        "git commit -F - <<'EOF' && git push | tail\nPage it\n\nIt's slow (very).\nEOF",
    ],
)
def test_a_commit_s_whole_message_is_kept(calls, script):
    (call,) = calls(t.claude_call(1, "Bash", {"command": script}))
    assert call.commits == ("Page it\n\nIt's slow (very).",)


@pytest.mark.parametrize(("output", "count"), [("[main 1a2b3c4] Page it\n 1 file changed", 1), ("hook failed", 0)])
def test_a_commit_behind_a_pipe_counts_only_if_git_says_so(calls, output, count):
    (call,) = calls(t.claude_call(1, "Bash", {"command": "git commit -m 'Page it' | tail"}, output))
    assert len(call.commits) == count


def test_claude_code_s_background_and_refused_calls_prove_nothing(calls):
    make = {"command": "make test"}
    background = t.claude_call(1, "Bash", make, "Command running in background with ID: b1.")
    refused = t.claude_call(2, "Bash", make, "The user doesn't want to proceed with this tool use.", failed=True)
    unanswered = t.claude_call(3, "Bash", make)[:1]
    assert [call.commands[0].status for call in calls(background + refused + unanswered)] == ["unknown"] * 3


def test_pull_requests_come_from_the_command_and_from_the_host(calls):
    first, second = "https://example.com/acme/api/pull/7", "https://example.com/acme/api/pull/8"
    records = t.claude_call(1, "Bash", {"command": "gh pr create --fill"}, first)
    records += (
        t.claude_call(2, "Bash", {"command": "gh pr list"}, f"{first}0") + [{"type": "pr-link", "prUrl": second}] * 2
    )
    assert [call.pull_request for call in calls(records)] == [first, "", second]


def test_a_codex_call_is_ok_only_with_an_exit_code(calls):
    running, patch = "Process running with session ID {}\nOutput:\n", "*** Begin Patch\n*** Update File: a.py\n"
    records = t.codex([])
    records += codex_call("a", "exec_command", {"cmd": "make serve"}, running.format(1) + "exit code: 0")
    records += codex_call("b", "exec_command", {"cmd": "make test"}, running.format(2))
    records += codex_call("c", "write_stdin", {"session_id": 2}, "Process exited with code 2\nOutput:\nFAIL: x")
    records += codex_call("d", "apply_patch", patch, "apply_patch verification failed: no such lines")
    records += codex_call("e", "apply_patch", patch, '{"output": "Success.", "metadata": {"exit_code": 0}}')
    assert [(call.kind, call.status, call.paths) for call in calls(records)] == [
        ("command", "unknown", ()),
        ("command", "failed", ()),
        ("edit", "failed", ("a.py",)),
        ("edit", "ok", ("a.py",)),
    ]


def test_what_a_codex_script_did_is_read_from_its_events_and_a_direct_call_is_not_doubled(calls):
    def completed(**item):
        return t.codex_line(1, "event_msg", type="item_completed", item=item)

    shell_call = {"type": "CommandExecution", "command": ["/bin/bash", "-lc", "make test"], "cwd": "file:///my%20api"}
    records = t.codex([]) + codex_call("direct", "exec_command", {"cmd": "make test"}, "")
    records.append(completed(**shell_call, id="direct", exit_code=0))
    records.append(completed(**shell_call, id="exec-1", exit_code=2, aggregated_output="error: nope"))
    records.append(completed(type="FileChange", id="exec-2", changes={"src/a.py": {}}, status="completed"))
    direct, scripted, change = calls(records)
    assert direct.status == "ok"
    assert scripted.commands == (Command("make test", "failed", "/my api"),)
    assert change == ToolCall(kind="edit", status="ok", paths=("src/a.py",))


def test_a_gemini_command_that_fails_is_not_ok_because_its_tool_succeeded(calls):
    (document,) = t.gemini(["Test it.", "Running."])
    result = [{"functionResponse": {"response": {"output": "Output: FAIL\nExit Code: 1"}}}]
    call = {"id": "c", "name": "run_shell_command", "args": {"command": "make"}, "status": "success", "result": result}
    document["messages"][1]["toolCalls"] = [call]
    assert [call.status for call in calls([document])] == ["failed"]


@pytest.mark.parametrize(
    "records",
    [
        [
            *t.claude_code(["Hi"]),
            {"type": "custom-title", "customTitle": "Mine"},
            {"type": "ai-title", "aiTitle": "Its"},
        ],
        [*t.codex(["Hi"]), t.codex_line(1, "event_msg", type="thread_name_updated", thread_name="Mine")],
        [*t.pi(["Hi"]), {"type": "session_info", "name": "Mine"}],
    ],
)
def test_titles(tmp_path, records):
    assert read_transcript(t.write(tmp_path / "s.jsonl", records)).title == "Mine"


def test_secrets_in_calls_titles_and_branches_reach_no_file(opened, tmp_path, home, monkeypatch):
    secret = "our-own-key-98765"
    monkeypatch.setenv("HINDSIGHT_API_TOKEN", secret)
    made = [
        t.bash(f"git commit -m 'Add {secret}'"),
        t.bash(f"run {secret}", f"Error: {secret}"),
        t.edit(f"{secret}.txt"),
    ]
    records = t.worked_session("s", "Go.", made, gitBranch=secret)
    consolidate(opened(), t.write(tmp_path / "s.jsonl", [*records, {"type": "ai-title", "aiTitle": secret}]))
    assert "Add [REDACTED]" in written(home, "rollout_summaries/*.md")
    assert files_holding(home, secret) == []


def test_a_forgotten_session_s_calls_title_and_branch_go_and_stay_gone(opened, tmp_path, home):
    records = t.worked_session("s", "Go.", [t.bash("git commit -m 'Quokka'")], gitBranch="quokka")
    records.append({"type": "ai-title", "aiTitle": "Quokka"})
    memory = opened()
    consolidate(memory, t.write(tmp_path / "s.jsonl", records))
    assert "Quokka" in written(home, "rollout_summaries/*.md")
    memory.forget(session="s")
    consolidate(memory, t.write(tmp_path / "s.jsonl", [*records, {"type": "mode"}]))
    assert files_holding(home, "quokka") == []


def test_a_runtime_can_pass_tool_calls(opened, tmp_path):
    memory = opened()
    for name in ("one", "two"):
        calls = [
            {"name": "shell", "arguments": {"command": "make test"}, "status": "ok"},
            {"function": {"name": "shell", "arguments": '{"cmd": "make lint"}'}, "output": "Exit code: 0"},
            {"name": "shell", "arguments": {"command": "make unsure"}},
            {"name": "shell", "input": {"command": "make docs"}, "status": "failed", "output": "Error: no sphinx"},
            {"name": "write_file", "arguments": {"path": str(tmp_path / "api/src/a.py")}, "status": "ok"},
        ]
        memory.session(name).after_turn("Check it.", "Checked.", tool_calls=calls)
    memory.flush()
    assert [line.split("`")[1] for line in memory.briefing().splitlines() if "`" in line] == [
        "make test",
        "make lint",
    ]
    assert found(memory, "sphinx")[0] == "shell make docs → failed: Error: no sphinx"


@pytest.mark.parametrize("malformed", [["make"], [{"name": "sh", "status": "fine"}], 7])
def test_malformed_tool_calls_do_not_cost_the_turn(opened, malformed):
    memory = opened()
    memory.session().after_turn("Check it.", "Checked.", tool_calls=malformed)
    memory.flush()
    assert stored(memory) == ["Check it.", "Checked."]
    assert memory.status().last_error
