"""Runs on two real SGLang workers."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import peft
import pytest

import arbor
from arbor.cli.exporting import export_checkpoint
from tests import tiny
from tests.api.test_tinker_sampling import check_samplers_equal_peft_and_stay_frozen
from tests.client.test_what_rewards_see import thinker
from tests.runs.checkpoints.test_foreign_adapters import check_trains_further, make
from tests.runs.test_publishing import check_only_a_training_rollout_spans_versions
from tests.servers import (
    HELLO,
    SGLANG_RELEASES,
    SGLANG_VERSIONS,
    Server,
    constant_load,
    eventually,
    greedy_reply,
    ok,
    post_group,
    refusal,
    sglang_command,
    text_item,
)
from tests.store.test_weights import DAMAGE
from tests.tinkering import connect

pytestmark = pytest.mark.sglang

LONG_PROMPT = list(range(3, 303))
OLDER, NEWER = SGLANG_VERSIONS
on_both_releases = pytest.mark.parametrize("sglang", SGLANG_RELEASES, indirect=True)
on_one_release = pytest.mark.parametrize("sglang", [OLDER], indirect=True)


@pytest.fixture(scope="module")
def sglang(request, tmp_path_factory, llama):
    inference = {"engine": "sglang", "command": sglang_command(request.param), "workers": 2}
    # One of the servers also has its workers give up their cache during each step.
    inference["release_cache"] = request.param == NEWER
    with Server(tmp_path_factory.mktemp("sglang"), {"inference": inference}) as server:
        server.client.start_run(llama, lora=True)  # It keeps the trainer alive for later LoRA runs.
        yield server


@pytest.fixture
def start(sglang, llama):
    with contextlib.ExitStack() as runs:

        def start(lora):
            """The run, and the processes of the workers that it does not use."""
            others = set(sglang.workers()) if not lora else {w for w in sglang.workers() if not has_lora(w)}
            run = sglang.client.start_run(
                llama, lora=lora, learning_rate=2e-3, groups_per_step=1, max_staleness=1
            )
            runs.callback(run.cancel)
            return run, lambda: {
                process: http for process, http in sglang.workers().items() if process not in others
            }

        yield start


def has_lora(worker):
    return "--enable-lora" in worker.parent().cmdline()


def step(server, run):
    ok(server.grpo("step", job_id=run.job_id, batch=[text_item("yes", 1), text_item("no", 0)]))
    return run.update_model()


def adapters(worker):
    return [model["id"] for model in worker.get("/v1/models").json()["data"] if model.get("parent")]


def has_caught_up(worker):
    with contextlib.suppress(httpx.HTTPError):
        return adapters(worker) or worker.get("/model_info").json()["weight_version"] != "default"
    return False


def assert_workers_match_the_trainer(run, workers, llama):
    """The prompt is always the same, so a cache from before the update would show."""
    folder = Path(run.checkpoint("now"))
    lora = (folder / "adapter_config.json").exists()
    model = peft.PeftModel.from_pretrained(tiny.load(llama), folder) if lora else tiny.load(folder)
    tokens, logprobs = tiny.greedy(model, LONG_PROMPT, 3)
    assert logprobs != pytest.approx(tiny.greedy(tiny.load(llama), LONG_PROMPT, 3)[1], abs=1e-3)
    assert len(workers) == 2
    for worker in workers.values():
        body = {
            "input_ids": LONG_PROMPT,
            "sampling_params": {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True},
            "return_logprob": True,
            "lora_path": adapters(worker)[-1] if lora else None,
        }
        reply = ok(worker.post("/generate", json=body))
        assert reply["output_ids"] == tokens
        assert [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(
            logprobs, abs=1e-3
        )


@on_both_releases
@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "target_modules": "all-linear"},
        {"target_modules": r".*\.0\.self_attn\.q_proj|.*\.1\.(self_attn\.v|mlp\.up)_proj"},
        {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1]},
    ],
    ids=["rslora", "parts-of-fused-layers", "one-layer"],
)
def test_an_adapter_that_sglang_would_misread_gives_pefts_logprobs(sglang, llama, tmp_path, settings):
    check_trains_further(sglang, make(tmp_path, llama, **settings), lambda: tiny.load(llama))


@on_one_release
def test_an_export_stops_at_the_end_of_its_turn_unasked(sglang, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    base = tiny.make_scripted_model(tmp_path / "base", [["ok"], ["<|im_end|>"]], tokenizer=tokenizer)
    export_checkpoint(Path(base), export := tmp_path / "export", merge=True, dtype="float32")
    ok(sglang.chat(str(export)))
    worker = next(
        http for process, http in sglang.workers().items() if str(export) in process.parent().cmdline()
    )
    reply = ok(worker.post("/generate", json={"text": "hello", "sampling_params": {"temperature": 0}}))
    assert tokenizer.decode(reply["output_ids"]) == "ok<|im_end|>"
    ok(sglang.http.post("chat/kill", json={}))
    # The next test would take a process that is still dying for a worker of its own.
    eventually(
        lambda: all(
            flags["--model-path"] != str(export) for flags in sglang.supervised("--model-path").values()
        )
    )


@on_one_release
def test_only_a_training_rollout_spans_versions(sglang, start):
    run, workers = start(lora=False)
    step(sglang, run)

    def is_sampling():
        return any(ok(each.get("/v1/loads"))["loads"][0]["num_running_reqs"] for each in workers().values())

    check_only_a_training_rollout_spans_versions(sglang, run, is_sampling)


def kill_one_and_see_it_return(server, run, workers, llama):
    victim = next(iter(workers()))
    with constant_load(run, clients=1):
        victim.kill()
        step(server, run)
        expected = greedy_reply(server, run.model)

        def both_serve():
            # Every answer meanwhile, whichever worker gives it, is of the current version.
            assert greedy_reply(server, run.model) == (expected[0], pytest.approx(expected[1], abs=1e-3))
            return len(workers().keys() - {victim}) == 2 and all(map(has_caught_up, workers().values()))

        eventually(both_serve, seconds=400)
    assert_workers_match_the_trainer(run, workers(), llama)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@on_both_releases
def test_under_load_no_request_fails_and_every_worker_follows_the_trainer(sglang, start, llama, lora):
    run, workers = start(lora)
    assert sglang.listening_addresses() == {"127.0.0.1"}
    with constant_load(run, clients=6) as seen:
        for _ in range(4):
            post_group(run, temperature=0.7, top_p=0.9)
            assert run.update_model().metrics["logprob_gap"] < 1e-3
            assert_workers_match_the_trainer(run, workers(), llama)
    assert len(set(seen)) >= 4


@on_both_releases
def test_tinkers_default_adapter_is_served_on_tied_embeddings(sglang, llama):
    with connect(sglang.url) as service:
        check_samplers_equal_peft_and_stay_frozen(sglang, service, llama)


@pytest.mark.long
@on_one_release
def test_fifty_reloads_under_64_requests_lose_none_and_a_killed_worker_catches_up(sglang, start, llama):
    run, workers = start(lora=False)
    with constant_load(run, clients=64, max_tokens=2) as seen:
        for _ in range(50):
            step(sglang, run)
    assert len(set(seen)) > 40
    kill_one_and_see_it_return(sglang, run, workers, llama)
    assert [ok(worker.get("/model_info"))["weight_version"] for worker in workers().values()] == ["51", "51"]


@on_one_release
@pytest.mark.long
def test_a_killed_worker_returns_with_the_current_adapter(sglang, start, llama):
    run, workers = start(lora=True)
    for _ in range(4):
        step(sglang, run)
    kill_one_and_see_it_return(sglang, run, workers, llama)


@pytest.mark.long
@on_one_release
def test_two_hundred_publishes_leave_adapters_memory_and_disk_flat(sglang, start):
    run, workers = start(lora=True)
    versions = sglang.storage / "runs" / run.job_id / "versions"

    def publish(count):
        for _ in range(count):
            step(sglang, run)
            yield max(len(adapters(worker)) for worker in clients), len(list(versions.iterdir()))

    def memory():
        return sum(process.memory_info().rss for process in [sglang.process, *sglang.process.children(True)])

    clients = list(workers().values())
    at_rest = max(map(len, map(adapters, clients)))
    with constant_load(run, clients=1, max_tokens=200):  # A slow request is always open.
        list(publish(20))
        warm = memory()
        counts = list(publish(200))
        growth = memory() - warm
    print(f"grew {growth / 2**20:.0f} of {warm / 2**20:.0f} MiB; peak adapters, folders: {max(counts)}")
    assert max(loaded for loaded, _ in counts) <= at_rest + 4
    assert max(folders for _, folders in counts) <= 4
    assert growth < 0.02 * warm
    eventually(lambda: [folder.name for folder in versions.iterdir()] == ["220"])
    assert max(map(len, map(adapters, clients))) <= at_rest + 1


@on_one_release
@pytest.mark.long
def test_an_adapter_can_be_swapped_after_serving_large_groups(sglang, start):
    run, workers = start(lora=True)
    step(sglang, run)
    worker = next(iter(workers().values()))
    served = adapters(worker)[-1]
    assert [len(samples) for samples in run.sample_many(["a", "b", "c"], n=16, max_tokens=400)] == [16] * 3
    step(sglang, run)
    eventually(lambda: served not in adapters(worker))


@on_one_release
def test_an_aborted_sample_is_drawn_again(sglang, start):
    run, workers = start(lora=True)
    body = {"temperature": 0, "max_tokens": 300}
    expected = ok(sglang.chat(run.model, **body))["choices"]

    def running(worker):
        return ok(worker.get("/v1/loads"))["loads"][0]["num_running_reqs"]

    with ThreadPoolExecutor() as threads:
        reply = threads.submit(sglang.chat, run.model, **body)
        clients = list(workers().values())
        busy = eventually(lambda: next(filter(running, clients), None))
        busy.post("/abort_request", json={"abort_all": True}).raise_for_status()
    assert ok(reply.result())["choices"] == expected
    assert "aborted the sample" in sglang.guard.log.read_text()


@on_one_release
def test_a_damaged_checkpoint_is_refused_and_the_run_still_serves(sglang, start, tmp_path):
    run, workers = start(lora=True)
    step(sglang, run)
    before, folder = (set(workers()), greedy_reply(sglang, run.model)[0]), run.checkpoint("good")
    for name, damage in DAMAGE.items():
        damage(shutil.copytree(folder, tmp_path / name) / "adapter_model.safetensors")
        assert name in refusal(sglang.chat(tmp_path / name), 400)
    assert (set(workers()), greedy_reply(sglang, folder)[0]) == before


@pytest.mark.parametrize("release", SGLANG_RELEASES)
def test_one_token_does_not_wait_for_another_users_queue(tmp_path, llama, release):
    inference = {"engine": "sglang", "command": sglang_command(release), "args": "--max-running-requests 8"}
    with Server(tmp_path, {"inference": inference, "api_keys": {"alice": "a", "bob": "b"}}, "a") as server:
        ok(server.chat(llama))
        (worker,) = server.workers().values()

        def waiting():
            return ok(worker.get("/v1/loads"))["loads"][0]["num_waiting_reqs"]

        body = {"model": llama, "messages": HELLO, "n": 256, "max_tokens": 100, "ignore_eos": True}
        with server.http.stream("POST", "chat/completions", json=body | {"stream": True}):
            eventually(lambda: waiting() > 200)
            ok(server.chat(llama, {"X-API-Key": "b"}, max_tokens=1))
            assert waiting() > 100


@pytest.mark.long
@on_both_releases
def test_an_fp32_head_gives_logits_that_bf16_has_no_numbers_for(sglang, tmp_path):
    tiny.make_model(tmp_path, initializer_range=0.5)
    with sglang.client.start_run(str(tmp_path), lora=True, bf16=True, fp32_head=True) as run:
        reply = ok(sglang.chat(run.model, logprobs=True, top_logprobs=20, max_tokens=1, temperature=1))
    top = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    # These logits are above 2, where bf16's numbers are multiples of 1/64.
    gaps = [64 * (top[0] - each) for each in top]
    assert max(abs(gap - round(gap)) for gap in gaps) > 0.1
    ok(sglang.http.post("chat/kill", json={}))


@on_one_release
def test_a_seed_that_sglang_would_ignore_is_refused_unless_an_agent_sends_it(sglang, start):
    run, _ = start(lora=True)
    assert "--enable-deterministic-inference" in refusal(sglang.chat(run.model, seed=1), 400)
    ok(sglang.chat(run.model, {"X-Arbor-Episode": "agent"}, seed=1))


@on_one_release
def test_an_evaluation_repeats_although_sglang_ignores_seeds(sglang, llama):
    def checksum(completion_ids, **_):
        return list(map(sum, completion_ids))

    rows = [{"prompt": f"question {number}"} for number in range(6)]
    options = {"reward": checksum, "max_completion_length": 4, "client": sglang.client}
    first, second = arbor.evaluate([llama, llama], rows, **options).models
    assert first.task_scores == second.task_scores
    assert arbor.evaluate(llama, rows, samples=2, **options).models[0].varied


@on_one_release
def test_a_stop_string_does_not_end_the_reasoning(sglang, tmp_path):
    model = thinker(tmp_path, "<think>", "\nFirst\nsecond\n", "</think>", "\n\nAct", "\nmade up", "more")
    (choice,) = ok(sglang.chat(model, stop="\n", max_tokens=20))["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("First\nsecond", "Act")
