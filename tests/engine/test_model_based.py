"""Random sequences of operations, checked against a reference model: a list of texts for each backend and bank.

Nearly every text has a marker of its own. Once it is forgotten, or if it was said while memory was off, that marker
must be in no file, prompt or request.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from afterword import Memory

from support import transcripts as t
from support.helpers import backend_of, cli, eventually
from support.hooks import Conversation
from support.scripted_model import ScriptedModel

SESSIONS = st.sampled_from(["a", "b"])
PLACES = ["off", "local", "hindsight:one", "hindsight:two"]
MARKER = re.compile(r"zq\d+x")
CONFIG = """
memory: {{backend: {backend}, recallEveryTurn: true, recallContextTurns: 3}}
hindsight.bankId: {bank}
memories.embeddingModel: none
"""


def by_session(entries):
    """Order matters within a session, and not between them."""
    return sorted(entries, key=lambda entry: entry[1] or "")


class Machine(RuleBasedStateMachine):
    def __init__(self, fake):
        super().__init__()
        self.fake, self.folder, self.model = fake, Path(tempfile.mkdtemp()), ScriptedModel()
        self.home = self.folder / "home"
        self.home.mkdir()
        fake.banks.clear()
        fake.requests.clear()
        fake.come_up()
        self.is_down, self.count, self.place = False, 0, "local"
        self.expected = {place: [] for place in PLACES}  # of (text, session, id)
        self.transcripts = {session: t.pi([], session) for session in "ab"}
        self.readable = {session: [] for session in "ab"}  # the texts in each transcript that may be stored
        self.banned, self.shown = set(), []
        self._configure()
        self.memory = self._open()

    def _open(self):
        return Memory.open(home=self.home, model=self.model)

    def _configure(self):
        backend, _, bank = self.place.partition(":")
        time.sleep(0.01)  # A file's time is coarser than the clock.
        (self.home / "new.yml").write_text(CONFIG.format(backend=backend, bank=bank))
        (self.home / "new.yml").replace(self.home / "config.yml")

    def _fresh(self):
        self.count += 1
        return f"From now on, keep fact zq{self.count}x."

    def _ban(self, texts):
        """What was sent before this moment does not count."""
        self.banned |= set(MARKER.findall(" ".join(texts)))
        for sent in (self.fake.requests, self.model.prompts, self.shown):
            sent.clear()

    def _record(self, session, role, text):
        records = self.transcripts[session]
        records.append(t.pi_entry(len(records) - 1, role, text, timestamp=datetime.now(UTC).isoformat()))

    @rule(session=SESSIONS, repeat=st.booleans())
    def turn(self, session, repeat):
        prompt, remark, reply = "yes" if repeat else self._fresh(), self._fresh(), self._fresh()
        if self.place == "off":
            self._ban([prompt, remark, reply])
        turn = self.sessions(session).before_turn(prompt)
        self.shown += [turn.system_prompt, turn.context]
        for role, text in (("user", prompt), ("assistant", remark), ("assistant", reply)):
            self._record(session, role, text)
        self.sessions(session).after_turn(prompt, reply)  # Only the transcript has the remark.
        self.expected[self.place] += [(prompt, session, None), (reply, session, None)]
        if self.place != "off":
            self.readable[session] += [prompt, remark, reply]

    def sessions(self, id):
        """The session, which is kept alive so that its system prompt stays in memory."""
        session = self.memory.session(id)
        setattr(self, f"_session_{id}", session)
        return session

    @rule()
    def retain(self):
        text = self._fresh()
        if self.place == "off":
            self._ban([text])
        self.expected[self.place].append((text, None, self.memory.retain(text)))

    @rule(place=st.sampled_from(PLACES), by_edit=st.booleans())
    def swap(self, place, by_edit):
        self.place = place
        self._configure()
        if by_edit:
            assert self.memory.backend == place.partition(":")[0]
        else:
            self.memory.switch(place.partition(":")[0])

    @precondition(lambda self: self.place != "off")
    @rule()
    def another_process_turns_memory_off(self):
        cli("use", "off", env=os.environ | {"AFTERWORD_HOME": str(self.home)})
        self.place = "off"

    @rule(session=SESSIONS, boundary=st.sampled_from(["reset", "before_compaction", "close"]))
    def boundary(self, session, boundary):
        self.shown.append(getattr(self.sessions(session), boundary)() or "")

    @precondition(lambda self: self.place == "local")
    @rule(session=SESSIONS)
    def read_transcript(self, session):
        self.memory.consolidate(t.write(self.folder / f"{session}.jsonl", self.transcripts[session]), one_project=True)
        others = [entry for entry in self.expected["local"] if entry[1] != session]
        self.expected["local"] = others + [(text, session, None) for text in self.readable[session]]

    @precondition(lambda self: self.place == "local")
    @rule(data=st.data())
    def edit_memory_file(self, data):
        """Add a line, and delete another if there is one."""
        self.retain()
        self.shown.append(self.memory.briefing())
        (path,) = self.home.glob("memories/*/MEMORY.md")
        gone = data.draw(st.sampled_from([entry for entry in self.expected["local"] if entry[2]]))
        # The added line is long and random, so that it is not taken for a correction of the deleted one.
        added = f"{self._fresh()} {hashlib.sha256(str(self.count).encode()).hexdigest()}"
        path.write_text(re.sub(rf"- {re.escape(gone[0])} .*\n", "", path.read_text()) + f"- {added}\n")
        (id,) = [entry.id for entry in self.memory.list(kind="note") if entry.text == added]
        self.expected["local"].remove(gone)
        self.expected["local"].append((added, None, id))

    @precondition(lambda self: self.place != "off" and self.expected[self.place])
    @rule(data=st.data(), by_another=st.booleans())
    def forget(self, data, by_another):
        text, session, note = data.draw(st.sampled_from(self.expected[self.place]))
        if by_another:
            with Memory.open(home=self.home, background=False) as other:
                other.forget(note, session=session)
        else:
            self.memory.forget(note, session=session)
        for place, entries in self.expected.items():
            self.expected[place] = [entry for entry in entries if entry[1:] != (session, note)]
        self._ban([text, *self.readable.get(session, [])])
        self.readable[session] = []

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
            self.memory._engine.closed = True
            self.memory._engine.runner.stop(60)
            self.memory._engine.maintenance.stop(60)
        self.memory.close()
        self.memory = self._open()

    @invariant()
    def nothing_banned_is_in_a_file_prompt_or_request(self):
        sent = [*self.shown, *self.model.prompts, *(request.content.decode() for request in list(self.fake.requests))]
        assert self.banned.isdisjoint(MARKER.findall(" ".join(sent)))
        assert self.banned.isdisjoint(MARKER.findall(read_all(self.home)))

    @precondition(lambda self: not self.is_down)
    @rule()
    def nothing_is_lost_doubled_misrouted_or_resurrected(self):
        with Memory.open(home=self.home, backend="local") as local:
            local.flush()
            actual = [[(record.text, record.session) for record in backend_of(local).export()]]
            eventually(lambda: local.status().queued == 0)  # A flush does not wait for another server's forgets.
        for bank in ("one", "two"):
            actual.append(self.fake.messages(bank))
        expected = [[entry[:2] for entry in self.expected[place]] for place in PLACES[1:]]
        assert list(map(by_session, actual)) == list(map(by_session, expected))

    def teardown(self):
        """Every run ends by reading the transcripts, which hold all that was forgotten or said while off."""
        self.fake.come_up()
        try:
            self.swap("local", by_edit=False)
            for session in self.transcripts:
                self.read_transcript(session)
            self.nothing_banned_is_in_a_file_prompt_or_request()
            self.nothing_is_lost_doubled_misrouted_or_resurrected()
        finally:
            self.memory.close()
            shutil.rmtree(self.folder, ignore_errors=True)


def read_all(folder):
    """Another process reads the files, because closing a database's file here would drop this process's locks on it."""
    program = ["grep", "-rhaoE", "zq[0-9]+x", str(folder)]
    return subprocess.run(program, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_memory_matches_the_reference_model(fake):
    examples = settings(phases=[Phase.generate], max_examples=settings().max_examples // 2, stateful_step_count=30)
    run_state_machine_as_test(lambda: Machine(fake), settings=examples)


@dataclass(eq=False)
class Said:
    """A message, and how often it must and may be stored."""

    text: str
    fewest: int = 1
    most: int = 1
    reply: "Said | None" = None


@dataclass(eq=False)
class Member:
    """A session of a family. `own` was said in it, and `copied` came with a fork."""

    talk: Conversation
    copied: list = field(default_factory=list)
    own: list = field(default_factory=list)
    subagents: list = field(default_factory=list)
    is_paused: bool = False  # A hook saw it while memory was off, and none has seen it since.


class Families(RuleBasedStateMachine):
    """Sessions with subagents, forks and imported copies, whose hooks and transcripts come in any order."""

    MEMBERS = st.runner().flatmap(lambda self: st.sampled_from(self.members))

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.home = self.folder / "home"
        self.home.mkdir()
        (self.home / "config.yml").write_text(
            "memory: {backend: local, autoRecall: false}\nmemories.embeddingModel: none"
        )
        os.environ["AFTERWORD_HOME"] = str(self.home)
        self.memory = Memory.open(background=False)
        self.members, self.files, self.said = [Member(Conversation(self.folder))], [], []

    def _say(self, member, text, *, is_kept=True):
        self.said.append(
            Said(text or f"Fact zq{len(self.said)}x.", int(is_kept and not member.is_paused), int(is_kept))
        )
        member.own.append(self.said[-1])
        return self.said[-1].text

    def _spawn(self, member, *, is_kept=True):
        child = member.talk.subagent().turn("Find out.", self._say(member, "", is_kept=is_kept))
        member.subagents.append(member.own.pop())
        self.files.append(child.save())

    @rule()
    def start_session(self):
        self.members.append(Member(Conversation(self.folder)))
        self.members[-1].talk.fire("SessionStart", source="startup")

    @rule(
        member=MEMBERS,
        hooks=st.sampled_from(["none", "with transcript", "without transcript", "off"]),
        repeat=st.booleans(),
        spawns=st.booleans(),
        order=st.permutations(["save", "stop", "consolidate", "work"]),
    )
    def turn(self, member, hooks, repeat, spawns, order):
        talk, is_kept = member.talk, hooks != "off"

        def fire(name, **fields):
            if hooks != "none":
                with patch.dict(os.environ, {} if is_kept else {"AFTERWORD_BACKEND": "off"}):
                    talk.fire(name, names_transcript=hooks != "without transcript", **fields)

        if not is_kept:  # A pause reaches back to the last hook, so that what came before is settled first.
            self.read(member)
        member.is_paused = member.is_paused if hooks == "none" else not is_kept
        prompt, reply = (
            self._say(member, "yes" if repeat else "", is_kept=is_kept),
            self._say(member, "", is_kept=is_kept),
        )
        member.own[-2].reply = member.own[-1]
        fire("UserPromptSubmit", prompt=prompt)
        talk.say("user", prompt)
        if spawns:
            self._spawn(member, is_kept=is_kept)
        talk.say("assistant", reply)
        steps = {
            "save": talk.save,
            "stop": lambda: fire("Stop", last_assistant_message=reply),
            "work": self.memory.maintain,
        }
        for step in order:
            steps.get(step, lambda: self.read(member))()

    @precondition(lambda self: any(member.talk.records for member in self.members))
    @rule(member=MEMBERS, names_origin=st.booleans())
    def fork(self, member, names_origin):
        if member.talk.records:
            self.members.append(Member(member.talk.fork(names_origin=names_origin), member.copied + member.own))
            self.members[-1].talk.save()

    @rule(member=MEMBERS)
    def import_into_codex(self, member):
        """The copy has other ids, and times that are only roughly right, so it is made of what no rule covers."""
        if member.own and not member.copied and all(each.fewest for each in member.own):
            step = int((time.time() - t.START.timestamp()) / 10)
            said = [(step, record["type"], record["message"]["content"]) for record in member.talk.records]
            self.files.append(
                t.codex_import(self.folder / f"codex-{len(self.files)}", member.talk.path, said, start=step)
            )

    @rule(member=MEMBERS)
    def read(self, member):
        if member.talk.path.exists():
            self.memory.consolidate(member.talk.path, one_project=True)

    @precondition(lambda self: self.files)
    @rule(data=st.data())
    def read_a_subagent_or_an_import(self, data):
        self.memory.consolidate(data.draw(st.sampled_from(self.files)), one_project=True)

    @rule(member=MEMBERS)
    def forget_session(self, member):
        self.memory.forget(session=member.talk.id)
        for each in member.own + member.subagents:
            each.fewest = each.most = 0
        for each in member.copied:  # These go too unless the fork is known to be the fork.
            each.fewest = 0

    @rule(data=st.data())
    def forget_message(self, data):
        if entries := [entry for entry in self.memory.list(kind="turn") if MARKER.search(entry.text)]:
            entry = data.draw(st.sampled_from(entries))
            self.memory.forget(entry.id)
            (said,) = (each for each in self.said if each.text == entry.text)
            for each in filter(None, [said, said.reply]):
                each.fewest = each.most = 0

    @rule(data=st.data())
    def read_everything(self, data):
        self._read_and_check(data.draw(st.permutations(self._all_files())))

    def _all_files(self):
        return [member.talk.path for member in self.members if member.talk.path.exists()] + self.files

    def _read_and_check(self, files):
        for file in files:
            self.memory.consolidate(file, one_project=True)
        stored = Counter(entry.text for entry in self.memory.list(kind="turn"))
        assert Counter(each.text for each in self.said if each.fewest) - stored == Counter(), "lost"
        assert stored - Counter(each.text for each in self.said if each.most) == Counter(), "doubled or brought back"
        banned = MARKER.findall(" ".join(each.text for each in self.said if not each.most))
        assert set(banned).isdisjoint(MARKER.findall(read_all(self.home)))

    def teardown(self):
        try:
            for file in self._all_files():
                file.touch()
            self._read_and_check(self._all_files()[::-1])
        finally:
            self.memory.close()
            shutil.rmtree(self.folder, ignore_errors=True)


@pytest.mark.slow
def test_families_of_sessions_match_the_reference_model():
    examples = settings(phases=[Phase.generate], max_examples=settings().max_examples // 2, stateful_step_count=20)
    run_state_machine_as_test(Families, settings=examples)
