"""The command, and whom its server answers. These need no browser."""

import os
import socket
import sys
from pathlib import Path

import httpx
import pytest

from afterword.viewer.server import listen

from support import ROOT
from support.browser import signed_in, viewer
from support.helpers import cli, eventually, python

pytestmark = pytest.mark.slow


@pytest.fixture
def memory(configure, opened):
    configure("memory.backend: local\nmemories.embeddingModel: none")
    memory = opened(background=False)
    memory.retain("We deploy with Nomad.")
    return memory


@pytest.fixture
def client(memory):
    with viewer() as link, signed_in(link) as client:
        yield client


def test_a_link_signs_in_once_and_nothing_is_served_without_its_cookie(memory):
    with viewer() as link, httpx.Client(trust_env=False) as stranger:
        for wrong in (link + "x", link.partition("=")[0], link + "é"):
            assert stranger.get(wrong).status_code == 403
        with signed_in(link) as client:
            assert "Nomad" in client.get("").text
            (cookie,) = client.cookies.jar
            assert cookie.has_nonstandard_attr("HttpOnly") and len(cookie.path) > 16
            for url in (link, client.base_url, client.base_url.join("/"), client.base_url.join(cookie.path)):
                for headers in ({}, {"Cookie": f"{cookie.name}=guess"}):
                    refusal = stranger.get(url, headers=headers)
                    assert refusal.status_code == 403
                    assert "Nomad" not in refusal.text and cookie.path not in refusal.text + str(refusal.headers)


def test_only_its_own_names_are_answered(client):
    port = client.base_url.port
    assert client.get("", headers={"Host": f"localhost:{port}"}).status_code == 200
    for host in (f"rebound.example:{port}", f"127.0.0.1.example:{port}", f"localhost:{port}0", "localhost", ""):
        refusal = client.get("", headers={"Host": host})
        assert refusal.status_code == 400 and "Nomad" not in refusal.text, host


def test_writes_are_taken_only_from_its_own_origin(client, memory):
    own = client.headers.pop("Origin")
    refused = [{}, *({"Origin": each} for each in ("null", f"{own}0", f"{own}.example", "http://127.0.0.1"))]
    refused += [{"Origin": own, "Sec-Fetch-Site": each} for each in ("same-site", "cross-site", "none")]
    for headers in refused:
        assert client.post("save", data={"text": "Refused."}, headers=headers).status_code == 403, headers
    assert client.get("save", params={"text": "Refused."}).status_code == 404
    client.post("save", data={"text": "By origin."}, headers={"Origin": own})
    client.post("save", data={"text": "By site."}, headers={"Sec-Fetch-Site": "same-origin"})
    assert [each.text for each in memory.list()] == ["We deploy with Nomad.", "By origin.", "By site."]


def test_every_answer_has_the_content_policy_and_none_leads_to_another_site(client):
    for answer in (client.get(""), client.get("nowhere"), client.put(""), client.get(client.base_url.join("/"))):
        assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'self';")
        assert answer.headers["Cache-Control"] == "no-store"
        assert not any(name.startswith("access-control") for name in answer.headers)
    for back in ("//other.example/", "http://other.example/", ".//other.example", "\\\\other.example", "a\r\nB: c"):
        answer = client.post("sync", data={"back": back}, follow_redirects=False)
        assert answer.next_request.url.netloc == client.base_url.netloc and "B" not in answer.headers


def test_bad_input_gets_a_clear_page_and_changes_nothing(client, memory):
    for address, status, words in (
        ("sessions?page=0", 400, "whole number"),
        (f"sessions?page={'9' * 5000}", 400, "whole number"),
        ("search?until=9999-12-31", 200, "must be a date"),
        ("search?q=a&page=999999", 200, "Nothing found"),
        ("changes?kind=all", 400, "must be one of"),
        ("entry?id=%00%ff", 404, "No memory"),
        ("session", 404, "No session"),
        ("forget?" + "&".join(f"id={number}" for number in range(51)), 400, "at most 50"),
        ("../no-such-project/", 400, "There is no project"),
    ):
        answer = client.get(client.base_url.join(address))
        assert answer.status_code == status and words in answer.text, address
    for action, fields in (("save", {"text": " "}), ("save", {"text": "x", "id": "0" * 32}), ("share", {})):
        assert client.post(action, data=fields).status_code == 400, action
    assert client.post("save", data={"text": "x" * 200_000}).status_code == 413
    assert len(memory.list()) == 1


def test_it_listens_on_loopback_only_and_names_a_port_that_is_taken():
    with listen(0) as listener:
        address, port = listener.getsockname()
        assert (listener.family, address) == (socket.AF_INET, "127.0.0.1")
        assert f"Cannot listen on port {port}" in cli("ui", "--port", port, code=1).stderr
    with viewer("--port", port) as link:
        assert link.startswith(f"http://127.0.0.1:{port}/")


def test_the_browser_is_opened_with_a_link_of_its_own(tmp_path, monkeypatch):
    program, opened = tmp_path / "browser", tmp_path / "opened"
    program.write_text(f'#!/bin/sh\necho "$1" > "{opened}"\n')
    program.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(program))
    with viewer(has_browser=True) as printed:
        for link in (eventually(lambda: opened.exists() and opened.read_text().strip()), printed):
            with signed_in(link) as client:
                assert "Memory is off" in client.get("").text


def test_one_user_sees_no_other_users_memory(memory):
    memory.for_user("1").retain("The first likes tea.")
    other = memory.for_user("2").retain("The second likes coffee.")
    with viewer("--user", "1") as link, signed_in(link) as client:
        page = client.get("search?q=likes").text
        assert "likes tea" in page and "coffee" not in page
        assert client.get("entry", params={"id": other}).status_code == 404


def test_other_commands_do_not_import_the_web_libraries():
    program = "import sys, afterword.cli.app; print({'starlette', 'uvicorn', 'jinja2'} & set(sys.modules))"
    assert python(program).stdout == "set()\n"


def test_the_example_of_make_ui_starts_and_leaves_nothing_behind(tmp_path, home):
    (scratch := tmp_path / "scratch").mkdir()
    command, variables = [sys.executable, ROOT / "examples/viewer.py"], os.environ | {"TMPDIR": str(scratch)}
    with viewer(command=command, env=variables) as link, signed_in(link) as client:
        briefing = client.get("").text
        assert "1 team note to review" in briefing and "1 line left out" in briefing
        for screen in ("", "team", "sessions", "search", "changes", "projects"):
            assert 'class="empty"' not in client.get(screen).raise_for_status().text, screen
    assert not (home.exists() or any(scratch.iterdir()) or any(Path.home().iterdir()))
