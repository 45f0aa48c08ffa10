"""Real llama.cpp on a real model. It is far too small to summarise, which makes it a test of the plumbing."""

import json

import pytest
from llama_cpp import Llama
from test_summaries import GOAL, filler

from afterword.backends.local.models import downloads

from support import transcripts as t
from support.helpers import consolidate, written
from support.tiny_model import smollm


@pytest.fixture
def calls(monkeypatch):
    complete, calls = Llama.create_chat_completion, []

    def recorded(llama, messages, **options):
        reply = complete(llama, messages, **options)
        calls.append(
            (messages[0]["content"], reply["usage"]["prompt_tokens"] + options["max_tokens"], reply["choices"][0])
        )
        return reply

    monkeypatch.setattr(Llama, "create_chat_completion", recorded)
    return calls


def test_a_session_several_windows_long(opened, configure, tmp_path, home, calls):
    configure("memories.contextWindow: 1024")
    path = t.write(tmp_path / "long.jsonl", t.pi([GOAL, "Yes", *filler(26), "We must never drop the audit table."]))
    memory = opened(model=str(smollm()))
    (outcome,) = consolidate(memory, path).outcomes

    mapped = [call for call in calls if "<conversation>" in call[0]]
    assert len(mapped) >= 4
    assert all(f"module_{number}.py" in "".join(call[0] for call in mapped) for number in range(26))
    assert 800 < max(size for _, size, _ in calls) <= 1024
    for _, _, choice in mapped:
        assert choice["finish_reason"] == "length" or "notes" in json.loads(choice["message"]["content"], strict=False)
    assert (outcome.status, "SmolLM2-135M" in outcome.engine) == ("digested", True)
    assert GOAL in written(home, "memory_summary.md")
    assert "audit table" in written(home, "memory_summary.md")

    calls.clear()
    assert (consolidate(memory, path).outcomes[0].status, calls) == ("unchanged", [])


def test_a_hub_reference_names_a_repository_and_a_file(opened, monkeypatch, calls):
    """The download is the one that the embedding model uses, so only the name is checked here."""
    asked = []
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "none")
    monkeypatch.setattr(downloads, "_from_hub", lambda *names, download: asked.append(names) or smollm())
    memory = opened(model="hf:acme/tiny-GGUF/q8/tiny.gguf")
    memory.retain("We chose Nomad because it is one binary.")
    assert "one binary" in memory.reflect("Why Nomad?").sources[0].text
    assert (asked, len(calls)) == ([("acme/tiny-GGUF", ["q8/tiny.gguf"])], 1)
