"""A message is stored once, whichever of the hooks and `consolidate` is first, and however far the transcript lags."""

import os
from contextlib import chdir
from itertools import permutations
from pathlib import Path

import pytest

from afterword import Memory
from afterword.hosts import opened as hooks_memory

from support import transcripts as t
from support.endpoint import endpoint
from support.helpers import cli, consolidate, eventually, files_holding, workers
from support.hooks import Conversation, fire
from support.scripted_model import ScriptedModel

SETTINGS = "memory.backend: local\nmemories.embeddingModel: none\n"


@pytest.fixture
def memory(configure, opened):
    configure(SETTINGS)
    return opened(None, background=False)


@pytest.fixture
def talk(tmp_path):
    return Conversation(tmp_path / "transcripts")


def said(memory):
    return [entry.text for entry in memory.list(kind="turn")]


@pytest.mark.parametrize("names_transcript", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("order", list(permutations(["save", "stop", "consolidate", "work"])), ids="-".join)
def test_a_repeated_turn_is_stored_once_more_in_any_order(memory, talk, order, names_transcript):
    talk.hooked_turn("yes", "Done.", names_transcript=names_transcript)
    talk.say("user", "yes").fire("UserPromptSubmit", prompt="yes", names_transcript=names_transcript)
    talk.say("assistant", "Done.")
    steps = {
        "save": talk.save,
        "stop": lambda: talk.fire("Stop", last_assistant_message="Done.", names_transcript=names_transcript),
        "consolidate": lambda: consolidate(memory, talk.path),
        "work": memory.maintain,
    }
    for step in order:
        steps[step]()
    talk.fire("SessionEnd", names_transcript=names_transcript)
    assert said(memory) == ["yes", "Done."] * 2
    consolidate(memory, talk.save())
    assert said(memory) == ["yes", "Done."] * 2


@pytest.mark.parametrize("content", [None, "", "not JSON", '{"a format": "that is not known"}'])
def test_the_hooks_own_texts_are_stored_if_the_transcript_never_gets_them(memory, talk, content):
    if content is not None:
        talk.path.parent.mkdir()
        talk.path.write_text(content)
    talk.fire("UserPromptSubmit", prompt="Why is it slow?")
    talk.fire("Stop", last_assistant_message="An index is missing.")
    assert said(memory) == ["Why is it slow?", "An index is missing."]


def test_a_reply_that_the_transcript_lags_behind_is_stored_at_once(memory, talk):
    talk.say("user", "Why is it slow?").save()
    talk.fire("UserPromptSubmit", prompt="Why is it slow?")
    talk.fire("Stop", last_assistant_message="An index is missing.")
    assert said(memory) == ["Why is it slow?", "An index is missing."]


def test_a_prompt_that_the_transcript_words_differently_is_stored_once(memory, talk):
    talk.say("user", "Review the open pull request.").fire("UserPromptSubmit", prompt="/review the open one")
    talk.say("assistant", "It is fine.").save()
    talk.fire("Stop", last_assistant_message="Looking.\nIt is fine.")
    assert said(memory) == ["Review the open pull request.", "It is fine."]


def test_a_forgotten_message_stays_out_though_its_words_change(memory, talk):
    consolidate(memory, talk.turn("Hello", "The code is quince.").save())
    memory.forget(memory.list()[1].id)
    talk.records[1]["message"]["content"] += " Keep it safe."
    consolidate(memory, talk.save())
    assert said(memory) == ["Hello"]


def test_a_reply_that_was_read_half_written_is_completed(memory, talk):
    consolidate(memory, talk.turn("Hello", "First half.").save())
    talk.records[1]["message"]["content"] += " Second half."
    consolidate(memory, talk.save())
    assert said(memory) == ["Hello", "First half. Second half."]


def test_forgetting_a_prompt_does_not_keep_out_a_later_one_with_its_words(memory, talk):
    consolidate(memory, talk.turn("Hello", "Hi").turn("yes", "Done.").save())
    memory.forget(memory.list()[2].id)
    talk.say("user", "yes").records[-1]["parentUuid"] = talk.records[1]["uuid"]  # The user rewinds, and says it again.
    consolidate(memory, talk.save())
    assert said(memory) == ["Hello", "Hi", "yes"]


def test_a_transcript_that_has_lost_its_end_deletes_nothing(memory, talk):
    consolidate(memory, talk.turn("Hello", "Hi").turn("Go on.", "Going.").save())
    del talk.records[2:]
    consolidate(memory, talk.save())
    assert said(memory) == ["Hello", "Hi", "Go on.", "Going."]


@pytest.mark.slow
@pytest.mark.parametrize("names_transcript", [True, False])
def test_a_huge_prompt_is_stored_once_with_both_ends(memory, talk, names_transcript):
    prompt = "Start here.\n" + "nothing to see\n" * 95_000 + "Why does it fail?"
    talk.hooked_turn(prompt, "A lock is held.", names_transcript=names_transcript)
    consolidate(memory, talk.path)
    assert [(text[:11], text[-13:]) for text in said(memory)[:-1]] == [("Start here.", "does it fail?")]


@pytest.mark.slow
def test_setup_from_inside_a_session_loses_nothing(opened, monkeypatch):
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "none")
    talk = Conversation(Path.home() / ".claude/projects/p").turn("Hello", "Hi").say("user", "Set up afterword.")
    talk.save()
    cli("setup", "claude-code", "--yes")
    talk.say("assistant", "Installed.").save()
    talk.fire("Stop", last_assistant_message="Installed.")
    memory = opened(None)
    memory.consolidate()
    assert said(memory) == ["Hello", "Hi", "Set up afterword.", "Installed."]


