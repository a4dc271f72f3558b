"""The page of one run."""

import math
import re

import pytest
from playwright.sync_api import expect

from arbor import Feedback
from tests import seeding
from tests.api.dashboard.pages import KEYS, MARKUP, chart, option, post_rewards, wait_for_two_refreshes
from tests.servers import ok, post_group, text_item
from tests.tinkering import connect, create, sample

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def run(server, llama):
    """A run of one step and two groups. One has markup wherever a user can put text, and one is skipped."""
    with pytest.warns(UserWarning, match="report_to"):
        run = server.client.start_run(
            llama, lora=True, learning_rate=1e-5, groups_per_step=2, beta=0.1, report_to=MARKUP, name=MARKUP
        )
    question = [{"role": "user", "content": MARKUP}]
    batch = [text_item(MARKUP, 1, question), text_item("plain", 0, question)]
    ok(server.grpo("step", job_id=run.job_id, batch=batch, metrics={MARKUP: 1}))
    run.step(run.sample("hello", n=40, max_tokens=2), [0] * 40)
    run.checkpoint("best")
    run.add_evaluation(0, {MARKUP: 1}, {MARKUP: (run.sample("hello", max_tokens=2)[0], 1)})
    return run


def test_a_run_is_shown_whole_and_markup_stays_text(visit, server, run):
    page = visit(server, run)
    groups = page.locator("section", has=page.get_by_role("heading", name="Groups"))
    expect(page.locator("h1")).to_contain_text(MARKUP)
    expect(groups.locator(".reply")).to_have_text([MARKUP, "plain"])
    expect(groups.locator(".completion")).to_have_text([f"{MARKUP}<|im_end|>", "plain<|im_end|>"])
    expect(page.locator(".advantage")).to_have_text(["+0.707", "-0.707"])
    expect(groups.locator(".opening .user pre")).to_have_text(MARKUP)
    expect(chart(page, f"client/{MARKUP}")).to_be_visible()
    expect(page.get_by_label("Task")).to_have_value(MARKUP)
    expect(option(page, "report_to")).to_have_text(MARKUP)
    assert page.locator("main img, main script, #runs img, .content *").count() == 0
    assert page.evaluate("window.hacked") is None

    expect(page.locator(".heading .notice")).to_contain_text("report_to has no effect")
    expect(page.locator("td code")).to_have_text(run.status().checkpoints["best"])
    expect(page.locator(".processes summary")).to_contain_text(["running", "running"])

    page.get_by_role("button", name="Group 2").click()
    expect(page.get_by_text("Skipped: all rewards are equal.")).to_be_visible()
    page.get_by_role("button", name="Next").click()
    expect(groups.locator("article")).to_have_count(8)


def test_it_needs_a_key_and_shows_a_user_only_their_own(visit, server, run, browser):
    assert server.http.get(server.url.removesuffix("v1/"), headers={"X-API-Key": "wrong"}).status_code == 401
    expect(visit(server, user="bob").locator("main")).to_contain_text("No runs yet")
    expect(visit(server, run, "bob").locator("main")).to_contain_text("no such run")
    expect(visit(server, "#/runs", "bob").locator("main")).to_contain_text("0 runs")
    expect(visit(server, "#/processes", "bob").locator("main")).to_contain_text("None since")
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url.removesuffix("v1/").replace("//", f"//alice:{KEYS['alice']}@"))
        expect(page.locator(".reply").first).to_have_text(MARKUP)
        expect(page).to_have_url(re.compile(f"{run.job_id}.step=1&group=1$"))


