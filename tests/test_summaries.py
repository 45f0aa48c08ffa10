import json
import re
import signal
import subprocess
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword import Item
from afterword._settings.schema import LocalSettings
from afterword._text import estimate_tokens
from afterword.backends.local.models.language import HostModel
from afterword.backends.local.summary.engines import ModelEngine
from afterword.backends.local.summary.notes import Said

from support import transcripts as t
from support.endpoint import endpoint
from support.helpers import AFTERWORD, cli, cli_json, consolidate, eventually, files_holding, stored, written

GOAL = "We need to stop the nightly export from timing out on large accounts."
EMPTY = '{"notes": [], "outdated": []}'


def filler(turns, start=0):
    for number in range(start, start + turns):
        yield f"Please look at module_{number}.py and describe how widget{number} handles its input."
        yield (
            f"Widget{number} validates field{number}, "
            + "then forwards the cleaned value to the next stage, " * 6
            + "and logs it."
        )


def maps(prompts):
    return [prompt for prompt in prompts if "<conversation>" in prompt]


@pytest.fixture
def session(tmp_path):
    return lambda texts, name="s-1", **header: t.write(
        tmp_path / "sessions" / f"{name}.jsonl", t.pi(list(texts), name, **header)
    )


class Recorder(list):
    def __init__(self, reply=EMPTY):
        self.reply = reply

    def __call__(self, prompt):
        self.append(prompt)
        return self.reply(prompt) if callable(self.reply) else self.reply

    def __bool__(self):
        return True


TEXTS = st.builds(lambda text, times: text * times, st.text(min_size=1, max_size=30), st.sampled_from([1, 1, 40, 400]))
COUNTERS = [
    estimate_tokens,
    lambda text: len(text) // 3,
    lambda text: len(text.encode()) // 2 + text.count("\n") ** 2 // 50,
]


@given(st.lists(TEXTS, max_size=6), st.sampled_from([2048, 4096]), st.sampled_from(COUNTERS))
def test_every_character_reaches_a_map_call_in_order_and_no_request_exceeds_the_window(texts, window, count):
    model, prompts = HostModel(str, LocalSettings(context_window=window)), []
    model.count = count
    engine = ModelEngine(model, lambda prompt, *_: prompts.append(prompt), lambda *_: None)
    notes = engine.map([Said(str(n), "s", 7, "speaker", text, t.START) for n, text in enumerate(texts)])
    bodies = "".join(prompt.partition("<conversation>\n")[2].rpartition("</conversation>")[0] for prompt in prompts)
    assert "".join(piece[:-1] for piece in bodies.split("[turn 7] speaker: ")) == "".join(texts)
    engine.reduce(notes, 8000, lambda note: len(note.text))
    assert all(count(prompt) + model.reply_tokens <= window for prompt in prompts)


def test_a_long_session_is_read_whole_in_chunks_of_about_3000_tokens(opened, session):
    model = Recorder()
    talk = ["MARK-A starts it", "Yes", *filler(60), "MARK-B " + "y" * 50_000, "Yes", *filler(60, 60), "MARK-C ends it"]
    path = session(talk)
    with path.open("a") as file:
        call = {"role": "assistant", "content": [{"type": "toolCall", "id": "c", "name": "n" * 50_000}]}
        file.write(t.as_lines([{"type": "message", "message": call}]))
    consolidate(opened(model=model), path)
    assert re.findall(r"MARK-\w", "".join(maps(model))) == ["MARK-A", "MARK-B", "MARK-C"]
    assert 2900 < max(map(estimate_tokens, model)) < 4096 - 500


