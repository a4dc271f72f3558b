"""The page of an alias."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.api.dashboard.pages import MARKUP, accept_dialog, chart
from tests.servers import ok

pytestmark = pytest.mark.browser

LABEL = MARKUP + "w" * 100
WORSE = {"require": "not_worse", "verdict": "worse", "difference": -0.25, "interval": [-0.5, -0.125]}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, llama):
    """Three adapters, in folders with long names that hold markup."""
    folder = tmp_path_factory.mktemp("adapters")
    folders = [folder / f"<img src=x>{'w' * 100}{seed}" for seed in range(3)]
    for seed, each in enumerate(folders):
        tiny.make_adapter(each, llama, seed)
    return list(map(str, folders))


def rows(page, section):
    return page.locator(f"#{section} tbody tr")


def cells(page, section, row):
    return rows(page, section).nth(row).locator("td")


def test_an_alias_is_shown_whole_to_its_user_alone_and_is_rolled_back(visit, server, adapters):
    client, any_text = server.client, re.compile(".")
    client.promote("shop", adapters[0])
    client.configure_alias("shop", keep_replies_hours=48)
    replies = client.sample("shop", "hello", n=3, max_tokens=1)
    for reply, reward in zip(replies, [1, 0.5], strict=False):
        client.feedback("shop", reply, reward)
    client.promote("shop", adapters[1])
    gated = {"model": adapters[2], "gate": WORSE | {"against": 2, "tasks": 12}}
    assert server.http.put("aliases/shop", json=gated).is_error
    client.create_key("shop", label=LABEL)
    (key,) = client.get_alias("shop").keys

    page = visit(server, width=390, color_scheme="dark")
    expect(page).to_have_url(re.compile("#/aliases/shop$"))
    expect(page.locator("#aliases [aria-current]")).to_have_text(f"shopversion 2Alias of {adapters[1]}")
    expect(page.locator(".heading")).to_contain_text(f"Serves version 2, from {adapters[1]}")
    expect(page.locator(".heading")).to_contain_text("Replies are kept for 48 hours")
    expect(page.locator("#versions td:first-child")).to_have_text(["3 no longer kept", "2 served", "1"])
    prompt_tokens = str(ok(server.http.get("aliases/shop/traffic"))["versions"][0]["prompt_tokens"])
    counts = ["3", prompt_tokens, "3", "2", "0.75"]
    expect(cells(page, "versions", 2)).to_have_text(["1", *counts, adapters[0]])
    gate = ["worse", "-0.25", "-0.5 to -0.125", "12", "not worse"]
    expect(cells(page, "history", 0)).to_have_text([any_text, "refused", "3", adapters[2], *gate])
    expect(cells(page, "keys", 0)).to_have_text([key["id"], LABEL, any_text, "Revoke"])
    assert page.locator("main img, main script, #aliases img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    other = visit(server, "#/aliases/shop", "bob")
    expect(other.locator("main")).to_have_text("There is no such alias.")
    expect(other.locator("#aliases")).to_be_hidden()

    # Playwright dismisses a question that nobody listens for.
    for button in ("Roll back", "Revoke"):
        page.get_by_role("button", name=button).click()
    assert LABEL in accept_dialog(page, "Revoke")
    expect(page.locator("#keys")).to_contain_text("There are none.")
    assert (client.get_alias("shop").keys, client.get_alias("shop").version) == ([], 2)

    page.once("dialog", lambda dialog: (client.promote("shop", adapters[2]), dialog.accept()))
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("#refusals")).to_contain_text("shop has moved on from version 2")
    for version, previous in [(4, 2), (2, 1)]:
        expect(page.locator(".heading")).to_contain_text(f"Serves version {version}")
        assert f"from version {version} to version {previous}?" in accept_dialog(page, "Roll back")
    expect(cells(page, "history", 0)).to_contain_text(["rolled back", "1", adapters[0]])
    expect(page.locator(".actions button")).to_have_count(0)
    client.delete_alias("shop")
    expect(page.locator("main")).to_have_text("There is no such alias.")


def test_a_run_opens_without_the_aliases_and_a_long_past_stays_readable(visit, server, adapters):
    server.client.promote("old", adapters[0])
    server.client.configure_alias("old", keep_replies_hours=1)
    candidate = server.client.start_candidate("old")
    candidate.cancel()
    # The server's answers are made up, since a test has neither a week nor the time for 1000 promotions.
    alias, hour = ok(server.http.get("aliases/old")), time.time() // 3600 * 3600
    alias["history"] = [alias["history"][0] | {"at": hour - 60 * age} for age in range(1000, 0, -1)]
    alias["history"][-51]["action"] = "rolled_back"
    hours = [{"hour": hour - 3600 * age, "replies": replies} for age, replies in [(167, 40), (0, 7)]]

    page, held = visit(server, "dashboard/icon.svg", timezone_id="Asia/Kolkata"), []
    page.clock.set_fixed_time(hour + 60)
    page.route("**/v1/aliases?", lambda route: held.append(route))
    page.route("**/traffic?", lambda route: route.fulfill(json={"versions": [], "hours": hours}))
    page.goto(server.url.removesuffix("v1/"))
    expect(page.locator("h1")).to_contain_text(candidate.job_id)
    page.route("**/v1/aliases?", lambda route: route.fulfill(json={"data": [alias]}))
    held[0].fulfill(json={"data": [alias]})
    page.locator("#aliases a").click()

    traffic = chart(page, "Replies per hour, last 7 days")
    expect(traffic.locator("output span")).to_have_text("7")
    expect(traffic.locator("text:not(.level)")).to_have_count(7)
    for x, replies in [(1, "40"), (500, "0")]:
        traffic.locator("svg").hover(position={"x": x, "y": 50})
        expect(traffic.locator("output span")).to_have_text(replies)
        expect(traffic.locator("output small")).to_have_text(re.compile(r"\w{3},? \d+:30.+\d+:30"))
    expect(rows(page, "history")).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#history")).to_contain_text("51 to 100 of 1000")
    expect(rows(page, "history").first).to_contain_text("rolled back")
    page.locator(".heading a").click()
    expect(page.locator("h1")).to_contain_text(candidate.job_id)
    # The other test needs a server without runs or aliases.
    candidate.delete()
    server.client.delete_alias("old")
