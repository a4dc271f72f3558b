"""What the server spends on one step of long episodes."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from scripts.bench import machine
from tests import instant_worker
from tests.agents import make_long_model, play, stored_bytes
from tests.servers import BROWSER_FLAGS, Server, eventually, post_group

GROUPS, GROUP_SIZE = 8, 16


@dataclass(frozen=True)
class Cost:
    stored_bytes: int
    zmq_bytes: int
    added_memory: int
    # In seconds of the event loop's CPU time.
    longest_hold: float


def cost_of_step(turns: int) -> Cost:
    """On a new server that has trained one small step, with all rollouts running at once."""
    with tempfile.TemporaryDirectory() as scratch:
        model, readings = make_long_model(Path(scratch, "model")), Path(scratch, "readings.json")
        probed = [sys.executable, str(Path(__file__).with_name("probed_server.py")), str(readings)]
        with Server(Path(scratch), instant_worker.config(), wrapper=probed) as server:
            run = server.client.start_run(model, lora=True, groups_per_step=GROUPS)
            post_group(run)
            run.update_model()
            names = [f"episode-{number}" for number in range(GROUPS * GROUP_SIZE)]
            with _dashboard(server, run.job_id) as show_step, ThreadPoolExecutor(len(names)) as threads:
                readings.unlink()
                eventually(readings.exists)
                stored, resident = stored_bytes(server), server.process.memory_info().rss
                Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
                list(threads.map(lambda name: play(server, run.model, name, turns), names))
                for first in range(0, len(names), GROUP_SIZE):
                    run.step(names[first : first + GROUP_SIZE], range(GROUP_SIZE))
                assert run.update_model().metrics["items"] == len(names)
                show_step(GROUP_SIZE * turns)
                time.sleep(1)  # For the probes' last readings.
                added = round(machine.peak_gib([server.process]) * 2**30) - resident
                return Cost(
                    stored_bytes(server) - stored, added_memory=added, **json.loads(readings.read_text())
                )


@contextmanager
def _dashboard(server: Server, job_id: str) -> Iterator[Callable[[int], None]]:
    """Keeps the run's page open. Gives a function that waits until it shows so many completions."""
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
        page = browser.new_page()
        page.goto(server.url.replace("/v1/", f"/#/runs/{job_id}"))
        expect(page.locator(".completion")).to_have_count(4)
        page.get_by_role("button", name="Follow the newest").click()
        yield lambda count: expect(page.locator(".completion")).to_have_count(count, timeout=120_000)
