"""Reading and steering runs in a browser. It is one module so that one browser serves it all."""

import asyncio
import re
import threading
from datetime import date

import httpx
from playwright.sync_api import expect
from support.page_runs import MARKUP
from support.postgres import use_store
from support.project import wait_until
from support.server import Reply

from harness.learned.changes import changing
from harness.learned.folders import Project, profile_path
from harness.learned.proposals import Proposal, Remember, Teach, propose
from harness.learning.review import approve, queue

SHOWN = MARKUP.replace("\x1b", "\\x1b")


def tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def transcript(page):
    return page.get_by_role("region", name="Transcript")


def is_at_end(page):
    return transcript(page).evaluate(
        "e => e.scrollTop > 0 && e.scrollTop + e.clientHeight > e.scrollHeight - 20"
    )


def double_click(page, target, between):
    """The second click comes once the first has had its effect, as it does on a quick machine."""
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        between()


def expect_to_move(figure):
    expect(figure).not_to_have_text(figure.text_content())


def after_a_poll(page):
    for _ in range(2):
        page.wait_for_event("response")


# Reading


def test_it_needs_the_token_and_its_own_host_and_origin(site):
    address = site.address
    origin, _, token = address.partition("/?token=")
    assert origin.startswith("http://127.0.0.1:")
    allowed = {"authorization": f"Bearer {token}"}
    with httpx.Client(base_url=origin, trust_env=False, timeout=60) as client:
        assert client.get(address).status_code == 200
        assert client.get("/api/runs", headers=allowed | {"origin": origin}).json()[-1]["run"] == "failed"
        refused = [
            {},
            {"authorization": "Bearer wrong"},
            allowed | {"host": "example.test"},
            allowed | {"host": "localhost.example.test"},
            allowed | {"origin": "http://example.test"},
            allowed | {"origin": "http://127.0.0.1:1"},
            allowed | {"origin": "null"},
        ]
        for headers in refused:
            shell = client.get("/", headers=headers)
            assert shell.status_code == (403 if headers.keys() - {"authorization"} else 200)
            assert token not in shell.text
            assert client.get("/api/runs/failed/overview", headers=headers).status_code == 403
            assert (
                client.post("/api/runs/failed", headers=headers, json={"action": "retry"}).status_code == 403
            )
        for body, problem in ((b"{", "truncated"), (b'{"action": "pause"}', "is not running")):
            answer = client.post("/api/runs/failed", headers=allowed, content=body)
            assert answer.status_code == 400 and problem in answer.text
    taken = site.onyx("ui", "--port", origin.rpartition(":")[2])
    assert taken.code == 2 and "Choose another --port" in taken.err


def test_a_failed_run_is_explained_and_compared(site, page):
    address = site.address
    page.goto(address)
    page.get_by_role("link", name="failed", exact=True).click()
    expect(page.get_by_label("Why it stopped")).to_contain_text('return await run("judge"')
    transcript = page.get_by_role("region", name="Transcript")
    expect(transcript).to_contain_text("Cannot read settings.toml")
    transcript.get_by_text("Request 1").click()
    expect(transcript).to_contain_text('"max_tokens": 16000')

    page.get_by_role("tree").focus()
    for key, step in (("Home", "review"), ("ArrowDown", "review/tune")):
        page.keyboard.press(key)
        expect(page.get_by_role("region", name=f"Transcript of {step}", exact=True)).to_be_visible()
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("treeitem").filter(has_text="experiment")).to_have_count(0)
    page.get_by_label("Filter steps").fill("experiment#3")
    expect(page.get_by_role("treeitem")).to_have_count(3)

    page.get_by_role("link", name="Source", exact=True).press("Enter")
    expect(page.get_by_role("row").filter(has_text='run(f"read-')).to_contain_text("$0.0648")
    page.get_by_role("link", name="State", exact=True).click()
    expect(page.locator(".diff").first.locator("pre")).to_have_text(
        ['- /phase "reading"', '+ /phase "judging"']
    )
    page.get_by_role("link", name="Checkpoints").click()
    expect(
        page.get_by_role("group", name="experiment · loss: low 0.97 · high 1.42").locator("circle")
    ).to_have_count(4)

    page.get_by_role("link", name="Runs", exact=True).click()
    for run in ("failed", "passed"):
        page.get_by_label(f"Compare {run}", exact=True).check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("row").filter(has_text="judge").locator(".pill")).to_have_text(["failed", "ok"])
    expect(page.get_by_role("group", name="experiment · loss").locator("circle")).to_have_count(8)

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    expect(page.locator(".pair .head").first).to_contain_text(str(site.path))
    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="Theme").click()
    assert background() == light
    page.reload()
    expect(page.get_by_role("heading", name="Two runs")).to_be_visible()
    assert background() == light
    assert all(url.startswith(address.partition("?")[0]) for url in page.asked)


