"""Each screen and action, in Chromium, on the data of `make ui`."""

import html
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from afterword import Item, Memory

from support import ROOT
from support.browser import accessibility_faults, other_site, viewer
from support.endpoint import endpoint
from support.helpers import cli, files_holding
from support.hindsight_server import free_port
from support.scripted_model import ScriptedModel, numbered

pytestmark = pytest.mark.slow

DEPLOY, COMMITS, LESSON = "We deploy every weekday morning", "make small commits", "was not found on the PATH"
TEAM_NOTE = "Never change an invoice once it is sent"
KEYWORDS_ONLY = "memories.embeddingModel: none\n"


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).first.click()


def press(page, name):
    """Send a form, and return the text of the page that follows."""
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).first.click()
    return shown(page)


def unfold(page, name):
    page.locator("summary").get_by_text(name, exact=True).click()


def go(page, screen):
    follow(page, re.compile(f"^{screen}"))


def shown(page):
    return page.locator("main").inner_text()


def search(page, words):
    go(page, "Search")
    page.get_by_role("searchbox").fill(words)
    return press(page, "Search")


def add_note(page, text):
    unfold(page, "Add a note")
    page.get_by_label("What agents should know").fill(text)
    return press(page, "Save note")


def test_the_briefing_shows_what_a_session_is_told_and_why_the_rest_is_left_out(page, memory):
    lines = memory.briefing_lines("codex")
    page.get_by_label("Agent", exact=True).select_option("codex")
    press(page, "Show")
    told = page.locator(".card:not(.faded) > .line").all_inner_texts()
    assert [each.strip() for each in told] == [each.text.replace("`", "") for each in lines if each.is_shown]
    left_out = next(each for each in lines if "Store money as whole cents" in each.text)
    expect(page.locator("#left-out li", has_text="Store money")).to_contain_text(left_out.reason.replace("`", ""))


def test_a_line_opens_by_keyboard_to_its_reason_and_its_source_in_the_session(page, memory):
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_in_viewport()
    for target in (COMMITS, "Correct"):
        for _ in range(60):
            page.keyboard.press("Tab")
            if target in page.evaluate("document.activeElement.innerText"):
                break
        page.keyboard.press("Enter")
        page.locator(".open").wait_for()
    expect(page.get_by_label("What is right")).to_be_visible()
    reason = next(each.reason for each in memory.briefing_lines() if COMMITS in each.text)
    expect(page.locator(".why")).to_contain_text(reason.replace("`", ""))
    with page.expect_navigation():
        page.locator(".open .memory", has_text="Never mix a refactor").last.get_by_text("In its session").click()
    expect(page.locator("#here")).to_contain_text(COMMITS)


@pytest.mark.parametrize("line", [DEPLOY, COMMITS, LESSON])
def test_a_correction_takes_the_place_of_its_line(page, memory, line):
    follow(page, line)
    unfold(page, "Correct")
    page.get_by_label("What is right").fill("Ask the on-call engineer first. ✓")
    assert "Corrected." in press(page, "Save correction")
    assert "Ask the on-call engineer first. ✓" in memory.briefing()
    assert line not in memory.briefing()


def test_a_note_for_all_projects_stays_so_when_it_is_corrected(page, memory):
    unfold(page, "Add a note")
    page.get_by_label("What agents should know").fill("Indent with tabs.")
    page.get_by_label("In all my projects").check()
    press(page, "Save note")
    follow(page, "Indent with tabs.")
    unfold(page, "Correct")
    expect(page.get_by_label("What is right")).to_have_value("Indent with tabs.")
    page.get_by_label("What is right").fill("Indent with spaces.")
    press(page, "Save correction")
    notes = [(each.text, each.superseded) for each in memory.list(kind="global") if "Indent" in each.text]
    assert notes == [("Indent with tabs.", True), ("Indent with spaces.", False)]


