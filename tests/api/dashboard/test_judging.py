"""What tells whether a run worked: its changes, its verdict, its tasks, and how it was scored."""

import pytest
from playwright.sync_api import expect

from tests.api.dashboard.pages import MARKUP, chart, option, post_rewards
from tests.servers import ok

pytestmark = pytest.mark.browser


def test_changes_are_marked_on_the_curves_and_listed(visit, server, start_run):
    post_rewards(server, run := start_run(name="changed"), [0, 1])
    page = visit(server, run)
    reward = chart(page, "Reward")
    expect(reward.locator("output")).to_have_text("0.5")
    run = start_run(name="changed", learning_rate=2e-3)
    expect(reward.locator(".change title")).to_contain_text("learning_rate from 0.001 to 0.002")

    for _ in range(3):
        post_rewards(server, run, [0, 1], good_step=2)
    ok(server.grpo("roll_back", job_id=run.job_id))
    request, collapse = run.update_model().changes
    texts = [f"After step 1: {request['text']}", f"Step 5: {collapse['text']}"]
    expect(page.locator(".changes li")).to_have_text(texts)
    expect(chart(page, "Loss").locator(".change title")).to_have_text(texts)
    undone, steps = reward.locator(".undone"), reward.locator("text:not(.level)")
    assert float(undone.get_attribute("x")) == float(steps.get_by_text("2").get_attribute("x"))
    expect(visit(server, run).locator("#groups")).to_contain_text("This step trained no groups.")

    page = visit(server, f"#/runs?run={start_run().job_id}&run={run.job_id}")
    expect(chart(page, "Reward").locator(".run1 .change title")).to_have_text(texts)
    expect(page.locator(".legend li")).to_have_text(texts)


def test_runs_that_were_not_scored_alike_are_said_to_be_so(visit, server, start_run):
    loops = {
        "loop-a": {"group_size": 4, "reward_weights": None, "measure": "digest-1"},
        "loop-b": {"group_size": 8, "reward_weights": {"right": 9}, "measure": "digest-2"},
        "loop-c": {"group_size": 4, "reward_weights": None, "measure": "digest-1"},
    }
    runs = {name: start_run(name=name, loop_options=loop) for name, loop in loops.items()}
    for run in runs.values():
        run.add_evaluation(0, {"score": 1})
    verdict = {"verdict": "worse", "text": f"It fell.\n{MARKUP}"}
    ok(server.http.post(f"runs/{runs['loop-b'].job_id}/verdict", json=verdict))

    page = visit(server, "#/runs?filter=loop-")
    expect(page.locator("th[data-column^='options.']")).to_have_text(["group_size", "reward_weights.right"])
    expect(page.locator("main .notice")).to_contain_text("not scored alike")
    expect(page.locator("td .warned")).to_have_text(["scoring 1", "scoring 2", "scoring 1"])
    expect(page.locator("tr", has_text="loop-b").locator(".worse")).to_have_text("worse")
    page.get_by_label("Filter").fill("group_size=4")
    expect(page.locator(".runs tbody a")).to_have_text(["loop-c", "loop-a"])
    expect(page.locator("main .warned")).to_have_count(0)

    page = visit(server, runs["loop-b"])
    expect(option(page, "reward_weights.right")).to_have_text("9")
    assert page.locator(".verdict").inner_text() == f"Verdict: worse\n{verdict['text']}"


def test_tasks_that_were_never_solved_lead_to_their_last_groups(visit, server, start_run):
    run = start_run(groups_per_step=2)
    for task, rewards in [("easy", [1, 1]), (MARKUP, [0, 0.5]), ("fair", [0, 1]), ("other", [1, 0])]:
        run.step(run.sample("hello", n=2, max_tokens=2), rewards, task=task)
    run.update_model()
    page = visit(server, run)
    tasks = page.locator("#tasks")
    expect(tasks.get_by_role("button")).to_have_text(
        ["Never solved 1", "Sometimes solved 2", "Always solved 1"]
    )
    expect(tasks.locator("td")).to_have_text([MARKUP, "2", "0.25", "0.5", "1"])
    page.get_by_role("button", name="Follow the newest").click()
    tasks.get_by_role("link").click()
    expect(page.locator("#groups .task b")).to_have_text(MARKUP)
    expect(page.locator(".reward")).to_have_text(["0", "0.5"])
    expect(page.locator(".groups small")).to_contain_text(["easy", MARKUP])
    tasks.get_by_role("button", name="Always solved").click()
    expect(tasks.get_by_role("link")).to_have_text(["easy"])