def test_a_server_is_sent_only_the_turns_since_the_swap_to_it(fake, memory, configure, talk):
    talk.hooked_turn("For this machine", "Yes.")
    memory.maintain()
    configure("memory.backend: hindsight")
    talk.hooked_turn("For the server", "Sure.")
    memory.flush()
    assert fake.texts() == ["For the server", "Sure."]


def test_a_late_read_for_the_former_backend_takes_no_turn_from_the_new_one(fake, memory, configure, talk):
    talk.hooked_turn("For this machine", "Yes.")
    configure("memory.backend: hindsight")
    talk.say("user", "For the server").say("assistant", "Sure.").save()
    memory.maintain()
    talk.fire("Stop", last_assistant_message="Sure.")
    memory.flush()
    assert fake.texts() == ["For the server", "Sure."]


def test_a_server_gets_a_hooked_session_a_few_turns_at_a_time(fake, memory, configure, talk):
    configure("memory: {backend: hindsight, retainEveryNTurns: 2}")
    for number, expected in enumerate([0, 4, 4]):
        talk.hooked_turn(f"Question {number}", f"Answer {number}")
        hooks_memory.maintain(memory)
        assert len(fake.texts()) == expected


def test_turns_from_while_auto_retain_was_false_are_read_only_on_request(memory, configure, talk):
    configure(SETTINGS + "memory.autoRetain: false")
    talk.hooked_turn("Not unasked", "No.")
    configure(SETTINGS)
    talk.hooked_turn("Go on.", "Going.")
    assert said(memory) == ["Go on.", "Going."]
    consolidate(memory, talk.path)
    assert said(memory) == ["Not unasked", "No.", "Go on.", "Going."]


def test_the_agent_that_writes_codex_s_own_memories_is_ignored(memory, home):
    (folder := Path.home() / ".codex/memories").mkdir(parents=True)
    assert fire("UserPromptSubmit", "s", "codex", cwd=str(folder), prompt="Consolidate the quince notes.") == {}
    assert files_holding(home, "quince") == []


@pytest.mark.parametrize("mistake", ["memory: {backend: local, exclude: [relative/path]}", "memory: ["])
def test_a_privacy_setting_that_is_not_understood_stops_capture_and_the_user_is_told(
    memory, configure, home, talk, mistake
):
    talk.hooked_turn("Before", "Yes.")
    configure(mistake)
    shown = talk.say("user", "It is quince.").fire("UserPromptSubmit", prompt="It is quince.")["systemMessage"]
    memory.session("running program").after_turn("Also quince.", "Yes.")
    assert "config.yml" in shown
    assert "config.yml" in memory.status().last_error
    configure(SETTINGS)
    consolidate(memory, talk.save())
    assert said(memory) == ["Before", "Yes."]
    assert files_holding(home, "quince") == []


def test_a_turn_from_while_another_setting_was_wrong_is_read_later(memory, configure, talk):
    configure(SETTINGS + "memory.recallMaxTokens: many")
    assert "recallMaxTokens" in talk.say("user", "Hello").fire("UserPromptSubmit", prompt="Hello")["systemMessage"]
    configure(SETTINGS)
    talk.say("assistant", "Hi").hooked_turn("Go on.", "Going.")
    assert said(memory) == ["Hello", "Hi", "Go on.", "Going."]


@pytest.mark.parametrize("where", ["file", "variable"])
def test_a_hook_that_uses_cached_settings_masks_their_secrets_and_caches_none(
    memory, configure, home, monkeypatch, where
):
    if where == "file":
        configure(SETTINGS + "hindsight.apiToken: marmalade-on-toast")
    else:
        monkeypatch.setenv("HINDSIGHT_API_TOKEN", "marmalade-on-toast")
    for _ in range(2):
        fire("UserPromptSubmit", "s", prompt="ok")
        fire("Stop", "s", last_assistant_message="I used marmalade-on-toast.")
    assert said(memory) == ["ok", "I used [REDACTED]."] * 2
    assert {path.name for path in files_holding(home, "marmalade")} <= {"config.yml"}


