"""The table of runs: comparing them, resuming the best, and deleting the rest."""

import pytest
from playwright.sync_api import expect

from tests import seeding
from tests.api.dashboard.pages import accept_dialog, chart, option, post_rewards, wait_for_two_refreshes

pytestmark = pytest.mark.browser

VARIANTS = {
    "plain": ({}, 0.5),
    "careful": ({"beta": 0.05, "learning_rate": 2e-4}, 0.9),
    "small": ({"loss_type": "grpo", "lora_config": {"r": 4}}, 0.7),
}


@pytest.fixture
def variants(server, start_run):
    runs = {name: start_run(name=name, **options) for name, (options, _) in VARIANTS.items()}
    for name, run in runs.items():
        for step in range(3):
            post_rewards(server, run, [0, 1 + step % 2 * len(name)])
        run.add_evaluation(2, {"score": VARIANTS[name][1]})
        run.terminate()
    return runs


@pytest.fixture
def start_run(server, llama):
    """Deletes all runs afterwards, since these tests count the rows of the table."""
    yield lambda model=llama, **options: server.client.start_run(
        model, **{"lora": True, "learning_rate": 1e-3, "groups_per_step": 1} | options
    )
    for state in server.client.list_runs():
        (run := server.client.get_run(state.job_id)).cancel()
        run.delete()


def run_links(page):
    return page.locator(".runs tbody a")


def test_runs_are_told_apart_sorted_filtered_and_overlaid(visit, server, variants):
    page = visit(server, "#/runs")
    differing = ["learning_rate", "beta", "loss_type", "lora_config.r"]
    expect(page.locator(".runs th[data-column^='options.']")).to_have_text(differing)
    expect(page.locator(".runs tbody tr").nth(1).locator(".clipped")).to_have_text(
        ["careful", "2e-4", "0.05", "dapo", "16"]
    )
    expect(page.locator("#runs a").nth(1)).to_contain_text("beta 0.05")
    page.get_by_role("button", name="Best validation").click()
    expect(run_links(page)).to_have_text(["careful", "small", "plain"])
    page.get_by_role("button", name="Best validation").click()
    expect(run_links(page)).to_have_text(["plain", "small", "careful"])
    for words, found in {
        "beta = .05": ["careful"],
        "r=4 succ": ["small"],
        "PLAIN": ["plain"],
        "(": [],
    }.items():
        page.get_by_label("Filter").fill(words)
        expect(run_links(page)).to_have_text(found)
    page.get_by_label("Filter").fill("")

    page.get_by_label("Choose all").check()
    reward = chart(page, "Reward")
    expect(reward.locator("polyline")).to_have_count(3)
    expect(chart(page, "Validation score").locator("output span")).to_have_text(["0.5", "0.7", "0.9"])
    expect(page.locator(".legend > div").last).to_contain_text("beta 0.05")
    page.get_by_label("Smoothing").fill("0.5")
    # The first run's mean rewards are 0.5, 3 and 0.5, which a smoothing of 0.5 weighs by 1/4, 1/2 and 1.
    expect(reward.locator("output span").first).to_have_text(f"{(0.125 + 1.5 + 0.5) / 1.75:.3}")
    (box := page.get_by_label(f"Choose {variants['small'].job_id}")).uncheck()
    wait_for_two_refreshes(page)
    expect(box).to_be_focused()

    shared = visit(server, "#" + page.url.partition("#")[2])
    expect(shared.locator(".legend a")).to_have_text(["plain", "careful"])
    expect(shared.get_by_label("Smoothing")).to_have_value("0.5")
    shared.evaluate("location.hash = location.hash.replace('smoothing=0.5', 'smoothing=0.9')")
    expect(shared.get_by_label("Smoothing")).to_have_value("0.9")


def test_a_score_and_its_failed_tasks_stay_in_view_beside_a_long_name(visit, server, start_run):
    start_run(name="long" * 30).add_evaluation(0, {"score": 0.25, "failed": 3})
    page = visit(server, "#/runs", width=1000)
    expect(page.get_by_role("cell", name="0.25 at step 0 3 failed")).to_be_in_viewport(ratio=1)


def test_a_resumed_run_shows_the_old_options_and_where_it_came_from(visit, server, variants):
    old = variants["careful"]
    page = visit(server, server.client.start_run(old.job_id))
    expect(option(page, "learning_rate")).to_have_text("2e-4")
    expect(option(page, "beta")).to_have_text("0.05")
    expect(page.locator(".options dt", has_text="learning_rate")).to_contain_text("from the checkpoint")
    expect(page.locator(".heading")).to_contain_text(
        f"Started from the checkpoint final of {old.job_id}, at step 3"
    )
    page.locator(".heading a").click()
    expect(page.locator(".heading")).to_contain_text("because its client finished")


def test_runs_and_checkpoints_are_deleted_once_that_is_confirmed(visit, server, variants, start_run):
    post_rewards(server, full := start_run(lora=False), [0, 1])
    built_on_it = start_run(full.terminate().checkpoints["final"])
    page = visit(server, variants["plain"])
    # Playwright dismisses a dialog that has no handler, so this first click must delete nothing.
    page.get_by_role("button", name="Delete run").click()
    accept_dialog(page, "Delete checkpoint final")
    expect(page.get_by_text("There are none.")).to_be_visible()
    assert variants["plain"].status().checkpoints == {}
    accept_dialog(page, "Delete run")
    expect(run_links(page)).to_have_count(4)

    page.get_by_label("Choose all").check()
    page.get_by_label("Filter").fill("beta=0")
    question = accept_dialog(page, "Delete chosen")
    assert question.startswith("Delete 1 run,")
    assert question.endswith(
        f"{built_on_it.job_id} has not ended\n{full.job_id} holds the base model of {built_on_it.job_id}"
    )
    page.get_by_label("Filter").fill("")
    expect(run_links(page)).to_have_text([built_on_it.job_id, full.job_id, "careful"])
    run_links(page).nth(1).click()
    accept_dialog(page, "Delete checkpoint final")
    wait_for_two_refreshes(page)
    expect(page.locator("#refusals")).to_contain_text(f"run {built_on_it.job_id} has the checkpoint final")
    page.get_by_role("button", name="Delete run").click()
    expect(page.locator("#refusals")).to_contain_text("holds the base model")
    page.locator("#runs a").first.click()
    assert "saves no last checkpoint" in accept_dialog(page, "Cancel run")
    expect(page.locator("h1 .badge")).to_have_text("cancelled")
    page.get_by_role("link", name="Compare runs").click()
    for run in (full, built_on_it):
        page.get_by_label(f"Choose {run.job_id}").check()
    assert accept_dialog(page, "Delete chosen").startswith("Delete 2 runs,")
    expect(run_links(page)).to_have_text(["careful"])
    assert len(list(server.storage.glob("runs/*"))) == 1


def test_of_many_runs_all_are_sorted_and_can_be_shown(visit, server, start_run):
    (run := start_run()).cancel()
    copies = seeding.copies_of(server, run, 120)
    page = visit(server, "#/runs?sort=options.beta")
    expect(run_links(page).nth(1)).to_have_text(copies[0])
    page.get_by_role("button", name="Show all").click()
    expect(run_links(page)).to_have_count(121)
    page.get_by_label("Choose all").check()
    expect(page.get_by_text("Only the first 8 of 121 chosen runs are drawn.")).to_be_visible()