def test_a_digest_has_typed_cited_notes_within_its_limits(opened, session, configure, home):
    configure("memories: {digestMaxChars: 3000, summaryInjectionTokenLimit: 300}")
    middle = [
        "I prefer tabs, so never reindent a file.",
        "Let me look.",
        "Exports must finish before 02:00 UTC.",
        "Understood.",
    ]
    consolidate(opened(), session([GOAL, "Let me look.", *filler(100), *middle, *filler(100, 100)]))
    digest, summary = written(home, "rollout_summaries/*.md"), written(home, "memory_summary.md")
    assert f"Engine: extractive\n\n## Goals\n- {GOAL} [s-1 turn 1, 2026-03-02]" in digest
    assert f"## Preferences\n- {middle[0]} [s-1 turn 102, " in digest
    assert f"## Constraints\n- {middle[2]} " in digest
    assert (len(digest) <= 3000, estimate_tokens(summary) <= 300, GOAL in summary, "Let me" in digest) == (
        True,
        True,
        True,
        False,
    )
    assert all(
        re.fullmatch(r"- .{1,400} \[s-1 turn \d+, [\d-]+\]", line) for line in digest.splitlines() if line[:1] == "-"
    )


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("Let's use Redis for the job queue.", "Change of plan: use Postgres for the job queue."),
        ("We decided to store uploads in S3.", "Actually, store uploads on the local disk instead of S3."),
        ("We decided to write the worker in Go.", "I changed my mind: the worker should be in Rust."),
        ("Let's use Tailwind for styling.", "Rip out Tailwind, plain CSS modules from here on."),
        ("Let's go with GraphQL for the API.", "GraphQL was a mistake. Back to REST."),
        ("Use Jest for the tests.", "Forget Jest, let's do Vitest."),
        ("Always squash commits before merging.", "Stop squashing commits, I want the full history."),
        ("Let's use Kafka for events.", "We're not going with Kafka after all."),
        ("Set the request timeout to 30 seconds.", "Make the timeout 60 seconds, 30 is too short."),
        ("We will release on Friday.", "The release is pushed to Monday."),
        ("The retry limit must be 3.", "On second thought the retry limit must be 7."),
        ("Let's go with Redis for caching.", "Drop Redis, we'll use Memcached for caching."),
    ],
)
def test_a_decision_reversed_chunks_later_gives_way(opened, session, home, first, last):
    consolidate(opened(), session([GOAL, "Yes", first, "Will do.", *filler(90), last, "Will do."]))
    for name in ("rollout_summaries/*.md", "MEMORY.md", "memory_summary.md"):
        assert (first in written(home, name), last in written(home, name)) == (False, True)


@pytest.mark.parametrize(
    "last", ["Actually, scrap that. We'll go with RabbitMQ.", "On second thought, SQLite is enough."]
)
def test_a_second_thought_takes_back_the_last_decision_only(opened, session, home, last):
    talk = [GOAL, "Yes", "Let's use Stripe for payments.", "Yes", "Let's use Redis for the job queue.", "Yes", last]
    consolidate(opened(), session(talk))
    assert [text in written(home, "MEMORY.md") for text in ("Stripe", "Redis", last)] == [True, False, True]


def test_one_person_does_not_overturn_another(opened, home):
    memory = opened()
    memory.retain_many([Item("I prefer tea.", "Ana", session="c"), Item("I prefer coffee now.", "Bob", session="c")])
    memory.flush()
    assert "- Ana: I prefer tea." in written(home, "MEMORY.md")


def test_a_model_resolves_a_reversal_that_wording_hides(opened, session, home):
    first, last = (
        "Invoices must go out by post in paper envelopes.",
        "Paper invoices must stop; email is how invoices go out.",
    )

    def reply(prompt):
        old, new = (re.search(rf"(\d+)\. {text}", prompt) for text in (first, last))
        return json.dumps({"outdated": [{"note": int(old[1]), "by": int(new[1])}]}) if old and new else EMPTY

    consolidate(
        opened(model=reply),
        session([GOAL, "Yes", first], "s-1"),
        session(["Unrelated opening request here.", "Yes", last], "s-2"),
    )
    assert (first in written(home, "MEMORY.md"), last in written(home, "MEMORY.md")) == (False, True)


def test_a_model_s_note_is_kept_only_if_its_turn_supports_it(opened, session, home):
    claims = {
        "The nightly export times out on large accounts": 1,
        "The team migrated everything to Kubernetes": 1,
        "The nightly export times out on large accounts after 90 minutes": 1,
        "Large accounts make the nightly export time out": 2,
        "Use Celery for the export": 2,
    }
    reply = json.dumps({"notes": [{"type": "failure", "text": text, "turn": turn} for text, turn in claims.items()]})
    memory = opened(model=lambda prompt: f"Sure!\n```json\n{reply}\n```")
    (outcome,) = consolidate(memory, session([GOAL, "Yes", "Do not use Celery for the export.", "Fine"])).outcomes
    assert outcome.engine.startswith("the host's model (1 supported note, 4 dropped")
    assert files_holding(home, "Kubernetes") == []


