"""What is left in the real server's database after a forget, with extraction and observations on."""

import uuid

import pytest

from afterword import Item, UnavailableError
from afterword.backends.hindsight import client

from support.endpoint import refusal
from support.helpers import eventually, prompts_of, say
from support.hindsight_documents import extracted_facts, omp_item


@pytest.fixture
def word():
    """No other test has put it in the database."""
    return f"zq{uuid.uuid4().hex[:8].translate(str.maketrans('0123456789', 'ghijklmnop'))}"


@pytest.fixture
def user_bank(server, bank):
    server.extract_facts(f"{bank}::ana", observations=True)
    yield f"{bank}::ana"
    server.model.answer = extracted_facts


@pytest.fixture
def ana(server, machine, user_bank):
    return machine(server).for_user("ana")


def traces(server, bank, word):
    eventually(lambda: server.is_idle(bank))
    return server.tables_holding(word)


def add_model(server, bank, query):
    body = {"id": "profile", "name": "Profile", "source_query": query, "max_tokens": 512}
    server.request("POST", f"{bank}/mental-models", json=body)
    eventually(lambda: server.is_idle(bank))
    server.request("POST", f"{bank}/mental-models/profile/refresh")
    eventually(lambda: server.is_idle(bank))


@pytest.mark.parametrize(
    "forget",
    [lambda user: user.forget(user.list()[0].id), lambda user: user.forget(session="s"), lambda user: user.erase()],
    ids=["id", "session", "erase"],
)
def test_no_table_has_what_was_forgotten(server, user_bank, ana, word, forget):
    say(ana, "s", f"My safe opens with the phrase {word}.", "My safe stands in the cellar.", reply="ok")
    say(ana, "t", "My bicycle stands beside the safe.", reply="ok")
    eventually(lambda: server.is_idle(user_bank))
    assert any(each["fact_type"] == "observation" and word in each["text"] for each in server.facts(user_bank))
    add_model(server, user_bank, "What opens my safe?")
    assert {"documents", "memory_units", "mental_models"} <= set(traces(server, user_bank, word))
    forget(ana)
    assert traces(server, user_bank, word) == []


def test_a_mental_model_keeps_its_definition_through_a_forget_that_is_interrupted(
    server, user_bank, ana, word, monkeypatch
):
    say(ana, "s", f"My safe opens with the phrase {word}.", reply="ok")
    add_model(server, user_bank, "What opens my safe?")
    send = client.Client._send

    def fail_to_create(self, method, route, **options):
        if method == "POST" and route.endswith("/mental-models"):
            raise UnavailableError("Down.")
        return send(self, method, route, **options)

    with monkeypatch.context() as outage:
        outage.setattr(client.Client, "_send", fail_to_create)
        ana.forget(session="s")
        assert server.request("GET", f"{user_bank}/mental-models")["items"] == []
    ana.flush()
    model = server.request("GET", f"{user_bank}/mental-models/profile")
    assert (model["name"], model["source_query"], model["max_tokens"]) == ("Profile", "What opens my safe?", 512)


def test_a_mental_model_that_cites_nothing_forgotten_is_left_alone(server, user_bank, ana):
    say(ana, "s", "My safe stands in the cellar.", reply="ok")
    add_model(server, user_bank, "Where is my safe?")
    before = server.request("GET", f"{user_bank}/mental-models/profile")
    id = ana.retain("Wants invoices by post.")
    ana.flush()
    ana.forget(id)
    assert server.request("GET", f"{user_bank}/mental-models/profile")["created_at"] == before["created_at"]


def test_the_record_of_a_write_that_failed_goes_too(server, user_bank, ana, word):
    server.model.answer = lambda prompt: (
        refusal(403, "Your input was flagged.") if word in prompt else extracted_facts(prompt)
    )
    (id,) = ana.retain_many([Item(f"The phrase is {word}.", "user", session="s")])
    ana.flush()
    assert traces(server, user_bank, word) == ["async_operations"]
    ana.forget(id)
    assert traces(server, user_bank, word) == []


def test_the_record_of_another_client_s_write_goes_with_its_document_only(server, bank, machine, word):
    for session, text in (("doomed", f"The phrase is {word}."), ("kept", f"The other is kept{word[2:]}.")):
        server.request("POST", f"{bank}/memories", json={"items": [omp_item(text, "shop", session)], "async": True})
    assert "async_operations" in traces(server, bank, word)
    memory = machine(server)
    memory.forget(session="doomed")
    assert traces(server, bank, word) == []
    assert "async_operations" in server.tables_holding(f"kept{word[2:]}")
    assert len(prompts_of(memory)) == 1


def test_nothing_of_an_erased_user_s_id_is_left(server, machine, word):
    user = machine(server).for_user(word)
    say(user, "s", "I like tea.")
    user.forget(user.list()[0].id)
    user.erase()
    assert server.tables_holding(word) == []