def test_writes_made_under_other_settings_are_left_to_their_own_project(fake, opened, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("HINDSIGHT_API_TOKEN", "the token of another tenant")
        with Memory.open(backend="hindsight", project="client", background=False) as client:
            client.retain("For the client's tenant.")
    opened("hindsight", background=False).maintain()
    assert [each for each in fake.requests if each.method != "GET" or "another" in each.headers["Authorization"]] == []


@pytest.mark.slow
def test_a_project_s_conversation_never_reaches_the_model_of_another(configure, home, tmp_path):
    def converse(folder, text, **variables):
        for name in ("UserPromptSubmit", "Stop", "SessionEnd"):
            fields = {"prompt": text, "last_assistant_message": "The cause is a missing index on the orders table."}
            event = {"hook_event_name": name, "session_id": folder.name, "cwd": str(folder), **fields}
            cli("hook", "claude-code", stdin=t.as_lines([event]), env=os.environ | variables)

    def model(prompt):
        if not asked:
            asked.append(prompt)
            converse(tmp_path / "client", "Why is the quince export slow?")
        return ScriptedModel()(prompt)

    asked = []
    configure(SETTINGS)
    (tmp_path / "client/.git").mkdir(parents=True)
    with endpoint(model) as server:
        converse(tmp_path / "api", "Why is the hobby site slow?", AFTERWORD_MODEL=server.url)
        eventually(lambda: asked and list(home.glob("memories/client-*/MEMORY.md")) and not workers(home))
    assert "hobby" in server.prompts[0]
    assert "quince" not in "".join(server.prompts)


def test_only_the_new_turns_of_a_long_transcript_are_read_until_the_session_ends(memory, talk):
    padding = {"type": "progress", "uuid": "padding", "sessionId": talk.id, "data": "x" * 600_000}
    talk.hooked_turn("Where is the cache?", "In Redis.")
    talk.records.append(padding)
    talk.hooked_turn("yes", "Done.")
    memory.maintain()
    talk.records[1]["message"]["content"] = "In Valkey."  # Only a reading of the whole file can see this.
    for reply in ("It passes.", "It still does."):
        talk.say("user", "yes").fire("UserPromptSubmit", prompt="yes")
        talk.say("assistant", "Looking.")
        talk.records += t.claude_call(
            len(talk.records), *t.bash("make lint"), "", session=talk.id, **talk.here_and_now()
        )
        talk.save()  # The reply is late, so the hook's own text is stored first.
        talk.fire("Stop", last_assistant_message=reply)
        memory.maintain()
        talk.records.append(padding | {"uuid": f"padding-{len(talk.records)}", "data": "x" * 50_000})
        talk.say("assistant", reply)
    later = ["yes", "Done.", "yes", "Looking.", "It passes.", "yes", "Looking.", "It still does."]
    assert said(memory) == ["Where is the cache?", "In Redis.", *later]
    assert "make lint" in memory.recall("make lint")[0].text
    talk.save()
    talk.fire("SessionEnd")
    assert said(memory) == ["Where is the cache?", "In Valkey.", *later]


def test_only_the_new_turns_of_a_long_rollout_of_codex_are_read(memory, tmp_path):
    path, records = tmp_path / "rollout.jsonl", t.codex_thread(["Where is the cache?", "In Redis."], cwd=Path.cwd())
    records.append(t.codex_line(2, "world_state", state="x" * 600_000))
    for step in (10, 20, 30):
        records += t.codex_turns(["yes", "Done."], step)
        fire(
            "Stop", t.codex_id(0), "codex", transcript_path=str(t.write(path, records)), last_assistant_message="Done."
        )
        memory.maintain()
        records[3] = t.codex_message(1, "assistant", "In Valkey.")
    assert said(memory) == ["Where is the cache?", "In Redis.", *["yes", "Done."] * 3]
    consolidate(memory, path)
    assert said(memory) == ["Where is the cache?", "In Valkey.", *["yes", "Done."] * 3]


def test_the_first_prompt_after_an_excluded_folder_is_stored(memory, configure, talk, tmp_path):
    (client := tmp_path / "client").mkdir()
    configure(f"{SETTINGS}memory.exclude: [{client}]")
    talk.hooked_turn("Before.", "One.")
    with chdir(client):
        talk.hooked_turn("Inside.", "Two.")
    talk.hooked_turn("Back.", "Three.")
    assert said(memory) == ["Before.", "One.", "Back.", "Three."]