@pytest.mark.parametrize(
    "reply",
    ["Error: rate limit exceeded", '{"notes": [[[[', lambda prompt: prompt, lambda prompt: 1 / 0, lambda prompt: None],
)
def test_a_useless_model_is_bounded_labelled_and_no_worse_than_none(opened, session, home, tmp_path, reply):
    path, model = session([GOAL, "Yes", *filler(120)]), Recorder(reply)
    consolidate(opened(home=tmp_path / "plain"), path)
    (outcome,) = consolidate(opened(model=model), path).outcomes
    assert outcome.engine.startswith("extractive, as a fallback")
    assert written(home, "MEMORY.md") == written(tmp_path / "plain", "MEMORY.md")
    assert len(model) < 20
    assert files_holding(home, "rate limit") == []


def test_a_rerun_costs_nothing_and_a_new_turn_little(opened, session):
    model, talk = Recorder(), [GOAL, "Yes", *filler(150)]
    memory = opened(model=model)
    assert consolidate(memory, session(talk)).outcomes[0].status == "digested"
    assert len(maps(model)) > 5
    model.clear()
    assert (consolidate(memory, session(talk)).outcomes[0].status, len(model)) == ("unchanged", 0)
    consolidate(memory, session([*talk, "One more thing to check.", "Checked."]))
    assert 1 <= len(maps(model)) <= 2


def test_a_run_keeps_to_its_budget_says_so_and_the_next_goes_on(opened, session, configure):
    configure("memories.maxCallsPerRun: 2")
    model, path = Recorder(), session([GOAL, "Yes", *filler(100)])
    memory = opened(model=model)
    (outcome,) = consolidate(memory, path).outcomes
    assert (outcome.status, len(model), outcome.digest.exists()) == ("pending", 2, True)
    assert re.search(r"s-1: the run's budget ran out .*; due at the next run", str(memory.status()))
    eventually(lambda: consolidate(memory, path).outcomes[0].status != "pending")
    assert len(model) == len(set(model))


def test_a_run_keeps_to_its_time(opened, session, configure):
    configure("memories.maxSecondsPerRun: 1")
    model = Recorder(lambda prompt: str(threading.Event().wait(1.1)))
    assert (consolidate(opened(model=model), session(filler(100))).outcomes[0].status, len(model)) == ("pending", 1)


def test_background_work_waits_before_asking_a_failed_model_again(opened, configure):
    configure("memories.stage1RetryDelaySeconds: 3600")
    model = Recorder(lambda prompt: 1 / 0)
    memory = opened(model=model)
    memory.session("s").after_turn(GOAL, "Yes")
    memory.flush()
    memory.flush()
    assert len(model) == 1
    assert re.search(r"s: the host's model failed: ZeroDivisionError.*; due after \d\d:\d\d", str(memory.status()))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_a_worker_that_dies_between_map_and_reduce_loses_no_chunk(session, blow):
    path, reducing, release = session([GOAL, "Yes", *filler(60)]), threading.Event(), threading.Event()

    def answer(prompt):
        if "<notes>" in prompt and not reducing.is_set():
            reducing.set()
            release.wait(60)
        return EMPTY

    with endpoint(answer) as server:
        command = ["--backend", "local", "consolidate", path, "--model", f"{server.url}#m"]
        # A test run in the background ignores Ctrl-C, and its children would inherit that.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        worker = subprocess.Popen([AFTERWORD, *command], stderr=subprocess.DEVNULL)
        signal.signal(signal.SIGINT, handler)
        assert reducing.wait(60)
        assert "another run is digesting it" in cli_json(*command)["sessions"][0]["detail"]
        worker.send_signal(blow)
        assert worker.wait() in (130, -9)
        release.set()
        assert cli_json(*command)["sessions"][0]["status"] == "digested"
    assert len(maps(server.prompts)) == len(set(maps(server.prompts))) > 1


def test_a_hung_worker_s_lease_runs_out(opened, session, configure):
    configure("memories.stage1LeaseSeconds: 1")
    path, release = session([GOAL, "Yes"]), threading.Event()
    model = Recorder(lambda prompt: str(release.wait(60)))
    hung = threading.Thread(target=consolidate, args=(opened(model=model), path))
    hung.start()
    eventually(lambda: len(model))
    other = opened()
    assert eventually(lambda: consolidate(other, path).outcomes[0].digest)
    release.set()
    hung.join()


