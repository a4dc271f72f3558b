"""The dashboard, in headless Chromium."""

import json
import math
import shutil
import sqlite3

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import BROWSER_FLAGS, ok, post_group, text_item

pytestmark = pytest.mark.browser

MARKUP = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script><b>bold</b> &amp;'
KEYS = {"alice": "key-of-alice", "bob": "key-of-bob"}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@pytest.fixture(scope="module")
def keyed(server_type, tmp_path_factory):
    with server_type(tmp_path_factory.mktemp("watched"), {"api_keys": KEYS}, KEYS["alice"]) as server:
        yield server


@pytest.fixture(scope="module")
def run(keyed, llama):
    """Its one step has a group with markup in every place that a user can put text, and a skipped group."""
    with pytest.warns(UserWarning, match="report_to"):
        run = keyed.client.start_run(llama, lora=True, groups_per_step=2, beta=0.1, report_to="nothing")
    question = [{"role": "user", "content": MARKUP}]
    batch = [text_item(MARKUP, 1, question), text_item("plain", 0, question)]
    ok(keyed.grpo("step", job_id=run.job_id, batch=batch, metrics={MARKUP: 1}))
    run.step(run.sample("hello", n=40, max_tokens=2), [0] * 40)
    run.checkpoint("best")
    return run


@pytest.fixture
def visit(browser, keyed):
    """Opens the page as a user. The test fails if a page has an error, or asks anything of another host."""
    contexts, errors, home = [], [], keyed.url.removesuffix("v1/")

    def visit(user="alice", width=1400, address=""):
        login = {"username": user, "password": KEYS[user]}
        contexts.append(browser.new_context(http_credentials=login, viewport={"width": width, "height": 900}))
        page = contexts[-1].new_page()
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith(home) or errors.append(request.url))
        page.goto(home + address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert errors == []


def chart(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True))


def test_a_run_is_shown_whole_and_markup_stays_text(visit, run):
    page = visit()
    expect(page.locator("h1")).to_contain_text(run.job_id)
    expect(page.locator(".completion")).to_have_text([f"{MARKUP}<|im_end|>", "plain<|im_end|>"])
    expect(page.locator(".advantage")).to_have_text(["+0.707", "-0.707"])
    expect(page.locator(".prompt")).to_contain_text(MARKUP)
    expect(chart(page, f"client/{MARKUP}")).to_be_visible()
    assert page.locator("main img, main script, .completion *").count() == 0
    assert page.evaluate("window.hacked") is None

    expect(page.locator(".heading .notice")).to_contain_text("report_to has no effect")
    expect(page.locator("td code")).to_have_text(run.status().checkpoints["best"])
    expect(page.locator(".time")).to_contain_text("Training")
    expect(page.locator(".processes summary")).to_contain_text(["running", "running"])

    page.get_by_role("button", name="Group 2").click()
    expect(page.get_by_text("Skipped: all rewards are equal.")).to_be_visible()
    page.get_by_role("button", name="Next").click()
    expect(page.locator("article")).to_have_count(8)


def test_curves_and_groups_follow_a_live_run(visit, run):
    page = visit()
    expect(page.get_by_label("Step", exact=True)).to_have_value("1")
    for _ in range(2):
        post_group(run)
    expect(chart(page, "Reward").locator("output")).to_have_text("1.5")
    for title in ("Loss", "KL divergence", "Entropy", "Completion length", "Sampler-trainer gap"):
        assert chart(page, title).locator("polyline").get_attribute("points")
    expect(page.locator("article")).to_have_count(4)
    chart(page, "Reward").locator("svg").click(position={"x": 50, "y": 50})
    expect(page.locator(".completion").last).to_have_text("plain<|im_end|>")


def test_a_phone_needs_no_sideways_scrolling(visit, run):
    page = visit(width=360)
    expect(page.locator("article").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_needs_a_key_and_shows_a_user_only_their_own(visit, keyed, run, browser):
    assert keyed.http.get(keyed.url.removesuffix("v1/"), headers={"X-API-Key": "wrong"}).status_code == 401
    expect(visit("bob").locator("main")).to_contain_text("No runs yet")
    expect(visit("bob", address=f"#/runs/{run.job_id}").locator("main")).to_contain_text("no such run")
    expect(visit("bob", address="#/processes").locator("main")).to_contain_text("None since")
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(keyed.url.removesuffix("v1/").replace("//", f"//alice:{KEYS['alice']}@"))
        expect(page.locator("h1")).to_contain_text(run.job_id)


def test_ten_thousand_steps_are_fetched_once_and_drawn_thinned_with_their_spikes(visit, keyed, run):
    state = run.terminate()
    # Training that many would take a quarter of an hour.
    with sqlite3.connect(keyed.storage / "arbor.db") as database:
        for step in range(state.step + 1, 10_001):
            metrics = state.metrics | {"reward": 900 if step == 5000 else math.sin(step / 500)}
            database.execute("INSERT INTO steps VALUES (?, ?, ?, 0)", (run.job_id, step, json.dumps(metrics)))
        record = json.loads(database.execute("SELECT record FROM runs").fetchone()[0])
        database.execute(
            "UPDATE runs SET record = ?", [json.dumps(record | {"step": step, "policy_version": step})]
        )

    page, requests = visit(), []
    expect(chart(page, "Reward").locator("output")).to_have_text(f"{math.sin(20):.3}")
    assert len(chart(page, "Reward").locator("polyline").get_attribute("points").split()) < 200
    expect(chart(page, "Reward").locator("text", has_text="500").first).to_be_visible()
    page.on("request", lambda request: requests.append(request.url))
    for _ in range(2):
        page.wait_for_event("request", lambda request: "/processes" in request.url)
    assert not [url for url in requests if "/steps" in url]
