"""Search over an agent's work: answers before narration, tool calls, time, and the first search after a backfill."""

from datetime import UTC, datetime, timedelta

import pytest

from afterword import Item
from afterword.backends.local.search.embedding import plain_text
from afterword.backends.local.search.wording import spans_named

from support import transcripts as t
from support.helpers import cli, cli_json, consolidate, eventually, files_holding, found, python, workers

budgets = pytest.mark.parametrize("budget", ["low", "mid"])
NOW = datetime.now(UTC)
CAUSE = "The invoice export was slow because each row opened its own connection. It shares a pool from now on."
COMMIT = "Drop the walrus cache\n\nIt served stale prices after a deploy."


@pytest.fixture
def worked(opened, tmp_path):
    """A memory that has read these sessions, each a list of Claude Code's records."""

    def read(*sessions, **options):
        memory = opened(**options)
        consolidate(memory, *(t.write(tmp_path / f"s{n}.jsonl", records) for n, records in enumerate(sessions)))
        return memory

    return read


def committing(session="s"):
    calls = [t.bash(f'git commit -m "{COMMIT}\n\nSigned-off-by: Quill <quill@example.com>"')]
    return t.worked_session(session, "Tidy up, please.", calls)


def exchange(session, days_ago, prompt, reply):
    at = NOW - timedelta(days=days_ago)
    return [Item(prompt, "user", at, session), Item(reply, "assistant", at + timedelta(seconds=5), session)]


@budgets
def test_a_long_message_is_one_hit(opened, budget):
    memory = opened()
    long = "\n\n".join(
        f"Part {n} of the kiln report. " + f"The kiln reached stage {n} in time. " * 14 for n in range(8)
    )
    memory.retain_many([Item(long, "assistant", session="a"), Item("The kiln is due a service.", "user", session="b")])
    assert sorted(hit.session for hit in memory.recall("kiln", budget=budget)) == ["a", "b"]


def test_a_hit_goes_on_past_the_passage_that_matched(opened):
    memory = opened()
    first, second = "Nothing stood out here. " * 24, "The cause was a leap second. " + "It took a while. " * 32
    memory.retain_many([Item(f"{first}\n\nNow to the zeppelin crash.\n\n{second}", "assistant", session="s")])
    (text,) = found(memory, "zeppelin crash")
    assert "Now to the zeppelin crash.\n\nThe cause was a leap second." in text
    assert len(text) <= 600


@budgets
def test_the_answer_outranks_the_question_and_the_narration(worked, budget):
    memory = worked(
        [
            t.claude_record(0, "user", "Why is the invoice export slow?"),
            t.claude_record(1, "assistant", "Let me check why the invoice export is slow."),
            *t.claude_call(2, "Read", {"file_path": "export.py"}),
            t.claude_record(3, "assistant", CAUSE),
        ]
    )
    assert found(memory, "why was the invoice export slow?", budget=budget)[0] == CAUSE


@budgets
def test_the_answer_outranks_the_same_question_from_before_and_filler_is_no_hit(opened, budget):
    memory, question, answer = opened(), "Who owns billing?", "Tom has taken over billing."
    memory.retain_many([*exchange("told", 9, answer, "Noted."), *exchange("asked", 1, question, "Done.")])
    assert found(memory, question, budget=budget) == [answer, question]


@budgets
def test_an_exact_hash_outranks_messages_about_other_hashes(opened, budget):
    memory = opened()
    wanted = "The parser is rewritten, the docs follow it, and all of that is in beba8a7 on the main branch."
    others = [f"Committed as `b22{number}ccc`." for number in range(5)]
    memory.retain_many(Item(text, "assistant", session=text[-9:]) for text in [wanted, *others])
    assert found(memory, "commit beba8a7", budget=budget)[0] == wanted


@budgets
def test_a_commit_is_found_by_its_body_and_has_no_trailers(worked, budget):
    assert found(worked(committing()), "stale prices", budget=budget)[0] == f"Commit: {COMMIT}"


@budgets
def test_a_command_and_a_changed_file_are_found(worked, budget):
    calls = [t.bash("cargo nextest run --release | tail"), t.edit("/work/api/src/ledger_sync.rs")]
    memory = worked(t.worked_session("s", "Go ahead with the plan.", calls))
    assert found(memory, "nextest", budget=budget)[0] == "Ran cargo nextest run --release"
    assert found(memory, "ledger_sync.rs", budget=budget)[0] == "Edited src/ledger_sync.rs"