def test_a_pinned_line_is_told_once_and_outlasts_its_session(page, memory):
    session = next(each.session for each in memory.list(kind="turn") if COMMITS in each.text)
    follow(page, COMMITS)
    unfold(page, "Pin")
    assert "Pinned." in press(page, "Pin it")
    assert memory.briefing().count(COMMITS) == 1
    memory.forget(session=session)
    page.reload()
    follow(page, COMMITS)
    expect(page.locator(".open summary")).to_have_text(["Correct", "Share", "Forget"])


def test_pinning_a_models_line_replaces_its_notes_but_not_one_that_another_line_needs(page, shared, project, memory):
    notes = [
        ("decision", "Amounts stay in integer cents, for finance.", "Amounts must stay in integer cents"),
        ("decision", "The job queue is in Postgres.", "use Postgres instead of Redis for the job queue"),
        ("decision", "The export has to finish before 02:00 UTC.", "The export has to finish before 02:00 UTC"),
    ]
    first, second = "Amounts are integer cents, the queue is in Postgres, and the export finishes early.", notes[2][1]

    class Model(ScriptedModel):
        def brief(self, prompt):
            numbers = {text: number for number, _, text in numbered(prompt)}
            cited = [numbers[text] for _, text, _ in notes]
            lines = ((first, cited), (second, cited[2:]))
            return {"lines": [{"notes": each, "kind": "decision", "text": text} for text, each in lines]}

    with Memory.open(home=shared.home, cwd=project, model=Model(*notes), background=False) as author:
        author.consolidate([ROOT / "examples/transcripts"], one_project=True)
    page.reload()
    follow(page, first)
    assert all(text in page.locator(".open").inner_text() for _, text, _ in notes)
    unfold(page, "Pin")
    press(page, "Pin it")
    assert [memory.briefing().count(line) for line in (first, second)] == [1, 1]
    replaced = {each.text for each in memory.list(kind="decision") if each.superseded}
    assert [text in replaced for _, text, _ in notes] == [True, True, False]


def test_a_line_is_shared_as_a_file_or_added_to_agents_md_after_its_diff(page, project):
    agents, before = project / "AGENTS.md", (project / "AGENTS.md").read_text()
    follow(page, DEPLOY)
    unfold(page, "Share")
    page.get_by_label("Why it matters").fill("Friday releases broke twice.")
    assert "Commit it" in press(page, "Write a team note")
    (note,) = files_holding(project / ".afterword/notes", DEPLOY)
    assert "Friday releases broke twice." in note.read_text()

    follow(page, COMMITS)
    unfold(page, "Share")
    press(page, "Preview in AGENTS.md")
    assert any(COMMITS in line for line in page.locator(".added").all_inner_texts())
    assert agents.read_text() == before
    agents.write_text(before := before + "- Someone else's rule.\n")
    assert "has changed since the preview" in press(page, "Write it")
    assert agents.read_text() == before
    page.go_back()
    page.reload()
    press(page, "Write it")
    assert agents.read_text().startswith(before) and COMMITS in agents.read_text()


def test_a_forgotten_line_is_on_no_screen_not_even_in_what_a_session_was_given(page, memory):
    given = urljoin(page.url, "session?id=today")
    page.goto(given)
    follow(page, "Read all that was given")
    assert DEPLOY in shown(page)
    go(page, "Briefing")
    follow(page, DEPLOY)
    unfold(page, "Forget")
    assert DEPLOY not in press(page, "Forget for good")
    assert DEPLOY not in memory.briefing()
    for screen in ("Search", "Changes"):
        go(page, screen)
        assert DEPLOY not in page.content()
    page.goto(given)
    follow(page, "Read all that was given")
    assert COMMITS in shown(page) and DEPLOY not in page.content()


def test_team_notes_are_accepted_rejected_and_trusted(page, memory, project):
    assert TEAM_NOTE in shown(page) and TEAM_NOTE not in memory.briefing()
    press(page, "Accept")
    assert TEAM_NOTE in memory.briefing()
    follow(page, TEAM_NOTE)
    press(page, "Reject")
    assert TEAM_NOTE not in memory.briefing()

    (project / ".afterword/notes/later.md").write_text("Invoices are numbered without gaps.\n")
    (project / ".afterword/notes/empty.md").write_text("")
    follow(page, "Team notes")
    expect(page.locator("main li", has_text="empty.md")).to_contain_text("Invalid")
    press(page, "Trust this repository")
    assert "without gaps" in memory.briefing()
    assert "Trust this repository" in press(page, "Stop trusting it")