def test_a_transcript_is_formatted_and_its_changes_can_be_undone(site, page):
    page.goto(f"{site.address}#run=shipped&step=release/fixer")
    told = transcript(page)
    expect(page.locator(".result dt")).to_have_text(["version", "files"])
    expect(told.locator(".diff pre")).to_have_text([" first", "-second", "+better"])
    expect(told.locator(".markdown strong").first).to_have_text("fixed")
    expect(told.locator(".markdown td").first).to_have_text("notes.txt")
    expect(told.locator(".markdown").first).to_contain_text(SHOWN)
    links = told.locator(".markdown").first.locator("a").evaluate_all("all => all.map(a => a.href)")
    assert links == ["https://docs.example.test/a", "https://img.example.test/x.png"]

    expect(told.locator(".ansi1")).to_have_text("better")
    small = told.locator("img").bounding_box()["width"]
    button(page, "Enlarge the image").click()
    assert told.locator("img").bounding_box()["width"] > 2 * small
    page.keyboard.press("Escape")
    narrow = told.bounding_box()["width"]
    button(page, "Widen").click()
    assert told.bounding_box()["width"] > 1.5 * narrow
    whole = page.get_by_role("link", name="Read the whole output").evaluate("a => a.href")
    assert httpx.get(whole, trust_env=False).text.split() == [str(n) for n in range(1, 30001)]

    page.get_by_role("tree").get_by_text("build").click()
    expect(told.locator(".ansi1")).to_have_text("red")
    tab(page, "Changes")
    expect(page.locator(".file summary")).to_have_text(["made.txt", "notes.txt"])
    page.get_by_role("link", name="release/fixer").click()
    expect(page.locator(".file summary")).to_have_text(["notes.txt"])
    for action, report, text in (("Undo", "Taken back", "second"), ("Redo", "Put back", "better")):
        button(page, action).click()
        expect(page.get_by_role("status")).to_contain_text(report)
        assert (site.path / "notes.txt").read_text() == f"first\n{text}\n"
        assert (site.path / "made.txt").exists()
    site.write("notes.txt", "first\nmy own\n")
    tab(page, "The whole run")
    expect(page.get_by_role("status")).to_have_count(0)
    button(page, "Undo").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was changed")
    expect(page.get_by_role("status").locator("pre")).to_have_text("notes.txt")
    expect(button(page, "Redo")).to_have_count(0)
    assert (site.path / "made.txt").exists() and "my own" in (site.path / "notes.txt").read_text()
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(site.address.partition("?")[0]) for url in page.asked)


def test_a_run_that_collected_errors_opens_at_the_last_calls_of_their_step(site, page):
    page.goto(f"{site.address}#run=collected")
    expect(page.get_by_role("region", name="Transcript of collect/bad")).to_contain_text("no licence")
    expect(transcript(page).get_by_text("AgentBlocked")).to_be_in_viewport()
    assert is_at_end(page)
    expect(page.get_by_label("Why it stopped").get_by_role("listitem")).to_have_text(
        ["collect/bad · it failed earlier"]
    )
    transcript(page).evaluate("e => e.scrollTop = 150")
    page.get_by_label("Why it stopped").get_by_role("link", name="collect.program.py:").click()
    expect(page.locator("tr.chosen")).to_contain_text("raise RuntimeError")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(transcript(page)).to_have_js_property("scrollTop", 150)


def test_the_list_is_filtered_and_keeps_its_place(site, page):
    page.goto(site.address)
    rows = page.locator("tbody tr")
    for words in (f"{date.today()} closed {site.path.name} release", "failed release"):
        page.get_by_label("Filter runs").fill(words)
        expect(rows).to_have_count(1)
    expect(rows).to_contain_text("version=2.0")
    expect(rows).to_contain_text("the registry is closed")
    page.get_by_label("Compare closed").check()
    for come_back in (page.go_back, lambda: tab(page, "Runs"), lambda: (page.go_back(), page.reload())):
        tab(page, "closed")
        expect(page.get_by_label("Why it stopped")).to_be_visible()
        come_back()
        expect(page.get_by_label("Filter runs")).to_have_value("failed release")
        expect(page.get_by_label("Compare closed")).to_be_checked()