@pytest.mark.parametrize("where", ["#/runs/{}", "#/runs?run={}", "#/processes"])
def test_a_phone_needs_no_sideways_scrolling(visit, server, run, where):
    page = visit(server, where.format(run.job_id), width=390)
    expect(page.locator("article, tbody tr, .processes details").last).to_be_visible()
    wait_for_two_refreshes(page)
    for width in (390, 340):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_group_that_is_being_read_stays_while_the_run_trains_and_its_address_leads_to_it(
    visit, server, start_run
):
    post_rewards(server, run := start_run(), [0, 1], ["read me", "other"])
    page = visit(server, run)
    page.locator(".reply pre").first.select_text()
    page.locator(".raw summary").last.evaluate("summary => { summary.click(); summary.focus() }")
    page.locator(".reply pre").first.select_text()
    page.evaluate("window.focused = document.activeElement")
    for _ in range(2):
        post_group(run)
    expect(chart(page, "Reward").locator("output")).to_have_text("1.5")
    expect(page.locator(".heading")).to_contain_text("step 3")
    wait_for_two_refreshes(page)
    assert page.evaluate("[String(getSelection()), focused === document.activeElement]") == ["read me", True]
    expect(page.locator(".completion").last).to_be_visible()

    shared = visit(server, "#" + page.url.partition("#")[2])
    expect(shared.locator(".reply").first).to_have_text("read me")
    wait_for_two_refreshes(shared)
    expect(shared.locator("h1 .badge")).to_be_in_viewport()
    expect(visit(server, f"#/runs/{run.job_id}?group=2").get_by_label("Step", exact=True)).to_have_value("2")

    page.get_by_role("button", name="Follow the newest").click()
    post_group(run, size=5)
    expect(page.locator("article")).to_have_count(5)
    chart(page, "Reward").locator("svg").click(position={"x": 50, "y": 50})
    expect(page.locator(".reply").first).to_have_text("read me")
    expect(page.locator(".reply").first).to_be_in_viewport()
    page.go_back()
    expect(page.locator("article")).to_have_count(5)


def test_a_turns_link_opens_the_page_at_that_turn(visit, server, start_run):
    run = start_run()
    for _ in range(24):
        run.sample("hello", episode="long", max_tokens=2)
    run.step([*run.sample("hello", n=34, max_tokens=2), "long"], range(35))
    post_rewards(server, run, [0, 1])
    page = visit(server, f"#/runs/{run.job_id}?step=1")
    page.get_by_role("button", name="Next").click()
    link = page.locator("article", has_text="Rollout 35").get_by_role("link", name="Turn 19")
    shared = visit(server, link.get_attribute("href"))
    link.click()
    for each in (page, shared):
        expect(each.locator(".turn[data-target] h4 a")).to_have_text("Turn 19")
        wait_for_two_refreshes(each)
        expect(each.locator("[data-target]")).to_be_in_viewport(ratio=0.9)
        expect(each.get_by_role("link", name="Rollout 35")).to_be_in_viewport()
    shared.evaluate("scrollTo(0, 0)")
    wait_for_two_refreshes(shared)
    expect(shared.locator("h1")).to_be_in_viewport()


def test_focus_and_selection_outlast_a_new_run_and_a_new_group(visit, server, start_run):
    run = start_run(groups_per_step=9)
    post_group(run)
    page = visit(server, run)
    page.get_by_role("button", name="Group 1").focus()
    page.locator("h1 span").first.evaluate("title => getSelection().selectAllChildren(title)")
    post_group(run)
    newer = start_run()
    expect(page.get_by_role("button", name="Group 2")).to_be_visible()
    expect(page.locator("#runs b").first).to_have_text(newer.job_id)
    expect(page.get_by_role("button", name="Group 1")).to_be_focused()
    assert page.evaluate("String(getSelection())") == run.job_id


def test_typing_scrolling_and_selection_outlast_new_steps_and_a_first_evaluation(visit, server, start_run):
    post_rewards(server, run := start_run(), [0, 1], ["line\n" * 40, "other"])
    page = visit(server, run)
    (reply := page.locator(".reply pre").first).evaluate("reply => { reply.scrollTop = 100 }")
    option(page, "learning_rate").select_text()
    selected = page.evaluate("String(getSelection())")
    run.add_evaluation(1, {"score": 1})
    expect(page.locator(".evaluations tbody tr")).to_have_count(1)
    assert page.evaluate("String(getSelection())") == selected != ""

    (step := page.get_by_label("Step", exact=True)).press("End")
    step.press_sequentially("23")
    post_group(run)
    expect(page.locator(".heading")).to_contain_text("step 2")
    wait_for_two_refreshes(page)
    expect(step).to_have_value("123")
    assert reply.evaluate("reply => reply.scrollTop") == 100


def test_a_chart_reads_out_the_step_under_the_pointer_while_the_run_trains(visit, server, start_run):
    run = start_run()
    for best in (1, 3):
        post_rewards(server, run, [0, best])
    reward = chart(page := visit(server, run), "Reward")
    expect(reward.locator("output")).to_have_text("1.5")
    reward.locator("svg").hover(position={"x": 60, "y": 50})
    expect(reward.locator("output > *")).to_have_text(["step 1", "0.5"])
    post_rewards(server, run, [0, 5])
    expect(reward.locator("text").last).to_have_text("3")
    expect(reward.locator("output > *")).to_have_text(["step 1", "0.5"])
    page.mouse.move(0, 0)
    expect(reward.locator("output")).to_have_text("2.5")


