"""What differs between hosts: their hooks, `setup`, `doctor` and the plug-in, also with the real programs."""

import json
import os
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest

from support import ROOT
from support import transcripts as t
from support.agent_model import agent_model
from support.endpoint import endpoint
from support.helpers import AFTERWORD, cli, cli_json, eventually, files_holding, workers, written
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

pytestmark = pytest.mark.slow

FACT = "From now on, deploy the pelican service from the release branch."
NOTE = "The staging database is called quokka."


@pytest.fixture(autouse=True)
def _on(configure, home):
    configure("memory: {backend: local, retainEveryNTurns: 1}\nmemories.embeddingModel: none")
    yield
    eventually(lambda: not workers(home))


def fire(host, name, cwd=None, session="s", **fields):
    event = {"hook_event_name": name, "session_id": session, "cwd": str(cwd or Path.cwd()), **fields}
    run = cli("hook", host, stdin=json.dumps(event), cwd="/")
    assert run.stderr == ""
    return run.stdout


@pytest.fixture
def said(opened, home):
    """The messages that a project holds, once the hooks' worker has ended."""

    def messages(cwd=None):
        eventually(lambda: not workers(home))
        memory = opened(cwd=cwd)
        memory.flush()
        return sorted(entry.text for entry in memory.list() if entry.kind == "turn")

    return messages


def hooks_check(host, code=0):
    return next(check for check in cli_json("doctor", code=code)["checks"] if check["name"] == f"{host} hooks")


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments], check=True)


def test_a_session_stays_with_its_project_when_the_agent_changes_folder(said, tmp_path):
    fire("codex", "SessionStart", source="startup")
    fire("codex", "UserPromptSubmit", cwd=tmp_path, prompt=FACT)
    assert said() == [FACT]


def test_a_new_session_begins_where_it_says_even_if_its_id_was_used_before(said, tmp_path):
    fire("codex", "SessionStart", source="startup")
    fire("codex", "SessionStart", cwd=tmp_path, source="startup")
    fire("codex", "UserPromptSubmit", cwd=tmp_path, prompt=FACT)
    assert said(tmp_path) == [FACT]


@pytest.mark.parametrize(("host", "expected"), [("claude-code", [FACT]), ("codex", [])])
def test_only_claude_code_s_hooks_take_its_word_for_a_start_that_was_missed(
    said, tmp_path, monkeypatch, host, expected
):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(Path.cwd()))
    fire(host, "UserPromptSubmit", cwd=tmp_path, prompt=FACT)
    assert said() == expected


@pytest.fixture
def worktree(tmp_path):
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "Start")
    git("worktree", "add", "-q", tmp_path / "task")
    return tmp_path / "task"


def test_a_session_stays_with_its_project_when_its_worktree_is_removed(said, worktree):
    fire("codex", "SessionStart", cwd=worktree, source="startup")
    git("worktree", "remove", worktree)
    fire("codex", "UserPromptSubmit", cwd=worktree, prompt=FACT)
    assert said() == [FACT]


def test_the_transcript_of_a_removed_worktree_that_hooks_saw_is_found(said, worktree):
    fire("claude-code", "UserPromptSubmit", cwd=worktree, prompt=FACT)
    fire("claude-code", "Stop", cwd=worktree, last_assistant_message="Done.")
    said()
    git("worktree", "remove", worktree)
    t.write(Path.home() / ".claude/projects/p/s.jsonl", t.claude_code([FACT, "Done.", "Unseen"], "s", worktree))
    cli("consolidate")
    assert said() == ["Done.", FACT, "Unseen"]


def test_gemini_gets_the_briefing_with_its_first_prompt_only():
    cli("retain", NOTE)
    assert fire("gemini", "SessionStart", source="clear") == ""
    assert NOTE in fire("gemini", "BeforeAgent", prompt="Hello")
    assert NOTE not in fire("gemini", "BeforeAgent", prompt="Go on")


@pytest.mark.parametrize(("response", "expected"), [("Done.", ["Done."]), ("[no response text]", [])])
def test_gemini_s_reply_comes_from_the_event_if_the_transcript_lags(said, tmp_path, response, expected):
    lagging = t.write(tmp_path / "s.jsonl", t.gemini(["Earlier prompt", "Earlier reply"]))
    fire("gemini", "AfterAgent", prompt_response=response, transcript_path=str(lagging))
    assert said() == sorted([*expected, "Earlier prompt", "Earlier reply"])


