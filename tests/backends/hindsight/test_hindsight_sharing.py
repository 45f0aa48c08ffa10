"""One real server that holds other clients' memories, other projects' and other users'."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest

from afterword import InputError, Item, Record, UnavailableError
from afterword.backends.hindsight import client

from support.helpers import backend_of, files_holding, found
from support.hindsight_documents import extracted_facts, omp_item, released_item
from support.transcripts import START

NOMAD, THEIRS = "We deploy with Nomad.", "We deploy on Fridays."


def keep(memory, text, **options):
    memory.retain(text, **options)
    memory.flush()
    return memory


def erase(memory):
    memory.erase(everywhere=True)


@pytest.fixture
def set_up(server, bank, configure):
    """Configure with a prefix, so that omp's and the plug-ins' banks are this test's own."""

    def write(**settings):
        settings = {"apiUrl": server.url, "apiToken": server.token, "bankIdPrefix": bank} | settings
        configure("".join(f"hindsight.{name}: {value}\n" for name, value in settings.items()))

    return write


@pytest.fixture
def namesake(tmp_path):
    """Another repository with the same name as the working directory."""
    (tmp_path / "other/api/.git").mkdir(parents=True)
    return tmp_path / "other/api"


# omp and the plug-ins


@pytest.mark.parametrize(
    ("their_bank", "tag", "settings"),
    [
        ("omp", "project:api", {"shareWith": "omp"}),
        ("omp", "project:api", {"bankId": "omp"}),
        ("omp-api", "anything", {"bankId": "omp", "scoping": "per-project"}),
        ("claude-code::api", "session-7", {"shareWith": "claude-code"}),
        ("coding-agent::api", "source:chat", {"dynamicBankId": "true", "agentName": "coding-agent"}),
    ],
)
def test_another_client_s_memories_are_seen_and_survive_a_clear(
    server, bank, set_up, opened, their_bank, tag, settings
):
    server.request("POST", f"{bank}-{their_bank}/memories", json={"items": [omp_item(THEIRS) | {"tags": [tag]}]})
    set_up(**settings)
    memory = keep(opened("hindsight"), NOMAD)
    assert sorted(found(memory, "How do we deploy?")) == [THEIRS, NOMAD]
    assert memory.forget(project=True) == 1
    assert [entry.text for entry in memory.list()] == [THEIRS]


def test_omp_s_other_projects_are_not_seen(server, bank, set_up, opened):
    server.request("POST", f"{bank}-omp/memories", json={"items": [omp_item(THEIRS, "web")]})
    set_up(shareWith="omp")
    assert found(opened("hindsight"), "How do we deploy?") == []


@pytest.mark.parametrize(
    ("settings", "project", "seen"),
    [({"shareWith": "omp"}, "api", [NOMAD]), ({"shareWith": "omp"}, "web", []), ({"bankId": "omp"}, "api", [])],
)
def test_omp_sees_what_is_shared_with_it_in_that_project_only(server, bank, set_up, opened, settings, project, seen):
    set_up(**settings)
    keep(opened("hindsight"), NOMAD)
    query = {"query": "deploy", "tags": [f"project:{project}"], "tags_match": "any"}
    results = server.request("POST", f"{bank}-omp/memories/recall", json=query)["results"]
    assert [fact["text"] for fact in results] == seen


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({"dynamicBankId": "true"}, {"dynamicBankId": "true"}), ({"shareWith": "omp"}, {"bankId": "omp"})],
)
def test_two_repositories_of_one_name_stay_apart(set_up, opened, namesake, theirs, ours):
    set_up(**theirs)
    keep(opened("hindsight", cwd=namesake), THEIRS).close()
    set_up(**ours)
    memory = keep(opened("hindsight"), NOMAD)
    assert found(memory, "How do we deploy?") == [NOMAD]
    assert [entry.text for entry in memory.list()] == [NOMAD]
    assert {hit.text for hit in memory.reflect("How do we deploy?").sources} == {NOMAD}


