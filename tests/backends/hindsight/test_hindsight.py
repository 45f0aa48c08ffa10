import json
import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import partial
from urllib.parse import quote

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword import BackendError, ConfigError, Item, Memory, Record, RejectedError, UnavailableError
from afterword._engine.delivery import Deliverer
from afterword._engine.destinations import Destination
from afterword._records import Selector
from afterword._text.strings import estimate_tokens
from afterword.backends.hindsight import client

from support import transcripts as t
from support.fake_hindsight import TOKEN, URL
from support.helpers import backend_of, cli, consolidate, eventually, files_holding, found, stored
from support.scripted_model import ScriptedModel

NOMAD = "We deploy with Nomad."


def keep(memory, *texts):
    ids = memory.retain_many(map(Item, texts))
    memory.flush()
    return ids


# Against the real server.


@pytest.mark.parametrize("name", ["with space", "Память", "a%2Fb?c#d", "x::y"])
def test_an_odd_bank_id_is_encoded_once(server, bank, opened, configure, name):
    configure(server.config(f'"{bank} {name}"'))
    keep(opened("hindsight"), NOMAD)
    assert server.texts(quote(f"{bank} {name}", safe="")) == [NOMAD]


def test_a_wrong_key_fails_at_once_and_loses_nothing(server, bank, opened, configure):
    configure(server.config(bank, apiToken="wrong-key-1234"))
    memory = opened("hindsight")
    with pytest.raises(UnavailableError, match=r"401.*HINDSIGHT_API_TOKEN"):
        keep(memory, NOMAD)
    assert "401" in cli("--backend", "hindsight", "doctor", code=1).stdout
    configure(server.config(bank))
    memory.session().command("/memory sync")
    assert server.texts(bank) == [NOMAD]


def test_the_owner_s_mission_is_left_alone_unless_one_is_set(server, bank, opened, configure):
    def missions():
        config = server.request("GET", f"{bank}/config")["config"]
        return config["reflect_mission"], config["retain_mission"]

    server.request("PUT", bank, json={"reflect_mission": "The owner's"})
    configure(server.config(bank, retainMission="Keep decisions"))
    keep(opened("hindsight"), NOMAD)
    assert missions() == ("The owner's", "Keep decisions")
    configure(server.config(bank, bankMission="Ours"))
    keep(opened("hindsight"), NOMAD)
    assert missions() == ("Ours", "Keep decisions")


def test_mental_models_are_in_the_briefing(server, bank, opened, configure):
    configure(server.config(bank))
    memory = opened("hindsight")
    keep(memory, NOMAD)
    server.request("POST", f"{bank}/mental-models", json={"name": "Conventions", "source_query": "How do we deploy?"})
    eventually(lambda: "### Conventions\nmock response" in memory.session().before_turn("").system_prompt)


def test_a_note_is_recorded_shared_replaced_and_forgotten(server, bank, opened, configure, home):
    configure(server.config(bank))
    memory = opened("hindsight")
    old = memory.retain(NOMAD)
    memory.flush()
    memory.recall("How do we deploy?")  # The first search loads the server's models, and would miss a turn's deadline.
    assert "Nomad" in memory.session("s").context_for("How do we deploy?")
    assert (old,) in [each.ids for each in memory.injections("s")]
    assert NOMAD in memory.share(old).read_text()
    assert [(line.heading, line.is_shown) for line in memory.briefing_lines()] == [("Team notes", True)]
    new = memory.retain("We deploy with Dokku.", replaces=old)
    assert {(each.kind, each.id) for each in memory.changes()} == {
        ("learned", old),
        ("learned", new),
        ("replaced", old),
    }
    memory.forget(old)
    assert memory.injections("s") == files_holding(home, "Nomad") == []
    assert [(each.kind, each.id) for each in memory.changes()] == [("dropped", old), ("learned", new)]


