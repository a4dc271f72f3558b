"""What the page says when something waits, is gone, or fails."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

import arbor
from tests.api.dashboard.pages import KEYS, accept_dialog, chart, post_rewards
from tests.jobs import demonstrations, submit
from tests.servers import (
    SGLANG_VERSIONS,
    Server,
    eventually,
    frozen,
    is_gone,
    ok,
    post_fixed,
    post_group,
    sglang_command,
)

pytestmark = pytest.mark.browser

LORA = {"lora": True, "groups_per_step": 1}


def test_a_script_that_raised_is_told_apart_from_one_that_finished(visit, server, start_run):
    with pytest.raises(KeyError), start_run() as run:
        raise KeyError("answer")
    page = visit(server, run)
    expect(page.locator("h1 .badge")).to_have_text("interrupted")
    expect(page.locator(".heading .notice")).to_contain_text(
        "its client stopped on an error: KeyError: 'answer'"
    )


def test_a_crashed_run_is_finished_with_its_steps_and_its_name(visit, server, llama):
    run = server.client.get_run(ok(server.grpo("initialize", model=llama, name="crashed", **LORA))["job_id"])
    post_rewards(server, run, [0, 1])
    ok(server.http.delete(f"runs/{run.job_id}/holder/script", params={"client_error": "KeyError"}))
    page = visit(server, run)
    expect(page.locator("h1 .badge")).to_have_text("interrupted")
    assert "resume it by its name" in accept_dialog(page, "Finish run")
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    expect(page.get_by_role("cell", name="final", exact=True)).to_be_visible()
    assert server.client.start_run(llama, name="crashed", **LORA).terminate().policy_version == 1


def test_a_job_that_waits_for_devices_is_queued(visit, server_type, tmp_path, llama):
    with server_type(tmp_path, {"limits": {"models": 1}}) as server:
        holder = server.client.start_run(llama)
        page = visit(server, f"#/runs/{submit(server, llama, demonstrations(2)).id}")
        expect(page.locator("h1 .badge")).to_have_text("queued")
        expect(page.locator(".heading .notice")).to_contain_text(f"held by run {holder.job_id}")
        assert page.locator(".notice.bad").count() == 0
        expect(page.locator(".actions button")).to_have_text(["Cancel run"])
        assert "try again" not in page.locator("main").inner_text()
        holder.cancel()
        expect(page.locator("h1 .badge")).to_have_text("succeeded")


def test_groups_outlast_their_models_folder_and_are_said_to_be_gone_when_they_are(
    visit, server_type, tmp_path, llama
):
    with server_type(tmp_path / "server", {"limits": {"stored_groups": 1}}) as server:
        run = server.client.start_run(str(base := shutil.copytree(llama, tmp_path / "base")), **LORA)
        for _ in range(2):
            post_rewards(server, run, [0, 1])
        run.cancel()
        server.kill()
        base.rename(tmp_path / "moved")
        server.start()
        page, refused = visit(server, run), []
        page.on("response", lambda response: response.ok or refused.append(response.url))
        expect(page.locator(".reply")).to_have_text(["fox 0", "fox 1"])
        expect(page.locator(".reward")).to_have_text(["0", "1"])
        page.get_by_label("Earlier step").click()
        expect(page.get_by_text("This step's groups are no longer kept.")).to_be_visible()
        assert (refused, page.locator("article").count()) == ([], 0)

        # These groups were stored as messages, so they can be shown even without the run's tokenizer.
        shutil.rmtree(server.storage / "runs" / run.job_id / "tokenizer")
        page.get_by_label("Later step").click()
        expect(page.locator(".reward")).to_have_text(["0", "1"])
        expect(page.locator(".reply")).to_have_text(["fox 0", "fox 1"])
        page = visit(server, f"#/runs/{run.job_id}?group=1")
        expect(page.get_by_text("keeps it no longer")).to_be_visible()


@pytest.fixture(scope="module")
def real_server(tmp_path_factory):
    """A server in its own process, whose trainers have two ranks and whose W&B tracker cannot log in."""
    folder, config = tmp_path_factory.mktemp("real"), {"api_keys": KEYS, "training": {"processes": 2}}
    logged_out = [
        "env",
        "-u",
        "WANDB_API_KEY",
        "WANDB_MODE=online",
        "WANDB_BASE_URL=http://127.0.0.1:1",
        f"HOME={folder}",
    ]
    with Server(folder, config, KEYS["alice"], logged_out) as server:
        yield server


class BadGateway(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(502)


def test_a_server_that_is_hung_down_or_behind_an_error_page_is_noticed_in_view(visit, real_server):
    page = visit(real_server, "#/processes")
    expect(page.locator("h1")).to_be_visible()
    page.evaluate("document.querySelector('#view').style.height = '5000px'; scrollTo(0, 3000)")
    notice = page.locator("#trouble .notice")
    with frozen(real_server.process):
        # The notice must come well before the page's requests time out, which takes a minute.
        expect(notice).to_contain_text("does not answer", timeout=30_000)
        expect(notice).to_be_in_viewport()
    expect(notice).to_have_count(0)
    real_server.kill()
    expect(notice).to_contain_text("does not answer")
    with HTTPServer(("127.0.0.1", real_server.port), BadGateway) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            expect(notice).to_contain_text("such as a proxy, sent status 502")
        finally:
            proxy.shutdown()
    real_server.start()
    expect(notice).to_have_count(0)


def test_a_trackers_warning_and_a_trainer_that_is_killed_three_times(visit, real_server, llama):
    run = real_server.client.start_run(llama, **LORA, report_to="wandb")
    page = visit(real_server, run)
    expect(page.locator(".heading")).to_contain_text("nothing reaches wandb")
    expect(page.locator(".processes details", has_text="tracker").locator(".badge")).to_have_text("failed")

    for attempt in range(3):
        ranks = eventually(lambda: len(ranks := real_server.children("arbor.trainer")) == 2 and ranks)
        ranks[attempt % 2].kill()
        if not attempt:
            ok(post_fixed(real_server, run, 0))
        eventually(lambda ranks=ranks: all(map(is_gone, ranks)))
    expect(page.locator("h1 .badge")).to_have_text("failed")
    expect(page.locator(".heading .bad")).to_contain_text(
        "the trainer was killed (SIGKILL), perhaps for memory"
    )
    heading = page.locator(".heading").inner_text()
    assert not any(text in heading for text in ("status 1", "Traceback", "brought back"))


def test_a_shared_trainers_crash_puts_none_of_its_log_into_a_run(visit, server_type, tmp_path, llama):
    with server_type(tmp_path, {"api_keys": KEYS}, KEYS["alice"]) as server, ThreadPoolExecutor() as threads:
        bob = arbor.Client(server.url, KEYS["bob"])
        bob.start_run(llama, **LORA)
        (process,) = (each for each in bob._request("GET", "processes")["data"] if each["name"] == "trainer")
        with open(process["log"], "a") as log:  # noqa: PTH123
            log.write("a secret of bob's\n")
        (trainer,) = server.children("arbor.trainer")
        with frozen(trainer):
            starting = threads.submit(server.grpo, "initialize", model=llama, **LORA)
            eventually(lambda: ok(server.http.get("processes"))["data"])
            # SIGKILL would prove nothing here, since the server quotes no trainer's log after that signal.
            trainer.terminate()
        page = visit(server)
        expect(page.locator(".heading .bad")).to_contain_text("since it has also worked for other users")
        expect(page.locator(".processes")).to_contain_text("its log is not shown")
        assert starting.result().status_code == 500
        assert "secret" not in page.content() + starting.result().text + server.http.get("runs").text


@pytest.mark.sglang
def test_a_run_on_sglang(visit, tmp_path, llama):
    with Server(
        tmp_path, {"inference": {"engine": "sglang", "command": sglang_command(SGLANG_VERSIONS[0])}}
    ) as server:
        post_group(run := server.client.start_run(llama, **LORA))
        page = visit(server, run)
        expect(chart(page, "Sampler-trainer gap")).to_be_visible()
        expect(page.locator(".reply")).to_have_count(4)
        for name in ("worker", "trainer"):
            process = page.locator(".processes summary", has=page.get_by_text(name, exact=True))
            expect(process.locator(".badge")).to_have_text("running")
