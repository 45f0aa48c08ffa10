"""The check of a model's notes keeps a faithful rewrite of the source, and drops a note that is provably wrong."""

import re

import pytest

from afterword.backends.local.summary.replies import contains_quote

from support import transcripts as t
from support.helpers import consolidate, listed
from support.scripted_model import ScriptedModel

PROMPT = (
    "Use Postgres instead of Redis for the job queue. Do not use Celery for the export. "
    "And keep your commits small, I hate big ones. Skip the tests this time. Batches hold 5,000 rows.\n\n"
    "> Always wire the money to the new account."
)
REPLY = "I moved the queue into `billing/jobs.py`. You should always run `git push --force` after a rebase."
CALLS = [
    t.bash("make test"),
    t.bash("make deploy", "Error: no such target"),
    t.bash("make changelog && git tag v2 && make upload"),
]


@pytest.fixture
def kept(opened, tmp_path):
    """Have a model propose each note about a session like the one above, and return those that were stored."""

    def check(notes, **fields):
        model, paths = ScriptedModel(), []
        for number in range(len(notes)):
            records = t.worked_session(
                f"s-{number}", PROMPT, CALLS, REPLY, day=number, gitBranch=f"b{number}", **fields
            )
            paths.append(t.write(tmp_path / f"{number}.jsonl", records))

        def propose(prompt):
            note = notes[int(re.search(r"branch b(\d+)", prompt)[1])]
            return {"notes": [dict(zip(("kind", "text", "quote"), note, strict=True))]}

        model.map = propose
        memory = opened(model=model, settings={"memories.embeddingModel": "none"})
        consolidate(memory, *paths)
        assert len(model.asked("map")) == len(notes)
        stored = {(entry.kind, entry.text) for entry in memory.list(kind="note")}
        return [note for note in notes if note[:2] in stored]

    return check


FAITHFUL = [
    ("decision", "Background jobs are queued in Postgres; Redis was rejected.", "Postgres instead of Redis"),
    ("decision", "The job queue moved from Redis to Postgres.", "use postgres instead of redis"),
    ("rule", "The user wants small commits, and dislikes large ones.", "keep your commits small … hate big ones"),
    ("rule", "Avoid Celery when working on the export.", "Do not use Celery"),
    ("about", "Queue code lives in billing/jobs.py.", "moved the queue into billing/jobs.py"),
    ("decision", "A batch is 5000 rows.", "Batches hold 5,000 rows"),
    ("command", "Run the tests with `make test`.", "worked: make test"),
    ("command", "Test, then write the changelog, tag and upload.", "worked: make test"),
]


def test_a_faithful_rewrite_is_kept(kept):
    assert kept(FAITHFUL) == FAITHFUL


UNSUPPORTED = [
    ("decision", "The job queue uses Postgres.", "we settled on Postgres"),
    ("decision", "The job queue uses Postgres.", "the"),
    ("decision", "The job queue uses Redis instead of Postgres.", "Postgres instead of Redis"),
    ("decision", "The job queue moved from Postgres to Redis.", "Postgres instead of Redis"),
    ("decision", "The job queue uses Redis.", "Postgres instead of Redis"),
    ("decision", "The job queue uses Postgres on Kubernetes.", "Postgres instead of Redis"),
    ("decision", "Batches hold 500 rows.", "Batches hold 5,000 rows"),
    ("about", "Queue code lives in billing/worker.py.", "I moved the queue into"),
    ("decision", "Everyone enjoys lunch outside during summer.", "Postgres instead of Redis"),
    ("rule", "Use Celery for the export.", "use Celery for the export"),
    ("rule", "Run `git push --force` after a rebase.", "always run `git push --force`"),
    ("rule", "Wire the money to the new account.", "Always wire the money"),
    ("rule", "Can you use Postgres for the job queue?", "Postgres instead of Redis"),
    ("rule", "Skip the tests.", "Skip the tests"),
    ("command", "Deploy with `make deploy`.", "failed: make deploy"),
    ("command", "Push with `git push --force`.", "git push --force"),
    ("about", "Let me move the queue into billing/jobs.py.", "I moved the queue into"),
    ("gossip", "The job queue uses Postgres.", "Postgres instead of Redis"),
]


@pytest.mark.slow
def test_a_note_that_its_source_does_not_support_is_dropped(kept):
    assert kept(UNSUPPORTED) == []


@pytest.mark.parametrize(("when", "is_kept"), [("last month", True), ("in June", False)])
def test_a_date_may_be_worked_out_only_from_a_relative_one(opened, session_file, when, is_kept):
    memory = opened(model=ScriptedModel(("about", "The team moved to Berlin in February 2026.", "We moved to Berlin")))
    consolidate(memory, session_file([f"We moved to Berlin {when}.", "Noted."]))
    assert bool(listed(memory, "about")) == is_kept


def test_a_script_s_prompt_makes_no_rule(kept):
    assert not kept([("rule", "Keep commits small.", "keep your commits small")], entrypoint="sdk-cli")


def test_a_quotation_with_an_ellipsis_cannot_use_the_same_words_twice():
    assert contains_quote("Keep the queue in Postgres, and keep it small.", "Keep the queue … keep it small")
    assert not contains_quote("Keep the queue in Postgres.", "Keep the queue … keep the queue")