def test_export_pages_and_takes_other_clients_documents_with_any_id(server, bank, opened, configure, monkeypatch):
    monkeypatch.setattr(client, "_PAGE", 3)
    configure(server.config(bank))
    memory = opened("hindsight")
    texts = [f"Fact number {number}." for number in range(7)]
    keep(memory, *texts)
    theirs = [{"content": f"Theirs, as {name}", "document_id": name} for name in ("..", "a/b c")]
    server.request("POST", f"{bank}/memories", json={"items": theirs})
    assert sorted(stored(memory)) == [*texts, "Theirs, as ..", "Theirs, as a/b c"]
    assert memory.forget("..") == 1
    assert len(stored(memory)) == 8
    assert memory.forget(project=True) == 7
    assert stored(memory) == ["Theirs, as a/b c"]


@pytest.mark.parametrize(("kind", "left"), [("turn", ["Yes"]), ("decision", ["Tidy the scripts. …", "Yes"])])
def test_a_forget_reaches_the_notes_and_messages_that_were_carried(
    server, bank, opened, configure, session_file, kind, left
):
    configure(server.config(bank))
    memory = opened(model=ScriptedModel(("decision", "The deploy tool is Nomad.", "we deploy with Nomad")))
    memory.consolidate(session_file(["Tidy the scripts. From here on we deploy with Nomad.", "Yes"]), one_project=True)
    id = memory.list(kind=kind)[0].id
    memory.switch("hindsight", carry=True)
    memory.flush()
    assert "The deploy tool is Nomad." in server.texts(bank)
    memory.forget(id)
    assert sorted(server.texts(bank)) == left


def test_clones_of_one_repository_share_memory(server, bank, opened, configure, tmp_path):
    configure(server.config(bank))
    for folder, url in (("one", "git@example.com:acme/api.git"), ("two", "https://me:pw@example.com/acme/api")):
        (tmp_path / folder / ".git").mkdir(parents=True)
        (tmp_path / folder / ".git/config").write_text(f'[remote "origin"]\n\turl = {url}\n')
    keep(opened("hindsight", cwd=tmp_path / "one"), NOMAD)
    assert found(opened("hindsight", cwd=tmp_path / "two"), "deploy Nomad") == [NOMAD]


def test_a_note_said_again_in_another_session_is_one_document(server, bank, opened, configure):
    configure(server.config(bank))
    memory = opened("hindsight")
    for name in ("a", "b"):
        memory.session(name).call_tool("retain", {"text": NOMAD})
        memory.flush()
    assert server.texts(bank) == [NOMAD]


# Against the fake server, which records requests and produces faults.


@pytest.mark.parametrize(
    ("settings", "name", "tagged"),
    [
        ("{}", "afterword", True),
        ("{scoping: global, bankId: team}", "team", False),
        ("{scoping: per-project, bankIdPrefix: acme}", "acme-afterword-api", True),
        ("{dynamicBankId: true, agentName: codex, bankId: unused}", "codex::api", True),
        ("{shareWith: omp}", "omp", True),
        ("{shareWith: omp, bankId: team, scoping: global}", "team", False),
        ("{shareWith: omp, scoping: per-project}", "omp-api", True),
        ("{shareWith: omp, dynamicBankId: true, agentName: bot}", "bot-api", True),
        ("{shareWith: coding-agent}", "coding-agent::api", True),
    ],
)
def test_banks_and_scoping(fake, opened, configure, settings, name, tagged):
    configure(f"hindsight: {settings}")
    memory = opened("hindsight")
    keep(memory, NOMAD)
    (item,) = fake.banks[name].values()
    assert bool(item["tags"]) == tagged


@pytest.mark.parametrize("name", ["a/b", "..", ".", "_hidden", "я" * 100])
def test_a_bank_id_that_could_be_another_route_is_refused(opened, monkeypatch, name):
    monkeypatch.setenv("HINDSIGHT_BANK_ID", name)
    with pytest.raises(ConfigError, match="HINDSIGHT_BANK_ID: the bank id"):
        opened("hindsight")


