"""The bar for a hit that nobody asked for."""

import pytest

from afterword import Item
from afterword.backends.local.search.wording import Prompt, kind_of

from support import transcripts as t
from support.helpers import found

FIX = "The lint job failed because the pinned ruff was too old. I fixed the pin in constraints.txt."
DECISION = "We dropped Redis for the job queue, because Postgres already gives us locks."


@pytest.fixture(params=["none", "Xenova/all-MiniLM-L6-v2"], ids=["keywords", "embeddings"])
def memory(request, opened, monkeypatch):
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", request.param)
    return opened()


def store(memory, *sessions):
    for number, texts in enumerate(sessions):
        memory.retain_many(Item(text, role, session=f"s{number}") for _, role, text in t.roles(texts))
    memory.flush()


def injected(memory, prompt):
    return [hit.text for hit in memory.session().before_turn(prompt).hits]


@pytest.mark.parametrize(
    ("prompt", "kind"),
    [
        ("Why did we drop Redis?", Prompt.ABOUT_THE_PAST),
        ("what caused the outage", Prompt.ABOUT_THE_PAST),
        ("Remind me how releases are signed.", Prompt.ABOUT_THE_PAST),
        ("Which port does staging use?", Prompt.QUESTION),
        ("ステージングのポートは何番ですか？", Prompt.QUESTION),
        ("lint is failing", Prompt.TROUBLE),
        ("why did that crash?", Prompt.TROUBLE),
        ("Did you run the migration?", Prompt.OTHER),
        ("can you rename the helper?", Prompt.OTHER),
        ("what is the nit then?", Prompt.OTHER),
        ("ok, and what was the second option?", Prompt.OTHER),
    ],
)
def test_the_kind_of_a_prompt(prompt, kind):
    assert kind_of(prompt) is kind


@pytest.mark.slow
def test_a_complaint_gets_the_fix_and_not_old_complaints(memory):
    store(memory, ["lint is failing", "Looking."], ["lint is failing again", "Hm."], ["lint is still failing", FIX])
    assert injected(memory, "lint is failing") == [FIX]


def test_a_request_does_not_get_the_same_request_from_before(memory):
    store(memory, ["can you rebase the branch onto main?", "Done."])
    assert injected(memory, "can you rebase the branch onto main?") == []


@pytest.mark.parametrize("fact", ["We now deploy with Nomad.", "No, deploys go through Nomad."])
def test_what_the_user_stated_is_given(memory, fact):
    store(memory, [fact, "Noted."])
    assert injected(memory, "How do we deploy to Nomad's cluster?") == [fact]


@pytest.mark.slow
def test_in_a_large_store_a_search_finds_what_a_prompt_is_not_given(memory):
    store(memory, list(t.filler(110)), ["Could we simplify the job queue?", DECISION])
    prompt = "OK, and add a metric to the job queue"
    assert DECISION in found(memory, prompt)
    session = memory.session()
    session.after_turn("Start on the dashboard.", "The dashboard has its first panel, for request latency.")
    memory.flush()
    assert session.context_for(prompt) == ""
    assert injected(memory, "Why did we drop Redis for the job queue?") == [DECISION]


def test_nothing_is_given_if_the_session_has_a_better_answer(memory, configure):
    store(memory, ["Any news on the queue?", "Redis was considered for the queue at one point, among other things."])
    prompt = "Why did we drop Redis for the job queue?"
    assert injected(memory, prompt)
    session = memory.session("current")
    session.after_turn("Decide on the queue.", DECISION)
    memory.flush()
    assert session.context_for(prompt) == ""


@pytest.mark.slow
def test_a_saved_note_is_found_after_forty_turns_on_its_subject(memory):
    session = memory.session("long")
    for number in range(40):
        session.after_turn(
            f"How is the staging database restored, try {number}?", f"Staging database restore {number}."
        )
    memory.retain("The staging database is restored from the Sunday snapshot.")
    memory.flush()
    assert "Sunday snapshot" in session.context_for("How is the staging database restored?")


def test_where_work_stopped_is_given_only_when_it_is_asked_for(memory):
    store(memory, ["Add retries to the webhook sender.", "Retries are in. Jitter is missing."])
    assert "Retries are in. Jitter is missing." in injected(memory, "where did we leave off?")
    assert injected(memory, "show the latest changes") == []


