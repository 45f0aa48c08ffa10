"""What a backend adds to the contract if several machines write to it. None of this is public.

Each change carries the time at which it was asked for. A removal takes only what was asked for before it, so all
machines come to the same result, in whatever order their queues arrive.
"""

import os
import time
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from afterword._backend.contract import Backend
from afterword._records import Record, Selector

UNFINISHED = "unfinished"  # in the `details` of the messages of a turn that got no whole reply


class Removal(NamedTuple):
    """A forget of what the `selectors` select. With none, it is the erasure of the user."""

    id: str
    at: float
    selectors: Sequence[Selector] = ()
    is_awaited: bool = False  # Its caller is still waiting, so all that is stored by now may go, whatever its time.
    everywhere: bool = False  # The user is erased from the projects of other apps too.

    @classmethod
    def now(cls, *selectors: Selector) -> Self:
        return cls(os.urandom(8).hex(), time.time(), selectors, is_awaited=True)


class SharedBackend(Backend):
    def retain(self, records: Sequence[Record]) -> None:
        self.retain_as_of(records, dict.fromkeys((record.id for record in records), time.time()))

    def forget(self, selector: Selector) -> list[str]:
        return self._forget_many([selector])

    def _forget_many(self, selectors: Sequence[Selector]) -> list[str]:
        return self.remove(Removal.now(*selectors))

    def erase_user(self) -> None:
        self.remove(Removal.now())

    @abstractmethod
    def retain_as_of(
        self, records: Sequence[Record], asked_at: Mapping[str, float], turns_to_hold: Mapping[str, int] = {}
    ) -> bool:
        """Store those of the records that no later removal covers, and return whether one did. `asked_at` is by id.

        A session in `turns_to_hold` is open, and what is costly may wait until that many of its turns have gathered.
        With 0, all that has waited is due.
        """

    @abstractmethod
    def idle_sessions(self) -> set[str]:
        """Those in which something has waited for a while. The machine that would end them may be gone."""

    @abstractmethod
    def share_masked(self, session: str, masked: str, at: float) -> None:
        """Leave `SessionSecrets.dump` for the machine that gets the session's next turn."""

    @abstractmethod
    def masked_since(self, session: str, since: float) -> str | None:
        """The latest that was shared after then, as of the last call of `removals`."""

    @abstractmethod
    def finish_abandoned(self) -> None:
        """Complete the removals and writes that a machine began a while ago, for the project's users too."""

    @abstractmethod
    def remove(self, removal: Removal) -> list[str]:
        """Carry it out, leave word of it for other machines, and return the ids that went. It may be repeated."""

    @abstractmethod
    def removals(self) -> list[Removal]:
        """Ask for those of every machine. Reads from here on leave out what they cover."""

    @abstractmethod
    def users_with_removals(self, since: float) -> set[str]:
        """The `user_hash` of each user who has had one since then."""

    @abstractmethod
    def other_holders(self, keys: Collection[str]) -> list[str]:
        """The names of the projects that hold anything of this user, apart from those with these keys."""
