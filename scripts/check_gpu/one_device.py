"""Whole servers whose worker and trainer share one device, on random models of published shapes."""

import shutil
from contextlib import suppress
from pathlib import Path

from arbor import Run
from arbor.config.basics import GIB
from arbor.errors import InvalidInput
from arbor.runs.planning.planner import RunPlan
from arbor.sampling.models.outline import outline_of
from scripts import plans
from scripts.check_gpu.card import Card
from scripts.check_gpu.gauge import Gauge
from scripts.check_gpu.verdicts import require, require_no_fallback
from tests.jobs import finished, preferences, submit
from tests.servers import Server, frozen, greedy_reply, ok

_QWEN3 = ("Qwen3-32B", "Qwen3-14B", "Qwen3-8B", "Qwen3-4B", "Qwen3-1.7B", "Qwen3-0.6B")
# Some 400 tokens.
_PROMPT, _PROMPT_TOKENS = "the quick brown fox " * 100, 400


def sharing(card: Card) -> None:
    """the worker and the trainer hold one copy of the weights, and the run outlives a kill of either"""
    if not card.lends:
        print("  Left out, since weights are shared only on Linux")
        return
    card.engine = {"engine": "builtin"}
    # The weights must dwarf all else that a process holds. On a CPU, the embeddings see to that.
    folder = card.published("Qwen3-1.7B", **{} if card.is_gpu else {"num_hidden_layers": 2})
    plan = card.plan(outline_of(str(folder)))
    weights = plan.trainer.base_model_bytes
    with card.server(card.on_one_device()) as server:
        gauge, run = Gauge(card, server), _start_run(server, folder)
        gaps = [_step(run, ["hello"], 4)]
        both, (worker,), (trainer,) = gauge.read(), server.workers(), server.children("arbor.trainer")
        # A frozen server cannot start the next trainer before the reading.
        with frozen(server.process):
            trainer.kill()
            trainer.wait(60)
            beyond_the_plan = both - gauge.read() - (plan.trainer.resident_bytes - weights)
        require("The trainer's own memory beyond its plan, in copies", beyond_the_plan / weights, -0.5, 0.5)
        gaps.append(_step(run, ["hello"], 4))
        assert worker in server.workers(), "the worker ended with the trainer"

        # The worker dies with a step under way, while the trainer reads its memory.
        both, (trainer,) = gauge.read(), server.children("arbor.trainer")
        _post(run, ["hello"], 4)
        worker.kill()
        trainer.wait(60)
        gaps += [run.update_model().metrics["logprob_gap"], _step(run, ["hello"], 4)]
        require("Steps made", run.status().step, 4, 4)
        require("What both deaths leave behind, in copies", (gauge.read() - both) / weights, -0.5, 0.5)
        require("The largest sampler-trainer gap", max(gaps), high=0.1)
        require_no_fallback(run.status().warnings)
        run.terminate()


def large(card: Card) -> None:
    """the largest Qwen3 that the planner accepts on one GPU and the disk has room for, with no option set"""
    _train_the_largest(card)


def large_nf4(card: Card) -> None:
    """the same in 4 bits"""
    _train_the_largest(card, quantization="nf4")


def hybrid(card: Card) -> None:
    """the same with Qwen3.5-0.8B, which has recurrent layers"""
    # SGLang would warm up on an image, for which the small tokenizer has no tokens.
    card.engine["args"] += ["--skip-server-warmup"]
    _train(card, card.published("Qwen3.5-0.8B") if card.is_gpu else card.tiny("qwen3_5_text"))


def experts(card: Card) -> None:
    """the same with two layers of Qwen3-30B-A3B, a mixture whose experts are adapted too"""
    folder = card.published("Qwen3-30B-A3B", num_hidden_layers=2) if card.is_gpu else card.tiny("qwen2_moe")
    _train(card, folder, lora_config={"target_modules": ["all-attention", "experts"]})