@pytest.mark.slow
def test_an_assistant_recalls_for_a_request_too(opened):
    recipe = "For the lasagne, swap the ricotta for cashew cream."
    store(opened(), list(t.filler(110)), ["Any ideas for Sunday?", recipe])
    prompt = "Please write a shopping list for a lasagne and a green salad."
    for profile, is_given in (("coding", False), ("assistant", True)):
        memory = opened(settings={"memories.profile": profile})
        session = memory.session()
        session.after_turn("Help me plan the week.", "Monday is free, and on Tuesday you see the dentist.")
        memory.flush()
        assert (recipe in session.context_for(f"OK. {prompt}")) is is_given


def test_a_fact_comes_after_what_updates_it_even_if_that_matches_less(memory):
    old, new = "Our metrics exporter listens on port 9100.", "Our metrics exporter now listens elsewhere."
    store(memory, [old, "Noted."], [new, "Noted."])
    assert injected(memory, "point the scraper at the metrics exporter port 9100")[0] == new


def test_a_replaced_note_is_given_only_for_a_question_about_the_past(memory):
    old, new = "Releases go out on Fridays.", "Releases go out on Mondays."
    memory.retain(new, replaces=memory.retain(old))
    assert injected(memory, "When do releases go out?") == [new]
    assert injected(memory, "When did releases go out?") == [new, old]


@pytest.mark.parametrize(
    ("old", "new", "prompt"),
    [
        ("Our demo server is on port 7070.", "The demo server moved to port 7171.", "Which port has the demo server?"),
        ("We use Redis for the job queue.", "We dropped Redis; jobs are in Postgres now.", "What is our job queue?"),
        ("Maria owns the billing module.", "Maria left. Tom has taken over billing.", "Who owns the billing module?"),
    ],
)
def test_a_reported_change_comes_first(memory, old, new, prompt):
    store(memory, [old, "Noted."], [new, "Noted."])
    assert injected(memory, prompt)[0] == new


def test_a_change_in_other_words_is_found_by_its_meaning(opened):
    memory, new = opened(), "Actually we release on Thursdays now."
    store(memory, ["Deploys go out on Tuesdays.", "Noted."], [new, "Noted."])
    assert injected(memory, "Which day do deploys go out?")[0] == new


def test_an_outdated_fact_is_not_given_just_because_the_briefing_has_the_new_one(memory):
    old = ["Let's look at the login page.", "Sure.", "Our demo server is on port 7070.", "Noted."]
    store(memory, old, ["The demo server moved to port 7171.", "Noted."])
    assert "7070" not in memory.session().before_turn("Which port does the demo server use?").system_prompt


def test_a_reply_that_repeats_a_replaced_fact_is_not_given(memory):
    store(memory, ["We use Redis for the job queue.", "Understood, Redis for the job queue."])
    memory.retain("The job queue is in Postgres.", replaces=memory.list(kind="turn")[0].id)
    assert injected(memory, "Do we use Redis for the job queue?") == ["The job queue is in Postgres."]


def test_a_question_that_was_asked_before_still_gets_its_answer(memory):
    prompt = "Why did we drop Redis for the job queue?"
    store(memory, ["Could we simplify things?", DECISION], *[[prompt, "OK."]] * 10)
    assert injected(memory, prompt) == [DECISION]


def test_a_session_of_no_substance_is_not_where_work_stopped(memory):
    work = ["Add retries to the webhook sender.", "Retries are in. Jitter is missing."]
    store(memory, work, ["Where did I leave off?", "Understood."])
    assert injected(memory, "Where did I leave off?") == work[::-1]


@pytest.mark.slow
def test_the_user_s_correction_comes_before_what_the_agent_once_did(memory):
    work = ["Set up releases.", "The macOS binaries are signed in the release job, with the Apple certificate."]
    correction = "We no longer sign the macOS binaries, the Apple account expired."
    store(memory, list(t.filler(110)), work, [correction, "Noted."])
    assert injected(memory, "How are macOS binaries signed?")[0] == correction


@pytest.mark.slow
def test_an_old_order_is_not_given_for_a_new_one(memory):
    store(memory, list(t.filler(15)), ["commit all the recent remediation changes", "OK."])
    assert injected(memory, "write a commit message for the recent changes, but commit nothing") == []
