"""The briefing is held against the repository: what is gone, what the host loads, and whose branch it is."""

import json
from pathlib import Path

import pytest

from support import hooks
from support import transcripts as t
from support.helpers import consolidate
from support.repositories import git
from support.scripted_model import ScriptedModel, numbered

RULE = "From now on, write commit subjects in the imperative."
TRIAL = "From now on, send every lookup through the Redis cache."
DECISION = ("decision", "Lookups go through the Redis cache.", "all lookups go through Redis")


@pytest.fixture(autouse=True)
def _repository(configure):
    configure("memory.backend: local\nmemories.embeddingModel: none")
    git(".", "init", "-b", "main")
    commit("Start the project")


def commit(message, files=None):
    """A text of None deletes the file."""
    for name, text in (files or {}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).unlink() if text is None else Path(name).write_text(text)
    git(".", "add", "-A")
    git(".", "commit", "--allow-empty", "-m", message)


@pytest.fixture
def talk(tmp_path):
    files = []

    def add(memory, prompt, *calls, reply="Done.", branch="main"):
        name = f"s{len(files)}"
        records = t.worked_session(name, prompt, calls, reply, day=len(files), gitBranch=branch)
        files.append(t.write(tmp_path / f"{name}.jsonl", records))
        consolidate(memory, files[-1])

    return add


def told(host="claude-code"):
    """What a new session of that host is told, without the lines about recent sessions."""
    session = f"new-{len(list(Path.home().parent.rglob('*.start')))}"
    output = hooks.fire("SessionStart", session, host, source="startup")
    output = output or hooks.fire("BeforeAgent", session, host, prompt="hello")
    return output.get("hookSpecificOutput", output).get("additionalContext", "").partition("Recent sessions")[0]


@pytest.mark.parametrize(
    ("command", "file", "before", "after", "is_kept"),
    [
        ("make smoke", "Makefile", "check smoke: build\n", "check: smoke-data\n", False),
        ("make smoke", "Makefile", "smoke:\n", "check smoke: build\n", True),
        ("make smoke", "Makefile", "smoke:\n", "include rules.mk\n", True),
        ("make smoke", "Makefile", "smoke:\n", "%: %.sh\n", True),
        ("npm run e2e", "web/package.json", '{"scripts": {"e2e": "x"}}', '{"scripts": {"test": "x"}}', False),
        ("npm run e2e", "web/package.json", '{"scripts": {"e2e": "x"}}', "{ half saved", True),
        (
            "bun run vitest",
            "package.json",
            '{"scripts": {"vitest": "x"}}',
            '{"devDependencies": {"vitest": "1"}}',
            True,
        ),
        ("./scripts/check.sh", "scripts/check.sh", "true", None, False),
        ("./scripts/check.sh", "scripts/check.sh", "true", "false", True),
    ],
)
def test_a_command_goes_only_with_proof(opened, talk, command, file, before, after, is_kept):
    memory = opened()
    commit("Add it", {file: before, "README": ""})
    for number in range(2):
        talk(memory, f"Fix bug {number}.", t.bash(command))
    assert f"`{command}` works" in memory.briefing()
    commit("Change it", {file: after})
    assert (f"`{command}` works" in memory.briefing()) == is_kept


def test_a_note_goes_with_all_that_it_names_and_comes_back_with_it(opened):
    memory = opened()
    commit("Add docs", {"docs/api.md": "a", "docs/cli.md": "b", "old/tool.py": "c"})
    notes = "Update docs/api.md with each route.", "Keep docs/api.md and docs/cli.md alike.", "Builds land in dist/."
    for note in (*notes, "Helpers live in `old/`.", "Use one and/or two."):
        memory.retain(note)
    commit("Drop them", {"docs/api.md": None, "old/tool.py": None})
    git(".", "clean", "-fd")
    briefing = memory.briefing()
    assert "each route" not in briefing
    assert "Helpers" not in briefing
    assert "Gone since: `docs/api.md`." in briefing
    assert "dist/" in briefing
    assert "and/or" in briefing
    git(".", "revert", "--no-edit", "HEAD")
    assert "each route" in memory.briefing()