def test_looking_around_is_not_found(worked):
    calls = [t.bash("grep -rn walrus src"), t.bash("git log walrus"), ("Read", {"file_path": "walrus.py"})]
    assert found(worked(t.worked_session("s", "Go ahead with the plan.", calls)), "walrus", budget="low") == []


@pytest.mark.slow
def test_a_command_that_every_session_ran_is_its_latest_run_and_crowds_nothing_out(worked):
    sessions = [t.worked_session(f"s{day}", "Go ahead.", [t.bash("tox -e lint")], day=day) for day in range(90)]
    advice = t.worked_session("advice", "Anything else?", [], "Run tox with -r after changing the lint pins.")
    hits = worked(advice, *sessions).recall("tox lint", budget="low")
    assert [hit.session for hit in hits if hit.speaker == "tool"] == ["s89"]
    assert "advice" in [hit.session for hit in hits]


def test_a_forgotten_commit_leaves_no_trace(worked, home):
    memory = worked(committing())
    memory.forget(memory.recall("stale prices")[0].id)
    assert files_holding(home, "walrus") == []


def test_each_run_of_a_command_can_be_found_and_forgotten(worked, home):
    memory = worked(t.worked_session("s", "Go ahead with the plan.", [t.bash("deploy --to walrus")] * 2))
    for _ in range(2):
        memory.forget(memory.recall("walrus", budget="low")[0].id)
    assert files_holding(home, "walrus") == []


def test_a_repair_indexes_commits_again(worked):
    memory = worked(committing())
    memory.check(repair=True)
    assert found(memory, "stale prices")[0] == f"Commit: {COMMIT}"


@budgets
@pytest.mark.parametrize("speaker", ["assistant", "user"])
def test_a_newer_statement_outranks_what_the_agent_said_before(opened, budget, speaker):
    memory = opened()
    old, new = "The metrics exporter listens on port 9100.", "These days the metrics exporter listens on 9464 instead."
    memory.retain_many([Item(old, "assistant", NOW - timedelta(days=30), "a"), Item(new, speaker, NOW, "b")])
    assert found(memory, "metrics exporter port", budget=budget) == [new, old]


@pytest.fixture
def three_sessions(opened):
    memory = opened()
    memory.retain_many(
        [
            *exchange("old", 90, "The left sidebar is off by a pixel.", "The last session cookie lasts longer."),
            *exchange("middle", 14, "Move the billing tables to Postgres.", "The billing tables are moved."),
            *exchange("new", 1, "Add retries to the webhook sender.", "Retries are in. Jitter is still missing."),
        ]
    )
    return memory


@pytest.mark.parametrize(
    "query",
    ["Where did I leave off?", "what did we do in the last session?", "where were we", "What was I working on?"],
)
def test_the_latest_session_answers_where_work_stopped(three_sessions, query):
    assert found(three_sessions, query)[:2] == [
        "Retries are in. Jitter is still missing.",
        "Add retries to the webhook sender.",
    ]


def test_a_time_is_answered_from_the_sessions_of_that_time(three_sessions):
    assert {hit.session for hit in three_sessions.recall("what did I do two weeks ago?")} == {"middle"}


def test_a_time_with_no_session_finds_nothing(three_sessions):
    assert found(three_sessions, "what did we do six weeks ago?") == []


def test_every_session_of_the_time_has_a_hit(three_sessions):
    three_sessions.retain_many(Item(text, "user", NOW - timedelta(days=2), "long") for text in t.filler(20))
    hits = three_sessions.recall("what happened in the past 3 weeks?", limit=3)
    assert [hit.session for hit in hits] == ["new", "long", "middle"]


def test_the_session_that_asks_is_not_the_last_session(three_sessions):
    session = three_sessions.session("asking")
    for number in range(3):
        session.after_turn(f"Rename helper {number} for me today.", f"Helper {number} is renamed.")
    three_sessions.flush()
    result = session.call_tool("recall", {"query": "where did we leave off?"})
    assert "Jitter is still missing" in result
    assert "renamed" not in result