def test_copilot_s_turn_comes_from_its_transcript_though_only_the_last_event_names_it(said):
    fire("copilot", "UserPromptSubmit", prompt="Go on")
    path = t.write(Path.home() / ".copilot/session-state/s/events.jsonl", t.copilot(["Go on", "Done."]))
    fire("copilot", "Stop", transcript_path=str(path))
    assert said() == ["Done.", "Go on"]


def test_setup_keeps_gemini_s_other_settings_and_removes_cleanly():
    settings = {"mcpServers": {"other": {"command": "x"}}, "hooks": {"AfterAgent": [{"hooks": [{"command": "say"}]}]}}
    path = write_settings(".gemini/settings.json", json.dumps(settings))
    cli("setup", "gemini")
    assert json.loads(path.read_text())["mcpServers"].keys() == {"other", "afterword"}
    assert hooks_check("gemini")["detail"] == str(path)
    cli("setup", "gemini", "--remove")
    assert json.loads(path.read_text()) == settings


def test_removing_copilot_s_hooks_deletes_their_file():
    cli("setup", "copilot")
    assert hooks_check("copilot")["detail"].endswith("afterword.json")
    cli("setup", "copilot", "--remove")
    assert list((Path.home() / ".copilot/hooks").iterdir()) == []


@pytest.mark.parametrize("host", ["gemini", "copilot"])
def test_a_second_setup_changes_nothing(host):
    assert f"hook {host}" in cli("setup", host).stdout
    assert cli("setup", host).stdout == ""


COMMENTED = '{\n  // mine\n  "proxy": "http://127.0.0.1"\n}'


def test_setup_does_not_lose_the_comments_in_gemini_s_settings():
    path = write_settings(".gemini/settings.json", COMMENTED)
    assert "has comments" in cli("setup", "gemini", code=2).stderr
    assert path.read_text() == COMMENTED


def test_comments_in_gemini_s_settings_are_no_fault():
    write_settings(".gemini/settings.json", COMMENTED)
    assert hooks_check("gemini")["verdict"] == "ok"


@pytest.mark.parametrize(
    ("host", "name", "text"),
    [
        ("claude-code", ".claude/settings.json", '{"disableAllHooks": true}'),
        ("gemini", ".gemini/settings.json", '{"hooksConfig": {"enabled": false}}'),
        ("codex", ".codex/config.toml", "[features]\nhooks = false\n"),
    ],
)
def test_doctor_says_when_a_host_has_hooks_turned_off(host, name, text):
    path = write_settings(name, text)
    cli("setup", host)
    check = hooks_check(host)
    assert check["verdict"] == "warning"
    assert str(path) in check["detail"]


def test_doctor_warns_until_codex_trusts_the_hooks():
    write_settings(".codex/hooks.json", '{"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}}')
    cli("setup", "codex")
    assert hooks_check("codex")["verdict"] == "warning"
    trust_codex_s_hooks()
    assert hooks_check("codex")["verdict"] == "ok"


def test_doctor_warns_when_a_hook_has_changed_since_codex_trusted_it(home):
    cli("setup", "codex")
    trust_codex_s_hooks()
    cli("--config", home / "config.yml", "setup", "codex")
    assert "has not been told to trust" in hooks_check("codex")["detail"]