def test_a_note_about_what_was_deleted_earlier_stays(opened, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2026-01-01T00:00:00Z")
    commit("Add it", {"setup.cfg": "a", "README": ""})
    commit("Drop it", {"setup.cfg": None})
    memory = opened()
    memory.retain("Do not bring back setup.cfg.")
    assert "setup.cfg" in memory.briefing()


@pytest.mark.parametrize(
    ("files", "loaded_by"),
    [
        ({"CLAUDE.md": "RULE"}, {"claude-code", "copilot"}),
        ({"AGENTS.md": "RULE"}, {"claude-code", "codex", "copilot"}),
        ({"AGENTS.md": "RULE", "CLAUDE.md": "Be kind."}, {"codex", "copilot"}),
        (
            {"AGENTS.md": "RULE", "AGENTS.override.md": "Be kind.", "CLAUDE.md": "@AGENTS.md"},
            {"claude-code", "copilot"},
        ),
        ({"GEMINI.md": "@./docs/git.md", "docs/git.md": "RULE"}, {"gemini"}),
        ({".claude/rules/git.md": "RULE"}, {"claude-code", "copilot"}),
        ({".claude/rules/git.md": "---\npaths: src/**\n---\nRULE"}, set()),
        ({".github/instructions/git.instructions.md": '---\napplyTo: "**"\n---\nRULE'}, {"copilot"}),
        ({".github/instructions/git.instructions.md": '---\napplyTo: "*.py"\n---\nRULE'}, set()),
        ({"CLAUDE.md": "<!--\nRULE\n-->\nBe kind."}, set()),
    ],
)
def test_what_a_host_loads_is_left_out_for_that_host_alone(opened, talk, files, loaded_by):
    talk(memory := opened(), RULE)
    line = "- Write commit subjects\n  in the imperative.\n"
    commit("Add instructions", {name: text.replace("RULE", line) for name, text in files.items()})
    hosts = ("claude-code", "codex", "gemini", "copilot")
    assert {host for host in hosts if "imperative" not in told(host)} == loaded_by
    assert "imperative" in memory.briefing().partition("Recent sessions")[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_instruction_file_is_read_however_it_was_saved(opened, talk, encoding):
    talk(opened(), RULE)
    Path("CLAUDE.md").write_bytes("# Git\r\n\r\nWrite commit subjects\r\nin the imperative.\r\n".encode(encoding))
    assert "imperative" not in told()


@pytest.mark.parametrize(
    ("note", "instruction", "is_kept"),
    [
        ("Push straight to main.", "Never push straight to main.", False),
        ("Do not squash the commits.", "Squash the commits.", False),
        ("Wrap lines at 100 columns.", "Wrap lines at 120 columns.", False),
        ("Install packages with uv.", "Install packages with uv, never pip.", True),
        ("Never push straight to main.", "Do not push straight to main.", True),
    ],
)
def test_no_host_is_told_what_an_instruction_file_denies(opened, note, instruction, is_kept):
    opened().retain(note)
    commit("Add instructions", {"CLAUDE.md": instruction})
    assert (note in told("codex")) == is_kept


def try_redis(memory, talk):
    git(".", "checkout", "-b", "try-redis")
    commit("Try a Redis cache", {"cache.py": "x = 1\n"})
    commit("Tune the Redis cache", {"cache.py": "x = 2\n"})
    calls = [t.bash(f"git commit -m '{verb} Redis cache'") for verb in ("Try a", "Tune the")]
    talk(memory, TRIAL, *calls, reply="Now all lookups go through Redis.", branch="try-redis")
    git(".", "checkout", "main")
    commit("Go on with other work", {"other.py": "y = 1\n"})


@pytest.mark.parametrize(
    "steps",
    [
        ["merge --no-edit try-redis", "branch -d try-redis"],
        ["merge --no-edit try-redis"],
        ["merge --squash try-redis", "commit --no-edit", "branch -D try-redis"],
        ["merge --squash try-redis", "commit -m Cache"],
        ["cherry-pick main..try-redis", "branch -D try-redis"],
    ],
)
def test_work_stays_on_its_branch_until_it_is_merged_by_any_method(opened, talk, steps):
    try_redis(memory := opened(model=ScriptedModel(DECISION)), talk)
    assert DECISION[1] not in memory.briefing()
    git(".", "checkout", "try-redis")
    assert f"{DECISION[1]}\n" in memory.briefing()
    git(".", "checkout", "main")
    for step in steps:
        git(".", *step.split())
    assert f"{DECISION[1]}\n" in memory.briefing()


def test_a_line_of_another_branch_is_listed_as_left_out(opened, talk):
    try_redis(memory := opened(model=ScriptedModel(DECISION)), talk)
    (line,) = [each for each in memory.briefing_lines() if each.text == DECISION[1]]
    assert (line.is_shown, memory.get(line.ids[0]).kind) == (False, "decision")
    assert "`try-redis`" in line.reason


@pytest.mark.slow
def test_a_model_s_line_leaves_the_record_with_the_message_that_it_came_from(opened, talk):
    try_redis(memory := opened(model=ScriptedModel(DECISION)), talk)
    git(".", "merge", "try-redis")
    memory.session("told").before_turn("")
    memory.forget(memory.retain("Releases are cut on Tuesdays."))
    assert DECISION[1] in memory.injections("told")[0].text
    memory.forget(memory.get(memory.list(kind="decision")[0].id).sources[0].id)
    assert not any(DECISION[1] in each.text for each in memory.injections("told"))


def test_what_is_left_of_a_vanished_branch_is_labelled(opened, talk):
    try_redis(memory := opened(model=ScriptedModel(DECISION)), talk)
    git(".", "branch", "-D", "try-redis")
    lines = [line for line in memory.briefing().splitlines() if "Redis" in line]
    assert any(DECISION[1] in line for line in lines)
    assert all("try-redis" in line for line in lines)


def test_a_later_remark_from_another_branch_is_labelled(opened, talk):
    talk(memory := opened(), "From now on, write commit subjects in the imperative.")
    git(".", "checkout", "-b", "side")
    commit("Work on the side")
    talk(memory, "Commit subjects need not be imperative any more.", branch="side")
    git(".", "checkout", "main")
    (line,) = (each for each in memory.briefing().splitlines() if "Said later" in each)
    assert "on the branch `side`, which may not be merged" in line


def test_a_way_of_working_holds_on_every_branch(opened, talk):
    memory = opened(
        model=ScriptedModel(("rule", "Write commit subjects in the imperative.", "subjects in the imperative"))
    )
    git(".", "checkout", "-b", "side")
    commit("Work on the side")
    talk(memory, RULE, branch="side")
    git(".", "checkout", "main")
    assert "- Write commit subjects in the imperative. They said: “subjects in the imperative”\n" in memory.briefing()


def test_a_note_of_an_unmerged_branch_replaces_none_of_the_trunk(opened, talk):
    old = ("decision", "Lookups read the database directly.", "lookups read the database")
    memory = opened(model=ScriptedModel(old, DECISION, replaced=[(old[1], DECISION[1])]))
    talk(memory, "How do lookups work?", reply="All lookups read the database directly.")
    try_redis(memory, talk)
    assert old[1] in memory.briefing()


def test_the_latest_session_is_this_branch_s(opened, talk):
    talk(memory := opened(), "Tidy the invoices.", reply="The invoices are tidy.")
    try_redis(memory, talk)
    assert "with the reply: “The invoices are tidy.”" in memory.briefing()
    git(".", "checkout", "try-redis")
    talk(memory, "Tidy the labels.", reply="The labels are tidy.")
    assert "session on this branch" in memory.briefing()
    assert "with the reply: “Now all lookups go through Redis.”" in memory.briefing()


def test_the_last_words_of_merged_work_are_not_where_things_stand(opened, talk):
    try_redis(memory := opened(), talk)
    git(".", "merge", "try-redis")
    assert "The latest session whose branch was merged" in memory.briefing()
    assert "with the reply" not in memory.briefing()


@pytest.mark.parametrize("script", [None, "exit 128", "exec /bin/sleep 30"])
@pytest.mark.slow
def test_memory_goes_on_without_git(opened, talk, tmp_path, monkeypatch, script):
    try_redis(memory := opened(), talk)
    memory.retain("Update docs/api.md with each route.")
    memory.close()
    (tmp_path / "bin").mkdir()
    if script:
        (tmp_path / "bin/git").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "each route" in told()


def test_a_model_is_shown_the_repository_without_its_secrets_or_what_lies_outside(opened, talk, tmp_path):
    (tmp_path / "private.md").write_text("The boss is called Xyzzy.")
    Path("AGENTS.md").symlink_to(tmp_path / "private.md")
    readme = "# Parcels\n\nParcels prints labels for the depot. The password is Tr0ub4dor&3xyz"
    commit("Add the cache", {"README.md": readme, "CLAUDE.md": "Lint first.", "cache.py": "", "a.py": "read_label"})
    commit("Drop the cache for a plain table", {"cache.py": None})
    note = ("decision", "`warm_cache` in cache.py calls `read_label`.", "warm_cache in cache.py calls")
    model = ScriptedModel(note)
    talk(memory := opened(model=model), "How?", reply="So warm_cache in cache.py calls read_label.")
    (prompt,) = model.asked("brief")
    assert "gone: cache.py, not in the code now: warm_cache)" in prompt
    assert "Lint first." in prompt
    assert "Drop the cache for a plain table" in prompt
    assert "Tr0ub4dor" not in prompt
    assert "Xyzzy" not in prompt
    assert "Parcels prints labels" in memory.briefing()


def test_a_line_that_the_model_found_in_an_instruction_file_is_for_other_hosts(opened, talk):
    class Model(ScriptedModel):
        def brief(self, prompt):
            lines = [{"notes": [n], "kind": "decision", "text": text} for n, _, text in numbered(prompt)]
            return {"lines": [line | {"known_from": "CLAUDE.md"} for line in lines]}

    commit("Add instructions", {"CLAUDE.md": "Nothing may bypass the key-value store."})
    talk(opened(model=Model(DECISION)), "How?", reply="Now all lookups go through Redis.")
    assert "Redis" not in told("claude-code")
    assert "Redis" in told("codex")


def test_a_request_is_briefed_once_it_has_been_made_in_two_sessions(opened, talk, home):
    first = ("request", "The user asked for a changelog entry.", "add a changelog entry")
    second = ("request", "The user asked to update the changelog.", "update the changelog too")
    memory = opened(model=ScriptedModel(first, second, DECISION, repeats=[(first[1], second[1])]))
    talk(memory, "Add the cache, and add a changelog entry.", reply="Now all lookups go through Redis.")
    assert "asked" not in memory.briefing() + next(home.rglob("MEMORY.md")).read_text()
    assert all("asked" not in hit.text for hit in memory.recall("changelog entry"))
    talk(memory, "Fix the labels, and update the changelog too.")
    assert f"Rules from the user\n- {first[1]}" in memory.briefing()


def test_a_note_can_be_replaced_in_part(opened, talk):
    old = ("decision", "Labels print at 11 pt, and streets wrap onto three lines.", "streets wrap onto three lines")
    new = ("decision", "Streets wrap onto two lines.", "streets wrap onto two lines")

    class Model(ScriptedModel):
        def merge(self, prompt):
            verdict = super().merge(prompt)
            return verdict | {"replaced": [pair | {"rest": "Labels print at 11 pt."} for pair in verdict["replaced"]]}

    memory = opened(model=Model(old, new, replaced=[(old[1], new[1])]))
    talk(memory, "How?", reply="Labels print at 11 pt, and streets wrap onto three lines.")
    talk(memory, "Change it.", reply="Now streets wrap onto two lines.")
    decisions = memory.briefing().partition("Recent sessions")[0]
    assert "- Labels print at 11 pt.\n" in decisions
    assert new[1] in decisions
    assert "three" not in decisions
    assert "three" in json.dumps([entry.text for entry in memory.list(kind="note") if entry.superseded])
