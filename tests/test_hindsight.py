import json
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import quote

import httpx
import pytest

from afterword import BackendError, ConfigError, Item, RejectedError, UnavailableError
from afterword._text.strings import estimate_tokens
from afterword.backends.hindsight import client

from support import transcripts as t
from support.fake_hindsight import TOKEN
from support.helpers import cli, consolidate, eventually, files_holding, found, stored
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
    ],
)
def test_banks_and_scoping(fake, opened, configure, settings, name, tagged):
    configure(f"hindsight: {settings}")
    memory = opened("hindsight")
    keep(memory, NOMAD)
    memory.recall("deploy")
    (item,) = fake.banks[name].values()
    assert bool(item["tags"]) == tagged
    assert fake.bodies("recall")[0].get("tags", []) == item["tags"]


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
    assert next(iter(fake.banks["bot::api"].values()))["context"] == "mine, said by user, in session s"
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


@pytest.mark.parametrize(("mode", "session_tags"), [("full-session", 60), ("last-turn", 0), ("chunked", 0)])
def test_every_retain_mode_sends_each_turn_once_in_requests_of_constant_size(
    fake, opened, monkeypatch, mode, session_tags
):
    monkeypatch.setenv("HINDSIGHT_RETAIN_MODE", mode)
    memory = opened("hindsight")
    session = memory.session("s")
    for number in range(30):
        session.after_turn("yes", f"Answer {number:02}")
        if number % 3 == 2:
            memory.flush()
    bodies = fake.bodies("/memories")
    assert fake.texts() == [text for number in range(30) for text in ("yes", f"Answer {number:02}")]
    assert len({len(json.dumps(body)) for body in bodies}) == 1
    assert json.dumps(bodies).count('"session:s"') == session_tags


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
    assert len(fake.requests) == 1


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
    eventually(lambda: memory._runtime.outbox.backlogs()[0].retry_at)
    assert files_holding(home, TOKEN) == []
    fake.come_up()
    eventually(lambda: memory.status().last_success)

    outbox, destination, pauses = memory._runtime.outbox, memory._runtime.handle.destination, []
    for _ in range(6):
        outbox.back_off(destination, "down", retry_after=None, needs_fix=False)
        pauses.append(memory._runtime.database.value("SELECT retry_at - last_error_at FROM destinations"))
    shares = [pause / 2**attempt for attempt, pause in enumerate(pauses)]
    assert min(shares) > 0.7
    assert max(shares) < 1.201
    assert max(shares) - min(shares) > 0.001, "the pauses have no jitter"


def test_a_reply_that_arrives_byte_by_byte_cannot_outlast_the_timeout(fake, opened, monkeypatch):
    monkeypatch.setenv("HINDSIGHT_RECALL_TIMEOUT_MS", "100")
    fake.fault = lambda request: httpx.Response(200, content=iter(lambda: time.sleep(0.01) or b" ", None))
    with pytest.raises(UnavailableError, match="did not answer"):
        opened("hindsight").recall("deploy")
