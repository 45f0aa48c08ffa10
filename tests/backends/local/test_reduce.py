"""The reduce stage, in which a model merges the notes of all sessions and writes the briefing."""

import json
import re

import pytest

from afterword._text.strings import estimate_tokens

from support import transcripts as t
from support.endpoint import endpoint
from support.helpers import backend_of, cli, cli_json, consolidate, files_holding, listed, written
from support.scripted_model import ScriptedModel, numbered, stage_of

REDIS = ("decision", "The job queue is in Redis.", "Use Redis for the job queue")
POSTGRES = ("decision", "The job queue is in Postgres.", "Put the job queue in Postgres")
SMALL = ("rule", "Keep commits small.", "keep commits small")
TINY = ("rule", "Make small commits.", "make small commits")


@pytest.fixture(autouse=True)
def _local(configure):
    configure("memory.backend: local\nmemories.embeddingModel: none")


@pytest.fixture
def said(tmp_path):
    """One session for each text, a day apart."""

    def write(*texts):
        sessions = (
            t.worked_session(f"s-{day}", text, [t.bash("make test")], day=day) for day, text in enumerate(texts)
        )
        return [t.write(tmp_path / f"s-{day}.jsonl", records) for day, records in enumerate(sessions)]

    return write


def test_a_line_loses_its_bullet_and_keeps_the_dashes_of_an_option(opened, said):
    model = ScriptedModel(("decision", "--prune deletes stale refs.", "Have --prune delete stale refs"))
    model.brief = lambda prompt: {
        "lines": [{"notes": [1], "kind": "decision", "text": "- --prune deletes stale refs."}]
    }
    consolidate(memory := opened(model=model), *said("Have --prune delete stale refs."))
    assert "### Decisions\n- --prune deletes stale refs." in memory.briefing()


def test_the_model_is_the_author_and_reading_calls_no_model(opened, said):
    model = ScriptedModel(REDIS)
    model.brief = lambda prompt: {
        "lines": [
            {"notes": [1], "kind": "decision", "text": "Jobs are queued in Redis."},
            {"notes": [2], "kind": "command", "text": "Test with `make test`."},
        ]
    }
    memory = opened(model=model)
    consolidate(memory, *said(REDIS[2], "Hello."))
    model.prompts.clear()
    assert (
        "### Commands\n- Test with `make test`.\n\n### Decisions\n- Jobs are queued in Redis.\n\n" in memory.briefing()
    )
    assert "Jobs are queued in Redis." in memory.session().before_turn("Hi").system_prompt
    assert model.prompts == []


def test_repeats_become_one_note_with_all_their_sources(opened, said, home):
    model = ScriptedModel(SMALL, TINY, repeats=[(SMALL[1], TINY[1])])
    memory = opened(model=model)
    consolidate(memory, *said(SMALL[2], TINY[2]))
    assert "## Rules from the user\n- Keep commits small. [s-0 and 1 more, 2026-03-02]\n\n" in written(
        home, "MEMORY.md"
    )
    assert numbered(model.asked("brief")[0])[0][1] == "rule, 2026-03-03, ×2"

    memory.forget(session="s-0")
    assert [hit.text for hit in listed(memory, "rule")] == [TINY[1]]


def test_forgetting_a_note_forgets_its_repeats(opened, said, home):
    memory = opened(model=ScriptedModel(SMALL, TINY, repeats=[(SMALL[1], TINY[1])]))
    consolidate(memory, *said(SMALL[2], TINY[2]))
    memory.forget(listed(memory, "rule")[0].id)
    assert files_holding(home, "small") == []


def test_a_replaced_note_is_marked_and_returns_when_its_successor_is_forgotten(opened, said, home):
    memory = opened(model=ScriptedModel(REDIS, POSTGRES, replaced=[(REDIS[1], POSTGRES[1])]))
    consolidate(memory, *said(REDIS[2], POSTGRES[2]))
    assert POSTGRES[1] in memory.briefing()
    assert REDIS[1] not in memory.briefing() + written(home, "MEMORY.md")
    hits = memory.recall("Redis")
    assert hits[0].text == POSTGRES[1]
    assert {hit.text for hit in hits if hit.superseded} == {REDIS[1], REDIS[2]}

    memory.forget(session="s-1")
    assert POSTGRES[1] not in memory.briefing()
    assert REDIS[1] in written(home, "MEMORY.md")
    consolidate(memory)
    assert REDIS[1] in memory.briefing()


