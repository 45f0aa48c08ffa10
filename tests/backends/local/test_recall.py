import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from afterword import Item
from afterword._text.strings import estimate_tokens
from afterword.backends.local.search.wording import spans_named

from support.helpers import cli, eventually, found, python

NOMAD = "We deploy with Nomad."
OTHERS = [
    "The staging database is restored every Sunday.",
    "Ana reviews all schema changes.",
    "Logs are kept for thirty days.",
]
budgets = pytest.mark.parametrize("budget", ["low", "mid"])


@pytest.fixture
def holding(opened):
    def fill(*items, **options):
        memory = opened(**options)
        memory.retain_many(item if isinstance(item, Item) else Item(item) for item in (*OTHERS, *items))
        return memory

    return fill


@budgets
@pytest.mark.parametrize(
    ("text", "queries"),
    [
        (
            "Fixed parseUserConfig in src/auth/token_store.py",
            ["parseUserConfig", "parse_user_config", "user config", "token_store.py", "src/auth/token_store.py"],
        ),
        ('He said "a/b: c" OR NOT d* (maybe)', ['"a/b: c" OR', "NOT d* (maybe"]),
        ("我们决定使用数据库迁移工具来升级系统", ["数据库迁移", "升级"]),
        ("東京のサーバーは毎週再起動します", ["サーバー", "再起動"]),
        ("Le café de Zoë est fermé", ["cafe ferme", "ZOE", "cafe\u0301"]),
        ("Сервер перезапускается ночью", ["сервер"]),
        ("Shipped it 🚀", ["🚀"]),
    ],
)
def test_awkward_text_is_found(holding, budget, text, queries):
    memory = holding(text)
    assert {query: found(memory, query, budget=budget)[:1] for query in queries} == {query: [text] for query in queries}


def test_meaning_finds_what_keywords_miss(holding):
    text = "My vehicle would not start this morning."
    memory = holding(text)
    assert found(memory, "car trouble", budget="low") == []
    assert found(memory, "car trouble") == [text]


@pytest.mark.parametrize("budget", ["low", "mid", "high"])
def test_unrelated_queries_and_role_labels_find_nothing(holding, budget):
    memory = holding(Item("I fixed the flaky login test.", "assistant", session="s"))
    for query in ("boiling point of tungsten", "assistant", "?!"):
        assert found(memory, query, budget=budget) == [], query


@pytest.mark.slow
def test_high_looks_at_more_candidates_than_mid(holding):
    """Every copy matches better than the last note does, and together they fill the candidates of `mid`."""
    copies = [Item("The kiln cracked.", session=f"s-{number}") for number in range(100)]
    other = "A shelf for the kiln arrived from Leeds after the old one cracked."
    memory = holding(*copies, other)
    assert found(memory, "the kiln cracked", budget="mid") == ["The kiln cracked."]
    assert other in found(memory, "the kiln cracked", budget="high")


@pytest.mark.slow
def test_low_loads_no_model(holding):
    holding(NOMAD).flush()
    program = (
        "import sys, afterword; print(afterword.Memory.open(backend='local').recall('deploy',"
        " budget='low')[0].text, 'onnxruntime' in sys.modules)"
    )
    assert python(program).stdout == f"{NOMAD} False\n"


@pytest.mark.slow
def test_a_long_turn_is_split_and_hits_fit_the_budget(holding):
    padding = " ".join(f"Step {number} of the build went as planned." for number in range(200))
    memory = holding(
        Item(f"{padding}\n\nThe zeppelin cache was the culprit.\n\n{padding}", "assistant", session="s", ref="r")
    )
    hit = memory.recall("zeppelin cache")[0]
    assert "zeppelin" in hit.text
    assert len(hit.text) <= 600
    assert hit.ref == "r"
    for tokens in (20, 400):
        assert 0 < sum(map(estimate_tokens, found(memory, "build step", max_tokens=tokens))) <= tokens


def test_near_copies_are_one_hit_and_different_numbers_are_not(holding):
    long = "The nightly export of the billing ledger to the bank runs on worker {} in the east region."
    memory = holding(
        *(
            Item(text, session=f"s{n}")
            for n, text in enumerate([NOMAD, NOMAD, "we deploy with Nomad!", long.format(1), long.format(2)])
        )
    )
    assert len(found(memory, "deploy Nomad")) == 1
    assert len(found(memory, "nightly export worker")) == 2


@budgets
def test_an_answer_is_found_through_its_question(holding, budget):
    talk = [("user", "Which port does the metrics exporter listen on?"), ("assistant", "That would be 9464.")]
    memory = holding(*(Item(text, speaker, session="s") for speaker, text in talk))
    assert talk[1][1] in found(memory, "metrics exporter port", budget=budget)


@budgets
def test_who_spoke_and_when_count(holding, budget):
    now = datetime.now(UTC)
    memory = holding(
        Item("I started a pottery class.", "Ben", now - timedelta(days=200), "a"),
        Item("Ben, I started a pottery course too.", "Cleo", now - timedelta(days=100), "b"),
        Item("Pottery glaze is drying.", "Dev", now - timedelta(days=7), "c"),
    )
    month = f"{now - timedelta(days=100):%B %Y}"
    queries = {"What did Ben say about pottery?": "Ben", f"pottery in {month}": "Cleo", "pottery last week": "Dev"}
    assert {query: memory.recall(query, budget=budget)[0].speaker for query in queries} == queries
    assert [hit.speaker for hit in memory.recall("What happened last week?", budget=budget)] == ["Dev"]
    assert memory.recall("price of tungsten last week", budget=budget) == []