def test_a_session_that_is_waiting_for_its_reply_is_not_the_last_session(three_sessions):
    three_sessions.retain_many([Item("Tell me where that rewrite stopped.", "user", session="under way")])
    assert three_sessions.recall("where did I leave off?")[0].session == "new"


@pytest.mark.parametrize(
    "talk", [("Add backoff.", "Backoff is in."), ("Why is CI red?", "Flaky."), ("ship it", "Done.")]
)
def test_the_last_session_is_the_latest_however_short(three_sessions, talk):
    three_sessions.retain_many(exchange("short", 0.5, *talk))
    assert found(three_sessions, "what did we do in the last session?")[:2] == [talk[1], talk[0]]
    assert {hit.session for hit in three_sessions.session().before_turn("Where did we leave off?").hits} == {"short"}


def test_last_session_in_a_name_is_a_topic(three_sessions):
    assert three_sessions.recall("the last session cookie")[0].session == "old"


def test_a_topic_in_the_last_session_prefers_that_session(three_sessions):
    three_sessions.retain_many(exchange("older", 60, "Add retries to the mailer.", "The mailer has retries."))
    assert three_sessions.recall("what did we say about retries in the last session?")[0].session == "new"


@pytest.mark.parametrize(
    "query", ["this may break", "step 3 may fail", "a timeout of 2000 ms", "it ends in 2000 ms", "a limit of 2000"]
)
def test_a_verb_or_an_amount_is_no_time(query):
    assert spans_named(query, NOW) == []


@pytest.mark.parametrize(
    ("query", "span"),
    [
        ("what shipped this May?", "2026-05-01 2026-06-01"),
        ("on 3 May we met", "2026-05-03 2026-05-04"),
        ("at the end of 2024", "2024-01-01 2025-01-01"),
        ("since Monday", "2026-06-08 2026-06-11"),
        ("since March", "2026-03-01 2026-06-11"),
    ],
)
def test_a_time_is_still_a_time(query, span):
    start, end = spans_named(query, datetime(2026, 6, 10, 15, tzinfo=UTC))[0]
    assert f"{start:%F} {end:%F}" == span


def test_plain_text_keeps_the_words_and_drops_the_rest():
    text = "**Fixed** `loadUser` in [auth.py](/home/ana/app/src/auth.py:12), see src/web/login_form.py (3fa9c1d2)."
    assert plain_text(text) == "Fixed load User in auth py, see login form py ."


def test_narration_is_not_embedded_and_is_found_by_its_words(worked):
    memory = worked(
        [
            t.claude_record(0, "user", "Please carry on."),
            t.claude_record(1, "assistant", "Let me open the zeppelin module."),
            *t.claude_call(2, "Read", {"file_path": "a.py"}),
            t.claude_record(3, "assistant", "All is well."),
        ],
        background=False,
    )
    assert memory.status().details["search"].endswith("2 passages to embed")
    assert found(memory, "zeppelin")[0] == "Let me open the zeppelin module."


@pytest.fixture
def backfilled(session_file):
    turns = [f"Shelf {number} holds crate {number}." for number in range(250)]
    cli("use", "local")
    cli("--project", ".", "consolidate", session_file([*turns, "My vehicle would not start.", "Sorry to hear it."]))


@pytest.mark.slow
def test_the_first_search_after_a_backfill_loads_no_model(backfilled):
    program = (
        "import sys, afterword; memory = afterword.Memory.open(background=False);"
        " print(memory.recall('vehicle')[0].text, 'onnxruntime' in sys.modules, memory.has_pending_work)"
    )
    assert python(program).stdout == "My vehicle would not start. False True\n"


@pytest.mark.slow
def test_a_search_by_the_command_has_embedding_catch_up_and_calls_no_language_model(backfilled, configure, home):
    called = home / "called"
    configure(f"memory.backend: local\nmemories.model: \"command:touch '{called}'\"")
    assert cli_json("recall", "car trouble") == []
    eventually(lambda: "to embed" not in cli_json("status")["details"]["search"])
    eventually(lambda: not workers(home))
    assert cli_json("recall", "car trouble")[0]["text"] == "My vehicle would not start."
    assert not called.exists()


@pytest.mark.slow
def test_a_range_of_no_time_is_refused_with_the_fix():
    done = cli("--backend", "local", "recall", "x", "--since", "2026-02-26", "--until", "2026-02-26", code=2)
    assert "for one day give the next day" in done.stderr