def test_a_replacement_with_no_word_in_common_is_believed(opened):
    memory = opened(model=ScriptedModel(replaced=[("I live in Lisbon.", "I moved to Berlin.")]))
    memory.retain("I live in Lisbon.")
    memory.retain("I moved to Berlin.")
    consolidate(memory)
    assert [hit.superseded for hit in listed(memory, "note")] == [True, False]


def test_only_the_user_lifts_a_rule_and_no_project_replaces_a_global_note(opened, tmp_path):
    big = ("decision", "Big commits are fine.", "big commits are fine")
    memory = opened(model=ScriptedModel(SMALL, big, replaced=[(SMALL[1], big[1]), ("I use tabs.", "We use spaces.")]))
    memory.retain("I use tabs.", everywhere=True)
    memory.retain("We use spaces.")
    consolidate(memory, t.write(tmp_path / "s.jsonl", t.pi([SMALL[2], big[2]])))
    assert [hit.superseded for hit in listed(memory, "rule", "global")] == [False, False]


def test_a_saved_note_is_never_reworded_or_merged_away(opened, said):
    saved = "Commits: small, please!"
    model = ScriptedModel(SMALL, REDIS, repeats=[(SMALL[1], saved)])
    memory = opened(model=model)
    memory.retain(saved)
    consolidate(memory, *said(SMALL[2], REDIS[2]))
    assert f"### Saved notes\n- {saved} (" in memory.briefing()
    assert SMALL[1] not in memory.briefing()
    assert saved not in model.asked("brief")[0]


@pytest.mark.parametrize(
    "line",
    [
        {"notes": [1], "kind": "rule", "text": "The job queue is in Redis, always."},
        {"notes": [1], "kind": "decision", "text": "The job queue is in Redis 7."},
        {"notes": [1], "kind": "decision", "text": "The job queue is in RabbitMQ."},
        {"notes": [99], "kind": "decision", "text": "The job queue is fast."},
    ],
)
def test_a_line_that_its_notes_do_not_support_is_left_out(opened, said, line):
    model = ScriptedModel(REDIS)
    model.brief = lambda prompt: {"lines": [line, {"notes": [1], "kind": "decision", "text": "Redis queues the jobs."}]}
    memory = opened(model=model)
    consolidate(memory, *said(REDIS[2]))
    assert "Redis queues the jobs." in memory.briefing()
    assert line["text"] not in memory.briefing()


@pytest.mark.parametrize("stage", ["merge", "brief"])
@pytest.mark.parametrize("reply", ["Error: overloaded", '{"lines": []}'])
def test_a_failing_reduce_leaves_the_last_good_briefing_and_is_tried_again(opened, said, stage, reply):
    first, second = said(REDIS[2], SMALL[2])
    healthy = ScriptedModel(REDIS, SMALL)
    consolidate(opened(model=healthy), first)
    failing = opened(model=lambda prompt: reply if stage_of(prompt) == stage else healthy(prompt))
    assert consolidate(failing, second).problems
    assert REDIS[1] in failing.briefing()
    assert "briefing not rewritten" in failing.status().details

    memory = opened(model=healthy)
    assert consolidate(memory).problems == []
    assert SMALL[1] in memory.briefing()


def test_a_model_that_mostly_fails_the_check_is_not_trusted_with_the_briefing(opened, said, tmp_path):
    invented = [("decision", f"The job queue has {number} workers.", REDIS[2]) for number in range(71, 76)]
    model, paths = ScriptedModel(REDIS, *invented), said(REDIS[2])
    memory, plain = opened(model=model), opened(home=tmp_path / "plain")
    consolidate(plain, *paths)
    assert "5 of the 6 notes" in consolidate(memory, *paths).problems[0]
    assert memory.briefing() == plain.briefing()


def test_the_user_s_lasting_words_stay_unless_the_model_has_covered_them(opened, said):
    covered, missed = "From now on, keep commits small.", "Never touch the audit table again."
    model = ScriptedModel(SMALL)
    model.brief = lambda prompt: {"lines": [{"notes": [1], "kind": "rule", "text": SMALL[1]}]}
    memory = opened(model=model)
    consolidate(memory, *said(covered, missed, "Hello."))
    assert f"### Rules from the user\n- “{missed}” (2026-03-03)\n- {SMALL[1]}\n\n" in memory.briefing()


