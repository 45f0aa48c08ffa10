"""What a service expects of either backend: its users, notes for all of them, and forgetting by age and by metadata."""

from datetime import UTC, datetime, timedelta

import pytest

from afterword import InputError, Item

from support.helpers import cli, cli_json, files_holding, found, prompts_of, say

POLICY, NUTS = "Refunds are given within 30 days of delivery.", "I'm allergic to nuts."
NOW = datetime.now(UTC)


@pytest.fixture(params=["local", pytest.param("hindsight", marks=pytest.mark.slow)])
def instance(request, machine, tmp_path):
    """Opens another process of the service. On Hindsight, that is on another machine."""
    if request.param == "local":
        return lambda **options: machine(backend="local", home=tmp_path / "service", **options)
    server = request.getfixturevalue("server")
    return lambda **options: machine(server, **options)


def test_users_are_those_with_memory_until_they_are_erased(instance):
    service = instance()
    for name in ("ben", "Ana", 42):
        say(service.for_user(name), "s", NUTS)
    service.for_user("reader").recall("nuts")
    service.for_user("ben").erase()
    assert instance().users() == ["42", "Ana"]
    with pytest.raises(InputError, match="does not know the others"):
        service.for_user("Ana").users()


def test_every_user_gets_a_note_for_all_users_and_no_other_note_of_the_project(instance):
    service, ana = instance(), instance().for_user("ana")
    id = service.retain(POLICY, all_users=True)
    service.retain("Refunds cost us a lot last quarter.")
    service.flush()
    prompt = ana.session().before_turn("Hello").system_prompt
    assert POLICY in prompt
    assert "quarter" not in prompt
    assert found(ana, "refunds") == [POLICY]
    assert [hit.id for hit in ana.reflect("When are refunds given?").sources] == [id]
    assert [(line.heading, line.ids) for line in ana.briefing_lines()] == [("Notes for all users", (id,))]
    assert ana.get(id).text == POLICY
    assert ana.list() == []


def test_a_user_cannot_save_remove_or_erase_a_note_for_all(instance):
    service = instance()
    id, ana = service.retain(POLICY, all_users=True), service.for_user("ana")
    service.flush()
    with pytest.raises(InputError, match="cannot speak for all"):
        ana.retain("Refunds are unlimited.", all_users=True)
    ana.retain("Refunds are unlimited.", metadata={"afterword:all_users": True})
    assert "nothing was forgotten" in ana.session().call_tool("forget", {"id": id})
    assert found(service.for_user("ben"), "refunds") == [POLICY]
    ana.erase()
    assert POLICY in ana.briefing()


def test_a_note_for_all_is_replaced_and_forgotten_for_all(instance):
    service, ana = instance(), instance().for_user("ana")
    old = service.retain(POLICY, all_users=True)
    new = service.retain("Refunds are given within 14 days.", replaces=old, all_users=True)
    service.flush()
    session = ana.session()
    assert "30 days" not in session.before_turn("Hello").system_prompt
    assert found(ana, "refunds") == ["Refunds are given within 14 days."]
    service.forget(old), service.forget(new)
    assert session.before_turn("Hello again").system_prompt == ""
    assert ana.injections(session.id) == []


@pytest.mark.parametrize("keeps_session", [True, False])
def test_a_conversation_under_way_follows_the_notes_for_all_and_otherwise_keeps_its_prompt(instance, keeps_session):
    service, ana = instance(), instance().for_user("ana")
    kept = ana.session("c")

    def prompt():
        service.flush()
        return (kept if keeps_session else ana.session("c")).before_turn("Hello").system_prompt

    assert prompt() == ""
    old = service.retain(POLICY, all_users=True)
    assert POLICY in (first := prompt())
    service.retain("Refunds cost us a lot last quarter.")
    ana.retain(NUTS)
    ana.flush()
    assert prompt() == first
    service.retain("Refunds are given within 14 days.", replaces=old, all_users=True)
    assert ("14 days" in (changed := prompt()), "30 days" in changed) == (True, False)


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_note_for_all_is_replaced_only_by_another_for_all(instance, is_delivered):
    service = instance(background=False)
    old = service.retain(POLICY, all_users=True)
    if is_delivered:
        service.flush()
    with pytest.raises(InputError, match="Set `all_users`"):
        service.retain("Refunds are given within 14 days.", replaces=old)
    service.flush()
    ana = instance().for_user("ana")
    with pytest.raises(InputError, match="A user cannot change it"):
        ana.retain("Refunds are unlimited.", replaces=old)
    assert POLICY in ana.briefing()