def test_variables_win_over_settings_and_reach_the_wire(fake, opened, configure, monkeypatch, capsys):
    overridden = "apiUrl: 'http://127.0.0.1:1', apiToken: other, bankId: x, recallBudget: low"
    configure(f"hindsight: {{{overridden}, recallTypes: [observation], retainContext: mine}}")
    variables = {
        "DYNAMIC_BANK_ID": "1",
        "AGENT_NAME": "bot",
        "RECALL_BUDGET": "HIGH",
        "RECALL_MAX_TOKENS": "77",
        "DEBUG": "on",
        "RETAIN_EVERY_N_TURNS": "1",
        "RECALL_MAX_QUERY_CHARS": "21",
        "RECALL_CONTEXT_TURNS": "1",
        "AUTO_RECALL": "yes",
        "RECALL_TIMEOUT_MS": "1100",
        "RETAIN_TIMEOUT_MS": "1200",
        "REFLECT_TIMEOUT_MS": "1300",
        "REQUEST_TIMEOUT_MS": "1400",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"HINDSIGHT_{name}", value)
    memory = opened("hindsight")
    session = memory.session("s")
    session.before_turn("a" * 50)
    session.after_turn("Question", "Answer")
    eventually(lambda: not memory.status().queued)
    memory.reflect("Why?")
    (body,) = fake.bodies("recall")
    assert body["budget"] == "high"
    assert body["max_tokens"] == 77
    assert len(body["query"]) == 21
    assert body["types"] == ["observation"]
    assert next(iter(fake.banks["bot::api"].values()))["context"].startswith("mine, ")
    timeouts = {request.url.path.rpartition("/")[2]: request.extensions["timeout"]["read"] for request in fake.requests}
    assert timeouts["recall"] == 1.1
    assert timeouts["memories"] == 1.2
    assert timeouts["reflect"] == 1.3
    assert timeouts["op"] == 1.4
    assert {(request.url.port, request.headers["Authorization"]) for request in fake.requests} == {
        (9, f"Bearer {TOKEN}")
    }
    assert "memories/recall → 200" in capsys.readouterr().err


def test_which_mental_models_are_shown(fake, opened, configure):
    fake.mental_models = [
        {"name": "Ours", "content": "word " * 99},
        {"name": "Theirs", "content": "x", "tags": ["project:web"]},
    ]
    configure("hindsight.mentalModelMaxRenderChars: 50")
    prompt = opened("hindsight").session().before_turn("").system_prompt
    assert "Theirs" not in prompt
    assert "### Ours\nword" in prompt
    assert prompt.count("word ") < 10
    configure("hindsight.mentalModelsEnabled: false")
    assert opened("hindsight").session().before_turn("").system_prompt == ""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full-session", "last-turn", "chunked"])
def test_every_retain_mode_stores_each_turn_once_and_its_requests_do_not_grow(fake, opened, monkeypatch, mode):
    monkeypatch.setenv("HINDSIGHT_RETAIN_MODE", mode)
    memory = opened("hindsight")
    session = memory.session("s")
    for number in range(54):
        session.after_turn("yes", f"Answer {number:02}")
        if number % 3 == 2:
            memory.flush()
    sizes = [len(json.dumps(body)) for body in fake.bodies("/memories")]
    assert fake.texts() == [text for number in range(54) for text in ("yes", f"Answer {number:02}")]
    assert sum(sizes[-6:]) < 1.02 * sum(sizes[3:9])


def test_an_event_keeps_its_own_time_and_offset(fake, opened, tmp_path):
    memory = opened("hindsight")
    memory.retain_many([Item("Dinner", at=datetime(2023, 5, 8, 19, 17, tzinfo=timezone(timedelta(hours=8))))])
    consolidate(memory, t.write(tmp_path / "s.jsonl", t.pi(["From a transcript"])))
    assert [item["timestamp"] for item in fake.banks["afterword"].values()] == [
        "2023-05-08T19:17:00+08:00",
        t.START.isoformat(),
    ]


def test_a_long_query_keeps_both_ends_within_the_server_s_limit(fake, opened):
    opened("hindsight").recall("start " + "東京" * 2000 + " end")
    query = fake.bodies("recall")[0]["query"]
    assert query[:5] == "start"
    assert query[-3:] == "end"
    assert estimate_tokens(query) <= 500


