"""Times the dashboard's largest views, from opening an address to the first frame that shows the view."""

import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from tests import seeding
from tests.servers import BROWSER_FLAGS, Server

RUNS, OVERLAID, STEPS, ROLLOUTS, TURNS = 500, 5, 10_000, 16, 50
# The length of each tool result. With the reply and the chat template, a turn has about 250 tokens.
_RESULT_CHARACTERS = 200
# Checks the page in every frame, since Playwright's own waiting can be half a second late.
UNTIL_DRAWN = """async ([selector, count]) => {
  const [frame, deadline] = [() => new Promise(requestAnimationFrame), Date.now() + 60_000];
  while (document.querySelectorAll(selector).length < count) {
    if (Date.now() > deadline) throw new Error(`${selector} never came`);
    await frame();
  }
  await frame();
}"""


@dataclass(frozen=True)
class Seconds:
    in_a_new_tab: float
    # The time when the dashboard is already open at another view, so that its scripts are loaded.
    by_a_link: float


def seconds_to_open(rounds: int) -> dict[str, list[Seconds]]:
    """Seeds a server with `RUNS` runs, and times each view `rounds` times, always with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch)) as server:
        model = seeding.make_agent_model(Path(scratch, "model"))
        agent, short = (server.client.start_run(model, lora=True, groups_per_step=size) for size in (2, 1))
        for run, rollouts, turns in ((agent, ROLLOUTS, TURNS), (short, 2, 1)):
            names = [f"{number:0{_RESULT_CHARACTERS}}"[::-1] for number in range(rollouts)]
            for name in names:
                seeding.play_agent(server, run, name, turns)
            run.step(names, range(rollouts))
        short.terminate()
        seeding.copies_of(server, short, RUNS - OVERLAID - 2)
        chosen = "&".join(f"run={each}" for each in seeding.copies_of(server, short, OVERLAID, STEPS))
        views = {
            "one run's page": (f"#/runs/{short.job_id}", "article", 2),
            f"the table of {RUNS} runs": ("#/runs", ".runs tbody tr", 100),
            f"{OVERLAID} runs of {STEPS:,} steps": (
                f"#/runs?{chosen}",
                "figure:first-child polyline",
                OVERLAID,
            ),
            f"a group of {ROLLOUTS} x {TURNS} turns": (
                f"#/runs/{agent.job_id}?step=1",
                ".turn",
                ROLLOUTS * TURNS,
            ),
        }
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
            home = server.url.removesuffix("v1/")
            return {
                name: [_time_view(browser, home, *view) for _ in range(rounds)]
                for name, view in views.items()
            }


def _time_view(browser: Browser, home: str, address: str, selector: str, count: int) -> Seconds:
    def seconds(start_at: str | None) -> float:
        with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
            page = context.new_page()
            if start_at:
                page.goto(home + start_at)
                page.evaluate(UNTIL_DRAWN, [".processes details", 1])
            began = time.perf_counter()
            page.goto(home + address, wait_until="commit")
            page.evaluate(UNTIL_DRAWN, [selector, count])
            return time.perf_counter() - began

    return Seconds(seconds(None), seconds("#/processes"))