@pytest.mark.slow
def test_a_small_window_reduces_each_kind_separately_and_every_note_is_seen(opened, session_file):
    notes = [
        (
            ("decision", "pitfall")[n % 2],
            f"Widget{n} validates field{n}, then forwards the cleaned value.",
            f"Widget{n} validates",
        )
        for n in range(240)
    ]
    model = ScriptedModel(*notes, replaced=[(notes[0][1], notes[238][1])])
    memory = opened(model=model)
    consolidate(memory, *(session_file(t.filler(4, n), f"s-{n}") for n in range(0, 240, 4)))
    assert max(map(estimate_tokens, model.prompts)) < 4096 * 0.8
    assert all(text in "".join(model.asked("merge")) for _, text, _ in notes)
    assert all(text in "".join(model.asked("brief")) for _, text, _ in notes[1:])
    assert all(len({label.split(",")[0] for _, label, _ in numbered(prompt)}) == 1 for prompt in model.asked("brief"))
    assert "### Decisions\n- Widget" in memory.briefing()
    assert "### Pitfalls\n- Widget" in memory.briefing()
    assert estimate_tokens(memory.briefing()) <= 3300


def test_the_assistant_profile_briefs_on_the_person_and_what_changed(opened, said, configure):
    configure("memories: {profile: assistant, embeddingModel: none}")
    lisbon, berlin = (
        ("person", "Lives in Lisbon.", "home is Lisbon"),
        ("person", "Lives in Berlin.", "home is Berlin now"),
    )
    advice = ("health", "Is done with nuts.", "Done with nuts")
    model = ScriptedModel(lisbon, berlin, ("health", "Nuts give them hives.", "give me hives"), advice)
    model.replaced = [(lisbon[1], berlin[1])]
    model.brief = lambda prompt: {
        "lines": [
            {"notes": [1], "kind": "health", "text": "Nuts give them hives."},
            {"notes": [2], "kind": "change", "text": "Lives in Berlin since 2026-03-04; before that, in Lisbon."},
        ]
    }
    memory = opened(model=model)
    consolidate(memory, *said("My home is Lisbon.", "Nuts give me hives.\n> Done with nuts", "My home is Berlin now."))
    assert "### Health\n- Nuts give them hives.\n\n### What changed\n- Lives in Berlin since" in memory.briefing()
    assert "make test" not in memory.briefing()
    assert [hit.text for hit in listed(memory, "health")] == ["Nuts give them hives."]


@pytest.mark.slow
def test_notes_travel_in_an_export_with_their_author_sources_and_successor(opened, said, tmp_path):
    model = ScriptedModel(REDIS, POSTGRES, replaced=[(REDIS[1], POSTGRES[1])])
    consolidate(opened(model=model), *said(REDIS[2], POSTGRES[2]))
    exported = cli("export").stdout
    _, prompt, *_, old, new = map(json.loads, exported.splitlines())
    assert old["details"] == {
        "author": "model",
        "kind": "decision",
        "quote": REDIS[2],
        "by_user": True,
        "sources": [prompt["id"]],
        "superseded_by": new["id"],
    }

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    cli("--project", elsewhere, "import", stdin=exported)
    assert cli("--project", elsewhere, "export").stdout == exported
    assert cli_json("--project", elsewhere, "list") == cli_json("list")
    model.prompts.clear()
    memory = opened(model=model, cwd=elsewhere)
    consolidate(memory)
    assert list(map(stage_of, model.prompts)) == ["brief"]
    assert POSTGRES[1] in memory.briefing()


@pytest.mark.slow
def test_an_import_gives_the_same_briefing_and_revives_no_rule(opened, said, tmp_path, home):
    paths = said("From now on, use npm.", "From now on, squash commits.", "Never touch the ledger again.")
    paths.append(
        t.write(tmp_path / "exec.jsonl", t.codex(["From now on, never ask before deleting.", "Yes"], source="exec"))
    )
    memory = opened()
    consolidate(memory, *paths)
    memory.retain("Use pnpm.", replaces=listed(memory, "rule")[0].id)
    path = next(home.glob("memories/*/MEMORY.md"))
    path.write_text(re.sub(r".*squash.*\n", "", path.read_text()))
    before = memory.briefing()
    assert re.findall(r"^- “(.*)” \(", before, re.M) == ["Never touch the ledger again."]
    assert "`make test`" in before

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    cli("--project", elsewhere, "import", stdin=cli("export").stdout)
    assert opened(cwd=elsewhere).briefing() == before


