"""Processes that end soon, whose disk ends with them or cannot be written."""

import json
from itertools import count

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from afterword import UnavailableError
from afterword._engine import engine
from afterword.integrations.opentelemetry import OpenTelemetryEvents

from support.helpers import cli, found, prompts_of, python, say

NUTS = "I'm allergic to nuts."
HELD = {"memory.retainEveryNTurns": 5}


@pytest.fixture
def no_disk(tmp_path):
    """A folder that cannot be made, even by root."""
    (tmp_path / "file").touch()
    return tmp_path / "file/agent dir"


def test_in_an_outage_status_and_opentelemetry_count_every_user_s_writes_and_close_warns(fake, machine, caplog):
    reader = InMemoryMetricReader()
    service = machine(on_event=OpenTelemetryEvents(meter_provider=MeterProvider([reader])))

    def gauge():
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        points = next(each for each in metrics if each.name == "afterword.queue").data.data_points
        return {point.attributes["afterword.state"]: point.value for point in points}

    fake.go_down()
    for name in "abc":
        service.for_user(name).session("s").after_turn(NUTS, "ok")
    assert (service.status().queued, service.for_user("a").status().queued) == (6, 2)
    assert gauge() == {"waiting": 6, "set_aside": 0}
    service.close()
    assert "hindsight has not confirmed 6 writes" in caplog.text


def test_the_error_of_a_flush_counts_all_users_writes_and_names_the_command_that_sends_them(fake, machine):
    service = machine(background=False)
    for name in "abc":
        service.for_user(name).session("s").after_turn(NUTS, "ok")
    fake.go_down()
    with pytest.raises(UnavailableError, match="6 writes; `afterword --project-name shop sync` tries again"):
        service.flush(0.5)


def test_status_and_sync_in_any_folder_tell_of_a_service_s_queue(server, bank, machine, home):
    with machine(server, home=home, background=False) as service:
        service.for_user("ana").session("s").after_turn(NUTS, "ok")
    (home / "config.yml").write_text("memory.backend: hindsight\n" + server.config(bank))
    for printed in (cli("status").stdout, cli("sync", code=1).stderr):
        assert "2 writes of shop, which `afterword --project-name shop sync` sends" in " ".join(printed.split())
    for command in (["--project-name", "shop", "sync"], ["sync"]):
        assert "Everything is delivered" in cli(*command).stderr
    assert server.texts(f"{bank}::ana") == [NUTS, "ok"]


def test_close_sends_the_held_turns_of_more_users_than_stay_open_and_is_then_silent(fake, machine, monkeypatch, caplog):
    monkeypatch.setattr(engine, "MOST_OPEN", 2)
    service = machine(settings=HELD | {"memory.closeDeadlineMs": 60_000})
    for name in "abcde":
        service.for_user(name).session("s").after_turn(NUTS, "ok")
    service.close()
    assert [fake.texts(f"afterword::{name}") for name in "abcde"] == [[NUTS, "ok"]] * 5
    assert caplog.text == ""


def test_without_background_threads_maintain_sends_an_open_session_s_turn(fake, machine):
    service = machine(background=False, settings=HELD)
    service.for_user("ana").session("s").after_turn(NUTS, "ok")
    assert service.has_pending_work
    service.maintain()
    assert fake.texts("afterword::ana") == [NUTS, "ok"]
    assert not service.has_pending_work


@pytest.mark.parametrize(("background", "is_sent"), [(True, True), (False, False)])
def test_a_process_that_ends_without_close_sends_its_turn_or_says_that_it_has_not(server, bank, background, is_sent):
    settings = {"hindsight": {"apiUrl": server.url, "apiToken": server.token, "bankId": bank}, **HELD}
    done = python(f"""
import json
from itertools import count
from afterword import Memory
settings = json.loads({json.dumps(settings | {"memory.closeDeadlineMs": 60_000})!r})
memory = Memory.open(backend="hindsight", project="shop", settings=settings, background={background})
memory.for_user("ana").session("s").after_turn("I like tea.", "ok")
""")
    assert server.texts(f"{bank}::ana") == (["I like tea.", "ok"] if is_sent else [])
    assert ("has not confirmed 2 writes" in done.stderr) != is_sent, done.stderr


def test_with_no_disk_everything_is_read_and_a_note_is_on_the_server_when_retain_returns(
    server, bank, machine, no_disk, caplog
):
    say(machine(server).for_user("ana"), "s", NUTS)
    service = machine(server, home=no_disk)
    ana = service.for_user("ana")
    turn = ana.session("t").before_turn("Can I eat nuts?")
    assert NUTS in turn.system_prompt
    assert not turn.degraded
    assert found(ana, "nuts")[0] == prompts_of(ana)[0] == NUTS
    assert service.users() == ["ana"]
    id = ana.retain("Wants invoices by post.")
    assert "Wants invoices by post." in server.texts(f"{bank}::ana")
    assert ana.forget(id) == 1
    assert service.status().last_error is None
    assert "cannot be written" in service.status().warnings[0]
    assert caplog.text == ""


def test_with_no_disk_an_outage_is_an_error_for_a_call_and_a_warning_for_a_turn(fake, machine, no_disk, caplog):
    service = machine(home=no_disk)
    fake.go_down()
    with pytest.raises(UnavailableError, match="only until this process ends"):
        service.for_user("ana").retain(NUTS)
    with pytest.raises(UnavailableError, match="only until this process ends"):
        service.for_user("ana").forget("some-id")
    service.for_user("ana").session("s").after_turn("I like tea.", "ok")
    service.close()
    assert "has not confirmed 4 writes. They are lost" in caplog.text


def test_a_disk_that_has_become_read_only_is_read_and_left_unchanged(fake, machine, tmp_path, monkeypatch):
    home = tmp_path / "service"
    with machine(home=home, background=False) as earlier:
        say(earlier.for_user("ben"), "s", NUTS)
        earlier.for_user("ana").retain(NUTS)
    before = {path: path.read_bytes() for path in home.rglob("*.db*")}
    monkeypatch.setattr(engine, "is_writable", lambda folder: False)  # No mode stops root.
    with machine(home=home) as service:
        assert prompts_of(service.for_user("ana")) == [NUTS]
    assert {path: path.read_bytes() for path in home.rglob("*.db*")} == before


def test_flush_returns_under_traffic_that_never_lets_the_queue_empty(fake, machine, monkeypatch):
    memory, answer, numbers = machine(), fake._answer, count()

    def answer_while_more_arrives(request, bank, route):
        if request.method == "POST":
            memory.session("busy").after_turn(f"Question {next(numbers)}?", "ok")
        return answer(request, bank, route)

    monkeypatch.setattr(fake, "_answer", answer_while_more_arrives)
    memory.session("s").after_turn(NUTS, "ok")
    memory.flush(20)
    assert NUTS in fake.texts() and memory.status().queued
    monkeypatch.setattr(fake, "_answer", answer)