def _raise(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: _raise(httpx.ReadTimeout("slow")), UnavailableError, "did not answer within 30 s"),
        (lambda: _raise(httpx.ConnectError("refused")), UnavailableError, "cannot be reached"),
        (lambda: httpx.Response(401, json={"detail": f"bad key {TOKEN}"}), UnavailableError, "HINDSIGHT_API_TOKEN"),
        (lambda: httpx.Response(404, json={"detail": "Not Found"}), UnavailableError, "hindsight.apiUrl"),
        (
            lambda: httpx.Response(422, json={"detail": [{"msg": "too odd", "input": "echoed"}]}),
            RejectedError,
            r"422 \(too odd\)\.$",
        ),
        (lambda: httpx.Response(429), UnavailableError, "429"),
        (lambda: httpx.Response(502, text="<html>"), UnavailableError, "502"),
        (lambda: httpx.Response(200, text="<html>"), UnavailableError, "not a JSON object"),
        (lambda: httpx.Response(200, text="[" * 200_000), UnavailableError, "not a JSON object"),
        (lambda: httpx.Response(200, content=iter(lambda: b"x" * 2**20, None)), UnavailableError, "reply of over"),
        (lambda: httpx.Response(200, json={"results": [{}]}), BackendError, "hindsight backend failed"),
        (
            lambda: httpx.Response(307, headers={"Location": "http://127.0.0.1:10/"}),
            UnavailableError,
            "redirects are not followed",
        ),
    ],
)
def test_a_fault_is_a_typed_error_without_the_token(fake, opened, fault, error, message):
    fake.fault = lambda request: fault()
    with pytest.raises(error, match=message) as caught:
        opened("hindsight").recall("deploy")
    assert TOKEN not in repr(caught.value) + repr(caught.value.__cause__)
    assert len({request.url for request in fake.requests}) == len(fake.requests), "a request was tried again"


def test_a_refused_item_is_set_aside_and_shown_and_the_rest_go_on(fake, opened):
    fake.fault = lambda request: b"poison" in request.content and httpx.Response(422, json={"detail": "no thanks"})
    memory = opened("hindsight")
    ids = keep(memory, "One", "poison", "Two", "Three")
    (refusal,) = memory.status().set_aside
    assert fake.texts() == ["One", "Two", "Three"]
    assert refusal.startswith(ids[1])
    assert "no thanks" in refusal
    fake.come_up()
    memory.session().command("/memory sync")
    assert fake.texts()[-1] == "poison"
    assert memory.status().set_aside == []


def test_flush_waits_for_the_operation_and_a_failed_one_is_shown(fake, opened):
    states = ["pending", "processing", "failed"]
    fake.fault = lambda request: (
        "operations/" in request.url.path
        and httpx.Response(200, json={"status": states.pop(0), "error_message": "no LLM"})
    )
    memory = opened("hindsight")
    keep(memory, NOMAD)
    assert states == []
    assert "no LLM" in memory.status().set_aside[0]


@pytest.mark.slow
def test_a_slow_operation_is_awaited_again_and_not_sent_again(fake, opened, monkeypatch):
    monkeypatch.setenv("HINDSIGHT_RETAIN_TIMEOUT_MS", "50")
    fake.fault = lambda request: (
        "operations/" in request.url.path and len(fake.requests) < 9 and httpx.Response(200, json={"status": "pending"})
    )
    keep(opened("hindsight"), NOMAD)
    assert len(fake.bodies("/memories")) == 1


def test_retry_after_is_honoured_even_by_flush(fake, opened):
    fake.fault = lambda request: httpx.Response(503, headers={"Retry-After": "120"})
    memory = opened("hindsight")
    for _ in range(2):
        with pytest.raises(UnavailableError, match=r"503.*Still queued, and safe: 1 write"):
            keep(memory, NOMAD)
    assert len(fake.requests) == 1


@pytest.mark.slow
def test_retries_back_off_with_jitter_and_resume_automatically(fake, opened, home):
    fake.go_down()
    memory = opened("hindsight")
    memory.retain(NOMAD)
    eventually(lambda: memory._engine.store.jobs.backlogs()[0].retry_at)
    assert files_holding(home, TOKEN) == []
    fake.come_up()
    eventually(lambda: memory.status().last_success)

    store, destination, pauses = memory._engine.store, memory._engine.handle(memory.scope).destination, []
    for _ in range(6):
        store.destinations.back_off(destination, "down", retry_after=None, needs_fix=False)
        pauses.append(memory._engine.store.db.value("SELECT retry_at - last_error_at FROM destinations"))
    shares = [pause / 2**attempt for attempt, pause in enumerate(pauses)]
    assert min(shares) > 0.7
    assert max(shares) < 1.201
    assert max(shares) - min(shares) > 0.001, "the pauses have no jitter"