def test_an_agents_rollout_reads_as_a_conversation(visit, server, start_run, tmp_path):
    run = start_run(model=seeding.make_agent_model(tmp_path))
    for name in ("one", "two"):
        seeding.play_agent(server, run, name, 3)
    run.step(["one", "two"], [0, 1])
    page = visit(server, run)
    expect(page.locator(".opening .user pre")).to_have_text("Plan my trip.")
    turns = page.locator("article").last.locator(".turn")
    expect(turns.locator(".reasoning pre")).to_have_text([seeding.THOUGHT] * 3)
    expect(turns.locator(".call pre")).to_have_text(['search {"query":"trains to Oslo"}'] * 3)
    expect(turns.locator(".message")).to_have_text(
        [f"Tool resultResult {number} of two" for number in (1, 2)]
    )
    expect(raw := turns.last.locator(".completion")).to_be_hidden()
    turns.last.get_by_text("Raw tokens").click()
    expect(raw).to_be_visible()
    expect(raw).to_contain_text("</tool_call><|im_end|>")


def test_a_tasks_answers_at_two_versions_stand_side_by_side(visit, server, start_run):
    run = start_run()
    for version in range(3):
        answers = [{"task": task} | text_item(f"{task} {version}", version) for task in ("fox", "dog")]
        metrics = {"score": version % 2, "failed": 3 * (version == 1)}
        body = {"policy_version": version, "metrics": metrics, "answers": answers}
        ok(server.http.post(f"runs/{run.job_id}/evaluations", json=body))
        post_rewards(server, run, [0, 1])
    page = visit(server, run)
    expect(page.locator(".evaluations tbody tr")).to_have_text(["0 0", "1 best1 3 failed", "2 0"])
    expect(page.locator(".heading")).to_contain_text("Best validation 1 at step 1 3 failed")
    expect(page.locator(".answers .reply")).to_have_text(["fox 0", "fox 1"])
    page.get_by_label("Task").select_option("dog")
    expect(page.locator(".answers .reply")).to_have_text(["dog 0", "dog 1"])
    page.get_by_label("After").select_option("2")
    expect(page.locator(".answers .reward")).to_have_text(["0", "2"])
    before, after = (card.bounding_box() for card in page.locator(".answers article").all())
    assert (before["y"], before["x"] < after["x"]) == (after["y"], True)
    shared = visit(server, page.get_by_role("link", name="Step 2", exact=True).get_attribute("href"))
    expect(shared.locator("[data-target] .reply")).to_have_text("dog 2")
    expect(shared.locator("[data-target]")).to_be_in_viewport()

    run.add_evaluation(3, {"score": 0.1}, series="stricter")
    expect(page.locator(".evaluations td:first-child")).to_have_text(
        [*(f"{version} scored in another way" for version in range(3)), "3 best"]
    )


def test_a_tinker_checkpoints_path_is_one_that_the_sdk_takes(visit, server, llama):
    with connect(server.url, KEYS["alice"]) as service:
        path = (client := create(service, llama)).save_weights_for_sampler("kept").result().path
        page = visit(server, f"#/runs/{client.model_id}")
        expect(page.locator("td code")).to_have_text(path)
        expect(page.get_by_role("cell", name="sampler_weights/kept", exact=True)).to_be_visible()
        assert sample(service.create_sampling_client(page.locator("td code").inner_text()).result()).sequences
        assert page.locator("#runs b").first.evaluate("id => id.scrollWidth <= id.clientWidth")


def test_sixty_metrics_of_ones_own_push_nothing_out_and_can_all_be_seen(visit, server, start_run):
    post_rewards(server, run := start_run(), [0, 1], metrics={f"m{number}": number for number in range(60)})
    page = visit(server, run)
    expect(page.locator("figcaption > span").first).to_have_text("Reward")
    expect(chart(page, "Loss")).to_be_visible()
    expect(page.get_by_text("48 more of your own metrics")).to_be_visible()
    page.get_by_role("button", name="Show more").click()
    expect(chart(page, "client/m59").locator("output")).to_have_text("59")


