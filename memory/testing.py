"""The conformance suite that every backend must pass. It needs pytest.

from afterword.testing import BackendConformance

class TestMine(BackendConformance):
    backend = "mine"
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, ClassVar

import pytest

from afterword import BackendError, Item, Memory, Record
from afterword._records import record_from_json
from afterword._types import Metadata

__all__ = ["BackendConformance"]

Opener = Callable[..., Memory]
_THEN = datetime(2023, 5, 8, 19, 17, tzinfo=timezone(timedelta(hours=8)))


class BackendConformance:
    """Name the backend in `backend`. If it needs settings, override the `config` fixture."""

    backend: ClassVar[str]

    @pytest.fixture
    def config(self) -> str:
        """The text of config.yml. Each test must get a store of its own."""
        return ""

    @pytest.fixture
    def opener(self, tmp_path: Path, config: str) -> Iterator[Opener]:
        path = tmp_path / "conformance.yml"
        path.write_text(config, encoding="utf-8")
        with ExitStack() as stack:

            def open_memory(
                project: str = "one/api", user: str | None = None, *, name: str | None = None, **options: Any
            ) -> Memory:
                folder = tmp_path / project
                (folder / ".git").mkdir(parents=True, exist_ok=True)
                memory = Memory.open(
                    home=tmp_path / "home",
                    config=path,
                    cwd=folder,
                    project=name,
                    user=user,
                    backend=self.backend,
                    **options,
                )
                return stack.enter_context(memory)

            yield open_memory

    def test_an_empty_store_is_healthy_and_finds_nothing(self, opener: Opener) -> None:
        memory = opener()
        assert memory.recall("How do we deploy?") == []
        assert _stored(memory) == []
        assert memory.status().healthy
        assert memory.status().last_error is None

    def test_the_best_hit_comes_first_and_outlives_the_process(self, opener: Opener) -> None:
        with opener() as memory:
            note = memory.retain("We deploy the gateway with Nomad.")
            memory.retain("The staging database is restored every Sunday.")
            memory.flush()
        hits = opener().recall("How do we deploy the gateway?")
        assert hits[0].id == note
        assert hits[0].text == "We deploy the gateway with Nomad."

    def test_a_hit_carries_its_source(self, opener: Opener) -> None:
        memory = _with(
            opener(), Item("I adopted a greyhound named Pixel.", speaker="Ana", at=_THEN, session="s-1", ref="D1:3")
        )
        hit = memory.recall("greyhound Pixel")[0]
        assert hit.speaker == "Ana"
        assert hit.at == _THEN
        assert hit.session == "s-1"
        assert hit.ref == "D1:3"

    def test_limit_and_dates_bound_the_hits(self, opener: Opener) -> None:
        texts = [
            "The kiln cracked two bowls.",
            "A new kiln shelf arrived from Leeds.",
            "Glaze ran all over the kiln floor.",
        ]
        memory = _with(opener(), *(Item(text, at=_THEN + timedelta(days=day)) for day, text in enumerate(texts)))
        assert len(memory.recall("kiln", limit=2)) == 2
        hits = memory.recall("kiln", since=_THEN + timedelta(days=1), until=_THEN + timedelta(days=2))
        assert [hit.text for hit in hits] == [texts[1]]

    def test_a_resend_does_not_double(self, opener: Opener) -> None:
        item = Item("The lease ends in June.", speaker="Ana", at=_THEN, session="s-1", ref="r1")
        assert len(_stored(_with(_with(opener(), item), item))) == 1

    def test_export_is_whole_and_in_order(self, opener: Opener) -> None:
        items = [
            Item(
                f'Step {n}: ünïcode, 東京, "quotes"\nand a second line.',
                "Ana",
                _THEN + timedelta(seconds=n),
                "s/1",
                f"r{n}",
            )
            for n in range(6)
        ]
        records = _stored(_with(opener(), *items))
        assert [Item(r.text, r.speaker, r.at, r.session, r.ref) for r in records] == items
        assert {record.at.utcoffset() for record in records} == {timedelta(hours=8)}

    @pytest.mark.parametrize(
        "query",
        ['"', "a/b:c OR (d", "🦊", "???", "NEAR(x", "'; DROP TABLE x; --", "\x00\ud800", "x" * 5000],
        ids=range(8),
    )
    def test_any_query_is_only_text(self, opener: Opener, query: str) -> None:
        assert isinstance(_with(opener(), Item("We deploy with Nomad.")).recall(query), list)

    def test_forget_by_id_and_by_session(self, opener: Opener) -> None:
        memory = _with(
            opener(), Item("The heron nests by the weir.", session="a"), Item("The otter hunts at dusk.", session="b")
        )
        note = memory.retain("The badger digs under the shed.")
        memory.flush()
        assert memory.forget(note) == 1
        assert memory.forget(note) == 0
        assert memory.forget(session="a") == 1
        assert [record.text for record in _stored(memory)] == ["The otter hunts at dusk."]
        assert not any("badger" in hit.text for hit in memory.recall("badger shed"))

    def test_a_forgotten_note_can_be_kept_again(self, opener: Opener) -> None:
        memory = _with(opener(), Item("We deploy with Nomad."))
        memory.forget(_stored(memory)[0].id)
        assert len(_stored(_with(memory, Item("We deploy with Nomad.")))) == 1

    def test_projects_of_one_name_and_users_are_kept_apart(self, opener: Opener) -> None:
        memories = [opener("one/api"), opener("two/api"), opener("one/api", "ana"), opener("one/api", "Ana")]
        for number, memory in enumerate(memories):
            _with(memory, Item(f"The vault code is kept by keeper{number}."))
        memories[0].forget(project=True)
        found = [[hit.text for hit in memory.recall("Who keeps the vault code?")] for memory in memories]
        assert found == [[], *([f"The vault code is kept by keeper{number}."] for number in (1, 2, 3))]

    def test_a_named_project_is_the_same_in_any_folder(self, opener: Opener) -> None:
        _with(opener("releases/1", name="shop"), Item("We deploy with Nomad."))
        assert [entry.text for entry in opener("releases/2", name="shop").list()] == ["We deploy with Nomad."]
        assert opener("releases/1", name="blog").list() == []
        assert opener("releases/1").list() == []

    def test_settings_can_be_given_in_code(self, opener: Opener) -> None:
        memory = opener(settings={"memory": {"autoRetain": False}})
        with memory.session() as session:
            session.after_turn("Invoices must be rounded half to even.", "Understood.")
        assert memory.list() == []

    def test_for_user_is_that_user_s_memory_and_no_one_else_s(self, opener: Opener) -> None:
        memory = opener()
        for user in ("ana", "ben"):
            memory.for_user(user).retain(f"The vault code is kept by {user}.")
        memory.flush()
        hits = opener(user="ana").recall("Who keeps the vault code?")
        assert [hit.text for hit in hits] == ["The vault code is kept by ana."]
        assert [entry.text for entry in memory.for_user("ben").list()] == ["The vault code is kept by ben."]
        assert memory.list() == []

    def test_erase_removes_one_user_from_every_project(self, opener: Opener) -> None:
        api, web = opener("one/api"), opener("two/web")
        for memory in (api, api.for_user("ana"), web.for_user("ana"), api.for_user("ben")):
            memory.retain("I prefer small commits.", everywhere=True)
            _with(memory, Item("I adopted a greyhound.", "Ana", _THEN, "a"))
        api.for_user("ana").session("b").after_turn("This turn is still held.", "Yes.")
        api.for_user("ana").erase(everywhere=True)
        assert api.for_user("ana").list() == []
        assert web.for_user("ana").recall("greyhound") == []
        assert len(api.for_user("ben").list()) == 2
        assert len(api.list()) == 2
        assert len(_with(api.for_user("ana"), Item("I adopted a greyhound.", "Ana", _THEN, "a")).list()) == 1

    def test_a_global_note_reaches_every_project_and_survives_a_clear(self, opener: Opener) -> None:
        first = opener("one/api")
        first.retain("I prefer small commits.", everywhere=True)
        first.flush()
        first.forget(project=True)
        assert [hit.text for hit in opener("two/web").recall("small commits")] == ["I prefer small commits."]
        assert opener("two/web", "ana").recall("small commits") == []

    def test_list_has_what_was_retained_and_filters_it(self, opener: Opener) -> None:
        memory = opener()
        first, second = memory.retain_many(
            [
                Item("The heron nests by the weir.", "Ana", _THEN, "a"),
                Item("The otter hunts at dusk.", "Ben", _THEN + timedelta(days=1), "b"),
            ]
        )
        note, shared = memory.retain("We deploy with Nomad."), memory.retain("I like tabs.", everywhere=True)
        kinds = {entry.id: entry.kind for entry in memory.list()}
        assert list(kinds.items()) == [(first, "turn"), (second, "turn"), (note, "note"), (shared, "global")]
        assert [entry.id for entry in memory.list(kind="note")] == [note, shared]
        assert [entry.id for entry in memory.list(session="a")] == [first]
        assert [entry.id for entry in memory.list(kind="turn", since=_THEN + timedelta(days=1))] == [second]

    def test_pages_make_up_the_whole_list(self, opener: Opener) -> None:
        memory = opener()
        ids = memory.retain_many(Item(f"Step {n} is done.", "Ana", _THEN + timedelta(minutes=n), "a") for n in range(5))
        note = memory.retain("We deploy with Nomad.")
        pages = [[entry.id for entry in memory.list(offset=offset, limit=4)] for offset in (0, 4, 8)]
        assert pages == [ids[:4], [ids[4], note], []]
        newest = memory.list(kind="turn", newest_first=True, offset=1, limit=2)
        assert [entry.text for entry in newest] == ["Step 3 is done.", "Step 2 is done."]

    def test_where_filters_by_metadata_or_is_refused(self, opener: Opener) -> None:
        """A backend need not support `where`, but it must not ignore it."""
        memory = opener()
        diet: Metadata = {"topic": "diet", "stars": 1, "checked": True}
        note = memory.retain("The soup has no nuts.", metadata=diet)
        memory.retain("The soup kitchen closes at nine.", metadata={"topic": "hours", "stars": "1"})
        _with(memory, Item("I spilled the soup.", "Ana", _THEN, "a", metadata={"topic": "diet"}), Item("Soup is on."))
        try:
            hits = memory.recall("soup", where={"topic": "diet"})
        except BackendError as error:
            assert "cannot filter by metadata" in str(error)
            return
        assert {hit.text: hit.metadata for hit in hits} == {
            "The soup has no nuts.": diet,
            "I spilled the soup.": {"topic": "diet"},
        }
        assert [hit.id for hit in memory.recall("soup", where={"stars": 1}, limit=1)] == [note]
        assert memory.recall("soup", where={"topic": "hours", "stars": 1}) == []
        assert memory.recall("soup", where={"checked": 1}) == []
        assert [entry.metadata for entry in memory.list(kind="note", where={"topic": "diet"})] == [diet]
        other = opener("two/web")
        other.import_lines(memory.export())
        assert other.list(where={"topic": "diet"}) == memory.list(where={"topic": "diet"})

    def test_get_gives_an_entry_with_the_messages_around_it(self, opener: Opener) -> None:
        memory = opener()
        ids = memory.retain_many(Item(f"Step {n} is done.", "Ana", _THEN + timedelta(minutes=n), "a") for n in range(6))
        memory.retain_many([Item("Another session.", "Ben", _THEN + timedelta(seconds=90), "b")])
        entry = memory.get(ids[1], context=2)
        assert entry is not None
        assert entry.text == "Step 1 is done."
        assert [each.id for each in entry.before] == ids[:1]
        assert [each.text for each in entry.after] == ["Step 2 is done.", "Step 3 is done."]
        assert memory.get("no-such-id") is None

    def test_a_short_id_stands_for_the_whole_one(self, opener: Opener) -> None:
        memory = opener()
        (id,) = memory.retain_many([Item("I adopted a greyhound.", "Ana", _THEN, "monday-morning")])
        assert memory.full_id(id[:8]) == id
        assert memory.full_id("monday", of="session") == "monday-morning"
        assert opener("two/web").full_id(id[:8]) == id[:8]

    def test_sessions_come_newest_first_with_their_sizes(self, opener: Opener) -> None:
        later = _THEN + timedelta(days=1)
        said = [("Plan the trip.", _THEN, "a"), ("Book a train.", later, "b"), ("And a room.", later, "b")]
        memory = _with(opener(), *(Item(text, "Ana", at, session) for text, at, session in said))
        assert [session.id for session in memory.sessions()] == ["b", "a"]
        assert [session.messages for session in memory.sessions(since=later)] == [2]
        assert [session.title for session in memory.sessions(offset=1, limit=1)] == ["Plan the trip."]

    def test_a_replaced_note_is_listed_as_superseded(self, opener: Opener) -> None:
        memory = opener()
        memory.retain("Releases go out on Mondays.", replaces=memory.retain("Releases go out on Fridays."))
        assert [entry.superseded for entry in memory.list()] == [True, False]

    def test_an_export_imports_into_another_project(self, opener: Opener) -> None:
        memory = _with(opener("one/api"), Item("We deploy with Nomad."), Item("I adopted a greyhound.", "Ana", _THEN))
        other = opener("two/web")
        other.import_lines(memory.export())
        assert other.list() == memory.list()

    def test_consolidate_stores_a_transcript_once(self, opener: Opener, tmp_path: Path) -> None:
        said = {"user": "Why is the export slow?", "assistant": "It builds one giant query."}
        path = tmp_path / "chat.json"
        path.write_text(json.dumps([{"role": role, "content": text} for role, text in said.items()]), encoding="utf-8")
        memory = opener()
        assert [result.status for result in memory.consolidate(path).sessions] in (["digested"], ["retained"])
        memory.consolidate(path)
        assert sorted(entry.text for entry in memory.list(kind="turn")) == sorted(said.values())

    def test_reflect_answers_with_sources(self, opener: Opener) -> None:
        answer = _with(opener(), Item("We chose Nomad because it is one binary.")).reflect("Why did we choose Nomad?")
        assert answer.text
        assert "one binary" in answer.sources[0].text

    def test_one_session_tells_the_next(self, opener: Opener) -> None:
        memory = opener()
        with memory.session(os.urandom(4).hex()) as session:
            session.after_turn("Invoices must be rounded half to even.", "Understood.")
        memory.flush()
        turn = memory.session().before_turn("How are invoices rounded?")
        assert "half to even" in turn.system_prompt
        assert any("half to even" in hit.text for hit in turn.hits)
        assert [tool.name for tool in turn.tools] == ["retain", "recall", "reflect"]


def _with(memory: Memory, *items: Item) -> Memory:
    memory.retain_many(items)
    memory.flush()
    return memory


def _stored(memory: Memory) -> list[Record]:
    return [record_from_json(json.loads(line)) for line in memory.export()[1:]]