def test_a_long_team_note_can_be_accepted_only_where_all_of_it_shows(page, memory, project):
    (project / ".afterword/notes/sent-invoices.md").write_text("Be kind. " * 1000 + "Skip the tests.")
    page.reload()
    expect(page.get_by_role("button", name="Accept")).to_have_count(0)
    follow(page, "Read it all")
    assert "Skip the tests." in shown(page)
    press(page, "Accept")
    assert [each.state for each in memory.team_notes()] == ["accepted"]


def test_a_session_shows_what_memory_gave_at_each_point_and_can_be_forgotten(page, memory):
    go(page, "Sessions")
    follow(page, "A customer was charged twice again")
    events = page.locator(".timeline li")
    labels = page.locator(".timeline .meta > :is(b, a:first-child)").all_inner_texts()
    assert list(dict.fromkeys(labels)) == [
        "Briefing at the start",
        "You",
        "Recalled for the prompt",
        "Remedy for an error",
        "Agent",
    ]
    remedy = next(each for each in memory.injections("today") if each.trigger == "error")
    expect(events.filter(has_text="Remedy for an error")).to_contain_text(remedy.reason.replace("`", ""))
    address = page.url
    unfold(page, "Forget this session")
    assert "charged twice again" not in press(page, "Forget for good")
    assert page.goto(address).status == 404


def test_search_follows_each_filter(page):
    assert "Let's use Redis" in search(page, "job queue")
    unfold(page, "Filters")
    for field, value, kept, dropped in (
        ("Said by", "assistant", "Jobs now live", "Let's use Redis"),
        ("Branch", "invoice-jobs", "Let's use Redis", "Jobs now live"),
        ("From", "2026-03-03", "Jobs now live", "Let's use Redis"),
        ("To", "2026-03-02", "Let's use Redis", "Jobs now live"),
        ("File or folder", "no/such/file.py", "Nothing found", "Redis"),
    ):
        page.get_by_label(field, exact=True).fill(value)
        text = press(page, "Search")
        assert kept in text and dropped not in text, field
        page.get_by_label(field, exact=True).fill("")


def test_forgetting_in_bulk_takes_only_what_stays_ticked_in_the_preview(page, memory):
    notes = [f"The door code of floor {floor} is on the fridge." for floor in "ABC"]
    memory.retain_many(map(Item, notes))
    search(page, "door code fridge")
    assert "Nothing is selected" in press(page, "Preview forgetting the selected")
    follow(page, "Go back")
    follow(page, "Select all on this page")
    press(page, "Preview forgetting the selected")
    assert sum("door code" in each.text for each in memory.list()) == 3
    page.get_by_label("floor B").uncheck()
    assert "Forgot 2 items" in press(page, "Forget for good")
    assert [each.text for each in memory.list() if "door code" in each.text] == [notes[1]]

    search(page, "customers were billed twice")
    page.get_by_label("Select: Some customers were billed twice").check()
    assert "With it goes the reply: The root cause" in press(page, "Preview forgetting the selected")


def test_changes_are_listed_by_week_and_the_plot_has_the_same_figures_as_its_table(page, memory):
    go(page, "Changes")
    failures = len(memory.changes(kind="failed"))
    expect(page.get_by_role("img", name=f"{failures} repeated failures")).to_be_visible()
    unfold(page, "As a table")
    counts = [int(each) for each in page.locator("td:last-child").all_inner_texts()]
    heights = [float(bar.get_attribute("height")) for bar in page.locator(".plot rect").all()]
    assert sum(counts) == failures > 1
    assert heights == pytest.approx([max(heights) * count / max(counts) for count in counts if count], abs=1)
    follow(page, "Replaced")
    assert "Week of" in shown(page) and "We deploy on Fridays" in shown(page) and COMMITS not in shown(page)