@pytest.mark.parametrize(
    "rewards", [["100.1", "100.4", "100.2", "100.3"], ["1,000,000.01", "1,000,000.02"], ["0.50001", "0.5"]]
)
def test_close_rewards_are_different_numbers(visit, server, start_run, rewards):
    post_rewards(server, run := start_run(), [float(each.replace(",", "")) for each in rewards])
    expect(visit(server, run).locator(".reward")).to_have_text(rewards)


def test_a_reward_that_a_length_penalty_lowers_is_shown_twice(visit, server, start_run):
    run = start_run(soft_completion_penalty_length=5, max_completion_length=15)
    post_rewards(server, run, [1, 1], ["1", "123456789"])
    page = visit(server, run)
    expect(page.locator("article header")).to_have_text(
        ["Reward 1Advantage +0.707", "Reward 1After the length penalty 0.5Advantage -0.707"]
    )


def test_charts_and_times_claim_nothing_that_did_not_happen(visit, server, start_run):
    run = start_run()
    for rewards in ([0, 1], [0, 2], [1, 1], [0, 3], [0, 4]):
        post_rewards(server, run, rewards, metrics={"failures": 0})
    page = visit(server, run)
    expect(chart(page, "Reward").locator("polyline")).to_have_count(1)
    expect(chart(page, "Loss").locator("polyline")).to_have_count(2)
    for title in ("Skipped groups", "client/failures"):
        expect(chart(page, title).locator(".level")).to_have_text(["0", "1"])
    expect(page.locator(".time")).to_contain_text("Waiting for groups")
    expect(page.locator(".time")).not_to_contain_text("Sampling")


def test_ten_thousand_steps_are_fetched_once_and_drawn_thinned_with_their_spikes(visit, server, start_run):
    post_rewards(server, run := start_run(), [0, 1])
    run.cancel()
    (long,) = seeding.copies_of(server, run, 1, steps=10_000)
    page, requests = visit(server, f"#/runs/{long}"), []
    expect(chart(page, "Reward").locator("output")).to_have_text(f"{math.sin(20):.3}")
    assert len(chart(page, "Reward").locator("polyline").get_attribute("points").split()) < 200
    expect(chart(page, "Reward").locator("text", has_text="500").first).to_be_visible()
    page.on("request", lambda request: requests.append(request.url))
    wait_for_two_refreshes(page)
    assert not [url for url in requests if "/steps" in url]


CONTRASTS = """async () => {
  const { badge, render } = await import("/dashboard/elements.js");
  const states = "starting queued running parked blocked succeeded interrupted failed cancelled warned best";
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const luminance = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const linear = (part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((part) => linear(part / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  return states.split(" ").map((state) => {
    const holder = document.body.appendChild(document.createElement("div"));
    render(badge(state), holder);
    const { color, backgroundColor } = getComputedStyle(holder.firstChild);
    return Math.exp(Math.abs(Math.log(luminance(color) / luminance(backgroundColor))));
  });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_badge_has_the_contrast_that_wcag_asks(visit, server, scheme):
    assert min(visit(server, color_scheme=scheme).evaluate(CONTRASTS)) >= 4.5


def test_each_kind_of_feedback_is_shown_with_its_rollout(visit, server, llama):
    options = {"groups_per_step": 2, "discount": 0, "scale_rewards": "none", "reward_weights": {"right": 1}}
    run = server.client.start_run(llama, lora=True, **options)
    for name in "aabb":
        run.sample("hello", episode=name, max_tokens=2)
    first = Feedback({"right": 1, MARKUP: 2}, call_rewards=[2, 0], metadata={"judge": MARKUP, "n": [1]})
    run.step(["a", "b"], [first, Feedback(3, call_rewards=[0, 1])])
    run.step(run.sample("hello", max_tokens=2), [Feedback(hint=MARKUP)])
    run.update_model()
    page = visit(server, run)
    expect(page.locator(".remark pre")).to_have_text([f"right 1 · {MARKUP} 2", MARKUP, "[1]"])
    expect(page.locator("article").first.locator("h4 span")).to_contain_text(
        ["reward 2 · advantage +1", "reward 0 · advantage -0.5"]
    )
    expect(option(page, "reward_weights.right")).to_have_text("1")
    for title in ("client/reward/right", "KL from the teacher"):
        expect(chart(page, title)).to_be_visible()
    page.get_by_role("button", name="Group 2 no reward").click()
    expect(page.locator(".remark pre")).to_have_text([MARKUP])
    expect(page.locator("article footer")).to_contain_text("taught by the teacher")
    assert page.locator(".reward, .advantage, main img").count() == 0
    run.cancel()