def test_a_reply_that_arrives_byte_by_byte_cannot_outlast_the_timeout(fake, opened, monkeypatch):
    monkeypatch.setenv("HINDSIGHT_RECALL_TIMEOUT_MS", "100")
    fake.fault = lambda request: httpx.Response(200, content=iter(lambda: time.sleep(0.01) or b" ", None))
    with pytest.raises(UnavailableError, match="did not answer"):
        opened("hindsight").recall("deploy")


@pytest.mark.parametrize("reply", [{"success": False}, {}])
def test_a_write_that_the_server_does_not_confirm_is_kept(fake, opened, reply):
    fake.fault = lambda request: request.url.path.endswith("/memories") and httpx.Response(200, json=reply)
    memory = opened("hindsight", background=False)
    memory.retain(NOMAD)
    with pytest.raises(UnavailableError, match=r"did not confirm.*Still queued, and safe: 1 write"):
        memory.deliver()
    fake.come_up()
    memory.flush()
    assert fake.texts() == [NOMAD]


@pytest.mark.parametrize(
    "refusal",
    [httpx.Response(404, json={"detail": "Bank configuration API is disabled. Set it."}), httpx.Response(403)],
    ids=["disabled", "forbidden"],
)
def test_a_note_is_stored_without_the_strategy_if_the_bank_s_settings_cannot_be_changed(fake, opened, refusal):
    fake.fault = lambda request: request.method == "PATCH" and refusal
    keep(opened("hindsight"), NOMAD)
    (item,) = fake.banks["afterword"].values()
    assert item["content"] == NOMAD
    assert "strategy" not in item


def test_strategies_that_cannot_be_read_are_not_overwritten(fake, opened):
    fake.fault = lambda request: request.method == "GET" and "config" in request.url.path and httpx.Response(403)
    keep(opened("hindsight"), NOMAD)
    assert fake.texts() == [NOMAD]
    assert fake.bodies("config") == []


@pytest.mark.parametrize("by_the_worker", [False, True])
def test_an_observation_s_id_is_explained(fake, opened, monkeypatch, by_the_worker):
    memory = opened("hindsight")
    (note,) = keep(memory, NOMAD)
    run_removals = Deliverer.run_removals

    def after_the_worker(deliverer, handle, wait):
        memory._engine.runner.wake(handle.destination)
        eventually(lambda: not memory.status().queued)
        run_removals(deliverer, handle, wait)

    if by_the_worker:
        monkeypatch.setattr(Deliverer, "run_removals", after_the_worker)
    observation, source = "11111111-2222-3333-4444-555555555555", "66666666-2222-3333-4444-555555555555"
    facts = {
        observation: {"type": "observation", "document_id": None, "source_memory_ids": [source]},
        source: {"type": "world", "document_id": next(iter(fake.banks["afterword"]))},
    }
    fake.fault = lambda request: (
        (fact := facts.get(request.url.path.rpartition("/")[2])) and httpx.Response(200, json=fact)
    )
    with pytest.raises(RejectedError, match=f"is an observation.*forget those: {note}"):
        memory.forget(observation)
    assert stored(memory) == [NOMAD]


def test_a_backfill_is_estimated_while_the_server_is_down(fake, opened, session_file):
    fake.go_down()
    estimates = []
    opened("hindsight").consolidate(session_file(["Question", "Answer"]), one_project=True, approve=estimates.append)
    assert [estimate.calls for estimate in estimates] == [1]


def test_a_page_fetches_only_its_own_documents(fake, opened):
    memory = opened("hindsight")
    keep(memory, *(f"Fact {number}" for number in range(30)))
    fake.requests.clear()
    assert [entry.text for entry in memory.list(offset=10, limit=2)] == ["Fact 10", "Fact 11"]
    assert len([request for request in fake.requests if "/documents/" in request.url.path]) == 2


