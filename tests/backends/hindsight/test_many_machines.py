"""Instances of one service, each with a disk of its own, against the real server."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from afterword import Item, RejectedError, UnavailableError
from afterword.backends.hindsight import backend, client, operations, writer

from support import ROOT
from support.endpoint import refusal
from support.helpers import eventually, files_holding, found, prompts_of, say
from support.hindsight_documents import extracted_facts, omp_item

NUTS, DOG, PHONE = "I'm allergic to nuts.", "My dog is called Rex.", "My phone is 555 0101."


@pytest.fixture
def a(server, machine):
    return machine(server).for_user("ana")


@pytest.fixture
def b(server, machine):
    return machine(server).for_user("ana")


@pytest.fixture
def offline(server, machine):
    """An instance whose writes wait until it is flushed."""
    return machine(server, background=False).for_user("ana")


def id_of(memory, text):
    return next(entry.id for entry in memory.list() if entry.text == text)


def home_of(memory):
    return memory._engine.home


# Writing and reading


@pytest.mark.parametrize("is_extracting", [False, True])
def test_a_conversation_over_two_instances_is_whole_and_in_order(server, bank, a, b, is_extracting):
    if is_extracting:
        server.extract_facts(f"{bank}::ana", observations=True)
    turns = [(a, "Cancel order 1", "Sure?"), (b, "yes", "Done."), (b, "Cancel order 2", "Sure?"), (a, "yes", "Done.")]
    for instance, prompt, reply in turns:
        instance.session("c").before_turn(prompt)
        instance.session("c").after_turn(prompt, reply)
    a.flush(), b.flush()
    assert [entry.text for entry in b.list()] == [text for _, *texts in turns for text in texts]


def test_a_turn_of_an_open_conversation_reaches_the_other_instance_unasked(a, b):
    a.session("open").after_turn(NUTS, "Noted.")
    eventually(lambda: found(b, "nuts") == [NUTS])


@pytest.fixture
def model(server, bank):
    server.extract_facts(f"{bank}::ana", observations=True)
    server.model.prompts.clear()
    yield server.model
    server.model.answer = extracted_facts


def turn(instance, prompt, reply="ok", session="c", **options):
    """One request to an instance, whose turn is on the server when this returns."""
    conversation = instance.session(session)
    conversation.before_turn(prompt)
    conversation.after_turn(prompt, reply, **options)
    eventually(lambda: not instance.status().queued)


def test_turns_are_on_the_server_at_once_and_three_share_a_model_call_whoever_served_them(server, bank, a, b, model):
    turn(a, DOG)
    turn(b, PHONE)
    assert (model.prompts, server.facts(f"{bank}::ana")) == ([], [])
    assert found(b, "What is my dog called?") == [DOG]
    turn(a, NUTS)
    (prompt,) = model.prompts
    assert f"[user]: {DOG}\n[assistant]: ok\n[user]: {PHONE}\n[assistant]: ok\n[user]: {NUTS}" in prompt
    assert len(server.documents(f"{bank}::ana")) == 1


def test_held_turns_are_in_the_briefing_and_are_forgotten_with_no_model_call(server, bank, a, b, model):
    turn(a, NUTS)
    turn(a, DOG)
    assert NUTS in b.briefing()
    assert b.forget(b.recall("dog")[0].id) == 1
    assert (server.texts(f"{bank}::ana"), model.prompts) == ([NUTS, "ok", "ok"], [])


def test_the_held_turns_of_an_instance_that_is_gone_are_extracted_with_the_user_s_next(b, offline, model, monkeypatch):
    offline.session("c").after_turn(DOG, "ok")
    offline.deliver()
    monkeypatch.setattr(writer, "_IDLE_SECONDS", 0)
    turn(b, PHONE, session="another")
    eventually(lambda: found(b, "dog")[0] == f"It was said: {DOG}")


def give_up_once_the_model_is_asked(monkeypatch, model):
    def polls(self, seconds):
        while not model.prompts:
            time.sleep(0.05)
            yield True

    monkeypatch.setattr(operations.Operations, "_polls", polls)


def test_an_extraction_of_another_session_that_was_given_up_on_is_seen_through(
    server, bank, machine, offline, model, monkeypatch
):
    offline.session("c").after_turn(DOG, "ok")
    offline.deliver()
    impatient, may_answer = machine(server, background=False).for_user("ana"), threading.Event()
    model.answer = lambda prompt: may_answer.wait(30) and extracted_facts(prompt)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(writer, "_IDLE_SECONDS", 0)
        give_up_once_the_model_is_asked(patch, model)
        impatient.session("another").after_turn(PHONE, "ok")
        impatient.deliver()
    may_answer.set()
    eventually(lambda: server.is_idle(f"{bank}::ana"))
    impatient.flush()
    assert server.texts(f"{bank}::ana") == [DOG, PHONE, "ok", "ok"]


def test_an_extraction_whose_instance_is_gone_leaves_no_second_copy(
    server, bank, machine, a, offline, model, monkeypatch
):
    def pending():
        return server.request("GET", f"{bank}/directives?active_only=false&tags=afterword:pending")["items"]

    offline.session("c").after_turn(NUTS, "ok")
    offline.deliver()
    offline.flush()
    assert pending() == []
    offline.session("c").after_turn(DOG, "ok")
    offline.deliver()
    may_answer = threading.Event()
    model.prompts.clear()
    model.answer = lambda prompt: may_answer.wait(30) and extracted_facts(prompt)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        give_up_once_the_model_is_asked(patch, model)
        offline.deliver(retry=True)
    may_answer.set()
    eventually(lambda: server.is_idle(f"{bank}::ana"))
    assert [server.texts(f"{bank}::ana").count(text) for text in (NUTS, DOG)] == [2, 2]
    monkeypatch.setattr(backend, "_ABANDONED_SECONDS", -5)
    machine(server).maintain()
    assert (server.texts(f"{bank}::ana"), pending(), len(model.prompts)) == ([NUTS, DOG, "ok", "ok"], [], 1)


def test_a_write_that_lands_after_a_forget_is_swept_though_its_instance_is_gone(
    server, bank, machine, a, offline, model, monkeypatch
):
    may_answer = threading.Event()
    model.answer = lambda prompt: may_answer.wait(30) and extracted_facts(prompt)
    with offline.session("s") as session:
        session.after_turn("My locker is zq4711z.", "ok")
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        give_up_once_the_model_is_asked(patch, model)
        offline.flush(2)
    monkeypatch.setattr(operations, "_OTHERS_SECONDS", 0)
    a.forget(session="s")
    monkeypatch.setattr(backend, "_ABANDONED_SECONDS", 0)
    machine(server).maintain()
    may_answer.set()
    eventually(lambda: server.is_idle(f"{bank}::ana"))
    assert server.tables_holding("zq4711z") and found(a, "locker") == []
    machine(server).maintain()
    assert server.tables_holding("zq4711z") == []


def test_a_forget_succeeds_though_another_instance_has_just_deleted_the_same_records(server, a, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(operations.Operations, "_delete", lambda *given: None)
        id = a.retain("My locker is zq4712z.")
        a.flush()
    delete = operations.Operations._delete
    monkeypatch.setattr(operations.Operations, "_delete", lambda *given: delete(*given) or delete(*given))
    assert a.forget(id) == 1
    assert (a.status().queued, server.tables_holding("zq4712z")) == (0, [])


def test_a_held_turn_that_the_model_refuses_is_kept_word_for_word(a, model):
    model.answer = lambda prompt: refusal(403, "Your input was flagged.")
    turn(a, DOG)
    a.flush()
    assert (found(a, "dog"), a.status().set_aside) == ([DOG], [])


def test_a_retry_on_another_instance_is_stored_once_and_a_real_repeat_twice(a, b, model):
    turn(a, "yes", "")
    turn(b, "yes", "Your ord", is_cut=True)
    turn(b, "yes", "Done.")
    turn(a, "yes", "Done again.")
    assert [entry.text for entry in b.list()] == ["yes", "Done.", "yes", "Done again."]


def test_a_secret_is_masked_whichever_instance_gets_its_answer_or_its_repeat(server, bank, a, b):
    turn(a, "I cannot log in.", "What is your password?")
    turn(b, "marmalade42", "Thank you. What is your order number?")
    turn(a, "AB77412", "I have reset marmalade42 for you.")
    assert "marmalade42" not in json.dumps(server.documents(f"{bank}::ana"))
    assert "AB77412" in prompts_of(a)


def test_two_instances_that_send_the_same_messages_at_once_store_them_once(server, bank, a, b):
    items = [Item(f"Remark {n}.", "user", datetime(2026, 3, 2, 9, n, tzinfo=UTC), "s") for n in range(6)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each, some: (each.retain_many(some), each.flush()), (a, b), (items[:4], items[2:])))
    assert server.texts(f"{bank}::ana") == [item.text for item in items]


def test_the_first_hit_is_the_message_that_matches(a):
    say(a, "s", NUTS, PHONE, DOG)
    assert found(a, "dog", limit=1) == [DOG]


def test_recall_goes_on_after_a_greeting(a):
    say(a, "earlier", DOG)
    session = a.session("later")
    first = session.before_turn("hi")
    session.after_turn("hi", "Hello!")
    second, third = (session.before_turn(prompt) for prompt in ("What is my dog called?", "And my dog's name?"))
    assert DOG in second.context
    assert (second.system_prompt, third.context) == (first.system_prompt, "")


def test_a_listing_skips_nothing_while_documents_are_deleted(server, bank, a, b, monkeypatch):
    texts = [f"Fact number {number}." for number in range(9)]
    for text in texts:
        a.retain(text)
        a.flush()
    monkeypatch.setattr(client, "_PAGE", 3)
    send = client.Client._send

    def delete_the_newest_after_the_first_page(self, method, route, **options):
        reply = send(self, method, route, **options)
        if route.endswith("/documents") and len(texts) == 9:
            texts.pop()
            server.request("DELETE", f"{bank}::ana/documents/{reply['items'][0]['id']}")
        return reply

    monkeypatch.setattr(client.Client, "_send", delete_the_newest_after_the_first_page)
    assert prompts_of(b) == texts


def test_an_item_that_the_bank_blocks_is_set_aside_and_not_counted_as_delivered(server, bank, a):
    policy = {"enabled": True, "rules": [{"on": "sensitive_data", "action": "block"}]}
    server.request("PATCH", f"{bank}::ana/config", json={"updates": {"memory_defense": policy}})
    ids = a.retain_many(map(Item, ["One.", "The part is number 123-45-6789.", "Two."]))
    a.flush()
    assert prompts_of(a) == ["One.", "Two."]
    assert [each.partition(":")[0] for each in a.status().set_aside] == [ids[1]]


# Corrections


def test_a_correction_holds_on_every_instance_until_it_is_undone(a, b):
    def current():
        seen = [[hit.text for hit in each.recall("Where do I live?") if not hit.superseded] for each in (a, b)]
        assert seen[0] == seen[1]
        return seen[0]

    berlin = a.retain("I live in Berlin.")
    lisbon = a.retain("I live in Lisbon.", replaces=berlin)
    a.flush()
    assert current() == ["I live in Lisbon."]
    assert "Berlin" not in b.briefing()
    b.retain("I live in Berlin.", replaces=lisbon)
    b.flush()
    assert current() == ["I live in Berlin."]
    a.forget(berlin)
    assert current() == ["I live in Lisbon."]


def test_a_correction_may_arrive_before_what_it_corrects(a, offline):
    a.retain("I live in Lisbon.", replaces=offline.retain("I live in Berlin."))
    a.flush(), offline.flush()
    assert [(each.text, each.superseded) for each in offline.list()] == [
        ("I live in Berlin.", True),
        ("I live in Lisbon.", False),
    ]


# Forgetting


@pytest.mark.parametrize("is_extracting", [False, True])
def test_two_instances_forget_from_one_conversation_at_once(server, bank, a, b, is_extracting):
    if is_extracting:
        server.extract_facts(f"{bank}::ana", observations=True)
    say(a, "c", PHONE, DOG, NUTS, reply="ok")
    with ThreadPoolExecutor() as threads:
        assert all(threads.map(lambda each, id: each.forget(id), (a, b), (id_of(a, PHONE), id_of(a, DOG))))
    assert server.texts(f"{bank}::ana") == [NUTS, "ok", "ok", "ok"]


@pytest.mark.parametrize(
    "forget",
    [
        lambda user: user.forget(session="s"),
        lambda user: user.forget(project=True),
        lambda user: user.forget(where={"topic": "diet"}),
        lambda user: user.forget(before=datetime.now(UTC)),
        lambda user: user.erase(),
    ],
    ids=["session", "project", "where", "before", "erase"],
)
def test_a_write_that_was_queued_elsewhere_goes_and_a_later_one_stays(server, bank, a, offline, forget):
    offline.session("s").after_turn(NUTS, "ok", metadata={"topic": "diet"})
    forget(a)
    offline.session("s").after_turn(DOG, "ok", metadata={"topic": "diet"})
    offline.flush()
    assert server.texts(f"{bank}::ana") == [DOG, "ok"]


def test_a_forget_that_waited_for_the_server_spares_what_was_said_meanwhile(server, bank, a, b, monkeypatch):
    say(a, "s", NUTS)
    with monkeypatch.context() as outage:
        outage.setattr(a._engine.runner, "wake", lambda *arguments: None)
        outage.setattr(client.Client, "connect", lambda self: (_ for _ in ()).throw(client.UnavailableError("Down.")))
        a.forget(session="s")
    say(b, "s", DOG)
    a.flush()
    assert prompts_of(b) == [DOG]


def test_a_forgotten_note_can_be_saved_again_on_another_instance(a, b):
    id = a.retain(NUTS)
    a.flush()
    a.forget(id)
    assert b.retain(NUTS) == id
    b.flush()
    assert found(a, "nuts") == [NUTS]


def test_a_forget_by_age_spares_an_old_note_that_was_just_saved_again(a, offline):
    a.retain(NUTS)
    a.flush()
    cut_off = datetime.now(UTC)
    offline.retain(NUTS)
    a.forget(before=cut_off)
    assert prompts_of(offline) == [NUTS]


def test_a_teammate_s_forget_leaves_what_was_never_on_the_server(server, machine):
    mine, teammate = machine(server, backend="local"), machine(server)
    say(mine, "s", DOG)
    mine.switch("hindsight")
    teammate.retain(PHONE, everywhere=True)
    teammate.flush()
    teammate.forget(before=datetime.now(UTC))
    assert prompts_of(mine) == [PHONE]
    mine.switch("local")
    assert DOG in prompts_of(mine)


def test_a_forget_takes_what_a_clock_that_is_ahead_has_dated(a, b, monkeypatch):
    with monkeypatch.context() as skew:
        skew.setattr(time, "time", lambda now=time.time: now() + 3600)
        id = b.retain(NUTS)
        b.flush()
    assert a.forget(id) == 1
    a.retain(DOG)
    assert prompts_of(a) == prompts_of(b) == [DOG]


def test_an_open_conversation_on_another_instance_loses_what_is_forgotten(a, b):
    say(a, "earlier", NUTS, DOG)
    session = b.session("open")
    first = session.before_turn("Do I have a dog?").system_prompt
    assert "Rex" in first
    assert session.before_turn("Go on").system_prompt == first
    a.forget(id_of(a, DOG))
    assert "nuts" in (later := session.before_turn("Go on").system_prompt)
    assert "Rex" not in later
    eventually(lambda: not files_holding(home_of(b), "Rex"))


def test_another_instance_drops_a_fact_that_it_was_given_from_several_messages(server, bank, a, b):
    say(a, "first", NUTS)
    server.extract_facts(f"{bank}::ana")
    say(a, "earlier", "Where is locker 4711?")
    assert b.session("open").before_turn("Where is my locker?").hits
    assert any(id.startswith("turns-") for each in b.injections("open") for id in each.ids)
    a.forget(id_of(a, "Where is locker 4711?"))
    b.list()
    eventually(lambda: not files_holding(home_of(b), "locker 4711"))


def test_a_transcript_is_not_stored_again_after_another_machine_forgot_it(server, bank, machine, session_file):
    path = session_file(["The quokka guards the vault.", "ok", "Backups run on Sunday.", "ok"])
    first, second = machine(server), machine(server)
    first.consolidate(path)
    second.forget(id_of(second, "The quokka guards the vault."))
    first.consolidate(path)
    assert "quokka" not in json.dumps(server.documents(bank))


# Erasing


def test_an_erased_user_is_gone_from_the_instance_that_was_serving_them(server, bank, a, offline):
    say(a, "earlier", "I have diabetes.")
    session = offline.session("open")
    assert "diabetes" in session.before_turn("Do I have diabetes?").system_prompt
    session.after_turn("Do I have diabetes?", "Yes, you said so.")
    assert a.erase()
    assert session.before_turn("And now?").system_prompt == ""
    offline.flush()
    assert f"{bank}::ana" not in server.banks()
    assert files_holding(home_of(offline), "diabetes") == []


def test_a_turn_that_was_under_way_elsewhere_is_erased_too(server, bank, a, b):
    say(a, "earlier", "I have diabetes.")
    session = b.session("open")
    session.before_turn("What is my illness?")
    a.erase()
    session.after_turn("What is my illness?", "You have diabetes.")
    b.flush()
    assert f"{bank}::ana" not in server.banks()


def test_an_instance_drops_an_erased_user_who_never_comes_back(server, machine):
    service, other = machine(server), machine(server)
    say(service.for_user("wilhelmina"), "earlier", "I have diabetes.")
    service.for_user("wilhelmina").session("later").before_turn("Do I have diabetes?")
    assert other.for_user("wilhelmina").erase(), "only the server knows them"
    service.maintain()
    eventually(lambda: not files_holding(home_of(service), "diabetes") + files_holding(home_of(service), "wilhelmina"))


@pytest.fixture
def two_apps(server, machine):
    users = [machine(server, project=name).for_user(42) for name in ("shop", "clinic")]
    for user, texts in zip(users, (["Likes red shoes.", "Pays by card."], ["Takes insulin.", "Is deaf."]), strict=True):
        user.retain(texts[0])
        user.retain(texts[1], everywhere=True)
        user.flush()
    return users


def test_an_erase_keeps_another_app_s_user_and_says_so(server, bank, two_apps):
    shop, clinic = two_apps
    with pytest.raises(RejectedError, match=rf"erased here.*{clinic.scope.key}.*everywhere=True"):
        shop.erase()
    shop.erase(everywhere=False)
    assert server.texts(f"{bank}::42") == ["Is deaf.", "Takes insulin."]
    assert sorted(prompts_of(clinic)) == ["Is deaf.", "Takes insulin."]


def test_an_erase_everywhere_takes_the_other_projects_and_their_queues(server, bank, machine, two_apps):
    waiting = machine(server, project="clinic", background=False).for_user(42)
    waiting.retain("Is allergic to latex.")
    two_apps[0].erase(everywhere=True)
    waiting.flush()
    assert f"{bank}::42" not in server.banks()


def test_two_apps_on_one_agent_dir_keep_each_other_s_users_and_queues(server, bank, machine, tmp_path):
    clinic, shop = (
        machine(server, project=name, home=tmp_path / "shared", background=False) for name in ("clinic", "shop")
    )
    clinic.for_user(42).retain("Takes insulin.")
    say(shop.for_user(42), "s", "I like red shoes.")
    shop.for_user(42).erase(everywhere=False)
    clinic.flush()
    assert server.texts(f"{bank}::42") == ["Takes insulin."]


@pytest.mark.parametrize(
    "remove", [lambda user: user.forget(session="s"), lambda user: user.erase()], ids=["forget", "erase"]
)
def test_another_instance_finishes_a_removal_whose_instance_died(server, bank, machine, offline, monkeypatch, remove):
    say(offline, "s", NUTS)
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(operations.Operations, "_running", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        remove(offline)
    assert NUTS in server.texts(f"{bank}::ana")
    monkeypatch.setattr(backend, "_ABANDONED_SECONDS", -5)
    machine(server).maintain()
    assert server.texts(f"{bank}::ana") == []
    assert "afterword:pending" not in json.dumps(server.request("GET", f"{bank}/directives?active_only=false"))


# Users


def test_every_instance_lists_the_project_s_users_and_no_others(server, machine):
    first, second, other_app = machine(server), machine(server), machine(server, project="clinic")
    names = ["Ana", "ana", "a/b::c", "x" * 100, "Зоя"]
    for name in [*names, "erased"]:
        first.for_user(name).retain(NUTS)
    other_app.for_user("patient").retain(NUTS, everywhere=True)
    first.flush(), other_app.flush()
    second.for_user("erased").erase()
    assert first.users() == second.users() == sorted(names)


# The briefing


def test_a_user_s_briefing_has_their_lasting_words_with_sources_and_calls_no_model(server, bank, a, b):
    server.extract_facts(f"{bank}::ana")
    say(a, "s", NUTS, "Where is my parcel?")
    note = a.retain("Wants invoices by post.")
    a.flush()
    server.model.prompts.clear()
    lines = {line.text.rpartition(" (")[0]: (line.heading, line.ids) for line in b.briefing_lines()}
    assert lines == {f"“{NUTS}”": ("Health", (id_of(a, NUTS),)), "Wants invoices by post.": ("Saved notes", (note,))}
    assert NUTS in b.session().before_turn("hi").system_prompt
    assert server.model.prompts == []


@pytest.mark.parametrize("later", ["It turns out that the penicillin was never the problem.", "Scratch that, sorry."])
def test_a_briefing_gives_a_fact_only_with_what_may_have_changed_it(a, later):
    say(a, "s", "I'm allergic to penicillin.", later)
    (line,) = [line for line in a.briefing().splitlines() if "allergic" in line]
    assert later in line


# What the release and omp wrote


@pytest.fixture
def released(server, bank):
    for item in json.loads((ROOT / "tests/fixtures/format-2/hindsight.json").read_text()):
        server.request("POST", f"{bank}::ana/memories", json={"items": [item]})


@pytest.mark.usefixtures("released")
def test_the_release_s_documents_are_read_and_forgotten_from_two_instances(server, bank, machine, a, b):
    assert len(a.list()) == 9
    assert machine(server).users() == ["ana"]
    assert found(b, "quokka vault", where={"topic": "zoo"})[0] == "The quokka guards the vault."
    ids = id_of(a, "The quokka guards the vault."), id_of(a, "Backups run on Sunday.")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each, id: each.forget(id), (a, b), ids))
    assert not any(word in json.dumps(server.documents(f"{bank}::ana")) for word in ("quokka", "Sunday"))
    assert "Invoices go to Postgres." in prompts_of(b)
    a.erase()
    assert f"{bank}::ana" not in server.banks()


@pytest.mark.usefixtures("released")
def test_a_correction_that_the_release_stored_holds_on_every_instance(a, b):
    assert "Berlin" not in b.briefing()
    assert [hit.text for hit in a.recall("Where do I live?") if hit.superseded] == ["I live in Berlin."]


def test_a_forget_by_age_leaves_another_client_s_documents(server, bank, machine):
    server.request("POST", f"{bank}/memories", json={"items": [omp_item("We deploy on Fridays.", "shop")]})
    memory = machine(server)
    memory.retain(NUTS)
    memory.flush()
    assert memory.forget(before=datetime.now(UTC) + timedelta(days=1)) == 1
    assert memory.forget("omp-session") == 1
    assert server.texts(bank) == []