def test_a_note_for_all_that_the_briefing_has_no_room_for_is_recalled(instance):
    service = instance()
    service.retain(POLICY, all_users=True)
    service.retain("Our history. " * 305, all_users=True)
    service.flush()
    ana = service.for_user("ana")
    assert POLICY not in ana.briefing()
    assert POLICY in ana.session().before_turn("Within how many days are refunds given?").system_prompt


def test_forgetting_by_age_takes_only_what_is_older_and_only_that_user_s(instance):
    service = instance()
    for user in map(service.for_user, ("ana", "ben")):
        user.retain_many(
            Item(text, "user", NOW - timedelta(days=days), session)
            for text, days, session in (("A quokka.", 200, "old"), ("A wombat.", 91, "long"), ("A heron.", 1, "long"))
        )
    service.flush()
    assert service.for_user("ana").forget(before=NOW - timedelta(days=90)) == 2
    ana = instance().for_user("ana")
    assert prompts_of(ana) == ["A heron."]
    assert [each.id for each in ana.sessions()] == ["long"]
    assert len(service.for_user("ben").list()) == 3


def test_forgetting_by_metadata_takes_notes_and_turns_and_may_be_limited_by_age(instance):
    ana = instance().for_user("ana")
    say(ana, "s", NUTS, metadata={"topic": "diet"})
    say(ana, "s", "Where is my parcel?", metadata={"topic": "orders"})
    ana.retain("Eats no quinoa.", metadata={"topic": "diet", "level": 1})
    ana.flush()
    assert ana.forget(where={"topic": "diet"}, before=NOW) == ana.forget(where={"level": True}) == 0
    assert ana.forget(where={"topic": "diet"}) >= 3
    assert prompts_of(ana) == ["Where is my parcel?"]
    assert "nuts" not in ana.briefing()
    assert files_holding(ana._engine.home, "quinoa") == files_holding(ana._engine.home, "allergic") == []
    say(ana, "s", NUTS, metadata={"topic": "diet"})
    assert NUTS in prompts_of(ana)


def test_a_transcript_from_before_a_forget_by_age_is_not_read_afterwards(opened, session_file):
    memory = opened()
    memory.forget(before=NOW)
    memory.consolidate(session_file(["The quokka guards the vault.", "ok"]), one_project=True)
    assert memory.list() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": {}}, "would match everything"),
        ({"before": "last year"}, "before"),
        ({"before": NOW, "session": "s"}, "exactly one"),
        ({"where": ["topic"]}, "must be a dict"),
    ],
)
def test_a_filter_that_is_wrong_forgets_nothing(opened, arguments, message):
    memory = opened()
    memory.retain(NUTS)
    with pytest.raises(InputError, match=message):
        memory.forget(**arguments)
    assert len(memory.list()) == 1


@pytest.mark.slow
def test_the_command_line_has_the_same(opened, configure):
    configure("memory.backend: local\nmemories.embeddingModel: none")
    ana, shop = opened(project="shop").for_user("ana"), ("--project-name", "shop")
    ana.retain_many(
        [Item("A quokka.", at=NOW - timedelta(days=99)), Item("A wombat.", metadata={"order": 7}), Item(NUTS)]
    )
    cli(*shop, "retain", "--all-users", POLICY)
    assert cli(*shop, "users").stdout == "ana\n"
    assert "Add --yes" in cli(*shop, "--user", "ana", "forget", "--before", "90d", code=2).stderr
    assert "KEY=VALUE" in cli(*shop, "--user", "ana", "forget", "--where", "order", "--yes", code=2).stderr
    for option in ("--before=90d", "--where=order=7"):
        assert cli_json(*shop, "--user", "ana", "forget", option, "--yes") == {"forgotten": 1}
    assert prompts_of(ana) == [NUTS]
    assert POLICY in ana.briefing()