def test_state_shows_every_writer_and_the_part_that_changed(site, page):
    page.goto(f"{site.address}#run=shipped&tab=state")
    notes = page.get_by_role("region", name="notes")
    expect(notes.locator(".value")).to_contain_text("word1499 2.0 word1501")
    expect(notes.locator(".write").first).to_contain_text("by release in run closed")
    expect(notes.locator(".write").first.locator("mark")).to_have_text(["1", "2"])


def test_a_chart_keeps_each_number_and_leads_to_a_diff_and_a_log(site, page):
    page.goto(f"{site.address}#run=searched&tab=checkpoints")
    chart = page.get_by_role("group", name="experiment · score")
    expect(chart.locator(".best")).to_have_attribute("aria-label", "number 24: -1234567.89 · kept · idea 24")
    assert [chart.locator(f".{name}").count() for name in ("kept", "discarded", "crashed")] == [2, 18, 5]
    labels = chart.locator("text")
    expect(labels).to_have_text(
        ["-1,234,567.89", "-1,234,567.545", "-1,234,567.2", "0", "12", "24", "number"]
    )
    assert min(labels.evaluate_all("all => all.map(text => text.getBBox().x)")) >= 0
    chart.locator(".best").click()
    point = page.get_by_role("region", name="Checkpoint")
    expect(point.locator(".added")).to_have_text("+lr = 2")
    expect(point).to_contain_text("score: -1234567.89")
    chart.get_by_role("link", name="number 0:").click()
    expect(point).to_contain_text("outside.log")
    expect(point).not_to_contain_text("not the run's")


def test_a_saved_page_stands_alone_and_markup_stays_text(site, page, tmp_path):
    for run in ("hostile", "shipped"):
        assert site.onyx("trace", run, "--html", tmp_path / f"{run}.html").code == 0
    page.goto((tmp_path / "hostile.html").as_uri())
    expect(transcript(page)).to_contain_text(SHOWN)
    assert page.get_by_role("treeitem").count() < 100
    for name, part in (("Source", ".source"), ("State", ".added"), ("Checkpoints", "figure")):
        tab(page, name)
        expect(page.locator(part)).to_contain_text("<b>bold</b>")
        assert page.locator("img").count() == 0
    expect(page.get_by_role("button")).to_have_text(["Theme"])
    page.goto((tmp_path / "shipped.html").as_uri() + "#step=release/fixer")
    expect(transcript(page)).to_contain_text(SHOWN)
    tab(page, "See the changes")
    expect(page.locator(".added")).to_have_text("+better")
    assert page.evaluate("window.ran") is None and len(page.asked) == 2


def test_the_page_has_a_menu_of_generations(site, page, tmp_path):
    site.onyx("trace", "nights", "--html", tmp_path / "run.html")
    for address in (tmp_path / "run.html").as_uri(), f"{site.address}#run=nights":
        page.goto(address)
        for choice, shown, other in (("1", "night-1", "night-3"), ("", "night-3", "night-1")):
            page.get_by_label("Generation").select_option(choice)
            page.get_by_role("tree").get_by_text(shown).click()
            expect(transcript(page)).to_contain_text(shown)
            expect(transcript(page)).not_to_contain_text(other)