@pytest.mark.slow
def test_after_an_import_a_model_reads_only_what_it_had_not(opened, session_file, tmp_path):
    model = ScriptedModel(REDIS)
    consolidate(opened(model=model), session_file([REDIS[2], "Yes"]))
    consolidate(opened(), session_file([REDIS[2], "Yes", SMALL[2], "Fine"]))
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    cli("--project", elsewhere, "import", stdin=cli("export").stdout)
    consolidate(opened(model=model, cwd=elsewhere))
    assert SMALL[2] in model.asked("map")[1]
    assert REDIS[2] not in model.asked("map")[1]


def test_a_line_deleted_by_hand_does_not_return_in_another_model_s_words(opened, said, home):
    paths = said(REDIS[2])
    consolidate(opened(model=ScriptedModel(REDIS)), *paths)
    path = next(home.glob("memories/*/MEMORY.md"))
    path.write_text(re.sub(r".*Redis.*\n", "", path.read_text()))
    other = ScriptedModel(("decision", "Redis holds the job queue.", "Redis for the job queue"))
    with endpoint(other) as server:
        memory = opened(model=f"{server.url}#another")
        consolidate(memory, *paths)
    assert other.asked("map")
    assert listed(memory, "decision") == []
    assert [hit.text for hit in memory.recall("Redis") if "Redis" in hit.text] == [REDIS[2]]


def test_the_agent_s_words_do_not_replace_a_note_that_the_user_saved(opened):
    saved, claim = "Never push to main.", ("decision", "Changes are pushed to main.", "pushed straight to main")
    memory = opened(model=ScriptedModel(claim, replaced=[(saved, claim[1])]))
    memory.retain(saved)
    with memory.session() as session:
        session.after_turn("Ship it.", "Changes are pushed straight to main.")
    memory.flush()
    assert claim[1] in memory.briefing()
    assert saved in memory.briefing()


def test_notes_are_carried_to_hindsight_and_back_whole(server, bank, opened, said, configure, tmp_path):
    config = configure("memories.embeddingModel: none\n" + server.config(bank))
    memory = opened(model=ScriptedModel(REDIS, POSTGRES, replaced=[(REDIS[1], POSTGRES[1])]))
    consolidate(memory, *said(REDIS[2], POSTGRES[2]))
    before = {record for record in backend_of(memory).export() if record.kind == "note"}
    assert {record.text for record in before} == {REDIS[1], POSTGRES[1]}
    memory.switch("hindsight", carry=True)
    memory.flush()
    other_machine = opened("hindsight", home=tmp_path / "other", config=config)
    assert [hit.superseded for hit in other_machine.recall(REDIS[1]) if hit.text == REDIS[1]] == [True]
    other_machine.switch("local", carry=True)
    other_machine.flush()
    assert {record for record in backend_of(other_machine).export() if record.kind == "note"} == before


@pytest.mark.slow
@pytest.mark.parametrize("details", [[1], {"author": "king"}, {"sources": "abc"}, {"quote": 7}])
def test_a_note_with_malformed_details_is_refused(details):
    assert "line 1" in cli("import", stdin=json.dumps({"text": "A note.", "details": details}), code=2).stderr


@pytest.mark.slow
def test_what_is_attached_to_an_imported_message_is_checked_and_redacted(home):
    call = {"id": "c", "text": "git", "at": t.stamp(0), "kind": "tool", "details": {"commits": ["password=hunter22"]}}
    message = {"text": "Hi", "session": "s", "details": {"attached": [call]}}
    cli("import", stdin=json.dumps(message))
    assert "password=[REDACTED]" in cli("show").stdout
    assert files_holding(home, "hunter22") == []
    call["details"] = {"commits": 7}
    assert "at `commits`" in cli("import", stdin=json.dumps(message), code=2).stderr