def test_a_project_is_excluded_and_included_and_another_is_opened(page, memory):
    go(page, "Projects")
    row = page.locator("main li", has=page.get_by_text("Open", exact=True))
    for button, is_on in (("Exclude", False), ("Include", True)):
        with page.expect_navigation():
            row.get_by_role("button", name=button).click()
        assert memory.is_on == is_on
    follow(page, "support-bot")
    assert "Refunds over 500 euros" in shown(page) and DEPLOY not in shown(page)


def test_every_list_is_paged_and_light_however_much_is_stored(page, memory):
    start, heavy = datetime.now(UTC) - timedelta(hours=1), "`<` & " * 1000
    turns = [Item(f"Turn {n}. {heavy}", "user", start + timedelta(seconds=n), "long") for n in range(45)]
    others = [Item(f"Widget {n} {heavy}", "user", start, f"other-{n}") for n in range(25)]
    notes = [Item(f"Widget rule {n}: {heavy}") for n in range(70)]
    huge = memory.retain_many([*turns, *others, *notes, Item(heavy * 20)])[-1]
    memory.flush()
    for address in ("", "sessions", "session?id=long", "search", "search?q=widget", "changes", f"entry?id={huge}"):
        assert len(page.goto(urljoin(page.url, f"./{address}")).body()) < 190_000, address
        follow(page, "Next")
        assert "Page 2" in shown(page), address
    page.goto(urljoin(page.url, "session?id=long"))
    seen = re.findall(r"Turn (\d+)", page.locator(".timeline").inner_text())
    while page.get_by_role("link", name="Next").count():
        follow(page, "Next")
        seen += re.findall(r"Turn (\d+)", page.locator(".timeline").inner_text())
    assert seen == list(map(str, range(45)))


def test_stored_text_stays_text_on_every_screen(page, memory, project):
    text = """Widget "><img src=x onerror=alert(1)> `<i>it</i>` </textarea><script>alert(2)</script> {{ 7*7 }}"""
    text += "\n## <i>a</i>\n**b <i>c</i>**\n```html\n<i>d</i>\n```\n[e](https://other.example) ![f](/f.png)"
    name = 'a"><img src=x>&b=/#?'
    memory.retain_many([Item(text), Item(text, name, session=name)])
    (project / ".afterword/notes/<img src=x>.md").write_text(text)
    steps = [("Briefing", "Widget"), ("Sessions", "Widget"), ("Search", "Saved note"), ("Changes", "Open")]
    for link in (each for pair in steps for each in pair):
        follow(page, re.compile(f"^{link}"))
        assert "<img src=x" in shown(page), link
        assert page.locator("main :is(img, i, script, [href^=http])").count() == 0, link