def test_a_narrow_window_has_no_sideways_scroll(site, page):
    page.set_viewport_size({"width": 390, "height": 800})
    for where, part in (("", "tbody"), ("run=failed", ".entries"), ("run=shipped&tab=changes", ".file")):
        page.goto(f"{site.address}#{where}")
        expect(page.locator(part).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_link_outlasts_the_server_and_a_pruned_run_leaves_nothing(project, page):
    source = "\n@program\nasync def main() -> str:\n    await checkpoint('WORD')\n    return 'WORD'\n"
    project.run(source.replace("WORD", "former"), "--id", "nightly")
    first = project.start("ui")
    page.goto(f"{(address := first.stdout.readline().strip())}#run=nightly")
    expect(page.get_by_role("tree")).to_contain_text("former")
    first.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    again = project.start("ui").stdout.readline().strip()
    # Whoever held the port in between was sent the old token.
    assert httpx.get(address.replace("/?", "/api/runs?"), trust_env=False).status_code == 403
    expect(page.get_by_role("alert")).to_contain_text("last printed")
    other = page.context.new_page()
    for link in (f"{again}#run=nightly", f"{address}#run=nightly", page.url):
        other.goto("about:blank")
        other.goto(link)
        expect(other.get_by_role("tree")).to_contain_text("former")
        assert "token" not in other.url
    other.close()
    expect(page.get_by_role("alert")).to_be_empty()
    assert project.onyx("runs", "prune", "--older-than", "0s").code == 0
    expect(page.get_by_role("alert")).to_contain_text("There is no run")
    expect(page.locator("main")).to_be_empty()
    project.run(source.replace("WORD", "latter"), "--id", "nightly")
    expect(page.get_by_role("tree")).to_contain_text("latter")
    expect(page.locator("main")).not_to_contain_text("former")


# Steering


def test_a_live_run_is_steered(site, page):
    may_answer = {"alice": threading.Event(), "bob": threading.Event()}

    async def script(seen):
        while not may_answer[seen.prompt.split()[0]].is_set():
            await asyncio.sleep(0.02)
        return f"I heard: {seen.last}\n" + "\nand more\n" * 60

    site.server.script = script
    site.write(
        "pair",
        """
        @program
        async def pair() -> None:
            try:
                await asyncio.gather(*(run(n, prompt=f"{n} works", tools=[]) for n in ("alice", "bob")))
                await sleep(1000)
            finally:
                await sh("while [ ! -e tidy ]; do sleep 0.1; done", name="tidy")
    """,
    )
    site.start("run", "pair", "--id", "live")
    site.wait_for("model_request", 2, "live")
    page.goto(f"{site.address}#run=live")
    status, steps = page.locator("h1 .pill"), page.get_by_role("tree")
    double_click(page, button(page, "Pause"), lambda: expect(status).to_have_text("paused"))
    after_a_poll(page)
    assert len(site.rows("live", "signal")) == 1
    button(page, "Resume").click()
    expect(status).to_have_text("running")

    steps.get_by_text("bob", exact=True).click()
    for action, outcome in (("Pause bob", "paused"), ("Resume bob", "running")):
        button(page, action).click()
        expect(page.locator(".transcript .pill")).to_have_text(outcome)
    message, recipient = page.get_by_label("Message"), page.get_by_label("Recipient").locator(":checked")
    message.fill("hurry")
    message.evaluate("e => e.setSelectionRange(1, 3)")
    expect(recipient).to_have_text("To bob")
    may_answer["bob"].set()
    expect(recipient).to_have_text("To bob (ended)")
    assert message.evaluate("e => [e === document.activeElement, e.selectionStart, e.selectionEnd]") == [
        True,
        1,
        3,
    ]
    button(page, "Notify").click()
    expect(page.get_by_role("alert")).to_contain_text("bob has ended")
    assert not site.rows("live", "steer")

    steps.get_by_text("alice", exact=True).click()
    button(page, "Notify").click()
    expect(page.get_by_placeholder("Sent to pair/alice")).to_be_visible()
    may_answer["alice"].set()
    expect(transcript(page)).to_contain_text("I heard: hurry")
    assert is_at_end(page)

    button(page, "Cancel").click()
    expect(status).to_have_text("cancelling")
    expect(page.get_by_label("Clean-up")).to_contain_text("running pair/tidy")
    (site.path / "tidy").touch()
    expect(status).to_have_text("cancelled")


def test_a_run_is_followed_through_a_restart_until_it_falls_short(site, page):
    site.server.script = lambda seen: Reply(f"Done with {seen.prompt}.", usage=False)
    site.write(
        "rounds",
        """
        from onyx_vm import RunSummary
        class Tally(BaseModel):
            def run_summary(self) -> RunSummary:
                return RunSummary("One test still fails.", fell_short=True, doubts=["It may be flaky."])
        @program
        async def rounds(name: str = "dusk") -> Tally:
            await run("worker", prompt=name, tools=[])
            await anext(inbox())
            if name == "dusk":
                await restart(name="dawn")
            return Tally()
    """,
    )
    site.start("run", "rounds", "--id", "rounds")
    site.wait_for("model_call", 1, "rounds")
    page.goto(f"{site.address}#filter=rounds")
    row = page.locator("tbody tr")
    expect(row).to_contain_text(re.compile(r"\$0\.0000up to \$0\.\d+ unconfirmed"))
    expect_to_move(row.locator("td.figure").first)
    page.goto(f"{site.address}#run=rounds&step=rounds/worker")
    spent, time = (page.locator(".figures dd").nth(at) for at in (0, 1))
    expect(spent).to_contain_text(re.compile(r"^\$0\.0000up to \$0\.\d+ unconfirmed"))
    expect(transcript(page)).to_contain_text("Done with dusk.")
    expect_to_move(time.locator("b"))

    assert site.onyx("notify", "rounds", "next").code == 0
    expect(transcript(page)).to_contain_text("Done with dawn.")
    expect(page.locator(".timeline")).not_to_contain_text("dusk")
    expect(page.get_by_label("Generation").locator("option")).to_have_count(2)
    expect(page.locator(".figures")).to_contain_text("Time of generation 2")
    page.get_by_label("Recipient").select_option(label="To rounds's inbox")
    page.get_by_label("Message").fill("stop")
    button(page, "Notify").click()
    expect(page.locator("h1 .pill")).to_have_text("fell short")
    expect(page.locator(".result")).to_contain_text("One test still fails.doubtsIt may be flaky.")
    tab(page, "Runs")
    expect(row).to_contain_text("One test still fails.fell short")


def test_a_queued_run_is_cancelled(project, home, postgres, page):
    use_store(home, postgres.address(postgres.empty_database()))
    project.run("\n@program\nasync def main() -> None:\n    await sleep(1000)", "--queue", "--id", "waiting")
    page.goto(f"{project.start('ui').stdout.readline().strip()}#run=waiting")
    expect(page.locator("h1 .pill")).to_have_text("queued")
    button(page, "Cancel").click()
    expect(page.locator("h1 .pill")).to_have_text("cancelled")


def test_an_answer_is_for_the_question_that_was_shown(site, page):
    site.write(
        "wipe",
        """
        @program
        async def wipe(what: str = "the temp files") -> str:
            said = await ask(f"Delete {what}?")
            if what != "production":
                await restart(what="production")
            return said
    """,
    )
    site.onyx("run", "wipe", "--id", "wiping")
    page.goto(f"{site.address}#run=wiping")
    answer = page.get_by_label("Your answer")
    answer.fill("yes")
    button(page, "Resume").click()
    page.get_by_label("Budget").fill("3")
    button(page, "Resume now").click()
    expect(page.locator(".figures")).to_contain_text("$3.0000 left")
    answer.focus()
    with page.expect_request(lambda request: request.method == "POST") as sent:
        page.keyboard.press("Enter")
    expect(page.get_by_label("Question")).to_contain_text("Delete production?")
    expect(answer).to_have_value("")
    late = page.request.fetch(sent.value)
    assert late.status == 400 and "has restarted" in late.text()
    answer.fill("no")
    button(page, "Answer").click()
    expect(page.locator(".result .markdown")).to_have_text("no")


def test_a_question_is_a_form(site, page):
    site.write(
        "plan",
        """
        from typing import Literal
        class Owner(BaseModel):
            name: str
            deputy: "Owner | None" = None
        class Plan(BaseModel):
            verdict: Literal["ship", "hold"]
            owner: Owner
            days: int = 3
            note: str | None
            regions: list[Literal["eu", "us"]]
            ports: list[int]
            labels: dict[str, float]
        @program
        async def plan() -> list:
            return await asyncio.gather(ask("Go on?", output=bool), ask("What is the plan?", output=Plan))
    """,
    )
    site.onyx("run", "plan", "--id", "planning")
    page.goto(f"{site.address}#run=planning")
    page.get_by_label("Verdict").select_option("hold")
    page.get_by_label("Name").fill("3")
    page.get_by_label("us", exact=True).check()
    for name in ("Ports", "Ports", "Labels"):
        button(page, f"Add to {name}").click()
    page.get_by_label("Ports 2").fill("443")
    button(page, "Remove").first.click()
    labels = page.get_by_role("group", name="Labels 1")
    labels.get_by_label("Name").fill("share")
    labels.get_by_label("Value").fill("0.5")
    button(page, "No").click()
    expect(page.get_by_label("Question")).to_have_count(1)
    button(page, "Answer").click()
    expect(page.locator("h1 .pill")).to_have_text("completed")
    filled = {"verdict": "hold", "owner": {"name": "3", "deputy": None}, "days": 3, "note": None}
    filled |= {"regions": ["us"], "ports": [443], "labels": {"share": 0.5}}
    assert site.record("planning").outcome.result == [False, filled]


def test_a_retry_shows_its_plan_and_takes_over(site, page):
    site.write(
        "publish",
        """
        @program
        async def publish() -> None:
            await run("writer", prompt="Check the text", tools=[])
            if await ask("Publish?", output=bool):
                await sh("echo once >> published.txt")
    """,
    )
    site.onyx("run", "publish", "--id", "first")
    page.goto(f"{site.address}#run=first")
    button(page, "Retry").click()
    expect(page.get_by_label("Retry").get_by_role("row").filter(has_text="writer")).to_contain_text("kept")
    page.get_by_label("Budget").fill("7")
    button(page, "Start the retry").click()
    expect(page.locator("h1")).to_contain_text("a retry of first")
    expect(page.get_by_role("tree")).to_contain_text("kept: Check the text")
    with page.expect_request(lambda request: request.method == "POST") as sent:
        button(page, "Yes").click()
    expect(page.locator("h1 .pill")).to_have_text("completed")
    assert site.record().launch.budget.dollars == 7

    page.go_back()
    expect(page.locator("main")).to_contain_text(f"Retried as {site.record().id}")
    expect(button(page, "Yes")).to_have_count(0)
    stale = sent.value.post_data_json | {"seq": site.rows("first", "ask")[0].seq, "created": None}
    late = page.request.post(site.address.replace("/?", "/api/runs/first?"), data=stale)
    assert "Retried as" in late.text() and (site.path / "published.txt").read_text() == "once\n"


def test_a_retry_asks_about_changed_files(site, page):
    site.write(
        "draft",
        """
        @program
        async def draft() -> None:
            await sh("echo draft > draft.txt", name="write")
            raise RuntimeError("not yet")
    """,
    )
    site.onyx("run", "draft", "--id", "drafted")
    site.write("draft.txt", "my own words\n")
    page.goto(f"{site.address}#run=drafted")
    button(page, "Retry").click()
    again = page.get_by_label("Run draft/write again")
    again.check()
    expect(button(page, "Retry, and run 1 again")).to_be_visible()
    again.uncheck()
    button(page, "Retry, and keep them").click()
    expect(page.get_by_role("tree")).to_contain_text("kept: echo draft")
    assert (site.path / "draft.txt").read_text() == "my own words\n"


def test_proposals_are_reviewed_and_undone(site, page):
    with changing(Project.at(site.path), "distiller", "") as draft:
        for fact in ("Works at night.", "Prefers tabs."):
            propose(draft, Proposal("distiller", "chat", f"remember: {fact}", MARKUP, Remember("user", fact)))
    page.goto(f"{site.address}#page=learning")
    tabs, night = (page.locator(".change").filter(has_text=word) for word in ("tabs", "night"))
    expect(tabs.locator(".added")).to_contain_text("Prefers tabs.")
    expect(tabs).to_contain_text(SHOWN)
    reject = night.get_by_role("button", name="Reject", exact=True)
    double_click(page, reject, lambda: expect(reject).to_have_count(0))
    after_a_poll(page)
    assert len(queue(Project.at(site.path))) == 1
    tabs.get_by_role("button", name="Approve").click()
    tabs.get_by_text("approved by you").click()
    assert "Prefers tabs." in profile_path().read_text()
    tabs.get_by_role("button", name="Undo").click()
    expect(page.locator(".pill")).to_have_text("undone")
    wait_until(lambda: not profile_path().exists())


def test_a_skills_proposal_is_a_diff_against_the_skill_as_it_is(site, page):
    project = Project.at(site.path)
    with changing(project, "distiller", "") as draft:
        first, _ = (
            propose(
                draft, Proposal("distiller", "chat", title, "", Teach("release", step, "How to release."))
            )
            for title, step in (("first", "Run the tests."), ("second", "Tag the commit."))
        )
    page.goto(f"{site.address}#page=learning")
    diff = page.locator(".change").filter(has_text="second").locator(".diff")
    expect(diff.locator(".added").filter(has_text="How to release.")).to_have_count(1)
    approve(project, first)
    expect(diff).to_contain_text("Run the tests.")
    expect(diff.locator(".added").last).to_have_text("+Tag the commit.")
    expect(diff.locator(".added").filter(has_text="Run the tests.")).to_have_count(0)