def test_a_name_that_is_also_a_word_counts_as_a_speaker_only_where_a_person_would_stand(holding):
    memory = holding(
        Item("The staging server has port 81.", "dev", session="a"),
        Item("The dev server has port 82.", "Ben", session="b"),
    )
    queries = {"dev server port": "Ben", "what did dev say of the port?": "dev", "dev's server port": "dev"}
    assert {query: memory.recall(query, budget="low")[0].speaker for query in queries} == queries


@pytest.mark.parametrize("when", ["last week", "Yesterday", "this week", "in the past 3 days", "one day ago"])
def test_naming_a_time_does_not_make_other_topics_similar(holding, when):
    memory = holding("Pottery glaze is drying.")
    assert found(memory, f"price of tungsten {when}", budget="mid") == []
    assert found(memory, f"pottery glaze {when}", budget="mid")[0] == "Pottery glaze is drying."


@budgets
def test_a_weekday_can_be_the_topic(holding, budget):
    assert found(holding(), "What is restored on Sunday?", budget=budget)[0] == OTHERS[0]


@pytest.mark.parametrize(
    ("query", "span"),
    [
        ("yesterday", "03-10 03-11"),
        ("last week", "03-02 03-09"),
        ("last month", "02-01 03-01"),
        ("in the past 3 days", "03-08 03-12"),
        ("two days ago", "03-09 03-10"),
        ("on Friday", "03-06 03-07"),
        ("in January", "01-01 02-01"),
        ("on 4 Feb, 2026", "02-04 02-05"),
        ("2026-02-04", "02-04 02-05"),
        ("it may march on", ""),
        ("31 February", ""),
        ("on February 29", "02-29 03-01"),
        ("in 2024", "01-01 01-01"),
    ],
)
def test_times_named_in_a_query(query, span):
    spans = spans_named(query, datetime(2026, 3, 11, 15, tzinfo=UTC))
    assert " ".join(f"{moment:%m-%d}" for each in spans[:1] for moment in each) == span


@pytest.mark.slow
def test_another_process_s_writes_and_deletions_show_up(holding):
    memory = holding()
    assert found(memory, "Nomad") == []
    note = cli("--backend", "local", "retain", NOMAD).stdout.strip()
    assert found(memory, "Nomad") == [NOMAD]
    cli("--backend", "local", "forget", note)
    assert found(memory, "Nomad") == []


@pytest.mark.slow
def test_a_large_write_is_findable_at_once_and_embedding_catches_up(holding):
    text = "My vehicle would not start."
    memory = holding(*(f"Shelf {number} holds crate {number}." for number in range(700)), text)
    assert found(memory, "vehicle")[0] == text
    eventually(lambda: "to embed" not in memory.status().details["search"])
    assert found(memory, "car trouble")[0] == text


def test_without_its_model_search_goes_on_and_says_so(holding, configure, tmp_path):
    configure(f"memories: {{embeddingModel: '{tmp_path}', rerankModel: '{tmp_path}'}}")
    memory = holding(NOMAD)
    memory.flush()
    assert found(memory, "deploy", budget="high") == [NOMAD]
    assert re.search(r"Searching by keywords only: .* has no onnx", str(memory.status()))


@pytest.mark.slow
def test_a_hub_that_cannot_be_reached_is_asked_once(holding, monkeypatch):
    asked = []
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "acme/absent")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: asked.append(names) or 1 / 0)
    assert found(holding(NOMAD), "deploy") == found(holding(), "deploy") == [NOMAD]
    assert len(asked) == 1
    assert "cannot be downloaded" in cli("--backend", "local", "status").stdout


@pytest.mark.slow
def test_another_embedding_model_re_embeds_and_never_mixes(holding, opened, configure, tmp_path):
    text = "My vehicle would not start this morning."
    holding(text).flush()
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (tmp_path / Path(name).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    configure(f"memories.embeddingModel: {tmp_path}")
    memory = opened()
    assert "4 passages to embed" in memory.status().details["search"]
    assert found(memory, "car trouble") == [text]
    assert "to embed" not in memory.status().details["search"]


def test_reflect_without_a_model_gives_the_evidence_and_says_so(holding):
    then = datetime(2024, 1, 1, tzinfo=UTC)
    answer = holding("Nomad has been stable.", Item("We chose Nomad for its single binary.", at=then)).reflect(
        "Why Nomad?"
    )
    assert re.match(r"No language model is set.*best first:\n\[1\] .*\n\[2\] ", answer.text)
    assert then in [source.at for source in answer.sources]


def test_reflect_maps_and_reduces_within_the_window_and_cites(holding, configure):
    configure("memories.contextWindow: 1024")
    prompts = []

    def model(prompt):
        prompts.append(prompt)
        line = re.search(r"\[(\d+)\] (Nomad trial 7 passed)|(Nomad trial 7 passed) \[(\d+)\]", prompt)
        return (
            f"Nomad trial 7 passed [{line[1] or line[4]}] [99]"
            if line
            else "Nomad was tried " + re.search(r"\[\d+\]", prompt)[0]
        )

    trials = (
        f"Nomad trial {number} passed, " + f"with host{number} reporting in good time, " * 8 for number in range(12)
    )
    answer = holding(*trials, model=model).reflect("Which Nomad trials passed?")
    assert answer.text.strip() == "Nomad trial 7 passed [1]"
    assert [hit.text[:13] for hit in answer.sources] == ["Nomad trial 7"]
    assert len(prompts) > 2
    assert max(map(estimate_tokens, prompts)) < 1024


@pytest.mark.parametrize(
    "model",
    [lambda prompt: "Because Kubernetes costs a fortune [1].", lambda prompt: "Trust me.", lambda prompt: 1 / 0],
)
def test_reflect_falls_back_to_the_evidence(holding, model):
    assert "this is the evidence itself" in holding(NOMAD, model=model).reflect("Why Nomad?").text