def _train_the_largest(card: Card, **options: object) -> None:
    name = _largest(card, **options)
    print(f"  {name}" if card.is_gpu else f"  {name} fits, and a tiny Qwen3 stands in for it")
    folder = card.published(name) if card.is_gpu else card.tiny("qwen3")
    # The gap grows with depth. An H100 gave 0.05 on 8B, and other weights would give more than 1.
    _train(card, folder, most_gap=0.25, **options)


def _largest(card: Card, **options: object) -> str:
    for name in _QWEN3:
        with suppress(InvalidInput):
            plan = card.plan(model := plans.outline(name), **options)
            # The run leaves its last weights behind, and the job that follows it needs as much room again.
            needed = model.size.weight_bytes("bfloat16") + 2 * plan.disk_bytes
            if needed < shutil.disk_usage(card.scratch).free:
                return name
            print(f"  {name} fits, but needs {needed / GIB:.0f} GiB of disk in TMPDIR")
    raise SystemExit("No Qwen3 fits")


def _train(card: Card, folder: Path, most_gap: float = 0.1, **options: object) -> None:
    """The trainer takes the cache's memory for steps, and for a DPO job's passes that have no step."""
    plan = card.plan(outline_of(str(folder)), **options)
    batches, lent = plan.micro_batches_beside(plan.workers), plan.workers.setup.lent_bytes
    print(f"  With {plan.workers.setup.engine.name}{', on shared weights' if lent else ''}, in {batches}")
    with card.server(card.on_one_device()) as server:
        with Gauge(card, server).watching() as peak:
            run = _start_run(server, folder, **options)
            ((worker, http),) = server.workers().items()
            limits, before = ok(http.get("/server_info")), greedy_reply(server, run.model)[1]
            # The second step fills a micro-batch.
            distinct = [f"{number} {_PROMPT}" for number in range(batches.tokens // _PROMPT_TOKENS + 1)]
            gaps = [_step(run, [_PROMPT], 16), _step(run, distinct, 1), _step(run, [_PROMPT], 16)]
        cache = limits.get("max_total_num_tokens") or limits["max_req_input_len"]
        if plan.workers.shares_the_device:
            require("Its cache, as a share of the plan", cache / plan.workers.cache_tokens, 0.98, 1.02)
        # A tiny model's memory is mostly Python's, which the plan leaves to the rest of the machine.
        most = 1.1 if card.is_gpu else 1.5
        require(
            f"Its peak of {peak() / GIB:.1f} GiB, as a share of the plan", peak() / _peak(plan), 0.1, most
        )
        require_no_fallback(run.status().warnings)
        run.terminate()  # Its workers stay. A small GPU has no room for two adapters' optimizers.
        pairs = preferences(8)
        finished(server, submit(server, folder, pairs, "dpo", pairs, options, n_epochs=1, batch_size=8))
        moved = max(abs(a - b) for a, b in zip(before, greedy_reply(server, run.model)[1], strict=False))
        require("What the adapter changes in a logprob", moved, low=1e-3, high=100)
        require("The largest sampler-trainer gap", max(gaps), high=most_gap)
        require("Workers that died", worker not in server.workers(), high=0)


def _peak(plan: RunPlan) -> float:
    trainer, workers = plan.trainer, plan.workers
    batches = plan.micro_batches_beside(workers)
    step = workers.bytes_during_steps + trainer.step_bytes(batches) + trainer.prefix_bytes(batches)
    return trainer.resident_bytes - workers.setup.lent_bytes + max(workers.bytes_between_steps, step)


def _start_run(server: Server, folder: Path, **options: object) -> Run:
    return server.client.start_run(str(folder), lora=True, groups_per_step=1, learning_rate=1e-3, **options)


def _post(run: Run, prompts: list[str], n: int) -> None:
    """One group, with `n` samples of each prompt."""
    groups = run.sample_many(prompts, n=n, max_tokens=32, ignore_eos=True)
    samples = [sample for group in groups for sample in group]
    run.step(samples, list(range(len(samples))))


def _step(run: Run, prompts: list[str], n: int) -> float:
    """Returns the sampler-trainer gap."""
    _post(run, prompts, n)
    return run.update_model().metrics["logprob_gap"]
