"""Random sequences of operations, checked against a reference model: a list of texts for each backend and bank."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from afterword import Memory, UnavailableError

SESSIONS = st.sampled_from(["a", "b"])
PLACES = ["off", "local", "hindsight:one", "hindsight:two"]


def by_session(entries):
    """Order matters within a session, and not between them."""
    return sorted(entries, key=lambda entry: entry[1] or "")


class Machine(RuleBasedStateMachine):
    def __init__(self, fake):
        super().__init__()
        self.fake, self.home = fake, Path(tempfile.mkdtemp())
        fake.banks.clear()
        fake.come_up()
        self.is_down, self.count, self.place = False, 0, "local"
        self.expected = {place: [] for place in PLACES}  # of (text, session, id)
        self._configure()
        self.memory = Memory.open(home=self.home)

    def _configure(self):
        backend, _, bank = self.place.partition(":")
        text = (
            f"memory.backend: {backend}\nhindsight.bankId: {bank}\nmemories.embeddingModel: none\n#{'.' * self.count}"
        )
        (self.home / "config.yml").write_text(text)

    def _fresh(self):
        self.count += 1
        return f"Fact number {self.count} must hold"

    @rule(session=SESSIONS, repeat=st.booleans())
    def turn(self, session, repeat):
        prompt, reply = "yes" if repeat else self._fresh(), self._fresh()
        self.memory.session(session).before_turn(prompt)
        self.memory.session(session).after_turn(prompt, reply)
        self.expected[self.place] += [(prompt, session, None), (reply, session, None)]

    @rule()
    def retain(self):
        text = self._fresh()
        self.expected[self.place].append((text, None, self.memory.retain(text)))

    @rule(place=st.sampled_from(PLACES), by_edit=st.booleans())
    def swap(self, place, by_edit):
        self.place, self.count = place, self.count + 1
        self._configure()
        if by_edit:
            self.memory.session("a").command("/memory help")  # Any call makes it notice the edited file.
        else:
            self.memory.switch(place.partition(":")[0])

    @rule(session=SESSIONS, boundary=st.sampled_from(["reset", "before_compaction", "close"]))
    def boundary(self, session, boundary):
        getattr(self.memory.session(session), boundary)()

    @precondition(lambda self: self.place != "off" and self.expected[self.place])
    @rule(data=st.data())
    def forget(self, data):
        _, session, note = data.draw(st.sampled_from(self.expected[self.place]))
        if self.is_down and self.place != "local":
            with pytest.raises(UnavailableError):
                self.memory.forget(note, session=session)
            return
        self.memory.forget(note, session=session)
        self.expected[self.place] = [entry for entry in self.expected[self.place] if entry[1:] != (session, note)]

    @rule()
    def outage_starts_or_ends(self):
        self.is_down = not self.is_down
        if self.is_down:
            self.fake.go_down()
        else:
            self.fake.come_up()

    @rule(crash=st.booleans())
    def restart(self, crash):
        if crash:  # Stop the workers with nothing released or delivered, as a kill would.
            self.memory._runtime.closed = True
            self.memory._runtime._stop_workers(self.memory._runtime.handle, 0)
        self.memory.close()
        self.memory = Memory.open(home=self.home)

    @precondition(lambda self: not self.is_down)
    @rule()
    def nothing_is_lost_doubled_misrouted_or_resurrected(self):
        with Memory.open(home=self.home, backend="local") as local:
            local.flush()
            actual = [[(record.text, record.session) for record in local._runtime.handle.backend.export()]]
        for bank in ("one", "two"):
            actual.append(
                [(item["content"], item["metadata"].get("session_id")) for item in self.fake.banks[bank].values()]
            )
        expected = [[entry[:2] for entry in self.expected[place]] for place in PLACES[1:]]
        assert list(map(by_session, actual)) == list(map(by_session, expected))

    def teardown(self):
        self.fake.come_up()
        try:
            self.nothing_is_lost_doubled_misrouted_or_resurrected()
        finally:
            self.memory.close()
            shutil.rmtree(self.home, ignore_errors=True)


@pytest.mark.slow
def test_memory_matches_the_reference_model(fake):
    examples = settings(phases=[Phase.generate], max_examples=settings().max_examples // 2, stateful_step_count=30)
    run_state_machine_as_test(lambda: Machine(fake), settings=examples)
