"""A new task is told how the talk on its subject ended, and why its files are as they are."""

import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from afterword import Item

from support import transcripts as t

TASK = "Customers say that the street is cut off on parcel labels again. Fix it."
COMPLAINT = "Parcel labels print with the street cut off."
IDEA = "I will shrink the font on parcel labels until the street fits."
RULE = "Agreed: a long street wraps onto at most three lines at 11 pt, and the font is never shrunk."
PICKUPS = "Some afternoon pickups never happen at the depot. Find out why."
REASON = "Stop pickups at 15:30\n\nThe carrier drops any afternoon pickup booked after 15:30 depot time, with no error."
TOPICS = (
    "invoice totals",
    "the login page",
    "database backups",
    "the search index",
    "password resets",
    "image uploads",
)


def git(*arguments):
    options = ("-c", "user.name=dev", "-c", "user.email=dev@example.com")
    subprocess.run(["git", *options, *arguments], check=True, capture_output=True)


def commit(message, *paths):
    for path in map(Path, paths):
        path.parent.mkdir(exist_ok=True)
        path.write_text(message)
    git("add", "-A")
    git("commit", "-m", message)


@pytest.fixture(params=["none", pytest.param("Xenova/all-MiniLM-L6-v2", marks=pytest.mark.slow)])
def memory(request, opened, monkeypatch):
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", request.param)
    git("init", "-b", "main")
    commit("Add the modules", "post/labels.py", "post/pickup.py")
    memory = opened(background=False)
    for topic in TOPICS:
        talk(memory, 5, f"Tidy the code for {topic}.", f"I tidied the code for {topic}, and renamed two helpers.")
    return memory


def talk(memory, days_ago, *texts):
    start = datetime.now(UTC) - timedelta(days=days_ago)
    memory.retain_many(
        Item(text, role, session=f"{days_ago} {texts[0]}", at=start + timedelta(minutes=number))
        for number, (_, role, text) in enumerate(t.roles(texts))
    )


def talk_on(branch, memory, days_ago, *texts):
    start, session = datetime.now(UTC) - timedelta(days=days_ago), f"{branch}-{days_ago}"
    records = [
        t.claude_record(number, role, text, session, cwd=Path.cwd(), gitBranch=branch)
        | {"timestamp": (start + timedelta(minutes=number)).isoformat()}
        for number, (_, role, text) in enumerate(t.roles(texts))
    ]
    memory.consolidate(t.write(Path.home() / f"{session}.jsonl", records), one_project=True)


def settled(memory):
    memory.consolidate([])
    memory.flush()
    return memory


def told(memory, prompt, session=None):
    return (session or settled(memory).session()).context_for(prompt)


def read(session, path):
    return session.after_tool("Read", {"file_path": str(Path(path).absolute())}, output="", status="ok")


@pytest.mark.parametrize(
    "objection", ["No, the scanners cannot read small type. Wrap it.", "The scanners need a street in large type."]
)
def test_a_task_gets_the_conclusion_and_not_the_question_or_the_idea_that_was_dropped(memory, objection):
    talk(memory, 30, COMPLAINT, IDEA, objection, RULE, "thanks", "You're welcome!")
    block = told(memory, TASK)
    assert RULE in block
    assert not any(text in block for text in (COMPLAINT, IDEA, "welcome", "tidied"))


def test_an_idea_that_was_refused_is_not_given_though_nothing_took_its_place(memory):
    talk(memory, 30, COMPLAINT, IDEA, "No.", "OK.")
    assert told(memory, TASK) == ""


def test_a_request_that_got_a_question_back_leads_to_its_ending(memory):
    talk(
        memory, 30, COMPLAINT, "Which printer?", "The thermal printer.", "The thermal printer now wraps long addresses."
    )
    assert "wraps long addresses" in told(memory, TASK)


def test_the_user_s_own_words_may_settle_it(memory):
    talk(memory, 30, COMPLAINT, IDEA, "No. The street wraps onto a second line, and the font stays.", "Understood.")
    block = told(memory, TASK)
    assert "wraps onto a second line" in block
    assert IDEA not in block


def test_a_change_of_subject_is_not_the_ending(memory):
    aside = ["Which flag makes pytest stop early?", "Pass -x to pytest, or --maxfail with a number of failures."]
    talk(memory, 30, COMPLAINT, IDEA, "No, wrap it.", RULE, *aside)
    block = told(memory, TASK)
    assert RULE in block
    assert "pytest" not in block


def test_an_amendment_comes_first_even_without_the_words_of_the_task(memory):
    amendment = "This replaces what we settled: a long one wraps onto at most two lines at 11 pt, in the same font."
    talk(memory, 30, COMPLAINT, IDEA, "No, wrap it.", RULE)
    talk(memory, 12, "The carrier rejects a street of three lines.", amendment)
    block = told(memory, TASK)
    assert block.index(amendment) < block.index(RULE)