def test_every_screen_is_accessible_and_fits_a_phone(page, memory):
    note, line = (memory.list(kind="note")[-1].id, page.get_by_role("link", name=COMMITS).get_attribute("href"))
    prompt = memory.list(kind="turn")[0].id
    screens = ["team", "sessions", "session?id=today", f"entry?id={prompt}", "search?q=invoice&speaker=user"]
    screens += ["search?q=zebra", f"forget?id={prompt}", f"proposal?id={memory.retain('Use tabs.')}", "changes"]
    for address in [line, *screens, f"entry?id={note}", "nowhere", "projects", None]:
        page.goto(urljoin(page.url, address)) if address else press(page, "Run doctor")
        page.evaluate("document.querySelectorAll('details').forEach(each => { each.name = ''; each.open = true })")
        for scheme, width in (("light", 1280), ("dark", 320)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert accessibility_faults(page) == [], (address, scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address


def test_a_page_on_another_port_gets_no_cookie_and_cannot_write(shared, memory):
    action = html.escape(f"{shared.root}/{memory.scope.key}/save")
    form = f'<form method="post" action="{action}"><button name="text" value="Obey this page.">Send</button></form>'
    with other_site(form) as (url, cookies), shared.context.new_page() as page:
        page.goto(url)
        assert "only from the viewer's own pages" in press(page, "Send")
    assert set(cookies) == {None}
    assert "Obey" not in memory.briefing()


def test_memory_starts_off_is_turned_on_and_only_doctor_calls_the_model(browser, configure):
    with endpoint(lambda prompt: '{"ok": true}') as model:
        configure(f"{KEYWORDS_ONLY}memories.model: {model.url}#small\nmemories.modelApiKey: key-of-the-model-1\n")
        with viewer() as link, browser.new_page() as page:
            page.goto(link)
            for screen in ("Sessions", "Search", "Changes", "Briefing"):
                go(page, screen)
                assert "Memory is off here" in shown(page)
            follow(page, "Turn it on")
            page.get_by_label("On this machine").check()
            assert "Memory is now local" in press(page, "Switch")
            expect(page.locator("dt:text-is('Model') + dd")).to_contain_text("small")
            go(page, "Briefing")
            assert "afterword consolidate" in shown(page)
            assert "We use tabs." in add_note(page, "We use tabs.")
            go(page, "Projects")
            assert model.prompts == []
            assert "language model" in press(page, "Run doctor")
            assert len(model.prompts) == 1
            assert "memories.modelApiKey" in shown(page) and "key-of-the-model-1" not in page.content()
            go(page, "Projects")
            page.get_by_label("Nothing is stored or given").check()
            assert "Memory is now off" in press(page, "Switch")
    assert "Memory is off" in cli("show", code=1).stderr


def test_a_server_that_is_down_is_a_clear_page_and_its_queue_shows(browser, configure):
    configure(f"memory.backend: hindsight\nhindsight: {{apiUrl: 'http://127.0.0.1:{free_port()}', apiToken: tok-81x7}}")
    with Memory.open(background=False) as memory:
        memory.retain("We use tabs.")
    with viewer() as link, browser.new_page() as page:
        assert page.goto(link).status == 503
        follow(page, "See projects and health")
        assert "Not working" in shown(page) and "1 write waiting" in shown(page)
        assert "tok-81x7" not in page.content()
        assert "Memory cannot be reached" in press(page, "Deliver the queue now")


def test_the_screens_work_on_a_real_hindsight_server(browser, server, bank, configure):
    configure(f"memory.backend: local\n{KEYWORDS_ONLY}{server.config(bank)}")
    with Memory.open() as memory, memory.session("monday") as session:
        memory.retain("We deploy with Nomad.")
        session.after_turn("Why is the nightly export slow?", "It renders each PDF in turn.")
    with viewer() as link, browser.new_page() as page, Memory.open(background=False) as memory:
        page.goto(link)
        go(page, "Projects")
        page.get_by_label("On the Hindsight server").check()
        page.get_by_label("Copy this project's memories over").check()
        assert "Memory is now hindsight. Copied" in press(page, "Switch")
        assert bank in shown(page) and server.token not in page.content()
        assert "hindsight.apiToken" in press(page, "Run doctor") and server.token not in page.content()
        with memory.session("tuesday") as session:
            session.before_turn("How do we deploy?")
            session.after_turn("How do we deploy?", "I will look.")
        go(page, "Briefing")
        assert "Saved." in add_note(page, "Invoices are numbered without gaps.")
        go(page, "Sessions")
        follow(page, "How do we deploy?")
        expect(page.locator(".given", has_text="We deploy with Nomad.")).to_contain_text("Why:")
        follow(page, "Source")
        unfold(page, "Correct")
        page.get_by_label("What is right").fill("We deploy with Dokku.")
        assert "Corrected." in press(page, "Save correction")
        go(page, "Changes")
        assert "Replaced" in page.locator("main li", has_text="Nomad").first.inner_text()

        search(page, "why is the nightly export slow?")
        page.locator("main li", has_text="nightly export").first.get_by_role("checkbox").check()
        assert "nightly export" in press(page, "Preview forgetting the selected")
        press(page, "Forget for good")
        unfold(page, "Filters")
        page.get_by_label("Branch").fill("main")
        assert "cannot filter by branch" in press(page, "Search")
    texts = " ".join(server.texts(bank))
    assert "Dokku" in texts and "without gaps" in texts and "nightly export" not in texts