@pytest.mark.parametrize(
    ("their_bank", "advice"),
    [
        ("omp", "set `hindsight.shareWith: omp`."),
        ("omp-api", "`hindsight.scoping: per-project`"),
        ("claude-code::api", "set `hindsight.shareWith: claude-code`."),
        ("claude_code", "set `hindsight.bankId: claude_code`."),
    ],
)
def test_doctor_names_the_setting_that_leads_to_another_client_s_bank(server, bank, set_up, opened, their_bank, advice):
    server.request("POST", f"{bank}-{their_bank}/memories", json={"items": [omp_item(THEIRS)]})
    set_up()
    (check,) = [check for check in opened("hindsight").check() if check.name == "other clients"]
    assert f"{bank}-{their_bank} has 1 document" in check.detail
    assert advice in check.detail


def test_doctor_does_not_take_our_own_documents_for_another_client_s(set_up, opened):
    set_up(bankId="omp")
    assert "other clients" not in [check.name for check in keep(opened("hindsight"), NOMAD).check()]


def test_a_forget_leaves_another_project_s_copy_of_the_session_s_other_messages(server, bank, set_up, opened, namesake):
    set_up(scoping="global")
    for memory in (opened("hindsight", cwd=namesake), opened("hindsight")):
        ids = memory.retain_many(Item(text, "Ana", session="s", ref=text) for text in ("One", "Two"))
        memory.flush()
    memory.forget(ids[0])
    assert server.texts(f"{bank}-afterword") == ["Two", "Two"]


# Metadata


@pytest.mark.parametrize("scoping", ["tagged", "per-project", "global"])
def test_where_finds_what_better_matches_would_crowd_out(set_up, opened, scoping):
    set_up(scoping=scoping)
    memory = opened("hindsight")
    memory.retain_many(Item(f"Soup recipe number {number}.") for number in range(5))
    keep(memory, "Lunch was bread, cheese and then some soup.", metadata={"topic": "diary"})
    hits = memory.recall("soup recipe", where={"topic": "diary"}, max_tokens=12)
    assert [hit.metadata for hit in hits] == [{"topic": "diary"}]


@pytest.mark.parametrize(("scoping", "everywhere"), [("tagged", True), ("global", False)])
def test_metadata_hides_nothing_from_other_projects(set_up, opened, scoping, everywhere):
    set_up(scoping=scoping)
    keep(opened("hindsight"), NOMAD, everywhere=everywhere, metadata={"topic": "ops"}).close()
    set_up()
    other = opened("hindsight", project="web")
    assert found(other, "deploy") == [NOMAD]
    assert found(other, "deploy", where={"topic": "ops"}) == [NOMAD]


# Erasing a user


def banks_of(server, bank):
    """Those that are named after a user or hold a document. The rest have only the marks of erasures."""
    names = (name for name in server.banks() if name.startswith(bank))
    return sorted(name.removeprefix(f"{bank}-") for name in names if "alice" in name or server.documents(quote(name)))


def test_an_erased_user_s_bank_is_gone_and_no_read_brings_it_back(server, bank, set_up, opened, home):
    set_up(bankMission="Be brief")
    alice = keep(opened("hindsight", user="alice"), NOMAD)
    keep(opened("hindsight", user="malice"), NOMAD)
    for _ in range(2):
        erase(alice)
    for read in (alice.briefing, alice.list, alice.export, alice.status, alice.check):
        read()
    assert alice.recall("deploy") == alice.reflect("How do we deploy?").sources == []
    assert banks_of(server, bank) == ["afterword::malice"]
    assert files_holding(home, "-alice") == files_holding(home, '"alice') == []