def test_of_a_long_reply_the_sentences_on_the_task_are_given(memory):
    padding = " ".join(f"Helper number {number} moved into the shared module." for number in range(40))
    talk(
        memory, 30, COMPLAINT, f"All tests pass. {padding} The street on parcel labels wraps, because scanners need it."
    )
    block = told(memory, TASK)
    assert "because scanners need it" in block
    assert "All tests pass" not in block
    assert len(block) < 1000


@pytest.mark.parametrize("prompt", ["thanks!", "Write a haiku about autumn.", "review the changes on this branch"])
def test_a_prompt_with_no_past_gets_nothing(memory, prompt):
    talk(memory, 30, COMPLAINT, RULE)
    talk(memory, 9, "review the changes on this branch", "I reviewed the changes on this branch: two handlers leak.")
    assert told(memory, prompt) == ""


def test_a_follow_up_to_the_work_at_hand_gets_nothing(memory):
    talk(memory, 30, COMPLAINT, RULE)
    assert RULE in told(memory, TASK)
    session = memory.session()
    session.after_turn("Look at the labels.", "The street on parcel labels is cut off, as customers say, at column 30.")
    settled(memory)
    assert told(memory, TASK, session) == ""


def test_a_commit_s_reason_is_given_once(memory):
    commit(REASON, "post/pickup.py")
    commit("Simplify afternoon pickups", "post/pickup.py")
    session = settled(memory).session()
    given = told(memory, PICKUPS, session) + read(session, "post/pickup.py")
    assert given.count("booked after 15:30") == 1
    assert read(session, "post/pickup.py") == ""


@pytest.fixture
def crowded(memory):
    """Three talks match the task so well that they are all that the prompt gets."""
    for number, cause in enumerate(("the van is full", "the gate code changed", "a driver swaps routes")):
        talk(memory, 20 + number, PICKUPS, f"Some afternoon pickups never happen at the depot when {cause}.")
    return memory


def notes_on(memory, path):
    session = settled(memory).session()
    assert "15:30" not in told(memory, PICKUPS, session)
    return read(session, path)


def test_a_file_gets_the_reasons_that_bear_on_the_task(crowded):
    commit(REASON, "post/pickup.py")
    commit(
        "Use f-strings\n\nThey are easier to read than percent formatting, and the linter wants them.", "post/pickup.py"
    )
    notes = notes_on(crowded, "post/pickup.py")
    assert "booked after 15:30" in notes
    assert "f-strings" not in notes
    assert notes_on(crowded, "post/labels.py") == ""


def test_a_file_does_not_get_a_sweeping_commit_or_one_with_no_reason(crowded):
    commit(REASON, "post/pickup.py", *(f"post/module{number}.py" for number in range(30)))
    commit("Afternoon pickups at the depot stop at 15:30", "post/pickup.py")
    assert notes_on(crowded, "post/pickup.py") == ""


@pytest.mark.parametrize(
    ("message", "is_given"),
    [
        ("Afternoon pickups at the depot stop at 15:30", False),
        ("Stop afternoon pickups at the depot at 15:30, because the carrier drops later ones", True),
    ],
)
def test_a_commit_of_one_line_is_a_decision_only_if_it_says_why(memory, message, is_given):
    commit(message, "post/pickup.py")
    assert ("15:30" in told(memory, PICKUPS)) == is_given


def test_a_sweeping_removal_comes_before_the_talk_about_what_it_removed(memory):
    talk(memory, 30, PICKUPS, "Afternoon pickups never happen if the depot scheduler has no van, so it now books two.")
    removal = "Remove the depot scheduler\n\nThe carrier books afternoon pickups and vans itself, so nothing calls it."
    commit(removal, *(f"post/module{number}.py" for number in range(30)))
    block = told(memory, PICKUPS)
    assert -1 < block.find("Remove the depot scheduler") < block.find("books two")


def test_a_reverted_commit_is_not_given(memory):
    commit(REASON, "post/pickup.py")
    git("revert", "--no-edit", "HEAD")
    session = settled(memory).session()
    assert "booked after" not in told(memory, PICKUPS, session) + read(session, "post/pickup.py")


def test_what_was_settled_on_another_branch_is_labelled_until_it_is_merged(memory):
    git("checkout", "-b", "wrap")
    commit("Wrap the long lines", "post/labels.py")
    git("checkout", "main")
    talk_on("wrap", memory, 30, COMPLAINT, RULE)
    assert f"{RULE} [On the branch wrap, which is not merged.]" in told(memory, TASK)
    git("merge", "wrap")
    assert f"{RULE} (" in told(memory, TASK)


def test_where_work_stopped_is_about_this_branch(memory):
    for days_ago, branch in ((3, "retries"), (1, "paging")):
        git("checkout", "-b", branch, "main")
        commit(f"Start on {branch} now", f"post/{branch}.py")
        talk_on(branch, memory, days_ago, f"Add {branch} to the sender.", f"Half of the {branch} work is written.")
    assert "paging work" in told(memory, "Where did I leave off?")
    git("checkout", "retries")
    block = told(memory, "Where did I leave off?")
    assert "retries work" in block
    assert "paging" not in block
