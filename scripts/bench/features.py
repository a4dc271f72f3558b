"""Each feature through each interface that users call, beside a peer or its floor.

The model is tiny, as any model is to a fast GPU, so what shows is Arbor's own cost.
"""

import io
import json
import random
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tinker

import arbor
from arbor.processes.sites import python
from scripts.bench import floors
from scripts.bench.releases import Release
from scripts.bench.workloads import GROUP_SIZE, LORA
from tests import jobs, loops_sdk, seeding, tinkering, tiny
from tests.servers import BROWSER_FLAGS, Server

# The tokens that the tiny model's chat template adds to a prompt, and the steps of each training.
_TEMPLATE_TOKENS, _STEPS = 12, 4
_REWARD = "def length(completions, **_):\n    return [len(str(each)) for each in completions]\n"
_LOOPS_STEP = """
from concurrent.futures import ThreadPoolExecutor
sampler = trainer.save_weights_and_get_sampling_client(name)
params = loops.SamplingParams(max_tokens=new_tokens)
with ThreadPoolExecutor(len(prompts)) as threads:
    replies = threads.map(lambda each: sampler.sample(loops.ModelInput.from_ints(each), n, params), prompts)
rows = [prompt + each.tokens for prompt, reply in zip(prompts, replies) for each in reply.sequences]
trainer.forward_backward([datum(row[:-1], target_tokens=row[1:]) for row in rows])
trainer.optim_step(ADAM).result()
"""
# The large input of what reads or writes a storage: a model of 120M parameters, and many runs.
_LARGE_MODEL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
_LARGE_RANK, _MANY_RUNS = 128, 500