def test_a_write_after_an_erase_sets_the_bank_up_again(server, bank, set_up, opened):
    set_up(bankMission="Be brief")
    still_open = keep(opened("hindsight", user="alice"), NOMAD)
    erase(opened("hindsight", user="alice"))
    keep(still_open, NOMAD)
    overrides = server.request("GET", f"{bank}-afterword::alice/config")["overrides"]
    assert found(still_open, "deploy") == [NOMAD]
    assert overrides["reflect_mission"] == "Be brief"
    assert "afterword-verbatim" in overrides["retain_strategies"]


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({"dynamicBankId": "true"}, ["afterword-staging::alice", "afterword::alice", "afterword::shop::bob"]),
        ({"scoping": "per-project"}, ["afterword-alice", "afterword-shop::bob", "afterword-staging::alice"]),
    ],
)
def test_an_erase_reaches_unknown_projects_and_nobody_else(
    server, bank, set_up, opened, home, tmp_path, settings, left
):
    set_up(bankId="afterword-staging")
    elsewhere = {"home": tmp_path / "elsewhere", "config": home / "config.yml"}
    keep(opened("hindsight", project="shop", user="alice", **elsewhere), NOMAD).close()
    set_up(**settings)
    for project, user in (("Blog", "alice"), ("a/b", "alice"), ("alice", None), ("shop", "bob")):
        keep(opened("hindsight", project=project, user=user, **elsewhere), NOMAD)
    erase(keep(opened("hindsight", project="shop", user="alice"), NOMAD))
    assert banks_of(server, bank) == left


def test_a_project_s_bank_with_the_same_name_as_the_user_s_loses_only_the_user_s_memories(server, bank, set_up, opened):
    set_up(dynamicBankId="true")
    keep(opened("hindsight", project="alice"), THEIRS).close()
    set_up()
    erase(keep(opened("hindsight", user="alice"), NOMAD))
    assert server.texts(f"{bank}-afterword::alice") == [THEIRS]


@pytest.mark.parametrize(("project", "left"), [("alice", ["afterword::alice"]), ("shop", [])])
def test_a_released_bank_is_erased_unless_it_is_a_project_s(server, bank, set_up, opened, project, left):
    item = released_item(Record(id="n", text=NOMAD, at=START), opened("off", project=project).scope)
    server.request("POST", f"{bank}-afterword::alice/memories", json={"items": [item]})
    set_up()
    erase(opened("hindsight", user="alice"))
    assert banks_of(server, bank) == left


def test_a_bank_that_is_no_user_s_is_not_erased(server, bank, set_up, opened):
    set_up()
    with pytest.raises(InputError, match="not one user's"):
        backend_of(keep(opened("hindsight"), NOMAD)).erase_user()
    assert banks_of(server, bank) == ["afterword"]


def test_an_erase_waits_for_a_running_write(server, bank, set_up, opened, monkeypatch):
    name, gate = f"{bank}-afterword::alice", threading.Event()
    server.extract_facts(name)
    monkeypatch.setattr(server.model, "answer", lambda prompt: gate.wait(60) and extracted_facts(prompt))
    server.request("POST", f"{name}/memories", json={"items": [omp_item(NOMAD)], "async": True})
    set_up(retainTimeoutMs=200)
    with pytest.raises(UnavailableError, match="still processing"):
        erase(opened("hindsight", user="alice"))
    gate.set()
    set_up()
    erase(opened("hindsight", user="alice"))
    assert banks_of(server, bank) == []


# Connections


def sockets_to(server):
    """This process's connections to the server, on Linux."""
    links = {os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    port = f":{int(server.url.rpartition(':')[2]):04X}"
    return {row[9] for row in rows if row[2].endswith(port) and f"socket:[{row[9]}]" in links}


def test_all_users_share_a_bounded_pool_that_the_last_one_closes(server, set_up, opened, monkeypatch):
    monkeypatch.setattr(client, "_CONNECTIONS", 4)
    set_up()
    first, *others = (opened("hindsight", user=f"user-{number}", background=False) for number in range(20))
    with ThreadPoolExecutor(20) as threads:
        list(threads.map(lambda memory: memory.recall("deploy"), [first, *others]))
    assert 0 < len(sockets_to(server)) <= 4
    for memory in others:
        memory.close()
    assert first.status().healthy
    first.close()
    assert not sockets_to(server)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_makes_connections_of_its_own(server, set_up, opened):
    set_up()
    memory = opened("hindsight", background=False)
    memory.recall("deploy")
    inherited = sockets_to(server)
    if not (child := os.fork()):
        try:
            memory.recall("deploy")
            os._exit(0 if sockets_to(server) - inherited else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert memory.status().healthy
