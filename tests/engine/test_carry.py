"""Moving a service with all its users, in both directions."""

import subprocess
import threading
from itertools import count

import pytest

from afterword import Memory, UnavailableError
from afterword._engine import carry

from support.helpers import AFTERWORD, cli, eventually, files_holding, say

NUTS = "I'm allergic to nuts."
SETTINGS = "memory.backend: local\nmemories: {profile: assistant, embeddingModel: none}\n"


def user_messages(memory):
    return [entry.text for entry in memory.list(kind="turn") if entry.speaker == "user"]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(carry, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(carry, "_MOST_TRIES", 2)


@pytest.fixture
def service(server, bank, configure):
    """It follows config.yml."""
    configure(SETTINGS + server.config(bank))
    with Memory.open(project="shop") as memory:
        yield memory


def test_one_command_from_any_folder_carries_every_user_there_and_back_under_traffic(server, bank, service):
    names = [f"user-{number}" for number in range(12)]
    said = {name: [f"I live in {name}-town."] for name in names}
    for name in names:
        say(service.for_user(name), "first", *said[name])
    service.retain("Refunds take 30 days.", all_users=True)
    numbers = count()

    def talk(until):
        while not until.wait(0.4):
            name = [*names, "newcomer"][(number := next(numbers)) % 13]
            service.for_user(name).session("open").after_turn(f"Question {number}?", "ok")
            said.setdefault(name, []).append(f"Question {number}?")

    for backend in ("hindsight", "local"):
        traffic = threading.Thread(target=talk, args=[moved := threading.Event()])
        traffic.start()
        try:
            assert "Carried" in cli("use", backend, "--carry").stdout
        finally:
            moved.set()
            traffic.join()
        service.flush()
        assert service.backend == backend
        assert {name: user_messages(service.for_user(name)) for name in service.users()} == said
        assert all(text in service.for_user("user-3").briefing() for text in ("user-3-town", "Refunds take 30 days."))


def test_a_carry_that_is_killed_resumes_and_stores_nothing_twice(server, bank, service):
    for number in range(24):
        service.for_user(number).session("s").after_turn(NUTS, "ok")
    service.flush()
    with subprocess.Popen([AFTERWORD, "use", "hindsight", "--carry"]) as process:
        eventually(lambda: any(name.startswith(f"{bank}::") for name in server.banks()))
        process.kill()
    assert service.backend == "local"
    assert "Carried 48 items" in cli("use", "hindsight", "--carry").stdout
    assert [server.texts(f"{bank}::{number}") for number in range(24)] == [[NUTS, "ok"]] * 24


def test_the_way_back_brings_other_machines_writes_forgets_and_erasures(server, machine, service, home):
    for name in ("ana", "ben", "wilhelmina"):
        say(service.for_user(name), "s", f"The pet of {name} is a quokka.", NUTS)
    service.switch("hindsight", carry=True)
    other = machine(server)
    other.for_user("wilhelmina").erase()
    other.for_user("ana").forget(session="s")
    other.for_user("ben").forget(other.for_user("ben").list()[0].id)
    say(other.for_user("cy"), "s", "I like tea.")
    service.switch("local", carry=True)
    assert [user_messages(service.for_user(name)) for name in ("ana", "ben", "cy")] == [[], [NUTS], ["I like tea."]]
    assert "wilhelmina" not in service.users()
    eventually(lambda: not files_holding(home, "quokka"))


def test_a_carry_that_stopped_after_its_switch_is_finished_by_the_next(fake, machine, monkeypatch, tmp_path):
    service, straggler = (machine(backend="local", home=tmp_path / "service") for _ in range(2))
    say(service.for_user("ana"), "s", NUTS)
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(carry._Carry, "finish", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        service.switch("hindsight", carry=True)
    say(straggler.for_user("ana"), "s", "I like tea.")
    service.switch("hindsight", carry=True)
    assert user_messages(service.for_user("ana")) == [NUTS, "I like tea."]
    assert service.switch("hindsight", carry=True) == 0


@pytest.mark.slow
def test_users_are_not_switched_to_a_server_that_is_down(fake, machine):
    steps = []
    service = machine(backend="local", progress=lambda *step: steps.append(step))
    for name in ("ana", "ben"):
        say(service.for_user(name), "s", NUTS, reply="ok")
    fake.go_down()
    with pytest.raises(UnavailableError, match=r"memory is still local.*Repeat to resume"):
        service.switch("hindsight", carry=True)
    fake.come_up()
    assert service.switch("hindsight", carry=True) == 4
    assert fake.texts("afterword::ben") == [NUTS, "ok"]
    assert ("Carrying users", 2, 2) in steps


def test_a_user_who_is_erased_while_they_are_read_is_not_carried(fake, machine, monkeypatch):
    service = machine(backend="local")
    say(service.for_user("ana"), "s", NUTS)
    clean = carry.sanitized_record

    def erase_first(*arguments):
        monkeypatch.setattr(carry, "sanitized_record", clean)
        service.for_user("ana").erase()
        return clean(*arguments)

    monkeypatch.setattr(carry, "sanitized_record", erase_first)
    assert service.switch("hindsight", carry=True) == 0
    assert fake.texts("afterword::ana") == service.users() == []


def test_a_correction_made_on_local_is_not_undone_by_the_briefing_on_hindsight(fake, machine):
    service = machine(backend="local")
    ana = service.for_user("ana")
    say(ana, "s", "I live in Berlin.")
    (quote,) = ana.list(kind="note")
    ana.retain("Has a flat in Lisbon.", replaces=quote.id)
    service.switch("hindsight", carry=True)
    assert "Lisbon" in ana.briefing()
    assert "Berlin" not in ana.briefing()