def test_a_forget_that_is_interrupted_loses_no_neighbour_and_is_finished_later(fake, opened):
    memory = opened("hindsight", background=False)
    ids = memory.retain_many(Item(text, "Ana", session="s") for text in ("One", "Two", "Three"))
    memory.flush()
    fake.fault = lambda request: request.method == "DELETE" and httpx.Response(500)
    memory.forget(ids[1])
    assert "Two" in fake.texts()
    fake.come_up()
    memory.flush()
    assert fake.texts() == ["One", "Three"]


def test_a_write_that_the_release_queued_is_delivered(fake, opened, configure):
    memory = opened("hindsight", background=False)
    released = Destination.of("hindsight", {"url": URL, "id": "afterword", "tagged": True}, memory.scope)
    assert memory._engine.handle(memory.scope).destination.key == released.key
    memory._engine.store.jobs.add_writes(released, [Record(id="a", text=NOMAD, at=t.START, kind="turn", session="s")])
    configure("hindsight.bankId: another")
    memory.flush()
    assert fake.texts("afterword") == [NOMAD]


_SAID = [
    Record(id=f"m{n}", text=f"Remark {n}. " + "word " * 150 * (n % 3) + "end", at=t.START + timedelta(seconds=n))
    for n in range(10)
]
_STEP = st.tuples(
    st.sampled_from(["send", "reword", "forget"]),
    st.lists(st.sampled_from(_SAID), min_size=1, max_size=6),
    st.integers(0, 12),  # the request at which the server goes down
)


@pytest.mark.slow
@given(st.sampled_from(["full-session", "last-turn"]), st.lists(_STEP, max_size=6))
def test_any_batches_with_any_interruptions_leave_each_message_once(fake, configure, mode, steps):
    configure(f"hindsight.retainMode: {mode}")
    fake.banks.clear()
    expected = {}
    with Memory.open(backend="hindsight", background=False) as memory:
        backend = backend_of(memory)
        for number, (action, batch, failing) in enumerate(steps):
            records = [replace(each, kind="turn", speaker="Ana", session="s") for each in batch]
            if action == "forget":
                expected.pop(records[0].id, None)
                call = partial(backend.forget, Selector(id=records[0].id))
            else:
                version = f" version-{number}" if action == "reword" else ""
                records = [replace(each, text=f"{each.text}{version} of-{each.id}") for each in records]
                expected |= {each.id: each for each in records}
                call = partial(backend.retain, records)
            limit = len(fake.requests) + failing
            fake.fault = lambda request, limit=limit: len(fake.requests) > limit and httpx.Response(500)
            with suppress(UnavailableError):
                call()
            fake.come_up()
            call()
        assert list(backend.export()) == sorted(expected.values(), key=lambda record: record.at)
    assert sorted(fake.texts()) == sorted(record.text for record in expected.values())
    endings = set(re.findall(r"end(?: version-\d)? of-m\d", json.dumps(fake.banks)))
    assert endings == {record.text[record.text.rindex("end") :] for record in expected.values()}


def test_what_another_machine_adds_to_a_part_during_a_forget_is_not_lost(fake, opened, tmp_path):
    one, two, three = (replace(each, text=each.id, kind="turn", speaker="Ana", session="s") for each in _SAID[:3])
    writer, forgetter = (backend_of(opened("hindsight", home=tmp_path / name)) for name in "ab")
    writer.retain([one, two])

    def add_meanwhile(request):
        if request.method == "POST":
            fake.come_up()
            writer.retain([three])

    fake.fault = add_meanwhile
    forgetter.forget(Selector(id=one.id))
    assert fake.texts() == [two.text, three.text]


def test_forgetting_a_fact_s_part_reaches_the_copies_of_its_messages_in_local(fake, opened):
    memory = opened()
    memory.session("s").after_turn("Shall we use Nomad?", "Yes.")
    memory.session("t").after_turn("Another session.", "")
    memory.switch("hindsight", carry=True)
    memory.flush()
    (part,) = {each.group_id for each in backend_of(memory)._store.visible() if each.session == "s"}
    assert memory.forget(part) == 2
    assert stored(opened()) == ["Another session."]