class Size(NamedTuple):
    prompts: int
    prompt_tokens: int
    new_tokens: int

    @property
    def groups(self) -> int:
        return max(1, self.prompts // GROUP_SIZE // _STEPS)

    def text(self) -> str:
        return "".join(random.choices("0123456789", k=self.prompt_tokens - _TEMPLATE_TOKENS))

    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": jobs.chat(self.text())} for _ in range(self.prompts)]


SIZES = Size(2, 30, 8), Size(512, 200, 24)
Work = Callable[[Size], object]


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    floor_name: str
    floor: Work


def _length(completions: list[Any], **_: Any) -> list[float]:
    return [len(str(each)) for each in completions]


def _agent(task: dict[str, Any], episode: arbor.Episode) -> float:
    return len(episode.sample(task["prompt"]).text)


def _inputs_of_a_step(size: Size) -> dict[str, Any]:
    prompts = [floors.digits(size.prompt_tokens) for _ in range(size.groups)]
    return {"name": uuid.uuid4().hex, "prompts": prompts, "new_tokens": size.new_tokens, "n": GROUP_SIZE}


class Features:
    def __init__(self, server: Server, model: str, release: Release, folder: Path) -> None:
        self._server, self._model, self._release, self._folder = server, model, release, folder
        self._run = server.client.start_run(model, lora_config=LORA, groups_per_step=10**4)
        (self._worker,), self._plain = server.workers().values(), floors.PlainTrainer(model)
        self._own_loop(SIZES[0])
        self._checkpoint = self._run.checkpoint("sampled")
        server.client.promote("app", self._checkpoint)
        server.client.configure_alias("app", keep_replies_hours=1)
        (folder / "reward.py").write_text(_REWARD)

    def rows(self) -> Iterator[Row]:
        yield from self._sampling()
        yield from self._training()
        yield from self._commands()
        yield from self._page()
        yield from self._storage()

    def _sampling(self) -> Iterator[Row]:
        def chat(size: Size) -> dict[str, Any]:
            return {"messages": jobs.chat(size.text()), "max_tokens": size.new_tokens}

        def post(route: str, body_of: Callable[[Size], dict[str, Any]], size: Size, **fixed: Any) -> None:
            bodies = ({"model": self._run.model} | body_of(size) | fixed for _ in range(size.prompts))
            floors.post_all(self._server.url + route, bodies)

        def rate(size: Size) -> None:
            bodies = ({"model": "app"} | chat(size) for _ in range(size.prompts))
            replies = floors.post_all(self._server.url + "chat/completions", bodies)
            ratings = ({"response_id": json.loads(each)["id"], "reward": 1} for each in replies)
            floors.post_all(self._server.url + "aliases/app/feedback", ratings)

        def evaluate(size: Size, **scoring: Any) -> None:
            options = {"max_completion_length": size.new_tokens, "client": self._server.client}
            arbor.evaluate(self._model, size.rows(), **options, **scoring)

        ways: dict[str, Work] = {
            "Chat Completions": partial(post, "chat/completions", chat),
            "  streamed": partial(post, "chat/completions", chat, stream=True),
            "  from a checkpoint": partial(post, "chat/completions", chat, model=self._checkpoint),
            "  from an alias that keeps replies": partial(post, "chat/completions", chat, model="app"),
            "  and rated": rate,
            "Completions": partial(
                post, "completions", lambda size: {"prompt": size.text(), "max_tokens": size.new_tokens}
            ),
            "Responses": partial(
                post, "responses", lambda size: {"input": size.text(), "max_output_tokens": size.new_tokens}
            ),
            "Messages": partial(post, "messages", chat),
            "arbor.evaluate, a reward": partial(evaluate, reward=_length),
            "arbor.evaluate, an agent": partial(evaluate, rollout=_agent),
        }
        for name, work in ways.items():
            yield Row(name, work, "the worker alone", lambda size: floors.worker_alone(self._worker, *size))

    def _training(self) -> Iterator[Row]:
        def lines_of(size: Size) -> list[dict[str, Any]]:
            return [
                {"messages": jobs.chat(size.text(), "7" * size.new_tokens), "reward": 1 + number % 2}
                for number in range(_STEPS * GROUP_SIZE * size.groups)
            ]

        def from_logs(size: Size) -> None:
            options = {"lora_config": LORA, "group_size": GROUP_SIZE * size.groups, "steps": _STEPS}
            arbor.train(self._model, logs=lines_of(size), client=self._server.client, **options)

        def job(size: Size) -> None:
            lines = lines_of(size)
            job = jobs.submit(
                self._server, self._model, lines, n_epochs=1, batch_size=GROUP_SIZE * size.groups
            )
            jobs.finished(self._server, job)

        for name, work in {
            "arbor.train, a reward": partial(self._train, reward=_length),
            "arbor.train, an agent": partial(self._train, rollout=_agent),
            "Client, an own loop": self._own_loop,
        }.items():
            yield Row(name, work, "the worker alone, and PEFT", self._plain_loop)
        yield Row("A fine-tuning job", job, "PEFT", partial(self._plain_loop, samples=False))
        yield Row("arbor.train, logs", from_logs, "PEFT", partial(self._plain_loop, samples=False))
        with tinkering.connect(self._server.url) as service:
            loop = partial(self._tinker_loop, tinkering.create(service, self._model))
            yield Row("Tinker, an own loop", loop, "the worker alone, and PEFT", self._plain_loop)
        if loops_sdk.PYTHON.exists():
            with loops_sdk.shell(self._server.url, "none", self._model) as run:
                run("trainer = create(service, model, rank=rank)", rank=LORA["r"])
                yield Row(
                    "Loops, an own loop",
                    lambda size: [run(_LOOPS_STEP, **_inputs_of_a_step(size)) for _ in range(_STEPS)],
                    "the worker alone, and PEFT",
                    self._plain_loop,
                )

    def _train(self, size: Size, **scoring: Any) -> str:
        options = {
            "lora_config": LORA,
            "groups_per_step": size.groups,
            "max_completion_length": size.new_tokens,
        }
        with redirect_stderr(io.StringIO()):
            return arbor.train(
                self._model, size.rows(), steps=_STEPS, client=self._server.client, **options, **scoring
            ).job_id

    def _own_loop(self, size: Size) -> None:
        def post_a_group(_: int) -> None:
            samples = self._run.sample(size.text(), n=GROUP_SIZE, max_tokens=size.new_tokens)
            self._run.step(samples, range(GROUP_SIZE))

        for _ in range(_STEPS):
            with ThreadPoolExecutor(size.groups) as threads:
                list(threads.map(post_a_group, range(size.groups)))
            self._run.update_model()

    def _tinker_loop(self, trainer: Any, size: Size) -> None:
        for _ in range(_STEPS):
            sampler, params = (
                trainer.save_weights_and_get_sampling_client(),
                tinker.SamplingParams(max_tokens=size.new_tokens),
            )
            prompts = [floors.digits(size.prompt_tokens) for _ in range(size.groups)]
            replies = [
                sampler.sample(tinker.ModelInput.from_ints(each), GROUP_SIZE, params) for each in prompts
            ]
            rows = [
                prompt + list(sequence.tokens)
                for prompt, reply in zip(prompts, replies, strict=True)
                for sequence in reply.result().sequences
            ]
            trainer.forward_backward(
                [tinkering.datum(row, weights=[1.0] * len(row[1:])) for row in rows], "cross_entropy"
            )
            trainer.optim_step(tinkering.ADAM).result()

    def _plain_loop(self, size: Size, samples: bool = True) -> None:
        for _ in range(_STEPS):
            if samples:
                floors.worker_alone(
                    self._worker, size.groups, size.prompt_tokens, size.new_tokens, GROUP_SIZE
                )
            self._plain.step(size.groups * GROUP_SIZE, size.prompt_tokens + size.new_tokens)

    def _command(self, *words: object) -> None:
        line = [*self._release.wrapper, *python("arbor.cli", *map(str, words))]
        if (ended := subprocess.run(line, capture_output=True, text=True)).returncode:
            raise RuntimeError(ended.stderr)

    def _commands(self) -> Iterator[Row]:
        def on_tasks(size: Size, *words: object) -> None:
            (data := self._folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, size.rows())))
            scoring = "--data", data, "--reward", f"{self._folder}/reward.py:length"
            self._command(
                *words,
                *scoring,
                "-o",
                f"max_completion_length={size.new_tokens}",
                "--storage",
                self._new_path(),
            )

        def train(size: Size) -> None:
            on_tasks(
                size,
                "train",
                "--model",
                self._model,
                "--steps",
                _STEPS,
                "-o",
                f"groups_per_step={size.groups}",
            )

        def load(*_: object) -> None:
            code = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
            floors.run_python(code, self._model)

        yield Row(
            "arbor train",
            train,
            "loading the model, and the above",
            lambda size: (load(), self._plain_loop(size)),
        )
        yield Row(
            "arbor eval",
            lambda size: on_tasks(size, "eval", self._model),
            "loading the model, and the above",
            lambda size: (load(), floors.worker_alone(self._worker, *size)),
        )

    def _storage(self) -> Iterator[Row]:
        small, large = SIZES
        models = {small: self._model, large: str(tiny.make_model(self._new_path(), **_LARGE_MODEL))}
        big = self._server.client.start_run(models[large], lora_config=LORA | {"r": _LARGE_RANK})
        big.step(big.sample("1", n=2, max_tokens=2), [0, 1])
        big.update_model()
        runs, saved = {small: self._run, large: big}, {small: self._checkpoint, large: big.checkpoint("big")}
        yield Row(
            "run.checkpoint",
            lambda size: runs[size].checkpoint(uuid.uuid4().hex),
            "copying and syncing its files",
            lambda size: floors.copy_synced(saved[size], self._new_path()),
        )
        yield Row(
            "client.promote",
            lambda size: self._server.client.promote(uuid.uuid4().hex, saved[size]),
            "copying and syncing the checkpoint",
            lambda size: floors.copy_synced(saved[size], self._new_path()),
        )
        storage = "--storage", self._server.storage
        yield Row(
            "arbor export --merge",
            lambda size: self._command("export", saved[size], self._new_path(), "--merge", *storage),
            "PEFT",
            lambda size: floors.merge_with_peft(saved[size], self._new_path()),
        )
        yield Row(
            "arbor doctor",
            lambda size: self._command("doctor", "--model", models[size]),
            "importing torch",
            lambda _: floors.run_python("import torch"),
        )
        with Server(self._new_path(), wrapper=self._release.wrapper) as crowded:
            (run := crowded.client.start_run(self._model, lora=True)).terminate()
            seeding.copies_of(crowded, run, _MANY_RUNS)
        storages = {small: self._server.storage, large: crowded.storage}
        yield Row(
            "arbor runs",
            lambda size: self._command("runs", "--storage", storages[size]),
            "importing its libraries",
            lambda _: floors.run_python("import numpy, pydantic, typer"),
        )

    def _page(self) -> Iterator[Row]:
        from playwright.sync_api import sync_playwright

        from scripts.bench.dashboard import UNTIL_DRAWN

        runs = {size: self._train(size, reward=_length) for size in SIZES}
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)

            def visit(path: str, shown: str) -> None:
                with browser.new_page() as page:
                    page.goto(self._server.url.replace("v1/", path), wait_until="commit")
                    page.evaluate(UNTIL_DRAWN, [shown, 1])

            yield Row(
                "The page of a run",
                lambda size: visit(f"#/runs/{runs[size]}", ".reply"),
                "an empty page",
                lambda _: visit("health", "body"),
            )

    def _new_path(self) -> Path:
        return self._folder / uuid.uuid4().hex


def timed_rows(
    release: Release, folder: Path, rounds: int
) -> Iterator[tuple[Row, list[list[tuple[float, float]]]]]:
    """Each row, and for each size and round the seconds of its work and of its floor."""

    def seconds(work: Work, size: Size) -> float:
        with redirect_stderr(io.StringIO()):  # The progress bars would break up the table.
            started = time.perf_counter()
            work(size)
            return time.perf_counter() - started

    model = str(tiny.make_model(folder / "model"))
    with Server(folder / "server", wrapper=release.wrapper) as server:
        for row in Features(server, model, release, folder).rows():
            for warming_up in (row.work, row.floor):
                seconds(warming_up, SIZES[0])
            yield (
                row,
                [
                    [(seconds(row.work, size), seconds(row.floor, size)) for _ in range(rounds)]
                    for size in SIZES
                ],
            )
