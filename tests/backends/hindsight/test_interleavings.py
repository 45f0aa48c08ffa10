"""One machine's call is interrupted at any request by the whole of another's, or is killed there."""

from contextlib import suppress
from datetime import timedelta

import httpx
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from afterword import Memory, Record, Selector, UnavailableError
from afterword._backend.shared import Removal
from afterword.backends.hindsight import marks

from support.helpers import backend_of, found, prompts_of, say
from support.transcripts import START

_RECORDS = [
    *(
        Record(
            id=f"m{n}", text=f"message-{n}", at=START + timedelta(seconds=n), kind="turn", speaker="user", session="s"
        )
        for n in range(5)
    ),
    Record(id="n", text="note-0", at=START),
]
_ACTION = st.one_of(
    st.tuples(st.just("write"), st.lists(st.sampled_from(_RECORDS), min_size=1, max_size=3, unique=True)),
    st.tuples(
        st.just("remove"),
        st.sampled_from([[], [Selector(session="s")], *([Selector(id=each.id)] for each in _RECORDS)]),
    ),
)
# Two actions, the request of the first at which the second runs, and the request at which the first is killed.
_STEP = st.tuples(_ACTION, _ACTION, st.integers(0, 20), st.none() | st.integers(0, 20))


@pytest.mark.slow
@settings(max_examples=100, phases=[Phase.generate])  # Shrinking a failure takes minutes.
@given(st.lists(_STEP, max_size=4), st.randoms(use_true_random=False))
def test_any_order_of_writes_and_removals_gives_one_result(fake, tmp_path, monkeypatch, steps, chance):
    monkeypatch.setattr(marks, "_LOCK_WAIT_SECONDS", 0)
    fake.banks.clear(), fake.directives.clear()
    actions = [action for step in steps for action in step[:2]]
    # A message is asked for once, and a note may be saved again. Any action may have waited in its queue.
    times = chance.sample(range(1, len(actions) + 1), len(actions))
    holds = [chance.choice([0, 3]) for _ in actions]
    said_at = {each.id: chance.randint(0, len(actions)) + 0.5 for each in _RECORDS if each.kind == "turn"}
    with (
        Memory.open(backend="hindsight", home=tmp_path / "a", project="shop", user="ana", background=False) as a,
        Memory.open(backend="hindsight", home=tmp_path / "b", project="shop", user="ana", background=False) as b,
    ):

        def run(memory, number):
            kind, given = actions[number]
            if kind == "write":
                asked_at = {each.id: said_at.get(each.id, times[number]) for each in given}
                backend_of(memory).retain_as_of(given, asked_at, {"s": holds[number]})
            else:
                backend_of(memory).remove(Removal(str(number), times[number], given))

        for step, (_, _, interrupted_at, killed_at) in enumerate(steps):
            count, waiting = iter(range(10_000)), [2 * step + 1]

            def interfere(request, count=count, waiting=waiting, interrupted_at=interrupted_at, killed_at=killed_at):
                if (number := next(count)) == interrupted_at:
                    fake.come_up()
                    with suppress(UnavailableError):  # It met the lock, and will be tried again.
                        run(b, waiting[0])
                        waiting.clear()
                    fake.fault = interfere
                return killed_at is not None and number >= killed_at and httpx.Response(500)

            fake.fault = interfere
            try:
                run(a, 2 * step)
            except UnavailableError:
                waiting.insert(0, 2 * step)
            fake.come_up()
            with monkeypatch.context() as later:
                later.setattr(marks, "LOCK_SECONDS", 0)
                for number in waiting:
                    run(b if number % 2 else a, number)

    expected = {
        record.text
        for number, (kind, records) in enumerate(actions)
        for record in (records if kind == "write" else ())
        if not any(
            kind == "remove"
            and at > said_at.get(record.id, times[number])
            and all(each.matches(record) for each in selectors)
            for (kind, selectors), at in zip(actions, times, strict=True)
        )
    }
    assert sorted(fake.texts("afterword::ana")) == sorted(expected)
    assert {each.text for each in _RECORDS if each.text in str(fake.banks)} == expected, "a quotation is left"


def test_what_a_dead_machine_left_is_hidden_at_once_and_goes_with_the_next_forget(fake, machine):
    user = machine().for_user("ana")
    say(user, "s", "The quokka guards the vault.")
    left = dict(fake.banks["afterword::ana"])
    user.forget(session="s")
    fake.banks["afterword::ana"].update(left)
    assert found(user, "quokka") == prompts_of(user) == []
    user.forget("another-id")
    assert fake.texts("afterword::ana") == []


def test_a_key_that_may_not_add_marks_still_forgets_and_warns(fake, machine, caplog):
    user = machine().for_user("ana")
    say(user, "s", "The quokka guards the vault.", "Backups run on Sunday.", reply="ok")
    fake.fault = lambda request: "/afterword/" in f"{request.url.path}/" and httpx.Response(403)
    assert user.forget(user.list()[0].id) == 1
    assert fake.texts("afterword::ana") == ["ok", "Backups run on Sunday.", "ok"]
    assert not user.session().before_turn("When do backups run?").degraded
    assert "other machines are not told" in caplog.text


def test_a_user_s_system_prompt_is_withheld_for_as_long_as_it_cannot_be_checked(fake, machine):
    a, b = machine().for_user("ana"), machine().for_user("ana")
    say(a, "s", "I'm allergic to nuts.")
    session = b.session()
    assert "nuts" in (prompt := session.before_turn("Hello").system_prompt)
    fake.go_down()
    turn = session.before_turn("Go on")
    assert (turn.system_prompt, turn.degraded) == ("", True)
    fake.come_up()
    assert session.before_turn("Go on").system_prompt == prompt
    a.erase()
    assert session.before_turn("Go on").system_prompt == ""
