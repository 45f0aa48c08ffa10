"""Whether a turn on `local` costs more with 10,000 users than with 100, and how much memory they take. Linux only."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path

from harness import peak_megabytes, report, scratch
from service import MARKER, User, make_users

from afterword import Memory

_FEW, _MANY = 100, 10_000
_ROUNDS = 5  # A hundred users are too few to time once, so each round has others, in an agent dir of their own.
_REPLY = "Thank you, I have noted that."


def measure(data: Path) -> None:
    """Each side has a process. They take turns, so that a change in the machine's pace falls on both."""
    users = make_users(_MANY, "many", share_who_end=1)
    returning = random.Random(0).sample(users, _FEW * _ROUNDS)
    groups = [make_users(_FEW, number, share_who_end=1) for number in range(_ROUNDS)]
    with scratch() as root, _Process() as of_few, _Process() as of_many:
        large, smalls = of_many.Shop(root / "many"), [of_few.Shop(root / f"few-{each}") for each in range(_ROUNDS)]
        totals = []
        for name, visitors, is_new in (("new", users, True), ("returning", returning, False)):
            few, many = Counter(), Counter()
            for number, (small, group) in enumerate(zip(smalls, groups, strict=True)):
                many.update(large.serve(visitors[number::_ROUNDS], is_new))
                few.update(small.serve(group, is_new))
            totals.append([1000 * each["cpu"] / each["turns"] for each in (few, many)])
            _compare(f"CPU for a {name} user's turn, with {_FEW} users; with {_MANY:,}", *totals[-1])
            for count, each in ((_FEW, few), (_MANY, many)):
                figures = f"{each['own']:,} of {each['turns']:,}; {each['others']}; {each['degraded']}"
                report(f"{name.title()} users among {count:,}: given their fact; another's; degraded turns", figures)
        _compare("With as many new users as returning ones", *(sum(side) / 2 for side in zip(*totals, strict=True)))
        report(f"Peak memory with {_MANY:,} users", f"{large.peak_megabytes():.0f} MB")
        large.close()
        with _open(root / "many", background=False) as memory:
            found = [_markers(memory.for_user(user.id).recall(user.question, budget="low")) for user in users]
        right = sum(markers == {user.marker} for user, markers in zip(users, found, strict=True))
        report("Users whose search finds their fact and nobody else's", f"{right:,} of {_MANY:,}")


class Shop:
    """One agent dir, once a few users have made it load all that it needs."""

    def __init__(self, home: Path) -> None:
        self._memory = _open(home, background=True)
        for is_new in (True, False):
            self.serve(make_users(2, "warm-up", share_who_end=1), is_new)

    def serve(self, users: Sequence[User], is_new: bool) -> Counter[str]:
        """Each has a conversation of one turn, to tell their fact or to ask for it. Work in the background counts."""
        counts, started = Counter(turns=len(users)), time.process_time()
        for user in users:
            prompt = user.fact if is_new else user.question
            with self._memory.for_user(user.id).session() as session:
                turn = session.before_turn(prompt)
                session.after_turn(prompt, _REPLY)
            given = _markers([turn.system_prompt, turn.context])
            counts.update(own=int(user.marker in given), others=len(given - {user.marker}), degraded=int(turn.degraded))
        self._wait_until_idle()
        counts.update(cpu=time.process_time() - started)
        return counts

    def peak_megabytes(self) -> float:
        return peak_megabytes()

    def close(self) -> None:
        self._memory.close()

    def _wait_until_idle(self) -> None:
        while True:
            before = time.process_time()
            time.sleep(1.2)
            if time.process_time() - before < 0.02 and not self._memory.has_pending_work:
                return


class _Process(BaseManager):
    def __init__(self) -> None:
        super().__init__(ctx=get_context("spawn"))


_Process.register("Shop", Shop)


def _open(home: Path, *, background: bool) -> Memory:
    """With the settings of examples/service.py."""
    settings = {"memories": {"profile": "assistant"}}
    return Memory.open(home=home, backend="local", project="shop", settings=settings, background=background)


def _markers(given: object) -> set[str]:
    return set(MARKER.findall(str(given)))


def _compare(label: str, few: float, many: float) -> None:
    report(label, f"{few:.1f} ms; {many:.1f} ms ({many / few:.2f} times)")
