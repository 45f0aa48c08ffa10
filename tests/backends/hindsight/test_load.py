"""Many users at once on a server that is slow to answer, which the fake can be on demand."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from afterword._engine.delivery import Deliverer
from afterword.backends.hindsight import client

from support.helpers import eventually

POLICY = "Refunds take 30 days."
USERS = [f"user-{number}" for number in range(24)]


@pytest.fixture
def stall(fake):
    """Keeps the requests that are chosen from being answered, until `stall.end` is set."""

    def stall(is_chosen):
        def fault(request):
            if is_chosen(request) and not stall.end.is_set():
                stall.requests.append(request)
                stall.end.wait(60)

        fake.fault = fault

    stall.end, stall.requests = threading.Event(), []
    yield stall
    stall.end.set()


def lists_notes_for_all(request):
    return request.url.path.endswith("/afterword/documents")


def first_prompt(service, user):
    return service.for_user(user).session().before_turn("When do I get a refund?").system_prompt


def test_users_who_come_together_share_the_requests_for_the_project_s_notes(fake, stall, machine, monkeypatch):
    monkeypatch.setattr("afterword._system.threads._LONGEST_GATHER_SECONDS", 60)
    service = machine()
    service.retain(POLICY, all_users=True)
    service.flush()
    fake.requests.clear()
    stall(lists_notes_for_all)
    with ThreadPoolExecutor(len(USERS)) as threads:
        prompts = [threads.submit(first_prompt, service, user) for user in USERS]
        eventually(lambda: len(fake.bodies("/recall")) == len(USERS))
        stall.end.set()
        assert all(POLICY in each.result() for each in prompts)
    assert sum(map(lists_notes_for_all, fake.requests)) <= 2


def test_a_turn_neither_takes_the_project_s_notes_from_an_older_request_nor_hangs_with_it(fake, stall, machine):
    service, other = machine(), machine()

    def answer_late(request):
        if lists_notes_for_all(request) and not stall.requests:
            stall.requests.append(request)
            reply = fake(request)
            stall.end.wait(60)
            return reply
        return None

    fake.fault = answer_late
    with ThreadPoolExecutor(2) as threads:
        early = threads.submit(first_prompt, service, "ana")
        eventually(lambda: sum(map(lists_notes_for_all, fake.requests)) == 2)
        other.retain(POLICY, all_users=True)
        other.flush()
        assert POLICY in first_prompt(service, "ben")
        assert not early.done()
        stall.end.set()


def test_on_a_busy_server_writes_take_turns_and_a_recall_does_not_wait_for_them(fake, stall, machine):
    service, most = machine(), client._BUSY_REQUESTS + client._WRITES_WHILE_BUSY
    stall(lambda request: "::user-" in request.url.path)
    for count, user in enumerate(USERS, 1):
        service.for_user(user).session().after_turn(f"I am {user}.", "Hello.")
        eventually(lambda count=count: len(stall.requests) >= min(count, most))
    assert not service.for_user("ana").session().before_turn("Where is my order?").degraded
    time.sleep(0.3)
    assert len(stall.requests) == most
    stall.end.set()
    service.flush()
    assert all(f"I am {user}." in fake.texts(f"afterword::{user}") for user in USERS)


def test_a_process_asks_ever_less_often_for_a_queue_that_another_is_delivering(fake, stall, machine, home, monkeypatch):
    first, second = (machine(home=home).for_user("ana") for _ in range(2))
    stall(lambda request: request.url.path.endswith("/memories"))
    first.retain("I like tea.")
    eventually(lambda: stall.requests)
    attempts, attempt = [], Deliverer.attempt
    monkeypatch.setattr(Deliverer, "attempt", lambda *given: attempts.append(time.monotonic()) or attempt(*given))
    second.retain("I like figs.")
    eventually(lambda: len(attempts) >= 7)
    assert attempts[6] - attempts[0] > 1
    stall.end.set()
    eventually(lambda: len(fake.texts("afterword::ana")) == 2)


def test_the_wait_of_a_flush_does_not_grow_with_the_users_who_go_on_talking(fake, machine):
    service, sent, is_over = machine(), Counter(), threading.Event()

    def talk(request):
        """Each delivery takes a while, and meanwhile its user says more."""
        if request.url.path.endswith("/memories") and not is_over.is_set():
            sent[user := request.url.path.split("/")[-2].removeprefix("afterword::")] += 1
            service.for_user(user).retain(f"Remark {sent[user]}.")
            time.sleep(0.3)

    fake.fault = talk
    for user in USERS[:12]:
        service.for_user(user).retain("Remark 0.")
    service.flush()
    is_over.set()
    assert all("Remark 0." in fake.texts(f"afterword::{user}") for user in USERS[:12])
    assert max(sent.values()) < 12  # One after another, each user would add one or two.