def test_two_workers_share_a_backlog(session, home):
    (folder,) = {session([f"Task {n}: {GOAL}", "Yes"], f"s-{n}").parent for n in range(12)}
    with endpoint(lambda prompt: EMPTY) as server:
        command = [AFTERWORD, "--backend", "local", "consolidate", folder, "--model", f"{server.url}#m"]
        assert [
            worker.wait() for worker in [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
        ] == [0, 0]
    assert len(maps(server.prompts)) == len(list(home.glob("memories/*/rollout_summaries/*.md"))) == 12


def test_an_endpoint_gets_its_key_and_a_schema_unless_it_refuses_one(session, configure):
    with endpoint(lambda prompt: 400 if len(server.prompts) == 1 else EMPTY) as server:
        configure(
            f"memory.backend: local\nmemories: {{model: 'qwen:4b', modelUrl: '{server.url}', modelApiKey: k-12345678}}"
        )
        assert cli_json("consolidate", session([GOAL, "Yes"]))["sessions"][0]["status"] == "digested"
    (path, headers, first), (_, _, second) = server.requests
    assert (path, headers["Authorization"], first["model"]) == ("/v1/chat/completions", "Bearer k-12345678", "qwen:4b")
    assert ("response_format" in first, "response_format" in second) == (True, False)


def test_a_slow_endpoint_times_out(session, configure):
    configure("memory.backend: local\nmemories.modelTimeoutSeconds: 1")
    with endpoint(lambda prompt: str(threading.Event().wait(3))) as server:
        (outcome,) = cli_json("consolidate", session([GOAL, "Yes"]), "--model", server.url)["sessions"]
    assert "did not answer within 1 s" in outcome["detail"]


def test_a_model_that_is_not_there_is_a_clear_error(session, tmp_path):
    (tmp_path / "torn.gguf").write_text("not a model")
    for spec, message in (
        ("nope.gguf", "there is no file"),
        ("gpt", "is not a model"),
        (tmp_path / "torn.gguf", "cannot load"),
    ):
        assert message in cli("--backend", "local", "consolidate", session([GOAL]), "--model", spec, code=2).stderr


def test_only_the_latest_sessions_feed_the_summary(opened, session, configure, home):
    configure("memories.maxRawMemoriesForGlobal: 1")
    consolidate(opened(), session(["We must keep the old ledger readable."], "old"), session(["Hi", "Hi", GOAL], "new"))
    assert ("ledger" in written(home, "MEMORY.md"), GOAL in written(home, "MEMORY.md")) == (False, True)


@pytest.mark.parametrize("fork_first", [False, True])
@pytest.mark.parametrize("host", ["pi", "codex"])
def test_a_fork_s_replayed_history_is_stored_once(opened, tmp_path, host, fork_first):
    shared, own = (
        [GOAL, "The export builds one giant query."],
        ["Try paging by account id.", "Paging fixed the timeout."],
    )
    if host == "pi":
        fork = t.pi(
            shared + own, "fork", parentSession="/x/2026-03-02T09-00-00-000Z_parent.jsonl", timestamp=t.stamp(2)
        )
    else:
        fork = t.codex(shared + own, "fork", forked_from_id="parent")
        fork[2]["timestamp"] = t.stamp(0)
    paths = [
        t.write(tmp_path / "parent.jsonl", t.FORMATS[host](shared, "parent")),
        t.write(tmp_path / "fork.jsonl", fork),
    ]
    memory = opened()
    digests = {
        path.stem: consolidate(memory, path).outcomes[0].digest for path in (paths[::-1] if fork_first else paths)
    }
    assert sorted(stored(memory)) == sorted(shared + own)
    assert GOAL not in digests["fork"].read_text()


def test_a_resumed_claude_session_s_copied_records_are_stored_once(opened, tmp_path):
    memory, talk = opened(), [GOAL, "Yes", "Carry on with paging.", "Done"]
    consolidate(memory, t.write(tmp_path / "a.jsonl", t.claude_code(talk[:2], "a")))
    consolidate(memory, t.write(tmp_path / "b.jsonl", t.claude_code(talk, "b")))
    assert stored(memory) == talk


def test_a_reset_added_to_a_transcript_takes_its_earlier_turns_away(opened, session, home):
    memory, path = opened(), session([GOAL, "Yes"])
    consolidate(memory, path)
    with path.open("a") as file:
        file.write(
            t.as_lines(
                [
                    {"type": "reset_boundary", "id": "e2", "parentId": "e1"},
                    t.pi_entry(3, "user", "We must rename the billing tables."),
                ]
            )
        )
    consolidate(memory, path)
    assert ("export" in written(home, "**/*.md"), stored(memory)) == (False, ["We must rename the billing tables."])