@pytest.mark.parametrize(
    ("host", "run", "shell", "retain"),
    [
        ("gemini", run_gemini, "run_shell_command", "mcp_afterword_retain"),
        ("copilot", run_copilot, "bash", "afterword-retain"),
    ],
    ids=["gemini", "copilot"],
)
def test_a_session_of_the_real_program_is_briefed_and_remembered_once(said, home, host, run, shell, retain):
    write_settings(".gemini/settings.json", json.dumps(QUIET_GEMINI))
    git("init", "-q")
    Path("notes.txt").write_text("xyzzy-in-a-file")
    cli("retain", NOTE)
    cli("setup", host)
    cli("setup", "claude-code")  # A host that also ran Claude Code's hooks would be briefed twice.
    commit = "git -c user.name=t -c user.email=t@example.com commit --allow-empty -m 'Pin the branch'"
    steps = [
        {"say": "Committing.", "tool": shell, "arguments": {"command": commit, "description": "Commit"}},
        {"tool": retain, "arguments": {"text": "The mascot is a wombat."}},
        "All done.",
    ]
    prompt = f"{FACT} See @notes.txt"
    with agent_model(*steps) as model:
        run(model.url, prompt)

    assert model.requests[0].count(NOTE) == 1
    assert said() == ["All done.", "Committing.", prompt]
    assert "Pin the branch" in written(home, "rollout_summaries/*.md")
    assert "wombat" in cli("recall", "mascot").stdout
    cli("consolidate")
    assert said() == ["All done.", "Committing.", prompt]
    assert files_holding(home, "xyzzy") == []


def test_the_real_gemini_turns_nothing_that_is_recalled_into_entities():
    write_settings(".gemini/settings.json", json.dumps(QUIET_GEMINI))
    note = "Test with `make test 2>&1 </dev/null`, and write &gt; in the feed."
    cli("retain", note)
    cli("setup", "gemini")
    with agent_model("Done.") as model:
        run_gemini(model.url, "Hello")
    context = json.loads(model.requests[0])["contents"][-1]["parts"][-1]["text"]
    assert note in unicodedata.normalize("NFKC", context)
    assert "type the ASCII ones" in context


def test_the_real_codex_retains_without_asking_for_approval():
    arguments = json.dumps({"text": "The mascot is a wombat."})
    call = {"type": "function_call", "call_id": "c", "namespace": "mcp__afterword", "name": "retain"}
    with endpoint(lambda prompt: "Done." if len(model.prompts) > 1 else call | {"arguments": arguments}) as model:
        use_stand_in_for_codex(model.url)
        cli("setup", "codex")
        options = ["--skip-git-repo-check", "--disable=plugins", "--config=mcp_servers.afterword.required=true"]
        run_program(host_program("codex"), "exec", *options, "--model=stand-in", "Remember the mascot.")
    assert "Saved, with id" in json.dumps(model.requests[-1][2]["input"])
    assert "wombat" in cli("recall", "mascot").stdout


@pytest.fixture
def claude(monkeypatch):
    """Runs the real Claude Code, in which the plug-in has been installed from this repository."""
    monkeypatch.setenv("PATH", f"{Path(AFTERWORD).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
    with endpoint(lambda prompt: "Understood.") as model:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url.removesuffix("/v1"))
        monkeypatch.setenv("ANTHROPIC_API_KEY", "stand-in")

        def run(*arguments):
            return run_program(host_program("claude"), *arguments)

        run.model = model
        run("plugin", "marketplace", "add", ROOT)
        run("plugin", "install", "afterword@afterword")
        yield run


@pytest.mark.parametrize("with_setup", [False, True])
def test_the_plug_in_briefs_and_stores_once(claude, said, home, with_setup):
    cli("retain", NOTE)
    if with_setup:
        assert "hook claude-code" in cli("--config", home / "config.yml", "setup", "claude-code").stdout
    claude("-p", "--strict-mcp-config", "--tools", "", "--", FACT)
    assert json.dumps(claude.model.requests[-1][2]).count(NOTE) == 1
    assert said() == [FACT, "Understood."]


def test_the_plug_in_s_mcp_server_connects(claude):
    write_settings(".claude.json", json.dumps({"projects": {str(Path.cwd()): {"hasTrustDialogAccepted": True}}}))
    assert "Connected" in claude("mcp", "list")


def test_setup_adds_nothing_beside_the_plug_in(claude):
    assert cli("setup", "claude-code").stdout == ""
    assert hooks_check("claude-code")["detail"] == "from the plug-in"


def test_the_plug_in_says_what_to_do_if_afterword_is_not_installed(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("sh", "grep", "cat"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    printed = run_program("sh", ROOT / "plugin/scripts/run.sh", "SessionStart", PATH=str(tmp_path / "bin"))
    assert "Install it" in json.loads(printed)["systemMessage"]
